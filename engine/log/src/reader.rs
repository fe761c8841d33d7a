//! Reading a log: from its tail in memory, or from segments in large chunks with read-ahead. Chunks have a cache of
//! their own, so an old reader never displaces the tails. Every frame from disk is checked before it is served.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use ringwake_runtime::fs::{File, OpenMode};
use ringwake_runtime::sync::{Budget, Event};
use ringwake_runtime::{spawn, yield_now};
use ringwake_wire::Offset;
use ringwake_wire::batch::Entry;
use ringwake_wire::compression::Codec;

use crate::checkpoint::Generation;
use crate::log::Log;
use crate::segment::{Index, IndexPoint, READ_CHUNK_BYTES, Segment, SegmentName};
use crate::store::Notice;
use crate::{frame, note};

const CONCURRENT_READS: usize = 16;
const CACHED_INDEXES: usize = 32;
const UNREADABLE_SECTOR: Option<i32> = Some(5);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("offsets {} to {} are damaged on disk", .0.start, .0.end + -1)]
    Damaged(Range<Offset>),
    #[error("the log was truncated, repaired or deleted meanwhile")]
    Changed,
    #[error("retention has removed these offsets")]
    Expired,
    #[error("the log cannot be read just now: {0}")]
    Unavailable(String),
}

struct Chunk {
    /// Generations are random, so this tells logs apart too.
    generation: Generation,
    from: Offset,
    entries: OnceCell<Result<Vec<Entry>, ReadError>>,
    loaded: Event,
    used: Cell<bool>,
}

impl Chunk {
    fn serves(&self, generation: Generation, offset: Offset) -> bool {
        let covers =
            |entries: &Vec<Entry>| entries.last().is_some_and(|last| (self.from..last.end()).contains(&offset));
        self.generation == generation
            && self.entries.get().map_or(self.from == offset, |loaded| loaded.as_ref().is_ok_and(covers))
    }
}

pub(crate) struct ColdCache {
    chunks: RefCell<VecDeque<Rc<Chunk>>>,
    max_chunks: usize,
    indexes: RefCell<VecDeque<(SegmentName, Index)>>,
    reads: Rc<Budget>,
}

impl ColdCache {
    pub fn new(bytes: usize) -> Self {
        let max_chunks = (bytes / READ_CHUNK_BYTES as usize).max(2);
        Self {
            chunks: RefCell::default(),
            max_chunks,
            indexes: RefCell::default(),
            reads: Budget::new(CONCURRENT_READS),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.borrow().is_empty()
    }

    /// Drops one log's chunks, which compaction has outdated.
    pub fn forget(&self, generation: Generation) {
        self.chunks.borrow_mut().retain(|chunk| chunk.generation != generation);
    }

    /// Drops the chunks that nobody has read since the last call.
    pub fn drop_unused(&self) {
        self.chunks.borrow_mut().retain(|chunk| chunk.used.replace(false));
    }
}

/// The entries that begin below the range's end and fit in `max_bytes`, and always the first.
fn take<'a>(entries: impl Iterator<Item = &'a Entry>, offsets: Range<Offset>, max_bytes: usize) -> Vec<Entry> {
    let mut bytes = 0;
    let fits = |entry: &&Entry| {
        let is_first = bytes == 0;
        bytes += entry.batch.size();
        entry.offset < offsets.end && (is_first || bytes <= max_bytes)
    };
    let mut taken: Vec<_> = entries.take_while(fits).cloned().collect();
    for place in [0, taken.len().saturating_sub(1)] {
        if let Some(entry) =
            taken.get_mut(place).filter(|entry| entry.offset < offsets.start || entry.end() > offsets.end)
        {
            *entry = entry.clone().clipped(offsets.clone());
        }
    }
    taken
}

impl Log {
    /// Like [`Log::read`], if no disk is needed.
    pub fn read_cached(&self, offsets: Range<Offset>, max_bytes: usize) -> Option<Vec<Entry>> {
        let state = self.state.borrow();
        let is_cached = offsets.is_empty() || offsets.start >= state.tail_start();
        is_cached
            .then(|| take(state.tail_from(offsets.start).filter(|_| !offsets.is_empty()), offsets.clone(), max_bytes))
    }

    /// Consecutive entries from the one that holds the range's start: at least one if there is any, and no more than
    /// fit in `max_bytes`.
    pub async fn read(self: &Rc<Self>, offsets: Range<Offset>, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        if let Some(entries) = self.read_cached(offsets.clone(), max_bytes) {
            return Ok(entries);
        }
        let chunk = self.chunk_at(offsets.start);
        let entries = chunk.loaded.wait_for(|| chunk.entries.get()).await.as_ref().map_err(Clone::clone)?;
        self.check_unchanged(chunk.generation)?;
        let first = entries.partition_point(|entry| entry.offset <= offsets.start) - 1;
        let taken = take(entries[first..].iter(), offsets.clone(), max_bytes);
        if first + taken.len() == entries.len() {
            self.store.cold.chunks.borrow_mut().retain(|cached| !Rc::ptr_eq(cached, &chunk));
        }
        let chunk_end = entries.last().expect("a chunk holds an entry").end();
        // With more readers than chunks, what is read ahead would be gone before its turn.
        let has_room = self.store.cold.chunks.borrow().len() < self.store.cold.max_chunks;
        if has_room && chunk_end < offsets.end.min(self.state.borrow().tail_start()) {
            self.chunk_at(chunk_end);
        }
        Ok(taken)
    }

    /// Checks the segments' next stretch from `offset`, reporting any damage. Returns where it ended and its size,
    /// or `None` at the end.
    pub async fn scrub(self: &Rc<Self>, offset: Offset) -> Option<(Offset, usize)> {
        let offset = offset.max(self.start());
        if offset >= self.state.borrow().segments.end {
            return None;
        }
        match self.load(offset).await {
            Ok(entries) => Some((entries.last()?.end(), entries.iter().map(frame::size).sum())),
            Err(ReadError::Damaged(range)) => Some((range.end, 0)),
            Err(_) => None,
        }
    }

    /// Shows `visit` each entry in the range until it returns false, apart from those below the start.
    pub async fn visit(
        self: &Rc<Self>,
        offsets: Range<Offset>,
        visit: impl FnMut(&Entry) -> bool,
    ) -> Result<(), ReadError> {
        self.visit_some(offsets, |offset| offset, visit).await
    }

    /// The same, but it may pass over what lies between an offset and the `next_wanted` from there.
    pub(crate) async fn visit_some(
        self: &Rc<Self>,
        offsets: Range<Offset>,
        next_wanted: impl Fn(Offset) -> Offset,
        mut visit: impl FnMut(&Entry) -> bool,
    ) -> Result<(), ReadError> {
        let mut next = next_wanted(offsets.start);
        while next.max(self.start()) < offsets.end {
            let entries = match self.read(next.max(self.start())..offsets.end, READ_CHUNK_BYTES as usize).await {
                Err(ReadError::Expired) => continue,
                read => read?,
            };
            next = next_wanted(entries.last().ok_or(ReadError::Changed)?.end());
            for (place, entry) in entries.iter().enumerate() {
                // Looking inside a batch may mean decompressing it, and the shard has other work.
                if place == 0 || entry.batch.codec() != Some(Codec::None) {
                    yield_now().await;
                }
                if !visit(entry) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn check_unchanged(&self, generation: Generation) -> Result<(), ReadError> {
        let state = self.state.borrow();
        if state.generation != generation || state.deleted || state.reshaping {
            Err(ReadError::Changed)
        } else {
            Ok(())
        }
    }

    /// The chunk that holds `offset`, which starts to load if need be.
    fn chunk_at(self: &Rc<Self>, offset: Offset) -> Rc<Chunk> {
        let (generation, cold) = (self.state.borrow().generation, &self.store.cold);
        let mut chunks = cold.chunks.borrow_mut();
        if let Some(chunk) = chunks.iter().find(|chunk| chunk.serves(generation, offset)) {
            chunk.used.set(true);
            return chunk.clone();
        }
        let (entries, loaded) = Default::default();
        let chunk = Rc::new(Chunk { generation, from: offset, entries, loaded, used: Cell::new(true) });
        if chunks.len() >= cold.max_chunks {
            chunks.pop_front();
        }
        chunks.push_back(chunk.clone());
        self.store.untidy.notify();
        let (log, loading) = (self.clone(), chunk.clone());
        let load = async move {
            let _set_once = loading.entries.set(log.load(offset).await);
            loading.loaded.notify();
        };
        spawn(load).detach();
        chunk
    }

    /// Reads consecutive entries from disk, starting with the one that holds `offset`.
    async fn load(&self, offset: Offset) -> Result<Vec<Entry>, ReadError> {
        // A flush waits behind every read that the disk has been given, so they go one at a time while there are writes.
        let _slot = self.store.cold.reads.acquire(if self.store.is_writing() { CONCURRENT_READS } else { 1 }).await;
        let (segment, mut outcome) = loop {
            let (generation, segment) = {
                let state = self.state.borrow();
                if offset < state.segments.first {
                    return Err(ReadError::Expired);
                } else if let Some(known) = state.segments.damaged.iter().find(|range| range.contains(&offset)) {
                    return Err(ReadError::Damaged(known.clone()));
                }
                (state.generation, state.segments.holding(offset).ok_or(ReadError::Changed)?.clone())
            };
            let outcome = self.store.timed(self.load_from(&segment, offset)).await;
            self.check_unchanged(generation)?;
            // Otherwise it was repaired, compacted or removed during the read.
            if self.state.borrow().segments.holding(offset).is_some_and(|current| current.name == segment.name) {
                break (segment, outcome);
            }
        };
        if let Err(ReadError::Damaged(range)) = &mut outcome {
            let segments = &mut self.state.borrow_mut().segments;
            range.start = range.start.max(segments.first);
            if Range::is_empty(range) {
                return Err(ReadError::Expired);
            } else if !segments.damaged.contains(range) {
                let damage = ReadError::Damaged(range.clone());
                tracing::error!("{}: {damage}", segment.name.log_path(&self.directory).display());
                segments.damaged.push(range.clone());
                self.store.notices.push(Notice::Damaged(self.partition));
            }
        }
        outcome
    }

    async fn load_from(&self, segment: &Segment, offset: Offset) -> Result<Vec<Entry>, ReadError> {
        let bounds = |index: &Index| {
            let start = index.last_where(segment, |point| point.offset <= offset);
            (start, index.first_past(segment, |point| point.position < start.position + READ_CHUNK_BYTES))
        };
        let (start, (end, end_position)) = self.with_index(segment, bounds).await?;
        let read = async {
            let file = File::open(&segment.name.log_path(&self.directory), OpenMode::Existing).await?;
            file.read_at(start.position, (end_position - start.position) as usize).await
        };
        let bytes = read.await.map_err(|error| classify(&error, start.offset..end))?;
        let (mut entries, mut gap) = (Vec::<Entry>::new(), start.offset..end);
        for (_, entry) in frame::scan(&bytes, segment.name.salt).frames {
            let expected = entries.last().map(Entry::end);
            if entry.end() <= offset {
                gap.start = gap.start.max(entry.end());
            } else if entry.offset < end && expected.map_or(entry.offset <= offset, |next| entry.offset == next) {
                entries.push(entry.clipped(segment.offsets.clone()));
            } else {
                gap.end = gap.end.min(entry.offset);
                break;
            }
        }
        if entries.is_empty() { Err(ReadError::Damaged(gap)) } else { Ok(entries) }
    }

    pub(crate) async fn index_point(
        &self,
        segment: &Segment,
        is_before: impl Fn(&IndexPoint) -> bool,
    ) -> Result<IndexPoint, ReadError> {
        self.with_index(segment, |index| index.last_where(segment, is_before)).await
    }

    async fn with_index<T>(&self, segment: &Segment, look: impl FnOnce(&Index) -> T) -> Result<T, ReadError> {
        if let Some((_, index)) =
            self.state.borrow().segments.active.as_ref().filter(|(active, _)| active.name == segment.name)
        {
            return Ok(look(index));
        } else if !segment.needs_index() {
            return Ok(look(&Index::default()));
        }
        let indexes = &self.store.cold.indexes;
        if let Some((_, index)) = indexes.borrow().iter().find(|(name, _)| *name == segment.name) {
            return Ok(look(index));
        }
        let index = match note::read(&segment.name.index_path(&self.directory)).await {
            Ok(Some(index)) => index,
            _ => self.rebuild_index(segment).await.map_err(|error| classify(&error, segment.offsets.clone()))?,
        };
        let (output, mut indexes) = (look(&index), indexes.borrow_mut());
        indexes.truncate(CACHED_INDEXES - 1);
        indexes.push_front((segment.name, index));
        Ok(output)
    }

    async fn rebuild_index(&self, segment: &Segment) -> io::Result<Index> {
        let file = File::open(&segment.name.log_path(&self.directory), OpenMode::Existing).await?;
        let (mut rebuilt, mut index) = (Segment::empty(segment.name, segment.offsets.start), Index::default());
        segment.name.scan(&file, 0, |position, entry| rebuilt.record(&mut index, position, &entry)).await?;
        Ok(index)
    }
}

pub(crate) fn classify(error: &io::Error, offsets: Range<Offset>) -> ReadError {
    if error.kind() == ErrorKind::NotFound || error.raw_os_error() == UNREADABLE_SECTOR {
        ReadError::Damaged(offsets)
    } else {
        ReadError::Unavailable(error.to_string())
    }
}
