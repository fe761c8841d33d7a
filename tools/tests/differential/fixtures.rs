//! The topics and groups that scenarios start from, and the requests that several areas need.

use anyhow::{Result, ensure};
use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::batches::Batch;
use crate::message::{NULL, message};
use crate::probe::Probe;

// The part that each node has in every partition of a topic from `Topic::create`.
pub const LEADER: i32 = 1;
pub const FOLLOWER: i32 = 2;
pub const BYSTANDER: i32 = 3;

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TIMEOUT_MS: i32 = 20_000;
pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
const NOT_READY: [ResponseError; 3] =
    [ResponseError::CoordinatorLoadInProgress, ResponseError::CoordinatorNotAvailable, ResponseError::NotCoordinator];

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
}

impl Topic {
    pub async fn create(probe: &Probe, name: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<Self> {
        let name = probe.name(name);
        let layout: Vec<_> = (0..partitions).map(|index| (index, &[LEADER, FOLLOWER][..])).collect();
        let request = create_topics(vec![with_settings(placed_topic(&name, &layout), settings)]);
        let codes: Vec<_> = probe.call(LEADER, &request).await?.topics.iter().map(|topic| topic.error_code).collect();
        ensure!(codes == [0], "creating a topic with {settings:?} gave {codes:?}");
        let topic = Self::spread(probe, &name, partitions).await?;
        // A broker may list a partition a moment before it leads it.
        let ends: Vec<_> = (0..partitions).map(|index| (index, LATEST)).collect();
        let is_led = |answer: &ListOffsetsResponse| {
            answer.topics.iter().flat_map(|topic| &topic.partitions).all(|partition| partition.error_code == 0)
        };
        probe.wait_for("a leader", LEADER, &list_offsets(&topic, &ends), is_led).await?;
        Ok(topic)
    }

    /// Waits until every broker knows the topic with this many partitions.
    pub async fn spread(probe: &Probe, name: &str, partitions: i32) -> Result<Self> {
        let is_whole = |answer: &MetadataResponse| {
            let all = answer.topics.iter().flat_map(|topic| &topic.partitions);
            all.filter(|partition| partition.leader_id.0 > 0).count() == partitions as usize
        };
        let request = lookup(name);
        probe.at_newest().wait_everywhere("a topic to spread", &request, is_whole).await?;
        let id = probe.at_newest().call(LEADER, &request).await?.topics.pop().unwrap_or_default().topic_id;
        probe.name_topic(id, name);
        Ok(Self { name: name.into(), id })
    }

    pub fn unknown(probe: &Probe) -> Self {
        let topic = Self { name: probe.name("unknown"), id: Uuid::from_u128(0x0123_4567_89ab_cdef << 32) };
        probe.name_topic(topic.id, &topic.name);
        topic
    }

    pub async fn append(&self, probe: &Probe, partition: i32, batch: &Batch) -> Result<()> {
        let answer = probe.call(LEADER, &produce(self, &[(partition, batch.bytes())])).await?;
        let partitions = answer.responses.iter().flat_map(|topic| &topic.partition_responses);
        let codes: Vec<_> = partitions.map(|partition| partition.error_code).collect();
        ensure!(codes == [0], "appending gave {codes:?}");
        Ok(())
    }

    pub async fn delete(&self, probe: &Probe) -> Result<()> {
        probe.call(LEADER, &delete_topics(probe, &[&self.name])).await?;
        self.gone(probe).await
    }

    pub async fn gone(&self, probe: &Probe) -> Result<()> {
        let is_gone = |answer: &MetadataResponse| answer.topics.iter().all(|topic| topic.partitions.is_empty());
        probe.at_newest().wait_everywhere("a topic to go", &lookup(&self.name), is_gone).await
    }
}

pub struct Group {
    pub id: String,
    pub coordinator: i32,
}

impl Group {
    /// Waits until the group has a coordinator that is ready for it.
    pub async fn find(probe: &Probe, name: &str) -> Result<Self> {
        Self::find_exactly(probe, &probe.name(name)).await
    }

    pub async fn find_exactly(probe: &Probe, id: &str) -> Result<Self> {
        let (request, is_found) = (find_coordinator(probe, id), |answer: &_| Self::coordinator_in(answer) > 0);
        let coordinator = Self::coordinator_in(&probe.wait_for("a coordinator", LEADER, &request, is_found).await?);
        // The first group of a cluster's life finds its coordinator still loading.
        let is_ready = |answer: &DescribeGroupsResponse| {
            answer.groups.iter().all(|group| NOT_READY.iter().all(|error| error.code() != group.error_code))
        };
        let request = message!(DescribeGroupsRequest { groups: &[id][..] });
        probe.wait_for("a coordinator to load", coordinator, &request, is_ready).await?;
        Ok(Self { id: id.into(), coordinator })
    }

    pub fn coordinator_in(answer: &FindCoordinatorResponse) -> i32 {
        answer.coordinators.first().map_or(answer.node_id, |found| found.node_id).0
    }

    pub fn wrong_broker(&self) -> i32 {
        self.coordinator % 3 + 1
    }
}

pub async fn delete_own_topics(probe: &Probe) -> Result<()> {
    let topics = probe.call(LEADER, &MetadataRequest::default().with_topics(None)).await?.topics;
    let names = topics.iter().filter_map(|topic| Some(topic.name.as_ref()?.as_str()));
    probe.call(LEADER, &delete_topics(probe, &names.filter(|name| probe.owns(name)).collect::<Vec<_>>())).await?;
    Ok(())
}

pub fn metadata(names: &[&str]) -> MetadataRequest {
    let topics = names.iter().map(|name| message!(MetadataRequestTopic { name: *name }));
    MetadataRequest::default().with_topics(Some(topics.collect()))
}

/// Needs version 4, before which asking for a topic creates it.
pub fn lookup(name: &str) -> MetadataRequest {
    metadata(&[name]).with_allow_auto_topic_creation(false)
}

pub fn find_coordinator(probe: &Probe, key: &str) -> FindCoordinatorRequest {
    match probe.version(ApiKey::FindCoordinator) {
        ..4 => message!(FindCoordinatorRequest { key }),
        _ => message!(FindCoordinatorRequest { coordinator_keys: &[key][..] }),
    }
}

pub fn create_topics(topics: Vec<CreatableTopic>) -> CreateTopicsRequest {
    message!(CreateTopicsRequest { topics, timeout_ms: TIMEOUT_MS })
}

pub fn new_topic(name: &str, num_partitions: i32, replication_factor: i16) -> CreatableTopic {
    message!(CreatableTopic { name, num_partitions, replication_factor })
}

pub fn placed_topic(name: &str, layout: &[(i32, &[i32])]) -> CreatableTopic {
    let place = |&(partition_index, broker_ids): &(i32, &[i32])| {
        message!(CreatableReplicaAssignment { partition_index, broker_ids })
    };
    new_topic(name, -1, -1).with_assignments(layout.iter().map(place).collect())
}

pub fn with_settings(topic: CreatableTopic, settings: &[(&str, &str)]) -> CreatableTopic {
    topic.with_configs(settings.iter().map(|&(name, value)| message!(CreatableTopicConfig { name, value })).collect())
}

pub fn delete_topics(probe: &Probe, names: &[&str]) -> DeleteTopicsRequest {
    let request = DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
    match probe.version(ApiKey::DeleteTopics) {
        ..6 => message!(request, DeleteTopicsRequest { topic_names: names }),
        _ => request.with_topics(names.iter().map(|name| message!(DeleteTopicState { name: *name })).collect()),
    }
}

pub fn produce(topic: &Topic, batches: &[(i32, Bytes)]) -> ProduceRequest {
    let data = |(index, records): &(i32, Bytes)| {
        PartitionProduceData::default().with_index(*index).with_records(Some(records.clone()))
    };
    let partition_data: Vec<_> = batches.iter().map(data).collect();
    let topic = message!(TopicProduceData { name: &topic.name, topic_id: topic.id, partition_data });
    message!(ProduceRequest { acks: -1, timeout_ms: TIMEOUT_MS, topic_data: vec![topic] })
}

pub fn init_producer_id() -> InitProducerIdRequest {
    message!(InitProducerIdRequest { transactional_id: NULL, transaction_timeout_ms: i32::MAX })
}

/// From an offset of each partition, without waiting.
pub fn fetch(topic: &Topic, positions: &[(i32, i64)]) -> FetchRequest {
    let position = |&(partition, fetch_offset): &(i32, i64)| {
        message!(FetchPartition { partition, fetch_offset, partition_max_bytes: 1 << 20 })
    };
    let partitions: Vec<_> = positions.iter().map(position).collect();
    FetchRequest::default().with_topics(vec![message!(FetchTopic {
        topic: &topic.name,
        topic_id: topic.id,
        partitions
    })])
}

pub fn list_offsets(topic: &Topic, times: &[(i32, i64)]) -> ListOffsetsRequest {
    let time =
        |&(partition_index, timestamp): &(i32, i64)| message!(ListOffsetsPartition { partition_index, timestamp });
    let partitions: Vec<_> = times.iter().map(time).collect();
    let topics = vec![message!(ListOffsetsTopic { name: &topic.name, partitions })];
    message!(ListOffsetsRequest { replica_id: -1, topics, timeout_ms: TIMEOUT_MS })
}
