//! What a leader keeps beside its rules: who waits for it, and who follows it.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringwake_replica::{Assignment, Leader, Reason};
use ringwake_runtime::now;
use ringwake_runtime::sync::Charge;
use ringwake_wire::{Epoch, ErrorCode, NodeId, Offset, Refusal};

use super::append::Waiter;
use super::{Partition, Shard};
use crate::internal::{Internal, Tenure};
use crate::replication::{Feed, Subscription};
use crate::{groups, transactions};

/// A handover waits this long at most for the followers to catch up, and holds appends back for [`HANDOVER_HOLD`].
const HANDOVER_DRAIN: Duration = Duration::from_millis(100);
const HANDOVER_HOLD: Duration = Duration::from_secs(1);

pub enum Coordination {
    Groups(groups::Coordination),
    Transactions(transactions::Coordination),
}

impl Coordination {
    pub(super) fn start(shard: &Rc<Shard>, partition: &Rc<Partition>, epoch: Epoch) -> Option<Self> {
        let tenure = || Tenure::new(shard, partition, epoch);
        Some(match Internal::named(&partition.topic_name)? {
            Internal::Groups => Self::Groups(groups::Coordination::start(tenure())),
            Internal::Transactions => Self::Transactions(transactions::Coordination::start(tenure())),
        })
    }
}

pub struct Leading {
    pub rules: Leader,
    pub subscriptions: Vec<Rc<Subscription>>,
    /// In order of offset. They fail when this is dropped, so none outlives its epoch.
    pub(super) awaiting_flush: VecDeque<Waiter>,
    pub(super) awaiting_commit: VecDeque<Waiter>,
    pub(super) uncommitted: VecDeque<(Offset, Charge)>,
    pub(super) committed_at: Instant,
    /// In an internal topic.
    pub coordination: Option<Coordination>,
    /// Since when the replica that should lead instead has been in sync.
    successor_ready_at: Option<Instant>,
    /// Appends are held back so that the successor misses none, whatever their acks.
    pub(super) handover: Option<(NodeId, Instant)>,
    pub(super) is_restless: bool,
}

impl Leading {
    pub fn new(rules: Leader, coordination: Option<Coordination>) -> Self {
        let (subscriptions, awaiting_flush, awaiting_commit, uncommitted) = Default::default();
        let (successor_ready_at, handover, is_restless) = Default::default();
        Self {
            rules,
            subscriptions,
            awaiting_flush,
            awaiting_commit,
            uncommitted,
            committed_at: now(),
            coordination,
            successor_ready_at,
            handover,
            is_restless,
        }
    }

    pub fn wake_followers(&self) {
        self.subscriptions.iter().for_each(|subscription| subscription.wake());
    }

    pub(super) fn reassign(&mut self, assignment: Assignment) {
        if assignment.version != self.rules.assignment().version {
            self.handover = None;
        }
        self.rules.reassign(assignment);
        if !self.rules.has_min_isr() {
            let refusal =
                Refusal::new(ErrorCode::NotEnoughReplicasAfterAppend, "the ISR fell below min.insync.replicas");
            self.give_up_on_commit(|_| true, &refusal);
            self.uncommitted.clear();
        }
    }

    /// Fails the chosen waiters, except those that were only being slowed down: a flush is enough for them.
    pub(super) fn give_up_on_commit(&mut self, chosen: impl Fn(&Waiter) -> bool, refusal: &Refusal) {
        for waiter in std::mem::take(&mut self.awaiting_commit) {
            match chosen(&waiter) {
                false => self.awaiting_commit.push_back(waiter),
                true if waiter.needs_commit => waiter.fail(refusal.clone()),
                true => waiter.enqueue(&mut self.awaiting_flush),
            }
        }
    }

    /// Moves towards giving the lead to the `wanted` replica, once it has been in sync for so long. Returns whether
    /// there is more to do later.
    pub(super) fn drift_to(&mut self, wanted: Option<(NodeId, Duration)>, may_start: bool, now: Instant) -> bool {
        let Some((successor, after)) = wanted.filter(|(node, _)| self.rules.assignment().isr.contains(node)) else {
            (self.successor_ready_at, self.handover) = (None, None);
            return false;
        };
        if self.handover.take_if(|(_, began)| now > *began + HANDOVER_HOLD).is_some() {
            self.successor_ready_at = None;
        }
        if now >= *self.successor_ready_at.get_or_insert(now) + after && may_start && self.rules.pending().is_none() {
            self.handover.get_or_insert((successor, now));
        }
        true
    }
}

impl Shard {
    /// Changes a leader's state, and then does all that follows from the change. `None` if it does not lead.
    pub fn lead<T>(&self, partition: &Partition, change: impl FnOnce(&mut Leading) -> T) -> Option<T> {
        let leading = &mut *partition.leading()?;
        let (had_proposal, log) = (leading.rules.pending().is_some(), &partition.log);
        let output = change(leading);
        let (committed, flushed) = (leading.rules.high_watermark(), log.durable_end());
        if committed > log.high_watermark() {
            log.raise_high_watermark(committed);
            leading.committed_at = now();
            partition.wake_waiters();
            if self.config.follower_reads {
                leading.wake_followers();
            }
            leading.uncommitted.drain(..leading.uncommitted.partition_point(|(end, _)| *end <= committed));
        }
        Waiter::take_reached(&mut leading.awaiting_commit, committed).for_each(Waiter::succeed);
        if leading.awaiting_flush.front().is_some_and(|waiter| waiter.end <= flushed) {
            let in_touch = self.is_in_touch(leading);
            // One that is dropped unanswered says that this broker does not lead.
            Waiter::take_reached(&mut leading.awaiting_flush, flushed).filter(|_| in_touch).for_each(Waiter::succeed);
        }
        if let Some((successor, began)) = leading.handover
            && (committed == log.end() || now() > began + HANDOVER_DRAIN)
        {
            leading.rules.hand_over(successor);
        }
        if let Some(proposal) = leading.rules.pending().filter(|_| !had_proposal) {
            if matches!(proposal.reason, Reason::LaggedByTime | Reason::LaggedByCount) {
                tracing::warn!(
                    "{partition}: asking to shrink the ISR to {:?}, since {}",
                    proposal.staying,
                    proposal.reason
                );
            }
            self.proposing.borrow_mut().insert(partition.id);
            self.upkeep_needed.notify();
        }
        Some(output)
    }

    /// Whether no other broker can have been elected: the controller has lately answered, or else every replica
    /// that it could elect still follows this one.
    pub(super) fn is_in_touch(&self, leading: &Leading) -> bool {
        let (now, isr) = (now(), &leading.rules.assignment().isr);
        let follows = |node: &NodeId| {
            let heard_lately =
                |feed: Rc<Feed>| feed.follower == *node && now < feed.heard_at() + self.session_timeout();
            *node == self.config.node
                || leading.subscriptions.iter().filter_map(|subscription| subscription.feed()).any(heard_lately)
        };
        now < self.lease.get() || (leading.rules.has_min_isr() && isr.iter().all(follows))
    }

    /// Has the shard's clock look at the partition until it is at rest again.
    pub fn stir(&self, partition: &Partition) {
        if partition.leading().is_some_and(|mut leading| !std::mem::replace(&mut leading.is_restless, true)) {
            self.restless.borrow_mut().insert(partition.id);
            self.upkeep_needed.notify();
        }
    }
}
