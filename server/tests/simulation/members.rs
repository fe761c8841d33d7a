//! Members of a group, in either protocol, that behave as consumers do and check what they are given.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerProtocolAssignment, ConsumerProtocolSubscription, HeartbeatRequest,
    JoinGroupRequest, OffsetCommitRequest, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use ringwake_runtime::{Task, random, sleep, spawn};
use ringwake_wire::ErrorCode;
use ringwake_wire::client::{ClientError, Cluster, Group};
use ringwake_wire::codec::{text, topic_name};

use crate::cluster::{PATIENCE, Settings, TOPIC, eventually, ms};
use crate::requests::{Answer, outcome};

pub const SHORT_SESSIONS: Settings<'_> = &[
    ("group.min.session.timeout.ms", "1000"),
    ("group.consumer.min.session.timeout.ms", "4000"),
    ("group.consumer.session.timeout.ms", "4000"),
    ("group.consumer.min.heartbeat.interval.ms", "300"),
    ("group.consumer.heartbeat.interval.ms", "300"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("offsets.topic.num.partitions", "1"),
];
pub const SESSION_MS: i32 = 4000;
const PAUSE_MS: u64 = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Classic,
    Consumer,
}

/// What the members of one group have been told.
pub struct Team {
    cluster: Rc<Cluster>,
    id: String,
    /// Who held each partition in each epoch. Epochs are comparable only while the group keeps its protocol.
    holders: RefCell<BTreeMap<(i32, i32), String>>,
    pub is_mixed: Cell<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub member_id: String,
    pub epoch: i32,
    pub partitions: BTreeSet<i32>,
}

/// Dropping it is a crash.
pub struct Member {
    shared: Rc<Shared>,
    _task: Task,
}

struct Shared {
    team: Rc<Team>,
    group: Group,
    instance_id: Option<StrBytes>,
    place: RefCell<Place>,
}

impl Team {
    pub fn new(cluster: &Cluster, id: &str) -> Rc<Self> {
        Rc::new(Self {
            cluster: cluster.fork(),
            id: id.into(),
            holders: RefCell::default(),
            is_mixed: Cell::new(false),
        })
    }

    pub fn add(self: &Rc<Self>, protocol: Protocol, instance_id: Option<&str>) -> Member {
        let (group, instance_id) = (Group::new(&self.cluster, &self.id), instance_id.map(text));
        let shared = Rc::new(Shared { team: self.clone(), group, instance_id, place: RefCell::default() });
        let running = shared.clone();
        let run = async move {
            loop {
                let ended = match protocol {
                    Protocol::Classic => running.classic_generation().await,
                    Protocol::Consumer => running.consumer_heartbeats().await,
                };
                let Err(error) = ended else { continue };
                let kind = if let ClientError::Refused(refusal) = &error {
                    refusal.kind()
                } else {
                    ErrorCode::NetworkException
                };
                match kind {
                    ErrorCode::UnknownMemberId | ErrorCode::FencedMemberEpoch => drop(running.place.take()),
                    ErrorCode::RebalanceInProgress | ErrorCode::IllegalGeneration | ErrorCode::MemberIdRequired => {
                        continue;
                    }
                    // A join that was given up on may be taken after its successor.
                    ErrorCode::FencedInstanceId | ErrorCode::UnreleasedInstanceId => drop(running.place.take()),
                    _ => assert!(error.is_retriable(), "{error}"),
                }
                sleep(ms(50)).await;
            }
        };
        Member { shared, _task: spawn(run) }
    }
}

impl Member {
    pub fn place(&self) -> Place {
        self.shared.place.borrow().clone()
    }

    /// Commits an offset of partition 0 from this place in the group.
    pub async fn commit_from(&self, place: &Place, offset: i64) -> Answer<()> {
        let partitions = vec![OffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let request = OffsetCommitRequest::default()
            .with_group_id(self.shared.group.id.clone())
            .with_member_id(text(&place.member_id))
            .with_generation_id_or_member_epoch(place.epoch)
            .with_topics(vec![
                OffsetCommitRequestTopic::default().with_name(topic_name(TOPIC)).with_partitions(partitions),
            ]);
        outcome(self.shared.group.ask(&request).await.unwrap().topics[0].partitions[0].error_code, ())
    }
}

/// Waits until the members hold each of `count` partitions once, as evenly as can be, and have done so for a while.
pub async fn await_even_shares(members: &[&Member], count: usize) -> Vec<Place> {
    let places = || Vec::from_iter(members.iter().map(|member| member.place()));
    let is_settled = async || {
        let before = places();
        let mut held: Vec<_> = before.iter().flat_map(|place| &place.partitions).copied().collect();
        held.sort();
        let is_even = before.iter().all(|place| place.epoch > 0 && place.partitions.len() >= count / members.len());
        sleep(ms(PAUSE_MS * 3)).await;
        is_even && held == Vec::from_iter(0..count as i32) && places() == before
    };
    eventually("the partitions are shared out evenly", is_settled).await;
    places()
}

fn versioned(message: &impl Encodable) -> Bytes {
    let mut bytes = BytesMut::new();
    bytes.put_i16(0);
    message.encode(&mut bytes, 0).unwrap();
    bytes.freeze()
}

impl Shared {
    fn take_place(&self, place: Place) {
        let before = self.place.replace(place.clone());
        if self.team.is_mixed.get() {
            return;
        }
        assert!(place.epoch >= before.epoch, "the group went back from {before:?} to {place:?}");
        let who = self.instance_id.as_ref().map_or(place.member_id.clone(), ToString::to_string);
        // The consumer protocol hands a partition over within an epoch only from a member of an older one.
        for index in &place.partitions {
            let other = self.team.holders.borrow_mut().insert((place.epoch, *index), who.clone());
            assert!(other.as_ref().is_none_or(|other| *other == who), "{other:?} too holds {index} in {place:?}");
        }
    }

    /// Joins, gets a share, and sends heartbeats until it must join again.
    async fn classic_generation(&self) -> Result<(), ClientError> {
        self.place.borrow_mut().partitions.clear();
        let (group, subscription) =
            (&self.group, ConsumerProtocolSubscription::default().with_topics(vec![text(TOPIC)]));
        let protocol =
            JoinGroupRequestProtocol::default().with_name(text("range")).with_metadata(versioned(&subscription));
        let join = JoinGroupRequest::default()
            .with_group_id(group.id.clone())
            .with_member_id(text(&self.place.borrow().member_id))
            .with_group_instance_id(self.instance_id.clone())
            .with_session_timeout_ms(SESSION_MS)
            .with_rebalance_timeout_ms(SESSION_MS)
            .with_protocol_type(text("consumer"))
            .with_protocols(vec![protocol]);
        let joined = group.ask(&join).await?;
        if joined.error_code == 0 || joined.error_code == ErrorCode::MemberIdRequired.code() {
            self.place.borrow_mut().member_id = joined.member_id.to_string();
        }
        group.check(joined.error_code)?;

        let count = if joined.members.is_empty() { 0 } else { self.team.cluster.describe(TOPIC).await?.len() as i32 };
        let share = |(place, member): (i32, &JoinGroupResponseMember)| {
            let partitions = (place..count).step_by(joined.members.len()).collect();
            let topic = TopicPartition::default().with_topic(topic_name(TOPIC)).with_partitions(partitions);
            let share = versioned(&ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]));
            SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone()).with_assignment(share)
        };
        let sync = SyncGroupRequest::default()
            .with_group_id(group.id.clone())
            .with_member_id(joined.member_id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id(joined.generation_id)
            .with_assignments((0..).zip(&joined.members).map(share).collect());
        let SyncGroupResponse { error_code, mut assignment, .. } = group.ask(&sync).await?;
        group.check(error_code)?;
        let version = assignment.get_i16();
        let topics = ConsumerProtocolAssignment::decode(&mut assignment, version).unwrap().assigned_partitions;
        let partitions = topics.into_iter().flat_map(|topic| topic.partitions).collect();
        self.take_place(Place { member_id: joined.member_id.to_string(), epoch: joined.generation_id, partitions });

        let beat = HeartbeatRequest::default()
            .with_group_id(group.id.clone())
            .with_member_id(joined.member_id)
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id(joined.generation_id);
        loop {
            sleep(ms(PAUSE_MS)).await;
            Cluster::retry(
                PATIENCE * 10,
                async || Ok(group.check(group.ask_within(ms(500), &beat).await?.error_code)?),
            )
            .await?;
        }
    }

    async fn consumer_heartbeats(&self) -> Result<(), ClientError> {
        let mut topic_id = None;
        if self.place.borrow().member_id.is_empty() {
            self.place.borrow_mut().member_id = format!("{:x}", random());
        }
        loop {
            let place = self.place.borrow().clone();
            let owned = |id| {
                TopicPartitions::default().with_topic_id(id).with_partitions(Vec::from_iter(place.partitions.clone()))
            };
            let beat = ConsumerGroupHeartbeatRequest::default()
                .with_group_id(self.group.id.clone())
                .with_member_id(text(&place.member_id))
                .with_instance_id(self.instance_id.clone())
                .with_member_epoch(place.epoch)
                .with_rebalance_timeout_ms(SESSION_MS)
                .with_subscribed_topic_names(Some(vec![topic_name(TOPIC)]))
                .with_topic_partitions(Some(topic_id.map(owned).into_iter().collect()));
            let ask = async || {
                let answer = self.group.ask_within(ms(500), &beat).await?;
                Ok(self.group.check(answer.error_code).map(|()| answer)?)
            };
            let answer = Cluster::retry(PATIENCE * 10, ask).await?;
            let topic = answer.assignment.expect("the heartbeat was whole").topic_partitions.pop();
            topic_id = topic.as_ref().map(|topic| topic.topic_id);
            let partitions = topic.into_iter().flat_map(|topic| topic.partitions).collect();
            self.take_place(Place { epoch: answer.member_epoch, partitions, ..place });
            sleep(ms(answer.heartbeat_interval_ms as u64)).await;
        }
    }
}
