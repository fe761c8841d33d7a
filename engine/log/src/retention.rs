//! Letting go of a log's oldest records. Raising the start hides them at once; their segments go soon after.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_runtime::wall_clock_ms;
use ringwake_wire::Offset;

use crate::checkpoint::Generation;
use crate::log::{Log, State};
use crate::{AtPath, Result};

pub(crate) const MARKER_PREFIX: &str = "expired-";

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub ms: Option<i64>,
    pub bytes: Option<u64>,
}

/// An empty file whose name gives a log's start, for when there is no room for a checkpoint.
fn marker_path(directory: &Path, generation: Generation, start: Offset) -> PathBuf {
    directory.join(format!("{MARKER_PREFIX}{generation}-{start}"))
}

pub(crate) fn parse_marker(file_name: &str) -> Option<(Generation, Offset)> {
    let (generation, start) = file_name.strip_prefix(MARKER_PREFIX)?.split_once('-')?;
    Some((generation.parse().ok()?, Offset(start.parse().ok()?)))
}

impl Log {
    /// Puts what is durable into segments, where its age and size count, and seals the active one if it was begun
    /// `roll_after_ms` ago.
    pub async fn write_out_and_roll(self: &Rc<Self>, roll_after_ms: i64) {
        let end = self.durable_end();
        self.await_chore(|chores| chores.write_out = true, |state| state.segments.end >= end).await;
        let begun_ms = self.state.borrow().segments.active.as_ref().map(|(segment, _)| segment.written_ms.0);
        if begun_ms.is_some_and(|begun_ms| wall_clock_ms() - begun_ms >= roll_after_ms) {
            self.seal_below(end).await;
        }
    }

    /// Has everything below `end` in sealed segments that a checkpoint lists. False if that cannot be done now.
    pub(crate) async fn seal_below(self: &Rc<Self>, end: Offset) -> bool {
        let is_sealed =
            |state: &State| state.segments.active.as_ref().is_none_or(|(segment, _)| segment.offsets.start >= end);
        self.await_chore(|chores| chores.write_out = true, |state| state.segments.end >= end).await
            && self.await_chore(|chores| chores.roll = true, is_sealed).await
            && self.await_chore(|chores| chores.checkpoint = true, |state| state.checkpoint_end >= end).await
    }

    /// Where the log starts once the segments that `retention` allows to go are gone.
    pub fn retained_from(&self, retention: Retention) -> Offset {
        let (mut size, state) = (self.size(), self.state.borrow());
        let mut start = state.start;
        for segment in state.segments.by_offset() {
            let too_old = retention.ms.is_some_and(|limit| wall_clock_ms().saturating_sub(segment.newest_ms()) > limit);
            let too_much = retention.bytes.is_some_and(|limit| size - segment.size >= limit);
            if segment.offsets.end > state.high_watermark
                || !(too_old || too_much || segment.offsets.end <= state.start)
            {
                // A repaired range may lie within a segment that goes.
                return start.min(segment.offsets.start).max(state.start);
            }
            (start, size) = (start.max(segment.offsets.end), size - segment.size);
        }
        start
    }

    /// Hides the records below `start`, but none that is uncommitted. The store gives notice when that is durable.
    pub fn raise_start(self: &Rc<Self>, start: Offset) {
        let state = &mut *self.state.borrow_mut();
        let start = start.min(state.high_watermark).max(state.start);
        if start > state.start || state.segments.damaged.iter().any(|range| range.end <= start) {
            (state.start, state.chores.trim) = (start, true);
            self.start_chores(state);
        }
    }

    pub(crate) async fn trim(self: &Rc<Self>) -> Result<()> {
        let start = self.start();
        if self.store.is_short_of_space() {
            self.free_without_checkpoint(start).await?;
        }
        self.write_out(start).await?;
        self.doom_below(start);
        self.write_checkpoint().await?;
        self.state.borrow_mut().chores.trim = self.start() > start;
        Ok(())
    }

    fn doom_below(&self, start: Offset) {
        {
            let state = &mut *self.state.borrow_mut();
            state.doomed.extend(state.segments.raise_start(start));
            state.open.take_if(|_| state.segments.active.is_none());
        }
        self.evict(self.first_stored());
    }

    /// A checkpoint needs space. Segments that the last one covers can go without it, since recovery never reads them.
    async fn free_without_checkpoint(&self, start: Offset) -> Result<()> {
        self.doom_below(start);
        let (generation, covered) = (self.state.borrow().generation, start.min(self.state.borrow().checkpoint_end));
        if self.state.borrow().doomed.iter().any(|segment| segment.offsets.end <= covered) {
            let marker = marker_path(&self.directory, generation, covered);
            File::open(&marker, OpenMode::Create).await.at(&marker)?;
            fs::sync_directory(&self.directory).await.at(&self.directory)?;
            let state = &mut *self.state.borrow_mut();
            state.expiry_markers.push(marker);
            self.remove_files(state.doomed.extract_if(.., |segment| segment.offsets.end <= covered).collect(), vec![]);
        }
        Ok(())
    }
}
