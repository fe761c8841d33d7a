//! Cuts a socket's bytes into length-prefixed frames, as slices of the buffers that the kernel filled.
//!
//! Small frames share a chunk, so one receive brings many. A large frame gets a buffer of its own, and chunks shrink
//! while large frames come, so that little of the next one lands in a chunk and has to be moved.

use std::io;
use std::rc::Rc;

use bytes::{Buf, Bytes, BytesMut};
use ringwake_runtime::buffer::{self, Counter};
use ringwake_runtime::net::Socket;
use ringwake_runtime::sync::{Budget, Charge};

const PREFIX: usize = 4;
const MIN_CHUNK: usize = 1 << 10;
const MAX_CHUNK: usize = 256 << 10;
const LARGE_FRAME: usize = 64 << 10;
/// A claimed length is believed up to this size, while there is room for claims. Beyond it the buffer grows with
/// what has really arrived.
const BELIEVED: usize = 2 << 20;

/// The buffer that a slice keeps alive, however small the slice is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backing {
    pub address: usize,
    pub size: usize,
}

impl Backing {
    pub fn of(whole_buffer: &[u8]) -> Self {
        Self { address: whole_buffer.as_ptr().addr(), size: whole_buffer.len() }
    }
}

/// A frame without its length.
#[derive(Debug)]
pub struct Frame {
    pub bytes: Bytes,
    pub backing: Backing,
}

pub struct FrameReader {
    buffer: BytesMut,
    backing: Backing,
    chunk_size: usize,
    max_frame: usize,
    chunks: Rc<Budget>,
    chunk_charge: Charge,
    claims: Rc<Budget>,
    claim: Option<Charge>,
    copied: Counter,
}

impl FrameReader {
    /// Chunks grow only while `chunks` has room.
    pub fn new(max_frame: usize, chunks: Rc<Budget>, copied: Counter) -> Self {
        let (buffer, backing, chunk_charge) = (BytesMut::new(), Backing::default(), chunks.charge(0));
        let claims = Budget::new(usize::MAX);
        Self { buffer, backing, chunk_size: MIN_CHUNK, max_frame, chunks, chunk_charge, claims, claim: None, copied }
    }

    /// Sets room aside for a frame that has not arrived only while `claims` has any.
    pub fn with_claims(self, claims: Rc<Budget>) -> Self {
        Self { claims, ..self }
    }

    /// For connections that are few in number.
    pub fn unbudgeted(max_frame: usize) -> Self {
        Self::new(max_frame, Budget::new(usize::MAX), Counter::default())
    }

    pub fn set_max_frame(&mut self, max_frame: usize) {
        self.max_frame = max_frame;
    }

    /// The bytes received and not yet taken as frames.
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// The size of the frame at the front with its prefix, or of the prefix alone until that has arrived.
    pub fn needed(&self) -> io::Result<usize> {
        let Some(prefix) = self.buffer.first_chunk() else { return Ok(PREFIX) };
        let claimed = i32::from_be_bytes(*prefix);
        match usize::try_from(claimed) {
            Ok(length) if length <= self.max_frame => Ok(PREFIX + length),
            // The start of a TLS alert or handshake.
            _ if matches!(prefix, [0x15 | 0x16, 3, ..]) => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "the other end speaks TLS, and this one does not"))
            }
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("a frame claims {claimed} bytes, and the limit is {}", self.max_frame),
            )),
        }
    }

    /// The next frame, if all of it has arrived.
    pub fn take(&mut self) -> io::Result<Option<Frame>> {
        let needed = self.needed()?;
        if self.buffer.len() < needed {
            return Ok(None);
        }
        if needed >= LARGE_FRAME {
            self.chunk_size = (self.chunk_size / 8).max(MIN_CHUNK);
        }
        self.buffer.advance(PREFIX);
        let frame = Frame { bytes: self.buffer.split_to(needed - PREFIX).freeze(), backing: self.backing };
        if self.claim.take().is_some() && needed >= LARGE_FRAME {
            // A connection that goes idle must not keep a large buffer alive. A small one is full, and goes next.
            self.move_to_new_buffer(self.chunk_size.max(self.buffer.len()));
        }
        Ok(Some(frame))
    }

    /// Receives once. Call it only when [`FrameReader::take`] gave nothing.
    pub async fn fill(&mut self, socket: &Socket) -> io::Result<()> {
        let (needed, held, capacity) = (self.needed()?, self.buffer.len(), self.buffer.capacity());
        if needed > self.chunk_size.max(capacity) && self.claims.available() == 0 {
            if held == capacity {
                self.move_to_claimed_buffer((held * 2).max(MIN_CHUNK).min(needed), false);
            }
        } else if needed >= LARGE_FRAME {
            if capacity < needed && (capacity < needed.min(BELIEVED) || held == capacity) {
                self.move_to_claimed_buffer((needed + MIN_CHUNK).min(BELIEVED.max(held * 8)), true);
            }
        } else if capacity < needed.max(MIN_CHUNK / 2) {
            let grown = if self.chunks.available() > 0 { self.chunk_size * 2 } else { self.chunk_size / 2 };
            self.chunk_size = grown.clamp(MIN_CHUNK, MAX_CHUNK);
            self.chunk_charge.set(self.chunk_size);
            match needed > self.chunk_size {
                true => self.move_to_claimed_buffer(needed, true),
                false => self.move_to_new_buffer(self.chunk_size),
            }
        }
        let buffer = std::mem::take(&mut self.buffer);
        let room = buffer.capacity() - buffer.len();
        self.buffer = socket.receive(buffer, room).await?;
        Ok(())
    }

    pub async fn next(&mut self, socket: &Socket) -> io::Result<Frame> {
        loop {
            match self.take()? {
                Some(frame) => return Ok(frame),
                None => self.fill(socket).await?,
            }
        }
    }

    fn move_to_claimed_buffer(&mut self, size: usize, is_believed: bool) {
        // A buffer that only doubles is paid for by the bytes in it.
        self.claim = Some(self.claims.charge(if is_believed { size } else { 0 }));
        self.move_to_new_buffer(size);
    }

    fn move_to_new_buffer(&mut self, size: usize) {
        // A large batch's place on disk follows from its address, so aligning keeps that from being left to chance.
        let mut buffer = if size >= LARGE_FRAME { buffer::aligned(size) } else { BytesMut::with_capacity(size) };
        drop(buffer.split_off(size));
        buffer.extend_from_slice(&self.buffer);
        self.copied.add(buffer.len());
        self.backing = Backing { address: buffer.as_ptr().addr(), size };
        self.buffer = buffer;
    }
}
