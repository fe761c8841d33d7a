//! ListOffsets.

use std::ops::RangeInclusive;
use std::rc::Rc;

use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, Refusal};

use crate::api::parse_each;
use crate::api::routing::{route, scatter_each};
use crate::api::{Api, Context};
use crate::shard::{Isolation, Shard};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const EARLIEST_PENDING_UPLOAD: i64 = -6;
/// Each special time, with the first version that has it.
const SPECIAL_TIMES: [(i64, i16); 6] = [
    (LATEST, 0),
    (EARLIEST, 0),
    (MAX_TIMESTAMP, 7),
    (EARLIEST_LOCAL, 8),
    (LATEST_TIERED, 9),
    (EARLIEST_PENDING_UPLOAD, 11),
];
const EPOCHS_FROM: i16 = 4;
const OFFSET_NOT_AVAILABLE_FROM: i16 = 5;
/// Asks any replica where its own log starts or ends.
const DEBUGGING_REPLICA: i32 = -2;
const NO_TIMESTAMP: i64 = -1;

impl Api for ListOffsetsRequest {
    const SERVED: RangeInclusive<i16> = 1..=11;

    async fn answer(self, context: &Context, version: i16) -> ListOffsetsResponse {
        let image = context.shard.image();
        let named =
            self.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |partition| (&topic.name, partition)));
        let parse = |(name, partition): (&TopicName, &ListOffsetsPartition)| {
            let is_known = |(time, from): &(i64, i16)| *time == partition.timestamp && version >= *from;
            if partition.timestamp < 0 && !SPECIAL_TIMES.iter().any(is_known) {
                return Err(ErrorCode::UnsupportedVersion.into());
            }
            let route = route(
                context,
                &image,
                context.rights().topic(Operation::Describe, &image, name, None),
                partition.partition_index,
            )?;
            Ok((
                route,
                (
                    Epoch(partition.current_leader_epoch),
                    partition.timestamp,
                    *self.replica_id,
                    Isolation::of_level(self.isolation_level),
                ),
            ))
        };
        let (keys, items): (Vec<_>, _) =
            parse_each(named, |(name, partition)| (*name, partition.partition_index), parse).into_iter().unzip();
        let mut outcomes = scatter_each(context, items, look_up).await.into_iter();
        let topics = keys.chunk_by(|(name, _), (other, _)| name == other).map(|keys| {
            let partitions = keys.iter().zip(&mut outcomes).map(|((_, index), outcome)| {
                let answer = ListOffsetsPartitionResponse::default().with_partition_index(*index);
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
            ListOffsetsTopicResponse::default().with_partitions(partitions.collect()).with_name(keys[0].0.clone())
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }
}

async fn look_up(
    shard: Rc<Shard>,
    id: PartitionId,
    (epoch, timestamp, asker, isolation): (Epoch, i64, i32, Isolation),
) -> Result<Option<(Offset, i64, Epoch)>, Refusal> {
    if asker == DEBUGGING_REPLICA {
        let replica = shard.partition(id).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let log = &replica.log;
        if timestamp == LATEST {
            let current = shard.image().partition(id).map_or(Epoch::NONE, |(_, state)| state.epoch);
            return Ok(Some((log.end(), NO_TIMESTAMP, current)));
        } else if timestamp == EARLIEST && replica.leading().is_none() {
            return Ok(Some((log.start(), NO_TIMESTAMP, log.history().epochs.epoch_at(log.start()))));
        }
    }
    let partition = shard.leader_of(id, epoch).await?;
    let (latest, epoch) =
        partition.leading().map(|leading| (leading.rules.latest_offset(), leading.rules.epoch())).expect("it leads");
    // Until then an earlier leader may have shown more than this one knows to be committed.
    let log = &partition.log;
    let committed = isolation.readable_end(log.high_watermark(), log.last_stable());
    let is_known = latest.is_some() && (isolation == Isolation::Uncommitted || log.knows_transactions());
    let latest = is_known.then_some(committed).ok_or(ErrorCode::OffsetNotAvailable);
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
