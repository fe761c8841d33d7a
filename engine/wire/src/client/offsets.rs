//! Asking leaders for offsets.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest};

use super::ClientError;
use super::cluster::{Cluster, METADATA_TIMEOUT};
use crate::codec::{malformed, topic_name};
use crate::{Epoch, ErrorCode, NodeId, Offset, Refusal};

/// In place of a time.
pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
/// The latest offset for a reader of what is committed.
pub const LAST_STABLE: i64 = i64::MIN;

impl Cluster {
    /// The end of what is committed, and the epoch of the leader that said so.
    pub async fn latest_offset(&self, topic: &str, partition: i32) -> Result<(Offset, Epoch), ClientError> {
        Ok(self.look_up(topic, partition..partition + 1, LATEST).await?[0])
    }

    pub async fn earliest_offset(&self, topic: &str, partition: i32) -> Result<Offset, ClientError> {
        Ok(self.look_up(topic, partition..partition + 1, EARLIEST).await?[0].0)
    }

    /// Each partition's first offset at or after `timestamp`, or -1. The topic must have been described.
    pub async fn offsets_at(&self, topic: &str, timestamp: i64) -> Result<Vec<Offset>, ClientError> {
        self.offsets_in(topic, 0..self.known_partitions(topic).len(), timestamp).await
    }

    /// The same for some partitions, in ascending order.
    pub async fn offsets_in(
        &self,
        topic: &str,
        partitions: impl Iterator<Item = usize>,
        timestamp: i64,
    ) -> Result<Vec<Offset>, ClientError> {
        let found = self.look_up(topic, partitions.map(|index| index as i32), timestamp).await?;
        Ok(found.into_iter().map(|(offset, _)| offset).collect())
    }

    async fn look_up(
        &self,
        topic: &str,
        partitions: impl Iterator<Item = i32>,
        timestamp: i64,
    ) -> Result<Vec<(Offset, Epoch)>, ClientError> {
        let asking =
            async {
                let (mut by_leader, is_stable) = (BTreeMap::<_, Vec<_>>::new(), timestamp == LAST_STABLE);
                for index in partitions {
                    let offline = || {
                        Refusal::new(
                            ErrorCode::LeaderNotAvailable,
                            format!("{topic}-{index} has no leader; `ringwake cluster status` says why"),
                        )
                    };
                    let (leader, epoch) = self.leader(topic, index).ok_or_else(offline)?;
                    let wanted = ListOffsetsPartition::default()
                        .with_partition_index(index)
                        .with_timestamp(if is_stable { LATEST } else { timestamp });
                    by_leader.entry(leader).or_default().push(wanted.with_current_leader_epoch(epoch.0));
                }
                let answers = try_join_all(
                    by_leader.into_iter().map(|(leader, wanted)| self.ask_leader(leader, topic, wanted, is_stable)),
                );
                Ok(answers.await?.into_iter().flatten().collect::<BTreeMap<_, _>>().into_values().collect())
            };
        let outcome: Result<_, ClientError> = asking.await;
        if outcome.is_err() {
            self.ask_another();
            let _next_try_will_tell = self.refresh(&[topic]).await;
        }
        outcome
    }

    async fn ask_leader(
        &self,
        leader: NodeId,
        topic: &str,
        wanted: Vec<ListOffsetsPartition>,
        is_stable: bool,
    ) -> Result<Vec<(i32, (Offset, Epoch))>, ClientError> {
        let topics = vec![ListOffsetsTopic::default().with_name(topic_name(topic)).with_partitions(wanted.clone())];
        let request = ListOffsetsRequest::default()
            .with_replica_id(BrokerId(-1))
            .with_isolation_level(is_stable.into())
            .with_topics(topics);
        let answer = self.ask(self.address(leader)?, METADATA_TIMEOUT * 4, |_| request.clone()).await?;
        let found = answer.topics.iter().flat_map(|topic| &topic.partitions);
        let found: BTreeMap<_, _> = found.map(|found| (found.partition_index, found)).collect();
        let pick = |wanted: &ListOffsetsPartition| {
            let index = wanted.partition_index;
            let found = found.get(&index).ok_or_else(|| malformed("the answer left out a partition"))?;
            Refusal::check(found.error_code, || format!("offset of {topic}-{index}"))?;
            Ok((index, (Offset(found.offset), Epoch(wanted.current_leader_epoch))))
        };
        wanted.iter().map(pick).collect()
    }
}
