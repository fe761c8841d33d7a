//! DescribeTransactions.

use std::ops::RangeInclusive;

use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{DescribeTransactionsRequest, DescribeTransactionsResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::codec::topic_name;
use ringwake_wire::{ErrorCode, PartitionId};

use super::ask;
use crate::api::{Api, Context, distinct};
use crate::transactions::Transaction;

impl Api for DescribeTransactionsRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeTransactionsResponse {
        let mut states = vec![];
        for id in distinct(self.transactional_ids, Clone::clone) {
            let found = ask(context, Operation::Describe, &id, |transaction, _| {
                Ok((transaction.state().ok_or(ErrorCode::TransactionalIdNotFound)?, transaction.clone()))
            });
            let state = match found.await {
                Ok((state, transaction)) => describe(context, &transaction).with_transaction_state(state.into()),
                Err(refusal) => TransactionState::default().with_error_code(refusal.code),
            };
            states.push(state.with_transactional_id(id));
        }
        DescribeTransactionsResponse::default().with_transaction_states(states)
    }
}

fn describe(context: &Context, transaction: &Transaction) -> TransactionState {
    let (image, rights, partitions) =
        (context.shard.image(), context.rights(), Vec::from_iter(transaction.partitions.iter().copied()));
    let of_topic = |partitions: &[PartitionId]| {
        let topic = image.topics.get(&partitions[0].topic).filter(|topic| rights.may_see(&topic.name))?;
        Some(
            TopicData::default()
                .with_topic(topic_name(&topic.name))
                .with_partitions(partitions.iter().map(|id| id.index).collect()),
        )
    };
    TransactionState::default()
        .with_transaction_timeout_ms(transaction.timeout_ms)
        .with_transaction_start_time_ms(transaction.started_ms.unwrap_or(-1))
        .with_producer_id(transaction.producer.id.0.into())
        .with_producer_epoch(transaction.producer.epoch)
        .with_topics(partitions.chunk_by(|one, other| one.topic == other.topic).filter_map(of_topic).collect())
}
