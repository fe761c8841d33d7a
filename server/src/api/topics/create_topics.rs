//! CreateTopics.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};
use ringwake_controller::Topic;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_controller::decide::{Edit, Layout, NewTopic, edited};
use ringwake_controller::protocol::CreateTopics;
use ringwake_controller::settings::{Resource, Settings, invalid};
use ringwake_runtime::{random_u128, sleep, timeout};
use ringwake_wire::{ErrorCode, NodeId, Refusal, TopicId};
use uuid::Uuid;

use crate::api::routing::Outcomes;
use crate::api::{
    Api, CONTROLLER_TIMEOUT, Context, admin_timeout, error_fields, merge, no_controller, parse_each, settings,
};
use crate::internal::Internal;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

impl Api for CreateTopicsRequest {
    const SERVED: RangeInclusive<i16> = 2..=7;

    async fn answer(self, context: &Context, _: i16) -> CreateTopicsResponse {
        let parsed = parse_each(&self.topics, |topic| &topic.name, |topic| parse(context, topic));
        let valid = parsed.values().flatten().cloned().collect();
        let created = create(context, valid, self.validate_only, admin_timeout(self.timeout_ms)).await;
        let results = merge(parsed, created).map(|(name, outcome)| {
            let (code, message) = error_fields(&outcome);
            let result = CreatableTopicResult::default()
                .with_name(name.clone())
                .with_error_code(code)
                .with_error_message(message);
            let Ok(topic) = outcome else { return result };
            let result = result.with_topic_id(topic.id.0);
            if let Err(refusal) = context.rights().check(Operation::DescribeConfigs, Kind::Topic, name) {
                return result.with_configs(None).with_topic_config_error_code(refusal.code);
            }
            let settings = settings::of_topic(context, &topic).map(|described| {
                CreatableTopicConfigs::default()
                    .with_name(described.name)
                    .with_value(described.value)
                    .with_config_source(described.config_source)
            });
            result
                .with_num_partitions(topic.partitions.len() as i32)
                .with_replication_factor(topic.partitions[0].replicas.len() as i16)
                .with_configs(Some(settings.collect()))
        });
        CreateTopicsResponse::default().with_topics(results.collect())
    }
}

pub fn with_defaults(context: &Context, name: &str) -> NewTopic {
    let config = &context.shard.config;
    let (mut layout, mut settings) = (
        Layout::Counted { partitions: config.partitions, replication_factor: config.replication_factor },
        Settings::new(),
    );
    if let Some(internal) = Internal::named(name) {
        let topic = match internal {
            Internal::Groups => &config.groups.topic,
            Internal::Transactions => &config.transactions.topic,
        };
        layout = Layout::Counted { partitions: topic.partitions, replication_factor: topic.replication_factor };
        settings = topic.settings.clone();
    }
    NewTopic { id: TopicId(Uuid::from_u128(random_u128())), name: name.into(), layout, settings }
}

fn parse(context: &Context, topic: &CreatableTopic) -> Result<NewTopic, Refusal> {
    context.rights().check_create(&topic.name)?;
    let mut new = with_defaults(context, &topic.name);
    let edits = topic.configs.iter().map(|setting| {
        let value = setting.value.as_ref().ok_or_else(|| invalid(&setting.name, "it needs a value"))?;
        Ok((setting.name.to_string(), Edit::Set(value.to_string())))
    });
    new.settings =
        edited(&Resource::Topic(new.name.clone()), new.settings, &edits.collect::<Result<Vec<_>, Refusal>>()?)?;
    let count = |given: i32, code, what: &str| match given {
        -1 => Ok(None),
        1.. => Ok(Some(given as usize)),
        _ => Err(Refusal::new(code, format!("the {what} must be at least 1, or -1 for the default"))),
    };
    let partitions = count(topic.num_partitions, ErrorCode::InvalidPartitions, "number of partitions")?;
    let replication_factor =
        count(topic.replication_factor.into(), ErrorCode::InvalidReplicationFactor, "replication factor")?;
    let assigned = topic.assignments.iter().map(|assignment| (assignment.partition_index, &assignment.broker_ids));
    let (assigned, config): (BTreeMap<_, _>, _) = (assigned.collect(), &context.shard.config);
    new.layout = if assigned.is_empty() {
        let replication_factor = replication_factor.or(config.replication_factor);
        Layout::Counted { partitions: partitions.unwrap_or(config.partitions), replication_factor }
    } else if partitions.or(replication_factor).is_some() {
        return Err(Refusal::new(
            ErrorCode::InvalidRequest,
            "give either an assignment, or partitions and a replication factor",
        ));
    } else if !assigned.keys().copied().eq(0..topic.assignments.len() as i32) {
        return Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, "partitions must be numbered from 0, each once"));
    } else {
        Layout::Assigned(
            assigned.values().map(|brokers| brokers.iter().map(|broker| NodeId(broker.0)).collect()).collect(),
        )
    };
    Ok(new)
}

/// Returns once this shard's image shows the new topics, so that the client's next request finds them.
pub async fn create(
    context: &Context,
    topics: Vec<NewTopic>,
    validate_only: bool,
    limit: Duration,
) -> Outcomes<Arc<Topic>> {
    let (shard, request) = (&context.shard, CreateTopics { topics, validate_only });
    let mut outcomes = vec![Err(no_controller()); request.topics.len()];
    let creating = async {
        while !outcomes.is_empty() {
            let decided = shard.controller.ask(&request, CONTROLLER_TIMEOUT).await;
            outcomes = decided.outcomes;
            shard.catch_up_to(decided.version).await;
            if !outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(|refusal| refusal.kind().is_retriable())) {
                break;
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    timeout(limit, creating).await;
    outcomes
}
