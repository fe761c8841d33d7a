//! `ringwake bench check`.

use std::time::Duration;

use ringwake_bench::checker::{Checker, Workload};
use ringwake_bench::load::Plan;
use ringwake_bench::{Acks, with_own_topic};
use ringwake_runtime::net::Address;
use ringwake_runtime::timeout;
use ringwake_wire::client::{Cluster, Protocol};

use super::parse_run_time;
use crate::client_file::{Client, ClientFile};
use crate::signals::stop_on_signal;
use crate::units;

/// How long the cluster has to take writes again at the end.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_BATCHES_PER_SECOND: u64 = 1000;

#[derive(clap::Args)]
pub struct Options {
    /// The cluster
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    bootstrap_server: Vec<Address>,
    #[command(flatten)]
    file: ClientFile,
    /// Messages per second
    #[arg(long, value_name = "N", default_value = "5k", value_parser = units::within(units::count, 1..=100_000))]
    rate: u64,
    /// How long to write. Ctrl-C ends the writing early
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_run_time)]
    duration: Duration,
    /// Also commit and abort transactions, with a group's offsets in them
    #[arg(long)]
    transactions: bool,
}

pub fn run(Options { bootstrap_server, file, rate, duration, transactions }: Options) -> anyhow::Result<()> {
    let Client { bootstrap, security } = file.read(&bootstrap_server)?;
    anyhow::ensure!(!bootstrap.is_empty(), "name the cluster with --bootstrap-server");
    let (stop, cluster) = (stop_on_signal()?, Cluster::secured(bootstrap, security));
    let check = async move {
        let usual = Plan::default();
        let check = async |topic: &str| {
            let records = rate.div_ceil(MAX_BATCHES_PER_SECOND);
            let workload = Workload {
                topic: topic.into(),
                producers: vec![Acks::All],
                transactors: if transactions { vec![Protocol::of(&cluster).await?] } else { vec![] },
                interval: Duration::from_secs(records) / rate as u32,
                records_per_batch: records as usize,
                message_bytes: usual.message_bytes,
                ..Workload::default()
            };
            let checker = Checker::start(cluster.clone(), workload, PATIENCE).await?;
            remark!("Checking with topic {topic}");
            timeout(duration, stop.wait()).await;
            checker.finish(PATIENCE).await
        };
        with_own_topic(&cluster, &usual.shape, check).await
    };
    let findings = ringwake_runtime::run(check)??;
    say!("All {} acknowledged messages were read back at their offsets, once and in order.", findings.acknowledged);
    if transactions {
        let (committed, aborted) = (findings.committed_transactions, findings.aborted_transactions);
        say!("All {committed} committed transactions were whole, and nothing was seen of {aborted} aborted ones.");
    }
    say!("The longest gap between acknowledgements on any partition was {} ms.", findings.longest_gap.as_millis());
    Ok(())
}
