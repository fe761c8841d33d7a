//! DescribeConfigs. A broker describes the settings that it reads, and none that it ignores.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult as Described, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use ringwake_controller::acl::Operation;
use ringwake_controller::settings::{
    CORDONED, GROUP_SETTINGS, Kind, MIN_ISR, Resource, Setting, Settings, TOPIC_SETTINGS,
};
use ringwake_controller::{Image, Topic};
use ringwake_wire::codec::text;
use ringwake_wire::{ErrorCode, Refusal};

use super::resource;
use crate::Config;
use crate::api::{Api, Context, distinct, error_fields};
use crate::config::is_secret;
use crate::policy::{Layer, Source, broker_layers, topic_layers};

impl Api for DescribeConfigsRequest {
    const SERVED: RangeInclusive<i16> = 1..=4;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeConfigsResponse {
        let results =
            distinct(self.resources, |wanted| (wanted.resource_type, wanted.resource_name.clone())).map(|wanted| {
                let outcome =
                    resource(context, Operation::DescribeConfigs, wanted.resource_type, &wanted.resource_name)
                        .and_then(|resource| describe(context, &resource));
                let ((code, message), mut described) = (error_fields(&outcome), outcome.unwrap_or_default());
                let keys: BTreeSet<_> = wanted.configuration_keys.into_iter().flatten().collect();
                described.retain(|setting| keys.is_empty() || keys.contains(&setting.name));
                described.iter_mut().filter(|_| !self.include_synonyms).for_each(|setting| setting.synonyms = vec![]);
                DescribeConfigsResult::default()
                    .with_error_code(code)
                    .with_error_message(message)
                    .with_resource_type(wanted.resource_type)
                    .with_resource_name(wanted.resource_name)
                    .with_configs(described)
            });
        DescribeConfigsResponse::default().with_results(results.collect())
    }
}

fn described(name: &str, kind: Kind, layers: Vec<Layer>) -> Described {
    let type_number = match kind {
        Kind::Flag | Kind::Off => 1,
        Kind::Word(_) => 2,
        Kind::Int(..) => 3,
        Kind::Long(_) => 5,
        Kind::Ratio => 6,
        Kind::List(_) | Kind::Replicas => 7,
    };
    let synonym = |layer: Layer| {
        DescribeConfigsSynonym::default()
            .with_name(text(layer.name))
            .with_value(Some(text(layer.value)))
            .with_source(layer.source as i8)
    };
    let synonyms: Vec<_> = layers.into_iter().map(synonym).collect();
    Described::default()
        .with_name(text(name))
        .with_value(synonyms.first().and_then(|first| first.value.clone()))
        .with_config_source(synonyms.first().map_or(Source::Default as i8, |first| first.source))
        .with_config_type(type_number)
        .with_documentation(None)
        .with_synonyms(synonyms)
}

/// `replicas` is what the default of `min.insync.replicas` is a majority of.
fn layers(image: &Image, config: &Config, own: &Settings, setting: &Setting, replicas: usize) -> Vec<Layer> {
    let mut layers = topic_layers(image, config, own, setting);
    if let Some(default) = layers.last_mut().filter(|_| setting.name == MIN_ISR) {
        default.value = (replicas / 2 + 1).to_string();
    }
    layers
}

pub fn of_topic(context: &Context, topic: &Topic) -> impl Iterator<Item = Described> {
    let (image, config, replicas) =
        (context.shard.image(), &context.shard.config, topic.partitions[0].replication_factor());
    TOPIC_SETTINGS.iter().map(move |setting| {
        described(setting.name, setting.kind, layers(&image, config, &topic.settings, setting, replicas))
    })
}

fn describe(context: &Context, resource: &Resource) -> Result<Vec<Described>, Refusal> {
    let (image, config) = (context.shard.image(), &context.shard.config);
    let layer = |source, name: &str, value: &String| Layer { source, name: name.into(), value: value.clone() };
    let from_file = |name: &str| {
        let values =
            config.known.get(name).map(|known| [(Source::File, &known.given), (Source::Default, &known.default)]);
        Vec::from_iter(
            values.into_iter().flatten().filter_map(|(source, value)| Some(layer(source, name, value.as_ref()?))),
        )
    };
    let (own, kind_of) =
        (image.settings_of(resource)?, |name| resource.setting(name).map_or(Kind::Word(&[]), |setting| setting.kind));
    Ok(match resource {
        Resource::Topic(name) => {
            of_topic(context, image.topic_named(name).ok_or(ErrorCode::UnknownTopicOrPartition)?).collect()
        }
        Resource::Group(_) => Vec::from_iter(GROUP_SETTINGS.iter().map(|setting| {
            let own = own.get(setting.name).map(|value| layer(Source::Group, setting.name, value));
            described(
                setting.name,
                setting.kind,
                own.into_iter().chain(from_file(setting.broker_name.unwrap_or_default())).collect(),
            )
        })),
        Resource::Broker(None) => own
            .iter()
            .map(|(name, value)| described(name, kind_of(name), vec![layer(Source::EveryBroker, name, value)]))
            .collect(),
        Resource::Broker(Some(node)) if *node != config.node => {
            return Err(Refusal::new(
                ErrorCode::InvalidRequest,
                format!("this is broker {}; ask broker {node}", config.node),
            ));
        }
        Resource::Broker(Some(_)) => {
            let names = own.keys().chain(image.settings_of(&Resource::Broker(None))?.keys()).map(String::as_str);
            let describe = |name| match (resource.setting(name), config.known.get(name)) {
                (Some(setting), _) => {
                    let replicas = config.replication_factor.unwrap_or(image.brokers.len().min(3));
                    described(name, setting.kind, layers(&image, config, &Settings::new(), setting, replicas))
                }
                (None, Some(known)) => {
                    described(name, known.kind, from_file(name)).with_read_only(true).with_is_sensitive(is_secret(name))
                }
                (None, None) => described(name, kind_of(name), broker_layers(&image, config, name)),
            };
            names
                .chain(config.known.keys().copied())
                .chain([CORDONED])
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(describe)
                .collect()
        }
    })
}
