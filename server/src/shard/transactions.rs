//! A leader's part in transactions: letting them in, writing their markers, and ending those that nobody else will.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use ringwake_replica::Open;
use ringwake_runtime::sync::Event;
use ringwake_runtime::{now, sleep, spawn, wall_clock_ms};
use ringwake_wire::batch::{Batch, Marker, Outcome};
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId, Producer, ProducerId, Refusal, TransactionSerial};

use super::append::Append;
use super::{Coordination, Leading, Partition, Shard};
use crate::internal::{Internal, Tenure};
use crate::transactions::{Answer, Claim, Question};

const ENLIST_PATIENCE: Duration = Duration::from_secs(5);
const MARKER_PATIENCE: Duration = Duration::from_secs(5);
const ORPHAN_INTERVAL: Duration = Duration::from_secs(60);

/// The appends that wait for a coordinator's word.
#[derive(Default)]
pub(super) struct Enlisting {
    waiting: RefCell<BTreeMap<(PartitionId, ProducerId), Vec<Append>>>,
    /// A request's partitions are asked about together.
    unasked: RefCell<BTreeMap<Claim, Vec<PartitionId>>>,
    work: Event,
}

impl Enlisting {
    /// Holds the append back if it `must_ask`, or if an earlier one of its producer is held.
    pub fn hold(
        &self,
        id: PartitionId,
        claim: &Claim,
        append: Append,
        must_ask: impl FnOnce(&Append) -> bool,
    ) -> Option<Append> {
        let mut waiting = self.waiting.borrow_mut();
        if !waiting.contains_key(&(id, claim.producer.id)) {
            if !must_ask(&append) {
                return Some(append);
            }
            self.unasked.borrow_mut().entry(claim.clone()).or_default().push(id);
            self.work.notify();
        }
        waiting.entry((id, claim.producer.id)).or_default().push(append);
        None
    }
}

impl Partition {
    fn open_transaction(&self, producer: ProducerId) -> Option<Open> {
        self.log.history().transactions.open().get(&producer).copied()
    }

    pub fn has_open(&self, producer: Producer) -> bool {
        self.open_transaction(producer.id).is_some_and(|open| open.epoch == producer.epoch)
    }

    /// In the newer protocol each transaction counts from 0, so even a producer that may have been forgotten must.
    pub(super) fn check_first_sequence(&self, claim: &Claim, batch: &Batch) -> Result<(), Refusal> {
        let is_new =
            !self.has_open(claim.producer) && self.log.history().producers.last_offset(claim.producer.id).is_none();
        match claim.adds_partition && is_new && batch.sequence().is_some_and(|sequence| sequence.first != 0) {
            true => {
                Err(Refusal::new(ErrorCode::OutOfOrderSequenceNumber, "a transaction's first batch has sequence 0"))
            }
            false => Ok(()),
        }
    }

    fn check_transactions_known(&self) -> Result<(), Refusal> {
        match self.log.knows_transactions() && !self.awaits_history() {
            true => Ok(()),
            false => Err(Refusal::new(ErrorCode::KafkaStorageError, "transactions wait until the log is repaired")),
        }
    }
}

impl Shard {
    pub(super) async fn enlist_appends(self: Rc<Self>) {
        loop {
            let (claim, partitions) =
                self.enlisting.work.wait_for(|| self.enlisting.unasked.borrow_mut().pop_first()).await;
            let shard = self.clone();
            let enlist = async move {
                let verdict = shard.enlist(&claim, &partitions, now() + ENLIST_PATIENCE).await;
                for id in partitions {
                    let held = shard.enlisting.waiting.borrow_mut().remove(&(id, claim.producer.id));
                    for mut append in held.into_iter().flatten() {
                        append.verdict = (append.claim.as_ref() == Some(&claim)).then(|| verdict.clone());
                        shard.append_one(id, append);
                    }
                }
            };
            spawn(enlist).detach();
        }
    }

    /// The coordinator's word on a write that comes by no producer's batch, unless none is needed.
    pub async fn enlist_one(
        self: &Rc<Self>,
        partition: &Partition,
        claim: &Claim,
    ) -> Result<Option<TransactionSerial>, Refusal> {
        match partition.has_open(claim.producer) {
            true => Ok(None),
            false => self.enlist(claim, &[partition.id], now() + ENLIST_PATIENCE).await.map(Some),
        }
    }

    /// Checks that a write appended now would be in the transaction that it was meant for.
    pub fn enter_transaction(
        &self,
        partition: &Partition,
        leading: &mut Leading,
        producer: Producer,
        enlisted: Option<TransactionSerial>,
    ) -> Result<(), Refusal> {
        partition.check_transactions_known()?;
        partition.log.history().producers.check_epoch(producer.id, producer.epoch)?;
        let has_ended = |serial| partition.log.history().producers.ended_at(producer.id, serial).is_some();
        if enlisted.map_or(!partition.has_open(producer), has_ended) {
            return Err(Refusal::new(
                ErrorCode::CoordinatorNotAvailable,
                "the transaction ended while it was being confirmed",
            ));
        } else if let Some(serial) = enlisted
            && partition.open_transaction(producer.id).is_some_and(|open| open.epoch != producer.epoch)
        {
            self.abort_orphan(partition, leading, producer, serial.previous());
        }
        Ok(())
    }

    pub async fn write_marker(self: &Rc<Self>, id: PartitionId, marker: Marker) -> Result<(), Refusal> {
        let partition = self.leader_of(id, Epoch::NONE).await?;
        let tenure = Tenure::new(self, &partition, partition.leading().expect("it leads").rules.epoch());
        if Internal::named(&partition.topic_name) == Some(Internal::Groups) {
            self.await_groups(id).await?;
        }
        partition.check_transactions_known()?;
        let written_at = partition.log.history().producers.ended_at(marker.producer.id, marker.serial);
        let end = match written_at {
            Some(offset) => offset + 1,
            None if !tenure.lasts() || !tenure.can_commit() => return Err(ErrorCode::NotEnoughReplicas.into()),
            None => {
                self.lead(&partition, |leading| self.mark(&partition, leading, marker));
                self.stir(&partition);
                partition.log.end()
            }
        };
        tenure.committed(end, MARKER_PATIENCE).await
    }

    fn mark(&self, partition: &Partition, leading: &mut Leading, marker: Marker) {
        self.write(partition, leading, marker.into_batch(wall_clock_ms()));
        if let Some(Coordination::Groups(groups)) = &leading.coordination {
            groups.end_transaction(marker);
        }
    }

    fn abort_orphan(
        &self,
        partition: &Partition,
        leading: &mut Leading,
        producer: Producer,
        serial: TransactionSerial,
    ) {
        tracing::warn!(
            event = "orphaned_transaction",
            "{partition}: aborting a transaction of producer {} that no coordinator knows",
            producer.id
        );
        self.mark(partition, leading, Marker { producer, outcome: Outcome::Abort, serial });
    }

    /// An unclean election or a lost topic can leave a transaction open that its coordinator takes to have ended.
    /// One that has stood still for a while is asked about, at every coordinator, since a log holds no transactional ids.
    pub(super) async fn abort_orphans(self: Rc<Self>) {
        let interval = ORPHAN_INTERVAL.min(Duration::from_millis(self.config.transactions.max_timeout_ms as u64));
        let mut before = BTreeSet::new();
        loop {
            sleep(interval).await;
            let open = self.open_transactions();
            let still: Vec<_> = open.intersection(&before).copied().collect();
            before = open;
            let Some(owed) = self.owed_anywhere(still.iter().map(|(_, producer, _)| producer.id).collect()).await
            else {
                continue;
            };
            let open = self.open_transactions();
            for (id, producer, _) in still.into_iter().filter(|seen| open.contains(seen)) {
                let partition = self.partition(id).expect("it has an open transaction");
                if !owed.contains(&(producer.id, id)) && partition.check_transactions_known().is_ok() {
                    let serial = partition.log.history().producers.last_ended(producer.id).unwrap_or_default();
                    self.lead(&partition, |leading| self.abort_orphan(&partition, leading, producer, serial));
                    self.stir(&partition);
                }
            }
        }
    }

    /// Those in the partitions that can take a marker now, each with the offset of its producer's last batch.
    fn open_transactions(&self) -> BTreeSet<(PartitionId, Producer, Option<Offset>)> {
        let mut found = BTreeSet::new();
        let is_ready = |leading: &Leading| match &leading.coordination {
            Some(Coordination::Groups(groups)) if !groups.is_loaded() => false,
            _ => leading.rules.has_min_isr(),
        };
        for partition in self.all_partitions() {
            let history = partition.log.history();
            let open = history
                .transactions
                .open()
                .iter()
                .filter(|_| partition.leading().is_some_and(|leading| is_ready(&leading)));
            found.extend(open.map(|(id, open)| {
                (partition.id, Producer { id: *id, epoch: open.epoch }, history.producers.last_offset(*id))
            }));
        }
        found
    }

    /// `None` unless there is something to ask, and every coordinator answers.
    async fn owed_anywhere(
        self: &Rc<Self>,
        producers: BTreeSet<ProducerId>,
    ) -> Option<BTreeSet<(ProducerId, PartitionId)>> {
        let image = Some(self.image()).filter(|_| !producers.is_empty() && now() < self.lease.get())?;
        let ask = async |id| match self.ask_leader(id, Question::Owed(producers.clone())).await {
            Ok(Answer::Owed(owed)) => Ok(owed),
            _ => Err(()),
        };
        Some(
            try_join_all(Internal::Transactions.partitions(&image).map(ask))
                .await
                .ok()?
                .into_iter()
                .flatten()
                .collect(),
        )
    }
}
