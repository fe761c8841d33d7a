//! What a topic's settings come to on this broker, and where each value comes from.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::str::FromStr;

use ringwake_controller::Image;
use ringwake_controller::settings::{MIN_ISR, Resource, Setting, Settings, UNCLEAN_ELECTION, list_items};
use ringwake_log::{Compaction, Retention};
use ringwake_wire::NodeId;
use ringwake_wire::compression::Codec;

use crate::Config;
use crate::config::SEGMENT_BYTES;

/// With Kafka's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Broker = 2,
    EveryBroker = 3,
    File = 4,
    Default = 5,
    Group = 8,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub source: Source,
    pub name: String,
    pub value: String,
}

/// What was set for this broker at run time under `name`, the strongest first.
pub fn broker_layers(image: &Image, config: &Config, name: &str) -> Vec<Layer> {
    let layer = |(source, node)| {
        let value = image.settings.get(&Resource::Broker(node))?.get(name)?.clone();
        Some(Layer { source, name: name.into(), value })
    };
    [(Source::Broker, Some(config.node)), (Source::EveryBroker, None)].into_iter().filter_map(layer).collect()
}

/// Every value of a topic setting, the one in force first. `own` are the topic's.
pub fn topic_layers(image: &Image, config: &Config, own: &Settings, setting: &Setting) -> Vec<Layer> {
    let broker_name = setting.broker_name.unwrap_or(setting.name);
    let in_file = match setting.name {
        MIN_ISR => image.defaults.min_isr.map(|count| count.to_string()),
        UNCLEAN_ELECTION => image.defaults.unclean_election.then(|| true.to_string()),
        _ => config.changeable.get(broker_name).cloned(),
    };
    let layer = |source, name: &str, value| Layer { source, name: name.into(), value };
    let own = own.get(setting.name).map(|value| layer(Source::Topic, setting.name, value.clone()));
    let below = [(Source::File, in_file), (Source::Default, Some(setting.default.into()))];
    let below = below.into_iter().filter_map(|(source, value)| Some(layer(source, broker_name, value?)));
    own.into_iter().chain(broker_layers(image, config, broker_name)).chain(below).collect()
}

/// The value in force of a broker's own setting.
pub fn broker_number(image: &Image, config: &Config, name: &str) -> u64 {
    let setting = Resource::Broker(None).setting(name).expect("it is in the table");
    parsed(topic_layers(image, config, &Settings::new(), setting).remove(0).value)
}

#[derive(Debug)]
pub struct Policy {
    pub max_message_bytes: usize,
    pub max_decompressed_bytes: usize,
    /// What this broker has the memory to decompress, whatever the topic allows.
    pub decompression_room_bytes: usize,
    /// What batches are stored in, with the level, if not in what they came in.
    pub codec: Option<(Codec, Option<i32>)>,
    pub stamps_append_time: bool,
    /// How far a record's own timestamp may lie before and after the broker's clock.
    pub timestamp_limits_ms: (i64, i64),
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub retention: Option<Retention>,
    pub compaction: Option<Compaction>,
    pub throttled_leaders: Replicas,
    pub throttled_followers: Replicas,
}

/// Pairs of partition and broker. `None` is all of them.
#[derive(Debug)]
pub struct Replicas(Option<BTreeSet<(i32, NodeId)>>);

impl Replicas {
    fn new(list: &str) -> Self {
        let pair = |item: &str| {
            item.split_once(':').and_then(|(index, node)| Some((index.parse().ok()?, NodeId(node.parse().ok()?))))
        };
        Self((list != "*").then(|| list_items(list).filter_map(pair).collect()))
    }

    pub fn has(&self, index: i32, node: NodeId) -> bool {
        self.0.as_ref().is_none_or(|pairs| pairs.contains(&(index, node)))
    }
}

fn parsed<T: FromStr<Err: Debug>>(text: String) -> T {
    text.parse().expect("settings are checked when they are set")
}

impl Policy {
    pub fn new(image: &Image, config: &Config, own: &Settings) -> Self {
        let topic = Resource::Topic(String::new());
        // The controller takes a new topic's settings on trust, and a bad one must not stop every replica for good.
        let value = |name| {
            let setting = topic.setting(name).expect("it is in the table");
            let kind = if name == "segment.bytes" { SEGMENT_BYTES } else { setting.kind };
            let layers = topic_layers(image, config, own, setting);
            layers.iter().find_map(|layer| kind.check(&layer.value).ok()).unwrap_or(setting.default.into())
        };
        let number = |name| parsed::<i64>(value(name));
        let cleans_by = |way| list_items(&value("cleanup.policy")).any(|listed| listed == way);
        let compaction = cleans_by("compact").then(|| Compaction {
            min_lag_ms: number("min.compaction.lag.ms"),
            max_lag_ms: number("max.compaction.lag.ms"),
            dirty_ratio: parsed(value("min.cleanable.dirty.ratio")),
            tombstone_ms: number("delete.retention.ms"),
        });
        Self {
            max_message_bytes: parsed(value("max.message.bytes")),
            max_decompressed_bytes: parsed(value("max.decompressed.message.bytes")),
            decompression_room_bytes: config.memory.max_decompressed_bytes(),
            codec: match value("compression.type").as_str() {
                "uncompressed" => Some((Codec::None, None)),
                "gzip" => Some((Codec::Gzip, Some(parsed(value("compression.gzip.level"))))),
                "snappy" => Some((Codec::Snappy, None)),
                "lz4" => Some((Codec::Lz4, None)),
                "zstd" => Some((Codec::Zstd, Some(parsed(value("compression.zstd.level"))))),
                _ => None,
            },
            stamps_append_time: value("message.timestamp.type") == "LogAppendTime",
            timestamp_limits_ms: (number("message.timestamp.before.max.ms"), number("message.timestamp.after.max.ms")),
            segment_bytes: parsed(value("segment.bytes")),
            // Only sealed segments are compacted.
            segment_ms: number("segment.ms").min(compaction.map_or(i64::MAX, |rules| rules.max_lag_ms)),
            retention: cleans_by("delete").then(|| Retention {
                ms: Some(number("retention.ms")).filter(|limit| *limit >= 0),
                bytes: number("retention.bytes").try_into().ok(),
            }),
            compaction,
            throttled_leaders: Replicas::new(&value("leader.replication.throttled.replicas")),
            throttled_followers: Replicas::new(&value("follower.replication.throttled.replicas")),
        }
    }
}
