//! Group members of both protocols, each building the requests that a client in its state would send.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::protocol::Encodable;

use super::prelude::*;
use super::settings::{Change, GROUP, Resource, value_in};

/// Long enough that no member expires in a scenario.
const SESSION_TIMEOUT_MS: i32 = 120_000;

#[derive(Clone)]
pub struct Classic<'a> {
    probe: &'a Probe,
    group: &'a Group,
    pub id: String,
    pub instance: Option<&'a str>,
    pub generation: i32,
    pub protocol_type: &'a str,
    pub protocols: Vec<(&'a str, Bytes)>,
}

impl<'a> Classic<'a> {
    pub fn new(probe: &'a Probe, group: &'a Group, topic: &str) -> Self {
        let protocols = vec![("range", embed(&message!(ConsumerProtocolSubscription { topics: &[topic][..] })))];
        Self { probe, group, id: String::new(), instance: None, generation: -1, protocol_type: "consumer", protocols }
    }

    pub fn join(&self) -> JoinGroupRequest {
        let protocol = |(name, metadata): &(&str, Bytes)| {
            message!(JoinGroupRequestProtocol { name: *name, metadata: metadata.clone() })
        };
        message!(JoinGroupRequest {
            group_id: &self.group.id,
            member_id: &self.id,
            group_instance_id: self.instance,
            session_timeout_ms: SESSION_TIMEOUT_MS,
            rebalance_timeout_ms: SESSION_TIMEOUT_MS,
            protocol_type: self.protocol_type,
            protocols: self.protocols.iter().map(protocol).collect::<Vec<_>>(),
        })
    }

    pub fn sync(&self, assignments: &[(&str, Bytes)]) -> SyncGroupRequest {
        let assign = |(member_id, assignment): &(&str, Bytes)| {
            message!(SyncGroupRequestAssignment { member_id: *member_id, assignment: assignment.clone() })
        };
        message!(SyncGroupRequest {
            group_id: &self.group.id,
            member_id: &self.id,
            group_instance_id: self.instance,
            generation_id: self.generation,
            protocol_type: self.protocol_type,
            protocol_name: self.protocols[0].0,
            assignments: assignments.iter().map(assign).collect::<Vec<_>>(),
        })
    }

    pub fn heartbeat(&self) -> HeartbeatRequest {
        let request = message!(HeartbeatRequest { group_id: &self.group.id, generation_id: self.generation });
        message!(request, HeartbeatRequest { member_id: &self.id, group_instance_id: self.instance })
    }

    pub fn leave(&self) -> LeaveGroupRequest {
        let request = message!(LeaveGroupRequest { group_id: &self.group.id });
        let member = message!(MemberIdentity { member_id: &self.id, group_instance_id: self.instance });
        match self.probe.version(ApiKey::LeaveGroup) {
            ..3 => request.with_member_id(member.member_id),
            _ => request.with_members(vec![member]),
        }
    }

    /// From version 4 a new member without an instance id is first sent away with its id.
    pub async fn get_id(&mut self, label: &str) {
        if self.probe.version(ApiKey::JoinGroup) >= 4 && self.instance.is_none() && self.id.is_empty() {
            let answer = self.probe.ask(&format!("{label}, for an id"), self.group.coordinator, self.join()).await;
            self.id = answer.member_id.to_string();
        }
    }

    pub async fn enter(&mut self, label: &str) {
        self.get_id(label).await;
        self.adopt(self.probe.ask(label, self.group.coordinator, self.join()).await);
    }

    pub fn adopt(&mut self, answer: JoinGroupResponse) {
        (self.id, self.generation) = (answer.member_id.to_string(), answer.generation_id);
    }

    /// Joins and syncs as the only member.
    pub async fn settle(&mut self, label: &str, assignment: Bytes) {
        self.enter(&format!("{label} joins")).await;
        self.probe.ask(&format!("{label} syncs"), self.group.coordinator, self.sync(&[(&self.id, assignment)])).await;
    }
}

/// A message of the consumer protocol, as it travels inside JoinGroup and SyncGroup.
pub fn embed(message: &impl Encodable) -> Bytes {
    const VERSION: i16 = 3;
    let mut bytes = BytesMut::new();
    bytes.put_i16(VERSION);
    message.encode(&mut bytes, VERSION).expect("the message encodes");
    bytes.freeze()
}

pub fn assignment(topic: &str, partitions: &[i32]) -> Bytes {
    use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
    let assigned_partitions = vec![message!(TopicPartition { topic, partitions })];
    embed(&message!(ConsumerProtocolAssignment { assigned_partitions }))
}

impl Group {
    pub fn describe(&self) -> DescribeGroupsRequest {
        message!(DescribeGroupsRequest { groups: &[self.id.as_str()][..] })
    }

    pub fn describe_consumers(&self) -> ConsumerGroupDescribeRequest {
        message!(ConsumerGroupDescribeRequest { group_ids: &[self.id.as_str()][..] })
    }

    pub fn delete(&self) -> DeleteGroupsRequest {
        message!(DeleteGroupsRequest { groups_names: &[self.id.as_str()][..] })
    }

    pub async fn reach(&self, probe: &Probe, state: &str) -> Result<()> {
        let is_reached = |answer: &DescribeGroupsResponse| answer.groups.iter().all(|it| it.group_state == *state);
        probe.wait_for(state, self.coordinator, &self.describe(), is_reached).await.map(drop)
    }

    pub async fn list(&self, probe: &Probe, label: &str, request: ListGroupsRequest) {
        let own = |answer: &mut ListGroupsResponse| answer.groups.retain(|group| group.group_id.as_str() == self.id);
        probe.ask_edited(label, self.coordinator, request, own).await;
    }

    /// Kafka otherwise assigns at most once a second, and its answers would depend on timing. A broker without
    /// the setting is taken to assign at once.
    pub async fn assigning_at_once(probe: &Probe, name: &str) -> Result<Self> {
        let group = Self::find(probe, name).await?;
        let settings = Resource(GROUP, &group.id);
        // Kafka may describe a setting before it applies it. The second, which no scenario uses, outwaits the first.
        for (key, value) in [("consumer.assignment.interval.ms", "0"), ("share.heartbeat.interval.ms", "6000")] {
            let answer = probe.call(group.coordinator, &settings.change(&[Change::Set(key, value)])).await?;
            if answer.responses.iter().all(|response| response.error_code == 0) {
                let is_set = |answer: &_| value_in(answer, key) == Some(value);
                probe.wait_for("a group setting", group.coordinator, &settings.describe(&[key]), is_set).await?;
            }
        }
        Ok(group)
    }
}

/// A member that speaks ConsumerGroupHeartbeat.
#[derive(Clone)]
pub struct Consumer<'a> {
    probe: &'a Probe,
    group: &'a Group,
    pub id: String,
    pub instance: Option<&'a str>,
    pub epoch: i32,
    assigned: Vec<TopicPartitions>,
}

impl<'a> Consumer<'a> {
    pub fn new(probe: &'a Probe, group: &'a Group, name: &str) -> Self {
        Self { probe, group, id: probe.name(name), instance: None, epoch: 0, assigned: vec![] }
    }

    /// Says nothing but that the member is there.
    pub fn heartbeat(&self) -> ConsumerGroupHeartbeatRequest {
        let request = message!(ConsumerGroupHeartbeatRequest { group_id: &self.group.id, member_id: &self.id });
        message!(request, ConsumerGroupHeartbeatRequest { member_epoch: self.epoch, instance_id: self.instance })
    }

    /// With the range assignor, whose outcome is defined even for several members.
    pub fn join(&self, topics: &[&str]) -> ConsumerGroupHeartbeatRequest {
        let request = self.heartbeat().with_member_epoch(0).with_topic_partitions(Some(vec![]));
        let request = request.with_rebalance_timeout_ms(SESSION_TIMEOUT_MS);
        message!(request, ConsumerGroupHeartbeatRequest { subscribed_topic_names: topics, server_assignor: "range" })
    }

    /// Says that the member has what it was last given, and no more.
    pub fn acknowledge(&self) -> ConsumerGroupHeartbeatRequest {
        self.heartbeat().with_topic_partitions(Some(self.assigned.clone()))
    }

    pub async fn send(&mut self, label: &str, request: ConsumerGroupHeartbeatRequest) {
        self.adopt(self.probe.ask(label, self.group.coordinator, request).await);
    }

    /// For changes that reach the coordinator by themselves, such as new partitions.
    pub async fn await_assignment(&mut self, label: &str) {
        let has_news = |answer: &ConsumerGroupHeartbeatResponse| answer.error_code != 0 || answer.assignment.is_some();
        self.adopt(self.probe.ask_until(label, self.group.coordinator, self.heartbeat(), has_news).await);
    }

    pub fn adopt(&mut self, answer: ConsumerGroupHeartbeatResponse) {
        if answer.error_code != 0 {
            return;
        }
        self.epoch = answer.member_epoch;
        if let Some(id) = answer.member_id {
            self.id = id.to_string();
        }
        if let Some(assignment) = answer.assignment {
            let topics = assignment.topic_partitions.into_iter();
            let own = topics.map(|it| message!(TopicPartitions { topic_id: it.topic_id, partitions: it.partitions }));
            self.assigned = own.collect();
        }
    }
}
