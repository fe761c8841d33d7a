//! The settings of transactions.

use std::time::Duration;

use ringwake_controller::settings::{MIN_ISR, UNCLEAN_ELECTION};

use super::INT;
use super::internal::InternalTopic;
use super::properties::{ConfigError, Properties};

#[derive(Clone, Debug)]
pub struct TransactionConfig {
    pub topic: InternalTopic,
    /// From 2, clients that can do so take a new epoch for each transaction.
    pub version: i16,
    pub max_timeout_ms: i32,
    pub timeout_interval: Duration,
    pub id_expiry_ms: i64,
    pub expiry_interval: Duration,
}

impl TransactionConfig {
    pub(super) fn take(given: &mut Properties) -> Result<Self, ConfigError> {
        let keys = [
            "transaction.state.log.num.partitions",
            "transaction.state.log.replication.factor",
            "transaction.state.log.segment.bytes",
        ];
        let mut topic = InternalTopic::take(given, keys, "uncompressed")?;
        let min_isr = given.number("transaction.state.log.min.isr", 1..=INT)?;
        topic.settings.extend(min_isr.map(|count| (MIN_ISR.into(), count.to_string())));
        topic.settings.insert(UNCLEAN_ELECTION.into(), false.to_string());
        Ok(Self {
            topic,
            version: given.number_or("transaction.version", 1..=2, 2)?,
            max_timeout_ms: given.number_or("transaction.max.timeout.ms", 1..=i32::MAX, 900_000)?,
            timeout_interval: given.millis("transaction.abort.timed.out.transaction.cleanup.interval.ms", 1000)?,
            id_expiry_ms: given.number_or("transactional.id.expiration.ms", 1..=i32::MAX, 604_800_000)?.into(),
            expiry_interval: given.millis("transaction.remove.expired.transaction.cleanup.interval.ms", 3_600_000)?,
        })
    }
}
