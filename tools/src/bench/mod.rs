//! `ringwake bench`.

mod acks;
mod check;
mod files;
mod host;
mod report;
mod run;
mod target;

use std::time::Duration;

use ringwake_bench::Acks;

use crate::units;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Put a load on any Kafka-compatible cluster, check what arrives, and report the latency
    Run(Box<run::Options>),
    /// Compare saved runs, and other tools' histogram logs, on one page
    Report(report::Options),
    /// Compare acks=0, 1 and all: latency at 50,000 messages/s, and peak throughput
    Acks(acks::Options),
    /// Write with acks=all and read while you break things, then check that nothing was lost
    Check(check::Options),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(options) => run::run(*options),
        Command::Report(options) => report::run(&options),
        Command::Acks(options) => acks::run(options),
        Command::Check(options) => check::run(options),
    }
}

fn parse_acks(text: &str) -> Result<Acks, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "0" => Ok(Acks::None),
        "1" => Ok(Acks::Leader),
        "all" | "-1" => Ok(Acks::All),
        _ => Err("expected 0, 1 or all"),
    }
}

fn parse_rate(text: &str) -> Result<u64, String> {
    units::within(units::count, 1..=100_000_000)(text)
}

fn parse_run_time(text: &str) -> Result<Duration, String> {
    Some(units::duration(text)?).filter(|time| time.as_millis() >= 100).ok_or("expected at least 100ms".into())
}

fn parse_batch_size(text: &str) -> Result<u64, String> {
    units::within(units::bytes, 0..=32 << 20)(text)
}
