//! ListOffsets.

use std::ops::RangeInclusive;
use std::rc::Rc;

use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, Refusal};

use crate::api::routing::{find_topic, route, scatter_each};
use crate::api::{Api, Context};
use crate::shard::Shard;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const EPOCHS_FROM: i16 = 4;
const OFFSET_NOT_AVAILABLE_FROM: i16 = 5;
const NO_TIMESTAMP: i64 = -1;

impl Api for ListOffsetsRequest {
    const SERVED: RangeInclusive<i16> = 1..=11;

    async fn answer(self, context: &Context, version: i16) -> ListOffsetsResponse {
        let (image, mut items) = (context.shard.image(), vec![]);
        for wanted in &self.topics {
            let topic = find_topic(&image, &wanted.name, None);
            items.extend(wanted.partitions.iter().map(|partition| {
                let question = (Epoch(partition.current_leader_epoch), partition.timestamp);
                route(context, &image, topic, partition.partition_index).map(|route| (route, question))
            }));
        }
        let mut outcomes = scatter_each(context, items, look_up).await.into_iter();
        let topics = self.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(partition, outcome)| {
                let answer = ListOffsetsPartitionResponse::default().with_partition_index(partition.partition_index);
                match outcome.map_err(|refusal| refusal.kind()) {
                    Ok(Some((offset, timestamp, epoch))) => {
                        let epoch = if version >= EPOCHS_FROM { epoch } else { Epoch::NONE };
                        answer.with_offset(offset.0).with_timestamp(timestamp).with_leader_epoch(epoch.0)
                    }
                    Ok(None) => answer,
                    Err(ErrorCode::OffsetNotAvailable) if version < OFFSET_NOT_AVAILABLE_FROM => {
                        answer.with_error_code(ErrorCode::LeaderNotAvailable.code())
                    }
                    Err(error) => answer.with_error_code(error.code()),
                }
            });
            ListOffsetsTopicResponse::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }
}

async fn look_up(
    shard: Rc<Shard>,
    id: PartitionId,
    (epoch, timestamp): (Epoch, i64),
) -> Result<Option<(Offset, i64, Epoch)>, Refusal> {
    let partition = shard.leader_of(id, epoch).await?;
    let (latest, epoch) =
        partition.leading().map(|leading| (leading.rules.latest_offset(), leading.rules.epoch())).expect("it leads");
    // Until then an earlier leader may have shown more than this one knows to be committed.
    let latest = latest.ok_or(ErrorCode::OffsetNotAvailable);
    let (log, committed) = (&partition.log, partition.log.high_watermark());
    let found = match timestamp {
        LATEST => return Ok(Some((latest?, NO_TIMESTAMP, epoch))),
        EARLIEST | EARLIEST_LOCAL => {
            let first_epoch = Some(log.history().epochs.epoch_at(log.start())).filter(|first| *first != Epoch::NONE);
            return Ok(Some((log.start(), NO_TIMESTAMP, first_epoch.unwrap_or(epoch))));
        }
        MAX_TIMESTAMP => match log.max_timestamp(latest?).await {
            Ok(greatest) => log.find_time(greatest.max(0), committed).await,
            Err(error) => Err(error),
        },
        // The other special values ask about tiered storage, which holds nothing.
        ..0 => return Ok(None),
        _ => log.find_time(timestamp, committed).await,
    };
    match found.map_err(|error| partition.refuse_read(&error))? {
        None => Ok(latest.map(|_| None)?),
        found => Ok(found),
    }
}
