//! InitProducerId.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::{ErrorCode, Producer, Refusal};

use super::{check_id, fencing_code};
use crate::api::routing::at_coordinator;
use crate::api::{Api, Context};
use crate::internal::Internal;

const FENCED_FROM: i16 = 4;

impl Api for InitProducerIdRequest {
    const SERVED: RangeInclusive<i16> = 0..=5;

    async fn answer(self, context: &Context, version: i16) -> InitProducerIdResponse {
        let outcome = match &self.transactional_id {
            Some(id) => init_transactional(context, &self, id).await,
            None => init_idempotent(context, &self).await,
        };
        let response =
            InitProducerIdResponse::default().with_error_code(fencing_code(&outcome, version >= FENCED_FROM));
        let producer = outcome.unwrap_or(Producer::new(-1, -1));
        response.with_producer_id(producer.id.0.into()).with_producer_epoch(producer.epoch)
    }
}

fn known_as(request: &InitProducerIdRequest) -> Result<Option<Producer>, Refusal> {
    match (*request.producer_id, request.producer_epoch) {
        (-1, -1) => Ok(None),
        (-1, _) | (_, -1) => Err(ErrorCode::InvalidRequest.into()),
        (id, epoch) => Ok(Some(Producer::new(id, epoch))),
    }
}

async fn init_idempotent(context: &Context, request: &InitProducerIdRequest) -> Result<Producer, Refusal> {
    let rights = context.rights();
    if !rights.may_write_anywhere() {
        rights.check_cluster(Operation::IdempotentWrite)?;
    }
    known_as(request)?;
    context.shard.stock_producer_ids().await;
    Ok(Producer { id: context.shard.take_producer_id().ok_or(ErrorCode::CoordinatorLoadInProgress)?, epoch: 0 })
}

async fn init_transactional(context: &Context, request: &InitProducerIdRequest, id: &str) -> Result<Producer, Refusal> {
    let (checked, known) = (check_id(context, Operation::Write, id)?, known_as(request)?);
    let timeout_ms = request.transaction_timeout_ms;
    if !(1..=context.shard.config.transactions.max_timeout_ms).contains(&timeout_ms) {
        return Err(ErrorCode::InvalidTransactionTimeout.into());
    }
    at_coordinator(context, Internal::Transactions, id, async move |shard, partition| {
        shard.stock_producer_ids().await;
        shard
            .serve_transaction(partition, &checked, true, |transaction, turn| transaction.init(turn, known, timeout_ms))
            .await
    })
    .await
}
