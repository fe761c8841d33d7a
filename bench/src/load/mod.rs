//! The load generator: one run of a plan, or a search over many.

mod audit;
mod generator;
mod plan;
mod readers;
mod schedule;
mod search;
mod sender;
mod tally;
mod trial;
mod verdict;
mod watch;

use std::rc::Rc;

use ringwake_runtime::mesh::Switch;
use ringwake_wire::client::Cluster;

use crate::report::{Interval, Run, Usage};
use crate::topic::{connect, with_own_topic};

pub use plan::{Fault, Harm, Keys, Plan};
pub use schedule::Load;
pub use search::search;

/// What lies outside the Kafka protocol.
pub trait Host {
    /// Totals so far: of the generator's thread, and of the brokers if they can be seen.
    fn usage(&self) -> (Usage, Option<Usage>);

    /// Does the fault, or with `begins` false undoes it.
    fn strike(&self, fault: &Fault, begins: bool) -> anyhow::Result<()>;

    /// Called between writing a backlog and reading it.
    fn after_backlog(&self) -> anyhow::Result<()>;

    fn announce(&self, plan: &Plan, step: &str);

    fn show(&self, plan: &Plan, interval: &Interval);
}

pub struct Stage<'a> {
    pub cluster: Rc<Cluster>,
    pub host: &'a dyn Host,
    /// Ends the run early. What was measured is still reported.
    pub stop: Switch,
}

pub async fn run(stage: &Stage<'_>, plan: &Plan) -> anyhow::Result<Run> {
    const ROOM_FOR_HEADERS: usize = 1024;
    let measure = async |topic: &str| trial::measure(stage, plan, topic).await;
    let Some(topic) = &plan.topic else {
        let (mut shape, largest) = (plan.shape.clone(), plan.message_bytes.max(plan.batch_bytes) + ROOM_FOR_HEADERS);
        if largest > 1 << 20 {
            shape.settings.entry("max.message.bytes".into()).or_insert((largest + largest / 100).to_string());
        }
        return with_own_topic(&stage.cluster, &shape, measure).await;
    };
    connect(&stage.cluster).await?;
    stage.cluster.describe(topic).await?;
    measure(topic).await
}
