//! The Kafka protocol: framing, record batches, compression, and a client's connections and routing.

pub mod batch;
pub mod client;
pub mod codec;
pub mod compression;
pub mod fetch_response;
pub mod frame;
pub mod gather;
mod ids;
pub mod records;
pub mod restore;
pub mod sasl;

pub use ids::{
    BrokerEpoch, Epoch, LogEnd, NodeId, Offset, PartitionId, Producer, ProducerId, TopicId, TransactionSerial,
};
pub use kafka_protocol::ResponseError as ErrorCode;

/// A Kafka error code with its cause in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{}: {reason}", self.kind())]
pub struct Refusal {
    pub code: i16,
    pub reason: String,
}

impl Refusal {
    pub fn new(kind: ErrorCode, reason: impl Into<String>) -> Self {
        Self { code: kind.code(), reason: reason.into() }
    }

    pub fn kind(&self) -> ErrorCode {
        ErrorCode::try_from_code(self.code).unwrap_or(ErrorCode::UnknownServerError)
    }

    /// Turns an error code from the wire into a result.
    pub fn check(code: i16, reason: impl FnOnce() -> String) -> Result<(), Self> {
        if code == 0 { Ok(()) } else { Err(Self { code, reason: reason() }) }
    }
}

impl From<ErrorCode> for Refusal {
    fn from(kind: ErrorCode) -> Self {
        Self::new(kind, "")
    }
}
