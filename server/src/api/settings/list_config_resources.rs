//! ListConfigResources. Version 0 lists subscriptions to clients' metrics, of which there are none.

use std::ops::RangeInclusive;

use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};
use ringwake_controller::acl::Operation;
use ringwake_controller::settings::Resource;
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::text;

use super::{BROKER, GROUP, TOPIC};
use crate::api::{Api, Context};

const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;

impl Api for ListConfigResourcesRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, version: i16) -> ListConfigResourcesResponse {
        if let Err(refusal) = context.rights().check_cluster(Operation::DescribeConfigs) {
            return ListConfigResourcesResponse::default().with_error_code(refusal.code);
        }
        let (image, response) = (context.shard.image(), ListConfigResourcesResponse::default());
        if self.resource_types.iter().any(|kind| ![TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP].contains(kind))
        {
            return response.with_error_code(ErrorCode::UnsupportedVersion.code());
        }
        let groups = image
            .settings
            .keys()
            .filter_map(|resource| if let Resource::Group(id) = resource { Some(id.clone()) } else { None });
        let all: [(i8, Vec<String>); 3] = [
            (TOPIC, image.topic_ids.keys().cloned().collect()),
            (BROKER, image.brokers.keys().filter(|node| image.is_live(**node)).map(ToString::to_string).collect()),
            (GROUP, groups.collect()),
        ];
        let asked = all
            .into_iter()
            .filter(|(kind, _)| version > 0 && (self.resource_types.is_empty() || self.resource_types.contains(kind)));
        let resources = asked.flat_map(|(kind, names)| {
            names
                .into_iter()
                .map(move |name| ConfigResource::default().with_resource_type(kind).with_resource_name(text(name)))
        });
        response.with_config_resources(resources.collect())
    }
}
