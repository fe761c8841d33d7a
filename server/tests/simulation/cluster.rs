//! Simulated nodes that run the broker's own `run`, and the faults that a test can do to them.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use ringwake_runtime::mesh::Switch;
use ringwake_runtime::net::Address;
use ringwake_runtime::sim::{DiskImage, Machine};
use ringwake_runtime::{now, sim, sleep};
use ringwake_server::config::{Host, Properties};
use ringwake_server::{Config, Metrics};
use ringwake_wire::NodeId;
use ringwake_wire::client::{Cluster, PartitionInfo, TopicSpec};

use crate::events;
use crate::requests::{Resource, alter};

pub const CLIENT_PORT: u16 = 9092;
pub const DATA: &str = "/data";
/// The topic of the scenarios. Its one partition lies on brokers 1, 2 and 3, and 1 leads it first.
pub const SECRET: &str = "the simulation's own";
pub const TOPIC: &str = "t";
/// In the scenarios the controller has a node to itself, so that any broker can fail without it.
pub const CONTROLLER: i32 = 4;
pub const BOTH: &str = "broker,controller";
pub const PATIENCE: Duration = Duration::from_secs(30);
const SCENARIO_SEEDS: u64 = 3;

pub type Settings<'a> = &'a [(&'a str, &'a str)];

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub struct Node {
    pub machine: Machine,
    pub config: Config,
    pub metrics: Metrics,
    stop: RefCell<Switch>,
    /// Why its last run ended by itself.
    pub failure: Rc<RefCell<Option<String>>>,
}

pub struct Sim {
    pub nodes: Vec<Node>,
    pub client: Rc<Cluster>,
}

/// Runs `story` on a few seeds, with three brokers, a controller and [`TOPIC`].
pub fn scenario(settings: Settings<'static>, story: impl AsyncFn(&Sim) + Copy + 'static) {
    scenario_on(&["broker", "broker", "broker", "controller"], settings, async move |sim| {
        sim.create(TOPIC, &[1, 2, 3], &[]).await;
        story(sim).await;
    });
}

pub fn scenario_on(roles: &'static [&str], settings: Settings<'static>, story: impl AsyncFn(&Sim) + Copy + 'static) {
    for seed in 0..SCENARIO_SEEDS {
        println!("seed {seed}");
        events::take();
        sim::run(seed, async move {
            // Leaders stay where the story puts them, unless it asks otherwise.
            let sim = Sim::new(roles, &[&[("auto.leader.rebalance.enable", "false")], settings].concat());
            sim.start_all().await;
            story(&sim).await;
        });
    }
}

impl Sim {
    /// Node n has the n-th roles, and one to three shards. A setting of `a|b|…` differs from node to node.
    pub fn new(roles: &[&str], settings: Settings<'_>) -> Self {
        let voters = (1..).zip(roles).filter(|(_, roles)| roles.contains("controller"));
        let voters = voters.map(|(id, _)| format!("{id}@node{id}:19092")).collect::<Vec<_>>().join(",");
        let node = |(id, roles): (usize, &&str)| {
            let host = Host {
                name: format!("node{id}"),
                cores: vec![0],
                usable_cores: 1,
                max_open_files: 1 << 20,
                memory_bytes: 64 << 30,
            };
            let listeners = [("broker", "PLAINTEXT://:9092"), ("controller", "CONTROLLER://:19092")];
            let listeners: Vec<_> =
                listeners.iter().filter(|(role, _)| roles.contains(role)).map(|(_, text)| *text).collect();
            let (mut properties, shards) = (Properties::default(), 1 + id % 3);
            properties.set("node.id", id).set("process.roles", roles).set("controller.quorum.voters", &voters);
            properties.set("listeners", listeners.join(",")).set("log.dirs", DATA).set("num.shards", shards);
            // Small, so that journals wrap, caches evict, segments roll and snapshots are taken.
            properties.set("journal.bytes", 256 << 10).set("log.segment.bytes", 256 << 10);
            properties.set("cluster.secret", SECRET);
            properties.set("metadata.log.max.records.between.snapshots", 16);
            for (key, value) in settings {
                properties.set(key, value.split('|').cycle().nth(id - 1).unwrap());
            }
            let (mut config, machine) = (Config::new(properties, &host).unwrap(), Machine::new(&host.name));
            config.memory.buffer_bytes = shards << 20;
            Node {
                machine,
                metrics: Metrics::new(config.shards.len()),
                config,
                stop: RefCell::default(),
                failure: Rc::default(),
            }
        };
        let nodes: Vec<_> = (1..).zip(roles).map(node).collect();
        let brokers = nodes.iter().filter(|node| node.config.network.is_broker);
        Self { client: Cluster::new(brokers.map(|node| address(node.config.node.0)).collect()), nodes }
    }

    pub fn node(&self, id: i32) -> &Node {
        &self.nodes[id as usize - 1]
    }

    pub fn machine(&self, id: i32) -> Machine {
        self.node(id).machine
    }

    pub fn ids(&self) -> Vec<i32> {
        (1..=self.nodes.len() as i32).collect()
    }

    pub fn brokers(&self) -> Vec<i32> {
        self.ids().into_iter().filter(|id| self.node(*id).config.network.is_broker).collect()
    }

    /// Starts the node unless it is running.
    pub fn start(&self, id: i32) {
        let node = self.node(id);
        if !node.machine.is_running() {
            let (config, metrics, failure, stop) =
                (node.config.clone(), node.metrics.clone(), node.failure.clone(), Switch::default());
            node.stop.replace(stop.clone());
            node.machine.start(async move {
                if let Err(error) = ringwake_server::run(config, stop, metrics).await {
                    tracing::error!("ended: {error}");
                    failure.replace(Some(error.to_string()));
                }
            });
        }
    }

    pub async fn start_all(&self) {
        self.ids().into_iter().for_each(|id| self.start(id));
        for id in self.brokers() {
            let client = Cluster::new(vec![address(id)]);
            let knows_all =
                async || client.refresh(&[]).await.is_ok() && client.brokers().len() == self.brokers().len();
            eventually(&format!("broker {id} knows all the others"), knows_all).await;
        }
    }

    /// Like SIGTERM. Returns when the process has ended.
    pub async fn stop(&self, id: i32) {
        let stop = self.node(id).stop.borrow().clone();
        stop.set();
        while self.machine(id).is_running() && self.node(id).stop.borrow().is_set() {
            sleep(ms(5)).await;
        }
    }

    pub fn wipe(&self, id: i32) {
        self.machine(id).cut_power();
        self.machine(id).disk(|disk| *disk = DiskImage::default());
    }

    /// The files of a node whose paths contain `part`.
    pub fn files(&self, id: i32, part: &str) -> Vec<PathBuf> {
        let files = self.machine(id).disk(|disk| disk.files().into_iter().map(|(path, _)| path).collect::<Vec<_>>());
        files.into_iter().filter(|path| path.to_string_lossy().contains(part)).collect()
    }

    /// Cuts the links between `id` and each of `others`, both ways.
    pub fn cut(&self, id: i32, others: &[i32]) {
        for other in others.iter().filter(|other| **other != id) {
            self.machine(id).cut_link_to(self.machine(*other));
            self.machine(*other).cut_link_to(self.machine(id));
        }
    }

    /// Cuts a node off from all the others. Clients still reach it.
    pub fn isolate(&self, id: i32) {
        self.cut(id, &self.ids());
    }

    pub fn mend(&self) {
        self.nodes.iter().for_each(|node| node.machine.mend_links());
    }

    pub async fn create(&self, topic: &str, replicas: &[i32], settings: Settings<'_>) {
        let (assignments, settings) = (vec![replicas.iter().map(|id| NodeId(*id)).collect()], owned(settings));
        self.client
            .create_topic(&TopicSpec { name: topic.into(), assignments, settings, ..TopicSpec::default() })
            .await
            .unwrap();
        Cluster::retry(PATIENCE, async || self.client.latest_offset(topic, 0).await).await.unwrap();
        sleep(ms(200)).await;
    }

    /// Changes one setting, and returns once every running broker has heard.
    pub async fn alter(&self, resource: Resource<'_>, name: &str, value: Option<&str>) {
        let running = self.brokers().into_iter().find(|id| self.machine(*id).is_running()).unwrap();
        assert_eq!(alter(running, resource, name, value).await, Ok(()));
        sleep(ms(100)).await;
    }

    /// What broker `asked` says of a topic, if it answers.
    pub async fn describe(&self, asked: i32, topic: &str) -> Option<Vec<PartitionInfo>> {
        Cluster::new(vec![address(asked)]).describe(topic).await.ok()
    }

    /// The leader and the sorted ISR of [`TOPIC`], as broker `asked` knows them.
    pub async fn state(&self, asked: i32) -> Option<(Option<i32>, Vec<i32>)> {
        let partition = self.describe(asked, TOPIC).await?.remove(0);
        let mut isr: Vec<_> = partition.isr.iter().map(|node| node.0).collect();
        isr.sort();
        Some((partition.leader.map(|leader| leader.0), isr))
    }

    /// Waits until `leader` says that it leads [`TOPIC`] with this ISR.
    pub async fn await_state(&self, leader: i32, isr: &[i32]) {
        let what = format!("{leader} leads with the ISR {isr:?}");
        eventually(&what, async || self.state(leader).await == Some((Some(leader), isr.to_vec()))).await;
        sleep(ms(20)).await;
    }

    /// Waits until every broker says that every partition of the topic has all its replicas in sync.
    pub async fn await_whole_isrs(&self, topic: &str) {
        for id in self.brokers() {
            let is_whole = |partition: &PartitionInfo| partition.isr.len() == partition.replicas.len();
            let all_whole =
                async || self.describe(id, topic).await.is_some_and(|partitions| partitions.iter().all(is_whole));
            eventually(&format!("broker {id} sees whole ISRs"), all_whole).await;
        }
    }
}

pub fn address(id: i32) -> Address {
    Address::new(format!("node{id}"), CLIENT_PORT)
}

pub fn owned(settings: Settings<'_>) -> Vec<(String, String)> {
    settings.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub async fn eventually(what: &str, condition: impl AsyncFn() -> bool) {
    let deadline = now() + PATIENCE;
    while !condition().await {
        assert!(now() < deadline, "this never came true: {what}");
        sleep(ms(20)).await;
    }
}
