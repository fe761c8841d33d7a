//! AlterClientQuotas and DescribeClientQuotas.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kafka_protocol::messages::alter_client_quotas_request::{EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest, DescribeClientQuotasResponse,
    alter_client_quotas_response as altered, describe_client_quotas_response as described,
};
use ringwake_controller::acl::Operation;
use ringwake_controller::decide::AccessChange;
use ringwake_controller::protocol::ChangeAccess;
use ringwake_controller::quota::{Direction, Entity, Who};
use ringwake_wire::Refusal;
use ringwake_wire::codec::text;

use super::{check_name, invalid};
use crate::api::{Api, Context, admin_timeout, error_fields, merge, parse_each};

const USER: &str = "user";
const CLIENT: &str = "client-id";
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const ANY: i8 = 2;

fn parse_rate(given: &OpData) -> Result<(Direction, Option<u64>), Refusal> {
    let direction = given
        .key
        .parse()
        .map_err(|_| invalid(format!("the quotas are {} and {}", Direction::Produce, Direction::Fetch)))?;
    match given.value {
        _ if given.remove => Ok((direction, None)),
        rate if rate >= 1.0 && rate <= i64::MAX as f64 && rate.fract() == 0.0 => Ok((direction, Some(rate as u64))),
        _ => Err(invalid("a quota is a whole number of bytes a second, from 1")),
    }
}

fn parse(entry: &EntryData) -> Result<AccessChange, Refusal> {
    let mut entity = Entity::default();
    for part in &entry.entity {
        let who = part.entity_name.as_ref().map_or(Ok(Who::Each), |name| check_name(name, "a name").map(Who::Named))?;
        match (part.entity_type.as_str(), &entity) {
            (USER, Entity { user: Who::All, .. }) => entity.user = who,
            (CLIENT, Entity { client: Who::All, .. }) => entity.client = who,
            _ => return Err(invalid("a quota is for a user, a client-id, or one of each")),
        }
    }
    (entity != Entity::default()).then_some(()).ok_or(invalid("a quota needs a user or a client-id"))?;
    let rates = parse_each(&entry.ops, |given| &given.key, parse_rate);
    Ok(AccessChange::Quotas(entity, rates.into_values().collect::<Result<_, _>>()?))
}

impl Api for AlterClientQuotasRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;

    async fn answer(self, context: &Context, _: i16) -> AlterClientQuotasResponse {
        let allowed = context.rights().check_cluster(Operation::AlterConfigs);
        let entity = |entry: &&EntryData| {
            BTreeMap::from_iter(entry.entity.iter().map(|part| (part.entity_type.clone(), part.entity_name.clone())))
        };
        let parsed = parse_each(&self.entries, entity, |entry| allowed.clone().and_then(|()| parse(entry)));
        let request =
            ChangeAccess { changes: parsed.values().flatten().cloned().collect(), validate_only: self.validate_only };
        let outcomes = context.decide(&request, request.changes.len(), admin_timeout(0)).await;
        let entries = merge(parsed, outcomes).map(|(entity, outcome)| {
            let (code, message) = error_fields(&outcome);
            let parts = entity
                .into_iter()
                .map(|(kind, name)| altered::EntityData::default().with_entity_type(kind).with_entity_name(name));
            altered::EntryData::default().with_error_code(code).with_error_message(message).with_entity(parts.collect())
        });
        AlterClientQuotasResponse::default().with_entries(entries.collect())
    }
}

fn check_filter(components: &[ComponentData]) -> Result<(), Refusal> {
    let check =
        |component: &ComponentData| match (component.entity_type.as_str(), component.match_type, &component._match) {
            (USER | CLIENT | "ip", EXACT, Some(_)) | (USER | CLIENT | "ip", DEFAULT | ANY, None) => Ok(()),
            _ => Err(invalid("a filter names a user or a client-id, or asks for the default or for any")),
        };
    parse_each(components, |component| &component.entity_type, check).into_values().collect()
}

impl Api for DescribeClientQuotasRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeClientQuotasResponse {
        let allowed =
            context.rights().check_cluster(Operation::DescribeConfigs).and_then(|()| check_filter(&self.components));
        let (image, (code, message)) = (context.shard.image(), error_fields(&allowed));
        let fits = |kind: &str, who: &Who| match (
            self.components.iter().find(|component| *component.entity_type == *kind),
            who,
        ) {
            (None, _) => !self.strict || *who == Who::All,
            (Some(_), Who::All) => false,
            (Some(wanted), Who::Each) => wanted.match_type != EXACT,
            (Some(wanted), Who::Named(name)) => wanted.match_type == ANY || wanted._match.as_deref() == Some(name),
        };
        let is_wanted = |entity: &Entity| {
            allowed.is_ok() && fits(USER, &entity.user) && fits(CLIENT, &entity.client) && fits("ip", &Who::All)
        };
        let found: Vec<_> = image.quotas.iter().filter(|((entity, _), _)| is_wanted(entity)).collect();
        let entries = found.chunk_by(|((one, _), _), ((other, _), _)| one == other).map(|rates| {
            let Entity { user, client } = &rates[0].0.0;
            let parts =
                [(USER, user), (CLIENT, client)].into_iter().filter(|(_, who)| **who != Who::All).map(|(kind, who)| {
                    let name = if let Who::Named(name) = who { Some(text(name)) } else { None };
                    described::EntityData::default().with_entity_type(kind.into()).with_entity_name(name)
                });
            let values = rates.iter().map(|((_, direction), rate)| {
                described::ValueData::default().with_key(text(direction.to_string())).with_value(**rate as f64)
            });
            described::EntryData::default().with_entity(parts.collect()).with_values(values.collect())
        });
        DescribeClientQuotasResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_entries((code == 0).then(|| entries.collect()))
    }
}
