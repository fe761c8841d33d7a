//! The settings that can change at run time, under Kafka's names, and the values that each may have.

use std::collections::BTreeMap;

use ringwake_wire::compression::MAX_DECOMPRESSED_BYTES;
use ringwake_wire::{ErrorCode, NodeId, Refusal};
use serde::{Deserialize, Serialize};

/// Values that have been checked, by name. They stay text, so that a new setting changes no stored format.
pub type Settings = BTreeMap<String, String>;

pub const MIN_ISR: &str = "min.insync.replicas";
pub const UNCLEAN_ELECTION: &str = "unclean.leader.election.enable";
pub const CLEANER_BACKOFF: &str = "log.cleaner.backoff.ms";
pub const CLEANER_MEMORY: &str = "log.cleaner.dedupe.buffer.size";
pub const PRODUCER_EXPIRY: &str = "producer.id.expiration.ms";
pub const CORDONED: &str = "cordoned.log.dirs";
pub const LEADER_THROTTLE: &str = "leader.replication.throttled.rate";
pub const FOLLOWER_THROTTLE: &str = "follower.replication.throttled.rate";
pub const GROUP_SESSION_TIMEOUT: &str = "consumer.session.timeout.ms";
pub const GROUP_HEARTBEAT_INTERVAL: &str = "consumer.heartbeat.interval.ms";
const MAX_VALUE_BYTES: usize = i16::MAX as usize;
const NEVER: &str = "9223372036854775807";
const WEEK_MS: &str = "604800000";

/// What settings belong to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Topic(String),
    /// `None` is every broker.
    Broker(Option<NodeId>),
    Group(String),
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Flag,
    /// A flag for a feature that Ringwake lacks.
    Off,
    /// From the least to the greatest.
    Int(i32, i32),
    /// From the least.
    Long(i64),
    Ratio,
    Word(&'static [&'static str]),
    /// Of these words, or of any if none is given.
    List(&'static [&'static str]),
    /// `*`, or a list of `PARTITION:BROKER`.
    Replicas,
}

#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    /// The broker setting that counts where this one is not set.
    pub broker_name: Option<&'static str>,
    pub kind: Kind,
    pub default: &'static str,
}

/// An empty `broker_name` is none.
const fn setting(name: &'static str, broker_name: &'static str, kind: Kind, default: &'static str) -> Setting {
    Setting { name, broker_name: if broker_name.is_empty() { None } else { Some(broker_name) }, kind, default }
}

const fn int(least: i32) -> Kind {
    Kind::Int(least, i32::MAX)
}

const CODECS: Kind = Kind::Word(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]);
const TIMESTAMP_TYPES: Kind = Kind::Word(&["CreateTime", "LogAppendTime"]);
const _: () = assert!(MAX_DECOMPRESSED_BYTES == 67108864, "the table repeats it");

#[rustfmt::skip]
pub static TOPIC_SETTINGS: &[Setting] = &[
    setting("cleanup.policy", "log.cleanup.policy", Kind::List(&["compact", "delete"]), "delete"),
    setting("compression.gzip.level", "compression.gzip.level", Kind::Int(-1, 9), "-1"),
    setting("compression.type", "compression.type", CODECS, "producer"),
    setting("compression.zstd.level", "compression.zstd.level", Kind::Int(-131_072, 22), "3"),
    setting("delete.retention.ms", "log.cleaner.delete.retention.ms", Kind::Long(0), "86400000"),
    setting("follower.replication.throttled.replicas", "", Kind::Replicas, ""),
    setting("leader.replication.throttled.replicas", "", Kind::Replicas, ""),
    setting("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms", Kind::Long(1), NEVER),
    setting("max.decompressed.message.bytes", "max.decompressed.message.bytes", int(1), "67108864"),
    setting("max.message.bytes", "message.max.bytes", int(0), "1048588"),
    setting("message.timestamp.after.max.ms", "log.message.timestamp.after.max.ms", Kind::Long(0), "3600000"),
    setting("message.timestamp.before.max.ms", "log.message.timestamp.before.max.ms", Kind::Long(0), NEVER),
    setting("message.timestamp.type", "log.message.timestamp.type", TIMESTAMP_TYPES, "CreateTime"),
    setting("min.cleanable.dirty.ratio", "log.cleaner.min.cleanable.ratio", Kind::Ratio, "0.5"),
    setting("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms", Kind::Long(0), "0"),
    // Where nothing sets it, a majority of the topic's replicas counts instead of this default.
    setting(MIN_ISR, MIN_ISR, int(1), "1"),
    setting("retention.bytes", "log.retention.bytes", Kind::Long(i64::MIN), "-1"),
    setting("retention.ms", "log.retention.ms", Kind::Long(-1), WEEK_MS),
    setting("segment.bytes", "log.segment.bytes", int(1 << 20), "1073741824"),
    setting("segment.ms", "log.roll.ms", Kind::Long(1), WEEK_MS),
    setting(UNCLEAN_ELECTION, UNCLEAN_ELECTION, Kind::Flag, "false"),
    // Every write is flushed, which meets any bound.
    setting("flush.messages", "log.flush.interval.messages", Kind::Long(1), NEVER),
    setting("flush.ms", "log.flush.interval.ms", Kind::Long(0), NEVER),
    // These tune Kafka's own files and libraries, and change nothing that a client can see.
    setting("compression.lz4.level", "compression.lz4.level", Kind::Int(1, 17), "9"),
    setting("file.delete.delay.ms", "log.segment.delete.delay.ms", Kind::Long(0), "60000"),
    setting("index.interval.bytes", "log.index.interval.bytes", int(0), "4096"),
    setting("preallocate", "log.preallocate", Kind::Flag, "false"),
    setting("segment.index.bytes", "log.index.size.max.bytes", int(4), "10485760"),
    setting("segment.jitter.ms", "log.roll.jitter.ms", Kind::Long(0), "0"),
    // These count only beside a feature that Ringwake lacks. Tools copy them from topic to topic.
    setting("errors.deadletterqueue.group.enable", "", Kind::Off, "false"),
    setting("local.retention.bytes", "log.local.retention.bytes", Kind::Long(-2), "-2"),
    setting("local.retention.ms", "log.local.retention.ms", Kind::Long(-2), "-2"),
    setting("remote.copy.lag.bytes", "log.remote.copy.lag.bytes", Kind::Long(-1), "-1"),
    setting("remote.copy.lag.ms", "log.remote.copy.lag.ms", Kind::Long(-1), "0"),
    setting("remote.log.copy.disable", "", Kind::Flag, "false"),
    setting("remote.log.delete.on.disable", "", Kind::Flag, "false"),
    setting("remote.storage.enable", "", Kind::Off, "false"),
];

/// Those that no topic has a value of its own for.
pub static BROKER_SETTINGS: &[Setting] = &[
    setting(CLEANER_BACKOFF, CLEANER_BACKOFF, Kind::Long(0), "15000"),
    setting(CLEANER_MEMORY, CLEANER_MEMORY, Kind::Long(1024), "134217728"),
    setting(PRODUCER_EXPIRY, PRODUCER_EXPIRY, int(1), "86400000"),
    setting(CORDONED, CORDONED, Kind::List(&["*"]), ""),
    setting(LEADER_THROTTLE, LEADER_THROTTLE, Kind::Long(1), "104857600"),
    setting(FOLLOWER_THROTTLE, FOLLOWER_THROTTLE, Kind::Long(1), "104857600"),
];

pub static GROUP_SETTINGS: &[Setting] = &[
    setting(GROUP_HEARTBEAT_INTERVAL, "group.consumer.heartbeat.interval.ms", int(1), "5000"),
    setting(GROUP_SESSION_TIMEOUT, "group.consumer.session.timeout.ms", int(1), "45000"),
];

impl Resource {
    /// One of its settings, by the name that it has there.
    pub fn setting(&self, name: &str) -> Option<&'static Setting> {
        match self {
            Self::Topic(_) => TOPIC_SETTINGS.iter().find(|setting| setting.name == name),
            Self::Broker(_) => {
                TOPIC_SETTINGS.iter().chain(BROKER_SETTINGS).find(|setting| setting.broker_name == Some(name))
            }
            Self::Group(_) => GROUP_SETTINGS.iter().find(|setting| setting.name == name),
        }
    }
}

pub fn list_items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub fn invalid(name: &str, cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(ErrorCode::InvalidConfig, format!("{name}: {cause}"))
}

impl Kind {
    /// The value in its usual spelling, or why it cannot be.
    pub fn check(self, value: &str) -> Result<String, String> {
        if value.len() > MAX_VALUE_BYTES {
            return Err(format!("a value may have {MAX_VALUE_BYTES} bytes"));
        }
        let value = value.trim();
        let word = |words: &[&str], given: &str| {
            let known = words.iter().find(|word| word.eq_ignore_ascii_case(given));
            known.map(|word| word.to_string()).ok_or_else(|| format!("{given:?} is not one of {}", words.join(", ")))
        };
        let number = |least: i64, greatest: i64| {
            let number = value.parse().ok().filter(|number| (least..=greatest).contains(number));
            let refusal = || format!("{value:?} is not a whole number from {least} to {greatest}");
            number.map(|number: i64| number.to_string()).ok_or_else(refusal)
        };
        match self {
            Self::Flag => word(&["true", "false"], value),
            Self::Off => word(&["false"], value).map_err(|_| "Ringwake does not have this feature".into()),
            Self::Int(least, greatest) => number(least.into(), greatest.into()),
            Self::Long(least) => number(least, i64::MAX),
            Self::Ratio => match value.parse::<f64>() {
                Ok(ratio @ 0.0..=1.0) => Ok(format!("{ratio:?}")),
                _ => Err(format!("{value:?} is not a number from 0 to 1")),
            },
            Self::Word(words) => word(words, value),
            Self::Replicas => {
                let is_pair = |item: &str| {
                    item.split_once(':').is_some_and(|(a, b)| a.parse::<u32>().and(b.parse::<u32>()).is_ok())
                };
                let is_valid = value == "*" || list_items(value).all(is_pair);
                if is_valid {
                    Self::List(&[]).check(value)
                } else {
                    Err(format!("{value:?} is not * or a list of PARTITION:BROKER"))
                }
            }
            Self::List([]) => Ok(list_items(value).collect::<Vec<_>>().join(",")),
            Self::List(words) => {
                let mut items = vec![];
                for item in list_items(value) {
                    items.extend(Some(word(words, item)?).filter(|item| !items.contains(item)));
                }
                Ok(items.join(","))
            }
        }
    }
}
