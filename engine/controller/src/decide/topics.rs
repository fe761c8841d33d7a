//! Creating, growing and deleting topics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ringwake_wire::{Epoch, ErrorCode, NodeId, Refusal, TopicId};
use serde::{Deserialize, Serialize};

use super::election::settle;
use super::placement::Placer;
use crate::settings::Settings;
use crate::{Image, Partition, Record, Topic};

pub const METADATA_TOPIC: &str = "__cluster_metadata";
const MAX_NAME_LENGTH: usize = 249;
const MAX_PARTITIONS_PER_REQUEST: usize = 10_000;
const MAX_PARTITIONS: usize = 200_000;
const USUAL_REPLICATION_FACTOR: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewTopic {
    /// Drawn by the broker, so that a repeated request is known for what it is.
    pub id: TopicId,
    pub name: String,
    pub layout: Layout,
    pub settings: Settings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Layout {
    Counted { partitions: usize, replication_factor: Option<usize> },
    Assigned(Vec<Vec<NodeId>>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Growth {
    /// Drawn by the broker, so that a repeated request is known for what it is.
    pub token: u64,
    pub name: String,
    /// How many partitions it is to have.
    pub count: i32,
    /// The replicas of the new ones.
    pub assigned: Option<Vec<Vec<NodeId>>>,
}

pub fn check_topic_name(name: &str) -> Result<(), Refusal> {
    let refuse = |cause: &str| Err(Refusal::new(ErrorCode::InvalidTopicException, format!("a topic's name {cause}")));
    if ["", ".", ".."].contains(&name) {
        refuse("cannot be empty, \".\" or \"..\"")
    } else if name.len() > MAX_NAME_LENGTH {
        refuse(&format!("can be at most {MAX_NAME_LENGTH} characters long"))
    } else if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
        refuse("may hold only ASCII letters, digits, '.', '_' and '-'")
    } else {
        Ok(())
    }
}

/// `expected` are brokers that belong to the cluster even if they have not registered yet.
pub fn create_topics(
    image: &Image,
    expected: &BTreeSet<NodeId>,
    requested: &[NewTopic],
    max_replicas: usize,
) -> (Vec<Record>, Vec<Result<Arc<Topic>, Refusal>>) {
    let mut creation = Creation::new(image, expected, max_replicas);
    let outcomes: Vec<_> = requested.iter().map(|new| creation.create(new)).collect();
    let created = outcomes.iter().flatten().filter(|topic| !image.topics.contains_key(&topic.id));
    (created.cloned().map(Record::Topic).collect(), outcomes)
}

/// No topic may be named twice.
pub fn grow_topics(
    image: &Image,
    requested: &[Growth],
    max_replicas: usize,
) -> (Vec<Record>, Vec<Result<(), Refusal>>) {
    let (mut creation, mut records) = (Creation::new(image, &BTreeSet::new(), max_replicas), vec![]);
    let outcomes = requested.iter().map(|growth| creation.grow(growth).map(|grown| records.extend(grown)));
    let outcomes = outcomes.collect();
    (records, outcomes)
}

pub fn delete_topic(image: &Image, name: Option<&str>, id: TopicId) -> Result<(TopicId, String), Refusal> {
    let topic = match name {
        Some(name) => image.topic_named(name).ok_or(ErrorCode::UnknownTopicOrPartition),
        None => image.topics.get(&id).ok_or(ErrorCode::UnknownTopicId),
    };
    topic.map(|topic| (topic.id, topic.name.clone())).map_err(|code| Refusal::new(code, "there is no such topic"))
}

/// Kafka refuses names that differ only in '.' and '_', since metrics would confuse them.
fn collision_key(name: &str) -> String {
    name.replace('.', "_")
}

struct Creation<'a> {
    image: &'a Image,
    placer: Placer<'a>,
    cluster: BTreeSet<NodeId>,
    names: BTreeMap<String, String>,
    room: usize,
    /// On any one broker.
    max_replicas: usize,
}

impl<'a> Creation<'a> {
    fn new(image: &'a Image, expected: &BTreeSet<NodeId>, max_replicas: usize) -> Self {
        let existing: usize = image.topics.values().map(|topic| topic.partitions.len()).sum();
        Self {
            image,
            placer: Placer::new(image),
            cluster: image.brokers.keys().chain(expected).copied().collect(),
            names: image.topic_ids.keys().map(|name| (collision_key(name), name.clone())).collect(),
            room: MAX_PARTITIONS.saturating_sub(existing).min(MAX_PARTITIONS_PER_REQUEST),
            max_replicas,
        }
    }

    fn create(&mut self, new: &NewTopic) -> Result<Arc<Topic>, Refusal> {
        if let Some(topic) = self.image.topics.get(&new.id) {
            return Ok(topic.clone());
        }
        self.check_name(&new.name)?;

        let mut topic = Topic {
            id: new.id,
            name: new.name.clone(),
            settings: new.settings.clone(),
            last_growth: 0,
            inherited_producers_below: self.image.producer_id_at_last_deletion,
            partitions: vec![],
        };
        self.add_partitions(&mut topic, &new.layout)?;
        self.names.insert(collision_key(&new.name), new.name.clone());
        Ok(Arc::new(topic))
    }

    fn grow(&mut self, growth: &Growth) -> Result<Option<Record>, Refusal> {
        let topic = self.image.topic_named(&growth.name).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let (has, factor) = (topic.partitions.len(), topic.partitions[0].target().len());
        let partitions = (growth.count.max(0) as usize).saturating_sub(has);
        let layout = match &growth.assigned {
            _ if topic.last_growth == growth.token => return Ok(None),
            _ if partitions == 0 => {
                let reason = format!("the topic has {has} partitions, and can only be given more");
                return Err(Refusal::new(ErrorCode::InvalidPartitions, reason));
            }
            Some(assigned) if assigned.len() != partitions || assigned[0].len() != factor => {
                let reason =
                    format!("the assignment must name {factor} brokers for each of {partitions} new partitions");
                return Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, reason));
            }
            Some(assigned) => Layout::Assigned(assigned.clone()),
            None => Layout::Counted { partitions, replication_factor: Some(factor) },
        };
        let mut grown = Topic { last_growth: growth.token, ..Topic::clone(topic) };
        self.add_partitions(&mut grown, &layout).map(|()| Some(Record::Topic(grown.into())))
    }

    fn add_partitions(&mut self, topic: &mut Topic, layout: &Layout) -> Result<(), Refusal> {
        let (count, replication_factor) = self.check_layout(layout)?;
        // A refused topic must leave no load behind, and uses up room all the same, which bounds a request's work.
        let mut placer = self.placer.clone();
        self.room -= count;
        placer.start_topic(topic);
        for index in 0..count {
            let replicas = match layout {
                Layout::Counted { .. } => placer.choose(replication_factor),
                Layout::Assigned(assigned) => assigned[index].clone(),
            };
            if let Some(full) = replicas.iter().find(|node| placer.replicas_on(**node) >= self.max_replicas) {
                let reason = format!("broker {full} would hold more than max.broker.partitions, {}", self.max_replicas);
                return Err(Refusal::new(ErrorCode::PolicyViolation, reason));
            }
            let mut partition = Partition {
                created_in: self.image.version + 1,
                slots: placer.assign(&replicas),
                leader: None,
                epoch: Epoch::NONE,
                version: 0,
                isr: replicas.clone(),
                replicas,
                reassignment: None,
                eligible: BTreeMap::new(),
                last_unclean_epoch: Epoch::NONE,
            };
            settle(self.image, topic, &mut partition, |_| true);
            topic.partitions.push(partition);
        }
        self.placer = placer;
        Ok(())
    }

    fn check_name(&self, name: &str) -> Result<(), Refusal> {
        check_topic_name(name)?;
        match self.names.get(&collision_key(name)) {
            _ if name == METADATA_TOPIC => {
                Err(Refusal::new(ErrorCode::InvalidRequest, "that name stands for the controller's log"))
            }
            Some(taken) if taken == name => {
                Err(Refusal::new(ErrorCode::TopicAlreadyExists, format!("topic '{name}' already exists")))
            }
            Some(taken) => {
                Err(Refusal::new(ErrorCode::InvalidTopicException, format!("topic '{name}' collides with '{taken}'")))
            }
            None => Ok(()),
        }
    }

    /// Gives the number of partitions and the replication factor.
    fn check_layout(&self, layout: &Layout) -> Result<(usize, usize), Refusal> {
        let (count, factor) = match layout {
            Layout::Counted { partitions, replication_factor } => {
                (*partitions, replication_factor.unwrap_or(USUAL_REPLICATION_FACTOR.min(self.cluster.len())))
            }
            Layout::Assigned(assigned) => (assigned.len(), self.check_assignment(assigned)?),
        };
        if count > self.room {
            let limits = format!(
                "a request may create {MAX_PARTITIONS_PER_REQUEST} partitions, and a cluster may hold {MAX_PARTITIONS}"
            );
            Err(Refusal::new(ErrorCode::PolicyViolation, limits))
        } else if factor > self.cluster.len() {
            let reason =
                format!("replication factor {factor} needs more brokers than the {} there are", self.cluster.len());
            Err(Refusal::new(ErrorCode::InvalidReplicationFactor, reason))
        } else if factor > self.image.brokers.len() {
            Err(not_started_yet())
        } else {
            Ok((count, factor))
        }
    }

    fn check_assignment(&self, assigned: &[Vec<NodeId>]) -> Result<usize, Refusal> {
        let refuse = |reason: String| Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, reason));
        let factor = assigned.first().map_or(0, Vec::len);
        for (index, replicas) in assigned.iter().enumerate() {
            if replicas.is_empty() || replicas.len() != factor {
                return refuse("every partition needs the same number of replicas, and at least one".into());
            } else if replicas.iter().collect::<BTreeSet<_>>().len() < factor {
                return refuse(format!("partition {index} names a broker twice"));
            } else if let Some(unknown) = replicas.iter().find(|node| !self.cluster.contains(node)) {
                return refuse(format!("partition {index} names broker {unknown}, which is not in the cluster"));
            } else if replicas.iter().any(|node| !self.image.brokers.contains_key(node)) {
                return Err(not_started_yet());
            } else if !replicas.iter().any(|node| self.image.is_live(*node)) {
                return refuse(format!("every broker of partition {index} is down"));
            }
        }
        Ok(factor)
    }
}

/// Passes by itself, so the broker asks again.
fn not_started_yet() -> Refusal {
    Refusal::new(ErrorCode::LeaderNotAvailable, "some of the brokers that the topic needs have not started yet")
}
