//! The follower's end of a link.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringwake_controller::peer::{self, Destination};
use ringwake_log::Log;
use ringwake_runtime::net::Socket;
use ringwake_runtime::sync::{Event, race};
use ringwake_runtime::{Task, now, sleep, spawn, timeout};
use ringwake_wire::codec::malformed;
use ringwake_wire::frame::Frame;
use ringwake_wire::{BrokerEpoch, NodeId, Offset, PartitionId};

use super::protocol::{Follow, FromFollower, FromLeader, Hello, News, Purpose};
use crate::shard::{Partition, Shard};

const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

/// One shard of one run of a broker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkKey {
    pub leader: NodeId,
    pub run: BrokerEpoch,
    pub shard: usize,
}

/// What the leader has yet to be told of a partition. The figures are read when the message is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owed {
    Follow,
    Flushed,
    Unfollow,
}

pub struct Link {
    key: LinkKey,
    partitions: RefCell<BTreeSet<PartitionId>>,
    owed: RefCell<BTreeMap<PartitionId, Owed>>,
    work: Event,
    heard_at: Cell<Instant>,
    task: Cell<Option<Task>>,
}

/// What a link has appended and the disk has not flushed.
#[derive(Default)]
struct Window {
    runs: VecDeque<(Rc<Log>, Offset, usize)>,
    bytes: usize,
}

impl Link {
    /// The shard's link to there. It keeps connecting until its last partition leaves it.
    pub fn to(shard: &Rc<Shard>, key: LinkKey) -> Rc<Self> {
        let open = || {
            let (partitions, owed, work, task) = Default::default();
            let link = Rc::new(Self { key, partitions, owed, work, heard_at: now().into(), task });
            link.task.set(Some(spawn(link.clone().keep_connected(shard.clone()))));
            link
        };
        shard.links.borrow_mut().entry(key).or_insert_with(open).clone()
    }

    pub fn follow(&self, partition: &Partition) {
        self.partitions.borrow_mut().insert(partition.id);
        self.owed.borrow_mut().insert(partition.id, Owed::Follow);
        self.work.notify();
    }

    pub fn unfollow(&self, shard: &Shard, id: PartitionId) {
        self.partitions.borrow_mut().remove(&id);
        self.owed.borrow_mut().insert(id, Owed::Unfollow);
        self.work.notify();
        if self.partitions.borrow().is_empty() {
            shard.links.borrow_mut().remove(&self.key);
            self.task.take();
        }
    }

    /// When the leader last sent anything.
    pub fn heard_at(&self) -> Instant {
        self.heard_at.get()
    }

    pub fn report_flushed(&self, id: PartitionId) {
        self.owed.borrow_mut().entry(id).or_insert(Owed::Flushed);
        self.work.notify();
    }

    async fn keep_connected(self: Rc<Self>, shard: Rc<Shard>) {
        loop {
            let heard_at = Cell::new(now());
            match race(self.replicate(&shard, &heard_at), super::fall_silent(&shard, &heard_at)).await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    tracing::warn!(event = "broken_link", "dropped the link to broker {}: {error}", self.key.leader);
                }
                outcome => tracing::debug!("the link to broker {} ended: {outcome:?}", self.key.leader),
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn replicate(&self, shard: &Rc<Shard>, heard_at: &Cell<Instant>) -> io::Result<()> {
        let address = shard.image().brokers[&self.key.leader].peer_address.clone();
        let socket = peer::connect(&address, Destination::Shard(self.key.shard), &shard.config.security.trust).await?;
        let purpose = Purpose::Follow { node: shard.config.node, run: shard.run, serial: shard.next_serial() };
        socket.send(peer::encode(&Hello { cluster: shard.cluster, purpose }).finish()).await?;
        self.owed.replace(self.partitions.borrow().iter().map(|id| (*id, Owed::Follow)).collect());
        race(self.receive(shard, &socket, heard_at), self.report(shard, &socket)).await
    }

    async fn report(&self, shard: &Shard, socket: &Socket) -> io::Result<()> {
        let message = |(id, owed)| {
            if owed == Owed::Unfollow {
                return Some(FromFollower::Unfollow(id));
            }
            let partition = shard.partition(id)?;
            let (epoch, log) = (partition.epoch_on(self)?, &partition.log);
            let (flushed, bounds) = (log.durable_end(), log.durable_bounds());
            Some(match owed {
                Owed::Follow => {
                    FromFollower::Follow(Follow { partition: id, epoch, end: log.log_end(), flushed, bounds })
                }
                _ => FromFollower::Flushed { partition: id, epoch, flushed, bounds },
            })
        };
        loop {
            timeout(super::ping_interval(shard), self.work.wait_until(|| !self.owed.borrow().is_empty())).await;
            let messages: Vec<_> = self.owed.take().into_iter().filter_map(message).collect();
            socket.send(peer::encode(&messages).finish()).await?;
        }
    }

    async fn receive(&self, shard: &Rc<Shard>, socket: &Socket, heard_at: &Cell<Instant>) -> io::Result<()> {
        let (mut frames, mut window) = (super::frame_reader(shard), Window::default());
        loop {
            let mut frame = super::receive(socket, &mut frames, heard_at).await?;
            self.heard_at.set(now());
            for message in peer::decode::<Vec<FromLeader>>(&mut frame.bytes)? {
                self.take(shard, message, &mut frame, &mut window)?;
            }
            drop(frame);
            while let Some((log, end, bytes)) = window.runs.front() {
                if window.bytes > shard.config.shard_memory(1) / 2 {
                    log.wait_durable(*end).await;
                    heard_at.set(now());
                } else if log.durable_end() < *end {
                    break;
                }
                window.bytes -= bytes;
                window.runs.pop_front();
            }
        }
    }

    fn take(&self, shard: &Rc<Shard>, message: FromLeader, frame: &mut Frame, window: &mut Window) -> io::Result<()> {
        let partition =
            shard.partition(message.partition).filter(|partition| partition.epoch_on(self) == Some(message.epoch));
        if let Some(partition) = partition.as_ref().filter(|partition| !message.is_possible(partition.log.end())) {
            return Err(malformed(format!("{partition}: the leader named an offset that cannot be")));
        }
        match (message.news, partition) {
            (News::Diverged(leader_end), Some(partition)) => shard.cut_diverged(partition, leader_end),
            (News::Hole { end, epochs }, Some(partition)) => shard.skip_hole(partition, end, epochs),
            (News::Bounds(bounds), Some(partition)) => shard.follow_bounds(&partition, &bounds),
            (News::Survivors(survivors), Some(partition)) => partition.log.note_survivors(survivors),
            (News::Afresh { first, history, bounds }, Some(partition)) => {
                shard.start_afresh(partition, first, *history, bounds)
            }
            (
                News::Diverged(_) | News::Hole { .. } | News::Bounds(_) | News::Survivors(_) | News::Afresh { .. },
                None,
            ) => {}
            (News::Records { batches, .. }, None) => {
                batches.iter().try_for_each(|batch| batch.take_from(frame).map(drop))?
            }
            (News::Records { high_watermark, batches }, Some(partition)) => {
                let (log, mut bytes) = (&partition.log, 0);
                for batch in &batches {
                    let (entry, end) = (batch.take_from(frame)?, log.log_end());
                    if entry.offset != end.offset || !(end.epoch..=message.epoch).contains(&entry.epoch) {
                        return Err(malformed(format!(
                            "{partition} ends at {end:?}, and offset {} came",
                            entry.offset
                        )));
                    }
                    bytes += entry.batch.size();
                    log.append(entry);
                }
                if high_watermark.min(log.end()) > log.high_watermark() {
                    log.raise_high_watermark(high_watermark);
                    partition.wake_waiters();
                }
                shard.metrics.appended_bytes.add(bytes);
                window.bytes += bytes;
                window.runs.extend((bytes > 0).then(|| (log.clone(), log.end(), bytes)));
            }
        }
        Ok(())
    }
}
