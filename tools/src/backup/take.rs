//! Copying a live cluster.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::{BrokerId, FetchRequest, OffsetForLeaderEpochRequest};
use ringwake_runtime::wall_clock_ms;
use ringwake_wire::batch::{Entry, Sieve};
use ringwake_wire::client::{AnnotatedOffsets, ClientError, Group, LATEST, Owner};
use ringwake_wire::codec::{malformed, topic_name};
use ringwake_wire::{ErrorCode, Offset, Refusal};

use super::directory::{Directory, Writer};
use super::manifest::{Manifest, Partition, Topic};
use super::{BackupOptions, CONCURRENT_PARTITIONS};
use crate::admin::group;
use crate::admin::overview::Overview;
use crate::admin::session::Session;

const FETCH_BYTES: i32 = 4 << 20;
/// A file is dropped once retention has passed its last record, so none should be much larger.
const FILE_BYTES: u64 = 256 << 20;

/// One partition to copy.
struct Source<'a> {
    session: &'a Session,
    topic: &'a str,
    index: i32,
    bounds: (Offset, Offset),
    is_compacted: bool,
    /// Whether only what is new need be copied.
    may_extend: bool,
    earlier: Option<&'a Partition>,
}

/// What one fetch gave: at least one batch.
struct Stretch {
    entries: Vec<Entry>,
    sieve: Sieve,
    last_stable: Offset,
}

pub async fn take(
    session: &Session,
    directory: &Directory,
    options: &BackupOptions,
    bar: &ProgressBar,
) -> anyhow::Result<Manifest> {
    let (earlier, began_ms, overview) = (directory.manifest()?, wall_clock_ms(), session.overview().await?);
    options.topics.iter().try_for_each(|name| overview.topic(name).map(drop))?;
    let is_chosen = |name: &String| options.topics.is_empty() || options.topics.contains(name);
    if let Some(earlier) = &earlier {
        ensure!(
            earlier.cluster_id == overview.cluster_id,
            "that is a backup of another cluster, {}; name an empty directory",
            earlier.cluster_id
        );
        let is_kept = |name: &String, topic: &Topic| {
            is_chosen(name) && overview.topics.get(name).is_some_and(|found| found.id == topic.id)
        };
        let lost: Vec<_> = earlier
            .topics
            .iter()
            .filter(|(name, topic)| !is_kept(name, topic))
            .map(|(name, _)| name.as_str())
            .collect();
        if !lost.is_empty() {
            session.confirm(format!(
                "this drops the backup's copy of {}, since deleted or now left out",
                lost.join(", ")
            ))?;
        }
    }
    directory.sweep(earlier.as_ref())?;
    // Offsets come first, so that none points past the records.
    let groups = group_offsets(session, &overview, earlier.as_ref()).await?;
    let (mut topics, mut sources) = (BTreeMap::new(), vec![]);
    for (name, found) in overview.topics.iter().filter(|(name, topic)| !topic.is_internal && is_chosen(name)) {
        let bounds = session.bounds(name, &[], LATEST).await.with_context(|| format!("cannot read {name}"))?;
        let settings = session.retry(async || session.cluster.settings(Owner::Topic(name)).await).await?;
        let is_compacted = settings.get("cleanup.policy").is_some_and(|policy| policy.value.contains("compact"));
        // A tombstone that came and went between two backups would leave its key alive in the copy.
        let tombstone_ms =
            settings.get("delete.retention.ms").and_then(|setting| setting.value.parse::<i64>().ok()).unwrap_or(0);
        let is_fresh = |earlier: &Manifest| !is_compacted || began_ms - earlier.began_ms < tombstone_ms / 2;
        let may_extend = !options.full && earlier.as_ref().is_some_and(is_fresh);
        let earlier =
            earlier.as_ref().and_then(|earlier| earlier.topics.get(name)).filter(|topic| topic.id == found.id);
        sources.extend((0..).zip(bounds.into_values()).map(|(index, bounds)| Source {
            session,
            topic: name,
            index,
            bounds,
            is_compacted,
            may_extend,
            earlier: earlier.and_then(|topic| topic.partitions.get(index as usize)),
        }));
        let settings = settings
            .into_iter()
            .filter(|(_, setting)| !setting.is_default)
            .map(|(name, setting)| (name, setting.value))
            .collect();
        let replication_factor = found.partitions[0].settled_replicas().len() as i16;
        topics.insert(name.clone(), Topic { id: found.id.clone(), replication_factor, settings, partitions: vec![] });
    }
    confirm_losses(session, &mut sources).await?;
    let copy = async |(place, source): (usize, &Source<'_>)| {
        anyhow::Ok((
            place,
            source
                .copy(directory, bar)
                .await
                .with_context(|| format!("cannot copy {}-{}", source.topic, source.index))?,
        ))
    };
    let copies: BTreeMap<_, _> = stream::iter(sources.iter().enumerate())
        .map(copy)
        .buffer_unordered(CONCURRENT_PARTITIONS)
        .try_collect()
        .await?;
    for (source, copy) in sources.iter().zip(copies.into_values()) {
        topics.get_mut(source.topic).expect("it was listed").partitions.push(copy);
    }
    let after = session.overview().await?;
    for (name, topic) in &topics {
        ensure!(
            after.topics.get(name).is_some_and(|found| found.id == topic.id),
            "{name} was deleted meanwhile; run the backup again"
        );
    }
    let mut manifest = Manifest { cluster_id: overview.cluster_id.clone(), began_ms, topics, groups };
    manifest.keep_topics(&[])?;
    directory.commit(&manifest).map(|()| manifest)
}

/// Where the cluster has lost records, the backup may hold the only copy.
async fn confirm_losses(session: &Session, sources: &mut [Source<'_>]) -> anyhow::Result<()> {
    let checks = stream::iter(&*sources).map(Source::has_lost_records).buffered(CONCURRENT_PARTITIONS);
    let (verdicts, mut names): (Vec<_>, _) = (checks.try_collect().await?, vec![]);
    for (source, _) in sources.iter_mut().zip(verdicts).filter(|(_, has_lost)| *has_lost) {
        source.may_extend = false;
        names.push(format!("{}-{}", source.topic, source.index));
    }
    if names.is_empty() {
        return Ok(());
    }
    session.confirm(format!(
        "the cluster has lost records of {}, and this drops the backup's copy of them (a new directory keeps it)",
        names.join(", ")
    ))
}

async fn group_offsets(
    session: &Session,
    overview: &Overview,
    earlier: Option<&Manifest>,
) -> anyhow::Result<BTreeMap<String, AnnotatedOffsets>> {
    let leaders = |overview: &Overview| {
        let internal = overview.topics.values().filter(|topic| topic.is_internal).flat_map(|topic| &topic.partitions);
        Vec::from_iter(internal.map(|partition| partition.leader))
    };
    // A group whose coordinator is missing or moving is in no broker's list.
    let mut before = leaders(overview);
    let ids = loop {
        ensure!(!before.contains(&None), "some groups have no coordinator; `ringwake cluster status` says why");
        let ids = group::list(session).await?.into_keys();
        if std::mem::replace(&mut before, leaders(&session.overview().await?)) == before {
            break ids;
        }
    };
    let mut groups = BTreeMap::new();
    // A group that the user may no longer see is in no list either, and must not pass for deleted.
    for id in BTreeSet::from_iter(ids.chain(earlier.iter().flat_map(|earlier| earlier.groups.keys().cloned()))) {
        let group = Group::new(&session.cluster, &id);
        let offsets = session.retry(async || group.annotated_offsets().await).await;
        let offsets = offsets.with_context(|| format!("cannot read group {id:?}"))?;
        groups.insert(id, offsets);
    }
    Ok(groups)
}

impl Source<'_> {
    async fn copy(&self, directory: &Directory, bar: &ProgressBar) -> anyhow::Result<Partition> {
        let ((start, end), mut writer) = (self.bounds, None::<Writer>);
        let is_usable = |earlier: &&Partition| {
            self.may_extend
                && (start + 1..=end).contains(&earlier.end)
                && earlier.files.iter().all(|file| directory.holds(file))
        };
        let mut copy = self.earlier.filter(is_usable).cloned().unwrap_or_default();
        (copy.start, copy.end) = (start, copy.end.max(start));
        // Compaction removes a value for a later one, so the copy must reach what was the end at its last read.
        let mut goal = end;
        while copy.end < goal {
            let Stretch { mut entries, mut sieve, last_stable } = match self.fetch(copy.end).await {
                Err(ClientError::Refused(refusal)) if refusal.kind() == ErrorCode::OffsetOutOfRange => {
                    let start = self
                        .session
                        .retry(async || self.session.cluster.earliest_offset(self.topic, self.index).await)
                        .await?;
                    ensure!(start > copy.end, "its log was cut back meanwhile; run the backup again");
                    (copy.start, copy.end) = (start, start);
                    continue;
                }
                fetched => fetched?,
            };
            let last = entries.last().expect("a fetch gives a batch");
            (copy.end, copy.last_epoch, goal) =
                (last.end(), Some(last.epoch), if self.is_compacted { last_stable.max(goal) } else { goal });
            entries.retain(|entry| sieve.passes(entry) && entry.batch.record_count() > 0);
            entries.iter_mut().for_each(|entry| entry.batch = entry.batch.clone().settled());
            if !entries.is_empty() {
                let mut open = writer.take().map_or_else(|| directory.create(), Ok)?;
                bar.inc(open.append(&entries)?);
                if open.written.bytes < FILE_BYTES { writer = Some(open) } else { copy.files.push(open.finish()?) }
            }
        }
        copy.files.extend(writer.map(Writer::finish).transpose()?);
        copy.files.retain(|file| file.end > copy.start);
        Ok(copy)
    }

    /// Whether an unclean election has removed or replaced the earlier copy's last records.
    async fn has_lost_records(&self) -> anyhow::Result<bool> {
        let unexpired = self.earlier.filter(|earlier| earlier.end > self.bounds.0);
        let Some((earlier, epoch)) = unexpired.and_then(|earlier| Some((earlier, earlier.last_epoch?))) else {
            return Ok(false);
        };
        if earlier.end > self.bounds.1 {
            return Ok(true);
        }
        let partitions =
            vec![OffsetForLeaderPartition::default().with_partition(self.index).with_leader_epoch(epoch.0)];
        let topics =
            vec![OffsetForLeaderTopic::default().with_topic(topic_name(self.topic)).with_partitions(partitions)];
        let request = OffsetForLeaderEpochRequest::default().with_replica_id(BrokerId(-1)).with_topics(topics);
        let asking = self.session.ask_leader(self.topic, self.index, &request, |answer| {
            let found = answer
                .topics
                .into_iter()
                .flat_map(|topic| topic.partitions)
                .next()
                .ok_or_else(|| malformed("the answer is empty"))?;
            Refusal::check(found.error_code, || "looking up an epoch".into())?;
            Ok(found.leader_epoch == epoch.0 && Offset(found.end_offset) >= earlier.end)
        });
        Ok(!asking.await?)
    }

    /// Waits for an open transaction to end, so that all which was committed before the backup began is in it.
    async fn fetch(&self, offset: Offset) -> Result<Stretch, ClientError> {
        let wanted = FetchPartition::default()
            .with_partition(self.index)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(FETCH_BYTES);
        let request = FetchRequest::default()
            .with_isolation_level(1)
            .with_topics(vec![FetchTopic::default().with_topic(topic_name(self.topic)).with_partitions(vec![wanted])]);
        let fetching = self.session.ask_leader(self.topic, self.index, &request, |answer| {
            let found = answer
                .responses
                .into_iter()
                .flat_map(|topic| topic.partitions)
                .next()
                .ok_or_else(|| malformed("the answer is empty"))?;
            Refusal::check(found.error_code, || format!("reading offset {offset}"))?;
            match Entry::parse_fetched(found.records.unwrap_or_default())? {
                entries if entries.is_empty() && found.last_stable_offset < found.high_watermark => {
                    let cause = format!(
                        "a transaction is open at offset {offset}; raise --timeout, or see `ringwake transaction list`"
                    );
                    Err(Refusal::new(ErrorCode::OffsetNotAvailable, cause).into())
                }
                // A new leader may not know yet how much is committed.
                entries if entries.is_empty() => {
                    Err(Refusal::new(ErrorCode::OffsetNotAvailable, format!("reading offset {offset}")).into())
                }
                entries => Ok(Stretch {
                    entries,
                    sieve: Sieve::new(found.aborted_transactions.as_deref()),
                    last_stable: Offset(found.last_stable_offset),
                }),
            }
        });
        fetching.await
    }
}
