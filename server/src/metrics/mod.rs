//! Figures that are kept per shard and added up when read, and the listener that serves them.

mod census;
mod exposition;
mod http;

use std::collections::BTreeMap;

pub(crate) use http::{Monitor, Subject};
use ringwake_runtime::Timings;
use ringwake_runtime::buffer::Counter;

/// What only its own shard reads and writes.
#[derive(Clone, Default)]
pub(crate) struct Tallies {
    pub isr_shrinks: u64,
    pub isr_expands: u64,
    pub elections: u64,
    pub unclean_elections: u64,
    pub connections: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// By API key.
    pub request_times: BTreeMap<i16, Timings>,
}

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
