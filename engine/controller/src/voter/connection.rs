//! Answers other nodes on control connections.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ringwake_runtime::net::Socket;
use ringwake_runtime::sync::{Queue, race};
use ringwake_runtime::{now, spawn, timeout};
use ringwake_wire::frame::FrameReader;
use ringwake_wire::gather::Gather;

use super::Voter;
use crate::peer;
use crate::protocol::{Question, Redirect, Request, Status};

/// Open control connections carry something far more often than this, or are cheap to make again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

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

impl Voter {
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
            Request::CreateTopics(request) => answer(active.create_topics(request, &self.config).await),
            Request::DeleteTopics(request) => answer(active.delete_topics(request).await),
            Request::GrowTopics(request) => answer(active.grow_topics(request, &self.config).await),
            Request::AlterSettings(request) => answer(active.alter_settings(request).await),
            Request::ElectLeaders(request) => answer(active.elect_leaders(request).await),
            Request::Reassign(request) => answer(active.reassign(request).await),
            Request::RemoveBroker(request) => answer(active.remove_broker(request).await),
            Request::ChangeVoters(request) => answer(active.change_voters(request, &self.config).await),
            Request::ChangeAccess(request) => answer(active.change_access(request).await),
            Request::DeleteAcls(request) => answer(active.delete_acls(request).await),
            Request::DescribeQuorum(_) => answer(active.describe_quorum(&self.config).await),
            Request::AllocateProducerIds(_) => answer(active.allocate_producer_ids().await),
            Request::JoinQuorum(request) => answer(active.join_quorum(request).await),
        }
    }
}
