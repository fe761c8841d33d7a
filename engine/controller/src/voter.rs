//! A member of the controller quorum: founding or joining it, answering other nodes, and becoming the active
//! controller when elected.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use openraft::{ChangeMembers, RaftMetrics, ServerState};
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::sync::{Queue, race};
use ringwake_runtime::{now, sleep, spawn, timeout};
use ringwake_wire::NodeId;
use ringwake_wire::frame::FrameReader;
use ringwake_wire::gather::Gather;
use uuid::Uuid;

use crate::active::Active;
use crate::client::{Probe, probe};
use crate::protocol::{JoinQuorum, Question, Redirect, Request, Status, VoterStatus};
use crate::raft::{self, Applied, Raft, Types, VoterId, VoterInfo, metrics};
use crate::{ControllerClient, Defaults, peer};

const FOUNDING_PAUSE: Duration = Duration::from_millis(20);
const WAITING_NOTICE_AFTER: Duration = Duration::from_secs(3);
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(500);
/// Voters take turns of this length to stand for a dead leader's place.
const ELECTION_TURN: Duration = Duration::from_millis(80);
/// Open control connections carry something far more often than this, or are cheap to make again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct VoterConfig {
    pub node: NodeId,
    pub is_broker: bool,
    pub voters: Vec<Address>,
    /// The voters whose ids are configured. These addresses take the place of those at founding.
    pub addresses: BTreeMap<NodeId, Address>,
    pub defaults: Defaults,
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

    fn status(&self) -> VoterStatus {
        let RaftMetrics { last_log_index, current_term: term, .. } = metrics(&self.raft);
        let is_empty = !self.has_history && last_log_index.is_none();
        VoterStatus {
            id: self.id,
            is_broker: self.config.is_broker,
            is_empty,
            term,
            voters: self.config.voters.clone(),
        }
    }

    async fn become_voter(&self) -> Result<(), String> {
        let (voters, began, mut told) = (&self.config.voters, now(), false);
        let is_voter = |metrics: &RaftMetrics<Types>| metrics.membership_config.voter_ids().any(|id| id == self.id);
        let controller = ControllerClient::new(voters.clone());
        while !is_voter(&metrics(&self.raft)) {
            let answered = self.ask_voters().await;
            let own = answered.iter().find(|(_, status)| status.id == self.id).map(|(info, _)| info.clone());
            if !answered.iter().all(|(_, status)| status.is_empty) {
                if let Some(own) = own {
                    controller.try_ask(&JoinQuorum(self.id, own), JOIN_TIMEOUT).await.transpose()?;
                }
            } else if answered.len() == voters.len() {
                self.found(answered).await?;
            }
            if now() > began + WAITING_NOTICE_AFTER && !std::mem::replace(&mut told, true) {
                let list = voters.iter().map(Address::to_string).collect::<Vec<_>>().join(", ");
                tracing::warn!("waiting for the voters at {list}: a new cluster is founded when all are up and empty");
            }
            timeout(FOUNDING_PAUSE * if told { 10 } else { 1 }, self.wait_for(is_voter)).await;
        }
        Ok(())
    }

    /// Every voter has said that it is empty. The first of them founds the cluster.
    async fn found(&self, voters: Vec<(VoterInfo, VoterStatus)>) -> Result<(), String> {
        let nodes: BTreeMap<_, _> = voters.iter().map(|(_, status)| (status.id.node, status.id)).collect();
        if let Some((other, _)) = voters.iter().find(|(_, status)| status.voters != self.config.voters) {
            return Err(format!(
                "the voter at {} lists other voters than this node; all must list the same",
                other.address
            ));
        } else if nodes.len() < voters.len() || nodes.get(&self.id.node) != Some(&self.id) {
            return Err(
                "the voters must be different nodes, this one among them; check node.id and the list of voters".into(),
            );
        } else if voters[0].1.id == self.id {
            let members: BTreeMap<_, _> = voters.into_iter().map(|(info, status)| (status.id, info)).collect();
            if let Err(error) = self.raft.initialize(members).await {
                tracing::warn!("cannot found the cluster: {error}");
            }
        }
        Ok(())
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
            sleep(FOUNDING_PAUSE).await;
        }
    }

    /// The voters that answer, this one included.
    async fn ask_voters(&self) -> Vec<(VoterInfo, VoterStatus)> {
        let voters = &self.config.voters;
        let answered = voters.iter().zip(join_all(voters.iter().map(probe)).await).filter_map(|(address, probe)| {
            let Probe::Answered(Status { voter: Some(status), .. }) = probe else { return None };
            Some((VoterInfo { address: address.clone(), is_broker: status.is_broker }, status))
        });
        answered.collect()
    }

    async fn lead_when_elected(&self) -> String {
        race(self.wait_for(|metrics| metrics.state == ServerState::Leader), self.resume_leading()).await;
        loop {
            self.wait_for(|metrics| metrics.state == ServerState::Leader).await;
            let RaftMetrics { vote, membership_config, .. } = metrics(&self.raft);
            let lead = async {
                let (raft, applied) = (self.raft.clone(), self.applied.clone());
                let Some(active) = Active::take_over(raft, applied, self.config.defaults, self.last_leader.get()).await
                else {
                    return sleep(FOUNDING_PAUSE).await;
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
        if !matches!(probe(&address).await, Probe::Refused) {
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

    /// A decision runs to its end even if the asker leaves, so that the next one is taken on its outcome.
    async fn answer(self: Rc<Self>, request: Request) -> Option<Gather> {
        let (answer, answered) = futures_channel::oneshot::channel();
        let deciding = async move {
            let redirect = || peer::encode(&Err::<(), _>(Redirect(self.other_leader())));
            let _asker_left = answer.send(self.decide(&request).await.unwrap_or_else(redirect));
        };
        spawn(deciding).detach();
        answered.await.ok()
    }

    async fn decide(&self, request: &Request) -> Option<Gather> {
        fn answer(answer: Option<impl serde::Serialize>) -> Option<Gather> {
            answer.map(|answer| peer::encode(&Ok::<_, Redirect>(answer)))
        }
        let active = self.active.borrow().clone()?;
        match request {
            Request::Register(request) => answer(active.register(request).await),
            Request::Heartbeat(request) => answer(active.heartbeat(request).await),
            Request::ChangeIsrs(request) => answer(active.change_isrs(request).await),
            Request::CreateTopics(request) => answer(active.create_topics(request).await),
            Request::DeleteTopics(request) => answer(active.delete_topics(request).await),
            Request::AllocateProducerIds(_) => answer(active.allocate_producer_ids().await),
            Request::JoinQuorum(request) => answer(active.join_quorum(request).await),
        }
    }

    fn other_leader(&self) -> Option<Address> {
        let RaftMetrics { current_leader, membership_config, .. } = metrics(&self.raft);
        let leader = current_leader.filter(|leader| *leader != self.id)?;
        Some(self.config.address_of(leader, membership_config.get_node(&leader)?))
    }
}

/// Answers a control connection until it closes. `incarnation` is this process's.
pub async fn serve_connection(socket: Socket, incarnation: u64, voter: Option<Rc<Voter>>) {
    let (questions, broker, from_leader) = (Queue::default(), Cell::new(None), Cell::new(false));
    // Reading goes on while a heartbeat waits, so that a broker's death is seen at once.
    let read = async {
        let mut frames = FrameReader::unbudgeted(peer::MAX_FRAME_BYTES);
        loop {
            let mut frame = timeout(IDLE_TIMEOUT, frames.next(&socket)).await?.ok()?;
            questions.try_pop().is_none().then_some(())?;
            questions.push(peer::decode::<Question>(&mut frame.bytes).ok()?);
        }
    };
    let answer = async {
        loop {
            let answer = match questions.pop().await {
                Question::Status => {
                    peer::encode(&Status { incarnation, voter: voter.as_ref().map(|voter| voter.status()) })
                }
                Question::Raft(target, message) => {
                    let voter = voter.as_ref().filter(|voter| voter.id == target)?;
                    if let Some(leader) = message.sending_leader() {
                        voter.last_leader.set(Some((leader.node, now())));
                        from_leader.set(true);
                    }
                    message.deliver(&voter.raft).await?
                }
                Question::Controller(request) => {
                    if let Request::Heartbeat(beat) = &request {
                        broker.set(Some(beat.node));
                    }
                    voter.clone()?.answer(request).await?
                }
            };
            socket.send(answer.finish()).await.ok()?;
        }
    };
    race::<Option<()>>(read, answer).await;
    drop(socket);
    let Some(voter) = voter else { return };
    if let Some((active, broker)) = voter.active.borrow().as_ref().zip(broker.get()) {
        active.check_on(broker);
    }
    if from_leader.get() {
        voter.check_on_leader().await;
    }
}
