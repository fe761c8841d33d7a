//! ListGroups: those that this broker coordinates.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::rc::Rc;

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{ListGroupsRequest, ListGroupsResponse};
use kafka_protocol::protocol::StrBytes;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_wire::codec::text;

use crate::api::routing::on_every_shard;
use crate::api::{Api, Context};
use crate::groups::Group;
use crate::shard::Shard;

impl Api for ListGroupsRequest {
    const SERVED: RangeInclusive<i16> = 0..=5;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> ListGroupsResponse {
        let lists = on_every_shard(context, |shard: Rc<Shard>| async move { shard.list_groups(describe).await }).await;
        let lowered =
            |filter: &[StrBytes]| filter.iter().map(|word| word.trim().to_lowercase()).collect::<BTreeSet<_>>();
        let passes = |filter: &BTreeSet<String>, word: &str| filter.is_empty() || filter.contains(&word.to_lowercase());
        let (states, types) = (lowered(&self.states_filter), lowered(&self.types_filter));
        let rights = context.rights();
        let sees_all = rights.check_cluster(Operation::Describe).is_ok();
        match lists.into_iter().collect::<Result<Vec<_>, _>>() {
            Err(refusal) => ListGroupsResponse::default().with_error_code(refusal.code),
            Ok(lists) => {
                let chosen = lists
                    .into_iter()
                    .flatten()
                    .filter(|group| sees_all || rights.may(Operation::Describe, Kind::Group, &group.group_id))
                    .filter(|group| passes(&states, &group.group_state) && passes(&types, &group.group_type));
                ListGroupsResponse::default().with_groups(chosen.collect())
            }
        }
    }
}

fn describe(id: &str, group: &Group) -> Option<ListedGroup> {
    let (group_type, protocol_type, state) = group.summary()?;
    let listed = ListedGroup::default().with_group_id(text(id).into()).with_protocol_type(text(protocol_type));
    Some(listed.with_group_state(state.into()).with_group_type(group_type.into()))
}
