//! A topic that exists for one measurement.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use ringwake_runtime::random;
use ringwake_wire::client::{ClientError, Cluster, LATEST, TopicSpec};
use ringwake_wire::{ErrorCode, Refusal};
use serde::{Deserialize, Serialize};

const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(60);
const USUAL_REPLICATION_FACTOR: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicShape {
    pub partitions: usize,
    /// `None` is three, or every broker of a smaller cluster.
    pub replication_factor: Option<usize>,
    /// `min.insync.replicas` is a majority unless it is here.
    pub settings: BTreeMap<String, String>,
}

pub async fn connect(cluster: &Cluster) -> Result<(), ClientError> {
    Cluster::retry(CONNECT_PATIENCE, async || cluster.refresh(&[]).await).await
}

/// Creates a topic, runs `work` once every partition has a whole ISR and a leader that answers, and deletes the
/// topic whatever the outcome.
pub async fn with_own_topic<T>(
    cluster: &Cluster,
    shape: &TopicShape,
    work: impl AsyncFnOnce(&str) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    connect(cluster).await?;
    let replicas = shape.replication_factor.unwrap_or(USUAL_REPLICATION_FACTOR.min(cluster.brokers().len()));
    let mut settings = shape.settings.clone();
    settings.entry("min.insync.replicas".into()).or_insert((replicas / 2 + 1).to_string());
    let spec = TopicSpec {
        name: format!("ringwake-bench-{:016x}", random()),
        partitions: shape.partitions as i32,
        replication_factor: replicas as i16,
        settings: settings.into_iter().collect(),
        ..TopicSpec::default()
    };
    let topic = &spec.name;
    let working = async {
        cluster.create_topic(&spec).await.context("cannot create a topic")?;
        let ready = Cluster::retry(PATIENCE, async || check_ready(cluster, topic).await).await;
        ready.context("the new topic did not become ready")?;
        work(topic).await
    };
    let outcome = working.await;
    // The old connections may be in the middle of requests that were cut off.
    let fresh = cluster.fork();
    let delete = async || match fresh.delete_topic(topic).await {
        Err(ClientError::Refused(refusal)) if refusal.kind() == ErrorCode::UnknownTopicOrPartition => Ok(()),
        deleted => deleted,
    };
    if let Err(error) = Cluster::retry(CONNECT_PATIENCE, delete).await {
        tracing::warn!("topic {topic} is left behind: {error}");
    }
    outcome
}

async fn check_ready(cluster: &Cluster, topic: &str) -> Result<(), ClientError> {
    match cluster.describe(topic).await?.iter().position(|partition| partition.isr.len() < partition.replicas.len()) {
        Some(index) => {
            Err(Refusal::new(ErrorCode::NotEnoughReplicas, format!("partition {index} has a replica out of sync"))
                .into())
        }
        None => cluster.offsets_at(topic, LATEST).await.map(drop),
    }
}
