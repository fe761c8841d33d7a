//! A client's connection. Requests are read while earlier ones wait, and answered in order.
//!
//! A produce request is dispatched as soon as it is read. Any other runs when its turn to be answered comes, so it
//! sees what earlier ones did, and a connection never holds more than one large answer.

mod patience;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::poll_immediate;
use kafka_protocol::messages::ApiKey;
use ringwake_runtime::net::Socket;
use ringwake_runtime::sync::{Budget, Charge, Queue, race};
use ringwake_runtime::{now, spawn};
use ringwake_wire::codec::Envelope;
use ringwake_wire::frame::{Backing, Frame, FrameReader};

use crate::api::{self, Context, PendingAnswer};
use crate::login;
use crate::shard::{Reply, Shard};
pub use patience::PATIENCE;

/// How much one connection may have read and not answered.
const WINDOW_BYTES: usize = 8 << 20;
/// What a produce request counts for at least, and what any other counts for, in the window.
const LEAST_PRODUCE_BYTES: usize = 2 << 10;
const OTHER_REQUEST_BYTES: usize = WINDOW_BYTES / 4;
/// A request this small is read even when memory is spent, if its connection has no other.
const SMALL_REQUEST_BYTES: usize = 4 << 10;
/// One this small runs even when there is no memory for decoded requests.
const TINY_REQUEST_BYTES: usize = 256;
const ANSWERS_PER_SEND: usize = 256;

struct Admitted {
    answer: PendingAnswer,
    api: ApiKey,
    read_at: Instant,
    _charges: [Option<Charge>; 3],
    _decoded: Rc<RefCell<Charge>>,
}

struct Connection {
    context: Context,
    socket: Socket,
    window: Rc<Budget>,
    answers: Queue<Admitted>,
    /// The largest request that it has sent whole.
    largest: Cell<usize>,
}

/// `closed` is dropped when the connection ends.
pub fn start(shard: &Rc<Shard>, socket: Socket, listener: Arc<str>, closed: Reply<()>) {
    let context = Context::new(shard, listener, socket.peer_host().unwrap_or_default());
    let serve = async move {
        let (shard, host) = (context.shard.clone(), context.caller.host.clone());
        shard.tallies.borrow_mut().connections += 1;
        if let Err(error) = serve(context, socket).await
            && matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::PermissionDenied)
        {
            shard.warnings.warn(format_args!("closed a connection from {host}: {error}"));
        }
        shard.tallies.borrow_mut().connections -= 1;
        drop(closed);
    };
    spawn(serve).detach();
}

async fn serve(mut context: Context, socket: Socket) -> io::Result<()> {
    let shard = &context.shard;
    let (chunks, copied) = (shard.budgets.receive_chunks.clone(), shard.metrics.copied_bytes.clone());
    let mut frames =
        FrameReader::new(shard.config.max_request_bytes, chunks, copied).with_claims(shard.budgets.claims.clone());
    let (socket, user) = Box::pin(login::admit(&context, socket, &mut frames)).await?;
    context.caller.principal = format!("User:{}", user.as_deref().unwrap_or("ANONYMOUS")).into();
    let connection = Connection {
        context,
        socket,
        window: Budget::new(WINDOW_BYTES),
        answers: Queue::default(),
        largest: Cell::new(0),
    };
    race(connection.read_requests(frames), connection.write_answers()).await
}

impl Connection {
    async fn read_requests(&self, mut frames: FrameReader) -> io::Result<()> {
        let shard = &self.context.shard;
        let reading = async {
            loop {
                self.window.wait_for_room().await;
                self.context.sit_out_pause().await;
                let (frame, memory, overdraft) = self.next_frame(&mut frames).await?;
                let (size, envelope) = (frame.bytes.len(), Envelope::open(frame.bytes)?);
                let least = if envelope.api == ApiKey::Produce { LEAST_PRODUCE_BYTES } else { OTHER_REQUEST_BYTES };
                let charges = [Some(self.window.charge(size.max(least))), Some(memory), overdraft];
                let (api, read_at) = (envelope.api, now());
                shard.tallies.borrow_mut().received_bytes += size as u64;
                self.largest.update(|largest| largest.max(size));
                let (answer, _decoded) = self.dispatch(envelope, size, frame.backing).await?;
                self.answers.push(Admitted { answer, api, read_at, _charges: charges, _decoded });
            }
        };
        let ended: io::Result<()> = reading.await;
        // What was read still takes memory until it is done with, and a client may close its side and still listen.
        self.context.client.is_closing.set(true);
        self.window.wait_until_unused().await;
        ended
    }

    /// Gives the answer, and the charge for what the request grows to once it is decoded.
    async fn dispatch(
        &self,
        envelope: Envelope,
        size: usize,
        backing: Backing,
    ) -> io::Result<(PendingAnswer, Rc<RefCell<Charge>>)> {
        let (shard, is_produce) = (&self.context.shard, envelope.api == ApiKey::Produce);
        // A produce request holds its charge behind earlier ones, which therefore must not wait for the same budget.
        let budget = if is_produce { &shard.budgets.requests } else { &shard.budgets.decoded }.clone();
        let cost = Rc::new(RefCell::new(budget.charge(0)));
        let envelope = envelope.metered(shard.config.memory.max_request_fields(), cost.clone());
        let mut answer = api::dispatch(&self.context, envelope, backing).await?;
        if !is_produce && size > TINY_REQUEST_BYTES {
            answer = async move { budget.wait_for_room().then(|()| answer).await }.boxed_local();
        }
        Ok((answer, cost))
    }

    /// Memory is charged as bytes arrive, so that claiming a length costs nothing.
    async fn next_frame(&self, frames: &mut FrameReader) -> io::Result<(Frame, Charge, Option<Charge>)> {
        let budgets = &self.context.shard.budgets;
        let (mut memory, mut overdraft, mut waited) = (budgets.requests.charge(0), None, Duration::ZERO);
        loop {
            let (needed, held) = (frames.needed()?, frames.buffered());
            let is_large = needed > SMALL_REQUEST_BYTES;
            memory.set(if is_large { held.min(needed) } else { 0 });
            // A large frame waits even when it is whole, since decoding may make it many times larger.
            if budgets.requests.available() == 0 && overdraft.is_none() && (is_large || held < needed) {
                let room = async {
                    budgets.requests.wait_for_room().await;
                    None
                };
                let exception = async {
                    self.window.wait_until_unused().await;
                    if is_large { Some(budgets.overdraft.acquire(1).await) } else { None }
                };
                overdraft = race(room, exception).await;
            }
            if let Some(frame) = frames.take()? {
                memory.set(frame.bytes.len());
                return Ok((frame, memory, overdraft));
            }
            let began = now();
            let (shard, filling) = (&self.context.shard, frames.fill(&self.socket));
            let given_up = async {
                Err(match is_large {
                    true => patience::stalled(shard, waited, self.largest.get() <= SMALL_REQUEST_BYTES).await,
                    false => patience::idle(shard, self.largest.get() == 0).await,
                })
            };
            race(filling, given_up).await?;
            waited += if is_large { now() - began } else { Duration::ZERO };
        }
    }

    async fn write_answers(&self) -> io::Result<()> {
        let mut next = None;
        loop {
            let mut first = match next.take() {
                Some(admitted) => admitted,
                None => self.answers.pop().await,
            };
            let mut answer = (&mut first.answer).await?;
            let mut answered = vec![first];
            // Produce answers that are ready go out together.
            while answer.memory.is_none()
                && answered.len() < ANSWERS_PER_SEND
                && let Some(mut admitted) = self.answers.try_pop()
            {
                let Some(ready) = poll_immediate(&mut admitted.answer).await else {
                    next = Some(admitted);
                    break;
                };
                let ready = ready?;
                answer.parts.extend(ready.parts);
                answer.memory = ready.memory;
                answered.push(admitted);
            }
            self.count(&answered, &answer.parts);
            self.send(answer.parts).await?;
        }
    }

    fn count(&self, answered: &[Admitted], parts: &[Bytes]) {
        let (tallies, now) = (&mut *self.context.shard.tallies.borrow_mut(), now());
        tallies.sent_bytes += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        for Admitted { api, read_at, .. } in answered {
            tallies.request_times.entry(*api as i16).or_default().record(now - *read_at);
        }
    }

    async fn send(&self, mut parts: Vec<Bytes>) -> io::Result<()> {
        let began = now();
        while !parts.is_empty() {
            let given_up = patience::stalled(&self.context.shard, now() - began, false).map(Err);
            parts = race(self.socket.send_some(parts), given_up).await?;
        }
        Ok(())
    }
}
