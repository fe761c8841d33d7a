//! A simulated drive: how long I/O takes and how it fails.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;

use super::disk::{DiskImage, Inode};
use super::{Machine, elapsed, sleep_to, world};
use crate::buffer::BLOCK;
use crate::fs::{OpenMode, Space};
use crate::platform::{self, Pending};

const TYPICAL_LATENCY_US: u64 = 300;

#[derive(Clone, Copy, Debug)]
pub enum WriteFault {
    /// The bytes reach the cache and the flush fails.
    Error,
    /// Only the first half of the blocks is written.
    Short,
}

#[derive(Default)]
pub struct Drive {
    pub disk: DiskImage,
    pub locks: BTreeSet<Inode>,
    stalled_until: Duration,
    next_write_fault: Option<WriteFault>,
    capacity: Option<u64>,
    operations: u64,
    operations_until_power_cut: Option<u64>,
}

impl Drive {
    pub fn space(&self) -> Space {
        Space { total_bytes: self.capacity.unwrap_or(u64::MAX), usable_bytes: self.free_bytes() }
    }

    fn free_bytes(&self) -> u64 {
        let used = || self.disk.files().iter().map(|(_, bytes)| bytes.len() as u64).sum();
        self.capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(used()))
    }

    fn grow(&mut self, inode: Inode, length: u64) -> io::Result<()> {
        if length.saturating_sub(self.disk.contents(inode).bytes.len() as u64) > self.free_bytes() {
            return Err(ErrorKind::StorageFull.into());
        }
        self.disk.contents(inode).grow(length as usize);
        Ok(())
    }
}

impl Machine {
    pub fn disk<T>(self, action: impl FnOnce(&mut DiskImage) -> T) -> T {
        self.state(|state| action(&mut state.drive.disk))
    }

    /// No disk operation finishes for this long.
    pub fn stall_disk(self, duration: Duration) {
        let until = elapsed() + duration;
        self.state(|state| state.drive.stalled_until = until);
    }

    pub fn fail_next_write(self, fault: Option<WriteFault>) {
        self.state(|state| state.drive.next_write_fault = fault);
    }

    pub fn limit_disk(self, capacity: Option<u64>) {
        self.state(|state| state.drive.capacity = capacity);
    }

    /// Counts the steps of disk operations, each of which is a moment at which the power can go.
    pub fn disk_steps(self) -> u64 {
        self.state(|state| state.drive.operations)
    }

    pub fn cut_power_after_disk_steps(self, count: Option<u64>) {
        self.state(|state| state.drive.operations_until_power_cut = count);
    }
}

/// Takes one step of an operation, after a delay.
pub fn operate<T>(step: impl FnOnce(&mut Drive) -> io::Result<T> + 'static) -> Pending<T> {
    async move {
        let machine = Machine::current();
        sleep_to(elapsed() + world(|world| world.latency(TYPICAL_LATENCY_US))).await;
        sleep_to(machine.state(|state| state.drive.stalled_until)).await;
        let power_goes = machine.state(|state| {
            state.drive.operations += 1;
            let left = state.drive.operations_until_power_cut.take();
            state.drive.operations_until_power_cut = left.and_then(|left| left.checked_sub(1));
            left == Some(0)
        });
        if power_goes {
            world(|world| world.losing_power.push(machine));
            std::future::pending::<()>().await;
        }
        machine.state(|state| step(&mut state.drive))
    }
    .boxed_local()
}

struct File {
    inode: Inode,
    locked_on: Cell<Option<Machine>>,
}

impl Drop for File {
    fn drop(&mut self) {
        if let Some(machine) = self.locked_on.get() {
            machine.state(|state| state.drive.locks.remove(&self.inode));
        }
    }
}

pub fn open(path: PathBuf, mode: OpenMode) -> Pending<Box<dyn platform::File>> {
    operate(move |drive| Ok(Box::new(File { inode: drive.disk.open(&path, mode)?, locked_on: Cell::new(None) }) as _))
}

impl platform::File for File {
    fn read_at(&self, position: u64, mut buffer: BytesMut, length: usize) -> Pending<BytesMut> {
        let inode = self.inode;
        operate(move |drive| {
            let rest = drive.disk.contents(inode).bytes.get(position as usize..).unwrap_or_default();
            buffer.extend_from_slice(&rest[..length.min(rest.len())]);
            Ok(buffer)
        })
    }

    fn write_durably(&self, position: u64, parts: Vec<Bytes>) -> Pending<usize> {
        let (inode, start, mut bytes) = (self.inode, position as usize, parts.concat());
        world(|world| world.note_bytes(&bytes));
        async move {
            let cached = operate(move |drive| {
                drive.grow(inode, position + bytes.len() as u64)?;
                let fault = drive.next_write_fault.take();
                if let Some(WriteFault::Short) = fault {
                    bytes.truncate(bytes.len() / BLOCK / 2 * BLOCK);
                }
                drive.disk.contents(inode).write(start, &bytes);
                match fault {
                    Some(WriteFault::Error) => Err(io::Error::from_raw_os_error(libc::EIO)),
                    _ => Ok(bytes.len()),
                }
            });
            let length = cached.await?;
            operate(move |drive| {
                drive.disk.contents(inode).flush(start..start + length);
                Ok(length)
            })
            .await
        }
        .boxed_local()
    }

    fn allocate(&self, position: u64, length: u64) -> Pending<()> {
        let inode = self.inode;
        operate(move |drive| drive.grow(inode, position + length))
    }

    fn set_length(&self, length: u64) -> Pending<()> {
        let inode = self.inode;
        operate(move |drive| {
            drive.disk.contents(inode).set_length(length as usize);
            Ok(())
        })
    }

    fn length(&self) -> io::Result<u64> {
        Ok(Machine::current().disk(|disk| disk.contents(self.inode).bytes.len() as u64))
    }

    fn sync(&self) -> Pending<()> {
        let inode = self.inode;
        operate(move |drive| {
            drive.disk.contents(inode).flush(0..usize::MAX);
            Ok(())
        })
    }

    fn try_lock(&self) -> io::Result<bool> {
        let machine = Machine::current();
        if machine.state(|state| state.drive.locks.insert(self.inode)) {
            self.locked_on.set(Some(machine));
        }
        Ok(self.locked_on.get().is_some())
    }
}
