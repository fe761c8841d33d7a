//! DescribeGroups, for groups of the classic protocol.

use std::ops::RangeInclusive;

use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse};
use ringwake_controller::acl::{Kind, Operation};
use ringwake_wire::codec::text;
use ringwake_wire::{ErrorCode, Refusal};

use super::ask;
use crate::api::{Api, Context, distinct, error_fields};
use crate::groups::{Access, Group, Members, not_found};

const NOT_FOUND_FROM: i16 = 6;

impl Api for DescribeGroupsRequest {
    const SERVED: RangeInclusive<i16> = 0..=6;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, version: i16) -> DescribeGroupsResponse {
        let (rights, mut groups) = (context.rights(), vec![]);
        for group_id in distinct(self.groups, Clone::clone) {
            let operations = rights.operations(self.include_authorized_operations, Kind::Group, &group_id);
            let outcome =
                ask(context, &group_id, (Operation::Describe, Access::Read), |group, _| describe(group)).await;
            let (code, message) = error_fields(&outcome);
            let (is_missing, failed) = (code == ErrorCode::GroupIdNotFound.code(), DescribedGroup::default());
            let described = match outcome {
                Ok(described) => described.with_authorized_operations(operations),
                Err(_) if !is_missing => failed.with_error_code(code),
                Err(_) if version < NOT_FOUND_FROM => {
                    failed.with_group_state("Dead".into()).with_authorized_operations(operations)
                }
                Err(_) => failed.with_group_state("Dead".into()).with_error_code(code).with_error_message(message),
            };
            groups.push(described.with_group_id(group_id));
        }
        DescribeGroupsResponse::default().with_groups(groups)
    }
}

/// What members said is shown only once the group has settled on a protocol.
fn describe(group: &Group) -> Result<DescribedGroup, Refusal> {
    let Members::Classic(group) = &group.members else {
        return Err(not_found("there is no such group of the classic protocol"));
    };
    let protocol = group.protocol.as_deref().filter(|_| group.is_settled());
    let members = group.members.iter().map(|(id, member)| {
        DescribedGroupMember::default()
            .with_member_id(text(id))
            .with_group_instance_id(member.instance_id.as_ref().map(text))
            .with_client_id(text(&member.client.id))
            .with_client_host(text(&member.client.host))
            .with_member_metadata(
                protocol.and_then(|protocol| member.terms.metadata(protocol)).cloned().unwrap_or_default(),
            )
            .with_member_assignment(member.assignment.clone())
    });
    Ok(DescribedGroup::default()
        .with_group_state(group.state().into())
        .with_protocol_type(text(group.protocol_type.as_deref().unwrap_or_default()))
        .with_protocol_data(text(protocol.unwrap_or_default()))
        .with_members(members.collect()))
}
