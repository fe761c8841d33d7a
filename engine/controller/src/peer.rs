//! Connections between nodes. Each starts with a preamble that names the thread it is for. Both sides then prove
//! themselves, and send frames that hold a checksummed message and, after it, any record batches.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::timeout;
use ringwake_wire::codec::malformed;
use ringwake_wire::frame::FrameReader;
use ringwake_wire::gather::Gather;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Trust;

pub const MAX_FRAME_BYTES: usize = 256 << 20;
/// Its last character is the version of the protocol between nodes.
const MAGIC: &[u8; 4] = b"RWp1";
const PREAMBLE_BYTES: usize = 9;
const CONTROL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Control,
    Shard(usize),
}

pub async fn connect(address: &Address, destination: Destination, trust: &Trust) -> io::Result<Socket> {
    let socket = Socket::connect(address).await?;
    let thread = match destination {
        Destination::Control => CONTROL,
        Destination::Shard(index) => index as u32,
    };
    socket.send(vec![[&MAGIC[..], &thread.to_be_bytes(), &[trust.means()]].concat().into()]).await?;
    trust.open(socket, &address.host).await
}

/// Reads not a byte past the other node's proof, so that the socket can go to another thread.
pub async fn accept(socket: Socket, trust: &Trust) -> io::Result<(Socket, Destination)> {
    let preamble = socket.receive_exactly::<PREAMBLE_BYTES>().await?;
    let mut fields = preamble
        .strip_prefix(MAGIC)
        .ok_or_else(|| malformed("not a Ringwake node; clients must use a client listener"))?;
    let destination = match fields.get_u32() {
        CONTROL => Destination::Control,
        index => Destination::Shard(index as usize),
    };
    Ok((trust.admit(socket, fields.get_u8()).await?, destination))
}

/// Starts a frame with `message`.
pub fn encode(message: &impl Serialize) -> Gather {
    let (mut frame, encoded) = (Gather::default(), postcard::to_stdvec(message).expect("messages serialise"));
    frame.fields().put_u32(encoded.len() as u32);
    frame.fields().put_u32(crc32c::crc32c(&encoded));
    frame.fields().put_slice(&encoded);
    frame
}

/// Takes the message off the front of a frame.
pub fn decode<T: DeserializeOwned>(frame: &mut Bytes) -> io::Result<T> {
    let (length, checksum) = (frame.try_get_u32()? as usize, frame.try_get_u32()?);
    let encoded = frame.split_to(length.min(frame.len()));
    if crc32c::crc32c(&encoded) != checksum {
        return Err(malformed("a message between nodes arrived damaged"));
    }
    postcard::from_bytes(&encoded).map_err(malformed)
}

/// Asks one question at a time, and connects again after a failure or a cancellation.
pub struct Channel {
    pub address: Address,
    trust: Arc<Trust>,
    open: Option<(Socket, FrameReader)>,
}

impl Channel {
    pub fn new(address: Address, trust: &Arc<Trust>) -> Self {
        Self { address, trust: trust.clone(), open: None }
    }

    pub async fn call<A: DeserializeOwned>(&mut self, limit: Duration, question: &impl Serialize) -> io::Result<A> {
        let exchange = async {
            let (socket, mut frames) = match self.open.take() {
                Some(open) => open,
                None => (
                    connect(&self.address, Destination::Control, &self.trust).await?,
                    FrameReader::unbudgeted(MAX_FRAME_BYTES),
                ),
            };
            socket.send(encode(question).finish()).await?;
            let answer = decode(&mut frames.next(&socket).await?.bytes)?;
            self.open = Some((socket, frames));
            Ok(answer)
        };
        timeout(limit, exchange).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()))
    }
}
