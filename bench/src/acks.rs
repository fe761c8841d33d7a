//! The comparison of `acks=0`, `1` and `all`: latency at a fixed rate, and peak throughput apart from it.

use std::fmt;

use anyhow::anyhow;
use anyhow::ensure;

use crate::load;
use crate::load::{Load, Plan, Stage};
use crate::producer::Acks;
use crate::report::{Latency, Run};

pub struct Level {
    pub acks: Acks,
    pub at_rate: Run,
    pub peak: Run,
}

pub struct Comparison(pub Vec<Level>);

/// `plan` has the fixed rate. An error or an interruption ends it with the levels that are finished.
pub async fn compare(
    stage: &Stage<'_>,
    plan: &Plan,
    levels: &[Acks],
    peak_producers: usize,
) -> (Comparison, anyhow::Result<()>) {
    let measure = async |plan: Plan| {
        let run = load::run(stage, &plan).await?;
        ensure!(run.failures.is_empty(), "{}", run.failures.join(" "));
        ensure!(run.findings.and_then(|findings| findings.lost) == Some(0), "not every message can be read back");
        Ok(run)
    };
    let mut measured = vec![];
    for acks in levels.iter().copied() {
        let plan = Plan {
            label: format!("acks={acks}"),
            acks,
            idempotent: acks.is_idempotent(),
            needs_calm: true,
            ..plan.clone()
        };
        let peak = Plan {
            label: format!("acks={acks}, peak"),
            load: Load::Unlimited,
            producers: peak_producers,
            consumers: 0,
            ..plan.clone()
        };
        let level =
            async { anyhow::Ok(Level { acks, at_rate: measure(plan).await?, peak: measure(peak).await? }) }.await;
        match level {
            _ if stage.stop.is_set() => {
                return (Comparison(measured), Err(anyhow!("interrupted; its topics and data have been removed")));
            }
            Err(error) => return (Comparison(measured), Err(error)),
            Ok(level) => measured.push(level),
        }
    }
    (Comparison(measured), Ok(()))
}

/// The table that this comparison reproduces, from unknown hardware: MB/s, and mean latency in ms.
fn published(acks: Acks) -> (u32, &'static str) {
    match acks {
        Acks::None => (150, "< 5"),
        Acks::Leader => (100, "~ 10"),
        Acks::All => (60, "~ 25"),
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((plan, peak_plan)) =
            self.0.first().and_then(|level| level.at_rate.plan.as_ref().zip(level.peak.plan.as_ref()))
        else {
            return Ok(());
        };
        let (Plan { shape, message_bytes, batch_bytes, .. }, rate) = (plan, plan.load.count_by(1.0));
        let replicas = shape.replication_factor.unwrap_or_default();
        writeln!(
            f,
            "{} partitions, replication factor {replicas}, {message_bytes}-byte messages of random bytes",
            shape.partitions
        )?;
        writeln!(
            f,
            "Batch size {batch_bytes} bytes, linger {} ms, idempotence on for acks=all only",
            plan.linger_us as f64 / 1e3
        )?;

        writeln!(f, "\nAt {rate} messages/s, latency in ms from when each message was due")?;
        writeln!(f, "acks  messages/s    MB/s  until             mean      p50      p99    p99.9      max")?;
        for Level { acks, at_rate, .. } in &self.0 {
            let mut start =
                format!("{acks:<4} {:>11.0} {:>7.1}", at_rate.messages_per_second, at_rate.megabytes_per_second);
            for (until, Latency { mean_ms, p50_ms, p99_ms, p999_ms, max_ms, .. }) in at_rate.latencies() {
                write!(f, "{:<24}  {until:<13}", std::mem::take(&mut start))?;
                writeln!(f, " {mean_ms:>8.2} {p50_ms:>8.2} {p99_ms:>8.2} {p999_ms:>8.2} {max_ms:>8.2}")?;
            }
        }

        writeln!(f, "\nPeak with {} producers, counting what was committed and read back", peak_plan.producers)?;
        writeln!(f, "acks  messages/s    MB/s  held for")?;
        for Level { acks, peak, .. } in &self.0 {
            writeln!(
                f,
                "{acks:<4} {:>11.0} {:>7.1}  {:>6.1} s",
                peak.messages_per_second, peak.megabytes_per_second, peak.seconds
            )?;
        }

        if (replicas, rate) == (3, 50_000.0) {
            writeln!(f, "\nBeside the published table (mean latency; until consumed for acks=0)")?;
            writeln!(f, "acks     MB/s  published        ms  published")?;
            for Level { acks, at_rate, peak } in &self.0 {
                let ((megabytes, latency), ours) =
                    (published(*acks), at_rate.latencies().next().map_or(0.0, |(_, ours)| ours.mean_ms));
                writeln!(f, "{acks:<4} {:>8.0} {megabytes:>10} {ours:>9.2} {latency:>10}", peak.megabytes_per_second)?;
            }
        }
        let runs = self.0.iter().flat_map(|level| [&level.at_rate, &level.peak]);
        runs.into_iter()
            .try_for_each(|run| run.notes.iter().try_for_each(|note| writeln!(f, "\n{}: {note}", run.label)))
    }
}
