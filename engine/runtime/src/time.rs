//! The clock and timers.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use crate::executor::{self, TimerId};
use crate::platform;
use crate::sync::race;

pub fn now() -> Instant {
    platform::current().now()
}

/// Milliseconds since 1970.
pub fn wall_clock_ms() -> i64 {
    platform::current().wall_clock_ms()
}

#[must_use = "a sleep does nothing until awaited"]
pub struct Sleep {
    deadline: Instant,
    timer: Option<TimerId>,
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(now() + duration)
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, timer: None }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let platform = platform::current();
        if platform.now() >= self.deadline {
            return Poll::Ready(());
        }
        let deadline = platform.executor_time(self.deadline);
        self.timer = Some(executor::set_timer(self.timer, deadline, context.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(timer) = self.timer {
            executor::clear_timer(timer);
        }
    }
}

/// The future's output, or `None` if it took longer than `limit`.
pub fn timeout<F: Future>(limit: Duration, future: F) -> impl Future<Output = Option<F::Output>> {
    timeout_at(now() + limit, future)
}

pub fn timeout_at<F: Future>(deadline: Instant, future: F) -> impl Future<Output = Option<F::Output>> {
    race(future.map(Some), sleep_until(deadline).map(|()| None))
}
