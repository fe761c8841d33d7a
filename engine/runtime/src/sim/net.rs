//! Simulated TCP. Bytes arrive in order, late and in pieces. A cut link holds them until it is mended, as
//! retransmission would.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;

use super::{Machine, World, elapsed, sleep_to, world};
use crate::executor::{Group, current_group};
use crate::net::Address;
use crate::platform::{self, Pending};
use crate::sync::Event;

const TYPICAL_LATENCY_US: u64 = 200;
const WINDOW: usize = 256 << 10;

/// One end of a connection. The other end has the same number with the last bit flipped.
type EndId = u64;

struct End {
    machine: Machine,
    process: Group,
    remote: Machine,
    /// What is on its way here, with when it arrives. An empty piece is the end of the stream.
    arriving: VecDeque<(Duration, Bytes)>,
    arriving_bytes: usize,
    /// Shared by both ends.
    activity: Rc<Event>,
}

struct Port {
    process: Group,
    backlog: Option<VecDeque<EndId>>,
}

#[derive(Default)]
pub struct Network {
    ends: BTreeMap<EndId, End>,
    ends_made: EndId,
    ports: BTreeMap<(Machine, u16), Port>,
    /// From and to.
    cut: BTreeSet<(Machine, Machine)>,
    bytes_per_second: BTreeMap<Machine, u64>,
    pub changed: Rc<Event>,
}

impl Network {
    fn close(&mut self, id: EndId, now: Duration) {
        let Some(end) = self.ends.remove(&id) else { return };
        if let Some(other) = self.ends.get_mut(&(id ^ 1)) {
            other.arriving.push_back((now, Bytes::new()));
        }
        end.activity.notify();
    }

    pub fn close_all_of(&mut self, process: Group, now: Duration) {
        self.ports.retain(|_, port| port.process != process);
        let ends: Vec<_> = self.ends.iter().filter(|(_, end)| end.process == process).map(|(id, _)| *id).collect();
        ends.into_iter().for_each(|id| self.close(id, now));
    }
}

impl World {
    fn reaches(&self, from: Machine, to: Machine) -> bool {
        let cut = self.network.cut.contains(&(from, to));
        self.machines[from.0].powered && self.machines[to.0].powered && !cut
    }
}

impl Machine {
    /// Holds back what this machine sends to `other`, in that direction only.
    pub fn cut_link_to(self, other: Machine) {
        world(|world| world.network.cut.insert((self, other)));
    }

    /// Mends every link from and to this machine.
    pub fn mend_links(self) {
        world(|world| {
            world.network.cut.retain(|(from, to)| *from != self && *to != self);
            world.network.changed.notify();
        });
    }

    /// Breaks this machine's connections and loses what is in flight.
    pub fn reset_connections(self) {
        world(|world| {
            for end in world.network.ends.values_mut().filter(|end| end.machine == self || end.remote == self) {
                end.arriving = [(world.elapsed, Bytes::new())].into();
                end.activity.notify();
            }
        });
    }

    /// Limits how fast each connection delivers to this machine.
    pub fn throttle_incoming(self, bytes_per_second: Option<u64>) {
        world(|world| match bytes_per_second {
            Some(rate) => world.network.bytes_per_second.insert(self, rate),
            None => world.network.bytes_per_second.remove(&self),
        });
    }
}

async fn wait_for_network<T>(mut check: impl FnMut(&mut World) -> Option<T>) -> T {
    world(|world| world.network.changed.clone()).wait_for(|| world(&mut check)).await
}

struct Listener(Machine, u16, Group);

pub fn bind(port: u16) -> io::Result<Box<dyn platform::Listener>> {
    let (machine, process) = (Machine::current(), current_group());
    world(|world| {
        if world.network.ports.contains_key(&(machine, port)) {
            return Err(ErrorKind::AddrInUse.into());
        }
        world.network.ports.insert((machine, port), Port { process, backlog: None });
        Ok(Box::new(Listener(machine, port, process)) as _)
    })
}

impl platform::Listener for Listener {
    fn listen(&self) -> io::Result<()> {
        world(|world| world.network.ports.get_mut(&(self.0, self.1)).expect("bound").backlog = Some(VecDeque::new()));
        Ok(())
    }

    fn accept(&self) -> Pending<Box<dyn platform::Socket>> {
        let key = (self.0, self.1);
        let accepted = wait_for_network(move |world| world.network.ports.get_mut(&key)?.backlog.as_mut()?.pop_front());
        async { Ok(Box::new(Socket(accepted.await)) as _) }.boxed_local()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        world(|world| {
            let key = (self.0, self.1);
            if world.network.ports.get(&key).is_some_and(|port| port.process == self.2) {
                let waiting = world.network.ports.remove(&key).and_then(|port| port.backlog);
                waiting.into_iter().flatten().for_each(|id| world.network.close(id, world.elapsed));
            }
        });
    }
}

struct Socket(EndId);

pub async fn connect(address: Address) -> io::Result<Box<dyn platform::Socket>> {
    let local = Machine::current();
    let remote = world(|world| world.machines.iter().position(|machine| machine.host == address.host));
    let remote = Machine(remote.ok_or(ErrorKind::HostUnreachable)?);
    sleep_to(elapsed() + world(|world| world.latency(2 * TYPICAL_LATENCY_US))).await;
    let port = address.port;
    wait_for_network(|world| (world.reaches(local, remote) && world.reaches(remote, local)).then_some(())).await;
    world(|world| {
        let network = &mut world.network;
        let id = network.ends_made;
        let Some(Port { process, backlog: Some(backlog) }) = network.ports.get_mut(&(remote, port)) else {
            return Err(ErrorKind::ConnectionRefused.into());
        };
        backlog.push_back(id + 1);
        let activity = Rc::<Event>::default();
        for (id, machine, process, remote) in [(id, local, current_group(), remote), (id + 1, remote, *process, local)]
        {
            let activity = activity.clone();
            network.ends.insert(id, End { machine, process, remote, arriving: [].into(), arriving_bytes: 0, activity });
        }
        network.ends_made += 2;
        network.changed.notify();
        Ok(Box::new(Socket(id)) as _)
    })
}

impl Socket {
    fn activity(&self) -> Rc<Event> {
        world(|world| world.network.ends[&self.0].activity.clone())
    }
}

impl platform::Socket for Socket {
    fn peer_host(&self) -> io::Result<String> {
        Ok(world(|world| world.network.ends[&self.0].remote).state(|state| state.host.clone()))
    }

    fn receive(&self, mut buffer: BytesMut, limit: usize) -> Pending<BytesMut> {
        let (id, activity) = (self.0, self.activity());
        async move {
            let next_arrival = |world: &mut World| world.network.ends.get(&id)?.arriving.front().map(|(time, _)| *time);
            sleep_to(activity.wait_for(|| world(next_arrival)).await).await;
            wait_for_network(|world| {
                let end = world.network.ends.get(&id)?;
                world.reaches(end.remote, end.machine).then_some(())
            })
            .await;
            world(|world| {
                let end = world.network.ends.get_mut(&id).expect("reached above");
                let mut room = if world.random.u8(..8) == 0 { world.random.usize(1..=limit) } else { limit };
                let before = buffer.len();
                while let Some((time, piece)) = end.arriving.front_mut()
                    && *time <= world.elapsed
                    && room.min(piece.len()) > 0
                {
                    let taken = piece.split_to(room.min(piece.len()));
                    buffer.extend_from_slice(&taken);
                    room -= taken.len();
                    end.arriving_bytes -= taken.len();
                    if piece.is_empty() {
                        end.arriving.pop_front();
                    }
                }
                activity.notify();
                if buffer.len() == before { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(buffer) }
            })
        }
        .boxed_local()
    }

    fn send(&self, parts: Vec<Bytes>) -> Pending<(Vec<Bytes>, usize)> {
        let (id, activity) = (self.0 ^ 1, self.activity());
        async move {
            let has_room =
                |world: &mut World| world.network.ends.get(&id).is_none_or(|end| end.arriving_bytes < WINDOW);
            activity.wait_until(|| world(has_room)).await;
            let mut bytes = vec![];
            for part in &parts {
                bytes.extend_from_slice(&part[..part.len().min(WINDOW - bytes.len())]);
            }
            let sent = bytes.len();
            world(|world| {
                world.note_bytes(&bytes);
                let mut arrival = world.elapsed + world.latency(TYPICAL_LATENCY_US);
                // Bytes for a closed end vanish; the sender learns of it when it next receives.
                if let Some(end) = world.network.ends.get_mut(&id).filter(|_| sent > 0) {
                    arrival = end.arriving.back().map_or(arrival, |(last, _)| arrival.max(*last));
                    if let Some(rate) = world.network.bytes_per_second.get(&end.machine) {
                        arrival += Duration::from_secs_f64(sent as f64 / *rate as f64);
                    }
                    end.arriving_bytes += sent;
                    end.arriving.push_back((arrival, bytes.into()));
                    activity.notify();
                }
            });
            Ok((parts, sent))
        }
        .boxed_local()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        world(|world| world.network.close(self.0, world.elapsed));
    }
}
