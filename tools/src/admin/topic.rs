//! `ringwake topic`.

use crate::units;
use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, CreatePartitionsRequest, ListOffsetsRequest};
use ringwake_wire::client::{ClientError, EARLIEST, LATEST, Owner, TopicSpec};
use ringwake_wire::codec::topic_name;
use ringwake_wire::{ErrorCode, NodeId, Offset};
use serde_json::{Map, json};

use super::overview::{LOOK_TIMEOUT, Partition};
use super::plan::{Goal, Placement};
use super::session::{BROKER_TIMEOUT_MS, Session, check};
use super::{config, moves};

const CONSUMER: i32 = -1;
/// Asks any replica where its own log ends.
const DEBUGGING_REPLICA: i32 = -2;
const USUAL_REPLICATION_FACTOR: usize = 3;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a topic
    Create(CreateOptions),
    /// List the topics
    List {
        /// Include internal topics
        #[arg(long)]
        all: bool,
    },
    /// Show a topic's settings, and each partition's leader, replicas, ISR, offsets and followers' lag
    Describe { topic: String },
    /// Add partitions, change settings, or change the replication factor
    Alter(AlterOptions),
    /// Delete topics and their records
    Delete {
        #[arg(required = true, value_name = "TOPIC")]
        topics: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct CreateOptions {
    topic: String,
    /// [default: the broker's num.partitions]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..=10_000))]
    partitions: Option<i32>,
    /// [default: 3, or every broker of a smaller cluster]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// Which brokers lead which partitions [default: the least loaded]
    #[arg(long, requires = "partitions")]
    placement: Option<Placement>,
    /// Give it a setting
    #[arg(long = "config", value_name = "KEY=VALUE", value_parser = units::setting)]
    settings: Vec<(String, String)>,
    /// Succeed if the topic exists already
    #[arg(long)]
    if_not_exists: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct AlterOptions {
    topic: String,
    /// How many partitions it is to have. Keys then go to other partitions than before
    #[arg(short, long, value_name = "N", group = "change", conflicts_with = "dry_run")]
    partitions: Option<i32>,
    /// Add or remove replicas until each partition has this many
    #[arg(short, long, value_name = "N", group = "change", value_parser = clap::value_parser!(u16).range(1..))]
    replication_factor: Option<u16>,
    /// Change a setting
    #[arg(long = "config", value_name = "KEY=VALUE", group = "change", conflicts_with = "dry_run", value_parser = units::setting)]
    settings: Vec<(String, String)>,
    #[command(flatten)]
    moving: moves::Options,
}

pub async fn run(session: &Session, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create(options) => create(session, options).await,
        Command::List { all } => list(session, all).await,
        Command::Describe { topic } => describe(session, &topic).await,
        Command::Alter(options) => alter(session, options).await,
        Command::Delete { topics } => delete(session, topics).await,
    }
}

async fn create(session: &Session, options: CreateOptions) -> anyhow::Result<()> {
    let CreateOptions { topic: name, partitions, replication_factor, placement, settings, if_not_exists } = options;
    let (partitions, factor) = (partitions.unwrap_or(-1), replication_factor.unwrap_or(-1));
    let mut spec =
        TopicSpec { name: name.clone(), partitions, replication_factor: factor, assignments: vec![], settings };
    if let Some(placement) = placement {
        let overview = session.overview().await?;
        let factor =
            replication_factor.map_or(USUAL_REPLICATION_FACTOR.min(overview.brokers.len()), |factor| factor as usize);
        spec.assignments =
            moves::planner(session, &overview, None).await?.new_topic(partitions as usize, factor, placement)?;
    }
    let is_new = match session.retry(async || session.cluster.create_topic(&spec).await).await {
        Err(ClientError::Refused(refusal)) if if_not_exists && refusal.kind() == ErrorCode::TopicAlreadyExists => false,
        outcome => outcome.map(|()| true)?,
    };
    let found = session.partitions(&name).await?;
    let (count, factor) = (found.len(), found[0].replicas.len());
    let sentence = format!(
        "{} topic {name}: partitions {count}, replication factor {factor}.",
        if is_new { "Created" } else { "Kept" }
    );
    session
        .output
        .tell(&json!({"topic": name, "created": is_new, "partitions": count, "replication_factor": factor}), sentence);
    Ok(())
}

async fn list(session: &Session, all: bool) -> anyhow::Result<()> {
    let (overview, sizes) = (session.overview().await?, session.sizes().await);
    let rows = overview.topics.iter().filter(|(_, topic)| all || !topic.is_internal).map(|(name, topic)| {
        let largest = |index| sizes.get(&(name.clone(), index as i32)).and_then(|sizes| sizes.values().max());
        json!({
            "topic": name,
            "partitions": topic.partitions.len(),
            "replication_factor": topic.partitions.first().map(|first| first.settled_replicas().len()),
            "under_replicated": topic.partitions.iter().filter(|partition| partition.is_under_replicated()).count(),
            "size_bytes": (0..topic.partitions.len()).filter_map(largest).sum::<u64>(),
        })
    });
    session.output.show(&rows.collect());
    Ok(())
}

/// What each broker says of each partition at `time`. What it cannot say is left out, as for an offline partition.
async fn offsets_by_broker(
    session: &Session,
    topic: &str,
    count: usize,
    asker: i32,
    time: i64,
) -> BTreeMap<(usize, NodeId), Offset> {
    let wanted =
        (0..count as i32).map(|index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(time));
    let topics = vec![ListOffsetsTopic::default().with_name(topic_name(topic)).with_partitions(wanted.collect())];
    let request = ListOffsetsRequest::default().with_replica_id(BrokerId(asker)).with_topics(topics);
    let ask = async |broker| {
        let answer = session.cluster.ask_broker(broker, LOOK_TIMEOUT, &request).await;
        let found = answer.into_iter().flat_map(|answer| answer.topics).flat_map(|topic| topic.partitions);
        found
            .filter(|found| found.error_code == 0)
            .map(move |found| ((found.partition_index as usize, broker), Offset(found.offset)))
    };
    join_all(session.cluster.brokers().into_iter().map(ask)).await.into_iter().flatten().collect()
}

/// The same from whichever broker leads.
pub async fn offsets_at_leaders(session: &Session, topic: &str, count: usize, time: i64) -> BTreeMap<usize, Offset> {
    offsets_by_broker(session, topic, count, CONSUMER, time)
        .await
        .into_iter()
        .map(|((index, _), offset)| (index, offset))
        .collect()
}

async fn describe(session: &Session, name: &str) -> anyhow::Result<()> {
    let overview = session.overview().await?;
    let (topic, sizes) = (overview.topic(name)?, session.sizes().await);
    let count = topic.partitions.len();
    let (starts, ends) = (
        offsets_at_leaders(session, name, count, EARLIEST).await,
        offsets_at_leaders(session, name, count, LATEST).await,
    );
    let log_ends = offsets_by_broker(session, name, count, DEBUGGING_REPLICA, LATEST).await;
    let rows = topic.partitions.iter().enumerate().map(|(index, Partition { leader, replicas, isr, moving })| {
        let lag = |node: NodeId| Some((*log_ends.get(&(index, (*leader)?))? - *log_ends.get(&(index, node))?).max(0));
        let followers = replicas.iter().filter(|node| Some(**node) != *leader);
        json!({
            "partition": index,
            "leader": leader,
            "replicas": replicas,
            "isr": isr,
            "start": starts.get(&index),
            "end": ends.get(&index),
            "size_bytes": sizes.get(&(name.into(), index as i32)).and_then(|sizes| sizes.values().max()),
            "follower_lag": Map::from_iter(followers.map(|node| (node.to_string(), json!(lag(*node))))),
            "moving_to": moving.as_ref().map(|moving| &moving.to),
        })
    });
    let settings = match session.retry(async || session.cluster.settings(Owner::Topic(name)).await).await {
        Err(ClientError::Refused(refusal)) if refusal.kind() == ErrorCode::TopicAuthorizationFailed => None,
        settings => Some(settings?),
    };
    let is_shown = settings.is_some();
    let own = settings
        .into_iter()
        .flatten()
        .filter(|(_, setting)| setting.is_own)
        .map(|(name, setting)| (name, json!(setting.value)));
    session.output.show(
        &json!({"topic": name, "id": topic.id, "settings": is_shown.then(|| Map::from_iter(own)), "partitions": Vec::from_iter(rows)}),
    );
    Ok(())
}

async fn alter(session: &Session, options: AlterOptions) -> anyhow::Result<()> {
    let AlterOptions { topic: name, partitions, replication_factor, settings, moving } = options;
    let before =
        session.overview().await?.topic(&name)?.partitions.iter().map(|partition| partition.target().len()).max();
    if let Some(factor) = replication_factor.filter(|factor| Some(usize::from(*factor)) < before && !moving.dry_run) {
        session.confirm(format!("this deletes all but {factor} of the copies of {name}"))?;
    }
    if !settings.is_empty() {
        config::change(
            session,
            Owner::Topic(&name),
            settings.into_iter().map(|(key, value)| (key, Some(value))).collect(),
        )
        .await?;
    }
    if let Some(count) = partitions {
        let topic =
            CreatePartitionsTopic::default().with_name(topic_name(&name)).with_count(count).with_assignments(None);
        let answer = session
            .ask(&CreatePartitionsRequest::default().with_topics(vec![topic]).with_timeout_ms(BROKER_TIMEOUT_MS))
            .await?;
        answer.results.iter().try_for_each(|result| check(result.error_code, &result.error_message))?;
    }
    match replication_factor {
        Some(factor) => moves::pursue(session, Goal::Factor(factor.into()), &[name], &moving).await,
        None => {
            session.output.tell(&json!({"topic": name, "altered": true}), format_args!("Altered topic {name}."));
            Ok(())
        }
    }
}

async fn delete(session: &Session, mut names: Vec<String>) -> anyhow::Result<()> {
    let overview = session.overview().await?;
    names.sort();
    names.dedup();
    for name in &names {
        ensure!(!overview.topic(name)?.is_internal, "{name} is internal, and groups or transactions depend on it");
    }
    session.confirm(format!("this deletes every record of {}", names.join(", ")))?;
    for name in &names {
        session.cluster.delete_topic(name).await.with_context(|| format!("cannot delete {name}"))?;
    }
    session.output.tell(&json!({"deleted": names}), format_args!("Deleted {}.", names.join(", ")));
    Ok(())
}
