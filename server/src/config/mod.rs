//! A node's settings, under Kafka's names. `docs/configuration.md` lists them.

mod groups;
mod internal;
mod memory;
mod network;
mod properties;
mod security;
mod tls;
mod transactions;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use ringwake_controller::Defaults;
use ringwake_controller::settings::BROKER_SETTINGS;
use ringwake_controller::settings::{CORDONED, Kind, MIN_ISR, Settings, TOPIC_SETTINGS, UNCLEAN_ELECTION};
use ringwake_replica::LagLimits;
use ringwake_wire::NodeId;

pub use groups::GroupConfig;
pub use memory::Memory;
pub use network::{Endpoint, Network, PEER_PORT_OFFSET};
use properties::invalid;
pub use properties::{ConfigError, Known, Properties, is_kafka_key, is_secret};
pub use security::{Entrance, Protocol, Security};
pub use tls::tls_spec;
pub use transactions::TransactionConfig;

const MIB: usize = 1 << 20;
const INT: usize = i32::MAX as usize;
/// Smaller than a topic may ask for, so that tests can roll segments often.
pub(crate) const SEGMENT_BYTES: Kind = Kind::Int(64 << 10, i32::MAX);
const MAX_SHARDS: usize = 256;
/// Keeps any batch within a frame between nodes.
const MAX_REQUEST_BYTES: usize = 200 * MIB;

const RACK_AWARE: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";

/// What the defaults depend on.
#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    /// The cores that the process may use.
    pub cores: Vec<usize>,
    /// How many of them it may keep busy.
    pub usable_cores: usize,
    pub max_open_files: usize,
    /// The machine's memory, or less if a cgroup says so.
    pub memory_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub node: NodeId,
    pub network: Network,
    pub security: Security,
    pub rack: Option<String>,
    pub data_directory: PathBuf,
    /// The core that each shard is pinned to.
    pub shards: Vec<Option<usize>>,
    pub memory: Memory,
    pub journal_bytes: u64,
    /// What the file gives for the settings that can change at run time, by their broker names.
    pub changeable: Settings,
    pub retention_interval: Duration,
    pub compacts: bool,
    pub follower_reads: bool,
    pub groups: GroupConfig,
    pub transactions: TransactionConfig,
    pub scrub_interval: Duration,

    pub auto_create_topics: bool,
    pub delete_topics: bool,
    pub partitions: usize,
    pub replication_factor: Option<usize>,
    pub defaults: Defaults,
    pub lag_limits: LagLimits,
    /// How long a preferred replica must be in sync before it is given the lead, if ever.
    pub rebalance_after: Option<Duration>,
    pub heartbeat_interval: Duration,
    pub snapshot_interval: u64,

    pub max_request_bytes: usize,
    pub max_fetch_bytes: usize,
    pub max_connections: usize,
    pub max_idle: Duration,
    /// How many replicas this node, as the active controller, creates on any one broker.
    pub max_broker_replicas: usize,

    /// Kafka settings that were given and have no effect.
    pub ignored: Vec<String>,
    pub known: BTreeMap<&'static str, Known>,
}

impl Config {
    pub fn new(mut properties: Properties, host: &Host) -> Result<Self, ConfigError> {
        let given = &mut properties;
        let node = match (given.number("node.id", 0..=i32::MAX)?, given.number("broker.id", -1..=i32::MAX)?) {
            (Some(node), Some(broker @ 0..)) if node != broker => {
                return Err(invalid("broker.id", "differs from node.id"));
            }
            (node, broker) => NodeId(node.or(broker.filter(|id| *id >= 0)).unwrap_or(1)),
        };
        let total = memory::Total::take(given, host)?;
        let shards = shards(given, node, host, total.affordable_shards())?;
        let memory = total.among(shards.len())?;
        let rebalance_after =
            Duration::from_secs(given.number_or("leader.imbalance.check.interval.seconds", 1..=INT as u64, 5)?);
        let session_timeout = given.millis("broker.session.timeout.ms", 2000)?;
        let network = Network::take(given, node, &host.name)?;
        let mut config = Self {
            node,
            security: Security::take(given, &network)?,
            network,
            rack: given.text("broker.rack"),
            data_directory: data_directory(given)?,
            shards,
            journal_bytes: memory.take_journal_bytes(given)?,
            changeable: changeable(given)?,
            retention_interval: given.millis("log.retention.check.interval.ms", 300_000)?,
            compacts: given.flag("log.cleaner.enable", true)?,
            follower_reads: given.checked("replica.selector.class", Kind::Word(&[RACK_AWARE]))?.is_some(),
            groups: GroupConfig::take(given, &memory)?,
            transactions: TransactionConfig::take(given)?,
            scrub_interval: given.millis("log.scrub.interval.ms", 24 * 3600 * 1000)?,
            auto_create_topics: given.flag("auto.create.topics.enable", true)?,
            delete_topics: given.flag("delete.topic.enable", true)?,
            partitions: given.number_or("num.partitions", 1..=10_000, 1)?,
            replication_factor: given.number("default.replication.factor", 1..=i16::MAX as usize)?,
            defaults: Defaults {
                min_isr: given.number(MIN_ISR, 1..=INT)?,
                unclean_election: given.flag(UNCLEAN_ELECTION, false)?,
                session_timeout,
            },
            lag_limits: LagLimits {
                time: given.millis("replica.lag.time.max.ms", 10_000)?,
                messages: given.number_or("replica.lag.max.messages", 1..=i64::MAX, 500)?,
            },
            rebalance_after: given.flag("auto.leader.rebalance.enable", true)?.then_some(rebalance_after),
            heartbeat_interval: given.millis("broker.heartbeat.interval.ms", 250)?.min(session_timeout / 4),
            snapshot_interval: given.number_or("metadata.log.max.records.between.snapshots", 4..=100_000, 256)?,
            // Kafka's sample file sets this, so too much is lowered and not refused.
            max_request_bytes: given
                .number_or("socket.request.max.bytes", 1024..=MAX_REQUEST_BYTES, 100 * MIB)?
                .min(memory.shard_share_bytes()),
            max_fetch_bytes: given.number_or("fetch.max.bytes", 1024..=INT, 55 * MIB)?,
            // The other half of the descriptors is for segments and peers.
            max_connections: given
                .number_or("max.connections", 0..=INT, INT)?
                .min(host.max_open_files / 2)
                .min(memory.max_connections()),
            max_idle: given.millis("connections.max.idle.ms", 600_000)?,
            max_broker_replicas: given.number_or("max.broker.partitions", 1..=INT, memory.max_replicas().min(INT))?,
            memory,
            ignored: vec![],
            known: BTreeMap::new(),
        };
        config.known = properties.asked_for.clone();
        config.ignored =
            properties.ignored(&Vec::from_iter(config.network.clients.keys().chain([&config.network.peer_name])))?;
        Ok(config)
    }

    /// A part of one shard's buffers, in twelfths.
    pub(crate) fn shard_memory(&self, twelfths: usize) -> usize {
        self.memory.buffer_bytes / self.shards.len() / 12 * twelfths
    }
}

fn changeable(given: &mut Properties) -> Result<Settings, ConfigError> {
    const MINUTE_MS: i64 = 60_000;
    let mut defaults = Settings::new();
    // Of several that say the same, the one in the smallest unit counts.
    for (key, in_ms, unit_ms, least) in [
        ("log.retention.hours", "log.retention.ms", 60 * MINUTE_MS, -1),
        ("log.retention.minutes", "log.retention.ms", MINUTE_MS, -1),
        ("log.roll.hours", "log.roll.ms", 60 * MINUTE_MS, 1),
    ] {
        let count = given.number(key, least..=i32::MAX)?;
        if key.ends_with("hours") {
            given.or(key, count, 7 * 24);
        }
        defaults.extend(count.map(|count| (in_ms.into(), (i64::from(count) * unit_ms).max(-1).to_string())));
    }
    for setting in TOPIC_SETTINGS
        .iter()
        .chain(BROKER_SETTINGS)
        .filter(|setting| ![CORDONED, MIN_ISR, UNCLEAN_ELECTION].contains(&setting.name))
    {
        let Some(key) = setting.broker_name else { continue };
        let kind = if key == "log.segment.bytes" { SEGMENT_BYTES } else { setting.kind };
        defaults.extend(given.checked(key, kind)?.map(|value| (key.into(), value)));
    }
    Ok(defaults)
}

fn data_directory(given: &mut Properties) -> Result<PathBuf, ConfigError> {
    let (several, one) = (given.list("log.dirs"), given.text("log.dir"));
    if several.len() > 1 {
        return Err(invalid(
            "log.dirs",
            "a node uses one directory; to use several disks, join them in one file system",
        ));
    }
    let directory = PathBuf::from(several.into_iter().next().or(one).unwrap_or("ringwake-data".into()));
    match given.text("metadata.log.dir") {
        Some(other) if directory != *other => {
            Err(invalid("metadata.log.dir", "the controller's log is kept in log.dirs; remove this"))
        }
        _ => Ok(directory),
    }
}

/// Nodes start at different cores, so that those that share a machine do not all crowd its first ones.
fn shards(
    given: &mut Properties,
    node: NodeId,
    host: &Host,
    affordable: usize,
) -> Result<Vec<Option<usize>>, ConfigError> {
    const KEY: &str = "shard.cores";
    let (listed, allowed) = (given.list(KEY), &host.cores);
    let unpinned = matches!(&listed[..], [only] if only.eq_ignore_ascii_case("any"));
    let core = |text: &String| {
        let refusal = || {
            invalid(KEY, format!("{text:?} is not \"any\" or one of the cores that this process may use, {allowed:?}"))
        };
        text.parse().ok().filter(|core| allowed.contains(core)).ok_or_else(refusal)
    };
    let cores = if unpinned || listed.is_empty() {
        allowed.to_vec()
    } else {
        listed.iter().map(core).collect::<Result<_, _>>()?
    };
    let usual = cores.len().min(host.usable_cores).min(affordable).min(MAX_SHARDS);
    let count = given.number_or("num.shards", 1..=MAX_SHARDS, usual)?;
    Ok((0..count).map(|shard| (!unpinned).then(|| cores[(node.0 as usize * count + shard) % cores.len()])).collect())
}
