//! `ringwake bench check`.

use std::time::Duration;

use ringwake_bench::checker::{Checker, Workload};
use ringwake_bench::{Acks, with_own_topic};
use ringwake_runtime::net::Address;
use ringwake_runtime::timeout;
use ringwake_wire::client::Cluster;

use super::{MESSAGE_BYTES, PARTITIONS, REPLICATION_FACTOR, parse_seconds};
use crate::signals::stop_on_signal;

/// How long the cluster has to take writes again at the end.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_BATCHES_PER_SECOND: u32 = 1000;

#[derive(clap::Args)]
pub struct Options {
    /// The cluster, of three brokers or more
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', required = true)]
    bootstrap_server: Vec<Address>,
    /// Messages per second
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    rate: u32,
    /// How long to write. Ctrl-C ends the writing early
    #[arg(long, value_name = "SECONDS", default_value_t = 60.0, value_parser = parse_seconds)]
    duration: f64,
}

pub fn run(Options { bootstrap_server, rate, duration }: Options) -> anyhow::Result<()> {
    let (stop, cluster) = (stop_on_signal()?, Cluster::new(bootstrap_server));
    let check = async move {
        let check = async |topic: &str| {
            let records = rate.div_ceil(MAX_BATCHES_PER_SECOND);
            let workload = Workload {
                topic: topic.into(),
                producers: vec![Acks::All],
                interval: Duration::from_secs(records.into()) / rate,
                records_per_batch: records as usize,
                message_bytes: MESSAGE_BYTES,
                ..Workload::default()
            };
            let checker = Checker::start(cluster.clone(), workload, PATIENCE).await?;
            eprintln!("Checking with topic {topic}");
            timeout(Duration::from_secs_f64(duration), stop.wait()).await;
            checker.finish(PATIENCE).await
        };
        with_own_topic(&cluster, PARTITIONS, REPLICATION_FACTOR, check).await
    };
    let findings = ringwake_runtime::run(check)??;
    println!("All {} acknowledged messages were read back at their offsets, once and in order.", findings.acknowledged);
    println!("The longest gap between acknowledgements on any partition was {} ms.", findings.longest_gap.as_millis());
    Ok(())
}
