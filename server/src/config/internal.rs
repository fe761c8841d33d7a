//! How the internal topics are created.

use ringwake_controller::settings::Settings;

use super::SEGMENT_BYTES;
use super::properties::{ConfigError, Properties};

#[derive(Clone, Debug)]
pub struct InternalTopic {
    pub partitions: usize,
    pub replication_factor: Option<usize>,
    pub settings: Settings,
}

impl InternalTopic {
    pub(super) fn take(
        given: &mut Properties,
        [partitions, replication_factor, segment_bytes]: [&'static str; 3],
        codec: &str,
    ) -> Result<Self, ConfigError> {
        let segment_bytes = given.checked_or(segment_bytes, SEGMENT_BYTES, "104857600")?;
        let settings = [("cleanup.policy", "compact"), ("compression.type", codec), ("segment.bytes", &segment_bytes)];
        Ok(Self {
            partitions: given.number_or(partitions, 1..=10_000, 50)?,
            replication_factor: given.number(replication_factor, 1..=i16::MAX as usize)?,
            settings: settings.map(|(name, value)| (name.into(), value.into())).into(),
        })
    }
}
