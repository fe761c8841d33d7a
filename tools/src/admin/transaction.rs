//! `ringwake transaction`.

use std::time::Duration;

use anyhow::{bail, ensure};
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::{DescribeTransactionsRequest, ListTransactionsRequest};
use ringwake_runtime::wall_clock_ms;
use ringwake_wire::client::{ClientError, Coordinator, Protocol, Transactor};
use ringwake_wire::codec::{malformed, text};
use ringwake_wire::{ErrorCode, Refusal};
use serde_json::json;

use super::overview::LOOK_TIMEOUT;
use super::session::Session;
use crate::output::printable;
use crate::units;

const ONGOING: &str = "Ongoing";
const UNFINISHED: [&str; 3] = [ONGOING, "PrepareCommit", "PrepareAbort"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the transactional ids, each with the state of its last transaction
    List {
        /// Only those whose transaction is open, and has been for this long
        #[arg(long, value_name = "TIME", value_parser = units::duration, num_args = 0..=1, default_missing_value = "0s")]
        open: Option<Duration>,
    },
    /// Show an id's producer, and its transaction with its partitions
    Describe { id: String },
    /// Abort an id's open transaction, and fence its producer
    Abort { id: String },
}

pub async fn run(session: &Session, command: Command) -> anyhow::Result<()> {
    match command {
        Command::List { open } => list(session, open).await,
        Command::Describe { id } => describe(session, &id).await,
        Command::Abort { id } => abort(session, &id).await,
    }
}

async fn list(session: &Session, open_for: Option<Duration>) -> anyhow::Result<()> {
    let request = ListTransactionsRequest::default()
        .with_state_filters(open_for.iter().flat_map(|_| UNFINISHED.map(Into::into)).collect())
        .with_duration_filter(open_for.filter(|time| !time.is_zero()).map_or(-1, |time| time.as_millis() as i64));
    let ask = async |broker| {
        let answer = session.cluster.ask_broker(broker, LOOK_TIMEOUT, &request).await?;
        Refusal::check(answer.error_code, || format!("listing the transactions of broker {broker}"))?;
        Ok(answer.transaction_states)
    };
    let mut listed = session.ask_all(ask).await?;
    listed.sort_by(|one, other| one.transactional_id.cmp(&other.transactional_id));
    let rows = listed.iter().map(|found| {
        json!({"id": **found.transactional_id, "producer": *found.producer_id, "state": *found.transaction_state})
    });
    session.output.show(&rows.collect());
    Ok(())
}

async fn find(session: &Session, id: &str) -> anyhow::Result<TransactionState> {
    let coordinator = Coordinator::of_transaction(&session.cluster, id);
    let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text(id).into()]);
    let finding = session.retry(async || {
        let found = coordinator
            .ask(&request)
            .await?
            .transaction_states
            .pop()
            .ok_or_else(|| malformed("the answer is empty"))?;
        coordinator.check(found.error_code)?;
        Ok(found)
    });
    match finding.await {
        Err(ClientError::Refused(refusal)) if refusal.kind() == ErrorCode::TransactionalIdNotFound => {
            bail!("there is no transactional id {id:?}; `ringwake transaction list` names those there are")
        }
        found => Ok(found?),
    }
}

async fn describe(session: &Session, id: &str) -> anyhow::Result<()> {
    let found = find(session, id).await?;
    let is_open = UNFINISHED.contains(&found.transaction_state.as_str());
    let partitions = found
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(|index| json!({"topic": **topic.topic, "partition": index})));
    session.output.show(&json!({
        "id": id,
        "producer": *found.producer_id,
        "epoch": found.producer_epoch,
        "state": *found.transaction_state,
        "timeout_ms": found.transaction_timeout_ms,
        "open_for_ms": is_open.then(|| (wall_clock_ms() - found.transaction_start_time_ms).max(0)),
        "partitions": Vec::from_iter(partitions),
    }));
    Ok(())
}

async fn abort(session: &Session, id: &str) -> anyhow::Result<()> {
    let found = find(session, id).await?;
    ensure!(
        *found.transaction_state == *ONGOING,
        "{id:?} has no transaction to abort: its state is {}",
        found.transaction_state
    );
    session.confirm(format!("this aborts the transaction of {id:?}, and its producer must be restarted"))?;
    let timeout = Duration::from_millis(found.transaction_timeout_ms as u64);
    session.retry(async || Transactor::start(&session.cluster, id, Protocol::Older, timeout).await).await?;
    let sentence = format_args!("Fenced the producer of {}. What it had not committed is aborted.", printable(id));
    session.output.tell(&json!({"aborted": id}), sentence);
    Ok(())
}
