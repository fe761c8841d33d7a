//! Writing a log's tail out, and its checkpoints. One change to a partition's files runs at a time.

use std::path::PathBuf;
use std::rc::Rc;

use ringwake_runtime::fs::{File, OpenMode};
use ringwake_runtime::spawn;
use ringwake_wire::Offset;
use ringwake_wire::batch::Entry;

use crate::checkpoint::{self, Checkpoint};
use crate::log::{Log, State};
use crate::segment::{Index, Segment};
use crate::transactions::archive_paths;

use crate::{AtPath, Result, StorageError, frame, note};

/// Keeps a write's parts below the kernel's limit, and its gathering buffer small.
const MAX_WRITE_BYTES: usize = 4 << 20;
const MAX_PREALLOCATION_BYTES: u64 = 32 << 20;

/// What a log's background task has been asked to do.
#[derive(Default)]
pub(crate) struct Chores {
    running: bool,
    /// Write the whole tail. Until that is done nothing more is journalled, so durability has no gaps.
    pub direct: bool,
    /// Write what the journal already holds.
    pub write_out: bool,
    pub checkpoint: bool,
    /// Seal the active segment with that checkpoint.
    pub roll: bool,
    /// Let go of what lies below the start. It comes first, since the others may be waiting for its space.
    pub trim: bool,
    pub rest: bool,
}

pub(crate) struct OpenSegment {
    file: Rc<File>,
    allocated: u64,
    /// Written since the file was opened, which is also how much more is reserved at the next step.
    written: u64,
}

impl Log {
    pub(crate) fn start_chores(self: &Rc<Self>, state: &mut State) {
        if std::mem::replace(&mut state.chores.running, true) {
            return;
        }
        let log = self.clone();
        let chores = async move {
            while log.change_files(async || log.do_next_chore().await).await == Some(true) {}
            log.state.borrow_mut().chores.running = false;
            log.store.progress.notify();
        };
        spawn(chores).detach();
    }

    /// Asks for a chore and waits until `is_done`. False if the disk is full or the log is deleted first.
    pub(crate) async fn await_chore(
        self: &Rc<Self>,
        ask: impl Fn(&mut Chores),
        is_done: impl Fn(&State) -> bool,
    ) -> bool {
        let is_over =
            |state: &State| is_done(state) || state.deleted || !state.chores.running || self.store.is_short_of_space();
        // Twice, since the same chore may be under way already, with an earlier goal.
        for _ in 0..2 {
            if !is_done(&self.state.borrow()) {
                ask(&mut self.state.borrow_mut().chores);
                self.start_chores(&mut self.state.borrow_mut());
                self.store.progress.wait_until(|| is_over(&self.state.borrow())).await;
            }
        }
        is_done(&self.state.borrow())
    }

    /// Runs `change` in this log's turn. `None` if the log is deleted first.
    pub(crate) async fn change_files<T>(&self, change: impl AsyncFn() -> Result<T>) -> Option<T> {
        let _turn = self.turn.acquire(1).await;
        self.store.persist(async || if self.state.borrow().deleted { Ok(None) } else { change().await.map(Some) }).await
    }

    /// A chore stays asked for until it is done, so that it is taken up again after a shortage.
    async fn do_next_chore(self: &Rc<Self>) -> Result<bool> {
        let Chores { direct, write_out, checkpoint, roll, trim, rest, .. } = self.state.borrow().chores;
        let checkpoint_is_due = self.state.borrow().unchecked_bytes >= self.store.unchecked_bytes_per_log();
        if trim {
            self.trim().await?;
        } else if roll {
            self.seal_active().await?;
            self.write_checkpoint().await?;
            self.state.borrow_mut().chores.roll = false;
        } else if checkpoint || checkpoint_is_due {
            self.write_checkpoint().await?;
            self.state.borrow_mut().chores.checkpoint = false;
        } else if direct {
            self.write_out(self.end()).await?;
            let mut state = self.state.borrow_mut();
            state.chores.direct = false;
            self.go_direct_if_large(&mut state);
            drop(state);
            self.list_for_round();
        } else if write_out {
            self.write_out(self.durable_end()).await?;
            self.state.borrow_mut().chores.write_out = false;
        } else if rest {
            self.put_to_rest().await?;
            self.state.borrow_mut().chores.rest = false;
        }
        Ok(trim || roll || checkpoint || checkpoint_is_due || direct || write_out || rest)
    }

    /// Writes the tail up to `end` to segments.
    pub(crate) async fn write_out(self: &Rc<Self>, end: Offset) -> Result<()> {
        while self.state.borrow().segments.end < end {
            let file = self.open_active().await?;
            let (entries, name, position) = {
                let (state, mut bytes) = (self.state.borrow(), 0);
                let segment = &state.segments.active.as_ref().expect("opened above").0;
                let room = MAX_WRITE_BYTES.min(self.segment_bytes.get().saturating_sub(segment.size).max(1) as usize);
                let fits = |entry: &&Entry| {
                    let before = bytes;
                    bytes += frame::size(entry);
                    entry.offset < end && before < room
                };
                let entries: Vec<_> = state.tail_from(state.segments.end).take_while(fits).cloned().collect();
                (entries, segment.name, segment.size)
            };
            let path = name.log_path(&self.directory);
            let mut blocks = frame::lay_out(&entries, name.salt, &self.store.copied);
            self.reserve(&file, position + blocks.length).await.at(&path)?;
            let written = self.store.flush(file.write_durably(position, std::mem::take(&mut blocks.parts))).await;
            // Some of the blocks may be there, so this write is never tried again, whatever the cause.
            written.map_err(|error| StorageError::new(&path, format!("a write failed: {error}")))?;
            self.stored(&entries, &blocks);
        }
        Ok(())
    }

    fn stored(self: &Rc<Self>, entries: &[Entry], blocks: &frame::Blocks) {
        let end = entries.last().expect("a write holds an entry").end();
        let bytes = entries.iter().map(frame::size).sum();
        {
            let state = &mut *self.state.borrow_mut();
            let (segment, index) = state.segments.active.as_mut().expect("it was written to");
            segment.record_write(index, blocks, entries);
            state.open.as_mut().expect("it was written to").written += blocks.length;
            let unclaimed = entries.iter().filter(|entry| entry.offset >= state.claimed_end);
            state.unclaimed_bytes -= unclaimed.map(frame::size).sum::<usize>();
            state.unstored_bytes -= bytes;
            state.unchecked_bytes += blocks.length;
            (state.segments.end, state.claimed_end) = (end, state.claimed_end.max(end));
            state.journalled.retain(|(_, journalled_end)| *journalled_end > end);
            self.repin(state);
        }
        self.reach_durable(end);
        self.store.note_stored(self, end, bytes);
    }

    /// The segment to append to: a new one if the last is full or sealed.
    async fn open_active(&self) -> Result<Rc<File>> {
        let active = self.state.borrow().segments.active.as_ref().map(|(segment, _)| segment.clone());
        let open = self.state.borrow().open.as_ref().map(|open| open.file.clone());
        let (file, allocated) = match (active.filter(|segment| segment.size < self.segment_bytes.get()), open) {
            (Some(_), Some(file)) => return Ok(file),
            (Some(segment), None) => {
                let path = segment.name.log_path(&self.directory);
                (File::open(&path, OpenMode::Create).await.at(&path)?, segment.size)
            }
            (None, _) => {
                self.seal_active().await?;
                let base = self.state.borrow().segments.end;
                let name = self.state.borrow_mut().segments.next_name(base);
                let file = name.create(&self.directory).await?;
                self.state.borrow_mut().segments.active = Some((Segment::empty(name, base), Index::default()));
                (file, 0)
            }
        };
        let file = Rc::new(file);
        self.state.borrow_mut().open = Some(OpenSegment { file: file.clone(), allocated, written: 0 });
        Ok(file)
    }

    async fn reserve(&self, file: &File, needed: u64) -> std::io::Result<()> {
        let (allocated, written) =
            self.state.borrow().open.as_ref().map_or((0, 0), |open| (open.allocated, open.written));
        if needed <= allocated {
            return Ok(());
        }
        let mut reserved = needed + written.min(MAX_PREALLOCATION_BYTES);
        if file.allocate(allocated, reserved - allocated).await.is_err() {
            reserved = needed;
            file.allocate(allocated, needed - allocated).await?;
        }
        self.state.borrow_mut().open.as_mut().expect("the file is open").allocated = reserved;
        Ok(())
    }

    pub(crate) async fn seal_active(&self) -> Result<()> {
        let Some((segment, index)) = self.state.borrow().segments.active.clone() else { return Ok(()) };
        self.state.borrow_mut().open = None;
        segment.seal(&self.directory, &index).await?;
        let segments = &mut self.state.borrow_mut().segments;
        segments.active = None;
        segments.sealed.push(segment);
        Ok(())
    }

    pub(crate) async fn write_checkpoint(self: &Rc<Self>) -> Result<()> {
        self.archive_aborted().await?;
        let checkpoint = {
            let state = self.state.borrow();
            let (segments, mut history) = (state.segments.clone(), state.history.clone());
            history.truncate(segments.end);
            let high_watermark = state.high_watermark.min(segments.end);
            Checkpoint { partition: self.partition, generation: state.generation, segments, high_watermark, history }
        };
        note::write(&checkpoint::path(&self.directory), &checkpoint).await?;
        let state = &mut *self.state.borrow_mut();
        (state.checkpoint_end, state.unchecked_bytes) = (checkpoint.segments.end, 0);
        state.marked.take_if(|(_, durable_end)| *durable_end <= checkpoint.segments.end);
        self.repin(state);
        let bounds = (checkpoint.segments.start, checkpoint.segments.compaction.compacted);
        if std::mem::replace(&mut state.checkpoint_bounds, bounds) != bounds {
            self.store.note_durable(self.partition);
        }
        let before =
            std::mem::replace(&mut state.archives, archive_paths(&self.directory, &checkpoint.history.transactions));
        let spent = before.difference(&state.archives).cloned().chain(state.expiry_markers.drain(..)).collect();
        self.remove_files(std::mem::take(&mut state.doomed), spent);
        Ok(())
    }

    /// Freeing a large file takes long, so it is done beside the log's writes. What is left is removed at start-up.
    pub(crate) fn remove_files(&self, segments: Vec<Segment>, others: Vec<PathBuf>) {
        let paths = segments.iter().flat_map(|segment| segment.name.paths(&self.directory)).chain(others);
        let paths: Vec<_> = paths.collect();
        if !paths.is_empty() {
            spawn(self.store.clone().free(paths)).detach();
        }
    }

    /// Leaves the log needing no journal, cache, spare space or open file.
    async fn put_to_rest(self: &Rc<Self>) -> Result<()> {
        self.write_out(self.durable_end()).await?;
        let open = self.state.borrow_mut().open.take();
        let active = self.state.borrow().segments.active.as_ref().map(|(segment, _)| segment.clone());
        if let Some((open, segment)) = open.zip(active) {
            open.file.set_length(segment.size).await.at(&segment.name.log_path(&self.directory))?;
        }
        self.write_checkpoint().await?;
        self.evict(self.end());
        Ok(())
    }

    /// Makes everything durable and leaves nothing for recovery to do. Returns once the log may be abandoned.
    pub async fn settle(self: &Rc<Self>) {
        self.wait_durable(self.end()).await;
        let is_settled = |state: &State| state.active_at.is_none() && !state.chores.running && !state.reshaping;
        if !is_settled(&self.state.borrow()) {
            self.change_files(async || self.put_to_rest().await).await;
        }
    }
}
