//! FindCoordinator. There are no groups or transactions, so there is never a coordinator.

use std::ops::RangeInclusive;

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;
use ringwake_wire::ErrorCode;

use super::{Api, Context};

const BATCHED_FROM: i16 = 4;
const REASON: StrBytes = StrBytes::from_static_str("Ringwake has no consumer groups or transactions");

impl Api for FindCoordinatorRequest {
    const SERVED: RangeInclusive<i16> = 0..=6;

    async fn answer(self, _: &Context, version: i16) -> FindCoordinatorResponse {
        let (response, code) = (FindCoordinatorResponse::default(), ErrorCode::CoordinatorNotAvailable.code());
        if version < BATCHED_FROM {
            return response
                .with_error_code(code)
                .with_error_message(Some(REASON))
                .with_node_id(BrokerId(-1))
                .with_port(-1);
        }
        let none = Coordinator::default()
            .with_error_code(code)
            .with_error_message(Some(REASON))
            .with_node_id(BrokerId(-1))
            .with_port(-1);
        response.with_coordinators(self.coordinator_keys.into_iter().map(|key| none.clone().with_key(key)).collect())
    }
}
