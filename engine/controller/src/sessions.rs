//! When the active controller last heard from each broker, and whom to fence.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ringwake_wire::{BrokerEpoch, NodeId};

use crate::Image;

#[derive(Clone, Copy)]
struct Session {
    heard_at: Instant,
    /// False until this controller has itself heard from the broker.
    confirmed: bool,
    ended_at: Option<Instant>,
}

pub struct Sessions {
    timeout: Duration,
    /// Brokers not listed were last heard from, for all that is known, at this time.
    began_at: Instant,
    heard: BTreeMap<NodeId, (BrokerEpoch, Session)>,
}

impl Sessions {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, began_at: now, heard: BTreeMap::new() }
    }

    fn get(&self, node: NodeId, epoch: BrokerEpoch) -> Session {
        let known = self.heard.get(&node).filter(|(known, _)| *known == epoch).map(|(_, session)| *session);
        known.unwrap_or(Session { heard_at: self.began_at, confirmed: false, ended_at: None })
    }

    fn set(&mut self, node: NodeId, epoch: BrokerEpoch, session: Session) {
        if self.heard.get(&node).is_none_or(|(known, _)| *known <= epoch) {
            self.heard.insert(node, (epoch, session));
        }
    }

    pub fn heard(&mut self, node: NodeId, epoch: BrokerEpoch, now: Instant) {
        self.set(node, epoch, Session { heard_at: now, confirmed: true, ended_at: None });
    }

    /// The broker has been silent since before this controller took over.
    pub fn silent_since(&mut self, node: NodeId, epoch: BrokerEpoch, heard_at: Instant) {
        self.set(node, epoch, Session { heard_at, confirmed: false, ended_at: None });
    }

    /// That run's process is known to be gone.
    pub fn ended(&mut self, node: NodeId, epoch: BrokerEpoch, now: Instant) {
        let session = self.get(node, epoch);
        self.set(node, epoch, Session { ended_at: session.ended_at.or(Some(now)), ..session });
    }

    /// The controller itself was out of touch, so nobody's silence counts.
    pub fn excuse_all(&mut self, now: Instant) {
        self.began_at = now;
        self.heard.values_mut().for_each(|(_, session)| (session.heard_at, session.confirmed) = (now, false));
    }

    /// Whether a broker is neither known to be alive nor to be gone.
    pub fn is_in_doubt(&self, node: NodeId, epoch: BrokerEpoch, now: Instant) -> bool {
        let session = self.get(node, epoch);
        self.gone_since(session, now).is_none() && (!session.confirmed || now > session.heard_at + self.timeout / 2)
    }

    fn gone_since(&self, session: Session, now: Instant) -> Option<Instant> {
        session.ended_at.or(Some(session.heard_at + self.timeout)).filter(|since| *since <= now)
    }

    /// The brokers to fence now. It waits a while for those in doubt: fencing one broker of several that failed
    /// together would cost it its eligibility, though it misses nothing.
    pub fn to_fence(&self, image: &Image, now: Instant) -> Vec<NodeId> {
        let live =
            || image.brokers.iter().filter(|(_, broker)| !broker.fenced).map(|(node, broker)| (*node, broker.epoch));
        let gone = || live().filter_map(|(node, epoch)| Some((node, self.gone_since(self.get(node, epoch), now)?)));
        let overdue = gone().any(|(_, since)| now >= since + self.timeout);
        let waiting = !overdue && live().any(|(node, epoch)| self.is_in_doubt(node, epoch, now));
        gone().filter(|_| !waiting).map(|(node, _)| node).collect()
    }
}
