//! OffsetFetch. Older versions ask about one group, and are answered as a list of one would be.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse};
use ringwake_controller::Image;
use ringwake_controller::acl::Operation;
use ringwake_wire::ErrorCode;
use ringwake_wire::Refusal;
use ringwake_wire::codec::{text, topic_name};

use super::ask;
use crate::api::{Api, Context, distinct, error_code};
use crate::groups::{Access, Group};
use crate::rights::Rights;

const GROUP_ERROR_FROM: i16 = 2;
const BATCHED_FROM: i16 = 8;
const TOPIC_IDS_FROM: i16 = 10;

#[derive(Clone, Copy)]
struct Terms {
    by_id: bool,
    /// Whether to refuse an offset that an open transaction may yet change.
    stable_only: bool,
}

impl Api for OffsetFetchRequest {
    const SERVED: RangeInclusive<i16> = 1..=10;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, version: i16) -> OffsetFetchResponse {
        let terms = Terms { by_id: version >= TOPIC_IDS_FROM, stable_only: self.require_stable };
        if version >= BATCHED_FROM {
            let mut groups = vec![];
            for wanted in distinct(self.groups, |group| group.group_id.clone()) {
                groups.push(fetch(context, wanted, terms).await);
            }
            return OffsetFetchResponse::default().with_groups(groups);
        }
        let topics = self.topics.map(|topics| {
            Vec::from_iter(topics.into_iter().map(|topic| {
                OffsetFetchRequestTopics::default()
                    .with_name(topic.name)
                    .with_partition_indexes(topic.partition_indexes)
            }))
        });
        let wanted = OffsetFetchRequestGroup::default().with_group_id(self.group_id).with_topics(topics);
        let mut found = fetch(context, wanted.clone(), terms).await;
        if found.error_code != 0 && version < GROUP_ERROR_FROM {
            found.topics = look_up(&Group::default(), &context.rights(), &context.shard.image(), wanted.topics, terms);
            found
                .topics
                .iter_mut()
                .flat_map(|topic| &mut topic.partitions)
                .for_each(|partition| partition.error_code = found.error_code);
        }
        let topics = found.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.into_iter().map(|found| {
                OffsetFetchResponsePartition::default()
                    .with_partition_index(found.partition_index)
                    .with_committed_offset(found.committed_offset)
                    .with_committed_leader_epoch(found.committed_leader_epoch)
                    .with_metadata(found.metadata)
                    .with_error_code(found.error_code)
            });
            OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
        });
        OffsetFetchResponse::default().with_error_code(found.error_code).with_topics(topics.collect())
    }
}

async fn fetch(context: &Context, wanted: OffsetFetchRequestGroup, terms: Terms) -> OffsetFetchResponseGroup {
    let OffsetFetchRequestGroup { group_id, member_id, member_epoch, topics, .. } = wanted;
    let rights = context.rights();
    let outcome: Result<_, Refusal> =
        ask(context, &group_id, (Operation::Describe, Access::Read), move |group, turn| {
            group.check_fetch(member_id.as_deref(), member_epoch)?;
            Ok(look_up(group, &rights, turn.image, topics, terms))
        })
        .await;
    OffsetFetchResponseGroup::default()
        .with_group_id(group_id)
        .with_error_code(error_code(&outcome))
        .with_topics(outcome.unwrap_or_default())
}

/// `None` asks for every offset that the group has.
fn look_up(
    group: &Group,
    rights: &Rights,
    image: &Image,
    wanted: Option<Vec<OffsetFetchRequestTopics>>,
    terms: Terms,
) -> Vec<OffsetFetchResponseTopics> {
    let wanted = wanted.unwrap_or_else(|| {
        let all = group
            .offsets
            .partitions(image, terms.stable_only)
            .into_iter()
            .filter(|(name, _)| rights.may_see(name))
            .map(|(name, indexes)| {
                OffsetFetchRequestTopics::default()
                    .with_name(topic_name(name))
                    .with_topic_id(image.topic_ids[name].0)
                    .with_partition_indexes(indexes.into_iter().collect())
            });
        all.collect()
    });
    // An offset is given once, since its metadata could make the answer far larger than the request.
    let mut given = BTreeSet::new();
    let topics = wanted.into_iter().map(|wanted| {
        let topic = rights.topic(Operation::Describe, image, &wanted.name, terms.by_id.then_some(wanted.topic_id));
        let partitions = wanted.partition_indexes.iter().filter_map(|index| {
            let answer =
                OffsetFetchResponsePartitions::default().with_partition_index(*index).with_committed_offset(-1);
            match topic.map(|topic| group.offsets.get(image, &topic.name, *index)) {
                _ if terms.stable_only && topic.is_ok_and(|topic| group.offsets.is_pending(&topic.name, *index)) => {
                    Some(answer.with_error_code(ErrorCode::UnstableOffsetCommit.code()))
                }
                Ok(Some(found)) => (found.metadata.is_empty() || given.insert((found.topic, *index))).then(|| {
                    answer
                        .with_committed_offset(found.offset.0)
                        .with_committed_leader_epoch(found.epoch.0)
                        .with_metadata(Some(text(&*found.metadata)))
                }),
                Err(error) if error != ErrorCode::UnknownTopicOrPartition => Some(answer.with_error_code(error.code())),
                _ => Some(answer),
            }
        });
        OffsetFetchResponseTopics::default()
            .with_partitions(partitions.collect())
            .with_name(wanted.name)
            .with_topic_id(wanted.topic_id)
    });
    topics.collect()
}
