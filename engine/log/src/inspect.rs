//! Reading a data directory while its broker is stopped.

use std::path::Path;

use ringwake_runtime::buffer::Counter;
use ringwake_wire::NodeId;
use ringwake_wire::batch::Entry;

use crate::{DataDirectory, Result, StorageError, Store, recover};

const JOURNAL_BYTES: u64 = 256 << 10;
const READ_BYTES: usize = 4 << 20;

/// Recovers the directory as its broker would, and shows `visit` every entry with its partition's directory name.
pub async fn inspect(root: &Path, node: NodeId, mut visit: impl FnMut(&str, &Entry)) -> Result<()> {
    let directory = DataDirectory::open(root, node).await?;
    let mut recovered = recover(&directory, 1, JOURNAL_BYTES).await?;
    let store = Store::start(&directory.partitions(), recovered.journals.remove(0), READ_BYTES, Counter::default());
    for log in recovered.logs.into_iter().map(|stored| store.adopt(stored)) {
        let (name, mut next) = (log.directory.file_name().unwrap_or_default().display().to_string(), log.start());
        while next < log.end() {
            let read = log.read(next..log.end(), READ_BYTES).await;
            for entry in read.map_err(|error| StorageError::new(&log.directory, error.to_string()))? {
                visit(&name, &entry);
                next = entry.end();
            }
        }
    }
    Ok(())
}
