//! InitProducerId, for idempotent producers. Each shard draws blocks of ids from the controller, so none is reused.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use ringwake_controller::acl::{Kind, Operation};
use ringwake_controller::protocol::AllocateProducerIds;
use ringwake_runtime::timeout;
use ringwake_wire::ErrorCode;

use crate::api::{Api, CONTROLLER_TIMEOUT, Context};

impl Api for InitProducerIdRequest {
    const SERVED: RangeInclusive<i16> = 0..=5;

    async fn answer(self, context: &Context, _: i16) -> InitProducerIdResponse {
        let (shard, response) = (&context.shard, InitProducerIdResponse::default().with_producer_epoch(-1));
        let rights = context.rights();
        let allowed = match &self.transactional_id {
            Some(id) => rights.check(Operation::Write, Kind::TransactionalId, id),
            None => rights
                .check_cluster(Operation::IdempotentWrite)
                .or_else(|refusal| rights.may_write_anywhere().then_some(()).ok_or(refusal)),
        };
        if let Err(refusal) = allowed {
            return response.with_error_code(refusal.code);
        } else if self.transactional_id.as_ref().is_some_and(|id| id.is_empty())
            || (*self.producer_id == -1) != (self.producer_epoch == -1)
        {
            return response.with_error_code(ErrorCode::InvalidRequest.code());
        } else if self.transactional_id.is_some() {
            return response.with_error_code(ErrorCode::CoordinatorNotAvailable.code());
        }
        // Ids from before a topic's deletion get laxer checks on newer topics, so they are given up when possible.
        let is_stale = shard.producer_ids.borrow().start < shard.image().producer_id_at_last_deletion;
        if (is_stale || shard.producer_ids.borrow().is_empty())
            && let Some(block) =
                timeout(CONTROLLER_TIMEOUT, shard.controller.ask(&AllocateProducerIds, CONTROLLER_TIMEOUT / 2)).await
        {
            shard.producer_ids.replace(block);
        }
        let mut ids = shard.producer_ids.borrow_mut();
        if ids.is_empty() {
            return response.with_error_code(ErrorCode::CoordinatorLoadInProgress.code());
        }
        ids.start.0 += 1;
        response.with_producer_id((ids.start.0 - 1).into()).with_producer_epoch(0)
    }
}
