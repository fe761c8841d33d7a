//! A partition's checkpoint: the segments that make up its log, and all that is known of the log up to a point, so
//! that recovery reads only what was written since.

use std::ops::Range;
use std::path::{Path, PathBuf};

use ringwake_replica::History;
use ringwake_runtime::random;
use ringwake_wire::{LogEnd, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::compaction::Progress;
use crate::segment::{Index, Segment, SegmentName};

pub const FILE_NAME: &str = "checkpoint";

/// Changes at each truncation. Journal records of another generation are void.
pub type Generation = u64;

/// The part of a log that is in segments.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Segments {
    /// Sealed, in the order they were made.
    pub sealed: Vec<Segment>,
    pub active: Option<(Segment, Index)>,
    pub next_serial: u64,
    /// The first offset stored, where a batch begins. It is at most `start`.
    pub first: Offset,
    pub start: Offset,
    pub end: Offset,
    pub compaction: Progress,
    pub damaged: Vec<Range<Offset>>,
    /// Some damaged batches were never read, so the producers' state lacks them.
    pub history_has_gaps: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub partition: PartitionId,
    pub generation: Generation,
    pub segments: Segments,
    pub high_watermark: Offset,
    pub history: History,
}

/// A log at rest on disk, which any shard may take.
#[derive(Debug)]
pub struct StoredLog {
    pub(crate) directory: PathBuf,
    pub(crate) checkpoint: Checkpoint,
}

impl StoredLog {
    pub fn partition(&self) -> PartitionId {
        self.checkpoint.partition
    }

    pub fn end(&self) -> LogEnd {
        self.checkpoint.history.log_end(self.checkpoint.segments.end)
    }
}

pub fn path(directory: &Path) -> PathBuf {
    directory.join(FILE_NAME)
}

pub fn without(ranges: &[Range<Offset>], taken: &Range<Offset>) -> Vec<Range<Offset>> {
    let rest = |range: &Range<Offset>| [range.start..range.end.min(taken.start), range.start.max(taken.end)..range.end];
    ranges.iter().flat_map(rest).filter(|range| !range.is_empty()).collect()
}

impl Segments {
    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.sealed.iter().chain(self.active.iter().map(|(segment, _)| segment))
    }

    pub fn by_offset(&self) -> Vec<&Segment> {
        let mut segments: Vec<_> = self.iter().collect();
        segments.sort_by_key(|segment| (segment.offsets.start, segment.name.serial));
        segments
    }

    pub fn holding(&self, offset: Offset) -> Option<&Segment> {
        self.iter().filter(|segment| segment.offsets.contains(&offset)).max_by_key(|segment| segment.name.serial)
    }

    pub fn next_name(&mut self, base: Offset) -> SegmentName {
        self.next_serial += 1;
        SegmentName { base, serial: self.next_serial - 1, salt: random() as u32 }
    }

    /// Takes `mended` out of the damaged ranges.
    pub fn mend(&mut self, mended: &Range<Offset>) {
        self.damaged = without(&self.damaged, mended);
        self.history_has_gaps &= !self.damaged.is_empty();
    }

    /// Cuts the log at `end` and returns the segments that no longer count. None may be active.
    pub fn truncate(&mut self, end: Offset) -> Vec<Segment> {
        assert!(self.active.is_none() && end <= self.end);
        self.mend(&(end..self.end));
        (self.first, self.start, self.end) = (self.first.min(end), self.start.min(end), end);
        self.compaction.truncate(end);
        self.sealed.iter_mut().for_each(|segment| segment.offsets.end = segment.offsets.end.min(end));
        self.sealed.extract_if(.., |segment| segment.offsets.is_empty()).collect()
    }

    /// Raises the start, and returns the segments that lie wholly below it. Damage there no longer matters.
    pub fn raise_start(&mut self, start: Offset) -> Vec<Segment> {
        self.start = self.start.max(start.min(self.end));
        let is_below = |offsets: &Range<Offset>| offsets.end <= self.start && !offsets.is_empty();
        let mut removed: Vec<_> = self.sealed.extract_if(.., |segment| is_below(&segment.offsets)).collect();
        removed.extend(self.active.take_if(|(segment, _)| is_below(&segment.offsets)).map(|(segment, _)| segment));
        let gone =
            removed.iter().map(|segment| &segment.offsets).chain(self.damaged.iter().filter(|range| is_below(range)));
        self.first = gone.map(|range| range.end).fold(self.first, Offset::max);
        self.mend(&(Offset(0)..self.first));
        removed
    }
}
