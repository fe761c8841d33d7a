//! Putting a backup into a cluster.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{DeleteRecordsRequest, ProduceRequest};
use ringwake_wire::batch::Entry;
use ringwake_wire::client::{Group, Owner, TopicSpec};
use ringwake_wire::codec::topic_name;
use ringwake_wire::{Offset, Refusal, restore};

use super::CONCURRENT_PARTITIONS;
use super::directory::{Directory, encode};
use super::manifest::{Manifest, Partition};
use crate::admin::group::check_idle;
use crate::admin::session::{BROKER_TIMEOUT_MS, Session, check};

/// Until a topic is whole, nothing may expire or be compacted, and its start must be free to move.
const WHILE_RESTORING: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.bytes", "-1"), ("retention.ms", "-1")];
/// A setting that only Ringwake has. Any other broker would give the batches new offsets.
const OWN_SETTING: &str = "journal.bytes";

pub async fn put(
    session: &Session,
    directory: &Directory,
    manifest: &Manifest,
    factor: Option<i16>,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let overview = session.overview().await?;
    let broker = *session.cluster.brokers().first().context("no broker is up")?;
    let settings = session.retry(async || session.cluster.settings(Owner::Broker(broker)).await).await?;
    ensure!(settings.contains_key(OWN_SETTING), "only a Ringwake cluster can take records at their old offsets");
    for (name, topic) in &manifest.topics {
        ensure!(
            !overview.topics.contains_key(name),
            "the cluster has a topic {name} already; if an unfinished restore left it, delete it first"
        );
        let (factor, brokers) = (factor.unwrap_or(topic.replication_factor), overview.brokers.len());
        ensure!(
            factor as usize <= brokers,
            "{name} needs {factor} brokers, and there are {brokers}; see --replication-factor"
        );
    }
    for id in manifest.groups.keys().filter(|_| overview.topics.values().any(|topic| topic.is_internal)) {
        check_idle(session, &Group::new(&session.cluster, id)).await?;
    }
    directory.verify(manifest)?;
    let names = Vec::from_iter(manifest.topics.keys().map(String::as_str)).join(" ");
    let unfinished = || format!("the restore is unfinished; before trying again, delete what it made of: {names}");
    fill(session, directory, manifest, factor, bar).await.with_context(unfinished)
}

async fn fill(
    session: &Session,
    directory: &Directory,
    manifest: &Manifest,
    factor: Option<i16>,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    for (name, topic) in &manifest.topics {
        let passing = WHILE_RESTORING.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let spec = TopicSpec {
            name: name.clone(),
            partitions: topic.partitions.len() as i32,
            replication_factor: factor.unwrap_or(topic.replication_factor),
            assignments: vec![],
            settings: BTreeMap::from_iter(topic.settings.clone().into_iter().chain(passing)).into_iter().collect(),
        };
        session
            .retry(async || session.cluster.create_topic(&spec).await)
            .await
            .with_context(|| format!("cannot create {name}"))?;
    }
    let partitions = manifest
        .topics
        .iter()
        .flat_map(|(name, topic)| (0..).zip(&topic.partitions).map(move |(index, partition)| (name, index, partition)));
    let put = async |(topic, index, partition): (&String, i32, &Partition)| {
        Sink { session, topic, index }
            .put(directory, partition, bar)
            .await
            .with_context(|| format!("cannot restore {topic}-{index}"))
    };
    stream::iter(partitions).map(put).buffer_unordered(CONCURRENT_PARTITIONS).try_collect::<()>().await?;
    for (id, offsets) in &manifest.groups {
        let group = Group::new(&session.cluster, id);
        session.retry(async || group.commit_annotated(offsets).await).await?;
    }
    for (name, topic) in &manifest.topics {
        let edits = WHILE_RESTORING.map(|(name, _)| (name.to_owned(), topic.settings.get(name).cloned()));
        session.retry(async || session.cluster.alter_settings(Owner::Topic(name), &edits).await).await?;
    }
    Ok(())
}

/// One partition to fill.
struct Sink<'a> {
    session: &'a Session,
    topic: &'a str,
    index: i32,
}

impl Sink<'_> {
    async fn put(&self, directory: &Directory, partition: &Partition, bar: &ProgressBar) -> anyhow::Result<()> {
        let mut next = Offset(0);
        for file in &partition.files {
            let mut reader = directory.open(file)?;
            while let Some(mut entries) = reader.next_entries(file)? {
                entries.retain(|entry| entry.end() > partition.start);
                if let Some(end) = entries.last().map(Entry::end) {
                    self.write(&entries, std::mem::replace(&mut next, end)..end).await?;
                    bar.inc(entries.iter().map(|entry| entry.batch.size() as u64).sum());
                }
            }
        }
        if next < partition.end {
            self.write(&[], next..partition.end).await?;
        }
        if partition.start > Offset(0) {
            self.raise_start(partition.start).await?;
        }
        Ok(())
    }

    async fn write(&self, entries: &[Entry], offsets: Range<Offset>) -> anyhow::Result<()> {
        let data = PartitionProduceData::default().with_index(self.index).with_records(Some(encode(entries)));
        let topics =
            vec![TopicProduceData::default().with_name(topic_name(self.topic)).with_partition_data(vec![data])];
        let request = restore::mark(
            ProduceRequest::default().with_acks(-1).with_timeout_ms(BROKER_TIMEOUT_MS).with_topic_data(topics),
            &offsets,
        );
        let writing = self.session.ask_leader(self.topic, self.index, &request, |answer| {
            let mut outcomes = answer.responses.iter().flat_map(|topic| &topic.partition_responses);
            Ok(outcomes.try_for_each(|outcome| check(outcome.error_code, &outcome.error_message))?)
        });
        Ok(writing.await?)
    }

    async fn raise_start(&self, start: Offset) -> anyhow::Result<()> {
        let partitions = vec![DeleteRecordsPartition::default().with_partition_index(self.index).with_offset(start.0)];
        let topics = vec![DeleteRecordsTopic::default().with_name(topic_name(self.topic)).with_partitions(partitions)];
        let request = DeleteRecordsRequest::default().with_topics(topics).with_timeout_ms(BROKER_TIMEOUT_MS);
        let raising = self.session.ask_leader(self.topic, self.index, &request, |answer| {
            let mut outcomes = answer.topics.iter().flat_map(|topic| &topic.partitions);
            Ok(outcomes
                .try_for_each(|outcome| Refusal::check(outcome.error_code, || "setting the log's start".into()))?)
        });
        Ok(raising.await?)
    }
}
