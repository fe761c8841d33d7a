//! Who is in sync, and what is committed.

use std::pin::pin;

use ringwake_runtime::{now, sleep, spawn, timeout};
use ringwake_wire::ErrorCode;

use crate::cluster::{CONTROLLER, TOPIC, ms, scenario};
use crate::events;
use crate::requests::{ALL, batch, connect, fetch, latest, produce, produce_request};

#[test]
fn rule_08_an_unanswered_shrink_does_not_move_the_high_watermark() {
    scenario(&[("replica.lag.time.max.ms", "1000"), ("broker.session.timeout.ms", "20000")], async |sim| {
        sim.cut(1, &[3, CONTROLLER]);
        let mut waiting = pin!(produce(1, ALL, &["a"]));
        assert_eq!(timeout(ms(4000), &mut waiting).await, None);
        // Now the request gets through, and its outcome does not come back.
        sim.mend();
        sim.cut(1, &[3]);
        sim.machine(CONTROLLER).cut_link_to(sim.machine(1));
        assert_eq!(timeout(ms(4000), &mut waiting).await, None);
        sim.mend();
        sim.cut(1, &[3]);
        assert_eq!(waiting.await, Ok(0));
        assert_eq!(sim.state(1).await, Some((Some(1), vec![1, 2])));
    });
}

#[test]
fn rule_08_an_unanswered_addition_holds_the_high_watermark_back() {
    scenario(&[("replica.lag.time.max.ms", "1000"), ("broker.session.timeout.ms", "20000")], async |sim| {
        sim.cut(1, &[3]);
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.mend();
        sim.cut(1, &[CONTROLLER]);
        sleep(ms(500)).await;
        // Broker 3 has caught up, and for all the leader knows the controller has added it.
        sim.cut(1, &[3]);
        assert_eq!(timeout(ms(3000), produce(1, ALL, &["b"])).await, None);
        sim.heal_and_expect(&["a", "b"]).await;
    });
}

#[test]
fn rule_09_a_follower_joins_only_with_what_it_has_flushed() {
    scenario(&[("replica.lag.time.max.ms", "6000")], async |sim| {
        sim.cut(1, &[3]);
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.machine(3).stall_disk(ms(2500));
        sim.mend();
        sleep(ms(1000)).await;
        // It now says again where it stands, with the record received and not flushed.
        sim.machine(3).reset_connections();
        sleep(ms(1000)).await;
        assert!(sim.node(3).metrics.total(|shard| &shard.appended_bytes) > 0);
        assert_eq!(sim.state(1).await, Some((Some(1), vec![1, 2])));
        sim.await_state(1, &[1, 2, 3]).await;
    });
}

#[test]
fn rule_10_a_new_leader_gives_no_latest_offset_until_it_is_sure() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.cut(2, &[1, 3]);
        assert_eq!(latest(1).await, Ok(1));
        sim.machine(1).kill();
        sim.await_state(2, &[2, 3]).await;
        assert!(matches!(latest(2).await, Err(ErrorCode::OffsetNotAvailable) | Ok(1)));
        sim.mend();
        sleep(ms(500)).await;
        assert_eq!(latest(2).await, Ok(1));
    });
}

#[test]
fn rule_12_below_min_isr_nothing_commits_and_dropped_replicas_stay_eligible() {
    scenario(&[], async |sim| {
        sim.isolate(3);
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.isolate(2);
        assert_eq!(produce(1, ALL, &["lost"]).await, Err(ErrorCode::NotEnoughReplicasAfterAppend));
        assert_eq!(produce(1, ALL, &["refused"]).await, Err(ErrorCode::NotEnoughReplicas));
        assert_eq!(produce(1, 1, &["lost"]).await, Ok(2));
        assert_eq!((latest(1).await, fetch(1, 0).await), (Ok(1), Ok(vec!["a".into()])));
        sim.wipe(1);
        [2, 3].into_iter().for_each(|id| sim.machine(id).reset_connections());
        sim.mend();
        sim.await_state(2, &[2, 3]).await;
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn rule_15_a_leader_that_is_cut_off_stops_acknowledging() {
    scenario(&[], async |sim| {
        sim.isolate(1);
        assert_eq!(produce(1, 1, &["a"]).await, Ok(0));
        sleep(ms(2000)).await;
        assert_eq!(produce(1, 1, &["b"]).await, Err(ErrorCode::NotLeaderOrFollower));
    });
}

#[test]
fn rule_15_the_controllers_session_timeout_is_the_one_that_counts() {
    // Brokers 1 to 3 believe in a session of many seconds, and the controller in one of two.
    let settings = &[("broker.session.timeout.ms", "20000|20000|20000|2000"), ("broker.heartbeat.interval.ms", "3000")];
    scenario(settings, async |sim| {
        sleep(ms(10_000)).await;
        assert_eq!((events::count("election"), produce(1, 1, &["a"]).await), (0, Ok(0)));
        sim.isolate(1);
        sleep(ms(2000)).await;
        assert_eq!(produce(1, 1, &["b"]).await, Err(ErrorCode::NotLeaderOrFollower));
    });
}

#[test]
fn whole_isrs_keep_serving_while_the_controller_is_down() {
    scenario(&[], async |sim| {
        sim.machine(CONTROLLER).cut_power();
        sleep(ms(20_000)).await;
        assert_eq!((produce(1, 1, &["a"]).await, produce(1, ALL, &["b"]).await), (Ok(0), Ok(1)));
        sim.heal_and_expect(&["a", "b"]).await;
        assert_eq!(events::count("isr_shrink"), 0);
    });
}

#[test]
fn rule_16_a_leader_whose_disk_stalls_gives_up_and_evicts_nobody() {
    scenario(&[], async |sim| {
        sim.machine(1).stall_disk(ms(25_000));
        assert_eq!(timeout(ms(8000), produce(1, ALL, &["a"])).await, Some(Err(ErrorCode::NotLeaderOrFollower)));
        sim.await_state(2, &[2, 3]).await;
        assert_eq!(produce(2, ALL, &["b"]).await, Ok(1));
        sim.await_state(2, &[1, 2, 3]).await;
        assert_eq!(events::count("isr_shrink"), 0);
    });
}

#[test]
fn rule_16_a_paused_leader_evicts_nobody() {
    scenario(&[("replica.lag.time.max.ms", "2000"), ("broker.session.timeout.ms", "20000")], async |sim| {
        sim.cut(1, &[2, 3]);
        assert_eq!(produce(1, 1, &["a"]).await, Ok(0));
        sleep(ms(300)).await;
        sim.machine(1).pause();
        sleep(ms(5000)).await;
        sim.machine(1).resume();
        sleep(ms(300)).await;
        sim.heal_and_expect(&["a"]).await;
        assert_eq!(events::count("isr_shrink"), 0);
    });
}

#[test]
fn rule_18_a_stuck_follower_leaves_after_the_lag_time_and_an_idle_one_stays() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.cut(1, &[3]);
        sleep(ms(30_000)).await;
        assert_eq!(sim.state(1).await, Some((Some(1), vec![1, 2, 3])));
        let began = now();
        assert_eq!(produce(1, ALL, &["b"]).await, Ok(1));
        assert!((ms(10_000)..ms(10_500)).contains(&(now() - began)), "it left after {:?}", now() - began);
        assert_eq!(sim.state(1).await, Some((Some(1), vec![1, 2])));
        sim.heal_and_expect(&["a", "b"]).await;
    });
}

/// Sends `records` records with acks=1 at each interval.
async fn keep_producing(records: usize, interval_ms: u64) {
    let (connection, request) = (connect(1).await, produce_request(TOPIC, 1, batch(&vec!["x"; records], None)));
    loop {
        assert_eq!(connection.call(&request).await.unwrap().responses[0].partition_responses[0].error_code, 0);
        sleep(ms(interval_ms)).await;
    }
}

#[test]
fn rule_19_bursts_and_one_slow_flush_evict_nobody() {
    scenario(&[], async |sim| {
        let (_steady, _bursts) = (spawn(keep_producing(100, 50)), spawn(keep_producing(50_000, 3000)));
        sleep(ms(5000)).await;
        sim.machine(3).stall_disk(ms(4500));
        sleep(ms(10_000)).await;
        assert_eq!((events::count("isr_shrink"), sim.state(1).await), (0, Some((Some(1), vec![1, 2, 3]))));
    });
}

#[test]
fn rule_19_a_throttled_follower_leaves_once_and_never_below_min_isr() {
    scenario(&[("replica.lag.time.max.ms", "60000")], async |sim| {
        let _producing = spawn(keep_producing(100, 50));
        sim.machine(3).throttle_incoming(Some(8000));
        sim.await_state(1, &[1, 2]).await;
        sim.machine(2).throttle_incoming(Some(8000));
        sleep(ms(10_000)).await;
        assert_eq!((events::count("isr_shrink"), events::count("isr_expand")), (1, 0));
        [2, 3].into_iter().for_each(|id| sim.machine(id).throttle_incoming(None));
        sim.await_state(1, &[1, 2, 3]).await;
    });
}
