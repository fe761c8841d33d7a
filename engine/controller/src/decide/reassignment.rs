//! Moving replicas: the new ones are added, catch up, and only then are the old ones removed.

use std::collections::BTreeSet;

use ringwake_wire::{ErrorCode, NodeId, PartitionId, Refusal};

use super::election::{settle, start_epoch};
use super::placement::Placer;
use crate::protocol::Reassign;
use crate::{Image, Partition, Reassignment, Record, Topic};

/// A cancellation is a move back to the original replicas, on the same terms as any other.
pub fn reassign(image: &Image, request: &Reassign) -> (Vec<Record>, Vec<Result<(), Refusal>>) {
    let (mut placer, mut records) = (Placer::new(image), vec![]);
    let mut start = |(id, target): &(PartitionId, Option<Vec<NodeId>>)| {
        let (topic, before) = image.partition(*id).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let original = before.reassignment.as_ref().map_or(&before.replicas, |moving| &moving.original).clone();
        let target = match target {
            Some(target) => check(image, before, target, request.may_change_factor)?,
            None if before.reassignment.is_some() => original.clone(),
            None => Err(ErrorCode::NoReassignmentInProgress)?,
        };
        let mut after = before.clone();
        after.replicas.extend(target.iter().filter(|node| !before.replicas.contains(node)));
        after.slots = placer.assign(&target).into_iter().chain(after.slots).collect();
        after.reassignment = Some(Reassignment { original, target });
        settle(image, topic, &mut after, |_| true);
        if after != *before {
            records.push(Record::Partition(*id, Partition { version: before.version + 1, ..after }));
        }
        Ok(())
    };
    let outcomes = request.targets.iter().map(&mut start).collect();
    (records, outcomes)
}

fn check(
    image: &Image,
    before: &Partition,
    target: &[NodeId],
    may_change_factor: bool,
) -> Result<Vec<NodeId>, Refusal> {
    let refuse = |reason: String| Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, reason));
    if target.is_empty() {
        refuse("a partition needs a replica".into())
    } else if let Some(unknown) = target.iter().find(|node| !image.brokers.contains_key(node)) {
        refuse(format!("broker {unknown} is not in the cluster"))
    } else if target.iter().collect::<BTreeSet<_>>().len() < target.len() {
        refuse("a broker is named twice".into())
    } else if !may_change_factor && target.len() != before.target().len() {
        let reason = format!("the replication factor would go from {} to {}", before.target().len(), target.len());
        Err(Refusal::new(ErrorCode::InvalidReplicationFactor, reason))
    } else {
        Ok(target.to_vec())
    }
}

/// Whether the replicas outside the target can go without any committed record having fewer copies than it needs.
fn is_ready(image: &Image, topic: &Topic, partition: &Partition) -> bool {
    let (target, in_sync) = (partition.target(), |node: &NodeId| partition.isr.contains(node));
    let min_isr = image.min_isr_of(topic, target.len());
    let caught_up = target.iter().filter(|node| partition.is_newcomer(**node)).all(in_sync);
    let changes_nothing = min_isr == image.min_isr(topic, partition)
        && partition.isr.iter().chain(partition.eligible.keys()).all(|node| target.contains(node));
    caught_up && (changes_nothing || target.iter().filter(|node| in_sync(node)).count() >= min_isr)
}

/// Whom the leader must hand over to, if that is all that the reassignment waits for.
pub fn awaited_leader(image: &Image, topic: &Topic, partition: &Partition) -> Option<NodeId> {
    let is_leaving = !partition.target().contains(&partition.leader?);
    (is_leaving && is_ready(image, topic, partition)).then_some(())?;
    partition.target().iter().copied().find(|node| partition.isr.contains(node))
}

/// Returns whether a reassignment ended.
pub(super) fn finish_reassignment(image: &Image, topic: &Topic, partition: &mut Partition) -> bool {
    let may_end = partition.reassignment.is_some()
        && partition.leader.is_none_or(|leader| partition.target().contains(&leader))
        && is_ready(image, topic, partition);
    let Some(Reassignment { target, .. }) = partition.reassignment.take_if(|_| may_end) else { return false };
    // What a removed replica has reported must not count if it is added again with an empty log.
    if target.len() < partition.replicas.len() {
        start_epoch(partition, partition.leader);
    }
    partition.isr.retain(|node| target.contains(node));
    partition.eligible.retain(|node, _| target.contains(node));
    partition.replicas = target;
    true
}
