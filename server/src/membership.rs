//! A broker's standing with the controller: it registers, sends heartbeats, and passes the metadata that comes back
//! to its shards.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ringwake_controller::decide::{AccessChange, Registration};
use ringwake_controller::protocol::{ChangeAccess, Fitness, Heartbeat, Registered, Update};
use ringwake_controller::{Broker, ControllerClient, Image};
use ringwake_log::{CleanStop, DataDirectory, Identity, StoredLog};
use ringwake_runtime::mesh::Mesh;
use ringwake_runtime::sync::{Event, race};
use ringwake_runtime::{now, random_u128, sleep, timeout};
use ringwake_wire::sasl::{Credential, Hash, ITERATIONS};
use ringwake_wire::{BrokerEpoch, PartitionId};
use uuid::Uuid;

use crate::shard::Shard;
use crate::{Config, NodeError};

/// How much longer than its wait a heartbeat may take before another voter is tried.
const HEARTBEAT_SLACK: Duration = Duration::from_millis(500);
/// For an answer that holds the whole image.
const FIRST_HEARTBEAT_SLACK: Duration = Duration::from_secs(2);
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const NOTE_PAUSE: Duration = Duration::from_millis(20);
/// How many times the controller must find this node id in use, each after a session's wait, to be believed.
const IN_USE_TRIES: u32 = 3;
const WAITING_NOTICE_AFTER: Duration = Duration::from_secs(5);

pub struct Membership {
    pub cluster: Uuid,
    pub run: BrokerEpoch,
    config: Arc<Config>,
    controller: ControllerClient,
    image: RefCell<Arc<Image>>,
    fitness: Cell<Fitness>,
    /// A heartbeat that said so has been answered.
    resigned: Cell<bool>,
    changed: Event,
}

impl Membership {
    pub async fn join(
        config: Arc<Config>,
        directory: &DataDirectory,
        incarnation: u64,
        stored: &BTreeMap<PartitionId, StoredLog>,
    ) -> Result<Self, NodeError> {
        let logs: BTreeMap<_, _> = stored.iter().map(|(id, log)| (*id, log.end())).collect();
        let clean_stop = directory.clean_stop().await.map(|CleanStop { broker_epoch, logs: left }| {
            (broker_epoch, left.iter().filter(|(id, end)| logs.get(id) != Some(end)).map(|(id, _)| *id).collect())
        });
        let network = &config.network;
        let broker = Broker {
            incarnation,
            directory: directory.identity().directory,
            listeners: network
                .clients
                .iter()
                .map(|(name, endpoint)| (name.clone(), endpoint.advertised.clone()))
                .collect(),
            peer_address: network.peers.advertised.clone(),
            rack: config.rack.clone(),
            shards: config.shards.len() as u32,
            ..Broker::default()
        };
        let (node, Identity { cluster, holds_all_up_to, .. }) = (config.node, directory.identity());
        let registration = Registration { node, cluster, broker, replaces: None, clean_stop, logs, holds_all_up_to };
        let controller = ControllerClient::new(network.voters.clone(), &config.security.trust);
        let tell_of_waiting = async {
            sleep(WAITING_NOTICE_AFTER).await;
            tracing::warn!(
                "node {node} is waiting for a controller; a majority of the voters must be up, and secured alike"
            );
            std::future::pending().await
        };
        let (cluster, run) = race(register(&controller, registration, &config), tell_of_waiting).await?;
        directory.join(cluster).await?;
        let (image, resigned, changed) = Default::default();
        Ok(Self { cluster, run, config, controller, image, fitness: Cell::new(Fitness::Fit), resigned, changed })
    }

    /// It also makes the first user, where one is configured and the cluster has none.
    pub async fn wait_for_metadata(&self) {
        self.changed.wait_until(|| self.image.borrow().version > 0).await;
        if let Some((user, password)) =
            self.config.security.first_user.as_ref().filter(|_| self.image.borrow().credentials.is_empty())
        {
            let credentials = Hash::ALL.map(|hash| {
                let (salt, iterations) = (random_u128().to_be_bytes(), *ITERATIONS.start());
                Credential::new(
                    hash,
                    &hash.salt_password(password.expose().as_bytes(), &salt, iterations),
                    &salt,
                    iterations,
                )
            });
            let request = ChangeAccess {
                changes: vec![AccessChange::FirstUser(user.clone(), credentials.into())],
                validate_only: false,
            };
            // The heartbeats' own client must not be sent from voter to voter by this one's failures.
            let controller = ControllerClient::new(self.config.network.voters.clone(), &self.config.security.trust);
            let version = controller.ask(&request, FIRST_HEARTBEAT_SLACK).await.version;
            self.changed.wait_until(|| self.image.borrow().version >= version).await;
        }
    }

    pub fn is_in_service(&self) -> bool {
        self.fitness.get() == Fitness::Fit && self.image.borrow().is_live_in(self.config.node, self.run)
    }

    /// Has the controller take this broker out of service, and waits until the shards have been told.
    pub async fn resign(&self) {
        self.set_fitness(Fitness::Stopping);
        self.changed.wait_until(|| self.resigned.get()).await;
    }

    fn set_fitness(&self, fitness: Fitness) {
        if self.fitness.get() != Fitness::Stopping && self.fitness.replace(fitness) != fitness {
            self.changed.notify();
        }
    }

    /// Runs until the broker has lost its place in the cluster. `stored` goes to the shards with the first image.
    pub async fn keep_up(&self, shards: &Rc<Mesh<Shard>>, stored: BTreeMap<PartitionId, StoredLog>) -> NodeError {
        race(self.send_heartbeats(shards, stored), self.watch_disk(shards)).await
    }

    async fn send_heartbeats(
        &self,
        shards: &Rc<Mesh<Shard>>,
        mut stored: BTreeMap<PartitionId, StoredLog>,
    ) -> NodeError {
        let (node, wait) = (self.config.node, self.config.heartbeat_interval);
        loop {
            let (version, fitness, sent_at) = (self.image.borrow().version, self.fitness.get(), now());
            let beat = Heartbeat { cluster: self.cluster, node, epoch: self.run, fitness, version, wait };
            let limit = wait + if version == 0 { FIRST_HEARTBEAT_SLACK } else { HEARTBEAT_SLACK };
            let outdated = async {
                self.changed.wait_until(|| self.fitness.get() != fitness).await;
                None
            };
            match race(self.controller.try_ask(&beat, limit), outdated).await {
                None => continue,
                Some(Update::Superseded) => {
                    return NodeError::Cluster(format!(
                        "another process has taken the place of node {node}; is node.id unique?"
                    ));
                }
                Some(Update::Removed) => {
                    return NodeError::Cluster(format!("broker {node} was removed from the cluster"));
                }
                Some(Update::OtherCluster) => return other_cluster(&self.config),
                Some(Update::Image(image)) => drop(self.image.replace(image)),
                Some(Update::Decisions(decisions)) => {
                    decisions.iter().for_each(|records| Arc::make_mut(&mut self.image.borrow_mut()).apply(records));
                }
            }
            let image = self.image.borrow().clone();
            let lease = sent_at + image.defaults.session_timeout;
            for (id, log) in std::mem::take(&mut stored) {
                // A log that the image no longer lists goes to the first shard, which deletes it.
                let owner = image.partition(id).and_then(|(_, partition)| image.home_shard(partition, node));
                shards.post(owner.unwrap_or(0), move |shard| shard.adopt(log));
            }
            for (index, image) in std::iter::repeat_n(image.clone(), self.config.shards.len()).enumerate() {
                shards.post(index, move |shard| shard.apply_image(image, lease));
            }
            self.resigned.set(fitness == Fitness::Stopping && !image.is_live(node));
            self.changed.notify();
        }
    }

    /// Notes in the directory which topics it has logs for, each time there are new ones.
    pub async fn keep_noting_logs(&self, shards: &Rc<Mesh<Shard>>, directory: &DataDirectory) -> NodeError {
        let has_newer = || {
            let noted = directory.identity().holds_all_up_to;
            self.image
                .borrow()
                .topics
                .values()
                .any(|topic| topic.partitions.last().is_some_and(|last| last.created_in > noted))
        };
        let mut looked_at = 0;
        loop {
            self.changed.wait_until(|| self.image.borrow().version > looked_at).await;
            looked_at = self.image.borrow().version;
            while has_newer() {
                sleep(NOTE_PAUSE).await;
                let ask = |index| shards.call(index, |shard, reply| reply.send(shard.complete_version()));
                let versions = join_all((0..self.config.shards.len()).map(ask)).await;
                if let Some(version) = versions.into_iter().map(Option::flatten).min().flatten()
                    && let Err(error) = directory.note_holds_all_up_to(version).await
                    && !error.is_shortage()
                {
                    return NodeError::Disk(error);
                }
            }
        }
    }

    /// A broker whose disk stalls asks to be fenced, well before its slowness could get a follower evicted.
    async fn watch_disk(&self, shards: &Rc<Mesh<Shard>>) -> NodeError {
        let limit = self.config.lag_limits.time / 2;
        loop {
            sleep(DISK_CHECK_INTERVAL).await;
            let ask = |index| shards.call(index, move |shard, reply| reply.send(shard.disk_is_stalled(limit)));
            let answers = timeout(limit, join_all((0..self.config.shards.len()).map(ask))).await;
            let stalled = answers.is_none_or(|answers| answers.contains(&Some(true)));
            if stalled && self.fitness.get() == Fitness::Fit {
                tracing::error!("the disk has not answered for {limit:?}; giving up leadership until it does");
            }
            self.set_fitness(if stalled { Fitness::DiskStalled } else { Fitness::Fit });
        }
    }
}

async fn register(
    controller: &ControllerClient,
    mut registration: Registration,
    config: &Config,
) -> Result<(Uuid, BrokerEpoch), NodeError> {
    let mut found_in_use = 0;
    loop {
        match controller.ask(&registration, config.defaults.session_timeout + FIRST_HEARTBEAT_SLACK).await {
            Registered::Accepted { cluster, epoch } => return Ok((cluster, epoch)),
            Registered::MustReplace(previous) => registration.replaces = previous,
            Registered::InUse(_) if found_in_use < IN_USE_TRIES => found_in_use += 1,
            Registered::InUse(address) => {
                let cause =
                    format!("node.id {} is in use by the broker at {address}; give each node its own", config.node);
                return Err(NodeError::Cluster(cause));
            }
            Registered::OtherCluster => return Err(other_cluster(config)),
            Registered::ControllerIsBehind => {
                let cause = "the controller has lost metadata that this broker has seen, and joining it would \
                             delete the newer topics; restore the voters' `controller` directories";
                return Err(NodeError::Cluster(cause.into()));
            }
        }
    }
}

fn other_cluster(config: &Config) -> NodeError {
    let directory = config.data_directory.display();
    NodeError::Cluster(format!(
        "{directory} belongs to another cluster than the voters do; check log.dirs and the list of voters"
    ))
}
