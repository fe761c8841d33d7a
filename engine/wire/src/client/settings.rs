//! The settings of topics, brokers and groups.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use kafka_protocol::protocol::StrBytes;

use super::ClientError;
use super::cluster::Cluster;
use crate::codec::{malformed, text};
use crate::{NodeId, Refusal};

const TIMEOUT: Duration = Duration::from_secs(6);
const DEFAULT_SOURCE: i8 = 5;

/// What settings belong to.
#[derive(Clone, Copy, Debug)]
pub enum Owner<'a> {
    Topic(&'a str),
    Broker(NodeId),
    EveryBroker,
    Group(&'a str),
}

impl Owner<'_> {
    /// Kafka's number for its kind, its name, and the source that its own settings have.
    fn resource(self) -> (i8, StrBytes, i8) {
        match self {
            Self::Topic(name) => (2, text(name), 1),
            Self::Broker(node) => (4, text(node.to_string()), 2),
            Self::EveryBroker => (4, text(""), 3),
            Self::Group(id) => (32, text(id), 8),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub value: String,
    pub is_default: bool,
    /// It was set for this very owner, and is not inherited.
    pub is_own: bool,
}

/// By name. Secret ones are left out.
pub type Settings = BTreeMap<String, Setting>;

impl Cluster {
    pub async fn settings(&self, owner: Owner<'_>) -> Result<Settings, ClientError> {
        let (kind, name, own_source) = owner.resource();
        let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(name);
        let request = DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)]);
        let mut answer = match owner {
            Owner::Broker(node) => self.ask_broker(node, TIMEOUT, &request).await?,
            _ => self.ask_any(TIMEOUT, |_| request.clone()).await?,
        };
        let result = answer.results.pop().ok_or_else(|| malformed("the answer left out the resource"))?;
        Refusal::check(result.error_code, || result.error_message.unwrap_or_default().to_string())?;
        let settings = result.configs.into_iter().filter_map(|found| {
            let (value, source) = (found.value.filter(|_| !found.is_sensitive)?.to_string(), found.config_source);
            Some((
                found.name.to_string(),
                Setting { value, is_default: source == DEFAULT_SOURCE, is_own: source == own_source },
            ))
        });
        Ok(settings.collect())
    }

    /// Sets each setting, or with `None` deletes it.
    pub async fn alter_settings(
        &self,
        owner: Owner<'_>,
        edits: &[(String, Option<String>)],
    ) -> Result<(), ClientError> {
        let edit = |(name, value): &(String, Option<String>)| {
            AlterableConfig::default()
                .with_name(text(name))
                .with_value(value.as_ref().map(text))
                .with_config_operation(value.is_none().into())
        };
        let (kind, name, _) = owner.resource();
        let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(name);
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource.with_configs(edits.iter().map(edit).collect())]);
        for result in self.ask_any(TIMEOUT, |_| request.clone()).await?.responses {
            Refusal::check(result.error_code, || result.error_message.unwrap_or_default().to_string())?;
        }
        Ok(())
    }
}
