//! Changed copies of batches: for a topic's timestamp type and codec, for compaction, and for a restore.

use std::ops::Range;

use bytes::BufMut;

use super::build::set_body_checksum;
use super::{
    ATTRIBUTES, Batch, BatchBuilder, Entry, LAST_OFFSET_DELTA, LOG_APPEND_TIME, MAX_TIMESTAMP, PRODUCER_ID,
    RECORD_COUNT, RECORDS, TRANSACTIONAL,
};
use crate::compression::{Codec, MAX_DECOMPRESSED_BYTES};
use crate::frame::Backing;
use crate::records::Record;
use crate::{ErrorCode, Offset, Refusal};

const CODEC_BITS: i16 = 7;

impl Batch {
    /// A batch of no records that stands for `span` offsets which compaction has emptied. Fillers keep a log free of
    /// gaps, so a gap always means damage.
    pub fn filler(span: i32) -> Self {
        let mut body = BatchBuilder::new(0).into_batch().body.to_vec();
        (&mut body[LAST_OFFSET_DELTA..]).put_i32(span - 1);
        Self::sealed(body, -1)
    }

    pub fn is_filler(&self) -> bool {
        self.record_count() == 0 && self.sequence().is_none()
    }

    pub fn with_append_time(&self, now_ms: i64) -> Self {
        let mut body = self.body.to_vec();
        (&mut body[ATTRIBUTES..]).put_i16(self.attributes() | LOG_APPEND_TIME);
        Self::sealed(body, now_ms)
    }

    pub(super) fn with_create_time(&self) -> Self {
        self.without(LOG_APPEND_TIME)
    }

    /// The same records outside any transaction, so that they need no marker.
    pub fn settled(self) -> Self {
        if self.transactional_writer().is_some() { self.without(TRANSACTIONAL) } else { self }
    }

    fn without(&self, flag: i16) -> Self {
        let mut body = self.body.to_vec();
        (&mut body[ATTRIBUTES..]).put_i16(self.attributes() & !flag);
        // A batch that was only just received or fetched has its time in its header alone.
        let stated = i64::from_be_bytes(self.field(MAX_TIMESTAMP));
        Self::sealed(body, if self.max_timestamp < 0 { stated } else { self.max_timestamp })
    }

    /// Checks a batch from another cluster down to its records, and takes its producer's id off, which may be
    /// another's here.
    pub fn restored(&self, max_decompressed_bytes: usize) -> Result<Self, Refusal> {
        let (mut least_delta, mut count, mut in_order, mut max_timestamp) = (0, 0, true, -1);
        self.for_each_record_within(max_decompressed_bytes, |record, timestamp| {
            in_order &= (least_delta..self.span().into()).contains(&record.offset_delta);
            (least_delta, count, max_timestamp) =
                (record.offset_delta.saturating_add(1), count + 1, timestamp.max(max_timestamp));
        })?;
        if !in_order || count != self.record_count() || self.is_control() || self.transactional_writer().is_some() {
            return Err(Refusal::new(ErrorCode::InvalidRecord, "the batch is misnumbered, or part of a transaction"));
        }
        let mut body = self.body.to_vec();
        body[PRODUCER_ID..RECORD_COUNT].fill(0xff);
        Ok(Self::sealed(body, max_timestamp))
    }

    pub fn with_codec(&self, codec: Codec, level: Option<i32>) -> Result<Self, Refusal> {
        Ok(Self::sealed(self.body_with(&self.records(MAX_DECOMPRESSED_BYTES)?, codec, level), self.max_timestamp))
    }

    /// The batch with only the records that `keep` chooses. It takes the same offsets.
    pub fn retain(&self, mut keep: impl FnMut(&Record<'_>) -> bool) -> Result<Self, Refusal> {
        let (mut kept, mut count, mut max_timestamp) = (vec![], 0, -1);
        self.for_each_record(|record, timestamp| {
            if keep(&record) {
                kept.extend_from_slice(record.encoded);
                (count, max_timestamp) = (count + 1, timestamp.max(max_timestamp));
            }
        })?;
        if count == self.record_count() {
            return Ok(self.clone());
        }
        let mut body = self.body_with(&kept, self.codec().filter(|_| count > 0).unwrap_or(Codec::None), None);
        (&mut body[RECORD_COUNT..]).put_i32(count);
        Ok(Self::sealed(body, max_timestamp))
    }

    fn body_with(&self, records: &[u8], codec: Codec, level: Option<i32>) -> Vec<u8> {
        let mut body = self.body[..RECORDS].to_vec();
        (&mut body[ATTRIBUTES..]).put_i16(self.attributes() & !CODEC_BITS | codec as i16);
        codec.compress(records, level, &mut body).expect("a bounded batch compresses into memory");
        body
    }

    fn sealed(mut body: Vec<u8>, max_timestamp: i64) -> Self {
        (&mut body[MAX_TIMESTAMP..]).put_i64(max_timestamp);
        set_body_checksum(&mut body);
        body.shrink_to_fit();
        Self { backing: Backing::of(&body), body: body.into(), max_timestamp }
    }
}

impl Entry {
    /// A filler cut down to `range`, which it must overlap. Replicas compact by themselves, so one's filler may reach
    /// over a place where another's batches meet. Any other entry stays as it is.
    pub fn clipped(self, range: Range<Offset>) -> Self {
        if (range.start <= self.offset && self.end() <= range.end) || !self.batch.is_filler() {
            return self;
        }
        let offset = self.offset.max(range.start);
        Self { offset, batch: Batch::filler((self.end().min(range.end) - offset) as i32), ..self }
    }
}
