//! OffsetDelete.

use std::ops::RangeInclusive;

use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::{ErrorCode, Refusal};

use super::{ask, check_named};
use crate::api::{Api, Context, error_code};
use crate::groups::{Access, Group, Turn};
use crate::rights::Rights;

impl Api for OffsetDeleteRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;

    async fn answer(self, context: &Context, _: i16) -> OffsetDeleteResponse {
        let rights = context.rights();
        let deleting = async {
            check_named(&self.group_id)?;
            ask(context, &self.group_id, (Operation::Delete, Access::Write), move |group, turn| {
                delete(self.topics, &rights, group, turn)
            })
            .await
        };
        let outcome = deleting.await;
        OffsetDeleteResponse::default().with_error_code(error_code(&outcome)).with_topics(outcome.unwrap_or_default())
    }
}

fn delete(
    topics: Vec<OffsetDeleteRequestTopic>,
    rights: &Rights,
    group: &mut Group,
    turn: &mut Turn<'_>,
) -> Result<Vec<OffsetDeleteResponseTopic>, Refusal> {
    let (subscribed, image) = (group.subscribed_names(turn)?, turn.image);
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            let index = partition.partition_index;
            let code = match rights.topic(Operation::Read, image, &topic.name, None).map(|known| known.partition(index))
            {
                Err(error) => error.code(),
                Ok(None) => ErrorCode::UnknownTopicOrPartition.code(),
                Ok(_) if subscribed.contains(topic.name.as_str()) => ErrorCode::GroupSubscribedToTopic.code(),
                Ok(_) => {
                    group.offsets.delete(turn, &topic.name, index);
                    0
                }
            };
            OffsetDeleteResponsePartition::default().with_partition_index(index).with_error_code(code)
        });
        OffsetDeleteResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    Ok(topics.collect())
}
