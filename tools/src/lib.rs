//! The `ringwake` command.

#[macro_use]
mod say;

pub mod bench;
pub mod dev;
pub mod local_cluster;
pub mod serve;
mod signals;
mod units;
