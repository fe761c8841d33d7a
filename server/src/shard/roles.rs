//! Makes the shard's partitions what the controller's image says they are.

use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use ringwake_controller::{Image, Topic};
use ringwake_log::{Log, StoredLog};
use ringwake_replica::{Assignment, Bounds, EpochStart, History, Leader, truncation_point};
use ringwake_runtime::{now, spawn};
use ringwake_wire::{LogEnd, Offset, PartitionId};

use super::{Coordination, Following, Leading, Partition, Phase, Role, Shard};
use crate::replication::{self, Link, LinkKey};

impl Shard {
    /// Takes a log that was found on disk. It gets its role with the next image.
    pub fn adopt(self: &Rc<Self>, stored: StoredLog) {
        self.found.borrow_mut().insert(stored.partition(), self.store.adopt(stored));
    }

    pub fn apply_image(self: &Rc<Self>, image: Arc<Image>, lease: Instant) {
        self.lease.set(lease);
        let before = self.image.replace(image.clone());
        if before.version == image.version {
            return;
        }
        self.policies.take();
        for (id, log) in self.found.take() {
            self.take_log(id, log);
        }
        let same_defaults = image.defaults == before.defaults && Arc::ptr_eq(&image.settings, &before.settings);
        let unchanged = |topic: &&Arc<Topic>| {
            same_defaults && before.topics.get(&topic.id).is_some_and(|old| Arc::ptr_eq(topic, old))
        };
        let changed = image.topics.values().filter(|topic| !unchanged(topic));
        let deleted = before.topics.values().filter(|topic| !image.topics.contains_key(&topic.id));
        changed.clone().for_each(|topic| self.note_changes(&before, &image, topic));
        changed.chain(deleted).flat_map(|topic| topic.numbered()).for_each(|(id, _)| self.reconcile(id));
        self.changed.notify();
    }

    /// Makes a partition of a log, or deletes the log if the image has no use for it.
    fn take_log(self: &Rc<Self>, id: PartitionId, log: Rc<Log>) {
        let image = self.image();
        let Some((topic, _)) = image.partition(id).filter(|(_, state)| self.owns(&image, state)) else {
            let topic = image.topics.get(&id.topic).map_or(id.topic.0.simple().to_string(), |topic| topic.name.clone());
            tracing::info!("removing {topic}-{}, which was deleted or has moved away", id.index);
            return self.remove_log(log);
        };
        let partition = Rc::new(Partition::new(topic, log));
        self.partitions.borrow_mut().insert(id, partition.clone());
        replication::repair(self, partition);
    }

    /// The partition may come back meanwhile, and then gets a new log once this one is gone.
    fn remove_log(self: &Rc<Self>, log: Rc<Log>) {
        let (shard, id) = (self.clone(), log.partition());
        self.removing.borrow_mut().insert(id);
        let remove = async move {
            log.delete().await;
            shard.removing.borrow_mut().remove(&id);
            shard.changed.notify();
        };
        spawn(remove).detach();
    }

    fn owns(&self, image: &Image, state: &ringwake_controller::Partition) -> bool {
        image.shard_of(state, self.config.node) == Some(self.mesh.index())
    }

    pub(super) fn reconcile(self: &Rc<Self>, id: PartitionId) {
        if self.phase.get() == Phase::Closed {
            return;
        }
        let image = self.image();
        match (self.partition(id), image.partition(id).filter(|(_, state)| self.owns(&image, state))) {
            (Some(partition), Some((topic, state))) => {
                partition.log.set_segment_bytes(self.policy(topic.id).expect("it is in the image").segment_bytes);
                if !partition.reshaping.get() {
                    self.assume_role(&partition, &image, topic, state);
                }
            }
            (Some(partition), None) => {
                self.set_role(&partition, Role::Idle);
                self.partitions.borrow_mut().remove(&id);
                self.remove_log(partition.log.clone());
            }
            (None, Some((topic, _))) if self.opening.borrow_mut().insert(id) => {
                let (shard, name) = (self.clone(), topic.name.clone());
                let open = async move {
                    shard.changed.wait_until(|| !shard.removing.borrow().contains(&id)).await;
                    shard.take_log(id, shard.store.create(id, &name).await);
                    shard.opening.borrow_mut().remove(&id);
                    shard.reconcile(id);
                    shard.changed.notify();
                };
                return spawn(open).detach();
            }
            (None, _) => {}
        }
        self.unpark(id);
        let feeds: Vec<_> = self.feeds.borrow().iter().filter_map(Weak::upgrade).collect();
        feeds.iter().for_each(|feed| feed.retry_early_follow(self, id));
    }

    fn assume_role(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        image: &Image,
        topic: &Topic,
        state: &ringwake_controller::Partition,
    ) {
        let (me, epoch, log) = (self.config.node, state.epoch, &partition.log);
        match state.leader {
            None => self.set_role(partition, Role::Idle),
            Some(leader) if leader == me => {
                if let Some((before, cut)) = partition.planned_cut.get()
                    && epoch.0 == before.0 + 1
                    && cut >= log.high_watermark()
                {
                    partition.planned_cut.set(None);
                    return self.truncate(partition.clone(), cut, "that are damaged and were never committed");
                }
                let (replicas, isr, min_isr) = (state.replicas.clone(), state.isr.clone(), image.min_isr(topic, state));
                let assignment = Assignment { replicas, isr, min_isr, version: state.version };
                if !partition.leads_in(epoch) {
                    let rules = Leader::new(me, epoch, assignment.clone(), log.end(), log.high_watermark(), now());
                    let coordination = Coordination::start(self, partition, epoch);
                    self.set_role(partition, Role::Leader(Leading::new(rules, coordination).into()));
                }
                self.lead(partition, |leading| {
                    leading.reassign(assignment);
                    leading.rules.set_flushed(log.durable_end());
                });
                self.stir(partition);
                partition.progress.notify();
            }
            Some(_) if matches!(&*partition.role.borrow(), Role::Follower(following) if following.epoch == epoch) => {}
            Some(leader) => {
                self.set_role(partition, Role::Idle);
                let shard = image.shard_of(state, leader).expect("a leader is a replica");
                let link = Link::to(self, LinkKey { leader, run: image.brokers[&leader].epoch, shard });
                link.follow(partition);
                self.set_role(partition, Role::Follower(Following { epoch, link }));
            }
        }
    }

    /// Producers that wait on a leader are answered as it is dropped.
    pub(super) fn set_role(&self, partition: &Partition, role: Role) {
        if let Role::Follower(following) = partition.role.replace(role) {
            following.link.unfollow(self, partition.id);
        }
        partition.leader_compacted.take();
        partition.wake_waiters();
    }

    /// The leader has said where the last epoch that both logs may share ends.
    pub fn cut_diverged(self: &Rc<Self>, partition: Rc<Partition>, leader_end: LogEnd) {
        let (log, image) = (partition.log.clone(), self.image());
        let (end, committed) = (log.end(), log.high_watermark());
        let committed_in = log.history().log_end(committed).epoch;
        let unclean = image.partition(partition.id).is_some_and(|(_, state)| state.last_unclean_epoch > committed_in);
        let cut = match truncation_point(&log.history().epochs, end, committed, leader_end, unclean) {
            Ok(cut) => cut,
            Err(refusal) => {
                let cut = refusal.cut;
                return tracing::error!(
                    event = "refused_truncation",
                    "{partition}: the leader lacks the committed offsets from {cut} to {committed}, so this \
                     replica keeps them and does not follow it"
                );
            }
        };
        self.truncate(partition, cut, "that the leader lacks");
    }

    fn truncate(self: &Rc<Self>, partition: Rc<Partition>, cut: Offset, which: &str) {
        let count = partition.log.end() - cut;
        tracing::info!(event = "truncation", "{partition}: dropping {count} records from offset {cut} {which}");
        self.reshape(partition, async move |log| log.truncate(cut).await);
    }

    pub fn skip_hole(self: &Rc<Self>, partition: Rc<Partition>, end: Offset, epochs: Vec<EpochStart>) {
        self.reshape(partition, async move |log| log.skip_damaged(end, &epochs).await);
    }

    pub fn start_afresh(self: &Rc<Self>, partition: Rc<Partition>, first: Offset, history: History, bounds: Bounds) {
        if partition.log.first_stored() < partition.log.end() {
            tracing::info!(
                event = "fresh_start",
                "{partition}: too far behind the leader; starting afresh at offset {first}"
            );
        }
        self.reshape(partition, async move |log| {
            log.start_afresh(first, &history).await;
            log.adopt_bounds(&bounds);
        });
    }

    /// Moves the log's end, during which the partition has no role.
    fn reshape(self: &Rc<Self>, partition: Rc<Partition>, change: impl AsyncFnOnce(&Rc<Log>) + 'static) {
        partition.reshaping.set(true);
        self.set_role(&partition, Role::Idle);
        let shard = self.clone();
        let reshape = async move {
            change(&partition.log).await;
            partition.reshaping.set(false);
            shard.reconcile(partition.id);
            shard.changed.notify();
            replication::repair(&shard, partition);
        };
        spawn(reshape).detach();
    }

    pub(super) fn on_durable(&self, partition: &Partition) {
        if let Role::Follower(following) = &*partition.role.borrow() {
            return following.link.report_flushed(partition.id);
        }
        self.lead(partition, |leading| leading.rules.set_flushed(partition.log.durable_end()));
        partition.progress.notify();
    }
}
