//! The leader's end of a link.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use ringwake_controller::{Image, peer};
use ringwake_log::{Log, ReadError};
use ringwake_replica::{Bounds, Leader};
use ringwake_runtime::net::Socket;
use ringwake_runtime::sync::{Budget, Charge, Event, race};
use ringwake_runtime::{now, sleep, spawn, timeout};
use ringwake_wire::batch::Entry;
use ringwake_wire::frame::FrameReader;
use ringwake_wire::{BrokerEpoch, Epoch, NodeId, Offset, PartitionId};

use super::protocol::{self, Follow, FromFollower, FromLeader, News};
use crate::shard::{Partition, Shard};

/// A frame takes no more partitions once it is this large, and no partition gets more in one turn.
const FRAME_BYTES: usize = 1 << 20;
/// How many partitions of one link may have old data read from disk and waiting to be sent.
const COLD_READS: usize = 4;
const READ_RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Feed {
    pub follower: NodeId,
    run: BrokerEpoch,
    serial: u64,
    heard_at: Cell<Instant>,
    /// Requests for an epoch that this shard has not heard of yet.
    early: RefCell<BTreeMap<PartitionId, Follow>>,
    /// The subscriptions that have something to send, which take turns.
    ready: RefCell<VecDeque<Weak<Subscription>>>,
    /// Messages other than records.
    untold: RefCell<Vec<FromLeader>>,
    work: Event,
    cold_reads: Rc<Budget>,
}

/// One follower of one partition in one epoch, whose log has been found to be a prefix of the leader's.
pub struct Subscription {
    feed: Weak<Feed>,
    pub follower: NodeId,
    partition: Weak<Partition>,
    epoch: Epoch,
    log: Rc<Log>,
    next: Cell<Offset>,
    pub flushed: Cell<Offset>,
    /// The follower's durable ones.
    pub bounds: Cell<Bounds>,
    sent_bounds: Cell<Bounds>,
    sent_high_watermark: Cell<Offset>,
    /// It is in the feed's queue, or its read from disk will put it there.
    queued: Cell<bool>,
    read: Cell<Option<(Vec<Entry>, Charge)>>,
}

impl Subscription {
    pub fn feed(&self) -> Option<Rc<Feed>> {
        self.feed.upgrade()
    }

    pub fn wake(self: &Rc<Self>) {
        if !self.queued.replace(true)
            && let Some(feed) = self.feed()
        {
            feed.ready.borrow_mut().push_back(Rc::downgrade(self));
            feed.work.notify();
        }
    }

    /// Tells the rules where the follower stands.
    fn report(&self, rules: &mut Leader, image: &Image) {
        if let Some(feed) = self.feed() {
            rules.follower_flushed(
                self.follower,
                feed.run,
                self.flushed.get(),
                image.is_live_in(self.follower, feed.run),
            );
        }
    }

    /// An idle follower may have become fit to join, and is owed the last high watermark.
    pub fn tick(self: &Rc<Self>, rules: &mut Leader, image: &Image) {
        self.report(rules, image);
        if self.sent_high_watermark.get() < self.log.high_watermark() {
            self.wake();
        }
    }

    /// Tells the follower to go past damage that nobody can repair, or it would never catch up. That ends this
    /// subscription: the follower asks again from the other side.
    fn pass_hole(&self, range: &Range<Offset>) -> bool {
        let is_hopeless = self.partition.upgrade().is_some_and(|partition| partition.is_beyond_repair(range));
        let Some(feed) = self.feed().filter(|_| is_hopeless) else { return false };
        let mut epochs = self.log.history().epochs.starting_from(self.next.get()).to_vec();
        epochs.retain(|start| start.offset < range.end);
        feed.tell(FromLeader {
            partition: self.log.partition(),
            epoch: self.epoch,
            news: News::Hole { end: range.end, epochs },
        });
        true
    }

    /// The next entries, unless they must first be read from disk, which holds no other partition up.
    fn next_entries(self: &Rc<Self>, cold_reads: &Rc<Budget>) -> Option<Vec<Entry>> {
        let read = self.read.take().map(|(entries, _)| entries);
        let Some(entries) = read.or_else(|| self.log.read_cached(self.next.get()..self.log.end(), FRAME_BYTES)) else {
            let (subscription, log, next, cold_reads) =
                (Rc::downgrade(self), self.log.clone(), self.next.get(), cold_reads.clone());
            let read = async move {
                let slot = cold_reads.acquire(1).await;
                let read = log.read(next..log.end(), FRAME_BYTES).await;
                if let Err(ReadError::Damaged(range)) = &read
                    && subscription.upgrade().is_some_and(|subscription| subscription.pass_hole(range))
                {
                    return;
                }
                if read.as_ref().is_err_and(|error| *error == ReadError::Expired)
                    && let Some(subscription) = subscription.upgrade()
                    && let Some(feed) = subscription.feed()
                {
                    return feed.start_afresh(&log, subscription.epoch);
                }
                let read = read.ok().zip(Some(slot));
                if read.is_none() {
                    sleep(READ_RETRY_PAUSE).await;
                }
                if let Some(subscription) = subscription.upgrade() {
                    subscription.read.set(read);
                    subscription.queued.set(false);
                    subscription.wake();
                }
            };
            spawn(read).detach();
            return None;
        };
        self.next.update(|next| entries.last().map_or(next, Entry::end));
        self.queued.set(false);
        if self.next.get() < self.log.end() {
            self.wake();
        }
        Some(entries)
    }
}

impl Feed {
    pub fn new(shard: &Shard, follower: NodeId, run: BrokerEpoch, serial: u64) -> Rc<Self> {
        let (heard_at, cold_reads, (early, ready, untold, work)) =
            (now().into(), Budget::new(COLD_READS), Default::default());
        let feed = Rc::new(Self { follower, run, serial, heard_at, early, ready, untold, work, cold_reads });
        let mut feeds = shard.feeds.borrow_mut();
        feeds.retain(|feed| feed.strong_count() > 0);
        feeds.push(Rc::downgrade(&feed));
        feed
    }

    pub fn heard_at(&self) -> Instant {
        self.heard_at.get()
    }

    pub async fn serve(self: Rc<Self>, shard: &Shard, socket: &Socket, mut frames: FrameReader) -> io::Result<()> {
        let receive = async {
            loop {
                let mut frame = super::receive(socket, &mut frames, &self.heard_at).await?;
                peer::decode::<Vec<_>>(&mut frame.bytes)?.into_iter().for_each(|message| self.take(shard, message));
            }
        };
        let send = async {
            loop {
                let has_work = || !self.ready.borrow().is_empty() || !self.untold.borrow().is_empty();
                let idle = timeout(super::ping_interval(shard), self.work.wait_until(has_work)).await.is_none();
                let (messages, entries) = self.gather();
                if idle || !messages.is_empty() {
                    socket.send(protocol::encode(&messages, &entries, &shard.metrics.copied_bytes)).await?;
                }
            }
        };
        race(race(receive, send), super::fall_silent(shard, &self.heard_at)).await
    }

    fn tell(&self, message: FromLeader) {
        self.untold.borrow_mut().push(message);
        self.work.notify();
    }

    /// The follower asks again once it has done so.
    fn start_afresh(&self, log: &Log, epoch: Epoch) {
        let (first, mut history) = (log.first_stored(), Box::new(log.history().clone()));
        history.truncate(first);
        self.tell(FromLeader {
            partition: log.partition(),
            epoch,
            news: News::Afresh { first, history, bounds: log.bounds() },
        });
    }

    fn gather(&self) -> (Vec<FromLeader>, Vec<Entry>) {
        let (mut messages, mut all_entries, mut bytes) = (self.untold.take(), vec![], 0);
        while bytes < FRAME_BYTES
            && let Some(subscription) = { self.ready.borrow_mut().pop_front() }
        {
            let Some(subscription) = subscription.upgrade() else { continue };
            let Some(entries) = subscription.next_entries(&self.cold_reads) else { continue };
            let high_watermark = subscription.log.high_watermark();
            subscription.sent_high_watermark.set(high_watermark);
            let news = News::Records { high_watermark, batches: protocol::describe(&entries) };
            let message =
                |news| FromLeader { partition: subscription.log.partition(), epoch: subscription.epoch, news };
            messages.push(message(news));
            // A follower takes a start only as far as it holds records, so it is told again as it comes nearer.
            let bounds =
                Bounds { start: subscription.log.start().min(subscription.next.get()), ..subscription.log.bounds() };
            let (sent, survivors) = (subscription.sent_bounds.replace(bounds), subscription.log.survivors());
            if bounds.compacted > sent.compacted.max(subscription.bounds.get().compacted) {
                messages.push(message(News::Survivors((*survivors).clone())));
            }
            messages.extend((sent != bounds).then(|| message(News::Bounds(bounds))));
            bytes += entries.iter().map(|entry| entry.batch.size()).sum::<usize>();
            all_entries.extend(entries);
        }
        (messages, all_entries)
    }

    fn is_source_of(&self, subscription: &Subscription) -> bool {
        std::ptr::eq(subscription.feed.as_ptr(), self)
    }

    fn take(self: &Rc<Self>, shard: &Shard, message: FromFollower) {
        match message {
            FromFollower::Follow(follow) => self.subscribe(shard, follow),
            FromFollower::Flushed { partition, epoch, flushed, bounds } => {
                let Some(partition) = shard.partition(partition) else { return };
                shard.lead(&partition, |leading| {
                    let mut subscriptions =
                        leading.subscriptions.iter().filter(|subscription| subscription.epoch == epoch);
                    if let Some(subscription) = subscriptions.find(|subscription| self.is_source_of(subscription)) {
                        subscription.flushed.set(flushed.min(subscription.next.get()));
                        if subscription.bounds.replace(bounds) != bounds {
                            partition.progress.notify();
                        }
                        subscription.report(&mut leading.rules, &shard.image());
                    }
                });
            }
            FromFollower::Unfollow(id) => {
                self.early.borrow_mut().remove(&id);
                if let Some(partition) = shard.partition(id) {
                    shard.lead(&partition, |leading| {
                        leading.subscriptions.retain(|subscription| !self.is_source_of(subscription))
                    });
                }
            }
        }
    }

    pub fn retry_early_follow(self: &Rc<Self>, shard: &Shard, id: PartitionId) {
        let follow = self.early.borrow_mut().remove(&id);
        follow.into_iter().for_each(|follow| self.subscribe(shard, follow));
    }

    fn subscribe(self: &Rc<Self>, shard: &Shard, follow: Follow) {
        let Follow { partition: id, epoch, end, flushed, bounds } = follow;
        let Some(partition) = shard.partition(id).filter(|partition| partition.leads_in(epoch)) else {
            self.early.borrow_mut().insert(id, follow);
            return;
        };
        let log = &partition.log;
        let divergence = log.history().epochs.divergence(end, log.end());
        shard.lead(&partition, |leading| {
            let mut feeds = leading.subscriptions.iter().filter_map(|subscription| subscription.feed());
            if feeds.any(|other| other.follower == self.follower && (other.run, other.serial) > (self.run, self.serial))
            {
                return;
            }
            leading.subscriptions.retain(|subscription| subscription.follower != self.follower);
            if let Some(leader_end) = divergence {
                return self.tell(FromLeader { partition: id, epoch, news: News::Diverged(leader_end) });
            } else if log.bounds().outruns(log.first_stored(), &bounds, end.offset) {
                return self.start_afresh(log, epoch);
            }
            let subscription = Rc::new(Subscription {
                feed: Rc::downgrade(self),
                follower: self.follower,
                partition: Rc::downgrade(&partition),
                epoch,
                log: log.clone(),
                next: end.offset.into(),
                flushed: flushed.into(),
                bounds: bounds.into(),
                sent_bounds: Cell::default(),
                sent_high_watermark: Cell::default(),
                queued: Cell::new(false),
                read: Cell::new(None),
            });
            subscription.report(&mut leading.rules, &shard.image());
            subscription.wake();
            leading.subscriptions.push(subscription);
        });
        shard.stir(&partition);
        partition.progress.notify();
    }
}
