//! AddPartitionsToTxn, which adds all of them or none. The later versions are for Kafka's brokers among themselves.

use std::ops::RangeInclusive;

use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::{ErrorCode, PartitionId, Producer};

use super::{ask, check_id, fencing_code};
use crate::api::{Api, Context};
use crate::internal::Internal;

const FENCED_FROM: i16 = 2;

impl Api for AddPartitionsToTxnRequest {
    const SERVED: RangeInclusive<i16> = 0..=3;

    async fn answer(self, context: &Context, version: i16) -> AddPartitionsToTxnResponse {
        let (image, rights, id) = (context.shard.image(), context.rights(), &self.v3_and_below_transactional_id);
        let allowed = check_id(context, Operation::Write, id).map_err(|refusal| refusal.kind());
        let find = |name: &str, index: i32| {
            allowed.as_ref().map_err(|error| *error)?;
            Internal::named(name).map_or(Ok(()), |_| Err(ErrorCode::TopicAuthorizationFailed))?;
            let topic = rights.topic(Operation::Write, &image, name, None)?;
            topic
                .partition(index)
                .map(|_| PartitionId { topic: topic.id, index })
                .ok_or(ErrorCode::UnknownTopicOrPartition)
        };
        let named = self.v3_and_below_topics.iter();
        let found = named.flat_map(|topic| topic.partitions.iter().map(|index| find(&topic.name, *index)));
        let (producer, image_version) =
            (Producer::new(*self.v3_and_below_producer_id, self.v3_and_below_producer_epoch), image.version);
        let outcome = match found.collect::<Result<Vec<_>, _>>() {
            Ok(partitions) => {
                ask(context, Operation::Write, id, move |transaction, turn| {
                    transaction.add(turn, producer, &partitions, image_version)
                })
                .await
            }
            Err(_) => Err(ErrorCode::OperationNotAttempted.into()),
        };
        let code = fencing_code(&outcome, version >= FENCED_FROM);
        let topics = self.v3_and_below_topics.iter().filter(|topic| !topic.partitions.is_empty()).map(|topic| {
            let partitions = topic.partitions.iter().map(|index| {
                AddPartitionsToTxnPartitionResult::default()
                    .with_partition_index(*index)
                    .with_partition_error_code(find(&topic.name, *index).map_or_else(|error| error.code(), |_| code))
            });
            AddPartitionsToTxnTopicResult::default()
                .with_name(topic.name.clone())
                .with_results_by_partition(partitions.collect())
        });
        AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics.collect())
    }
}
