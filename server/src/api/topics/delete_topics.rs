//! DeleteTopics.

use std::ops::RangeInclusive;

use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use ringwake_controller::acl::{Kind, Operation};
use ringwake_controller::protocol::DeleteTopics;
use ringwake_wire::codec::{text, topic_name};
use ringwake_wire::{ErrorCode, Refusal, TopicId};

use crate::api::{Api, Context, admin_timeout};
use crate::api::{merge, parse_each};

impl Api for DeleteTopicsRequest {
    const SERVED: RangeInclusive<i16> = 1..=6;

    async fn answer(self, context: &Context, version: i16) -> DeleteTopicsResponse {
        let by_name = self.topic_names.iter().map(|name| (Some(name.to_string()), TopicId::default()));
        let by_either =
            self.topics.iter().map(|topic| (topic.name.as_ref().map(|name| name.to_string()), TopicId(topic.topic_id)));
        let parse = |(name, id): (Option<String>, TopicId)| match name.is_some() == id.0.is_nil() {
            _ if !context.shard.config.delete_topics => {
                let code = if version < 3 { ErrorCode::InvalidRequest } else { ErrorCode::TopicDeletionDisabled };
                Err(Refusal::new(code, "delete.topic.enable is false"))
            }
            true => {
                // The controller is given only what was checked here, though it may know more topics by now.
                let (image, rights) = (context.shard.image(), context.rights());
                let found = name.as_ref().or(image.topics.get(&id).map(|topic| &topic.name));
                let found = found.ok_or_else(|| Refusal::new(ErrorCode::UnknownTopicId, "there is no such topic"))?;
                rights.check(Operation::Delete, Kind::Topic, found).map(|()| (name, id))
            }
            false => Err(Refusal::new(ErrorCode::InvalidRequest, "give either the topic's name or its id")),
        };
        let parsed = parse_each(by_name.chain(by_either), Clone::clone, parse);
        let request = DeleteTopics(parsed.values().flatten().cloned().collect());
        let outcomes = context.decide(&request, request.0.len(), admin_timeout(self.timeout_ms)).await;
        let results = merge(parsed, outcomes).map(|((name, id), outcome)| match outcome {
            Ok((id, name)) => DeletableTopicResult::default().with_name(Some(topic_name(&name))).with_topic_id(id.0),
            Err(refusal) => DeletableTopicResult::default()
                .with_name(name.as_deref().map(topic_name))
                .with_topic_id(id.0)
                .with_error_code(refusal.code)
                .with_error_message(Some(text(refusal.reason))),
        });
        DeleteTopicsResponse::default().with_responses(results.collect())
    }
}
