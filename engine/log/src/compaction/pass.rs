//! One pass of compaction.

use std::ops::Range;
use std::rc::Rc;

use ringwake_runtime::{wall_clock_ms, yield_now};
use ringwake_wire::batch::{Batch, Entry};
use ringwake_wire::compression::Codec;
use ringwake_wire::records::Record;
use ringwake_wire::{Epoch, Offset, Refusal};

use super::keys::LastOffsets;
use super::survivors::Survivors;
use crate::checkpoint::Generation;
use crate::log::Log;
use crate::segment::{Draft, READ_CHUNK_BYTES, Segment, SegmentName};
use crate::transactions::Aborted;
use crate::{ReadError, StorageError};

/// What was kept is written each time this much has been read, since it holds on to the buffers that it came in.
const READ_BYTES_PER_WRITE: usize = 4 << 20;
const MAX_FILLER_SPAN: i64 = 1 << 30;

#[derive(Debug, thiserror::Error)]
pub enum PutOff {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Write(#[from] StorageError),
    #[error(transparent)]
    Batch(#[from] Refusal),
}

struct Pass<'a> {
    log: &'a Rc<Log>,
    generation: Generation,
    repairs: u64,
    last_offsets: LastOffsets,
    /// The offsets whose keys were noted.
    dirty: Range<Offset>,
    aborted: Aborted,
    survivors: Survivors,
    purge_below: Offset,
    new_tombstones: Option<Range<Offset>>,
    /// Segments that were begun and that the log does not list.
    drafts: Vec<SegmentName>,
}

pub async fn run(log: &Rc<Log>, target: Offset, purge_below: Offset, key_bytes: usize) -> Result<(), PutOff> {
    let (generation, compacted) = (log.state.borrow().generation, log.bounds().compacted);
    let dirty = compacted..target.min(log.aborted_reach(compacted));
    let (last_offsets, repairs) = (LastOffsets::new(key_bytes), log.state.borrow().repairs);
    let mut pass = Pass {
        aborted: Aborted::new(log.aborted(dirty.clone()).await?),
        log,
        generation,
        repairs,
        last_offsets,
        dirty,
        survivors: Survivors::default(),
        purge_below,
        new_tombstones: None,
        drafts: vec![],
    };
    let outcome = pass.run().await;
    log.store.clone().free(pass.drafts.iter().flat_map(|name| name.paths(&log.directory)).collect()).await;
    match outcome {
        Err(PutOff::Write(error)) if !error.is_shortage() && !log.state.borrow().deleted => log.store.fail(error).await,
        outcome => outcome,
    }
}

impl Pass<'_> {
    async fn run(&mut self) -> Result<(), PutOff> {
        self.note_keys().await?;
        let mut done = Offset(0);
        while let Some((offsets, written_ms)) = self.next_group(done) {
            // What lies past the dirty range is only copied. It is kept apart, so that it still counts as waiting.
            let (mut segments, mut from) = (vec![], offsets.start);
            for until in [self.dirty.end.min(offsets.end), offsets.end] {
                if from < until {
                    let segment = Segment { written_ms, ..self.rewrite(from..until, offsets.end).await? };
                    from = segment.offsets.end;
                    segments.push(segment);
                }
            }
            self.swap(&offsets, segments).await?;
            done = offsets.end;
        }
        self.check_unchanged()?;
        let new_tombstones = self.new_tombstones.take().map(|offsets| (offsets, wall_clock_ms()));
        self.log.state.borrow_mut().segments.compaction.end_pass(self.dirty.end, self.purge_below, new_tombstones);
        if self.log.survivors().offsets().end < self.dirty.end {
            self.log.note_survivors(std::mem::take(&mut self.survivors));
        }
        self.log.change_files(async || self.log.write_checkpoint().await).await.ok_or(ReadError::Changed.into())
    }

    fn check_unchanged(&self) -> Result<(), ReadError> {
        self.log.check_unchanged(self.generation)?;
        if self.log.state.borrow().repairs == self.repairs { Ok(()) } else { Err(ReadError::Changed) }
    }

    /// Stops short, and ends the dirty range there, if the keys do not fit.
    async fn note_keys(&mut self) -> Result<(), PutOff> {
        let Self { log, dirty, aborted, last_offsets, survivors, .. } = self;
        *survivors = Survivors::within(dirty.clone());
        let (offsets, mut unreadable) = (dirty.clone(), None);
        let note = |entry: &Entry| {
            if entry.batch.is_control() || log.history().producers.remembers(entry) {
                survivors.note(entry.offset.max(dirty.start));
            }
            if entry.batch.is_control() || aborted.holds(entry) {
                return entry.end() < dirty.end;
            }
            let walked = entry.batch.for_each_record(|record, _| {
                let offset = entry.offset + record.offset_delta;
                if dirty.contains(&offset) && record.key.is_some_and(|key| !last_offsets.insert(key, offset)) {
                    dirty.end = offset;
                }
            });
            unreadable = walked.err();
            unreadable.is_none() && entry.end() < dirty.end
        };
        // The leader's pass has found where each key's last record lies. Where a tombstone may have gone from its log,
        // this one may need its own to remove an older value.
        let known = Some(log.survivors()).filter(|known| {
            known.offsets().end == offsets.end && known.offsets().start >= log.bounds().compacted_everywhere
        });
        log.visit_some(offsets, |offset| known.as_ref().map_or(offset, |known| known.next_from(offset)), note).await?;
        survivors.end_at(dirty.end);
        // The keys of these were not looked at.
        survivors.note_all(dirty.start..log.start());
        for offsets in last_offsets.offsets() {
            offsets.for_each(|offset| survivors.note(offset));
            yield_now().await;
        }
        unreadable.map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// The offsets of the next segments to rewrite as one, with when they were written.
    fn next_group(&self, done: Offset) -> Option<(Range<Offset>, (i64, i64))> {
        let segments = &self.log.state.borrow().segments;
        let start = done.max(segments.first);
        let (mut end, mut size, mut written_ms) = (start, 0, (i64::MAX, i64::MIN));
        for segment in segments.by_offset().into_iter().filter(|segment| segment.offsets.end > start) {
            let overlaps = segment.offsets.start < end;
            let fits = size == 0 || size + segment.size <= self.log.segment_bytes.get();
            if (size == 0 || !overlaps) && (end >= self.dirty.end || !fits) {
                break;
            }
            (end, size) = (end.max(segment.offsets.end), size + segment.size);
            written_ms = (written_ms.0.min(segment.written_ms.0), written_ms.1.max(segment.written_ms.1));
        }
        (end > start).then_some((start..end, written_ms))
    }

    /// Writes a segment of what is left of the batches that begin in `offsets`. None reaches past `group_end`.
    async fn rewrite(&mut self, offsets: Range<Offset>, group_end: Offset) -> Result<Segment, PutOff> {
        let (log, mut next) = (self.log, offsets.start);
        let name = log.state.borrow_mut().segments.next_name(offsets.start);
        self.drafts.push(name);
        let (mut draft, mut kept, mut read_bytes) = (Draft::create(name, &log.directory).await?, Kept::default(), 0);
        while next < offsets.end {
            // The last batch is always read, since it may reach past the end. So is all that lies past the dirty range.
            let wanted =
                if next < self.dirty.end { self.survivors.next_from(next).min(offsets.end + -1) } else { next };
            let entries = log.read(wanted..group_end, READ_CHUNK_BYTES as usize).await?;
            self.check_unchanged()?;
            let unread = next..entries.first().ok_or(ReadError::Changed)?.offset;
            log.history().epochs.split(unread).into_iter().for_each(|(epoch, offsets)| kept.skip(epoch, offsets));
            for entry in entries.into_iter().take_while(|entry| entry.offset < offsets.end) {
                let is_compressed = entry.batch.codec() != Some(Codec::None);
                (next, read_bytes) = (entry.end(), read_bytes + entry.batch.size());
                let batch = self.thinned(&entry)?;
                match batch.record_count() > 0 || log.history().producers.remembers(&entry) {
                    true => kept.push(Entry { batch, ..entry }),
                    false => kept.skip(entry.epoch, entry.offset..entry.end()),
                }
                if is_compressed {
                    yield_now().await;
                }
            }
            if read_bytes >= READ_BYTES_PER_WRITE {
                draft.write(&std::mem::take(&mut kept.entries)).await?;
                read_bytes = 0;
            }
            yield_now().await;
        }
        kept.close_gap();
        draft.write(&kept.entries).await?;
        Ok(draft.finish().await?)
    }

    /// What stays of a committed transaction no longer belongs to it, so its marker can go as a tombstone does.
    fn thinned(&mut self, entry: &Entry) -> Result<Batch, Refusal> {
        if entry.offset >= self.dirty.end {
            Ok(entry.batch.clone())
        } else if entry.batch.is_control() {
            Ok(if self.keeps_tombstone(entry.offset) { entry.batch.clone() } else { Batch::filler(1) })
        } else {
            let is_aborted = self.aborted.holds(entry);
            Ok(entry.batch.retain(|record| !is_aborted && self.keeps(entry.offset, record))?.settled())
        }
    }

    fn keeps(&mut self, base: Offset, record: &Record<'_>) -> bool {
        let offset = base + record.offset_delta;
        let is_last = |key| self.last_offsets.get(key).is_none_or(|last| last <= offset);
        offset >= self.dirty.end
            || (record.key.is_some_and(is_last) && (record.value.is_some() || self.keeps_tombstone(offset)))
    }

    fn keeps_tombstone(&mut self, offset: Offset) -> bool {
        if offset >= self.dirty.start {
            self.new_tombstones.get_or_insert(offset..offset).end = offset + 1;
        }
        offset >= self.purge_below
    }

    /// Puts the new segments in the place of all that held these offsets.
    async fn swap(&mut self, offsets: &Range<Offset>, new: Vec<Segment>) -> Result<(), PutOff> {
        let log = self.log;
        {
            let _turn = log.turn.acquire(1).await;
            self.check_unchanged()?;
            let state = &mut *log.state.borrow_mut();
            let is_replaced = |old: &mut Segment| old.offsets.end > offsets.start && old.offsets.end <= offsets.end;
            state.doomed.extend(state.segments.sealed.extract_if(.., is_replaced));
            state.segments.sealed.extend(new);
            state.segments.mend(offsets);
            // Retention may have passed them meanwhile.
            state.doomed.extend(state.segments.raise_start(Offset(0)));
            self.drafts.clear();
        }
        log.evict(offsets.end);
        log.store.cold.forget(self.generation);
        log.change_files(async || log.write_checkpoint().await).await.ok_or(ReadError::Changed.into())
    }
}

/// The entries that stay, with one filler for each run of an epoch's offsets that has none left.
#[derive(Default)]
struct Kept {
    entries: Vec<Entry>,
    gap: Option<(Epoch, Range<Offset>)>,
}

impl Kept {
    fn push(&mut self, entry: Entry) {
        self.close_gap();
        self.entries.push(entry);
    }

    fn skip(&mut self, epoch: Epoch, offsets: Range<Offset>) {
        if self.gap.as_ref().is_some_and(|(other, _)| *other != epoch) {
            self.close_gap();
        }
        self.gap.get_or_insert((epoch, offsets.clone())).1.end = offsets.end;
    }

    fn close_gap(&mut self) {
        let Some((epoch, gap)) = self.gap.take() else { return };
        self.entries.extend((gap.start.0..gap.end.0).step_by(MAX_FILLER_SPAN as usize).map(|offset| Entry {
            offset: Offset(offset),
            epoch,
            batch: Batch::filler((gap.end.0 - offset).min(MAX_FILLER_SPAN) as i32),
        }));
    }
}
