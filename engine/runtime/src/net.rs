//! TCP, with or without TLS.

use std::fmt;
use std::io;
use std::str::FromStr;

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::platform;
use crate::tls::{Session, Tls};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port }
    }
}

impl FromStr for Address {
    type Err = String;

    /// Reads `host:port`, `[v6]:port` or `:port`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = text.trim().rsplit_once(':').ok_or_else(|| format!("{text:?} is not HOST:PORT"))?;
        match port.parse() {
            Ok(port @ 1..) => Ok(Self::new(host.trim_start_matches('[').trim_end_matches(']'), port)),
            _ => Err(format!("{port:?} in {text:?} is not a port from 1 to 65535")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// A bound port. Connections to it are refused until [`Listener::listen`].
pub struct Listener(Box<dyn platform::Listener>);

impl Listener {
    pub async fn bind(address: &Address) -> io::Result<Self> {
        platform::current().bind(address.clone()).await.map(Self)
    }

    pub fn listen(&self) -> io::Result<()> {
        self.0.listen()
    }

    pub async fn accept(&self) -> io::Result<Socket> {
        self.0.accept().await.map(Socket::plain)
    }
}

/// A connection. It may move to another thread. Cancelling a receive or a send loses its bytes, so after that the
/// connection is good only for closing.
pub struct Socket {
    raw: Box<dyn platform::Socket>,
    session: Option<Box<Session>>,
}

/// Takes `count` bytes off the front.
pub(crate) fn advance(parts: &mut Vec<Bytes>, mut count: usize) {
    parts.retain_mut(|part| {
        let taken = count.min(part.len());
        part.advance(taken);
        count -= taken;
        !part.is_empty()
    });
}

impl Socket {
    fn plain(raw: Box<dyn platform::Socket>) -> Self {
        Self { raw, session: None }
    }

    pub async fn connect(address: &Address) -> io::Result<Self> {
        platform::current().connect(address.clone()).await.map(Self::plain)
    }

    /// Runs the server's side of a TLS handshake. A refusal by either side is `PermissionDenied`.
    pub async fn accept_tls(self, tls: &Tls) -> io::Result<Self> {
        Ok(Self { session: Some(Session::open(tls.accept()?, &*self.raw).await?.into()), ..self })
    }

    /// The same for the client's side, with the host that the certificate must name.
    pub async fn connect_tls(self, tls: &Tls, host: &str) -> io::Result<Self> {
        Ok(Self { session: Some(Session::open(tls.connect(host)?, &*self.raw).await?.into()), ..self })
    }

    pub fn peer_host(&self) -> io::Result<String> {
        self.raw.peer_host()
    }

    /// The subject of the other side's certificate, if it showed one.
    pub fn peer_subject(&self) -> Option<String> {
        self.session.as_ref()?.peer_subject()
    }

    /// Bytes that only the two ends of this very TLS session know. They are zeros without TLS.
    pub fn binding(&self) -> io::Result<[u8; 32]> {
        self.session.as_ref().map_or(Ok([0; 32]), |session| session.binding())
    }

    /// Appends between one and `limit` bytes to `buffer`, which must have room. The end of the stream is an error.
    pub async fn receive(&self, buffer: BytesMut, limit: usize) -> io::Result<BytesMut> {
        assert!(limit > 0 && limit <= buffer.capacity() - buffer.len());
        match &self.session {
            None => self.raw.receive(buffer, limit).await,
            Some(session) => session.receive(&*self.raw, buffer, limit).await,
        }
    }

    /// Reads so many bytes and not one more.
    pub async fn receive_exactly<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut received = BytesMut::with_capacity(N);
        while let missing @ 1.. = N - received.len() {
            received = self.receive(received, missing).await?;
        }
        Ok(*received.first_chunk().expect("it is that long"))
    }

    /// Sends the start of `parts` and returns what is left.
    pub async fn send_some(&self, parts: Vec<Bytes>) -> io::Result<Vec<Bytes>> {
        let (mut parts, sent) = match &self.session {
            None => self.raw.send(parts).await?,
            Some(session) => session.send(&*self.raw, &parts).await.map(|sent| (parts, sent))?,
        };
        advance(&mut parts, sent);
        Ok(parts)
    }

    pub async fn send(&self, mut parts: Vec<Bytes>) -> io::Result<()> {
        while !parts.is_empty() {
            parts = self.send_some(parts).await?;
        }
        Ok(())
    }
}
