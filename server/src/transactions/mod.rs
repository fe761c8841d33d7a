//! The transaction coordinator, and what it and the partitions' leaders ask each other.
//!
//! `docs/transactions.md` says why a late write or marker cannot land in the next transaction.

mod by_topic;
mod coordinator;
mod questions;
mod transaction;

pub use coordinator::Coordination;
pub use questions::{Answer, Claim, Question};
pub use transaction::{STATES, Transaction, Turn};
