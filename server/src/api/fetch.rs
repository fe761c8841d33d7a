//! Fetch, for consumers. It reads; if that gives too little, it waits for a high watermark to move and reads again.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::select_all;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::NodeEndpoint;
use ringwake_runtime::sync::Charge;
use ringwake_runtime::{now, spawn, timeout_at};
use ringwake_wire::codec::{Envelope, text};
use ringwake_wire::compression::Codec;
use ringwake_wire::fetch_response::{Fetched, FetchedPartition, FetchedTopic};
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, Refusal, TopicId};

use super::routing::{Hints, Outcomes, Route, find_topic, route, scatter};
use super::{Answer, Context, PendingAnswer};
use crate::connection::PATIENCE;
use crate::shard::{Read, ReadOutcome, Watcher};

pub const SERVED: RangeInclusive<i16> = 4..=18;
const ZSTD_FROM: i16 = 10;
const TOPIC_IDS_FROM: i16 = 13;
const HINTS_FROM: i16 = 16;
/// An answer may take a quarter of the memory that is left for answers, and always this much.
const LEAST_SHARE_BYTES: usize = 256 << 10;

type Reads = Vec<Result<(Route, Read), Refusal>>;

pub fn answer(context: Context, envelope: Envelope) -> PendingAnswer {
    async move {
        let (request, version) = (envelope.decode::<FetchRequest>()?, envelope.version);
        // No session is ever opened, so a client has no reason to continue one.
        let (fetched, memory) = if request.session_epoch > 0 {
            (Fetched { error_code: ErrorCode::FetchSessionIdNotFound.code(), ..Fetched::default() }, None)
        } else {
            let (outcomes, memory) = read_enough(&context, &request, version).await;
            (respond(&context, request, outcomes, version), Some(memory))
        };
        let frame = fetched.encode(envelope.correlation_id, version);
        context.shard.metrics.copied_bytes.add(frame.copied());
        io::Result::Ok(Answer { parts: frame.finish(), memory })
    }
    .boxed_local()
}

fn plan(context: &Context, request: &FetchRequest, version: i16) -> Reads {
    let (image, mut reads) = (context.shard.image(), vec![]);
    for wanted in &request.topics {
        let topic = find_topic(&image, &wanted.topic, (version >= TOPIC_IDS_FROM).then_some(wanted.topic_id));
        reads.extend(wanted.partitions.iter().map(|partition| {
            let (epoch, offset) = (Epoch(partition.current_leader_epoch), Offset(partition.fetch_offset));
            let read = Read { epoch, offset, max_bytes: partition.partition_max_bytes.max(0) as usize };
            route(context, &image, topic, partition.partition).map(|route| (route, read))
        }));
    }
    reads
}

async fn read_enough(context: &Context, request: &FetchRequest, version: i16) -> (Outcomes<ReadOutcome>, Charge) {
    let (shard, reads) = (&context.shard, plan(context, request, version));
    let began = now();
    let deadline = began + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    loop {
        shard.budgets.responses.wait_for_room().await;
        let share = LEAST_SHARE_BYTES.max(shard.budgets.responses.available() / 4);
        let max_bytes = (request.max_bytes.max(0) as usize).min(shard.config.max_fetch_bytes).min(share);
        let mut memory = shard.budgets.responses.charge(max_bytes);
        let reading = scatter(context, reads.clone(), move |shard, reads, reply| {
            spawn(shard.clone().read(reads, max_bytes).map(|outcomes| reply.send(outcomes))).detach();
        });
        let mut outcomes = reading.await;
        let bytes = trim(&reads, &mut outcomes, max_bytes);
        let has_more = |(read, outcome): (&Result<(Route, Read), _>, &Result<ReadOutcome, _>)| match (read, outcome) {
            (Ok((_, read)), Ok(outcome)) => {
                outcome.entries.last().map_or(read.offset, |last| last.end()) < outcome.high_watermark
            }
            _ => true,
        };
        let enough = bytes >= request.min_bytes.max(0) as usize || reads.iter().zip(&outcomes).any(has_more);
        if enough || reads.is_empty() || now() >= deadline || (now() >= began + PATIENCE && context.must_not_wait()) {
            memory.set(bytes);
            return (outcomes, memory);
        }
        let mut seen = BTreeMap::<usize, Vec<_>>::new();
        for ((route, _), outcome) in reads.iter().flatten().zip(outcomes.into_iter().flatten()) {
            seen.entry(route.shard).or_default().push((route.id, outcome.high_watermark));
        }
        drop(memory);
        wait_for_more(context, seen, deadline.min(now() + PATIENCE)).await;
    }
}

/// Each shard kept to the limit by itself. This keeps the whole to it, apart from a first batch, and gives its size.
fn trim(reads: &Reads, outcomes: &mut Outcomes<ReadOutcome>, max_bytes: usize) -> usize {
    let mut total = 0;
    for (read, outcome) in reads.iter().zip(outcomes) {
        let (Ok((_, read)), Ok(outcome)) = (read, outcome) else { continue };
        let limit = max_bytes.min(total + read.max_bytes);
        let fitting = outcome.entries.iter().take_while(|entry| {
            let fits = total == 0 || total + entry.batch.size() <= limit;
            total += if fits { entry.batch.size() } else { 0 };
            fits
        });
        outcome.entries.truncate(fitting.count());
    }
    total
}

async fn wait_for_more(context: &Context, seen: BTreeMap<usize, Vec<(PartitionId, Offset)>>, deadline: Instant) {
    let mesh = &context.shard.mesh;
    let connection = (mesh.index(), context.connection);
    let watch = |(owner, seen)| {
        mesh.call(owner, move |shard, reply| {
            shard.watch(seen, Watcher { connection, deadline, reply: Some(reply).into() })
        })
    };
    timeout_at(deadline, select_all(seen.into_iter().map(watch))).await;
}

fn respond(context: &Context, request: FetchRequest, outcomes: Outcomes<ReadOutcome>, version: i16) -> Fetched {
    let (image, mut outcomes) = (context.shard.image(), outcomes.into_iter());
    let (mut hints, mut fetched) = (Hints::new(context, &image), Fetched::default());
    let readable = |outcome: ReadOutcome| {
        let too_new =
            version < ZSTD_FROM && outcome.entries.iter().any(|entry| entry.batch.codec() == Some(Codec::Zstd));
        if too_new { Err(ErrorCode::UnsupportedCompressionType.into()) } else { Ok(outcome) }
    };
    for topic in request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(wanted, outcome)| {
            let (index, id) = (wanted.partition, (version >= TOPIC_IDS_FROM).then_some(topic.topic_id));
            match outcome.and_then(readable) {
                Ok(ReadOutcome { high_watermark, entries }) => FetchedPartition {
                    index,
                    error_code: 0,
                    high_watermark,
                    log_start: Offset(0),
                    current_leader: None,
                    entries,
                },
                Err(refusal) => FetchedPartition {
                    index,
                    error_code: refusal.code,
                    high_watermark: Offset(-1),
                    log_start: Offset(-1),
                    current_leader: (version >= HINTS_FROM)
                        .then(|| hints.leader(&refusal, &topic.topic, id, index))
                        .flatten(),
                    entries: vec![],
                },
            }
        });
        fetched.topics.push(FetchedTopic {
            partitions: partitions.collect(),
            name: topic.topic,
            id: TopicId(topic.topic_id),
        });
    }
    let endpoints = hints.endpoints.iter().map(|(node, (address, broker))| {
        let endpoint = NodeEndpoint::default().with_node_id(node.0.into()).with_rack(broker.rack.as_ref().map(text));
        endpoint.with_host(text(&address.host)).with_port(address.port.into())
    });
    Fetched { endpoints: endpoints.collect(), ..fetched }
}
