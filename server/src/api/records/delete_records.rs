//! DeleteRecords.

use std::ops::RangeInclusive;

use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use ringwake_controller::acl::Operation;
use ringwake_runtime::now;
use ringwake_wire::{ErrorCode, Offset};

use crate::api::routing::{route, scatter_each};
use crate::api::{Api, Context, admin_timeout, error_code};
use crate::internal::Internal;
use crate::shard::Shard;

impl Api for DeleteRecordsRequest {
    const SERVED: RangeInclusive<i16> = 0..=2;

    async fn answer(self, context: &Context, _: i16) -> DeleteRecordsResponse {
        let (image, deadline, mut items) = (context.shard.image(), now() + admin_timeout(self.timeout_ms), vec![]);
        for wanted in &self.topics {
            let topic = if Internal::named(&wanted.name).is_some() {
                Err(ErrorCode::InvalidTopicException)
            } else {
                context.rights().topic(Operation::Delete, &image, &wanted.name, None)
            };
            items.extend(wanted.partitions.iter().map(|partition| {
                route(context, &image, topic, partition.partition_index).map(|route| (route, Offset(partition.offset)))
            }));
        }
        // All are begun before any is waited for.
        let starts = scatter_each(context, items.clone(), Shard::delete_records).await;
        let waits = items.into_iter().zip(starts).map(|(item, start)| Ok((item?.0, (start?, deadline))));
        let mut outcomes = scatter_each(context, waits.collect(), Shard::await_start).await.into_iter();
        let topics = self.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(partition, outcome)| {
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(error_code(&outcome))
                    .with_low_watermark(outcome.map_or(-1, |start| start.0))
            });
            DeleteRecordsTopicResult::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        DeleteRecordsResponse::default().with_topics(topics.collect())
    }
}
