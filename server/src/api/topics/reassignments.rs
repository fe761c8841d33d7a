//! AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use kafka_protocol::messages::alter_partition_reassignments_request::ReassignablePartition;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, BrokerId,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, TopicName,
};
use ringwake_controller::Partition;
use ringwake_controller::acl::Operation;
use ringwake_controller::protocol::Reassign;
use ringwake_wire::codec::topic_name;
use ringwake_wire::{ErrorCode, NodeId, PartitionId};

use crate::api::{Api, Context, admin_timeout, error_fields, merge, parse_each};

impl Api for AlterPartitionReassignmentsRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;

    async fn answer(self, context: &Context, _: i16) -> AlterPartitionReassignmentsResponse {
        if let Err(refusal) = context.rights().check_cluster(Operation::Alter) {
            return AlterPartitionReassignmentsResponse::default()
                .with_error_code(refusal.code)
                .with_error_message(Some(refusal.reason.into()));
        }
        let (image, may_change_factor) = (context.shard.image(), self.allow_replication_factor_change);
        let named =
            self.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |partition| (&topic.name, partition)));
        let parse = |(name, partition): (&TopicName, &ReassignablePartition)| {
            let id = PartitionId {
                topic: image.topic_named(name).ok_or(ErrorCode::UnknownTopicOrPartition)?.id,
                index: partition.partition_index,
            };
            Ok((id, partition.replicas.as_ref().map(|replicas| replicas.iter().map(|id| NodeId(id.0)).collect())))
        };
        let parsed = parse_each(named, |(name, partition)| (*name, partition.partition_index), parse);
        let request = Reassign { targets: parsed.values().flatten().cloned().collect(), may_change_factor };
        let outcomes = context.decide(&request, request.targets.len(), admin_timeout(self.timeout_ms)).await;
        let outcomes: Vec<_> = merge(parsed, outcomes).collect();
        let topics = outcomes.chunk_by(|((name, _), _), ((other, _), _)| name == other).map(|outcomes| {
            let partitions = outcomes.iter().map(|((_, index), outcome)| {
                let (code, message) = error_fields(outcome);
                ReassignablePartitionResponse::default()
                    .with_partition_index(*index)
                    .with_error_code(code)
                    .with_error_message(message)
            });
            ReassignableTopicResponse::default()
                .with_name(outcomes[0].0.0.clone())
                .with_partitions(partitions.collect())
        });
        let empty = self.topics.iter().filter(|topic| topic.partitions.is_empty());
        let topics =
            topics.chain(empty.map(|topic| ReassignableTopicResponse::default().with_name(topic.name.clone())));
        AlterPartitionReassignmentsResponse::default()
            .with_allow_replication_factor_change(may_change_factor)
            .with_error_message(None)
            .with_responses(topics.collect())
    }
}

impl Api for ListPartitionReassignmentsRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> ListPartitionReassignmentsResponse {
        if let Err(refusal) = context.rights().check_cluster(Operation::Describe) {
            return ListPartitionReassignmentsResponse::default()
                .with_error_code(refusal.code)
                .with_error_message(Some(refusal.reason.into()));
        }
        let named = self.topics.iter().flatten();
        let named: BTreeSet<_> =
            named.flat_map(|topic| topic.partition_indexes.iter().map(|index| (topic.name.as_str(), *index))).collect();
        let image = context.shard.image();
        let topics = image.topics.values().filter_map(|topic| {
            let is_wanted = |index| self.topics.is_none() || named.contains(&(topic.name.as_str(), index));
            let moving = topic.numbered().filter(|(id, state)| state.reassignment.is_some() && is_wanted(id.index));
            let partitions: Vec<_> = moving.map(|(id, state)| describe(id.index, state)).collect();
            (!partitions.is_empty()).then(|| {
                OngoingTopicReassignment::default().with_name(topic_name(&topic.name)).with_partitions(partitions)
            })
        });
        ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics.collect())
    }
}

/// Tools take the target to be the replicas without those being removed, so it comes first, in its own order.
fn describe(index: i32, state: &Partition) -> OngoingPartitionReassignment {
    let (target, id) = (state.target().iter(), |node: &NodeId| BrokerId(node.0));
    let removing = state.replicas.iter().filter(|node| !state.target().contains(node));
    OngoingPartitionReassignment::default()
        .with_partition_index(index)
        .with_replicas(target.clone().chain(removing.clone()).map(id).collect())
        .with_adding_replicas(state.replicas.iter().filter(|node| state.is_newcomer(**node)).map(id).collect())
        .with_removing_replicas(removing.map(id).collect())
}
