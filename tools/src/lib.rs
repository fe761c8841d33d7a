//! The `ringwake` command.

#[macro_use]
pub mod say;

pub mod admin;
pub mod backup;
pub mod bench;
mod cgroup;
mod client_file;
pub mod dev;
pub mod doctor;
pub mod exit;
mod janitor;
pub mod local_cluster;
pub mod log;
mod output;
pub mod serve;
mod signals;
mod units;
