//! Settings as text: reading them, taking typed values out, and judging the keys that are left over.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use java_properties::PropertiesIter;

/// The name of every broker setting of Apache Kafka 4.4.
const KAFKA_KEYS: &str = include_str!("kafka_keys.txt");

/// Kafka settings that must not be ignored, each with the values that ask for nothing.
const MUST_BE_OBEYED: &[(&str, &[&str])] = &[
    ("alter.config.policy.class.name", &[]),
    ("authorizer.class.name", &[]),
    ("config.providers", &[]),
    ("create.topic.policy.class.name", &[]),
    ("log.cleanup.policy", &["delete"]),
    ("log.message.timestamp.type", &["CreateTime"]),
    ("max.connections.per.ip", &["2147483647"]),
    ("max.connections.per.ip.overrides", &[]),
    ("principal.builder.class", &[]),
    ("remote.log.storage.system.enable", &["false"]),
    ("security.inter.broker.protocol", &["PLAINTEXT"]),
];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

pub(super) fn invalid(key: &str, cause: impl Display) -> ConfigError {
    ConfigError(format!("{key}: {cause}"))
}

#[derive(Clone, Debug, Default)]
pub struct Properties {
    values: BTreeMap<String, String>,
    asked_for: BTreeSet<&'static str>,
}

impl Properties {
    /// Reads a Java properties file in UTF-8.
    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        let mut properties = Self::default();
        let reading = PropertiesIter::new_with_encoding(bytes, encoding_rs::UTF_8).read_into(|key, value| {
            properties.set(&key, value);
        });
        reading.map(|()| properties).map_err(|error| ConfigError(error.to_string()))
    }

    pub fn set(&mut self, key: &str, value: impl Display) -> &mut Self {
        self.values.insert(key.trim().to_lowercase(), value.to_string().trim().into());
        self
    }

    /// An empty value counts as none, as in Kafka.
    pub(super) fn text(&mut self, key: &'static str) -> Option<String> {
        self.asked_for.insert(key);
        self.values.remove(key).filter(|value| !value.is_empty())
    }

    pub(super) fn list(&mut self, key: &'static str) -> Vec<String> {
        let text = self.text(key).unwrap_or_default();
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
    }

    pub(super) fn number<T>(&mut self, key: &'static str, range: RangeInclusive<T>) -> Result<Option<T>, ConfigError>
    where
        T: FromStr + PartialOrd + Display,
    {
        let parse = |text: String| {
            let refusal =
                || invalid(key, format!("{text:?} is not a whole number from {} to {}", range.start(), range.end()));
            text.parse().ok().filter(|number| range.contains(number)).ok_or_else(refusal)
        };
        self.text(key).map(parse).transpose()
    }

    pub(super) fn millis(&mut self, key: &'static str, default: u64) -> Result<Duration, ConfigError> {
        const CENTURY_MS: u64 = 100 * 365 * 24 * 3600 * 1000;
        Ok(Duration::from_millis(self.number(key, 1..=i64::MAX as u64)?.unwrap_or(default).min(CENTURY_MS)))
    }

    pub(super) fn flag(&mut self, key: &'static str, default: bool) -> Result<bool, ConfigError> {
        let parse = |text: String| {
            text.to_lowercase().parse().map_err(|_| invalid(key, format!("{text:?} is not true or false")))
        };
        self.text(key).map_or(Ok(default), parse)
    }

    /// The Kafka settings that nobody took and that are safe to ignore. Any other key is an error.
    pub(super) fn ignored(self) -> Result<Vec<String>, ConfigError> {
        for (key, value) in &self.values {
            if let Some((_, harmless)) = MUST_BE_OBEYED.iter().find(|(name, _)| name == key)
                && !value.is_empty()
                && !harmless.iter().any(|harmless| harmless.eq_ignore_ascii_case(value))
            {
                let cause =
                    "Ringwake does not support this, and ignoring it would weaken security or stored data; remove it";
                return Err(invalid(key, cause));
            } else if !key.starts_with("listener.name.") && !KAFKA_KEYS.lines().any(|known| known == key) {
                let known = self.asked_for.iter().copied().chain(KAFKA_KEYS.lines());
                let nearest = known.map(|known| (strsim::damerau_levenshtein(known, key), known)).min();
                let hint =
                    nearest.filter(|(edits, _)| *edits <= 3).map(|(_, known)| format!("; did you mean {known}?"));
                return Err(ConfigError(format!("unknown setting {key:?}{}", hint.unwrap_or_default())));
            }
        }
        Ok(self.values.into_keys().collect())
    }
}
