//! The options that every command on a cluster has, and its connection.

use std::io::{IsTerminal, Write};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use kafka_protocol::protocol::{Request, StrBytes};
use ringwake_runtime::net::Address;
use ringwake_wire::client::{ClientError, Cluster, PartitionInfo};
use ringwake_wire::{ErrorCode, NodeId, Refusal};

use crate::client_file::{Client, ClientFile};
use crate::exit::Exit;
use crate::output::Output;
use crate::units;

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// A broker gives up on a request first, so that its reason is heard.
pub const BROKER_TIMEOUT_MS: i32 = 12_000;
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Access {
    /// Brokers of the cluster [default: the file's, or 127.0.0.1:9092]
    #[arg(short, long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',')]
    #[arg(env = "RINGWAKE_BOOTSTRAP_SERVER")]
    bootstrap_server: Vec<Address>,
    #[command(flatten)]
    file: ClientFile,
    /// How long to go on trying while the cluster cannot do something
    #[arg(long, global = true, value_name = "TIME", default_value = "30s", value_parser = units::duration)]
    timeout: Duration,
    /// Do not ask before destroying data
    #[arg(short, long, global = true)]
    yes: bool,
    #[command(flatten)]
    pub output: Output,
}

pub struct Session {
    pub cluster: Rc<Cluster>,
    pub output: Output,
    pub patience: Duration,
    access: Access,
}

impl Access {
    pub async fn connect(self) -> anyhow::Result<Session> {
        let session = Session::new(self)?;
        session.reach().await.map(|()| session)
    }
}

/// The two fields that most answers have for an outcome.
pub fn check(code: i16, message: &Option<StrBytes>) -> Result<(), Refusal> {
    Refusal::check(code, || message.as_deref().unwrap_or_default().into())
}

impl Session {
    pub fn new(mut access: Access) -> anyhow::Result<Self> {
        let Client { mut bootstrap, security } = access.file.read(&access.bootstrap_server)?;
        bootstrap.extend(bootstrap.is_empty().then(|| Address::new("127.0.0.1", 9092)));
        access.bootstrap_server = bootstrap.clone();
        Ok(Self {
            cluster: Cluster::secured(bootstrap, security),
            output: access.output,
            patience: access.timeout,
            access,
        })
    }

    pub async fn reach(&self) -> anyhow::Result<()> {
        let listed: Vec<_> = self.access.bootstrap_server.iter().map(Address::to_string).collect();
        let limit = self.patience.min(CONNECT_PATIENCE * listed.len() as u32);
        let unreachable = || {
            Exit::Unreachable(format!(
                "no broker answers at {} (see --bootstrap-server, and --command-config for TLS and SASL)",
                listed.join(",")
            ))
        };
        match Cluster::retry(limit, async || self.cluster.refresh(&[]).await).await {
            Err(error) if error.is_retriable() => Err(error).with_context(unreachable),
            outcome => Ok(outcome?),
        }
    }

    pub async fn retry<T>(&self, attempt: impl AsyncFn() -> Result<T, ClientError>) -> Result<T, ClientError> {
        Cluster::retry(self.patience, attempt).await
    }

    /// Puts a request to any broker, and to another if that one cannot be reached.
    pub async fn ask<R: Request + Clone>(&self, request: &R) -> Result<R::Response, ClientError> {
        self.retry(async || Ok(self.cluster.ask_any(ANSWER_TIMEOUT, |_| request.clone()).await?)).await
    }

    /// Joins what every live broker lists.
    pub async fn ask_all<T>(
        &self,
        ask: impl AsyncFn(NodeId) -> Result<Vec<T>, ClientError>,
    ) -> Result<Vec<T>, ClientError> {
        let listing = self.retry(async || {
            self.cluster.refresh(&[]).await?;
            try_join_all(self.cluster.brokers().into_iter().map(|broker| ask(broker))).await
        });
        Ok(listing.await?.into_iter().flatten().collect())
    }

    /// Puts a request to a partition's leader, and follows the leader until `judge` accepts an answer.
    pub async fn ask_leader<R: Request + Clone, T>(
        &self,
        topic: &str,
        index: i32,
        request: &R,
        judge: impl Fn(R::Response) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let attempt = async || {
            let (leader, _) = self
                .cluster
                .leader(topic, index)
                .ok_or(Refusal::new(ErrorCode::LeaderNotAvailable, "it has no leader"))?;
            judge(self.cluster.ask_broker(leader, ANSWER_TIMEOUT, request).await?)
        };
        let retrying = self.retry(async || {
            let outcome = attempt().await;
            if outcome.as_ref().is_err_and(ClientError::is_retriable) {
                self.cluster.ask_another();
                let _next_try_will_tell = self.cluster.refresh(&[topic]).await;
            }
            outcome
        });
        retrying.await
    }

    /// A broker may hear of a new topic a moment after the one that created it.
    pub async fn partitions(&self, topic: &str) -> anyhow::Result<Vec<PartitionInfo>> {
        match Cluster::retry(CONNECT_PATIENCE / 4, async || self.cluster.describe(topic).await).await {
            Err(ClientError::Refused(refusal)) if refusal.kind() == ErrorCode::TopicAuthorizationFailed => {
                Err(refusal.into())
            }
            Err(ClientError::Refused(_)) => {
                anyhow::bail!("there is no topic {topic:?}; `ringwake topic list` names those there are")
            }
            Err(_) => Ok(self.retry(async || self.cluster.describe(topic).await).await?),
            Ok(partitions) => Ok(partitions),
        }
    }

    pub fn confirm(&self, warning: impl std::fmt::Display) -> anyhow::Result<()> {
        if self.access.yes {
            return Ok(());
        }
        ensure!(std::io::stdin().is_terminal(), "{warning}; pass --yes to go ahead");
        write!(std::io::stderr(), "Careful: {warning}. Go ahead? [y/N] ")?;
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
        Ok(())
    }
}
