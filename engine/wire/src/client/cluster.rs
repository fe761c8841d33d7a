//! Routing: which broker leads what, a connection to each, and the requests that any client needs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    BrokerId, CreateTopicsRequest, DeleteTopicsRequest, InitProducerIdRequest, MetadataRequest,
};
use kafka_protocol::protocol::Request;
use ringwake_runtime::net::Address;
use ringwake_runtime::sync::Budget;
use ringwake_runtime::{now, sleep, timeout};

use super::{ClientError, Connection, Security};
use crate::batch::Sequence;
use crate::codec::{malformed, text, topic_name};
use crate::{Epoch, NodeId, ProducerId, Refusal};

const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Short, so that a silent broker does not keep a client from asking another.
pub(super) const METADATA_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(25);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionInfo {
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
}

#[derive(Clone, Debug, Default)]
pub struct TopicSpec {
    pub name: String,
    pub partitions: i32,
    pub replication_factor: i16,
    /// Each partition's replicas, in place of the two counts.
    pub assignments: Vec<Vec<NodeId>>,
    pub settings: Vec<(String, String)>,
}

struct Link {
    /// One caller connects at a time; the others then share its connection.
    turn: Rc<Budget>,
    connection: RefCell<Option<Rc<Connection>>>,
}

pub struct Cluster {
    bootstrap: Vec<Address>,
    security: Security,
    brokers: RefCell<BTreeMap<NodeId, Address>>,
    topics: RefCell<BTreeMap<String, Vec<PartitionInfo>>>,
    links: RefCell<BTreeMap<(Address, Purpose), Rc<Link>>>,
    /// Which address answers questions that any broker can. It moves on after a failure.
    asked: Cell<usize>,
}

/// Answers come in order, so questions must not share a connection with requests that wait.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Data,
    Questions,
}

impl Cluster {
    pub fn new(bootstrap: Vec<Address>) -> Rc<Self> {
        Self::secured(bootstrap, Security::default())
    }

    pub fn secured(bootstrap: Vec<Address>, security: Security) -> Rc<Self> {
        assert!(!bootstrap.is_empty());
        let (brokers, topics, links, asked) = Default::default();
        Rc::new(Self { bootstrap, security, brokers, topics, links, asked })
    }

    /// Another client of the same cluster, which knows what this one knows and has connections of its own.
    pub fn fork(&self) -> Rc<Self> {
        let other = Self::secured(self.bootstrap.clone(), self.security.clone());
        other.brokers.replace(self.brokers.borrow().clone());
        other.topics.replace(self.topics.borrow().clone());
        other
    }

    /// The brokers in the last metadata.
    pub fn brokers(&self) -> Vec<NodeId> {
        self.brokers.borrow().keys().copied().collect()
    }

    /// A topic's partitions as last heard.
    pub fn known_partitions(&self, topic: &str) -> Vec<PartitionInfo> {
        self.topics.borrow().get(topic).cloned().unwrap_or_default()
    }

    /// The leader as last heard.
    pub fn leader(&self, topic: &str, partition: i32) -> Option<(NodeId, Epoch)> {
        let topics = self.topics.borrow();
        let info = topics.get(topic)?.get(partition as usize)?;
        Some((info.leader?, info.epoch))
    }

    /// Takes a broker's hint, unless something newer is known.
    pub fn learn_leader(&self, topic: &str, partition: i32, leader: NodeId, epoch: Epoch) {
        let mut topics = self.topics.borrow_mut();
        let known = topics.get_mut(topic).and_then(|partitions| partitions.get_mut(partition as usize));
        if let Some(stale) = known.filter(|known| leader.0 >= 0 && known.epoch < epoch) {
            (stale.leader, stale.epoch) = (Some(leader), epoch);
        }
    }

    /// The connection for produce and fetch requests to a broker.
    pub async fn connection(&self, broker: NodeId) -> io::Result<Rc<Connection>> {
        self.connect(self.address(broker)?, Purpose::Data).await
    }

    pub(super) fn address(&self, broker: NodeId) -> io::Result<Address> {
        let address = self.brokers.borrow().get(&broker).cloned();
        address.ok_or_else(|| io::Error::other(format!("broker {broker} is not in the metadata")))
    }

    async fn connect(&self, address: Address, purpose: Purpose) -> io::Result<Rc<Connection>> {
        let new_link = || Rc::new(Link { turn: Budget::new(1), connection: RefCell::default() });
        let link = self.links.borrow_mut().entry((address.clone(), purpose)).or_insert_with(new_link).clone();
        let _turn = link.turn.acquire(1).await;
        let usable = link.connection.borrow().clone().filter(|connection| !connection.is_broken());
        let connection = match usable {
            Some(connection) => connection,
            None => Rc::new(Connection::open_with(&address, &self.security).await?),
        };
        link.connection.replace(Some(connection.clone()));
        Ok(connection)
    }

    pub(super) async fn ask<R: Request>(
        &self,
        address: Address,
        limit: Duration,
        build: impl Fn(i16) -> R,
    ) -> io::Result<R::Response> {
        self.ask_up_to(address, i16::MAX, limit, build).await
    }

    pub(super) async fn ask_up_to<R: Request>(
        &self,
        address: Address,
        max_version: i16,
        limit: Duration,
        build: impl Fn(i16) -> R,
    ) -> io::Result<R::Response> {
        let silent = || io::Error::new(io::ErrorKind::TimedOut, format!("{address} did not answer in {limit:?}"));
        let connecting = self.connect(address.clone(), Purpose::Questions);
        // A handshake and a login take several more round trips.
        let is_plain = self.security.tls.is_none() && self.security.login.is_none();
        let connection = timeout(if is_plain { limit } else { limit * 4 }, connecting).await.ok_or_else(silent)??;
        let version = connection.version::<R>().min(max_version);
        let answer = timeout(limit, connection.call_at(version, &build(version))).await;
        answer.unwrap_or_else(|| {
            connection.abandon(&silent().to_string());
            Err(silent())
        })
    }

    /// Puts a request, built for the version in use, to whichever broker answers such questions.
    pub async fn ask_any<R: Request>(&self, limit: Duration, build: impl Fn(i16) -> R) -> io::Result<R::Response> {
        let turn = self.asked.get();
        let known: Vec<_> = self.bootstrap.iter().chain(self.brokers.borrow().values()).cloned().collect();
        let answer = self.ask(known[turn % known.len()].clone(), limit, build).await;
        if answer.is_err() {
            self.asked.set(turn + 1);
        }
        answer
    }

    pub async fn ask_broker<R: Request + Clone>(
        &self,
        broker: NodeId,
        limit: Duration,
        request: &R,
    ) -> io::Result<R::Response> {
        self.ask(self.address(broker)?, limit, |_| request.clone()).await
    }

    /// Repeats `attempt` while it fails in a way that may pass, for up to `limit`.
    pub async fn retry<T>(
        limit: Duration,
        attempt: impl AsyncFn() -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let deadline = now() + limit;
        loop {
            match attempt().await {
                Err(error) if error.is_retriable() && now() < deadline => sleep(RETRY_PAUSE).await,
                outcome => return outcome,
            }
        }
    }

    /// Asks one broker about the brokers and the given topics, which are not created by asking.
    pub async fn refresh(&self, topics: &[&str]) -> Result<(), ClientError> {
        let topic = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(Some(topics.iter().map(topic).collect()))
            .with_allow_auto_topic_creation(false);
        let metadata = self.ask_any(METADATA_TIMEOUT, |_| request.clone()).await?;
        let brokers = metadata.brokers.iter();
        self.brokers.replace(brokers.map(|b| (NodeId(*b.node_id), Address::new(&*b.host, b.port as u16))).collect());
        for mut topic in metadata.topics {
            let name = topic.name.unwrap_or_default().to_string();
            Refusal::check(topic.error_code, || format!("topic {name}")).inspect_err(|_| self.ask_another())?;
            topic.partitions.sort_by_key(|partition| partition.partition_index);
            let nodes = |ids: &[BrokerId]| ids.iter().map(|id| NodeId(id.0)).collect();
            let mut topics = self.topics.borrow_mut();
            let known = topics.entry(name).or_default();
            for (index, partition) in topic.partitions.iter().enumerate() {
                let info = PartitionInfo {
                    leader: Some(NodeId(*partition.leader_id)).filter(|leader| leader.0 >= 0),
                    epoch: Epoch(partition.leader_epoch),
                    replicas: nodes(&partition.replica_nodes),
                    isr: nodes(&partition.isr_nodes),
                };
                match known.get_mut(index) {
                    Some(known) if known.epoch > info.epoch => {}
                    Some(known) => *known = info,
                    None => known.push(info),
                }
            }
        }
        Ok(())
    }

    /// Puts the next question to another broker, since this one may be out of touch.
    pub fn ask_another(&self) {
        self.asked.set(self.asked.get() + 1);
    }

    pub async fn describe(&self, topic: &str) -> Result<Vec<PartitionInfo>, ClientError> {
        self.refresh(&[topic]).await?;
        let partitions = Some(self.known_partitions(topic)).filter(|partitions| !partitions.is_empty());
        Ok(partitions.ok_or_else(|| malformed("the metadata left out the topic"))?)
    }

    pub async fn create_topic(&self, spec: &TopicSpec) -> Result<(), ClientError> {
        let setting = |(name, value): &(String, String)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        };
        let assignment = |(index, replicas): (i32, &Vec<NodeId>)| {
            let brokers = replicas.iter().map(|node| BrokerId(node.0)).collect();
            CreatableReplicaAssignment::default().with_partition_index(index).with_broker_ids(brokers)
        };
        let counted = spec.assignments.is_empty();
        let topic = CreatableTopic::default()
            .with_name(topic_name(&spec.name))
            .with_num_partitions(if counted { spec.partitions } else { -1 })
            .with_replication_factor(if counted { spec.replication_factor } else { -1 })
            .with_assignments((0..).zip(&spec.assignments).map(assignment).collect())
            .with_configs(spec.settings.iter().map(setting).collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(admin_timeout_ms());
        for result in self.ask_any(ADMIN_TIMEOUT, |_| request.clone()).await?.topics {
            Refusal::check(result.error_code, || result.error_message.unwrap_or_default().to_string())?;
        }
        self.topics.borrow_mut().remove(&spec.name);
        Ok(())
    }

    pub async fn delete_topic(&self, name: &str) -> Result<(), ClientError> {
        let request = |version| {
            let request = DeleteTopicsRequest::default().with_timeout_ms(admin_timeout_ms());
            match version {
                6.. => request.with_topics(vec![DeleteTopicState::default().with_name(Some(topic_name(name)))]),
                _ => request.with_topic_names(vec![topic_name(name)]),
            }
        };
        for result in self.ask_any(ADMIN_TIMEOUT, request).await?.responses {
            Refusal::check(result.error_code, || result.error_message.unwrap_or_default().to_string())?;
        }
        self.topics.borrow_mut().remove(name);
        Ok(())
    }

    /// A new idempotent producer's first sequence.
    pub async fn init_producer(&self) -> Result<Sequence, ClientError> {
        let request =
            InitProducerIdRequest::default().with_transactional_id(None).with_transaction_timeout_ms(i32::MAX);
        let answer = self.ask_any(ADMIN_TIMEOUT, |_| request.clone()).await?;
        Refusal::check(answer.error_code, || "no producer id".into()).inspect_err(|_| self.ask_another())?;
        Ok(Sequence { producer: ProducerId(*answer.producer_id), producer_epoch: answer.producer_epoch, first: 0 })
    }
}

/// The broker gives up first, so that its reason is heard.
fn admin_timeout_ms() -> i32 {
    ADMIN_TIMEOUT.as_millis() as i32 / 2
}
