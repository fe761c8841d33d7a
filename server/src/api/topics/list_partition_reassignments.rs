//! ListPartitionReassignments, which tools ask when they describe a topic. Replicas never move, so there are none.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse};

use crate::api::{Api, Context};

impl Api for ListPartitionReassignmentsRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;

    async fn answer(self, _: &Context, _: i16) -> ListPartitionReassignmentsResponse {
        ListPartitionReassignmentsResponse::default().with_error_message(None)
    }
}
