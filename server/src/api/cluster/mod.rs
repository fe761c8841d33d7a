//! The cluster and its brokers.

pub mod api_versions;
mod describe_cluster;
mod describe_log_dirs;
mod describe_quorum;
mod members;
