//! Counters, kept per shard and added up when read.

use ringwake_runtime::buffer::Counter;

#[derive(Clone, Debug, Default)]
pub struct ShardMetrics {
    /// Record batches appended, as leader or follower.
    pub appended_bytes: Counter,
    /// Received or stored bytes that were copied in user space.
    pub copied_bytes: Counter,
}

#[derive(Clone, Debug)]
pub struct Metrics(pub(crate) Vec<ShardMetrics>);

impl Metrics {
    pub fn new(shards: usize) -> Self {
        Self((0..shards).map(|_| ShardMetrics::default()).collect())
    }

    pub fn total(&self, counter: impl Fn(&ShardMetrics) -> &Counter) -> u64 {
        self.0.iter().map(|shard| counter(shard).get()).sum()
    }
}
