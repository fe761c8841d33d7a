//! The numbers that must not be mixed up.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

identifier! {
    /// A record's place in its partition.
    Offset(i64)
}
identifier! {
    /// Counts a partition's leaders.
    Epoch(i32)
}
identifier! {
    /// Tells one run of a broker from its earlier runs.
    BrokerEpoch(u64)
}
identifier!(NodeId(i32));
identifier!(ProducerId(i64));
identifier! {
    /// Counts the transactions of one transactional id, from 1. It wraps.
    TransactionSerial(i32)
}
identifier! {
    /// Tells a topic from an earlier one of the same name.
    TopicId(Uuid)
}

impl Epoch {
    /// Below every real epoch.
    pub const NONE: Self = Self(-1);
}

impl TransactionSerial {
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    pub fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1))
    }

    pub fn is_after(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) > 0
    }
}

/// One run of a producer. A later epoch fences it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: i16,
}

impl Producer {
    pub fn new(id: i64, epoch: i16) -> Self {
        Self { id: ProducerId(id), epoch }
    }
}

impl Add<i64> for Offset {
    type Output = Self;

    fn add(self, records: i64) -> Self {
        Self(self.0 + records)
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Self) -> i64 {
        self.0 - earlier.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

/// Where a log, or one epoch of it, ends. Of two logs the greater end is the more complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogEnd {
    /// The epoch of the last record.
    pub epoch: Epoch,
    /// One past the last record.
    pub offset: Offset,
}

impl LogEnd {
    pub const EMPTY: Self = Self { epoch: Epoch::NONE, offset: Offset(0) };
}
