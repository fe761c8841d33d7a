//! The list of what a backup holds. A backup is whatever its manifest lists, and nothing else.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use ringwake_wire::client::AnnotatedOffsets;
use ringwake_wire::{Epoch, Offset};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FORMAT_VERSION: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub cluster_id: String,
    /// It holds at least what was committed at this time.
    pub began_ms: i64,
    pub topics: BTreeMap<String, Topic>,
    pub groups: BTreeMap<String, AnnotatedOffsets>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Topic {
    pub id: String,
    pub replication_factor: i16,
    /// Its own, and those that it inherits from its brokers' settings.
    pub settings: BTreeMap<String, String>,
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Partition {
    pub start: Offset,
    pub end: Offset,
    /// That of the last batch, by which the next backup knows that the log has only grown.
    pub last_epoch: Option<Epoch>,
    pub files: Vec<RecordFile>,
}

/// Record batches as a fetch gives them, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordFile {
    /// Its name is this number.
    pub id: u64,
    /// One past its last batch.
    pub end: Offset,
    pub records: u64,
    pub bytes: u64,
    pub crc32c: u32,
}

fn checksum(content: &Value) -> u32 {
    crc32c::crc32c(content.to_string().as_bytes())
}

impl Manifest {
    pub fn encode(&self) -> anyhow::Result<Vec<u8>> {
        let content = serde_json::to_value(self)?;
        Ok(serde_json::to_vec_pretty(
            &json!({"format_version": FORMAT_VERSION, "crc32c": checksum(&content), "backup": content}),
        )?)
    }

    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let mut sealed: Value = serde_json::from_slice(bytes)?;
        let version = sealed.get("format_version").context("it has no format version")?;
        ensure!(*version == FORMAT_VERSION, "its format version is {version}, which needs a newer Ringwake");
        ensure!(sealed["crc32c"] == checksum(&sealed["backup"]), "its checksum is wrong");
        Ok(serde_json::from_value(sealed["backup"].take())?)
    }

    pub fn files(&self) -> impl Iterator<Item = &RecordFile> {
        self.topics.values().flat_map(|topic| &topic.partitions).flat_map(|partition| &partition.files)
    }

    /// Leaves only the named topics, if any is named, and the offsets of the topics that are left.
    pub fn keep_topics(&mut self, names: &[String]) -> anyhow::Result<()> {
        for name in names {
            ensure!(self.topics.contains_key(name), "the backup has no topic {name:?}");
        }
        self.topics.retain(|name, _| names.is_empty() || names.contains(name));
        self.groups.values_mut().for_each(|offsets| offsets.retain(|name, _| self.topics.contains_key(name)));
        self.groups.retain(|_, offsets| !offsets.is_empty());
        Ok(())
    }
}
