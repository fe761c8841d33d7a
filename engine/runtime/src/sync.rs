//! Waiting for other tasks of the same thread. Nothing here locks or crosses threads.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::try_join;
use slotmap::{DefaultKey, DenseSlotMap};

/// Tells waiting tasks that some state may have changed.
#[derive(Default)]
pub struct Event(RefCell<DenseSlotMap<DefaultKey, Waker>>);

impl Event {
    pub fn notify(&self) {
        self.0.borrow_mut().drain().for_each(|(_, waker)| waker.wake());
    }

    /// Tries `check` now and after each notification, until it gives a value.
    pub async fn wait_for<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        // A wait that is given up must leave nothing behind, since the event may never be notified.
        let listed = Cell::new(None);
        let unlist = || drop(listed.take().and_then(|key| self.0.borrow_mut().remove(key)));
        let _unlist = OnDrop(unlist);
        poll_fn(|context| {
            if let Some(value) = check() {
                return Poll::Ready(value);
            }
            unlist();
            listed.set(Some(self.0.borrow_mut().insert(context.waker().clone())));
            Poll::Pending
        })
        .await
    }

    pub async fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        self.wait_for(|| condition().then_some(())).await;
    }
}

/// The output of whichever future finishes first, preferring `first`. The other is dropped.
pub fn race<T>(first: impl Future<Output = T>, second: impl Future<Output = T>) -> impl Future<Output = T> {
    // An async function would hold each future twice, which doubles a task's size at every level.
    try_join(first.map(Err::<Infallible, T>), second.map(Err::<Infallible, T>)).map(|Err(output)| output)
}

/// Runs a closure when dropped, as when its task is cancelled.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// A limited amount, such as bytes of memory. Whoever finds any left may take what it needs, so the limit is passed
/// by one charge at most and a large charge cannot starve.
pub struct Budget {
    limit: usize,
    used: Cell<usize>,
    released: Event,
}

impl Budget {
    pub fn new(limit: usize) -> Rc<Self> {
        Rc::new(Self { limit, used: Cell::new(0), released: Event::default() })
    }

    pub fn available(&self) -> usize {
        self.limit.saturating_sub(self.used.get())
    }

    pub async fn wait_for_room(&self) {
        self.released.wait_until(|| self.available() > 0).await;
    }

    pub async fn wait_until_unused(&self) {
        self.released.wait_until(|| self.used.get() == 0).await;
    }

    pub async fn acquire(self: &Rc<Self>, amount: usize) -> Charge {
        self.wait_for_room().await;
        self.charge(amount)
    }

    /// Accounts for something that is already held, whether or not there is room.
    pub fn charge(self: &Rc<Self>, amount: usize) -> Charge {
        self.used.set(self.used.get() + amount);
        Charge { budget: self.clone(), amount }
    }
}

/// A share of a [`Budget`], returned when dropped.
pub struct Charge {
    budget: Rc<Budget>,
    amount: usize,
}

impl Charge {
    pub fn set(&mut self, amount: usize) {
        self.budget.used.set(self.budget.used.get() + amount - self.amount);
        if std::mem::replace(&mut self.amount, amount) > amount && self.budget.available() > 0 {
            self.budget.released.notify();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Values for a task to take in order. Whoever pushes bounds its length.
pub struct Queue<T> {
    items: RefCell<std::collections::VecDeque<T>>,
    pushed: Event,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: RefCell::default(), pushed: Event::default() }
    }
}

impl<T> Queue<T> {
    pub fn push(&self, item: T) {
        self.items.borrow_mut().push_back(item);
        self.pushed.notify();
    }

    pub fn try_pop(&self) -> Option<T> {
        self.items.borrow_mut().pop_front()
    }

    pub async fn pop(&self) -> T {
        self.pushed.wait_for(|| self.try_pop()).await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    #[test]
    fn waits_that_are_given_up_leave_nothing_behind() {
        crate::sim::run(0, async {
            let event = super::Event::default();
            assert_eq!(crate::timeout(Duration::from_secs(1), event.wait_until(|| false)).await, None);
            assert!(event.0.borrow().is_empty());
        });
    }
}
