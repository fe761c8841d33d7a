//! Load generation and loss checking. It speaks only the Kafka protocol, so it drives any broker.

pub mod acks;
pub mod checker;
mod consumer;
mod message;
mod producer;
mod router;

pub use producer::Acks;
