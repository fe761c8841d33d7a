//! The newer group protocol, in which the coordinator assigns, and groups that mix it with the classic one.

use kafka_protocol::messages::consumer_protocol_subscription::TopicPartition;

use super::members::{Classic, Consumer, assignment, embed};
use super::prelude::*;

const LEAVE: i32 = -1;
const LEAVE_FOR_A_WHILE: i32 = -2;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(one_consumer, ConsumerGroupHeartbeat[..], ConsumerGroupDescribe[..]),
        scenario!(refused_heartbeats, ConsumerGroupHeartbeat[..], ConsumerGroupDescribe[..]),
        scenario!(two_consumers, ConsumerGroupHeartbeat[..], ConsumerGroupDescribe[..]),
        scenario!(static_consumers, ConsumerGroupHeartbeat[..], ConsumerGroupDescribe[..]),
        scenario!(patterns, ConsumerGroupHeartbeat[1..]),
        scenario!(mixed_group, ConsumerGroupHeartbeat[..], ConsumerGroupDescribe[..]),
    ]
}

async fn one_consumer(probe: &Probe) -> Result<()> {
    let (a, b) = (Topic::create(probe, "a", 2, &[]).await?, Topic::create(probe, "b", 1, &[]).await?);
    let group = Group::assigning_at_once(probe, "g").await?;
    let (node, mut member, late) = (group.coordinator, Consumer::new(probe, &group, "m"), probe.name("late"));
    if probe.version(ApiKey::ConsumerGroupHeartbeat) == 0 {
        // Only at this version does the coordinator choose ids.
        member.id.clear();
    }
    let join = message!(member.join(&[&a.name]), ConsumerGroupHeartbeatRequest { server_assignor: NULL, rack_id: "r" });
    member.send("join", join).await;
    member.send("acknowledge", member.acknowledge()).await;
    member.send("heartbeat", member.heartbeat()).await;
    probe.ask("described", node, group.describe_consumers().with_include_authorized_operations(true)).await;
    probe.ask("described as a classic group", node, group.describe()).await;
    group.list(probe, "listed", ListGroupsRequest::default()).await;
    probe.ask("deleted while in use", node, group.delete()).await;

    let subscribe = |member: &Consumer, subscribed_topic_names: &[&str]| {
        message!(member.heartbeat(), ConsumerGroupHeartbeatRequest { subscribed_topic_names })
    };
    member.send("one topic more, and one unknown", subscribe(&member, &[&a.name, &b.name, &late])).await;
    member.send("the answer was lost", member.acknowledge().with_member_epoch(member.epoch - 1)).await;
    member.send("one topic less", subscribe(&member, &[&b.name, &late])).await;
    member.send("not yet given up", member.heartbeat()).await;
    member.send("given up", member.acknowledge()).await;
    Topic::create(probe, "late", 1, &[]).await?;
    member.await_assignment("the unknown topic appears").await;
    member.send("join again under the same id", member.join(&[&b.name, &late])).await;
    probe.ask("leave", node, member.heartbeat().with_member_epoch(LEAVE)).await;
    probe.ask("heartbeat after leaving", node, member.heartbeat()).await;
    probe.ask("described when empty", node, group.describe_consumers()).await;
    probe.ask("deleted", node, group.delete()).await;
    probe.ask("described when deleted", node, group.describe_consumers()).await;
    Ok(())
}

async fn refused_heartbeats(probe: &Probe) -> Result<()> {
    let (topic, group) = (Topic::create(probe, "t", 1, &[]).await?, Group::assigning_at_once(probe, "g").await?);
    let (node, mut member) = (group.coordinator, Consumer::new(probe, &group, "m"));
    let (join, nameless) = (member.join(&[&topic.name]), Group::find_exactly(probe, "").await?);
    probe.ask("wrong broker", group.wrong_broker(), join.clone()).await;
    probe.ask("wrong broker, described", group.wrong_broker(), group.describe_consumers()).await;
    probe.ask("empty group id", nameless.coordinator, join.clone().with_group_id(Default::default())).await;
    probe.ask("empty group id, described", nameless.coordinator, nameless.describe_consumers()).await;
    let cases = [
        ("unknown group", member.heartbeat().with_member_epoch(1)),
        ("leaving an unknown group", member.heartbeat().with_member_epoch(LEAVE)),
        ("no rebalance timeout", join.clone().with_rebalance_timeout_ms(-1)),
        ("no subscription", join.clone().with_subscribed_topic_names(None)),
        ("null partitions", join.clone().with_topic_partitions(None)),
        ("owning partitions already", join.clone().with_topic_partitions(Some(vec![Default::default()]))),
        ("unknown assignor", join.clone().with_server_assignor(Some("sticky".into()))),
        ("empty instance id", join.clone().with_instance_id(Some("".into()))),
        ("empty rack", join.clone().with_rack_id(Some("".into()))),
    ];
    for (label, request) in cases {
        probe.ask(label, node, request).await;
    }
    if probe.version(ApiKey::ConsumerGroupHeartbeat) >= 1 {
        probe.ask("joining without an id", node, join.clone().with_member_id("".into())).await;
    }
    member.send("join", join).await;
    let stranger = Consumer::new(probe, &group, "x").heartbeat();
    let cases = [
        ("unknown member", stranger.clone().with_member_epoch(member.epoch)),
        ("unknown member leaves", stranger.with_member_epoch(LEAVE)),
        ("empty member id", member.heartbeat().with_member_id("".into())),
        ("future epoch", member.heartbeat().with_member_epoch(9)),
        ("meaningless epoch", member.heartbeat().with_member_epoch(-3)),
        ("static leave without an instance", member.heartbeat().with_member_epoch(LEAVE_FOR_A_WHILE)),
        ("the member is undisturbed", member.heartbeat()),
        ("joining with an empty subscription", Consumer::new(probe, &group, "idle").join(&[])),
    ];
    for (label, request) in cases {
        probe.ask(label, node, request).await;
    }
    let twice: &[&str] = &[&group.id, &group.id];
    probe.ask("described twice", node, message!(ConsumerGroupDescribeRequest { group_ids: twice })).await;
    Ok(())
}

async fn two_consumers(probe: &Probe) -> Result<()> {
    let (topic, group) = (Topic::create(probe, "t", 4, &[]).await?, Group::assigning_at_once(probe, "g").await?);
    let node = group.coordinator;
    // Instance ids fix the order in which the range assignor takes the members.
    let [mut first, mut second] = [("m1", "one"), ("m2", "two")].map(|(name, instance)| {
        let mut member = Consumer::new(probe, &group, name);
        member.instance = Some(instance);
        member
    });
    first.send("first joins", first.join(&[&topic.name])).await;
    first.send("first has everything", first.acknowledge()).await;
    let first_epoch = first.epoch;
    second.send("second joins", second.join(&[&topic.name])).await;
    probe.ask("described before revoking", node, group.describe_consumers()).await;
    first.send("first is told to revoke", first.heartbeat()).await;
    second.send("second still waits", second.heartbeat()).await;
    probe.ask("described while revoking", node, group.describe_consumers()).await;
    group.list(probe, "listed while revoking", ListGroupsRequest::default()).await;
    first.send("first has revoked", first.acknowledge()).await;
    second.send("second gets its share", second.heartbeat()).await;
    second.send("second acknowledges", second.acknowledge()).await;
    probe.ask("described when stable", node, group.describe_consumers()).await;
    probe.ask("previous epoch, partitions unsaid", node, first.heartbeat().with_member_epoch(first_epoch)).await;
    probe.ask("second leaves", node, second.heartbeat().with_member_epoch(LEAVE)).await;
    first.send("first gets everything back", first.heartbeat()).await;
    probe.ask("an epoch before the previous", node, first.acknowledge().with_member_epoch(first_epoch)).await;
    probe.ask("described at the end", node, group.describe_consumers()).await;
    Ok(())
}

async fn static_consumers(probe: &Probe) -> Result<()> {
    let (topic, group) = (Topic::create(probe, "t", 2, &[]).await?, Group::assigning_at_once(probe, "g").await?);
    let node = group.coordinator;
    let [mut old, mut new] = ["old", "new"].map(|name| Consumer::new(probe, &group, name));
    (old.instance, new.instance) = (Some("one"), Some("one"));
    old.send("join", old.join(&[&topic.name])).await;
    probe.ask("the instance is taken", node, new.join(&[&topic.name])).await;
    probe.ask("unknown instance", node, old.heartbeat().with_instance_id(Some("two".into()))).await;
    probe.ask("leave for a while", node, old.heartbeat().with_member_epoch(LEAVE_FOR_A_WHILE)).await;
    probe.ask("described while away", node, group.describe_consumers()).await;
    new.send("come back", new.join(&[&topic.name])).await;
    probe.ask("fenced heartbeat", node, old.heartbeat()).await;
    probe.ask("fenced leave", node, old.heartbeat().with_member_epoch(LEAVE_FOR_A_WHILE)).await;
    probe.ask("described when back", node, group.describe_consumers()).await;
    let mut removal = Classic::new(probe, &group, &topic.name);
    removal.instance = Some("one");
    probe.ask("removed by an administrator", node, removal.leave()).await;
    probe.ask("heartbeat when removed", node, new.heartbeat()).await;
    Ok(())
}

async fn patterns(probe: &Probe) -> Result<()> {
    for name in ["in-1", "in-2", "main-3"] {
        Topic::create(probe, name, 1, &[]).await?;
    }
    let group = Group::assigning_at_once(probe, "g").await?;
    let mut member = Consumer::new(probe, &group, "m");
    let join = member.join(&[]).with_subscribed_topic_names(None);
    let matching =
        |pattern: &str| message!(join.clone(), ConsumerGroupHeartbeatRequest { subscribed_topic_regex: pattern });
    member.send("bad pattern", matching("(")).await;
    member.send("join", matching(&probe.name("in-.*"))).await;
    member.await_assignment("the pattern is resolved").await;
    probe.ask("described", group.coordinator, group.describe_consumers()).await;
    member.send("pattern dropped", member.heartbeat().with_subscribed_topic_regex(Some("".into()))).await;
    Ok(())
}

/// A rolling upgrade from the classic protocol, and the way back.
async fn mixed_group(probe: &Probe) -> Result<()> {
    let (a, b) = (Topic::create(probe, "a", 2, &[]).await?, Topic::create(probe, "b", 1, &[]).await?);
    let group = Group::assigning_at_once(probe, "g").await?;
    let (node, mut classic) = (group.coordinator, Classic::new(probe, &group, &a.name));
    let mut consumer = Consumer::new(probe, &group, "m");
    classic.settle("classic", assignment(&a.name, &[0, 1])).await;
    probe.ask("a classic group described as a newer one", node, group.describe_consumers()).await;
    probe.ask("heartbeat of a stranger", node, consumer.heartbeat().with_member_epoch(1)).await;
    consumer.send("consumer joins", consumer.join(&[&b.name])).await;
    probe.ask("described when upgraded", node, group.describe_consumers()).await;
    probe.ask("classic is told to join again", node, classic.heartbeat()).await;
    let owned_partitions = vec![message!(TopicPartition { topic: &a.name, partitions: vec![0, 1] })];
    let topics: &[&str] = &[&a.name];
    classic.protocols[0].1 = embed(&message!(ConsumerProtocolSubscription { topics, owned_partitions }));
    classic.enter("classic joins again").await;
    probe.ask("classic syncs at a wrong generation", node, classic.sync(&[]).with_generation_id(99)).await;
    probe.ask("classic gets its share", node, classic.sync(&[])).await;
    probe.ask("classic heartbeat", node, classic.heartbeat()).await;
    let mut worker = Classic::new(probe, &group, &a.name);
    worker.protocol_type = "connect";
    probe.ask("another protocol type", node, worker.join()).await;
    probe.ask("described when mixed", node, group.describe_consumers()).await;
    probe.ask("consumer leaves", node, consumer.heartbeat().with_member_epoch(LEAVE)).await;
    group.list(probe, "listed when downgraded", ListGroupsRequest::default()).await;
    probe.ask("classic heartbeat when downgraded", node, classic.heartbeat()).await;
    classic.settle("classic, alone again,", assignment(&a.name, &[0, 1])).await;

    let tasks = Group::find(probe, "tasks").await?;
    let mut worker = Classic::new(probe, &tasks, &a.name);
    worker.protocol_type = "connect";
    worker.settle("a worker", "tasks".into()).await;
    probe.ask("a consumer joins workers", tasks.coordinator, Consumer::new(probe, &tasks, "m").join(&[&a.name])).await;
    Ok(())
}
