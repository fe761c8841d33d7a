//! Reads partitions of one topic, following leaders. It reports a broker that sends it back.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::protocol::StrBytes;
use ringwake_runtime::sync::Event;
use ringwake_runtime::{Task, now, sleep, spawn, timeout};
use ringwake_wire::batch::{Entry, Sieve};
use ringwake_wire::client::Cluster;
use ringwake_wire::codec::{text, topic_name};
use ringwake_wire::records::Record;
use ringwake_wire::{ErrorCode, NodeId, Offset, Refusal};

use crate::router::{BACKOFF, Router};

const MAX_WAIT: Duration = Duration::from_millis(200);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const STUCK_AFTER: Duration = Duration::from_secs(1);
const PARTITION_BYTES: i32 = 1 << 20;
const FETCH_BYTES: i32 = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The partitions, each with its first offset.
    pub from: Vec<(usize, Offset)>,
    /// With a rack, it reads from the follower that a leader names.
    pub rack: Option<String>,
    /// Whether it is also given the records of open and aborted transactions.
    pub is_uncommitted: bool,
}

impl Reading {
    pub fn from_the_start(partitions: usize) -> Self {
        Self { from: (0..partitions).map(|index| (index, Offset(0))).collect(), ..Self::default() }
    }
}

pub enum Arrival<'a> {
    /// With its timestamp.
    Record(Offset, Record<'a>, i64),
    /// The records below this offset were deleted before they could be read.
    Expired(Offset),
    /// A broker called this offset out of range, and the log does not start above it. It is asked for again.
    OutOfRange(Offset),
}

type OnArrival = Box<dyn Fn(usize, Arrival<'_>)>;

struct Position {
    next: Cell<Offset>,
    answered_at: Cell<Instant>,
    follower: Cell<Option<NodeId>>,
}

struct Shared {
    router: Router,
    rack: StrBytes,
    is_uncommitted: bool,
    positions: BTreeMap<usize, Position>,
    on_arrival: OnArrival,
    read_from_followers: Cell<u64>,
    fault: RefCell<Option<String>>,
    progress: Event,
}

pub struct Consumer {
    shared: Rc<Shared>,
    _routing: Task,
}

impl Consumer {
    /// `on_arrival` is told of each partition's records in order.
    pub fn start(
        cluster: &Cluster,
        topic: &str,
        reading: Reading,
        on_arrival: impl Fn(usize, Arrival<'_>) + 'static,
    ) -> Self {
        let position = |next: Offset| Position { next: next.into(), answered_at: now().into(), follower: None.into() };
        let shared = Rc::new(Shared {
            router: Router::new(cluster, topic),
            rack: text(reading.rack.unwrap_or_default()),
            is_uncommitted: reading.is_uncommitted,
            positions: reading.from.into_iter().map(|(index, next)| (index, position(next))).collect(),
            on_arrival: Box::new(on_arrival),
            read_from_followers: Cell::new(0),
            fault: None.into(),
            progress: Event::default(),
        });
        let routed = shared.clone();
        let routing = async move {
            let is_stuck = || {
                let stuck =
                    routed.positions.values().filter(|position| now() > position.answered_at.get() + STUCK_AFTER);
                stuck.inspect(|position| position.follower.set(None)).count() > 0
            };
            routed.router.run(is_stuck, |broker| spawn(routed.clone().fetch_from(broker))).await;
        };
        Self { shared, _routing: spawn(routing) }
    }

    /// Each partition's next offset.
    pub fn positions(&self) -> BTreeMap<usize, Offset> {
        self.shared.positions.iter().map(|(index, position)| (*index, position.next.get())).collect()
    }

    /// A wrong answer from a broker, or an error that will not pass.
    pub fn fault(&self) -> Option<String> {
        self.shared.fault.borrow().clone()
    }

    pub fn records_from_followers(&self) -> u64 {
        self.shared.read_from_followers.get()
    }

    /// Waits until its partitions have been read up to their ends in `ends`, which lists the whole topic. Fails if a
    /// broker gave a wrong answer, or if nothing arrives for as long as `patience`.
    pub async fn read_to(&self, ends: &[Offset], patience: Duration) -> Result<(), String> {
        loop {
            let before = self.positions();
            if let Some(fault) = self.fault() {
                return Err(fault);
            } else if before.iter().all(|(index, position)| *position >= ends[*index]) {
                return Ok(());
            }
            let moved =
                self.shared.progress.wait_until(|| self.positions() != before || self.shared.fault.borrow().is_some());
            timeout(patience, moved)
                .await
                .ok_or(format!("reading stopped at offsets {before:?}, short of {ends:?}"))?;
        }
    }
}

fn wrong(reason: String) -> Refusal {
    Refusal::new(ErrorCode::InvalidRecord, reason)
}

impl Shared {
    async fn fetch_from(self: Rc<Self>, broker: NodeId) {
        let Router { cluster, topic, changed, .. } = &self.router;
        let wanted = |(index, position): (&usize, &Position)| {
            let (leader, epoch) = cluster.leader(topic, *index as i32)?;
            let wanted = FetchPartition::default().with_partition(*index as i32).with_current_leader_epoch(epoch.0);
            let wanted = wanted.with_fetch_offset(position.next.get().0).with_partition_max_bytes(PARTITION_BYTES);
            (position.follower.get().unwrap_or(leader) == broker).then_some(wanted)
        };
        let mut turn = 0;
        loop {
            let served_here = || {
                Some(self.positions.iter().filter_map(wanted).collect::<Vec<_>>()).filter(|wanted| !wanted.is_empty())
            };
            let mut partitions = changed.wait_for(served_here).await;
            let asked: BTreeMap<_, _> =
                partitions.iter().map(|asked| (asked.partition, Offset(asked.fetch_offset))).collect();
            // A broker fills its answer in order, so each partition must be first in turn.
            turn += 1;
            partitions.rotate_left(turn % asked.len());
            let mut served = 0;
            for data in self.fetch(broker, partitions).await {
                let (index, Some(offset)) = (data.partition_index as usize, asked.get(&data.partition_index)) else {
                    continue;
                };
                match self.take(broker, *offset, data).await {
                    Ok(()) => served += 1,
                    Err(refusal) if refusal.kind().is_retriable() => self.positions[&index].follower.set(None),
                    Err(refusal) => drop(self.fault.replace(Some(format!("partition {index}: {refusal}")))),
                }
            }
            self.progress.notify();
            if served < asked.len() {
                self.router.mark_stale();
                sleep(BACKOFF).await;
            }
        }
    }

    async fn fetch(&self, broker: NodeId, partitions: Vec<FetchPartition>) -> Vec<PartitionData> {
        let request = FetchRequest::default()
            .with_max_wait_ms(MAX_WAIT.as_millis() as i32)
            .with_min_bytes(1)
            .with_isolation_level((!self.is_uncommitted).into())
            .with_max_bytes(FETCH_BYTES)
            .with_rack_id(self.rack.clone())
            .with_topics(vec![
                FetchTopic::default().with_topic(topic_name(&self.router.topic)).with_partitions(partitions),
            ]);
        let Ok(connection) = self.router.cluster.connection(broker).await else { return vec![] };
        let Some(answer) = timeout(FETCH_TIMEOUT, connection.call(&request)).await else {
            connection.abandon("a fetch timed out");
            return vec![];
        };
        answer.into_iter().flat_map(|answer| answer.responses).flat_map(|topic| topic.partitions).collect()
    }

    async fn take(&self, broker: NodeId, asked: Offset, data: PartitionData) -> Result<(), Refusal> {
        let index = data.partition_index as usize;
        let position = &self.positions[&index];
        if data.error_code == ErrorCode::OffsetOutOfRange.code() {
            return self.jump_to_start(index, asked).await;
        }
        Refusal::check(data.error_code, || format!("fetching offset {asked}"))?;
        position.answered_at.set(now());
        if *data.preferred_read_replica >= 0 {
            position.follower.set(Some(NodeId(*data.preferred_read_replica)));
            self.router.changed.notify();
        }
        let is_from_follower = self.router.leader(index) != Some(broker) && position.follower.get() == Some(broker);
        let (mut expected, mut sieve) = (asked, Sieve::new(data.aborted_transactions.as_deref()));
        for entry in Entry::parse_fetched(data.records.unwrap_or_default()).map_err(|refusal| wrong(refusal.reason))? {
            if entry.end() <= expected {
                return Err(wrong(format!("offset {expected} was due, and {} came", entry.offset)));
            }
            // A former leader's answer may come after its successor's.
            let (next, is_visible) = (position.next.get(), sieve.passes(&entry));
            entry.batch.for_each_record(|record, timestamp| {
                if is_visible && entry.offset + record.offset_delta >= next {
                    (self.on_arrival)(index, Arrival::Record(entry.offset + record.offset_delta, record, timestamp));
                    self.read_from_followers.update(|count| count + u64::from(is_from_follower));
                }
            })?;
            expected = entry.end();
            position.next.set(next.max(expected));
        }
        Ok(())
    }

    async fn jump_to_start(&self, index: usize, asked: Offset) -> Result<(), Refusal> {
        let (Router { cluster, topic, .. }, position) = (&self.router, &self.positions[&index]);
        let earliest = cluster.earliest_offset(topic, index as i32).await.map_err(|_| ErrorCode::LeaderNotAvailable)?;
        if earliest > position.next.get() {
            position.next.set(earliest);
            (self.on_arrival)(index, Arrival::Expired(earliest));
        } else if earliest <= asked {
            // A new leader may not have heard of the last one's retention. The caller judges whether that can be.
            (self.on_arrival)(index, Arrival::OutOfRange(asked));
            return Err(ErrorCode::LeaderNotAvailable.into());
        }
        Ok(())
    }
}
