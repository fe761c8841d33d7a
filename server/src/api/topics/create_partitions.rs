//! CreatePartitions.

use std::ops::RangeInclusive;

use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};
use ringwake_controller::acl::{Kind, Operation};
use ringwake_controller::decide::Growth;
use ringwake_controller::protocol::GrowTopics;
use ringwake_runtime::random;
use ringwake_wire::{ErrorCode, NodeId, Refusal};

use crate::api::{Api, Context, admin_timeout, error_fields, merge, parse_each};
use crate::internal::Internal;

impl Api for CreatePartitionsRequest {
    const SERVED: RangeInclusive<i16> = 0..=3;

    async fn answer(self, context: &Context, _: i16) -> CreatePartitionsResponse {
        let parsed = parse_each(
            &self.topics,
            |topic| &topic.name,
            |topic| context.rights().check(Operation::Alter, Kind::Topic, &topic.name).and_then(|()| parse(topic)),
        );
        let request =
            GrowTopics { topics: parsed.values().flatten().cloned().collect(), validate_only: self.validate_only };
        let outcomes = context.decide(&request, request.topics.len(), admin_timeout(self.timeout_ms)).await;
        let results = merge(parsed, outcomes).map(|(name, outcome)| {
            let (code, message) = error_fields(&outcome);
            CreatePartitionsTopicResult::default()
                .with_name(name.clone())
                .with_error_code(code)
                .with_error_message(message)
        });
        CreatePartitionsResponse::default().with_results(results.collect())
    }
}

fn parse(topic: &CreatePartitionsTopic) -> Result<Growth, Refusal> {
    if Internal::named(&topic.name).is_some() {
        return Err(Refusal::new(
            ErrorCode::InvalidTopicException,
            "more partitions would part groups and transactional ids from their state",
        ));
    }
    let replicas =
        |assignment: &CreatePartitionsAssignment| assignment.broker_ids.iter().map(|id| NodeId(id.0)).collect();
    let assigned = topic.assignments.as_ref().map(|assignments| assignments.iter().map(replicas).collect());
    Ok(Growth { token: random().max(1), name: topic.name.to_string(), count: topic.count, assigned })
}
