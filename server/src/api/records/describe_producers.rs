//! DescribeProducers, which any replica answers.

use std::ops::RangeInclusive;
use std::rc::Rc;

use kafka_protocol::messages::describe_producers_response::{PartitionResponse, ProducerState, TopicResponse};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};
use ringwake_controller::acl::Operation;
use ringwake_controller::decide::check_topic_name;
use ringwake_wire::{ErrorCode, PartitionId, Refusal};

use crate::api::routing::{route, scatter_each};
use crate::api::{Api, Context, distinct, error_fields};
use crate::shard::Shard;

impl Api for DescribeProducersRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeProducersResponse {
        let (image, mut topics) = (context.shard.image(), vec![]);
        for wanted in distinct(self.topics, |topic| topic.name.clone()) {
            let topic = check_topic_name(&wanted.name)
                .map_err(|refusal| refusal.kind())
                .and_then(|()| context.rights().topic(Operation::Read, &image, &wanted.name, None));
            let indexes: Vec<_> = distinct(wanted.partition_indexes, |index| *index).collect();
            let items = indexes.iter().map(|index| route(context, &image, topic, *index).map(|route| (route, ())));
            let outcomes = scatter_each(context, items.collect(), producers).await;
            let partitions = indexes.into_iter().zip(outcomes).map(|(index, outcome)| {
                let (code, message) = error_fields(&outcome);
                let answer = PartitionResponse::default()
                    .with_partition_index(index)
                    .with_error_code(code)
                    .with_error_message(message);
                answer.with_active_producers(outcome.unwrap_or_default())
            });
            topics.push(TopicResponse::default().with_name(wanted.name).with_partitions(partitions.collect()));
        }
        DescribeProducersResponse::default().with_topics(topics)
    }
}

async fn producers(shard: Rc<Shard>, id: PartitionId, (): ()) -> Result<Vec<ProducerState>, Refusal> {
    let partition = shard.partition(id).ok_or(ErrorCode::NotLeaderOrFollower)?;
    let history = partition.log.history();
    let states = history.producers.states().map(|state| {
        ProducerState::default()
            .with_producer_id(state.id.0.into())
            .with_producer_epoch(state.epoch.into())
            .with_last_sequence(state.last_sequence)
            .with_last_timestamp(state.last_timestamp)
            .with_coordinator_epoch(history.producers.last_ended(state.id).map_or(-1, |serial| serial.0))
            .with_current_txn_start_offset(history.transactions.open().get(&state.id).map_or(-1, |open| open.first.0))
    });
    Ok(states.collect())
}
