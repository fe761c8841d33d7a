//! One of the generator's producers, with or without transactions.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use ringwake_runtime::sync::Event;
use ringwake_runtime::{Task, random, spawn};
use ringwake_wire::batch::{BatchBuilder, Outcome};
use ringwake_wire::client::{ClientError, Cluster, Protocol};

use super::plan::Plan;
use super::tally::{Sent, Tally};
use crate::producer::{Delivery, Producer};
use crate::transactional::TransactionalProducer;

const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);

pub enum Sender {
    Plain(Producer<Sent>),
    Transactional { queue: Rc<Transactions>, _committing: Task },
}

/// Each transaction takes the batches that are waiting, up to its size. They count as acknowledged when it commits.
pub struct Transactions {
    producer: TransactionalProducer,
    waiting: RefCell<VecDeque<(usize, BatchBuilder, Sent)>>,
    /// How many of them are for each partition.
    unsent: Vec<Cell<usize>>,
    in_flight: RefCell<Vec<Sent>>,
    arrived: Event,
}

impl Sender {
    pub async fn start(
        cluster: &Cluster,
        topic: &str,
        plan: &Plan,
        tally: Rc<RefCell<Tally>>,
        progress: Rc<Event>,
    ) -> Result<Self, ClientError> {
        let Some(size) = plan.transaction_messages else {
            let delivery = Delivery { acks: plan.acks, is_idempotent: plan.idempotent, progress };
            let on_outcome = move |_, sent, outcome| tally.borrow_mut().note_outcome(sent, outcome);
            return Producer::start(cluster, topic, delivery, on_outcome).await.map(Self::Plain);
        };
        let (id, protocol) = (format!("ringwake-bench-{:016x}", random()), Protocol::of(cluster).await?);
        let producer = TransactionalProducer::start(cluster, topic, &id, protocol, TRANSACTION_TIMEOUT).await?;
        let (unsent, (waiting, in_flight, arrived)) =
            (vec![Cell::new(0); tally.borrow().partitions], Default::default());
        let queue = Rc::new(Transactions { producer, waiting, unsent, in_flight, arrived });
        Ok(Self::Transactional { _committing: spawn(queue.clone().keep_committing(size, tally, progress)), queue })
    }

    pub fn send(&self, partition: usize, batch: BatchBuilder, sent: Sent) {
        match self {
            Self::Plain(producer) => producer.send(partition, batch, sent),
            Self::Transactional { queue, .. } => {
                queue.waiting.borrow_mut().push_back((partition, batch, sent));
                queue.unsent[partition].update(|count| count + 1);
                queue.arrived.notify();
            }
        }
    }

    /// How many of the partition's batches wait to be sent.
    pub fn unsent(&self, partition: usize) -> usize {
        match self {
            Self::Plain(producer) => producer.unsent(partition),
            Self::Transactional { queue, .. } => queue.unsent[partition].get(),
        }
    }

    /// How many batches wait for a transaction.
    pub fn backlog(&self) -> usize {
        if let Self::Transactional { queue, .. } = self { queue.waiting.borrow().len() } else { 0 }
    }

    pub fn retries(&self) -> u64 {
        match self {
            Self::Plain(producer) => producer.retries(),
            Self::Transactional { queue, .. } => queue.producer.retries(),
        }
    }

    /// Stops, and gives what has no outcome.
    pub fn abandon(self) -> Vec<Sent> {
        match self {
            Self::Plain(producer) => producer.abandon(),
            Self::Transactional { queue, .. } => queue
                .in_flight
                .take()
                .into_iter()
                .chain(queue.waiting.take().into_iter().map(|(.., sent)| sent))
                .collect(),
        }
    }
}

impl Transactions {
    async fn keep_committing(self: Rc<Self>, size: usize, tally: Rc<RefCell<Tally>>, progress: Rc<Event>) {
        let mut outcome = Ok(None);
        loop {
            self.arrived.wait_until(|| !self.waiting.borrow().is_empty()).await;
            let (mut batches, mut count) = (vec![], 0);
            while count < size
                && let Some((partition, batch, sent)) = { self.waiting.borrow_mut().pop_front() }
            {
                count += batch.count() as usize;
                self.unsent[partition].update(|count| count - 1);
                self.in_flight.borrow_mut().push(sent);
                batches.push((partition, batch));
            }
            progress.notify();
            if outcome.is_ok() {
                let committing = async {
                    self.producer.write(batches).await?;
                    self.producer.end(Outcome::Commit).await.map(|()| None)
                };
                outcome = committing.await;
            }
            tally.borrow_mut().transactions += u64::from(outcome.is_ok());
            self.in_flight.take().into_iter().for_each(|sent| tally.borrow_mut().note_outcome(sent, outcome.clone()));
            progress.notify();
        }
    }
}
