//! `ringwake cluster status`.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::bail;
use futures_util::future::join;
use ringwake_runtime::{now, sleep};
use ringwake_wire::NodeId;
use ringwake_wire::client::Owner;
use serde_json::{Value, json};

use super::overview::{Overview, Partition, Quorum};
use super::session::Session;
use crate::exit::Exit;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const WAIT_INTERVAL: Duration = Duration::from_millis(200);
/// The active controller hears from each voter ten times a second.
const VOTER_SILENCE: Duration = Duration::from_secs(2);
/// A table lists this many partitions. JSON lists all.
const LISTED_PARTITIONS: usize = 30;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Show it again whenever it changes, until Ctrl-C
    #[arg(long, conflicts_with = "wait_healthy")]
    watch: bool,
    /// Wait until the cluster is healthy, for up to --timeout
    #[arg(long)]
    wait_healthy: bool,
}

pub async fn run(session: &Session, options: Options) -> anyhow::Result<()> {
    if options.watch {
        return watch(session).await;
    }
    let deadline = now() + if options.wait_healthy { session.patience } else { Duration::ZERO };
    loop {
        let status = status(session).await;
        if status.as_ref().is_ok_and(|status| status["healthy"] == true) {
            session.output.show(&status?);
            return Ok(());
        } else if now() >= deadline {
            session.output.show(&status?);
            bail!(Exit::Unwell("the cluster is not healthy".into()));
        }
        sleep(WAIT_INTERVAL).await;
    }
}

async fn watch(session: &Session) -> anyhow::Result<()> {
    let mut shown = Value::Null;
    loop {
        let status = status(session)
            .await
            .unwrap_or_else(|error| json!({"healthy": false, "problems": [{"problem": format!("{error:#}")}]}));
        if status != shown {
            if !session.output.json {
                say!("{}", if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" });
            }
            session.output.show(&status);
            shown = status;
        }
        sleep(WATCH_INTERVAL).await;
    }
}

async fn status(session: &Session) -> anyhow::Result<Value> {
    session.reach().await?;
    let quorum = match session.quorum().await {
        Err(error) if !error.is_retriable() => return Err(error.into()),
        quorum => quorum.ok(),
    };
    let (overview, sizes) = join(session.overview(), session.sizes()).await;
    let overview = overview?;
    session.check_sees_all(&overview, &sizes).await?;
    let mut partitions = ailing_partitions(session, &overview).await;
    let mut problems = problems(&overview, quorum.as_ref());
    for state in ["offline", "under-min-isr", "under-replicated"] {
        let count = partitions.iter().filter(|partition| partition["state"] == state).count();
        problems.extend((count > 0).then(|| format!("{state} partitions: {count}")));
    }
    if !session.output.json {
        partitions.truncate(LISTED_PARTITIONS);
    }
    let brokers = overview.brokers.iter().map(|(node, broker)| {
        let count = |chosen: &dyn Fn(&Partition) -> bool| {
            overview.partitions().filter(|(.., partition)| chosen(partition)).count()
        };
        let held = Vec::from_iter(sizes.values().filter_map(|sizes| sizes.get(node)));
        let replicas = count(&|partition| partition.replicas.contains(node));
        // With no controller, nobody marks a dead broker as down.
        let is_silent = quorum.is_none() && held.is_empty() && replicas > 0;
        json!({
            "broker": node,
            "address": broker.address.to_string(),
            "rack": broker.rack,
            "state": if broker.is_fenced { "down" } else if is_silent { "silent" } else { "up" },
            "leads": count(&|partition| partition.leader == Some(*node)),
            "replicas": replicas,
            "size_bytes": (!broker.is_fenced && !is_silent).then(|| held.into_iter().sum::<u64>()),
        })
    });
    Ok(json!({
        "cluster": overview.cluster_id,
        "healthy": problems.is_empty(),
        "controller": quorum.as_ref().map(|quorum| quorum.leader),
        "voters": quorum.as_ref().map(|quorum| Vec::from_iter(quorum.voters.keys())),
        "topics": overview.topics.len(),
        "partitions": overview.partitions().count(),
        "moving": overview.partitions().filter(|(.., partition)| partition.moving.is_some()).count(),
        "brokers": Vec::from_iter(brokers),
        "problems": Vec::from_iter(problems.iter().map(|problem| json!({"problem": problem}))),
        "ailing_partitions": partitions,
    }))
}

fn problems(overview: &Overview, quorum: Option<&Quorum>) -> Vec<String> {
    let down = overview.brokers.iter().filter(|(_, broker)| broker.is_fenced);
    let mut problems: Vec<_> = down.map(|(node, _)| format!("broker {node} is down, cut off or stalled")).collect();
    let Some(quorum) = quorum else {
        problems.push("no controller answers, so this may be out of date; a majority of the voters must be up".into());
        return problems;
    };
    for (node, voter) in
        quorum.voters.iter().filter(|(_, voter)| voter.silent_for.is_none_or(|silence| silence > VOTER_SILENCE))
    {
        let place = voter.address.as_ref().map(|address| format!(" at {address}")).unwrap_or_default();
        problems.push(format!("voter {node}{place} does not answer the controller"));
    }
    problems
}

/// The worst come first.
async fn ailing_partitions(session: &Session, overview: &Overview) -> Vec<Value> {
    let (mut min_isrs, mut ailing) = (BTreeMap::<&str, usize>::new(), vec![]);
    for (topic, index, partition) in overview.partitions() {
        if partition.leader.is_some() && !partition.is_under_replicated() {
            continue;
        } else if !min_isrs.contains_key(topic) {
            let settings = session.cluster.settings(Owner::Topic(topic)).await.unwrap_or_default();
            min_isrs.insert(
                topic,
                settings.get("min.insync.replicas").and_then(|setting| setting.value.parse().ok()).unwrap_or(1),
            );
        }
        let (rank, state) = match partition.leader {
            None => (0, "offline"),
            Some(_) if partition.isr.len() < min_isrs[topic].min(partition.settled_replicas().len()) => {
                (1, "under-min-isr")
            }
            Some(_) => (2, "under-replicated"),
        };
        let (Partition { leader, replicas, isr, .. }, why) = (partition, why(overview, partition));
        ailing.push((rank, json!({"topic": topic, "partition": index, "state": state, "leader": leader, "replicas": replicas, "isr": isr, "why": why})));
    }
    ailing.sort_by_key(|(rank, _)| *rank);
    ailing.into_iter().map(|(_, row)| row).collect()
}

fn why(overview: &Overview, partition: &Partition) -> String {
    let cause =
        |node: &NodeId| match (overview.brokers.get(node).is_none_or(|broker| broker.is_fenced), partition.leader) {
            (true, _) => format!("{node} is down"),
            (false, Some(_)) => format!("{node} is catching up"),
            (false, None) => format!("{node} may lack committed records"),
        };
    partition
        .settled_replicas()
        .iter()
        .filter(|node| !partition.isr.contains(node))
        .map(cause)
        .collect::<Vec<_>>()
        .join("; ")
}
