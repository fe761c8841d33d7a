//! The cluster that a benchmark runs on: someone else's, or one started for it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Context;
use ringwake_bench::load::Stage;
use ringwake_bench::report::Setting;
use ringwake_runtime::mesh::Switch;
use ringwake_runtime::net::Address;
use ringwake_server::config::is_secret;
use ringwake_wire::client::{Cluster, Owner, Security};

use super::host::{Machine, hardware};
use crate::client_file::ClientFile;
use crate::local_cluster::{LocalCluster, Ports};
use crate::serve::raise_open_file_limit;
use crate::units;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Target {
    /// Measure this cluster instead of starting one
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    pub bootstrap_server: Vec<Address>,
    #[command(flatten)]
    file: ClientFile,
    /// Report the CPU and memory of these processes, if that cluster's brokers are on this machine
    #[arg(long, value_name = "PID,...", value_delimiter = ',', requires = "bootstrap_server")]
    broker_pid: Vec<i32>,
    /// How many brokers to start
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=16))]
    #[arg(conflicts_with = "bootstrap_server")]
    pub brokers: u8,
    /// Set a property on those brokers
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = units::setting, conflicts_with = "bootstrap_server")]
    overrides: Vec<(String, String)>,
    /// Where they keep their data while it runs
    #[arg(long, default_value = ".", conflicts_with = "bootstrap_server")]
    dir: PathBuf,
    /// End a run before its replicas take this much [default: for brokers on this machine, a third of the free space]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    disk_limit: Option<u64>,
}

/// Reports are passed around, and record the command.
fn without_secret(argument: &str) -> String {
    let setting = argument.trim_start_matches("--override=");
    match setting.split_once('=') {
        Some((key, value)) if is_secret(key) => format!("{}HIDDEN", &argument[..argument.len() - value.len()]),
        _ => argument.into(),
    }
}

impl Target {
    pub fn disk_limit(&self) -> anyhow::Result<Option<u64>> {
        let is_local = |address: &Address| {
            address.host == "localhost" || address.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        if self.disk_limit.is_some() || !self.bootstrap_server.iter().all(is_local) {
            return Ok(self.disk_limit);
        }
        let space = rustix::fs::statvfs(&self.dir).with_context(|| format!("cannot use {}", self.dir.display()))?;
        Ok(Some(space.f_bavail * space.f_frsize / 3))
    }

    /// Runs `work` on the cluster, and describes where that was. Brokers that it starts are gone when it returns.
    pub fn stage<T: 'static>(
        &self,
        stop: &Switch,
        after_backlog: Option<String>,
        work: impl AsyncFnOnce(&Stage<'_>) -> anyhow::Result<T> + 'static,
    ) -> anyhow::Result<(T, Setting)> {
        raise_open_file_limit();
        // A file named in the environment must never send a benchmark to a cluster by itself.
        let security =
            if self.bootstrap_server.is_empty() { Security::default() } else { self.file.read(&[])?.security };
        // The brokers are dropped before their directory is.
        let (mut _directory, mut own) = (None, None);
        if self.bootstrap_server.is_empty() {
            let made = tempfile::Builder::new().prefix("ringwake-bench-").tempdir_in(&self.dir);
            let directory = _directory.insert(made.with_context(|| format!("cannot use {}", self.dir.display()))?);
            let (binary, settings) = (std::env::current_exe()?, |_| self.overrides.clone());
            let brokers = own.insert(LocalCluster::configure(
                &binary,
                directory.path(),
                self.brokers.into(),
                Ports::free()?,
                settings,
            )?);
            brokers.start_unless(stop, &brokers.nodes())?;
        }
        let bootstrap = own.as_ref().map_or(self.bootstrap_server.clone(), LocalCluster::addresses);
        let place = match &own {
            Some(_) => format!("of Ringwake {}, started on this machine", env!("CARGO_PKG_VERSION")),
            None => format!("at {}", bootstrap.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")),
        };
        let (machine, stop) = (Rc::new(Machine::new(own, &self.broker_pid, after_backlog)?), stop.clone());
        let host = machine.clone();
        let outcome = ringwake_runtime::run(async move {
            let cluster = Cluster::secured(bootstrap, security);
            ringwake_bench::connect(&cluster).await?;
            let brokers = cluster.brokers();
            // Not every broker or user can describe settings.
            let settings = cluster
                .settings(Owner::Broker(*brokers.first().context("the cluster lists no broker")?))
                .await
                .unwrap_or_default();
            let changed = settings.into_iter().filter(|(_, setting)| !setting.is_default);
            let arguments: Vec<_> =
                std::env::args_os().skip(1).map(|argument| without_secret(&argument.to_string_lossy())).collect();
            let setting = Setting {
                command: format!("ringwake {}", shlex::try_join(arguments.iter().map(String::as_str))?),
                hardware: hardware(),
                cluster: format!("{} broker{} {place}", brokers.len(), if brokers.len() == 1 { "" } else { "s" }),
                broker_settings: changed.map(|(name, setting)| (name, setting.value)).collect(),
            };
            anyhow::Ok((work(&Stage { cluster, host: &*host, stop }).await?, setting))
        })?;
        machine.finish().and(outcome)
    }
}
