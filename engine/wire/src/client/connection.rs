//! One connection to a broker, with any number of requests in flight.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, SaslAuthenticateRequest, SaslHandshakeRequest};
use kafka_protocol::protocol::Request;
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::sync::{Event, race};
use ringwake_runtime::tls::Tls;
use ringwake_runtime::{Task, random_u128, spawn, timeout};

use crate::codec::{decode_response, encode_request, text};
use crate::frame::FrameReader;
use crate::sasl::{Client, Login};

const MAX_RESPONSE_BYTES: usize = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Later versions of these name topics by id, or ask about several groups.
const LAST_VERSIONS_WITH_NAMES: [(ApiKey, i16); 5] = [
    (ApiKey::Produce, 12),
    (ApiKey::Fetch, 12),
    (ApiKey::OffsetCommit, 9),
    (ApiKey::OffsetFetch, 7),
    (ApiKey::TxnOffsetCommit, 5),
];

#[derive(Clone, Debug, Default)]
pub struct Security {
    pub tls: Option<Arc<Tls>>,
    pub login: Option<Login>,
}

#[derive(Default)]
struct Shared {
    unsent: RefCell<Vec<Bytes>>,
    sending: Cell<bool>,
    unanswered: RefCell<VecDeque<oneshot::Sender<Bytes>>>,
    failure: RefCell<Option<String>>,
    was_refused: Cell<bool>,
    changed: Event,
}

pub struct Connection {
    shared: Rc<Shared>,
    max_versions: BTreeMap<i16, i16>,
    next_id: Cell<i32>,
    _driver: Task,
}

impl Connection {
    pub async fn open(address: &Address) -> io::Result<Self> {
        Self::open_with(address, &Security::default()).await
    }

    /// A refusal of either side's certificate or password is `PermissionDenied`.
    pub async fn open_with(address: &Address, security: &Security) -> io::Result<Self> {
        let opening = async {
            let (mut socket, shared) = (Socket::connect(address).await?, Rc::<Shared>::default());
            if let Some(tls) = &security.tls {
                socket = socket.connect_tls(tls, &address.host).await?;
            }
            let driver = spawn(drive(socket, shared.clone(), address.clone()));
            let mut connection = Self { shared, max_versions: BTreeMap::new(), next_id: Cell::new(0), _driver: driver };
            let served = connection.call_at(0, &ApiVersionsRequest::default()).await?;
            connection.max_versions = served.api_keys.iter().map(|api| (api.api_key, api.max_version)).collect();
            if let Some(login) = &security.login {
                connection.log_in(login).await?;
            }
            Ok(connection)
        };
        let opened = timeout(CONNECT_TIMEOUT, opening).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        opened.map_err(|error: io::Error| io::Error::new(error.kind(), format!("cannot reach {address}: {error}")))
    }

    async fn log_in(&self, login: &Login) -> io::Result<()> {
        let refuse = |cause: &str| {
            io::Error::new(io::ErrorKind::PermissionDenied, format!("{} cannot log in: {cause}", login.user))
        };
        let offer =
            self.call(&SaslHandshakeRequest::default().with_mechanism(text(login.mechanism.to_string()))).await?;
        if offer.error_code != 0 {
            return Err(refuse(&format!("the listener's SASL mechanisms are {:?}", offer.mechanisms)));
        }
        let (mut client, first) = Client::new(login, format!("{:032x}", random_u128()));
        let mut next = Some(first);
        while let Some(message) = next {
            let answer = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into())).await?;
            if answer.error_code != 0 {
                return Err(refuse(&answer.error_message.unwrap_or_default()));
            }
            next = client.take(&answer.auth_bytes).map_err(refuse)?;
        }
        Ok(())
    }

    /// The newest version that both sides know.
    pub fn version<R: Request>(&self) -> i16 {
        let by_name = LAST_VERSIONS_WITH_NAMES.iter().find(|(key, _)| *key as i16 == R::KEY);
        let ours = by_name.map_or(R::VERSIONS.max, |(_, version)| *version);
        self.max_versions.get(&R::KEY).map_or(R::VERSIONS.min, |theirs| ours.min(*theirs))
    }

    /// Queues the request at once, so requests go out in the order of these calls.
    pub fn call<R: Request>(&self, request: &R) -> impl Future<Output = io::Result<R::Response>> + use<R> {
        self.call_at(self.version::<R>(), request)
    }

    pub fn call_at<R: Request>(
        &self,
        version: i16,
        request: &R,
    ) -> impl Future<Output = io::Result<R::Response>> + use<R> {
        let (answer, answered) = oneshot::channel();
        let id = self.queue(version, request).inspect(|_| self.shared.unanswered.borrow_mut().push_back(answer));
        let shared = self.shared.clone();
        async move {
            let id = id?;
            decode_response::<R>(answered.await.map_err(|_| shared.error())?, id, version)
        }
    }

    /// Queues a request that gets no answer.
    pub fn send<R: Request>(&self, request: &R) -> io::Result<()> {
        self.queue(self.version::<R>(), request).map(drop)
    }

    /// Waits until the kernel has taken everything that was queued.
    pub async fn drained(&self) -> io::Result<()> {
        self.shared.changed.wait_until(|| !self.shared.sending.get() || self.is_broken()).await;
        if self.is_broken() { Err(self.shared.error()) } else { Ok(()) }
    }

    pub fn is_broken(&self) -> bool {
        self.shared.failure.borrow().is_some()
    }

    /// Fails every request in flight, and all later ones.
    pub fn abandon(&self, reason: &str) {
        self.shared.fail(reason.into());
    }

    fn queue<R: Request>(&self, version: i16, request: &R) -> io::Result<i32> {
        if self.is_broken() {
            return Err(self.shared.error());
        }
        let id = self.next_id.replace(self.next_id.get().wrapping_add(1));
        self.shared.unsent.borrow_mut().extend(encode_request(id, version, request)?);
        self.shared.sending.set(true);
        self.shared.changed.notify();
        Ok(id)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.abandon("the connection was dropped");
    }
}

impl Shared {
    fn fail(&self, reason: String) {
        self.failure.borrow_mut().get_or_insert(reason);
        self.unanswered.take();
        self.changed.notify();
    }

    fn error(&self) -> io::Error {
        let kind =
            if self.was_refused.get() { io::ErrorKind::PermissionDenied } else { io::ErrorKind::ConnectionAborted };
        io::Error::new(kind, self.failure.borrow().clone().unwrap_or_default())
    }
}

async fn drive(socket: Socket, shared: Rc<Shared>, address: Address) {
    let write = async {
        loop {
            shared.changed.wait_until(|| shared.sending.get() || shared.failure.borrow().is_some()).await;
            if shared.failure.borrow().is_some() {
                return Ok(());
            }
            socket.send(shared.unsent.take()).await?;
            shared.sending.set(!shared.unsent.borrow().is_empty());
            shared.changed.notify();
        }
    };
    let read = async {
        let mut frames = FrameReader::unbudgeted(MAX_RESPONSE_BYTES);
        loop {
            let frame = frames.next(&socket).await?;
            let caller = shared.unanswered.borrow_mut().pop_front();
            let _caller_left = caller.ok_or_else(|| io::Error::other("an answer came unasked"))?.send(frame.bytes);
        }
    };
    if let Err::<(), io::Error>(error) = race(write, read).await {
        shared.was_refused.set(error.kind() == io::ErrorKind::PermissionDenied);
        shared.fail(format!("lost the connection to {address}: {error}"));
    }
}
