//! `ringwake bench acks`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use ringwake_bench::Acks;
use ringwake_bench::acks::{self, Plan};
use ringwake_runtime::net::Address;
use ringwake_wire::client::Cluster;

use super::{MESSAGE_BYTES, PARTITIONS, REPLICATION_FACTOR, parse_seconds};
use crate::local_cluster::{LocalCluster, Ports};
use crate::serve::parse_override;
use crate::signals::stop_on_signal;

#[derive(clap::Args)]
pub struct Options {
    /// Measure this cluster, of three brokers or more, instead of starting one
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    bootstrap_server: Vec<Address>,
    /// Save the figures
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Where its own brokers keep their data while it runs. A phase takes at most a third of the space free here
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// The most that a phase may write over all replicas, in place of a third of the free space
    #[arg(long, value_name = "BYTES")]
    disk_limit: Option<u64>,
    /// The levels to measure
    #[arg(long, value_delimiter = ',', default_value = "0,1,all", value_parser = parse_acks)]
    acks: Vec<Acks>,
    /// Messages per second in the fixed-rate phases
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    rate: u64,
    /// The most that a batch holds
    #[arg(long, value_name = "BYTES", default_value_t = 16 << 10)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    batch_size: u32,
    /// How long a message may wait for others to share its batch
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    linger_us: u64,
    /// How many producers drive the peak
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1000))]
    producers: u16,
    /// How long each phase runs before it is measured
    #[arg(long, value_name = "SECONDS", default_value_t = 2.0, value_parser = parse_seconds)]
    warm_up: f64,
    /// How long each phase is measured
    #[arg(long, value_name = "SECONDS", default_value_t = 5.0, value_parser = parse_seconds)]
    duration: f64,
    /// Set a property on its own brokers
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_override)]
    #[arg(conflicts_with = "bootstrap_server")]
    overrides: Vec<(String, String)>,
}

fn parse_acks(text: &str) -> Result<Acks, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "0" => Ok(Acks::None),
        "1" => Ok(Acks::Leader),
        "all" | "-1" => Ok(Acks::All),
        _ => Err("expected 0, 1 or all"),
    }
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let stop = stop_on_signal()?;
    // Tried first, so that a bad path does not cost a whole run. An earlier result stays until there is a new one.
    if let Some(path) = &options.json {
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let in_directory = || format!("cannot use {}", options.dir.display());
    let space = rustix::fs::statvfs(&options.dir).with_context(in_directory)?;
    let plan = Plan {
        levels: options.acks.clone(),
        partitions: PARTITIONS,
        replication_factor: REPLICATION_FACTOR,
        message_bytes: MESSAGE_BYTES,
        batch_bytes: options.batch_size as usize,
        messages_per_second: options.rate,
        linger_us: options.linger_us,
        peak_producers: options.producers.into(),
        warm_up_seconds: options.warm_up,
        rate_seconds: options.duration,
        peak_seconds: options.duration,
        disk_limit_bytes: options.disk_limit.unwrap_or(space.f_bavail * space.f_frsize / 3),
    };
    // The brokers are dropped before their directory is.
    let mut own = None;
    if options.bootstrap_server.is_empty() {
        let directory =
            tempfile::Builder::new().prefix("ringwake-bench-").tempdir_in(&options.dir).with_context(in_directory)?;
        let binary = std::env::current_exe()?;
        let brokers = LocalCluster::configure(&binary, directory.path(), REPLICATION_FACTOR, Ports::free()?, |_| {
            options.overrides.clone()
        })?;
        let (brokers, _) = own.insert((brokers, directory));
        brokers.start_unless(&stop, &brokers.nodes())?;
    }
    let bootstrap = own.as_ref().map_or(options.bootstrap_server, |(brokers, _)| brokers.addresses());
    let stopped = stop.clone();
    let report = ringwake_runtime::run(async {
        acks::run(Cluster::new(bootstrap), plan, stop, |phase| eprintln!("Measuring {phase}")).await
    })?;
    own.as_mut().map_or(Ok(()), |(brokers, _)| brokers.check_alive())?;
    let report = report?;
    if !report.levels.is_empty() {
        println!("\n{report}");
        if let Some(path) = &options.json {
            std::fs::write(path, serde_json::to_string_pretty(&report)? + "\n")
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    ensure!(!stopped.is_set(), "interrupted; its topics and data have been removed");
    Ok(())
}
