//! A Ringwake node. Its control thread runs the controller quorum, heartbeats and the listeners; its shards, one
//! thread each, own the partitions and the connections.

mod api;
pub mod config;
mod connection;
mod groups;
mod internal;
mod listeners;
mod login;
mod membership;
mod metrics;
mod node;
mod policy;
mod quotas;
mod rate;
mod replication;
mod rights;
mod shard;
mod transactions;

pub use config::Config;
pub use listeners::fix_for as fix_for_listening;
pub use metrics::{Metrics, ShardMetrics};
pub use node::{NodeError, run};
