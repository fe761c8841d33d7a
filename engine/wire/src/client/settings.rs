//! The settings of topics and brokers.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};

use super::ClientError;
use super::cluster::{Cluster, METADATA_TIMEOUT};
use crate::codec::{malformed, text};
use crate::{NodeId, Refusal};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const DEFAULT_SOURCE: i8 = 5;

#[derive(Clone, Debug)]
pub struct Setting {
    pub value: String,
    pub is_default: bool,
}

/// By name. Secret ones are left out.
pub type Settings = BTreeMap<String, Setting>;

fn request(kind: i8, name: &str) -> DescribeConfigsRequest {
    let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)])
}

fn settings_in(answer: DescribeConfigsResponse) -> Result<Settings, ClientError> {
    let result = answer.results.into_iter().next().ok_or_else(|| malformed("the answer left out the resource"))?;
    Refusal::check(result.error_code, || result.error_message.unwrap_or_default().to_string())?;
    let settings = result.configs.into_iter().filter_map(|found| {
        let (value, is_default) =
            (found.value.filter(|_| !found.is_sensitive)?.to_string(), found.config_source == DEFAULT_SOURCE);
        Some((found.name.to_string(), Setting { value, is_default }))
    });
    Ok(settings.collect())
}

impl Cluster {
    pub async fn topic_settings(&self, topic: &str) -> Result<Settings, ClientError> {
        settings_in(self.ask_any(METADATA_TIMEOUT * 10, |_| request(TOPIC, topic)).await?)
    }

    pub async fn broker_settings(&self, broker: NodeId) -> Result<Settings, ClientError> {
        settings_in(
            self.ask(self.address(broker)?, METADATA_TIMEOUT * 10, |_| request(BROKER, &broker.to_string())).await?,
        )
    }
}
