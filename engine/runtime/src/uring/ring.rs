//! The thread's ring, and operations that keep their buffers and descriptors until the kernel is done with them.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use io_uring::{EnterFlags, IoUring, opcode, squeue, types};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

const ENTRIES: u32 = 256;
const COMPLETIONS: u32 = 2048;
/// Marks cancellations, whose outcome nobody waits for. No slot has this key.
const UNTRACKED: u64 = 0;

enum State {
    Running(Option<Waker>),
    Done(i32),
    Abandoned { _resources: Box<dyn Any> },
}

struct Ring {
    ring: IoUring,
    operations: SlotMap<DefaultKey, State>,
    /// Entries that found the submission queue full, in order.
    overflow: std::collections::VecDeque<squeue::Entry>,
}

thread_local! {
    static RING: RefCell<Option<Ring>> = const { RefCell::new(None) };
}

fn with_ring<T>(action: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with_borrow_mut(|ring| action(ring.as_mut().expect("called outside a Ringwake runtime")))
}

pub struct Installed(());

pub fn install() -> io::Result<Installed> {
    // Completions are run only when this thread asks for them, which saves an interrupt each (Linux 6.1).
    let ring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_submit_all()
        .setup_cqsize(COMPLETIONS)
        .build(ENTRIES)
        .map_err(explain)?;
    RING.set(Some(Ring { ring, operations: SlotMap::new(), overflow: Default::default() }));
    Ok(Installed(()))
}

fn explain(error: io::Error) -> io::Error {
    let fix = match error.raw_os_error() {
        Some(libc::ENOMEM) => "raise the locked-memory limit (`ulimit -l`, or LimitMEMLOCK under systemd)",
        Some(libc::EMFILE | libc::ENFILE) => "raise the open-file limit (`ulimit -n`)",
        Some(libc::EINVAL) => "Linux 6.1 or later is needed",
        _ => {
            "Linux 6.1 or later is needed, with `sysctl kernel.io_uring_disabled=0`; in a container, the seccomp \
             profile must allow io_uring_setup, io_uring_enter and io_uring_register"
        }
    };
    io::Error::new(error.kind(), format!("io_uring is unavailable ({error}): {fix}"))
}

impl Drop for Installed {
    fn drop(&mut self) {
        let abandoned =
            |ring: &mut Ring| ring.operations.values().any(|state| matches!(state, State::Abandoned { .. }));
        while with_ring(abandoned) {
            if turn(None).is_err() {
                // The kernel may still write to the buffers, so they must never be freed.
                std::mem::forget(RING.take());
                return;
            }
        }
        RING.take();
    }
}

impl Ring {
    fn push(&mut self, entry: squeue::Entry) {
        // SAFETY: `submit`'s caller promised that the entry's resources live until its completion is reaped.
        if !self.overflow.is_empty() || unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.overflow.push_back(entry);
        }
    }

    fn enter(&mut self, wait: Option<Duration>) -> io::Result<usize> {
        let queued = self.ring.submission().len() as u32;
        let wait = if self.overflow.is_empty() { wait } else { Some(Duration::ZERO) };
        let limit = wait.filter(|wait| !wait.is_zero()).map(types::Timespec::from);
        let arguments =
            limit.as_ref().map_or(types::SubmitArgs::new(), |limit| types::SubmitArgs::new().timespec(limit));
        let flags = (EnterFlags::GETEVENTS | EnterFlags::EXT_ARG).bits();
        // SAFETY: with EXT_ARG the kernel expects exactly this argument, and it outlives the call.
        unsafe { self.ring.submitter().enter(queued, u32::from(wait != Some(Duration::ZERO)), flags, Some(&arguments)) }
    }
}

/// Submits what is queued, waits up to `wait` (for ever if `None`) for a completion, and wakes whoever is done.
pub fn turn(wait: Option<Duration>) -> io::Result<()> {
    with_ring(|ring| {
        // A process that was stopped must see what arrived meanwhile before its timeouts pass judgement.
        let entered = ring.enter(wait).or_else(|error| match error.kind() {
            io::ErrorKind::Interrupted => ring.enter(Some(Duration::ZERO)),
            _ => Err(error),
        });
        if let Err(error) = entered
            && !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN))
        {
            return Err(error);
        }
        for entry in std::mem::take(&mut ring.overflow) {
            ring.push(entry);
        }
        for completion in ring.ring.completion().filter(|completion| completion.user_data() != UNTRACKED) {
            let key = DefaultKey::from(KeyData::from_ffi(completion.user_data()));
            match std::mem::replace(&mut ring.operations[key], State::Done(completion.result())) {
                State::Running(waker) => waker.into_iter().for_each(Waker::wake),
                _ => drop(ring.operations.remove(key)),
            }
        }
        Ok(())
    })
}

/// Gives the kernel's count and the resources back. Dropping it early cancels it and frees them later.
pub struct Operation<R: 'static> {
    key: DefaultKey,
    resources: Option<R>,
}

/// # Safety
/// `resources` must own every descriptor and buffer that `entry` names, at addresses that stay when it is moved.
pub unsafe fn submit<R>(entry: squeue::Entry, resources: R) -> Operation<R> {
    with_ring(|ring| {
        let key = ring.operations.insert(State::Running(None));
        ring.push(entry.user_data(key.data().as_ffi()));
        Operation { key, resources: Some(resources) }
    })
}

impl<R: Unpin> Future for Operation<R> {
    type Output = io::Result<(usize, R)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        with_ring(|ring| {
            let State::Done(result) = ring.operations[self.key] else {
                ring.operations[self.key] = State::Running(Some(context.waker().clone()));
                return Poll::Pending;
            };
            ring.operations.remove(self.key);
            let resources = self.resources.take().expect("an operation completes once");
            Poll::Ready(match usize::try_from(result) {
                Ok(count) => Ok((count, resources)),
                Err(_) => Err(io::Error::from_raw_os_error(-result)),
            })
        })
    }
}

impl<R> Drop for Operation<R> {
    fn drop(&mut self) {
        let Some(resources) = self.resources.take() else { return };
        with_ring(|ring| {
            if matches!(ring.operations[self.key], State::Done(_)) {
                ring.operations.remove(self.key);
            } else {
                ring.operations[self.key] = State::Abandoned { _resources: Box::new(resources) };
                ring.push(opcode::AsyncCancel::new(self.key.data().as_ffi()).build().user_data(UNTRACKED));
            }
        });
    }
}

/// Vector entries that point into `parts`, which must outlive their use.
pub fn vector(parts: &[bytes::Bytes]) -> Vec<libc::iovec> {
    let entry = |part: &bytes::Bytes| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() };
    parts.iter().take(crate::fs::MAX_WRITE_PARTS).map(entry).collect()
}
