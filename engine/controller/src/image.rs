//! The cluster's metadata at one moment, and the records that change it.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ringwake_runtime::net::Address;
use ringwake_wire::sasl::{Credential, Hash};
use ringwake_wire::{BrokerEpoch, Epoch, ErrorCode, LogEnd, NodeId, PartitionId, ProducerId, Refusal, TopicId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::acl::{Acl, Acls};
use crate::quota::{Direction, Entity, Quotas};
use crate::settings::{CORDONED, MIN_ISR, Resource, Settings, UNCLEAN_ELECTION};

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
    pub credentials: Arc<BTreeMap<(String, Hash), Credential>>,
    /// A secret from which the salts of names that are no user's are made up.
    pub decoy_seed: u64,
    pub acls: Arc<Acls>,
    pub quotas: Arc<Quotas>,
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
    /// The first is the preferred leader. During a reassignment these are the old replicas and then the new.
    pub replicas: Vec<NodeId>,
    pub reassignment: Option<Reassignment>,
    /// A number that spreads a broker's partitions over however many shards it has. A former replica keeps its own,
    /// so that if it comes back, the shard that removes its old log is the one that creates the new.
    pub slots: BTreeMap<NodeId, u32>,
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
    /// Counts every change, for compare-and-swap.
    pub version: u32,
    pub isr: Vec<NodeId>,
    /// Replicas that left the ISR while it was below its minimum. Nothing has been committed since.
    pub eligible: BTreeMap<NodeId, Standing>,
    pub last_unclean_epoch: Epoch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    pub original: Vec<NodeId>,
    pub target: Vec<NodeId>,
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
    Founded {
        cluster: Uuid,
        decoy_seed: u64,
    },
    Defaults(Defaults),
    Broker(NodeId, Broker),
    Topic(Arc<Topic>),
    TopicDeleted(TopicId),
    Partition(PartitionId, Partition),
    NextProducerId(ProducerId),
    Settings(Resource, Settings),
    BrokerRemoved(NodeId),
    Credential(String, Hash, Option<Credential>),
    /// With whether it is there from now on.
    Acl(Acl, bool),
    Quota(Entity, Direction, Option<u64>),
}

fn set<K: Ord + Clone, V: Clone>(map: &mut Arc<BTreeMap<K, V>>, key: K, value: Option<V>) {
    match value {
        Some(value) => Arc::make_mut(map).insert(key, value),
        None => Arc::make_mut(map).remove(&key),
    };
}

impl Image {
    /// Applies one decision.
    pub fn apply(&mut self, records: &[Record]) {
        self.version += 1;
        records.iter().for_each(|record| self.apply_record(record));
    }

    pub(crate) fn apply_record(&mut self, record: &Record) {
        match record.clone() {
            Record::Founded { cluster, decoy_seed } => (self.cluster, self.decoy_seed) = (Some(cluster), decoy_seed),
            Record::Defaults(defaults) => self.defaults = defaults,
            Record::Broker(node, broker) => drop(self.brokers.insert(node, broker)),
            Record::Credential(user, hash, credential) => set(&mut self.credentials, (user, hash), credential),
            Record::Acl(acl, is_present) => Arc::make_mut(&mut self.acls).set(acl, is_present),
            Record::Quota(entity, direction, rate) => set(&mut self.quotas, (entity, direction), rate),
            Record::BrokerRemoved(node) => drop(self.brokers.remove(&node)),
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
            Record::Settings(resource, settings) => {
                set(&mut self.settings, resource, Some(settings).filter(|settings| !settings.is_empty()))
            }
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
        self.min_isr_of(topic, partition.replication_factor())
    }

    pub(crate) fn min_isr_of(&self, topic: &Topic, replicas: usize) -> usize {
        self.agreed(topic, MIN_ISR).or(self.defaults.min_isr).unwrap_or(replicas / 2 + 1).min(replicas)
    }

    /// Whether new replicas should keep off this broker.
    pub fn is_cordoned(&self, node: NodeId) -> bool {
        let own = self.settings.get(&Resource::Broker(Some(node)));
        own.and_then(|settings| settings.get(CORDONED)).is_some_and(|directories| !directories.is_empty())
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
        self.home_shard(partition, node).filter(|_| partition.replicas.contains(&node))
    }

    /// The same for a broker that is a replica or ever was.
    pub fn home_shard(&self, partition: &Partition, node: NodeId) -> Option<usize> {
        Some((partition.slots.get(&node)? % self.brokers.get(&node)?.shards) as usize)
    }
}

impl Partition {
    /// It changes only when a reassignment ends.
    pub fn replication_factor(&self) -> usize {
        self.reassignment.as_ref().map_or(&self.replicas, |moving| &moving.original).len()
    }

    /// The replicas that it will have once any reassignment ends.
    pub fn target(&self) -> &[NodeId] {
        self.reassignment.as_ref().map_or(&self.replicas, |moving| &moving.target)
    }

    /// Whether the broker is a replica only because of a reassignment that has not ended.
    pub fn is_newcomer(&self, node: NodeId) -> bool {
        self.replicas.contains(&node)
            && self.reassignment.as_ref().is_some_and(|moving| !moving.original.contains(&node))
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
