//! Produce, in two stages: batches are checked and dispatched in the order they arrive, and answered later.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use ringwake_controller::acl::Operation;
use ringwake_controller::quota::Direction;
use ringwake_runtime::{wall_clock_ms, yield_now};
use ringwake_wire::batch::Batch;
use ringwake_wire::codec::{Envelope, encode_response, text};
use ringwake_wire::compression::{Codec, MAX_DECOMPRESSED_BYTES};
use ringwake_wire::frame::Backing;
use ringwake_wire::{ErrorCode, Producer, Refusal, restore};

use crate::api::routing::{Hints, route, scatter};
use crate::api::transactions::check_id;
use crate::api::{Answer, Context, PendingAnswer};
use crate::internal::Internal;
use crate::policy::Policy;
use crate::shard::{Acks, Appended, Receipt};
use crate::transactions::Claim;

pub const SERVED: RangeInclusive<i16> = 3..=13;
const ZSTD_FROM: i16 = 7;
const HINTS_FROM: i16 = 10;
const ABORTABLE_FROM: i16 = 11;
const ADDS_PARTITIONS_FROM: i16 = 12;
const TOPIC_IDS_FROM: i16 = 13;
/// Keeps an answer small, however many records were at fault.
const MAX_CULPRITS: usize = 1000;

pub async fn dispatch(context: &Context, envelope: Envelope, backing: Backing) -> io::Result<PendingAnswer> {
    let ((mut request, client_id), version, id) =
        (envelope.decode::<ProduceRequest>()?, envelope.version, envelope.correlation_id);
    let sizes = request
        .topic_data
        .iter()
        .flat_map(|topic| &topic.partition_data)
        .flat_map(|data| &data.records)
        .map(bytes::Bytes::len);
    let pause_ms = context.charge(context.account(Direction::Produce, &client_id), sizes.sum()).await;
    if let Some(offsets) = restore::marked_offsets(&request) {
        let outcome = super::restore::restore(context, &mut request, offsets).await?;
        let parts = encode_response(
            id,
            version,
            &respond(context, request, vec![outcome], Culprits::default(), version).with_throttle_time_ms(pause_ms),
        )?;
        return Ok(std::future::ready(Ok(Answer { parts, memory: None })).boxed_local());
    }
    let (image, mut items, mut culprits) = (context.shard.image(), vec![], Culprits::default());
    let mut claims = Claims::new(context, &request, version);
    for data in &mut request.topic_data {
        let topic = context.rights().topic(
            Operation::Write,
            &image,
            &data.name,
            (version >= TOPIC_IDS_FROM).then_some(data.topic_id),
        );
        for partition in &mut data.partition_data {
            let item = match request.acks {
                -1..=1 if topic.is_ok_and(|topic| Internal::named(&topic.name).is_some()) => Err(internal_topic()),
                -1..=1 => route(context, &image, topic, partition.index),
                _ => Err(ErrorCode::InvalidRequiredAcks.into()),
            };
            let records = partition.records.take().unwrap_or_default();
            let item = item.and_then(|route| {
                let policy = context.shard.policy(route.id.topic).ok_or(ErrorCode::UnknownTopicOrPartition)?;
                let blame = |index, reason| culprits.add(items.len(), index, reason);
                let batch = check(&policy, records, backing, version, blame)?;
                let claim = batch.transactional_writer().map(|producer| claims.of(producer)).transpose()?;
                Ok((route, (batch, claim)))
            });
            // Decompression may take long, whether or not it succeeds, and the shard has other clients.
            if !item.as_ref().is_ok_and(|(_, (batch, _))| batch.codec() == Some(Codec::None)) {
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
                parts: encode_response(
                    id,
                    version,
                    &respond(&context, request, outcomes, culprits, version).with_throttle_time_ms(pause_ms),
                )?,
                memory: None,
            }),
        }
    });
    Ok(answer.boxed_local())
}

/// What a request says of the one transaction that it may write to.
struct Claims {
    /// The one that it names, if the client may write with it.
    transactional_id: Option<Arc<str>>,
    producer: Option<Producer>,
    adds_partition: bool,
}

impl Claims {
    fn new(context: &Context, request: &ProduceRequest, version: i16) -> Self {
        let named = request.transactional_id.as_ref();
        let transactional_id = named.and_then(|id| check_id(context, Operation::Write, id).ok());
        Self { transactional_id, producer: None, adds_partition: version >= ADDS_PARTITIONS_FROM }
    }

    fn of(&mut self, producer: Producer) -> Result<Claim, Refusal> {
        let transactional_id = self.transactional_id.clone().ok_or(ErrorCode::TransactionalIdAuthorizationFailed)?;
        if *self.producer.get_or_insert(producer) != producer {
            return Err(Refusal::new(
                ErrorCode::InvalidProducerIdMapping,
                "a request may hold only one producer's transaction",
            ));
        }
        Ok(Claim { transactional_id, producer, adds_partition: self.adds_partition })
    }
}

pub(super) fn internal_topic() -> Refusal {
    Refusal::new(ErrorCode::InvalidTopicException, "clients may not write to an internal topic")
}

/// The records that had their batches refused, by the batch's place in the request.
#[derive(Default)]
struct Culprits {
    by_place: BTreeMap<usize, Vec<BatchIndexAndErrorMessage>>,
    count: usize,
}

impl Culprits {
    fn add(&mut self, place: usize, index: i64, reason: &'static str) {
        if self.count < MAX_CULPRITS {
            let culprit = BatchIndexAndErrorMessage::default()
                .with_batch_index(index as i32)
                .with_batch_index_error_message(Some(reason.into()));
            self.by_place.entry(place).or_default().push(culprit);
            self.count += 1;
        }
    }
}

/// Gives the batch as it is to be stored.
fn check(
    policy: &Policy,
    records: bytes::Bytes,
    backing: Backing,
    version: i16,
    mut blame: impl FnMut(i64, &'static str),
) -> Result<Batch, Refusal> {
    let check_size = |size: usize, setting: &str, limit: usize| match size > limit {
        true => Err(Refusal::new(
            ErrorCode::MessageTooLarge,
            format!("the batch has {size} bytes, and {setting} is {limit}"),
        )),
        false => Ok(()),
    };
    check_size(records.len(), "max.message.bytes", policy.max_message_bytes)?;
    let (now_ms, (before_ms, after_ms), mut fault, mut plain_bytes) =
        (wall_clock_ms(), policy.timestamp_limits_ms, None, 0);
    let allowed = now_ms.saturating_sub(before_ms)..=now_ms.saturating_add(after_ms);
    let mut batch =
        Batch::from_producer_within(records, backing, policy.decompression_room_bytes, |record, timestamp| {
            plain_bytes += record.encoded.len();
            let (code, reason) = if record.key.is_none() && policy.compaction.is_some() {
                (ErrorCode::InvalidRecord, "a compacted topic takes no record without a key")
            } else if !allowed.contains(&timestamp) && timestamp != -1 && !policy.stamps_append_time {
                (ErrorCode::InvalidTimestamp, "the timestamp is further from the broker's clock than the topic allows")
            } else {
                return;
            };
            blame(record.offset_delta, reason);
            fault = fault.filter(|_| code != ErrorCode::InvalidTimestamp).or(Some((code, reason)));
        })?;
    if batch.codec() == Some(Codec::Zstd) && version < ZSTD_FROM {
        return Err(Refusal::new(ErrorCode::UnsupportedCompressionType, "zstd needs Produce v7 or later"));
    } else if let Some((code, reason)) = fault {
        return Err(Refusal::new(code, reason));
    } else if batch.codec() != Some(Codec::None) {
        check_size(plain_bytes, "max.decompressed.message.bytes", policy.max_decompressed_bytes)?;
    }
    if let Some((codec, level)) = policy.codec.filter(|(codec, _)| batch.codec() != Some(*codec)) {
        check_size(
            plain_bytes,
            "max.decompressed.message.bytes",
            policy.max_decompressed_bytes.min(MAX_DECOMPRESSED_BYTES),
        )?;
        batch = batch.with_codec(codec, level)?;
        check_size(batch.size(), "max.message.bytes", policy.max_message_bytes)?;
    }
    Ok(if policy.stamps_append_time { batch.with_append_time(now_ms) } else { batch })
}

fn respond(
    context: &Context,
    request: ProduceRequest,
    outcomes: Appended,
    mut culprits: Culprits,
    version: i16,
) -> ProduceResponse {
    let (image, mut outcomes) = (context.shard.image(), outcomes.into_iter().enumerate());
    let (mut hints, mut response) = (Hints::new(context, &image), ProduceResponse::default());
    for topic in request.topic_data {
        let partitions = topic.partition_data.iter().zip(&mut outcomes).map(|(partition, (place, outcome))| {
            let answer = PartitionProduceResponse::default().with_index(partition.index);
            let refusal = match outcome {
                Ok(Receipt { offset, append_time, log_start }) => {
                    return answer
                        .with_base_offset(offset.0)
                        .with_log_append_time_ms(append_time.unwrap_or(-1))
                        .with_log_start_offset(log_start.0);
                }
                Err(refusal) => refusal,
            };
            let id = (version >= TOPIC_IDS_FROM).then_some(topic.topic_id);
            let hint =
                (version >= HINTS_FROM).then(|| hints.leader(&refusal, &topic.name, id, partition.index)).flatten();
            let hint = hint.map(|(leader, epoch)| {
                LeaderIdAndEpoch::default().with_leader_id(leader.0.into()).with_leader_epoch(epoch.0)
            });
            let code = match refusal.kind() {
                ErrorCode::TransactionAbortable if version < ABORTABLE_FROM => ErrorCode::InvalidTxnState.code(),
                // Every client retries this one, and takes it for nothing else.
                ErrorCode::CoordinatorNotAvailable => ErrorCode::NotEnoughReplicas.code(),
                _ => refusal.code,
            };
            let message = Some(refusal.reason).filter(|reason| !reason.is_empty()).map(text);
            answer
                .with_error_code(code)
                .with_base_offset(-1)
                .with_error_message(message)
                .with_record_errors(culprits.by_place.remove(&place).unwrap_or_default())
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
