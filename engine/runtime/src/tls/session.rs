//! One connection's TLS, over a socket that the ring fills and drains.

use std::cell::RefCell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rustls::Connection;

use crate::net::advance;
use crate::platform::Socket;
use crate::timeout;

const HANDSHAKE_READ_BYTES: usize = 4 << 10;
/// A reader that waits holds about as much for ciphertext as it has room for plaintext.
const READ_BYTES: std::ops::RangeInclusive<usize> = 2 << 10..=256 << 10;
const SEND_BYTES: usize = 256 << 10;
/// Closing on unread bytes resets the connection, and the other side would then miss why it was refused.
const LINGER: Duration = Duration::from_millis(500);

pub struct Session(RefCell<State>);

struct State {
    connection: Connection,
    /// Received and not yet given to `connection`.
    arrived: Bytes,
}

impl State {
    fn feed(&mut self) -> io::Result<()> {
        if self.connection.read_tls(&mut (&mut self.arrived).reader())? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.connection.process_new_packets().map(drop).map_err(|error| {
            let is_refusal = self.connection.is_handshaking() || matches!(error, rustls::Error::AlertReceived(_));
            io::Error::new(
                if is_refusal { ErrorKind::PermissionDenied } else { ErrorKind::InvalidData },
                format!("TLS failed: {error}"),
            )
        })
    }

    /// Appends what can be decrypted without waiting, until `buffer` is `full` bytes long.
    fn decrypt(&mut self, buffer: &mut BytesMut, full: usize) -> io::Result<()> {
        while buffer.len() < full {
            let mut reader = self.connection.reader();
            match reader.fill_buf() {
                Ok([]) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
                Ok(plain) => {
                    let count = plain.len().min(full - buffer.len());
                    buffer.extend_from_slice(&plain[..count]);
                    reader.consume(count);
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if self.arrived.is_empty() => break,
                Err(_) => self.feed()?,
            }
        }
        Ok(())
    }
}

impl Session {
    pub async fn open(mut connection: Connection, socket: &dyn Socket) -> io::Result<Self> {
        connection.set_buffer_limit(None);
        let session = Self(State { connection, arrived: Bytes::new() }.into());
        session.flush(socket, 0).await?;
        while session.0.borrow().connection.is_handshaking() {
            if session.0.borrow().arrived.is_empty() {
                session.fill(socket, HANDSHAKE_READ_BYTES).await?;
            }
            let fed = session.0.borrow_mut().feed();
            let flushed = session.flush(socket, 0).await;
            if fed.is_err() {
                timeout(LINGER, async { while session.fill(socket, HANDSHAKE_READ_BYTES).await.is_ok() {} }).await;
            }
            fed.and(flushed)?;
        }
        Ok(session)
    }

    async fn fill(&self, socket: &dyn Socket, limit: usize) -> io::Result<()> {
        self.0.borrow_mut().arrived = Bytes::new();
        let received = socket.receive(BytesMut::with_capacity(limit), limit).await?;
        self.0.borrow_mut().arrived = received.freeze();
        Ok(())
    }

    async fn flush(&self, socket: &dyn Socket, expected_bytes: usize) -> io::Result<()> {
        let mut encrypted = Vec::with_capacity(expected_bytes);
        while self.0.borrow().connection.wants_write() {
            self.0.borrow_mut().connection.write_tls(&mut encrypted)?;
        }
        let mut parts = vec![Bytes::from(encrypted)];
        while parts.iter().any(|part| !part.is_empty()) {
            let sent;
            (parts, sent) = socket.send(parts).await?;
            advance(&mut parts, sent);
        }
        Ok(())
    }

    pub async fn receive(&self, socket: &dyn Socket, mut buffer: BytesMut, limit: usize) -> io::Result<BytesMut> {
        let held = buffer.len();
        loop {
            let decrypted = self.0.borrow_mut().decrypt(&mut buffer, held + limit);
            // An error comes again at the next call.
            if buffer.len() > held {
                return Ok(buffer);
            }
            decrypted?;
            self.fill(socket, limit.clamp(*READ_BYTES.start(), *READ_BYTES.end())).await?;
        }
    }

    /// Gives how many bytes of `parts` it has sent.
    pub async fn send(&self, socket: &dyn Socket, parts: &[Bytes]) -> io::Result<usize> {
        let mut room = SEND_BYTES;
        let slices = parts.iter().map_while(|part| {
            let count = (room > 0).then_some(part.len().min(room))?;
            room -= count;
            Some(IoSlice::new(&part[..count]))
        });
        let taken = self.0.borrow_mut().connection.writer().write_vectored(&Vec::from_iter(slices))?;
        // Each record of 16 KiB has a header and a tag.
        self.flush(socket, taken + taken / 512 + 64).await.map(|()| taken)
    }

    pub fn peer_subject(&self) -> Option<String> {
        super::subject_of(self.0.borrow().connection.peer_certificates()?.first()?)
    }

    pub fn binding(&self) -> io::Result<[u8; 32]> {
        self.0
            .borrow()
            .connection
            .export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None)
            .map_err(io::Error::other)
    }
}
