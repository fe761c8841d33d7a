//! The loss checker: it writes and reads while something else injects faults, then holds the final log against all
//! that was acknowledged and seen.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use ringwake_runtime::{Task, now, random, sleep, sleep_until, spawn, timeout, wall_clock_ms};
use ringwake_wire::Offset;
use ringwake_wire::batch::BatchBuilder;
use ringwake_wire::client::Cluster;

use crate::Acks;
use crate::consumer::Consumer;
use crate::message::{Payloads, STAMP_BYTES, Stamp};
use crate::producer::{Outcome, Producer};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A producer skips a partition that already has this many batches waiting.
const MAX_UNSENT: usize = 4;
/// Now and then a batch is this many times its usual size, to take the paths for large appends.
const LARGE_BATCH_FACTOR: usize = 40;

#[derive(Clone, Debug)]
pub struct Workload {
    pub topic: String,
    /// One producer for each. Only those with `acks=all` are promised anything; the others add uncommitted records.
    pub producers: Vec<Acks>,
    /// Each producer sends a batch to the next partition this often.
    pub interval: Duration,
    pub records_per_batch: usize,
    pub message_bytes: usize,
    /// One batch in this many is large.
    pub large_batch_every: Option<u64>,
}

#[derive(Debug)]
pub struct Findings {
    pub acknowledged: usize,
    /// The longest that any partition kept an `acks=all` producer waiting between two acknowledgements.
    pub longest_gap: Duration,
    pub ends: Vec<Offset>,
}

/// A batch as its producer knows it.
struct Sent {
    first: Stamp,
    count: usize,
    at: Instant,
}

#[derive(Default)]
struct PartitionLedger {
    acknowledged: Vec<(Offset, Sent)>,
    /// What the live consumer saw, by offset.
    seen: Vec<Option<Stamp>>,
    acknowledged_at: Option<Instant>,
}

#[derive(Default)]
struct Ledger {
    partitions: Vec<RefCell<PartitionLedger>>,
    longest_gap: Cell<Duration>,
    violation: RefCell<Option<String>>,
}

impl Ledger {
    fn violate(&self, violation: String) {
        self.violation.borrow_mut().get_or_insert(violation);
    }

    fn note_outcome(&self, index: usize, sent: Sent, outcome: Outcome) {
        let mut partition = self.partitions[index].borrow_mut();
        let waiting_since = partition.acknowledged_at.replace(now()).map_or(sent.at, |last| last.max(sent.at));
        self.longest_gap.update(|longest| longest.max(now() - waiting_since));
        match outcome {
            Ok(offset) => partition.acknowledged.extend(offset.map(|offset| (offset, sent))),
            Err(refusal) => self.violate(format!("partition {index}: a send failed for good: {refusal}")),
        }
    }
}

struct Writer {
    id: u32,
    producer: Producer<Sent>,
    next_numbers: Vec<Cell<u64>>,
    payloads: Rc<Payloads>,
}

impl Writer {
    fn send(&self, partition: usize, count: usize, message_bytes: usize) {
        let number = self.next_numbers[partition].replace(self.next_numbers[partition].get() + count as u64);
        let (first, mut batch) =
            (Stamp { producer: self.id, number, due_us: 0 }, BatchBuilder::new(count * message_bytes));
        for number in number..number + count as u64 {
            self.payloads.push(&mut batch, wall_clock_ms(), Stamp { number, ..first }, message_bytes);
        }
        self.producer.send(partition, batch, Sent { first, count, at: now() });
    }

    async fn keep_writing(self: Rc<Self>, workload: Workload) {
        let mut due = now();
        for partition in (0..self.next_numbers.len()).cycle() {
            let is_large = workload.large_batch_every.is_some_and(|every| random().is_multiple_of(every));
            if self.producer.unsent(partition) < MAX_UNSENT {
                let count = workload.records_per_batch * if is_large { LARGE_BATCH_FACTOR } else { 1 };
                self.send(partition, count, workload.message_bytes);
            }
            due += workload.interval;
            sleep_until(due).await;
        }
    }
}

pub struct Checker {
    cluster: Rc<Cluster>,
    workload: Workload,
    ledger: Rc<Ledger>,
    payloads: Rc<Payloads>,
    writers: Vec<Rc<Writer>>,
    writing: Vec<Task>,
    consumer: Consumer,
    _polling: Vec<Task>,
}

impl Checker {
    /// The topic must exist and be empty.
    pub async fn start(cluster: Rc<Cluster>, workload: Workload, patience: Duration) -> anyhow::Result<Self> {
        ensure!(workload.message_bytes >= STAMP_BYTES, "a message needs at least {STAMP_BYTES} bytes");
        let topic = &workload.topic;
        let count = Cluster::retry(patience, async || cluster.describe(topic).await).await?.len();
        let ledger =
            Rc::new(Ledger { partitions: (0..count).map(|_| RefCell::default()).collect(), ..Ledger::default() });
        let (payloads, mut writers) = (Rc::new(Payloads::new(workload.message_bytes)), vec![]);
        for (id, acks) in (0..).zip(workload.producers.clone()) {
            let ledger = ledger.clone();
            let on_outcome = move |partition, sent, outcome| {
                if acks == Acks::All {
                    ledger.note_outcome(partition, sent, outcome);
                }
            };
            let (producer, payloads) = (Producer::start(&cluster, topic, acks, on_outcome).await?, payloads.clone());
            writers.push(Rc::new(Writer { id, producer, next_numbers: vec![Cell::new(0); count], payloads }));
        }
        let writing = writers.iter().map(|writer| spawn(writer.clone().keep_writing(workload.clone()))).collect();
        let polling =
            (0..count).map(|index| spawn(poll_latest(cluster.fork(), topic.clone(), index, ledger.clone()))).collect();
        let (seen, read) = (ledger.clone(), payloads.clone());
        let consumer = Consumer::start(&cluster, topic, move |index, _, value| {
            seen.partitions[index].borrow_mut().seen.push(read.read(value))
        });
        Ok(Self { cluster, workload, ledger, payloads, writers, writing, consumer, _polling: polling })
    }

    /// How many records have been acknowledged with `acks=all`.
    pub fn acknowledged(&self) -> usize {
        let count = |partition: &RefCell<PartitionLedger>| {
            partition.borrow().acknowledged.iter().map(|(_, sent)| sent.count).sum::<usize>()
        };
        self.ledger.partitions.iter().map(count).sum()
    }

    /// The longest gap since the last call.
    pub fn take_longest_gap(&self) -> Duration {
        self.ledger.longest_gap.take()
    }

    /// Call it once faults have stopped. Every partition must then take a write within `patience`.
    pub async fn finish(mut self, patience: Duration) -> anyhow::Result<Findings> {
        self.writing.clear();
        let (topic, partitions) = (&self.workload.topic, 0..self.ledger.partitions.len());
        for writer in &self.writers {
            partitions.clone().for_each(|partition| writer.send(partition, 1, self.workload.message_bytes));
            let flushed = timeout(patience, writer.producer.flush()).await;
            flushed.with_context(|| format!("writes do not resume: {:?}", self.cluster.known_partitions(topic)))?;
        }
        let mut ends = vec![];
        for index in partitions.clone() {
            ends.push(
                Cluster::retry(patience, async || self.cluster.latest_offset(topic, index as i32).await).await?.0,
            );
        }
        let logs: Rc<[RefCell<Vec<_>>]> = partitions.map(|_| RefCell::default()).collect();
        let (read, payloads) = (logs.clone(), self.payloads.clone());
        let reader = Consumer::start(&self.cluster, topic, move |index, _, value| {
            read[index].borrow_mut().push(payloads.read(value))
        });
        for consumer in [&reader, &self.consumer] {
            consumer.read_to(&ends, patience).await.map_err(|fault| anyhow!(fault))?;
        }
        if let Some(violation) = self.ledger.violation.take() {
            bail!(violation);
        }
        for (index, (ledger, log)) in self.ledger.partitions.iter().zip(logs.iter()).enumerate() {
            compare(&ledger.borrow(), &log.borrow(), &self.workload.producers)
                .with_context(|| format!("partition {index}"))?;
        }
        Ok(Findings { acknowledged: self.acknowledged(), longest_gap: self.take_longest_gap(), ends })
    }
}

async fn poll_latest(cluster: Rc<Cluster>, topic: String, index: usize, ledger: Rc<Ledger>) {
    let mut highest = Offset(0);
    loop {
        // The client never goes back to an older epoch, so neither may the offset.
        if let Ok((latest, epoch)) = cluster.latest_offset(&topic, index as i32).await {
            if latest < highest {
                ledger.violate(format!(
                    "partition {index}: the latest offset shrank from {highest} to {latest} in epoch {epoch}"
                ));
            }
            highest = latest;
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn compare(ledger: &PartitionLedger, log: &[Option<Stamp>], producers: &[Acks]) -> anyhow::Result<()> {
    let mut next_numbers = vec![0; producers.len()];
    for (offset, stamp) in log.iter().enumerate() {
        let stamp = stamp.filter(|stamp| (stamp.producer as usize) < producers.len());
        let Stamp { producer, number, .. } =
            stamp.with_context(|| format!("offset {offset} holds what nobody sent"))?;
        let next = std::mem::replace(&mut next_numbers[producer as usize], number + 1);
        if producers[producer as usize].is_idempotent() {
            ensure!(
                number == next,
                "offset {offset} holds message {number} of producer {producer}, where {next} was due"
            );
        }
    }
    for (offset, Sent { first, count, .. }) in &ledger.acknowledged {
        for (offset, number) in (offset.0 as usize..).zip(first.number..).take(*count) {
            let (sent, found) = (Stamp { number, ..*first }, log.get(offset).copied().flatten());
            ensure!(found == Some(sent), "{sent:?} was acknowledged at offset {offset}, which holds {found:?}");
        }
    }
    for (offset, (seen, found)) in ledger.seen.iter().zip(log).enumerate() {
        ensure!(seen == found, "offset {offset} was seen as {seen:?} and later as {found:?}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamps(numbers: &[u64]) -> Vec<Option<Stamp>> {
        numbers.iter().map(|number| Some(Stamp { producer: 0, number: *number, due_us: 0 })).collect()
    }

    /// Messages 0 and 1 were acknowledged at `offset`.
    fn check(offset: i64, seen: &[u64], log: &[u64]) -> String {
        let at = ringwake_runtime::sim::run(0, async { now() }).0;
        let acknowledged = vec![(Offset(offset), Sent { first: stamps(&[0])[0].unwrap(), count: 2, at })];
        let ledger = PartitionLedger { acknowledged, seen: stamps(seen), acknowledged_at: None };
        compare(&ledger, &stamps(log), &[Acks::All]).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn finds_each_kind_of_violation() {
        assert_eq!(check(0, &[0, 1], &[0, 1, 2]), "");
        assert!(check(0, &[], &[0]).contains("acknowledged at offset 1, which holds None"));
        assert!(check(1, &[], &[0, 1, 2]).contains("acknowledged at offset 1"));
        assert!(check(0, &[], &[0, 1, 1]).contains("message 1 of producer 0, where 2 was due"));
        assert!(check(0, &[], &[1, 0]).contains("message 1 of producer 0, where 0 was due"));
        assert!(check(0, &[0, 1, 7], &[0, 1, 2]).contains("offset 2 was seen as"));
    }
}
