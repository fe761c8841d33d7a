//! What consumers may ask of an owner shard. Only the leader answers, and only with what is committed.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use ringwake_log::ReadError;
use ringwake_runtime::now;
use ringwake_wire::batch::Entry;
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, Refusal};

use super::{Partition, Reply, Shard};

#[derive(Clone, Copy)]
pub struct Read {
    /// The leader epoch that the client knows, if any.
    pub epoch: Epoch,
    pub offset: Offset,
    pub max_bytes: usize,
}

pub struct ReadOutcome {
    pub high_watermark: Offset,
    pub entries: Vec<Entry>,
}

/// A fetch that waits for any of its partitions on this shard.
pub struct Watcher {
    /// The connection's shard and serial. A connection waits for one fetch at a time.
    pub connection: (usize, u64),
    pub deadline: Instant,
    pub reply: Cell<Option<Reply<()>>>,
}

impl Watcher {
    pub(super) fn wake(&self) {
        self.reply.take();
    }
}

impl Partition {
    pub fn refuse_read(&self, error: &ReadError) -> Refusal {
        // Once no peer has a good copy, asking again will not help, and clients must be told.
        let code = match error {
            ReadError::Changed => ErrorCode::NotLeaderOrFollower,
            ReadError::Damaged(range) if self.is_beyond_repair(range) => ErrorCode::CorruptMessage,
            ReadError::Damaged(_) | ReadError::Unavailable(_) => ErrorCode::KafkaStorageError,
        };
        Refusal::new(code, format!("{self}: {error}"))
    }
}

impl Shard {
    /// The partition, if this broker leads it in the epoch that the client expects.
    pub async fn leader_of(&self, id: PartitionId, expected: Epoch) -> Result<Rc<Partition>, Refusal> {
        self.changed.wait_until(|| !self.opening.borrow().contains(&id) || self.store.is_short_of_space()).await;
        let current = self.image.borrow().partition(id).map(|(_, state)| state.epoch).filter(|_| expected.0 >= 0);
        match self.partition(id) {
            _ if current.is_some_and(|current| expected < current) => Err(ErrorCode::FencedLeaderEpoch.into()),
            _ if current.is_some_and(|current| expected > current) => Err(ErrorCode::UnknownLeaderEpoch.into()),
            Some(partition) if partition.leading().is_some_and(|leading| self.is_in_touch(&leading)) => Ok(partition),
            _ => Err(ErrorCode::NotLeaderOrFollower.into()),
        }
    }

    /// Reads up to `max_bytes` in all, but always a first batch.
    pub async fn read(
        self: Rc<Self>,
        reads: Vec<(PartitionId, Read)>,
        mut max_bytes: usize,
    ) -> Vec<Result<ReadOutcome, Refusal>> {
        let (mut outcomes, mut any) = (Vec::with_capacity(reads.len()), false);
        for (id, read) in reads {
            let outcome = self.read_one(id, Read { max_bytes: read.max_bytes.min(max_bytes), ..read }, any).await;
            let bytes = outcome.iter().flat_map(|outcome| &outcome.entries).map(|entry| entry.batch.size()).sum();
            (max_bytes, any) = (max_bytes.saturating_sub(bytes), any || bytes > 0);
            outcomes.push(outcome);
        }
        outcomes
    }

    async fn read_one(&self, id: PartitionId, read: Read, must_fit: bool) -> Result<ReadOutcome, Refusal> {
        let partition = self.leader_of(id, read.epoch).await?;
        let (log, high_watermark) = (&partition.log, partition.log.high_watermark());
        if read.offset.0 < 0 || read.offset > log.end() {
            return Err(ErrorCode::OffsetOutOfRange.into());
        } else if must_fit && read.max_bytes == 0 {
            return Ok(ReadOutcome { high_watermark, entries: vec![] });
        }
        let mut entries = log
            .read(read.offset..high_watermark, read.max_bytes)
            .await
            .map_err(|error| partition.refuse_read(&error))?;
        entries.retain(|entry| !must_fit || entry.batch.size() <= read.max_bytes);
        Ok(ReadOutcome { high_watermark, entries })
    }

    /// Drops `watcher`'s reply when any high watermark has passed the one seen, or a leadership ends.
    pub fn watch(&self, seen: Vec<(PartitionId, Offset)>, watcher: Watcher) {
        let (watcher, now) = (Rc::new(watcher), now());
        for (id, high_watermark) in seen {
            let partition = self.partition(id).filter(|partition| partition.log.high_watermark() == high_watermark);
            let Some(mut leading) = partition.as_ref().and_then(|partition| partition.leading()) else {
                return watcher.wake();
            };
            leading.watchers.retain(|other| other.connection != watcher.connection && now < other.deadline);
            leading.watchers.push(watcher.clone());
        }
    }
}
