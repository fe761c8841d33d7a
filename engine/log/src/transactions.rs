//! What is stable in a log, and what was aborted. Aborted transactions go to files of their own a thousand at a
//! time, so that neither memory nor checkpoints grow with their number.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ringwake_replica::{Ended, Transactions};
use ringwake_runtime::random;
use ringwake_wire::batch::Entry;
use ringwake_wire::{Offset, ProducerId};

use crate::log::{Log, State};
use crate::store::Notice;
use crate::{ReadError, Result, note};

pub(crate) const ARCHIVE_PREFIX: &str = "aborted-";
const CACHED_ARCHIVES: usize = 32;
/// One pass of compaction takes in no more.
const ARCHIVES_PER_PASS: usize = 64;

pub(crate) fn archive_file(id: u64) -> String {
    format!("{ARCHIVE_PREFIX}{id:016x}")
}

pub(crate) fn archive_paths(directory: &Path, transactions: &Transactions) -> BTreeSet<PathBuf> {
    transactions.archives().iter().map(|archive| directory.join(archive_file(archive.id))).collect()
}

#[derive(Default)]
pub(crate) struct ArchiveCache(RefCell<VecDeque<(u64, Rc<Vec<Ended>>)>>);

/// Tells the batches of aborted transactions from others.
pub(crate) struct Aborted(BTreeMap<(ProducerId, Offset), Offset>);

impl Aborted {
    pub fn new(transactions: Vec<Ended>) -> Self {
        Self(transactions.iter().map(|ended| ((ended.producer.id, ended.marker), ended.first)).collect())
    }

    pub fn holds(&self, entry: &Entry) -> bool {
        let Some(producer) = entry.batch.transactional_writer() else { return false };
        let mut later = self.0.range((producer.id, entry.offset)..(producer.id, Offset(i64::MAX)));
        later.next().is_some_and(|(_, first)| *first <= entry.offset)
    }
}

impl State {
    /// A checkpoint is of the segments' end, so what lies past that must stay able to be undone.
    pub fn settle_transactions(&mut self) {
        let transactions = &mut self.history.transactions;
        transactions.settle(self.high_watermark.min(self.segments.end));
        // A repair may bring back records that another replica has not yet compacted away.
        let compacted = self.segments.compaction.compacted.min(self.segments.compaction.compacted_everywhere);
        transactions.forget_below(self.segments.start.max(compacted));
    }
}

impl Log {
    /// Every transaction that has records below is decided.
    pub fn last_stable(&self) -> Offset {
        let state = self.state.borrow();
        state.history.transactions.last_stable(state.high_watermark).max(state.start)
    }

    /// False after damage, until [`Log::replay_transactions`] has got past it.
    pub fn knows_transactions(&self) -> bool {
        self.history().transactions.known_to() >= self.end()
    }

    /// The aborted transactions that have records in a range, in the order of their markers.
    pub async fn aborted(&self, offsets: Range<Offset>) -> Result<Vec<Ended>, ReadError> {
        let (archives, in_memory, offsets) = {
            let transactions = &self.history().transactions;
            if transactions.known_to() < offsets.end {
                return Err(ReadError::Unavailable("its transactions are being read again".into()));
            }
            let offsets = offsets.start.max(transactions.forgotten_below())..offsets.end;
            let archives = transactions.archives().iter();
            let archives = archives.filter(|old| old.offsets.start < offsets.end && offsets.start < old.offsets.end);
            (Vec::from_iter(archives.map(|old| old.id)), Vec::from_iter(transactions.aborted(offsets.clone())), offsets)
        };
        let mut found = vec![];
        for id in archives {
            found.extend(self.read_archive(id).await?.iter().filter(|ended| ended.overlaps(&offsets)));
        }
        found.extend(in_memory);
        Ok(found)
    }

    /// As [`Log::read`], with the aborted transactions among the entries. The range must be stable.
    pub async fn read_stable(
        self: &Rc<Self>,
        offsets: Range<Offset>,
        max_bytes: usize,
    ) -> Result<(Vec<Entry>, Vec<Ended>), ReadError> {
        let forgotten_below = || self.history().transactions.forgotten_below().max(offsets.start);
        loop {
            let (before, entries) = (forgotten_below(), self.read(offsets.clone(), max_bytes).await?);
            let Some(last) = entries.last() else { return Ok((entries, vec![])) };
            // Otherwise the entries may be from before their aborted records were removed.
            if before == forgotten_below() {
                let aborted = self.aborted(offsets.start..last.end().min(offsets.end)).await?;
                return Ok((entries, aborted));
            }
        }
    }

    /// How far from `start` the aborted transactions fit in memory.
    pub(crate) fn aborted_reach(&self, start: Offset) -> Offset {
        let history = self.history();
        let mut later = history.transactions.archives().iter().filter(|archive| archive.offsets.end > start);
        later.nth(ARCHIVES_PER_PASS).map_or(Offset(i64::MAX), |archive| archive.offsets.end)
    }

    async fn read_archive(&self, id: u64) -> Result<Rc<Vec<Ended>>, ReadError> {
        let (cache, path) = (&self.store.archives.0, self.directory.join(archive_file(id)));
        if let Some((_, cached)) = cache.borrow().iter().find(|(cached, _)| *cached == id) {
            return Ok(cached.clone());
        }
        match note::read(&path).await {
            Ok(Some(aborted)) => {
                let (aborted, mut cache) = (Rc::new(aborted), cache.borrow_mut());
                cache.truncate(CACHED_ARCHIVES - 1);
                cache.push_front((id, Rc::clone(&aborted)));
                return Ok(aborted);
            }
            Err(error) if error.is_shortage() => {}
            _ if self.history().transactions.archives().iter().any(|archive| archive.id == id) => {
                tracing::error!("{} is lost, so the log is read again for its transactions", path.display());
                self.state.borrow_mut().history.transactions = Transactions::default();
                self.store.notices.push(Notice::Damaged(self.partition));
            }
            _ => {}
        }
        Err(ReadError::Unavailable(format!("{} cannot be read", path.display())))
    }

    /// The files count once a checkpoint lists them.
    pub(crate) async fn archive_aborted(&self) -> Result<()> {
        self.state.borrow_mut().settle_transactions();
        while let Some(aborted) = { self.history().transactions.to_archive(self.store.limits.aborted_per_archive()) } {
            let id = random();
            note::write(&self.directory.join(archive_file(id)), &aborted).await?;
            self.state.borrow_mut().history.transactions.archived(id, &aborted);
        }
        Ok(())
    }

    /// Reads on from where the transactions are known, as far as it can. It passes over damage that `is_hopeless`.
    pub async fn replay_transactions(self: &Rc<Self>, is_hopeless: impl Fn(&Range<Offset>) -> bool) {
        while !self.knows_transactions() {
            let (generation, from) = {
                let state = &mut *self.state.borrow_mut();
                state.history.transactions.skip_to(state.start);
                (state.generation, state.history.transactions.known_to())
            };
            let record = |entry: &Entry| {
                if self.check_unchanged(generation).is_err() {
                    return false;
                }
                let state = &mut *self.state.borrow_mut();
                state.history.transactions.record(entry);
                state.settle_transactions();
                state.history.transactions.known_to() >= entry.end()
            };
            match self.visit(from..self.end(), record).await.and_then(|()| self.check_unchanged(generation)) {
                Ok(()) => {}
                Err(ReadError::Damaged(range)) if is_hopeless(&range) => {
                    self.state.borrow_mut().history.transactions.skip_to(range.end)
                }
                Err(_) => return,
            }
        }
    }
}
