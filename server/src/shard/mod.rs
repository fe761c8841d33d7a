//! A shard: one thread that owns some partitions, with their storage and replication links, and some connections.
//! Other threads reach it only by sending it closures.

mod append;
mod budgets;
mod changes;
mod cleanup;
mod leading;
mod partition;
mod producer_ids;
mod read;
mod restore;
mod roles;
mod transactions;
mod upkeep;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use ringwake_controller::{ControllerClient, Image};
use ringwake_log::{JournalFile, Log, Notice, StorageError, Store};
use ringwake_runtime::mesh::{self, Mesh, Seat};
use ringwake_runtime::sync::{Event, OnDrop, race};
use ringwake_runtime::{Timings, now, sleep, spawn};
use ringwake_wire::{BrokerEpoch, LogEnd, PartitionId, ProducerId, TopicId};
use uuid::Uuid;

pub use append::{Acks, Appended, Receipt};
pub use budgets::Budgets;
pub use leading::{Coordination, Leading};
pub use partition::{Following, Partition, Role};
pub use read::{Isolation, Read, ReadOutcome, Reader, Watcher};

use crate::metrics::Tallies;
use crate::policy::Policy;
use crate::policy::broker_number;
use crate::quotas::Spending;
use crate::rate::Warnings;
use crate::replication::{self, Feed, Line, Link, LinkKey, Pacer};
use crate::{Config, ShardMetrics};

const SPACE_PATIENCE: Duration = Duration::from_secs(1);

pub type Reply<R> = mesh::Reply<Shard, R>;

pub struct ShardSetup {
    pub config: Arc<Config>,
    pub seat: Seat<Shard>,
    pub journal: JournalFile,
    pub partitions: PathBuf,
    pub metrics: ShardMetrics,
    pub cluster: Uuid,
    pub run: BrokerEpoch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// New appends wait for the next leader.
    Draining,
    Closed,
}

pub struct Shard {
    pub config: Arc<Config>,
    pub cluster: Uuid,
    pub run: BrokerEpoch,
    pub mesh: Rc<Mesh<Shard>>,
    pub controller: ControllerClient,
    pub metrics: ShardMetrics,
    pub budgets: Budgets,
    producer_ids: RefCell<Range<ProducerId>>,
    /// The links on which this shard follows, and those on which it is followed.
    pub links: RefCell<BTreeMap<LinkKey, Rc<Link>>>,
    pub feeds: RefCell<Vec<Weak<Feed>>>,
    pub lines: RefCell<BTreeMap<LinkKey, Rc<Line>>>,
    /// Only the first shard's is used, for the whole broker.
    pub pacer: RefCell<Pacer>,
    pub spending: RefCell<Spending>,
    pub tallies: RefCell<Tallies>,
    pub warnings: Warnings,
    store: Rc<Store>,
    image: RefCell<Arc<Image>>,
    /// Those that have been asked for since the image last changed.
    policies: RefCell<BTreeMap<TopicId, Rc<Policy>>>,
    /// Until then the controller will not have fenced this broker for silence.
    lease: Cell<Instant>,
    partitions: RefCell<BTreeMap<PartitionId, Rc<Partition>>>,
    /// Logs found on disk, until the first image says what they are.
    found: RefCell<BTreeMap<PartitionId, Rc<Log>>>,
    /// Partitions whose logs are being created, and being deleted.
    opening: RefCell<BTreeSet<PartitionId>>,
    removing: RefCell<BTreeSet<PartitionId>>,
    /// Appends that wait for a partition to open or to change hands, in order.
    parked: RefCell<BTreeMap<PartitionId, Vec<append::Append>>>,
    enlisting: transactions::Enlisting,
    /// Led partitions for which the passing of time matters, and those with a proposal to send.
    restless: RefCell<BTreeSet<PartitionId>>,
    proposing: RefCell<BTreeSet<PartitionId>>,
    upkeep_needed: Event,
    /// Followed partitions whose leaders have compacted further.
    to_compact: RefCell<BTreeSet<PartitionId>>,
    /// Notified when the image, the phase or a partition's role changes.
    changed: Event,
    phase: Cell<Phase>,
    failure_report: Cell<Option<Reply<StorageError>>>,
    ended: Cell<bool>,
    serials: Cell<u64>,
}

impl Shard {
    /// The shard thread's main.
    pub async fn run(ShardSetup { config, seat, journal, partitions, metrics, cluster, run }: ShardSetup) {
        let shard = Rc::new(Self {
            cluster,
            run,
            mesh: Mesh::new(seat),
            controller: ControllerClient::new(config.network.voters.clone(), &config.security.trust),
            budgets: Budgets::new(&config),
            producer_ids: RefCell::default(),
            links: RefCell::default(),
            feeds: RefCell::default(),
            lines: RefCell::default(),
            pacer: RefCell::default(),
            spending: RefCell::default(),
            tallies: RefCell::default(),
            warnings: Warnings::default(),
            store: Store::start(&partitions, journal, config.shard_memory(4), metrics.copied_bytes.clone()),
            image: RefCell::default(),
            policies: RefCell::default(),
            lease: Cell::new(now()),
            partitions: RefCell::default(),
            found: RefCell::default(),
            opening: RefCell::default(),
            removing: RefCell::default(),
            parked: RefCell::default(),
            enlisting: Default::default(),
            restless: RefCell::default(),
            proposing: RefCell::default(),
            upkeep_needed: Event::default(),
            to_compact: RefCell::default(),
            changed: Event::default(),
            phase: Cell::new(Phase::Serving),
            failure_report: Cell::new(None),
            ended: Cell::new(false),
            serials: Cell::new(0),
            metrics,
            config,
        });
        // Roles and links refer to each other and to the shard.
        let _let_go = OnDrop(|| shard.give_up_roles());
        let _tasks = (shard.mesh.serve(Some(shard.clone())), shard.start_upkeep());
        race(shard.changed.wait_until(|| shard.ended.get()), shard.take_notices()).await;
    }

    async fn take_notices(self: &Rc<Self>) {
        loop {
            match self.store.notices.pop().await {
                Notice::Durable(id) => self.partition(id).into_iter().for_each(|partition| self.on_durable(&partition)),
                Notice::Damaged(id) => {
                    self.partition(id).into_iter().for_each(|partition| replication::repair(self, partition))
                }
                Notice::ShortOfSpace => {
                    // Partitions that are being created may now take any time, so nobody waits for them.
                    let parked: Vec<_> = self.parked.borrow().keys().copied().collect();
                    parked.into_iter().for_each(|id| self.unpark(id));
                    self.changed.notify();
                }
                Notice::MoreProducers => self.limit_producers(),
                Notice::Failed(error) => {
                    let report = self.changed.wait_for(|| self.failure_report.take()).await;
                    self.phase.set(Phase::Closed);
                    self.give_up_roles();
                    report.send(error);
                    return std::future::pending().await;
                }
            }
        }
    }

    pub fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    pub fn policy(&self, topic: TopicId) -> Option<Rc<Policy>> {
        let mut policies = self.policies.borrow_mut();
        if let Some(policy) = policies.get(&topic) {
            return Some(policy.clone());
        }
        let image = self.image.borrow();
        let policy = Policy::new(&image, &self.config, &image.topics.get(&topic)?.settings);
        Some(policies.entry(topic).or_insert(policy.into()).clone())
    }

    /// One of the broker's settings that can change at run time.
    pub fn setting(&self, name: &str) -> u64 {
        broker_number(&self.image.borrow(), &self.config, name)
    }

    pub fn is_short_of_space(&self) -> bool {
        self.store.is_short_of_space()
    }

    /// Whether the broker is close to `max.connections`, which shards share evenly.
    pub fn is_crowded(&self) -> bool {
        self.tallies.borrow().connections as usize * self.config.shards.len() * 8 >= self.config.max_connections * 7
    }

    pub fn flush_times(&self) -> Timings {
        self.store.flush_times()
    }

    /// Waits until the shard's image is at least of this version.
    pub async fn catch_up_to(&self, version: u64) {
        self.changed.wait_until(|| self.image.borrow().version >= version).await;
    }

    /// The controller's, once it is known, since that is the one that fences.
    pub fn session_timeout(&self) -> Duration {
        let image = self.image.borrow();
        if image.version > 0 { image.defaults.session_timeout } else { self.config.defaults.session_timeout }
    }

    /// The image's version, if the shard has a log for each of its partitions in it.
    pub fn complete_version(&self) -> Option<u64> {
        (self.opening.borrow().is_empty() && self.phase.get() != Phase::Closed).then(|| self.image.borrow().version)
    }

    pub fn partition(&self, id: PartitionId) -> Option<Rc<Partition>> {
        self.partitions.borrow().get(&id).cloned()
    }

    /// A number greater than any that this shard gave before.
    pub fn next_serial(&self) -> u64 {
        self.serials.replace(self.serials.get() + 1)
    }

    pub fn disk_is_stalled(&self, limit: Duration) -> bool {
        self.store.busy_since().is_some_and(|since| now() > since + limit)
    }

    pub fn report_failure_to(&self, reply: Reply<StorageError>) {
        self.failure_report.set(Some(reply));
        self.changed.notify();
    }

    pub fn all_partitions(&self) -> Vec<Rc<Partition>> {
        self.partitions.borrow().values().cloned().collect()
    }

    /// Holds new appends back, and answers once the followers have all earlier ones.
    pub fn drain(self: &Rc<Self>, reply: Reply<()>) {
        self.phase.set(Phase::Draining);
        let (shard, mut waiting) = (self.clone(), self.all_partitions());
        let drain = async move {
            while !waiting.is_empty() && shard.phase.get() == Phase::Draining {
                waiting.retain(|partition| {
                    partition.leading().is_some() && partition.log.high_watermark() < partition.log.end()
                });
                sleep(Duration::from_millis(1)).await;
            }
            reply.send(());
        };
        spawn(drain).detach();
    }

    /// Stops all writing, flushes everything, and answers with where each log ends. On a full disk it gives no answer.
    pub fn close(self: &Rc<Self>, reply: Reply<Vec<(PartitionId, LogEnd)>>) {
        self.phase.set(Phase::Closed);
        self.give_up_roles();
        let (shard, partitions) = (self.clone(), self.all_partitions());
        let close = async move {
            shard.changed.wait_until(|| partitions.iter().all(|partition| !partition.reshaping.get())).await;
            let settle = async {
                join_all(partitions.iter().map(|partition| partition.log.settle())).await;
                reply.send(partitions.iter().map(|partition| (partition.id, partition.log.log_end())).collect());
            };
            let out_of_space = async {
                sleep(SPACE_PATIENCE).await;
                while !shard.store.is_short_of_space() {
                    sleep(SPACE_PATIENCE).await;
                }
            };
            race(settle, out_of_space).await;
        };
        spawn(close).detach();
    }

    pub fn end_thread(&self) {
        self.ended.set(true);
        self.changed.notify();
    }

    fn give_up_roles(&self) {
        self.all_partitions().iter().for_each(|partition| self.set_role(partition, Role::Idle));
        self.parked.take();
    }
}
