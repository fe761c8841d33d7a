//! The `ringwake` command.

#[macro_use]
mod say;

pub mod admin;
pub mod backup;
pub mod bench;
mod cgroup;
pub mod dev;
pub mod exit;
mod janitor;
pub mod local_cluster;
mod output;
pub mod serve;
mod signals;
mod units;
