//! Simulated machines on one thread, with simulated time. Every choice (which task runs, how long I/O takes, what a
//! power cut keeps) comes from one seed, so a run can be replayed exactly.

mod disk;
mod fs;
mod net;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::task::AtomicWaker;

pub use disk::DiskImage;
pub use fs::WriteFault;

use crate::executor::{self, Group, TaskId};
use crate::fs::{OpenMode, Space};
use crate::net::Address;
use crate::platform::{self, NameChange, Pending, Platform, ThreadMain};

const WALL_CLOCK_START_MS: i64 = 1_800_000_000_000;
/// So many polls without time moving means that tasks are waking each other for ever.
const SPIN_LIMIT: u32 = 5_000_000;

/// A computer with a clock, a disk and a host name, which runs one process at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Machine(usize);

struct MachineState {
    host: String,
    process: Option<Group>,
    powered: bool,
    /// The tasks that became ready while the process was paused.
    paused: Option<Vec<TaskId>>,
    clock_rate: f64,
    drive: fs::Drive,
}

struct World {
    random: fastrand::Rng,
    start: Instant,
    elapsed: Duration,
    trace: u64,
    machines: Vec<MachineState>,
    processes: BTreeMap<Group, Machine>,
    network: net::Network,
    /// Their power goes when the running task has yielded, so that it cannot see its own process die.
    losing_power: Vec<Machine>,
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

fn world<T>(action: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| action(world.as_mut().expect("called outside a simulation")))
}

impl World {
    fn note(&mut self, event: u64) {
        self.trace = (self.trace.rotate_left(5) ^ event).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn note_bytes(&mut self, bytes: &[u8]) {
        self.note(crc32c::crc32c(bytes).into());
    }

    /// Usually about `typical_us`, and now and then far longer.
    fn latency(&mut self, typical_us: u64) -> Duration {
        let slowdown = if self.random.u32(..64) == 0 { 30 } else { 1 };
        Duration::from_micros(self.random.u64(typical_us / 4..=typical_us * 2) * slowdown)
    }
}

/// Runs `main` on a machine called `client`. Returns its output and a digest of everything that happened.
pub fn run<T: 'static>(seed: u64, main: impl Future<Output = T> + 'static) -> (T, u64) {
    WORLD.set(Some(World {
        random: fastrand::Rng::with_seed(seed),
        #[allow(clippy::disallowed_methods)]
        start: Instant::now(),
        elapsed: Duration::ZERO,
        trace: 0,
        machines: vec![],
        processes: BTreeMap::new(),
        network: net::Network::default(),
        losing_power: vec![],
    }));
    let _platform = platform::install(Rc::new(Simulated));
    let output = Rc::new(Cell::new(None));
    let finished = output.clone();
    Machine::new("client").start(async move { finished.set(Some(main.await)) });
    let mut spins = 0;
    loop {
        if let Some(output) = output.take() {
            return (output, world(|world| world.trace));
        }
        if executor::ready_count() == 0 {
            let deadline = executor::next_deadline().expect("deadlock: every simulated task waits and no timer is set");
            world(|world| world.elapsed = world.elapsed.max(deadline - world.start));
            executor::fire_timers(deadline);
            spins = 0;
        } else {
            poll_any_ready_task();
            spins += 1;
            assert!(spins < SPIN_LIMIT, "livelock: simulated tasks keep running without waiting");
        }
    }
}

fn poll_any_ready_task() {
    let index = world(|world| world.random.usize(..executor::ready_count()));
    let Some((task, group)) = executor::take_ready(index) else { return };
    let held = world(|world| {
        world.note(world.elapsed.as_nanos() as u64 ^ u64::from(group));
        world.machines[world.processes[&group].0].paused.as_mut().map(|held| held.push(task))
    });
    if held.is_none() {
        executor::poll(task);
        world(|world| std::mem::take(&mut world.losing_power)).into_iter().for_each(Machine::cut_power);
    }
}

/// The simulated time since the run began, free of any machine's drift.
pub fn elapsed() -> Duration {
    world(|world| world.elapsed)
}

/// Waits until a moment of [`elapsed`] time.
async fn sleep_to(moment: Duration) {
    let deadline = world(|world| world.start + moment);
    std::future::poll_fn(|context| {
        if elapsed() >= moment {
            return Poll::Ready(());
        }
        executor::set_timer(None, deadline, context.waker().clone());
        Poll::Pending
    })
    .await;
}

impl Machine {
    pub fn new(host: &str) -> Self {
        world(|world| {
            let drive = fs::Drive::default();
            let state =
                MachineState { host: host.into(), process: None, powered: true, paused: None, clock_rate: 1.0, drive };
            world.machines.push(state);
            Self(world.machines.len() - 1)
        })
    }

    /// The machine that the calling task runs on.
    pub fn current() -> Self {
        world(|world| world.processes[&executor::current_group()])
    }

    fn state<T>(self, action: impl FnOnce(&mut MachineState) -> T) -> T {
        world(|world| action(&mut world.machines[self.0]))
    }

    pub fn host(self) -> String {
        self.state(|state| state.host.clone())
    }

    /// Starts a process, turning the power on if need be. When `main` returns, the process's other tasks end too.
    pub fn start(self, main: impl Future<Output = ()> + 'static) {
        let group = world(|world| {
            let group = world.processes.len() as Group;
            world.processes.insert(group, self);
            let state = &mut world.machines[self.0];
            assert!(state.process.replace(group).is_none(), "{} is already running a process", state.host);
            state.powered = true;
            world.network.changed.notify();
            group
        });
        let process = async move {
            main.await;
            self.kill();
        };
        executor::spawn_in(group, process.boxed_local()).detach();
    }

    pub fn is_running(self) -> bool {
        self.state(|state| state.process.is_some())
    }

    /// Like `kill -9`: connections close, and writes in flight stay in the disk's cache.
    pub fn kill(self) {
        self.state(|state| state.paused = None);
        if let Some(process) = self.state(|state| state.process.take()) {
            executor::cancel_groups(|group| group == process);
            world(|world| {
                world.network.close_all_of(process, world.elapsed);
                world.machines[self.0].drive.locks.clear();
            });
        }
    }

    /// The machine falls silent, and its disk keeps any subset of what was not flushed.
    pub fn cut_power(self) {
        self.state(|state| state.powered = false);
        self.kill();
        world(|world| world.machines[self.0].drive.disk.lose_power(&mut world.random));
    }

    /// Like SIGSTOP.
    pub fn pause(self) {
        self.state(|state| {
            if state.process.is_some() {
                state.paused.get_or_insert_default();
            }
        });
    }

    pub fn resume(self) {
        self.state(|state| state.paused.take()).into_iter().flatten().for_each(executor::wake);
    }

    /// Makes the clock run fast (above 1) or slow. The process must not be running.
    pub fn set_clock_rate(self, rate: f64) {
        assert!(!self.is_running());
        self.state(|state| state.clock_rate = rate);
    }
}

struct Simulated;

impl Platform for Simulated {
    fn now(&self) -> Instant {
        let rate = Machine::current().state(|state| state.clock_rate);
        world(|world| world.start + world.elapsed.mul_f64(rate))
    }

    fn executor_time(&self, local: Instant) -> Instant {
        let rate = Machine::current().state(|state| state.clock_rate);
        // The extra microsecond outweighs rounding, so a timer never fires before its local time.
        world(|world| world.start + (local - world.start).div_f64(rate) + Duration::from_micros(1))
    }

    fn wall_clock_ms(&self) -> i64 {
        WALL_CLOCK_START_MS + (self.now() - world(|world| world.start)).as_millis() as i64
    }

    fn random(&self) -> u64 {
        world(|world| world.random.u64(..))
    }

    fn spawn_thread(&self, _name: String, _core: Option<usize>, main: ThreadMain) -> io::Result<()> {
        executor::spawn(async { main().await }).detach();
        Ok(())
    }

    fn bell(&self) -> io::Result<Arc<dyn platform::Bell>> {
        Ok(Arc::new(Bell::default()))
    }

    fn bind(&self, address: Address) -> Pending<Box<dyn platform::Listener>> {
        std::future::ready(net::bind(address.port)).boxed_local()
    }

    fn connect(&self, address: Address) -> Pending<Box<dyn platform::Socket>> {
        net::connect(address).boxed_local()
    }

    fn open(&self, path: PathBuf, mode: OpenMode) -> Pending<Box<dyn platform::File>> {
        fs::open(path, mode)
    }

    fn change_names(&self, change: NameChange) -> Pending<()> {
        fs::operate(move |drive| drive.disk.change_names(&change))
    }

    fn list(&self, directory: PathBuf) -> Pending<Vec<String>> {
        fs::operate(move |drive| drive.disk.list(&directory))
    }

    fn space(&self, _: PathBuf) -> Pending<Space> {
        fs::operate(|drive| Ok(drive.space()))
    }

    fn sync_directory(&self, directory: PathBuf) -> Pending<()> {
        fs::operate(move |drive| drive.disk.sync_directory(&directory))
    }
}

#[derive(Default)]
struct Bell(Arc<(AtomicBool, AtomicWaker)>);

impl platform::Bell for Bell {
    fn ring(&self) {
        self.0.0.store(true, Ordering::Relaxed);
        self.0.1.wake();
    }

    fn wait(&self) -> Pending<()> {
        let bell = self.0.clone();
        std::future::poll_fn(move |context| {
            bell.1.register(context.waker());
            if bell.0.swap(false, Ordering::Relaxed) { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .boxed_local()
    }
}
