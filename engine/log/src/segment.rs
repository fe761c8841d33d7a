//! A segment file and its index. A segment only grows, in whole blocks, and no block of it is ever written twice.

use std::path::{Path, PathBuf};

use ringwake_runtime::buffer::Counter;
use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_runtime::wall_clock_ms;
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

    pub fn paths(&self, directory: &Path) -> [PathBuf; 2] {
        [self.index_path(directory), self.log_path(directory)]
    }

    /// Creates the file durably.
    pub async fn create(&self, directory: &Path) -> Result<File> {
        let path = self.log_path(directory);
        let file = File::open(&path, OpenMode::Replace).await.at(&path)?;
        fs::sync_directory(directory).await.at(directory)?;
        Ok(file)
    }

    pub async fn remove(&self, directory: &Path) -> Result<()> {
        for path in self.paths(directory) {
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
    /// When it was begun and when it was last written to, by this broker's clock.
    pub written_ms: (i64, i64),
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
        Self { name, offsets: start..start, size: 0, max_timestamp: -1, written_ms: (wall_clock_ms(), wall_clock_ms()) }
    }

    /// What its age is counted from.
    pub fn newest_ms(&self) -> i64 {
        if self.max_timestamp >= 0 { self.max_timestamp } else { self.written_ms.1 }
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
        self.written_ms.1 = wall_clock_ms();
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
        let mut draft = Draft::create(name, directory).await?;
        draft.write(entries).await?;
        draft.finish().await
    }
}

/// A segment that is written apart from its log, and counts once a checkpoint lists it.
pub struct Draft<'a> {
    directory: &'a Path,
    file: File,
    segment: Segment,
    index: Index,
}

impl<'a> Draft<'a> {
    pub async fn create(name: SegmentName, directory: &'a Path) -> Result<Self> {
        let file = name.create(directory).await?;
        Ok(Self { directory, file, segment: Segment::empty(name, name.base), index: Index::default() })
    }

    pub async fn write(&mut self, entries: &[Entry]) -> Result<()> {
        let (name, mut rest) = (self.segment.name, entries);
        while !rest.is_empty() {
            // Each large entry takes two of a write's parts.
            let mut large = rest.iter().enumerate().filter(|(_, entry)| frame::is_large(entry));
            let count = large.nth(fs::MAX_WRITE_PARTS / 2 - 1).map_or(rest.len(), |(place, _)| place);
            let entries = rest.split_off(..count).expect("that many are left");
            let mut blocks = frame::lay_out(entries, name.salt, &Counter::default());
            let written = self.file.write_durably(self.segment.size, std::mem::take(&mut blocks.parts)).await;
            written.at(&name.log_path(self.directory))?;
            self.segment.record_write(&mut self.index, &blocks, entries);
        }
        Ok(())
    }

    pub async fn finish(self) -> Result<Segment> {
        if self.segment.needs_index() {
            self.segment.seal(self.directory, &self.index).await?;
        }
        Ok(self.segment)
    }
}
