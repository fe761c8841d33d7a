//! A producer that writes whole transactions, one after another.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use ringwake_runtime::sleep;
use ringwake_wire::batch::{BatchBuilder, Outcome};
use ringwake_wire::client::{ClientError, Cluster, Group, Offsets, Protocol, Transactor};
use ringwake_wire::{ErrorCode, Offset, Refusal};

use crate::producer::{Acks, Delivery, Producer};
use crate::router::BACKOFF;

/// Kafka asks for a pause after each commit in this way, and is not made to wait longer than it must.
const CONCURRENT_PAUSE: Duration = Duration::from_millis(1);
const START_PATIENCE: Duration = Duration::from_secs(60);

type Stored = Rc<RefCell<Vec<(usize, Result<Offset, Refusal>)>>>;

pub struct TransactionalProducer {
    pub transactor: Rc<Transactor>,
    producer: Producer<usize>,
    topic: String,
    stored: Stored,
}

/// Repeats `attempt` until it succeeds or fails for good.
async fn persist<T>(attempt: impl AsyncFn() -> Result<T, ClientError>) -> Result<T, Refusal> {
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(ClientError::Refused(refusal)) if refusal.kind() == ErrorCode::ConcurrentTransactions => {
                sleep(CONCURRENT_PAUSE).await
            }
            Err(error) if error.is_retriable() => sleep(BACKOFF).await,
            Err(ClientError::Refused(refusal)) => return Err(refusal),
            Err(ClientError::Io(error)) => return Err(Refusal::new(ErrorCode::NetworkException, error.to_string())),
        }
    }
}

impl TransactionalProducer {
    /// Fences any earlier producer of this id. The cluster must have described the topic.
    pub async fn start(
        cluster: &Cluster,
        topic: &str,
        id: &str,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<Self, ClientError> {
        let transactor =
            Cluster::retry(START_PATIENCE, async || Transactor::start(cluster, id, protocol, timeout).await).await?;
        let (stored, delivery) = (Stored::default(), Delivery { is_idempotent: false, ..Acks::All.into() });
        let noted = stored.clone();
        let on_outcome = move |_, place, outcome: crate::producer::Outcome| {
            noted.borrow_mut().push((place, outcome.map(|offset| offset.expect("acks=all is answered"))));
        };
        let producer = Producer::start(cluster, topic, delivery, on_outcome).await?;
        Ok(Self { transactor: transactor.into(), producer, topic: topic.into(), stored })
    }

    /// Writes batches to their partitions within the transaction, and gives their offsets. After an error from any
    /// call the transaction will never commit, and the producer must be replaced.
    pub async fn write(&self, batches: Vec<(usize, BatchBuilder)>) -> Result<Vec<Offset>, Refusal> {
        let partitions = Vec::from_iter(BTreeSet::from_iter(batches.iter().map(|(index, _)| *index as i32)));
        persist(async || self.transactor.add_partitions(&self.topic, &partitions).await).await?;
        self.producer.join(&self.transactor);
        batches.into_iter().enumerate().for_each(|(place, (index, batch))| self.producer.send(index, batch, place));
        self.producer.flush().await;
        let mut stored = self.stored.take();
        stored.sort_by_key(|(place, _)| *place);
        stored.into_iter().map(|(_, outcome)| outcome).collect()
    }

    pub async fn send_offsets(&self, group: &Group, offsets: &Offsets) -> Result<(), Refusal> {
        persist(async || self.transactor.send_offsets(group, offsets).await).await
    }

    pub async fn end(&self, outcome: Outcome) -> Result<(), Refusal> {
        persist(async || self.transactor.end(outcome).await).await
    }

    pub fn retries(&self) -> u64 {
        self.producer.retries()
    }
}
