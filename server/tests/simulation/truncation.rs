//! Logs that diverge, and come to agree.

use futures_util::future::join;
use ringwake_runtime::{sleep, timeout};
use ringwake_wire::ErrorCode;

use crate::cluster::{CONTROLLER, Sim, TOPIC, ms, scenario, scenario_on};
use crate::events;
use crate::requests::{ALL, fetch_request, fetch_with, produce};

/// Leaves broker 1 cut off with records that nobody else has, and broker 2 leading.
pub async fn strand_on_broker_1(sim: &Sim, values: &[&str]) {
    sim.isolate(1);
    produce(1, 1, values).await.unwrap();
    sim.await_state(2, &[2, 3]).await;
}

#[test]
fn rule_01_a_restarted_follower_keeps_what_lies_above_its_high_watermark() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        // The followers have flushed the record and have not heard that it is committed.
        [2, 3].into_iter().for_each(|id| sim.machine(id).cut_power());
        sim.wipe(1);
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn rule_01_a_follower_with_a_new_leader_keeps_it_too() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.cut(3, &[1, 2]);
        sim.machine(1).kill();
        sim.await_state(2, &[2, 3]).await;
        sim.machine(2).kill();
        sim.await_state(3, &[3]).await;
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn rule_02_alternating_leaders_need_several_rounds_to_agree() {
    let settings = &[("unclean.leader.election.enable", "true"), ("min.insync.replicas", "1")];
    scenario_on(&["broker", "broker", "controller"], settings, async |sim| {
        sim.create(TOPIC, &[1, 2], &[]).await;
        for (leader, other, value) in [(1, 2, "a"), (2, 1, "b"), (1, 2, "c"), (2, 1, "d")] {
            sim.machine(other).kill();
            sim.start(leader);
            sim.await_state(leader, &[leader]).await;
            produce(leader, ALL, &[value]).await.unwrap();
        }
        sim.heal_and_expect(&["b", "d"]).await;
        assert_eq!(events::count("truncation"), 2);
    });
}

#[test]
fn rule_03_requests_from_another_epoch_are_refused() {
    scenario(&[], async |sim| {
        // Broker 3 misses two elections, and still takes broker 1 for the leader of epoch 0.
        sim.cut(3, &[CONTROLLER]);
        sim.machine(1).pause();
        sim.await_state(2, &[2]).await;
        sim.machine(1).resume();
        sim.await_state(2, &[1, 2]).await;
        sim.stop(2).await;
        sim.start(2);
        sim.await_state(1, &[1, 2]).await;
        sim.machine(3).reset_connections();
        let appended = || sim.node(3).metrics.total(|shard| &shard.appended_bytes);
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sleep(ms(5000)).await;
        assert_eq!((appended(), events::count("broken_link")), (0, 0));

        let epoch = sim.describe(1, TOPIC).await.unwrap()[0].epoch.0;
        for (claimed, expected) in [
            (epoch - 1, Err(ErrorCode::FencedLeaderEpoch)),
            (epoch + 1, Err(ErrorCode::UnknownLeaderEpoch)),
            (epoch, Ok(1)),
        ] {
            let mut request = fetch_request(TOPIC, 0);
            request.topics[0].partitions[0].current_leader_epoch = claimed;
            assert_eq!(fetch_with(1, &request).await.map(|values| values.len()), expected);
        }
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn rule_03_a_reply_held_across_two_elections_is_dropped() {
    let settings = &[
        ("auto.leader.rebalance.enable", "true"),
        ("leader.imbalance.check.interval.seconds", "1"),
        ("num.shards", "1"),
    ];
    scenario(settings, async |sim| {
        // This topic keeps the link from broker 3 to broker 2 open throughout.
        sim.create("other", &[2, 3], &[]).await;
        sim.stop(1).await;
        sim.start(1);
        sim.await_state(2, &[1, 2, 3]).await;
        sim.machine(2).cut_link_to(sim.machine(3));
        assert_eq!(produce(2, 1, &["a"]).await, Ok(0));
        sim.await_state(1, &[1, 2, 3]).await;
        assert_eq!(produce(1, ALL, &["b"]).await, Ok(1));
        sim.machine(1).kill();
        sim.await_state(2, &[2, 3]).await;
        sim.heal_and_expect(&["a", "b"]).await;
        assert_eq!(events::count("broken_link"), 0);
    });
}

#[test]
fn rule_04_a_diverged_tail_is_no_progress() {
    scenario(&[], async |sim| {
        strand_on_broker_1(sim, &["lost"; 50]).await;
        assert_eq!(produce(2, ALL, &["a"]).await, Ok(0));
        // Its log is the longer one, and it cannot truncate yet.
        sim.machine(1).stall_disk(ms(3000));
        sim.mend();
        sleep(ms(2000)).await;
        assert_eq!(sim.state(2).await, Some((Some(2), vec![2, 3])));
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn rule_05_a_truncation_outlasts_a_power_cut() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        strand_on_broker_1(sim, &["lost"; 5]).await;
        sim.mend();
        sim.await_state(2, &[1, 2, 3]).await;
        assert_eq!(produce(2, ALL, &["b"]).await, Ok(1));
        // The dropped records are still in broker 1's journal, and the others must not be needed to tell.
        [1, 3].into_iter().for_each(|id| sim.machine(id).cut_power());
        sim.wipe(2);
        sim.heal_and_expect(&["a", "b"]).await;
        assert_eq!(events::count("truncation"), 1);
    });
}

#[test]
fn rule_05_a_follower_keeps_committed_records_that_its_leader_lacks() {
    scenario(&[], async |sim| {
        let copies = [1, 2].map(|id| (id, sim.machine(id).disk(|disk| disk.clone())));
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sleep(ms(1000)).await;
        // Two disks go back in time unnoticed, which is one more than the promise covers.
        [1, 2, 3].into_iter().for_each(|id| sim.machine(id).cut_power());
        for (id, copy) in copies {
            sim.machine(id).disk(|disk| *disk = copy);
            sim.start(id);
        }
        sim.await_state(1, &[1, 2]).await;
        sim.start(3);
        sleep(ms(3000)).await;
        assert_eq!((events::count("refused_truncation"), events::count("truncation")), (1, 0));
        assert_eq!(sim.state(1).await, Some((Some(1), vec![1, 2])));
    });
}

#[test]
fn rule_06_a_waiting_producer_fails_when_its_leader_steps_down() {
    scenario(&[], async |sim| {
        sim.isolate(1);
        let refill = async {
            sim.await_state(2, &[2, 3]).await;
            assert_eq!(produce(2, ALL, &["a"]).await, Ok(0));
            sim.mend();
        };
        let (waited, ()) = join(timeout(ms(10_000), produce(1, ALL, &["lost"])), refill).await;
        assert_eq!(waited, Some(Err(ErrorCode::NotLeaderOrFollower)));
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn rule_07_a_restarted_leader_never_leads_in_its_old_epoch() {
    scenario(&[], async |sim| {
        // The followers get a batch that the leader has not flushed.
        sim.machine(1).stall_disk(ms(150));
        assert_eq!(timeout(ms(100), produce(1, ALL, &["a"])).await, None);
        // It is back before the controller can find its port closed.
        sim.machine(CONTROLLER).pause();
        sim.machine(1).cut_power();
        sim.start(1);
        sleep(ms(300)).await;
        sim.machine(CONTROLLER).resume();
        sim.await_state(2, &[1, 2, 3]).await;
        assert_eq!(sim.describe(2, TOPIC).await.unwrap()[0].epoch.0, 1);
        assert_eq!(produce(2, ALL, &["b"]).await, Ok(1));
        sim.heal_and_expect(&["a", "b"]).await;
    });
}
