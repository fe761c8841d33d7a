//! The Raft log: held in memory, and on disk as one file of numbered notes. The first holds the whole state and each
//! later one a change. Purging writes the file afresh.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use openraft::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use ringwake_log::{AtPath, Result, StorageError, note, retry_while_short};
use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_runtime::random_u128;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Types;

/// Reserved ahead, so that topics can still be deleted on a full disk.
const RESERVE_BYTES: u64 = 256 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    directory_id: Uuid,
    vote: Option<VoteOf<Types>>,
    purged: Option<LogIdOf<Types>>,
    entries: BTreeMap<u64, EntryOf<Types>>,
}

#[derive(Serialize, Deserialize)]
enum Change {
    Whole(State),
    Vote(VoteOf<Types>),
    Append(Vec<EntryOf<Types>>),
    TruncateFrom(u64),
}

impl State {
    fn apply(&mut self, change: Change) {
        match change {
            Change::Whole(state) => *self = state,
            Change::Vote(vote) => self.vote = Some(vote),
            Change::Append(entries) => {
                self.entries.extend(entries.into_iter().map(|entry| (entry.log_id.index, entry)))
            }
            Change::TruncateFrom(index) => drop(self.entries.split_off(&index)),
        }
    }
}

#[derive(Clone)]
pub struct Reader(Rc<RefCell<State>>);

pub struct LogStore {
    state: Reader,
    path: PathBuf,
    file: File,
    length: u64,
    reserved: u64,
    next_number: u64,
}

/// Repeats `attempt` while it fails for lack of space.
pub async fn outlast_shortage<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    retry_while_short(attempt, |error| tracing::warn!("the controller waits until this passes: {error}")).await
}

impl LogStore {
    pub async fn open(directory: &Path) -> Result<Self> {
        fs::create_directory(directory).await.at(directory)?;
        let (path, mut next_number) = (directory.join("log"), 0u64);
        let mut state = State { directory_id: Uuid::from_u128(random_u128()), ..State::default() };
        let bytes = note::read_file(&path).await?;
        let damaged =
            || StorageError::new(&path, "is damaged. Move its directory away to have this voter rejoin the others");
        for copy in note::intact_copies(bytes.as_deref().unwrap_or_default()) {
            let (number, change): (u64, Change) = note::decode(&path, copy)?;
            if number > next_number {
                return Err(damaged());
            } else if number == next_number {
                state.apply(change);
                next_number += 1;
            }
        }
        if bytes.is_some() && next_number == 0 {
            return Err(damaged());
        }
        // This also flushes whatever the last process wrote and never saw flushed.
        Self::write_afresh(Reader(Rc::new(state.into())), path).await
    }

    async fn write_afresh(state: Reader, path: PathBuf) -> Result<Self> {
        let blocks = note::encode(&(0u64, Change::Whole(state.0.borrow().clone())));
        outlast_shortage(async || note::replace(&path, blocks.clone()).await).await?;
        let file = outlast_shortage(async || File::open(&path, OpenMode::Existing).await.at(&path)).await?;
        let length = blocks.len() as u64;
        Ok(Self { state, path, file, length, reserved: length, next_number: 1 })
    }

    pub fn directory_id(&self) -> Uuid {
        self.state.0.borrow().directory_id
    }

    async fn write(&mut self, change: Change) -> io::Result<()> {
        let blocks = note::encode(&(self.next_number, &change));
        let end = self.length + blocks.len() as u64;
        if end + RESERVE_BYTES / 2 > self.reserved
            && self.file.allocate(self.length, end + RESERVE_BYTES - self.length).await.is_ok()
        {
            self.reserved = end + RESERVE_BYTES;
        } else if end > self.reserved {
            let allocate = async || self.file.allocate(self.length, end - self.length).await.at(&self.path);
            outlast_shortage(allocate).await.map_err(io::Error::other)?;
        }
        self.file.write_durably(self.length, vec![blocks]).await.at(&self.path).map_err(io::Error::other)?;
        (self.length, self.next_number) = (end, self.next_number + 1);
        self.state.0.borrow_mut().apply(change);
        Ok(())
    }
}

impl RaftLogReader<Types> for Reader {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        Ok(self.0.borrow().entries.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.borrow().vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Reader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.state.0.borrow();
        let last = state.entries.last_key_value().map(|(_, entry)| entry.log_id);
        Ok(LogState { last_purged_log_id: state.purged, last_log_id: last.or(state.purged) })
    }

    async fn get_log_reader(&mut self) -> Reader {
        self.state.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.write(Change::Vote(*vote)).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        self.write(Change::Append(entries.into_iter().collect())).await?;
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write(Change::TruncateFrom(last.map_or(0, |last| last.index + 1))).await
    }

    async fn purge(&mut self, through: LogIdOf<Types>) -> io::Result<()> {
        {
            let mut state = self.state.0.borrow_mut();
            (state.entries, state.purged) = (state.entries.split_off(&(through.index + 1)), Some(through));
        }
        *self = Self::write_afresh(self.state.clone(), self.path.clone()).await.map_err(io::Error::other)?;
        Ok(())
    }
}
