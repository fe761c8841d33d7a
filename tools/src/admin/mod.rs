//! The commands that work on a running cluster. They speak the Kafka protocol.

mod acl;
mod config;
mod consume;
pub(crate) mod group;
mod members;
mod moves;
pub(crate) mod overview;
mod plan;
mod position;
mod produce;
pub(crate) mod session;
mod status;
mod topic;
mod transaction;
mod user;

use clap::{Args, Subcommand};

use crate::backup;
use session::{Access, Session};

#[derive(Subcommand)]
pub enum Command {
    /// Create, list, describe, alter and delete topics
    Topic(Family<topic::Command>),
    /// Write each line of standard input to a topic
    Produce(Single<produce::Options>),
    /// Print a topic's records, one to a line
    Consume(Single<consume::Options>),
    /// List, describe, reset and delete consumer groups
    Group(Family<group::Command>),
    /// List, describe and abort transactions
    Transaction(Family<transaction::Command>),
    /// Read and change the settings of the cluster, a broker, a topic or a group
    Config(Family<config::Command>),
    /// See how the cluster is, and spread its replicas
    Cluster(Family<ClusterCommand>),
    /// Empty a broker, and remove it from the cluster
    Broker(Family<members::BrokerCommand>),
    /// Change who votes in the controller quorum
    Voter(Family<members::VoterCommand>),
    /// Manage the users who log in with a password
    User(Family<user::Command>),
    /// Grant, deny and list rights
    Acl(Family<acl::Command>),
    /// Copy records, topic settings and group offsets to a directory, or check such a copy
    Backup(Single<backup::BackupOptions>),
    /// Put a backup into an empty cluster, at the same offsets
    Restore(Single<backup::RestoreOptions>),
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Show the brokers, the controller, and what is under-replicated or offline. Exits with 3 if anything is
    Status(status::Options),
    /// Move replicas and leaders until each broker has its share
    Balance(moves::BalanceOptions),
    /// Show, follow or cancel the moves of replicas that are under way
    Moves(moves::MovesOptions),
}

#[derive(Args)]
pub struct Family<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    access: Access,
}

#[derive(Args)]
pub struct Single<O: Args> {
    #[command(flatten)]
    options: O,
    #[command(flatten)]
    access: Access,
}

pub fn run(command: Command) -> anyhow::Result<()> {
    ringwake_runtime::run(async move {
        match command {
            Command::Topic(given) => topic::run(&given.access.connect().await?, given.command).await,
            Command::Produce(given) => produce::run(&given.access.connect().await?, given.options).await,
            Command::Consume(given) => consume::run(&given.access.connect().await?, given.options).await,
            Command::Group(given) => group::run(&given.access.connect().await?, given.command).await,
            Command::Transaction(given) => transaction::run(&given.access.connect().await?, given.command).await,
            Command::Config(given) => config::run(&given.access.connect().await?, given.command).await,
            Command::Cluster(Family { command, access }) => match command {
                ClusterCommand::Status(options) => status::run(&Session::new(access)?, options).await,
                ClusterCommand::Balance(options) => moves::balance(&access.connect().await?, options).await,
                ClusterCommand::Moves(options) => moves::show(&access.connect().await?, options).await,
            },
            Command::Broker(given) => members::run_broker(&given.access.connect().await?, given.command).await,
            Command::Voter(given) => members::run_voter(&given.access.connect().await?, given.command).await,
            Command::User(given) => user::run(&given.access.connect().await?, given.command).await,
            Command::Acl(given) => acl::run(&given.access.connect().await?, given.command).await,
            Command::Backup(given) => backup::back_up(given.access, given.options).await,
            Command::Restore(given) => backup::restore(given.access, given.options).await,
        }
    })?
}
