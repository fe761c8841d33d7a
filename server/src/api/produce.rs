//! Produce, in two stages: batches are checked and dispatched in the order they arrive, and answered later.

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::FutureExt;
use kafka_protocol::messages::produce_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use ringwake_controller::Topic;
use ringwake_runtime::yield_now;
use ringwake_wire::batch::Batch;
use ringwake_wire::codec::{Envelope, encode_response, text};
use ringwake_wire::compression::Codec;
use ringwake_wire::frame::Backing;
use ringwake_wire::{ErrorCode, Refusal};

use super::routing::{Hints, find_topic, route, scatter};
use super::{Answer, Context, PendingAnswer};
use crate::shard::{Acks, Appended};

pub const SERVED: RangeInclusive<i16> = 3..=13;
const ZSTD_FROM: i16 = 7;
const HINTS_FROM: i16 = 10;
const TOPIC_IDS_FROM: i16 = 13;

pub async fn dispatch(context: &Context, envelope: Envelope, backing: Backing) -> io::Result<PendingAnswer> {
    let (mut request, version, id) = (envelope.decode::<ProduceRequest>()?, envelope.version, envelope.correlation_id);
    let (image, mut items) = (context.shard.image(), vec![]);
    for data in &mut request.topic_data {
        let topic = find_topic(&image, &data.name, (version >= TOPIC_IDS_FROM).then_some(data.topic_id));
        for partition in &mut data.partition_data {
            let item = match request.acks {
                -1..=1 => route(context, &image, topic, partition.index),
                _ => Err(ErrorCode::InvalidRequiredAcks.into()),
            };
            let records = partition.records.take().unwrap_or_default();
            let item = item.and_then(|route| Ok((route, check(context, topic?, records, backing, version)?)));
            // Decompression may take long, whether or not it succeeds, and the shard has other clients.
            if !item.as_ref().is_ok_and(|(_, batch)| batch.codec() == Some(Codec::None)) {
                yield_now().await;
            }
            items.push(item);
        }
    }
    let acks = if request.acks == -1 { Acks::All } else { Acks::Leader };
    let timeout = Duration::from_millis(request.timeout_ms.max(0) as u64);
    let appended = scatter(context, items, move |shard, batches, reply| shard.append(batches, acks, timeout, reply));
    let context = context.clone();
    let answer = appended.map(move |outcomes| {
        match (request.acks, outcomes.iter().find_map(|outcome| outcome.as_ref().err())) {
            (0, None) => Ok(Answer::default()),
            // With no answer to carry an error, closing the connection is what makes the client look again.
            (0, Some(refusal)) => Err(io::Error::other(refusal.clone())),
            _ => Ok(Answer {
                parts: encode_response(id, version, &respond(&context, request, outcomes, version))?,
                memory: None,
            }),
        }
    });
    Ok(answer.boxed_local())
}

fn check(
    context: &Context,
    topic: &Topic,
    records: bytes::Bytes,
    backing: Backing,
    version: i16,
) -> Result<Batch, Refusal> {
    let limit = topic.settings.max_message_bytes.unwrap_or(context.shard.config.max_message_bytes);
    if records.len() > limit {
        let reason = format!("the batch has {} bytes, and max.message.bytes is {limit}", records.len());
        return Err(Refusal::new(ErrorCode::MessageTooLarge, reason));
    }
    let batch = Batch::from_producer(records, backing)?;
    if batch.codec() == Some(Codec::Zstd) && version < ZSTD_FROM {
        return Err(Refusal::new(ErrorCode::UnsupportedCompressionType, "zstd needs Produce v7 or later"));
    }
    Ok(batch)
}

fn respond(context: &Context, request: ProduceRequest, outcomes: Appended, version: i16) -> ProduceResponse {
    let (image, mut outcomes) = (context.shard.image(), outcomes.into_iter());
    let (mut hints, mut response) = (Hints::new(context, &image), ProduceResponse::default());
    for topic in request.topic_data {
        let partitions = topic.partition_data.iter().zip(&mut outcomes).map(|(partition, outcome)| {
            let answer = PartitionProduceResponse::default().with_index(partition.index);
            let refusal = match outcome {
                Ok(offset) => return answer.with_base_offset(offset.0).with_log_start_offset(0),
                Err(refusal) => refusal,
            };
            let id = (version >= TOPIC_IDS_FROM).then_some(topic.topic_id);
            let hint =
                (version >= HINTS_FROM).then(|| hints.leader(&refusal, &topic.name, id, partition.index)).flatten();
            let hint = hint.map(|(leader, epoch)| {
                LeaderIdAndEpoch::default().with_leader_id(leader.0.into()).with_leader_epoch(epoch.0)
            });
            let message = Some(refusal.reason).filter(|reason| !reason.is_empty()).map(text);
            answer
                .with_error_code(refusal.code)
                .with_base_offset(-1)
                .with_error_message(message)
                .with_current_leader(hint.unwrap_or_default())
        });
        let answer = TopicProduceResponse::default().with_partition_responses(partitions.collect());
        response.responses.push(answer.with_name(topic.name).with_topic_id(topic.topic_id));
    }
    let endpoints = hints.endpoints.iter().map(|(node, (address, broker))| {
        let endpoint = NodeEndpoint::default().with_node_id(node.0.into()).with_rack(broker.rack.as_ref().map(text));
        endpoint.with_host(text(&address.host)).with_port(address.port.into())
    });
    response.with_node_endpoints(endpoints.collect())
}
