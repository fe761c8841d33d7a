//! TCP through the ring.
#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use io_uring::{opcode, types};
use socket2::{Domain, SockAddr, Type};

use super::{ring, unblock};
use crate::net::Address;
use crate::platform::{self, Pending};

const BACKLOG: i32 = 4096;

struct Tcp(Arc<socket2::Socket>);

impl Tcp {
    fn connected(socket: Arc<socket2::Socket>) -> io::Result<Box<dyn platform::Socket>> {
        socket.set_tcp_nodelay(true)?;
        socket.set_keepalive(true)?;
        Ok(Box::new(Self(socket)))
    }

    fn fd(&self) -> types::Fd {
        types::Fd(self.0.as_raw_fd())
    }
}

/// IPv4 addresses come first, as in Java, so that `localhost` means what Kafka's clients take it to mean.
async fn resolve(address: Address) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = address.host.parse::<IpAddr>() {
        return Ok(vec![(ip, address.port).into()]);
    }
    let mut found: Vec<_> = unblock(move || Ok((address.host, address.port).to_socket_addrs()?.collect())).await?;
    found.sort_by_key(SocketAddr::is_ipv6);
    Ok(found)
}

pub async fn bind(address: Address) -> io::Result<Box<dyn platform::Listener>> {
    let address = *resolve(address).await?.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    Ok(Box::new(Tcp(Arc::new(socket))))
}

pub async fn connect(address: Address) -> io::Result<Box<dyn platform::Socket>> {
    let mut first_failure = None;
    for address in resolve(address).await? {
        let socket = Arc::new(socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?);
        let target = Box::new(SockAddr::from(address));
        let entry = opcode::Connect::new(types::Fd(socket.as_raw_fd()), target.as_ptr().cast(), target.len()).build();
        // SAFETY: the operation owns the socket and the boxed address.
        match unsafe { ring::submit(entry, (socket, target)) }.await {
            Ok((_, (socket, _))) => return Tcp::connected(socket),
            Err(error) => first_failure = first_failure.or(Some(error)),
        }
    }
    Err(first_failure.unwrap_or(io::ErrorKind::AddrNotAvailable.into()))
}

impl platform::Listener for Tcp {
    fn listen(&self) -> io::Result<()> {
        self.0.listen(BACKLOG)
    }

    /// Only waits through the ring, so that a cancelled wait cannot lose a connection.
    fn accept(&self) -> Pending<Box<dyn platform::Socket>> {
        let (fd, listener) = (self.fd(), self.0.clone());
        async move {
            loop {
                match listener.accept() {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    accepted => return Self::connected(Arc::new(accepted?.0)),
                }
                // SAFETY: the operation owns the socket.
                unsafe { ring::submit(opcode::PollAdd::new(fd, libc::POLLIN as u32).build(), listener.clone()) }
                    .await?;
            }
        }
        .boxed_local()
    }
}

impl platform::Socket for Tcp {
    fn peer_host(&self) -> io::Result<String> {
        let address = self.0.peer_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        Ok(address.ip().to_canonical().to_string())
    }

    fn receive(&self, mut buffer: BytesMut, limit: usize) -> Pending<BytesMut> {
        let room = &mut buffer.spare_capacity_mut()[..limit];
        let entry = opcode::Recv::new(self.fd(), room.as_mut_ptr().cast(), room.len() as u32).build();
        // SAFETY: the operation owns the socket and the buffer, whose bytes are on the heap.
        let operation = unsafe { ring::submit(entry, (self.0.clone(), buffer)) };
        async move {
            let (count @ 1.., (_, mut buffer)) = operation.await? else {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
            };
            // SAFETY: the kernel filled `count` bytes of the spare capacity.
            unsafe { buffer.set_len(buffer.len() + count) };
            Ok(buffer)
        }
        .boxed_local()
    }

    fn send(&self, parts: Vec<Bytes>) -> Pending<(Vec<Bytes>, usize)> {
        let mut vector = ring::vector(&parts);
        // SAFETY: a message header of zeros is valid.
        let mut message: Box<libc::msghdr> = Box::new(unsafe { std::mem::zeroed() });
        message.msg_iov = vector.as_mut_ptr();
        message.msg_iovlen = vector.len() as _;
        let entry = opcode::SendMsg::new(self.fd(), &raw const *message).flags(libc::MSG_NOSIGNAL as u32).build();
        // SAFETY: the operation owns the socket, the header, the vector and the parts, all on the heap.
        let operation = unsafe { ring::submit(entry, (parts, self.0.clone(), message, vector)) };
        async move { operation.await.map(|(sent, (parts, ..))| (parts, sent)) }.boxed_local()
    }
}
