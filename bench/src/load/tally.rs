//! Everything that a run counts as it goes. Latencies count from when a message was due, so a stall is charged to
//! all the messages that it held up.

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringwake_runtime::{now, random};
use ringwake_wire::Refusal;

use super::audit::Audit;
use super::plan::Plan;
use crate::consumer::Arrival;
use crate::message::Payloads;
use crate::producer::Outcome;
use crate::report::{Interval, Recorder, Sends};

/// A batch as its producer knows it.
pub struct Sent {
    pub lane: usize,
    pub numbers: Range<u64>,
    /// In microseconds since the tally began, each with how many messages were due then.
    pub due: Vec<(u64, u64)>,
}

pub struct Tally {
    began: Instant,
    /// Where the warm-up ends. Messages that were due earlier are checked, and not measured.
    pub zero_us: u64,
    pub payloads: Rc<Payloads>,
    /// The id in the first producer's stamps, which tells this run's messages from any others.
    pub first_producer: u32,
    producers: usize,
    pub partitions: usize,
    pub may_expire: bool,

    pub generated: u64,
    pub outstanding: u64,
    pub sends: Sends,
    pub first_failure: Option<Refusal>,
    pub audit: Audit,
    /// Messages that are not this run's, or are not whole.
    pub strange: u64,
    pub lateness: Recorder,

    /// When each partition last had an acknowledgement.
    acknowledged_at_us: Vec<u64>,
    /// Of the interval under way.
    acknowledgement: Recorder,
    end_to_end: Recorder,
    interval: Interval,
    /// Whenever they were due.
    pub transactions: u64,
    pub acknowledged_in_all: u64,
    pub timeline: Vec<Interval>,
}

impl Tally {
    pub fn new(plan: &Plan, partitions: usize) -> Self {
        Self {
            began: now(),
            zero_us: u64::MAX,
            payloads: Rc::new(Payloads::new(plan.message_bytes, plan.compressible)),
            first_producer: random() as u32 >> 1,
            producers: plan.producers,
            partitions,
            may_expire: false,
            generated: 0,
            outstanding: 0,
            sends: Sends::default(),
            first_failure: None,
            audit: Audit::new(plan.producers, partitions, plan.groups.max(1)),
            strange: 0,
            lateness: Recorder::default(),
            acknowledged_at_us: vec![0; partitions],
            acknowledgement: Recorder::default(),
            end_to_end: Recorder::default(),
            interval: Interval::default(),
            transactions: 0,
            acknowledged_in_all: 0,
            timeline: vec![],
        }
    }

    pub fn now_us(&self) -> u64 {
        (now() - self.began).as_micros() as u64
    }

    pub fn instant(&self, time_us: u64) -> Instant {
        self.began + Duration::from_micros(time_us)
    }

    /// Since the end of the warm-up.
    pub fn second(&self) -> f64 {
        (self.now_us() as f64 - self.zero_us as f64) / 1e6
    }

    pub fn note_outcome(&mut self, sent: Sent, outcome: Outcome) {
        let (now_us, count) = (self.now_us(), sent.numbers.end - sent.numbers.start);
        let measured = sent.due.iter().filter(|(due_us, _)| *due_us >= self.zero_us);
        self.outstanding -= count;
        if let Err(refusal) = outcome {
            self.sends.failed += count;
            self.first_failure.get_or_insert(refusal);
            return;
        }
        for (due_us, count) in measured {
            self.acknowledgement.record(now_us.saturating_sub(*due_us), *count);
            self.sends.acknowledged += count;
        }
        self.audit.acknowledge(sent.lane, sent.numbers);
        (self.acknowledged_in_all, self.interval.acknowledged) =
            (self.acknowledged_in_all + count, self.interval.acknowledged + count);
        self.end_gap(sent.lane, sent.due[0].0);
    }

    /// The lane's partition has kept a batch that was due then waiting until now.
    pub fn end_gap(&mut self, lane: usize, due_us: u64) {
        let now_us = self.now_us();
        let last_us = std::mem::replace(&mut self.acknowledged_at_us[lane % self.partitions], now_us);
        let gap_us = now_us.saturating_sub(last_us.max(due_us).max(self.zero_us));
        self.interval.longest_gap_ms = self.interval.longest_gap_ms.max(gap_us as f64 / 1e3);
    }

    /// They count as having taken until now, which is the least that they could have.
    pub fn note_unfinished(&mut self, due: impl IntoIterator<Item = (u64, u64)>) {
        let now_us = self.now_us();
        for (due_us, count) in due.into_iter().filter(|(due_us, _)| *due_us >= self.zero_us) {
            self.acknowledgement.record(now_us.saturating_sub(due_us), count);
            self.end_to_end.record(now_us.saturating_sub(due_us), count);
            self.sends.unfinished += count;
        }
    }

    pub fn note_arrival(&mut self, group: usize, partition: usize, arrival: Arrival<'_>) {
        let value = match arrival {
            Arrival::Record(_, record, _) => record.value.unwrap_or_default(),
            Arrival::Expired(_) if self.may_expire => return self.audit.excuse(group, partition),
            Arrival::Expired(_) | Arrival::OutOfRange(_) => return,
        };
        let stamped =
            self.payloads.read(value).map(|stamp| (stamp.producer.wrapping_sub(self.first_producer) as usize, stamp));
        let Some((producer, stamp)) =
            stamped.filter(|(producer, stamp)| *producer < self.producers && stamp.number < self.generated)
        else {
            return self.strange += 1;
        };
        self.interval.consumed += 1;
        if self.audit.read(group, producer * self.partitions + partition, stamp.number) && stamp.due_us >= self.zero_us
        {
            self.end_to_end.record(self.now_us().saturating_sub(stamp.due_us), 1);
        }
    }

    /// Ends the interval under way, and gives it.
    pub fn end_interval(&mut self) -> Interval {
        let p99_ms = self.acknowledgement.p99_ms();
        let (acknowledgement, end_to_end) = (self.acknowledgement.take(), self.end_to_end.take());
        let next = Interval { from_second: self.second(), ..Interval::default() };
        let seconds = next.from_second - self.interval.from_second;
        Interval { seconds, p99_ms, acknowledgement, end_to_end, ..std::mem::replace(&mut self.interval, next) }
    }
}
