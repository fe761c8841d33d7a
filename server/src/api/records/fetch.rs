//! Fetch, for consumers. It reads; if that gives too little, it waits for a high watermark to move and reads again.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::select_all;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::NodeEndpoint;
use ringwake_controller::acl::Operation;
use ringwake_controller::quota::Direction;
use ringwake_runtime::sync::Charge;
use ringwake_runtime::{now, spawn, timeout_at};
use ringwake_wire::batch::Entry;
use ringwake_wire::codec::{Envelope, text};
use ringwake_wire::compression::Codec;
use ringwake_wire::fetch_response::{Fetched, FetchedPartition, FetchedTopic};
use ringwake_wire::{ErrorCode, Offset, PartitionId, Refusal, TopicId};

use super::fetch_session::{Session, Wanted};
use crate::api::routing::{Hints, Outcomes, Route, route, scatter};
use crate::api::{Answer, Context, PendingAnswer};
use crate::connection::PATIENCE;
use crate::policy::Policy;
use crate::quotas::BURST_SECONDS;
use crate::shard::{Isolation, Read, ReadOutcome, Reader, Watcher};

pub const SERVED: RangeInclusive<i16> = 4..=18;
const ZSTD_FROM: i16 = 10;
const RACKS_FROM: i16 = 11;
const HINTS_FROM: i16 = 16;
/// An answer may take a quarter of the memory that is left for answers, and always this much.
const LEAST_SHARE_BYTES: usize = 256 << 10;

type Reads = Vec<Result<(Route, Read), Refusal>>;

pub fn answer(context: Context, envelope: Envelope) -> PendingAnswer {
    async move {
        let ((mut request, client_id), version) = (envelope.decode::<FetchRequest>()?, envelope.version);
        context.sit_out_pause().await;
        let account = context.account(Direction::Fetch, &client_id);
        request.max_bytes =
            account.map_or(i32::MAX, |account| (account.rate * BURST_SECONDS) as i32).min(request.max_bytes);
        let (mut fetched, memory) = match Session::take(&context, &request, version) {
            Err(error) => (Fetched { error_code: error.code(), ..Fetched::default() }, None),
            Ok(mut session) => {
                let (outcomes, memory) = read_enough(&context, &request, &session.wanted, version).await;
                let fetched =
                    respond(&context, &mut session, outcomes, Isolation::of_level(request.isolation_level), version);
                session.keep(&context);
                (fetched, Some(memory))
            }
        };
        let entries =
            fetched.topics.iter().flat_map(|topic| &topic.partitions).flat_map(|partition| &partition.entries);
        fetched.throttle_time_ms =
            context.charge(account, account.map_or(0, |_| entries.map(|entry| entry.batch.size()).sum())).await;
        let frame = fetched.encode(envelope.correlation_id, version);
        context.shard.metrics.copied_bytes.add(frame.copied());
        io::Result::Ok(Answer { parts: frame.finish(), memory })
    }
    .boxed_local()
}

async fn read_enough(
    context: &Context,
    request: &FetchRequest,
    wanted: &[Wanted],
    version: i16,
) -> (Outcomes<ReadOutcome>, Charge) {
    let (shard, image) = (&context.shard, context.shard.image());
    let plan = |wanted: &Wanted| {
        let route = route(
            context,
            &image,
            context.rights().topic(Operation::Read, &image, &wanted.name, wanted.id),
            wanted.index,
        )?;
        let is_zstd = |policy: Rc<Policy>| matches!(policy.codec, Some((Codec::Zstd, _)));
        match version < ZSTD_FROM && shard.policy(route.id.topic).is_some_and(is_zstd) {
            true => Err(ErrorCode::UnsupportedCompressionType.into()),
            false => Ok((route, wanted.read)),
        }
    };
    let reads: Reads = wanted.iter().map(plan).collect();
    let reader: Reader = (version >= RACKS_FROM).then(|| request.rack_id.clone());
    let (began, isolation) = (now(), Isolation::of_level(request.isolation_level));
    let deadline = began + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    loop {
        shard.budgets.responses.wait_for_room().await;
        let share = LEAST_SHARE_BYTES.max(shard.budgets.responses.available() / 4);
        let max_bytes = (request.max_bytes.max(0) as usize).min(shard.config.max_fetch_bytes).min(share);
        let mut memory = shard.budgets.responses.charge(max_bytes);
        let reader = reader.clone();
        let reading = scatter(context, reads.clone(), move |shard, reads, reply| {
            spawn(shard.clone().read(reads, max_bytes, reader, isolation).map(|outcomes| reply.send(outcomes)))
                .detach();
        });
        let mut outcomes = reading.await;
        let bytes = trim(&reads, &mut outcomes, max_bytes);
        let is_worth_telling = |outcome: &Result<ReadOutcome, _>| {
            outcome.as_ref().ok().is_none_or(|outcome| outcome.has_more || outcome.preferred_replica.is_some())
        };
        let enough = bytes >= request.min_bytes.max(0) as usize || outcomes.iter().any(is_worth_telling);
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
        let fitting = fitting.count();
        outcome.has_more |= fitting < outcome.entries.len();
        outcome.entries.truncate(fitting);
        let end = outcome.entries.last().map(Entry::end);
        outcome.aborted.retain(|(_, first)| Some(*first) < end);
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

fn respond(
    context: &Context,
    session: &mut Session,
    outcomes: Outcomes<ReadOutcome>,
    isolation: Isolation,
    version: i16,
) -> Fetched {
    let image = context.shard.image();
    let (mut hints, mut fetched) =
        (Hints::new(context, &image), Fetched { session_id: session.id, ..Fetched::default() });
    let readable =
        |outcome: ReadOutcome| if outcome.is_ahead { Err(ErrorCode::OffsetNotAvailable.into()) } else { Ok(outcome) };
    let (mut outcomes, mut served) = (outcomes.into_iter(), vec![]);
    served.extend(session.wanted.extract_if(.., |wanted| {
        let (index, outcome) = (wanted.index, outcomes.next().expect("one for each").and_then(readable));
        let told = std::mem::replace(
            &mut wanted.told,
            outcome.as_ref().ok().map(|outcome| [outcome.high_watermark, outcome.last_stable, outcome.log_start]),
        );
        let partition = match outcome {
            Ok(ReadOutcome { high_watermark, last_stable, log_start, preferred_replica, entries, aborted, .. }) => {
                FetchedPartition {
                    index,
                    error_code: 0,
                    aborted: (isolation == Isolation::Committed).then_some(aborted),
                    last_stable,
                    high_watermark,
                    log_start,
                    preferred_replica,
                    current_leader: None,
                    entries,
                }
            }
            Err(refusal) => FetchedPartition {
                index,
                error_code: refusal.code,
                aborted: matches!(refusal.kind(), ErrorCode::UnknownTopicOrPartition | ErrorCode::UnknownTopicId)
                    .then(Vec::new),
                last_stable: Offset(-1),
                high_watermark: Offset(-1),
                log_start: Offset(-1),
                preferred_replica: None,
                current_leader: (version >= HINTS_FROM)
                    .then(|| hints.leader(&refusal, &wanted.name, wanted.id, index))
                    .flatten(),
                entries: vec![],
            },
        };
        let has_records = !partition.entries.is_empty();
        if has_records || told.is_none() || told != wanted.told || partition.preferred_replica.is_some() {
            let id = TopicId(wanted.id.unwrap_or_default());
            match fetched.topics.last_mut().filter(|last| last.id == id && last.name == wanted.name) {
                Some(topic) => topic.partitions.push(partition),
                None => {
                    fetched.topics.push(FetchedTopic { name: wanted.name.clone(), id, partitions: vec![partition] })
                }
            }
        }
        has_records
    }));
    // Those that got records go to the back, so that a busy partition cannot keep the others from their turn.
    session.wanted.append(&mut served);
    let endpoints = hints.endpoints.iter().map(|(node, (address, broker))| {
        let endpoint = NodeEndpoint::default().with_node_id(node.0.into()).with_rack(broker.rack.as_ref().map(text));
        endpoint.with_host(text(&address.host)).with_port(address.port.into())
    });
    Fetched { endpoints: endpoints.collect(), ..fetched }
}
