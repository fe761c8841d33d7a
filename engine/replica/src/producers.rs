//! Duplicate detection for idempotent producers.

use std::collections::{BTreeMap, VecDeque};

use ringwake_wire::batch::{Batch, Entry, Sequence};
use ringwake_wire::{ErrorCode, Offset, ProducerId, Refusal};
use serde::{Deserialize, Serialize};

/// As many as a producer may have in flight.
const REMEMBERED_BATCHES: usize = 5;
/// Past this many in one partition, the longest idle tenth is forgotten early.
const MAX_PRODUCERS: usize = 100_000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Written {
    first_sequence: i32,
    span: i32,
    offset: Offset,
    max_timestamp: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    /// Kept apart from `batches`, which a truncation may empty.
    next_sequence: i32,
    batches: VecDeque<Written>,
    last_write_ms: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Producers {
    known: BTreeMap<ProducerId, Producer>,
    /// A producer with a lower id may have written here and been forgotten.
    forgotten_below: ProducerId,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Append,
    /// A retry of a batch in the log.
    Duplicate {
        offset: Offset,
        max_timestamp: i64,
    },
}

/// What an operator is told of a producer.
#[derive(Clone, Copy, Debug)]
pub struct ProducerState {
    pub id: ProducerId,
    pub epoch: i16,
    pub last_sequence: i32,
    pub last_timestamp: i64,
}

impl Producers {
    /// Decides what the leader does with a batch. Producers with ids below `inherited_below` may have written to an
    /// earlier topic of the same name.
    pub fn admit(&self, batch: &Batch, inherited_below: ProducerId) -> Result<Admission, Refusal> {
        let Some(Sequence { producer: id, producer_epoch, first }) = batch.sequence() else {
            return Ok(Admission::Append);
        };
        let expected = match self.known.get(&id) {
            None if id < self.forgotten_below.max(inherited_below) => first,
            // Taking a later batch first would put the producer's records out of order.
            None => 0,
            Some(known) if producer_epoch > known.epoch => 0,
            Some(known) if producer_epoch < known.epoch => {
                let reason = format!("producer {id} is in epoch {}, not {producer_epoch}", known.epoch);
                return Err(Refusal::new(ErrorCode::InvalidProducerEpoch, reason));
            }
            Some(known) => {
                match known.batches.iter().find(|old| (old.first_sequence, old.span) == (first, batch.span())) {
                    Some(&Written { offset, max_timestamp, .. }) => {
                        return Ok(Admission::Duplicate { offset, max_timestamp });
                    }
                    None => known.next_sequence,
                }
            }
        };
        if first != expected {
            let reason = format!("producer {id} sent sequence {first}, and {expected} comes next");
            return Err(Refusal::new(ErrorCode::OutOfOrderSequenceNumber, reason));
        }
        Ok(Admission::Append)
    }

    /// Notes a batch in the log. A repair tells batches that lie before ones already told.
    pub fn record(&mut self, entry: &Entry, now_ms: i64) {
        let Some(sequence) = entry.batch.sequence() else { return };
        let fresh = || Producer {
            epoch: sequence.producer_epoch,
            next_sequence: 0,
            batches: VecDeque::new(),
            last_write_ms: now_ms,
        };
        let producer = self.known.entry(sequence.producer).or_insert_with(fresh);
        let place = producer.batches.partition_point(|old| old.offset <= entry.offset);
        let is_latest = place == producer.batches.len();
        let told_before = producer.batches.iter().any(|old| old.offset == entry.offset);
        if told_before || (producer.epoch != sequence.producer_epoch && !is_latest) {
            return;
        } else if producer.epoch != sequence.producer_epoch {
            *producer = fresh();
        }
        let written = Written {
            first_sequence: sequence.first,
            span: entry.batch.span(),
            offset: entry.offset,
            max_timestamp: entry.batch.max_timestamp(),
        };
        producer.batches.insert(place.min(producer.batches.len()), written);
        if producer.batches.len() > REMEMBERED_BATCHES {
            producer.batches.pop_front();
        }
        if is_latest {
            producer.next_sequence = sequence.after(written.span).first;
            producer.last_write_ms = now_ms;
        }
        if self.known.len() > MAX_PRODUCERS {
            self.keep_latest(MAX_PRODUCERS / 10 * 9 + 1);
        }
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    /// Forgets all but the `count` producers that wrote last.
    pub fn keep_latest(&mut self, count: usize) {
        if let Some(last_to_go) = self.known.len().checked_sub(count + 1) {
            let mut by_age: Vec<_> = self.known.iter().map(|(id, known)| (known.last_write_ms, *id)).collect();
            let cutoff = *by_age.select_nth_unstable(last_to_go).1;
            self.forget(|id, last_write_ms| (last_write_ms, id) <= cutoff);
        }
    }

    /// Whether this is one of its producer's last batches. Compaction leaves their headers, so that a replica which
    /// copies the log knows them too.
    pub fn remembers(&self, entry: &Entry) -> bool {
        let producer = entry.batch.sequence().and_then(|sequence| self.known.get(&sequence.producer));
        producer.is_some_and(|producer| producer.batches.iter().any(|written| written.offset == entry.offset))
    }

    pub fn states(&self) -> impl Iterator<Item = ProducerState> {
        self.known.iter().map(|(id, producer)| ProducerState {
            id: *id,
            epoch: producer.epoch,
            last_sequence: producer.next_sequence.wrapping_sub(1) & i32::MAX,
            last_timestamp: producer.batches.back().map_or(-1, |written| written.max_timestamp),
        })
    }

    pub fn forgotten_below(&self) -> ProducerId {
        self.forgotten_below
    }

    /// Another replica has forgotten producers, and may have compacted their batches away before this one saw them.
    pub fn note_forgotten_below(&mut self, id: ProducerId) {
        self.forgotten_below = self.forgotten_below.max(id);
    }

    pub fn truncate(&mut self, end: Offset) {
        for producer in self.known.values_mut() {
            while let Some(removed) = producer.batches.back().filter(|written| written.offset >= end) {
                producer.next_sequence = removed.first_sequence;
                producer.batches.pop_back();
            }
        }
    }

    /// Forgets the producers that have not written since `cutoff_ms` on the broker's clock.
    pub fn expire(&mut self, cutoff_ms: i64) {
        self.forget(|_, last_write_ms| last_write_ms < cutoff_ms);
    }

    fn forget(&mut self, chosen: impl Fn(ProducerId, i64) -> bool) {
        if let Some((last, _)) = self.known.extract_if(.., |id, known| chosen(*id, known.last_write_ms)).last() {
            self.note_forgotten_below(ProducerId(last.0.saturating_add(1)));
        }
    }
}
