//! `ringwake dev`: a cluster on this machine that keeps its data.

use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use ringwake_server::config::PEER_PORT_OFFSET;
use rustix::process::Signal;

use crate::local_cluster::{LocalCluster, MAX_VOTERS, Ports};
use crate::signals::stop_on_signal;
use crate::units;

const USUAL_BROKERS: usize = 3;
/// A broker serves its metrics this far above its clients, past the ports of the largest cluster.
const METRICS_PORT_OFFSET: u16 = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    /// How many brokers to run [default: as many as the directory has, or 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
    brokers: Option<u8>,
    /// Where the brokers keep their data and logs
    #[arg(long, default_value = "ringwake-dev")]
    dir: PathBuf,
    /// The first broker's port; the others follow it
    #[arg(long, default_value_t = 9092, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Set a property on every broker
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = units::setting)]
    overrides: Vec<(String, String)>,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let (stop, directory) = (stop_on_signal()?, &options.dir);
    let shown = directory.display();
    let lock = std::fs::create_dir_all(directory)
        .and_then(|()| File::open(directory))
        .with_context(|| format!("cannot use {shown}"))?;
    ensure!(
        lock.try_lock().is_ok(),
        "{shown} is in use by another `ringwake dev`; stop that one, or pass another --dir"
    );
    let size_file = directory.join("brokers");
    let existing = std::fs::read_to_string(&size_file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    let count = options.brokers.map_or(if existing > 0 { existing } else { USUAL_BROKERS }, usize::from);
    ensure!(
        existing == 0 || count == existing || (count > existing && existing >= MAX_VOTERS),
        "{shown} holds a cluster of {existing}, which cannot become one of {count}; \
         leave out --brokers, or pass another --dir"
    );
    let metrics =
        |node: usize| format!("127.0.0.1:{}", usize::from(options.port) + usize::from(METRICS_PORT_OFFSET) + node - 1);
    let settings =
        |node| [("metrics.listener".into(), metrics(node))].into_iter().chain(options.overrides.clone()).collect();
    let mut cluster =
        LocalCluster::configure(&std::env::current_exe()?, directory, count, Ports::from(options.port), settings)?;
    // Checked before any broker starts, so that none founds a cluster with a stranger on its peers' port.
    for port in cluster
        .addresses()
        .iter()
        .flat_map(|address| [0, METRICS_PORT_OFFSET, PEER_PORT_OFFSET].map(|offset| address.port + offset))
    {
        let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        bound.with_context(|| format!("port {port} cannot be used; stop whatever uses it, or pass another --port"))?;
    }
    std::fs::write(&size_file, format!("{count}\n")).with_context(|| format!("cannot write to {shown}"))?;
    cluster.start_unless(&stop, &cluster.nodes())?;
    let first = cluster.address(1);
    say!(
        "Ringwake is running with {count} broker{}. Data and logs are in {shown}.\n\n    bootstrap.servers={}\n\n    \
         echo hello | kcat -b {first} -t demo -P\n    kcat -b {first} -t demo -C -e\n    ringwake cluster status -b {first}\n    curl {}/metrics\n\nPress Ctrl-C to stop.",
        if count == 1 { "" } else { "s" },
        cluster.bootstrap_servers(),
        metrics(1),
    );
    while !stop.is_set() {
        // The others go on, since killing a broker to see what happens is one use of this command.
        if let Err(ended) = cluster.check_alive() {
            remark!("{ended} (the logs are in {shown})");
        }
        ensure!(cluster.is_running(), "every broker has ended");
        std::thread::sleep(POLL_INTERVAL);
    }
    ensure!(cluster.end(&cluster.nodes(), Signal::TERM), "a broker did not stop cleanly; see the logs in {shown}");
    say!("Stopped.");
    Ok(())
}
