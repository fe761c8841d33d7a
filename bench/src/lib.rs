//! Load generation, loss checking and reports. It speaks only the Kafka protocol, so it drives any broker.

pub mod acks;
pub mod checker;
pub mod consumer;
pub mod load;
mod message;
pub mod producer;
pub mod report;
mod router;
mod topic;
pub mod transactional;

pub use message::STAMP_BYTES;
pub use producer::Acks;
pub use topic::{TopicShape, connect, with_own_topic};
