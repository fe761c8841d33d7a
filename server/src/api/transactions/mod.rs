//! Producer ids and transactions. Each request goes to the shard that coordinates its transactional id.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod describe_transactions;
mod end_txn;
mod init_producer_id;
mod list_transactions;

use std::sync::Arc;

use ringwake_controller::acl::{Kind, Operation};
use ringwake_wire::{ErrorCode, Refusal};

use super::routing::at_coordinator;
use super::{Context, error_code};
use crate::internal::{Internal, MAX_ID_BYTES};
use crate::transactions::{Transaction, Turn};

pub fn check_id(context: &Context, operation: Operation, id: &str) -> Result<Arc<str>, Refusal> {
    context.rights().check(operation, Kind::TransactionalId, id)?;
    match (1..=MAX_ID_BYTES).contains(&id.len()) {
        true => Ok(id.into()),
        false => {
            Err(Refusal::new(ErrorCode::InvalidRequest, format!("a transactional id has 1 to {MAX_ID_BYTES} bytes")))
        }
    }
}

async fn ask<R: Send + 'static>(
    context: &Context,
    operation: Operation,
    id: &str,
    request: impl Fn(&mut Transaction, &mut Turn<'_>) -> Result<R, ErrorCode> + Send + 'static,
) -> Result<R, Refusal> {
    let checked = check_id(context, operation, id)?;
    at_coordinator(context, Internal::Transactions, id, async move |shard, partition| {
        shard.serve_transaction(partition, &checked, operation == Operation::Write, request).await
    })
    .await
}

/// Older versions have one code for a producer that is fenced and for one whose epoch is out of date.
fn fencing_code<T>(outcome: &Result<T, Refusal>, knows_fenced: bool) -> i16 {
    match error_code(outcome) {
        code if code == ErrorCode::ProducerFenced.code() && !knows_fenced => ErrorCode::InvalidProducerEpoch.code(),
        code => code,
    }
}
