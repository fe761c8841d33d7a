//! `ringwake group`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use bytes::Buf;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerProtocolAssignment, DescribeGroupsRequest, ListGroupsRequest,
};
use kafka_protocol::protocol::{Decodable, Message};
use ringwake_wire::Refusal;
use ringwake_wire::client::{ClientError, Group, LATEST, Offsets};
use serde_json::json;

use super::overview::LOOK_TIMEOUT;
use super::position::{self, Position};
use super::session::Session;
use super::topic::offsets_at_leaders;
use crate::output::printable;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the groups
    List,
    /// Show a group's members, offsets and lag
    Describe { group: String },
    /// Move the offsets of a group that has no members
    #[command(alias = "reset-offsets")]
    Reset(ResetOptions),
    /// Delete a group that has no members, and its offsets
    Delete { group: String },
}

#[derive(clap::Args)]
pub struct ResetOptions {
    group: String,
    #[arg(long, value_name = "POSITION", help = position::HELP, value_parser = position::parse)]
    to: Position,
    /// [default: every topic that the group has offsets for]
    #[arg(long = "topic", value_name = "TOPIC,...", value_delimiter = ',')]
    topics: Vec<String>,
    /// [default: all]
    #[arg(long = "partition", value_name = "N,...", value_delimiter = ',', requires = "topics")]
    partitions: Vec<usize>,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
}

struct Member {
    id: String,
    client: String,
    host: String,
    partitions: Vec<(String, i32)>,
}

impl Member {
    fn new(names: [&str; 3], partitions: Vec<(String, i32)>) -> Self {
        let [id, client, host] = names.map(String::from);
        Self { id, client, host, partitions }
    }
}

pub async fn run(session: &Session, command: Command) -> anyhow::Result<()> {
    match command {
        Command::List => {
            let rows = list(session)
                .await?
                .into_iter()
                .map(|(id, group)| json!({"group": id, "state": *group.group_state, "protocol": *group.group_type}));
            session.output.show(&rows.collect());
            Ok(())
        }
        Command::Describe { group } => describe(session, &group).await,
        Command::Reset(options) => reset(session, options).await,
        Command::Delete { group: id } => {
            let group = Group::new(&session.cluster, &id);
            find(session, &id).await?;
            check_idle(session, &group).await?;
            session.confirm(format!("this deletes the offsets of group {id:?}"))?;
            session.retry(async || group.delete().await).await?;
            session.output.tell(&json!({"deleted": id}), format_args!("Deleted group {}.", printable(&id)));
            Ok(())
        }
    }
}

/// Each broker lists those that it coordinates.
pub async fn list(session: &Session) -> Result<BTreeMap<String, ListedGroup>, ClientError> {
    let ask = async |broker| {
        let answer = session.cluster.ask_broker(broker, LOOK_TIMEOUT, &ListGroupsRequest::default()).await?;
        Refusal::check(answer.error_code, || format!("listing the groups of broker {broker}"))?;
        Ok::<_, ClientError>(answer.groups)
    };
    Ok(session.ask_all(ask).await?.into_iter().map(|group| (group.group_id.to_string(), group)).collect())
}

async fn find(session: &Session, id: &str) -> anyhow::Result<ListedGroup> {
    list(session)
        .await?
        .remove(id)
        .with_context(|| format!("there is no group {id:?}; `ringwake group list` names those there are"))
}

async fn members(session: &Session, group: &Group) -> anyhow::Result<Vec<Member>> {
    let Some(listed) = list(session).await?.remove(group.id.as_str()) else { return Ok(vec![]) };
    let is_classic = !listed.group_type.eq_ignore_ascii_case("consumer");
    Ok(session
        .retry(async || if is_classic { classic_members(group).await } else { consumer_members(group).await })
        .await?)
}

async fn consumer_members(group: &Group) -> Result<Vec<Member>, ClientError> {
    let answer = group.ask(&ConsumerGroupDescribeRequest::default().with_group_ids(vec![group.id.clone()])).await?;
    answer.groups.iter().try_for_each(|found| group.check(found.error_code))?;
    let members = answer.groups.into_iter().flat_map(|found| found.members).map(|member| {
        let topics = member.assignment.topic_partitions.iter();
        let partitions = topics
            .flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic_name.to_string(), *index)))
            .collect();
        Member::new([&member.member_id, &member.client_id, &member.client_host], partitions)
    });
    Ok(members.collect())
}

async fn classic_members(group: &Group) -> Result<Vec<Member>, ClientError> {
    let answer = group.ask(&DescribeGroupsRequest::default().with_groups(vec![group.id.clone()])).await?;
    answer.groups.iter().try_for_each(|found| group.check(found.error_code))?;
    let members = answer.groups.into_iter().flat_map(|found| found.members).map(|member| {
        // Groups that are not of consumers put something else here.
        let mut bytes = member.member_assignment;
        let version = bytes.try_get_i16().ok().map(|version| version.min(ConsumerProtocolAssignment::VERSIONS.max));
        let assignment = version
            .and_then(|version| ConsumerProtocolAssignment::decode(&mut bytes, version).ok())
            .unwrap_or_default();
        let topics = assignment.assigned_partitions.iter();
        let partitions =
            topics.flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic.to_string(), *index))).collect();
        Member::new([&member.member_id, &member.client_id, &member.client_host], partitions)
    });
    Ok(members.collect())
}

pub async fn check_idle(session: &Session, group: &Group) -> anyhow::Result<()> {
    let count = members(session, group).await?.len();
    ensure!(count == 0, "group {:?} has members ({count}); stop its consumers first", group.id.as_str());
    Ok(())
}

async fn describe(session: &Session, id: &str) -> anyhow::Result<()> {
    let (listed, group) = (find(session, id).await?, Group::new(&session.cluster, id));
    let (members, offsets) = (members(session, &group).await?, session.retry(async || group.offsets().await).await?);
    let owners: BTreeMap<_, _> = members
        .iter()
        .flat_map(|member| member.partitions.iter().map(move |owned| (owned.clone(), &member.id)))
        .collect();
    let mut wanted = BTreeMap::<&str, BTreeSet<i32>>::new();
    owners.keys().for_each(|(topic, index)| _ = wanted.entry(topic).or_default().insert(*index));
    offsets.iter().for_each(|(topic, offsets)| wanted.entry(topic).or_default().extend(offsets.keys()));
    let (overview, mut rows, mut total) = (session.overview().await?, vec![], Some(0));
    for (topic, indexes) in wanted {
        let count = overview.topics.get(topic).map_or(0, |topic| topic.partitions.len());
        let ends = offsets_at_leaders(session, topic, count, LATEST).await;
        for index in indexes {
            let committed = offsets.get(topic).and_then(|offsets| offsets.get(&index)).filter(|offset| offset.0 >= 0);
            let (end, member) = (ends.get(&(index as usize)), owners.get(&(topic.into(), index)));
            let lag = committed.zip(end).map(|(committed, end)| (*end - *committed).max(0));
            total = total.filter(|_| end.is_some()).map(|total: i64| total + lag.unwrap_or(0));
            rows.push(json!({"topic": topic, "partition": index, "committed": committed, "end": end, "lag": lag, "member": member}));
        }
    }
    let members = members.iter().map(|Member { id, client, host, partitions }| {
        json!({"member": id, "client": client, "host": host.trim_start_matches('/'), "partitions": partitions.len()})
    });
    session.output.show(&json!({
        "group": id,
        "state": *listed.group_state,
        "protocol": *listed.group_type,
        "lag": total,
        "members": Vec::from_iter(members),
        "offsets": rows,
    }));
    Ok(())
}

async fn reset(
    session: &Session,
    ResetOptions { group: id, to, mut topics, partitions, dry_run }: ResetOptions,
) -> anyhow::Result<()> {
    let group = Group::new(&session.cluster, &id);
    let before = session.retry(async || group.offsets().await).await?;
    if topics.is_empty() {
        topics.extend(before.keys().cloned());
    }
    ensure!(!topics.is_empty(), "group {id:?} has no offsets; name a --topic to give it some");
    let (mut after, mut rows) = (Offsets::new(), vec![]);
    for topic in topics {
        for (index, offset) in session.resolve(&topic, to, &session.bounds(&topic, &partitions, LATEST).await?).await? {
            let index = index as i32;
            let from = before.get(&topic).and_then(|offsets| offsets.get(&index));
            rows.push(json!({"topic": topic, "partition": index, "from": from, "to": offset}));
            after.entry(topic.clone()).or_default().insert(index, offset);
        }
    }
    if !dry_run {
        check_idle(session, &group).await?;
        if after.keys().any(|topic| before.contains_key(topic)) {
            session.confirm(format!("this overwrites the offsets of group {id:?} (--dry-run shows how)"))?;
        }
        session.retry(async || group.commit(&after).await).await?;
    }
    session.output.show(&rows.into());
    Ok(())
}
