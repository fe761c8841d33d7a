//! `ringwake bench`.

mod acks;
mod check;

const REPLICATION_FACTOR: usize = 3;
const PARTITIONS: usize = 6;
const MESSAGE_BYTES: usize = 1024;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Compare acks=0, 1 and all: latency at 50,000 messages/s, and peak throughput
    Acks(acks::Options),
    /// Write with acks=all and read while you break things, then check that nothing was lost
    Check(check::Options),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Acks(options) => acks::run(options),
        Command::Check(options) => check::run(options),
    }
}

fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.trim_end_matches('s').parse().ok();
    seconds.filter(|seconds| (0.1..=86_400.0).contains(seconds)).ok_or("expected from 0.1 to 86400 seconds")
}
