//! TCP.

use std::fmt;
use std::io;
use std::str::FromStr;

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::platform;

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
        self.0.accept().await.map(Socket)
    }
}

/// A connection. It may move to another thread. Cancelling a receive or a send loses its bytes, so after that the
/// connection is good only for closing.
pub struct Socket(Box<dyn platform::Socket>);

impl Socket {
    pub async fn connect(address: &Address) -> io::Result<Self> {
        platform::current().connect(address.clone()).await.map(Self)
    }

    pub fn peer_host(&self) -> io::Result<String> {
        self.0.peer_host()
    }

    /// Appends between one and `limit` bytes to `buffer`, which must have room. The end of the stream is an error.
    pub fn receive(&self, buffer: BytesMut, limit: usize) -> impl Future<Output = io::Result<BytesMut>> + use<> {
        assert!(limit > 0 && limit <= buffer.capacity() - buffer.len());
        self.0.receive(buffer, limit)
    }

    /// Sends the start of `parts` and returns what is left.
    pub async fn send_some(&self, parts: Vec<Bytes>) -> io::Result<Vec<Bytes>> {
        let (mut parts, mut sent) = self.0.send(parts).await?;
        parts.retain_mut(|part| {
            let taken = sent.min(part.len());
            part.advance(taken);
            sent -= taken;
            !part.is_empty()
        });
        Ok(parts)
    }

    pub async fn send(&self, mut parts: Vec<Bytes>) -> io::Result<()> {
        while !parts.is_empty() {
            parts = self.send_some(parts).await?;
        }
        Ok(())
    }
}
