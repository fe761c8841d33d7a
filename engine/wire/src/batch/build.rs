//! New batches.

use bytes::{BufMut, Bytes, BytesMut};

use super::{ATTRIBUTES, Batch, CHECKSUM, MAGIC, PREFIX_BYTES, RECORDS, Sequence, TRANSACTIONAL, UNCHECKED_BYTES};
use crate::compression::Codec;
use crate::frame::Backing;
use crate::records::put_record;
use crate::{Epoch, ProducerId};

/// Builds a batch as a producer would.
pub struct BatchBuilder {
    bytes: BytesMut,
    count: i32,
    base_timestamp: i64,
    max_timestamp: i64,
    codec: Codec,
    pub(super) flags: i16,
}

impl BatchBuilder {
    pub fn new(capacity: usize) -> Self {
        let mut bytes = BytesMut::with_capacity(capacity);
        bytes.resize(PREFIX_BYTES + RECORDS, 0);
        Self { bytes, count: 0, base_timestamp: -1, max_timestamp: -1, codec: Codec::None, flags: 0 }
    }

    /// Adds a record whose value is the given pieces joined.
    pub fn push(&mut self, timestamp: i64, value: &[&[u8]]) {
        self.push_keyed(timestamp, None, Some(value));
    }

    pub fn push_keyed(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[&[u8]]>) {
        if self.count == 0 {
            self.base_timestamp = timestamp;
        }
        put_record(&mut self.bytes, self.count.into(), timestamp - self.base_timestamp, key, value);
        self.max_timestamp = self.max_timestamp.max(timestamp);
        self.count += 1;
    }

    pub fn base_timestamp(&self) -> i64 {
        self.base_timestamp
    }

    pub fn count(&self) -> i32 {
        self.count
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Makes the batch part of its producer's transaction.
    pub fn set_transactional(&mut self) {
        self.flags |= TRANSACTIONAL;
    }

    /// No record may be added afterwards.
    pub fn compress(&mut self, codec: Codec) {
        if codec != Codec::None {
            let (header, records) = self.bytes.split_at(PREFIX_BYTES + RECORDS);
            let mut compressed = BytesMut::with_capacity(self.bytes.len());
            compressed.put_slice(header);
            codec.compress(records, None, (&mut compressed).writer()).expect("a batch compresses into memory");
            (self.bytes, self.codec) = (compressed, codec);
        }
    }

    /// For a batch that the broker itself writes.
    pub fn into_batch(self) -> Batch {
        self.into_batch_of(None)
    }

    pub fn into_batch_of(self, sequence: Option<Sequence>) -> Batch {
        let (max_timestamp, whole) = (self.max_timestamp, self.finish(sequence));
        Batch { body: whole.slice(PREFIX_BYTES..), max_timestamp, backing: Backing::of(&whole) }
    }

    pub fn finish(mut self, sequence: Option<Sequence>) -> Bytes {
        let sequence = sequence.unwrap_or(Sequence { producer: ProducerId(-1), producer_epoch: -1, first: -1 });
        let length = self.bytes.len() as i32 - 12;
        let mut header = &mut self.bytes[8..];
        header.put_i32(length);
        header.put_i32(Epoch::NONE.0);
        header.put_u8(MAGIC);
        header.put_bytes(0, ATTRIBUTES - CHECKSUM);
        header.put_i16(self.flags | self.codec as i16);
        header.put_i32(self.count - 1);
        header.put_i64(self.base_timestamp);
        header.put_i64(self.max_timestamp);
        header.put_i64(sequence.producer.0);
        header.put_i16(sequence.producer_epoch);
        header.put_i32(sequence.first);
        header.put_i32(self.count);
        set_checksum(&mut self.bytes);
        self.bytes.freeze()
    }
}

/// Makes a whole batch's checksum match its content.
pub fn set_checksum(batch: &mut [u8]) {
    set_body_checksum(&mut batch[PREFIX_BYTES..]);
}

pub(super) fn set_body_checksum(body: &mut [u8]) {
    let checksum = crc32c::crc32c(&body[UNCHECKED_BYTES..]);
    (&mut body[CHECKSUM..]).put_u32(checksum);
}
