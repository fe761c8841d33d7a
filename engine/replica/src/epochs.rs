//! Which leader wrote which offsets. Two logs that have the same epoch at an offset agree up to there.

use std::ops::Range;

use ringwake_wire::{Epoch, LogEnd, Offset};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochStart {
    pub epoch: Epoch,
    pub offset: Offset,
}

/// The first offset of each epoch that has records, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epochs(Vec<EpochStart>);

impl Epochs {
    /// Notes that an epoch has a record at an offset. Records may be told in any order.
    pub fn record(&mut self, seen: EpochStart) {
        match self.0.binary_search_by_key(&seen.epoch, |start| start.epoch) {
            Ok(index) => self.0[index].offset = self.0[index].offset.min(seen.offset),
            Err(index) => self.0.insert(index, seen),
        }
    }

    pub fn truncate(&mut self, end: Offset) {
        self.0.retain(|start| start.offset < end);
    }

    pub fn epoch_at(&self, offset: Offset) -> Epoch {
        self.0[..self.0.partition_point(|start| start.offset <= offset)].last().map_or(Epoch::NONE, |start| start.epoch)
    }

    pub fn starting_from(&self, offset: Offset) -> &[EpochStart] {
        &self.0[self.0.partition_point(|start| start.offset < offset)..]
    }

    /// The parts of a range that are each of one epoch.
    pub fn split(&self, offsets: Range<Offset>) -> Vec<(Epoch, Range<Offset>)> {
        let inner = self
            .starting_from(offsets.start + 1)
            .iter()
            .map(|start| start.offset)
            .take_while(|start| *start < offsets.end);
        let edges: Vec<_> = [offsets.start].into_iter().chain(inner).chain([offsets.end]).collect();
        edges
            .windows(2)
            .filter(|pair| pair[0] < pair[1])
            .map(|pair| (self.epoch_at(pair[0]), pair[0]..pair[1]))
            .collect()
    }

    /// The largest epoch that is not above `asked`, and where it ends in a log that ends at `log_end`.
    pub fn end_of(&self, asked: Epoch, log_end: Offset) -> LogEnd {
        let (up_to, later) = self.0.split_at(self.0.partition_point(|start| start.epoch <= asked));
        LogEnd {
            epoch: up_to.last().map_or(Epoch::NONE, |start| start.epoch),
            offset: later.first().map_or(log_end, |start| start.offset),
        }
    }

    /// `None` if the follower's log is a prefix of this one. Otherwise, what to tell the follower.
    pub fn divergence(&self, follower: LogEnd, log_end: Offset) -> Option<LogEnd> {
        let ours = self.end_of(follower.epoch, log_end);
        (ours.epoch != follower.epoch || ours.offset < follower.offset).then_some(ours)
    }
}
