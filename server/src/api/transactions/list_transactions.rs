//! ListTransactions: the transactional ids that this broker coordinates.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::rc::Rc;

use kafka_protocol::messages::list_transactions_response::TransactionState;
use kafka_protocol::messages::{ListTransactionsRequest, ListTransactionsResponse};
use ringwake_controller::acl::{Kind, Operation};
use ringwake_runtime::{wall_clock_ms, yield_now};
use ringwake_wire::Refusal;
use ringwake_wire::codec::text;

use crate::api::routing::on_every_shard;
use crate::api::{Api, Context, distinct};
use crate::groups::compile_pattern;
use crate::shard::Shard;
use crate::transactions::{STATES, Transaction};

impl Api for ListTransactionsRequest {
    const SERVED: RangeInclusive<i16> = 0..=2;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> ListTransactionsResponse {
        match list(context, &self).await {
            Ok(listed) => {
                let unknown =
                    distinct(self.state_filters, Clone::clone).filter(|state| !STATES.contains(&state.as_str()));
                ListTransactionsResponse::default()
                    .with_unknown_state_filters(unknown.collect())
                    .with_transaction_states(listed)
            }
            Err(refusal) => ListTransactionsResponse::default().with_error_code(refusal.code),
        }
    }
}

async fn list(context: &Context, request: &ListTransactionsRequest) -> Result<Vec<TransactionState>, Refusal> {
    let pattern = request
        .transactional_id_pattern
        .as_deref()
        .filter(|pattern| !pattern.is_empty())
        .map(compile_pattern)
        .transpose()?;
    let (states, producers) =
        (BTreeSet::from_iter(&request.state_filters), BTreeSet::from_iter(&request.producer_id_filters));
    let begun_before_ms =
        (request.duration_filter >= 0).then(|| wall_clock_ms().saturating_sub(request.duration_filter));
    let describe = move |id: &str, transaction: &Transaction| {
        begun_before_ms.is_none_or(|limit| transaction.started_ms.unwrap_or(-1) < limit).then_some(())?;
        let listed = TransactionState::default()
            .with_transactional_id(text(id).into())
            .with_producer_id(transaction.producer.id.0.into());
        Some(listed.with_transaction_state(transaction.state()?.into()))
    };
    let lists = on_every_shard(context, move |shard: Rc<Shard>| async move { shard.list_transactions(describe).await });
    let (rights, mut chosen) = (context.rights(), vec![]);
    for listed in lists.await.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten() {
        if (states.is_empty() || states.contains(&listed.transaction_state))
            && (producers.is_empty() || producers.contains(&listed.producer_id))
            && rights.may(Operation::Describe, Kind::TransactionalId, &listed.transactional_id)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&listed.transactional_id))
        {
            chosen.push(listed);
        }
        // A pattern can be made to take long.
        if pattern.is_some() {
            yield_now().await;
        }
    }
    Ok(chosen)
}
