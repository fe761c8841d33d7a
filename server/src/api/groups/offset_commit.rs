//! OffsetCommit.

use std::ops::RangeInclusive;
use std::sync::Arc;

use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use ringwake_controller::acl::Operation;
use ringwake_wire::{Epoch, ErrorCode, Offset, PartitionId};

use super::{ask, identity};
use crate::api::{Api, Context};
use crate::groups::{Access, Committed, Group, Turn};
use crate::rights::Rights;

const MEMBER_EPOCHS_FROM: i16 = 9;
const TOPIC_IDS_FROM: i16 = 10;
/// Of the records that one request writes.
const MAX_COMMIT_BYTES: usize = 8 << 20;
const RECORD_BYTES: usize = 64;

impl Api for OffsetCommitRequest {
    const SERVED: RangeInclusive<i16> = 2..=10;

    async fn answer(self, context: &Context, version: i16) -> OffsetCommitResponse {
        let (knows_epochs, by_id) = (version >= MEMBER_EPOCHS_FROM, version >= TOPIC_IDS_FROM);
        commit_all(context, self, Access::Write, Terms { knows_epochs, by_id }).await
    }
}

/// What the request's version says of it.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub knows_epochs: bool,
    pub by_id: bool,
}

pub(super) async fn commit_all(
    context: &Context,
    request: OffsetCommitRequest,
    access: Access,
    terms: Terms,
) -> OffsetCommitResponse {
    let request = Arc::new(request);
    let (sent, rights) = (request.clone(), context.rights());
    let committing = ask(context, &request.group_id, (Operation::Read, access), move |group, turn| {
        Ok(commit(&sent, &rights, group, turn, terms))
    });
    respond(&request, committing.await.map_err(|refusal| refusal.kind()))
}

pub(super) fn respond(
    request: &OffsetCommitRequest,
    outcomes: Result<Vec<Result<(), ErrorCode>>, ErrorCode>,
) -> OffsetCommitResponse {
    let mut outcomes = outcomes.map(Vec::into_iter);
    let mut next_error = || outcomes.as_mut().map_or_else(|error| Some(*error), |outcomes| outcomes.next()?.err());
    let topics = request.topics.iter().filter(|topic| !topic.partitions.is_empty()).map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(next_error().map_or(0, |error| error.code()))
        });
        OffsetCommitResponseTopic::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

fn commit(
    request: &OffsetCommitRequest,
    rights: &Rights,
    group: &mut Group,
    turn: &mut Turn<'_>,
    Terms { knows_epochs, by_id }: Terms,
) -> Vec<Result<(), ErrorCode>> {
    let (image, mut wanted) = (turn.image, vec![]);
    for named in &request.topics {
        let topic = rights.topic(Operation::Read, image, &named.name, by_id.then_some(named.topic_id));
        wanted.extend(named.partitions.iter().map(|given| {
            topic?.partition(given.partition_index).ok_or(ErrorCode::UnknownTopicOrPartition)?;
            Ok((topic?, given))
        }));
    }
    let ids: Vec<_> = wanted
        .iter()
        .flatten()
        .map(|(topic, given)| PartitionId { topic: topic.id, index: given.partition_index })
        .collect();
    let who = identity(&request.member_id, &request.group_instance_id);
    let allowed = group.check_commit(turn, &who, request.generation_id_or_member_epoch, &ids, knows_epochs);
    let sizes = wanted.iter().flatten().map(|(topic, given)| {
        RECORD_BYTES
            + request.group_id.len()
            + topic.name.len()
            + given.committed_metadata.as_ref().map_or(0, |text| text.len())
    });
    let allowed =
        allowed.and((sizes.sum::<usize>() <= MAX_COMMIT_BYTES).then_some(()).ok_or(ErrorCode::InvalidCommitOffsetSize));
    let outcomes = wanted.into_iter().map(|wanted| {
        let (topic, given) = wanted.and_then(|wanted| allowed.map(|()| wanted))?;
        let committed = Committed {
            topic: topic.id,
            offset: Offset(given.committed_offset),
            epoch: Epoch(given.committed_leader_epoch),
            metadata: given.committed_metadata.as_deref().unwrap_or_default().into(),
            committed_ms: turn.now_ms,
            expires_ms: (request.retention_time_ms != -1)
                .then(|| turn.now_ms.saturating_add(request.retention_time_ms)),
        };
        group.commit(turn, &topic.name, given.partition_index, committed)
    });
    outcomes.collect()
}
