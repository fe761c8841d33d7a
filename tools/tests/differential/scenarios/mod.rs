//! One module for each area. A scenario states no expectations: Kafka's answers are the expectations.

pub mod access;
pub mod broker_settings;
pub mod classic_groups;
pub mod cluster;
pub mod committed_offsets;
pub mod consumer_groups;
pub mod fetch;
pub mod log_offsets;
mod members;
pub mod produce;
pub mod reassignments;
pub mod settings;
pub mod topics;
pub mod transactions;

mod prelude {
    pub use anyhow::Result;
    pub use kafka_protocol::messages::*;

    pub use crate::batches::Batch;
    pub use crate::fixtures::*;
    pub(crate) use crate::message::message;
    pub use crate::message::{AnyVersion, NULL};
    pub use crate::probe::{NODES, Probe};
    pub use crate::runner::Scenario;
    pub(crate) use crate::runner::scenario;
}
