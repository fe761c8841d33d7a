//! JoinGroup.

use std::ops::RangeInclusive;

use bytes::Bytes;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use ringwake_wire::{ErrorCode, Refusal};

use super::{ask_and_wait, check_named, client, identity};
use crate::api::{Api, Context};
use crate::groups::{Join, Terms};
use crate::internal::MAX_ID_BYTES;

const LEARNS_ID_FROM: i16 = 4;
const NULL_PROTOCOL_FROM: i16 = 7;
const SKIPS_ASSIGNMENT_FROM: i16 = 9;
const MAX_PROTOCOLS: usize = 64;
const MAX_METADATA_BYTES: usize = 4 << 20;
/// What a member's id has after its client's.
const ID_SUFFIX_BYTES: usize = 37;

impl Api for JoinGroupRequest {
    const SERVED: RangeInclusive<i16> = 0..=9;

    async fn answer(self, context: &Context, version: i16) -> JoinGroupResponse {
        join(&self, context, version).await.unwrap_or_else(|refusal| {
            let protocol = (version < NULL_PROTOCOL_FROM).then(Default::default);
            JoinGroupResponse::default()
                .with_error_code(refusal.code)
                .with_member_id(self.member_id)
                .with_protocol_name(protocol)
        })
    }
}

async fn join(request: &JoinGroupRequest, context: &Context, version: i16) -> Result<JoinGroupResponse, Refusal> {
    check_named(&request.group_id)?;
    let JoinGroupRequest { session_timeout_ms, protocols, protocol_type, .. } = request;
    let size = protocols.iter().map(|protocol| protocol.metadata.len()).sum();
    let mut names = protocols
        .iter()
        .map(|protocol| &protocol.name)
        .chain([protocol_type, &context.client_id])
        .chain(&request.group_instance_id);
    if !context.shard.config.groups.classic_session_ms.contains(session_timeout_ms) {
        return Err(ErrorCode::InvalidSessionTimeout.into());
    } else if protocols.len() > MAX_PROTOCOLS
        || size > MAX_METADATA_BYTES
        || request.member_id.len() > MAX_ID_BYTES
        || names.any(|name| name.len() + ID_SUFFIX_BYTES > MAX_ID_BYTES)
    {
        return Err(ErrorCode::InvalidRequest.into());
    }
    // Copied, so that the group does not keep the connection's buffer.
    let protocols =
        protocols.iter().map(|protocol| (protocol.name.to_string(), Bytes::copy_from_slice(&protocol.metadata)));
    let rebalance_timeout_ms = if version == 0 { *session_timeout_ms } else { request.rebalance_timeout_ms };
    let join = Join {
        who: identity(&request.member_id, &request.group_instance_id),
        client: client(context),
        protocol_type: protocol_type.to_string(),
        terms: Terms { session_timeout_ms: *session_timeout_ms, rebalance_timeout_ms, protocols: protocols.collect() },
        can_learn_id: version >= LEARNS_ID_FROM,
        can_skip_assignment: version >= SKIPS_ASSIGNMENT_FROM,
    };
    let mut answer =
        ask_and_wait(context, &request.group_id, size, |group, turn, waiter| group.join(turn, join, waiter)).await?;
    answer.protocol_name.take_if(|_| answer.error_code != 0 && version >= NULL_PROTOCOL_FROM);
    Ok(answer)
}
