//! Consumer groups and their committed offsets.
//!
//! Each group belongs to one partition of a compacted internal topic, and whoever leads that is its coordinator. A
//! request changes the group in memory and appends the change to the log in one step, and is answered once that is
//! committed. Memory thus always equals the leader's log, and a new leader reads the log to take over.

mod assignors;
mod classic;
mod consumer;
mod coordinator;
mod group;
mod migration;
mod offsets;
mod patterns;
mod records;
mod turn;

use ringwake_controller::Image;
use ringwake_wire::PartitionId;

pub use assignors::{Assignor, by_topic};
pub use classic::{Identity, Join, Terms};
pub use consumer::{AWAY, Heartbeat, JOINING};
pub use coordinator::{Access, Coordination};
pub use group::{Group, Members, not_found};
pub use offsets::Committed;
pub use turn::{Client, Turn, Waiter};

pub const TOPIC: &str = "__consumer_offsets";
/// What a string can hold in the protocol's older versions.
pub const MAX_ID_BYTES: usize = i16::MAX as usize;

/// The same as in Kafka, for tools that read the topic.
pub fn partition_for(image: &Image, group_id: &str) -> Option<PartitionId> {
    let topic = image.topic_named(TOPIC)?;
    let hash = group_id.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    Some(PartitionId { topic: topic.id, index: hash.checked_abs().unwrap_or(0) % topic.partitions.len() as i32 })
}
