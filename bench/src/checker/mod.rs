//! The loss checker: it writes and reads while something else injects faults, then holds the final log against all
//! that was acknowledged and seen.

mod commits;
mod keys;
mod ledger;
mod transactions;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use futures_channel::oneshot;
use ringwake_runtime::{Task, now, random, sleep, sleep_until, spawn, timeout, wall_clock_ms};
use ringwake_wire::Offset;
use ringwake_wire::batch::BatchBuilder;
use ringwake_wire::client::{Cluster, LATEST, Protocol};

use crate::Acks;
use crate::consumer::{Arrival, Consumer, Reading};
use crate::message::{Payloads, STAMP_BYTES, Stamp};
use crate::producer::{Outcome, Producer};
use commits::Committer;
use ledger::{Ledger, Promise, Seen, Sent};
use transactions::Transactor;

pub use ledger::Cleanup;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A producer skips a partition that already has this many batches waiting.
const MAX_UNSENT: usize = 4;
/// Now and then a batch is this many times its usual size, to take the paths for large appends.
const LARGE_BATCH_FACTOR: usize = 40;

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub topic: String,
    /// One producer for each. Only those with `acks=all` are promised anything; the others add uncommitted records.
    pub producers: Vec<Acks>,
    /// One transactional producer for each.
    pub transactors: Vec<Protocol>,
    /// Each producer sends a batch to the next partition this often.
    pub interval: Duration,
    pub records_per_batch: usize,
    pub message_bytes: usize,
    /// One batch in this many is large.
    pub large_batch_every: Option<u64>,
    pub cleanup: Cleanup,
    /// The live consumer's.
    pub rack: Option<String>,
    /// Whether a group, named like the topic, commits offsets too.
    pub commits: bool,
}

#[derive(Debug)]
pub struct Findings {
    pub acknowledged: usize,
    /// The longest that any partition kept an `acks=all` producer waiting between two acknowledgements.
    pub longest_gap: Duration,
    pub ends: Vec<Offset>,
    pub records_from_followers: u64,
    pub aborted_transactions: u64,
    pub committed_transactions: u64,
}

#[derive(Default)]
struct Notes {
    partitions: Vec<RefCell<Ledger>>,
    longest_gap: Cell<Duration>,
    violation: RefCell<Option<String>>,
    /// How many were aborted, and how many committed.
    transactions: [Cell<u64>; 2],
}

impl Notes {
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

/// A consumer with all that it has been given.
struct Witness {
    consumer: Consumer,
    seen: Rc<[RefCell<Seen>]>,
}

impl Witness {
    fn start(cluster: &Cluster, topic: &str, reading: Reading, payloads: Rc<Payloads>) -> Self {
        let seen: Rc<[RefCell<Seen>]> = reading.from.iter().map(|_| RefCell::default()).collect();
        let noted = seen.clone();
        let consumer = Consumer::start(cluster, topic, reading, move |index, arrival| {
            let mut seen = noted[index].borrow_mut();
            match arrival {
                Arrival::Record(offset, record, _) => {
                    let stamp = record
                        .value
                        .map_or_else(|| keys::stamp_of_tombstone(record.key?), |value| payloads.read(value));
                    let has_its_key = |stamp: &Stamp| record.key.is_none_or(|key| key == keys::key_of(*stamp));
                    seen.records.insert(offset, stamp.filter(has_its_key));
                }
                Arrival::Expired(start) => seen.expiries.push((start, now())),
                Arrival::OutOfRange(offset) => seen.expiries.push((offset + 1, now())),
            }
        });
        Self { consumer, seen }
    }
}

/// Numbers one producer's messages.
struct Author {
    id: u32,
    next_numbers: Vec<Cell<u64>>,
    payloads: Rc<Payloads>,
}

impl Author {
    fn next_batch(&self, partition: usize, count: usize, workload: &Workload) -> (BatchBuilder, Sent) {
        let number = self.next_numbers[partition].replace(self.next_numbers[partition].get() + count as u64);
        let (first, size) = (Stamp { producer: self.id, number, due_us: 0 }, workload.message_bytes);
        let mut batch = BatchBuilder::new(count * size);
        for stamp in (number..).take(count).map(|number| Stamp { number, ..first }) {
            let key = keys::key_of(stamp);
            match workload.cleanup.is_compacted.then_some(&key[..]) {
                key @ Some(_) if keys::is_tombstone(stamp.number) => batch.push_keyed(wall_clock_ms(), key, None),
                key => self.payloads.push(&mut batch, wall_clock_ms(), key, stamp, size),
            }
        }
        (batch, Sent { first, count, at: now() })
    }
}

struct Writer {
    author: Author,
    producer: Producer<Sent>,
}

impl Writer {
    fn send(&self, partition: usize, count: usize, workload: &Workload) {
        let (batch, sent) = self.author.next_batch(partition, count, workload);
        self.producer.send(partition, batch, sent);
    }

    async fn keep_writing(self: Rc<Self>, workload: Workload) {
        let mut due = now();
        for partition in (0..self.author.next_numbers.len()).cycle() {
            let is_large = workload.large_batch_every.is_some_and(|every| random().is_multiple_of(every));
            if self.producer.unsent(partition) < MAX_UNSENT {
                let count = workload.records_per_batch * if is_large { LARGE_BATCH_FACTOR } else { 1 };
                self.send(partition, count, &workload);
            }
            due += workload.interval;
            sleep_until(due).await;
        }
    }
}

pub struct Checker {
    cluster: Rc<Cluster>,
    workload: Workload,
    notes: Rc<Notes>,
    payloads: Rc<Payloads>,
    writers: Vec<Rc<Writer>>,
    writing: Vec<Task>,
    transactors: Vec<(Rc<Transactor>, Task, oneshot::Receiver<anyhow::Result<()>>)>,
    live: Witness,
    committer: Option<Rc<Committer>>,
    _polling: Vec<Task>,
}

impl Checker {
    /// The topic must exist and be empty.
    pub async fn start(cluster: Rc<Cluster>, workload: Workload, patience: Duration) -> anyhow::Result<Self> {
        ensure!(workload.message_bytes >= STAMP_BYTES, "a message needs at least {STAMP_BYTES} bytes");
        let topic = &workload.topic;
        let count = Cluster::retry(patience, async || cluster.describe(topic).await).await?.len();
        let notes = Rc::new(Notes { partitions: (0..count).map(|_| RefCell::default()).collect(), ..Notes::default() });
        let (payloads, mut writers) = (Rc::new(Payloads::new(workload.message_bytes, 0.0)), vec![]);
        let author = |id| Author { id, next_numbers: vec![Cell::new(0); count], payloads: payloads.clone() };
        for (id, acks) in (0..).zip(workload.producers.clone()) {
            let notes = notes.clone();
            let on_outcome = move |partition, sent, outcome| {
                if acks == Acks::All {
                    notes.note_outcome(partition, sent, outcome);
                }
            };
            let producer = Producer::start(&cluster, topic, acks.into(), on_outcome).await?;
            writers.push(Rc::new(Writer { author: author(id), producer }));
        }
        let transact = |(id, protocol)| {
            let (cluster, workload, notes, (done, outcome)) =
                (cluster.clone(), workload.clone(), notes.clone(), oneshot::channel());
            let transactor = Rc::new(Transactor {
                author: author(id),
                protocol,
                cluster,
                workload,
                notes,
                is_stopping: false.into(),
            });
            (transactor.clone(), spawn(async move { _ = done.send(transactor.run().await) }), outcome)
        };
        let transactors = (writers.len() as u32..).zip(workload.transactors.clone()).map(transact).collect();
        let mut writing: Vec<_> =
            writers.iter().map(|writer| spawn(writer.clone().keep_writing(workload.clone()))).collect();
        let polling =
            (0..count).map(|index| spawn(poll_latest(cluster.fork(), topic.clone(), index, notes.clone()))).collect();
        let reading = Reading { rack: workload.rack.clone(), ..Reading::from_the_start(count) };
        let live = Witness::start(&cluster, topic, reading, payloads.clone());
        let committer = workload.commits.then(|| Rc::new(Committer::new(&cluster, topic)));
        let commit = |(committer, notes): (Rc<Committer>, Rc<Notes>)| {
            spawn(async move { notes.violate(committer.keep_committing().await) })
        };
        writing.extend(committer.clone().zip(Some(notes.clone())).map(commit));
        Ok(Self {
            cluster,
            workload,
            notes,
            payloads,
            writers,
            writing,
            transactors,
            live,
            committer,
            _polling: polling,
        })
    }

    /// How many records have been acknowledged with `acks=all`.
    pub fn acknowledged(&self) -> usize {
        let count = |partition: &RefCell<Ledger>| {
            partition.borrow().acknowledged.iter().map(|(_, sent)| sent.count).sum::<usize>()
        };
        self.notes.partitions.iter().map(count).sum()
    }

    /// The longest gap since the last call.
    pub fn take_longest_gap(&self) -> Duration {
        self.notes.longest_gap.take()
    }

    /// Call it once faults have stopped. Every partition must then take a write within `patience`.
    pub async fn finish(mut self, patience: Duration) -> anyhow::Result<Findings> {
        self.writing.clear();
        let (topic, partitions) = (&self.workload.topic, 0..self.notes.partitions.len());
        for writer in &self.writers {
            partitions.clone().for_each(|partition| writer.send(partition, 1, &self.workload));
            let flushed = timeout(patience, writer.producer.flush()).await;
            flushed.with_context(|| format!("writes do not resume: {:?}", self.cluster.known_partitions(topic)))?;
        }
        for (transactor, _task, outcome) in std::mem::take(&mut self.transactors) {
            transactor.is_stopping.set(true);
            timeout(patience, outcome).await.context("transactions do not resume")???;
        }
        let ends = Cluster::retry(patience, async || self.cluster.offsets_at(topic, LATEST).await).await?;
        let last = Witness::start(&self.cluster, topic, Reading::from_the_start(ends.len()), self.payloads.clone());
        for witness in [&last, &self.live] {
            witness.consumer.read_to(&ends, patience).await.map_err(|fault| anyhow!(fault))?;
        }
        if let Some(committer) = &self.committer {
            let looked = Cluster::retry(patience, async || committer.look().await).await;
            looked
                .context("the group has no coordinator")?
                .into_iter()
                .for_each(|violation| self.notes.violate(violation));
        }
        if let Some(violation) = self.notes.violation.take() {
            bail!(violation);
        }
        let Workload { producers, transactors, cleanup, .. } = &self.workload;
        let producers = Vec::from_iter(
            producers.iter().map(|acks| Promise::of(*acks)).chain(transactors.iter().map(|_| Promise::OnlyCommitted)),
        );
        for index in partitions {
            let (ledger, last) = (self.notes.partitions[index].borrow(), last.seen[index].borrow());
            let judged = ledger.judge(&self.live.seen[index].borrow(), &last, &producers, *cleanup);
            let judged =
                judged.and_then(|()| if cleanup.is_compacted { ledger.check_deletions(&last) } else { Ok(()) });
            judged.with_context(|| format!("partition {index}"))?;
        }
        let records_from_followers = self.live.consumer.records_from_followers();
        Ok(Findings {
            acknowledged: self.acknowledged(),
            longest_gap: self.take_longest_gap(),
            ends,
            records_from_followers,
            aborted_transactions: self.notes.transactions[0].get(),
            committed_transactions: self.notes.transactions[1].get(),
        })
    }
}

async fn poll_latest(cluster: Rc<Cluster>, topic: String, index: usize, notes: Rc<Notes>) {
    let mut highest = Offset(0);
    loop {
        // The client never goes back to an older epoch, so neither may the offset.
        if let Ok((latest, epoch)) = cluster.latest_offset(&topic, index as i32).await {
            if latest < highest {
                notes.violate(format!(
                    "partition {index}: the latest offset shrank from {highest} to {latest} in epoch {epoch}"
                ));
            }
            highest = latest;
        }
        sleep(POLL_INTERVAL).await;
    }
}
