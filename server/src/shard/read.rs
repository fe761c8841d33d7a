//! What consumers may ask of an owner shard. They get only what is committed, and from the leader
//! unless reading from followers is turned on.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use kafka_protocol::protocol::StrBytes;
use ringwake_log::ReadError;
use ringwake_runtime::now;
use ringwake_wire::batch::Entry;
use ringwake_wire::{Epoch, ErrorCode, NodeId, Offset, PartitionId, ProducerId, Refusal};

use super::{Leading, Partition, Reply, Role, Shard};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    Uncommitted,
    Committed,
}

impl Isolation {
    pub fn of_level(level: i8) -> Self {
        if level == 1 { Self::Committed } else { Self::Uncommitted }
    }

    pub fn readable_end(self, high_watermark: Offset, last_stable: Offset) -> Offset {
        if self == Self::Committed { last_stable } else { high_watermark }
    }
}

#[derive(Clone, Copy)]
pub struct Read {
    /// The leader epoch that the client knows, if any.
    pub epoch: Epoch,
    pub offset: Offset,
    pub max_bytes: usize,
}

/// A client that can be sent to a follower, with its rack, which may be empty.
pub type Reader = Option<StrBytes>;

pub struct ReadOutcome {
    pub high_watermark: Offset,
    pub last_stable: Offset,
    pub log_start: Offset,
    pub preferred_replica: Option<NodeId>,
    /// This is a follower, which does not yet know that the offset is committed.
    pub is_ahead: bool,
    /// The client may read on past the entries.
    pub has_more: bool,
    pub entries: Vec<Entry>,
    /// The transactions among them that were aborted, each with its first offset, if they were asked for.
    pub aborted: Vec<(ProducerId, Offset)>,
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
            ReadError::Expired if self.leading().is_some() => ErrorCode::OffsetOutOfRange,
            ReadError::Changed | ReadError::Expired => ErrorCode::NotLeaderOrFollower,
            ReadError::Damaged(range) if self.is_beyond_repair(range) => ErrorCode::CorruptMessage,
            ReadError::Damaged(_) | ReadError::Unavailable(_) => ErrorCode::KafkaStorageError,
        };
        Refusal::new(code, format!("{self}: {error}"))
    }
}

impl Shard {
    /// The partition, if this broker leads it in the epoch that the client expects.
    pub async fn leader_of(&self, id: PartitionId, expected: Epoch) -> Result<Rc<Partition>, Refusal> {
        self.replica_of(id, expected, false).await
    }

    async fn replica_of(&self, id: PartitionId, expected: Epoch, may_follow: bool) -> Result<Rc<Partition>, Refusal> {
        self.changed.wait_until(|| !self.opening.borrow().contains(&id) || self.store.is_short_of_space()).await;
        let current =
            self.image.borrow().partition(id).map(|(_, state)| state.epoch).filter(|_| expected != Epoch::NONE);
        match self.partition(id) {
            _ if current.is_some_and(|current| expected < current) => Err(ErrorCode::FencedLeaderEpoch.into()),
            _ if current.is_some_and(|current| expected > current) => Err(ErrorCode::UnknownLeaderEpoch.into()),
            Some(partition) if partition.leading().is_some_and(|leading| self.is_in_touch(&leading)) => Ok(partition),
            Some(partition) if may_follow && self.follows_closely(&partition) => Ok(partition),
            _ => Err(ErrorCode::NotLeaderOrFollower.into()),
        }
    }

    /// A follower that is out of sync or cut off would keep its consumers waiting for ever.
    fn follows_closely(&self, partition: &Partition) -> bool {
        let in_sync =
            self.image.borrow().partition(partition.id).is_some_and(|(_, state)| state.isr.contains(&self.config.node));
        in_sync
            && matches!(&*partition.role.borrow(), Role::Follower(following) if now() < following.link.heard_at() + self.session_timeout())
    }

    /// The in-sync follower in the client's rack that is furthest along, if it holds the offset and the leader is in
    /// another rack.
    fn nearer_replica(&self, leading: &Leading, rack: &str, offset: Offset) -> Option<NodeId> {
        (!rack.is_empty() && self.config.rack.as_deref() != Some(rack)).then_some(())?;
        let image = self.image.borrow();
        let candidates = leading.subscriptions.iter().filter(|subscription| {
            leading.rules.assignment().isr.contains(&subscription.follower)
                && image.brokers[&subscription.follower].rack.as_deref() == Some(rack)
                && (subscription.bounds.get().start..=subscription.flushed.get()).contains(&offset)
                && subscription.feed().is_some()
        });
        candidates.max_by_key(|subscription| subscription.flushed.get()).map(|subscription| subscription.follower)
    }

    /// Reads up to `max_bytes` in all, but always a first batch.
    pub async fn read(
        self: Rc<Self>,
        reads: Vec<(PartitionId, Read)>,
        mut max_bytes: usize,
        reader: Reader,
        isolation: Isolation,
    ) -> Vec<Result<ReadOutcome, Refusal>> {
        let reader = reader.filter(|_| self.config.follower_reads);
        let (mut outcomes, mut any) = (Vec::with_capacity(reads.len()), false);
        for (id, read) in reads {
            let outcome = self
                .read_one(id, Read { max_bytes: read.max_bytes.min(max_bytes), ..read }, any, &reader, isolation)
                .await;
            let bytes = outcome.iter().flat_map(|outcome| &outcome.entries).map(|entry| entry.batch.size()).sum();
            // Looking for a batch small enough for what is left would read every other partition from disk.
            let is_full = max_bytes <= read.max_bytes
                && outcome.as_ref().is_ok_and(|outcome| outcome.has_more && outcome.preferred_replica.is_none());
            (max_bytes, any) = (if is_full { 0 } else { max_bytes.saturating_sub(bytes) }, any || bytes > 0);
            outcomes.push(outcome);
        }
        outcomes
    }

    async fn read_one(
        &self,
        id: PartitionId,
        read: Read,
        must_fit: bool,
        reader: &Reader,
        isolation: Isolation,
    ) -> Result<ReadOutcome, Refusal> {
        let partition = self.replica_of(id, read.epoch, reader.is_some()).await?;
        let (log, leads) = (&partition.log, partition.leading().is_some());
        let (high_watermark, last_stable, log_start) = (log.high_watermark(), log.last_stable(), log.start());
        // Only the leader may say that an offset is out of range, since the client then jumps.
        if read.offset < log_start || (leads && read.offset > log.end()) {
            return Err(partition.refuse_read(&ReadError::Expired).kind().into());
        }
        let nearer = |rack: &StrBytes| self.nearer_replica(&*partition.leading()?, rack, read.offset);
        let (preferred_replica, is_ahead) = (reader.as_ref().and_then(nearer), !leads && read.offset > high_watermark);
        let (mut entries, mut aborted) = (vec![], vec![]);
        if preferred_replica.is_none() && (read.max_bytes > 0 || !must_fit) {
            let found = match isolation {
                Isolation::Committed => log.read_stable(read.offset..last_stable, read.max_bytes).await,
                Isolation::Uncommitted => {
                    log.read(read.offset..high_watermark, read.max_bytes).await.map(|read| (read, vec![]))
                }
            };
            (entries, aborted) = found.map_err(|error| partition.refuse_read(&error))?;
            // Of the batches that compaction has emptied, a client needs only the last, to move on.
            let last = entries.last().map(|entry| entry.offset);
            entries.retain(|entry| {
                (!must_fit || entry.batch.size() <= read.max_bytes)
                    && (entry.batch.record_count() > 0 || Some(entry.offset) == last)
            });
        }
        let aborted = aborted.into_iter().map(|ended| (ended.producer.id, ended.first)).collect();
        let has_more =
            entries.last().map_or(read.offset, Entry::end) < isolation.readable_end(high_watermark, last_stable);
        Ok(ReadOutcome {
            has_more,
            high_watermark,
            last_stable,
            log_start,
            preferred_replica,
            is_ahead,
            entries,
            aborted,
        })
    }

    /// Drops `watcher`'s reply when any high watermark has passed the one seen, or a role ends.
    pub fn watch(&self, seen: Vec<(PartitionId, Offset)>, watcher: Watcher) {
        let (watcher, now) = (Rc::new(watcher), now());
        for (id, high_watermark) in seen {
            let partition = self.partition(id).filter(|partition| partition.log.high_watermark() == high_watermark);
            let Some(partition) = partition.filter(|partition| !matches!(*partition.role.borrow(), Role::Idle)) else {
                return watcher.wake();
            };
            let watchers = &mut *partition.watchers.borrow_mut();
            watchers.retain(|other| other.connection != watcher.connection && now < other.deadline);
            watchers.push(watcher.clone());
        }
    }
}
