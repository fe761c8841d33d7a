//! SyncGroup.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};
use ringwake_wire::ErrorCode;

use super::{ask_and_wait, identity};
use crate::api::{Api, Context};

/// Of all members' shares together.
const MAX_ASSIGNMENT_BYTES: usize = 32 << 20;

impl Api for SyncGroupRequest {
    const SERVED: RangeInclusive<i16> = 0..=5;

    async fn answer(self, context: &Context, _: i16) -> SyncGroupResponse {
        let (group_id, who) = (self.group_id.clone(), identity(&self.member_id, &self.group_instance_id));
        let size = self.assignments.iter().map(|share| share.assignment.len()).sum();
        let outcome = match size > MAX_ASSIGNMENT_BYTES {
            true => Err(ErrorCode::InvalidRequest.into()),
            false => {
                ask_and_wait(context, &group_id, size, move |group, turn, waiter| group.sync(turn, &who, &self, waiter))
                    .await
            }
        };
        outcome.unwrap_or_else(|refusal| SyncGroupResponse::default().with_error_code(refusal.code))
    }
}
