//! When the active controller last heard from each broker, and whom to fence.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ringwake_wire::{BrokerEpoch, NodeId};

use crate::Image;

/// One run of a broker.
pub type Run = (NodeId, BrokerEpoch);

#[derive(Clone, Copy)]
struct Session {
    /// The last heartbeat, or what is assumed in its place.
    heard_at: Instant,
    /// The last sign that the process is there: a heartbeat, or the answer to a probe.
    seen_at: Option<Instant>,
    ended_at: Option<Instant>,
}

pub struct Sessions {
    timeout: Duration,
    /// For the brokers that are not listed.
    unheard: Session,
    known: BTreeMap<NodeId, (BrokerEpoch, Session)>,
}

impl Sessions {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, unheard: Session { heard_at: now, seen_at: None, ended_at: None }, known: BTreeMap::new() }
    }

    fn get(&self, (node, epoch): Run) -> Session {
        self.known.get(&node).filter(|(known, _)| *known == epoch).map_or(self.unheard, |(_, session)| *session)
    }

    fn set(&mut self, (node, epoch): Run, session: Session) {
        if self.known.get(&node).is_none_or(|(known, _)| *known <= epoch) {
            self.known.insert(node, (epoch, session));
        }
    }

    pub fn heard(&mut self, run: Run, now: Instant) {
        self.set(run, Session { heard_at: now, seen_at: Some(now), ended_at: None });
    }

    pub fn seen(&mut self, run: Run, now: Instant) {
        self.set(run, Session { seen_at: Some(now), ..self.get(run) });
    }

    /// The broker has been silent since before this controller took over.
    pub fn silent_since(&mut self, run: Run, heard_at: Instant) {
        self.set(run, Session { heard_at, ..self.unheard });
    }

    /// The process is known to be gone.
    pub fn ended(&mut self, run: Run, now: Instant) {
        let session = self.get(run);
        self.set(run, Session { ended_at: session.ended_at.or(Some(now)), ..session });
    }

    pub fn has_ended(&self, run: Run) -> bool {
        self.get(run).ended_at.is_some()
    }

    /// The controller itself was out of touch, so nobody's silence counts.
    pub fn excuse_all(&mut self, now: Instant) {
        self.unheard.heard_at = now;
        self.known.values_mut().for_each(|(_, session)| (session.heard_at, session.seen_at) = (now, None));
    }

    /// The unfenced brokers, each with when it was found to be gone, if it is.
    fn unfenced(&self, image: &Image, now: Instant) -> Vec<(NodeId, Session, Option<Instant>)> {
        let unfenced = image.brokers.iter().filter(|(_, broker)| !broker.fenced).map(|(node, broker)| {
            let session = self.get((*node, broker.epoch));
            (*node, session, session.ended_at.or(Some(session.heard_at + self.timeout)).filter(|since| *since <= now))
        });
        unfenced.collect()
    }

    /// The brokers that have not been seen since this controller took over, or since another was found to be gone.
    pub fn in_doubt(&self, image: &Image, now: Instant) -> Vec<NodeId> {
        let brokers = self.unfenced(image, now);
        let last_loss = brokers.iter().filter_map(|(_, _, gone_since)| *gone_since).max();
        let unseen = brokers.iter().filter(|(_, session, gone)| gone.is_none() && session.seen_at <= last_loss);
        unseen.map(|(node, ..)| *node).collect()
    }

    /// The brokers to fence now. It waits a while for those in doubt: fencing one broker of several that failed
    /// together would cost it its eligibility, though it misses nothing.
    pub fn to_fence(&self, image: &Image, now: Instant) -> Vec<NodeId> {
        let gone = self.unfenced(image, now).into_iter().filter_map(|(node, _, since)| Some((node, since?)));
        let gone: Vec<_> = gone.collect();
        let overdue = gone.iter().any(|(_, since)| now >= *since + self.timeout);
        let may_fence = overdue || self.in_doubt(image, now).is_empty();
        gone.into_iter().filter(|_| may_fence).map(|(node, _)| node).collect()
    }
}
