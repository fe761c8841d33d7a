//! The classic group protocol, and listing, describing and deleting groups.

use bytes::Bytes;
use kafka_protocol::messages::leave_group_request::MemberIdentity;

use super::members::{Classic, assignment};
use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(one_member, JoinGroup[..], SyncGroup[..], Heartbeat[..], LeaveGroup[..]),
        scenario!(refused_joins, JoinGroup[..]),
        scenario!(strangers, SyncGroup[..], Heartbeat[..], LeaveGroup[..]),
        scenario!(two_members, JoinGroup[..], SyncGroup[..], Heartbeat[..], LeaveGroup[..], DescribeGroups[..]),
        scenario!(slow_member, JoinGroup[1..]),
        scenario!(static_members, JoinGroup[5..], SyncGroup[3..], Heartbeat[3..], LeaveGroup[3..], DescribeGroups[4..]),
        scenario!(administration, DescribeGroups[..], ListGroups[..], DeleteGroups[..]),
    ]
}

/// The coordinator does not look at the topics of a classic group, so none is created.
const TOPIC: &str = "t";

fn share(partitions: &[i32]) -> Bytes {
    assignment(TOPIC, partitions)
}

async fn one_member(probe: &Probe) -> Result<()> {
    let group = Group::find(probe, "g").await?;
    let (node, mut member) = (group.coordinator, Classic::new(probe, &group, TOPIC));
    member.enter("join").await;
    probe.ask("heartbeat before syncing", node, member.heartbeat()).await;
    member.enter("join again before syncing").await;
    probe.ask("sync at a wrong generation", node, member.sync(&[]).with_generation_id(9)).await;
    if probe.version(ApiKey::SyncGroup) >= 5 {
        probe.ask("sync of another type", node, member.sync(&[]).with_protocol_type(Some("connect".into()))).await;
        probe.ask("sync of another protocol", node, member.sync(&[]).with_protocol_name(Some("sticky".into()))).await;
    }
    probe.ask("sync", node, member.sync(&[(&member.id, share(&[0])), ("stranger", share(&[1]))])).await;
    probe.ask("sync again", node, member.sync(&[(&member.id, share(&[2]))])).await;
    probe.ask("heartbeat", node, member.heartbeat()).await;
    probe.ask("heartbeat at an old generation", node, member.heartbeat().with_generation_id(0)).await;
    probe.ask("heartbeat at a future generation", node, member.heartbeat().with_generation_id(9)).await;
    member.enter("the leader joins again").await;
    probe.ask("sync with nothing for itself", node, member.sync(&[])).await;
    probe.ask("leave", node, member.leave()).await;
    probe.ask("leave again", node, member.leave()).await;
    probe.ask("heartbeat after leaving", node, member.heartbeat()).await;
    probe.ask("join with the old id", node, member.join()).await;

    let mut worker = Classic::new(probe, &group, TOPIC);
    (worker.protocol_type, worker.protocols) = ("connect", vec![("sessioned", "opaque".into())]);
    worker.settle("another type of member", "tasks".into()).await;
    probe.ask("described", node, group.describe()).await;
    Ok(())
}

async fn refused_joins(probe: &Probe) -> Result<()> {
    let group = Group::find(probe, "g").await?;
    let (node, mut member) = (group.coordinator, Classic::new(probe, &group, TOPIC));
    let (join, nameless) = (member.join(), Group::find_exactly(probe, "").await?);
    probe.ask("wrong broker", group.wrong_broker(), join.clone()).await;
    probe.ask("empty group id", nameless.coordinator, join.clone().with_group_id(Default::default())).await;
    let cases = [
        (
            "unknown member of an unknown group",
            message!(join.clone(), JoinGroupRequest { member_id: &probe.name("x") }),
        ),
        ("session too short", join.clone().with_session_timeout_ms(5999)),
        ("session too long", join.clone().with_session_timeout_ms(1_800_001)),
        ("no protocols", join.clone().with_protocols(vec![])),
        ("no protocol type", join.clone().with_protocol_type("".into())),
    ];
    for (label, request) in cases {
        probe.ask(label, node, request).await;
    }
    member.settle("a member", share(&[0])).await;
    let mut other_protocol = join.clone();
    other_protocol.protocols[0].name = "sticky".into();
    probe.ask("no protocol in common", node, other_protocol).await;
    probe.ask("another protocol type", node, join.clone().with_protocol_type("connect".into())).await;
    probe.ask("unknown member", node, message!(join, JoinGroupRequest { member_id: &probe.name("x") })).await;
    probe.ask("the member is undisturbed", node, member.heartbeat()).await;
    Ok(())
}

async fn strangers(probe: &Probe) -> Result<()> {
    let (group, nameless) = (Group::find(probe, "g").await?, Group::find_exactly(probe, "").await?);
    let try_all = async |label: &str, group: &Group, node: i32, id: &str| {
        let mut stranger = Classic::new(probe, group, TOPIC);
        (stranger.id, stranger.generation) = (id.into(), 1);
        probe.ask(&format!("{label}, sync"), node, stranger.sync(&[])).await;
        probe.ask(&format!("{label}, heartbeat"), node, stranger.heartbeat()).await;
        probe.ask(&format!("{label}, leave"), node, stranger.leave()).await;
    };
    let id = probe.name("x");
    try_all("unknown group", &group, group.coordinator, &id).await;
    try_all("empty group id", &nameless, nameless.coordinator, &id).await;
    try_all("wrong broker", &group, group.wrong_broker(), &id).await;
    let mut member = Classic::new(probe, &group, TOPIC);
    member.settle("a member", share(&[0])).await;
    try_all("unknown member", &group, group.coordinator, &id).await;
    try_all("empty member id", &group, group.coordinator, "").await;
    let mut pending = Classic::new(probe, &group, TOPIC);
    pending.get_id("a newcomer").await;
    try_all("newcomer with only an id", &group, group.coordinator, &pending.id).await;
    if probe.version(ApiKey::LeaveGroup) >= 3 {
        probe.ask("nobody leaves", group.coordinator, member.leave().with_members(vec![])).await;
        let mut request = member.leave();
        request.members.push(message!(request.members[0].clone(), MemberIdentity { member_id: &id }));
        probe.ask("a member and a stranger leave", group.coordinator, request).await;
    }
    Ok(())
}

/// Brings `second` into the stable group of `first`, as far as the end of the joins.
async fn join_second(probe: &Probe, group: &Group, first: &mut Classic<'_>, second: &mut Classic<'_>) -> Result<()> {
    second.get_id("second").await;
    let joined = probe.park("second joins", group.coordinator, second.join()).await?;
    group.reach(probe, "PreparingRebalance").await?;
    probe.ask("heartbeat in a rebalance", group.coordinator, first.heartbeat()).await;
    probe.ask("sync in a rebalance", group.coordinator, first.sync(&[])).await;
    probe.ask("described while joining", group.coordinator, group.describe()).await;
    first.enter("first joins again").await;
    second.adopt(joined.await);
    Ok(())
}

async fn sync_both(probe: &Probe, node: i32, first: &Classic<'_>, second: &Classic<'_>) -> Result<()> {
    let synced = probe.park("second syncs", node, second.sync(&[])).await?;
    probe.ask("first assigns", node, first.sync(&[(&first.id, share(&[0])), (&second.id, share(&[1]))])).await;
    synced.await;
    Ok(())
}

async fn two_members(probe: &Probe) -> Result<()> {
    let group = Group::find(probe, "g").await?;
    let (node, mut first) = (group.coordinator, Classic::new(probe, &group, TOPIC));
    let mut second = first.clone();
    // The group has to fall back to the one protocol that both know.
    first.protocols.insert(0, ("sticky", first.protocols[0].1.clone()));
    first.settle("first", share(&[0, 1])).await;
    join_second(probe, &group, &mut first, &mut second).await?;
    first.protocols.remove(0);
    probe.ask("described while syncing", node, group.describe()).await;
    sync_both(probe, node, &first, &second).await?;
    probe.ask("described when stable", node, group.describe()).await;
    second.enter("a follower joins again unchanged").await;
    probe.ask("which starts no rebalance", node, first.heartbeat()).await;

    second.protocols = Classic::new(probe, &group, "other").protocols;
    let joined = probe.park("a follower joins with another subscription", node, second.join()).await?;
    group.reach(probe, "PreparingRebalance").await?;
    probe.ask("the leader leaves instead of joining", node, first.leave()).await;
    second.adopt(joined.await);
    probe.ask("the new leader syncs", node, second.sync(&[(&second.id, share(&[0]))])).await;
    probe.ask("described at the end", node, group.describe()).await;
    Ok(())
}

async fn slow_member(probe: &Probe) -> Result<()> {
    let group = Group::find(probe, "g").await?;
    let (node, mut first) = (group.coordinator, Classic::new(probe, &group, TOPIC));
    let mut second = first.clone();
    // The same timeout bounds the wait for the sync, so it cannot be very short.
    let hasty = |member: &Classic| member.join().with_rebalance_timeout_ms(2000);
    first.get_id("first").await;
    first.adopt(probe.ask("first joins", node, hasty(&first)).await);
    probe.ask("first syncs", node, first.sync(&[])).await;
    second.get_id("second").await;
    probe.ask("second joins and first never does", node, hasty(&second)).await;
    probe.ask("first was dropped", node, first.heartbeat()).await;
    Ok(())
}

async fn static_members(probe: &Probe) -> Result<()> {
    let group = Group::find(probe, "g").await?;
    let node = group.coordinator;
    let instance = |name| {
        let mut member = Classic::new(probe, &group, TOPIC);
        member.instance = Some(name);
        member
    };
    let (mut first, mut second) = (instance("one"), instance("two"));
    first.settle("first", share(&[0, 1])).await;
    join_second(probe, &group, &mut first, &mut second).await?;
    sync_both(probe, node, &first, &second).await?;

    let (mut new_first, mut new_second) = (instance("one"), instance("two"));
    new_second.enter("the follower restarts").await;
    probe.ask("and has its old share", node, new_second.sync(&[])).await;
    new_first.enter("the leader restarts").await;
    probe.ask("and has its old share too", node, new_first.sync(&[])).await;
    probe.ask("there was no rebalance", node, new_second.heartbeat()).await;
    probe.ask("fenced join", node, first.join()).await;
    probe.ask("fenced sync", node, first.sync(&[])).await;
    probe.ask("fenced heartbeat", node, first.heartbeat()).await;
    probe.ask("fenced leave", node, first.leave()).await;
    probe.ask("heartbeat without the instance", node, new_first.heartbeat().with_group_instance_id(None)).await;
    let misnamed = message!(new_first.heartbeat(), HeartbeatRequest { group_instance_id: "three" });
    probe.ask("heartbeat of an unknown instance", node, misnamed).await;
    probe.ask("described", node, group.describe()).await;
    probe.ask("an unknown instance is removed", node, instance("three").leave()).await;
    probe.ask("an instance is removed", node, instance("two").leave()).await;
    probe.ask("which starts a rebalance", node, new_first.heartbeat()).await;
    new_first.enter("the last one joins again").await;
    Ok(())
}

async fn administration(probe: &Probe) -> Result<()> {
    let group = Group::find(probe, "g").await?;
    let (node, mut member) = (group.coordinator, Classic::new(probe, &group, TOPIC));
    let inspect = async |label: &str| {
        probe.ask(&format!("{label}, described"), node, group.describe()).await;
        group.list(probe, &format!("{label}, listed"), ListGroupsRequest::default()).await;
    };
    inspect("unknown").await;
    probe.ask("unknown, deleted", node, group.delete()).await;
    member.settle("a member", share(&[0])).await;
    inspect("stable").await;
    probe.ask("stable, deleted", node, group.delete()).await;
    probe.ask("wrong broker, described", group.wrong_broker(), group.describe()).await;
    probe.ask("wrong broker, deleted", group.wrong_broker(), group.delete()).await;
    let twice: &[&str] = &[&group.id, &group.id];
    probe.ask("twice, described", node, message!(DescribeGroupsRequest { groups: twice })).await;
    probe.ask("no groups, described", node, DescribeGroupsRequest::default()).await;
    if probe.version(ApiKey::DescribeGroups) >= 3 {
        probe.ask("operations", node, group.describe().with_include_authorized_operations(true)).await;
    }
    if probe.version(ApiKey::ListGroups) >= 4 {
        for state in ["Stable", "stable", "Empty", "Nonsense"] {
            group
                .list(probe, &format!("state {state}"), message!(ListGroupsRequest { states_filter: &[state][..] }))
                .await;
        }
    }
    if probe.version(ApiKey::ListGroups) >= 5 {
        for kind in ["classic", "Classic", "consumer", "nonsense"] {
            group.list(probe, &format!("type {kind}"), message!(ListGroupsRequest { types_filter: &[kind][..] })).await;
        }
    }
    probe.ask("the member leaves", node, member.leave()).await;
    inspect("empty").await;
    probe.ask("empty, deleted twice at once", node, message!(DeleteGroupsRequest { groups_names: twice })).await;
    inspect("deleted").await;
    Classic::new(probe, &group, TOPIC).enter("generations start again").await;
    Ok(())
}
