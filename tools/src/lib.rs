//! The `ringwake` command.

#[macro_use]
mod say;

pub mod bench;
pub mod dev;
mod janitor;
pub mod local_cluster;
pub mod serve;
mod signals;
mod units;
