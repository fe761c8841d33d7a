//! Storage: each partition's segments and indexes, each shard's journal and commit rounds, recovery, retention
//! and compaction.
//!
//! `docs/storage.md` describes the files and why they are safe.

mod cache;
mod checkpoint;
mod compaction;
mod directory;
mod frame;
mod inspect;
mod journal;
mod log;
pub mod note;
mod reader;
mod recovery;
mod reshape;
mod retention;
mod search;
mod segment;
mod store;
mod survey;
mod transactions;
mod writer;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use checkpoint::StoredLog;
pub use compaction::{Compaction, Survivors};
pub use directory::{CleanStop, DataDirectory, Identity};
pub use inspect::inspect;
pub use journal::JournalFile;
pub use log::Log;
pub use reader::ReadError;
pub use recovery::{Recovered, recover};
pub use retention::Retention;
pub use store::{Notice, Store};
pub use survey::{Piece, Survey, SurveyedLog};

/// A disk operation that failed, or a file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StorageError {
    pub path: PathBuf,
    pub cause: io::Error,
}

impl StorageError {
    pub fn new(path: &Path, cause: impl Into<String>) -> Self {
        Self { path: path.to_owned(), cause: io::Error::new(io::ErrorKind::InvalidData, cause.into()) }
    }

    /// Whether the operation may be tried again: it failed for lack of something, before it wrote what matters.
    pub fn is_shortage(&self) -> bool {
        const TOO_MANY_OPEN_FILES: [Option<i32>; 2] = [Some(23), Some(24)];
        matches!(self.cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
            || TOO_MANY_OPEN_FILES.contains(&self.cause.raw_os_error())
    }
}

pub type Result<T, E = StorageError> = std::result::Result<T, E>;

/// Repeats `attempt` while it fails for a shortage, and shows the first such failure to `on_shortage`.
pub async fn retry_while_short<T>(
    attempt: impl AsyncFn() -> Result<T>,
    on_shortage: impl FnOnce(&StorageError),
) -> Result<T> {
    const PAUSE: Duration = Duration::from_millis(200);
    let mut on_shortage = Some(on_shortage);
    loop {
        match attempt().await {
            Err(error) if error.is_shortage() => {
                if let Some(tell) = on_shortage.take() {
                    tell(&error);
                }
                ringwake_runtime::sleep(PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}

/// Names the file that an I/O error is about.
pub trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| StorageError { path: path.to_owned(), cause })
    }
}
