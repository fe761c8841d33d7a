//! LeaveGroup.

use std::ops::RangeInclusive;

use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::ErrorCode;

use super::{ask, check_named, identity};
use crate::api::{Api, Context};
use crate::groups::Access;

const BATCHED_FROM: i16 = 3;

impl Api for LeaveGroupRequest {
    const SERVED: RangeInclusive<i16> = 0..=5;

    async fn answer(self, context: &Context, version: i16) -> LeaveGroupResponse {
        let leaving = match version {
            BATCHED_FROM.. => {
                self.members.iter().map(|member| identity(&member.member_id, &member.group_instance_id)).collect()
            }
            _ => vec![identity(&self.member_id, &None)],
        };
        let leave = async {
            check_named(&self.group_id)?;
            ask(context, &self.group_id, (Operation::Read, Access::Read), move |group, turn| {
                Ok(group.leave(turn, &leaving))
            })
            .await
        };
        let (response, code) = (LeaveGroupResponse::default(), |outcome: Result<(), ErrorCode>| {
            outcome.err().map_or(0, |error| error.code())
        });
        match leave.await {
            Err(refusal) => response.with_error_code(refusal.code),
            Ok(outcomes) if version < BATCHED_FROM => response.with_error_code(code(outcomes[0])),
            Ok(outcomes) => {
                let members = self.members.into_iter().zip(outcomes).map(|(member, outcome)| {
                    MemberResponse::default()
                        .with_member_id(member.member_id)
                        .with_group_instance_id(member.group_instance_id)
                        .with_error_code(code(outcome))
                });
                response.with_members(members.collect())
            }
        }
    }
}
