//! Limits on the bytes that users and clients produce and fetch.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
pub enum Direction {
    #[strum(serialize = "producer_byte_rate")]
    Produce,
    #[strum(serialize = "consumer_byte_rate")]
    Fetch,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Who {
    /// They all share the quota.
    #[default]
    All,
    /// Each has it, unless it has its own.
    Each,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entity {
    pub user: Who,
    pub client: Who,
}

/// In bytes a second, on each broker.
pub type Quotas = BTreeMap<(Entity, Direction), u64>;

/// The most specific quota that applies, as in Kafka, and whom it is set for.
pub fn find<'a>(quotas: &'a Quotas, direction: Direction, user: &str, client: &str) -> Option<(&'a Entity, u64)> {
    let choices = |name: &str| [Who::Named(name.into()), Who::Each, Who::All];
    let mut entities =
        choices(user).into_iter().flat_map(|user| choices(client).map(|client| Entity { user: user.clone(), client }));
    entities.find_map(|entity| quotas.get_key_value(&(entity, direction))).map(|((entity, _), rate)| (entity, *rate))
}
