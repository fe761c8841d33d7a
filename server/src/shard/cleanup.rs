//! Retention and compaction. A leader decides how far each goes, and its followers go as far.

use std::rc::Rc;
use std::time::Duration;
use std::time::Instant;

use ringwake_controller::settings::{CLEANER_BACKOFF, CLEANER_MEMORY};
use ringwake_log::Log;
use ringwake_replica::Bounds;
use ringwake_runtime::{now, sleep, timeout_at};
use ringwake_wire::{Epoch, ErrorCode, NodeId, Offset, PartitionId, Refusal};

use super::{Leading, Partition, Phase, Shard};

/// Stands for the high watermark in a request to delete records.
const ALL_COMMITTED: Offset = Offset(-1);

impl Leading {
    /// The lowest `figure` among these replicas, which include the leader. One that has not reported counts as 0.
    fn least_durable(&self, replicas: &[NodeId], log: &Log, figure: impl Fn(Bounds) -> Offset) -> Offset {
        let reports = self.subscriptions.iter().filter(|subscription| replicas.contains(&subscription.follower));
        let figures: Vec<_> =
            reports.map(|subscription| subscription.bounds.get()).chain([log.durable_bounds()]).map(figure).collect();
        figures.iter().copied().min().filter(|_| figures.len() == replicas.len()).unwrap_or_default()
    }
}

impl Shard {
    pub(super) async fn enforce_retention(self: Rc<Self>) {
        loop {
            sleep(self.config.retention_interval).await;
            for partition in self.all_partitions() {
                let Some(policy) = self.policy(partition.id.topic).filter(|_| self.may_clean(&partition)) else {
                    continue;
                };
                partition.log.write_out_and_roll(policy.segment_ms).await;
                // The settings may have changed meanwhile.
                let retention = self.policy(partition.id.topic).and_then(|policy| policy.retention);
                if let Some((leading, retention)) = partition.leading().zip(retention) {
                    let start = partition.log.retained_from(retention);
                    if start > partition.log.start() {
                        tracing::info!(
                            event = "retention",
                            "{partition}: the records below offset {start} have expired"
                        );
                        partition.log.raise_start(start);
                        leading.wake_followers();
                    }
                }
            }
        }
    }

    fn may_clean(&self, partition: &Partition) -> bool {
        self.phase.get() == Phase::Serving && !partition.reshaping.get()
    }

    pub(super) async fn keep_compacting(self: Rc<Self>) {
        if !self.config.compacts {
            return;
        }
        loop {
            let due = now() + Duration::from_millis(self.setting(CLEANER_BACKOFF).clamp(1, u32::MAX.into()));
            while now() < due
                && let Some(id) =
                    timeout_at(due, self.upkeep_needed.wait_for(|| self.to_compact.borrow_mut().pop_first())).await
            {
                if let Some(partition) = self.partition(id) {
                    self.compact(&partition).await;
                }
            }
            for partition in self.all_partitions() {
                self.compact(&partition).await;
            }
        }
    }

    async fn compact(&self, partition: &Partition) {
        let Some(policy) = self.policy(partition.id.topic).filter(|_| self.may_clean(partition)) else { return };
        let Some(rules) = &policy.compaction else { return };
        let (log, before) = (&partition.log, partition.log.bounds());
        log.write_out_and_roll(policy.segment_ms).await;
        let target = partition.leading().map_or(partition.leader_compacted.get(), |leading| {
            let replicas = &leading.rules.assignment().replicas;
            log.note_compacted_everywhere(leading.least_durable(replicas, log, |bounds| bounds.compacted));
            log.compaction_target(rules)
        });
        let key_bytes = self.setting(CLEANER_MEMORY) as usize / self.config.shards.len();
        log.compact(target, rules, key_bytes.min(self.config.memory.shard_share_bytes())).await;
        if log.bounds().compacted > before.compacted {
            tracing::info!(event = "compaction", "{partition}: compacted up to offset {}", log.bounds().compacted);
        }
        if let Some(leading) = partition.leading().filter(|_| log.bounds() != before) {
            leading.wake_followers();
        }
    }

    pub fn follow_bounds(&self, partition: &Partition, leader: &Bounds) {
        partition.log.adopt_bounds(leader);
        if partition.leader_compacted.replace(leader.compacted) < leader.compacted {
            self.to_compact.borrow_mut().insert(partition.id);
            self.upkeep_needed.notify();
        }
    }

    /// Raises a log's start as a client asks, and gives the new start.
    pub async fn delete_records(self: Rc<Self>, id: PartitionId, below: Offset) -> Result<Offset, Refusal> {
        let partition = self.leader_of(id, Epoch::NONE).await?;
        let (log, leading) = (&partition.log, partition.leading().expect("it leads"));
        if self.policy(id.topic).is_some_and(|policy| policy.compaction.is_some() && policy.retention.is_none()) {
            return Err(ErrorCode::PolicyViolation.into());
        }
        let below = if below == ALL_COMMITTED { log.high_watermark() } else { below };
        if !(Offset(0)..=log.high_watermark()).contains(&below) {
            return Err(ErrorCode::OffsetOutOfRange.into());
        }
        log.raise_start(below);
        leading.wake_followers();
        Ok(log.start())
    }

    /// Waits until no in-sync replica can come back with a lower start.
    pub async fn await_start(
        self: Rc<Self>,
        id: PartitionId,
        (start, deadline): (Offset, Instant),
    ) -> Result<Offset, Refusal> {
        let partition = self.leader_of(id, Epoch::NONE).await?;
        let outcome = || {
            let Some(leading) = partition.leading() else { return Some(Err(ErrorCode::NotLeaderOrFollower.into())) };
            let least = leading.least_durable(&leading.rules.assignment().isr, &partition.log, |bounds| bounds.start);
            (least >= start).then_some(Ok(least))
        };
        timeout_at(deadline, partition.progress.wait_for(outcome))
            .await
            .unwrap_or(Err(ErrorCode::RequestTimedOut.into()))
    }
}
