//! ElectLeaders.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};
use ringwake_controller::acl::Operation;
use ringwake_controller::decide::Election;
use ringwake_controller::protocol::ElectLeaders;
use ringwake_wire::codec::topic_name;
use ringwake_wire::{ErrorCode, PartitionId};

use crate::api::{Api, Context, admin_timeout, error_fields, merge};

impl Api for ElectLeadersRequest {
    const SERVED: RangeInclusive<i16> = 0..=2;

    async fn answer(self, context: &Context, _: i16) -> ElectLeadersResponse {
        if let Err(refusal) = context.rights().check_cluster(Operation::Alter) {
            return ElectLeadersResponse::default().with_error_code(refusal.code);
        }
        let (image, mut wanted) = (context.shard.image(), BTreeMap::new());
        let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
        let election = match self.election_type {
            0 => Election::Preferred,
            1 => Election::Unclean,
            _ => return ElectLeadersResponse::default().with_error_code(ErrorCode::InvalidRequest.code()),
        };
        for named in self.topic_partitions.iter().flatten() {
            let id = |index| {
                Ok(PartitionId {
                    topic: image.topic_named(&named.topic).ok_or(ErrorCode::UnknownTopicOrPartition)?.id,
                    index,
                })
            };
            wanted.extend(named.partitions.iter().map(|index| ((named.topic.as_str(), *index), id(*index))));
            by_topic.entry(&named.topic).or_default();
        }
        let is_for_all = self.topic_partitions.is_none();
        if is_for_all {
            wanted.extend(image.partitions().map(|(id, topic, _)| ((topic.name.as_str(), id.index), Ok(id))));
        }
        let request = ElectLeaders(election, wanted.values().flatten().copied().collect());
        let outcomes = context.decide(&request, request.1.len(), admin_timeout(self.timeout_ms)).await;
        for ((name, index), outcome) in merge(wanted, outcomes) {
            let ((code, message), results) = (error_fields(&outcome), by_topic.entry(name).or_default());
            if !is_for_all || code != ErrorCode::ElectionNotNeeded.code() {
                results.push(
                    PartitionResult::default()
                        .with_partition_id(index)
                        .with_error_code(code)
                        .with_error_message(message),
                );
            }
        }
        let results = by_topic.into_iter().map(|(name, results)| {
            ReplicaElectionResult::default().with_topic(topic_name(name)).with_partition_result(results)
        });
        ElectLeadersResponse::default().with_replica_election_results(results.collect())
    }
}
