//! `ringwake broker` and `ringwake voter`.

use anyhow::{Context, ensure};
use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::{AddRaftVoterRequest, RemoveRaftVoterRequest, UnregisterBrokerRequest};
use ringwake_runtime::net::Address;
use ringwake_wire::NodeId;
use ringwake_wire::client::Owner;
use ringwake_wire::codec::text;
use serde_json::json;

use super::moves::{self, CORDONED};
use super::plan::Goal;
use super::session::{BROKER_TIMEOUT_MS, Session, check};

#[derive(clap::Subcommand)]
pub enum BrokerCommand {
    /// Move every replica off a broker, running or not, and keep new ones away from it
    Drain {
        id: i32,
        #[command(flatten)]
        moving: moves::Options,
    },
    /// Let a drained broker take replicas again; `ringwake cluster balance` then gives it its share
    Undrain { id: i32 },
    /// Forget a broker that is drained and stopped
    Remove { id: i32 },
}

#[derive(clap::Subcommand)]
pub enum VoterCommand {
    /// Add a running node that has the controller role
    Add {
        id: i32,
        /// Its controller listener
        #[arg(value_name = "HOST:PORT")]
        address: Address,
    },
    /// Take a node out of the quorum, running or not
    Remove { id: i32 },
}

async fn set_cordoned(session: &Session, id: i32, is_cordoned: bool) -> anyhow::Result<()> {
    let edits = [(CORDONED.into(), is_cordoned.then(|| "*".into()))];
    Ok(session.retry(async || session.cluster.alter_settings(Owner::Broker(NodeId(id)), &edits).await).await?)
}

pub async fn run_broker(session: &Session, command: BrokerCommand) -> anyhow::Result<()> {
    let (BrokerCommand::Drain { id, .. } | BrokerCommand::Undrain { id } | BrokerCommand::Remove { id }) = command;
    ensure!(
        session.overview().await?.brokers.contains_key(&NodeId(id)),
        "there is no broker {id}; `ringwake cluster status` lists them"
    );
    match command {
        BrokerCommand::Drain { moving, .. } => {
            // Planned twice: a drain that cannot be done cordons nothing, and no topic slips in before the cordon.
            let plan = async || moves::plan(session, Goal::Drain(NodeId(id)), &[]).await;
            let mut planned = plan().await?;
            if !moving.dry_run {
                set_cordoned(session, id, true).await?;
                planned = plan().await?;
            }
            let outcome = moves::carry_out(session, &planned.0, &planned.1, &moving).await;
            outcome.with_context(|| {
                format!("broker {id} is not drained, and takes no new replicas until `ringwake broker undrain {id}`")
            })?;
        }
        BrokerCommand::Undrain { .. } => {
            set_cordoned(session, id, false).await?;
            session.output.tell(&json!({"undrained": id}), format_args!("Broker {id} takes replicas again."));
        }
        BrokerCommand::Remove { .. } => {
            let answer = session.ask(&UnregisterBrokerRequest::default().with_broker_id(id.into())).await?;
            check(answer.error_code, &answer.error_message)?;
            session.output.tell(&json!({"removed": id}), format_args!("Removed broker {id}."));
            if session.quorum().await.is_ok_and(|quorum| quorum.voters.contains_key(&NodeId(id))) {
                remark!("It is still a voter: `ringwake voter remove {id}` ends that.");
            }
        }
    }
    Ok(())
}

pub async fn run_voter(session: &Session, command: VoterCommand) -> anyhow::Result<()> {
    let voters = async || session.retry(async || session.quorum().await).await.map(|quorum| quorum.voters);
    match command {
        VoterCommand::Add { id, address } => {
            let listener = Listener::default()
                .with_name("CONTROLLER".into())
                .with_host(text(address.host))
                .with_port(address.port);
            let request = AddRaftVoterRequest::default().with_cluster_id(None).with_timeout_ms(BROKER_TIMEOUT_MS);
            let answer = session.ask(&request.with_voter_id(id).with_listeners(vec![listener])).await?;
            check(answer.error_code, &answer.error_message)?;
        }
        VoterCommand::Remove { id } => {
            let directory =
                voters().await?.get(&NodeId(id)).with_context(|| format!("node {id} is no voter"))?.directory;
            let request = RemoveRaftVoterRequest::default()
                .with_cluster_id(None)
                .with_voter_id(id)
                .with_voter_directory_id(directory);
            let answer = session.ask(&request).await?;
            check(answer.error_code, &answer.error_message)?;
        }
    }
    let voters: Vec<_> = voters().await?.into_keys().collect();
    session.output.tell(
        &json!({"voters": voters}),
        format_args!("The voters are {voters:?}. List them so in each node's file before it next starts."),
    );
    Ok(())
}
