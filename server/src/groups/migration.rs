//! Groups with members of both protocols, as during a rolling upgrade. Such a group runs the consumer protocol, and
//! its classic members' requests are translated.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::{Decodable, Encodable, Message};
use ringwake_controller::Image;
use ringwake_wire::codec::{text, topic_name};
use ringwake_wire::{ErrorCode, PartitionId, Refusal};

use super::assignors::{Partitions, by_topic};
use super::classic::{self, Classic, member_id_required};
use super::consumer::{Consumer, JOINING, Member, Profile};
use super::{Heartbeat, Identity, Join, Terms, Turn};

pub const CONSUMER_TYPE: &str = "consumer";

/// Reads what consumers put in the classic protocol's opaque fields. A newer version only adds to the end.
fn read<T: Decodable + Message>(bytes: &Bytes) -> Option<(T, i16)> {
    let mut bytes = bytes.clone();
    let version = bytes.try_get_i16().ok()?.min(T::VERSIONS.max);
    Some((T::decode(&mut bytes, version).ok()?, version))
}

fn subscription(terms: &Terms, protocol: Option<&str>) -> Option<(ConsumerProtocolSubscription, i16)> {
    read(
        protocol
            .and_then(|protocol| terms.metadata(protocol))
            .or(terms.protocols.first().map(|(_, metadata)| metadata))?,
    )
}

fn names(subscription: &ConsumerProtocolSubscription) -> BTreeSet<String> {
    subscription.topics.iter().map(|name| name.to_string()).collect()
}

fn by_id<'a>(image: &Image, named: impl Iterator<Item = (&'a str, &'a Vec<i32>)>) -> Partitions {
    let known = named.filter_map(|(name, indexes)| Some((image.topic_named(name)?, indexes)));
    let ids = known.flat_map(|(topic, indexes)| {
        indexes
            .iter()
            .filter(|index| topic.partition(**index).is_some())
            .map(|index| PartitionId { topic: topic.id, index: *index })
    });
    ids.collect()
}

fn write_share(image: &Image, member: &Member) -> Bytes {
    let topics = by_topic(member.assigned.keys()).filter_map(|(topic, indexes)| {
        Some(TopicPartition::default().with_topic(topic_name(&image.topics.get(&topic)?.name)).with_partitions(indexes))
    });
    let version =
        member.profile.classic.as_ref().and_then(|terms| subscription(terms, None)).map_or(0, |(_, version)| version);
    let (share, mut bytes) =
        (ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect()), BytesMut::new());
    bytes.put_i16(version);
    share.encode(&mut bytes, version).expect("both messages have the same versions");
    bytes.freeze()
}

impl Classic {
    /// `None` if the members are not consumers, or have not said.
    pub fn subscribed_names(&self) -> Option<BTreeSet<String>> {
        (self.protocol_type.as_deref() == Some(CONSUMER_TYPE)).then_some(())?;
        let each =
            self.members.values().map(|member| Some(names(&subscription(&member.terms, self.protocol.as_deref())?.0)));
        Some(each.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// `None` unless the members are consumers whose shares say nothing but which partitions they have.
    pub fn upgraded(&self, turn: &Turn<'_>) -> Option<Consumer> {
        (self.protocol_type.as_deref() == Some(CONSUMER_TYPE)).then_some(())?;
        let (mut group, mut taken) = (Consumer::new(self.generation), Partitions::new());
        for (id, member) in &self.members {
            let (subscription, _) = subscription(&member.terms, self.protocol.as_deref())?;
            let share = if member.assignment.is_empty() {
                Default::default()
            } else {
                read::<ConsumerProtocolAssignment>(&member.assignment)?.0
            };
            share.user_data.is_none_or(|data| data.is_empty()).then_some(())?;
            let mut target = by_id(
                turn.image,
                share.assigned_partitions.iter().map(|topic| (topic.topic.as_str(), &topic.partitions)),
            );
            target.retain(|id| taken.insert(*id));
            let profile = Profile {
                instance_id: member.instance_id.clone(),
                client: member.client.clone(),
                rack: subscription.rack_id.as_ref().map(|rack| rack.to_string()),
                rebalance_timeout_ms: member.terms.rebalance_timeout_ms,
                topics: names(&subscription),
                classic: Some(member.terms.clone()),
                ..Profile::default()
            };
            let (epoch, assigned) = (self.generation, target.iter().map(|id| (*id, self.generation)).collect());
            group.members.insert(
                id.clone(),
                Member { profile, epoch, previous_epoch: epoch, target, assigned, ..Member::default() },
            );
        }
        Some(group)
    }
}

impl Consumer {
    fn classic_terms(&self) -> impl Iterator<Item = &Terms> + Clone {
        self.members.values().filter_map(|member| member.profile.classic.as_ref())
    }

    /// The same group in the classic protocol, if it has members and all of them speak that.
    pub fn downgraded(&self, image: &Image) -> Option<Classic> {
        let convert = |(id, member): (&String, &Member)| {
            let Profile { instance_id, client, classic, .. } = &member.profile;
            let terms = classic.clone()?;
            let mut converted = classic::Member::new(instance_id.clone(), client.clone(), terms);
            converted.assignment = write_share(image, member);
            Some((id.clone(), converted))
        };
        self.members.values().all(|member| member.profile.classic.is_some()).then_some(())?;
        let mut group = Classic::default();
        (group.protocol_type, group.generation) = (Some(CONSUMER_TYPE.into()), self.assignment_epoch);
        (group.leader, group.members) =
            (self.members.keys().next()?.clone(), self.members.iter().map(convert).collect::<Option<_>>()?);
        group.protocol = group.chosen_protocol();
        Some(group)
    }

    pub fn classic_join(&mut self, turn: &mut Turn<'_>, join: Join) -> Result<JoinGroupResponse, Refusal> {
        let is_consumer = join.protocol_type == CONSUMER_TYPE && join.terms.suits(self.classic_terms());
        let (subscription, _) =
            subscription(&join.terms, None).filter(|_| is_consumer).ok_or(ErrorCode::InconsistentGroupProtocol)?;
        let (is_new, is_static) = (join.who.member_id.is_empty(), join.who.instance_id.is_some());
        let member_id = if is_new { join.new_member_id() } else { join.who.member_id.clone() };
        if is_new && !is_static && join.can_learn_id {
            return Ok(member_id_required(&member_id));
        } else if !is_new && is_static {
            self.member(&join.who)?;
        }
        let protocol = text(&join.terms.protocols[0].0);
        let beat = Heartbeat {
            who: Identity { member_id: member_id.clone(), ..join.who },
            epoch: JOINING,
            client: join.client,
            rack: subscription.rack_id.as_ref().map(|rack| rack.to_string()),
            rebalance_timeout_ms: Some(join.terms.rebalance_timeout_ms),
            topics: Some(names(&subscription)),
            pattern: Some(String::new()),
            assignor: None,
            owned: Some(by_id(
                turn.image,
                subscription.owned_partitions.iter().map(|topic| (topic.topic.as_str(), &topic.partitions)),
            )),
            classic: Some(join.terms),
        };
        let standing = self.heartbeat(turn, beat)?;
        let member = self.members.get_mut(&member_id).expect("it has joined");
        member.rebalance_by = turn.deadline_in_ms(member.profile.rebalance_timeout_ms);
        let answer = JoinGroupResponse::default().with_member_id(text(member_id)).with_generation_id(standing.epoch);
        Ok(answer.with_protocol_type(Some(text(CONSUMER_TYPE))).with_protocol_name(Some(protocol)))
    }

    fn classic_member(&mut self, who: &Identity, generation: i32) -> Result<&mut Member, Refusal> {
        match self.member(who)? {
            member if member.profile.classic.is_none() => Err(ErrorCode::UnknownMemberId.into()),
            member if member.epoch != generation => Err(ErrorCode::IllegalGeneration.into()),
            member => Ok(member),
        }
    }

    pub fn classic_sync(
        &mut self,
        turn: &mut Turn<'_>,
        who: &Identity,
        request: &SyncGroupRequest,
    ) -> Result<SyncGroupResponse, Refusal> {
        let (epoch, member) = (self.epoch, self.classic_member(who, request.generation_id)?);
        // One that must first let go learns of what from its share.
        if epoch > member.epoch && member.revoking.is_empty() {
            return Err(ErrorCode::RebalanceInProgress.into());
        }
        member.rebalance_by = None;
        member.heard(turn);
        let answer = SyncGroupResponse::default()
            .with_protocol_type(request.protocol_type.clone())
            .with_protocol_name(request.protocol_name.clone());
        Ok(answer.with_assignment(write_share(turn.image, member)))
    }

    /// Has the member join again whenever that would take it further.
    pub fn classic_heartbeat(&mut self, turn: &mut Turn<'_>, who: &Identity, generation: i32) -> Result<(), Refusal> {
        self.classic_member(who, generation)?.heard(turn);
        self.refresh_if_stale(turn);
        let member = self.members.get_mut(&who.member_id).expect("found above");
        let can_take = member.target.iter().any(|id| !self.taken.contains(id));
        if member.epoch == self.epoch && member.revoking.is_empty() && !can_take {
            return Ok(());
        }
        member.rebalance_by = member.rebalance_by.or_else(|| turn.deadline_in_ms(member.profile.rebalance_timeout_ms));
        Err(ErrorCode::RebalanceInProgress.into())
    }

    /// This is also how an operator removes static members.
    pub fn classic_leave(&mut self, turn: &mut Turn<'_>, leaving: &[Identity]) -> Vec<Result<(), ErrorCode>> {
        let mut find = |who: &Identity| match &who.instance_id {
            Some(instance_id) if who.member_id.is_empty() => {
                self.holder_of(instance_id).cloned().ok_or(ErrorCode::UnknownMemberId)
            }
            _ => self.member(who).map(|_| who.member_id.clone()).map_err(|refusal| refusal.kind()),
        };
        let found: Vec<_> = leaving.iter().map(&mut find).collect();
        self.remove(turn, &found.iter().flatten().cloned().collect::<Vec<_>>());
        found.into_iter().map(|id| id.map(drop)).collect()
    }
}
