//! When each message falls due. Times are seconds from the end of the warm-up.

use ringwake_runtime::random;
use serde::{Deserialize, Serialize};

/// Rates are messages a second, over all producers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "shape")]
pub enum Load {
    /// Nothing is written while a backlog is read.
    None,
    Constant {
        rate: f64,
    },
    Poisson {
        rate: f64,
    },
    /// Each period's messages fall due within its first `length` seconds.
    Bursts {
        rate: f64,
        period: f64,
        length: f64,
    },
    /// The warm-up runs at the first rate.
    Ramp {
        from: f64,
        to: f64,
        seconds: f64,
    },
    /// A message falls due whenever there is room for one.
    Unlimited,
}

impl Load {
    pub fn has_rate(&self) -> bool {
        !matches!(self, Self::None | Self::Unlimited)
    }

    /// How many messages are due between time 0 and this one. For Poisson, on average.
    pub fn count_by(&self, time: f64) -> f64 {
        match *self {
            Self::None | Self::Unlimited => 0.0,
            Self::Constant { rate } | Self::Poisson { rate } => rate * time,
            Self::Bursts { rate, period, length } => {
                rate * period * (time.div_euclid(period) + (time.rem_euclid(period) / length).min(1.0))
            }
            Self::Ramp { from, to, seconds } => from * time + (to - from) * time.max(0.0).powi(2) / (2.0 * seconds),
        }
    }

    fn time_of(&self, count: f64) -> f64 {
        match *self {
            Self::None => f64::INFINITY,
            Self::Unlimited => f64::NEG_INFINITY,
            Self::Constant { rate } | Self::Poisson { rate } => count / rate,
            Self::Bursts { rate, period, length } => {
                let bursts = count / (rate * period);
                bursts.floor() * period + (bursts - bursts.floor()) * length
            }
            Self::Ramp { from, to, seconds } => {
                2.0 * count / (from + (from * from + 2.0 * (to - from) * count.max(0.0) / seconds).max(0.0).sqrt())
            }
        }
    }
}

pub struct Schedule {
    load: Load,
    random: fastrand::Rng,
    /// On the scale of [`Load::count_by`].
    position: f64,
    next: f64,
    end: f64,
    /// Of the messages after the warm-up.
    left: u64,
}

impl Schedule {
    pub fn new(load: Load, start: f64, end: f64, count: u64) -> Self {
        let position = load.count_by(start).ceil();
        let next = load.time_of(position).max(start);
        Self { load, random: fastrand::Rng::with_seed(random()), position, next, end, left: count }
    }

    pub fn load(&self) -> Load {
        self.load
    }

    /// When the next message is due, if there is one.
    pub fn peek(&self) -> Option<f64> {
        (self.next < self.end && self.left > 0).then_some(self.next)
    }

    /// When the message that comes `count` after the next is due.
    pub fn peek_past(&self, count: usize) -> f64 {
        self.load.time_of(self.position + count as f64)
    }

    /// Takes the next message if it is due, and gives when it was.
    pub fn take(&mut self, now: f64) -> Option<f64> {
        if self.load == Load::Unlimited {
            self.next = now;
        }
        let due = self.peek().filter(|due| *due <= now)?;
        self.left -= u64::from(due >= 0.0);
        self.position += if let Load::Poisson { .. } = self.load { -(1.0 - self.random.f64()).ln() } else { 1.0 };
        self.next = self.load.time_of(self.position).max(due);
        Some(due)
    }

    /// Whether it has given as many messages as it was to.
    pub fn is_counted_out(&self) -> bool {
        self.left == 0
    }

    pub fn end_by(&mut self, end: f64) {
        self.end = self.end.min(end);
    }

    /// Takes what is left, in groups: when the last of each was due, and how many it has.
    pub fn take_rest(&mut self, now: f64) -> Vec<(f64, u64)> {
        const GROUPS: f64 = 100_000.0;
        let (mut groups, end) = (vec![], self.load.count_by(self.end.min(now)));
        let mut position = self.position.max(0.0);
        let size = ((end - position) / GROUPS).ceil();
        while position < end && self.left > 0 && self.load.has_rate() {
            let count = (size.min((end - position).ceil()) as u64).min(self.left);
            (position, self.left) = (position + count as f64, self.left - count);
            groups.push((self.load.time_of(position - 1.0), count));
        }
        self.left = 0;
        groups
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(load: Load) -> Vec<f64> {
        let all = async move {
            let mut schedule = Schedule::new(load, -1.0, 2.0, u64::MAX);
            std::iter::from_fn(|| schedule.take(f64::MAX)).collect()
        };
        ringwake_runtime::sim::run(0, all).0
    }

    /// From the warm-up's start.
    fn per_half_second(load: Load) -> Vec<usize> {
        let times = times(load);
        (-2..4).map(|half| times.iter().filter(|time| (**time * 2.0).floor() == f64::from(half)).count()).collect()
    }

    #[test]
    fn each_shape_has_its_counts() {
        assert_eq!(per_half_second(Load::Constant { rate: 100.0 }), [50; 6]);
        assert_eq!(per_half_second(Load::Bursts { rate: 100.0, period: 1.0, length: 0.1 }), [100, 0, 100, 0, 100, 0]);
        assert_eq!(per_half_second(Load::Ramp { from: 100.0, to: 900.0, seconds: 2.0 }), [50, 50, 100, 200, 300, 400]);
        assert_eq!(
            per_half_second(Load::Ramp { from: 900.0, to: 100.0, seconds: 2.0 }),
            [450, 450, 400, 300, 200, 100]
        );
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let times = times(Load::Poisson { rate: 10_000.0 });
        let longer_than_the_mean =
            times.windows(2).filter(|pair| pair[1] - pair[0] > 1e-4).count() as f64 / times.len() as f64;
        assert!((29_400..30_600).contains(&times.len()) && (0.35..0.385).contains(&longer_than_the_mean));
    }
}
