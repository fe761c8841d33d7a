//! DeleteGroups.

use std::ops::RangeInclusive;

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};
use ringwake_controller::acl::Operation;

use super::ask;
use crate::api::{Api, Context, distinct, error_code};
use crate::groups::{Access, Group};

impl Api for DeleteGroupsRequest {
    const SERVED: RangeInclusive<i16> = 0..=3;

    async fn answer(self, context: &Context, _: i16) -> DeleteGroupsResponse {
        let mut results = vec![];
        for group_id in distinct(self.groups_names, Clone::clone) {
            let outcome = ask(context, &group_id, (Operation::Delete, Access::Write), Group::delete).await;
            results.push(DeletableGroupResult::default().with_group_id(group_id).with_error_code(error_code(&outcome)));
        }
        DeleteGroupsResponse::default().with_results(results)
    }
}
