//! The leader's rules, at the edges that a whole cluster seldom reaches.

use std::time::{Duration, Instant};

use ringwake_replica::{Assignment, LagLimits, Leader, Reason};
use ringwake_wire::{BrokerEpoch, Epoch, NodeId, Offset};

const LIMITS: LagLimits = LagLimits { time: Duration::from_secs(10), messages: 500 };

fn assignment(isr: &[i32], version: u32) -> Assignment {
    Assignment {
        replicas: [1, 2, 3].map(NodeId).into(),
        isr: isr.iter().copied().map(NodeId).collect(),
        min_isr: 2,
        version,
    }
}

/// Broker 1, elected with 100 records of which it knows 50 to be committed.
fn elected(isr: &[i32]) -> (Leader, Instant) {
    let now = ringwake_runtime::sim::run(0, async { ringwake_runtime::now() }).0;
    let mut leader = Leader::new(NodeId(1), Epoch(1), assignment(isr, 0), Offset(100), Offset(50), now);
    leader.set_flushed(Offset(1_000_000));
    (leader, now)
}

fn report(leader: &mut Leader, node: i32, flushed: i64) -> Option<Reason> {
    leader.follower_flushed(NodeId(node), BrokerEpoch(1), Offset(flushed), true);
    leader.pending().map(|proposal| proposal.reason)
}

#[test]
fn rule_09_a_follower_must_reach_both_the_epochs_start_and_the_high_watermark() {
    let (mut leader, _) = elected(&[1, 2]);
    assert_eq!(report(&mut leader, 3, 99), None);
    report(&mut leader, 2, 200);
    assert_eq!(report(&mut leader, 3, 199), None);
    assert_eq!(report(&mut leader, 3, 200), Some(Reason::CaughtUp));
}

#[test]
fn rule_10_the_latest_offset_waits_for_the_epochs_start() {
    let (mut leader, _) = elected(&[1, 2]);
    report(&mut leader, 2, 99);
    assert_eq!((leader.high_watermark(), leader.latest_offset()), (Offset(99), None));
    report(&mut leader, 2, 100);
    assert_eq!(leader.latest_offset(), Some(Offset(100)));
}

#[test]
fn rule_12_a_pending_addition_does_not_count_towards_min_isr() {
    let (mut leader, _) = elected(&[1]);
    assert_eq!(report(&mut leader, 2, 100), Some(Reason::CaughtUp));
    assert_eq!((leader.has_min_isr(), leader.high_watermark()), (false, Offset(50)));
    leader.reassign(assignment(&[1, 2], 1));
    assert_eq!(leader.high_watermark(), Offset(100));
}

/// A second passes in which the log grows by 1000 and broker 3 has flushed up to `flushed`.
fn pass_second(leader: &mut Leader, start: Instant, second: i64, flushed: i64) -> Option<Reason> {
    report(leader, 2, second * 1000);
    report(leader, 3, flushed);
    leader.check_lag(Offset(second * 1000), LIMITS, start + Duration::from_secs(second as u64));
    leader.pending().map(|proposal| proposal.reason)
}

#[test]
fn rule_18_a_slow_follower_leaves_by_time() {
    let (mut leader, start) = elected(&[1, 2, 3]);
    let left = (1..).find_map(|second| pass_second(&mut leader, start, second, 50).map(|reason| (second, reason)));
    assert_eq!(left, Some((11, Reason::LaggedByTime)));
}

#[test]
fn rule_19_a_follower_that_left_by_count_must_keep_up_before_it_returns() {
    let (mut leader, start) = elected(&[1, 2, 3]);
    let left =
        (1..).find_map(|second| pass_second(&mut leader, start, second, second * 100).map(|reason| (second, reason)));
    assert_eq!(left, Some((4, Reason::LaggedByCount)));
    leader.reassign(assignment(&[1, 2], 1));
    let back =
        (5..).find_map(|second| pass_second(&mut leader, start, second, second * 1000).map(|reason| (second, reason)));
    assert_eq!(back, Some((8, Reason::CaughtUp)));
}
