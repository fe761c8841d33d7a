//! DescribeQuorum. Brokers that are not voters do not follow the quorum's log, so there are no observers.

use std::ops::RangeInclusive;

use kafka_protocol::messages::describe_quorum_response::{Listener, Node, PartitionData, ReplicaState, TopicData};
use kafka_protocol::messages::{DescribeQuorumRequest, DescribeQuorumResponse};
use ringwake_controller::acl::Operation;
use ringwake_controller::decide::METADATA_TOPIC;
use ringwake_controller::protocol::{DescribeQuorum, QuorumVoter};
use ringwake_runtime::{timeout, wall_clock_ms};
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::{text, topic_name};

use crate::api::{Api, CONTROLLER_TIMEOUT, Context, admin_timeout};

const NODES_FROM: i16 = 2;

impl Api for DescribeQuorumRequest {
    const SERVED: RangeInclusive<i16> = 0..=2;

    async fn answer(self, context: &Context, version: i16) -> DescribeQuorumResponse {
        if let Err(refusal) = context.rights().check_cluster(Operation::Describe) {
            return DescribeQuorumResponse::default().with_error_code(refusal.code);
        }
        let response = DescribeQuorumResponse::default();
        let is_for_metadata = matches!(&self.topics[..], [topic] if **topic.topic_name == *METADATA_TOPIC && matches!(&topic.partitions[..], [only] if only.partition_index == 0));
        if !is_for_metadata {
            let unknown = PartitionData::default().with_error_code(ErrorCode::UnknownTopicOrPartition.code());
            let topics = self.topics.into_iter().map(|topic| {
                let partitions = topic
                    .partitions
                    .iter()
                    .map(|partition| unknown.clone().with_partition_index(partition.partition_index));
                TopicData::default().with_partitions(partitions.collect()).with_topic_name(topic.topic_name)
            });
            return response.with_topics(topics.collect());
        }
        let Some(quorum) =
            timeout(admin_timeout(0), context.shard.controller.ask(&DescribeQuorum, CONTROLLER_TIMEOUT)).await
        else {
            return response.with_error_code(ErrorCode::RequestTimedOut.code());
        };
        let state = |voter: &QuorumVoter| {
            let heard_ms = voter.silent_for.map_or(-1, |silence| wall_clock_ms() - silence.as_millis() as i64);
            ReplicaState::default()
                .with_replica_id(voter.node.0.into())
                .with_replica_directory_id(if version >= NODES_FROM { voter.directory } else { Default::default() })
                .with_log_end_offset(voter.entries.map_or(-1, |entries| entries as i64))
                .with_last_fetch_timestamp(heard_ms)
                .with_last_caught_up_timestamp(if voter.entries >= Some(quorum.committed_entries) {
                    heard_ms
                } else {
                    -1
                })
        };
        let partition = PartitionData::default()
            .with_leader_id(quorum.leader.0.into())
            .with_leader_epoch(quorum.term as i32)
            .with_high_watermark(quorum.committed_entries as i64)
            .with_current_voters(quorum.voters.iter().map(state).collect());
        let nodes = quorum.voters.iter().filter(|_| version >= NODES_FROM).map(|voter| {
            let listener = Listener::default()
                .with_name("CONTROLLER".into())
                .with_host(text(&voter.address.host))
                .with_port(voter.address.port);
            Node::default().with_node_id(voter.node.0.into()).with_listeners(vec![listener])
        });
        let topic = TopicData::default().with_topic_name(topic_name(METADATA_TOPIC)).with_partitions(vec![partition]);
        response.with_topics(vec![topic]).with_nodes(nodes.collect())
    }
}
