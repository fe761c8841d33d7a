//! Keeping things to a rate.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::time::Instant;

use ringwake_runtime::now;

const WARNINGS_PER_SECOND: f64 = 1.0;
const WARNINGS_AT_ONCE: f64 = 10.0;

/// What has been taken beyond a rate.
#[derive(Default)]
pub struct Bucket {
    pub owed: f64,
    looked_at: Option<Instant>,
}

impl Bucket {
    /// Pays off what `rate` has allowed since the last call, saving up no more than it allows in `burst_seconds`.
    pub fn settle(&mut self, rate: f64, burst_seconds: f64) {
        let elapsed = self.looked_at.replace(now()).map_or(burst_seconds, |then| (now() - then).as_secs_f64());
        self.owed = (self.owed - rate * elapsed).max(-rate * burst_seconds);
    }
}

/// For what strangers cause, so that they cannot fill the log.
#[derive(Default)]
pub struct Warnings {
    bucket: RefCell<Bucket>,
    left_out: Cell<u64>,
}

impl Warnings {
    pub fn warn(&self, warning: impl Display) {
        let bucket = &mut *self.bucket.borrow_mut();
        bucket.settle(WARNINGS_PER_SECOND, WARNINGS_AT_ONCE / WARNINGS_PER_SECOND);
        if bucket.owed > 0.0 {
            return self.left_out.update(|count| count + 1);
        }
        bucket.owed += 1.0;
        let more =
            Some(self.left_out.take()).filter(|count| *count > 0).map(|count| format!(" (and {count} more such)"));
        let text: String =
            warning.to_string().chars().map(|letter| if letter.is_control() { ' ' } else { letter }).collect();
        tracing::warn!("{text}{}", more.unwrap_or_default());
    }
}
