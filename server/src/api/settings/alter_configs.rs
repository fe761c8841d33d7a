//! AlterConfigs, which replaces all of a resource's settings, and IncrementalAlterConfigs, which edits them.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse,
    alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;
use ringwake_controller::acl::Operation;
use ringwake_controller::decide::{Alteration, Edit};
use ringwake_controller::protocol::AlterSettings;
use ringwake_controller::settings::{GROUP_HEARTBEAT_INTERVAL, GROUP_SESSION_TIMEOUT, Resource, invalid};
use ringwake_wire::{ErrorCode, Refusal};

use super::TOPIC;
use super::resource;
use crate::api::{Api, Context, admin_timeout, error_fields, merge, parse_each};
use crate::config::is_kafka_key;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;
/// Kafka's thread pools, the buffers of its cleaner, and Kerberos. Such settings are kept, and have nothing to act on.
const WITHOUT_EFFECT: [&str; 8] = [
    "background.threads",
    "log.cleaner.io.buffer.",
    "log.cleaner.threads",
    "num.io.threads",
    "num.network.threads",
    "num.recovery.threads.per.data.dir",
    "num.replica.fetchers",
    "sasl.kerberos.",
];

type Named = (i8, StrBytes);
/// A setting's name, the operation and the value.
type Given = (StrBytes, i8, Option<StrBytes>);

impl Api for AlterConfigsRequest {
    const SERVED: RangeInclusive<i16> = 0..=2;

    async fn answer(self, context: &Context, _: i16) -> AlterConfigsResponse {
        let resources = self.resources.into_iter().map(|resource| {
            let given = resource.configs.into_iter().map(|setting| (setting.name, SET, setting.value));
            ((resource.resource_type, resource.resource_name), given.collect())
        });
        let results =
            alter(context, resources, true, self.validate_only).await.map(|((kind, name), (code, message))| {
                let result = alter_configs_response::AlterConfigsResourceResponse::default();
                result
                    .with_resource_type(kind)
                    .with_resource_name(name)
                    .with_error_code(code)
                    .with_error_message(message)
            });
        AlterConfigsResponse::default().with_responses(results.collect())
    }
}

impl Api for IncrementalAlterConfigsRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;

    async fn answer(self, context: &Context, _: i16) -> IncrementalAlterConfigsResponse {
        let resources = self.resources.into_iter().map(|resource| {
            let given =
                resource.configs.into_iter().map(|setting| (setting.name, setting.config_operation, setting.value));
            ((resource.resource_type, resource.resource_name), given.collect())
        });
        let results =
            alter(context, resources, false, self.validate_only).await.map(|((kind, name), (code, message))| {
                let result = incremental_alter_configs_response::AlterConfigsResourceResponse::default();
                result
                    .with_resource_type(kind)
                    .with_resource_name(name)
                    .with_error_code(code)
                    .with_error_message(message)
            });
        IncrementalAlterConfigsResponse::default().with_responses(results.collect())
    }
}

async fn alter(
    context: &Context,
    resources: impl Iterator<Item = (Named, Vec<Given>)>,
    replaces_all: bool,
    validate_only: bool,
) -> impl Iterator<Item = (Named, (i16, Option<StrBytes>))> {
    let parse = |((kind, name), given): (Named, Vec<Given>)| {
        if kind == TOPIC && name.is_empty() {
            return Err(Refusal::new(ErrorCode::InvalidRequest, "topics have no default resource"));
        }
        let resource = resource(context, Operation::AlterConfigs, kind, &name)?;
        if matches!(resource, Resource::Broker(Some(node)) if !context.shard.image().brokers.contains_key(&node)) {
            return Err(Refusal::new(ErrorCode::InvalidRequest, "there is no such broker"));
        }
        let edits = parse_each(given, |(name, ..)| name.to_string(), |given| parse_edit(context, &resource, given));
        let edits = edits.into_iter().map(|(name, edit)| Ok((name, edit?))).collect::<Result<_, Refusal>>()?;
        Ok(Alteration { resource, replaces_all, edits })
    };
    let parsed = parse_each(resources, |(named, _)| named.clone(), parse);
    let request = AlterSettings { alterations: parsed.values().flatten().cloned().collect(), validate_only };
    let outcomes = context.decide(&request, request.alterations.len(), admin_timeout(0)).await;
    merge(parsed, outcomes).map(|(named, outcome)| (named, error_fields(&outcome)))
}

/// Checks what the controller cannot, since it depends on a broker's own settings.
fn parse_edit(context: &Context, resource: &Resource, (name, operation, value): Given) -> Result<Edit, Refusal> {
    let refuse = |cause: &str| Err(Refusal::new(ErrorCode::InvalidRequest, format!("{name}: {cause}")));
    let edit = match (operation, value.as_deref()) {
        (DELETE, _) => return Ok(Edit::Delete),
        (_, None) => return refuse("it needs a value"),
        (SET, Some(value)) => Edit::Set(value.into()),
        (APPEND, Some(value)) => Edit::Append(value.into()),
        (SUBTRACT, Some(value)) => Edit::Subtract(value.into()),
        _ => return refuse("there is no such operation"),
    };
    let (config, number) = (&context.shard.config, value.as_ref().and_then(|value| value.trim().parse().ok()));
    let allowed = match (resource, name.as_str()) {
        (Resource::Group(_), GROUP_SESSION_TIMEOUT) => &config.groups.session.allowed_ms,
        (Resource::Group(_), GROUP_HEARTBEAT_INTERVAL) => &config.groups.heartbeat.allowed_ms,
        (Resource::Broker(_), name) if resource.setting(name).is_none() => {
            return match is_kafka_key(name) {
                true if WITHOUT_EFFECT.iter().any(|start| name.starts_with(start)) => Ok(edit),
                _ if config.known.contains_key(name) => refuse("it can be changed only in the broker's file"),
                true => refuse("Ringwake does not have this setting"),
                false => Err(invalid(name, "there is no such setting")),
            };
        }
        (Resource::Broker(_), name) => {
            let checked = resource.setting(name).zip(value).map(|(setting, value)| setting.kind.check(&value));
            return if let Some(Err(cause)) = checked { refuse(&cause) } else { Ok(edit) };
        }
        _ => return Ok(edit),
    };
    match number.is_some_and(|number| allowed.contains(&number)) {
        true => Ok(edit),
        false => Err(invalid(&name, format!("this broker allows {} to {}", allowed.start(), allowed.end()))),
    }
}
