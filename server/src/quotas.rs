//! Holding users and clients to their quotas. One shard keeps each account for the whole broker.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use ringwake_controller::quota::{self, Direction, Who};

use crate::rate::Bucket;
use crate::shard::Shard;

pub const BURST_SECONDS: f64 = 1.0;
/// As in Kafka. A longer pause would make clients' requests time out.
const LONGEST_PAUSE_SECONDS: f64 = 10.0;
/// Past this many on a shard, those that owe nothing are forgotten.
const MAX_ACCOUNTS: usize = 10_000;

/// Each account with the rate that it last had.
#[derive(Default)]
pub struct Spending(BTreeMap<u64, (Bucket, f64)>);

#[derive(Clone, Copy)]
pub struct Account {
    id: u64,
    pub rate: f64,
}

impl Account {
    pub fn of(shard: &Shard, direction: Direction, principal: &str, client: &str) -> Option<Self> {
        let (image, user) =
            (Some(shard.image()).filter(|image| !image.quotas.is_empty())?, principal.trim_start_matches("User:"));
        let ((entity, rate), mut hasher) = (quota::find(&image.quotas, direction, user, client)?, DefaultHasher::new());
        (direction, (entity.user != Who::All).then_some(user), (entity.client != Who::All).then_some(client))
            .hash(&mut hasher);
        Some(Self { id: hasher.finish(), rate: rate as f64 })
    }

    /// Gives how long the client must now pause.
    pub async fn charge(self, shard: &Shard, bytes: usize) -> Duration {
        let keeper = (self.id % shard.config.shards.len() as u64) as usize;
        shard
            .mesh
            .call(keeper, move |shard, reply| reply.send(shard.spending.borrow_mut().charge(self, bytes)))
            .await
            .unwrap_or_default()
    }
}

impl Spending {
    fn charge(&mut self, Account { id, rate }: Account, bytes: usize) -> Duration {
        if self.0.len() >= MAX_ACCOUNTS {
            self.0.retain(|_, (bucket, rate)| {
                bucket.settle(*rate, BURST_SECONDS);
                bucket.owed > 0.0
            });
            while self.0.len() > MAX_ACCOUNTS / 2 {
                self.0.pop_first();
            }
        }
        let (bucket, last_rate) = self.0.entry(id).or_default();
        bucket.settle(rate, BURST_SECONDS);
        (bucket.owed, *last_rate) = ((bucket.owed + bytes as f64).min(rate * LONGEST_PAUSE_SECONDS), rate);
        Duration::from_secs_f64((bucket.owed / rate).max(0.0))
    }
}
