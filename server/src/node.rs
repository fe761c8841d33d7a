//! A node's life, on its control thread: start-up, service, and a clean stop.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use ringwake_controller::{Voter, VoterConfig};
use ringwake_log::{CleanStop, DataDirectory, StorageError, StoredLog, recover};
use ringwake_runtime::mesh::{self, Mesh, Seat, Switch};
use ringwake_runtime::net::Address;
use ringwake_runtime::sync::{OnDrop, race};
use ringwake_runtime::{random, sleep, spawn, spawn_thread, timeout};
use ringwake_wire::PartitionId;

use crate::listeners::{self, ClientListener};
use crate::membership::Membership;
use crate::metrics::{Monitor, Subject};
use crate::shard::{Shard, ShardSetup};
use crate::{Config, Metrics};

/// How long a stopping broker waits for what it has appended to be committed.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(150);
/// How long it then waits for the controller to move its leaderships.
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(1500);
/// Lets the answers that name the new leaders reach the clients.
const FAREWELL: Duration = Duration::from_millis(30);
const LEAST_RESERVE_BYTES: u64 = 512 << 10;
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("cannot listen on {address}: {cause}; {}", listeners::fix_for(cause))]
    Listen { address: Address, cause: io::Error },
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error("the disk failed, so this broker stops and its partitions pass to others: {0}")]
    Disk(StorageError),
    #[error(transparent)]
    System(#[from] io::Error),
    #[error("{0}")]
    Cluster(String),
}

/// Runs a node until `stop` is set or it cannot go on. `metrics` must have been made for its number of shards.
pub async fn run(config: Config, stop: Switch, metrics: Metrics) -> Result<(), NodeError> {
    if !config.ignored.is_empty() {
        tracing::warn!("these Kafka settings have no effect here: {}", config.ignored.join(", "));
    }
    tracing::info!(
        "a memory budget of {} MiB for {} shards allows {} connections, requests of {} KiB and batches that \
         decompress to {} KiB",
        config.memory.budget_bytes >> 20,
        config.shards.len(),
        config.max_connections,
        config.max_request_bytes >> 10,
        config.memory.max_decompressed_bytes() >> 10
    );
    let (config, incarnation) = (Arc::new(config), random());
    let directory = DataDirectory::open(&config.data_directory, config.node).await?;
    let clients = ClientListener::bind_all(&config).await?;
    let peers = listeners::bind(&config.network.peers.bind).await?;
    listeners::listen(&peers, &config.network.peers.bind)?;
    let monitoring = match &config.network.metrics {
        Some(address) => {
            let listener = listeners::bind(address).await?;
            listeners::listen(&listener, address).map(|()| Some(listener))?
        }
        None => None,
    };
    directory.release_space().await;
    let Some(voter) = unless_stopped(&stop, async { Ok(open_voter(&config, &directory).await?) }).await? else {
        return Ok(());
    };

    let mut seats = mesh::seats(config.shards.len() + 1)?;
    let shards = Mesh::new(seats.pop().expect("the last seat is the control thread's"));
    let _reloading: Vec<_> =
        config.security.all_tls().map(|(name, tls)| spawn(tls.clone().keep_fresh(name.into()))).collect();
    let _mesh = shards.serve(None);
    let _peers = spawn(listeners::accept_peers(peers, config.clone(), incarnation, voter.clone(), shards.clone()));
    let subject = Rc::new(Subject {
        config: config.clone(),
        voter: voter.clone(),
        shards: shards.clone(),
        membership: None.into(),
    });
    let _monitor = monitoring.map(|listener| spawn(Monitor::serve(listener, subject.clone())));
    let node = Node { config, directory, shards, subject, incarnation, stop };
    let serve = async {
        match &voter {
            Some(voter) if !node.config.network.is_broker => node.serve_as_voter(voter).await?,
            _ => node.serve_as_broker(seats, clients, metrics, voter.as_deref()).await?,
        }
        tracing::info!("node {} has stopped", node.config.node);
        Ok(())
    };
    match &voter {
        Some(voter) => race(serve, async { Err(NodeError::Cluster(voter.run().await)) }).await,
        None => serve.await,
    }
}

async fn open_voter(config: &Config, directory: &DataDirectory) -> io::Result<Option<Rc<Voter>>> {
    if !config.network.is_voter {
        return Ok(None);
    }
    let settings = VoterConfig {
        node: config.node,
        is_broker: config.network.is_broker,
        voters: config.network.voters.clone(),
        addresses: config.network.voter_addresses.clone(),
        defaults: config.defaults,
        trust: config.security.trust.clone(),
        max_broker_replicas: config.max_broker_replicas,
        snapshot_interval: config.snapshot_interval,
    };
    Voter::open(&directory.controller(), settings, directory.identity().cluster.is_some()).await.map(Some)
}

async fn unless_stopped<T>(
    stop: &Switch,
    work: impl Future<Output = Result<T, NodeError>>,
) -> Result<Option<T>, NodeError> {
    let stopped = async {
        stop.wait().await;
        Ok(None)
    };
    race(async { work.await.map(Some) }, stopped).await
}

struct Node {
    config: Arc<Config>,
    directory: DataDirectory,
    shards: Rc<Mesh<Shard>>,
    subject: Rc<Subject>,
    incarnation: u64,
    stop: Switch,
}

impl Node {
    async fn serve_until_stopped(&self) {
        self.directory.reserve_space((self.config.journal_bytes / 2).max(LEAST_RESERVE_BYTES)).await;
        self.stop.wait().await;
        self.directory.release_space().await;
    }

    async fn serve_as_voter(&self, voter: &Voter) -> Result<(), NodeError> {
        if unless_stopped(&self.stop, async { Ok(self.directory.join(voter.cluster().await).await?) }).await?.is_some()
        {
            tracing::info!("node {} is ready as a controller on {}", self.config.node, self.config.network.peers.bind);
            self.serve_until_stopped().await;
        }
        voter.hand_over().await;
        Ok(())
    }

    async fn serve_as_broker(
        &self,
        seats: Vec<Seat<Shard>>,
        clients: Vec<ClientListener>,
        metrics: Metrics,
        voter: Option<&Voter>,
    ) -> Result<(), NodeError> {
        let recovered = recover(&self.directory, seats.len(), self.config.journal_bytes).await?;
        let stored: BTreeMap<PartitionId, StoredLog> =
            recovered.logs.into_iter().map(|log| (log.partition(), log)).collect();
        let joining = Membership::join(self.config.clone(), &self.directory, self.incarnation, &stored);
        let Some(membership) = unless_stopped(&self.stop, joining).await?.map(Rc::new) else { return Ok(()) };

        let mut failures = vec![];
        for (index, ((seat, journal), metrics)) in seats.into_iter().zip(recovered.journals).zip(metrics.0).enumerate()
        {
            let (config, partitions) = (self.config.clone(), self.directory.partitions());
            let setup = ShardSetup {
                config,
                seat,
                journal,
                partitions,
                metrics,
                cluster: membership.cluster,
                run: membership.run,
            };
            spawn_thread(format!("shard-{index}"), self.config.shards[index], move || Shard::run(setup))?;
            failures.push(self.shards.call(index, |shard, reply| shard.report_failure_to(reply)));
        }
        let all_shards = 0..self.config.shards.len();
        let _end_threads =
            OnDrop(|| all_shards.clone().for_each(|index| self.shards.post(index, |shard| shard.end_thread())));
        let disk_fails = async {
            let (failure, ..) = select_all(failures).await;
            Err(NodeError::Disk(failure.expect("a shard outlives its node's service")))
        };
        let keep_up = async {
            Err(race(
                membership.keep_up(&self.shards, stored),
                membership.keep_noting_logs(&self.shards, &self.directory),
            )
            .await)
        };
        race(race(disk_fails, keep_up), self.serve_clients(&membership, clients, voter)).await
    }

    async fn serve_clients(
        &self,
        membership: &Rc<Membership>,
        clients: Vec<ClientListener>,
        voter: Option<&Voter>,
    ) -> Result<(), NodeError> {
        let has_metadata = async {
            membership.wait_for_metadata().await;
            Ok(())
        };
        if unless_stopped(&self.stop, has_metadata).await?.is_none() {
            return Ok(());
        }
        let accepting = listeners::accept_clients(clients, &self.config, &self.shards)?;
        self.subject.membership.replace(Some(membership.clone()));
        let addresses: Vec<_> =
            self.config.network.clients.values().map(|endpoint| endpoint.bind.to_string()).collect();
        tracing::info!("node {} is ready for clients on {}", self.config.node, addresses.join(", "));
        self.serve_until_stopped().await;

        let all_shards = 0..self.config.shards.len();
        let drained = all_shards.clone().map(|index| self.shards.call(index, |shard, reply| shard.drain(reply)));
        timeout(DRAIN_TIMEOUT, join_all(drained)).await;
        if timeout(HANDOVER_TIMEOUT, membership.resign()).await.is_none() {
            tracing::warn!("no controller answered, so leadership is not handed over");
        }
        drop(accepting);
        if let Some(voter) = voter {
            voter.hand_over().await;
        }
        sleep(FAREWELL).await;
        let closed = all_shards.map(|index| self.shards.call(index, |shard, reply| shard.close(reply)));
        match timeout(SETTLE_TIMEOUT, join_all(closed))
            .await
            .and_then(|logs| logs.into_iter().collect::<Option<Vec<_>>>())
        {
            Some(logs) => {
                let logs = logs.concat();
                self.directory.note_clean_stop(&CleanStop { broker_epoch: membership.run, logs }).await?;
            }
            None => tracing::warn!("the disk is full or too slow; the next start will recover as after a crash"),
        }
        Ok(())
    }
}
