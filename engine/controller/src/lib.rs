//! Cluster metadata on Raft: which brokers there are, where replicas lie, and who leads.
//!
//! [`decide`] holds the rules, as plain functions from an [`Image`] and a request to [`Record`]s. [`Voter`] runs
//! them on the quorum's leader, and [`ControllerClient`] is how a broker reaches that.

pub mod acl;
mod active;
mod client;
pub mod decide;
mod image;
pub mod peer;
pub mod protocol;
pub mod quota;
mod raft;
mod sessions;
pub mod settings;
mod trust;
mod voter;

pub use client::ControllerClient;
pub use image::{Broker, Defaults, Image, Partition, Reassignment, Record, Standing, Topic};
pub use trust::Trust;
pub use voter::{Voter, VoterConfig, serve_connection};
