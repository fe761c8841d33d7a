//! Moving replicas, and removing brokers.

use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest, UnregisterBrokerRequest,
};
use ringwake_runtime::sync::race;
use ringwake_runtime::{now, random, sleep};
use ringwake_wire::client::TopicSpec;
use ringwake_wire::codec::topic_name;
use ringwake_wire::{ErrorCode, NodeId};

use crate::cluster::{Sim, TOPIC, eventually, ms, scenario_on};
use crate::requests::{ALL, Answer, EVERY_BROKER, THE_TOPIC, call, outcome, produce};

const FIVE_BROKERS: &[&str] = &["broker", "broker", "broker", "broker", "broker", "controller"];
const LEADER_RATE: &str = "leader.replication.throttled.rate";
const FOLLOWER_RATE: &str = "follower.replication.throttled.rate";

/// `None` cancels.
pub async fn reassign(asked: i32, topic: &str, index: i32, target: Option<&[i32]>) -> Answer<()> {
    let replicas = target.map(|target| target.iter().copied().map(BrokerId).collect());
    let partitions = vec![ReassignablePartition::default().with_partition_index(index).with_replicas(replicas)];
    let topics = vec![ReassignableTopic::default().with_name(topic_name(topic)).with_partitions(partitions)];
    let answer =
        call(asked, &AlterPartitionReassignmentsRequest::default().with_timeout_ms(3000).with_topics(topics)).await?;
    outcome(answer.responses[0].partitions[0].error_code, ())
}

pub async fn is_at_rest(asked: i32) -> bool {
    call(asked, &ListPartitionReassignmentsRequest::default()).await.is_ok_and(|answer| answer.topics.is_empty())
}

async fn replicas(sim: &Sim, asked: i32) -> Vec<i32> {
    sim.describe(asked, TOPIC).await.map_or(vec![], |found| found[0].replicas.iter().map(|node| node.0).collect())
}

async fn await_replicas(sim: &Sim, asked: i32, expected: &[i32]) {
    eventually(&format!("the replicas are {expected:?}"), async || {
        replicas(sim, asked).await == expected && is_at_rest(asked).await
    })
    .await;
}

/// A partition on 1, 2 and 3 with 200 kB in twenty records, which it gives.
async fn filled(sim: &Sim) -> Vec<String> {
    sim.create(TOPIC, &[1, 2, 3], &[]).await;
    let values: Vec<_> = (0..20).map(|number| format!("{number:010000}")).collect();
    for value in &values {
        produce(1, ALL, &[value]).await.unwrap();
    }
    values
}

async fn expect(sim: &Sim, values: &[String]) {
    sim.heal_and_expect(&Vec::from_iter(values.iter().map(String::as_str))).await;
}

#[test]
fn rule_17_a_move_outlasts_the_death_of_any_node_in_any_phase() {
    // An old leader, a replica that stays, a new one, and the controller.
    move_and_kill::<1>();
    move_and_kill::<3>();
    move_and_kill::<4>();
    move_and_kill::<6>();
}

fn move_and_kill<const VICTIM: i32>() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        let values = filled(sim).await;
        sim.alter(EVERY_BROKER, LEADER_RATE, Some("200000")).await;
        // As it starts, while it copies, and about when it ends.
        for (after_ms, target) in [(0, [4, 5, 3]), (900, [1, 2, 3]), (1900, [4, 5, 3])] {
            reassign(2, TOPIC, 0, Some(&target)).await.unwrap();
            sleep(ms(after_ms + random() % 200)).await;
            sim.machine(VICTIM).cut_power();
            let never_below_min_isr = async {
                loop {
                    let state = sim.state(2).await.unwrap();
                    assert!(state.1.len() >= 2, "{state:?}");
                    sleep(ms(10)).await;
                }
            };
            let restart = async {
                sleep(ms(3000)).await;
                sim.start(VICTIM);
                await_replicas(sim, 2, &target).await;
            };
            race(restart, never_below_min_isr).await;
            sim.await_whole_isrs(TOPIC).await;
        }
        expect(sim, &values).await;
    });
}

#[test]
fn rule_17_old_replicas_stay_until_the_new_have_caught_up_and_are_enough() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        let values = filled(sim).await;
        sim.stop(4).await;
        reassign(1, TOPIC, 0, Some(&[1, 2, 4])).await.unwrap();
        sleep(ms(5000)).await;
        assert_eq!(replicas(sim, 1).await, [1, 2, 3, 4]);
        // The target would now be left with one replica in sync, where it needs two.
        sim.stop(2).await;
        reassign(1, TOPIC, 0, Some(&[1, 2])).await.unwrap();
        sleep(ms(5000)).await;
        assert_eq!((replicas(sim, 1).await, sim.state(1).await), (vec![1, 2, 3, 4], Some((Some(1), vec![1, 3]))));
        sim.start(2);
        await_replicas(sim, 1, &[1, 2]).await;
        expect(sim, &values).await;
    });
}

#[test]
fn rule_17_min_isr_is_a_majority_of_the_replication_factor_and_not_of_the_passing_set() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        sim.create(TOPIC, &[1, 2, 3], &[]).await;
        for id in [3, 4, 5] {
            sim.stop(id).await;
        }
        reassign(1, TOPIC, 0, Some(&[1, 4, 5])).await.unwrap();
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        assert_eq!(reassign(1, TOPIC, 0, None).await, Ok(()));
        assert_eq!(
            (replicas(sim, 1).await, reassign(1, TOPIC, 0, None).await),
            (vec![1, 2, 3], Err(ErrorCode::NoReassignmentInProgress))
        );
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn rule_17_a_replica_that_is_removed_and_added_again_starts_from_nothing() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        let values = filled(sim).await;
        sim.alter(EVERY_BROKER, LEADER_RATE, Some("50000")).await;
        reassign(1, TOPIC, 0, Some(&[1, 2])).await.unwrap();
        sleep(ms(random() % 30)).await;
        // What it had flushed must not count for it, though the leader cannot tell it so.
        sim.cut(3, &[1]);
        reassign(1, TOPIC, 0, Some(&[1, 2, 3])).await.unwrap();
        sleep(ms(1500)).await;
        assert_eq!(sim.state(1).await, Some((Some(1), vec![1, 2])));
        expect(sim, &values).await;
    });
}

#[test]
fn a_throttled_move_takes_its_time_and_ends_under_traffic_above_its_rate() {
    throttled_by::<0>();
    throttled_by::<1>();
}

fn throttled_by<const RATE: usize>() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        filled(sim).await;
        sim.alter(EVERY_BROKER, [LEADER_RATE, FOLLOWER_RATE][RATE], Some("40000")).await;
        let traffic = async {
            loop {
                let _the_epoch_may_change = produce(1, ALL, &[&"x".repeat(5000)]).await;
                sleep(ms(40)).await;
            }
        };
        let began = now();
        reassign(1, TOPIC, 0, Some(&[1, 2, 4])).await.unwrap();
        race(await_replicas(sim, 1, &[1, 2, 4]), traffic).await;
        assert!((ms(4000)..ms(6500)).contains(&(now() - began)), "200 kB at 40 kB/s took {:?}", now() - began);
    });
}

#[test]
fn a_returning_follower_is_throttled_only_if_its_topic_lists_it() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        filled(sim).await;
        sim.alter(EVERY_BROKER, FOLLOWER_RATE, Some("40000")).await;
        for (listed, expected) in [("0:2", ms(0)..ms(3000)), ("0:3", ms(4000)..ms(8000))] {
            sim.alter(THE_TOPIC, "follower.replication.throttled.replicas", Some(listed)).await;
            sim.wipe(3);
            sim.await_state(1, &[1, 2]).await;
            let began = now();
            sim.start(3);
            sim.await_state(1, &[1, 2, 3]).await;
            assert!(expected.contains(&(now() - began)), "{listed}: {:?}", now() - began);
        }
    });
}

#[test]
fn senseless_moves_are_refused() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        sim.create(TOPIC, &[1, 2, 3], &[]).await;
        for target in [&[][..], &[1, 1, 2], &[1, 2, 9]] {
            assert_eq!(reassign(1, TOPIC, 0, Some(target)).await, Err(ErrorCode::InvalidReplicaAssignment));
        }
        assert_eq!(reassign(1, TOPIC, 1, Some(&[1])).await, Err(ErrorCode::UnknownTopicOrPartition));
    });
}

#[test]
fn only_a_broker_that_is_empty_and_stopped_can_be_removed_and_it_may_come_back() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        let remove = async |id: i32| {
            outcome(call(1, &UnregisterBrokerRequest::default().with_broker_id(id.into())).await?.error_code, ())
        };
        let values = filled(sim).await;
        sim.machine(3).kill();
        sim.await_state(1, &[1, 2]).await;
        assert_eq!([remove(3).await, remove(4).await], [Err(ErrorCode::InvalidRequest); 2]);
        reassign(1, TOPIC, 0, Some(&[1, 2, 4])).await.unwrap();
        await_replicas(sim, 1, &[1, 2, 4]).await;
        assert_eq!([remove(3).await, remove(3).await], [Ok(()), Err(ErrorCode::BrokerIdNotRegistered)]);
        sim.start_all().await;
        reassign(1, TOPIC, 0, Some(&[1, 2, 3])).await.unwrap();
        await_replicas(sim, 1, &[1, 2, 3]).await;
        expect(sim, &values).await;
    });
}

#[test]
fn a_cordoned_broker_gets_no_new_replicas() {
    scenario_on(FIVE_BROKERS, &[], async |sim| {
        sim.alter((4, "2"), "cordoned.log.dirs", Some("*")).await;
        let spec = TopicSpec { name: TOPIC.into(), partitions: 10, replication_factor: 3, ..Default::default() };
        sim.client.create_topic(&spec).await.unwrap();
        sleep(ms(100)).await;
        assert!(sim.describe(1, TOPIC).await.unwrap().iter().all(|partition| !partition.replicas.contains(&NodeId(2))));
    });
}
