//! FindCoordinator, which also creates the internal topics on first use.

use std::ops::RangeInclusive;
use std::time::Duration;

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_wire::codec::text;
use ringwake_wire::{ErrorCode, Refusal};

use crate::api::topics::create_topics;
use crate::api::{Api, Context, error_fields};
use crate::internal::Internal;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE: i8 = 2;
const BATCHED_FROM: i16 = 4;
const CREATION_WAIT: Duration = Duration::from_secs(2);

impl Api for FindCoordinatorRequest {
    const SERVED: RangeInclusive<i16> = 0..=6;

    async fn answer(self, context: &Context, version: i16) -> FindCoordinatorResponse {
        let (rights, kind) =
            (context.rights(), if self.key_type == TRANSACTION { Kind::TransactionalId } else { Kind::Group });
        let check = |key: &str| rights.check(Operation::Describe, kind, key);
        let keys = if version >= BATCHED_FROM { &self.coordinator_keys[..] } else { std::slice::from_ref(&self.key) };
        let internal = match self.key_type {
            _ if keys.iter().all(|key| check(key).is_err()) => Err(ErrorCode::CoordinatorNotAvailable.into()),
            GROUP => Ok(Internal::Groups),
            TRANSACTION => Ok(Internal::Transactions),
            SHARE => Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, "Ringwake has no share groups")),
            _ => Err(Refusal::new(ErrorCode::InvalidRequest, "there is no such kind of coordinator")),
        };
        let refusal = match &internal {
            Ok(internal) => {
                Refusal::new(ErrorCode::CoordinatorNotAvailable, create_internal_topic(context, internal.name()).await)
            }
            Err(refusal) => refusal.clone(),
        };
        let image = context.shard.image();
        let find = |key: StrBytes| {
            let leader = internal
                .as_ref()
                .ok()
                .filter(|_| check(&key).is_ok())
                .and_then(|internal| image.partition(internal.partition_for(&image, &key)?)?.1.leader);
            let found =
                leader.and_then(|leader| Some((leader, image.brokers[&leader].listeners.get(&*context.listener)?)));
            let (code, message) = error_fields(&check(&key).and(found.ok_or_else(|| refusal.clone())));
            let answer = Coordinator::default().with_key(key).with_error_code(code).with_error_message(message);
            match found {
                Some((leader, address)) => {
                    answer.with_node_id(leader.0.into()).with_host(text(&address.host)).with_port(address.port.into())
                }
                None => answer.with_node_id(BrokerId(-1)).with_port(-1),
            }
        };
        if version >= BATCHED_FROM {
            return FindCoordinatorResponse::default()
                .with_coordinators(self.coordinator_keys.iter().cloned().map(find).collect());
        }
        let found = find(self.key.clone());
        FindCoordinatorResponse::default()
            .with_error_code(found.error_code)
            .with_error_message(found.error_message)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port)
    }
}

/// Gives what to say if a key then has no coordinator.
pub async fn create_internal_topic(context: &Context, name: &str) -> String {
    if context.shard.image().topic_named(name).is_none() {
        let new = vec![create_topics::with_defaults(context, name)];
        if let Some(Err(refusal)) = create_topics::create(context, new, false, CREATION_WAIT).await.pop() {
            return format!("cannot create {name}: {}", refusal.reason);
        }
    }
    format!("its partition of {name} has no leader")
}
