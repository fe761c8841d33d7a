//! A leader's view of its followers: the high watermark, and which ISR to ask the controller for.

use std::time::{Duration, Instant};

use ringwake_wire::{BrokerEpoch, Epoch, NodeId, Offset};
use serde::{Deserialize, Serialize};

/// The count rule compares a follower with where the leader stood this long ago.
const PERIOD: Duration = Duration::from_secs(1);
/// How many periods running a follower must lose ground to leave by count, and keep up to return.
const PERIODS_RUNNING: u8 = 3;

#[derive(Clone, Copy, Debug)]
pub struct LagLimits {
    pub time: Duration,
    pub messages: i64,
}

/// What the controller has committed about the partition.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    pub min_isr: usize,
    /// Counts the partition's changes. A proposal takes effect only on the version that it was made against.
    pub version: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    CaughtUp,
    LaggedByTime,
    LaggedByCount,
    /// Hands leadership to this member of the ISR, in a new epoch. It may be the leader itself.
    Handover(NodeId),
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::CaughtUp => f.write_str("a follower caught up"),
            Self::LaggedByTime => f.write_str("a follower was behind for replica.lag.time.max.ms"),
            Self::LaggedByCount => f.write_str("a follower kept losing ground past replica.lag.max.messages"),
            Self::Handover(node) => write!(f, "the lead passed to broker {node}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrProposal {
    pub version: u32,
    pub staying: Vec<NodeId>,
    /// With the run of the broker that was seen to catch up.
    pub joining: Option<(NodeId, BrokerEpoch)>,
    pub reason: Reason,
}

#[derive(Debug)]
struct Follower {
    node: NodeId,
    /// Unknown until the follower's log has been found to be a prefix of the leader's.
    position: Option<(BrokerEpoch, Offset)>,
    /// A log end that it has yet to reach, and when the log ended there.
    target: Option<(Offset, Instant)>,
    flushed_last_period: Option<Offset>,
    lag_last_period: i64,
    periods_losing: u8,
    /// Periods that it must still keep up for before it may return.
    probation: u8,
}

impl Follower {
    fn new(node: NodeId, target: Option<(Offset, Instant)>) -> Self {
        Self {
            node,
            position: None,
            target,
            flushed_last_period: None,
            lag_last_period: 0,
            periods_losing: 0,
            probation: 0,
        }
    }

    fn flushed(&self) -> Option<Offset> {
        self.position.map(|(_, flushed)| flushed)
    }

    fn end_period(&mut self, log_end_at_period_start: Offset, limit: i64) {
        let Some(flushed) = self.flushed() else { return };
        let lag = log_end_at_period_start - flushed;
        if lag < limit || lag <= self.lag_last_period {
            self.periods_losing = 0;
        } else if self.flushed_last_period != Some(flushed) {
            // Standing still may be one slow flush, which is for the time rule to judge.
            self.periods_losing = self.periods_losing.saturating_add(1);
        }
        if self.probation > 0 {
            self.probation = if lag < limit { self.probation - 1 } else { PERIODS_RUNNING };
        }
        (self.lag_last_period, self.flushed_last_period) = (lag, Some(flushed));
    }
}

#[derive(Debug)]
pub struct Leader {
    epoch: Epoch,
    epoch_start: Offset,
    assignment: Assignment,
    /// Stands until the controller commits a later version, whatever it answers meanwhile.
    pending: Option<IsrProposal>,
    followers: Vec<Follower>,
    flushed: Offset,
    high_watermark: Offset,
    period_start: (Offset, Instant),
}

impl Leader {
    /// Starts to lead a log that ends at `log_end`. Nothing counts as flushed until [`Leader::set_flushed`].
    pub fn new(
        me: NodeId,
        epoch: Epoch,
        assignment: Assignment,
        log_end: Offset,
        committed: Offset,
        now: Instant,
    ) -> Self {
        let follower = |node: &NodeId| Follower::new(*node, Some((log_end, now)));
        let followers = assignment.replicas.iter().filter(|node| **node != me).map(follower).collect();
        Self {
            epoch,
            epoch_start: log_end,
            assignment,
            pending: None,
            followers,
            flushed: Offset(0),
            high_watermark: committed,
            period_start: (log_end, now),
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn assignment(&self) -> &Assignment {
        &self.assignment
    }

    pub fn pending(&self) -> Option<&IsrProposal> {
        self.pending.as_ref()
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// The high watermark, once it is sure to be no lower than any earlier leader's.
    pub fn latest_offset(&self) -> Option<Offset> {
        (self.high_watermark >= self.epoch_start).then_some(self.high_watermark)
    }

    pub fn has_min_isr(&self) -> bool {
        self.assignment.isr.len() >= self.assignment.min_isr
    }

    /// Whether the high watermark waits for this replica. While a proposal is open either ISR may be the real one.
    pub fn awaits(&self, node: NodeId) -> bool {
        let joining = self.pending.as_ref().and_then(|pending| pending.joining);
        self.assignment.isr.contains(&node) || joining.is_some_and(|(joining, _)| joining == node)
    }

    /// Replicas may be added within an epoch. None is ever removed.
    pub fn reassign(&mut self, assignment: Assignment) {
        let added = assignment.replicas.iter().filter(|node| !self.assignment.replicas.contains(node));
        self.followers.extend(added.map(|node| Follower::new(*node, None)));
        self.pending.take_if(|pending| pending.version < assignment.version);
        for follower in &mut self.followers {
            if assignment.isr.contains(&follower.node) && !self.assignment.isr.contains(&follower.node) {
                (follower.target, follower.periods_losing) = (None, 0);
            }
        }
        self.assignment = assignment;
        self.advance();
    }

    pub fn set_flushed(&mut self, flushed: Offset) {
        self.flushed = flushed;
        self.advance();
    }

    /// Takes a report from a follower whose log is known not to diverge. It may earn the follower a place in the
    /// ISR, if `may_join`: the broker is one that the controller would accept.
    pub fn follower_flushed(&mut self, node: NodeId, run: BrokerEpoch, flushed: Offset, may_join: bool) {
        let Some(follower) = self.followers.iter_mut().find(|follower| follower.node == node) else { return };
        follower.position = Some((run, flushed));
        follower.target.take_if(|(target, _)| flushed >= *target);
        let caught_up = flushed >= self.high_watermark.max(self.epoch_start) && follower.probation == 0;
        if caught_up && may_join && self.pending.is_none() && !self.assignment.isr.contains(&node) {
            self.propose(None, Some((node, run)), Reason::CaughtUp);
        }
        self.advance();
    }

    /// Looks for a follower that lags. Call it several times a second until [`Leader::is_at_rest`].
    pub fn check_lag(&mut self, log_end: Offset, limits: LagLimits, now: Instant) {
        let period_over = now >= self.period_start.1 + PERIOD;
        for follower in &mut self.followers {
            if follower.target.is_none() {
                follower.target = (follower.flushed() < Some(log_end)).then_some((log_end, now));
            }
            if period_over {
                follower.end_period(self.period_start.0, limits.messages);
            }
        }
        if period_over {
            self.period_start = (log_end, now);
        }
        let can_spare_one = self.assignment.isr.len() > self.assignment.min_isr;
        let in_sync = self.followers.iter_mut().filter(|follower| self.assignment.isr.contains(&follower.node));
        let leaving = in_sync.filter(|_| self.pending.is_none()).find_map(|follower| {
            if follower.target.is_some_and(|(_, since)| now > since + limits.time) {
                Some((follower.node, Reason::LaggedByTime))
            } else if follower.periods_losing >= PERIODS_RUNNING && can_spare_one {
                follower.probation = PERIODS_RUNNING;
                Some((follower.node, Reason::LaggedByCount))
            } else {
                None
            }
        });
        if let Some((node, reason)) = leaving {
            self.propose(Some(node), None, reason);
        }
    }

    /// The leader itself stood still, so what its followers missed meanwhile is not held against them.
    pub fn excuse_followers(&mut self, now: Instant) {
        for follower in &mut self.followers {
            follower.periods_losing = 0;
            follower.target = follower.target.map(|(target, _)| (target, now));
        }
    }

    /// Whether time passing can change nothing.
    pub fn is_at_rest(&self, log_end: Offset) -> bool {
        let rests = |follower: &Follower| {
            let level =
                follower.flushed() >= Some(log_end) && follower.target.is_none() && follower.lag_last_period <= 0;
            follower.probation == 0 && level
        };
        self.pending.is_none() && self.followers.iter().all(rests)
    }

    pub fn hand_over(&mut self, successor: NodeId) {
        if self.pending.is_none() {
            self.propose(None, None, Reason::Handover(successor));
        }
    }

    fn propose(&mut self, leaving: Option<NodeId>, joining: Option<(NodeId, BrokerEpoch)>, reason: Reason) {
        let staying = self.assignment.isr.iter().copied().filter(|node| Some(*node) != leaving).collect();
        self.pending = Some(IsrProposal { version: self.assignment.version, staying, joining, reason });
    }

    fn advance(&mut self) {
        if !self.has_min_isr() {
            return;
        }
        let awaited = |follower: &&Follower| self.awaits(follower.node);
        let least = self.followers.iter().filter(awaited).map(Follower::flushed).fold(Some(self.flushed), Option::min);
        self.high_watermark = self.high_watermark.max(least.unwrap_or_default());
    }
}
