//! Followers and leaders of every small history come to agree.

use ringwake_replica::{EpochStart, Epochs, truncation_point};
use ringwake_wire::{Epoch, LogEnd, Offset};

/// A log is each record's epoch.
type Log = Vec<i32>;

fn epochs(log: &Log) -> Epochs {
    let mut epochs = Epochs::default();
    (0..)
        .zip(log)
        .for_each(|(offset, epoch)| epochs.record(EpochStart { epoch: Epoch(*epoch), offset: Offset(offset) }));
    epochs
}

/// Follows `leader` as a replica would, up to the point where records would be sent.
fn cut_to_agree(follower: &mut Log, leader: &Log) {
    loop {
        let end = LogEnd {
            epoch: follower.last().map_or(Epoch::NONE, |epoch| Epoch(*epoch)),
            offset: Offset(follower.len() as i64),
        };
        let Some(answer) = epochs(leader).divergence(end, Offset(leader.len() as i64)) else { return };
        let cut = truncation_point(&epochs(follower), end.offset, Offset(0), answer, false).unwrap();
        assert!(cut < end.offset, "{follower:?} makes no progress towards {leader:?}");
        follower.truncate(cut.0 as usize);
    }
}

#[test]
fn rule_02_a_follower_keeps_exactly_what_it_shares_with_its_leader() {
    // In each of five epochs either replica leads and writes up to two records, which the other gets or misses.
    for mut history in 0..12u32.pow(5) {
        let mut logs = [Log::new(), Log::new()];
        for epoch in 0..5 {
            let (leader, records, is_followed) = (history as usize % 2, history / 2 % 3, history / 6 % 2 == 0);
            history /= 12;
            logs[leader].extend((0..records).map(|_| epoch));
            let (mut follower, leader_log) = (logs[1 - leader].clone(), &logs[leader]);
            let shared = follower.iter().zip(leader_log).take_while(|(ours, theirs)| ours == theirs).count();
            cut_to_agree(&mut follower, leader_log);
            assert_eq!(follower.len(), shared, "{logs:?}");
            if is_followed {
                logs[1 - leader] = leader_log.clone();
            }
        }
    }
}
