//! What every phase shares: a topic of its own, a watch on its ISRs, a disk limit, and reading everything back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::future::try_join_all;
use ringwake_runtime::mesh::Switch;
use ringwake_runtime::sync::race;
use ringwake_runtime::{now, sleep, timeout, wall_clock_ms};
use ringwake_wire::Offset;
use ringwake_wire::batch::BatchBuilder;
use ringwake_wire::client::Cluster;

use super::Plan;
use crate::consumer::{Arrival, Consumer, Reading};
use crate::message::{Payloads, Stamp};
use crate::producer::{Outcome, Producer};
use crate::with_own_topic;

const PATIENCE: Duration = Duration::from_secs(30);
const ISR_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Headers, padding and preallocation take less than this share of the messages' size.
const DISK_OVERHEAD: f64 = 0.15;

pub struct Trial {
    pub cluster: Rc<Cluster>,
    pub plan: Plan,
    pub topic: String,
    pub began: Instant,
    payloads: Payloads,
    /// By producer and partition: how many messages were sent, and how many were read back.
    sent: Vec<Vec<Cell<u64>>>,
    read: Vec<Vec<Cell<u64>>>,
    sent_in_all: Cell<u64>,
    fault: RefCell<Option<String>>,
}

impl Trial {
    /// `None` if it was stopped. The topic is deleted whatever happens.
    pub async fn run<T>(
        cluster: &Rc<Cluster>,
        plan: &Plan,
        stop: &Switch,
        phase: impl AsyncFnOnce(&Rc<Self>) -> anyhow::Result<T>,
    ) -> anyhow::Result<Option<T>> {
        let measure = async |topic: &str| {
            let counts = || vec![vec![Cell::new(0); plan.partitions]; plan.peak_producers];
            let trial = Rc::new(Self {
                cluster: cluster.clone(),
                plan: plan.clone(),
                topic: topic.into(),
                payloads: Payloads::new(plan.message_bytes),
                began: now(),
                sent: counts(),
                read: counts(),
                sent_in_all: Cell::new(0),
                fault: RefCell::default(),
            });
            let stopped = async {
                stop.wait().await;
                Ok(None)
            };
            race(stopped, race(async { phase(&trial).await.map(Some) }, trial.watch_isrs())).await
        };
        with_own_topic(cluster, plan.partitions, plan.replication_factor, measure).await
    }

    async fn watch_isrs<T>(&self) -> anyhow::Result<T> {
        let (cluster, settled) = (self.cluster.fork(), self.cluster.known_partitions(&self.topic));
        loop {
            sleep(ISR_CHECK_INTERVAL).await;
            for (index, (before, after)) in
                settled.iter().zip(cluster.describe(&self.topic).await.unwrap_or_default()).enumerate()
            {
                ensure!(
                    after.isr.len() == before.isr.len(),
                    "the run is void: partition {index}'s ISR shrank to {:?}",
                    after.isr
                );
                ensure!(after.epoch == before.epoch, "the run is void: partition {index} changed its leader");
            }
        }
    }

    pub fn push(&self, batch: &mut BatchBuilder, producer: usize, partition: usize, due_us: u64) {
        let sent = &self.sent[producer][partition];
        let stamp = Stamp { producer: producer as u32, number: sent.replace(sent.get() + 1), due_us };
        self.sent_in_all.update(|sent| sent + 1);
        let timestamp = if batch.count() == 0 { wall_clock_ms() } else { batch.base_timestamp() };
        self.payloads.push(batch, timestamp, None, stamp, self.plan.message_bytes);
    }

    pub fn is_at_disk_limit(&self) -> bool {
        let replicated =
            self.sent_in_all.get() as f64 * (self.plan.message_bytes * self.plan.replication_factor) as f64;
        replicated * (1.0 + DISK_OVERHEAD) >= self.plan.disk_limit_bytes as f64
    }

    pub fn note_outcome(&self, outcome: Outcome) {
        if let Err(refusal) = outcome {
            self.fault.borrow_mut().get_or_insert(format!("a send failed: {refusal}"));
        }
    }

    /// Checks that each message is whole and is its producer's next.
    pub fn consume(self: &Rc<Self>, on_message: impl Fn(Stamp) + 'static) -> Consumer {
        let trial = self.clone();
        Consumer::start(
            &self.cluster,
            &self.topic,
            Reading::from_the_start(self.plan.partitions),
            move |partition, arrival| {
                let (offset, value) = match arrival {
                    Arrival::Record(offset, record) => (offset, record.value.unwrap_or_default()),
                    Arrival::Expired(offset) | Arrival::OutOfRange(offset) => (offset, &[][..]),
                };
                let is_next = |stamp: &Stamp| {
                    let read = trial.read.get(stamp.producer as usize).map(|read| &read[partition]);
                    read.is_some_and(|read| read.replace(stamp.number + 1) == stamp.number)
                };
                match trial.payloads.read(value).filter(is_next) {
                    Some(stamp) => on_message(stamp),
                    None => {
                        let fault =
                            || format!("offset {offset} of partition {partition} is damaged, repeated or out of order");
                        trial.fault.borrow_mut().get_or_insert_with(fault);
                    }
                }
            },
        )
    }

    /// How many messages are committed.
    pub async fn committed(&self) -> anyhow::Result<u64> {
        let latest =
            async |index| Cluster::retry(PATIENCE, async || self.cluster.latest_offset(&self.topic, index).await).await;
        Ok(try_join_all((0..self.plan.partitions as i32).map(latest)).await?.iter().map(|(end, _)| end.0 as u64).sum())
    }

    pub async fn flush<T: 'static>(&self, producer: &Producer<T>) -> anyhow::Result<()> {
        timeout(PATIENCE, producer.flush()).await.context("the brokers stopped acknowledging")
    }

    /// Fails unless `consumer` gets every message that was sent, once and in order.
    pub async fn read_back(&self, consumer: &Consumer) -> anyhow::Result<()> {
        let end = |partition: usize| Offset(self.sent.iter().map(|sent| sent[partition].get() as i64).sum());
        let read = consumer.read_to(&(0..self.plan.partitions).map(end).collect::<Vec<_>>(), PATIENCE).await;
        if let Some(fault) = self.fault.take() {
            bail!(fault);
        }
        read.map_err(|fault| anyhow!("not every message can be read back: {fault}"))
    }
}
