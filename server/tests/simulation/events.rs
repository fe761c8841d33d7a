//! Counts what the nodes log with an `event` field, so that a test can tell what really happened.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Once;

use ringwake_runtime::sim::{self, Machine};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

pub type Counts = BTreeMap<String, u64>;

thread_local! {
    static COUNTS: RefCell<Counts> = RefCell::default();
}

struct Counting {
    print: bool,
}

impl<S: Subscriber> tracing_subscriber::Layer<S> for Counting {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut &*self);
    }
}

impl Visit for &Counting {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "event" {
            note(value);
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        if self.print && field.name() == "message" {
            println!("{:10.6} {:7} {value:?}", sim::elapsed().as_secs_f64(), Machine::current().host());
        }
    }
}

pub fn note(event: &str) {
    COUNTS.with_borrow_mut(|counts| *counts.entry(event.into()).or_default() += 1);
}

pub fn count(event: &str) -> u64 {
    COUNTS.with_borrow(|counts| counts.get(event).copied().unwrap_or(0))
}

/// This thread's counts since the last call.
pub fn take() -> Counts {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let ours = Targets::new().with_target("ringwake", Level::INFO).with_target("simulation", Level::INFO);
        tracing_subscriber::registry()
            .with(Counting { print: std::env::var_os("RINGWAKE_LOG").is_some() })
            .with(ours)
            .init();
    });
    COUNTS.take()
}
