//! EndTxn. It is answered once the decision is committed, and the markers follow.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::Producer;
use ringwake_wire::batch::Outcome;

use super::{ask, fencing_code};
use crate::api::{Api, Context};

const FENCED_FROM: i16 = 2;
const NEW_EPOCH_FROM: i16 = 5;

impl Api for EndTxnRequest {
    const SERVED: RangeInclusive<i16> = 0..=5;

    async fn answer(self, context: &Context, version: i16) -> EndTxnResponse {
        let producer = Producer::new(*self.producer_id, self.producer_epoch);
        let outcome = if self.committed { Outcome::Commit } else { Outcome::Abort };
        let ended = ask(context, Operation::Write, &self.transactional_id, move |transaction, turn| {
            transaction.end(turn, producer, outcome, version >= NEW_EPOCH_FROM)
        })
        .await;
        let response = EndTxnResponse::default().with_error_code(fencing_code(&ended, version >= FENCED_FROM));
        match ended {
            Ok(next) => response.with_producer_id(next.id.0.into()).with_producer_epoch(next.epoch),
            Err(_) => response,
        }
    }
}
