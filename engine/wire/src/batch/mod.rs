//! Record batches. A batch's first 16 bytes (base offset, length, leader epoch) are the broker's to set and lie
//! outside Kafka's checksum. They are kept apart from the rest, the body, which is shared and never changes.

mod build;
mod marker;
mod rewrite;

use std::borrow::Cow;
use std::io::ErrorKind;

use bytes::{Buf, BufMut, Bytes};

pub use build::{BatchBuilder, set_checksum};
pub use marker::{Marker, Outcome, Sieve};

use crate::compression::{Codec, MAX_DECOMPRESSED_BYTES};
use crate::frame::Backing;
use crate::records::Record;
use crate::{Epoch, ErrorCode, Offset, Producer, ProducerId, Refusal};

pub const PREFIX_BYTES: usize = 16;
/// The body's magic byte and checksum, which the checksum does not cover.
pub const UNCHECKED_BYTES: usize = 5;

// Places within the body.
const CHECKSUM: usize = 1;
const ATTRIBUTES: usize = 5;
const LAST_OFFSET_DELTA: usize = 7;
const BASE_TIMESTAMP: usize = 11;
const MAX_TIMESTAMP: usize = 19;
const PRODUCER_ID: usize = 27;
const PRODUCER_EPOCH: usize = 35;
const BASE_SEQUENCE: usize = 37;
const RECORD_COUNT: usize = 41;
const RECORDS: usize = 45;

const MAGIC: u8 = 2;
const LOG_APPEND_TIME: i16 = 1 << 3;
const TRANSACTIONAL: i16 = 1 << 4;
const CONTROL: i16 = 1 << 5;

/// A batch whose checksum has been checked.
#[derive(Clone, Debug)]
pub struct Batch {
    body: Bytes,
    /// Found from the records, because some producers leave the batch's own field unset.
    max_timestamp: i64,
    backing: Backing,
}

/// An idempotent producer's mark on a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequence {
    pub producer: ProducerId,
    pub producer_epoch: i16,
    pub first: i32,
}

impl Sequence {
    pub fn first_of(producer: Producer) -> Self {
        Self { producer: producer.id, producer_epoch: producer.epoch, first: 0 }
    }

    pub fn writer(self) -> Producer {
        Producer { id: self.producer, epoch: self.producer_epoch }
    }

    /// The mark of the batch that follows one of `records` records. Sequences wrap after 2³¹ − 1.
    pub fn after(self, records: i32) -> Self {
        Self { first: self.first.wrapping_add(records) & i32::MAX, ..self }
    }
}

impl Batch {
    /// Takes a body from a disk or a peer. `None` if it is damaged.
    pub fn verified(body: Bytes, max_timestamp: i64, backing: Backing) -> Option<Self> {
        let batch = Self { body, max_timestamp, backing };
        let intact = batch.body.len() >= RECORDS
            && batch.body[0] == MAGIC
            && u32::from_be_bytes(batch.field(CHECKSUM)) == crc32c::crc32c(&batch.body[UNCHECKED_BYTES..]);
        intact.then_some(batch)
    }

    /// Checks what a producer sent for one partition, down to each record, which `visit` sees with its timestamp.
    pub fn from_producer(bytes: Bytes, backing: Backing, visit: impl FnMut(Record<'_>, i64)) -> Result<Self, Refusal> {
        Self::from_producer_within(bytes, backing, MAX_DECOMPRESSED_BYTES, visit)
    }

    /// The same, decompressing no more than `limit` bytes.
    pub fn from_producer_within(
        mut bytes: Bytes,
        backing: Backing,
        limit: usize,
        mut visit: impl FnMut(Record<'_>, i64),
    ) -> Result<Self, Refusal> {
        let invalid = |reason: &str| Err(Refusal::new(ErrorCode::InvalidRecord, reason));
        let corrupt = |reason: &str| Refusal::new(ErrorCode::CorruptMessage, reason);
        if bytes.is_empty() {
            return invalid("a partition's data must hold one record batch");
        }
        let (base_offset, _, body) =
            split_batch(&mut bytes).ok_or_else(|| Refusal::new(ErrorCode::InvalidRecord, "the batch is cut short"))?;
        if body.first().is_some_and(|magic| *magic < MAGIC) {
            return invalid("only record batches of magic 2 are accepted");
        }
        let mut batch = Self::verified(body, -1, backing).ok_or_else(|| corrupt("the batch's checksum is wrong"))?;
        let count = batch.record_count();
        if !bytes.is_empty() {
            return invalid("a partition's data must hold exactly one record batch");
        } else if base_offset != Offset(0) {
            return invalid("the batch's base offset must be 0");
        } else if count <= 0 || i32::from_be_bytes(batch.field(LAST_OFFSET_DELTA)) != count - 1 {
            return invalid("the batch's record count does not match its offset range");
        } else if batch.is_control() {
            return invalid("clients may not write control records");
        } else if batch.sequence().is_some_and(|sequence| sequence.first < 0 || sequence.producer_epoch < 0) {
            return invalid("a batch with a producer id needs a sequence number and an epoch");
        } else if batch.attributes() & TRANSACTIONAL != 0 && batch.sequence().is_none() {
            return invalid("a batch of a transaction needs a producer id");
        } else if batch.attributes() & LOG_APPEND_TIME != 0 {
            // The topic decides the timestamp type, and not a tool that copies batches from another.
            batch = batch.with_create_time();
        }
        let (mut next_delta, mut in_order, mut max_timestamp) = (0, true, -1);
        batch.for_each_record_within(limit, |record, timestamp| {
            in_order &= record.offset_delta == next_delta;
            next_delta += 1;
            max_timestamp = max_timestamp.max(timestamp);
            visit(record, timestamp);
        })?;
        if !in_order || next_delta != i64::from(count) {
            return invalid("the batch's records are not numbered from 0 to its record count");
        }
        batch.max_timestamp = max_timestamp;
        Ok(batch)
    }

    /// Calls `visit` with each record and its timestamp.
    pub fn for_each_record(&self, visit: impl FnMut(Record<'_>, i64)) -> Result<(), Refusal> {
        self.for_each_record_within(MAX_DECOMPRESSED_BYTES, visit)
    }

    fn for_each_record_within(&self, limit: usize, mut visit: impl FnMut(Record<'_>, i64)) -> Result<(), Refusal> {
        let (records, append_time) = (self.records(limit)?, self.append_time());
        let (mut rest, base_timestamp) = (&records[..], i64::from_be_bytes(self.field(BASE_TIMESTAMP)));
        while !rest.is_empty() {
            let malformed = || Refusal::new(ErrorCode::InvalidRecord, "a record is malformed");
            let record = Record::take(&mut rest).ok_or_else(malformed)?;
            let timestamp = append_time.unwrap_or(base_timestamp.wrapping_add(record.timestamp_delta));
            visit(record, timestamp);
        }
        Ok(())
    }

    fn records(&self, limit: usize) -> Result<Cow<'_, [u8]>, Refusal> {
        let codec = self.codec().ok_or_else(|| Refusal::new(ErrorCode::InvalidRecord, "unknown compression codec"))?;
        codec.decompress(&self.body[RECORDS..], limit).map_err(|error| {
            let too_large = error.kind() == ErrorKind::FileTooLarge;
            let code = if too_large { ErrorCode::MessageTooLarge } else { ErrorCode::InvalidRecord };
            Refusal::new(code, format!("cannot decompress the batch ({codec:?}): {error}"))
        })
    }

    pub fn body(&self) -> &Bytes {
        &self.body
    }

    pub fn backing(&self) -> Backing {
        self.backing
    }

    /// The size as Kafka counts it.
    pub fn size(&self) -> usize {
        PREFIX_BYTES + self.body.len()
    }

    pub fn max_timestamp(&self) -> i64 {
        self.max_timestamp
    }

    /// How many offsets the batch takes.
    pub fn span(&self) -> i32 {
        i32::from_be_bytes(self.field(LAST_OFFSET_DELTA)).saturating_add(1)
    }

    /// Fewer than its span once compaction has thinned it.
    pub fn record_count(&self) -> i32 {
        i32::from_be_bytes(self.field(RECORD_COUNT))
    }

    /// The time of all its records, if a broker set it.
    pub fn append_time(&self) -> Option<i64> {
        (self.attributes() & LOG_APPEND_TIME != 0).then(|| i64::from_be_bytes(self.field(MAX_TIMESTAMP)))
    }

    /// Whose transaction its records belong to, if to any. A marker belongs to none.
    pub fn transactional_writer(&self) -> Option<Producer> {
        (self.attributes() & (TRANSACTIONAL | CONTROL) == TRANSACTIONAL).then(|| Some(self.sequence()?.writer()))?
    }

    /// Whether its records are the broker's, which consumers pass over.
    pub fn is_control(&self) -> bool {
        self.attributes() & CONTROL != 0
    }

    pub fn codec(&self) -> Option<Codec> {
        Codec::from_attributes(self.attributes())
    }

    pub fn sequence(&self) -> Option<Sequence> {
        let producer = ProducerId(i64::from_be_bytes(self.field(PRODUCER_ID)));
        (producer.0 >= 0).then(|| Sequence {
            producer,
            producer_epoch: i16::from_be_bytes(self.field(PRODUCER_EPOCH)),
            first: i32::from_be_bytes(self.field(BASE_SEQUENCE)),
        })
    }

    fn attributes(&self) -> i16 {
        i16::from_be_bytes(self.field(ATTRIBUTES))
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.body[at..].first_chunk().expect("a body holds a whole header")
    }
}

/// A batch with its place in a log.
#[derive(Clone, Debug)]
pub struct Entry {
    pub offset: Offset,
    pub epoch: Epoch,
    pub batch: Batch,
}

impl Entry {
    /// One past the last record.
    pub fn end(&self) -> Offset {
        self.offset + i64::from(self.batch.span())
    }

    pub fn put_prefix(&self, out: &mut impl BufMut) {
        out.put_i64(self.offset.0);
        out.put_i32(self.batch.body.len() as i32 + 4);
        out.put_i32(self.epoch.0);
    }

    /// Reads the batches in a fetch answer, leaving out a last one that is cut short.
    pub fn parse_fetched(mut bytes: Bytes) -> Result<Vec<Self>, Refusal> {
        let (mut entries, backing) = (vec![], Backing::of(&bytes));
        while let Some((offset, epoch, body)) = split_batch(&mut bytes) {
            let damaged =
                || Refusal::new(ErrorCode::CorruptMessage, format!("the batch at offset {offset} is damaged"));
            entries.push(Self { offset, epoch, batch: Batch::verified(body, -1, backing).ok_or_else(damaged)? });
        }
        Ok(entries)
    }
}

fn split_batch(bytes: &mut Bytes) -> Option<(Offset, Epoch, Bytes)> {
    let (offset, length, epoch) = (bytes.try_get_i64().ok()?, bytes.try_get_i32().ok()?, bytes.try_get_i32().ok()?);
    let body_length = usize::try_from(length).ok()?.checked_sub(4).filter(|length| *length <= bytes.len())?;
    Some((Offset(offset), Epoch(epoch), bytes.split_to(body_length)))
}
