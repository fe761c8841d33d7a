//! Duplicate detection for idempotent producers, and for the markers of their transactions.

use std::collections::{BTreeMap, VecDeque};

use ringwake_wire::batch::{Batch, Entry, Marker, Sequence};
use ringwake_wire::{ErrorCode, Offset, ProducerId, Refusal, TransactionSerial};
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
    /// Every transaction up to this one has ended here, the last of them at this offset.
    ended: Option<(TransactionSerial, Offset)>,
    /// It is not forgotten meanwhile.
    is_in_transaction: bool,
}

impl Producer {
    /// Whether a batch here would be its latest. A repair tells batches that lie before ones already told.
    fn precedes(&self, offset: Offset) -> bool {
        self.batches.back().map(|written| written.offset).max(self.ended.map(|(_, marker)| marker)) < Some(offset)
    }

    fn enter(&mut self, epoch: i16) {
        if self.epoch != epoch {
            (self.epoch, self.next_sequence) = (epoch, 0);
            self.batches.clear();
        }
    }

    fn record_marker(&mut self, offset: Offset, marker: Marker) {
        if self.precedes(offset) {
            self.enter(marker.producer.epoch);
            self.is_in_transaction = false;
        }
        if self.ended.is_none_or(|(_, last)| last < offset) {
            self.ended = Some((marker.serial, offset));
        }
    }

    fn record_batch(&mut self, entry: &Entry, sequence: Sequence) {
        let (span, offset) = (entry.batch.span(), entry.offset);
        if self.precedes(offset) {
            self.enter(sequence.producer_epoch);
            self.is_in_transaction = entry.batch.transactional_writer().is_some();
        }
        let Err(place) = self.batches.binary_search_by_key(&offset, |old| old.offset) else { return };
        if self.epoch != sequence.producer_epoch {
            return;
        } else if place == self.batches.len() {
            self.next_sequence = sequence.after(span).first;
        }
        let max_timestamp = entry.batch.max_timestamp();
        self.batches.insert(place, Written { first_sequence: sequence.first, span, offset, max_timestamp });
        if self.batches.len() > REMEMBERED_BATCHES {
            self.batches.pop_front();
        }
    }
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
        self.check_epoch(id, producer_epoch)?;
        let expected = match self.known.get(&id) {
            None if id < self.forgotten_below.max(inherited_below) => first,
            // Taking a later batch first would put the producer's records out of order.
            None => 0,
            Some(known) if producer_epoch > known.epoch => 0,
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

    /// Refuses a producer that a later epoch has fenced here.
    pub fn check_epoch(&self, id: ProducerId, epoch: i16) -> Result<(), Refusal> {
        match self.known.get(&id).filter(|known| epoch < known.epoch) {
            Some(known) => {
                let reason = format!("producer {id} is in epoch {}, not {epoch}", known.epoch);
                Err(Refusal::new(ErrorCode::InvalidProducerEpoch, reason))
            }
            None => Ok(()),
        }
    }

    /// The producer's last transaction that has its marker here.
    pub fn last_ended(&self, id: ProducerId) -> Option<TransactionSerial> {
        Some(self.known.get(&id)?.ended?.0)
    }

    /// If this transaction has ended here, an offset that its marker is not above.
    pub fn ended_at(&self, id: ProducerId, serial: TransactionSerial) -> Option<Offset> {
        self.known.get(&id)?.ended.filter(|(last, _)| !serial.is_after(*last)).map(|(_, offset)| offset)
    }

    pub fn last_offset(&self, id: ProducerId) -> Option<Offset> {
        Some(self.known.get(&id)?.batches.back()?.offset)
    }

    /// Notes a batch in the log.
    pub fn record(&mut self, entry: &Entry, now_ms: i64) {
        let Some(sequence) = entry.batch.sequence() else { return };
        let count_before = self.known.len();
        let producer = self.known.entry(sequence.producer).or_insert_with(|| Producer {
            epoch: sequence.producer_epoch,
            next_sequence: 0,
            batches: VecDeque::new(),
            last_write_ms: now_ms,
            ended: None,
            is_in_transaction: false,
        });
        if producer.precedes(entry.offset) {
            producer.last_write_ms = now_ms;
        }
        match entry.batch.marker() {
            Some(marker) => producer.record_marker(entry.offset, marker),
            None => producer.record_batch(entry, sequence),
        }
        // Only a newcomer starts this, since those in transactions may keep the count above the limit.
        if self.known.len() > MAX_PRODUCERS.max(count_before) {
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
            last_sequence: producer.batches.back().map_or(-1, |_| producer.next_sequence.wrapping_sub(1) & i32::MAX),
            last_timestamp: producer.batches.back().map_or(producer.last_write_ms, |written| written.max_timestamp),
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
            // A transaction begins only once the one before has its markers committed. An epoch that a marker
            // brought stays, since the coordinator has decided it.
            if let Some((serial, marker)) = producer.ended.as_mut().filter(|(_, marker)| *marker >= end) {
                (*serial, *marker) = (serial.previous(), Offset(-1));
            }
        }
    }

    /// Forgets the producers that have not written since `cutoff_ms` on the broker's clock.
    pub fn expire(&mut self, cutoff_ms: i64) {
        self.forget(|_, last_write_ms| last_write_ms < cutoff_ms);
    }

    fn forget(&mut self, chosen: impl Fn(ProducerId, i64) -> bool) {
        if let Some((last, _)) =
            self.known.extract_if(.., |id, known| !known.is_in_transaction && chosen(*id, known.last_write_ms)).last()
        {
            self.note_forgotten_below(ProducerId(last.0.saturating_add(1)));
        }
    }
}
