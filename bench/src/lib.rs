//! Load generation and loss checking. It speaks only the Kafka protocol, so it drives any broker.

pub mod acks;
pub mod checker;
mod consumer;
mod message;
mod producer;
mod router;
mod topic;

pub use producer::Acks;
pub use topic::with_own_topic;
