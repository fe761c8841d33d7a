//! A replica on its owner shard.

use std::cell::{Cell, RefCell, RefMut};
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use ringwake_controller::Topic;
use ringwake_log::Log;
use ringwake_runtime::sync::Event;
use ringwake_wire::{Epoch, Offset, PartitionId, ProducerId};

use super::{Leading, Watcher};
use crate::replication::Link;

pub struct Partition {
    pub id: PartitionId,
    pub topic_name: String,
    pub inherited_producers_below: ProducerId,
    pub log: Rc<Log>,
    pub role: RefCell<Role>,
    /// It has no role while its log's end is being moved.
    pub reshaping: Cell<bool>,
    pub repairing: Cell<bool>,
    /// The damaged ranges that every peer has been asked for in vain.
    pub beyond_repair: RefCell<Vec<Range<Offset>>>,
    /// Where this leader's log is to be cut, if the epoch after the given one is its own too.
    pub planned_cut: Cell<Option<(Epoch, Offset)>>,
    /// How far its leader was last known to have compacted.
    pub leader_compacted: Cell<Offset>,
    pub(super) watchers: RefCell<Vec<Rc<Watcher>>>,
    /// Notified when the high watermark, the role, the ISR or a replica's durable bounds change.
    pub progress: Event,
}

pub enum Role {
    Idle,
    Leader(Box<Leading>),
    Follower(Following),
}

pub struct Following {
    pub epoch: Epoch,
    pub link: Rc<Link>,
}

impl Partition {
    pub(super) fn new(topic: &Topic, log: Rc<Log>) -> Self {
        Self {
            id: log.partition(),
            topic_name: topic.name.clone(),
            inherited_producers_below: topic.inherited_producers_below,
            log,
            role: RefCell::new(Role::Idle),
            reshaping: Cell::default(),
            repairing: Cell::default(),
            beyond_repair: RefCell::default(),
            planned_cut: Cell::default(),
            leader_compacted: Cell::default(),
            watchers: RefCell::default(),
            progress: Event::default(),
        }
    }

    /// Wakes the fetches and whatever else waits on the partition.
    pub fn wake_waiters(&self) {
        self.watchers.borrow_mut().drain(..).for_each(|watcher| watcher.wake());
        self.progress.notify();
    }

    pub fn leads_in(&self, epoch: Epoch) -> bool {
        self.leading().is_some_and(|leading| leading.rules.epoch() == epoch)
    }

    pub fn leading(&self) -> Option<RefMut<'_, Leading>> {
        let leading = RefMut::filter_map(self.role.borrow_mut(), |role| match role {
            Role::Leader(leading) => Some(&mut **leading),
            _ => None,
        });
        leading.ok()
    }

    pub fn is_whole(&self) -> bool {
        self.log.damaged().is_empty() && self.log.knows_transactions()
    }

    pub fn is_beyond_repair(&self, range: &Range<Offset>) -> bool {
        self.beyond_repair.borrow().contains(range)
    }

    /// Whether a repair may yet bring back batches that duplicate detection should know.
    pub fn awaits_history(&self) -> bool {
        self.log.history_has_gaps() && !self.log.damaged().iter().all(|range| self.is_beyond_repair(range))
    }

    /// The epoch in which it follows on this link.
    pub fn epoch_on(&self, link: &Link) -> Option<Epoch> {
        match &*self.role.borrow() {
            Role::Follower(following) if std::ptr::eq(&*following.link, link) => Some(following.epoch),
            _ => None,
        }
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic_name, self.id.index)
    }
}
