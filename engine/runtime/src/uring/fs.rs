//! Files through the ring.
#![allow(unsafe_code)]

use std::fs::TryLockError;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use io_uring::{opcode, types};

use super::{ring, unblock};
use crate::fs::OpenMode;
use crate::platform::{self, Pending};

/// The lowest level of the best-effort class.
const READ_PRIORITY: u16 = 2 << 13 | 7;

struct File(Arc<std::fs::File>, OpenMode);

pub async fn open(path: PathBuf, mode: OpenMode) -> io::Result<Box<dyn platform::File>> {
    let file = unblock(move || {
        let mut options = std::fs::OpenOptions::new();
        options.mode(0o600);
        options.read(true).write(mode != OpenMode::ReadOnly).create(mode.creates()).truncate(mode == OpenMode::Replace);
        match options.clone().custom_flags(libc::O_DIRECT).open(&path) {
            // This file system has no direct I/O. Writes are flushed all the same.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => options.open(&path),
            opened => opened,
        }
    });
    Ok(Box::new(File(Arc::new(file.await?), mode)))
}

impl File {
    fn fd(&self) -> types::Fd {
        types::Fd(self.0.as_raw_fd())
    }
}

impl platform::File for File {
    fn read_at(&self, position: u64, mut buffer: BytesMut, length: usize) -> Pending<BytesMut> {
        let room = &mut buffer.spare_capacity_mut()[..length];
        let length = u32::try_from(length).expect("a read is smaller than 4 GiB");
        let entry =
            opcode::Read::new(self.fd(), room.as_mut_ptr().cast(), length).offset(position).ioprio(READ_PRIORITY);
        // SAFETY: the operation owns the file and the buffer, whose bytes are on the heap.
        let operation = unsafe { ring::submit(entry.build(), (self.0.clone(), buffer)) };
        async move {
            let (count, (_, mut buffer)) = operation.await?;
            // SAFETY: the kernel filled `count` bytes of the spare capacity.
            unsafe { buffer.set_len(buffer.len() + count) };
            Ok(buffer)
        }
        .boxed_local()
    }

    fn write_durably(&self, position: u64, parts: Vec<Bytes>) -> Pending<usize> {
        let vector = ring::vector(&parts);
        let entry = opcode::Writev::new(self.fd(), vector.as_ptr(), vector.len() as u32);
        let entry = entry.offset(position).rw_flags(libc::RWF_DSYNC).build();
        // SAFETY: the operation owns the file, the vector and the parts, all on the heap.
        let operation = unsafe { ring::submit(entry, (self.0.clone(), vector, parts)) };
        async move { Ok(operation.await?.0) }.boxed_local()
    }

    fn allocate(&self, position: u64, length: u64) -> Pending<()> {
        let entry = opcode::Fallocate::new(self.fd(), length).offset(position).build();
        // SAFETY: the operation owns the file.
        let operation = unsafe { ring::submit(entry, self.0.clone()) };
        async move {
            match operation.await {
                Err(error) if error.raw_os_error() != Some(libc::EOPNOTSUPP) => Err(error),
                _ => Ok(()),
            }
        }
        .boxed_local()
    }

    fn set_length(&self, length: u64) -> Pending<()> {
        let file = self.0.clone();
        unblock(move || file.set_len(length))
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn sync(&self) -> Pending<()> {
        // SAFETY: the operation owns the file.
        let operation = unsafe { ring::submit(opcode::Fsync::new(self.fd()).build(), self.0.clone()) };
        async move { operation.await.map(drop) }.boxed_local()
    }

    fn try_lock(&self) -> io::Result<bool> {
        match if self.1 == OpenMode::ReadOnly { self.0.try_lock_shared() } else { self.0.try_lock() } {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
