//! What a machine must provide. `uring` and `sim` implement it; the public types wrap it.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::future::LocalBoxFuture;

use crate::fs::{OpenMode, Space};
use crate::net::Address;

pub type Pending<T> = LocalBoxFuture<'static, io::Result<T>>;
pub type ThreadMain = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

pub trait Platform {
    fn now(&self) -> Instant;
    /// Translates a time on the caller's clock, which may drift, to the executor's.
    fn executor_time(&self, local: Instant) -> Instant;
    fn wall_clock_ms(&self) -> i64;
    fn random(&self) -> u64;
    fn spawn_thread(&self, name: String, core: Option<usize>, main: ThreadMain) -> io::Result<()>;
    fn bell(&self) -> io::Result<Arc<dyn Bell>>;
    fn bind(&self, address: Address) -> Pending<Box<dyn Listener>>;
    fn connect(&self, address: Address) -> Pending<Box<dyn Socket>>;
    fn open(&self, path: PathBuf, mode: OpenMode) -> Pending<Box<dyn File>>;
    fn change_names(&self, change: NameChange) -> Pending<()>;
    fn list(&self, directory: PathBuf) -> Pending<Vec<String>>;
    fn sync_directory(&self, directory: PathBuf) -> Pending<()>;
    fn space(&self, directory: PathBuf) -> Pending<Space>;
}

#[derive(Debug)]
pub enum NameChange {
    CreateDirectory(PathBuf),
    Rename(PathBuf, PathBuf),
    RemoveFile(PathBuf),
    RemoveTree(PathBuf),
    /// Removes a file or a directory, leaving the disk to others for up to so long.
    Free(PathBuf, Duration),
}

/// Wakes one waiting task from any thread. A ring that comes first is remembered.
pub trait Bell: Send + Sync {
    fn ring(&self);
    fn wait(&self) -> Pending<()>;
}

pub trait Listener {
    fn listen(&self) -> io::Result<()>;
    fn accept(&self) -> Pending<Box<dyn Socket>>;
}

pub trait Socket: Send {
    fn peer_host(&self) -> io::Result<String>;
    fn receive(&self, buffer: BytesMut, limit: usize) -> Pending<BytesMut>;
    /// Returns the parts and how many of their bytes were sent.
    fn send(&self, parts: Vec<Bytes>) -> Pending<(Vec<Bytes>, usize)>;
}

pub trait File {
    fn read_at(&self, position: u64, buffer: BytesMut, length: usize) -> Pending<BytesMut>;
    fn write_durably(&self, position: u64, parts: Vec<Bytes>) -> Pending<usize>;
    fn allocate(&self, position: u64, length: u64) -> Pending<()>;
    fn set_length(&self, length: u64) -> Pending<()>;
    fn length(&self) -> io::Result<u64>;
    fn sync(&self) -> Pending<()>;
    fn try_lock(&self) -> io::Result<bool>;
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<dyn Platform>>> = const { RefCell::new(None) };
}

pub fn current() -> Rc<dyn Platform> {
    CURRENT.with_borrow(Clone::clone).expect("called outside a Ringwake runtime")
}

/// Makes a platform this thread's until dropped, and then ends the thread's tasks.
pub struct Installed(());

pub fn install(platform: Rc<dyn Platform>) -> Installed {
    assert!(CURRENT.replace(Some(platform)).is_none(), "a runtime is already running on this thread");
    Installed(())
}

impl Drop for Installed {
    fn drop(&mut self) {
        crate::executor::reset();
        CURRENT.set(None);
    }
}
