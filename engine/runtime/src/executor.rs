//! One thread's tasks and timers. The platform decides which ready task runs next and when time moves.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

pub type TaskId = DefaultKey;
pub type TimerId = (Instant, u64);
/// The simulated process that a task belongs to. Tasks inherit it from the task that spawns them.
pub type Group = u32;

struct Slot {
    /// Absent while the task is being polled.
    future: Option<LocalBoxFuture<'static, ()>>,
    queued: bool,
    group: Group,
}

#[derive(Default)]
struct Executor {
    tasks: SlotMap<TaskId, Slot>,
    ready: VecDeque<TaskId>,
    timers: BTreeMap<TimerId, Waker>,
    timers_made: u64,
    group: Group,
}

thread_local! {
    static EXECUTOR: RefCell<Executor> = RefCell::default();
}

/// A running task. Dropping it cancels the task.
#[must_use = "dropping a task cancels it"]
pub struct Task(TaskId, std::marker::PhantomData<*const ()>);

impl Task {
    /// Lets the task run to its end.
    pub fn detach(self) {
        std::mem::forget(self);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        cancel(self.0);
    }
}

pub fn spawn(future: impl Future<Output = ()> + 'static) -> Task {
    spawn_in(current_group(), future.boxed_local())
}

pub fn spawn_in(group: Group, future: LocalBoxFuture<'static, ()>) -> Task {
    EXECUTOR.with_borrow_mut(|executor| {
        let id = executor.tasks.insert(Slot { future: Some(future), queued: true, group });
        executor.ready.push_back(id);
        Task(id, std::marker::PhantomData)
    })
}

/// Lets the other ready tasks run first.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

pub fn current_group() -> Group {
    EXECUTOR.with_borrow(|executor| executor.group)
}

pub fn ready_count() -> usize {
    EXECUTOR.with_borrow(|executor| executor.ready.len())
}

/// Takes the task at `index` of the ready queue, unless it was cancelled since it was woken.
pub fn take_ready(index: usize) -> Option<(TaskId, Group)> {
    EXECUTOR.with_borrow_mut(|executor| {
        let id = executor.ready.remove(index)?;
        let slot = executor.tasks.get_mut(id)?;
        slot.queued = false;
        Some((id, slot.group))
    })
}

pub fn poll(id: TaskId) {
    let mut future = EXECUTOR.with_borrow_mut(|executor| {
        let slot = &mut executor.tasks[id];
        executor.group = slot.group;
        slot.future.take().expect("a task is polled once at a time")
    });
    let finished = future.poll_unpin(&mut Context::from_waker(&waker(id))).is_ready();
    // A future is dropped outside the borrow, because its destructor may wake or cancel tasks.
    let _ended = EXECUTOR.with_borrow_mut(|executor| match executor.tasks.get_mut(id) {
        Some(slot) if !finished => slot.future.replace(future),
        _ => {
            executor.tasks.remove(id);
            Some(future)
        }
    });
}

pub fn wake(id: TaskId) {
    let _thread_is_ending = EXECUTOR.try_with(|executor| {
        let executor = &mut *executor.borrow_mut();
        if let Some(slot) = executor.tasks.get_mut(id)
            && !std::mem::replace(&mut slot.queued, true)
        {
            executor.ready.push_back(id);
        }
    });
}

fn cancel(id: TaskId) {
    let _ended = EXECUTOR.with_borrow_mut(|executor| executor.tasks.remove(id));
}

/// Ends every task of the chosen groups, and those that their destructors spawn.
pub fn cancel_groups(chosen: impl Fn(Group) -> bool) {
    let caller = current_group();
    loop {
        let doomed: Vec<_> = EXECUTOR.with_borrow(|executor| {
            executor.tasks.iter().map(|(id, slot)| (id, slot.group)).filter(|(_, group)| chosen(*group)).collect()
        });
        if doomed.is_empty() {
            break;
        }
        for (id, group) in doomed {
            EXECUTOR.with_borrow_mut(|executor| executor.group = group);
            cancel(id);
        }
    }
    EXECUTOR.with_borrow_mut(|executor| executor.group = caller);
}

pub fn reset() {
    cancel_groups(|_| true);
    EXECUTOR.take();
}

pub fn set_timer(existing: Option<TimerId>, deadline: Instant, waker: Waker) -> TimerId {
    EXECUTOR.with_borrow_mut(|executor| {
        executor.timers_made += 1;
        let id = existing.unwrap_or((deadline, executor.timers_made));
        executor.timers.insert(id, waker);
        id
    })
}

pub fn clear_timer(id: TimerId) {
    let _waker = EXECUTOR.with_borrow_mut(|executor| executor.timers.remove(&id));
}

pub fn next_deadline() -> Option<Instant> {
    EXECUTOR.with_borrow(|executor| executor.timers.first_key_value().map(|((deadline, _), _)| *deadline))
}

pub fn fire_timers(now: Instant) {
    while next_deadline().is_some_and(|deadline| deadline <= now) {
        let (_, waker) = EXECUTOR.with_borrow_mut(|executor| executor.timers.pop_first()).expect("a timer is due");
        waker.wake();
    }
}

/// A waker is only a task's number, so it works on the task's own thread alone. Threads wake each other with bells.
#[allow(unsafe_code)]
fn waker(id: TaskId) -> Waker {
    const _: () = assert!(usize::BITS == 64, "a task's number must fit in a pointer");
    static TABLE: RawWakerVTable = RawWakerVTable::new(|id| RawWaker::new(id, &TABLE), wake_raw, wake_raw, |_| {});
    fn wake_raw(id: *const ()) {
        wake(KeyData::from_ffi(id.addr() as u64).into());
    }
    // SAFETY: the pointer is never dereferenced and owns nothing. On another thread it names another task or none,
    // and a spurious wake is harmless.
    unsafe { Waker::new(std::ptr::without_provenance(id.data().as_ffi() as usize), &TABLE) }
}
