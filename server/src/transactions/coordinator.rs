//! The transactional ids of one partition of the internal topic, for one epoch of its leadership.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use ringwake_runtime::sync::{Charge, Event, race};
use ringwake_runtime::{Task, now, sleep, spawn, timeout_at, wall_clock_ms, yield_now};
use ringwake_wire::batch::{BatchBuilder, Entry, Marker};
use ringwake_wire::records::Record;
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, ProducerId, Refusal};

use super::questions::RETRY_PAUSE;
use super::{Question, Transaction, Turn};
use crate::internal::{self, Internal, Tenure};
use crate::shard::{self, Shard};

/// A kind of key that tools which read Kafka's pass over. The id follows it.
const KEY: [u8; 2] = 1000i16.to_be_bytes();
const COMMIT_PATIENCE: Duration = Duration::from_secs(5);
/// A request waits this long for the last transaction's markers, and is then told to ask again.
const MARKER_PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(500);
const ID_BYTES: usize = 384;
const PARTITION_BYTES: usize = 2 * size_of::<PartitionId>();

/// Kept by a leader. Dropping it ends the coordinator.
pub struct Coordination {
    coordinator: Rc<Coordinator>,
    _task: Task,
}

struct Held {
    transaction: Transaction,
    /// Where its last record ends.
    written_to: Offset,
    /// Notified when its markers have been written.
    ended: Rc<Event>,
    memory: Charge,
}

struct Coordinator {
    tenure: Tenure,
    ids: RefCell<BTreeMap<Rc<str>, Held>>,
    /// Where the records end that say of any other id that it does not exist.
    absent_since: Cell<Offset>,
    ongoing: RefCell<BTreeSet<Rc<str>>>,
    begun: Event,
}

impl Coordination {
    pub fn start(tenure: Tenure) -> Self {
        let ((ids, ongoing, begun), absent_since) = (Default::default(), tenure.partition.log.end().into());
        let coordinator = Rc::new(Coordinator { tenure, ids, absent_since, ongoing, begun });
        let running = coordinator.clone();
        let run = async move {
            running.load().await;
            race(running.abort_overdue(), running.expire_ids()).await;
        };
        Self { coordinator, _task: spawn(run) }
    }
}

impl Drop for Coordination {
    fn drop(&mut self) {
        self.coordinator.ids.take().values().for_each(|held| held.ended.notify());
    }
}

impl Shard {
    fn transaction_coordinator_in(&self, id: PartitionId) -> Option<Rc<Coordinator>> {
        match &self.partition(id)?.leading()?.coordination {
            Some(shard::Coordination::Transactions(coordination)) => Some(coordination.coordinator.clone()),
            _ => None,
        }
    }

    async fn transaction_coordinator(&self, id: PartitionId) -> Result<Rc<Coordinator>, Refusal> {
        let leading = self.leader_of(id, Epoch::NONE).await.ok();
        let coordinator = leading.and_then(|_| self.transaction_coordinator_in(id)).ok_or(ErrorCode::NotCoordinator)?;
        coordinator.tenure.serving().await.map(|()| coordinator)
    }

    /// Runs a request on a transactional id, which need not exist, and answers once what it saw is committed.
    pub async fn serve_transaction<R>(
        &self,
        id: PartitionId,
        transactional_id: &str,
        may_write: bool,
        request: impl Fn(&mut Transaction, &mut Turn<'_>) -> Result<R, ErrorCode>,
    ) -> Result<R, Refusal> {
        let (coordinator, deadline) = (self.transaction_coordinator(id).await?, now() + MARKER_PATIENCE);
        let answer = loop {
            if may_write {
                coordinator.tenure.writable(COMMIT_PATIENCE).await?;
                self.make_room_for_transactions();
            }
            coordinator.tenure.serving().await?;
            match coordinator.turn(transactional_id, &request) {
                Err(ErrorCode::ConcurrentTransactions) if now() < deadline => {
                    timeout_at(deadline, coordinator.markers_written(transactional_id)).await;
                }
                Err(ErrorCode::CoordinatorLoadInProgress) if now() < deadline => self.stock_producer_ids().await,
                answer => break answer,
            }
        };
        let written_to = coordinator.ids.borrow().get(transactional_id).map(|held| held.written_to);
        coordinator.tenure.committed(written_to.unwrap_or(coordinator.absent_since.get()), COMMIT_PATIENCE).await?;
        Ok(answer?)
    }

    /// What `describe` says of each transactional id that this shard coordinates.
    pub async fn list_transactions<R>(
        &self,
        describe: impl Fn(&str, &Transaction) -> Option<R>,
    ) -> Result<Vec<R>, Refusal> {
        let (image, mut listed) = (self.image(), vec![]);
        for id in Internal::Transactions.partitions(&image) {
            match self.transaction_coordinator(id).await {
                Ok(coordinator) => {
                    listed.extend(
                        coordinator.ids.borrow().iter().filter_map(|(id, held)| describe(id, &held.transaction)),
                    );
                    yield_now().await;
                }
                Err(refusal) if refusal.kind() == ErrorCode::NotCoordinator => {}
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(listed)
    }

    pub(super) async fn owed_markers(
        &self,
        id: PartitionId,
        producers: &BTreeSet<ProducerId>,
    ) -> Result<Vec<(ProducerId, PartitionId)>, Refusal> {
        let (coordinator, mut owed) = (self.transaction_coordinator(id).await?, vec![]);
        for Held { transaction, .. } in coordinator.ids.borrow().values() {
            let Some(writer) = transaction.writer().filter(|writer| producers.contains(writer)) else { continue };
            owed.extend(transaction.partitions.iter().map(|partition| (writer, *partition)));
        }
        // A leader that has been replaced may not know of later transactions.
        coordinator.tenure.committed(coordinator.tenure.partition.log.end(), COMMIT_PATIENCE).await.map(|()| owed)
    }

    /// When memory is spent, the partition with the most ids lets its longest idle tenth expire early.
    fn make_room_for_transactions(&self) {
        if self.budgets.transactions.available() > 0 {
            return;
        }
        let image = self.image();
        let coordinators =
            Internal::Transactions.partitions(&image).filter_map(|id| self.transaction_coordinator_in(id));
        let idle_count =
            |coordinator: &Rc<Coordinator>| coordinator.ids.borrow().len() - coordinator.ongoing.borrow().len();
        if let Some(fullest) = coordinators.filter(|coordinator| coordinator.tenure.can_commit()).max_by_key(idle_count)
        {
            let mut idle = fullest.idle_since(i64::MAX);
            idle.sort_unstable();
            for (changed_ms, id) in &idle[..idle.len().div_ceil(10)] {
                fullest.turn(id, |transaction, turn| transaction.forget(turn, *changed_ms));
            }
        }
    }
}

impl Coordinator {
    /// Gives the transaction one event, and does what follows from it.
    fn turn<T>(self: &Rc<Self>, id: &str, event: impl FnOnce(&mut Transaction, &mut Turn<'_>) -> T) -> T {
        let (mut ids, shard) = (self.ids.borrow_mut(), &self.tenure.shard);
        let (budget, new_producer_id) = (&shard.budgets.transactions, || shard.take_producer_id());
        let id = ids.get_key_value(id).map_or_else(|| id.into(), |(id, _)| id.clone());
        let held = ids.entry(id.clone()).or_insert_with(|| Held {
            transaction: Transaction::default(),
            written_to: self.absent_since.get(),
            ended: Rc::default(),
            memory: budget.charge(0),
        });
        let (transaction, has_room) = (&mut held.transaction, budget.available() > 0);
        let mut turn =
            Turn { now_ms: wall_clock_ms(), new_producer_id: &new_producer_id, has_room, has_changed: false };
        let (was_ending, was_ongoing) = (transaction.unwritten_marker().is_some(), transaction.is_ongoing());
        let output = event(transaction, &mut turn);
        if turn.has_changed {
            held.written_to = self.write(&id, transaction, turn.now_ms);
        }
        held.memory.set(ID_BYTES + id.len() + PARTITION_BYTES * transaction.partitions.len());
        match (was_ending, transaction.unwritten_marker()) {
            (false, Some(marker)) => {
                spawn(self.clone().write_markers(id.clone(), transaction.clone(), marker, held.written_to)).detach()
            }
            (true, None) => held.ended.notify(),
            _ => {}
        }
        match (was_ongoing, transaction.is_ongoing()) {
            (false, true) => {
                self.ongoing.borrow_mut().insert(id.clone());
                self.begun.notify();
            }
            (true, false) => drop(self.ongoing.borrow_mut().remove(&id)),
            _ => {}
        }
        if transaction.state().is_none() {
            self.absent_since.set(held.written_to);
            ids.remove(&id);
        }
        output
    }

    fn write(&self, id: &str, transaction: &Transaction, now_ms: i64) -> Offset {
        let (mut batch, value) =
            (BatchBuilder::new(0), transaction.state().and_then(|_| internal::encode(transaction)));
        let pieces = value.as_ref().map(|value| [&value[..]]);
        batch.push_keyed(now_ms, Some(&[&KEY, id.as_bytes()].concat()), pieces.as_ref().map(|pieces| &pieces[..]));
        self.tenure.append(batch.into_batch())
    }

    async fn markers_written(&self, id: &str) {
        let is_ending = || self.ids.borrow().get(id).is_some_and(|held| held.transaction.unwritten_marker().is_some());
        let Some(ended) = self.ids.borrow().get(id).map(|held| held.ended.clone()) else { return };
        ended.wait_until(|| !is_ending()).await;
    }

    /// No marker is sent before the decision is committed, and no next transaction begins before all markers are.
    async fn write_markers(self: Rc<Self>, id: Rc<str>, transaction: Transaction, marker: Marker, decided_at: Offset) {
        let (tenure, shard) = (&self.tenure, &self.tenure.shard);
        while tenure.committed(decided_at, COMMIT_PATIENCE).await.is_err() && tenure.lasts() {
            sleep(LONGEST_RETRY_PAUSE).await;
        }
        let mark = async |partition: &PartitionId| {
            let is_deleted =
                || shard.image().version >= transaction.image_version && shard.image().partition(*partition).is_none();
            let mut pause = RETRY_PAUSE;
            while tenure.lasts() && !is_deleted() && shard.ask_leader(*partition, Question::Mark(marker)).await.is_err()
            {
                sleep(pause).await;
                pause = (pause + RETRY_PAUSE).min(LONGEST_RETRY_PAUSE);
            }
        };
        join_all(transaction.partitions.iter().map(mark)).await;
        if tenure.lasts() {
            self.turn(&id, Transaction::note_markers_written);
        }
    }

    async fn load(self: &Rc<Self>) {
        let mut found = BTreeMap::<String, Transaction>::new();
        let mut apply = |record: Record<'_>| {
            let id = str::from_utf8(record.key?.strip_prefix(&KEY)?).ok()?;
            match record.value {
                Some(value) => found.insert(id.into(), internal::decode(value)?),
                None => found.remove(id),
            };
            Some(())
        };
        let replay = |entry: &Entry| {
            let mut is_understood = true;
            entry.batch.for_each_record(|record, _| is_understood &= apply(record).is_some()).is_ok() && is_understood
        };
        self.tenure.load(replay).await;
        for (id, stored) in found {
            self.turn(&id, |transaction, _| *transaction = stored);
        }
        self.tenure.begin_serving();
    }

    async fn abort_overdue(self: &Rc<Self>) {
        let shard = &self.tenure.shard;
        loop {
            self.begun.wait_until(|| !self.ongoing.borrow().is_empty()).await;
            sleep(shard.config.transactions.timeout_interval).await;
            let now_ms = wall_clock_ms();
            let is_overdue = |id: &&Rc<str>| self.ids.borrow()[*id].transaction.is_overdue(now_ms);
            let overdue: Vec<_> = self.ongoing.borrow().iter().filter(is_overdue).cloned().collect();
            for id in overdue.iter().take_while(|_| self.tenure.can_commit()) {
                match self.turn(id, Transaction::time_out) {
                    Ok(()) => tracing::info!(
                        event = "transaction_timeout",
                        "aborting the transaction of {id:?}, which has timed out"
                    ),
                    Err(_) => shard.stock_producer_ids().await,
                }
            }
        }
    }

    fn idle_since(&self, since_ms: i64) -> Vec<(i64, Rc<str>)> {
        let idle = |(id, Held { transaction, .. }): (&Rc<str>, &Held)| {
            (transaction.writer().is_none() && transaction.changed_ms <= since_ms)
                .then(|| (transaction.changed_ms, id.clone()))
        };
        self.ids.borrow().iter().filter_map(idle).collect()
    }

    async fn expire_ids(self: &Rc<Self>) {
        let config = &self.tenure.shard.config.transactions;
        loop {
            sleep(config.expiry_interval).await;
            let idle = self.idle_since(wall_clock_ms() - config.id_expiry_ms);
            for (changed_ms, id) in idle.iter().take_while(|_| self.tenure.can_commit()) {
                self.turn(id, |transaction, turn| transaction.forget(turn, *changed_ms));
                yield_now().await;
            }
        }
    }
}
