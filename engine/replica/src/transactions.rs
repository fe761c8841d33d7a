//! The transactions in a log: which are open, and which were aborted.
//!
//! This is right only if it has seen every batch in order. Past a batch that it missed it takes no others, and
//! nothing counts as stable, until it is shown the log again from there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use ringwake_wire::batch::{Entry, Outcome};
use ringwake_wire::{Offset, Producer, ProducerId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Open {
    pub epoch: i16,
    pub first: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub producer: Producer,
    pub first: Offset,
    pub marker: Offset,
}

impl Ended {
    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.first < offsets.end && offsets.start <= self.marker
    }
}

/// Aborted transactions that are kept on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Archive {
    pub id: u64,
    /// From the first record of any of them to past the last marker.
    pub offsets: Range<Offset>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transactions {
    known_to: Offset,
    open: BTreeMap<ProducerId, Open>,
    open_from: BTreeSet<Offset>,
    /// Those whose markers a truncation may yet take away. These three lists are in the order of their markers.
    recent: VecDeque<(Ended, Outcome)>,
    aborted: VecDeque<Ended>,
    archives: Vec<Archive>,
    /// Past the last marker that has left `recent`.
    settled_below: Offset,
    /// Transactions that ended below this have no records left.
    forgotten_below: Offset,
    /// Past the last batch that came already emptied by compaction, which may have been an aborted one.
    emptied_below: Offset,
}

impl Transactions {
    pub fn record(&mut self, entry: &Entry) {
        if !(entry.offset..entry.end()).contains(&self.known_to) {
            return;
        }
        self.known_to = entry.end();
        if entry.batch.record_count() == 0 {
            self.emptied_below = entry.end();
        }
        if let Some(Producer { id, epoch }) = entry.batch.transactional_writer() {
            self.open_from.insert(self.open.entry(id).or_insert(Open { epoch, first: entry.offset }).first);
        } else if let Some(marker) = entry.batch.marker()
            && let Some(Open { epoch, first }) = self.open.remove(&marker.producer.id)
        {
            self.open_from.remove(&first);
            let producer = Producer { epoch, ..marker.producer };
            self.recent.push_back((Ended { producer, first, marker: entry.offset }, marker.outcome));
        }
    }

    /// A repair has brought this back. If it was never seen as part of its transaction, the log must be read again.
    pub fn note_repaired(&mut self, entry: &Entry) {
        if entry.offset < self.emptied_below && entry.batch.transactional_writer().is_some() {
            *self = Self::default();
        }
    }

    /// The next offset that it takes.
    pub fn known_to(&self) -> Offset {
        self.known_to
    }

    /// Passes over records that are gone for good.
    pub fn skip_to(&mut self, offset: Offset) {
        self.known_to = self.known_to.max(offset);
    }

    pub fn open(&self) -> &BTreeMap<ProducerId, Open> {
        &self.open
    }

    /// Every transaction that begins below this has a committed marker.
    pub fn last_stable(&self, high_watermark: Offset) -> Offset {
        let undecided = self.recent.iter().rev().take_while(|(ended, _)| ended.marker >= high_watermark);
        let firsts = undecided.map(|(ended, _)| ended.first).chain(self.open_from.first().copied());
        firsts.fold(high_watermark.min(self.known_to), Offset::min)
    }

    /// The aborted transactions that have records in the range, apart from those in archives.
    pub fn aborted(&self, offsets: Range<Offset>) -> impl Iterator<Item = Ended> {
        let older = self.aborted.range(self.aborted.partition_point(|ended| ended.marker < offsets.start)..);
        let recent = self.recent.range(self.recent.partition_point(|(ended, _)| ended.marker < offsets.start)..);
        let recent = recent.filter(|(_, outcome)| *outcome == Outcome::Abort).map(|(ended, _)| ended);
        older.chain(recent).filter(move |ended| ended.overlaps(&offsets)).copied()
    }

    pub fn archives(&self) -> &[Archive] {
        &self.archives
    }

    /// Notes that only an unclean election can take away the markers below `offset`.
    pub fn settle(&mut self, offset: Offset) {
        let count = self.recent.partition_point(|(ended, _)| ended.marker < offset);
        for (ended, outcome) in self.recent.drain(..count) {
            self.settled_below = ended.marker + 1;
            self.aborted.extend((outcome == Outcome::Abort).then_some(ended));
        }
    }

    /// The oldest `count` that are settled and in memory, if there are that many.
    pub fn to_archive(&self, count: usize) -> Option<Vec<Ended>> {
        (self.aborted.len() >= count).then(|| self.aborted.range(..count).copied().collect())
    }

    /// What [`Transactions::to_archive`] gave is now on disk under this id.
    pub fn archived(&mut self, id: u64, archived: &[Ended]) {
        let (Some(first), Some(last)) = (archived.iter().map(|ended| ended.first).min(), archived.last()) else {
            return;
        };
        if let Ok(place) = self.aborted.binary_search_by_key(&last.marker, |ended| ended.marker) {
            self.aborted.drain(..=place);
            self.archives.push(Archive { id, offsets: first..last.marker + 1 });
        }
    }

    pub fn forgotten_below(&self) -> Offset {
        self.forgotten_below
    }

    pub fn forget_below(&mut self, offset: Offset) {
        self.forgotten_below = self.forgotten_below.max(offset);
        self.aborted.drain(..self.aborted.partition_point(|ended| ended.marker < offset));
        self.archives.retain(|archive| archive.offsets.end > offset);
    }

    pub fn truncate(&mut self, end: Offset) {
        if end < self.settled_below {
            *self = Self::default();
            return;
        }
        let undone = self.recent.split_off(self.recent.partition_point(|(ended, _)| ended.marker < end));
        for (Ended { producer, first, .. }, _) in undone.into_iter().rev() {
            self.open.insert(producer.id, Open { epoch: producer.epoch, first });
        }
        self.open.retain(|_, open| open.first < end);
        self.open_from = self.open.values().map(|open| open.first).collect();
        (self.known_to, self.forgotten_below) = (self.known_to.min(end), self.forgotten_below.min(end));
    }

    /// For a log that holds nothing below `first`, and takes this from another replica.
    pub fn start_at(&mut self, first: Offset) {
        self.settle(first);
        self.forget_below(first);
        self.skip_to(first);
    }
}
