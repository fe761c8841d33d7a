//! Moving replicas: planning the moves, starting them, following them and cancelling them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, BrokerId, ElectLeadersRequest};
use ringwake_runtime::mesh::Switch;
use ringwake_runtime::{now, sleep};
use ringwake_wire::client::Owner;
use ringwake_wire::codec::topic_name;
use ringwake_wire::{ErrorCode, NodeId};
use serde_json::json;

use super::config;
use super::overview::{Overview, Partition, Sizes};
use super::plan::{Goal, Layout, Placement, Planner};
use super::session::{BROKER_TIMEOUT_MS, Session, check};
use crate::signals::stop_on_signal;
use crate::units;

pub const CORDONED: &str = "cordoned.log.dirs";
const RATES: [&str; 2] = ["leader.replication.throttled.rate", "follower.replication.throttled.rate"];
const PARTITIONS_PER_REQUEST: usize = 1000;
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// Between two lines of progress, where there is no terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// Leaders hand over by themselves within this time, which loses no `acks=1` write. Then they are made to.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(8);

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Moving replicas")]
pub struct Options {
    /// What each broker may send and receive of old records each second [default: the cluster's setting, 100MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::within(units::rate, 1..=i64::MAX as u64))]
    throttle: Option<u64>,
    /// Only show what would move
    #[arg(long)]
    pub dry_run: bool,
    /// Start the moves and return; `ringwake cluster moves` follows or cancels them
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(clap::Args)]
pub struct BalanceOptions {
    /// [default: all]
    #[arg(long = "topic", value_name = "TOPIC,...", value_delimiter = ',')]
    topics: Vec<String>,
    /// Which brokers lead which partitions [default: whatever moves least]
    #[arg(long)]
    placement: Option<Placement>,
    #[command(flatten)]
    moving: Options,
}

#[derive(clap::Args)]
pub struct MovesOptions {
    /// Follow them until they end
    #[arg(long)]
    wait: bool,
    /// Put every moving partition back on the replicas that it had
    #[arg(long)]
    cancel: bool,
}

/// Replicas by topic and partition.
type Targets = BTreeMap<(String, i32), Vec<NodeId>>;
type Edits = Vec<(String, Option<String>)>;

fn under_way(overview: &Overview) -> Targets {
    overview
        .partitions()
        .filter_map(|(topic, index, partition)| Some(((topic.into(), index), partition.moving.as_ref()?.to.clone())))
        .collect()
}

pub async fn balance(session: &Session, options: BalanceOptions) -> anyhow::Result<()> {
    pursue(session, Goal::Balance(options.placement), &options.topics, &options.moving).await
}

pub async fn show(session: &Session, options: MovesOptions) -> anyhow::Result<()> {
    let overview = session.overview().await?;
    let targets = under_way(&overview);
    if options.cancel {
        let outcome = cancel(session, &targets).await?;
        if options.wait {
            wait(session, &under_way(&session.overview().await?)).await?;
        }
        session.output.tell(&json!({"cancelled": targets.len()}), outcome);
        return Ok(());
    } else if options.wait {
        wait(session, &targets).await?;
        session.output.tell(&json!({"moving": 0}), "Nothing is moving.");
        return Ok(());
    }
    list(session, &overview, &targets).await;
    Ok(())
}

async fn wait(session: &Session, targets: &Targets) -> anyhow::Result<()> {
    ensure!(follow(session, targets, &stop_on_signal()?).await?, "interrupted; the moves go on");
    Ok(())
}

/// Replicas go only to brokers that are up and not cordoned.
pub async fn planner(session: &Session, overview: &Overview, closed: Option<NodeId>) -> anyhow::Result<Planner> {
    let mut open = BTreeSet::new();
    for (node, _) in overview.brokers.iter().filter(|(node, broker)| !broker.is_fenced && Some(**node) != closed) {
        let settings = session.retry(async || session.cluster.settings(Owner::Broker(*node)).await).await?;
        open.extend(settings.get(CORDONED).is_none_or(|setting| setting.value.is_empty()).then_some(*node));
    }
    let racks = overview.brokers.iter().map(|(node, broker)| (*node, broker.rack.clone())).collect();
    Ok(Planner::new(racks, open, overview.partitions().map(|(.., partition)| partition.target())))
}

/// The partitions of `topics`, or of all if none is named, that must change to reach the goal.
pub async fn plan(session: &Session, goal: Goal, topics: &[String]) -> anyhow::Result<(Overview, Targets)> {
    let overview = session.overview().await?;
    topics.iter().try_for_each(|name| overview.topic(name).map(drop))?;
    if topics.is_empty() {
        session.check_sees_all(&overview, &session.sizes().await).await?;
    }
    let is_chosen = |name: &str| topics.is_empty() || topics.iter().any(|chosen| chosen == name);
    let moving = under_way(&overview).keys().filter(|(name, _)| is_chosen(name)).count();
    ensure!(
        moving == 0,
        "{moving} partitions are moving already; see `ringwake cluster moves`, with --wait or --cancel"
    );
    let is_loaded = |node: &NodeId| {
        overview.partitions().any(|(name, _, partition)| is_chosen(name) && partition.replicas.contains(node))
    };
    if let (Goal::Balance(_), Some((node, _))) =
        (goal, overview.brokers.iter().find(|(node, broker)| broker.is_fenced && is_loaded(node)))
    {
        bail!("broker {node} is down; start it, or give its replicas up with `ringwake broker drain {node}`");
    }
    let chosen = overview.topics.iter().filter(|(name, _)| is_chosen(name));
    let mut layouts: Vec<Layout> = chosen
        .clone()
        .map(|(_, topic)| topic.partitions.iter().map(|partition| partition.replicas.clone()).collect())
        .collect();
    let closed = if let Goal::Drain(node) = goal { Some(node) } else { None };
    planner(session, &overview, closed).await?.plan(&mut Vec::from_iter(&mut layouts), goal)?;
    let changes = chosen.zip(layouts).flat_map(|((name, topic), layout)| {
        let changed =
            (0..).zip(layout).filter(|(index, replicas)| *replicas != topic.partitions[*index as usize].replicas);
        changed.map(|(index, replicas)| ((name.clone(), index), replicas))
    });
    let targets = changes.collect();
    Ok((overview, targets))
}

pub async fn pursue(session: &Session, goal: Goal, topics: &[String], options: &Options) -> anyhow::Result<()> {
    let (overview, targets) = plan(session, goal, topics).await?;
    carry_out(session, &overview, &targets, options).await
}

pub async fn carry_out(
    session: &Session,
    overview: &Overview,
    targets: &Targets,
    options: &Options,
) -> anyhow::Result<()> {
    if options.dry_run {
        list(session, overview, targets).await;
        return Ok(());
    } else if targets.is_empty() {
        session.output.tell(&json!({"moved": 0}), "Nothing needs to move.");
        return Ok(());
    }
    let (stop, before) = (stop_on_signal()?, config::in_force(session, Owner::EveryBroker).await?);
    let rates = |value: &dyn Fn(&str) -> Option<String>| {
        Edits::from_iter(options.throttle.iter().flat_map(|_| RATES).map(|name| (name.into(), value(name))))
    };
    set_rates(session, rates(&|_| options.throttle.map(|rate| rate.to_string()))).await?;
    let rate = options.throttle.or_else(|| before.get(RATES[0])?.value.parse().ok());
    let pace = rate.map(|rate| format!(", at up to {}/s for each broker", BinaryBytes(rate))).unwrap_or_default();
    let moving = async {
        submit(session, targets, Some).await?;
        if options.no_wait {
            return Ok(true);
        }
        remark!("Moving {} partitions{pace}. Ctrl-C cancels.", targets.len());
        follow(session, targets, &stop).await
    };
    let outcome = moving.await;
    let cancelled = if matches!(outcome, Ok(false)) { Some(cancel(session, targets).await?) } else { None };
    if options.no_wait && outcome.is_ok() {
        let kept = if options.throttle.is_some() { " That rate stays the cluster's setting." } else { "" };
        session
            .output
            .tell(&json!({"moving": targets.len()}), format_args!("Moving {} partitions{pace}.{kept}", targets.len()));
        return Ok(());
    }
    set_rates(session, rates(&|name| before.get(name).filter(|old| old.is_own).map(|old| old.value.clone()))).await?;
    outcome?;
    ensure!(cancelled.is_none(), "interrupted. {}", cancelled.unwrap_or_default());
    await_leaders(session, targets, &stop).await?;
    session.output.tell(&json!({"moved": targets.len()}), format_args!("Moved {} partitions.", targets.len()));
    Ok(())
}

async fn set_rates(session: &Session, edits: Edits) -> anyhow::Result<()> {
    if edits.is_empty() { Ok(()) } else { config::change(session, Owner::EveryBroker, edits).await }
}

/// `None` from `replicas` cancels.
async fn submit<'a>(
    session: &Session,
    targets: &'a Targets,
    replicas: impl Fn(&'a Vec<NodeId>) -> Option<&'a Vec<NodeId>>,
) -> anyhow::Result<()> {
    for part in Vec::from_iter(targets).chunks(PARTITIONS_PER_REQUEST) {
        let topics = part.chunk_by(|((one, _), _), ((other, _), _)| one == other).map(|same| {
            let partitions = same.iter().map(|((_, index), target)| {
                let replicas = replicas(target).map(|replicas| replicas.iter().map(|node| BrokerId(node.0)).collect());
                ReassignablePartition::default().with_partition_index(*index).with_replicas(replicas)
            });
            ReassignableTopic::default().with_name(topic_name(&same[0].0.0)).with_partitions(partitions.collect())
        });
        let answer = session
            .ask(
                &AlterPartitionReassignmentsRequest::default()
                    .with_timeout_ms(BROKER_TIMEOUT_MS)
                    .with_topics(topics.collect()),
            )
            .await?;
        check(answer.error_code, &answer.error_message)?;
        for topic in &answer.responses {
            for found in
                topic.partitions.iter().filter(|found| found.error_code != ErrorCode::NoReassignmentInProgress.code())
            {
                check(found.error_code, &found.error_message)
                    .with_context(|| format!("cannot move {}-{}", *topic.name, found.partition_index))?;
            }
        }
    }
    Ok(())
}

/// Gives a sentence on how it went.
async fn cancel(session: &Session, targets: &Targets) -> anyhow::Result<String> {
    let mut moving = under_way(&session.overview().await?);
    moving.retain(|key, _| targets.contains_key(key));
    submit(session, &moving, |_| None).await?;
    Ok(format!("Cancelled {} moves. Those that had ended stay as they are.", moving.len()))
}

fn find<'a>(overview: &'a Overview, (topic, index): &(String, i32)) -> Option<&'a Partition> {
    overview.topics.get(topic)?.partitions.get(*index as usize)
}

/// What the replicas that are not yet in sync lack, by the size of the largest.
fn bytes_left(partition: &Partition, target: &[NodeId], sizes: Option<&BTreeMap<NodeId, u64>>) -> u64 {
    let Some((sizes, whole)) = sizes.and_then(|sizes| Some((sizes, *sizes.values().max()?))) else { return 0 };
    let behind =
        target.iter().filter(|node| !partition.isr.contains(node) && !partition.settled_replicas().contains(node));
    behind.map(|node| whole - sizes.get(node).unwrap_or(&0)).sum()
}

async fn list(session: &Session, overview: &Overview, targets: &Targets) {
    let sizes = session.sizes().await;
    let rows = targets.iter().filter_map(|(key, target)| {
        let partition = find(overview, key)?;
        let left = bytes_left(partition, target, sizes.get(key));
        Some(json!({"topic": key.0, "partition": key.1, "from": partition.settled_replicas(), "to": target, "to_copy_bytes": left}))
    });
    session.output.show(&rows.collect());
}

/// How many of them are still moving, how much they have to copy, and whom they wait for in vain.
fn progress(overview: &Overview, sizes: &Sizes, targets: &Targets) -> (usize, u64, String) {
    let moving = targets
        .keys()
        .filter_map(|key| Some((key, find(overview, key).filter(|partition| partition.moving.is_some())?)));
    let left = moving.clone().map(|(key, partition)| bytes_left(partition, partition.target(), sizes.get(key))).sum();
    let is_down = |node: &&NodeId| overview.brokers.get(node).is_none_or(|broker| broker.is_fenced);
    let needed = moving
        .clone()
        .flat_map(|(_, partition)| if partition.leader.is_some() { partition.target() } else { &partition.replicas });
    let down: BTreeSet<_> = needed.filter(is_down).collect();
    (moving.count(), left, if down.is_empty() { String::new() } else { format!("; brokers {down:?} are down") })
}

/// Shows progress until the moves end, and returns false if it is stopped first.
async fn follow(session: &Session, targets: &Targets, stop: &Switch) -> anyhow::Result<bool> {
    let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template("{bar:30} {msg}, about {eta} to go")?);
    let (mut most_left, mut line_at) = (0, now() + LINE_INTERVAL);
    while !stop.is_set() {
        let overview = session.overview().await.context("the moves go on, but cannot be followed")?;
        let (moving, left, obstacle) = progress(&overview, &session.sizes().await, targets);
        if moving == 0 {
            bar.finish_and_clear();
            let missed = targets
                .iter()
                .filter(|(key, target)| find(&overview, key).is_some_and(|partition| partition.replicas != **target))
                .count();
            ensure!(missed == 0, "{missed} of the moves were cancelled or replaced by someone else");
            return Ok(true);
        }
        most_left = left.max(most_left);
        let message = format!(
            "{} of {} partitions moved, {} to copy{obstacle}",
            targets.len() - moving,
            targets.len(),
            BinaryBytes(left)
        );
        if !std::io::stderr().is_terminal() && now() >= line_at {
            remark!("{message}");
            line_at = now() + LINE_INTERVAL;
        }
        bar.set_length(most_left);
        bar.set_position(most_left - left);
        bar.set_message(message);
        sleep(LOOK_INTERVAL * (1 + overview.partitions().count() as u32 / 2000)).await;
    }
    bar.finish_and_clear();
    Ok(false)
}

async fn await_leaders(session: &Session, targets: &Targets, stop: &Switch) -> anyhow::Result<()> {
    let deadline = now() + HANDOVER_PATIENCE;
    while !stop.is_set() {
        let overview = session.overview().await?;
        let is_due = |partition: &Partition| {
            partition.leader != Some(partition.replicas[0]) && partition.isr.contains(&partition.replicas[0])
        };
        let due: Vec<_> = targets.keys().filter(|key| find(&overview, key).is_some_and(is_due)).collect();
        if due.is_empty() {
            break;
        } else if now() > deadline {
            let topics = due.chunk_by(|one, other| one.0 == other.0).map(|same| {
                TopicPartitions::default()
                    .with_topic(topic_name(&same[0].0))
                    .with_partitions(same.iter().map(|(_, index)| *index).collect())
            });
            session
                .ask(
                    &ElectLeadersRequest::default()
                        .with_topic_partitions(Some(topics.collect()))
                        .with_timeout_ms(BROKER_TIMEOUT_MS),
                )
                .await?;
            break;
        }
        sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}
