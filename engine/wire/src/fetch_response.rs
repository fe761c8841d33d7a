//! Encodes Fetch answers without copying record batches, which the message library's encoder would.

use bytes::{BufMut, BytesMut};
use kafka_protocol::messages::fetch_response::{LeaderIdAndEpoch, NodeEndpoint};
use kafka_protocol::messages::{FetchResponse, TopicName};
use kafka_protocol::protocol::Encodable;

use crate::batch::Entry;
use crate::codec::response_header;
use crate::gather::Gather;
use crate::records::put_unsigned_varint;
use crate::{Epoch, NodeId, Offset, ProducerId, TopicId};

const CURRENT_LEADER_TAG: u8 = 1;
const NODE_ENDPOINTS_TAG: u8 = 0;

#[derive(Debug, Default)]
pub struct Fetched {
    pub throttle_time_ms: i32,
    pub error_code: i16,
    pub session_id: i32,
    pub topics: Vec<FetchedTopic>,
    /// Where the leaders named in `current_leader` listen.
    pub endpoints: Vec<NodeEndpoint>,
}

#[derive(Debug)]
pub struct FetchedTopic {
    pub name: TopicName,
    pub id: TopicId,
    pub partitions: Vec<FetchedPartition>,
}

#[derive(Debug)]
pub struct FetchedPartition {
    pub index: i32,
    pub error_code: i16,
    pub high_watermark: Offset,
    pub log_start: Offset,
    pub last_stable: Offset,
    /// Each with its first offset, for a client that reads only what is committed.
    pub aborted: Option<Vec<(ProducerId, Offset)>>,
    /// The replica that the client should read from instead.
    pub preferred_replica: Option<NodeId>,
    pub current_leader: Option<(NodeId, Epoch)>,
    pub entries: Vec<Entry>,
}

struct Writer {
    frame: Gather,
    version: i16,
}

impl Writer {
    fn flexible(&self) -> bool {
        self.version >= 12
    }

    fn out(&mut self) -> &mut BytesMut {
        self.frame.fields()
    }

    fn length(&mut self, length: usize) {
        match self.flexible() {
            true => put_unsigned_varint(self.out(), length as u64 + 1),
            false => self.out().put_i32(length as i32),
        }
    }

    /// Ends a structure with its only tagged field, or with none.
    fn tagged(&mut self, tag: u8, field: Option<BytesMut>) {
        if !self.flexible() {
            return;
        }
        self.out().put_u8(field.is_some().into());
        if let Some(field) = field {
            self.out().put_u8(tag);
            put_unsigned_varint(self.out(), field.len() as u64);
            self.out().put(field);
        }
    }

    fn encoded(&self, mut field: BytesMut, items: &[impl Encodable]) -> BytesMut {
        items.iter().for_each(|item| item.encode(&mut field, self.version).expect("the version has these fields"));
        field
    }

    fn topic(&mut self, topic: &FetchedTopic) {
        match self.version {
            13.. => self.out().put_slice(topic.id.0.as_bytes()),
            12 => self.length(topic.name.len()),
            _ => self.out().put_i16(topic.name.len() as i16),
        }
        if self.version < 13 {
            self.out().put_slice(topic.name.as_bytes());
        }
        self.length(topic.partitions.len());
        topic.partitions.iter().for_each(|partition| self.partition(partition));
        self.tagged(0, None);
    }

    fn partition(&mut self, partition: &FetchedPartition) {
        self.out().put_i32(partition.index);
        self.out().put_i16(partition.error_code);
        self.out().put_i64(partition.high_watermark.0);
        self.out().put_i64(partition.last_stable.0);
        if self.version >= 5 {
            self.out().put_i64(partition.log_start.0);
        }
        match (&partition.aborted, self.flexible()) {
            (Some(aborted), _) => self.length(aborted.len()),
            (None, true) => self.out().put_u8(0),
            (None, false) => self.out().put_i32(-1),
        }
        for (producer, first) in partition.aborted.iter().flatten() {
            self.out().put_i64(producer.0);
            self.out().put_i64(first.0);
            self.tagged(0, None);
        }
        if self.version >= 11 {
            self.out().put_i32(partition.preferred_replica.map_or(-1, |node| node.0));
        }
        self.length(partition.entries.iter().map(|entry| entry.batch.size()).sum());
        for entry in &partition.entries {
            entry.put_prefix(self.out());
            self.frame.payload(entry.batch.body());
        }
        let leader = partition.current_leader.filter(|_| self.flexible()).map(|(leader, epoch)| {
            let leader = LeaderIdAndEpoch::default().with_leader_id(leader.0.into()).with_leader_epoch(epoch.0);
            self.encoded(BytesMut::new(), &[leader])
        });
        self.tagged(CURRENT_LEADER_TAG, leader);
    }
}

impl Fetched {
    pub fn encode(&self, correlation_id: i32, version: i16) -> Gather {
        let mut writer = Writer { frame: response_header::<FetchResponse>(correlation_id, version), version };
        writer.out().put_i32(self.throttle_time_ms);
        if version >= 7 {
            writer.out().put_i16(self.error_code);
            writer.out().put_i32(self.session_id);
        }
        writer.length(self.topics.len());
        self.topics.iter().for_each(|topic| writer.topic(topic));
        let endpoints = (version >= 16 && !self.endpoints.is_empty()).then(|| {
            let mut count = BytesMut::new();
            put_unsigned_varint(&mut count, self.endpoints.len() as u64 + 1);
            writer.encoded(count, &self.endpoints)
        });
        writer.tagged(NODE_ENDPOINTS_TAG, endpoints);
        writer.frame
    }
}
