//! A pipelining producer for one topic. It retries for as long as an error is retriable, and follows leaders.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use ringwake_runtime::sync::{Event, Queue, race};
use ringwake_runtime::{Task, now, sleep, spawn, timeout};
use ringwake_wire::batch::{BatchBuilder, Sequence};
use ringwake_wire::client::{ClientError, Cluster, Connection, Transactor};
use ringwake_wire::codec::topic_name;
use ringwake_wire::{Epoch, NodeId, Offset, Refusal};
use serde::{Deserialize, Serialize};

use crate::router::{BACKOFF, Router};

/// Requests in flight on a connection, and the size at which one takes no more batches, as in Kafka's own producer.
pub const MAX_IN_FLIGHT: usize = 5;
const REQUEST_BYTES: usize = 1 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const STUCK_AFTER: Duration = Duration::from_millis(500);
const INIT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Acks {
    #[serde(rename = "0")]
    None = 0,
    #[serde(rename = "1")]
    Leader = 1,
    #[serde(rename = "all")]
    All = -1,
}

impl Acks {
    /// As in Kafka's own producer, where idempotence needs `acks=all`.
    pub fn is_idempotent(self) -> bool {
        self == Self::All
    }
}

impl std::fmt::Display for Acks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if *self == Self::All { f.pad("all") } else { (*self as i16).fmt(f) }
    }
}

#[derive(Clone)]
pub struct Delivery {
    pub acks: Acks,
    pub is_idempotent: bool,
    /// Notified when a batch is sent or has its outcome. Producers may share it.
    pub progress: Rc<Event>,
}

impl From<Acks> for Delivery {
    fn from(acks: Acks) -> Self {
        Self { acks, is_idempotent: acks.is_idempotent(), progress: Rc::default() }
    }
}

/// The batch's offset, which is unknown with `acks=0`.
pub type Outcome = Result<Option<Offset>, Refusal>;

struct Lane<T> {
    /// Batches with no outcome yet. The first `sent` are in flight to `sent_to`.
    batches: VecDeque<(Bytes, T)>,
    sent: usize,
    sent_to: Option<NodeId>,
    /// Counts the times it went back to its first batch. Answers to earlier attempts are ignored.
    attempt: u64,
    is_backing_off: bool,
    progress_at: Instant,
    sequence: Option<Sequence>,
}

struct Shared<T> {
    router: Router,
    acks: Acks,
    transactor: RefCell<Option<Rc<Transactor>>>,
    lanes: Vec<RefCell<Lane<T>>>,
    finished: Rc<Event>,
    retries: Cell<u64>,
    on_outcome: Box<dyn Fn(usize, T, Outcome)>,
}

/// The partitions in a request, each with its attempt.
type Carried = Vec<(usize, u64)>;
type InFlight = (Rc<Connection>, Carried, LocalBoxFuture<'static, io::Result<ProduceResponse>>);

/// `T` goes with each batch and comes back with its outcome.
pub struct Producer<T> {
    shared: Rc<Shared<T>>,
    _routing: Task,
}

impl<T: 'static> Producer<T> {
    pub async fn start(
        cluster: &Cluster,
        topic: &str,
        Delivery { acks, is_idempotent, progress: finished }: Delivery,
        on_outcome: impl Fn(usize, T, Outcome) + 'static,
    ) -> Result<Self, ClientError> {
        let sequence = match is_idempotent {
            true => Some(Cluster::retry(INIT_TIMEOUT, async || cluster.init_producer().await).await?),
            false => None,
        };
        let lane = |_| {
            let batches = VecDeque::new();
            RefCell::new(Lane {
                batches,
                sent: 0,
                sent_to: None,
                attempt: 0,
                is_backing_off: false,
                progress_at: now(),
                sequence,
            })
        };
        let (router, lanes) = (Router::new(cluster, topic), cluster.known_partitions(topic).iter().map(lane).collect());
        let shared = Rc::new(Shared {
            router,
            acks,
            transactor: None.into(),
            lanes,
            finished,
            retries: Cell::new(0),
            on_outcome: Box::new(on_outcome),
        });
        let routed = shared.clone();
        let routing = async move {
            let is_stuck = |lane: &RefCell<Lane<T>>| {
                !lane.borrow().batches.is_empty() && now() > lane.borrow().progress_at + STUCK_AFTER
            };
            routed.router.run(|| routed.lanes.iter().any(is_stuck), |broker| spawn(routed.clone().serve(broker))).await;
        };
        Ok(Self { shared, _routing: spawn(routing) })
    }

    /// Later batches belong to this producer's transaction. Nothing may be waiting for its outcome.
    pub fn join(&self, transactor: &Rc<Transactor>) {
        let producer = transactor.producer();
        for mut lane in self.shared.lanes.iter().map(RefCell::borrow_mut) {
            lane.sequence =
                lane.sequence.filter(|sequence| sequence.writer() == producer).or(Some(Sequence::first_of(producer)));
        }
        self.shared.transactor.replace(Some(transactor.clone()));
    }

    pub fn send(&self, partition: usize, mut batch: BatchBuilder, tag: T) {
        if self.shared.transactor.borrow().is_some() {
            batch.set_transactional();
        }
        let lane = &mut *self.shared.lanes[partition].borrow_mut();
        let sequence = lane.sequence;
        lane.sequence = sequence.map(|sequence| sequence.after(batch.count()));
        if lane.batches.is_empty() {
            lane.progress_at = now();
        }
        lane.batches.push_back((batch.finish(sequence), tag));
        self.shared.router.changed.notify();
    }

    /// How many of the partition's batches wait to be sent.
    pub fn unsent(&self, partition: usize) -> usize {
        let lane = self.shared.lanes[partition].borrow();
        lane.batches.len() - lane.sent
    }

    pub async fn flush(&self) {
        self.shared.finished.wait_until(|| self.shared.lanes.iter().all(|lane| lane.borrow().batches.is_empty())).await;
    }

    /// How often batches that had been sent were taken back to be sent again.
    pub fn retries(&self) -> u64 {
        self.shared.retries.get()
    }

    /// Stops, and gives the tags of the batches that have no outcome.
    pub fn abandon(self) -> Vec<T> {
        self.shared
            .lanes
            .iter()
            .flat_map(|lane| std::mem::take(&mut lane.borrow_mut().batches))
            .map(|(_, tag)| tag)
            .collect()
    }
}

impl<T: 'static> Shared<T> {
    async fn serve(self: Rc<Self>, broker: NodeId) {
        let (in_flight, count) = (Queue::<InFlight>::default(), Cell::new(0));
        let mut first_lane = 0;
        let send = async {
            loop {
                let has_work =
                    || count.get() < MAX_IN_FLIGHT && (0..self.lanes.len()).any(|index| self.can_send(index, broker));
                self.router.changed.wait_until(has_work).await;
                let Ok(connection) = self.router.cluster.connection(broker).await else {
                    self.router.mark_stale();
                    sleep(BACKOFF).await;
                    continue;
                };
                let (request, carried) = self.next_request(broker, &mut first_lane);
                if carried.is_empty() {
                    continue;
                } else if self.acks == Acks::None {
                    let sent = async { connection.send(&request).and(connection.drained().await) }.await;
                    carried.into_iter().for_each(|carried| self.conclude(carried, sent.is_ok().then_some(Ok(None))));
                } else {
                    count.update(|count| count + 1);
                    let max_version =
                        self.transactor.borrow().as_ref().map_or(i16::MAX, |it| it.protocol.max_produce_version());
                    let answer = connection
                        .call_at(connection.version::<ProduceRequest>().min(max_version), &request)
                        .boxed_local();
                    in_flight.push((connection, carried, answer));
                }
            }
        };
        let receive = async {
            loop {
                let (connection, carried, answer) = in_flight.pop().await;
                let answer = timeout(REQUEST_TIMEOUT * 2, answer).await.and_then(Result::ok);
                if answer.is_none() {
                    connection.abandon("a request timed out");
                }
                let mut answered: Vec<_> = answer
                    .into_iter()
                    .flat_map(|answer| answer.responses)
                    .flat_map(|topic| topic.partition_responses)
                    .collect();
                answered.sort_by_key(|partition| partition.index);
                for carried in carried {
                    let place = answered.binary_search_by_key(&carried.0, |partition| partition.index as usize);
                    self.conclude(carried, place.ok().and_then(|place| self.outcome_of(&answered[place])));
                }
                count.update(|count| count - 1);
                self.router.changed.notify();
            }
        };
        race(send, receive).await
    }

    fn can_send(&self, index: usize, broker: NodeId) -> bool {
        let lane = self.lanes[index].borrow();
        let sent = if lane.sent_to == Some(broker) { lane.sent } else { 0 };
        sent < lane.batches.len().min(MAX_IN_FLIGHT)
            && !lane.is_backing_off
            && self.router.leader(index) == Some(broker)
    }

    /// One batch for each partition that has one. If they do not all fit, the next request starts with the rest.
    fn next_request(&self, broker: NodeId, first_lane: &mut usize) -> (ProduceRequest, Carried) {
        let (mut partitions, mut carried, mut bytes) = (vec![], vec![], 0);
        for index in (*first_lane..self.lanes.len()).chain(0..*first_lane).filter(|index| self.can_send(*index, broker))
        {
            if bytes >= REQUEST_BYTES {
                *first_lane = index;
                break;
            }
            let mut lane = self.lanes[index].borrow_mut();
            if lane.sent_to.replace(broker) != Some(broker) {
                self.rewind(&mut lane);
            }
            let records = lane.batches[lane.sent].0.clone();
            bytes += records.len();
            partitions.push(PartitionProduceData::default().with_index(index as i32).with_records(Some(records)));
            carried.push((index, lane.attempt));
            lane.sent += 1;
        }
        self.finished.notify();
        let topic =
            TopicProduceData::default().with_name(topic_name(&self.router.topic)).with_partition_data(partitions);
        let request =
            ProduceRequest::default().with_acks(self.acks as i16).with_timeout_ms(REQUEST_TIMEOUT.as_millis() as i32);
        let transactional_id = self.transactor.borrow().as_ref().map(|transactor| transactor.id.clone());
        (request.with_transactional_id(transactional_id).with_topic_data(vec![topic]), carried)
    }

    fn rewind(&self, lane: &mut Lane<T>) {
        self.retries.update(|count| count + u64::from(lane.sent > 0));
        (lane.sent, lane.attempt) = (0, lane.attempt + 1);
    }

    /// `None` means try again.
    fn outcome_of(&self, partition: &PartitionProduceResponse) -> Option<Outcome> {
        let (leader, epoch) =
            (NodeId(*partition.current_leader.leader_id), Epoch(partition.current_leader.leader_epoch));
        self.router.cluster.learn_leader(&self.router.topic, partition.index, leader, epoch);
        match Refusal::check(partition.error_code, || partition.error_message.clone().unwrap_or_default().to_string()) {
            Ok(()) => Some(Ok(Some(Offset(partition.base_offset)))),
            Err(refusal) => (!refusal.kind().is_retriable()).then_some(Err(refusal)),
        }
    }

    fn conclude(self: &Rc<Self>, (index, attempt): (usize, u64), outcome: Option<Outcome>) {
        let mut lane = self.lanes[index].borrow_mut();
        if lane.attempt != attempt {
            return;
        }
        let Some(outcome) = outcome else {
            self.rewind(&mut lane);
            self.router.mark_stale();
            if lane.sent_to == self.router.leader(index) {
                lane.is_backing_off = true;
                let shared = self.clone();
                let resume = async move {
                    sleep(BACKOFF).await;
                    shared.lanes[index].borrow_mut().is_backing_off = false;
                    shared.router.changed.notify();
                };
                spawn(resume).detach();
            }
            return;
        };
        let (_, tag) = lane.batches.pop_front().expect("it was in flight");
        (lane.sent, lane.progress_at) = (lane.sent - 1, now());
        drop(lane);
        (self.on_outcome)(index, tag, outcome);
        self.finished.notify();
    }
}
