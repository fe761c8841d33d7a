//! The groups of one partition of the internal topic, for one epoch of its leadership.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use ringwake_log::ReadError;
use ringwake_runtime::sync::{Charge, Event, race};
use ringwake_runtime::{Task, now, sleep, spawn, timeout, timeout_at, wall_clock_ms, yield_now};
use ringwake_wire::batch::{BatchBuilder, Entry};
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, Refusal};

use super::group::Replay;
use super::records::{self, Change};
use super::{Group, Members, TOPIC, Turn, Waiter};
use crate::rights::Rights;
use crate::shard::{Partition, Shard};

/// A request waits this long for the groups to be read, and is then told to ask again.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
const LOAD_RETRY_PAUSE: Duration = Duration::from_millis(200);
/// One event's changes share a batch, and so stand or fall together, up to this size.
const MAX_BATCH_BYTES: usize = 16 << 20;
const GROUP_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Answered at once: it says only whether the member should join again.
    Liveness,
    /// Answered once all that the group has written is committed.
    Read,
    /// The same, and refused beforehand while nothing can be committed.
    Write,
}

/// Kept by a leader. Dropping it ends the coordinator, and sends whoever waits there to look for the next.
pub struct Coordination {
    coordinator: Rc<Coordinator>,
    _task: Task,
}

struct Held {
    group: Group,
    /// Where its last record ends.
    written_to: Offset,
    wake_at: Option<Instant>,
    members_weight: usize,
    memory: Charge,
}

struct Coordinator {
    shard: Rc<Shard>,
    partition: Rc<Partition>,
    epoch: Epoch,
    groups: RefCell<BTreeMap<String, Held>>,
    /// Where the records end that say of any other group that it does not exist.
    absent_since: Cell<Offset>,
    is_loaded: Cell<bool>,
    timers: RefCell<BTreeSet<(Instant, String)>>,
    changed: Event,
}

impl Coordination {
    /// `None` for a partition of any other topic.
    pub fn start(shard: &Rc<Shard>, partition: &Rc<Partition>, epoch: Epoch) -> Option<Self> {
        (partition.topic_name == TOPIC).then(|| {
            let ((groups, is_loaded, timers, changed), absent_since) = (Default::default(), partition.log.end().into());
            let (shard, partition) = (shard.clone(), partition.clone());
            let coordinator =
                Rc::new(Coordinator { shard, partition, epoch, groups, absent_since, is_loaded, timers, changed });
            let running = coordinator.clone();
            let run = async move {
                running.load().await;
                race(running.keep_time(), running.expire_offsets()).await;
            };
            Self { coordinator, _task: spawn(run) }
        })
    }
}

impl Drop for Coordination {
    fn drop(&mut self) {
        self.coordinator.groups.take();
    }
}

impl Shard {
    async fn coordinator(&self, id: PartitionId) -> Result<Rc<Coordinator>, Refusal> {
        let find = |partition: Rc<Partition>| Some(partition.leading()?.coordination.as_ref()?.coordinator.clone());
        let coordinator = self.leader_of(id, Epoch::NONE).await.ok().and_then(find).ok_or(ErrorCode::NotCoordinator)?;
        timeout(LOAD_PATIENCE, coordinator.changed.wait_until(|| coordinator.is_loaded.get())).await;
        match (coordinator.partition.leads_in(coordinator.epoch), coordinator.is_loaded.get()) {
            (false, _) => Err(ErrorCode::NotCoordinator.into()),
            (_, false) => Err(ErrorCode::CoordinatorLoadInProgress.into()),
            _ => Ok(coordinator),
        }
    }

    /// Runs a request on a group, which need not exist. `request` answers through the waiter, now or later.
    pub async fn serve_group<R>(
        &self,
        id: PartitionId,
        group_id: &str,
        access: Access,
        request: impl FnOnce(&mut Group, &mut Turn<'_>, Waiter<R>) -> Result<(), Refusal>,
    ) -> Result<R, Refusal> {
        // A small request can write much, so it waits like a producer while the followers are far behind.
        if access == Access::Write && self.budgets.uncommitted.available() == 0 {
            timeout(self.config.groups.commit_timeout, self.budgets.uncommitted.wait_for_room())
                .await
                .ok_or_else(not_available)?;
        }
        let coordinator = self.coordinator(id).await?;
        if access == Access::Write && !coordinator.can_commit() {
            return Err(not_available());
        }
        let (waiter, answered) = oneshot::channel();
        let answer = match coordinator.turn(group_id, |group, turn| request(group, turn, Waiter(waiter))) {
            Ok(()) => answered.await.unwrap_or(Err(ErrorCode::NotCoordinator.into())),
            Err(refusal) => Err(refusal),
        };
        if access != Access::Liveness {
            let written_to = coordinator.groups.borrow().get(group_id).map(|held| held.written_to);
            coordinator.committed(written_to.unwrap_or(coordinator.absent_since.get())).await?;
        }
        answer
    }

    /// What `describe` says of each group that this shard coordinates.
    pub async fn list_groups<R>(&self, describe: impl Fn(&str, &Group) -> Option<R>) -> Result<Vec<R>, Refusal> {
        let (image, mut listed) = (self.image(), vec![]);
        for (id, _) in image.topic_named(TOPIC).into_iter().flat_map(|topic| topic.numbered()) {
            match self.coordinator(id).await {
                Ok(coordinator) => {
                    listed.extend(coordinator.groups.borrow().iter().filter_map(|(id, held)| describe(id, &held.group)))
                }
                Err(refusal) if refusal.kind() == ErrorCode::NotCoordinator => {}
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(listed)
    }
}

fn not_available() -> Refusal {
    Refusal::new(ErrorCode::CoordinatorNotAvailable, format!("{TOPIC} has too few replicas in sync, or no disk space"))
}

impl Coordinator {
    fn can_commit(&self) -> bool {
        !self.shard.is_short_of_space() && self.partition.leading().is_some_and(|leading| leading.rules.has_min_isr())
    }

    async fn committed(&self, end: Offset) -> Result<(), Refusal> {
        let outcome = || match () {
            _ if !self.partition.leads_in(self.epoch) => Some(Err(ErrorCode::NotCoordinator.into())),
            _ if self.partition.log.high_watermark() >= end => Some(Ok(())),
            _ => (!self.can_commit()).then(|| Err(not_available())),
        };
        let waiting = self.partition.progress.wait_for(outcome);
        timeout(self.shard.config.groups.commit_timeout, waiting).await.unwrap_or_else(|| Err(not_available()))
    }

    /// Gives the group one event, and does what follows from it.
    fn turn<T>(&self, group_id: &str, event: impl FnOnce(&mut Group, &mut Turn<'_>) -> T) -> T {
        let (mut groups, image, budget) = (self.groups.borrow_mut(), self.shard.image(), &self.shard.budgets.groups);
        if !groups.contains_key(group_id) {
            let (written_to, memory) = (self.absent_since.get(), budget.charge(0));
            groups.insert(
                group_id.into(),
                Held { group: Group::default(), written_to, wake_at: None, members_weight: 0, memory },
            );
        }
        let held = groups.get_mut(group_id).expect("inserted above");
        let (config, has_room) = (&self.shard.config.groups, budget.available() > 0);
        let mut turn = Turn {
            group_id,
            now: now(),
            now_ms: wall_clock_ms(),
            image: &image,
            config,
            rights: Rights::of_anyone(&self.shard.config),
            has_room,
            wake_at: None,
            changes: vec![],
            members_changed: false,
        };
        let output = event(&mut held.group, &mut turn);
        if turn.members_changed || turn.changes.iter().any(|change| change.is_of_members) {
            held.members_weight = held.group.members_weight();
        }
        // Each record repeats the id, and deleting the group writes them all at once.
        let ids_weight = (1 + held.group.record_count()) * group_id.len();
        held.memory.set(GROUP_BYTES + ids_weight + held.members_weight + held.group.offsets.weight());
        if !turn.changes.is_empty() {
            held.written_to = self.write(turn.now_ms, &turn.changes);
        }
        let is_gone = matches!(held.group.members, Members::Unknown);
        let wake_at = turn.wake_at.into_iter().chain(held.wake_at).min().filter(|_| !is_gone);
        if wake_at != held.wake_at {
            let mut timers = self.timers.borrow_mut();
            std::mem::replace(&mut held.wake_at, wake_at).inspect(|old| _ = timers.remove(&(*old, group_id.into())));
            timers.extend(wake_at.map(|wake_at| (wake_at, group_id.into())));
            self.changed.notify();
        }
        if is_gone {
            self.absent_since.set(held.written_to);
            groups.remove(group_id);
        }
        output
    }

    fn write(&self, now_ms: i64, mut changes: &[Change]) -> Offset {
        while !changes.is_empty() {
            let mut batch = BatchBuilder::new(0);
            while batch.size() < MAX_BATCH_BYTES
                && let Some(Change { key, value, .. }) = changes.split_off_first()
            {
                batch.push_keyed(
                    now_ms,
                    Some(key),
                    value.as_ref().map(|value| [&value[..]]).as_ref().map(|pieces| &pieces[..]),
                );
            }
            self.shard.lead(&self.partition, |leading| self.shard.write(&self.partition, leading, batch.into_batch()));
        }
        self.shard.stir(&self.partition);
        self.partition.log.end()
    }

    /// Reads the whole log, what is not yet committed too: this leader will commit that before it answers.
    async fn load(&self) {
        let (log, mut groups) = (&self.partition.log, BTreeMap::<String, Replay>::new());
        let next = Cell::new(Offset(0));
        let mut replay = |entry: &Entry| {
            let mut is_understood = true;
            let walked = entry.batch.for_each_record(|record, _| {
                let Some((group_id, key)) = record.key.and_then(records::decode_key) else {
                    return is_understood = false;
                };
                let group = groups.entry(group_id.into()).or_default();
                is_understood &= group.apply(key, record.value).is_some();
                if group.is_empty() {
                    groups.remove(group_id);
                }
            });
            if walked.is_err() || !is_understood {
                tracing::error!(
                    "{}: passing over what cannot be understood at offset {}",
                    self.partition,
                    entry.offset
                );
            }
            next.set(entry.end());
            true
        };
        while let Err(error) = log.visit(next.get()..log.end(), &mut replay).await {
            match &error {
                ReadError::Damaged(range) if self.partition.is_beyond_repair(range) => {
                    tracing::error!("{}: {error}, so groups may go back to older offsets", self.partition);
                    next.set(range.end);
                }
                _ => sleep(LOAD_RETRY_PAUSE).await,
            }
        }
        for (group_id, replay) in groups {
            self.turn(&group_id, |group, turn| {
                (*group, turn.members_changed) = (replay.finish(), true);
                group.resume(turn);
            });
        }
        self.is_loaded.set(true);
        self.changed.notify();
    }

    async fn keep_time(&self) {
        let first = || self.timers.borrow().first().map(|(wake_at, _)| *wake_at);
        loop {
            let wake_at = self.changed.wait_for(first).await;
            if timeout_at(wake_at, self.changed.wait_until(|| first() != Some(wake_at))).await.is_none() {
                let (_, group_id) = self.timers.borrow_mut().pop_first().expect("it has not changed");
                self.groups.borrow_mut().entry(group_id.clone()).and_modify(|held| held.wake_at = None);
                self.turn(&group_id, Group::tick);
                yield_now().await;
            }
        }
    }

    async fn expire_offsets(&self) {
        loop {
            sleep(self.shard.config.groups.expiry_interval).await;
            let group_ids: Vec<_> = self.groups.borrow().keys().cloned().collect();
            for group_id in group_ids.iter().take_while(|_| self.can_commit()) {
                self.turn(group_id, Group::expire);
                yield_now().await;
            }
        }
    }
}
