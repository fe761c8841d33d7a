//! A producer whose transactions span every partition and a group's offset. It commits most, aborts some, and walks
//! away from a few.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::ensure;
use ringwake_runtime::{random, sleep};
use ringwake_wire::batch::Outcome;
use ringwake_wire::client::{Cluster, Group, Offsets, Protocol};
use ringwake_wire::{ErrorCode, Offset, Refusal};

use super::{Author, Notes, Workload};
use crate::transactional::TransactionalProducer;

const TIMEOUT: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(3600);

pub struct Transactor {
    pub author: Author,
    pub protocol: Protocol,
    pub cluster: Rc<Cluster>,
    pub workload: Workload,
    pub notes: Rc<Notes>,
    pub is_stopping: Cell<bool>,
}

impl Transactor {
    /// Returns once it has been told to stop and has committed since, or with a violation.
    pub async fn run(&self) -> anyhow::Result<()> {
        let Self { cluster, workload: Workload { topic, interval, .. }, .. } = self;
        let id = format!("{topic}-{}", self.author.id);
        let start = async || TransactionalProducer::start(cluster, topic, &id, self.protocol, TIMEOUT).await;
        let (group, mut producer, mut committed) = (Group::new(cluster, &id), start().await?, None);
        for number in (0..).map(Offset) {
            let (is_last, before) = (self.is_stopping.get(), producer.transactor.producer());
            let outcome = match random() % 20 {
                _ if is_last => Some(Outcome::Commit),
                0 => None,
                1..5 => Some(Outcome::Abort),
                _ => Some(Outcome::Commit),
            };
            let offsets = Offsets::from([(topic.clone(), [(0, number)].into())]);
            let has_ended = match self.transact(&producer, &group, &offsets, outcome).await {
                Ok(()) => outcome.is_some(),
                Err(refusal) => {
                    use ErrorCode::{InvalidProducerEpoch, InvalidTxnState, ProducerFenced};
                    ensure!(matches!(refusal.kind(), InvalidProducerEpoch | InvalidTxnState | ProducerFenced), refusal);
                    false
                }
            };
            if has_ended {
                let has_new_epoch = producer.transactor.producer() != before;
                ensure!(
                    has_new_epoch == (self.protocol == Protocol::Newer),
                    "{id} did not use the {:?} protocol",
                    self.protocol
                );
                committed = if outcome == Some(Outcome::Commit) { Some(offsets) } else { committed };
            } else if random().is_multiple_of(2) {
                producer = start().await?;
            }
            // What was left open is waited for here, until its timeout.
            let found = Cluster::retry(PATIENCE, async || group.stable_offsets().await).await?;
            ensure!(
                found == committed.clone().unwrap_or_default(),
                "{id} committed the offsets {committed:?}, and has {found:?}"
            );
            if !has_ended {
                producer = start().await?;
            } else if is_last {
                break;
            }
            sleep(*interval).await;
        }
        Ok(())
    }

    async fn transact(
        &self,
        producer: &TransactionalProducer,
        group: &Group,
        offsets: &Offsets,
        outcome: Option<Outcome>,
    ) -> Result<(), Refusal> {
        let build = |index| {
            let (batch, sent) = self.author.next_batch(index, self.workload.records_per_batch, &self.workload);
            ((index, batch), (index, sent))
        };
        let (batches, sent): (Vec<_>, Vec<_>) = (0..self.notes.partitions.len()).map(build).unzip();
        let stored = producer.write(batches).await?;
        producer.send_offsets(group, offsets).await?;
        let Some(outcome) = outcome else { return Ok(()) };
        producer.end(outcome).await?;
        for ((index, sent), offset) in sent.into_iter().zip(stored).filter(|_| outcome == Outcome::Commit) {
            self.notes.partitions[index].borrow_mut().acknowledged.push((offset, sent));
        }
        self.notes.transactions[outcome as usize].update(|count| count + 1);
        Ok(())
    }
}
