//! A shard's journal: one pre-written file, used as a ring, that makes small appends to any number of partitions
//! durable with one flush. Each commit round writes whole blocks: a header that lists its marks, then their frames.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use ringwake_replica::EpochStart;
use ringwake_runtime::buffer::{self, BLOCK};
use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_runtime::random;
use ringwake_wire::batch::Entry;
use ringwake_wire::{Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Generation;
use crate::directory::wait_for_lock;
use crate::{AtPath, Result, StorageError, frame};

const EXTENSION: &str = "journal";
const HEADER_BYTES: usize = 24;
const ZEROS_PER_WRITE: usize = 256 << 10;
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

/// A place in the journal. It keeps growing as the ring goes round.
pub type Position = u64;

/// What a round says about one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub partition: PartitionId,
    pub generation: Generation,
    /// What was durable before this round. Anything missing below it is damage, not a torn write.
    pub durable_end: Offset,
    pub high_watermark: Offset,
    /// The epochs that began since the partition's checkpoint, in case their records turn out damaged.
    pub epochs: Vec<EpochStart>,
}

/// A mark with the entries that the round holds for its partition.
pub type Record = (Mark, Vec<Entry>);

/// A record as it was read back.
pub struct Found {
    pub mark: Mark,
    pub entries: Vec<Entry>,
    /// Whether every frame that the round lists for it is intact.
    pub is_whole: bool,
}

/// A journal that is ready for use. Its id is in its name and in every round, and is new at each start, so that
/// nothing from an earlier use is taken for a round.
#[derive(Clone, Debug)]
pub struct JournalFile {
    pub(crate) path: PathBuf,
    id: u64,
    pub(crate) size: u64,
}

impl JournalFile {
    pub(crate) async fn open(&self, mode: OpenMode) -> Result<File> {
        let file = File::open(&self.path, mode).await.at(&self.path)?;
        // A killed process keeps this lock until its last write has landed.
        match wait_for_lock(&file, LOCK_PATIENCE).await.at(&self.path)? {
            true => Ok(file),
            false => Err(StorageError::new(&self.path, "another process is still writing to it")),
        }
    }

    /// Encodes a round for the ring's `head`, and gives the position that it takes: rounds do not wrap.
    pub(crate) fn encode(&self, head: Position, round: &[Record]) -> (Position, Bytes) {
        let frame_bytes = |entries: &[Entry]| entries.iter().map(frame::size).sum::<usize>();
        let marks: Vec<_> = round.iter().map(|(mark, entries)| (mark, frame_bytes(entries))).collect();
        let listing = postcard::to_stdvec(&marks).expect("marks serialise");
        let length = (HEADER_BYTES + listing.len() + marks.iter().map(|(_, bytes)| bytes).sum::<usize>())
            .next_multiple_of(BLOCK);
        let position =
            if head % self.size + length as u64 > self.size { head.next_multiple_of(self.size) } else { head };
        let mut blocks = buffer::aligned(length);
        blocks.put_u64_le(self.id);
        blocks.put_u64_le(position);
        blocks.put_u32_le(listing.len() as u32);
        blocks.put_u32_le(crc32c::crc32c_append(crc32c::crc32c(&blocks), &listing));
        blocks.put_slice(&listing);
        round
            .iter()
            .flat_map(|(_, entries)| entries)
            .for_each(|entry| frame::put(&mut blocks, self.salt(position), entry));
        buffer::pad_to_block(&mut blocks);
        (position, blocks.freeze())
    }

    /// Differs from round to round, so that a torn round never shows frames of the one that it overwrote.
    fn salt(&self, position: Position) -> frame::Salt {
        (self.id ^ (position / BLOCK as u64)) as u32
    }

    fn decode(&self, bytes: Bytes) -> Option<(Position, Vec<Found>)> {
        let mut rest = bytes.clone();
        let (id, position) = (rest.try_get_u64_le().ok()?, rest.try_get_u64_le().ok()?);
        let (length, checksum) = (rest.try_get_u32_le().ok()? as usize, rest.try_get_u32_le().ok()?);
        let listing = (id == self.id && length <= rest.len()).then(|| rest.split_to(length))?;
        if crc32c::crc32c_append(crc32c::crc32c(&bytes[..HEADER_BYTES - 4]), &listing) != checksum {
            return None;
        }
        let with_entries = |(mark, length): (Mark, usize)| {
            let frames = frame::scan(&rest.split_to(length.min(rest.len())), self.salt(position)).frames;
            let entries: Vec<_> = frames.into_iter().map(|(_, entry)| entry).collect();
            Found { mark, is_whole: entries.iter().map(frame::size).sum::<usize>() == length, entries }
        };
        Some((position, postcard::from_bytes::<Vec<_>>(&listing).ok()?.into_iter().map(with_entries).collect()))
    }
}

/// Each partition's records, oldest first within each journal.
pub(crate) type Journalled = BTreeMap<PartitionId, Vec<Found>>;

/// The journals that an earlier run left, and what their intact rounds hold.
pub(crate) async fn read_all(directory: &Path, mode: OpenMode) -> Result<(Vec<JournalFile>, Journalled)> {
    let (mut journals, mut records) = (vec![], Journalled::new());
    for name in fs::list(directory).await.at(directory)? {
        let path = directory.join(&name);
        let id = name.split_once('.').filter(|(_, extension)| *extension == EXTENSION);
        let Some(id) = id.and_then(|(id, _)| u64::from_str_radix(id, 16).ok()) else { continue };
        let mut journal = JournalFile { path, id, size: 0 };
        let bytes = journal.open(mode).await?.read_all().await.at(&journal.path)?;
        journal.size = bytes.len() as u64;
        let mut rounds: Vec<_> =
            (0..bytes.len()).step_by(BLOCK).filter_map(|at| journal.decode(bytes.slice(at..))).collect();
        rounds.sort_by_key(|(position, _)| *position);
        for found in rounds.into_iter().flat_map(|(_, round)| round) {
            records.entry(found.mark.partition).or_default().push(found);
        }
        journals.push(journal);
    }
    Ok((journals, records))
}

/// Makes `count` empty journals, reusing the files of `spent` ones, whose content must no longer be needed.
pub(crate) async fn prepare(
    directory: &Path,
    spent: Vec<JournalFile>,
    count: usize,
    size: u64,
) -> Result<Vec<JournalFile>> {
    let (mut reusable, mut ready) = (vec![], vec![]);
    for journal in spent {
        if journal.size == size && reusable.len() < count {
            reusable.push(journal.path);
        } else {
            fs::remove_file(&journal.path).await.at(&journal.path)?;
        }
    }
    for _ in 0..count {
        let source = match reusable.pop() {
            Some(path) => path,
            None => prewrite(directory.join("new"), size).await?,
        };
        let id = random();
        let path = directory.join(format!("{id:016x}.{EXTENSION}"));
        fs::rename(&source, &path).await.at(&path)?;
        fs::sync_directory(directory).await.at(directory)?;
        ready.push(JournalFile { path, id, size });
    }
    Ok(ready)
}

/// A flush into blocks that were written before changes no file metadata, and takes half the time.
async fn prewrite(path: PathBuf, size: u64) -> Result<PathBuf> {
    let file = File::open(&path, OpenMode::Replace).await.at(&path)?;
    file.allocate(0, size).await.at(&path)?;
    let mut zeros = buffer::aligned(ZEROS_PER_WRITE);
    zeros.resize(ZEROS_PER_WRITE, 0);
    let zeros = zeros.freeze();
    let starts: Vec<_> = (0..size).step_by(ZEROS_PER_WRITE).collect();
    for starts in starts.chunks(fs::MAX_WRITE_PARTS) {
        let parts = starts.iter().map(|start| zeros.slice(..ZEROS_PER_WRITE.min((size - start) as usize)));
        file.write_durably(starts[0], parts.collect()).await.at(&path)?;
    }
    Ok(path)
}
