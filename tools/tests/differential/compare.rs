//! Finds the fields in which two transcripts differ, and reports each once for all the versions that show it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::accepted;
use crate::normalise::{ORDERED, without_wording};
use crate::probe::Entry;
use crate::tree::show;

/// The fields that tell the items of a list apart, best first.
const IDENTITIES: &[&str] = &[
    "name",
    "topic",
    "topic_name",
    "topic_id",
    "group_id",
    "key",
    "resource_name",
    "partition_index",
    "partition_id",
    "partition",
    "index",
    "api_key",
    "node_id",
    "broker_id",
    "replica_id",
    "member_id",
    "producer_id",
];
const MAX_SHOWN_CHARS: usize = 160;

/// Each value is `None` where that side lacks the field.
type Found = Vec<(String, [Option<String>; 2])>;

struct Difference {
    /// The scenario, the label and the API.
    answer: String,
    path: String,
    values: [String; 2],
    versions: BTreeSet<i16>,
}

#[derive(Default)]
pub struct Report {
    differences: Vec<Difference>,
    /// What kept a comparison from being made. None of it can be accepted.
    faults: BTreeSet<String>,
    compared: usize,
}

impl Report {
    pub fn fault(&mut self, fault: String) {
        self.faults.insert(fault);
    }

    pub fn compare(&mut self, scenario: &str, kafka: &[Entry], ringwake: &[Entry]) {
        // An answer lacks its twin only where a scenario ended early, which is a fault already.
        for ours in ringwake {
            let Some(theirs) = kafka.iter().find(|theirs| theirs.label == ours.label) else { continue };
            self.compared += 1;
            let mut found = vec![];
            let [kafka, ringwake] = [theirs, ours].map(|entry| without_wording("", &entry.answer));
            walk("", Some(&kafka), Some(&ringwake), &mut found);
            for (path, values) in found {
                let answer = format!("{scenario}/{} {:?}", ours.label, ours.api);
                self.add(answer, path, values.map(|value| value.unwrap_or("<absent>".into())), ours.version);
            }
        }
    }

    fn add(&mut self, answer: String, path: String, values: [String; 2], version: i16) {
        let is_same = |known: &&mut Difference| known.answer == answer && known.path == path && known.values == values;
        match self.differences.iter_mut().find(is_same) {
            Some(known) => known.versions.extend([version]),
            None => self.differences.push(Difference { answer, path, values, versions: [version].into() }),
        }
    }

    /// Prints everything, then fails the test unless all of it is accepted.
    pub fn conclude(self) {
        let (mut failures, mut reasons) = (self.faults.len(), BTreeMap::<_, usize>::new());
        for Difference { answer, path, values: [kafka, ringwake], versions } in &self.differences {
            if let Some(row) = accepted::find(&format!("{answer} {path}: kafka={kafka} ringwake={ringwake}")) {
                *reasons.entry(row).or_default() += 1;
                continue;
            }
            failures += 1;
            println!("{answer} v{} {path}: kafka={} ringwake={}", spans(versions), cut(kafka), cut(ringwake));
        }
        self.faults.iter().for_each(|fault| println!("{fault}"));
        reasons.iter().for_each(|(reason, count)| println!("accepted {count}: {reason}"));
        println!("compared {} answers", self.compared);
        assert!(failures == 0, "{failures} differences and faults, listed above");
    }
}

fn walk(path: &str, kafka: Option<&Value>, ringwake: Option<&Value>, found: &mut Found) {
    if kafka == ringwake {
        return;
    }
    match [kafka, ringwake].map(|value| children(path, value?)) {
        [Some(kafka), Some(ringwake)] => {
            for path in kafka.keys().chain(ringwake.keys()).collect::<BTreeSet<_>>() {
                walk(path, kafka.get(path).copied(), ringwake.get(path).copied(), found);
            }
        }
        _ => {
            let path = path.strip_prefix('.').unwrap_or("answer");
            found.push((path.into(), [kafka, ringwake].map(|value| value.map(show))));
        }
    }
}

/// By path. Items are paired by identity, so that one missing item does not shift all the rest.
fn children<'a>(path: &str, value: &'a Value) -> Option<BTreeMap<String, &'a Value>> {
    match value {
        Value::Object(fields) => Some(fields.iter().map(|(name, value)| (format!("{path}.{name}"), value)).collect()),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            let mut items: Vec<_> = items.iter().collect();
            let is_ordered = ORDERED.iter().any(|field| path.ends_with(&format!(".{field}")));
            if !is_ordered {
                // Again, because wording had a say in the order so far.
                items.sort_by_cached_key(|item| show(item));
            }
            let mut children = BTreeMap::new();
            for (index, item) in items.into_iter().enumerate() {
                let mut key = identity(item).filter(|_| !is_ordered).unwrap_or(index.to_string());
                while children.contains_key(&format!("{path}[{key}]")) {
                    key.push('+');
                }
                children.insert(format!("{path}[{key}]"), item);
            }
            Some(children)
        }
        _ => None,
    }
}

fn identity(item: &Value) -> Option<String> {
    let mut values = IDENTITIES.iter().filter_map(|field| item.get(field));
    let identity = show(values.find(|value| !value.is_null() && *value != "" && *value != "nil")?);
    // A topic then has one path, whether a version gives its name or its id.
    Some(identity.replace(['<', '>'], "").chars().take(40).collect())
}

fn cut(text: &str) -> String {
    text.char_indices().nth(MAX_SHOWN_CHARS).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// Such as `3-7,9`.
pub fn spans(versions: &BTreeSet<i16>) -> String {
    let versions: Vec<_> = versions.iter().collect();
    let spans = versions.chunk_by(|a, b| *a + 1 == **b).map(|span| match span {
        [first, .., last] => format!("{first}-{last}"),
        _ => span[0].to_string(),
    });
    spans.collect::<Vec<_>>().join(",")
}

#[test]
fn a_missing_item_is_one_difference() {
    let kafka = serde_json::json!({"topics": [{"name": "a", "size": 1}, {"name": "b", "size": 2}]});
    let ringwake = serde_json::json!({"topics": [{"name": "b", "size": 3}]});
    let mut found = vec![];
    walk("", Some(&kafka), Some(&ringwake), &mut found);
    let missing = ("topics[a]".into(), [Some("{name=a size=1}".into()), None]);
    assert_eq!(found, [missing, ("topics[b].size".into(), [Some("2".into()), Some("3".into())])]);
}
