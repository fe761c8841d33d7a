//! What a group's rules are given for one event, and what they leave for the coordinator to do.

use std::time::{Duration, Instant};

use futures_channel::oneshot;
use ringwake_controller::Image;
use ringwake_controller::settings::Resource;
use ringwake_wire::{ErrorCode, Producer, Refusal};
use serde::{Deserialize, Serialize};

use super::records::Change;
use crate::config::GroupConfig;
use crate::rights::Rights;

pub struct Turn<'a> {
    pub group_id: &'a str,
    pub now: Instant,
    pub now_ms: i64,
    pub image: &'a Image,
    pub config: &'a GroupConfig,
    /// Of whoever caused the event. When time passing did, they are known only if they are everyone's.
    pub rights: Option<Rights>,
    /// Whether groups may take more memory.
    pub has_room: bool,
    /// The earliest of the deadlines that were set.
    pub(super) wake_at: Option<Instant>,
    pub(super) changes: Vec<Change>,
    /// Members may have come, gone or grown with no record of it, as in a classic rebalance.
    pub(super) members_changed: bool,
    /// Whose transaction the changes belong to.
    pub(super) transaction: Option<Producer>,
}

impl Turn<'_> {
    pub(super) fn deadline_in(&mut self, duration: Duration) -> Instant {
        self.wake_by(self.now + duration);
        self.now + duration
    }

    pub(super) fn deadline_in_ms(&mut self, millis: i32) -> Option<Instant> {
        Some(self.deadline_in(Duration::from_millis(millis.max(0) as u64)))
    }

    /// Whether the deadline has come. If it has not, the group is woken when it does.
    pub(super) fn is_past(&mut self, deadline: Option<Instant>) -> bool {
        deadline.filter(|deadline| *deadline > self.now).inspect(|deadline| self.wake_by(*deadline));
        deadline.is_some_and(|deadline| deadline <= self.now)
    }

    fn wake_by(&mut self, deadline: Instant) {
        self.wake_at = Some(self.wake_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// The group's own value of a setting.
    pub(super) fn setting(&self, name: &str) -> Option<i32> {
        (!self.image.settings.is_empty()).then_some(())?;
        self.image.settings.get(&Resource::Group(self.group_id.into()))?.get(name)?.parse().ok()
    }

    /// Refuses one more member, or a larger one.
    pub(super) fn check_room(&self, members: usize, max_size: usize) -> Result<(), Refusal> {
        let reason = match (members >= max_size, self.has_room) {
            (true, _) => format!("the group has {max_size} members, and may have no more"),
            (_, false) => "this broker's groups take all of group.memory.bytes".into(),
            _ => return Ok(()),
        };
        Err(Refusal::new(ErrorCode::GroupMaxSizeReached, reason))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Client {
    pub id: String,
    pub host: String,
}

/// A request whose answer may have to wait for other members. Dropped unanswered, it sends the client to look for
/// the coordinator again.
pub struct Waiter<R>(pub(super) oneshot::Sender<Result<R, Refusal>>);

impl<R> Waiter<R> {
    pub fn answer(self, answer: R) {
        let _client_left = self.0.send(Ok(answer));
    }

    pub fn refuse(self, code: ErrorCode) {
        let _client_left = self.0.send(Err(code.into()));
    }
}
