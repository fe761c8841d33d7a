//! A partition's replication rules, as plain state machines: events and the time go in, decisions come out.

mod bounds;
mod epochs;
mod follower;
mod leader;
mod producers;
mod transactions;

use ringwake_wire::batch::Entry;
use ringwake_wire::{LogEnd, Offset};
use serde::{Deserialize, Serialize};

pub use bounds::Bounds;
pub use epochs::{EpochStart, Epochs};
pub use follower::{WouldLoseCommitted, truncation_point};
pub use leader::{Assignment, IsrProposal, LagLimits, Leader, Reason};
pub use producers::{Admission, ProducerState, Producers};
pub use transactions::{Archive, Ended, Open, Transactions};

/// What every replica knows about its log without reading it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub epochs: Epochs,
    pub producers: Producers,
    pub transactions: Transactions,
}

impl History {
    pub fn record(&mut self, entry: &Entry, now_ms: i64) {
        self.epochs.record(EpochStart { epoch: entry.epoch, offset: entry.offset });
        self.producers.record(entry, now_ms);
        self.transactions.record(entry);
    }

    /// Forgets the records from `end` on.
    pub fn truncate(&mut self, end: Offset) {
        self.epochs.truncate(end);
        self.producers.truncate(end);
        self.transactions.truncate(end);
    }

    pub fn log_end(&self, offset: Offset) -> LogEnd {
        LogEnd { epoch: self.epochs.epoch_at(offset + -1), offset }
    }
}
