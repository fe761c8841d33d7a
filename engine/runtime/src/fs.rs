//! Files and directories. File I/O is in whole aligned blocks and bypasses the page cache where it can.
//!
//! A new, renamed or removed name survives power loss only after [`sync_directory`] on its parent.

use std::io;
use std::path::Path;

use bytes::Bytes;

use crate::buffer::{self, BLOCK};
use crate::platform::{self, NameChange};

/// The most buffers that one write takes.
pub const MAX_WRITE_PARTS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    /// Needs no right to write, and its lock is shared with other such readers.
    ReadOnly,
    Existing,
    /// Creates the file if it is missing, and keeps its content if not.
    Create,
    /// Creates the file or empties it.
    Replace,
}

impl OpenMode {
    pub(crate) fn creates(self) -> bool {
        matches!(self, Self::Create | Self::Replace)
    }
}

pub struct File(Box<dyn platform::File>);

impl File {
    pub async fn open(path: &Path, mode: OpenMode) -> io::Result<Self> {
        platform::current().open(path.to_owned(), mode).await.map(Self)
    }

    /// Reads `length` bytes from any position, or fewer where the file ends, at a lower priority than writes.
    pub async fn read_at(&self, position: u64, length: usize) -> io::Result<Bytes> {
        let skipped = position as usize % BLOCK;
        let blocks = (skipped + length).next_multiple_of(BLOCK);
        let (start, mut bytes) = (position - skipped as u64, buffer::aligned(blocks));
        // The kernel may stop at any block. Only an empty read or a partial block is the end of the file.
        while let held = bytes.len()
            && held < blocks
            && held.is_multiple_of(BLOCK)
        {
            bytes = self.0.read_at(start + held as u64, bytes, blocks - held).await?;
            if bytes.len() == held {
                break;
            }
        }
        let bytes = bytes.freeze();
        Ok(bytes.slice(skipped.min(bytes.len())..(skipped + length).min(bytes.len())))
    }

    pub async fn read_all(&self) -> io::Result<Bytes> {
        self.read_at(0, self.length()? as usize).await
    }

    /// Writes whole aligned blocks and returns once they are on stable storage. After an error any of them may be.
    pub async fn write_durably(&self, position: u64, parts: Vec<Bytes>) -> io::Result<()> {
        let whole_blocks = |part: &Bytes| (part.as_ptr().addr() | part.len()).is_multiple_of(BLOCK);
        assert!(position.is_multiple_of(BLOCK as u64) && parts.len() <= MAX_WRITE_PARTS);
        assert!(parts.iter().all(whole_blocks));
        let length: usize = parts.iter().map(Bytes::len).sum();
        let written = self.0.write_durably(position, parts).await?;
        #[cfg(feature = "slow-flush")]
        crate::sleep(std::time::Duration::from_millis(2)).await;
        match written {
            written if written == length => Ok(()),
            written => Err(io::Error::other(format!("short write: {written} of {length} bytes"))),
        }
    }

    /// Reserves disk space, which reads as zeros, where the file system can.
    pub async fn allocate(&self, position: u64, length: u64) -> io::Result<()> {
        self.0.allocate(position, length).await
    }

    pub async fn set_length(&self, length: u64) -> io::Result<()> {
        self.0.set_length(length).await
    }

    pub fn length(&self) -> io::Result<u64> {
        self.0.length()
    }

    /// Flushes what an earlier process may have written and not flushed.
    pub async fn sync(&self) -> io::Result<()> {
        self.0.sync().await
    }

    /// Takes an exclusive lock that lasts while the file is open or has I/O in flight. False if another holds it.
    pub fn try_lock(&self) -> io::Result<bool> {
        self.0.try_lock()
    }
}

/// Creates a directory and its missing parents, durably. Like every file, they are private to this user.
pub async fn create_directory(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let create = || platform::current().change_names(NameChange::CreateDirectory(path.to_owned()));
    match (create().await, parent) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            Box::pin(create_directory(parent)).await?;
            create().await?;
        }
        (Err(error), _) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    sync_directory(parent.unwrap_or(Path::new("."))).await
}

/// Renames within one directory.
pub async fn rename(from: &Path, to: &Path) -> io::Result<()> {
    assert_eq!(from.parent(), to.parent());
    platform::current().change_names(NameChange::Rename(from.to_owned(), to.to_owned())).await
}

/// Removes a file if it is there.
pub async fn remove_file(path: &Path) -> io::Result<()> {
    remove_if_there(NameChange::RemoveFile(path.to_owned())).await
}

/// Removes a file or a directory that may be large, and for up to `leisure` does so slowly enough to delay no flush.
pub async fn free(path: &Path, leisure: std::time::Duration) -> io::Result<()> {
    remove_if_there(NameChange::Free(path.to_owned(), leisure)).await
}

async fn remove_if_there(removal: NameChange) -> io::Result<()> {
    match platform::current().change_names(removal).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

pub async fn remove_tree(path: &Path) -> io::Result<()> {
    platform::current().change_names(NameChange::RemoveTree(path.to_owned())).await
}

/// The names in a directory, sorted.
pub async fn list(directory: &Path) -> io::Result<Vec<String>> {
    let mut names = platform::current().list(directory.to_owned()).await?;
    names.sort();
    Ok(names)
}

pub async fn sync_directory(directory: &Path) -> io::Result<()> {
    platform::current().sync_directory(directory.to_owned()).await
}

/// Of a file system.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

pub async fn space(directory: &Path) -> io::Result<Space> {
    platform::current().space(directory.to_owned()).await
}
