//! How long something has taken, each time, in buckets that can be added up across threads.

use std::time::Duration;

const BOUNDS_US: [u64; 16] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 30_000_000,
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    /// The last is for what passes every bound.
    counts: [u64; BOUNDS_US.len() + 1],
    pub total: Duration,
}

impl Timings {
    pub fn record(&mut self, taken: Duration) {
        self.counts[BOUNDS_US.partition_point(|bound| Duration::from_micros(*bound) < taken)] += 1;
        self.total += taken;
    }

    pub fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, other)| *own += other);
        self.total += other.total;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bound, with how many took no longer.
    pub fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> {
        BOUNDS_US
            .iter()
            .enumerate()
            .map(|(place, bound)| (Duration::from_micros(*bound), self.counts[..=place].iter().sum()))
    }
}
