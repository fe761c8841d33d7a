//! The cluster as one broker sees it, and what each broker says of its own replicas.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeLogDirsRequest, DescribeQuorumRequest, ListPartitionReassignmentsRequest,
    MetadataRequest,
};
use ringwake_runtime::net::Address;
use ringwake_wire::client::ClientError;
use ringwake_wire::codec::{id_text, topic_name};
use ringwake_wire::{ErrorCode, NodeId, Refusal};

use super::session::{Session, check};

/// For what a broker answers by itself, so that a silent one is soon passed over.
pub const LOOK_TIMEOUT: Duration = Duration::from_secs(3);
const QUORUM_TIMEOUT: Duration = Duration::from_secs(6);
const FENCED_BROKERS_FROM: i16 = 2;

pub struct Broker {
    pub address: Address,
    pub rack: Option<String>,
    pub is_fenced: bool,
}

pub struct Partition {
    pub leader: Option<NodeId>,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    pub moving: Option<Move>,
}

pub struct Move {
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
}

pub struct Topic {
    pub id: String,
    pub is_internal: bool,
    pub partitions: Vec<Partition>,
}

pub struct Overview {
    pub cluster_id: String,
    pub brokers: BTreeMap<NodeId, Broker>,
    pub topics: BTreeMap<String, Topic>,
}

pub struct Quorum {
    pub leader: NodeId,
    pub voters: BTreeMap<NodeId, Voter>,
}

pub struct Voter {
    pub directory: uuid::Uuid,
    pub address: Option<Address>,
    pub silent_for: Option<Duration>,
}

/// By topic and partition, then by broker.
pub type Sizes = BTreeMap<(String, i32), BTreeMap<NodeId, u64>>;

fn nodes(ids: &[BrokerId]) -> Vec<NodeId> {
    ids.iter().map(|id| NodeId(id.0)).collect()
}

impl Partition {
    /// The replicas that it will have once any move ends.
    pub fn target(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.to)
    }

    /// Those that it had before any move.
    pub fn settled_replicas(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.from)
    }

    pub fn is_under_replicated(&self) -> bool {
        self.isr.len() < self.settled_replicas().len()
    }
}

impl Overview {
    pub fn partitions(&self) -> impl Iterator<Item = (&str, i32, &Partition)> {
        self.topics.iter().flat_map(|(name, topic)| {
            (0..).zip(&topic.partitions).map(|(index, partition)| (name.as_str(), index, partition))
        })
    }

    pub fn topic(&self, name: &str) -> anyhow::Result<&Topic> {
        self.topics
            .get(name)
            .ok_or_else(|| anyhow::anyhow!("there is no topic {name:?}; `ringwake topic list` names those there are"))
    }
}

impl Session {
    pub async fn overview(&self) -> Result<Overview, ClientError> {
        self.retry(async || self.look().await).await
    }

    pub async fn look(&self) -> Result<Overview, ClientError> {
        let cluster = &self.cluster;
        cluster.refresh(&[]).await?;
        // Moves come first: one that ends meanwhile is then still shown, and none is missed.
        let moves = cluster.ask_any(LOOK_TIMEOUT, |_| ListPartitionReassignmentsRequest::default()).await?;
        // A user who may not describe the cluster still sees its own topics.
        if moves.error_code != ErrorCode::ClusterAuthorizationFailed.code() {
            check(moves.error_code, &moves.error_message)?;
        }
        let describe =
            |version| DescribeClusterRequest::default().with_include_fenced_brokers(version >= FENCED_BROKERS_FROM);
        let described = cluster.ask_any(LOOK_TIMEOUT, describe).await?;
        check(described.error_code, &described.error_message)?;
        let brokers = described.brokers.into_iter().map(|broker| {
            let (address, rack) =
                (Address::new(&*broker.host, broker.port as u16), broker.rack.map(|rack| rack.to_string()));
            (NodeId(*broker.broker_id), Broker { address, rack, is_fenced: broker.is_fenced })
        });
        let mut topics = BTreeMap::new();
        for mut topic in cluster.ask_any(LOOK_TIMEOUT, |_| MetadataRequest::default().with_topics(None)).await?.topics {
            topic.partitions.sort_by_key(|partition| partition.partition_index);
            let partitions = topic.partitions.iter().map(|partition| Partition {
                leader: Some(NodeId(*partition.leader_id)).filter(|leader| leader.0 >= 0),
                replicas: nodes(&partition.replica_nodes),
                isr: nodes(&partition.isr_nodes),
                moving: None,
            });
            let found = Topic {
                id: id_text(topic.topic_id).to_string(),
                is_internal: topic.is_internal,
                partitions: partitions.collect(),
            };
            topics.insert(topic.name.unwrap_or_default().to_string(), found);
        }
        for (name, found) in
            moves.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |found| (&topic.name, found)))
        {
            let without = |left_out: &[BrokerId]| {
                found.replicas.iter().filter(|id| !left_out.contains(id)).map(|id| NodeId(id.0)).collect()
            };
            if let Some(partition) = topics
                .get_mut(name.as_str())
                .and_then(|topic: &mut Topic| topic.partitions.get_mut(found.partition_index as usize))
            {
                partition.moving =
                    Some(Move { from: without(&found.adding_replicas), to: without(&found.removing_replicas) });
            }
        }
        Ok(Overview { cluster_id: described.cluster_id.to_string(), brokers: brokers.collect(), topics })
    }

    /// Brokers that do not answer are left out.
    pub async fn sizes(&self) -> Sizes {
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let ask = async |broker| (broker, self.cluster.ask_broker(broker, LOOK_TIMEOUT, &request).await);
        let mut sizes = Sizes::new();
        for (broker, answer) in join_all(self.cluster.brokers().into_iter().map(ask)).await {
            for topic in answer.into_iter().flat_map(|answer| answer.results).flat_map(|directory| directory.topics) {
                for found in topic.partitions {
                    sizes
                        .entry((topic.name.to_string(), found.partition_index))
                        .or_default()
                        .insert(broker, found.partition_size as u64);
                }
            }
        }
        sizes
    }

    /// Brokers leave out of their lists what a user may not describe, which would pass for healthy or for moved.
    pub async fn check_sees_all(&self, overview: &Overview, sizes: &Sizes) -> anyhow::Result<()> {
        let unlisted = sizes.keys().map(|(topic, _)| topic).filter(|topic| !overview.topics.contains_key(*topic));
        for topic in std::collections::BTreeSet::from_iter(unlisted) {
            if let Err(ClientError::Refused(refusal)) = self.cluster.describe(topic).await
                && refusal.kind() == ErrorCode::TopicAuthorizationFailed
            {
                anyhow::bail!("this needs the right to describe every topic, and {topic} is hidden from this user");
            }
        }
        Ok(())
    }

    pub async fn quorum(&self) -> Result<Quorum, ClientError> {
        let topic = TopicData::default()
            .with_topic_name(topic_name("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let answer = self
            .cluster
            .ask_any(QUORUM_TIMEOUT, |_| DescribeQuorumRequest::default().with_topics(vec![topic.clone()]))
            .await?;
        let failed = |code| {
            let is_denied = code == ErrorCode::ClusterAuthorizationFailed.code();
            let cause =
                if is_denied { "this needs the right to describe the cluster" } else { "no controller answers" };
            Refusal::check(code, || cause.into()).inspect_err(|_| self.cluster.ask_another())
        };
        failed(answer.error_code)?;
        let found = answer
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .next()
            .ok_or(std::io::Error::other("the answer is empty"))?;
        failed(found.error_code)?;
        // The times are on the clock of the broker that answers, and the leader's own is the present.
        let now_ms = found.current_voters.iter().map(|voter| voter.last_fetch_timestamp).max().unwrap_or(0);
        let voters = found.current_voters.iter().map(|voter| {
            let listener = answer
                .nodes
                .iter()
                .find(|node| node.node_id == voter.replica_id)
                .and_then(|node| node.listeners.first());
            let address = listener.map(|listener| Address::new(&*listener.host, listener.port));
            let silent_for = (voter.last_fetch_timestamp >= 0)
                .then(|| Duration::from_millis((now_ms - voter.last_fetch_timestamp) as u64));
            (NodeId(*voter.replica_id), Voter { directory: voter.replica_directory_id, address, silent_for })
        });
        Ok(Quorum { leader: NodeId(*found.leader_id), voters: voters.collect() })
    }
}
