//! DeleteTopics.

use std::ops::RangeInclusive;

use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use ringwake_controller::protocol::DeleteTopics;
use ringwake_wire::codec::{text, topic_name};
use ringwake_wire::{ErrorCode, Refusal, TopicId};

use crate::api::{Api, Context, admin_timeout};

impl Api for DeleteTopicsRequest {
    const SERVED: RangeInclusive<i16> = 1..=6;

    async fn answer(self, context: &Context, version: i16) -> DeleteTopicsResponse {
        let by_name = self.topic_names.iter().map(|name| (Some(name.to_string()), TopicId::default()));
        let by_either =
            self.topics.iter().map(|topic| (topic.name.as_ref().map(|name| name.to_string()), TopicId(topic.topic_id)));
        let (shard, request) = (&context.shard, DeleteTopics(by_name.chain(by_either).collect()));
        let all = |code, reason| vec![Err(Refusal::new(code, reason)); request.0.len()];
        let outcomes = if shard.config.delete_topics {
            context.decide(&request, request.0.len(), admin_timeout(self.timeout_ms)).await
        } else {
            all(
                if version < 3 { ErrorCode::InvalidRequest } else { ErrorCode::TopicDeletionDisabled },
                "delete.topic.enable is false",
            )
        };
        let results = request.0.iter().zip(outcomes).map(|((name, id), outcome)| match outcome {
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
