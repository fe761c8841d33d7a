//! A topic that exists for one measurement.

use std::time::Duration;

use anyhow::Context;
use ringwake_runtime::random;
use ringwake_wire::client::{ClientError, Cluster, TopicSpec};
use ringwake_wire::{ErrorCode, Refusal};

const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(30);

/// Creates a topic, runs `work` once every partition has a whole ISR and a leader that answers, and deletes the
/// topic whatever the outcome.
pub async fn with_own_topic<T>(
    cluster: &Cluster,
    partitions: usize,
    replication_factor: usize,
    work: impl AsyncFnOnce(&str) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    Cluster::retry(CONNECT_PATIENCE, async || cluster.refresh(&[]).await).await?;
    let spec = TopicSpec {
        name: format!("ringwake-bench-{:016x}", random()),
        partitions: partitions as i32,
        replication_factor: replication_factor as i16,
        settings: vec![("min.insync.replicas".into(), (replication_factor / 2 + 1).to_string())],
        ..TopicSpec::default()
    };
    let topic = &spec.name;
    cluster.create_topic(&spec).await.context("cannot create a topic")?;
    let outcome = match Cluster::retry(PATIENCE, async || check_ready(cluster, topic).await).await {
        Ok(()) => work(topic).await,
        Err(error) => Err(error).context("the new topic did not become ready"),
    };
    // The old connections may be in the middle of requests that were cut off.
    let fresh = cluster.fork();
    let delete = async || match fresh.delete_topic(topic).await {
        Err(ClientError::Refused(refusal)) if refusal.kind() == ErrorCode::UnknownTopicOrPartition => Ok(()),
        deleted => deleted,
    };
    let deleted =
        Cluster::retry(CONNECT_PATIENCE, delete).await.with_context(|| format!("cannot delete topic {topic}"));
    outcome.and_then(|outcome| deleted.map(|()| outcome))
}

async fn check_ready(cluster: &Cluster, topic: &str) -> Result<(), ClientError> {
    for (index, partition) in (0..).zip(cluster.describe(topic).await?) {
        if partition.isr.len() < partition.replicas.len() {
            return Err(Refusal::new(
                ErrorCode::NotEnoughReplicas,
                format!("partition {index} has a replica out of sync"),
            )
            .into());
        }
        cluster.latest_offset(topic, index).await?;
    }
    Ok(())
}
