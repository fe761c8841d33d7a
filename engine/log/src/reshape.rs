//! Changes to a log other than growth: truncation, starting afresh, passing or repairing damage, and deletion.

use std::rc::Rc;

use ringwake_replica::{EpochStart, History};
use ringwake_runtime::{fs, random, wall_clock_ms};
use ringwake_wire::Offset;
use ringwake_wire::batch::Entry;

use crate::checkpoint::Segments;
use crate::log::Log;
use crate::segment::Segment;
use crate::store::Notice;
use crate::{AtPath, Result, frame};

pub(crate) const DELETED_EXTENSION: &str = "deleted";

impl Log {
    /// Runs a change that moves the log's end and ends with a checkpoint, after which the journal holds nothing of use.
    async fn reshape(self: &Rc<Self>, change: impl AsyncFn() -> Result<()>) {
        self.state.borrow_mut().reshaping = true;
        self.change_files(change).await;
        let state = &mut *self.state.borrow_mut();
        (state.reshaping, state.marked, state.durable_end) = (false, None, state.end);
        state.journalled.clear();
        self.repin(state);
    }

    /// Removes everything from `end` on, durably. Nothing may be appended until it returns, and it must not be
    /// cancelled.
    pub async fn truncate(self: &Rc<Self>, end: Offset) {
        let generation = random();
        let truncate = async || {
            {
                let state = &mut *self.state.borrow_mut();
                assert!(end <= state.end);
                self.cut_tail(state, end);
                state.history.truncate(end);
                state.survivors = Rc::default();
                (state.generation, state.end, state.claimed_end) = (generation, end, end);
                (state.start, state.durable_end) = (state.start.min(end), state.durable_end.min(end));
                state.high_watermark = state.high_watermark.min(end);
                state.unclaimed_bytes = 0;
                state.unstored_bytes = state.tail_from(state.segments.end).map(frame::size).sum();
            }
            // The new generation voids the journal's entries, so those that stay must be in a segment first.
            self.write_out(end).await?;
            self.seal_active().await?;
            let removed = self.state.borrow_mut().segments.truncate(end);
            self.state.borrow_mut().doomed.extend(removed);
            self.write_checkpoint().await
        };
        self.reshape(truncate).await;
    }

    /// Drops the whole log and goes on from `first`, with the leader's history up to there. The same terms apply as
    /// for [`Log::truncate`].
    pub async fn start_afresh(self: &Rc<Self>, first: Offset, history: &History) {
        let generation = random();
        let start_afresh = async || {
            {
                let state = &mut *self.state.borrow_mut();
                self.cut_tail(state, Offset(0));
                state.survivors = Rc::default();
                state.doomed.extend(state.segments.iter().cloned());
                let next_serial = state.segments.next_serial;
                state.segments = Segments { next_serial, first, start: first, end: first, ..Segments::default() };
                (state.generation, state.history, state.open) = (generation, history.clone(), None);
                state.history.transactions.start_at(first);
                (state.start, state.high_watermark, state.claimed_end, state.end) = (first, first, first, first);
                (state.durable_end, state.unclaimed_bytes, state.unstored_bytes) = (state.durable_end.min(first), 0, 0);
            }
            self.write_checkpoint().await
        };
        self.reshape(start_afresh).await;
    }

    /// Extends the log to `end` with records that no replica can read, so that what follows them can be appended.
    /// `epochs` are theirs. The same terms apply as for [`Log::truncate`].
    pub async fn skip_damaged(self: &Rc<Self>, end: Offset, epochs: &[EpochStart]) {
        let start = self.end();
        let skip = async || {
            self.write_out(start).await?;
            self.seal_active().await?;
            self.evict(start);
            {
                let state = &mut *self.state.borrow_mut();
                state.segments.mend(&(start..end));
                state.segments.damaged.push(start..end);
                (state.segments.end, state.segments.history_has_gaps) = (end, true);
                (state.end, state.claimed_end) = (end, end);
                epochs.iter().for_each(|epoch| state.history.epochs.record(*epoch));
            }
            self.write_checkpoint().await
        };
        self.reshape(skip).await;
        self.store.notices.push(Notice::Damaged(self.partition));
    }

    /// Stores another replica's copy of damaged entries. False, with nothing changed, unless they are consecutive
    /// and are the ones that this log held.
    pub async fn repair(self: &Rc<Self>, entries: &[Entry]) -> bool {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return false };
        let repair = async || {
            let belongs = |entry: &Entry| {
                self.history().epochs.epoch_at(entry.offset) == entry.epoch
                    && self.state.borrow().segments.compaction.admits(entry)
            };
            let consecutive = entries.windows(2).all(|pair| pair[0].end() == pair[1].offset);
            if !consecutive
                || !entries.iter().all(belongs)
                || first.offset < self.first_stored()
                || last.end() > self.state.borrow().segments.end
            {
                return Ok(false);
            }
            let name = self.state.borrow_mut().segments.next_name(first.offset);
            let segment = Segment::write_whole(name, &self.directory, entries).await?;
            {
                let state = &mut *self.state.borrow_mut();
                if state.segments.history_has_gaps {
                    entries.iter().for_each(|entry| state.history.record(entry, wall_clock_ms()));
                }
                entries.iter().for_each(|entry| state.history.transactions.note_repaired(entry));
                state.segments.mend(&segment.offsets);
                state.segments.compaction.rewind(first.offset);
                state.repairs += 1;
                state.segments.sealed.push(segment);
            }
            self.write_checkpoint().await.map(|()| true)
        };
        self.change_files(repair).await == Some(true)
    }

    /// Removes the partition's directory and frees its space.
    pub async fn delete(self: &Rc<Self>) {
        self.state.borrow_mut().deleted = true;
        let _turn = self.turn.acquire(1).await;
        {
            let state = &mut *self.state.borrow_mut();
            self.cut_tail(state, Offset(0));
            (state.open, state.marked) = (None, None);
            state.journalled.clear();
            self.repin(state);
        }
        self.store.progress.notify();
        // Renamed first, so that a crash never leaves part of a log looking like a whole one.
        let (doomed, parent) = (self.directory.with_added_extension(DELETED_EXTENSION), &self.store.partitions);
        self.store.persist(async || fs::rename(&self.directory, &doomed).await.at(&self.directory)).await;
        self.store.persist(async || fs::sync_directory(parent).await.at(parent)).await;
        self.store.clone().free(vec![doomed]).await;
    }
}
