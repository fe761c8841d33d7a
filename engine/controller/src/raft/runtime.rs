//! Gives openraft Ringwake's tasks, clock and randomness, so that it runs in a simulation too. Its channels are
//! tokio's, which need no runtime and here never leave the control thread.

use std::convert::Infallible;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::time::Duration;

use futures_channel::oneshot::{self, Canceled};
use futures_util::FutureExt;
use futures_util::future::{Either, Map, Select, select};
use openraft::async_runtime::{self as contract, AsyncRuntime};
use ringwake_runtime::Sleep;
use tokio::sync::{mpsc, watch};

#[derive(Debug)]
pub struct Runtime;

/// Carries a foreign type, to implement a foreign trait on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Own<T>(T);

type Instant = Own<std::time::Instant>;
type Boxed<F> = std::pin::Pin<Box<F>>;
type Raced<R, F> = Either<(R, Sleep), ((), Boxed<F>)>;

impl AsyncRuntime for Runtime {
    type JoinError = Canceled;
    type JoinHandle<T: 'static> = oneshot::Receiver<T>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = &'static str;
    type Timeout<R, F: Future<Output = R>> = Map<Select<Boxed<F>, Sleep>, fn(Raced<R, F>) -> Result<R, &'static str>>;
    type ThreadLocalRng = Self;
    type Mpsc = Self;
    type Watch = Self;
    type Oneshot = Self;
    #[allow(clippy::disallowed_types)]
    type Mutex<T: 'static> = Own<tokio::sync::Mutex<T>>;

    fn spawn<F: Future + 'static>(future: F) -> oneshot::Receiver<F::Output> {
        let (output, handle) = oneshot::channel();
        ringwake_runtime::spawn(future.map(|value| drop(output.send(value)))).detach();
        handle
    }

    fn sleep(duration: Duration) -> Sleep {
        ringwake_runtime::sleep(duration)
    }

    fn sleep_until(deadline: Instant) -> Sleep {
        ringwake_runtime::sleep_until(deadline.0)
    }

    fn timeout<R, F: Future<Output = R>>(limit: Duration, future: F) -> Self::Timeout<R, F> {
        Self::timeout_at(Own(ringwake_runtime::now() + limit), future)
    }

    fn timeout_at<R, F: Future<Output = R>>(deadline: Instant, future: F) -> Self::Timeout<R, F> {
        select(Box::pin(future), Self::sleep_until(deadline)).map(|first| match first {
            Either::Left((output, _)) => Ok(output),
            Either::Right(_) => Err("timed out"),
        })
    }

    /// A panic ends the process, so none is ever joined.
    fn is_panic(_: &Canceled) -> bool {
        false
    }

    fn thread_rng() -> Self {
        Self
    }

    fn new(_threads: usize) -> Self {
        Self
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, _: F) -> T {
        unreachable!("only openraft's own test suite blocks on a future")
    }
}

impl rand::TryRng for Runtime {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(ringwake_runtime::random() as u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(ringwake_runtime::random())
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        bytes.fill_with(|| ringwake_runtime::random() as u8);
        Ok(())
    }
}

impl contract::Instant for Instant {
    fn now() -> Self {
        Own(ringwake_runtime::now())
    }

    fn checked_add(&self, duration: Duration) -> Option<Self> {
        self.0.checked_add(duration).map(Own)
    }

    fn checked_sub(&self, duration: Duration) -> Option<Self> {
        self.0.checked_sub(duration).map(Own)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Own(self.0 + duration)
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Own(self.0 - duration)
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0 - earlier.0
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        self.0 += duration;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, duration: Duration) {
        self.0 -= duration;
    }
}

impl contract::Oneshot for Runtime {
    type Sender<T> = Own<oneshot::Sender<T>>;
    type Receiver<T> = oneshot::Receiver<T>;
    type ReceiverError = Canceled;

    fn channel<T>() -> (Self::Sender<T>, Self::Receiver<T>) {
        let (sender, receiver) = oneshot::channel();
        (Own(sender), receiver)
    }
}

impl<T> contract::OneshotSender<T> for Own<oneshot::Sender<T>> {
    fn send(self, value: T) -> Result<(), T> {
        self.0.send(value)
    }
}

impl contract::Mpsc for Runtime {
    type Sender<T> = Own<mpsc::Sender<T>>;
    type Receiver<T> = Own<mpsc::Receiver<T>>;
    type WeakSender<T> = Own<mpsc::WeakSender<T>>;

    fn channel<T>(capacity: usize) -> (Self::Sender<T>, Self::Receiver<T>) {
        let (sender, receiver) = mpsc::channel(capacity);
        (Own(sender), Own(receiver))
    }
}

impl<T> contract::MpscSender<Runtime, T> for Own<mpsc::Sender<T>> {
    async fn send(&self, message: T) -> Result<(), contract::SendError<T>> {
        self.0.send(message).await.map_err(|refused| contract::SendError(refused.0))
    }

    fn downgrade(&self) -> Own<mpsc::WeakSender<T>> {
        Own(self.0.downgrade())
    }
}

impl<T> contract::MpscWeakSender<Runtime, T> for Own<mpsc::WeakSender<T>> {
    fn upgrade(&self) -> Option<Own<mpsc::Sender<T>>> {
        self.0.upgrade().map(Own)
    }
}

impl<T> contract::MpscReceiver<T> for Own<mpsc::Receiver<T>> {
    async fn recv(&mut self) -> Option<T> {
        self.0.recv().await
    }

    fn try_recv(&mut self) -> Result<T, contract::TryRecvError> {
        self.0.try_recv().map_err(|error| match error {
            mpsc::error::TryRecvError::Empty => contract::TryRecvError::Empty,
            mpsc::error::TryRecvError::Disconnected => contract::TryRecvError::Disconnected,
        })
    }
}

impl contract::Watch for Runtime {
    type Sender<T> = Own<watch::Sender<T>>;
    type Receiver<T> = Own<watch::Receiver<T>>;
    type Ref<'a, T: 'a> = watch::Ref<'a, T>;

    fn channel<T>(initial: T) -> (Self::Sender<T>, Self::Receiver<T>) {
        let (sender, receiver) = watch::channel(initial);
        (Own(sender), Own(receiver))
    }
}

impl<T> contract::WatchSender<Runtime, T> for Own<watch::Sender<T>> {
    fn send(&self, value: T) -> Result<(), contract::watch::SendError<T>> {
        self.0.send(value).map_err(|refused| contract::watch::SendError(refused.0))
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        self.0.send_if_modified(modify)
    }

    fn borrow_watched(&self) -> watch::Ref<'_, T> {
        self.0.borrow()
    }

    fn subscribe(&self) -> Own<watch::Receiver<T>> {
        Own(self.0.subscribe())
    }
}

impl<T> contract::WatchReceiver<Runtime, T> for Own<watch::Receiver<T>> {
    async fn changed(&mut self) -> Result<(), contract::RecvError> {
        self.0.changed().await.map_err(|_| contract::RecvError(()))
    }

    fn borrow_watched(&self) -> watch::Ref<'_, T> {
        self.0.borrow()
    }

    fn borrow_and_update(&mut self) -> watch::Ref<'_, T> {
        self.0.borrow_and_update()
    }
}

#[allow(clippy::disallowed_types)]
impl<T: 'static> contract::Mutex<T> for Own<tokio::sync::Mutex<T>> {
    type Guard<'a> = tokio::sync::MutexGuard<'a, T>;

    fn new(value: T) -> Self {
        Own(value.into())
    }

    async fn lock(&self) -> Self::Guard<'_> {
        self.0.lock().await
    }
}
