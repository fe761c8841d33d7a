//! Start-up: joins each partition's checkpoint, the segment tails written since, and the journals.
//!
//! The journals' marks say how far each log was durable. What is missing below that point is damage: it is noted for
//! repair and everything after it stays. Above it, the log ends at the first gap, which is a torn write.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use ringwake_runtime::buffer::BLOCK;
use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_runtime::{random, wall_clock_ms};
use ringwake_wire::batch::Entry;
use ringwake_wire::{Offset, PartitionId};
use uuid::Uuid;

use crate::checkpoint::{self, Checkpoint, Generation, Segments, StoredLog};
use crate::directory::DataDirectory;
use crate::journal::{self, Found, JournalFile, Journalled};
use crate::reshape::DELETED_EXTENSION;
use crate::retention::{MARKER_PREFIX, parse_marker};
use crate::segment::{Index, LOG_EXTENSION, Segment, SegmentName};
use crate::transactions::{ARCHIVE_PREFIX, archive_paths};
use crate::{AtPath, Result, frame, note};

const CONCURRENT_LOGS: usize = 32;

pub struct Recovered {
    /// Wholly durable, with nothing left in any journal.
    pub logs: Vec<StoredLog>,
    /// An empty one for each shard.
    pub journals: Vec<JournalFile>,
}

pub async fn recover(directory: &DataDirectory, shards: usize, journal_bytes: u64) -> Result<Recovered> {
    let (journals, partitions) = (directory.journals(), directory.partitions());
    for path in [&journals, &partitions] {
        fs::create_directory(path).await.at(path)?;
        fs::sync_directory(path).await.at(path)?;
    }
    let (spent, journalled) = journal::read_all(&journals, OpenMode::Existing).await?;
    let logs: Vec<_> = stream::iter(fs::list(&partitions).await.at(&partitions)?)
        .map(|name| recover_log(partitions.join(name), &journalled))
        .buffer_unordered(CONCURRENT_LOGS)
        .try_collect()
        .await?;
    let journal_bytes = journal_bytes.next_multiple_of(BLOCK as u64);
    let journals = journal::prepare(&journals, spent, shards, journal_bytes).await?;
    Ok(Recovered { logs: logs.into_iter().flatten().collect(), journals })
}

async fn recover_log(directory: PathBuf, journalled: &Journalled) -> Result<Option<StoredLog>> {
    let extension = directory.extension().unwrap_or_default();
    if extension == DELETED_EXTENSION && names_a_log(&directory.with_extension("")) {
        return fs::remove_tree(&directory).await.at(&directory).map(|()| None);
    } else if !names_a_log(&directory) {
        tracing::warn!("{} is not a partition, and is left alone", directory.display());
        return Ok(None);
    }
    let files = fs::list(&directory).await.at(&directory)?;
    let checkpoint = match read_checkpoint(&directory, &files).await? {
        Basis::Checkpoint(checkpoint) => *checkpoint,
        Basis::Unfinished => return fs::remove_tree(&directory).await.at(&directory).map(|()| None),
        Basis::Lost => return set_aside(&directory).await.map(|()| None),
    };
    // What an earlier process renamed here may be visible and not yet durable.
    fs::sync_directory(&directory).await.at(&directory)?;
    let Replay { checkpoint, changed, .. } = Replay::run(&directory, &files, checkpoint, journalled, None).await?;
    if changed {
        note::write(&checkpoint::path(&directory), &checkpoint).await?;
    }
    let names = segment_names(&files);
    for name in names.iter().filter(|name| checkpoint.segments.iter().all(|segment| segment.name != **name)) {
        name.remove(&directory).await?;
    }
    let archives = archive_paths(&directory, &checkpoint.history.transactions);
    let others = files.iter().filter(|name| name.starts_with(MARKER_PREFIX) || name.starts_with(ARCHIVE_PREFIX));
    for spent in others.map(|name| directory.join(name)).filter(|path| !archives.contains(path)) {
        fs::remove_file(&spent).await.at(&spent)?;
    }
    for range in &checkpoint.segments.damaged {
        tracing::error!("{}: {}", directory.display(), crate::ReadError::Damaged(range.clone()));
    }
    Ok(Some(StoredLog { directory, checkpoint }))
}

/// What a partition's directory gives recovery to start from.
pub(crate) enum Basis {
    Checkpoint(Box<Checkpoint>),
    /// Its creation was cut short.
    Unfinished,
    Lost,
}

pub(crate) async fn read_checkpoint(directory: &Path, files: &[String]) -> Result<Basis> {
    match note::read::<Box<Checkpoint>>(&checkpoint::path(directory)).await {
        Ok(Some(checkpoint)) if is_directory_of(directory, checkpoint.partition) => Ok(Basis::Checkpoint(checkpoint)),
        Ok(None) if !files.iter().any(|name| name.ends_with(LOG_EXTENSION)) => Ok(Basis::Unfinished),
        Err(error) if error.cause.kind() != ErrorKind::InvalidData => Err(error),
        _ => Ok(Basis::Lost),
    }
}

fn segment_names(files: &[String]) -> Vec<SegmentName> {
    let mut names: Vec<_> = files.iter().filter_map(|name| SegmentName::parse(name)).collect();
    names.sort_by_key(|name| name.serial);
    names.dedup();
    names
}

/// Whether the path ends in a topic id, as a partition's directory does.
pub(crate) fn names_a_log(path: &Path) -> bool {
    path.extension().is_some_and(|id| Uuid::try_parse_ascii(id.as_encoded_bytes()).is_ok())
}

/// Another partition's checkpoint would have this one's files deleted as that one's.
fn is_directory_of(path: &Path, partition: PartitionId) -> bool {
    path.to_string_lossy().ends_with(&format!("-{}.{}", partition.index, partition.topic.0.simple()))
}

/// Without its checkpoint a log cannot be trusted. It counts as lost, and is kept for the operator.
async fn set_aside(directory: &Path) -> Result<()> {
    let aside = directory.with_added_extension(format!("damaged-{:08x}", random() as u32));
    tracing::error!("moved a partition whose checkpoint is missing or damaged to {}", aside.display());
    fs::rename(directory, &aside).await.at(directory)?;
    fs::sync_directory(directory.parent().expect("it was listed in one")).await.at(directory)
}

/// What a replay notes instead of writing.
#[derive(Default)]
pub(crate) struct DryRun {
    /// The entries that only a journal holds.
    pub journalled: Vec<Entry>,
    /// Each segment that was written to past its checkpoint, with where its last frame that counts starts, if that
    /// lies past the checkpoint too.
    pub tails: Vec<(Segment, Option<u64>)>,
    pub has_torn_round: bool,
}

pub(crate) struct Replay<'a> {
    directory: &'a Path,
    pub checkpoint: Checkpoint,
    durable_end: Offset,
    changed: bool,
    pub dry_run: Option<DryRun>,
}

impl<'a> Replay<'a> {
    pub async fn run(
        directory: &'a Path,
        files: &[String],
        checkpoint: Checkpoint,
        journalled: &Journalled,
        dry_run: Option<DryRun>,
    ) -> Result<Self> {
        let records = journalled.get(&checkpoint.partition).into_iter().flatten();
        let records: Vec<_> = records.filter(|found| found.mark.generation == checkpoint.generation).collect();
        let durable_end = records.iter().map(|found| found.mark.durable_end).max().unwrap_or_default();
        let mut replay = Self { directory, checkpoint, durable_end, changed: false, dry_run };
        files.iter().filter_map(|name| parse_marker(name)).for_each(|marker| replay.note_expired(marker));
        replay.note_missing(|name| files.binary_search(&name.log_file()).is_ok());
        replay.scan_tails(&segment_names(files)).await?;
        replay.apply_journal(&records).await?;
        Ok(replay)
    }

    /// Extends the log with `entry`, unless that would pass over a torn write.
    fn extend(&mut self, entry: &Entry) -> bool {
        let end = self.checkpoint.segments.end;
        if entry.offset < end || (entry.offset > end && entry.offset > self.durable_end) {
            return false;
        }
        self.skip_to(entry.offset);
        self.checkpoint.segments.end = entry.end();
        self.checkpoint.history.record(entry, wall_clock_ms());
        true
    }

    fn skip_to(&mut self, offset: Offset) {
        let segments = &mut self.checkpoint.segments;
        if segments.end < offset {
            segments.damaged.push(segments.end..offset);
            (segments.end, segments.history_has_gaps, self.changed) = (offset, true, true);
        }
    }

    fn note_expired(&mut self, (generation, start): (Generation, Offset)) {
        if generation == self.checkpoint.generation {
            self.checkpoint.segments.raise_start(start);
            self.checkpoint.high_watermark = self.checkpoint.high_watermark.max(self.checkpoint.segments.start);
            self.changed = true;
        }
    }

    /// Found now, a segment that is gone is repaired before another replica can lose it too.
    fn note_missing(&mut self, is_there: impl Fn(&SegmentName) -> bool) {
        let segments = &mut self.checkpoint.segments;
        let mut missing: Vec<_> = segments.sealed.extract_if(.., |segment| !is_there(&segment.name)).collect();
        missing.extend(segments.active.take_if(|(segment, _)| !is_there(&segment.name)).map(|(segment, _)| segment));
        for segment in missing {
            // What an earlier repair has put in other segments is not lost with it.
            let elsewhere = segments.iter().filter(|other| other.name.serial > segment.name.serial);
            let elsewhere: Vec<_> = elsewhere.map(|other| other.offsets.clone()).collect();
            let lost = elsewhere
                .iter()
                .fold(vec![segment.offsets.start.max(segments.first)..segment.offsets.end], |lost, kept| {
                    checkpoint::without(&lost, kept)
                });
            segments.damaged.extend(lost);
            self.changed = true;
        }
    }

    async fn scan_tails(&mut self, names: &[SegmentName]) -> Result<()> {
        let (first_new, checked_end) = (self.checkpoint.segments.next_serial, self.checkpoint.segments.end);
        if let Some((segment, index)) = self.checkpoint.segments.active.take() {
            self.scan_tail(segment, index).await?;
        }
        // One that begins lower is from a repair or a compaction that was cut short.
        for name in names.iter().filter(|name| name.serial >= first_new && name.base >= checked_end) {
            self.seal_active().await?;
            (self.checkpoint.segments.next_serial, self.changed) = (name.serial + 1, true);
            let start = name.base.max(self.checkpoint.segments.end);
            self.scan_tail(Segment::empty(*name, start), Index::default()).await?;
        }
        Ok(())
    }

    /// A segment with anything past its checkpoint is sealed, so that what a torn write left is never written over.
    async fn scan_tail(&mut self, mut segment: Segment, mut index: Index) -> Result<()> {
        let (name, path) = (segment.name, segment.name.log_path(self.directory));
        let file = match File::open(&path, self.dry_run.as_ref().map_or(OpenMode::Create, |_| OpenMode::ReadOnly)).await
        {
            // Only its index is left.
            Err(error) if error.kind() == ErrorKind::NotFound && self.dry_run.is_some() => return Ok(()),
            file => file.at(&path)?,
        };
        let length = file.length().at(&path)?;
        if length < segment.size {
            let intact_end = index.last_where(&segment, |point| point.position <= length).offset;
            self.checkpoint.segments.damaged.push(intact_end.max(self.checkpoint.segments.first)..segment.offsets.end);
        } else if length == segment.size && !segment.offsets.is_empty() {
            self.checkpoint.segments.active = Some((segment, index));
            return Ok(());
        }
        if self.dry_run.is_none() {
            file.sync().await.at(&path)?;
        }
        let mut last_frame = None;
        let scan = name.scan(&file, segment.size, |position, entry| {
            if self.extend(&entry) {
                segment.record(&mut index, position, &entry);
                last_frame = Some(position);
                // One more block allows for the frame's padding.
                segment.size = (position + (frame::size(&entry) + BLOCK) as u64).next_multiple_of(BLOCK as u64);
            }
        });
        scan.await.at(&path)?;
        if let Some(dry_run) = &mut self.dry_run {
            dry_run.tails.push((segment.clone(), last_frame));
        }
        self.changed = true;
        self.checkpoint.segments.active = Some((segment, index)).filter(|(segment, _)| !segment.offsets.is_empty());
        self.seal_active().await
    }

    async fn seal_active(&mut self) -> Result<()> {
        if let Some((segment, index)) = self.checkpoint.segments.active.take() {
            if self.dry_run.is_none() {
                segment.seal(self.directory, &index).await?;
            }
            self.checkpoint.segments.sealed.push(segment);
        }
        Ok(())
    }

    /// Writes the journal's entries that the segments lack, each consecutive run as a segment of its own.
    async fn apply_journal(&mut self, records: &[&Found]) -> Result<()> {
        let mut lacking = vec![];
        for entry in records.iter().flat_map(|found| &found.entries) {
            let Segments { damaged, compaction, .. } = &self.checkpoint.segments;
            if damaged.iter().any(|range| range.contains(&entry.offset)) && compaction.admits(entry) {
                self.checkpoint.history.transactions.note_repaired(entry);
                self.checkpoint.segments.mend(&(entry.offset..entry.end()));
                self.checkpoint.segments.compaction.rewind(entry.offset);
                self.checkpoint.history.record(entry, wall_clock_ms());
            } else if !self.extend(entry) {
                continue;
            }
            lacking.push(entry.clone());
        }
        self.skip_to(self.durable_end);
        if let Some(dry_run) = &mut self.dry_run {
            let end = self.checkpoint.segments.end;
            let is_torn = |found: &&Found| {
                !found.is_whole && end <= found.entries.last().map_or(found.mark.durable_end, Entry::end)
            };
            dry_run.has_torn_round = records.last().is_some_and(is_torn);
            dry_run.journalled = std::mem::take(&mut lacking);
        }
        for run in lacking.chunk_by(|entry, next| entry.end() == next.offset) {
            let name = self.checkpoint.segments.next_name(run[0].offset);
            self.checkpoint.segments.sealed.push(Segment::write_whole(name, self.directory, run).await?);
            self.changed = true;
        }
        if self.changed {
            self.seal_active().await?;
        }
        let Checkpoint { history, segments, high_watermark, .. } = &mut self.checkpoint;
        for Found { mark, .. } in records {
            mark.epochs.iter().for_each(|start| history.epochs.record(*start));
            self.changed |= mark.high_watermark.min(segments.end) > *high_watermark;
            *high_watermark = mark.high_watermark.min(segments.end).max(*high_watermark);
        }
        history.epochs.truncate(segments.end);
        Ok(())
    }
}
