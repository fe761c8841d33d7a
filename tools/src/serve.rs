//! `ringwake serve`: one node.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use ringwake_server::config::{Host, Properties};
use ringwake_server::{Config, Metrics};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit};

use crate::signals::stop_on_signal;
use crate::units;
use crate::{cgroup, janitor};

#[derive(clap::Args)]
pub struct Settings {
    /// A server.properties file, with Kafka's names. Without one, a single broker runs on 127.0.0.1:9092
    file: Option<PathBuf>,
    /// Set a property, over the file's
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = units::setting)]
    overrides: Vec<(String, String)>,
}

impl Settings {
    pub fn read(&self, host: &Host) -> anyhow::Result<Config> {
        let mut properties = match &self.file {
            Some(path) => {
                let read = || anyhow::Ok(Properties::parse(&std::fs::read(path)?)?);
                read().with_context(|| format!("cannot read {}", path.display()))?
            }
            None => Properties::default(),
        };
        for (key, value) in &self.overrides {
            properties.set(key, value);
        }
        Ok(Config::new(properties, host)?)
    }
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    settings: Settings,
    /// Stop when the process that started this one ends
    #[arg(long, hide = true)]
    stop_with_parent: bool,
    /// How many brokers share this one's memory limit
    #[arg(long, hide = true, default_value = "1")]
    one_of: NonZeroUsize,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    if options.stop_with_parent {
        set_parent_process_death_signal(Some(Signal::TERM))?;
    }
    let config = options.settings.read(&host(options.one_of)?)?;
    janitor::prepare(&config.memory);
    let stop = stop_on_signal()?;
    let metrics = Metrics::new(config.shards.len());
    janitor::start(&config.memory, metrics.clone())?;
    Ok(ringwake_runtime::run(ringwake_server::run(config, stop, metrics))??)
}

/// As far as it may go. Gives the new limit.
pub fn raise_open_file_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _stays_as_it_was = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

pub fn host(brokers: NonZeroUsize) -> anyhow::Result<Host> {
    let max_open_files = raise_open_file_limit();
    // A container's CPU quota may allow fewer cores than its affinity does.
    let (cores, usable_cores) = (ringwake_runtime::allowed_cores()?, std::thread::available_parallelism()?.get());
    let memory_bytes = cgroup::memory_limit_bytes().context("cannot tell how much memory there is")? / brokers;
    Ok(Host {
        name: rustix::system::uname().nodename().to_string_lossy().into(),
        cores,
        usable_cores,
        max_open_files,
        memory_bytes,
    })
}
