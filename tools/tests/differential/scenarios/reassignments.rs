//! Moving replicas. These scenarios run one at a time, since they throttle brokers and list every move.

use anyhow::ensure;
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;

use super::prelude::*;
use super::settings::Change::{Delete, Set};
use super::settings::{BROKER, Resource};

const RATE: &str = "follower.replication.throttled.rate";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(refused_moves, AlterPartitionReassignments[..], ListPartitionReassignments[..]),
        scenario!(moves, AlterPartitionReassignments[..], ListPartitionReassignments[..]),
    ]
}

/// No replicas means a cancellation.
fn reassign(topic: &Topic, targets: &[(i32, Option<&[i32]>)]) -> AlterPartitionReassignmentsRequest {
    let target = |&(partition_index, replicas): &(i32, Option<&[i32]>)| {
        let replicas = replicas.map(|nodes| nodes.iter().copied().map(BrokerId).collect());
        message!(ReassignablePartition { partition_index }).with_replicas(replicas)
    };
    let partitions: Vec<_> = targets.iter().map(target).collect();
    let topics = vec![message!(ReassignableTopic { name: &topic.name, partitions })];
    message!(AlterPartitionReassignmentsRequest { topics, timeout_ms: TIMEOUT_MS })
}

fn list(topic: &Topic, partition_indexes: &[i32]) -> ListPartitionReassignmentsRequest {
    let topics = vec![message!(ListPartitionReassignmentsTopics { name: &topic.name, partition_indexes })];
    ListPartitionReassignmentsRequest::default().with_topics(Some(topics))
}

async fn refused_moves(probe: &Probe) -> Result<()> {
    let (topic, unknown) = (Topic::create(probe, "t", 2, &[]).await?, Topic::unknown(probe));
    let cases: [(_, _, Option<&[i32]>); 7] = [
        ("where it is", 0, Some(&[LEADER, FOLLOWER])),
        ("cancel nothing", 0, None),
        ("no replicas", 0, Some(&[])),
        ("unknown broker", 0, Some(&[LEADER, 9])),
        ("negative broker", 0, Some(&[LEADER, -1])),
        ("one broker for both", 0, Some(&[LEADER, LEADER])),
        ("unknown partition", 9, Some(&[LEADER, FOLLOWER])),
    ];
    for (label, partition, target) in cases {
        probe.ask(label, BYSTANDER, reassign(&topic, &[(partition, target)])).await;
    }
    probe.ask("unknown topic", LEADER, reassign(&unknown, &[(0, Some(&[LEADER]))])).await;
    probe.ask("good beside bad", LEADER, reassign(&topic, &[(0, Some(&[9])), (1, Some(&[LEADER, FOLLOWER]))])).await;
    probe.ask("no partitions", LEADER, reassign(&topic, &[])).await;
    probe.ask("no topics", LEADER, AlterPartitionReassignmentsRequest::default()).await;
    if probe.version(ApiKey::AlterPartitionReassignments) >= 1 {
        let grow = reassign(&topic, &[(0, Some(&NODES))]).with_allow_replication_factor_change(false);
        probe.ask("fixed replication factor", LEADER, grow).await;
    }
    probe.ask("list all", LEADER, ListPartitionReassignmentsRequest::default()).await;
    probe.ask("list one topic", BYSTANDER, list(&topic, &[0, 9])).await;
    probe.ask("list an unknown topic", LEADER, list(&unknown, &[0])).await;
    Ok(())
}

async fn moves(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 2, &[("follower.replication.throttled.replicas", "*")]).await?;
    let newcomer = Resource(BROKER, "3");
    let set = probe.call(BYSTANDER, &newcomer.change(&[Set(RATE, "1")])).await?;
    ensure!(set.responses.iter().all(|resource| resource.error_code == 0), "the throttle was refused");
    newcomer.observe(probe, "the throttle", BYSTANDER, &[RATE], Some("1")).await;
    // More than either broker copies before the throttle takes hold.
    let batch = Batch::at(&vec![probe.time(0); 20_000]);
    for _ in 0..16 {
        topic.append(probe, 0, &batch).await?;
    }
    let settle = async |label: &str, is_moving: bool| {
        let is_settled = |answer: &ListPartitionReassignmentsResponse| answer.topics.is_empty() != is_moving;
        probe.ask_until(label, LEADER, list(&topic, &[0, 1]), is_settled).await;
    };
    let placed = async |label: &str, expected: &[i32]| {
        let is_placed = |answer: &MetadataResponse| {
            let mut partitions = answer.topics.iter().flat_map(|topic| &topic.partitions);
            partitions.any(|it| it.partition_index == 0 && it.replica_nodes.iter().map(|node| &node.0).eq(expected))
        };
        probe.ask_until(label, LEADER, lookup(&topic.name), is_placed).await;
    };
    let away = reassign(&topic, &[(0, Some(&[LEADER, BYSTANDER]))]);
    probe.ask("start", LEADER, away.clone()).await;
    settle("under way", true).await;
    probe.ask("list all", LEADER, ListPartitionReassignmentsRequest::default()).await;
    probe.ask("list another partition", LEADER, list(&topic, &[1])).await;
    probe.ask("cancel", LEADER, reassign(&topic, &[(0, None)])).await;
    settle("cancelled", false).await;
    placed("back in place", &[LEADER, FOLLOWER]).await;
    probe.call(BYSTANDER, &newcomer.change(&[Delete(RATE)])).await?;
    probe.ask("start again", LEADER, away).await;
    placed("moved", &[LEADER, BYSTANDER]).await;
    settle("ended", false).await;
    Ok(())
}
