//! The comparison's figures, as data and as tables.

use std::fmt;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::Plan;
use crate::Acks;
use crate::producer::MAX_IN_FLIGHT;

#[derive(Debug, Serialize)]
pub struct Report {
    pub plan: Plan,
    pub levels: Vec<Level>,
}

#[derive(Debug, Serialize)]
pub struct Level {
    pub acks: Acks,
    pub idempotent: bool,
    pub at_rate: AtRate,
    pub peak: Peak,
}

#[derive(Debug, Serialize)]
pub struct AtRate {
    pub seconds: f64,
    /// It reached the disk limit.
    pub ended_early: bool,
    pub messages_per_second: f64,
    pub megabytes_per_second: f64,
    pub acknowledgement: Option<Latency>,
    pub end_to_end: Latency,
}

#[derive(Debug, Serialize)]
pub struct Peak {
    pub seconds: f64,
    pub ended_early: bool,
    pub messages_per_second: f64,
    pub megabytes_per_second: f64,
}

#[derive(Debug, Serialize)]
pub struct Latency {
    pub mean_ms: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
}

impl Latency {
    pub(super) fn of(microseconds: &Histogram<u64>) -> Self {
        let at = |quantile| microseconds.value_at_quantile(quantile) as f64 / 1e3;
        Self {
            mean_ms: microseconds.mean() / 1e3,
            p50_ms: at(0.5),
            p99_ms: at(0.99),
            p999_ms: at(0.999),
            max_ms: at(1.0),
        }
    }
}

/// The table that this comparison reproduces, from unknown hardware: MB/s, and mean latency in ms.
fn published(acks: Acks) -> (u32, &'static str) {
    match acks {
        Acks::None => (150, "< 5"),
        Acks::Leader => (100, "~ 10"),
        Acks::All => (60, "~ 25"),
    }
}

impl Plan {
    fn is_the_published_workload(&self) -> bool {
        (self.partitions, self.replication_factor, self.message_bytes, self.messages_per_second) == (6, 3, 1024, 50_000)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { partitions, replication_factor, message_bytes, batch_bytes, messages_per_second, .. } = self.plan;
        writeln!(
            f,
            "{partitions} partitions, replication factor {replication_factor}, \
             {message_bytes}-byte messages of random bytes"
        )?;
        writeln!(
            f,
            "Batch size {batch_bytes} bytes, linger {} ms, {MAX_IN_FLIGHT} requests in flight, \
             idempotence on for acks=all only",
            self.plan.linger_us as f64 / 1e3
        )?;
        writeln!(f, "\nAt {messages_per_second} messages/s, latency in ms from when each message was due")?;
        writeln!(f, "acks  messages/s    MB/s  until             mean      p50      p99    p99.9      max")?;
        for Level { acks, at_rate, .. } in &self.levels {
            let mut start =
                format!("{acks:<4} {:>11.0} {:>7.1}", at_rate.messages_per_second, at_rate.megabytes_per_second);
            let acknowledged = at_rate.acknowledgement.iter().map(|latency| ("acknowledged", latency));
            for (until, Latency { mean_ms, p50_ms, p99_ms, p999_ms, max_ms }) in
                acknowledged.chain([("consumed", &at_rate.end_to_end)])
            {
                let start = std::mem::take(&mut start);
                writeln!(
                    f,
                    "{start:<24}  {until:<13} {mean_ms:>8.2} {p50_ms:>8.2} {p99_ms:>8.2} {p999_ms:>8.2} {max_ms:>8.2}"
                )?;
            }
        }
        writeln!(f, "\nPeak with {} producers, counting what was committed and read back", self.plan.peak_producers)?;
        writeln!(f, "acks  messages/s    MB/s  held for")?;
        for Level { acks, peak, .. } in &self.levels {
            writeln!(
                f,
                "{acks:<4} {:>11.0} {:>7.1}  {:>6.1} s",
                peak.messages_per_second, peak.megabytes_per_second, peak.seconds
            )?;
        }
        if self.plan.is_the_published_workload() {
            writeln!(f, "\nBeside the published table (mean latency; until consumed for acks=0)")?;
            writeln!(f, "acks     MB/s  published        ms  published")?;
            for Level { acks, at_rate, peak, .. } in &self.levels {
                let ((megabytes, latency), ours) =
                    (published(*acks), at_rate.acknowledgement.as_ref().unwrap_or(&at_rate.end_to_end));
                writeln!(
                    f,
                    "{acks:<4} {:>8.0} {megabytes:>10} {:>9.2} {latency:>10}",
                    peak.megabytes_per_second, ours.mean_ms
                )?;
            }
        }
        for Level { acks, at_rate, peak, .. } in &self.levels {
            let phases =
                [("fixed-rate", at_rate.ended_early, at_rate.seconds), ("peak", peak.ended_early, peak.seconds)];
            for (phase, _, seconds) in phases.into_iter().filter(|(_, ended_early, _)| *ended_early) {
                let limit = self.plan.disk_limit_bytes as f64 / 1e9;
                writeln!(
                    f,
                    "\nThe {phase} phase for acks={acks} ended early, after {seconds:.1} s, \
                     at the disk limit of {limit:.1} GB."
                )?;
            }
        }
        Ok(())
    }
}
