//! The leader's end of a link.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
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
use super::throttle::Throttle;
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
    /// Requests of an epoch or a replica that this shard has not heard of yet.
    early: RefCell<BTreeMap<PartitionId, Follow>>,
    /// The subscriptions that have something to send, which take turns.
    ready: RefCell<VecDeque<Weak<Subscription>>>,
    /// Messages other than records.
    untold: RefCell<Vec<FromLeader>>,
    work: Event,
    cold_reads: Rc<Budget>,
    /// Throttled partitions take turns, so that they keep no other from reading.
    throttled_turn: Rc<Budget>,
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
    /// What has been appended, less what has been sent outside any throttle. A throttled follower gets this much on
    /// top of its rate, so it catches up however busy the partition is.
    credit_bytes: Cell<i64>,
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

    pub fn note_appended(self: &Rc<Self>, bytes: usize) {
        self.credit_bytes.update(|credit| credit + bytes as i64);
        self.wake();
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

    /// Reads the next entries apart from the link, and queues the subscription again.
    async fn read_aside(
        this: Weak<Self>,
        shard: Rc<Shard>,
        max_bytes: usize,
        throttle: Option<Throttle>,
    ) -> Option<()> {
        let (log, next, cold_reads, turn) = {
            let (subscription, feed) =
                this.upgrade().and_then(|subscription| Some((subscription.clone(), subscription.feed()?)))?;
            (subscription.log.clone(), subscription.next.get(), feed.cold_reads.clone(), feed.throttled_turn.clone())
        };
        let (_turn, max_bytes) = match throttle {
            Some(throttle) => {
                let turn = turn.acquire(1).await;
                this.upgrade()?;
                (Some(turn), throttle.wait(&shard).await.min(max_bytes))
            }
            None => (None, max_bytes),
        };
        let slot = cold_reads.acquire(1).await;
        match log.read(next..log.end(), max_bytes).await {
            Ok(entries) => {
                let subscription = this.upgrade()?;
                subscription.pay_for(&entries, &shard, throttle);
                subscription.read.set(Some((entries, slot)));
            }
            Err(ReadError::Damaged(range)) if this.upgrade()?.pass_hole(&range) => return None,
            Err(ReadError::Expired) => {
                let subscription = this.upgrade()?;
                subscription.feed()?.start_afresh(&log, subscription.epoch);
                return None;
            }
            Err(_) => {
                drop(slot);
                sleep(READ_RETRY_PAUSE).await;
            }
        }
        let subscription = this.upgrade()?;
        subscription.queued.set(false);
        subscription.wake();
        Some(())
    }

    fn pay_for(&self, entries: &[Entry], shard: &Shard, throttle: Option<Throttle>) {
        let bytes: usize = entries.iter().map(|entry| entry.batch.size()).sum();
        match throttle {
            Some(throttle) => throttle.charge(shard, bytes),
            None => self.credit_bytes.update(|credit| credit - bytes as i64),
        }
    }

    /// The next entries, unless they must wait for the disk or a throttle, which holds no other partition up.
    fn next_entries(self: &Rc<Self>, shard: &Rc<Shard>) -> Option<Vec<Entry>> {
        let (unsent, credit) = (self.next.get()..self.log.end(), self.credit_bytes.get());
        let partition = self.partition.upgrade().filter(|_| !unsent.is_empty());
        let (max_bytes, throttle) = match partition.and_then(|partition| Throttle::of(shard, &partition, self.follower))
        {
            Some(_) if credit > 0 => (FRAME_BYTES.min(credit as usize), None),
            throttle => (FRAME_BYTES, throttle),
        };
        let cached = || {
            let entries = throttle.is_none().then(|| self.log.read_cached(unsent, max_bytes)).flatten();
            entries.inspect(|entries| self.pay_for(entries, shard, None))
        };
        let Some(entries) = self.read.take().map(|(entries, _)| entries).or_else(cached) else {
            spawn(Self::read_aside(Rc::downgrade(self), shard.clone(), max_bytes, throttle).map(drop)).detach();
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
        let feed = Rc::new(Self {
            follower,
            run,
            serial,
            heard_at,
            early,
            ready,
            untold,
            work,
            cold_reads,
            throttled_turn: Budget::new(1),
        });
        let mut feeds = shard.feeds.borrow_mut();
        feeds.retain(|feed| feed.strong_count() > 0);
        feeds.push(Rc::downgrade(&feed));
        feed
    }

    pub fn heard_at(&self) -> Instant {
        self.heard_at.get()
    }

    pub async fn serve(self: Rc<Self>, shard: &Rc<Shard>, socket: &Socket, mut frames: FrameReader) -> io::Result<()> {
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
                let (messages, entries) = self.gather(shard);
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

    fn gather(&self, shard: &Rc<Shard>) -> (Vec<FromLeader>, Vec<Entry>) {
        let (mut messages, mut all_entries, mut bytes) = (self.untold.take(), vec![], 0);
        while bytes < FRAME_BYTES
            && let Some(subscription) = { self.ready.borrow_mut().pop_front() }
        {
            let Some(subscription) = subscription.upgrade() else { continue };
            let Some(entries) = subscription.next_entries(shard) else { continue };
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
        let is_replica = shard.image().partition(id).is_some_and(|(_, state)| state.replicas.contains(&self.follower));
        let Some(partition) = shard.partition(id).filter(|partition| is_replica && partition.leads_in(epoch)) else {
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
                credit_bytes: Cell::new(0),
            });
            subscription.report(&mut leading.rules, &shard.image());
            subscription.wake();
            leading.subscriptions.push(subscription);
        });
        shard.stir(&partition);
        partition.progress.notify();
    }
}
