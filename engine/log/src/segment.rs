//! A segment file and its index. A segment only grows, in whole blocks, and no block of it is ever written twice.

use std::path::{Path, PathBuf};

use ringwake_runtime::buffer::Counter;
use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_wire::Offset;
use ringwake_wire::batch::Entry;
use serde::{Deserialize, Serialize};

use crate::frame::{self, Salt};
use crate::{AtPath, Result, note};

pub const LOG_EXTENSION: &str = "log";
pub const READ_CHUNK_BYTES: u64 = 1 << 20;
const INDEX_INTERVAL_BYTES: u64 = 64 << 10;
const SCAN_CHUNK_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentName {
    pub base: Offset,
    /// Counts the partition's segments. Where two hold the same offset, the later one is read.
    pub serial: u64,
    pub salt: Salt,
}

impl SegmentName {
    /// Reads the name of a segment or of its index.
    pub fn parse(file_name: &str) -> Option<Self> {
        let mut fields = file_name.split(['-', '.']);
        let (base, serial) = (Offset(fields.next()?.parse().ok()?), fields.next()?.parse().ok()?);
        Some(Self { base, serial, salt: Salt::from_str_radix(fields.next()?, 16).ok()? })
    }

    pub fn log_file(&self) -> String {
        format!("{:020}-{}-{:08x}.{LOG_EXTENSION}", self.base.0, self.serial, self.salt)
    }

    pub fn log_path(&self, directory: &Path) -> PathBuf {
        directory.join(self.log_file())
    }

    pub fn index_path(&self, directory: &Path) -> PathBuf {
        self.log_path(directory).with_extension("index")
    }

    /// Creates the file durably.
    pub async fn create(&self, directory: &Path) -> Result<File> {
        let path = self.log_path(directory);
        let file = File::open(&path, OpenMode::Replace).await.at(&path)?;
        fs::sync_directory(directory).await.at(directory)?;
        Ok(file)
    }

    pub async fn remove(&self, directory: &Path) -> Result<()> {
        for path in [self.index_path(directory), self.log_path(directory)] {
            fs::remove_file(&path).await.at(&path)?;
        }
        Ok(())
    }

    /// Calls `visit` with each intact frame from `position` on, and where it starts.
    pub async fn scan(&self, file: &File, mut position: u64, mut visit: impl FnMut(u64, Entry)) -> std::io::Result<()> {
        let (length, mut needed) = (file.length()?, 0);
        while position < length {
            let wanted = SCAN_CHUNK_BYTES.max(needed);
            let bytes = file.read_at(position, wanted.min((length - position) as usize)).await?;
            let scan = frame::scan(&bytes, self.salt);
            scan.frames.into_iter().for_each(|(at, entry)| visit(position + at as u64, entry));
            if bytes.len() < wanted {
                break;
            }
            (position, needed) = (position + scan.resume.0 as u64, scan.resume.1);
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub name: SegmentName,
    /// The offsets that count. A truncation lowers the end and leaves the file as it is.
    pub offsets: std::ops::Range<Offset>,
    pub size: u64,
    /// No record has a later timestamp.
    pub max_timestamp: i64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct IndexPoint {
    pub offset: Offset,
    pub position: u64,
    /// The latest timestamp before this point in the segment. It never falls, so it can be searched.
    pub max_timestamp_before: i64,
}

/// Finds frames by offset and by time. It can always be rebuilt from its segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Index(Vec<IndexPoint>);

impl Index {
    /// The last point that `is_before`, or the segment's start.
    pub fn last_where(&self, segment: &Segment, is_before: impl Fn(&IndexPoint) -> bool) -> IndexPoint {
        let start = IndexPoint { offset: segment.offsets.start, position: 0, max_timestamp_before: -1 };
        self.0[..self.0.partition_point(is_before)].last().copied().unwrap_or(start)
    }

    /// The first point that is not `is_before`, or the segment's end.
    pub fn first_past(&self, segment: &Segment, is_before: impl Fn(&IndexPoint) -> bool) -> (Offset, u64) {
        let point = self.0.get(self.0.partition_point(is_before)).filter(|point| point.offset < segment.offsets.end);
        point.map_or((segment.offsets.end, segment.size), |point| (point.offset, point.position))
    }
}

impl Segment {
    pub fn empty(name: SegmentName, start: Offset) -> Self {
        Self { name, offsets: start..start, size: 0, max_timestamp: -1 }
    }

    /// Takes in the frame at `position`, which lies after all earlier ones.
    pub fn record(&mut self, index: &mut Index, position: u64, entry: &Entry) {
        if position >= index.0.last().map_or(0, |point| point.position) + INDEX_INTERVAL_BYTES {
            index.0.push(IndexPoint { offset: entry.offset, position, max_timestamp_before: self.max_timestamp });
        }
        self.offsets.end = entry.end();
        self.max_timestamp = self.max_timestamp.max(entry.batch.max_timestamp());
    }

    /// Takes in a write that has finished.
    pub fn record_write(&mut self, index: &mut Index, blocks: &frame::Blocks, entries: &[Entry]) {
        for (position, entry) in blocks.positions.iter().zip(entries) {
            self.record(index, self.size + position, entry);
        }
        self.size += blocks.length;
    }

    /// Ends the segment's growth: gives back its spare space and saves its index.
    pub async fn seal(&self, directory: &Path, index: &Index) -> Result<()> {
        let path = self.name.log_path(directory);
        match File::open(&path, OpenMode::Existing).await {
            // Reads report this as damage, and it is then repaired.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            file => file.at(&path)?.set_length(self.size).await.at(&path)?,
        }
        if self.needs_index() { note::write(&self.name.index_path(directory), index).await } else { Ok(()) }
    }

    /// One read takes in all of a small segment.
    pub fn needs_index(&self) -> bool {
        self.size > READ_CHUNK_BYTES
    }

    /// Writes consecutive entries as a sealed segment.
    pub async fn write_whole(name: SegmentName, directory: &Path, entries: &[Entry]) -> Result<Self> {
        let (file, path) = (name.create(directory).await?, name.log_path(directory));
        let (mut segment, mut index) = (Self::empty(name, name.base), Index::default());
        for entries in entries.chunks(fs::MAX_WRITE_PARTS / 2 - 1) {
            let mut blocks = frame::lay_out(entries, name.salt, &Counter::default());
            file.write_durably(segment.size, std::mem::take(&mut blocks.parts)).await.at(&path)?;
            segment.record_write(&mut index, &blocks, entries);
        }
        if segment.needs_index() {
            segment.seal(directory, &index).await?;
        }
        Ok(segment)
    }
}
