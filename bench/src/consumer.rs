//! Reads every partition of one topic from its start, following leaders.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use ringwake_runtime::sync::Event;
use ringwake_runtime::{Task, now, sleep, spawn, timeout};
use ringwake_wire::batch::Entry;
use ringwake_wire::client::Cluster;
use ringwake_wire::codec::topic_name;
use ringwake_wire::{ErrorCode, NodeId, Offset, Refusal};

use crate::router::{BACKOFF, Router};

const MAX_WAIT: Duration = Duration::from_millis(200);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const STUCK_AFTER: Duration = Duration::from_secs(1);
const PARTITION_BYTES: i32 = 1 << 20;
const FETCH_BYTES: i32 = 16 << 20;

type OnRecord = Box<dyn Fn(usize, Offset, &[u8])>;

struct Shared {
    router: Router,
    /// Each partition's next offset, and when its leader last answered.
    positions: Vec<Cell<(Offset, Instant)>>,
    on_record: OnRecord,
    fault: RefCell<Option<String>>,
    progress: Event,
}

pub struct Consumer {
    shared: Rc<Shared>,
    _routing: Task,
}

impl Consumer {
    /// `on_record` gets each record's partition, offset and value, in order within the partition.
    pub fn start(cluster: &Cluster, topic: &str, on_record: impl Fn(usize, Offset, &[u8]) + 'static) -> Self {
        let positions = cluster.known_partitions(topic).iter().map(|_| Cell::new((Offset(0), now()))).collect();
        let (router, on_record) = (Router::new(cluster, topic), Box::new(on_record));
        let shared = Rc::new(Shared { router, positions, on_record, fault: None.into(), progress: Event::default() });
        let routed = shared.clone();
        let routing = async move {
            let is_stuck = || routed.positions.iter().any(|position| now() > position.get().1 + STUCK_AFTER);
            routed.router.run(is_stuck, |broker| spawn(routed.clone().fetch_from(broker))).await;
        };
        Self { shared, _routing: spawn(routing) }
    }

    pub fn positions(&self) -> Vec<Offset> {
        self.shared.positions.iter().map(|position| position.get().0).collect()
    }

    /// Waits until every partition has been read up to its end in `ends`. Fails if a broker gave a wrong answer, or
    /// if nothing arrives for as long as `patience`.
    pub async fn read_to(&self, ends: &[Offset], patience: Duration) -> Result<(), String> {
        loop {
            let before = self.positions();
            if let Some(fault) = self.shared.fault.borrow().clone() {
                return Err(fault);
            } else if before.iter().zip(ends).all(|(position, end)| position >= end) {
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

impl Shared {
    async fn fetch_from(self: Rc<Self>, broker: NodeId) {
        let Router { cluster, topic, changed, .. } = &self.router;
        let wanted = |(index, position): (usize, &Cell<(Offset, Instant)>)| {
            let (_, epoch) = cluster.leader(topic, index as i32).filter(|(leader, _)| *leader == broker)?;
            let wanted = FetchPartition::default().with_partition(index as i32).with_current_leader_epoch(epoch.0);
            Some(wanted.with_fetch_offset(position.get().0.0).with_partition_max_bytes(PARTITION_BYTES))
        };
        loop {
            let led = || {
                Some(self.positions.iter().enumerate().filter_map(wanted).collect::<Vec<_>>())
                    .filter(|led| !led.is_empty())
            };
            let partitions = changed.wait_for(led).await;
            let request = FetchRequest::default()
                .with_max_wait_ms(MAX_WAIT.as_millis() as i32)
                .with_min_bytes(1)
                .with_max_bytes(FETCH_BYTES)
                .with_topics(vec![
                    FetchTopic::default().with_topic(topic_name(topic)).with_partitions(partitions.clone()),
                ]);
            let fetch = async {
                let connection = cluster.connection(broker).await.ok()?;
                let answer = timeout(FETCH_TIMEOUT, connection.call(&request)).await;
                answer
                    .or_else(|| {
                        connection.abandon("a fetch timed out");
                        None
                    })?
                    .ok()
            };
            let mut served = 0;
            for data in fetch.await.into_iter().flat_map(|answer| answer.responses).flat_map(|topic| topic.partitions) {
                let Some(asked) = partitions.iter().find(|asked| asked.partition == data.partition_index) else {
                    continue;
                };
                match self.take(Offset(asked.fetch_offset), data) {
                    Ok(()) => served += 1,
                    Err(refusal) if refusal.kind().is_retriable() => {}
                    Err(refusal) => drop(self.fault.replace(Some(format!("partition {}: {refusal}", asked.partition)))),
                }
            }
            self.progress.notify();
            if served < partitions.len() {
                self.router.mark_stale();
                sleep(BACKOFF).await;
            }
        }
    }

    fn take(&self, asked: Offset, data: PartitionData) -> Result<(), Refusal> {
        Refusal::check(data.error_code, || format!("fetching offset {asked}"))?;
        let (index, wrong) = (data.partition_index as usize, |reason| Refusal::new(ErrorCode::InvalidRecord, reason));
        let entries =
            Entry::parse_fetched(data.records.unwrap_or_default()).map_err(|refusal| wrong(refusal.reason))?;
        let (mut position, mut expected) = (self.positions[index].get().0, asked);
        for entry in entries {
            if !(entry.offset..entry.end()).contains(&expected) {
                return Err(wrong(format!("offset {expected} was due, and {} came", entry.offset)));
            }
            entry.batch.for_each_record(|record, _| {
                if entry.offset + record.offset_delta == position {
                    (self.on_record)(index, position, record.value.unwrap_or_default());
                    position = position + 1;
                }
            })?;
            expected = entry.end();
        }
        self.positions[index].set((position, now()));
        Ok(())
    }
}
