//! A node's data directory: its lock, its identity, and the note that a clean stop leaves.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_runtime::{now, random_u128, sleep};
use ringwake_wire::{BrokerEpoch, LogEnd, NodeId, PartitionId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{AtPath, Result, StorageError, note};

const FORMAT_VERSION: u32 = 1;
const LOCK: &str = "lock";
const IDENTITY: &str = "identity";
pub(crate) const PARTITIONS: &str = "partitions";
pub(crate) const JOURNALS: &str = "journals";
const CLEAN_STOP: &str = "clean-stop";
const RESERVE: &str = "reserve";
/// Long enough for a process that was just killed to be gone.
pub(crate) const LOCK_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// First, so that every release can read it.
    format_version: u32,
    pub node: NodeId,
    /// Tells this disk from one that replaced it.
    pub directory: Uuid,
    /// Unknown until the node first hears from a controller.
    pub cluster: Option<Uuid>,
    /// The directory has had a log for each of the node's partitions in this version of the metadata. One that is
    /// missing was thus lost, and a controller with an older version has lost its own log.
    pub holds_all_up_to: u64,
}

impl Identity {
    pub(crate) async fn read(root: &Path) -> Result<Option<Self>> {
        let path = root.join(IDENTITY);
        match note::read::<u32>(&path).await? {
            Some(FORMAT_VERSION) => note::read(&path).await,
            Some(other) => {
                Err(StorageError::new(root, format!("has format version {other}, which needs a newer Ringwake")))
            }
            None => Ok(None),
        }
    }
}

/// What the broker held when it stopped with everything flushed.
#[derive(Debug, Serialize, Deserialize)]
pub struct CleanStop {
    pub broker_epoch: BrokerEpoch,
    pub logs: Vec<(PartitionId, LogEnd)>,
}

pub struct DataDirectory {
    root: PathBuf,
    identity: std::cell::Cell<Identity>,
    _lock: File,
}

pub(crate) async fn wait_for_lock(file: &File, patience: Duration) -> io::Result<bool> {
    let deadline = now() + patience;
    while !file.try_lock()? {
        if now() >= deadline {
            return Ok(false);
        }
        sleep(Duration::from_millis(5)).await;
    }
    Ok(true)
}

impl DataDirectory {
    /// Locks the directory, and formats it if it is empty or missing.
    pub async fn open(root: &Path, node: NodeId) -> Result<Self> {
        let refuse = |cause: String| Err(StorageError::new(root, cause));
        fs::create_directory(root).await.at(root)?;
        Self::check_names(root, &fs::list(root).await.at(root)?)?;
        let lock = File::open(&Self::lock_path(root), OpenMode::Create).await.at(root)?;
        if !wait_for_lock(&lock, LOCK_PATIENCE).await.at(root)? {
            return refuse(
                "is locked by another Ringwake process; stop that one, or set log.dirs to another directory".into(),
            );
        }
        fs::sync_directory(root).await.at(root)?;
        let identity = match Identity::read(root).await? {
            Some(identity) => identity,
            None => {
                let directory = Uuid::from_u128(random_u128());
                let identity =
                    Identity { format_version: FORMAT_VERSION, node, directory, cluster: None, holds_all_up_to: 0 };
                note::write(&root.join(IDENTITY), &identity).await?;
                identity
            }
        };
        if identity.node != node {
            let owner = identity.node;
            return refuse(format!("belongs to node {owner}, not {node}; correct node.id or log.dirs"));
        }
        Ok(Self { root: root.to_owned(), identity: identity.into(), _lock: lock })
    }

    /// Refuses a directory that holds something else than a node's data.
    pub fn check_names(root: &Path, names: &[String]) -> Result<()> {
        let harmless = |name: &str| [LOCK, "lost+found", "identity.tmp"].contains(&name) || name.starts_with('.');
        match names.iter().find(|name| !harmless(name)).filter(|_| !names.contains(&IDENTITY.into())) {
            Some(name) => {
                let cause =
                    format!("holds {name:?} and is not a Ringwake data directory; set log.dirs to an empty one");
                Err(StorageError::new(root, cause))
            }
            None => Ok(()),
        }
    }

    /// The file that a running node keeps locked.
    pub fn lock_path(root: &Path) -> PathBuf {
        root.join(LOCK)
    }

    pub fn identity(&self) -> Identity {
        self.identity.get()
    }

    /// Ties the directory to a cluster for good.
    pub async fn join(&self, cluster: Uuid) -> Result<()> {
        match self.identity().cluster {
            Some(own) if own == cluster => Ok(()),
            Some(_) => Err(StorageError::new(&self.root, "belongs to another cluster than the controller's")),
            None => self.save(Identity { cluster: Some(cluster), ..self.identity() }).await,
        }
    }

    pub async fn note_holds_all_up_to(&self, version: u64) -> Result<()> {
        self.save(Identity { holds_all_up_to: version, ..self.identity() }).await
    }

    async fn save(&self, identity: Identity) -> Result<()> {
        note::write(&self.root.join(IDENTITY), &identity).await.map(|()| self.identity.set(identity))
    }

    /// Holds space back, where there is any, so that the node can stop and start again on a full disk.
    pub async fn reserve_space(&self, bytes: u64) {
        let reserve = async { File::open(&self.root.join(RESERVE), OpenMode::Create).await?.allocate(0, bytes).await };
        if reserve.await.is_err() {
            self.release_space().await;
        }
    }

    pub async fn release_space(&self) {
        let _nothing_more_to_do = fs::remove_file(&self.root.join(RESERVE)).await;
    }

    pub fn partitions(&self) -> PathBuf {
        self.root.join(PARTITIONS)
    }

    pub fn controller(&self) -> PathBuf {
        self.root.join("controller")
    }

    pub(crate) fn journals(&self) -> PathBuf {
        self.root.join(JOURNALS)
    }

    /// The last clean stop's note. It names that run of the broker, so the controller can tell a stale one.
    pub async fn clean_stop(&self) -> Option<CleanStop> {
        note::read(&self.root.join(CLEAN_STOP)).await.ok().flatten()
    }

    pub async fn note_clean_stop(&self, stop: &CleanStop) -> Result<()> {
        note::write(&self.root.join(CLEAN_STOP), stop).await
    }
}
