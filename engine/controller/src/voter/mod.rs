//! A member of the controller quorum, which becomes the active controller when it is elected.

mod connection;
mod founding;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use openraft::{ChangeMembers, RaftMetrics, ServerState};
use ringwake_runtime::net::Address;
use ringwake_runtime::sync::race;
use ringwake_runtime::{sleep, spawn, timeout};
use ringwake_wire::NodeId;
use uuid::Uuid;

pub use connection::serve_connection;

use crate::active::Active;
use crate::client::{Probe, probe};
use crate::raft::{self, Applied, Raft, Types, VoterId, VoterInfo, metrics};
use crate::{Defaults, Trust};

const RETRY_PAUSE: Duration = Duration::from_millis(20);
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(500);
/// Voters take turns of this length to stand for a dead leader's place.
const ELECTION_TURN: Duration = Duration::from_millis(80);
#[derive(Clone, Debug)]
pub struct VoterConfig {
    pub node: NodeId,
    pub is_broker: bool,
    pub voters: Vec<Address>,
    /// The voters whose ids are configured. These addresses take the place of those at founding.
    pub addresses: BTreeMap<NodeId, Address>,
    pub defaults: Defaults,
    pub trust: Arc<Trust>,
    /// No partition is created that would give a broker more replicas.
    pub max_broker_replicas: usize,
    /// The log is snapshotted after this many entries.
    pub snapshot_interval: u64,
}

impl VoterConfig {
    pub(crate) fn address_of(&self, voter: VoterId, recorded: &VoterInfo) -> Address {
        self.addresses.get(&voter.node).unwrap_or(&recorded.address).clone()
    }
}

pub struct Voter {
    config: VoterConfig,
    id: VoterId,
    /// Its data directory has been part of a cluster, whatever its Raft log says.
    has_history: bool,
    raft: Raft,
    applied: Rc<Applied>,
    active: RefCell<Option<Rc<Active>>>,
    /// The last other leader that was heard from, and when.
    last_leader: Cell<Option<(NodeId, Instant)>>,
}

impl Voter {
    pub async fn open(directory: &Path, mut config: VoterConfig, has_history: bool) -> io::Result<Rc<Self>> {
        config.voters.sort();
        let (id, raft, applied) = raft::start(directory, &config).await?;
        Ok(Rc::new(Self { config, id, has_history, raft, applied, active: None.into(), last_leader: None.into() }))
    }

    /// Plays the voter's part. It returns only when the voter cannot go on, with the cause.
    pub async fn run(&self) -> String {
        let member = async {
            match self.become_voter().await {
                Ok(()) => self.lead_when_elected().await,
                Err(cause) => cause,
            }
        };
        let stopped = async {
            self.wait_for(|metrics| metrics.running_state.is_err()).await;
            let cause = self.raft.is_initialized().await.err().map(|cause| cause.to_string());
            format!("the controller's log failed: {}", cause.unwrap_or_default())
        };
        race(stopped, member).await
    }

    pub fn is_active(&self) -> bool {
        self.active.borrow().is_some()
    }

    /// Whether it votes, and knows the quorum's leader.
    pub fn is_in_quorum(&self) -> bool {
        let metrics = metrics(&self.raft);
        metrics.current_leader.is_some() && metrics.membership_config.voter_ids().any(|id| id == self.id)
    }

    /// Waits until the cluster's id is known.
    pub async fn cluster(&self) -> Uuid {
        self.applied.changed.wait_for(|| self.applied.image().cluster).await
    }

    /// Passes the quorum's leadership on, if this voter has it, before the process ends.
    pub async fn hand_over(&self) {
        self.raft.runtime_config().elect(false);
        let RaftMetrics { replication, membership_config, last_log_index, .. } = metrics(&self.raft);
        let mut others: Vec<_> = replication.into_iter().flatten().filter(|(id, _)| *id != self.id).collect();
        others.retain(|(id, log)| membership_config.voter_ids().any(|voter| voter == *id) && log.is_some());
        others.sort_by_key(|(id, log)| {
            (log.map(|log| log.index) == last_log_index, self.applied.image().is_live(id.node))
        });
        if let Some((successor, _)) = others.pop()
            && self.raft.trigger().transfer_leader(successor).await.is_ok()
        {
            timeout(HANDOVER_TIMEOUT, self.wait_for(|metrics| metrics.state != ServerState::Leader)).await;
        }
    }

    /// Also returns when Raft has stopped.
    async fn wait_for(&self, condition: impl Fn(&RaftMetrics<Types>) -> bool) {
        let mut watched = self.raft.metrics();
        while !condition(&watched.borrow_and_update()) && watched.changed().await.is_ok() {}
    }

    /// After the whole cluster restarts, the last leader stands at once, since its own lease does not hold it back.
    /// It first makes sure that a majority knows of no successor, whom that would depose.
    async fn resume_leading(&self) {
        let (vote, was_restarted) = (metrics(&self.raft).vote, self.has_history);
        while was_restarted && vote.leader_id.node_id == self.id && metrics(&self.raft).vote == vote {
            let terms: Vec<_> = self.ask_voters().await.into_iter().map(|(_, status)| status.term).collect();
            if terms.iter().any(|term| *term > vote.leader_id.term) {
                return;
            } else if terms.len() > self.config.voters.len() / 2 {
                let _stopped = self.raft.trigger().elect(false).await;
                return;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn lead_when_elected(&self) -> String {
        race(self.wait_for(|metrics| metrics.state == ServerState::Leader), self.resume_leading()).await;
        loop {
            self.wait_for(|metrics| metrics.state == ServerState::Leader).await;
            let RaftMetrics { vote, membership_config, .. } = metrics(&self.raft);
            let lead = async {
                let (raft, applied) = (self.raft.clone(), self.applied.clone());
                let Some(active) = Active::take_over(raft, applied, &self.config, self.last_leader.get()).await else {
                    return sleep(RETRY_PAUSE).await;
                };
                tracing::info!(event = "controller_election", "node {} is the active controller", self.id.node);
                self.active.replace(Some(active.clone()));
                // The last leader may have died between the two steps of replacing a voter.
                if let [_, voters] = &membership_config.get_joint_config()[..] {
                    let (raft, change) = (self.raft.clone(), ChangeMembers::ReplaceAllVoters(voters.clone()));
                    spawn(async move { drop(raft.change_membership(change, false).await) }).detach();
                }
                active.watch_sessions().await;
            };
            race(self.wait_for(|metrics| metrics.state != ServerState::Leader || metrics.vote != vote), lead).await;
            self.active.take();
            ringwake_runtime::yield_now().await;
        }
    }

    /// A connection from the leader broke. If its process is gone, there is no need to wait out its lease.
    async fn check_on_leader(&self) {
        let RaftMetrics { vote, current_leader, membership_config, .. } = metrics(&self.raft);
        let Some(leader) = current_leader.filter(|leader| *leader != self.id) else { return };
        let Some(address) = self.other_leader() else { return };
        let others: Vec<_> = membership_config.voter_ids().filter(|id| *id != leader).collect();
        let Some(place) = others.iter().position(|id| *id == self.id) else { return };
        if !matches!(probe(&address, &self.config.trust).await, Probe::Refused) {
            return;
        }
        // Acts as if the leader had resigned in favour of the first other voter, which ends its lease here.
        let _stopped = self.raft.handle_transfer_leader(TransferLeaderRequest::new(vote, others[0], None)).await;
        let replaced = |metrics: &RaftMetrics<Types>| metrics.current_leader.is_some_and(|current| current != leader);
        // The first may lack entries that this one has.
        if place > 0 && timeout(ELECTION_TURN * place as u32, self.wait_for(replaced)).await.is_none() {
            let _stopped = self.raft.trigger().elect(true).await;
        }
    }

    fn other_leader(&self) -> Option<Address> {
        let RaftMetrics { current_leader, membership_config, .. } = metrics(&self.raft);
        let leader = current_leader.filter(|leader| *leader != self.id)?;
        Some(self.config.address_of(leader, membership_config.get_node(&leader)?))
    }
}
