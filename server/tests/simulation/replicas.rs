//! Reading the replicas from the disks of a stopped cluster, and comparing them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use futures_util::future::join_all;
use ringwake_runtime::sleep;
use ringwake_wire::batch::{Entry, Outcome};
use ringwake_wire::{Epoch, NodeId, Offset, ProducerId};

use crate::cluster::{DATA, Sim, TOPIC, eventually, ms};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    epoch: Epoch,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Default)]
pub struct Replica {
    /// From its first batch to its end. Empty if it has none.
    pub offsets: Range<Offset>,
    pub records: BTreeMap<Offset, Stored>,
    /// Markers and aborted records, which no key's value comes from.
    void: BTreeSet<Offset>,
    open: BTreeMap<ProducerId, Vec<Offset>>,
}

impl Replica {
    pub fn values(&self) -> Vec<String> {
        let text = |stored: &Stored| String::from_utf8_lossy(stored.value.as_deref().unwrap_or(b"-")).into();
        self.records.values().map(text).collect()
    }

    fn note_transaction(&mut self, entry: &Entry) {
        if let Some(writer) = entry.batch.transactional_writer() {
            self.open.entry(writer.id).or_default().extend((entry.offset.0..entry.end().0).map(Offset));
        } else if let Some(marker) = entry.batch.marker() {
            let aborted = self.open.remove(&marker.producer.id).filter(|_| marker.outcome == Outcome::Abort);
            self.void.extend(aborted.into_iter().flatten().chain([entry.offset]));
        }
    }

    /// What a reader of these offsets ends up with: every record without a key, and each key's last value.
    fn outcome(&self, offsets: &Range<Offset>) -> Vec<(Offset, &Stored)> {
        let within = self.records.iter().filter(|(offset, _)| offsets.contains(offset) && !self.void.contains(offset));
        let last: BTreeMap<_, _> =
            within.map(|(offset, stored)| (stored.key.as_ref().ok_or(offset), (*offset, stored))).collect();
        last.into_values().filter(|(_, stored)| stored.value.is_some()).collect()
    }

    fn check_agrees_with(&self, other: &Self) -> Result<(), Offset> {
        let shared = self.offsets.start.max(other.offsets.start)..self.offsets.end.min(other.offsets.end);
        let (ours, theirs) = (self.outcome(&shared), other.outcome(&shared));
        let changed =
            self.records.iter().find(|(offset, ours)| other.records.get(offset).is_some_and(|theirs| theirs != *ours));
        let unmatched = || ours.iter().chain(&theirs).find(|found| !ours.contains(found) || !theirs.contains(found));
        match changed {
            Some((offset, _)) => Err(*offset),
            None if ours != theirs => Err(unmatched().unwrap().0),
            None => Ok(()),
        }
    }
}

impl Sim {
    /// Stops the cluster and gives every replica, by partition directory. They must agree as far as each goes.
    pub async fn stop_and_compare_replicas(&self) -> BTreeMap<String, Vec<Replica>> {
        join_all(self.brokers().into_iter().map(|id| self.stop(id))).await;
        let mut all = BTreeMap::<String, Vec<Replica>>::new();
        for id in self.brokers() {
            for (name, replica) in self.read_replicas(id).await {
                let others = all.entry(name.clone()).or_default();
                for other in others.iter() {
                    assert_eq!(
                        replica.check_agrees_with(other),
                        Ok(()),
                        "broker {id}'s replica of {name} differs here"
                    );
                }
                others.push(replica);
            }
        }
        all
    }

    async fn read_replicas(&self, id: i32) -> BTreeMap<String, Replica> {
        let replicas = Rc::new(RefCell::new(BTreeMap::<String, Replica>::new()));
        let (read, machine) = (replicas.clone(), self.machine(id));
        machine.start(async move {
            let inspection = ringwake_log::inspect(Path::new(DATA), NodeId(id), |name, entry| {
                let mut replicas = read.borrow_mut();
                let empty = || Replica { offsets: entry.offset..entry.offset, ..Replica::default() };
                let replica = replicas.entry(name.into()).or_insert_with(empty);
                assert_eq!(std::mem::replace(&mut replica.offsets.end, entry.end()), entry.offset);
                replica.note_transaction(entry);
                let walked = entry.batch.for_each_record(|record, _| {
                    let (key, value) = (record.key.map(Vec::from), record.value.map(Vec::from));
                    replica
                        .records
                        .insert(entry.offset + record.offset_delta, Stored { epoch: entry.epoch, key, value });
                });
                walked.unwrap();
            });
            inspection.await.unwrap();
        });
        eventually("the replicas have been read", async || !machine.is_running()).await;
        replicas.take()
    }

    /// Brings everything back, and checks that every replica of [`TOPIC`] then holds exactly these values. A
    /// tombstone is "-".
    pub async fn heal_and_expect(&self, expected: &[&str]) {
        self.mend();
        self.start_all().await;
        self.await_whole_isrs(TOPIC).await;
        sleep(ms(500)).await;
        let count = self.describe(1, TOPIC).await.unwrap()[0].replicas.len();
        let all = self.stop_and_compare_replicas().await;
        let replicas = all.iter().filter(|(name, _)| name.starts_with("t-0.")).flat_map(|(_, replicas)| replicas);
        let mut found: Vec<_> = replicas.map(Replica::values).collect();
        found.resize(count.max(found.len()), vec![]);
        assert_eq!(found, vec![expected; count]);
    }
}
