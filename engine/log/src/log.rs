//! One partition's log: its tail in memory, and how far each stage of durability has come.
//!
//! `segments.end <= durable_end <= claimed_end <= end`. Entries from `segments.end` on exist only in the tail and,
//! up to `durable_end`, in the journal.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use ringwake_replica::{Bounds, History};
use ringwake_runtime::sync::Budget;
use ringwake_runtime::{now, wall_clock_ms};
use ringwake_wire::batch::Entry;
use ringwake_wire::{LogEnd, Offset, PartitionId};

use crate::Survivors;
use crate::checkpoint::{Generation, Segments, StoredLog};
use crate::frame;
use crate::journal::{Mark, Position};
use crate::segment::Segment;
use crate::store::Store;
use crate::transactions::archive_paths;
use crate::writer::{Chores, OpenSegment};

pub struct Log {
    pub(crate) partition: PartitionId,
    pub(crate) directory: PathBuf,
    pub(crate) store: Rc<Store>,
    pub(crate) state: RefCell<State>,
    /// Held while the partition's files change.
    pub(crate) turn: Rc<Budget>,
    pub(crate) segment_bytes: Cell<u64>,
}

pub(crate) struct State {
    pub generation: Generation,
    pub segments: Segments,
    pub open: Option<OpenSegment>,
    pub history: History,
    pub tail: VecDeque<Entry>,
    /// It may be ahead of the segments' own.
    pub start: Offset,
    pub end: Offset,
    /// Everything below is on its way to the journal or to a segment, or is there.
    pub claimed_end: Offset,
    pub durable_end: Offset,
    pub high_watermark: Offset,
    pub checkpoint_end: Offset,
    /// The start, and how far the log is compacted, in the last checkpoint.
    pub checkpoint_bounds: (Offset, Offset),
    /// Segments that are no longer part of the log. Their files go once a checkpoint says so.
    pub doomed: Vec<Segment>,
    pub expiry_markers: Vec<PathBuf>,
    /// The files of aborted transactions that the last checkpoint lists.
    pub archives: BTreeSet<PathBuf>,
    pub repairs: u64,
    pub survivors: Rc<Survivors>,
    pub unclaimed_bytes: usize,
    pub unstored_bytes: usize,
    pub unchecked_bytes: u64,
    /// The rounds that hold entries not yet in a segment, with where those entries end.
    pub journalled: VecDeque<(Position, Offset)>,
    /// The last round that marked this log and the durable end that it gave, until a checkpoint says as much.
    pub marked: Option<(Position, Offset)>,
    /// The oldest position that this log needs, as the store knows it.
    pub pin: Option<Position>,
    pub chores: Chores,
    /// Whether the store's next round will look at this log.
    pub listed: bool,
    /// When it last changed, unless it has come to rest since.
    pub active_at: Option<Instant>,
    pub reshaping: bool,
    pub deleted: bool,
}

impl Log {
    pub(crate) fn new(store: Rc<Store>, StoredLog { directory, checkpoint }: StoredLog) -> Self {
        let end = checkpoint.segments.end;
        let state = State {
            start: checkpoint.segments.start,
            checkpoint_bounds: (checkpoint.segments.start, checkpoint.segments.compaction.compacted),
            doomed: vec![],
            expiry_markers: vec![],
            archives: archive_paths(&directory, &checkpoint.history.transactions),
            repairs: 0,
            survivors: Rc::default(),
            generation: checkpoint.generation,
            segments: checkpoint.segments,
            open: None,
            history: checkpoint.history,
            tail: VecDeque::new(),
            end,
            claimed_end: end,
            durable_end: end,
            high_watermark: checkpoint.high_watermark,
            checkpoint_end: end,
            unclaimed_bytes: 0,
            unstored_bytes: 0,
            unchecked_bytes: 0,
            journalled: VecDeque::new(),
            marked: None,
            pin: None,
            chores: Chores::default(),
            listed: false,
            active_at: None,
            reshaping: false,
            deleted: false,
        };
        let (partition, segment_bytes) = (checkpoint.partition, Cell::new(u64::MAX));
        Self { partition, directory, store, state: RefCell::new(state), turn: Budget::new(1), segment_bytes }
    }

    pub fn partition(&self) -> PartitionId {
        self.partition
    }

    /// Clients see nothing below.
    pub fn start(&self) -> Offset {
        self.state.borrow().start
    }

    /// The first offset that can be read. A batch begins there.
    pub fn first_stored(&self) -> Offset {
        self.state.borrow().segments.first
    }

    pub fn end(&self) -> Offset {
        self.state.borrow().end
    }

    pub fn log_end(&self) -> LogEnd {
        self.history().log_end(self.end())
    }

    /// Everything below is on stable storage.
    pub fn durable_end(&self) -> Offset {
        self.state.borrow().durable_end
    }

    pub fn high_watermark(&self) -> Offset {
        self.state.borrow().high_watermark
    }

    pub fn bounds(&self) -> Bounds {
        let state = self.state.borrow();
        Bounds {
            start: state.start,
            compacted: state.segments.compaction.compacted,
            compacted_everywhere: state.segments.compaction.compacted_everywhere,
            producers_forgotten_below: state.history.producers.forgotten_below(),
        }
    }

    /// The bounds with the start and the compaction that a crash cannot take back.
    pub fn durable_bounds(&self) -> Bounds {
        let (start, compacted) = self.state.borrow().checkpoint_bounds;
        Bounds { start, compacted, ..self.bounds() }
    }

    /// Takes over the leader's bounds, apart from how far it has compacted.
    pub fn adopt_bounds(self: &Rc<Self>, leader: &Bounds) {
        self.raise_start(leader.start);
        self.note_compacted_everywhere(leader.compacted_everywhere);
        self.state.borrow_mut().history.producers.note_forgotten_below(leader.producers_forgotten_below);
    }

    /// What the log takes on disk, or will once its tail is written out.
    pub fn size(&self) -> u64 {
        let state = self.state.borrow();
        state.segments.iter().map(|segment| segment.size).sum::<u64>() + state.unstored_bytes as u64
    }

    pub fn history(&self) -> Ref<'_, History> {
        Ref::map(self.state.borrow(), |state| &state.history)
    }

    /// The ranges known to be unreadable.
    pub fn damaged(&self) -> Vec<Range<Offset>> {
        self.state.borrow().segments.damaged.clone()
    }

    /// Whether damage hides batches that duplicate detection should know.
    pub fn history_has_gaps(&self) -> bool {
        self.state.borrow().segments.history_has_gaps
    }

    pub fn set_segment_bytes(&self, limit: u64) {
        self.segment_bytes.set(limit);
    }

    pub fn expire_producers(&self, cutoff_ms: i64) {
        self.state.borrow_mut().history.producers.expire(cutoff_ms);
    }

    pub fn keep_latest_producers(&self, count: usize) {
        self.state.borrow_mut().history.producers.keep_latest(count);
    }

    /// Adds an entry at the end. The store gives notice when it is durable.
    pub fn append(self: &Rc<Self>, entry: Entry) {
        {
            let state = &mut *self.state.borrow_mut();
            assert!(entry.offset == state.end && !state.reshaping && !state.deleted);
            assert!(entry.epoch >= state.history.log_end(state.end).epoch);
            let producers = state.history.producers.count();
            state.history.record(&entry, wall_clock_ms());
            if state.history.producers.count() > producers {
                self.store.note_new_producer();
            }
            state.end = entry.end();
            if entry.batch.is_control() {
                state.settle_transactions();
            }
            state.unclaimed_bytes += frame::size(&entry);
            state.unstored_bytes += frame::size(&entry);
            self.store.cache.borrow_mut().add(&entry);
            state.tail.push_back(entry);
        }
        self.list_for_round();
    }

    /// Remembers what is committed. It reaches the disk with a later round, and never causes a wait.
    pub fn raise_high_watermark(self: &Rc<Self>, high_watermark: Offset) {
        let high_watermark = high_watermark.min(self.end());
        if high_watermark > self.high_watermark() {
            self.state.borrow_mut().high_watermark = high_watermark;
            self.list_for_round();
        }
    }

    /// Waits until everything below `end` is durable or has been removed.
    pub async fn wait_durable(&self, end: Offset) {
        let settled = |state: &State| state.durable_end >= end.min(state.end) || state.deleted;
        self.store.progress.wait_until(|| settled(&self.state.borrow())).await;
    }

    pub(crate) fn list_for_round(self: &Rc<Self>) {
        let mut state = self.state.borrow_mut();
        if state.active_at.replace(now()).is_none() {
            self.store.note_active(self);
        }
        let newly_listed = !std::mem::replace(&mut state.listed, true);
        self.store.want_round(newly_listed.then(|| self.clone()), state.unclaimed_bytes > 0 && !state.chores.direct);
    }

    /// Gives a round this log's mark and its small pending run. A large run goes straight to the segment instead.
    pub(crate) fn claim(self: &Rc<Self>) -> Option<(Mark, Vec<Entry>)> {
        let mut state = self.state.borrow_mut();
        state.listed = false;
        if state.reshaping || state.deleted {
            return None;
        }
        let mark = Mark {
            partition: self.partition,
            generation: state.generation,
            durable_end: state.durable_end,
            high_watermark: state.high_watermark,
            epochs: state.history.epochs.starting_from(state.checkpoint_end).to_vec(),
        };
        let mut entries = vec![];
        if !self.go_direct_if_large(&mut state) {
            entries.extend(state.tail_from(state.claimed_end).cloned());
            (state.claimed_end, state.unclaimed_bytes) = (state.end, 0);
        }
        Some((mark, entries))
    }

    /// Whether what is pending waits for a write to the segment.
    pub(crate) fn go_direct_if_large(self: &Rc<Self>, state: &mut State) -> bool {
        if state.unclaimed_bytes >= self.store.limits.direct_bytes() && !state.chores.direct {
            state.chores.direct = true;
            self.start_chores(state);
        }
        state.chores.direct
    }

    /// The round at `position`, which held `mark` and the entries up to `end`, is durable.
    pub(crate) fn journalled(self: &Rc<Self>, position: Position, mark: &Mark, end: Option<Offset>) {
        {
            let state = &mut *self.state.borrow_mut();
            if state.generation != mark.generation || state.deleted {
                return;
            }
            state.marked = Some((position, mark.durable_end));
            state.journalled.extend(end.filter(|end| *end > state.segments.end).map(|end| (position, end)));
            if state.unstored_bytes - state.unclaimed_bytes >= self.store.limits.write_out_bytes() {
                state.chores.write_out = true;
                self.start_chores(state);
            }
            self.repin(state);
        }
        if let Some(end) = end {
            self.reach_durable(end);
        }
    }

    pub(crate) fn reach_durable(self: &Rc<Self>, end: Offset) {
        if end > self.durable_end() {
            self.state.borrow_mut().durable_end = end;
            self.store.note_durable(self.partition);
            self.list_for_round();
        }
    }

    pub(crate) fn repin(self: &Rc<Self>, state: &mut State) {
        let pin = state.journalled.front().or(state.marked.as_ref()).map(|(position, _)| *position);
        self.store.move_pin(self, std::mem::replace(&mut state.pin, pin), pin);
    }

    /// Drops the cached entries below `end` that are in a segment.
    pub(crate) fn evict(&self, end: Offset) {
        let state = &mut *self.state.borrow_mut();
        let count = state.tail.partition_point(|entry| entry.offset < end.min(state.segments.end));
        state.tail.drain(..count).for_each(|entry| self.store.cache.borrow_mut().remove(&entry));
        if state.tail.len() < state.tail.capacity() / 8 {
            state.tail.shrink_to_fit();
        }
    }

    /// Drops the cached entries from `end` on.
    pub(crate) fn cut_tail(&self, state: &mut State, end: Offset) {
        let kept = state.tail.partition_point(|entry| entry.offset < end);
        state.tail.drain(kept..).for_each(|entry| self.store.cache.borrow_mut().remove(&entry));
        if let Some(last) = state.tail.back_mut().filter(|last| last.end() > end) {
            let cache = &mut *self.store.cache.borrow_mut();
            cache.remove(last);
            *last = last.clone().clipped(last.offset..end);
            cache.add(last);
        }
        assert!(state.tail.back().is_none_or(|last| last.end() == end), "a log is cut between batches");
    }
}

impl State {
    pub fn tail_start(&self) -> Offset {
        self.tail.front().map_or(self.end, |entry| entry.offset)
    }

    /// The cached entries from the one that holds `offset`.
    pub fn tail_from(&self, offset: Offset) -> impl Iterator<Item = &Entry> {
        // Offsets are searched, since an entry's end is in its body, which may be out of the processor's cache.
        let after = self.tail.partition_point(|entry| entry.offset <= offset);
        self.tail.range(if offset >= self.end { after } else { after.saturating_sub(1) }..)
    }
}
