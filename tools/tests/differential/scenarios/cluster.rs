//! What tools ask about the cluster as a whole.

use std::collections::BTreeSet;

use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use uuid::Uuid;

use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(api_versions, ApiVersions[..]),
        scenario!(coordinators, FindCoordinator[..]),
        scenario!(brokers, DescribeCluster[..]),
        scenario!(quorum, DescribeQuorum[..]),
        scenario!(log_directories, DescribeLogDirs[..]),
        scenario!(elections, ElectLeaders[..]),
        scenario!(removing_brokers, UnregisterBroker[..]),
        scenario!(changing_voters, AddRaftVoter[..], RemoveRaftVoter[..]),
    ]
}

async fn api_versions(probe: &Probe) -> Result<()> {
    // That Kafka has further APIs is no news, and a test of its own checks that Ringwake has none.
    let subjects = crate::all_scenarios().into_iter().flat_map(|scenario| scenario.subjects);
    let compared: BTreeSet<_> = subjects.map(|subject| subject.api as i16).collect();
    let only_compared =
        |answer: &mut ApiVersionsResponse| answer.api_keys.retain(|api| compared.contains(&api.api_key));
    let request = message!(ApiVersionsRequest { client_software_name: "test", client_software_version: "1.0" });
    probe.ask_edited("served", LEADER, request.clone(), only_compared).await;
    let too_new = probe.connection(LEADER).await?.call_at(99, &AnyVersion(request.clone())).await;
    probe.record::<AnyVersion<ApiVersionsRequest>>("too new", too_new);
    if probe.version(ApiKey::ApiVersions) >= 3 {
        let misnamed = request.clone().with_client_software_name("a b".into());
        probe.ask_edited("bad software name", LEADER, misnamed, only_compared).await;
    }
    if probe.version(ApiKey::ApiVersions) >= 5 {
        let cluster_id = probe.call(LEADER, &metadata(&[])).await?.cluster_id.unwrap_or_default().to_string();
        let cases = [
            ("right cluster and node", Some(cluster_id.as_str()), LEADER),
            ("wrong node", Some(&cluster_id), FOLLOWER),
            ("wrong cluster", Some("another"), LEADER),
            ("node without a cluster", NULL, LEADER),
        ];
        for (label, cluster_id, node_id) in cases {
            let request = message!(request.clone(), ApiVersionsRequest { cluster_id, node_id });
            probe.ask_edited(label, LEADER, request, only_compared).await;
        }
    }
    Ok(())
}

async fn coordinators(probe: &Probe) -> Result<()> {
    let (group, version) = (Group::find(probe, "g").await?, probe.version(ApiKey::FindCoordinator));
    for node in NODES {
        let found = Group::coordinator_in;
        let request = find_coordinator(probe, &group.id);
        let answer = probe.ask_until(&format!("at node {node}"), node, request, |answer| found(answer) > 0).await;
        probe.note(
            &format!("node {node} agrees"),
            ApiKey::FindCoordinator,
            (found(&answer) == group.coordinator).into(),
        );
    }
    probe.ask("empty key", LEADER, find_coordinator(probe, "")).await;
    if version >= 1 {
        probe.ask("unknown key type", LEADER, find_coordinator(probe, &group.id).with_key_type(9)).await;
    }
    if version >= 4 {
        let keys = |coordinator_keys: &[&str]| message!(FindCoordinatorRequest { coordinator_keys });
        probe.ask("several keys, one twice", LEADER, keys(&[&group.id, &probe.name("other"), &group.id])).await;
        probe.ask("no keys", LEADER, keys(&[])).await;
    }
    Ok(())
}

async fn brokers(probe: &Probe) -> Result<()> {
    let (request, version) = (DescribeClusterRequest::default(), probe.version(ApiKey::DescribeCluster));
    probe.ask("plain", LEADER, request.clone()).await;
    probe.ask("the same cluster in metadata", FOLLOWER, metadata(&[])).await;
    probe.ask("operations", BYSTANDER, request.clone().with_include_cluster_authorized_operations(true)).await;
    if version >= 1 {
        probe.ask("controller endpoints", LEADER, request.clone().with_endpoint_type(2)).await;
        probe.ask("unknown endpoint type", LEADER, request.clone().with_endpoint_type(9)).await;
    }
    if version >= 2 {
        probe.ask("fenced too", LEADER, request.with_include_fenced_brokers(true)).await;
    }
    Ok(())
}

fn describe_quorum(topic_name: &str, partition_index: i32) -> DescribeQuorumRequest {
    let partitions = vec![message!(PartitionData { partition_index })];
    DescribeQuorumRequest::default().with_topics(vec![message!(TopicData { topic_name, partitions })])
}

async fn quorum(probe: &Probe) -> Result<()> {
    for node in NODES {
        probe.ask(&format!("at node {node}"), node, describe_quorum("__cluster_metadata", 0)).await;
    }
    probe.ask("another partition", LEADER, describe_quorum("__cluster_metadata", 1)).await;
    probe.ask("another topic", LEADER, describe_quorum(&probe.name("unknown"), 0)).await;
    probe.ask("no topics", LEADER, DescribeQuorumRequest::default()).await;
    Ok(())
}

async fn log_directories(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 2, &[]).await?;
    topic.append(probe, 0, &Batch::at(&[probe.time(0)])).await?;
    let describe = |topic: &str, partitions: &[i32]| {
        DescribeLogDirsRequest::default()
            .with_topics(Some(vec![message!(DescribableLogDirTopic { topic, partitions })]))
    };
    // An acknowledged write shows that the follower has its log for the first partition, and not for the second.
    let has_both =
        |answer: &DescribeLogDirsResponse| answer.results[0].topics.iter().any(|topic| topic.partitions.len() == 2);
    probe.wait_for("the follower's logs", FOLLOWER, &describe(&topic.name, &[0, 1]), has_both).await?;
    for (label, node) in [("leader", LEADER), ("follower", FOLLOWER), ("bystander", BYSTANDER)] {
        probe.ask(label, node, describe(&topic.name, &[0, 1])).await;
    }
    probe.ask("unknown partition, and one twice", LEADER, describe(&topic.name, &[0, 0, 9])).await;
    probe.ask("no partitions", LEADER, describe(&topic.name, &[])).await;
    probe.ask("unknown topic", LEADER, describe(&probe.name("unknown"), &[0])).await;
    probe.ask("no topics", LEADER, DescribeLogDirsRequest::default()).await;
    let own = |answer: &mut DescribeLogDirsResponse| {
        answer.results.iter_mut().for_each(|directory| directory.topics.retain(|topic| probe.owns(&topic.name)));
    };
    probe.ask_edited("all topics", LEADER, DescribeLogDirsRequest::default().with_topics(None), own).await;
    Ok(())
}

/// No broker is stopped here, so every partition has its preferred leader already.
async fn elections(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 2, &[]).await?;
    let elect = |topic: &str, partitions: &[i32]| {
        ElectLeadersRequest::default()
            .with_topic_partitions(Some(vec![message!(TopicPartitions { topic, partitions })]))
    };
    probe.ask("preferred", BYSTANDER, elect(&topic.name, &[0, 1])).await;
    probe.ask("unknown partition, and one twice", LEADER, elect(&topic.name, &[0, 0, 9])).await;
    probe.ask("unknown topic", LEADER, elect(&probe.name("unknown"), &[0])).await;
    probe.ask("no topics", LEADER, ElectLeadersRequest::default()).await;
    let own = |answer: &mut ElectLeadersResponse| answer.replica_election_results.retain(|it| probe.owns(&it.topic));
    probe.ask_edited("all topics", LEADER, ElectLeadersRequest::default().with_topic_partitions(None), own).await;
    if probe.version(ApiKey::ElectLeaders) >= 1 {
        probe.ask("unclean", LEADER, elect(&topic.name, &[0]).with_election_type(1)).await;
        probe.ask("unknown type", LEADER, elect(&topic.name, &[0]).with_election_type(9)).await;
    }
    Ok(())
}

/// Kafka would remove a running broker, which the other scenarios need.
async fn removing_brokers(probe: &Probe) -> Result<()> {
    for (label, broker_id) in [("unknown broker", 9), ("negative id", -1)] {
        probe.ask(label, LEADER, message!(UnregisterBrokerRequest { broker_id })).await;
    }
    Ok(())
}

/// Only changes that are refused, for the same reason.
async fn changing_voters(probe: &Probe) -> Result<()> {
    let cluster = probe.call(LEADER, &metadata(&[])).await?.cluster_id.unwrap_or_default().to_string();
    let voters = probe.call(LEADER, &describe_quorum("__cluster_metadata", 0)).await?.nodes;
    let first = voters.iter().filter(|voter| voter.node_id.0 == LEADER).flat_map(|voter| &voter.listeners);
    let listeners: Vec<_> =
        first.map(|it| message!(Listener { name: "CONTROLLER", host: it.host.clone(), port: it.port })).collect();
    let voter_directory_id = Uuid::from_u128(7 << 64);
    let add = |cluster_id: &str, voter_id: i32| {
        let listeners = listeners.clone();
        message!(AddRaftVoterRequest { cluster_id, voter_id, voter_directory_id, listeners, timeout_ms: TIMEOUT_MS })
    };
    let remove =
        |cluster_id: &str, voter_id: i32| message!(RemoveRaftVoterRequest { cluster_id, voter_id, voter_directory_id });
    probe.ask("add to another cluster", LEADER, add("another", 9)).await;
    probe.ask("add without a listener", LEADER, add(&cluster, 9).with_listeners(vec![])).await;
    probe.ask("add a voter again", LEADER, add(&cluster, LEADER)).await;
    probe.ask("add at another voter's address", LEADER, add(&cluster, 9)).await;
    probe.ask("remove from another cluster", LEADER, remove("another", 9)).await;
    probe.ask("remove an unknown voter", LEADER, remove(&cluster, 9)).await;
    probe.ask("remove with the wrong directory", LEADER, remove(&cluster, FOLLOWER)).await;
    Ok(())
}
