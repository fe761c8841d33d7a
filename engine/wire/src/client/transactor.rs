//! A transactional producer's dealings with coordinators. Each call may be repeated after an error that passes.

use std::cell::Cell;
use std::time::Duration;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, ApiVersionsRequest, EndTxnRequest, InitProducerIdRequest,
    TransactionalId, TxnOffsetCommitRequest,
};

use super::coordinator::REQUEST_TIMEOUT;
use super::{ClientError, Cluster, Coordinator, Group, Offsets};
use crate::batch::Outcome;
use crate::codec::{text, topic_name};
use crate::{ErrorCode, Producer};

const LAST_CLIENT_ADD_VERSION: i16 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The client adds each partition, and keeps its epoch.
    Older,
    /// A write adds its partition, and each transaction has an epoch of its own (KIP-890).
    Newer,
}

impl Protocol {
    /// The one that the cluster's `transaction.version` asks for.
    pub async fn of(cluster: &Cluster) -> Result<Self, ClientError> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name("ringwake".into())
            .with_client_software_version(env!("CARGO_PKG_VERSION").into());
        let features = cluster.ask_any(REQUEST_TIMEOUT, |_| request.clone()).await?.finalized_features;
        let is_newer =
            features.iter().any(|feature| *feature.name == *"transaction.version" && feature.max_version_level >= 2);
        Ok(if is_newer { Self::Newer } else { Self::Older })
    }

    /// A broker tells the protocol by the version of the request.
    pub fn max_produce_version(self) -> i16 {
        if self == Self::Older { 11 } else { i16::MAX }
    }

    /// Of EndTxn and of TxnOffsetCommit.
    fn max_commit_version(self) -> i16 {
        if self == Self::Older { 4 } else { i16::MAX }
    }
}

pub struct Transactor {
    pub id: TransactionalId,
    pub protocol: Protocol,
    coordinator: Coordinator,
    producer: Cell<Producer>,
}

impl Transactor {
    /// Fences any earlier producer of this id, and aborts its transaction.
    pub async fn start(
        cluster: &Cluster,
        id: &str,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<Self, ClientError> {
        let (coordinator, id) = (Coordinator::of_transaction(cluster, id), TransactionalId(text(id)));
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(id.clone()))
            .with_transaction_timeout_ms(timeout.as_millis() as i32);
        let answer = coordinator.ask(&request).await?;
        coordinator.check(answer.error_code)?;
        Ok(Self {
            id,
            protocol,
            coordinator,
            producer: Producer::new(*answer.producer_id, answer.producer_epoch).into(),
        })
    }

    pub fn producer(&self) -> Producer {
        self.producer.get()
    }

    /// Call it before a transaction's first write to these partitions.
    pub async fn add_partitions(&self, topic: &str, partitions: &[i32]) -> Result<(), ClientError> {
        if self.protocol == Protocol::Newer {
            return Ok(());
        }
        let topic = AddPartitionsToTxnTopic::default().with_name(topic_name(topic)).with_partitions(partitions.into());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.producer().id.0.into())
            .with_v3_and_below_producer_epoch(self.producer().epoch)
            .with_v3_and_below_topics(vec![topic]);
        let answer = self.coordinator.ask_up_to(LAST_CLIENT_ADD_VERSION, REQUEST_TIMEOUT, &request).await?;
        let results = answer.results_by_topic_v3_and_below.iter().flat_map(|topic| &topic.results_by_partition);
        let mut codes = results
            .map(|result| result.partition_error_code)
            .filter(|code| *code != ErrorCode::OperationNotAttempted.code());
        Ok(codes.try_for_each(|code| self.coordinator.check(code))?)
    }

    /// As a client that is no member of the group.
    pub async fn send_offsets(&self, group: &Group, offsets: &Offsets) -> Result<(), ClientError> {
        let Producer { id, epoch } = self.producer();
        if self.protocol == Protocol::Older {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(self.id.clone())
                .with_group_id(group.id.clone());
            let answer =
                self.coordinator.ask(&request.with_producer_id(id.0.into()).with_producer_epoch(epoch)).await?;
            self.coordinator.check(answer.error_code)?;
        }
        let topics = offsets.iter().map(|(topic, offsets)| {
            let partitions = offsets.iter().map(|(index, offset)| {
                TxnOffsetCommitRequestPartition::default().with_partition_index(*index).with_committed_offset(offset.0)
            });
            TxnOffsetCommitRequestTopic::default().with_name(topic_name(topic)).with_partitions(partitions.collect())
        });
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id.clone())
            .with_group_id(group.id.clone())
            .with_producer_id(id.0.into())
            .with_producer_epoch(epoch)
            .with_topics(topics.collect());
        let answer = group.ask_up_to(self.protocol.max_commit_version(), REQUEST_TIMEOUT, &request).await?;
        let mut outcomes = answer.topics.iter().flat_map(|topic| &topic.partitions);
        Ok(outcomes.try_for_each(|outcome| group.check(outcome.error_code))?)
    }

    pub async fn end(&self, outcome: Outcome) -> Result<(), ClientError> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer().id.0.into())
            .with_producer_epoch(self.producer().epoch)
            .with_committed(outcome == Outcome::Commit);
        let answer = self.coordinator.ask_up_to(self.protocol.max_commit_version(), REQUEST_TIMEOUT, &request).await?;
        self.coordinator.check(answer.error_code)?;
        if self.protocol == Protocol::Newer {
            self.producer.set(Producer::new(*answer.producer_id, answer.producer_epoch));
        }
        Ok(())
    }
}
