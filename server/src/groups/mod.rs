//! Consumer groups and their committed offsets.

mod assignors;
mod classic;
mod consumer;
mod coordinator;
mod group;
mod migration;
mod offsets;
mod patterns;
mod records;
mod turn;

pub use assignors::{Assignor, by_topic};
pub use classic::{Identity, Join, Terms};
pub use consumer::{AWAY, Heartbeat, JOINING};
pub use coordinator::{Access, Coordination};
pub use group::{Group, Members, not_found};
pub use offsets::Committed;
pub use patterns::compile as compile_pattern;
pub use turn::{Client, Turn, Waiter};
