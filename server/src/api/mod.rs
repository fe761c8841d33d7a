//! The Kafka APIs, one file each.

mod api_versions;
mod create_topics;
mod delete_topics;
mod fetch;
mod find_coordinator;
mod init_producer_id;
mod list_offsets;
mod metadata;
mod offset_for_leader_epoch;
mod produce;
mod routing;

use std::cell::Cell;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, CreateTopicsRequest, DeleteTopicsRequest, FindCoordinatorRequest,
    InitProducerIdRequest, ListOffsetsRequest, MetadataRequest, OffsetForLeaderEpochRequest,
};
use kafka_protocol::protocol::Request;
use ringwake_runtime::sync::Charge;
use ringwake_wire::codec::{Envelope, encode_response, malformed};
use ringwake_wire::frame::Backing;

use crate::shard::Shard;

/// One try at a request to the controller.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Context {
    pub shard: Rc<Shard>,
    /// The name of the listener that the client came by.
    pub listener: Arc<str>,
    pub connection: u64,
    /// The client has stopped sending.
    pub is_closing: Rc<Cell<bool>>,
}

impl Context {
    /// Whether a request that waits for data should be answered with what there is, to free what it holds.
    fn must_not_wait(&self) -> bool {
        self.is_closing.get() || self.shard.budgets.requests.available() == 0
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

    async fn answer(self, context: &Context, version: i16) -> Self::Response;
}

fn answer_in_turn<A: Api>(context: Context, envelope: Envelope) -> PendingAnswer {
    async move {
        let responses = &context.shard.budgets.responses;
        let response = envelope.decode::<A>()?.answer(&context, envelope.version).await;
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
static SERVED: [Served; 9] = [
    Served { key: ApiKey::Fetch as i16, versions: fetch::SERVED, answer: fetch::answer },
    served::<ListOffsetsRequest>(),
    served::<MetadataRequest>(),
    served::<FindCoordinatorRequest>(),
    served::<ApiVersionsRequest>(),
    served::<CreateTopicsRequest>(),
    served::<DeleteTopicsRequest>(),
    served::<InitProducerIdRequest>(),
    served::<OffsetForLeaderEpochRequest>(),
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
