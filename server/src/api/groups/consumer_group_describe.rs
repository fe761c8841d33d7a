//! ConsumerGroupDescribe.

use std::ops::RangeInclusive;

use kafka_protocol::messages::consumer_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse};
use ringwake_controller::Image;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_wire::codec::{text, topic_name};
use ringwake_wire::{PartitionId, Refusal};

use super::{ask, check_named};
use crate::api::{Api, Context, distinct, error_fields};
use crate::groups::{Access, Group, Members, by_topic, not_found};

impl Api for ConsumerGroupDescribeRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> ConsumerGroupDescribeResponse {
        let (rights, mut groups) = (context.rights(), vec![]);
        for group_id in distinct(self.group_ids, Clone::clone) {
            let operations = rights.operations(self.include_authorized_operations, Kind::Group, &group_id);
            let describing = async {
                check_named(&group_id)?;
                ask(context, &group_id, (Operation::Describe, Access::Read), |group, turn| describe(group, turn.image))
                    .await
            };
            let outcome = describing.await.and_then(|described| {
                let assignments =
                    described.members.iter().flat_map(|member| [&member.assignment, &member.target_assignment]);
                assignments
                    .flat_map(|assignment| &assignment.topic_partitions)
                    .try_for_each(|topic| rights.check(Operation::Describe, Kind::Topic, &topic.topic_name))?;
                Ok(described.with_authorized_operations(operations))
            });
            let (code, message) = error_fields(&outcome);
            groups.push(
                outcome.unwrap_or_default().with_group_id(group_id).with_error_code(code).with_error_message(message),
            );
        }
        ConsumerGroupDescribeResponse::default().with_groups(groups)
    }
}

fn assignment<'a>(image: &Image, partitions: impl IntoIterator<Item = &'a PartitionId>) -> Assignment {
    let topics = by_topic(partitions).filter_map(|(topic, indexes)| {
        let name = topic_name(&image.topics.get(&topic)?.name);
        Some(TopicPartitions::default().with_topic_id(topic.0).with_topic_name(name).with_partitions(indexes))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}

fn describe(group: &Group, image: &Image) -> Result<DescribedGroup, Refusal> {
    let Members::Consumer(group) = &group.members else {
        return Err(not_found("there is no such group of the consumer protocol"));
    };
    let members = group.members.iter().map(|(id, member)| {
        let profile = &member.profile;
        Member::default()
            .with_member_id(text(id))
            .with_instance_id(profile.instance_id.as_ref().map(text))
            .with_rack_id(profile.rack.as_ref().map(text))
            .with_member_epoch(member.epoch)
            .with_client_id(text(&profile.client.id))
            .with_client_host(text(&profile.client.host))
            .with_subscribed_topic_names(profile.topics.iter().map(|name| topic_name(name)).collect())
            .with_subscribed_topic_regex(Some(text(&profile.pattern)))
            .with_assignment(assignment(image, member.assigned.keys().chain(member.revoking.keys())))
            .with_target_assignment(assignment(image, &member.target))
            .with_member_type(profile.classic.is_none().into())
    });
    Ok(DescribedGroup::default()
        .with_group_state(group.state().into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.assignment_epoch)
        .with_assignor_name(group.assignor.name().into())
        .with_members(members.collect()))
}
