//! Questions to a partition's leader. A shard has one connection for them to each shard of another broker, on which
//! any number wait at once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use ringwake_controller::peer::{self, Destination};
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::sync::{Event, Queue, race};
use ringwake_runtime::{spawn, timeout};
use ringwake_wire::frame::FrameReader;
use ringwake_wire::{ErrorCode, PartitionId, Refusal};
use serde::Serialize;

use super::LinkKey;
use super::protocol::{Hello, Purpose};
use crate::shard::Shard;
use crate::transactions::{Answer, Question};

/// Every question is answered in this time, if only with a refusal, so twice as long means a dead connection.
const PATIENCE: Duration = Duration::from_secs(1);
const IDLE_LIMIT: Duration = Duration::from_secs(60);

type Outcome = Result<Answer, Refusal>;

#[derive(Default)]
pub struct Line {
    unsent: Queue<(u64, PartitionId, Question)>,
    waiting: RefCell<BTreeMap<u64, oneshot::Sender<Outcome>>>,
    is_dead: Cell<bool>,
    died: Event,
}

impl Shard {
    /// Any refusal may pass, apart from those that the question itself can get.
    pub async fn ask_leader(self: &Rc<Self>, id: PartitionId, question: Question) -> Outcome {
        let image = self.image();
        let leader =
            image.partition(id).and_then(|(_, state)| Some((state.leader?, image.shard_of(state, state.leader?)?)));
        let (leader, owner) = leader.ok_or(ErrorCode::LeaderNotAvailable)?;
        if leader == self.config.node {
            let answer = self.mesh.call(owner, move |shard, reply| {
                let shard = shard.clone();
                spawn(async move { reply.send(answer_in_time(&shard, id, question).await) }).detach();
            });
            return answer.await.ok_or(ErrorCode::NotLeaderOrFollower)?;
        }
        let broker = &image.brokers[&leader];
        let key = LinkKey { leader, run: broker.epoch, shard: owner };
        let open = || {
            let line = Rc::<Line>::default();
            spawn(line.clone().run(self.clone(), key, broker.peer_address.clone())).detach();
            line
        };
        let line = self.lines.borrow_mut().entry(key).or_insert_with(open).clone();
        let (number, (answer, answered)) = (self.next_serial(), oneshot::channel());
        line.waiting.borrow_mut().insert(number, answer);
        line.unsent.push((number, id, question));
        let answer = timeout(PATIENCE * 2, answered).await;
        if answer.is_none() {
            line.is_dead.set(true);
            line.died.notify();
        }
        answer.and_then(Result::ok).ok_or(ErrorCode::NetworkException)?
    }
}

async fn answer_in_time(shard: &Rc<Shard>, id: PartitionId, question: Question) -> Outcome {
    timeout(PATIENCE, shard.answer_question(id, question)).await.ok_or(ErrorCode::RequestTimedOut)?
}

/// Sends all that is queued as one frame, until nothing has come for `idle_limit`.
async fn send_all(socket: &Socket, queue: &Queue<impl Serialize>, idle_limit: Duration) -> io::Result<()> {
    while let Some(first) = timeout(idle_limit, queue.pop()).await {
        let messages: Vec<_> = [first].into_iter().chain(std::iter::from_fn(|| queue.try_pop())).collect();
        socket.send(peer::encode(&messages).finish()).await?;
    }
    Ok(())
}

impl Line {
    async fn run(self: Rc<Self>, shard: Rc<Shard>, key: LinkKey, address: Address) {
        let talk = async {
            let socket = peer::connect(&address, Destination::Shard(key.shard), &shard.config.security.trust).await?;
            socket.send(peer::encode(&Hello { cluster: shard.cluster, purpose: Purpose::Questions }).finish()).await?;
            race(send_all(&socket, &self.unsent, IDLE_LIMIT), self.receive(&socket, super::frame_reader(&shard))).await
        };
        let give_up = async {
            self.died.wait_until(|| self.is_dead.get()).await;
            Err(io::ErrorKind::TimedOut.into())
        };
        if let Err::<(), io::Error>(error) = race(talk, give_up).await {
            tracing::debug!("the line to broker {} ended: {error}", key.leader);
        }
        shard.lines.borrow_mut().remove(&key);
        self.waiting.take();
    }

    async fn receive(&self, socket: &Socket, mut frames: FrameReader) -> io::Result<()> {
        loop {
            for (number, outcome) in peer::decode::<Vec<(u64, Outcome)>>(&mut frames.next(socket).await?.bytes)? {
                let _caller_left = self.waiting.borrow_mut().remove(&number).map(|caller| caller.send(outcome));
            }
        }
    }
}

pub async fn serve(shard: &Rc<Shard>, socket: &Socket, mut frames: FrameReader) -> io::Result<()> {
    let answers = Rc::<Queue<(u64, Outcome)>>::default();
    let receive = async {
        loop {
            for (number, id, question) in peer::decode::<Vec<_>>(&mut frames.next(socket).await?.bytes)? {
                let (shard, answers) = (shard.clone(), answers.clone());
                spawn(async move { answers.push((number, answer_in_time(&shard, id, question).await)) }).detach();
            }
        }
    };
    race(receive, send_all(socket, &answers, IDLE_LIMIT * 2)).await
}
