//! A shard's storage: commit rounds for all its logs, the journal's free space, and the memory that tails may hold.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use ringwake_runtime::buffer::Counter;
use ringwake_runtime::fs::{self, OpenMode};
use ringwake_runtime::sync::{Budget, Event, OnDrop, Queue};
use ringwake_runtime::{Timings, now, random, sleep, spawn, timeout};
use ringwake_wire::batch::Entry;
use ringwake_wire::{Offset, PartitionId};

use crate::cache::CacheUse;
use crate::checkpoint::{self, Checkpoint, StoredLog};
use crate::journal::{JournalFile, Position};
use crate::log::Log;
use crate::reader::ColdCache;
use crate::transactions::ArchiveCache;
use crate::{AtPath, Result, StorageError, frame, note, retry_while_short};

/// How long marks wait for a round with records to ride along in.
const MARK_DELAY: Duration = Duration::from_millis(50);
const REST_AFTER: Duration = Duration::from_secs(10);
const WRITING_FOR: Duration = Duration::from_millis(500);
const TIDY_INTERVAL: Duration = Duration::from_secs(1);
const CONCURRENT_FILE_CHANGES: usize = 64;
/// Space is freed gently for this long after it could have been, so freeing never falls further behind.
const LEISURE_TO_FREE: Duration = Duration::from_secs(30);
/// How many logs at a time are asked to let go of the journal's oldest rounds.
const RELIEVED_AT_ONCE: usize = 32;
const PRODUCERS_PER_NOTICE: usize = 1024;
/// A bound on a mark's size apart from its epochs.
const MARK_BYTES: usize = 80;
/// Leaves room for the topic id and the partition within a file name's 255 bytes.
pub(crate) const MAX_NAME_IN_PATH: usize = 170;

#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreLimits {
    pub journal_bytes: u64,
    pub cache_bytes: usize,
}

impl StoreLimits {
    /// A pending run of this size skips the journal, so that heavy traffic is written once.
    pub(crate) fn direct_bytes(&self) -> usize {
        (self.journal_bytes as usize / 16).min(64 << 10)
    }

    /// Journalled entries go to their segment once they add up to this.
    pub(crate) fn write_out_bytes(&self) -> usize {
        self.direct_bytes() * 8
    }

    pub(crate) fn aborted_per_archive(&self) -> usize {
        (self.journal_bytes as usize >> 15).min(1024)
    }

    /// A round takes no more logs once it is this large.
    fn round_bytes(&self) -> usize {
        (self.journal_bytes as usize / 16).min(2 << 20)
    }
}

#[derive(Debug)]
pub enum Notice {
    /// The log's durable end has moved.
    Durable(PartitionId),
    Damaged(PartitionId),
    /// Writes have begun to wait for disk space or for file descriptors.
    ShortOfSpace,
    /// The logs have come to know many more producers.
    MoreProducers,
    /// The disk failed. Nothing more becomes durable, and the broker must stop.
    Failed(StorageError),
}

pub struct Store {
    pub notices: Queue<Notice>,
    pub(crate) limits: StoreLimits,
    pub(crate) partitions: PathBuf,
    pub(crate) copied: Counter,
    pub(crate) cache: RefCell<CacheUse>,
    pub(crate) cold: ColdCache,
    pub(crate) archives: ArchiveCache,
    /// Notified when anything becomes durable.
    pub(crate) progress: Event,
    /// The logs that have something for the next round, and whether any of it is records.
    listed: RefCell<VecDeque<Rc<Log>>>,
    round_is_urgent: Cell<bool>,
    work: Event,
    head: Cell<Position>,
    /// The oldest round that each log still needs.
    pins: RefCell<BTreeMap<(Position, PartitionId), Rc<Log>>>,
    /// Cached runs that are in segments, oldest first: the log, the run's end and its size.
    evictable: RefCell<VecDeque<(Weak<Log>, Offset, usize)>>,
    evictable_bytes: Cell<usize>,
    /// The logs that are not at rest.
    active: RefCell<Vec<Rc<Log>>>,
    pub(crate) untidy: Event,
    file_changes: Rc<Budget>,
    /// Held while space is freed, which the disk does at the cost of its writes.
    removals: Rc<Budget>,
    /// When each disk operation in flight began.
    in_flight: RefCell<BTreeMap<u64, Instant>>,
    operations_begun: Cell<u64>,
    shortages: Cell<usize>,
    new_producers: Cell<usize>,
    flush_times: RefCell<Timings>,
    flushed_at: Cell<Option<Instant>>,
}

impl Store {
    /// Starts the shard's commit rounds, which run until its thread ends.
    pub fn start(partitions: &Path, journal: JournalFile, cache_bytes: usize, copied: Counter) -> Rc<Self> {
        let store = Rc::new(Self {
            notices: Queue::default(),
            limits: StoreLimits { journal_bytes: journal.size, cache_bytes },
            partitions: partitions.to_owned(),
            copied,
            cache: RefCell::default(),
            cold: ColdCache::new(cache_bytes / 2),
            archives: ArchiveCache::default(),
            progress: Event::default(),
            listed: RefCell::default(),
            round_is_urgent: Cell::new(false),
            work: Event::default(),
            head: Cell::new(0),
            pins: RefCell::default(),
            evictable: RefCell::default(),
            evictable_bytes: Cell::new(0),
            active: RefCell::default(),
            untidy: Event::default(),
            file_changes: Budget::new(CONCURRENT_FILE_CHANGES),
            removals: Budget::new(1),
            in_flight: RefCell::default(),
            operations_begun: Cell::new(0),
            shortages: Cell::new(0),
            new_producers: Cell::new(0),
            flush_times: RefCell::default(),
            flushed_at: Cell::new(None),
        });
        spawn(store.clone().run_rounds(journal)).detach();
        spawn(store.clone().tidy()).detach();
        store
    }

    pub fn adopt(self: &Rc<Self>, stored: StoredLog) -> Rc<Log> {
        Rc::new(Log::new(self.clone(), stored))
    }

    /// Creates an empty log durably. `topic` must be a valid topic name.
    pub async fn create(self: &Rc<Self>, partition: PartitionId, topic: &str) -> Rc<Log> {
        let name = &topic[..topic.len().min(MAX_NAME_IN_PATH)];
        let directory = self.partitions.join(format!("{name}-{}.{}", partition.index, partition.topic.0.simple()));
        let (segments, high_watermark, history) = Default::default();
        let checkpoint = Checkpoint { partition, generation: random(), segments, high_watermark, history };
        let create = async || {
            fs::create_directory(&directory).await.at(&directory)?;
            note::write(&checkpoint::path(&directory), &checkpoint).await
        };
        self.persist(create).await;
        self.adopt(StoredLog { directory, checkpoint })
    }

    /// Whether writes are waiting for disk space or for file descriptors.
    pub fn is_short_of_space(&self) -> bool {
        self.shortages.get() > 0
    }

    pub fn flush_times(&self) -> Timings {
        *self.flush_times.borrow()
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.flushed_at.get().is_some_and(|flushed_at| now() < flushed_at + WRITING_FOR)
    }

    /// Runs a write of records, and notes how long it took.
    pub(crate) async fn flush<T>(&self, write: impl Future<Output = T>) -> T {
        let (began, output) = (now(), write.await);
        self.flush_times.borrow_mut().record(now() - began);
        self.flushed_at.set(Some(began));
        output
    }

    /// When the oldest disk operation in flight began.
    pub fn busy_since(&self) -> Option<Instant> {
        self.in_flight.borrow().first_key_value().map(|(_, began)| *began)
    }

    /// Changes files, waiting out any shortage. On another error it reports the failure and never returns.
    pub(crate) async fn persist<T>(&self, change: impl AsyncFn() -> Result<T>) -> T {
        let mut waited = false;
        let attempt = async || {
            let _slot = self.file_changes.acquire(1).await;
            self.timed(change()).await
        };
        let on_shortage = |error: &StorageError| {
            waited = true;
            if self.shortages.replace(self.shortages.get() + 1) == 0 {
                tracing::warn!("writes are refused until this passes: {error}");
                self.notices.push(Notice::ShortOfSpace);
                self.progress.notify();
            }
        };
        match retry_while_short(attempt, on_shortage).await {
            Ok(value) => {
                self.shortages.update(|count| count - usize::from(waited));
                value
            }
            Err(error) => self.fail(error).await,
        }
    }

    /// Removes files or directories. That may take long on a healthy disk, so it does not count as a stall.
    pub(crate) async fn free(self: Rc<Self>, paths: Vec<PathBuf>) {
        let deadline = now() + LEISURE_TO_FREE;
        let is_urgent = self.is_short_of_space() || paths.is_empty();
        let turn = if is_urgent { None } else { Some(self.removals.acquire(1).await) };
        for path in paths {
            let leisure = turn.as_ref().map_or(Duration::ZERO, |_| deadline.saturating_duration_since(now()));
            if let Err(error) = fs::free(&path, leisure).await.at(&path) {
                tracing::warn!("left for the next start to remove: {error}");
            }
        }
    }

    pub(crate) async fn fail<T>(&self, error: StorageError) -> T {
        self.notices.push(Notice::Failed(error));
        std::future::pending().await
    }

    /// Runs an operation where [`Store::busy_since`] sees it. It must not be cancelled.
    pub(crate) async fn timed<T>(&self, operation: impl Future<Output = T>) -> T {
        let id = self.operations_begun.replace(self.operations_begun.get() + 1);
        self.in_flight.borrow_mut().insert(id, now());
        let output = operation.await;
        self.in_flight.borrow_mut().remove(&id);
        output
    }

    /// Bounds what recovery reads, however many logs there are, without checkpointing any of them too often.
    pub(crate) fn unchecked_bytes_per_log(&self) -> u64 {
        let journal = self.limits.journal_bytes;
        (journal * 4 / self.active.borrow().len().max(1) as u64).clamp(journal / 32, journal)
    }

    pub(crate) fn want_round(&self, newly_listed: Option<Rc<Log>>, urgent: bool) {
        let mut listed = self.listed.borrow_mut();
        if listed.is_empty() || (urgent && !self.round_is_urgent.get()) {
            self.work.notify();
        }
        listed.extend(newly_listed);
        self.round_is_urgent.update(|was| was || urgent);
    }

    pub(crate) fn note_active(&self, log: &Rc<Log>) {
        self.active.borrow_mut().push(log.clone());
        self.untidy.notify();
    }

    pub(crate) fn note_durable(&self, partition: PartitionId) {
        self.notices.push(Notice::Durable(partition));
        self.progress.notify();
    }

    pub(crate) fn note_new_producer(&self) {
        self.new_producers.update(|count| (count + 1) % PRODUCERS_PER_NOTICE);
        if self.new_producers.get() == 0 {
            self.notices.push(Notice::MoreProducers);
        }
    }

    pub(crate) fn note_stored(&self, log: &Rc<Log>, end: Offset, bytes: usize) {
        self.evictable.borrow_mut().push_back((Rc::downgrade(log), end, bytes));
        self.evictable_bytes.update(|total| total + bytes);
        self.evict();
    }

    pub(crate) fn move_pin(&self, log: &Rc<Log>, from: Option<Position>, to: Option<Position>) {
        if from != to {
            let mut pins = self.pins.borrow_mut();
            from.and_then(|from| pins.remove(&(from, log.partition)));
            pins.extend(to.map(|to| ((to, log.partition), log.clone())));
            self.progress.notify();
        }
    }

    async fn run_rounds(self: Rc<Self>, journal: JournalFile) {
        // Logs and their store refer to each other.
        let _let_go = OnDrop(|| drop((self.listed.take(), self.pins.take(), self.active.take())));
        let file = self.persist(async || journal.open(OpenMode::Existing).await).await;
        loop {
            self.work.wait_until(|| !self.listed.borrow().is_empty()).await;
            timeout(MARK_DELAY, self.work.wait_until(|| self.round_is_urgent.take() && self.has_small_runs())).await;
            self.progress.wait_until(|| self.make_room()).await;
            let (mut logs, mut round, mut bytes) = (vec![], vec![], 0);
            while bytes < self.limits.round_bytes()
                && let Some(log) = { self.listed.borrow_mut().pop_front() }
            {
                let Some((mark, entries)) = log.claim() else { continue };
                bytes += MARK_BYTES + size_of_val(&mark.epochs[..]) + entries.iter().map(frame::size).sum::<usize>();
                self.copied.add(entries.iter().map(|entry| entry.batch.body().len()).sum());
                logs.push(log);
                round.push((mark, entries));
            }
            self.round_is_urgent.set(!self.listed.borrow().is_empty());
            let (position, blocks) = journal.encode(self.head.get(), &round);
            self.head.set(position + blocks.len() as u64);
            assert!(self.journal_used() <= journal.size, "a round would overwrite one that is still needed");
            let write = file.write_durably(position % journal.size, vec![blocks]);
            if let Err(error) = self.timed(self.flush(write)).await.at(&journal.path) {
                return self.fail(error).await;
            }
            for (log, (mark, entries)) in logs.iter().zip(round) {
                log.journalled(position, &mark, entries.last().map(Entry::end));
            }
        }
    }

    /// Sends the large pending runs to their segments, and tells whether any records are left for a round. Marks
    /// alone are worth a flush only now and then.
    fn has_small_runs(&self) -> bool {
        let mut any = false;
        for log in self.listed.borrow().iter() {
            let state = &mut *log.state.borrow_mut();
            any |= !log.go_direct_if_large(state) && state.unclaimed_bytes > 0;
        }
        any
    }

    fn journal_used(&self) -> u64 {
        self.pins.borrow().first_key_value().map_or(0, |((oldest, _), _)| self.head.get() - oldest)
    }

    /// Frees the journal's oldest rounds and the memory behind them a few logs at a time, long before either runs
    /// out. Returns whether a round may go ahead.
    fn make_room(&self) -> bool {
        self.evict();
        let StoreLimits { journal_bytes, cache_bytes } = self.limits;
        let cached = self.cache.borrow().bytes();
        let short_of_memory = cached > cache_bytes / 4 * 3 && self.evictable_bytes.get() < cache_bytes / 4;
        let mut relieved = 0;
        for ((position, _), log) in self.pins.borrow().iter() {
            let state = &mut *log.state.borrow_mut();
            let is_old = self.head.get() - position > journal_bytes / 2;
            if relieved == RELIEVED_AT_ONCE || (!is_old && !short_of_memory) {
                break;
            } else if !state.journalled.is_empty() {
                state.chores.write_out = true;
            } else if is_old {
                state.chores.checkpoint = true;
            } else {
                continue;
            }
            log.start_chores(state);
            relieved += 1;
        }
        // What is left holds the largest round twice, which allows for skipping to the ring's start.
        self.journal_used() <= journal_bytes / 8 * 5 && (relieved == 0 || cached <= cache_bytes * 2)
    }

    fn evict(&self) {
        while self.cache.borrow().bytes() > self.limits.cache_bytes
            && let Some((log, end, bytes)) = { self.evictable.borrow_mut().pop_front() }
        {
            self.evictable_bytes.update(|total| total - bytes);
            log.upgrade().inspect(|log| log.evict(end));
        }
    }

    /// Puts idle logs to rest and frees idle caches. It sleeps when there are none.
    async fn tidy(self: Rc<Self>) {
        let all_tidy = || self.active.borrow().is_empty() && self.evictable.borrow().is_empty() && self.cold.is_empty();
        loop {
            self.untidy.wait_until(|| !all_tidy()).await;
            sleep(TIDY_INTERVAL).await;
            self.cold.drop_unused();
            self.active.borrow_mut().retain(|log| {
                let state = &mut *log.state.borrow_mut();
                if state.active_at.take_if(|active_at| *active_at + REST_AFTER <= now()).is_some() {
                    state.chores.rest = true;
                    log.start_chores(state);
                }
                state.active_at.is_some() && !state.deleted
            });
            let mut evictable = self.evictable.borrow_mut();
            evictable.retain(|(log, end, _)| log.upgrade().is_some_and(|log| log.state.borrow().tail_start() < *end));
            self.evictable_bytes.set(evictable.iter().map(|(_, _, bytes)| bytes).sum());
        }
    }
}
