//! The control batch that ends a transaction in a partition, and what a consumer makes of it.

use std::collections::BTreeSet;

use bytes::Buf;
use kafka_protocol::messages::fetch_response::AbortedTransaction;
use serde::{Deserialize, Serialize};

use super::{Batch, BatchBuilder, CONTROL, Entry, Sequence};
use crate::{Offset, Producer, ProducerId, TransactionSerial};

const VERSION: [u8; 2] = [0, 0];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Abort = 0,
    Commit = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    /// In the epoch that follows the transaction.
    pub producer: Producer,
    pub outcome: Outcome,
    /// It takes the place of Kafka's coordinator epoch, which clients do not read.
    pub serial: TransactionSerial,
}

impl Marker {
    pub fn into_batch(self, now_ms: i64) -> Batch {
        let (mut batch, kind) = (BatchBuilder::new(0), self.outcome as i16);
        let key = [VERSION, kind.to_be_bytes()];
        batch.push_keyed(now_ms, Some(key.as_flattened()), Some(&[&VERSION, &self.serial.0.to_be_bytes()]));
        batch.set_transactional();
        batch.flags |= CONTROL;
        batch.into_batch_of(Some(Sequence { first: -1, ..Sequence::first_of(self.producer) }))
    }
}

impl Batch {
    pub fn marker(&self) -> Option<Marker> {
        let (producer, mut marker) = (self.sequence().filter(|_| self.is_control())?.writer(), None);
        let read = |key: &[u8], value: &[u8]| {
            let kind = key.strip_prefix(&VERSION)?.try_get_i16().ok()?;
            let outcome = [Outcome::Abort, Outcome::Commit].into_iter().find(|outcome| *outcome as i16 == kind)?;
            let serial = TransactionSerial(value.get(VERSION.len()..)?.try_get_i32().ok()?);
            Some(Marker { producer, outcome, serial })
        };
        self.for_each_record(|record, _| {
            marker = record.key.zip(record.value).and_then(|(key, value)| read(key, value))
        })
        .ok()?;
        marker
    }
}

/// Tells which entries of one fetch answer a consumer is to be given.
pub struct Sieve {
    /// Latest first.
    upcoming: Vec<(Offset, ProducerId)>,
    aborting: BTreeSet<ProducerId>,
}

impl Sieve {
    pub fn new(aborted: Option<&[AbortedTransaction]>) -> Self {
        let aborted = aborted.into_iter().flatten();
        let mut upcoming: Vec<_> =
            aborted.map(|one| (Offset(one.first_offset), ProducerId(*one.producer_id))).collect();
        upcoming.sort_unstable_by(|one, other| other.cmp(one));
        Self { upcoming, aborting: BTreeSet::new() }
    }

    /// It must be shown every entry, in order.
    pub fn passes(&mut self, entry: &Entry) -> bool {
        while let Some((_, producer)) = self.upcoming.pop_if(|(first, _)| *first < entry.end()) {
            self.aborting.insert(producer);
        }
        if let Some(marker) = entry.batch.marker().filter(|marker| marker.outcome == Outcome::Abort) {
            self.aborting.remove(&marker.producer.id);
        }
        !entry.batch.is_control()
            && entry.batch.transactional_writer().is_none_or(|writer| !self.aborting.contains(&writer.id))
    }
}
