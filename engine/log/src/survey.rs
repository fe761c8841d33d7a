//! What recovery would make of a data directory, found without writing to it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_wire::Offset;
use ringwake_wire::batch::Entry;

use crate::checkpoint::Segments;
use crate::directory::{JOURNALS, LOCK_PATIENCE, PARTITIONS, wait_for_lock};
use crate::journal::{self, Journalled};
use crate::reader::classify;
use crate::recovery::{Basis, DryRun, Replay, names_a_log, read_checkpoint};
use crate::segment::{READ_CHUNK_BYTES, Segment};
use crate::store::MAX_NAME_IN_PATH;
use crate::{AtPath, DataDirectory, Identity, ReadError, Result, StorageError, frame};

/// No broker starts on the directory while this exists.
pub struct Survey {
    pub identity: Identity,
    /// By topic and partition. A topic's name is cut short here as it is in its directory's.
    directories: Vec<(String, usize, PathBuf)>,
    journalled: Journalled,
    _lock: Option<File>,
}

pub struct SurveyedLog {
    pub high_watermark: Offset,
    /// The files that end in a write that was cut short, which recovery leaves out.
    pub torn: Vec<PathBuf>,
    directory: PathBuf,
    segments: Segments,
    journalled: BTreeMap<Offset, Entry>,
}

/// The next stretch of a log.
pub enum Piece<'a> {
    Stored(&'a Entry),
    /// Not yet in a segment.
    Journalled(&'a Entry),
    Damaged(Range<Offset>),
}

fn unless_missing<T: Default>(outcome: Result<T>) -> Result<T> {
    match outcome {
        Err(error) if error.cause.kind() == ErrorKind::NotFound => Ok(T::default()),
        outcome => outcome,
    }
}

impl Survey {
    pub async fn open(root: &Path) -> Result<Self> {
        let lock_path = DataDirectory::lock_path(root);
        let lock = unless_missing(File::open(&lock_path, OpenMode::ReadOnly).await.map(Some).at(&lock_path))?;
        if let Some(lock) = &lock
            && !wait_for_lock(lock, LOCK_PATIENCE).await.at(root)?
        {
            let cause = io::Error::new(ErrorKind::ResourceBusy, "a broker is running on this directory; stop it first");
            return Err(cause).at(root);
        }
        let foreign = io::Error::new(ErrorKind::NotFound, "is not a Ringwake data directory; give a node's log.dirs");
        let identity = Identity::read(root).await?.ok_or(foreign).at(root)?;
        // A node that is only a controller has neither.
        let (_, journalled) = unless_missing(journal::read_all(&root.join(JOURNALS), OpenMode::ReadOnly).await)?;
        let partitions = root.join(PARTITIONS);
        let parse = |name: String| {
            let path = Some(partitions.join(name)).filter(|path| names_a_log(path))?;
            let (topic, index) = path.file_stem()?.to_str()?.rsplit_once('-')?;
            Some((topic.to_owned(), index.parse().ok()?, path.clone()))
        };
        let mut directories: Vec<_> =
            unless_missing(fs::list(&partitions).await.at(&partitions))?.into_iter().filter_map(parse).collect();
        directories.sort();
        Ok(Self { identity, directories, journalled, _lock: lock })
    }

    /// The topic, number and directory of each partition of `topic`, or of every topic.
    pub fn partitions(&self, topic: Option<&str>) -> Vec<(&str, usize, &Path)> {
        let wanted = topic.map(|topic| topic.get(..MAX_NAME_IN_PATH).unwrap_or(topic));
        let all = self.directories.iter().map(|(topic, index, path)| (topic.as_str(), *index, path.as_path()));
        all.filter(|(topic, ..)| wanted.is_none_or(|wanted| wanted == *topic)).collect()
    }

    /// `None` if the checkpoint is missing or damaged, so that none of the log can be trusted.
    pub async fn log(&self, directory: &Path) -> Result<Option<SurveyedLog>> {
        let files = fs::list(directory).await.at(directory)?;
        let (high_watermark, torn, segments, journalled) = Default::default();
        let mut log = SurveyedLog { directory: directory.to_owned(), high_watermark, torn, segments, journalled };
        let checkpoint = match read_checkpoint(directory, &files).await? {
            Basis::Checkpoint(checkpoint) => *checkpoint,
            Basis::Unfinished => return Ok(Some(log)),
            Basis::Lost => return Ok(None),
        };
        let replay = Replay::run(directory, &files, checkpoint, &self.journalled, Some(DryRun::default())).await?;
        let found = replay.dry_run.expect("it was given one");
        (log.segments, log.high_watermark) = (replay.checkpoint.segments, replay.checkpoint.high_watermark);
        log.journalled = found.journalled.into_iter().map(|entry| (entry.offset, entry)).collect();
        for (segment, last_frame) in &found.tails {
            let path = segment.name.log_path(directory);
            let is_damage = log.segments.damaged.iter().any(|range| range.contains(&segment.offsets.end));
            if !is_damage && has_remains(&path, segment, *last_frame).await.at(&path)? {
                log.torn.push(path);
            }
        }
        log.torn.extend(directory.parent().filter(|_| found.has_torn_round).map(|all| all.with_file_name(JOURNALS)));
        Ok(Some(log))
    }
}

/// Whether anything but zeros follows what counts of a segment.
async fn has_remains(path: &Path, segment: &Segment, last_frame: Option<u64>) -> io::Result<bool> {
    let file = File::open(path, OpenMode::ReadOnly).await?;
    let end = match last_frame {
        Some(start) => start + frame::extent(&file.read_at(start, frame::HEADER_BYTES).await?) as u64,
        None => segment.size,
    };
    for position in (end..file.length()?).step_by(READ_CHUNK_BYTES as usize) {
        if file.read_at(position, READ_CHUNK_BYTES as usize).await?.iter().any(|byte| *byte != 0) {
            return Ok(true);
        }
    }
    Ok(false)
}

impl SurveyedLog {
    pub fn offsets(&self) -> Range<Offset> {
        self.segments.start..self.segments.end
    }

    /// Reads and checks the log from the batch that holds `from`, and shows it to `visit` until that returns false.
    pub async fn walk(&self, from: Offset, mut visit: impl FnMut(Piece<'_>) -> bool) -> Result<()> {
        let (segments, mut next, mut is_wanted) = (&self.segments, from.max(self.segments.start), true);
        while next < segments.end && is_wanted {
            let journalled = self.journalled.range(..=next).next_back().map(|(_, entry)| entry);
            if let Some(entry) = journalled.filter(|entry| next < entry.end()) {
                (is_wanted, next) = (visit(Piece::Journalled(entry)), entry.end());
                continue;
            }
            let known = segments.damaged.iter().find(|range| range.contains(&next));
            let segment = segments.holding(next).filter(|_| known.is_none());
            let end = known.or(segment.map(|segment| &segment.offsets)).map_or(segments.end, |range| range.end);
            // Where another source may take over.
            let others = segments.iter().map(|other| &other.offsets).chain(&segments.damaged).map(|range| range.start);
            let others = others.chain(self.journalled.range(next..).next().map(|(offset, _)| *offset));
            let end = others.filter(|start| *start > next).fold(end, Offset::min);
            if let Some(segment) = segment {
                let path = segment.name.log_path(&self.directory);
                let take = |_, entry: Entry| {
                    if is_wanted && next < end && next < entry.end() && entry.offset < end {
                        is_wanted = entry.offset <= next || visit(Piece::Damaged(next..entry.offset));
                        let entry = entry.clipped(next..end);
                        (is_wanted, next) = (is_wanted && visit(Piece::Stored(&entry)), entry.end());
                    }
                };
                let scan = async { segment.name.scan(&File::open(&path, OpenMode::ReadOnly).await?, 0, take).await };
                if let Err(cause) = scan.await
                    && !matches!(classify(&cause, next..end), ReadError::Damaged(_))
                {
                    return Err(StorageError { path, cause });
                }
            }
            if is_wanted && next < end {
                (is_wanted, next) = (visit(Piece::Damaged(next..end)), end);
            }
        }
        Ok(())
    }
}
