//! TxnOffsetCommit: an OffsetCommit that counts once its transaction commits.

use std::ops::RangeInclusive;

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, TxnOffsetCommitRequest, TxnOffsetCommitResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::{ErrorCode, Producer};

use super::offset_commit::{Terms, commit_all, respond};
use crate::api::transactions::check_id;
use crate::api::{Api, Context};
use crate::groups::Access;
use crate::transactions::Claim;

const LOAD_IN_PROGRESS_FROM: i16 = 2;
const ABORTABLE_FROM: i16 = 4;
const ADDS_PARTITION_FROM: i16 = 5;
const TOPIC_IDS_FROM: i16 = 6;

impl Api for TxnOffsetCommitRequest {
    const SERVED: RangeInclusive<i16> = 0..=6;

    async fn answer(self, context: &Context, version: i16) -> TxnOffsetCommitResponse {
        let claim = check_id(context, Operation::Write, &self.transactional_id).map(|transactional_id| Claim {
            transactional_id,
            producer: Producer::new(*self.producer_id, self.producer_epoch),
            adds_partition: version >= ADDS_PARTITION_FROM,
        });
        let (request, terms) = (as_plain(self), Terms { knows_epochs: true, by_id: version >= TOPIC_IDS_FROM });
        let response = match claim {
            Ok(claim) => commit_all(context, request, Access::InTransaction(claim), terms).await,
            Err(refusal) => respond(&request, Err(refusal.kind())),
        };
        let topics = response.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|partition| {
                let error = ErrorCode::try_from_code(partition.error_code).map(|error| known_in(version, error));
                TxnOffsetCommitResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(error.map_or(0, |error| error.code()))
            });
            TxnOffsetCommitResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name)
                .with_topic_id(topic.topic_id)
        });
        TxnOffsetCommitResponse::default().with_topics(topics.collect())
    }
}

fn as_plain(request: TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|given| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(given.partition_index)
                .with_committed_offset(given.committed_offset)
                .with_committed_leader_epoch(given.committed_leader_epoch)
                .with_committed_metadata(given.committed_metadata)
        });
        OffsetCommitRequestTopic::default()
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(request.group_id)
        .with_generation_id_or_member_epoch(request.generation_id_or_member_epoch)
        .with_member_id(request.member_id)
        .with_group_instance_id(request.group_instance_id)
        .with_topics(topics.collect())
}

fn known_in(version: i16, error: ErrorCode) -> ErrorCode {
    match error {
        ErrorCode::KafkaStorageError => ErrorCode::CoordinatorNotAvailable,
        ErrorCode::CoordinatorLoadInProgress if version < LOAD_IN_PROGRESS_FROM => ErrorCode::CoordinatorNotAvailable,
        ErrorCode::TransactionAbortable if version < ABORTABLE_FROM => ErrorCode::InvalidTxnState,
        ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch if version < TOPIC_IDS_FROM => {
            ErrorCode::IllegalGeneration
        }
        error => error,
    }
}
