//! The cluster's metadata at one moment, and the records that change it.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ringwake_runtime::net::Address;
use ringwake_wire::{BrokerEpoch, Epoch, ErrorCode, LogEnd, NodeId, PartitionId, ProducerId, Refusal, TopicId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::settings::{MIN_ISR, Resource, Settings, UNCLEAN_ELECTION};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Image {
    /// Counts the decisions applied.
    pub version: u64,
    pub cluster: Option<Uuid>,
    pub defaults: Defaults,
    /// What was set at run time for brokers and groups. A topic holds its own.
    pub settings: Arc<BTreeMap<Resource, Settings>>,
    pub brokers: BTreeMap<NodeId, Broker>,
    pub topics: BTreeMap<TopicId, Arc<Topic>>,
    pub topic_ids: BTreeMap<String, TopicId>,
    pub next_producer_id: ProducerId,
    /// What `next_producer_id` was when a topic was last deleted.
    pub producer_id_at_last_deletion: ProducerId,
}

/// The settings that the controller and every leader must agree on. They come from the active controller's file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    /// `None` is a majority of each topic's replicas.
    pub min_isr: Option<usize>,
    pub unclean_election: bool,
    pub session_timeout: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Broker {
    pub epoch: BrokerEpoch,
    /// Drawn by the process when it starts.
    pub incarnation: u64,
    pub directory: Uuid,
    /// Where clients reach it, by listener name.
    pub listeners: BTreeMap<String, Address>,
    pub peer_address: Address,
    pub rack: Option<String>,
    pub shards: u32,
    /// A fenced broker leads nothing and is in no ISR.
    pub fenced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: String,
    pub settings: Settings,
    /// The token of the request that last added partitions.
    pub last_growth: u64,
    /// Producers with lower ids may have written to an earlier topic of this name.
    pub inherited_producers_below: ProducerId,
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// The first version of the image that has it.
    pub created_in: u64,
    /// The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    /// For each replica, a number that spreads the broker's partitions over however many shards it has.
    pub slots: Vec<u32>,
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
    /// Counts every change, for compare-and-swap.
    pub version: u32,
    pub isr: Vec<NodeId>,
    /// Replicas that left the ISR while it was below its minimum. Nothing has been committed since.
    pub eligible: BTreeMap<NodeId, Standing>,
    pub last_unclean_epoch: Epoch,
}

/// How far an eligible replica can be trusted to hold every committed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Standing {
    /// Its log is gone. It counts as having reported, and cannot be elected.
    Lost,
    /// It restarted without a clean stop, and its log then ended here.
    Reported(LogEnd),
    /// It has not stopped, or stopped cleanly.
    Trusted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    Founded(Uuid),
    Defaults(Defaults),
    Broker(NodeId, Broker),
    Topic(Arc<Topic>),
    TopicDeleted(TopicId),
    Partition(PartitionId, Partition),
    NextProducerId(ProducerId),
    Settings(Resource, Settings),
}

impl Image {
    /// Applies one decision.
    pub fn apply(&mut self, records: &[Record]) {
        self.version += 1;
        records.iter().for_each(|record| self.apply_record(record));
    }

    pub(crate) fn apply_record(&mut self, record: &Record) {
        match record.clone() {
            Record::Founded(cluster) => self.cluster = Some(cluster),
            Record::Defaults(defaults) => self.defaults = defaults,
            Record::Broker(node, broker) => drop(self.brokers.insert(node, broker)),
            Record::Topic(topic) => {
                self.topic_ids.insert(topic.name.clone(), topic.id);
                self.topics.insert(topic.id, topic);
            }
            Record::TopicDeleted(id) => {
                self.topic_ids.remove(&self.topics.remove(&id).expect("decided on this image").name);
                self.producer_id_at_last_deletion = self.next_producer_id;
            }
            Record::Partition(id, partition) => {
                let topic = self.topics.get_mut(&id.topic).expect("decided on this image");
                Arc::make_mut(topic).partitions[id.index as usize] = partition;
            }
            Record::NextProducerId(next) => self.next_producer_id = next,
            Record::Settings(Resource::Topic(name), settings) => {
                let topic = self.topics.get_mut(&self.topic_ids[&name]).expect("decided on this image");
                Arc::make_mut(topic).settings = settings;
            }
            Record::Settings(resource, none) if none.is_empty() => {
                drop(Arc::make_mut(&mut self.settings).remove(&resource))
            }
            Record::Settings(resource, settings) => drop(Arc::make_mut(&mut self.settings).insert(resource, settings)),
        }
    }

    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.topic_ids.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<(&Arc<Topic>, &Partition)> {
        let topic = self.topics.get(&id.topic)?;
        Some((topic, topic.partition(id.index)?))
    }

    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Topic, &Partition)> {
        self.topics.values().flat_map(|topic| topic.numbered().map(|(id, partition)| (id, &**topic, partition)))
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.brokers.get(&node).is_some_and(|broker| !broker.fenced)
    }

    /// Whether this very run of the broker is registered and not fenced.
    pub fn is_live_in(&self, node: NodeId, epoch: BrokerEpoch) -> bool {
        self.brokers.get(&node).is_some_and(|broker| !broker.fenced && broker.epoch == epoch)
    }

    pub fn min_isr(&self, topic: &Topic, partition: &Partition) -> usize {
        let replicas = partition.replicas.len();
        self.agreed(topic, MIN_ISR).or(self.defaults.min_isr).unwrap_or(replicas / 2 + 1).min(replicas)
    }

    pub fn allows_unclean_election(&self, topic: &Topic) -> bool {
        self.agreed(topic, UNCLEAN_ELECTION).unwrap_or(self.defaults.unclean_election)
    }

    /// A setting that no single broker may have a value of its own for.
    fn agreed<T: FromStr>(&self, topic: &Topic, name: &str) -> Option<T> {
        topic.settings.get(name).or_else(|| self.settings.get(&Resource::Broker(None))?.get(name))?.parse().ok()
    }

    /// What was set for it at run time.
    pub fn settings_of(&self, resource: &Resource) -> Result<&Settings, Refusal> {
        static NONE: Settings = Settings::new();
        match resource {
            Resource::Topic(name) => {
                let unknown = || Refusal::new(ErrorCode::UnknownTopicOrPartition, "there is no such topic");
                self.topic_named(name).map(|topic| &topic.settings).ok_or_else(unknown)
            }
            _ => Ok(self.settings.get(resource).unwrap_or(&NONE)),
        }
    }

    /// The shard that owns the partition on a broker, if that broker is a replica.
    pub fn shard_of(&self, partition: &Partition, node: NodeId) -> Option<usize> {
        let slot = partition.slots[partition.replicas.iter().position(|replica| *replica == node)?];
        Some((slot % self.brokers.get(&node)?.shards) as usize)
    }
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn numbered(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        (0..).map(|index| PartitionId { topic: self.id, index }).zip(&self.partitions)
    }
}
