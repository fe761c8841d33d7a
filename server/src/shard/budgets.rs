//! A shard's memory for clients. Replication and the logs' tails have shares of their own.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringwake_runtime::now;
use ringwake_runtime::sync::Budget;

use crate::Config;
use crate::connection::PATIENCE;

const LEAST_PATIENCE: Duration = Duration::from_millis(10);

pub struct Budgets {
    /// Requests from their first byte until they are answered.
    pub requests: Rc<Budget>,
    /// Lets one request finish arriving when `requests` is spent, since half-read ones free nothing.
    pub overdraft: Rc<Budget>,
    /// Room set aside for bytes that have been announced and have not come.
    pub claims: Rc<Budget>,
    /// What requests grow to once decoded. Only those that are running hold any, so waiting for it is safe.
    pub decoded: Rc<Budget>,
    /// The copies and fillers that a restore makes.
    pub restores: Rc<Budget>,
    pub responses: Rc<Budget>,
    pub receive_chunks: Rc<Budget>,
    /// What followers have yet to flush. Past it, every producer waits for them.
    pub uncommitted: Rc<Budget>,
    pub fetch_sessions: Rc<Budget>,
    /// Members and committed offsets.
    pub groups: Rc<Budget>,
    /// Transactional ids, with the partitions of their transactions.
    pub transactions: Rc<Budget>,
    /// Held while a password is hashed, and for as long again.
    pub hashing: Rc<Budget>,
    /// The patience that the last stalled client left, and when.
    last_stall: Cell<Option<(Duration, Instant)>>,
}

impl Budgets {
    pub(super) fn new(config: &Config) -> Self {
        let budget = |twelfths| Budget::new(config.shard_memory(twelfths));
        Self {
            requests: budget(3),
            overdraft: Budget::new(1),
            claims: budget(3),
            decoded: Budget::new(config.memory.shard_share_bytes()),
            restores: budget(1),
            responses: budget(2),
            receive_chunks: budget(1),
            uncommitted: budget(1),
            fetch_sessions: budget(1),
            groups: Budget::new(config.groups.memory_bytes / config.shards.len()),
            transactions: Budget::new(config.memory.transaction_bytes_per_shard()),
            hashing: Budget::new(1),
            last_stall: Cell::new(None),
        }
    }

    /// Whether new requests must wait for memory.
    pub fn hold_requests_up(&self) -> bool {
        self.requests.available() == 0 || self.decoded.available() == 0
    }

    /// Whether some client is waiting for memory.
    pub fn are_spent(&self) -> bool {
        self.hold_requests_up() || self.responses.available() == 0
    }

    /// How long a client that has yet to prove itself may stand still. It halves with each that stalls, or a crowd
    /// of them would hold the others up for a second each.
    pub fn patience_with_strangers(&self) -> Duration {
        self.last_stall.get().filter(|(_, at)| now() < *at + PATIENCE * 2).map_or(PATIENCE, |(patience, _)| patience)
    }

    pub fn note_stall(&self) {
        self.last_stall.set(Some(((self.patience_with_strangers() / 2).max(LEAST_PATIENCE), now())));
    }
}
