//! The boundary between Ringwake and the machine: clock, randomness, tasks, sockets, files and the queues between
//! threads. Code above it runs unchanged on io_uring ([`run`]) and inside a seeded simulation ([`sim::run`]).

pub mod buffer;
mod executor;
pub mod fs;
pub mod memory;
pub mod mesh;
pub mod net;
mod platform;
mod secret;
pub mod sim;
pub mod sync;
mod time;
mod timings;
pub mod tls;
mod uring;

use std::io;

use futures_util::FutureExt;

pub use executor::{Task, spawn, yield_now};
pub use secret::Secret;
pub use time::{Sleep, now, sleep, sleep_until, timeout, timeout_at, wall_clock_ms};
pub use timings::Timings;
pub use uring::{allowed_cores, run};

/// 64 bits from the system's generator, or from the seed in a simulation.
pub fn random() -> u64 {
    platform::current().random()
}

pub fn random_u128() -> u128 {
    u128::from(random()) << 64 | u128::from(random())
}

/// Starts a thread with an executor of its own, pinned to `core` if one is given, that ends when `main` does.
pub fn spawn_thread<F: Future<Output = ()> + 'static>(
    name: String,
    core: Option<usize>,
    main: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    platform::current().spawn_thread(name, core, Box::new(|| main().boxed_local()))
}
