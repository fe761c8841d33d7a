//! Stores a set of partitions with each topic's id once, since the whole set is written each time it grows.

use std::collections::{BTreeMap, BTreeSet};

use ringwake_wire::{PartitionId, TopicId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

type Stored = BTreeMap<TopicId, Vec<i32>>;

pub fn serialize<S: Serializer>(partitions: &BTreeSet<PartitionId>, serializer: S) -> Result<S::Ok, S::Error> {
    let mut stored = Stored::new();
    partitions.iter().for_each(|id| stored.entry(id.topic).or_default().push(id.index));
    stored.serialize(serializer)
}

pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<BTreeSet<PartitionId>, D::Error> {
    let of_topic =
        |(topic, indexes): (TopicId, Vec<i32>)| indexes.into_iter().map(move |index| PartitionId { topic, index });
    Ok(Stored::deserialize(deserializer)?.into_iter().flat_map(of_topic).collect())
}
