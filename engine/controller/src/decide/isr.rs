//! A leader's requests to change its ISR or to hand over.

use std::collections::BTreeMap;

use ringwake_replica::{IsrProposal, Reason};
use ringwake_wire::{BrokerEpoch, NodeId, PartitionId};

use super::election::{settle, start_epoch};
use crate::{Image, Partition, Record};

/// A proposal against the current version always moves the version on, even when it is turned down. The leader thus
/// learns every outcome from the metadata alone, and no copy of the request can take effect afterwards.
pub fn change_isrs(
    image: &Image,
    (leader, run): (NodeId, BrokerEpoch),
    proposals: &BTreeMap<PartitionId, IsrProposal>,
) -> Vec<Record> {
    let decided = proposals.iter().filter_map(|(id, proposal)| {
        let (topic, before) = image.partition(*id)?;
        if before.version != proposal.version || before.leader != Some(leader) || !image.is_live_in(leader, run) {
            return None;
        }
        let mut after = Partition { version: before.version + 1, ..before.clone() };
        if let Some((node, run)) = proposal.joining
            && image.is_live_in(node, run)
            && after.replicas.contains(&node)
            && !after.isr.contains(&node)
        {
            after.isr.push(node);
        }
        if let Reason::Handover(successor) = proposal.reason
            && after.isr.contains(&successor)
        {
            start_epoch(&mut after, Some(successor));
        }
        settle(image, topic, &mut after, |node| proposal.staying.contains(&node) || !before.isr.contains(&node));
        Some(Record::Partition(*id, after))
    });
    decided.collect()
}
