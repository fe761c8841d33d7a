//! Who leads after a failure, and how soon.

use std::time::Duration;

use ringwake_bench::Acks;
use ringwake_bench::checker::{Checker, Workload};
use ringwake_runtime::{now, sleep};
use ringwake_wire::client::{Cluster, TopicSpec};

use crate::cluster::{BOTH, PATIENCE, Sim, TOPIC, address, eventually, ms, scenario, scenario_on};
use crate::events;
use crate::requests::{ALL, batch, call, produce, produce_request};

/// Broker 1 loses the end of its log while every broker is down, and comes back first.
async fn lose_a_log(sim: &Sim, lose: impl FnOnce(ringwake_runtime::sim::DiskImage)) {
    let old_copy = sim.machine(1).disk(|disk| disk.clone());
    assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
    [1, 2, 3].into_iter().for_each(|id| sim.machine(id).cut_power());
    lose(old_copy);
    sim.start(1);
    sleep(ms(10_000)).await;
    assert_eq!(sim.state(1).await, Some((None, vec![])));
    sim.start(3);
    sim.await_state(3, &[1, 3]).await;
    sim.heal_and_expect(&["a"]).await;
}

#[test]
fn rule_13_a_wiped_replica_is_not_elected() {
    scenario(&[], async |sim| lose_a_log(sim, |_| sim.wipe(1)).await);
}

#[test]
fn rule_13_a_replica_without_its_directory_is_not_elected() {
    scenario(&[], async |sim| lose_a_log(sim, |_| remove_partition(sim, 1)).await);
}

#[test]
fn rule_13_a_missing_directory_is_known_for_a_loss_even_at_min_isr_1() {
    scenario(&[("min.insync.replicas", "1")], async |sim| lose_a_log(sim, |_| remove_partition(sim, 1)).await);
}

#[test]
fn rule_13_an_old_copy_is_not_elected() {
    scenario(&[], async |sim| lose_a_log(sim, |old_copy| sim.machine(1).disk(|disk| *disk = old_copy)).await);
}

fn remove_partition(sim: &Sim, id: i32) {
    let checkpoint = sim.files(id, "/checkpoint").remove(0);
    sim.machine(id).disk(|disk| disk.remove(checkpoint.parent().unwrap()));
}

#[test]
fn rule_13_a_clean_stop_is_trusted_unless_its_log_has_changed_since() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        for id in [3, 2, 1] {
            sim.stop(id).await;
        }
        remove_partition(sim, 1);
        sim.start(1);
        sleep(ms(5000)).await;
        assert_eq!(sim.state(1).await, Some((None, vec![])));
        sim.stop(1).await;
        sim.start(2);
        sim.await_state(2, &[2]).await;
        sim.heal_and_expect(&["a"]).await;
    });
}

/// Kills the brokers one by one, writing between, and starts the stalest. Gives who leads then.
async fn start_the_stalest(sim: &Sim, unclean: &str) -> Option<i32> {
    sim.create(TOPIC, &[1, 2, 3], &[("unclean.leader.election.enable", unclean)]).await;
    assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
    sim.machine(3).kill();
    assert_eq!(produce(1, ALL, &["b"]).await, Ok(1));
    sleep(ms(500)).await;
    [1, 2].into_iter().for_each(|id| sim.machine(id).kill());
    sim.start(3);
    sleep(ms(10_000)).await;
    sim.state(3).await.unwrap().0
}

const THREE_AND_A_CONTROLLER: &[&str] = &["broker", "broker", "broker", "controller"];

#[test]
fn rule_14_with_no_eligible_replica_the_partition_stays_offline() {
    scenario_on(THREE_AND_A_CONTROLLER, &[("unclean.leader.election.enable", "true")], async |sim| {
        assert_eq!(start_the_stalest(sim, "false").await, None);
        sim.heal_and_expect(&["a", "b"]).await;
        assert_eq!(events::count("unclean_election"), 0);
    });
}

#[test]
fn rule_14_an_unclean_election_takes_the_first_replica_back_and_is_counted() {
    scenario_on(THREE_AND_A_CONTROLLER, &[], async |sim| {
        assert_eq!(start_the_stalest(sim, "true").await, Some(3));
        sim.heal_and_expect(&["a"]).await;
        assert_eq!(events::count("unclean_election"), 1);
    });
}

#[test]
fn rule_25_a_wiped_voter_does_not_vote_as_its_old_self() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        let create = async |asked, name: &str| {
            let spec = TopicSpec { name: name.into(), partitions: 1, replication_factor: 1, ..TopicSpec::default() };
            Cluster::new(vec![address(asked)]).create_topic(&spec).await
        };
        sim.machine(3).kill();
        create(1, "known-to-1-and-2").await.unwrap();
        sim.wipe(2);
        sim.isolate(1);
        [2, 3].into_iter().for_each(|id| sim.start(id));
        let elections = events::count("controller_election");
        sleep(ms(20_000)).await;
        assert_eq!(events::count("controller_election"), elections);

        sim.mend();
        sim.start_all().await;
        sleep(ms(3000)).await;
        // It has taken its old self's place, so the quorum outlasts another failure.
        sim.machine(1).kill();
        create(2, "later").await.unwrap();
        assert!(sim.describe(3, "known-to-1-and-2").await.is_some());
    });
}

#[test]
fn rule_25_two_empty_voters_found_no_second_cluster() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        sim.machine(3).cut_power();
        for id in [1, 2] {
            sim.wipe(id);
        }
        [1, 2].into_iter().for_each(|id| sim.start(id));
        let elections = events::count("controller_election");
        sleep(ms(10_000)).await;
        sim.start(3);
        sleep(ms(10_000)).await;
        assert_eq!(events::count("controller_election"), elections);
    });
}

#[test]
fn a_voter_that_missed_the_log_gets_a_snapshot_and_logs_stay_small() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        sim.stop(3).await;
        for index in 0..60 {
            sim.create(&format!("topic-{index}"), &[1], &[]).await;
        }
        sim.start_all().await;
        sleep(ms(2000)).await;
        for id in sim.ids() {
            let used = sim.machine(id).disk(|disk| {
                let files = disk.files();
                files
                    .iter()
                    .find(|(path, _)| path.ends_with("controller/log"))
                    .unwrap()
                    .1
                    .iter()
                    .rposition(|byte| *byte != 0)
            });
            assert!(used.unwrap() < 30 * 8192, "node {id}'s log holds {used:?} bytes");
        }
        sim.machine(1).kill();
        let spec = TopicSpec { name: "later".into(), partitions: 1, replication_factor: 1, ..TopicSpec::default() };
        Cluster::new(vec![address(3)]).create_topic(&spec).await.unwrap();
        assert!(sim.describe(3, "topic-0").await.is_some());
    });
}

#[test]
fn a_restarted_controller_does_not_depose_its_successor() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        for id in [1, 2, 3] {
            sim.machine(id).kill();
            sleep(ms(3000)).await;
            let elections = events::count("controller_election");
            sim.start_all().await;
            sleep(ms(3000)).await;
            assert_eq!(events::count("controller_election"), elections);
        }
    });
}

#[test]
fn a_cluster_that_restarts_whole_elects_at_once() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        sim.create(TOPIC, &[1, 2, 3], &[]).await;
        sim.nodes.iter().for_each(|node| node.machine.kill());
        let began = now();
        sim.start_all().await;
        assert!(now() - began < ms(600), "{:?}", now() - began);
    });
}

#[test]
fn an_old_leader_names_the_new_one_and_leadership_drifts_back() {
    scenario(&[("auto.leader.rebalance.enable", "true")], async |sim| {
        sim.stop(1).await;
        sim.start(1);
        sim.await_state(2, &[1, 2, 3]).await;
        let answer = call(1, &produce_request(TOPIC, ALL, batch(&["a"], None))).await.unwrap();
        let hint = &answer.responses[0].partition_responses[0].current_leader;
        assert_eq!((*hint.leader_id, hint.leader_epoch, answer.node_endpoints[0].host.as_str()), (2, 1, "node2"));
        sim.await_state(1, &[1, 2, 3]).await;
    });
}

/// The longest gap between acknowledgements, in simulated time, while `fault` strikes each broker in turn.
async fn longest_gap(sim: &Sim, fault: impl AsyncFn(i32)) -> Duration {
    let spec = TopicSpec { name: TOPIC.into(), partitions: 6, replication_factor: 3, ..TopicSpec::default() };
    sim.client.create_topic(&spec).await.unwrap();
    let (producers, interval) = (vec![Acks::All], ms(5));
    let workload = Workload {
        topic: TOPIC.into(),
        producers,
        interval,
        records_per_batch: 1,
        message_bytes: 20,
        ..Workload::default()
    };
    let checker = Checker::start(sim.client.clone(), workload, PATIENCE).await.unwrap();
    for id in [1, 2, 3, 1] {
        sleep(ms(1000)).await;
        fault(id).await;
        sim.start_all().await;
        sim.await_whole_isrs(TOPIC).await;
    }
    checker.finish(PATIENCE).await.unwrap().longest_gap
}

#[test]
fn a_killed_broker_is_replaced_without_waiting_for_a_timeout() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        let kill = async |id| {
            sim.machine(id).kill();
            sleep(ms(1500)).await;
        };
        let gap = longest_gap(sim, kill).await;
        assert!(gap < ms(400) && events::count("controller_election") > 1, "{gap:?}");
    });
}

#[test]
fn a_rolling_restart_hands_leadership_over() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        let gap = longest_gap(sim, async |id| sim.stop(id).await).await;
        assert!(gap < ms(250) && events::count("truncation") == 0, "{gap:?}");
    });
}

#[test]
fn a_silent_broker_is_replaced_within_three_seconds() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        let pause = async |id: i32| {
            sim.machine(id).pause();
            let began = now();
            let is_out = async || sim.state(id % 3 + 1).await.is_some_and(|(_, isr)| !isr.contains(&id));
            eventually("it has been fenced", is_out).await;
            assert!(now() - began < ms(3000), "{:?}", now() - began);
            sim.machine(id).resume();
        };
        longest_gap(sim, pause).await;
    });
}

#[test]
fn a_pause_shorter_than_the_session_moves_no_leader_even_on_the_controller() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        sim.create(TOPIC, &[1, 2, 3], &[]).await;
        for pause in [400, 700, 1000, 1300] {
            for id in [1, 2, 3] {
                sim.machine(id).pause();
                sleep(ms(pause)).await;
                sim.machine(id).resume();
                sleep(ms(4000)).await;
                assert_eq!(events::count("election") + events::count("isr_expand"), 0, "{pause} ms on {id}");
            }
        }
    });
}
