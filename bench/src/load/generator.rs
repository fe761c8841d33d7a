//! Turns a schedule into batches. While the brokers are behind, messages are not built until there is room for them,
//! and keep the times at which they were due.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use ringwake_runtime::sync::Event;
use ringwake_runtime::{random, timeout_at, wall_clock_ms, yield_now};
use ringwake_wire::batch::BatchBuilder;
use ringwake_wire::client::{ClientError, Cluster};

use super::plan::Plan;
use super::schedule::{Load, Schedule};
use super::sender::Sender;
use super::tally::{Sent, Tally};
use crate::message::{Stamp, per_batch};
use crate::producer::MAX_IN_FLIGHT;

/// What may wait for its outcome, as in Kafka's own producer.
const BUFFER_BYTES: usize = 32 << 20;
/// With no rate, no more than this many batches wait for each lane: those in flight, and a few to follow them.
const BATCHES_PER_LANE: usize = MAX_IN_FLIGHT + 3;
/// Sending and receiving get a turn each time this much has been built.
const BYTES_PER_TURN: usize = 256 << 10;
const KEY_BYTES: usize = 8;

struct Open {
    batch: BatchBuilder,
    sent: Sent,
}

pub struct Generator {
    plan: Plan,
    tally: Rc<RefCell<Tally>>,
    producers: Vec<Sender>,
    progress: Rc<Event>,
    partitions: usize,
    per_batch: usize,
    random: fastrand::Rng,
    /// By lane.
    open: BTreeMap<usize, Open>,
    next_numbers: Vec<u64>,
    /// Messages without keys fill one partition's batch at a time, as Kafka's producer has them do.
    current_partitions: Vec<usize>,
    current_producer: usize,
}

impl Generator {
    pub async fn start(
        cluster: &Cluster,
        topic: &str,
        plan: &Plan,
        tally: &Rc<RefCell<Tally>>,
    ) -> Result<Self, ClientError> {
        let (partitions, progress, mut producers) = (tally.borrow().partitions, Rc::<Event>::default(), vec![]);
        for _ in 0..plan.producers {
            producers.push(Sender::start(cluster, topic, plan, tally.clone(), progress.clone()).await?);
        }
        Ok(Self {
            plan: plan.clone(),
            tally: tally.clone(),
            producers,
            progress,
            partitions,
            per_batch: per_batch(plan.message_bytes + plan.keys.map_or(0, |_| KEY_BYTES), plan.batch_bytes)
                .min(plan.transaction_messages.unwrap_or(usize::MAX)),
            random: fastrand::Rng::with_seed(random()),
            open: BTreeMap::new(),
            next_numbers: vec![0; plan.producers * partitions],
            current_partitions: (0..plan.producers).map(|producer| producer % partitions).collect(),
            current_producer: 0,
        })
    }

    /// Returns when the schedule is spent and every message has its outcome. `zero_us` is the schedule's time 0.
    pub async fn follow(&mut self, schedule: &RefCell<Schedule>, zero_us: u64) {
        let (window, linger_us) = (self.window(schedule.borrow().load()), self.plan.linger_us);
        let (tally, progress) = (self.tally.clone(), self.progress.clone());
        let has_room = || tally.borrow().outstanding < window;
        let mut meant_us = 0;
        loop {
            let is_behind = self.build_due(&mut schedule.borrow_mut(), zero_us, window, meant_us);
            let (next, now_us, had_room) = (schedule.borrow().peek(), tally.borrow().now_us(), has_room());
            let is_ripe = |open: &Open| next.is_none() || open.sent.due[0].0 + linger_us <= now_us;
            let ripe: Vec<_> = self.open.iter().filter(|(_, open)| is_ripe(open)).map(|(lane, _)| *lane).collect();
            // As in any client, a batch goes on filling while the one before it has not left.
            let (free, held): (Vec<_>, _) = ripe.into_iter().partition(|lane| self.is_free(*lane));
            free.into_iter().for_each(|lane| self.send(lane));
            if is_behind {
                yield_now().await;
                continue;
            } else if next.is_none() && self.open.is_empty() {
                return progress.wait_until(|| tally.borrow().outstanding == 0).await;
            }

            // Nothing needs doing until a batch is full or has lingered long enough.
            let fullest = self.open.values().map(|open| open.batch.count() as usize).max().unwrap_or(0);
            let filled = schedule.borrow().peek_past(self.per_batch - fullest - 1);
            let building_us =
                next.filter(|_| had_room).map(|next| (micros(zero_us, next) + linger_us).min(micros(zero_us, filled)));
            let lingering_us =
                self.open.values().filter(|open| !is_ripe(open)).map(|open| open.sent.due[0].0 + linger_us);
            let wake_us = lingering_us.chain(building_us).min();
            let can_go_on =
                progress.wait_until(|| (!had_room && has_room()) || held.iter().any(|lane| self.is_free(*lane)));
            let deadline = wake_us.map(|wake_us| tally.borrow().instant(wake_us));
            match deadline {
                Some(deadline) => drop(timeout_at(deadline, can_go_on).await),
                None => can_go_on.await,
            }
            meant_us = wake_us.filter(|_| had_room).unwrap_or(u64::MAX).min(tally.borrow().now_us());
        }
    }

    /// How many messages may wait for their outcome.
    fn window(&self, load: Load) -> u64 {
        let buffered = (BUFFER_BYTES / self.plan.message_bytes).max(2 * self.per_batch);
        let keeps_busy = match self.plan.transaction_messages {
            Some(size) => 2 * self.producers.len() * size.next_multiple_of(self.per_batch),
            None => self.next_numbers.len() * BATCHES_PER_LANE * self.per_batch,
        };
        self.plan.outstanding.unwrap_or(if load.has_rate() { buffered } else { buffered.min(keeps_busy) } as u64)
    }

    fn is_free(&self, lane: usize) -> bool {
        self.producers[lane / self.partitions].unsent(lane % self.partitions) == 0
    }

    /// Returns whether more is due. `meant_us` is since when it could have been building.
    fn build_due(&mut self, schedule: &mut Schedule, zero_us: u64, window: u64, meant_us: u64) -> bool {
        let (shared, timestamp, has_rate) = (self.tally.clone(), wall_clock_ms(), schedule.load().has_rate());
        let tally = &mut *shared.borrow_mut();
        let now_us = tally.now_us();
        for _ in 0..BYTES_PER_TURN.div_ceil(self.plan.message_bytes) {
            let now = (now_us as f64 - zero_us as f64) / 1e6;
            let Some(due) = (tally.outstanding < window).then(|| schedule.take(now)).flatten() else { return false };
            let due_us = micros(zero_us, due).min(now_us);
            if has_rate && due_us >= tally.zero_us {
                tally.lateness.record(now_us - due_us.max(meant_us), 1);
            }
            (tally.generated, tally.outstanding) = (tally.generated + 1, tally.outstanding + 1);
            let was_sent = self.build(tally, due_us, timestamp);
            // With no rate, a producer that had to wait for its turn would only make its batches late.
            if has_rate || was_sent {
                self.current_producer = self.next_producer();
            }
        }
        true
    }

    /// Producers that commit go each at their own pace, so the one with the least to do comes next.
    fn next_producer(&self) -> usize {
        let mut in_turn = (self.current_producer + 1..self.producers.len()).chain(0..=self.current_producer);
        let next = match self.plan.transaction_messages {
            Some(_) => in_turn.min_by_key(|index| self.producers[*index].backlog()),
            None => in_turn.next(),
        };
        next.expect("there is a producer")
    }

    /// Returns whether that filled its batch.
    fn build(&mut self, tally: &Tally, due_us: u64, timestamp: i64) -> bool {
        let (producer, size) = (self.current_producer, self.plan.message_bytes);
        let key = self.plan.keys.map(|keys| keys.rank(self.random.f64()));
        let partition = key.map_or(self.current_partitions[producer], |key| (key % self.partitions as u64) as usize);
        let lane = producer * self.partitions + partition;
        let number = self.next_numbers[lane];
        self.next_numbers[lane] += 1;
        let Open { batch, sent } = self.open.entry(lane).or_insert_with(|| Open {
            batch: BatchBuilder::new(self.plan.batch_bytes.max(size + 100)),
            sent: Sent { lane, numbers: number..number, due: vec![] },
        });
        let (stamp, key) =
            (Stamp { producer: tally.first_producer + producer as u32, number, due_us }, key.map(u64::to_be_bytes));
        tally.payloads.push(batch, timestamp, key.as_ref().map(|key| &key[..]), stamp, size);
        sent.numbers.end += 1;
        match sent.due.last_mut() {
            Some((last_us, count)) if *last_us == due_us => *count += 1,
            _ => sent.due.push((due_us, 1)),
        }
        let is_full = batch.count() as usize == self.per_batch;
        if is_full {
            self.send(lane);
        }
        is_full
    }

    fn send(&mut self, lane: usize) {
        let (Open { mut batch, sent }, producer) =
            (self.open.remove(&lane).expect("it is open"), lane / self.partitions);
        batch.compress(self.plan.compression);
        self.producers[producer].send(lane % self.partitions, batch, sent);
        self.current_partitions[producer] = (lane + 1) % self.partitions;
    }

    /// Stops, and counts what has no outcome.
    pub fn abandon(self, schedule: &mut Schedule) {
        let tally = &mut *self.tally.borrow_mut();
        tally.sends.retries = self.producers.iter().map(Sender::retries).sum();
        let built =
            self.producers.into_iter().flat_map(Sender::abandon).chain(self.open.into_values().map(|open| open.sent));
        let (mut built, zero_us) = (Vec::from_iter(built), tally.zero_us);
        built.sort_by_key(|sent| sent.due[0]);
        built.iter().for_each(|sent| tally.end_gap(sent.lane, sent.due[0].0));
        let unbuilt = schedule.take_rest(tally.second()).into_iter().map(|(due, count)| (micros(zero_us, due), count));
        tally.note_unfinished(built.into_iter().flat_map(|sent| sent.due).chain(unbuilt));
    }
}

fn micros(zero_us: u64, second: f64) -> u64 {
    (zero_us as f64 + second * 1e6).ceil() as u64
}
