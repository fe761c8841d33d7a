//! Consumer groups and committed offsets.

use std::rc::Rc;

use futures_util::future::join;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, DeleteGroupsRequest, ListGroupsRequest, OffsetCommitRequest,
};
use ringwake_runtime::sleep;
use ringwake_wire::client::{ClientError, Cluster, Group, Offsets, TopicSpec};
use ringwake_wire::codec::{text, topic_name};
use ringwake_wire::{ErrorCode, NodeId, Offset};

use crate::cluster::{PATIENCE, Settings, Sim, TOPIC, address, ms, scenario_on};
use crate::events;
use crate::members::Protocol::{Classic, Consumer};
use crate::members::{Place, SHORT_SESSIONS, Team, await_even_shares};
use crate::requests::{ALL, Answer, call, fetch_request, fetch_with, keyed, outcome, produce_to};

const OFFSETS_TOPIC: &str = "__consumer_offsets";
const PARTITIONS: usize = 6;

fn group_scenario(settings: Settings<'static>, story: impl AsyncFn(&Sim, Rc<Team>) + Copy + 'static) {
    let settings = [SHORT_SESSIONS, settings].concat().leak();
    scenario_on(&["broker", "broker", "broker", "controller"], settings, async move |sim| {
        let spec = TopicSpec {
            name: TOPIC.into(),
            partitions: PARTITIONS as i32,
            replication_factor: 3,
            ..TopicSpec::default()
        };
        sim.client.create_topic(&spec).await.unwrap();
        assert_eq!(committed(sim, "g").await, None);
        story(sim, Team::new(&sim.client, "g")).await;
    });
}

fn of_first_partition(offset: i64) -> Offsets {
    [(TOPIC.into(), [(0, Offset(offset))].into())].into()
}

async fn commit(sim: &Sim, group: &str, offset: i64) -> Answer<()> {
    Group::new(&sim.client, group).commit(&of_first_partition(offset)).await.map_err(|error| match error {
        ClientError::Refused(refusal) => refusal.kind(),
        ClientError::Io(_) => ErrorCode::NetworkException,
    })
}

async fn committed(sim: &Sim, group: &str) -> Option<i64> {
    let group = Group::new(&sim.client, group);
    Cluster::retry(PATIENCE, async || group.offsets().await).await.unwrap().get(TOPIC).map(|offsets| offsets[&0].0)
}

/// The coordinator first.
async fn offsets_replicas(sim: &Sim) -> Vec<i32> {
    let partition =
        Cluster::retry(PATIENCE, async || sim.client.describe(OFFSETS_TOPIC).await).await.unwrap().remove(0);
    let mut replicas = Vec::from_iter(partition.replicas.iter().map(|node| node.0));
    replicas.sort_by_key(|id| Some(NodeId(*id)) != partition.leader);
    replicas
}

#[test]
fn members_share_the_partitions_and_a_silent_one_loses_its_share() {
    for protocol in [Classic, Consumer] {
        group_scenario(&[], async move |sim, team| {
            let [first, second] = [(); 2].map(|()| team.add(protocol, None));
            await_even_shares(&[&first, &second], PARTITIONS).await;
            let third = team.add(protocol, None);
            let gone = await_even_shares(&[&third, &first, &second], PARTITIONS).await.remove(0);
            assert_eq!(commit(sim, "g", 1).await, Err(ErrorCode::UnknownMemberId));
            drop(third);
            let place = await_even_shares(&[&first, &second], PARTITIONS).await.remove(0);
            assert_eq!(events::count("member_expiry"), 1);
            assert_eq!(
                (first.commit_from(&place, 2).await, first.commit_from(&gone, 3).await),
                (Ok(()), Err(ErrorCode::UnknownMemberId))
            );
            assert!(first.commit_from(&Place { epoch: place.epoch + 1, ..place }, 4).await.is_err());
            assert_eq!(committed(sim, "g").await, Some(2));
        });
    }
}

#[test]
fn a_group_and_its_offsets_outlive_their_coordinator_with_no_rebalance() {
    for protocol in [Classic, Consumer] {
        group_scenario(&[], async move |sim, team| {
            let [first, second] = [(); 2].map(|()| team.add(protocol, None));
            let places = await_even_shares(&[&first, &second], PARTITIONS).await;
            assert_eq!(first.commit_from(&places[0], 7).await, Ok(()));
            sim.wipe(offsets_replicas(sim).await[0]);
            sleep(ms(10_000)).await;
            assert_eq!((vec![first.place(), second.place()], committed(sim, "g").await), (places.clone(), Some(7)));
            sim.nodes.iter().for_each(|node| node.machine.cut_power());
            sim.start_all().await;
            sleep(ms(10_000)).await;
            assert_eq!((vec![first.place(), second.place()], committed(sim, "g").await), (places, Some(7)));
        });
    }
}

#[test]
fn a_static_member_that_restarts_gets_its_share_back_with_no_rebalance() {
    group_scenario(&[], async |_, team| {
        let [first, second] = ["one", "two"].map(|id| team.add(Classic, Some(id)));
        let before = await_even_shares(&[&first, &second], PARTITIONS).await;
        drop(first);
        let first = team.add(Classic, Some("one"));
        let after = await_even_shares(&[&first, &second], PARTITIONS).await;
        assert_eq!((&after[0].partitions, &after[1]), (&before[0].partitions, &before[1]));
        assert_ne!(after[0].member_id, before[0].member_id);
    });
}

#[test]
fn a_running_group_changes_protocol_both_ways() {
    group_scenario(&[], async |sim, team| {
        team.is_mixed.set(true);
        let group_type = async || {
            call(offsets_replicas(sim).await[0], &ListGroupsRequest::default())
                .await
                .unwrap()
                .groups
                .remove(0)
                .group_type
        };
        let [first, second] = [(); 2].map(|()| team.add(Classic, None));
        await_even_shares(&[&first, &second], PARTITIONS).await;
        let third = team.add(Consumer, None);
        await_even_shares(&[&first, &second, &third], PARTITIONS).await;
        assert_eq!(group_type().await, text("consumer"));
        drop(third);
        await_even_shares(&[&first, &second], PARTITIONS).await;
        assert_eq!(group_type().await, text("classic"));
    });
}

#[test]
fn a_commit_is_answered_and_shown_only_once_it_is_replicated() {
    group_scenario(&[], async |sim, _| {
        let (group, replicas) = (Group::new(&sim.client, "g"), offsets_replicas(sim).await);
        let reader = Group::new(&sim.client, "g");
        assert!(group.commit(&of_first_partition(1)).await.is_ok() && reader.offsets().await.is_ok());
        sim.isolate(replicas[0]);
        let read_later = async {
            sleep(ms(100)).await;
            reader.offsets().await
        };
        let (written, read) = join(group.commit(&of_first_partition(2)), read_later).await;
        assert!(written.is_err() && read.is_err());
        sim.machine(replicas[0]).kill();
        assert_eq!(committed(sim, "g").await, Some(1));
    });
}

#[test]
fn rule_12_a_commit_is_refused_below_min_isr() {
    group_scenario(&[], async |sim, _| {
        assert_eq!(commit(sim, "g", 1).await, Ok(()));
        let replicas = offsets_replicas(sim).await;
        for id in &replicas[1..] {
            sim.stop(*id).await;
        }
        assert_eq!(committed(sim, "g").await, Some(1));
        let group = Group::new(&Cluster::new(vec![address(replicas[0])]), "g");
        assert!(group.commit(&of_first_partition(2)).await.is_err());
        sim.start_all().await;
        assert_eq!(committed(sim, "g").await, Some(1));
    });
}

#[test]
fn offsets_expire_once_their_group_has_been_empty_for_long_enough() {
    for protocol in [Classic, Consumer] {
        group_scenario(
            &[("offsets.retention.minutes", "1"), ("offsets.retention.check.interval.ms", "1000")],
            async move |sim, team| {
                assert_eq!((commit(sim, "g", 1).await, commit(sim, "alone", 2).await), (Ok(()), Ok(())));
                let member = team.add(protocol, None);
                sleep(ms(55_000)).await;
                assert_eq!(committed(sim, "alone").await, Some(2));
                sleep(ms(10_000)).await;
                assert_eq!((committed(sim, "g").await, committed(sim, "alone").await), (Some(1), None));
                drop(member);
                sleep(ms(55_000)).await;
                assert_eq!(committed(sim, "g").await, Some(1));
                sleep(ms(15_000)).await;
                sim.machine(offsets_replicas(sim).await[0]).kill();
                assert_eq!(committed(sim, "g").await, None);
            },
        );
    }
}

#[test]
fn a_recreated_topic_has_no_offsets() {
    group_scenario(&[], async |sim, _| {
        assert_eq!(commit(sim, "g", 5).await, Ok(()));
        sim.client.delete_topic(TOPIC).await.unwrap();
        sim.create(TOPIC, &[1], &[]).await;
        assert_eq!(committed(sim, "g").await, None);
    });
}

#[test]
fn the_topic_of_the_groups_is_compacted_and_closed_to_clients() {
    group_scenario(&[("log.cleaner.backoff.ms", "500"), ("log.roll.ms", "500")], async |sim, _| {
        for offset in 0..100 {
            assert_eq!(commit(sim, "g", offset).await, Ok(()));
        }
        let coordinator = offsets_replicas(sim).await[0];
        assert_eq!(
            produce_to(coordinator, OFFSETS_TOPIC, ALL, keyed(&["a=1"], None)).await,
            Err(ErrorCode::InvalidTopicException)
        );
        sleep(ms(3000)).await;
        assert_eq!(fetch_with(coordinator, &fetch_request(OFFSETS_TOPIC, 0)).await.unwrap().len(), 1);
        sim.machine(coordinator).kill();
        assert_eq!(committed(sim, "g").await, Some(99));
    });
}

#[test]
fn groups_stay_within_their_memory_and_those_there_go_on() {
    group_scenario(&[("group.memory.bytes", "30000")], async |sim, _| {
        let mut count = 0;
        while commit(sim, &count.to_string(), 1).await.is_ok() {
            count += 1;
        }
        assert!((5..60).contains(&count), "{count}");
        assert_eq!(commit(sim, "0", 2).await, Ok(()));
        let deletion = DeleteGroupsRequest::default().with_groups_names(vec![text("1").into(), text("2").into()]);
        call(offsets_replicas(sim).await[0], &deletion).await.unwrap();
        assert_eq!((commit(sim, "new", 1).await, committed(sim, "1").await), (Ok(()), None));
    });
}

#[test]
fn a_small_commit_cannot_write_without_bound() {
    group_scenario(&[], async |sim, _| {
        let group = Group::new(&sim.client, &"g".repeat(32_000));
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(TOPIC))
            .with_partitions(vec![Default::default(); 4000]);
        let answer = group
            .ask(&OffsetCommitRequest::default().with_group_id(group.id.clone()).with_topics(vec![topic]))
            .await
            .unwrap();
        assert_eq!(outcome(answer.topics[0].partitions[0].error_code, ()), Err(ErrorCode::InvalidCommitOffsetSize));
    });
}

/// Joins with a pattern, or beats in `epoch`. Gives the member's epoch and how many partitions it has.
async fn beat(group: &Group, (member, instance): (&str, Option<&str>), pattern: &str, epoch: i32) -> (i32, usize) {
    let request = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group.id.clone())
        .with_member_id(text(member))
        .with_instance_id(instance.map(text))
        .with_member_epoch(epoch)
        .with_rebalance_timeout_ms(60_000)
        .with_subscribed_topic_regex(Some(text(pattern)))
        .with_topic_partitions(Some(vec![]));
    let ask =
        async || group.ask(&request).await.and_then(|answer| Ok(group.check(answer.error_code).map(|()| answer)?));
    let answer = Cluster::retry(PATIENCE, ask).await.unwrap();
    let topics = answer.assignment.into_iter().flat_map(|assignment| assignment.topic_partitions);
    (answer.member_epoch, topics.map(|topic| topic.partitions.len()).sum())
}

#[test]
fn a_pattern_follows_the_topics_and_is_not_new_to_a_new_coordinator() {
    group_scenario(&[], async |sim, _| {
        let (group, first) = (Group::new(&sim.client, "g"), ("first", None));
        assert_eq!(
            (beat(&group, first, "t.*", 0).await, beat(&group, first, "t.*", 2).await),
            ((2, 0), (3, PARTITIONS))
        );
        sim.create("two", &[1], &[]).await;
        assert_eq!(beat(&group, first, "t.*", 3).await, (4, PARTITIONS + 1));
        sim.client.delete_topic("two").await.unwrap();
        sleep(ms(100)).await;
        assert_eq!(beat(&group, first, "t.*", 4).await, (5, PARTITIONS));
        sim.machine(offsets_replicas(sim).await[0]).kill();
        assert_eq!(
            (beat(&group, ("second", None), "t.*", 0).await, beat(&group, first, "t.*", 5).await),
            ((6, 0), (6, PARTITIONS / 2))
        );
    });
}

#[test]
fn a_member_that_takes_over_an_instance_lets_go_of_what_it_held() {
    group_scenario(&[], async |sim, _| {
        let group = Group::new(&sim.client, "g");
        let (epoch, _) = beat(&group, ("b", None), TOPIC, 0).await;
        assert_eq!(beat(&group, ("b", None), TOPIC, epoch).await.1, PARTITIONS);
        for epoch in [0, -2] {
            beat(&group, ("a", Some("instance")), TOPIC, epoch).await;
        }
        assert_eq!(beat(&group, ("b", Some("instance")), TOPIC, 0).await.1, PARTITIONS);
    });
}
