//! What retention and compaction have taken from a log, which its replicas must agree on.

use ringwake_wire::{Offset, ProducerId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    /// Clients see nothing below.
    pub start: Offset,
    /// Below, no key occurs twice.
    pub compacted: Offset,
    /// Every replica has compacted this far. Only below may a tombstone go: a replica that still held an older value
    /// and never saw the tombstone would keep the key for ever.
    pub compacted_everywhere: Offset,
    pub producers_forgotten_below: ProducerId,
}

impl Bounds {
    /// Whether a follower must drop its log and copy this leader's, which is stored from `first` on. Such a follower
    /// lacks committed records, so it is neither in sync nor eligible, and nothing depends on what it drops.
    pub fn outruns(&self, first: Offset, follower: &Self, follower_end: Offset) -> bool {
        // Only a log put back from an old copy ends below what it once compacted, without having been told so since.
        let may_have_missed_tombstones = follower_end.max(follower.compacted_everywhere) < self.compacted_everywhere;
        follower_end < first || may_have_missed_tombstones
    }
}
