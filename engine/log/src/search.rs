//! Finding records by time.

use std::rc::Rc;

use ringwake_wire::batch::Entry;
use ringwake_wire::{Epoch, Offset};

use crate::ReadError;
use crate::log::Log;

impl Log {
    /// The first record below `end` whose timestamp is at least `timestamp`: its offset, timestamp and epoch.
    pub async fn find_time(
        self: &Rc<Self>,
        timestamp: i64,
        end: Offset,
    ) -> Result<Option<(Offset, i64, Epoch)>, ReadError> {
        let segments = self.state.borrow().segments.clone();
        let candidates = segments.iter().filter(|segment| segment.max_timestamp >= timestamp);
        let mut from = match candidates.min_by_key(|segment| segment.offsets.start) {
            Some(segment) => self.index_point(segment, |point| point.max_timestamp_before < timestamp).await?.offset,
            None => segments.end,
        };
        // The index may not know the times in a damaged or repaired range, so no such range is skipped.
        let later =
            segments.iter().filter(|segment| segment.max_timestamp >= timestamp && segment.offsets.start < from);
        let unindexed = later.filter(|segment| segment.offsets.end <= from).map(|segment| segment.offsets.start);
        from = unindexed.chain(segments.damaged.iter().map(|range| range.start)).fold(from, Offset::min);
        let mut found = None;
        self.visit(from..end, |entry| {
            if entry.batch.max_timestamp() >= timestamp {
                for_each_time(entry, self.start(), |offset, time| {
                    found = found.or((time >= timestamp).then_some((offset, time, entry.epoch)));
                });
            }
            found.is_none()
        })
        .await?;
        Ok(found)
    }

    /// The latest timestamp below `end`, or -1.
    pub async fn max_timestamp(self: &Rc<Self>, end: Offset) -> Result<i64, ReadError> {
        let stored = self.state.borrow().segments.clone();
        let mut segments: Vec<_> = stored.iter().collect();
        segments.sort_by_key(|segment| segment.max_timestamp);
        let (mut latest, mut unread) = (-1, stored.end..end);
        loop {
            self.visit(unread, |entry| {
                match entry.offset < self.start() {
                    true => for_each_time(entry, self.start(), |_, time| latest = latest.max(time)),
                    false => latest = latest.max(entry.batch.max_timestamp()),
                }
                true
            })
            .await?;
            // A segment's own figure may come from records that are uncommitted, truncated or below the start.
            let Some(segment) = segments.pop().filter(|segment| segment.max_timestamp > latest) else {
                return Ok(latest);
            };
            let end = end.min(segment.offsets.end);
            let is_whole = segment.offsets.start >= self.start();
            let point = self.index_point(segment, |point| is_whole && point.offset <= end).await?;
            (latest, unread) = (latest.max(point.max_timestamp_before), point.offset..end);
        }
    }
}

/// Calls `visit` with the offset and timestamp of each of the entry's records from `start` on.
fn for_each_time(entry: &Entry, start: Offset, mut visit: impl FnMut(Offset, i64)) {
    let _checked_when_produced = entry.batch.for_each_record(|record, time| {
        if entry.offset + record.offset_delta >= start {
            visit(entry.offset + record.offset_delta, time);
        }
    });
}
