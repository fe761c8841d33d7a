//! The groups of one partition of the internal topic, for one epoch of its leadership.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use futures_channel::oneshot;
use ringwake_runtime::sync::{Charge, Event, race};
use ringwake_runtime::{Task, now, sleep, spawn, timeout_at, wall_clock_ms, yield_now};
use ringwake_wire::batch::{BatchBuilder, Entry, Marker, Outcome, Sequence};
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, ProducerId, Refusal};

use super::group::Replay;
use super::records::{self, Change};
use super::{Group, Members, Turn, Waiter};
use crate::internal::{Internal, Tenure};
use crate::rights::Rights;
use crate::shard::{self, Shard};
use crate::transactions::Claim;

/// One event's changes share a batch, and so stand or fall together, up to this size.
const MAX_BATCH_BYTES: usize = 16 << 20;
const GROUP_BYTES: usize = 512;

#[derive(Clone, PartialEq, Eq)]
pub enum Access {
    /// Answered at once: it says only whether the member should join again.
    Liveness,
    /// Answered once all that the group has written is committed.
    Read,
    /// The same, and refused beforehand while nothing can be committed.
    Write,
    /// A write that counts once this transaction commits.
    InTransaction(Claim),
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
    tenure: Tenure,
    groups: RefCell<BTreeMap<String, Held>>,
    /// Where the records end that say of any other group that it does not exist.
    absent_since: Cell<Offset>,
    /// The groups that each open transaction has offsets in.
    in_transaction: RefCell<BTreeMap<ProducerId, BTreeSet<String>>>,
    timers: RefCell<BTreeSet<(Instant, String)>>,
    changed: Event,
}

impl Coordination {
    pub fn start(tenure: Tenure) -> Self {
        let ((groups, in_transaction, timers, changed), absent_since) =
            (Default::default(), tenure.partition.log.end().into());
        let coordinator = Rc::new(Coordinator { tenure, groups, absent_since, in_transaction, timers, changed });
        let running = coordinator.clone();
        let run = async move {
            running.load().await;
            race(running.keep_time(), running.expire_offsets()).await;
        };
        Self { coordinator, _task: spawn(run) }
    }

    pub fn is_loaded(&self) -> bool {
        self.coordinator.tenure.is_loaded()
    }

    /// The marker has been appended.
    pub fn end_transaction(&self, marker: Marker) {
        self.coordinator.end_transaction(marker.producer.id, marker.outcome);
    }
}

impl Drop for Coordination {
    fn drop(&mut self) {
        self.coordinator.groups.take();
    }
}

impl Shard {
    async fn coordinator(&self, id: PartitionId) -> Result<Rc<Coordinator>, Refusal> {
        let partition = self.leader_of(id, Epoch::NONE).await.or(Err(ErrorCode::NotCoordinator))?;
        let coordinator = match &partition.leading().expect("it leads").coordination {
            Some(shard::Coordination::Groups(coordination)) => coordination.coordinator.clone(),
            _ => return Err(ErrorCode::NotCoordinator.into()),
        };
        coordinator.tenure.serving().await.map(|()| coordinator)
    }

    /// A marker that was appended while the groups were being read would be missed.
    pub async fn await_groups(&self, id: PartitionId) -> Result<(), Refusal> {
        self.coordinator(id).await.map(drop)
    }

    /// Runs a request on a group, which need not exist. `request` answers through the waiter, now or later.
    pub async fn serve_group<R>(
        self: &Rc<Self>,
        id: PartitionId,
        group_id: &str,
        access: Access,
        request: impl FnOnce(&mut Group, &mut Turn<'_>, Waiter<R>) -> Result<(), Refusal>,
    ) -> Result<R, Refusal> {
        let (coordinator, patience) = (self.coordinator(id).await?, self.config.groups.commit_timeout);
        let (tenure, partition) = (&coordinator.tenure, &coordinator.tenure.partition);
        let mut writer = None;
        if let Access::InTransaction(claim) = &access {
            let enlisted = self.enlist_one(partition, claim).await?;
            tenure.writable(patience).await?;
            self.lead(partition, |leading| self.enter_transaction(partition, leading, claim.producer, enlisted))
                .transpose()?;
            writer = Some(claim.producer);
        } else if access == Access::Write {
            tenure.writable(patience).await?;
        }
        let (waiter, answered) = oneshot::channel();
        let request = |group: &mut Group, turn: &mut Turn<'_>| {
            turn.transaction = writer;
            request(group, turn, Waiter(waiter))
        };
        let answer = match coordinator.turn(group_id, request) {
            Ok(()) => answered.await.unwrap_or(Err(ErrorCode::NotCoordinator.into())),
            Err(refusal) => Err(refusal),
        };
        if access != Access::Liveness {
            let written_to = coordinator.groups.borrow().get(group_id).map(|held| held.written_to);
            tenure.committed(written_to.unwrap_or(coordinator.absent_since.get()), patience).await?;
        }
        answer
    }

    /// What `describe` says of each group that this shard coordinates.
    pub async fn list_groups<R>(&self, describe: impl Fn(&str, &Group) -> Option<R>) -> Result<Vec<R>, Refusal> {
        let (image, mut listed) = (self.image(), vec![]);
        for id in Internal::Groups.partitions(&image) {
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

impl Coordinator {
    /// Gives the group one event, and does what follows from it.
    fn turn<T>(&self, group_id: &str, event: impl FnOnce(&mut Group, &mut Turn<'_>) -> T) -> T {
        let (mut groups, image, budget) =
            (self.groups.borrow_mut(), self.tenure.shard.image(), &self.tenure.shard.budgets.groups);
        if !groups.contains_key(group_id) {
            let (written_to, memory) = (self.absent_since.get(), budget.charge(0));
            groups.insert(
                group_id.into(),
                Held { group: Group::default(), written_to, wake_at: None, members_weight: 0, memory },
            );
        }
        let held = groups.get_mut(group_id).expect("inserted above");
        let (config, has_room) = (&self.tenure.shard.config.groups, budget.available() > 0);
        let mut turn = Turn {
            group_id,
            now: now(),
            now_ms: wall_clock_ms(),
            image: &image,
            config,
            rights: Rights::of_anyone(&self.tenure.shard.config),
            has_room,
            wake_at: None,
            changes: vec![],
            members_changed: false,
            transaction: None,
        };
        let output = event(&mut held.group, &mut turn);
        if turn.members_changed || turn.changes.iter().any(|change| change.is_of_members) {
            held.members_weight = held.group.members_weight();
        }
        // Each record repeats the id, and deleting the group writes them all at once.
        let ids_weight = (1 + held.group.record_count()) * group_id.len();
        held.memory.set(GROUP_BYTES + ids_weight + held.members_weight + held.group.offsets.weight());
        if !turn.changes.is_empty() {
            held.written_to = self.write(&turn);
            if let Some(producer) = turn.transaction {
                self.in_transaction.borrow_mut().entry(producer.id).or_default().insert(group_id.into());
            }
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

    fn write(&self, turn: &Turn<'_>) -> Offset {
        let (now_ms, mut changes) = (turn.now_ms, &turn.changes[..]);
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
            if turn.transaction.is_some() {
                batch.set_transactional();
            }
            self.tenure.append(batch.into_batch_of(turn.transaction.map(Sequence::first_of)));
        }
        self.tenure.partition.log.end()
    }

    fn end_transaction(&self, producer: ProducerId, outcome: Outcome) {
        let group_ids = self.in_transaction.borrow_mut().remove(&producer);
        for group_id in group_ids.into_iter().flatten() {
            self.turn(&group_id, |group, _| group.offsets.end_transaction(producer, outcome));
        }
    }

    async fn load(&self) {
        let mut groups = BTreeMap::<String, Replay>::new();
        let replay = |entry: &Entry| {
            let (mut in_transaction, mut is_understood) = (self.in_transaction.borrow_mut(), true);
            if let Some(marker) = entry.batch.marker() {
                for group_id in in_transaction.remove(&marker.producer.id).into_iter().flatten() {
                    groups
                        .entry(group_id)
                        .and_modify(|group| group.offsets.end_transaction(marker.producer.id, marker.outcome));
                }
                return true;
            }
            let writer = entry.batch.transactional_writer().map(|producer| producer.id);
            let walked = entry.batch.for_each_record(|record, _| {
                let Some((group_id, key)) = record.key.and_then(records::decode_key) else {
                    return is_understood = false;
                };
                let group = groups.entry(group_id.into()).or_default();
                is_understood &= group.apply(key, record.value, writer).is_some();
                if group.is_empty() {
                    groups.remove(group_id);
                } else if let Some(writer) = writer {
                    in_transaction.entry(writer).or_default().insert(group_id.into());
                }
            });
            walked.is_ok() && is_understood
        };
        self.tenure.load(replay).await;
        for (group_id, replay) in groups.into_iter().filter(|(_, replay)| !replay.is_empty()) {
            self.turn(&group_id, |group, turn| {
                (*group, turn.members_changed) = (replay.finish(), true);
                group.resume(turn);
            });
        }
        // Damage may have taken a marker, and no other will come for that transaction.
        let log = &self.tenure.partition.log;
        let has_ended = |producer: &ProducerId| {
            log.knows_transactions() && !log.history().transactions.open().contains_key(producer)
        };
        let unmarked: Vec<_> = self.in_transaction.borrow().keys().copied().filter(has_ended).collect();
        unmarked.into_iter().for_each(|producer| self.end_transaction(producer, Outcome::Abort));
        self.tenure.begin_serving();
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
            sleep(self.tenure.shard.config.groups.expiry_interval).await;
            let group_ids: Vec<_> = self.groups.borrow().keys().cloned().collect();
            for group_id in group_ids.iter().take_while(|_| self.tenure.can_commit()) {
                self.turn(group_id, Group::expire);
                yield_now().await;
            }
        }
    }
}
