//! A group's committed offsets.

use std::collections::BTreeMap;
use std::ops::Deref;

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::{DeleteGroupsRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest};

use super::ClientError;
use super::cluster::Cluster;
use super::coordinator::{Coordinator, Kind};
use crate::Offset;
use crate::codec::{text, topic_name};

/// Offsets by topic and partition.
pub type Offsets = BTreeMap<String, BTreeMap<i32, Offset>>;

/// Each with the text that its consumer committed beside it.
pub type AnnotatedOffsets = BTreeMap<String, BTreeMap<i32, (Offset, String)>>;

fn map_offsets<A, B>(
    offsets: &BTreeMap<String, BTreeMap<i32, A>>,
    change: impl Fn(&A) -> B,
) -> BTreeMap<String, BTreeMap<i32, B>> {
    let of_topic =
        |offsets: &BTreeMap<i32, A>| offsets.iter().map(|(index, offset)| (*index, change(offset))).collect();
    offsets.iter().map(|(topic, offsets)| (topic.clone(), of_topic(offsets))).collect()
}

pub struct Group {
    pub id: GroupId,
    coordinator: Coordinator,
}

impl Deref for Group {
    type Target = Coordinator;

    fn deref(&self) -> &Coordinator {
        &self.coordinator
    }
}

impl Group {
    /// It makes connections of its own.
    pub fn new(cluster: &Cluster, id: &str) -> Self {
        Self { id: GroupId(text(id)), coordinator: Coordinator::new(cluster, Kind::Group, id) }
    }

    /// Commits as a client that is no member, which a group with members refuses.
    pub async fn commit(&self, offsets: &Offsets) -> Result<(), ClientError> {
        self.commit_annotated(&map_offsets(offsets, |offset| (*offset, String::new()))).await
    }

    pub async fn commit_annotated(&self, offsets: &AnnotatedOffsets) -> Result<(), ClientError> {
        let topics = offsets.iter().map(|(topic, offsets)| {
            let partitions = offsets.iter().map(|(index, (offset, metadata))| {
                OffsetCommitRequestPartition::default()
                    .with_partition_index(*index)
                    .with_committed_offset(offset.0)
                    .with_committed_metadata(Some(text(metadata)))
            });
            OffsetCommitRequestTopic::default().with_name(topic_name(topic)).with_partitions(partitions.collect())
        });
        let request = OffsetCommitRequest::default().with_group_id(self.id.clone()).with_topics(topics.collect());
        let answer = self.ask(&request).await?;
        Ok(answer
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .try_for_each(|outcome| self.check(outcome.error_code))?)
    }

    pub async fn delete(&self) -> Result<(), ClientError> {
        let answer = self.ask(&DeleteGroupsRequest::default().with_groups_names(vec![self.id.clone()])).await?;
        Ok(answer.results.iter().try_for_each(|outcome| self.check(outcome.error_code))?)
    }

    pub async fn offsets(&self) -> Result<Offsets, ClientError> {
        Ok(map_offsets(&self.annotated_offsets().await?, |(offset, _)| *offset))
    }

    /// Fails with an error that passes while a transaction may yet change any of them.
    pub async fn stable_offsets(&self) -> Result<Offsets, ClientError> {
        Ok(map_offsets(&self.fetch_offsets(true).await?, |(offset, _)| *offset))
    }

    pub async fn annotated_offsets(&self) -> Result<AnnotatedOffsets, ClientError> {
        self.fetch_offsets(false).await
    }

    async fn fetch_offsets(&self, stable_only: bool) -> Result<AnnotatedOffsets, ClientError> {
        let request = OffsetFetchRequest::default().with_group_id(self.id.clone()).with_topics(None);
        let answer = self.ask(&request.with_require_stable(stable_only)).await?;
        self.check(answer.error_code)?;
        let mut offsets = AnnotatedOffsets::new();
        for topic in answer.topics {
            for found in topic.partitions {
                self.check(found.error_code)?;
                offsets.entry(topic.name.to_string()).or_default().insert(
                    found.partition_index,
                    (Offset(found.committed_offset), found.metadata.unwrap_or_default().to_string()),
                );
            }
        }
        Ok(offsets)
    }
}
