//! The listener for `/metrics`, `/health` and `/ready`. It answers one request on each connection.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::future::join_all;
use ringwake_controller::Voter;
use ringwake_runtime::mesh::Mesh;
use ringwake_runtime::net::{Listener, Socket};
use ringwake_runtime::sync::Budget;
use ringwake_runtime::{fs, now, spawn, timeout};

use super::census;
use super::exposition::Page;
use crate::membership::Membership;
use crate::shard::Shard;
use crate::{Config, listeners};

const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// A shard that takes this long to answer is stuck.
const SHARD_TIMEOUT: Duration = Duration::from_secs(5);
/// However often it is asked for, the page is made again only after this long.
const FRESH_FOR: Duration = Duration::from_millis(250);
const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

pub struct Subject {
    pub config: Arc<Config>,
    pub voter: Option<Rc<Voter>>,
    pub shards: Rc<Mesh<Shard>>,
    /// There while the broker serves clients.
    pub membership: RefCell<Option<Rc<Membership>>>,
}

pub struct Monitor {
    subject: Rc<Subject>,
    turn: Rc<Budget>,
    last_page: RefCell<Option<(Instant, Bytes)>>,
}

impl Monitor {
    pub async fn serve(listener: Listener, subject: Rc<Subject>) {
        let (monitor, slots) =
            (Rc::new(Self { subject, turn: Budget::new(1), last_page: None.into() }), Budget::new(MAX_CONNECTIONS));
        loop {
            let (slot, socket, monitor) = (slots.acquire(1).await, listeners::accept(&listener).await, monitor.clone());
            let exchange = async move {
                timeout(ANSWER_TIMEOUT, monitor.exchange(&socket)).await;
                drop(slot);
            };
            spawn(exchange).detach();
        }
    }

    async fn exchange(&self, socket: &Socket) -> io::Result<()> {
        let request = timeout(REQUEST_TIMEOUT, read_request(socket)).await.ok_or(io::ErrorKind::TimedOut)??;
        let (method, target) = request.as_ref().map_or(("", ""), |(method, target)| (method, target));
        let verdict = |fault: Option<&'static str>| {
            fault.map_or((OK, "ok\n".into()), |fault| (UNAVAILABLE, format!("{fault}\n").into()))
        };
        let (status, body): (_, Bytes) = match (method, target.split('?').next().unwrap_or_default()) {
            ("", _) => ("400 Bad Request", "this is not HTTP, or is too long\n".into()),
            ("GET" | "HEAD", "/metrics") => (OK, self.page().await),
            ("GET" | "HEAD", "/health") => verdict(self.illness().await),
            ("GET" | "HEAD", "/ready") => verdict(self.unreadiness()),
            ("GET" | "HEAD", _) => ("404 Not Found", "there are /metrics, /health and /ready\n".into()),
            _ => ("405 Method Not Allowed", "use GET\n".into()),
        };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {}; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            prometheus::TEXT_FORMAT,
            body.len()
        );
        socket.send([head.into()].into_iter().chain((method != "HEAD").then_some(body)).collect()).await
    }

    /// Only what a restart could mend counts.
    async fn illness(&self) -> Option<&'static str> {
        let Subject { config, shards, membership, .. } = &*self.subject;
        membership.borrow().as_ref()?;
        let answers = join_all((0..config.shards.len()).map(|index| shards.call(index, |_, reply| reply.send(()))));
        timeout(SHARD_TIMEOUT, answers).await.is_none().then_some("a shard does not answer")
    }

    fn unreadiness(&self) -> Option<&'static str> {
        let Subject { config, voter, membership, .. } = &*self.subject;
        match (&*membership.borrow(), voter) {
            (_, Some(voter)) if !config.network.is_broker => {
                (!voter.is_in_quorum()).then_some("not part of a quorum that has a leader")
            }
            (Some(membership), _) => {
                (!membership.is_in_service()).then_some("fenced, stopping, or waiting for its disk")
            }
            (None, _) => Some("starting, or waiting for a controller"),
        }
    }

    async fn page(&self) -> Bytes {
        let _turn = self.turn.acquire(1).await;
        if let Some((_, page)) = self.last_page.borrow().as_ref().filter(|(made_at, _)| now() < *made_at + FRESH_FOR) {
            return page.clone();
        }
        let (Subject { config, voter, shards, membership }, mut page) = (&*self.subject, Page::default());
        page.gauge("ready", "1 while /ready says ok.", self.unreadiness().is_none());
        page.gauge(
            "active_controller",
            "1 on the active controller.",
            voter.as_ref().is_some_and(|voter| voter.is_active()),
        );
        if let Ok(space) = fs::space(&config.data_directory).await {
            page.add_space(space);
        }
        if membership.borrow().is_some() {
            page.add_broker(config.node, &census::take(shards, config.shards.len()).await);
        }
        self.last_page.borrow_mut().insert((now(), page.text().into())).1.clone()
    }
}

/// The method and the target, unless the request is malformed or too long.
async fn read_request(socket: &Socket) -> io::Result<Option<(String, String)>> {
    let mut received = BytesMut::with_capacity(MAX_REQUEST_BYTES);
    while let room @ 1.. = MAX_REQUEST_BYTES - received.len() {
        received = socket.receive(received, room).await?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&received) {
            Ok(httparse::Status::Partial) => {}
            Ok(_) => return Ok(request.method.map(String::from).zip(request.path.map(String::from))),
            Err(_) => break,
        }
    }
    Ok(None)
}
