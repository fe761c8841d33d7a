//! Consumer groups. Each request goes to the shard that coordinates its group.

mod consumer_group_describe;
mod consumer_group_heartbeat;
mod delete_groups;
mod describe_groups;
mod find_coordinator;
mod heartbeat;
mod join_group;
mod leave_group;
mod list_groups;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod sync_group;
mod txn_offset_commit;

use kafka_protocol::protocol::StrBytes;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_runtime::sleep;
use ringwake_runtime::sync::race;
use ringwake_wire::{ErrorCode, Refusal};
use std::sync::Arc;

pub use find_coordinator::create_internal_topic;

use super::Context;
use super::routing::at_coordinator;
use crate::connection::PATIENCE;
use crate::groups::{Access, Client, Group, Identity, Turn, Waiter};
use crate::internal::{Internal, MAX_ID_BYTES};

/// What a waiting request may keep while others wait for memory.
const SMALL_REQUEST_BYTES: usize = 16 << 10;

fn identity(member_id: &StrBytes, instance_id: &Option<StrBytes>) -> Identity {
    Identity { member_id: member_id.to_string(), instance_id: instance_id.as_ref().map(ToString::to_string) }
}

fn client(context: &Context) -> Client {
    Client { id: context.client_id.to_string(), host: format!("/{}", context.caller.host) }
}

/// Only offsets can be kept under an empty id.
fn check_named(group_id: &str) -> Result<(), Refusal> {
    if group_id.is_empty() {
        Err(Refusal::new(ErrorCode::InvalidGroupId, "a group's id cannot be empty"))
    } else {
        Ok(())
    }
}

async fn ask<R: Send + 'static>(
    context: &Context,
    group_id: &str,
    (operation, access): (Operation, Access),
    request: impl FnOnce(&mut Group, &mut Turn<'_>) -> Result<R, Refusal> + Send + 'static,
) -> Result<R, Refusal> {
    send(context, group_id, (operation, access), |group, turn, waiter| {
        request(group, turn).map(|answer| waiter.answer(answer))
    })
    .await
}

/// For a request of `size` bytes that waits for other members. It is told to come again if it holds memory that
/// others need, and the member then keeps its place.
async fn ask_and_wait<R: Send + 'static>(
    context: &Context,
    group_id: &str,
    size: usize,
    request: impl FnOnce(&mut Group, &mut Turn<'_>, Waiter<R>) -> Result<(), Refusal> + Send + 'static,
) -> Result<R, Refusal> {
    check_named(group_id)?;
    let give_way = async {
        sleep(PATIENCE).await;
        while !context.client.is_closing.get() && (size <= SMALL_REQUEST_BYTES || !context.must_not_wait()) {
            sleep(PATIENCE).await;
        }
        Err(ErrorCode::CoordinatorNotAvailable.into())
    };
    race(send(context, group_id, (Operation::Read, Access::Write), request), give_way).await
}

async fn send<R: Send + 'static>(
    context: &Context,
    group_id: &str,
    (operation, access): (Operation, Access),
    request: impl FnOnce(&mut Group, &mut Turn<'_>, Waiter<R>) -> Result<(), Refusal> + Send + 'static,
) -> Result<R, Refusal> {
    let rights = context.rights();
    rights.check(operation, Kind::Group, group_id)?;
    let request = move |group: &mut Group, turn: &mut Turn<'_>, waiter| {
        turn.rights = Some(rights);
        request(group, turn, waiter)
    };
    if group_id.len() > MAX_ID_BYTES {
        return Err(Refusal::new(ErrorCode::InvalidGroupId, format!("a group's id may have {MAX_ID_BYTES} bytes")));
    }
    let group_id: Arc<str> = group_id.into();
    at_coordinator(context, Internal::Groups, &group_id.clone(), async move |shard, id| {
        shard.serve_group(id, &group_id, access, request).await
    })
    .await
}
