//! Heartbeat, of the classic protocol.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::ErrorCode;

use super::{ask, check_named, identity};
use crate::api::{Api, Context, error_code};
use crate::groups::Access;

impl Api for HeartbeatRequest {
    const SERVED: RangeInclusive<i16> = 0..=4;

    async fn answer(self, context: &Context, _: i16) -> HeartbeatResponse {
        let (who, generation) = (identity(&self.member_id, &self.group_instance_id), self.generation_id);
        let beat = async {
            check_named(&self.group_id)?;
            ask(context, &self.group_id, (Operation::Read, Access::Liveness), move |group, turn| {
                group.classic_heartbeat(turn, &who, generation)
            })
            .await
        };
        // Some clients leave their group on this error, and no session runs until the groups are read.
        let code = Some(error_code(&beat.await)).filter(|code| *code != ErrorCode::CoordinatorLoadInProgress.code());
        HeartbeatResponse::default().with_error_code(code.unwrap_or(0))
    }
}
