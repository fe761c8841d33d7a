//! `ringwake config`.

use crate::units;
use anyhow::ensure;
use ringwake_wire::NodeId;
use ringwake_wire::client::{Owner, Settings};
use serde_json::json;

use super::session::Session;

/// The settings by which records are deleted, under their names for topics. Those for brokers begin with `log.`.
const DELETING: [&str; 3] = ["retention.ms", "retention.bytes", "cleanup.policy"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the settings that differ from their defaults, or the named ones
    Get {
        #[command(flatten)]
        whose: Whose,
        #[arg(value_name = "KEY")]
        names: Vec<String>,
        /// Include the defaults
        #[arg(long)]
        all: bool,
    },
    /// Change settings
    Set {
        #[command(flatten)]
        whose: Whose,
        #[arg(value_name = "KEY=VALUE", required = true, value_parser = units::setting)]
        settings: Vec<(String, String)>,
    },
    /// Put settings back to what they inherit
    Unset {
        #[command(flatten)]
        whose: Whose,
        #[arg(value_name = "KEY", required = true)]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Whose {
    /// Of this topic, instead of the whole cluster
    #[arg(long)]
    topic: Option<String>,
    /// Of this broker
    #[arg(long, value_name = "ID")]
    broker: Option<i32>,
    /// Of this consumer group
    #[arg(long)]
    group: Option<String>,
}

impl Whose {
    async fn owner(&self, session: &Session) -> anyhow::Result<Owner<'_>> {
        Ok(match (&self.topic, self.broker, &self.group) {
            (Some(topic), ..) => session.partitions(topic).await.map(|_| Owner::Topic(topic))?,
            (_, Some(id), _) => {
                ensure!(session.cluster.brokers().contains(&NodeId(id)), "broker {id} is down, or not in the cluster");
                Owner::Broker(NodeId(id))
            }
            (.., Some(group)) => Owner::Group(group),
            _ => Owner::EveryBroker,
        })
    }
}

pub async fn run(session: &Session, command: Command) -> anyhow::Result<()> {
    let (whose, edits): (_, Vec<_>) = match command {
        Command::Get { whose, names, all } => return get(session, whose.owner(session).await?, &names, all).await,
        Command::Set { whose, settings } => {
            (whose, settings.into_iter().map(|(name, value)| (name, Some(value))).collect())
        }
        Command::Unset { whose, names } => (whose, names.into_iter().map(|name| (name, None)).collect()),
    };
    let names: Vec<_> = edits.iter().map(|(name, _)| name.clone()).collect();
    change(session, whose.owner(session).await?, edits).await?;
    session.output.tell(&json!({"changed": names}), format_args!("Changed {}.", names.join(", ")));
    Ok(())
}

/// The cluster has only what was set for it, so any broker's defaults stand in for the rest.
pub async fn in_force(session: &Session, owner: Owner<'_>) -> anyhow::Result<Settings> {
    let mut settings = session.retry(async || session.cluster.settings(owner).await).await?;
    if let (Owner::EveryBroker, Some(broker)) = (owner, session.cluster.brokers().first()) {
        let of_broker = session.cluster.settings(Owner::Broker(*broker)).await.unwrap_or_default();
        for (name, setting) in of_broker.into_iter().filter(|(_, setting)| setting.is_default) {
            settings.entry(name).or_insert(setting);
        }
    }
    Ok(settings)
}

async fn get(session: &Session, owner: Owner<'_>, names: &[String], all: bool) -> anyhow::Result<()> {
    let settings = in_force(session, owner).await?;
    for name in names {
        ensure!(
            settings.contains_key(name),
            "there is no setting {name:?} here; try --all, or --broker for what a broker's file sets"
        );
    }
    let chosen = settings
        .iter()
        .filter(|(name, setting)| if names.is_empty() { all || !setting.is_default } else { names.contains(name) });
    let rows = chosen.map(|(name, setting)| {
        let source = if setting.is_own {
            "set here"
        } else if setting.is_default {
            "default"
        } else {
            "inherited"
        };
        json!({"key": name, "value": setting.value, "source": source})
    });
    session.output.show(&rows.collect());
    Ok(())
}

/// Asks first if the change may delete records.
pub async fn change(session: &Session, owner: Owner<'_>, edits: Vec<(String, Option<String>)>) -> anyhow::Result<()> {
    let before = in_force(session, owner).await?;
    let limit = |text: &str| text.trim().parse::<i64>().ok().map(|limit| limit as u64);
    for (name, value) in edits.iter().filter(|(name, _)| DELETING.contains(&name.trim_start_matches("log."))) {
        let may_delete = match (before.get(name), value) {
            (Some(old), None) => old.is_own,
            (old, Some(new)) => match (old.and_then(|old| limit(&old.value)), limit(new)) {
                (_, Some(u64::MAX)) => false,
                (Some(old), Some(new)) => new < old,
                (Some(_), None) => false,
                _ => old.is_none_or(|old| old.value != *new),
            },
            (None, None) => false,
        };
        if may_delete {
            session.confirm(format!("changing {name} may delete records"))?;
        }
    }
    Ok(session.retry(async || session.cluster.alter_settings(owner, &edits).await).await?)
}
