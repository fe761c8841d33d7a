//! Finding a group's coordinator, and its committed offsets.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::{
    DeleteGroupsRequest, FindCoordinatorRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest,
};
use kafka_protocol::protocol::Request;
use ringwake_runtime::net::Address;

use super::ClientError;
use super::cluster::Cluster;
use crate::codec::{text, topic_name};
use crate::{Offset, Refusal};

const SEARCH_TIMEOUT: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const BATCHED_SEARCH_FROM: i16 = 4;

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
    cluster: Rc<Cluster>,
    pub id: GroupId,
    coordinator: RefCell<Option<Address>>,
}

impl Group {
    /// It makes connections of its own.
    pub fn new(cluster: &Cluster, id: &str) -> Self {
        Self { cluster: cluster.fork(), id: GroupId(text(id)), coordinator: None.into() }
    }

    async fn find_coordinator(&self) -> Result<Address, ClientError> {
        let search = |version| match version {
            BATCHED_SEARCH_FROM.. => FindCoordinatorRequest::default().with_coordinator_keys(vec![self.id.0.clone()]),
            _ => FindCoordinatorRequest::default().with_key(self.id.0.clone()),
        };
        let answer = self.cluster.ask_any(SEARCH_TIMEOUT, search).await?;
        let (code, host, port) = match answer.coordinators.first() {
            Some(found) => (found.error_code, &found.host, found.port),
            None => (answer.error_code, &answer.host, answer.port),
        };
        self.check(code)?;
        Ok(Address::new(host.as_str(), port as u16))
    }

    /// Puts a request to the coordinator. Pass its error code to [`Group::check`].
    pub async fn ask<R: Request + Clone>(&self, request: &R) -> Result<R::Response, ClientError> {
        self.ask_within(REQUEST_TIMEOUT, request).await
    }

    pub async fn ask_within<R: Request + Clone>(
        &self,
        limit: Duration,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        let known = self.coordinator.borrow().clone();
        let address = match known {
            Some(address) => address,
            None => self.find_coordinator().await?,
        };
        self.coordinator.replace(Some(address.clone()));
        let answer = self.cluster.ask(address, limit, |_| request.clone()).await;
        Ok(answer.inspect_err(|_| self.look_again())?)
    }

    /// After an error that may pass, the coordinator is looked for again.
    pub fn check(&self, code: i16) -> Result<(), Refusal> {
        Refusal::check(code, || format!("group {:?}", self.id.as_str())).inspect_err(|refusal| {
            if refusal.kind().is_retriable() {
                self.look_again();
            }
        })
    }

    fn look_again(&self) {
        self.coordinator.take();
        self.cluster.ask_another();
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

    pub async fn annotated_offsets(&self) -> Result<AnnotatedOffsets, ClientError> {
        let answer = self.ask(&OffsetFetchRequest::default().with_group_id(self.id.clone()).with_topics(None)).await?;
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
