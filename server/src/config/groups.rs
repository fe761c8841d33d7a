//! The settings of consumer groups.

use std::ops::RangeInclusive;
use std::time::Duration;

use ringwake_controller::settings::{Kind, list_items};

use super::internal::InternalTopic;
use super::properties::{ConfigError, Properties, invalid};
use super::{INT, Memory};
use crate::groups::Assignor;

/// A setting that a group may have a value of its own for, within bounds.
#[derive(Clone, Debug)]
pub struct Adjustable {
    pub default_ms: i32,
    pub allowed_ms: RangeInclusive<i32>,
}

#[derive(Clone, Debug)]
pub struct GroupConfig {
    pub memory_bytes: usize,
    pub topic: InternalTopic,
    pub commit_timeout: Duration,
    pub max_metadata_bytes: usize,
    pub offsets_retention_ms: i64,
    pub expiry_interval: Duration,
    pub initial_rebalance_delay: Duration,
    pub classic_session_ms: RangeInclusive<i32>,
    pub classic_max_size: usize,
    pub session: Adjustable,
    pub heartbeat: Adjustable,
    pub consumer_max_size: usize,
    /// The first is the default.
    pub assignors: Vec<Assignor>,
    /// Whether a group with members may change from the classic protocol, and back to it.
    pub may_upgrade: bool,
    pub may_downgrade: bool,
}

impl Adjustable {
    fn take(given: &mut Properties, [least, default, greatest]: [(&'static str, i32); 3]) -> Result<Self, ConfigError> {
        let mut millis = |(key, default)| given.number_or(key, 1..=i32::MAX, default);
        let (default_ms, allowed_ms) = (millis(default)?, millis(least)?..=millis(greatest)?);
        if !allowed_ms.contains(&default_ms) {
            return Err(invalid(default.0, format!("{default_ms} is not from {} to {}", least.0, greatest.0)));
        }
        Ok(Self { default_ms, allowed_ms })
    }
}

impl GroupConfig {
    pub(super) fn take(given: &mut Properties, memory: &Memory) -> Result<Self, ConfigError> {
        const POLICIES: Kind = Kind::Word(&["bidirectional", "upgrade", "downgrade", "disabled"]);
        let migration = given.checked_or("group.consumer.migration.policy", POLICIES, "bidirectional")?;
        let assignors =
            given.checked_or("group.consumer.assignors", Kind::List(&["uniform", "range"]), "uniform,range")?;
        let session = [
            ("group.consumer.min.session.timeout.ms", 45_000),
            ("group.consumer.session.timeout.ms", 45_000),
            ("group.consumer.max.session.timeout.ms", 60_000),
        ];
        let heartbeat = [
            ("group.consumer.min.heartbeat.interval.ms", 5000),
            ("group.consumer.heartbeat.interval.ms", 5000),
            ("group.consumer.max.heartbeat.interval.ms", 15_000),
        ];
        let topic_keys =
            ["offsets.topic.num.partitions", "offsets.topic.replication.factor", "offsets.topic.segment.bytes"];
        let config = Self {
            memory_bytes: memory.take_group_bytes(given)?,
            topic: InternalTopic::take(given, topic_keys, "producer")?,
            commit_timeout: given.millis("offsets.commit.timeout.ms", 5000)?,
            max_metadata_bytes: given.number_or("offset.metadata.max.bytes", 0..=i16::MAX as usize, 4096)?,
            offsets_retention_ms: i64::from(given.number_or("offsets.retention.minutes", 1..=i32::MAX, 10_080)?)
                * 60_000,
            expiry_interval: given.millis("offsets.retention.check.interval.ms", 600_000)?,
            initial_rebalance_delay: Duration::from_millis(given.number_or(
                "group.initial.rebalance.delay.ms",
                0..=INT as u64,
                3000,
            )?),
            classic_session_ms: given.number_or("group.min.session.timeout.ms", 0..=i32::MAX, 6000)?
                ..=given.number_or("group.max.session.timeout.ms", 1..=i32::MAX, 1_800_000)?,
            classic_max_size: given.number_or("group.max.size", 1..=INT, INT)?,
            session: Adjustable::take(given, session)?,
            heartbeat: Adjustable::take(given, heartbeat)?,
            consumer_max_size: given.number_or("group.consumer.max.size", 1..=INT, INT)?,
            assignors: list_items(&assignors).filter_map(Assignor::named).collect(),
            may_upgrade: ["bidirectional", "upgrade"].contains(&migration.as_str()),
            may_downgrade: ["bidirectional", "downgrade"].contains(&migration.as_str()),
        };
        if config.heartbeat.default_ms >= config.session.default_ms {
            return Err(invalid(heartbeat[1].0, format!("must be below {}", session[1].0)));
        } else if config.assignors.is_empty() {
            return Err(invalid("group.consumer.assignors", "must name one"));
        }
        Ok(config)
    }
}
