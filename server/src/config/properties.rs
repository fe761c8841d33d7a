//! Settings as text: reading them, taking typed values out, and judging the keys that are left over.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use java_properties::PropertiesIter;
use ringwake_controller::settings::{Kind, list_items};

/// The name of every broker setting of Apache Kafka 4.4.
const KAFKA_KEYS: &str = include_str!("kafka_keys.txt");

/// Kafka settings that must not be ignored, each with the values that ask for nothing.
const MUST_BE_OBEYED: &[(&str, &[&str])] = &[
    ("alter.config.policy.class.name", &[]),
    ("client.quota.callback.class", &[]),
    ("config.providers", &[]),
    ("connections.max.reauth.ms", &["0"]),
    ("create.topic.policy.class.name", &[]),
    ("max.connections.per.ip", &["2147483647"]),
    ("max.connections.per.ip.overrides", &[]),
    ("principal.builder.class", &[]),
    ("remote.log.storage.system.enable", &["false"]),
    ("sasl.server.callback.handler.class", &[]),
    ("ssl.engine.factory.class", &[]),
    ("ssl.principal.mapping.rules", &["DEFAULT"]),
];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

pub fn is_kafka_key(key: &str) -> bool {
    KAFKA_KEYS.lines().any(|known| known == key)
}

/// Whether a setting's value must not be shown.
pub fn is_secret(key: &str) -> bool {
    let key = key.trim().to_lowercase();
    key.ends_with(".key") || ["password", "passphrase", "secret", "jaas"].iter().any(|word| key.contains(word))
}

/// The key without the listener, and the SASL mechanism, that it is for.
fn unscoped(key: &str) -> &str {
    let Some((_, key)) = key.strip_prefix("listener.name.").and_then(|rest| rest.split_once('.')) else { return key };
    key.split_once('.').map(|(_, rest)| rest).filter(|rest| !is_kafka_key(key) && is_kafka_key(rest)).unwrap_or(key)
}

pub(super) fn invalid(key: &str, cause: impl Display) -> ConfigError {
    ConfigError(format!("{key}: {cause}"))
}

#[derive(Clone, Default)]
pub struct Properties {
    values: BTreeMap<String, String>,
    peeked: BTreeSet<String>,
    pub(super) asked_for: BTreeMap<&'static str, Known>,
}

/// A setting that is read at start-up, for those who ask what it is.
#[derive(Clone, Debug)]
pub struct Known {
    pub kind: Kind,
    pub given: Option<String>,
    pub default: Option<String>,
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
        self.take(key, Kind::Word(&[]))
    }

    pub(super) fn take(&mut self, key: &'static str, kind: Kind) -> Option<String> {
        let given = self.values.remove(key).filter(|value| !value.is_empty());
        self.asked_for.insert(key, Known { kind, given: given.clone().filter(|_| !is_secret(key)), default: None });
        given
    }

    /// As it was written, even if empty. It counts as obeyed, is not described, and may be asked for again.
    pub fn peek(&mut self, key: &str) -> Option<String> {
        self.peeked.insert(key.into());
        self.values.get(key).cloned()
    }

    /// The listener's own value, or else the one for all.
    pub(super) fn peek_for(&mut self, listener: &str, key: &str) -> Option<String> {
        let general = self.peek(key);
        self.peek(&format!("listener.name.{}.{key}", listener.to_lowercase())).or(general)
    }

    /// The given value, or else the default, which is noted.
    pub(super) fn or<T: Display>(&mut self, key: &'static str, given: Option<T>, default: T) -> T {
        self.asked_for.entry(key).and_modify(|known| known.default = Some(default.to_string()));
        given.unwrap_or(default)
    }

    pub(super) fn list(&mut self, key: &'static str) -> Vec<String> {
        list_items(&self.take(key, Kind::List(&[])).unwrap_or_default()).map(String::from).collect()
    }

    /// A value of this kind, in its usual spelling.
    pub(super) fn checked(&mut self, key: &'static str, kind: Kind) -> Result<Option<String>, ConfigError> {
        self.take(key, kind).map(|text| kind.check(&text).map_err(|cause| invalid(key, cause))).transpose()
    }

    pub(super) fn checked_or(&mut self, key: &'static str, kind: Kind, default: &str) -> Result<String, ConfigError> {
        self.checked(key, kind).map(|given| self.or(key, given, default.into()))
    }

    pub(super) fn number_or<T>(
        &mut self,
        key: &'static str,
        range: RangeInclusive<T>,
        default: T,
    ) -> Result<T, ConfigError>
    where
        T: FromStr + PartialOrd + Display + Copy + TryInto<i32>,
    {
        self.number(key, range).map(|given| self.or(key, given, default))
    }

    pub(super) fn number<T>(&mut self, key: &'static str, range: RangeInclusive<T>) -> Result<Option<T>, ConfigError>
    where
        T: FromStr + PartialOrd + Display + Copy + TryInto<i32>,
    {
        let kind = if (*range.end()).try_into().is_ok() { Kind::Int(0, i32::MAX) } else { Kind::Long(0) };
        let parse = |text: String| {
            let refusal =
                || invalid(key, format!("{text:?} is not a whole number from {} to {}", range.start(), range.end()));
            text.parse().ok().filter(|number| range.contains(number)).ok_or_else(refusal)
        };
        self.take(key, kind).map(parse).transpose()
    }

    pub(super) fn millis(&mut self, key: &'static str, default: u64) -> Result<Duration, ConfigError> {
        const CENTURY_MS: u64 = 100 * 365 * 24 * 3600 * 1000;
        Ok(Duration::from_millis(self.number_or(key, 1..=i64::MAX as u64, default)?.min(CENTURY_MS)))
    }

    pub(super) fn flag(&mut self, key: &'static str, default: bool) -> Result<bool, ConfigError> {
        Ok(self.checked_or(key, Kind::Flag, &default.to_string())? == "true")
    }

    /// The Kafka settings that nobody took and that are safe to ignore. Any other key is an error.
    pub(super) fn ignored(mut self, listeners: &[&String]) -> Result<Vec<String>, ConfigError> {
        self.values.retain(|key, _| !self.peeked.contains(key));
        for (key, value) in &self.values {
            if let Some((_, harmless)) = MUST_BE_OBEYED.iter().find(|(name, _)| *name == unscoped(key))
                && !value.is_empty()
                && !harmless.iter().any(|harmless| harmless.eq_ignore_ascii_case(value))
            {
                let cause =
                    "Ringwake does not support this, and ignoring it would weaken security or stored data; remove it";
                return Err(invalid(key, cause));
            } else if let Some((name, _)) = key.strip_prefix("listener.name.").and_then(|rest| rest.split_once('.'))
                && !listeners.iter().any(|known| known.eq_ignore_ascii_case(name))
            {
                return Err(invalid(key, "this node has no such listener"));
            } else if !is_kafka_key(unscoped(key)) {
                let known = self.asked_for.keys().copied().chain(KAFKA_KEYS.lines());
                let nearest = known.map(|known| (strsim::damerau_levenshtein(known, unscoped(key)), known)).min();
                let hint =
                    nearest.filter(|(edits, _)| *edits <= 3).map(|(_, known)| format!("; did you mean {known}?"));
                // It may be a secret that has slipped onto a line of its own.
                let is_name = hint.is_some() || key.contains('.');
                let key = if is_name { key.clone() } else { key.chars().take(2).chain(['…']).collect() };
                return Err(ConfigError(format!("unknown setting {key:?}{}", hint.unwrap_or_default())));
            }
        }
        Ok(self.values.into_keys().collect())
    }
}
