//! ConsumerGroupHeartbeat.

use std::ops::RangeInclusive;

use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_runtime::random_u128;
use ringwake_wire::codec::{id_text, text};
use ringwake_wire::{ErrorCode, PartitionId, Refusal, TopicId};
use uuid::Uuid;

use super::{ask, client, identity};
use crate::api::{Api, Context, error_fields};
use crate::groups::{AWAY, Access, Assignor, Heartbeat, JOINING, by_topic};
use crate::internal::MAX_ID_BYTES;

impl Api for ConsumerGroupHeartbeatRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;

    async fn answer(self, context: &Context, version: i16) -> ConsumerGroupHeartbeatResponse {
        let beating = async {
            let (beat, rights) = (parse(&self, context, version)?, context.rights());
            rights.check(Operation::Read, Kind::Group, &self.group_id)?;
            beat.topics.iter().flatten().try_for_each(|topic| rights.check(Operation::Describe, Kind::Topic, topic))?;
            let (member_id, access) =
                (text(&beat.who.member_id), if beat.epoch == JOINING { Access::Write } else { Access::Read });
            Ok((
                member_id,
                ask(context, &self.group_id, (Operation::Read, access), |group, turn| group.heartbeat(turn, beat))
                    .await?,
            ))
        };
        let outcome = beating.await;
        let (code, message) = error_fields(&outcome);
        let response = ConsumerGroupHeartbeatResponse::default().with_error_code(code).with_error_message(message);
        let Ok((member_id, standing)) = outcome else { return response };
        let assignment = standing.assignment.map(|partitions| {
            let topics = by_topic(&partitions)
                .map(|(topic, indexes)| TopicPartitions::default().with_topic_id(topic.0).with_partitions(indexes));
            Assignment::default().with_topic_partitions(topics.collect())
        });
        response
            .with_member_id(Some(member_id))
            .with_member_epoch(standing.epoch)
            .with_heartbeat_interval_ms(standing.interval_ms)
            .with_assignment(assignment)
    }
}

fn parse(request: &ConsumerGroupHeartbeatRequest, context: &Context, version: i16) -> Result<Heartbeat, Refusal> {
    let ConsumerGroupHeartbeatRequest {
        member_id,
        member_epoch: epoch,
        instance_id,
        rack_id,
        topic_partitions: owned,
        ..
    } = request;
    let (is_blank, is_joining) = (|text: &StrBytes| text.trim().is_empty(), *epoch == JOINING);
    let (names, pattern) = (&request.subscribed_topic_names, &request.subscribed_topic_regex);
    // librdkafka can send the tail of its last membership in place of a join. Kafka's error would be fatal to it.
    if is_joining && request.rebalance_timeout_ms == -1 && owned.is_none() && (names.is_some() || pattern.is_some()) {
        return Err(Refusal::new(ErrorCode::UnknownMemberId, "the member has left, and must join again"));
    }
    let faults = [
        (is_blank(member_id) && (version > 0 || !is_joining), "a member needs an id"),
        (is_blank(&request.group_id), "a group's id cannot be empty"),
        (instance_id.iter().chain(rack_id).any(is_blank), "an instance id or a rack cannot be empty"),
        (
            [member_id].into_iter().chain(instance_id).chain(pattern).any(|text| text.len() > MAX_ID_BYTES),
            "an id or the pattern is too long",
        ),
        (is_joining && request.rebalance_timeout_ms == -1, "a member that joins must give its rebalance timeout"),
        (
            is_joining && owned.as_ref().is_none_or(|owned| !owned.is_empty()),
            "a member that joins must own an empty list of partitions",
        ),
        (is_joining && names.is_none() && pattern.is_none(), "a member that joins must give topics or a pattern"),
        (*epoch == AWAY && instance_id.is_none(), "only a static member can leave for a while"),
        (*epoch < AWAY, "there is no such epoch"),
    ];
    if let Some((_, reason)) = faults.into_iter().find(|(is_so, _)| *is_so) {
        return Err(Refusal::new(ErrorCode::InvalidRequest, reason));
    }
    let offered = &context.shard.config.groups.assignors;
    let assignor = request.server_assignor.as_ref().map(|name| {
        let refusal = || {
            Refusal::new(
                ErrorCode::UnsupportedAssignor,
                format!("the assignors are {:?}", Vec::from_iter(offered.iter().map(|known| known.name()))),
            )
        };
        Assignor::named(name).filter(|assignor| offered.contains(assignor)).ok_or_else(refusal)
    });
    let member_id = if is_blank(member_id) { &id_text(Uuid::from_u128(random_u128())) } else { member_id };
    let owned = owned.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|topic| {
                topic.partitions.iter().map(|index| PartitionId { topic: TopicId(topic.topic_id), index: *index })
            })
            .collect()
    });
    Ok(Heartbeat {
        who: identity(member_id, instance_id),
        epoch: *epoch,
        client: client(context),
        rack: rack_id.as_ref().map(ToString::to_string),
        rebalance_timeout_ms: Some(request.rebalance_timeout_ms).filter(|timeout| *timeout != -1),
        topics: names.as_ref().map(|names| names.iter().map(|name| name.to_string()).collect()),
        pattern: pattern.as_ref().map(ToString::to_string),
        assignor: assignor.transpose()?,
        owned,
        classic: None,
    })
}
