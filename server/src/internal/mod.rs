//! The internal topics. Each group and each transactional id belongs to one partition of a compacted topic, and
//! whoever leads that is its coordinator. A request changes memory and appends the change to the log in one step, and
//! is answered once that is committed. Memory thus always equals the leader's log, which a new leader reads.

mod records;
mod tenure;

use ringwake_controller::Image;
use ringwake_wire::PartitionId;

pub use records::{decode, encode};
pub use tenure::Tenure;

/// What a string can hold in the protocol's older versions.
pub const MAX_ID_BYTES: usize = i16::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Internal {
    Groups,
    Transactions,
}

impl Internal {
    pub fn named(topic: &str) -> Option<Self> {
        [Self::Groups, Self::Transactions].into_iter().find(|internal| internal.name() == topic)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Groups => "__consumer_offsets",
            Self::Transactions => "__transaction_state",
        }
    }

    /// None until the topic is first needed.
    pub fn partitions(self, image: &Image) -> impl Iterator<Item = PartitionId> {
        image.topic_named(self.name()).into_iter().flat_map(|topic| topic.numbered()).map(|(id, _)| id)
    }

    /// The same as in Kafka, for tools that read the topic.
    pub fn partition_for(self, image: &Image, id: &str) -> Option<PartitionId> {
        let topic = image.topic_named(self.name())?;
        let hash = id.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        Some(PartitionId { topic: topic.id, index: hash.checked_abs().unwrap_or(0) % topic.partitions.len() as i32 })
    }
}
