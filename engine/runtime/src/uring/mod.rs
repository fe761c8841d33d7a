//! The real machine: one io_uring per thread carries its sockets, files, timers and wake-ups.

mod fs;
mod net;
mod removal;
mod ring;

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use futures_util::FutureExt;
use io_uring::{opcode, types};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::executor;
use crate::fs::{OpenMode, Space};
use crate::net::Address;
use crate::platform::{self, NameChange, Pending, Platform, ThreadMain};

/// How long tasks run between two visits to the ring, so that one that keeps yielding cannot hold I/O up.
const TURN: Duration = Duration::from_micros(250);

/// Runs `main` on this thread. Tasks that are still running when it returns are dropped.
pub fn run<T: 'static>(main: impl Future<Output = T> + 'static) -> io::Result<T> {
    let _ring = ring::install()?;
    let _platform = platform::install(Rc::new(Linux));
    let output = Rc::new(Cell::new(None));
    let finished = output.clone();
    let _main = executor::spawn(async move { finished.set(Some(main.await)) });
    loop {
        let began = Linux.now();
        executor::fire_timers(began);
        while executor::ready_count() > 0 {
            if let Some((task, _)) = executor::take_ready(0) {
                executor::poll(task);
            }
            if Linux.now() > began + TURN {
                break;
            }
        }
        if let Some(output) = output.take() {
            return Ok(output);
        }
        ring::turn(match executor::ready_count() {
            0 => executor::next_deadline().map(|deadline| deadline.saturating_duration_since(Linux.now())),
            _ => Some(Duration::ZERO),
        })?;
    }
}

/// The cores that this process may run on.
pub fn allowed_cores() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect())
}

struct Linux;

#[allow(clippy::disallowed_methods)]
impl Platform for Linux {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn executor_time(&self, local: Instant) -> Instant {
        local
    }

    fn wall_clock_ms(&self) -> i64 {
        SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
    }

    fn random(&self) -> u64 {
        getrandom::u64().expect("the kernel gives random bytes")
    }

    fn spawn_thread(&self, name: String, core: Option<usize>, main: ThreadMain) -> io::Result<()> {
        let (report, started) = mpsc::channel();
        std::thread::Builder::new().name(name).spawn(move || {
            let running = report.clone();
            let outcome = core.map_or(Ok(()), pin_to).and_then(|()| {
                run(async move {
                    let _ = running.send(Ok(()));
                    main().await;
                })
            });
            if let Err(error) = outcome {
                report.send(Err(error)).expect("a thread's ring failed after it started");
            }
        })?;
        started.recv().map_err(io::Error::other)?
    }

    fn bell(&self) -> io::Result<Arc<dyn platform::Bell>> {
        Ok(Arc::new(Bell::new()?))
    }

    fn bind(&self, address: Address) -> Pending<Box<dyn platform::Listener>> {
        net::bind(address).boxed_local()
    }

    fn connect(&self, address: Address) -> Pending<Box<dyn platform::Socket>> {
        net::connect(address).boxed_local()
    }

    fn open(&self, path: PathBuf, mode: OpenMode) -> Pending<Box<dyn platform::File>> {
        fs::open(path, mode).boxed_local()
    }

    fn change_names(&self, change: NameChange) -> Pending<()> {
        unblock(move || match change {
            NameChange::CreateDirectory(path) => std::fs::DirBuilder::new().mode(0o700).create(path),
            NameChange::Rename(from, to) => std::fs::rename(from, to),
            NameChange::RemoveFile(path) => std::fs::remove_file(path),
            NameChange::RemoveTree(path) => std::fs::remove_dir_all(path),
            NameChange::Free(path, leisure) => removal::free(&path, leisure),
        })
    }

    fn list(&self, directory: PathBuf) -> Pending<Vec<String>> {
        unblock(move || {
            std::fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().display().to_string())).collect()
        })
    }

    fn space(&self, directory: PathBuf) -> Pending<Space> {
        unblock(move || {
            let found = rustix::fs::statvfs(directory)?;
            Ok(Space { total_bytes: found.f_blocks * found.f_frsize, usable_bytes: found.f_bavail * found.f_frsize })
        })
    }

    fn sync_directory(&self, directory: PathBuf) -> Pending<()> {
        unblock(move || std::fs::File::open(directory)?.sync_all())
    }
}

fn pin_to(core: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}

struct Bell(Arc<OwnedFd>);

impl Bell {
    fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?)))
    }
}

#[allow(unsafe_code)]
impl platform::Bell for Bell {
    fn ring(&self) {
        rustix::io::write(&self.0, &1u64.to_ne_bytes()).expect("an eventfd takes a write");
    }

    fn wait(&self) -> Pending<()> {
        let mut count = Box::new([0u8; 8]);
        let read = opcode::Read::new(types::Fd(self.0.as_raw_fd()), count.as_mut_ptr(), 8).build();
        // SAFETY: the operation owns the descriptor and the boxed target.
        let operation = unsafe { ring::submit(read, (self.0.clone(), count)) };
        async { operation.await.map(drop) }.boxed_local()
    }
}

/// Runs a rare blocking call, such as a rename or a name lookup, on a helper thread.
pub fn unblock<T: Send + 'static>(call: impl FnOnce() -> io::Result<T> + Send + 'static) -> Pending<T> {
    use platform::Bell as _;
    async move {
        let done = Arc::new(Bell::new()?);
        let (answer, mut answered) = futures_channel::oneshot::channel();
        let waiting = done.wait();
        blocking::unblock(move || {
            let _ = answer.send(call());
            done.ring();
        })
        .detach();
        waiting.await?;
        answered.try_recv().ok().flatten().expect("the bell rings after the answer")
    }
    .boxed_local()
}
