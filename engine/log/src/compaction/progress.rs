//! How far a log is compacted, and which of its tombstones are waiting to go.

use std::ops::Range;

use ringwake_wire::Offset;
use ringwake_wire::batch::Entry;
use serde::{Deserialize, Serialize};

const MAX_TOMBSTONE_RANGES: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub compacted: Offset,
    pub compacted_everywhere: Offset,
    /// Where each pass found new tombstones, and when. Both rise along the list.
    tombstones: Vec<(Range<Offset>, i64)>,
}

impl Progress {
    /// The offset below which tombstones may go, if any there were found by `found_by_ms`.
    pub fn purgeable_below(&self, found_by_ms: i64) -> Option<Offset> {
        let limit = self.compacted_everywhere.min(self.compacted);
        let due =
            self.tombstones.iter().take_while(|(offsets, found_ms)| *found_ms <= found_by_ms && offsets.start < limit);
        due.last().map(|(offsets, _)| offsets.end.min(limit))
    }

    /// Whether a repair may bring this copy back. Not one of a transaction whose marker may be gone.
    pub fn admits(&self, entry: &Entry) -> bool {
        entry.offset >= self.compacted_everywhere || entry.batch.transactional_writer().is_none()
    }

    pub fn end_pass(&mut self, compacted: Offset, purged_below: Offset, new_tombstones: Option<(Range<Offset>, i64)>) {
        self.compacted = compacted;
        self.tombstones.iter_mut().for_each(|(offsets, _)| offsets.start = offsets.start.max(purged_below));
        self.tombstones.retain(|(offsets, _)| !offsets.is_empty());
        self.tombstones.extend(new_tombstones);
        if self.tombstones.len() > MAX_TOMBSTONE_RANGES {
            // The two that are closest in time become one, with the later time.
            let apart = |later: &usize| self.tombstones[*later].1 - self.tombstones[later - 1].1;
            let later = (1..self.tombstones.len()).min_by_key(apart).expect("there are several");
            let (earlier, _) = self.tombstones.remove(later - 1);
            self.tombstones[later - 1].0.start = earlier.start;
        }
    }

    pub fn truncate(&mut self, end: Offset) {
        self.compacted_everywhere = self.compacted_everywhere.min(end);
        self.rewind(end);
    }

    /// What lies from `end` on must be compacted again, since a repair may have brought old values back.
    pub fn rewind(&mut self, end: Offset) {
        self.compacted = self.compacted.min(end);
        self.tombstones.iter_mut().for_each(|(offsets, _)| offsets.end = offsets.end.min(end));
        self.tombstones.retain(|(offsets, _)| !offsets.is_empty());
    }
}
