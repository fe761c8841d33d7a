//! Describing and changing settings.

mod alter_configs;
mod describe_configs;
mod list_config_resources;

use crate::internal::MAX_ID_BYTES;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_controller::decide::check_topic_name;
use ringwake_controller::settings::Resource;
use ringwake_wire::{ErrorCode, NodeId, Refusal};

pub use describe_configs::of_topic;

use super::Context;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;

/// The resource, if the client may do this to it.
fn resource(context: &Context, operation: Operation, kind: i8, name: &str) -> Result<Resource, Refusal> {
    match kind {
        TOPIC => context.rights().check(operation, Kind::Topic, name)?,
        GROUP => context.rights().check(operation, Kind::Group, name)?,
        _ => context.rights().check_cluster(operation)?,
    }
    let refuse = |reason: &str| Refusal::new(ErrorCode::InvalidRequest, reason);
    match (kind, name) {
        (TOPIC, _) => check_topic_name(name).map(|()| Resource::Topic(name.into())),
        (BROKER, "") => Ok(Resource::Broker(None)),
        (BROKER, _) => {
            name.parse().map(|id| Resource::Broker(Some(NodeId(id)))).map_err(|_| refuse("a broker is named by its id"))
        }
        (GROUP, _) if (1..=MAX_ID_BYTES).contains(&name.len()) => Ok(Resource::Group(name.into())),
        (GROUP, _) => Err(refuse("that cannot be a group's id")),
        _ => Err(refuse("only topics, brokers and groups have settings")),
    }
}
