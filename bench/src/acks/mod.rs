//! The comparison of `acks=0`, `1` and `all`: latency at a fixed rate, and peak throughput apart from it.

mod latency;
mod peak;
mod report;
mod trial;

use std::rc::Rc;
use std::time::Duration;

use ringwake_runtime::mesh::Switch;
use ringwake_wire::client::Cluster;
use serde::Serialize;

pub use report::{AtRate, Latency, Level, Peak, Report};

use crate::Acks;
use crate::message::STAMP_BYTES;
use trial::Trial;

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub levels: Vec<Acks>,
    pub partitions: usize,
    pub replication_factor: usize,
    pub message_bytes: usize,
    pub batch_bytes: usize,
    pub messages_per_second: u64,
    pub linger_us: u64,
    /// How many producers, each with its own connections, drive the peak.
    pub peak_producers: usize,
    pub warm_up_seconds: f64,
    pub rate_seconds: f64,
    pub peak_seconds: f64,
    /// A phase ends before its replicas together take more than this.
    pub disk_limit_bytes: u64,
}

impl Plan {
    fn warm_up(&self) -> Duration {
        Duration::from_secs_f64(self.warm_up_seconds)
    }
}

/// Runs each level's two phases, saying which one starts. Setting `stop` ends the run with the levels finished.
pub async fn run(
    cluster: Rc<Cluster>,
    plan: Plan,
    stop: Switch,
    mut announce: impl FnMut(String),
) -> anyhow::Result<Report> {
    anyhow::ensure!(plan.message_bytes >= STAMP_BYTES, "a message needs at least {STAMP_BYTES} bytes");
    let mut levels = vec![];
    for acks in plan.levels.clone() {
        announce(format!("acks={acks}: {} messages/s", plan.messages_per_second));
        let Some(at_rate) =
            Trial::run(&cluster, &plan, &stop, async |trial| latency::measure(trial, acks).await).await?
        else {
            break;
        };
        announce(format!("acks={acks}: peak"));
        let Some(peak) = Trial::run(&cluster, &plan, &stop, async |trial| peak::measure(trial, acks).await).await?
        else {
            break;
        };
        levels.push(Level { acks, idempotent: acks.is_idempotent(), at_rate, peak });
    }
    Ok(Report { plan, levels })
}
