//! OffsetForLeaderEpoch, by which a consumer learns whether a new leader still has what it read.

use std::ops::RangeInclusive;
use std::rc::Rc;

use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::{Epoch, LogEnd, PartitionId, Refusal};

use crate::api::routing::{route, scatter_each};
use crate::api::{Api, Context};
use crate::shard::Shard;

impl Api for OffsetForLeaderEpochRequest {
    const SERVED: RangeInclusive<i16> = 2..=4;

    async fn answer(self, context: &Context, _: i16) -> OffsetForLeaderEpochResponse {
        let (image, mut items) = (context.shard.image(), vec![]);
        for wanted in &self.topics {
            let topic = context.rights().topic(Operation::Describe, &image, &wanted.topic, None);
            items.extend(wanted.partitions.iter().map(|partition| {
                let epochs = (Epoch(partition.current_leader_epoch), Epoch(partition.leader_epoch));
                route(context, &image, topic, partition.partition).map(|route| (route, epochs))
            }));
        }
        let mut outcomes = scatter_each(context, items, look_up).await.into_iter();
        let topics = self.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(partition, outcome)| {
                let answer = EpochEndOffset::default().with_partition(partition.partition);
                match outcome {
                    Ok(Some(end)) => answer.with_leader_epoch(end.epoch.0).with_end_offset(end.offset.0),
                    Ok(None) => answer,
                    Err(refusal) => answer.with_error_code(refusal.code),
                }
            });
            OffsetForLeaderTopicResult::default().with_partitions(partitions.collect()).with_topic(topic.topic)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }
}

async fn look_up(
    shard: Rc<Shard>,
    id: PartitionId,
    (expected, asked): (Epoch, Epoch),
) -> Result<Option<LogEnd>, Refusal> {
    let partition = shard.leader_of(id, expected).await?;
    let (current, log) = (partition.leading().expect("it leads").rules.epoch(), &partition.log);
    let end = log.history().epochs.end_of(asked, log.end());
    // The current epoch counts before it has records, and an epoch before the first ends where that begins.
    let epoch = if asked == current || end.epoch == Epoch::NONE { asked } else { end.epoch };
    Ok((Epoch(0)..=current).contains(&asked).then_some(LogEnd { epoch, ..end }))
}
