//! Connections between nodes. Each starts with a preamble that names the thread it is for; then both sides send
//! frames that hold a checksummed message and, after it, any record batches.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::timeout;
use ringwake_wire::codec::malformed;
use ringwake_wire::frame::FrameReader;
use ringwake_wire::gather::Gather;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const MAX_FRAME_BYTES: usize = 256 << 20;
/// Its last character is the version of the protocol between nodes.
const MAGIC: &[u8; 4] = b"RWp1";
const PREAMBLE_BYTES: usize = 8;
const CONTROL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Control,
    Shard(usize),
}

pub async fn connect(address: &Address, destination: Destination) -> io::Result<Socket> {
    let socket = Socket::connect(address).await?;
    let thread = match destination {
        Destination::Control => CONTROL,
        Destination::Shard(index) => index as u32,
    };
    socket.send(vec![[*MAGIC, thread.to_be_bytes()].concat().into()]).await?;
    Ok(socket)
}

/// Reads the preamble and not a byte more, so that the socket can go to another thread.
pub async fn read_destination(socket: &Socket) -> io::Result<Destination> {
    let mut preamble = BytesMut::with_capacity(PREAMBLE_BYTES);
    while let missing @ 1.. = PREAMBLE_BYTES - preamble.len() {
        preamble = socket.receive(preamble, missing).await?;
    }
    match preamble.strip_prefix(MAGIC).map(|mut thread| thread.get_u32()) {
        Some(CONTROL) => Ok(Destination::Control),
        Some(index) => Ok(Destination::Shard(index as usize)),
        None => Err(malformed("not a Ringwake node; clients must use a client listener")),
    }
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
    open: Option<(Socket, FrameReader)>,
}

impl Channel {
    pub fn new(address: Address) -> Self {
        Self { address, open: None }
    }

    pub async fn call<A: DeserializeOwned>(&mut self, limit: Duration, question: &impl Serialize) -> io::Result<A> {
        let exchange = async {
            let (socket, mut frames) = match self.open.take() {
                Some(open) => open,
                None => (connect(&self.address, Destination::Control).await?, FrameReader::unbudgeted(MAX_FRAME_BYTES)),
            };
            socket.send(encode(question).finish()).await?;
            let answer = decode(&mut frames.next(&socket).await?.bytes)?;
            self.open = Some((socket, frames));
            Ok(answer)
        };
        timeout(limit, exchange).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()))
    }
}
