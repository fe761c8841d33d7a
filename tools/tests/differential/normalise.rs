//! Takes out of an answer what must differ between two correct clusters, and nothing else.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use ringwake_runtime::wall_clock_ms;
use serde_json::Value;
use uuid::Uuid;

use crate::{batches, tree};

/// The lists whose order means something.
pub const ORDERED: &[&str] = &["batches", "contents", "headers", "replica_nodes", "replicas", "synonyms"];
const CLOCK_TOLERANCE_MS: i64 = 600_000;

pub struct Normaliser {
    /// Starts every name that the scenario made up.
    prefix: String,
    /// The scenario's own timestamps count from here.
    origin_ms: i64,
    ports: BTreeMap<i64, i64>,
    /// For each kind of id, those seen so far.
    seen: BTreeMap<&'static str, Vec<Value>>,
    topics: BTreeMap<Uuid, String>,
}

impl Normaliser {
    pub fn new(prefix: String, origin_ms: i64, ports: BTreeMap<i64, i64>) -> Self {
        Self { prefix, origin_ms, ports, seen: BTreeMap::new(), topics: BTreeMap::new() }
    }

    /// A topic id may first appear in a list without order, so where the name is known it stands for the id.
    pub fn name_topic(&mut self, id: Uuid, name: &str) {
        let mut alias = format!("<{}>", name.replace(&self.prefix, ""));
        while self.topics.values().any(|taken| *taken == alias) {
            alias.push('\'');
        }
        self.topics.insert(id, alias);
    }

    pub fn apply(&mut self, api: ApiKey, field: &str, value: &mut Value) {
        if let ("records", Some(escaped)) = (field, value.as_str()) {
            *value = batches::describe(tree::unescape(escaped).into());
        }
        match value {
            Value::Object(fields) => {
                let node = fields.get("node_id").or(fields.get("broker_id")).and_then(Value::as_i64);
                if let Some(port) = node.and_then(|node| self.ports.get(&node))
                    && fields.get("port").is_some_and(|given| given == port)
                {
                    fields["port"] = "<its port>".into();
                }
                fields.iter_mut().for_each(|(field, value)| self.apply(api, field, value));
            }
            Value::Array(items) => {
                items.iter_mut().for_each(|item| self.apply(api, field, item));
                if !ORDERED.contains(&field) {
                    items.sort_by_cached_key(tree::show);
                }
            }
            Value::Number(number) => {
                if let Some(alias) = number.as_i64().and_then(|number| self.number(api, field, number)) {
                    *value = alias.into();
                }
            }
            Value::String(text) => *text = self.text(field, text),
            Value::Null | Value::Bool(_) => {}
        }
    }

    fn number(&mut self, api: ApiKey, field: &str, number: i64) -> Option<String> {
        if field.ends_with("error_code") {
            return ResponseError::try_from_code(number as i16).map(|error| format!("{error:?}"));
        }
        if field.ends_with("timestamp") || field.ends_with("_time_ms") && field != "throttle_time_ms" {
            return self.time(number);
        }
        Some(match (api, field, number) {
            (_, "producer_id", 0..) => self.by_appearance("producer", number.into()),
            (_, "session_id", _) if number != 0 => self.by_appearance("session", number.into()),
            (_, "controller_id", 1..=3)
            | (ApiKey::FindCoordinator, "node_id", 1..=3)
            | (ApiKey::DescribeQuorum, "leader_id", 1..=3) => "<broker>".into(),
            (_, "partition_size" | "total_bytes" | "usable_bytes", 1..) => "<size>".into(),
            (ApiKey::DescribeQuorum, "port", 1..) => "<port>".into(),
            // These count the cluster's own history.
            (_, "finalized_features_epoch", 0..)
            | (ApiKey::DescribeQuorum, "leader_epoch" | "high_watermark" | "log_end_offset", 1..) => "<count>".into(),
            _ => return None,
        })
    }

    fn time(&self, time_ms: i64) -> Option<String> {
        if time_ms.abs_diff(self.origin_ms) < CLOCK_TOLERANCE_MS as u64 {
            return Some(format!("T{:+}", time_ms - self.origin_ms));
        }
        (time_ms.abs_diff(wall_clock_ms()) < CLOCK_TOLERANCE_MS as u64).then(|| "<now>".into())
    }

    fn text(&mut self, field: &str, text: &str) -> String {
        match (field, Uuid::try_parse(text)) {
            _ if text.is_empty() => String::new(),
            ("member_id" | "leader", _) if !text.starts_with(&self.prefix) => self.by_appearance("member", text.into()),
            ("cluster_id", _) => self.by_appearance("cluster", text.into()),
            ("log_dir", _) => "<directory>".into(),
            (_, Ok(id)) if id.is_nil() => "nil".into(),
            (_, Ok(id)) => self.topics.get(&id).cloned().unwrap_or_else(|| self.by_appearance("id", text.into())),
            _ => text.replace(&self.prefix, ""),
        }
    }

    fn by_appearance(&mut self, kind: &'static str, id: Value) -> String {
        let seen = self.seen.entry(kind).or_default();
        let index = seen.iter().position(|known| *known == id).unwrap_or_else(|| {
            seen.push(id);
            seen.len() - 1
        });
        format!("<{kind} {}>", index + 1)
    }
}

/// Reduces prose to whether there is any. It comes last, so that printed transcripts keep Kafka's words.
pub fn without_wording(field: &str, value: &Value) -> Value {
    let is_prose = field.ends_with("error_message") || field == "documentation";
    match value {
        Value::String(text) if is_prose && !text.is_empty() => "<text>".into(),
        Value::Array(items) => items.iter().map(|item| without_wording(field, item)).collect(),
        Value::Object(fields) => {
            Value::Object(fields.iter().map(|(name, value)| (name.clone(), without_wording(name, value))).collect())
        }
        other => other.clone(),
    }
}
