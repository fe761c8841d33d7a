//! Calls between threads. Every ordered pair has a bounded single-producer queue, and a thread is woken only when
//! it sleeps, so one wake-up carries many messages.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::marker::PhantomData;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::{Poll, Waker};

use rtrb::{Consumer, Producer, PushError, RingBuffer};
use slotmap::{DefaultKey, SlotMap};

use crate::platform::{self, Bell};
use crate::{Task, spawn, yield_now};

const QUEUE_LENGTH: usize = 256;

type Message<S> = Box<dyn FnOnce(&Rc<Mesh<S>>) + Send>;

struct Door {
    bell: Arc<dyn Bell>,
    asleep: AtomicBool,
    /// Some queue of this member's was full; receivers wake it when they make room.
    backed_up: AtomicBool,
}

impl Door {
    fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            self.bell.ring();
        }
    }
}

/// A member's ends of the queues, on their way to its thread.
pub struct Seat<S> {
    index: usize,
    doors: Arc<[Door]>,
    outgoing: Vec<Producer<Message<S>>>,
    incoming: Vec<Consumer<Message<S>>>,
}

/// Connects `count` members, each with a state of type `S` that the others' closures run against.
pub fn seats<S>(count: usize) -> io::Result<Vec<Seat<S>>> {
    let door = |_| Ok(Door { bell: platform::current().bell()?, asleep: false.into(), backed_up: false.into() });
    let doors: Arc<[Door]> = (0..count).map(door).collect::<io::Result<_>>()?;
    let mut seats: Vec<_> =
        (0..count).map(|index| Seat { index, doors: doors.clone(), outgoing: vec![], incoming: vec![] }).collect();
    for from in 0..count {
        for to in 0..count {
            let (producer, consumer) = RingBuffer::new(QUEUE_LENGTH);
            seats[from].outgoing.push(producer);
            seats[to].incoming.push(consumer);
        }
    }
    Ok(seats)
}

struct Outgoing<S> {
    queue: Producer<Message<S>>,
    /// What did not fit. Callers bound it: each message belongs to a request that holds a share of a budget.
    backlog: VecDeque<Message<S>>,
}

impl<S> Outgoing<S> {
    fn flush(&mut self, door: &Door) {
        let before = self.backlog.len();
        while let Some(message) = self.backlog.pop_front() {
            if let Err(PushError::Full(message)) = self.queue.push(message) {
                self.backlog.push_front(message);
                break;
            }
        }
        if self.backlog.len() < before {
            door.wake();
        }
    }
}

enum Call {
    Waiting(Option<Waker>),
    Answered(Option<Box<dyn Any>>),
}

pub struct Mesh<S> {
    index: usize,
    doors: Arc<[Door]>,
    outgoing: Vec<RefCell<Outgoing<S>>>,
    incoming: Vec<RefCell<Consumer<Message<S>>>>,
    calls: RefCell<SlotMap<DefaultKey, Call>>,
    /// Weak, so that the state can own the mesh.
    state: OnceCell<Weak<S>>,
}

impl<S: 'static> Mesh<S> {
    pub fn new(seat: Seat<S>) -> Rc<Self> {
        let outgoing = |queue| RefCell::new(Outgoing { queue, backlog: VecDeque::new() });
        Rc::new(Self {
            index: seat.index,
            doors: seat.doors,
            outgoing: seat.outgoing.into_iter().map(outgoing).collect(),
            incoming: seat.incoming.into_iter().map(RefCell::new).collect(),
            calls: RefCell::default(),
            state: OnceCell::new(),
        })
    }

    pub fn index(&self) -> usize {
        self.index
    }

    /// Runs `work` on a member, after all that this member sent it before, and at once if it is this member.
    pub fn post(self: &Rc<Self>, to: usize, work: impl FnOnce(&Rc<S>) + Send + 'static) {
        self.send(to, move |mesh| work(&mesh.state()));
    }

    /// Like [`Mesh::post`], with an answer: `None` if the [`Reply`] was dropped unsent.
    pub fn call<R: Send + 'static, W: FnOnce(&Rc<S>, Reply<S, R>) + Send + 'static>(
        self: &Rc<Self>,
        to: usize,
        work: W,
    ) -> Answer<S, R> {
        let (origin, call) = (self.index, self.calls.borrow_mut().insert(Call::Waiting(None)));
        self.send(to, move |mesh| work(&mesh.state(), Reply { mesh: mesh.clone(), origin, call, value: None }));
        Answer { mesh: self.clone(), call, value: PhantomData }
    }

    /// Runs the messages that arrive against `state`, for as long as the task lives. A member with no state can
    /// only make calls.
    pub fn serve(self: &Rc<Self>, state: Option<Rc<S>>) -> Task {
        assert!(self.state.set(state.as_ref().map(Rc::downgrade).unwrap_or_default()).is_ok(), "a mesh is served once");
        let mesh = self.clone();
        spawn(async move {
            let _state = state;
            mesh.receive().await;
        })
    }

    fn state(&self) -> Rc<S> {
        self.state.get().and_then(Weak::upgrade).expect("the mesh is being served")
    }

    async fn receive(self: Rc<Self>) {
        let door = &self.doors[self.index];
        loop {
            if self.run_arrivals() {
                yield_now().await;
                continue;
            }
            door.asleep.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            if !self.run_arrivals() {
                door.bell.wait().await.expect("a bell can be waited for");
            }
            door.asleep.store(false, Ordering::Relaxed);
        }
    }

    fn run_arrivals(self: &Rc<Self>) -> bool {
        let mut any = false;
        for (from, incoming) in self.incoming.iter().enumerate() {
            let arrived = incoming.borrow().slots();
            for _ in 0..arrived {
                let message = incoming.borrow_mut().pop().expect("counted above");
                message(self);
            }
            if arrived > 0 {
                any = true;
                fence(Ordering::SeqCst);
                if self.doors[from].backed_up.load(Ordering::Relaxed) {
                    self.doors[from].wake();
                }
            }
        }
        let backed_up = &self.doors[self.index].backed_up;
        if backed_up.load(Ordering::Relaxed) {
            self.outgoing.iter().zip(self.doors.iter()).for_each(|(queue, door)| queue.borrow_mut().flush(door));
            backed_up.store(self.outgoing.iter().any(|queue| !queue.borrow().backlog.is_empty()), Ordering::Relaxed);
        }
        any
    }

    fn send(self: &Rc<Self>, to: usize, message: impl FnOnce(&Rc<Self>) + Send + 'static) {
        if to == self.index {
            return message(self);
        }
        let mut outgoing = self.outgoing[to].borrow_mut();
        outgoing.backlog.push_back(Box::new(message));
        outgoing.flush(&self.doors[to]);
        if !outgoing.backlog.is_empty() {
            self.doors[self.index].backed_up.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            outgoing.flush(&self.doors[to]);
        }
    }
}

/// The way back to a caller.
pub struct Reply<S: 'static, R: Send + 'static> {
    mesh: Rc<Mesh<S>>,
    origin: usize,
    call: DefaultKey,
    value: Option<R>,
}

impl<S, R: Send> Reply<S, R> {
    pub fn send(mut self, value: R) {
        self.value = Some(value);
    }
}

impl<S, R: Send> Drop for Reply<S, R> {
    fn drop(&mut self) {
        let (call, value) = (self.call, self.value.take());
        self.mesh.send(self.origin, move |mesh| {
            let answer = Call::Answered(value.map(|value| Box::new(value) as _));
            let before = mesh.calls.borrow_mut().get_mut(call).map(|call| std::mem::replace(call, answer));
            if let Some(Call::Waiting(Some(waker))) = before {
                waker.wake();
            }
        });
    }
}

/// The answer to a [`Mesh::call`]. Dropping it does not stop the call.
pub struct Answer<S, R> {
    mesh: Rc<Mesh<S>>,
    call: DefaultKey,
    value: PhantomData<fn() -> R>,
}

impl<S, R: 'static> Future for Answer<S, R> {
    type Output = Option<R>;

    fn poll(self: std::pin::Pin<&mut Self>, context: &mut std::task::Context<'_>) -> Poll<Option<R>> {
        match &mut self.mesh.calls.borrow_mut()[self.call] {
            Call::Answered(value) => Poll::Ready(value.take().map(|value| *value.downcast().expect("the call's type"))),
            Call::Waiting(waker) => {
                *waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl<S, R> Drop for Answer<S, R> {
    fn drop(&mut self) {
        let _call = self.mesh.calls.borrow_mut().remove(self.call);
    }
}

/// A one-way switch that any thread may set, with or without a runtime, and one task waits for.
#[derive(Clone, Default)]
pub struct Switch(Arc<(AtomicBool, std::sync::OnceLock<Arc<dyn Bell>>)>);

impl Switch {
    pub fn set(&self) {
        self.0.0.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        if let Some(bell) = self.0.1.get() {
            bell.ring();
        }
    }

    pub fn is_set(&self) -> bool {
        self.0.0.load(Ordering::SeqCst)
    }

    pub async fn wait(&self) {
        let bell = self.0.1.get_or_init(|| platform::current().bell().expect("a bell can be made"));
        fence(Ordering::SeqCst);
        while !self.is_set() {
            bell.wait().await.expect("a bell can be waited for");
        }
    }
}
