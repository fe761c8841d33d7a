//! Counting and explaining what the controller has decided about the partitions that this shard leads.

use ringwake_controller::{Image, Topic};

use super::Shard;

/// When a broker fails, each of its partitions changes for the same reason.
const LISTED_PARTITIONS: usize = 20;

impl Shard {
    /// Call it before the partitions hear of `after`, while their proposals still stand.
    pub(super) fn note_changes(&self, before: &Image, after: &Image, topic: &Topic) {
        let (me, tallies, mut listed) = (self.config.node, &mut *self.tallies.borrow_mut(), 0);
        for (id, state) in topic.numbered().filter(|(_, state)| state.leader == Some(me)) {
            let Some(((_, was), partition)) = before.partition(id).zip(self.partition(id)) else { continue };
            tallies.elections += u64::from(was.leader != state.leader);
            tallies.unclean_elections += u64::from(was.last_unclean_epoch != state.last_unclean_epoch);
            let (from, to) = (&was.isr, &state.isr);
            let left = from.iter().find(|node| !to.contains(node) && state.replicas.contains(node));
            let has_grown = to.iter().any(|node| !from.contains(node));
            tallies.isr_shrinks += u64::from(left.is_some());
            tallies.isr_expands += u64::from(has_grown);
            let asked = partition.leading().and_then(|leading| Some(leading.rules.pending()?.reason));
            let (event, cause) = match (left, asked) {
                (Some(node), _) if !after.is_live(*node) => ("isr_fenced", format!("broker {node} was fenced")),
                (Some(_), Some(reason)) => ("isr_shrink", reason.to_string()),
                (Some(node), None) => ("isr_fenced", format!("broker {node} restarted")),
                (None, Some(reason)) if has_grown => ("isr_expand", reason.to_string()),
                (None, _) => continue,
            };
            listed += usize::from(event == "isr_fenced");
            if event != "isr_fenced" || listed <= LISTED_PARTITIONS {
                tracing::info!(event, "{partition}: the ISR went from {from:?} to {to:?}, since {cause}");
            }
        }
    }
}
