//! Metadata, which also creates a topic on first use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse};
use ringwake_controller::acl::{CLUSTER, Kind, Operation};
use ringwake_controller::decide::check_topic_name;
use ringwake_controller::{Image, Partition, Topic};
use ringwake_wire::codec::{id_text, text, topic_name};
use ringwake_wire::{ErrorCode, NodeId};

use super::create_topics;
use crate::api::routing::{named_controller, reachable_brokers};
use crate::api::{Api, Context};
use crate::internal::Internal;

/// The answer waits this long for a topic that it creates, and otherwise tells the client to ask again.
const CREATION_WAIT: Duration = Duration::from_secs(1);
const SMALL_ANSWER_PARTITIONS: usize = 100;

impl Api for MetadataRequest {
    const SERVED: RangeInclusive<i16> = 0..=13;

    async fn answer(self, context: &Context, version: i16) -> MetadataResponse {
        let wanted = self.topics.filter(|topics| version > 0 || !topics.is_empty()).map(|topics| {
            let by_name_or_id = topics.into_iter().map(|topic| match topic.topic_id.is_nil() {
                true => (topic.name.unwrap_or_default(), None),
                false => (Default::default(), Some(topic.topic_id)),
            });
            by_name_or_id.collect::<BTreeSet<_>>()
        });
        let (mut refusals, rights) = (BTreeMap::new(), context.rights());
        if self.allow_auto_topic_creation && context.shard.config.auto_create_topics {
            let image = context.shard.image();
            let missing = wanted
                .iter()
                .flatten()
                .filter(|(name, id)| id.is_none() && image.topic_named(name).is_none() && rights.may_see(name));
            let (missing, barred): (Vec<_>, Vec<_>) = missing.partition(|(name, _)| rights.check_create(name).is_ok());
            refusals
                .extend(barred.into_iter().map(|(name, _)| (name.to_string(), ErrorCode::TopicAuthorizationFailed)));
            let new = missing
                .into_iter()
                .filter(|(name, _)| check_topic_name(name).is_ok())
                .map(|(name, _)| create_topics::with_defaults(context, name));
            let new: Vec<_> = new.collect();
            let outcomes = create_topics::create(context, new.clone(), false, CREATION_WAIT).await;
            refusals.extend(
                new.into_iter().zip(outcomes).filter_map(|(new, outcome)| Some((new.name, outcome.err()?.kind()))),
            );
        }
        // A few bytes of request can ask for a large answer, which must then wait for memory like a fetch.
        let image = context.shard.image();
        let partitions: usize = match &wanted {
            None => image.topics.values().map(|topic| topic.partitions.len()).sum(),
            Some(wanted) => wanted
                .iter()
                .flat_map(|(name, id)| rights.topic(Operation::Describe, &image, name, *id))
                .map(|topic| topic.partitions.len())
                .sum(),
        };
        if partitions > SMALL_ANSWER_PARTITIONS {
            context.shard.budgets.responses.wait_for_room().await;
        }
        let operations =
            |topic: &Topic| rights.operations(self.include_topic_authorized_operations, Kind::Topic, &topic.name);
        let found =
            |topic: &Topic| describe(context, &image, topic).with_topic_authorized_operations(operations(topic));
        let topics = match wanted {
            None => image
                .topic_ids
                .iter()
                .filter(|(name, _)| rights.may_see(name))
                .map(|(_, id)| found(&image.topics[id]))
                .collect(),
            Some(wanted) => Vec::from_iter(wanted.into_iter().map(|(name, id)| {
                let error = match (rights.topic(Operation::Describe, &image, &name, id), refusals.get(name.as_str())) {
                    (Ok(topic), _) => return found(topic),
                    _ if id.is_none() && check_topic_name(&name).is_err() => ErrorCode::InvalidTopicException,
                    (_, Some(ErrorCode::RequestTimedOut | ErrorCode::TopicAlreadyExists)) => {
                        ErrorCode::LeaderNotAvailable
                    }
                    (_, Some(&error)) | (Err(error), None) => error,
                };
                let name = Some(name).filter(|_| id.is_none() || version < 12);
                MetadataResponseTopic::default()
                    .with_error_code(error.code())
                    .with_name(name)
                    .with_topic_id(id.unwrap_or_default())
            })),
        };
        let brokers = reachable_brokers(context, &image).filter(|(_, broker, _)| !broker.fenced).map(
            |(node, broker, address)| {
                let described = MetadataResponseBroker::default()
                    .with_node_id(node.0.into())
                    .with_rack(broker.rack.as_ref().map(text));
                described.with_host(text(&address.host)).with_port(address.port.into())
            },
        );
        MetadataResponse::default()
            .with_cluster_id(Some(id_text(context.shard.cluster)))
            .with_controller_id(named_controller(context, &image))
            .with_brokers(brokers.collect())
            .with_topics(topics)
            .with_cluster_authorized_operations(rights.operations(
                self.include_cluster_authorized_operations,
                Kind::Cluster,
                CLUSTER,
            ))
    }
}

fn describe(context: &Context, image: &Image, topic: &Topic) -> MetadataResponseTopic {
    let partitions = topic.numbered().map(|(id, partition)| describe_partition(context, image, id.index, partition));
    MetadataResponseTopic::default()
        .with_name(Some(topic_name(&topic.name)))
        .with_topic_id(topic.id.0)
        .with_is_internal(Internal::named(&topic.name).is_some())
        .with_partitions(partitions.collect())
}

pub fn describe_partition(
    context: &Context,
    image: &Image,
    index: i32,
    partition: &Partition,
) -> MetadataResponsePartition {
    let id = |node: &NodeId| BrokerId(node.0);
    let error = match partition.leader {
        None => ErrorCode::LeaderNotAvailable.code(),
        Some(leader) if !image.brokers[&leader].listeners.contains_key(&*context.listener) => {
            ErrorCode::ListenerNotFound.code()
        }
        Some(_) => 0,
    };
    MetadataResponsePartition::default()
        .with_error_code(error)
        .with_partition_index(index)
        .with_leader_id(partition.leader.as_ref().filter(|_| error == 0).map_or(BrokerId(-1), id))
        .with_leader_epoch(partition.epoch.0)
        .with_replica_nodes(partition.replicas.iter().map(id).collect())
        .with_isr_nodes(partition.isr.iter().map(id).collect())
        .with_offline_replicas(partition.replicas.iter().filter(|node| !image.is_live(**node)).map(id).collect())
}
