//! Who is in sync, who stays eligible, and who leads.

use super::reassignment::finish_reassignment;
use ringwake_wire::{Epoch, ErrorCode, NodeId, PartitionId, Refusal};
use serde::{Deserialize, Serialize};

use crate::{Image, Partition, Record, Standing, Topic};

/// Brings every partition into line with `image`, after `adjust` has had its say.
pub fn settle_all(image: &Image, mut adjust: impl FnMut(PartitionId, &mut Partition)) -> Vec<Record> {
    let changed = image.partitions().filter_map(|(id, topic, before)| {
        let mut after = before.clone();
        adjust(id, &mut after);
        settle(image, topic, &mut after, |_| true);
        (after != *before).then(|| Record::Partition(id, Partition { version: before.version + 1, ..after }))
    });
    changed.collect()
}

/// Takes fenced brokers, and those that do not `stay`, out of the ISR, elects a leader if there is none, and ends a
/// reassignment that is ready.
pub fn settle(image: &Image, topic: &Topic, partition: &mut Partition, stays: impl Fn(NodeId) -> bool) {
    let unclean_allowed = image.allows_unclean_election(topic);
    settle_with(image, topic, partition, stays, unclean_allowed);
    if finish_reassignment(image, topic, partition) {
        // With another replication factor the ISR may have reached its minimum.
        settle_with(image, topic, partition, |_| true, unclean_allowed);
    }
}

fn settle_with(
    image: &Image,
    topic: &Topic,
    partition: &mut Partition,
    stays: impl Fn(NodeId) -> bool,
    unclean_allowed: bool,
) {
    let min_isr = image.min_isr(topic, partition);
    for dropped in partition.isr.extract_if(.., |node| !image.is_live(*node) || !stays(*node)) {
        partition.eligible.insert(dropped, Standing::Trusted);
    }
    if partition.leader.is_none_or(|leader| !partition.isr.contains(&leader)) {
        let in_sync = partition.replicas.iter().copied().find(|node| partition.isr.contains(node));
        let clean = in_sync.or_else(|| safe_candidate(image, partition, min_isr));

        let leader = clean.or_else(|| best_live(image, partition).filter(|_| unclean_allowed));
        if partition.leader != leader {
            start_epoch(partition, leader);
        }
        if leader != clean {
            partition.last_unclean_epoch = partition.epoch;
            partition.eligible.clear();
        }
        partition.isr.extend(leader.filter(|_| in_sync.is_none()));
    }
    // At its minimum the ISR commits again, and whoever is outside falls behind.
    let committing = partition.isr.len() >= min_isr;
    partition.eligible.retain(|node, _| !committing && !partition.isr.contains(node));
}

/// An election that an operator asks for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Election {
    Preferred,
    Unclean,
}

pub fn elect(image: &Image, election: Election, id: PartitionId) -> Result<Record, Refusal> {
    let (topic, before) = image.partition(id).ok_or(ErrorCode::UnknownTopicOrPartition)?;
    let (mut after, preferred) = (Partition { version: before.version + 1, ..before.clone() }, before.replicas[0]);
    match election {
        Election::Preferred if before.leader == Some(preferred) => Err(ErrorCode::ElectionNotNeeded)?,
        Election::Preferred if !before.isr.contains(&preferred) => {
            Err(Refusal::new(ErrorCode::PreferredLeaderNotAvailable, format!("broker {preferred} is not in sync")))?
        }
        Election::Preferred => start_epoch(&mut after, Some(preferred)),
        Election::Unclean if before.leader.is_some() => Err(ErrorCode::ElectionNotNeeded)?,
        Election::Unclean => settle_with(image, topic, &mut after, |_| true, true),
    }
    let nobody = || Refusal::new(ErrorCode::EligibleLeadersNotAvailable, "every replica is down");
    after.leader.map(|_| Record::Partition(id, after)).ok_or_else(nobody)
}

pub fn start_epoch(partition: &mut Partition, leader: Option<NodeId>) {
    (partition.leader, partition.epoch) = (leader, Epoch(partition.epoch.0 + 1));
}

/// An eligible replica that is sure to hold every committed record.
///
/// One that crashed may have lost its log's end without knowing. Fewer than `min_isr` disks may be lost, so of that
/// many reports one is whole, and the highest holds at least as much.
fn safe_candidate(image: &Image, partition: &Partition, min_isr: usize) -> Option<NodeId> {
    let best = best_live(image, partition)?;
    let reports = || partition.eligible.values().filter(|standing| **standing != Standing::Trusted);
    let is_safe = match partition.eligible.get(&best)? {
        Standing::Trusted => true,
        Standing::Lost => false,
        report @ Standing::Reported(_) => {
            reports().filter(|other| *other <= report).count() >= min_isr.min(partition.eligible.len())
        }
    };
    is_safe.then_some(best)
}

/// The live replica with the best standing; of equals, the most preferred. Any log beats a lost one.
fn best_live(image: &Image, partition: &Partition) -> Option<NodeId> {
    let live = partition.replicas.iter().rev().copied().filter(|node| image.is_live(*node));
    live.max_by_key(|node| {
        let standing = partition.eligible.get(node).copied();
        (standing != Some(Standing::Lost), standing)
    })
}
