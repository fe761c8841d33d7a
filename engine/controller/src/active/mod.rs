//! The active controller: the quorum's leader, for one term. It takes one decision at a time, each on the image that
//! all earlier ones made.

mod administration;
mod quorum;
mod report;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::ReadPolicy;
use ringwake_runtime::sync::{Budget, Event};
use ringwake_runtime::{now, random, random_u128, sleep, spawn, timeout};
use ringwake_wire::{BrokerEpoch, NodeId, ProducerId};
use uuid::Uuid;

use crate::client::{Probe, probe};
use crate::decide::{self, Registration};
use crate::protocol::{ChangeIsrs, Fitness, Heartbeat, Registered, Update};
use crate::raft::{Applied, Proposal, Raft};
use crate::sessions::Sessions;
use crate::{Image, Record, Trust, VoterConfig};
use report::report;

const TICK: Duration = Duration::from_millis(100);
/// A tick this late means that the controller itself stood still.
const OWN_PAUSE: Duration = Duration::from_millis(600);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(3);
const PRODUCER_ID_BLOCK: i64 = 1000;

/// Methods give `None` when the caller should ask again, perhaps elsewhere.
pub struct Active {
    raft: Raft,
    applied: Rc<Applied>,
    trust: Arc<Trust>,
    turn: Rc<Budget>,
    /// Held while the set of voters changes.
    quorum_turn: Rc<Budget>,
    sessions: RefCell<Sessions>,
    session_timeout: Duration,
    sessions_changed: Event,
    probing: RefCell<BTreeSet<NodeId>>,
}

impl Active {
    /// `predecessor` is the last leader and when it was last heard from.
    pub async fn take_over(
        raft: Raft,
        applied: Rc<Applied>,
        config: &VoterConfig,
        predecessor: Option<(NodeId, Instant)>,
    ) -> Option<Rc<Self>> {
        raft.ensure_linearizable(ReadPolicy::ReadIndex).await.ok()?;
        let (defaults, trust, session_timeout) =
            (config.defaults, config.trust.clone(), config.defaults.session_timeout);
        let mut sessions = Sessions::new(session_timeout, now());
        if let Some((node, heard_at)) = predecessor
            && let Some(broker) = applied.image().brokers.get(&node)
        {
            // One that handed over or lost an election may be well, and needs time to find this controller.
            sessions.silent_since((node, broker.epoch), heard_at.max(now() - session_timeout / 2));
        }
        let (turn, sessions, (sessions_changed, probing)) = (Budget::new(1), sessions.into(), Default::default());
        let active = Self {
            raft,
            applied,
            trust,
            turn,
            quorum_turn: Budget::new(1),
            sessions,
            session_timeout,
            sessions_changed,
            probing,
        };
        let founding = |image: &Image| {
            image
                .cluster
                .is_none()
                .then(|| Record::Founded { cluster: Uuid::from_u128(random_u128()), decoy_seed: random() })
        };
        active
            .decide(|image| (founding(image).into_iter().chain(decide::set_defaults(image, defaults)).collect(), ()))
            .await?;
        Some(Rc::new(active))
    }

    /// Whether a quorum has lately confirmed that this node still leads.
    async fn holds_lease(&self) -> bool {
        timeout(TICK, self.raft.ensure_linearizable(ReadPolicy::LeaseRead)).await.is_some_and(|lease| lease.is_ok())
    }

    async fn decide<T>(&self, decision: impl FnOnce(&Image) -> (Vec<Record>, T)) -> Option<T> {
        let _turn = self.turn.acquire(1).await;
        if !self.holds_lease().await {
            return None;
        }
        let before = self.applied.image();
        let (records, answer) = decision(&before);
        if !records.is_empty() {
            let proposal = Proposal { based_on: before.version, records: Arc::new(records) };
            let was_applied = timeout(COMMIT_TIMEOUT, self.raft.client_write(proposal.clone())).await?.ok()?.data;
            was_applied.then(|| report(&before, &proposal.records))?;
        }
        Some(answer)
    }

    /// Fences the brokers that are gone, for as long as this controller is active.
    pub async fn watch_sessions(self: &Rc<Self>) {
        loop {
            let due = || self.sessions.borrow().to_fence(&self.applied.image(), now());
            self.check_on_the_doubtful();
            let began = now();
            timeout(TICK, self.sessions_changed.wait_until(|| !due().is_empty())).await;
            if now() > began + OWN_PAUSE || !self.holds_lease().await {
                self.sessions.borrow_mut().excuse_all(now());
                sleep(TICK).await;
            } else if !due().is_empty() && self.fence(due).await.is_none() {
                sleep(TICK).await;
            }
        }
    }

    async fn fence(&self, due: impl Fn() -> Vec<NodeId>) -> Option<()> {
        let deciding = self.decide(|image| {
            let due = due();
            for node in &due {
                let has_ended = self.sessions.borrow().has_ended((*node, image.brokers[node].epoch));
                let cause = if has_ended { "its process is gone" } else { "it sent no heartbeat for a whole session" };
                tracing::warn!("fencing broker {node}: {cause}");
            }
            (decide::set_fenced(image, &due, true), ())
        });
        deciding.await
    }

    /// Finds out whether a broker's process is gone, without waiting for its session to time out.
    pub fn check_on(self: &Rc<Self>, node: NodeId) {
        let Some(broker) = self.applied.image().brokers.get(&node).filter(|broker| !broker.fenced).cloned() else {
            return;
        };
        if !self.probing.borrow_mut().insert(node) {
            return;
        }
        let active = self.clone();
        let check = async move {
            let (found, run) = (probe(&broker.peer_address, &active.trust).await, (node, broker.epoch));
            active.probing.borrow_mut().remove(&node);
            match found {
                Probe::Silent => {}
                Probe::Answered(status) if status.incarnation == broker.incarnation => {
                    active.sessions.borrow_mut().seen(run, now())
                }
                Probe::Refused | Probe::Answered(_) => {
                    active.sessions.borrow_mut().ended(run, now());
                    active.check_on_the_doubtful();
                }
            }
            active.sessions_changed.notify();
        };
        spawn(check).detach();
    }

    fn check_on_the_doubtful(self: &Rc<Self>) {
        let doubtful = self.sessions.borrow().in_doubt(&self.applied.image(), now());
        doubtful.into_iter().for_each(|node| self.check_on(node));
    }

    fn heard_from(&self, node: NodeId, epoch: BrokerEpoch) {
        self.sessions.borrow_mut().heard((node, epoch), now());
        self.sessions_changed.notify();
    }

    pub async fn register(self: &Rc<Self>, registration: &Registration) -> Option<Registered> {
        let node = registration.node;
        let early_answer = |image: &Image| {
            let (cluster, previous) = (image.cluster.expect("founded on taking over"), image.brokers.get(&node));
            match previous {
                _ if registration.cluster.is_some_and(|own| own != cluster) => Some(Registered::OtherCluster),
                _ if registration.holds_all_up_to > image.version => Some(Registered::ControllerIsBehind),
                Some(same) if same.incarnation == registration.broker.incarnation => {
                    Some(Registered::Accepted { cluster, epoch: same.epoch })
                }
                _ if previous.map(|previous| previous.epoch) != registration.replaces => {
                    Some(Registered::MustReplace(previous.map(|previous| previous.epoch)))
                }
                _ => None,
            }
        };
        let image = self.applied.image();
        if early_answer(&image).is_none() && image.is_live(node) {
            self.check_on(node);
            timeout(self.session_timeout, self.applied.changed.wait_until(|| !self.applied.image().is_live(node)))
                .await;
        }
        let registering = self.decide(|image| match early_answer(image) {
            Some(answer) => (vec![], answer),
            None if image.is_live(node) => (vec![], Registered::InUse(image.brokers[&node].peer_address.clone())),
            None => {
                let (cluster, epoch) = (image.cluster.expect("founded on taking over"), BrokerEpoch(image.version + 1));
                self.heard_from(node, epoch);
                (decide::register(image, registration), Registered::Accepted { cluster, epoch })
            }
        });
        registering.await
    }

    pub async fn heartbeat(&self, beat: &Heartbeat) -> Option<Update> {
        let registered = |image: &Image| image.brokers.get(&beat.node).map(|broker| (broker.epoch, broker.fenced));
        if !self.holds_lease().await {
            return None;
        }
        let image = self.applied.image();
        if image.cluster != Some(beat.cluster) {
            return Some(Update::OtherCluster);
        } else if registered(&image).is_some_and(|(epoch, _)| epoch > beat.epoch) {
            return Some(Update::Superseded);
        } else if image.version < beat.version.max(beat.epoch.0) {
            return None;
        } else if registered(&image).is_none() {
            return Some(Update::Removed);
        }
        self.heard_from(beat.node, beat.epoch);
        let fence = beat.fitness != Fitness::Fit;
        let must_change = |image: &Image| registered(image) == Some((beat.epoch, !fence));
        if must_change(&image) {
            tracing::info!("broker {} reports that it is {:?}", beat.node, beat.fitness);
            let nodes = |image: &Image| Vec::from_iter(must_change(image).then_some(beat.node));
            self.decide(|image| (decide::set_fenced(image, &nodes(image), fence), ())).await?;
        }
        let wait = beat.wait.min(self.session_timeout / 4);
        timeout(wait, self.applied.changed.wait_until(|| self.applied.image().version > beat.version)).await;
        Some(self.applied.update_since(beat.version))
    }

    pub async fn change_isrs(&self, request: &ChangeIsrs) -> Option<()> {
        self.decide(|image| (decide::change_isrs(image, request.leader, &request.proposals), ())).await
    }

    pub async fn allocate_producer_ids(&self) -> Option<Range<ProducerId>> {
        let deciding = self.decide(|image| {
            let block = image.next_producer_id..ProducerId(image.next_producer_id.0 + PRODUCER_ID_BLOCK);
            (vec![Record::NextProducerId(block.end)], block)
        });
        deciding.await
    }
}
