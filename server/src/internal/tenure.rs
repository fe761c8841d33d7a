//! One epoch of leading a partition, for what the broker itself reads from its log and writes to it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ringwake_log::ReadError;
use ringwake_runtime::{sleep, timeout};
use ringwake_wire::batch::{Batch, Entry};
use ringwake_wire::{Epoch, ErrorCode, Offset, Refusal};

use crate::shard::{Partition, Shard};

/// A request waits this long for the log to be read, and is then told to ask again.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
const LOAD_RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct Tenure {
    pub shard: Rc<Shard>,
    pub partition: Rc<Partition>,
    epoch: Epoch,
    is_loaded: Cell<bool>,
}

impl Tenure {
    pub fn new(shard: &Rc<Shard>, partition: &Rc<Partition>, epoch: Epoch) -> Self {
        Self { shard: shard.clone(), partition: partition.clone(), epoch, is_loaded: Cell::new(false) }
    }

    pub fn lasts(&self) -> bool {
        self.partition.leads_in(self.epoch)
    }

    /// Shows `replay` the whole log, what is not yet committed too: this leader will commit that before it answers.
    /// It says whether it understood the entry.
    pub async fn load(&self, mut replay: impl FnMut(&Entry) -> bool) {
        let (partition, next) = (&self.partition, Cell::new(Offset(0)));
        let mut visit = |entry: &Entry| {
            if !replay(entry) {
                tracing::error!("{partition}: passing over what cannot be understood at offset {}", entry.offset);
            }
            next.set(entry.end());
            true
        };
        while let Err(error) = partition.log.visit(next.get()..partition.log.end(), &mut visit).await {
            match &error {
                ReadError::Damaged(range) if partition.is_beyond_repair(range) => {
                    tracing::error!("{partition}: {error}, so what it holds may go back to an older state");
                    next.set(range.end);
                }
                _ => sleep(LOAD_RETRY_PAUSE).await,
            }
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded.get()
    }

    pub fn begin_serving(&self) {
        self.is_loaded.set(true);
        self.partition.progress.notify();
    }

    pub async fn serving(&self) -> Result<(), Refusal> {
        timeout(LOAD_PATIENCE, self.partition.progress.wait_until(|| self.is_loaded.get() || !self.lasts())).await;
        match (self.lasts(), self.is_loaded.get()) {
            (false, _) => Err(ErrorCode::NotCoordinator.into()),
            (_, false) => Err(ErrorCode::CoordinatorLoadInProgress.into()),
            _ => Ok(()),
        }
    }

    /// A small request can write much, so it waits like a producer while the followers are far behind.
    pub async fn writable(&self, patience: Duration) -> Result<(), Refusal> {
        timeout(patience, self.shard.budgets.uncommitted.wait_for_room()).await.ok_or_else(|| self.not_available())?;
        self.serving().await?;
        if self.can_commit() { Ok(()) } else { Err(self.not_available()) }
    }

    pub fn can_commit(&self) -> bool {
        !self.shard.is_short_of_space() && self.partition.leading().is_some_and(|leading| leading.rules.has_min_isr())
    }

    fn not_available(&self) -> Refusal {
        let reason = format!("{} has too few replicas in sync, or no disk space", self.partition);
        Refusal::new(ErrorCode::CoordinatorNotAvailable, reason)
    }

    /// Gives where the log then ends.
    pub fn append(&self, batch: Batch) -> Offset {
        self.shard.lead(&self.partition, |leading| self.shard.write(&self.partition, leading, batch));
        self.shard.stir(&self.partition);
        self.partition.log.end()
    }

    pub async fn committed(&self, end: Offset, patience: Duration) -> Result<(), Refusal> {
        let outcome = || match () {
            _ if !self.lasts() => Some(Err(ErrorCode::NotCoordinator.into())),
            _ if self.partition.log.high_watermark() >= end => Some(Ok(())),
            _ => (!self.can_commit()).then(|| Err(self.not_available())),
        };
        timeout(patience, self.partition.progress.wait_for(outcome)).await.unwrap_or_else(|| Err(self.not_available()))
    }
}
