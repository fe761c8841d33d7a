//! openraft, fitted to Ringwake's runtime, disk and connections.

mod log;
mod machine;
mod network;
mod runtime;

use std::fmt;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use openraft::{Config, RaftMetrics, SnapshotPolicy};
use ringwake_runtime::net::Address;
use ringwake_wire::NodeId;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use machine::Applied;
pub use network::RaftMessage;

use crate::{Record, VoterConfig};

const HEARTBEAT_MS: u64 = 100;
/// A follower stands after the longer of these, which is the leader's lease, plus a time between the two.
const ELECTION_TIMEOUT_MS: std::ops::Range<u64> = 350..650;

openraft::declare_raft_types!(
    pub Types:
        D = Proposal,
        R = bool,
        NodeId = VoterId,
        Node = VoterInfo,
        AsyncRuntime = runtime::Runtime,
);

pub type Raft = openraft::Raft<Types, machine::Machine>;

/// A voter is a node with one particular log. With a new log it is another voter, which has promised nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VoterId {
    pub node: NodeId,
    pub directory: Uuid,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VoterInfo {
    pub address: Address,
    pub is_broker: bool,
}

/// One decision. It takes effect only on the image that it was made from, and the answer says whether it did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub based_on: u64,
    pub records: Arc<Vec<Record>>,
}

impl fmt::Display for VoterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.directory)
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} records on version {}", self.records.len(), self.based_on)
    }
}

pub async fn start(directory: &Path, voter: &VoterConfig) -> io::Result<(VoterId, Raft, Rc<Applied>)> {
    let VoterConfig { node, snapshot_interval, .. } = *voter;
    let log = log::LogStore::open(directory).await.map_err(io::Error::other)?;
    let machine = machine::Machine::open(directory).await.map_err(io::Error::other)?;
    let config = Config {
        heartbeat_interval: HEARTBEAT_MS,
        election_timeout_min: ELECTION_TIMEOUT_MS.start,
        election_timeout_max: ELECTION_TIMEOUT_MS.end,
        enable_pre_vote: Some(true),
        // That would stand without a pre-vote, and depose the successor of a leader that restarts.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_interval),
        max_in_snapshot_log_to_keep: snapshot_interval / 4,
        // A voter whose directory was put back from a copy is sent what it lacks.
        allow_log_reversion: Some(true),
        ..Config::default()
    };
    let (id, applied) = (VoterId { node, directory: log.directory_id() }, machine.applied());
    let config = Arc::new(config.validate().map_err(io::Error::other)?);
    let raft = Raft::new(id, config, network::Network(voter.clone()), log, machine)
        .await
        .map_err(|error| io::Error::other(error.to_string()))?;
    Ok((id, raft, applied))
}

pub fn metrics(raft: &Raft) -> RaftMetrics<Types> {
    raft.metrics().borrow_watched().clone()
}
