//! Committing, fetching and deleting a group's offsets.

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};

use super::members::{Classic, Consumer, assignment};
use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(without_members, OffsetCommit[..], OffsetFetch[..]),
        scenario!(by_classic_members, OffsetCommit[..], OffsetFetch[..]),
        scenario!(by_consumers, OffsetCommit[..], OffsetFetch[..]),
        scenario!(of_a_recreated_topic, OffsetCommit[..], OffsetFetch[..]),
        scenario!(deleting_offsets, OffsetDelete[..]),
    ]
}

fn commit(group: &Group, topic: &Topic, offsets: &[(i32, i64)]) -> OffsetCommitRequest {
    let offset = |&(partition_index, committed_offset): &(i32, i64)| {
        message!(OffsetCommitRequestPartition { partition_index, committed_offset })
    };
    let partitions: Vec<_> = offsets.iter().map(offset).collect();
    let topics = vec![message!(OffsetCommitRequestTopic { name: &topic.name, topic_id: topic.id, partitions })];
    message!(OffsetCommitRequest { group_id: &group.id, topics })
}

fn by(request: OffsetCommitRequest, member_id: &str, generation: i32) -> OffsetCommitRequest {
    message!(request, OffsetCommitRequest { member_id, generation_id_or_member_epoch: generation })
}

/// Of one topic's partitions, or of everything.
fn committed(probe: &Probe, group: &Group, wanted: Option<(&Topic, &[i32])>) -> OffsetFetchRequest {
    if probe.version(ApiKey::OffsetFetch) < 8 {
        let topics = wanted.map(|(topic, partition_indexes)| {
            vec![message!(OffsetFetchRequestTopic { name: &topic.name, partition_indexes })]
        });
        return message!(OffsetFetchRequest { group_id: &group.id, topics });
    }
    let topics = wanted.map(|(topic, partition_indexes)| {
        vec![message!(OffsetFetchRequestTopics { name: &topic.name, topic_id: topic.id, partition_indexes })]
    });
    OffsetFetchRequest::default().with_groups(vec![message!(OffsetFetchRequestGroup { group_id: &group.id, topics })])
}

async fn without_members(probe: &Probe) -> Result<()> {
    let (topic, group) = (Topic::create(probe, "t", 3, &[]).await?, Group::find(probe, "g").await?);
    let (node, unknown, version) = (group.coordinator, Topic::unknown(probe), probe.version(ApiKey::OffsetFetch));
    let read = committed(probe, &group, Some((&topic, &[0, 1, 2])));
    let noted = |partition, metadata: Option<&str>| {
        let mut request = commit(&group, &topic, &[(partition, 7)]);
        let offset = &mut request.topics[0].partitions[0];
        *offset = message!(offset.clone(), OffsetCommitRequestPartition { committed_metadata: metadata });
        offset.committed_leader_epoch = 3;
        request
    };
    probe.ask("fetch from an unknown group", node, read.clone()).await;
    probe.ask("a generation of an unknown group", node, by(noted(0, NULL), &probe.name("x"), 1)).await;
    probe.ask("commit", node, commit(&group, &topic, &[(0, 5)])).await;
    probe.ask("with metadata and an epoch", node, noted(1, Some("note"))).await;
    probe.ask("fetch", node, read.clone()).await;
    probe.ask("described", node, group.describe()).await;
    group.list(probe, "listed", ListGroupsRequest::default()).await;
    let cases = [
        ("metadata at the limit", noted(2, Some(&"x".repeat(4096)))),
        ("null metadata", noted(2, NULL)),
        ("metadata over the limit", noted(1, Some(&"x".repeat(4097)))),
        ("unknown topic", commit(&group, &unknown, &[(0, 1)])),
        ("unknown partitions beside a good one", commit(&group, &topic, &[(0, 6), (9, 1), (-1, 1)])),
        ("partition twice", commit(&group, &topic, &[(0, 9), (0, 8)])),
        ("negative offset", commit(&group, &topic, &[(1, -5)])),
        ("no partitions", commit(&group, &topic, &[])),
        ("a member that there is not", by(noted(0, NULL), &probe.name("x"), 1)),
        ("a retention time", commit(&group, &topic, &[(2, 4)]).with_retention_time_ms(3_600_000)),
    ];
    for (label, request) in cases {
        probe.ask(label, node, request).await;
    }
    probe.ask("fetch afterwards", node, read.clone().with_require_stable(version >= 7)).await;
    probe.ask("commit at a wrong broker", group.wrong_broker(), noted(0, NULL)).await;
    probe.ask("fetch at a wrong broker", group.wrong_broker(), read.clone()).await;
    probe.ask("fetch an unknown topic", node, committed(probe, &group, Some((&unknown, &[0])))).await;
    probe.ask("fetch odd partitions", node, committed(probe, &group, Some((&topic, &[0, 0, 9, -1])))).await;
    if version >= 2 {
        probe.ask("fetch everything", node, committed(probe, &group, None)).await;
    }
    if version >= 8 {
        let mut twice = read.clone();
        twice.groups.extend(read.groups.clone());
        probe.ask("fetch a group twice", node, twice).await;
    }
    probe.ask("delete the group", node, group.delete()).await;
    probe.ask("fetch from the deleted group", node, read).await;

    // Old clients that assign partitions by hand commit under an empty group id.
    let nameless = Group::find_exactly(probe, "").await?;
    probe.ask("commit under an empty id", nameless.coordinator, commit(&nameless, &topic, &[(0, 1)])).await;
    probe.ask("fetch under an empty id", nameless.coordinator, committed(probe, &nameless, Some((&topic, &[0])))).await;
    Ok(())
}

async fn by_classic_members(probe: &Probe) -> Result<()> {
    let (topic, group) = (Topic::create(probe, "t", 1, &[]).await?, Group::find(probe, "g").await?);
    let (node, mut member) = (group.coordinator, Classic::new(probe, &group, &topic.name));
    let at = |offset| commit(&group, &topic, &[(0, offset)]);
    let read = committed(probe, &group, Some((&topic, &[0])));
    member.instance = Some("one");
    member.enter("join").await;
    probe.ask("before syncing", node, by(at(1), &member.id, member.generation)).await;
    probe.ask("sync", node, member.sync(&[])).await;
    probe.ask("commit", node, by(at(2), &member.id, member.generation)).await;
    probe.ask("wrong generation", node, by(at(3), &member.id, 9)).await;
    probe.ask("no generation", node, by(at(4), &member.id, -1)).await;
    probe.ask("unknown member", node, by(at(5), &probe.name("x"), member.generation)).await;
    probe.ask("from outside", node, at(6)).await;
    if probe.version(ApiKey::OffsetCommit) >= 7 {
        let fenced = by(at(7), &probe.name("x"), member.generation).with_group_instance_id(Some("one".into()));
        probe.ask("fenced", node, fenced).await;
    }
    probe.ask("fetch", node, read.clone()).await;

    let mut second = Classic::new(probe, &group, &topic.name);
    second.get_id("second").await;
    let joined = probe.park("second joins", node, second.join()).await?;
    group.reach(probe, "PreparingRebalance").await?;
    probe.ask("in a rebalance", node, by(at(8), &member.id, member.generation)).await;
    probe.ask("first leaves", node, member.leave()).await;
    second.adopt(joined.await);
    probe.ask("second leaves", node, second.leave()).await;
    probe.ask("after leaving", node, by(at(9), &second.id, second.generation)).await;
    probe.ask("fetch from the empty group", node, read).await;
    probe.ask("from outside the empty group", node, at(10)).await;
    Ok(())
}

async fn by_consumers(probe: &Probe) -> Result<()> {
    let (topic, group) = (Topic::create(probe, "t", 1, &[]).await?, Group::assigning_at_once(probe, "g").await?);
    let (node, mut member) = (group.coordinator, Consumer::new(probe, &group, "m"));
    let at = |offset| commit(&group, &topic, &[(0, offset)]);
    let read = committed(probe, &group, Some((&topic, &[0])));
    probe.ask("before anyone joins", node, at(1)).await;
    member.send("join", member.join(&[&topic.name])).await;
    probe.ask("the offset outlives the change of protocol", node, read.clone()).await;
    let assigned_at = member.epoch;
    member
        .send(
            "a new epoch",
            member
                .join(&[&topic.name, &probe.name("unknown")])
                .with_member_epoch(assigned_at)
                .with_topic_partitions(None),
        )
        .await;
    let stranger = probe.name("x");
    let cases = [
        ("current epoch", &member.id, member.epoch),
        ("epoch of the assignment", &member.id, assigned_at),
        ("epoch before the assignment", &member.id, assigned_at - 1),
        ("future epoch", &member.id, 9),
        ("unknown member", &stranger, member.epoch),
    ];
    for (offset, (label, id, member_epoch)) in (2..).zip(cases) {
        probe.ask(&format!("commit, {label}"), node, by(at(offset), id, member_epoch)).await;
        if probe.version(ApiKey::OffsetFetch) >= 9 {
            let asking = message!(read.groups[0].clone(), OffsetFetchRequestGroup { member_id: id, member_epoch });
            probe.ask(&format!("fetch, {label}"), node, read.clone().with_groups(vec![asking])).await;
        }
    }
    probe.ask("from outside", node, at(10)).await;
    probe.ask("fetch from outside", node, read).await;
    probe.ask("leave", node, member.heartbeat().with_member_epoch(-1)).await;
    probe.ask("from outside the empty group", node, at(11)).await;
    Ok(())
}

async fn of_a_recreated_topic(probe: &Probe) -> Result<()> {
    let (old, group) = (Topic::create(probe, "t", 1, &[]).await?, Group::find(probe, "g").await?);
    let node = group.coordinator;
    probe.ask("commit", node, commit(&group, &old, &[(0, 5)])).await;
    old.delete(probe).await?;
    probe.ask("commit to the deleted topic", node, commit(&group, &old, &[(0, 6)])).await;
    let new = Topic::create(probe, "t", 1, &[]).await?;
    // The coordinator drops the offsets in its own time.
    let is_dropped = |answer: &OffsetFetchResponse| {
        let plain = answer.topics.iter().flat_map(|topic| &topic.partitions).map(|it| it.committed_offset);
        let topics = answer.groups.iter().flat_map(|group| &group.topics);
        plain.chain(topics.flat_map(|topic| &topic.partitions).map(|it| it.committed_offset)).all(|offset| offset < 0)
    };
    let read = committed(probe, &group, Some((&new, &[0])));
    probe.ask_until("fetch from the new topic", node, read.clone(), is_dropped).await;
    probe.ask("commit as if to the old one", node, commit(&group, &old, &[(0, 7)])).await;
    probe.ask("commit to the new one", node, commit(&group, &new, &[(0, 1)])).await;
    probe.ask("fetch as if from the old one", node, committed(probe, &group, Some((&old, &[0])))).await;
    probe.ask("fetch at the end", node, read).await;
    Ok(())
}

async fn deleting_offsets(probe: &Probe) -> Result<()> {
    let (used, idle) = (Topic::create(probe, "used", 1, &[]).await?, Topic::create(probe, "idle", 3, &[]).await?);
    let delete = |group: &Group, topic: &Topic, indexes: &[i32]| {
        let partition = |index: &i32| OffsetDeleteRequestPartition::default().with_partition_index(*index);
        let partitions: Vec<_> = indexes.iter().map(partition).collect();
        let topics = vec![message!(OffsetDeleteRequestTopic { name: &topic.name, partitions })];
        message!(OffsetDeleteRequest { group_id: &group.id, topics })
    };
    for kind in ["empty", "classic", "connect", "consumer"] {
        let group = Group::assigning_at_once(probe, kind).await?;
        let (node, label) = (group.coordinator, |label| format!("{kind}: {label}"));
        probe.call(node, &commit(&group, &used, &[(0, 1)])).await?;
        probe.call(node, &commit(&group, &idle, &[(0, 2), (1, 3)])).await?;
        let (mut classic, mut consumer) = (Classic::new(probe, &group, &used.name), Consumer::new(probe, &group, "m"));
        match kind {
            "classic" => classic.settle(kind, assignment(&used.name, &[0])).await,
            "connect" => {
                classic.protocol_type = kind;
                classic.settle(kind, "tasks".into()).await;
            }
            "consumer" => consumer.send(&label("join"), consumer.join(&[&used.name])).await,
            _ => {}
        }
        probe.ask(&label("subscribed topic"), node, delete(&group, &used, &[0])).await;
        probe.ask(&label("another topic"), node, delete(&group, &idle, &[0, 2, 9])).await;
        probe.ask(&label("unknown topic"), node, delete(&group, &Topic::unknown(probe), &[0])).await;
        probe.ask(&label("what is left"), node, committed(probe, &group, None)).await;
    }
    let (unknown, nameless) = (Group::find(probe, "unknown").await?, Group::find_exactly(probe, "").await?);
    probe.ask("unknown group", unknown.coordinator, delete(&unknown, &idle, &[0])).await;
    probe.ask("wrong broker", unknown.wrong_broker(), delete(&unknown, &idle, &[0])).await;
    probe.ask("empty group id", nameless.coordinator, delete(&nameless, &idle, &[0])).await;
    Ok(())
}
