//! The Kafka APIs, one file each.

mod access;
mod cluster;
mod groups;
mod records;
mod routing;
mod settings;
mod topics;
mod transactions;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::{self, ApiKey};
use kafka_protocol::protocol::{Request, StrBytes};
use ringwake_controller::protocol::{Ask, Decided};
use ringwake_controller::quota::Direction;
use ringwake_runtime::sync::Charge;
use ringwake_runtime::{now, sleep_until, timeout};
use ringwake_wire::codec::{Envelope, encode_response, malformed, text};
use ringwake_wire::frame::Backing;
use ringwake_wire::{ErrorCode, Refusal};

use crate::quotas::Account;
use crate::rights::{Caller, Rights};
use crate::shard::Shard;
use cluster::api_versions;
use records::{fetch, fetch_session, produce};
use routing::Outcomes;

/// One try at a request to the controller.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Context {
    pub shard: Rc<Shard>,
    /// The name of the listener that the client came by.
    pub listener: Arc<str>,
    pub connection: u64,
    pub caller: Caller,
    pub client: Rc<ClientState>,
    /// What the client calls itself in this request.
    client_id: StrBytes,
}

/// What lasts from one request of a connection to the next.
#[derive(Default)]
pub struct ClientState {
    /// Until then a client that has passed its quota is not served.
    paused_until: Cell<Option<Instant>>,
    /// The client has stopped sending.
    pub is_closing: Cell<bool>,
    fetch_session: RefCell<Option<fetch_session::Session>>,
}

impl Context {
    pub fn new(shard: &Rc<Shard>, listener: Arc<str>, host: String) -> Self {
        let (caller, (client, client_id)) = (Caller { principal: "".into(), host: host.into() }, Default::default());
        Self { shard: shard.clone(), listener, connection: shard.next_serial(), caller, client, client_id }
    }

    fn rights(&self) -> Rights {
        let config = &self.shard.config;
        Rights::of_anyone(config).unwrap_or_else(|| Rights::new(config, &self.shard.image(), &self.caller))
    }

    fn account(&self, direction: Direction, client_id: &str) -> Option<Account> {
        Account::of(&self.shard, direction, &self.caller.principal, client_id)
    }

    /// Gives the milliseconds that the client is to pause for. One that does not is made to.
    async fn charge(&self, account: Option<Account>, bytes: usize) -> i32 {
        let Some(account) = account else { return 0 };
        let pause = account.charge(&self.shard, bytes).await;
        self.client.paused_until.update(|until| until.max(Some(now() + pause)));
        pause.as_millis() as i32
    }

    pub async fn sit_out_pause(&self) {
        if let Some(until) = self.client.paused_until.get() {
            sleep_until(until).await;
        }
    }

    /// Puts `count` things to the controller, and returns once this shard's image shows the outcomes.
    async fn decide<T: Clone>(
        &self,
        request: &impl Ask<Answer = Decided<T>>,
        count: usize,
        limit: Duration,
    ) -> Outcomes<T> {
        if count == 0 {
            return vec![];
        }
        let deciding = async {
            let decided = self.shard.controller.ask(request, CONTROLLER_TIMEOUT).await;
            self.shard.catch_up_to(decided.version).await;
            decided.outcomes
        };
        timeout(limit, deciding).await.unwrap_or_else(|| vec![Err(no_controller()); count])
    }

    /// Whether a request that waits for data should be answered with what there is, to free what it holds.
    fn must_not_wait(&self) -> bool {
        self.client.is_closing.get() || self.shard.budgets.hold_requests_up()
    }
}

#[derive(Default)]
pub struct Answer {
    pub parts: Vec<Bytes>,
    /// Held until the answer is sent. Produce answers need none, since they are smaller than their requests.
    pub memory: Option<Charge>,
}

/// An error closes the connection.
pub type PendingAnswer = LocalBoxFuture<'static, io::Result<Answer>>;

/// An API whose answer is one message of the protocol library's.
trait Api: Request + 'static {
    const SERVED: RangeInclusive<i16>;
    /// A few bytes of request can ask for much, so the request waits until there is memory for answers.
    const ANSWER_MAY_BE_LARGE: bool = false;

    async fn answer(self, context: &Context, version: i16) -> Self::Response;
}

fn answer_in_turn<A: Api>(context: Context, envelope: Envelope) -> PendingAnswer {
    async move {
        let (request, client_id) = envelope.decode::<A>()?;
        let context = Context { client_id, ..context };
        let responses = &context.shard.budgets.responses;
        if A::ANSWER_MAY_BE_LARGE {
            responses.wait_for_room().await;
        }
        let response = request.answer(&context, envelope.version).await;
        let parts = encode_response(envelope.correlation_id, envelope.version, &response)?;
        Ok(Answer { memory: Some(responses.charge(parts.iter().map(Bytes::len).sum())), parts })
    }
    .boxed_local()
}

struct Served {
    key: i16,
    versions: RangeInclusive<i16>,
    answer: fn(Context, Envelope) -> PendingAnswer,
}

const fn served<A: Api>() -> Served {
    Served { key: A::KEY, versions: A::SERVED, answer: answer_in_turn::<A> }
}

/// Every API but Produce.
static SERVED: &[Served] = &[
    Served { key: ApiKey::Fetch as i16, versions: fetch::SERVED, answer: fetch::answer },
    served::<messages::ListOffsetsRequest>(),
    served::<messages::MetadataRequest>(),
    served::<messages::OffsetCommitRequest>(),
    served::<messages::OffsetFetchRequest>(),
    served::<messages::FindCoordinatorRequest>(),
    served::<messages::JoinGroupRequest>(),
    served::<messages::HeartbeatRequest>(),
    served::<messages::LeaveGroupRequest>(),
    served::<messages::SyncGroupRequest>(),
    served::<messages::DescribeGroupsRequest>(),
    served::<messages::ListGroupsRequest>(),
    served::<messages::SaslHandshakeRequest>(),
    served::<messages::ApiVersionsRequest>(),
    served::<messages::CreateTopicsRequest>(),
    served::<messages::DeleteTopicsRequest>(),
    served::<messages::DeleteRecordsRequest>(),
    served::<messages::InitProducerIdRequest>(),
    served::<messages::OffsetForLeaderEpochRequest>(),
    served::<messages::AddPartitionsToTxnRequest>(),
    served::<messages::AddOffsetsToTxnRequest>(),
    served::<messages::EndTxnRequest>(),
    served::<messages::TxnOffsetCommitRequest>(),
    served::<messages::DescribeAclsRequest>(),
    served::<messages::CreateAclsRequest>(),
    served::<messages::DeleteAclsRequest>(),
    served::<messages::DescribeConfigsRequest>(),
    served::<messages::AlterConfigsRequest>(),
    served::<messages::DescribeLogDirsRequest>(),
    served::<messages::SaslAuthenticateRequest>(),
    served::<messages::CreatePartitionsRequest>(),
    served::<messages::DeleteGroupsRequest>(),
    served::<messages::ElectLeadersRequest>(),
    served::<messages::IncrementalAlterConfigsRequest>(),
    served::<messages::AlterPartitionReassignmentsRequest>(),
    served::<messages::ListPartitionReassignmentsRequest>(),
    served::<messages::OffsetDeleteRequest>(),
    served::<messages::DescribeClientQuotasRequest>(),
    served::<messages::AlterClientQuotasRequest>(),
    served::<messages::DescribeUserScramCredentialsRequest>(),
    served::<messages::AlterUserScramCredentialsRequest>(),
    served::<messages::DescribeQuorumRequest>(),
    served::<messages::DescribeClusterRequest>(),
    served::<messages::DescribeProducersRequest>(),
    served::<messages::UnregisterBrokerRequest>(),
    served::<messages::DescribeTransactionsRequest>(),
    served::<messages::ListTransactionsRequest>(),
    served::<messages::ConsumerGroupHeartbeatRequest>(),
    served::<messages::ConsumerGroupDescribeRequest>(),
    served::<messages::ListConfigResourcesRequest>(),
    served::<messages::DescribeTopicPartitionsRequest>(),
    served::<messages::AddRaftVoterRequest>(),
    served::<messages::RemoveRaftVoterRequest>(),
];

pub async fn dispatch(context: &Context, envelope: Envelope, backing: Backing) -> io::Result<PendingAnswer> {
    let (api, version) = (envelope.api, envelope.version);
    match SERVED.iter().find(|served| served.key == api as i16 && served.versions.contains(&version)) {
        Some(served) => Ok((served.answer)(context.clone(), envelope)),
        None if api == ApiKey::Produce && produce::SERVED.contains(&version) => {
            produce::dispatch(context, envelope, backing).await
        }
        None if api == ApiKey::ApiVersions => Ok(api_versions::refuse_version(envelope.correlation_id)),
        None => Err(malformed(format!("{api:?} v{version} is not supported"))),
    }
}

/// A client's timeout. Kafka takes one that is not positive to mean no wait, which clients that leave it unset do
/// not mean.
fn admin_timeout(timeout_ms: i32) -> Duration {
    Duration::from_millis(if timeout_ms > 0 { timeout_ms as u64 } else { 5000 }).min(Duration::from_secs(120))
}

fn no_controller() -> Refusal {
    Refusal::new(ErrorCode::RequestTimedOut, "no controller answered in time")
}

/// An outcome as the two fields that most answers have for it.
fn error_fields<T>(outcome: &Result<T, Refusal>) -> (i16, Option<StrBytes>) {
    let describe =
        |refusal: &Refusal| if refusal.reason.is_empty() { refusal.kind().to_string() } else { refusal.reason.clone() };
    outcome.as_ref().err().map_or((0, None), |refusal| (refusal.code, Some(text(describe(refusal)))))
}

fn error_code<T>(outcome: &Result<T, Refusal>) -> i16 {
    outcome.as_ref().err().map_or(0, |refusal| refusal.code)
}

/// Each item once. Repeats would let a small request ask for an answer of any size.
fn distinct<T, K: Ord>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> impl Iterator<Item = T> {
    let mut seen = BTreeSet::new();
    items.into_iter().filter(move |item| seen.insert(key(item)))
}

/// What `parse` makes of each item, by key. One whose key comes twice is refused.
fn parse_each<T, K: Ord, P>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
    parse: impl Fn(T) -> Result<P, Refusal>,
) -> BTreeMap<K, Result<P, Refusal>> {
    let mut parsed = BTreeMap::new();
    for item in items {
        let repeated = || Err(Refusal::new(ErrorCode::InvalidRequest, "the request names this twice"));
        parsed.entry(key(&item)).and_modify(|first| *first = repeated()).or_insert_with(|| parse(item));
    }
    parsed
}

/// Puts the outcomes of what was parsed back among what was not.
fn merge<K, P, T>(
    parsed: BTreeMap<K, Result<P, Refusal>>,
    outcomes: Outcomes<T>,
) -> impl Iterator<Item = (K, Result<T, Refusal>)> {
    let mut outcomes = outcomes.into_iter();
    parsed
        .into_iter()
        .map(move |(key, parsed)| (key, parsed.and_then(|_| outcomes.next().expect("one outcome for each"))))
}
