//! Ringwake's one addition to the protocol: a Produce request that puts batches at the offsets they once had.
//!
//! It is for one partition, holds any number of batches as a fetch gave them, and has a tagged field with the range
//! of offsets that they stand for.

use std::ops::Range;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::ProduceRequest;

use crate::batch::{Batch, Entry};
use crate::{Epoch, ErrorCode, Offset, Refusal};

/// Far above Kafka's own.
const TAG: i32 = 0x5257;
/// Bounds the fillers that a small request can ask for.
const GREATEST_OFFSET: Offset = Offset(1 << 46);

pub fn mark(request: ProduceRequest, offsets: &Range<Offset>) -> ProduceRequest {
    request.with_unknown_tagged_field(TAG, [offsets.start.0.to_be_bytes(), offsets.end.0.to_be_bytes()].concat().into())
}

pub fn marked_offsets(request: &ProduceRequest) -> Option<Range<Offset>> {
    let mut field = &request.unknown_tagged_fields.get(&TAG)?[..];
    Some(Offset(field.try_get_i64().ok()?)..Offset(field.try_get_i64().ok()?))
}

/// The most memory that restoring `length` bytes of batches takes: a copy of each, and the fillers.
pub fn cost_bytes(length: usize, offsets: &Range<Offset>) -> usize {
    const FILLER_BYTES: usize = 256;
    let span = offsets.end.0.saturating_sub(offsets.start.0).clamp(0, GREATEST_OFFSET.0);
    length * 2 + (span / i64::from(i32::MAX)) as usize * FILLER_BYTES
}

/// The entries that cover `offsets`, with fillers where the batches leave gaps. Pass each other batch through
/// [`Batch::restored`] before it is stored.
pub fn lay_out(records: Bytes, offsets: Range<Offset>) -> Result<Vec<Entry>, Refusal> {
    let refuse = |reason: String| Err(Refusal::new(ErrorCode::InvalidRecord, reason));
    if offsets.start < Offset(0) || offsets.is_empty() || offsets.end > GREATEST_OFFSET {
        return refuse(format!("offsets from 0 to {GREATEST_OFFSET} can be restored, and not {offsets:?}"));
    }
    let (length, given) = (records.len(), Entry::parse_fetched(records)?);
    if given.iter().map(|entry| entry.batch.size()).sum::<usize>() != length {
        return refuse("the last batch is cut short".into());
    }
    let (mut entries, mut next) = (vec![], offsets.start);
    for entry in given {
        if !(next..offsets.end).contains(&entry.offset) || entry.batch.span() <= 0 || entry.end() > offsets.end {
            return refuse(format!("the batch at offset {} is out of place", entry.offset));
        }
        entries.extend(fillers(std::mem::replace(&mut next, entry.end())..entry.offset).chain([entry]));
    }
    entries.extend(fillers(next..offsets.end));
    Ok(entries)
}

fn fillers(gap: Range<Offset>) -> impl Iterator<Item = Entry> {
    (gap.start.0..gap.end.0).step_by(i32::MAX as usize).map(move |first| Entry {
        offset: Offset(first),
        epoch: Epoch::NONE,
        batch: Batch::filler((gap.end.0 - first).try_into().unwrap_or(i32::MAX)),
    })
}
