//! DescribeTopicPartitions: metadata a page at a time.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{BrokerId, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};
use ringwake_controller::Standing;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_controller::decide::check_topic_name;
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::topic_name;

use super::metadata::describe_partition;
use crate::api::{Api, Context};
use crate::internal::Internal;

const MAX_PAGE_PARTITIONS: i32 = 2000;

impl Api for DescribeTopicPartitionsRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeTopicPartitionsResponse {
        let (image, mut response) = (context.shard.image(), DescribeTopicPartitionsResponse::default());
        let rights = context.rights();
        let named = |name| DescribeTopicPartitionsResponseTopic::default().with_name(Some(topic_name(name)));
        let mut names: BTreeSet<_> = self.topics.iter().map(|topic| topic.name.as_str()).collect();
        let (first_name, first_index) =
            self.cursor.as_ref().map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
        if first_index < 0 || (self.cursor.is_some() && !names.is_empty() && !names.contains(first_name)) {
            return response.with_topics(
                names.into_iter().map(|name| named(name).with_error_code(ErrorCode::InvalidRequest.code())).collect(),
            );
        } else if names.is_empty() {
            names.extend(image.topic_ids.keys().map(String::as_str).filter(|name| rights.may_see(name)));
        }
        let mut room = self.response_partition_limit.clamp(1, MAX_PAGE_PARTITIONS) as usize;
        for name in names.range(first_name..) {
            let cursor =
                |index| Some(Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index as i32));
            if room == 0 {
                return response.with_next_cursor(cursor(0));
            }
            let answer = named(name).with_topic_authorized_operations(rights.operations(true, Kind::Topic, name));
            let topic = match check_topic_name(name)
                .and_then(|()| Ok(rights.topic(Operation::Describe, &image, name, None)?))
            {
                Ok(topic) => topic,
                Err(refusal) => {
                    response.topics.push(answer.with_error_code(refusal.code));
                    continue;
                }
            };
            let skipped = if *name == first_name { first_index as usize } else { 0 };
            let partitions = topic.numbered().skip(skipped).take(room).map(|(id, partition)| {
                let basics = describe_partition(context, &image, id.index, partition);
                let eligible = |trusted| {
                    let chosen =
                        partition.eligible.iter().filter(|(_, standing)| (**standing == Standing::Trusted) == trusted);
                    Some(chosen.map(|(node, _)| BrokerId(node.0)).collect())
                };
                DescribeTopicPartitionsResponsePartition::default()
                    .with_partition_index(id.index)
                    .with_leader_id(basics.leader_id)
                    .with_leader_epoch(basics.leader_epoch)
                    .with_replica_nodes(basics.replica_nodes)
                    .with_isr_nodes(basics.isr_nodes)
                    .with_offline_replicas(basics.offline_replicas)
                    .with_eligible_leader_replicas(eligible(true))
                    .with_last_known_elr(eligible(false))
            });
            let partitions: Vec<_> = partitions.collect();
            let end = skipped + partitions.len();
            room -= partitions.len();
            response.topics.push(
                answer
                    .with_topic_id(topic.id.0)
                    .with_is_internal(Internal::named(name).is_some())
                    .with_partitions(partitions),
            );
            if end < topic.partitions.len() {
                return response.with_next_cursor(cursor(end));
            }
        }
        response
    }
}
