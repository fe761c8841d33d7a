//! `ringwake bench acks`.

use std::time::Duration;

use anyhow::ensure;
use ringwake_bench::load::{Load, Plan};
use ringwake_bench::report::{Comparison, Report};
use ringwake_bench::{Acks, acks};

use super::files::Output;
use super::target::Target;
use super::{parse_acks, parse_batch_size, parse_rate, parse_run_time};
use crate::signals::stop_on_signal;
use crate::units;

#[derive(clap::Args)]
pub struct Options {
    /// The levels to measure
    #[arg(long, value_delimiter = ',', default_value = "0,1,all", value_parser = parse_acks)]
    acks: Vec<Acks>,
    /// Messages per second in the fixed-rate phases
    #[arg(long, value_name = "N", default_value = "50k", value_parser = parse_rate)]
    rate: u64,
    /// The most that a batch holds
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = parse_batch_size)]
    batch_size: u64,
    /// How long a message may wait for others to share its batch
    #[arg(long, value_name = "TIME", default_value = "1ms", value_parser = units::short_duration)]
    linger: Duration,
    /// How many producers drive the peak
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1000))]
    producers: u16,
    /// How long each phase runs before it is measured
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::duration)]
    warm_up: Duration,
    /// How long each phase is measured
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_run_time)]
    duration: Duration,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    output: Output,
}

pub fn run(
    Options { acks: levels, rate, batch_size, linger, producers, warm_up, duration, target, output }: Options,
) -> anyhow::Result<()> {
    let stop = stop_on_signal()?;
    output.check()?;
    let plan = Plan {
        batch_bytes: batch_size as usize,
        linger_us: linger.as_micros() as u64,
        load: Load::Constant { rate: rate as f64 },
        warm_up_seconds: warm_up.as_secs_f64(),
        seconds: Some(duration.as_secs_f64()),
        disk_limit_bytes: target.disk_limit()?,
        ..Plan::default()
    };
    ensure!(
        levels.iter().enumerate().all(|(place, level)| !levels[..place].contains(level)),
        "--acks names a level twice"
    );
    let ((measured, outcome), setting) = target
        .stage(&stop, None, async move |stage| Ok(acks::compare(stage, &plan, &levels, producers.into()).await))?;
    if !measured.0.is_empty() {
        say!("\n{measured}");
        let (at_rate, peaks): (Vec<_>, Vec<_>) =
            measured.0.into_iter().map(|level| (level.at_rate, level.peak)).unzip();
        let report = Report { setting, runs: [at_rate, peaks].concat(), search: None };
        let (at_rate, peaks) = report.runs.split_at(report.runs.len() / 2);
        let page = output.save(
            "acks",
            &report,
            &[("At a fixed rate", Comparison::new(at_rate)), ("At the peak", Comparison::new(peaks))],
        )?;
        say!("Saved {} and the files beside it.", page.display());
    }
    outcome
}
