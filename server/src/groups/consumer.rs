//! The consumer protocol (KIP-848). The broker works out a target for each member, and heartbeats bring each member
//! to its own by itself: it first gives up what is no longer its, and gets a partition only once nobody holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ringwake_controller::Image;
use ringwake_controller::settings::{GROUP_HEARTBEAT_INTERVAL, GROUP_SESSION_TIMEOUT};
use ringwake_wire::{ErrorCode, PartitionId, Refusal, TopicId};
use serde::{Deserialize, Serialize};

use super::assignors::{Assignor, Partitions, Subscriber};
use super::patterns::{Patterns, compile};
use super::records::{Change, Key};
use super::{Client, Identity, Terms, Turn, records};

pub const JOINING: i32 = 0;
pub const LEAVING: i32 = -1;
/// A static member that has stopped and may come back.
pub const AWAY: i32 = -2;
const MEMBER_BYTES: usize = 512;
/// In a member's target, in what it holds, and among those that are taken.
const PARTITION_BYTES: usize = 128;
/// A member that waits for another to let go, or for its pattern, asks again this soon.
const WAITING_INTERVAL_MS: i32 = 250;

/// What is `None` has not changed.
pub struct Heartbeat {
    pub who: Identity,
    pub epoch: i32,
    pub client: Client,
    pub rack: Option<String>,
    pub rebalance_timeout_ms: Option<i32>,
    pub topics: Option<BTreeSet<String>>,
    pub pattern: Option<String>,
    pub assignor: Option<Assignor>,
    pub owned: Option<Partitions>,
    /// For a member that speaks the classic protocol.
    pub classic: Option<Terms>,
}

pub struct Standing {
    pub epoch: i32,
    pub interval_ms: i32,
    pub assignment: Option<Partitions>,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub instance_id: Option<String>,
    pub client: Client,
    pub rack: Option<String>,
    pub rebalance_timeout_ms: i32,
    pub topics: BTreeSet<String>,
    pub pattern: String,
    pub assignor: Option<Assignor>,
    pub classic: Option<Terms>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Member {
    pub profile: Profile,
    pub epoch: i32,
    /// Still good in a heartbeat, since the answer that ended it may have been lost.
    pub previous_epoch: i32,
    pub target: Partitions,
    /// Each with the epoch that the member had when it got it.
    pub assigned: BTreeMap<PartitionId, i32>,
    pub revoking: BTreeMap<PartitionId, i32>,
    #[serde(skip)]
    pub session_ends: Option<Instant>,
    /// By when it must have let go, or taken a classic member's next step.
    #[serde(skip)]
    pub rebalance_by: Option<Instant>,
}

impl Profile {
    fn weight(&self) -> usize {
        let texts =
            [&self.client.id, &self.pattern].into_iter().chain(&self.instance_id).chain(&self.rack).chain(&self.topics);
        texts.map(|text| 48 + text.len()).sum::<usize>() + self.classic.as_ref().map_or(0, Terms::weight)
    }
}

impl Member {
    pub fn heard(&mut self, turn: &mut Turn<'_>) {
        let own = self.profile.classic.as_ref().map(|terms| terms.session_timeout_ms);
        self.session_ends = turn.deadline_in_ms(
            own.or_else(|| turn.setting(GROUP_SESSION_TIMEOUT)).unwrap_or(turn.config.session.default_ms),
        );
    }

    fn is_reconciled(&self, assignment_epoch: i32) -> bool {
        self.epoch == assignment_epoch && self.revoking.is_empty() && self.assigned.len() == self.target.len()
    }

    pub fn save(&self, turn: &mut Turn<'_>, id: &str) {
        turn.changes.push(Change::new(turn.group_id, Key::Member(id), records::encode(self)));
    }
}

#[derive(Serialize, Deserialize)]
pub struct Consumer {
    /// Rises whenever the targets must be worked out again, and `assignment_epoch` follows once they are.
    pub epoch: i32,
    pub assignment_epoch: i32,
    pub assignor: Assignor,
    /// The number of partitions of each topic that is subscribed to.
    topics: BTreeMap<TopicId, i32>,
    pub emptied_ms: Option<i64>,
    #[serde(skip)]
    pub members: BTreeMap<String, Member>,
    /// What any member holds or has yet to let go of.
    #[serde(skip)]
    pub taken: Partitions,
    #[serde(skip)]
    patterns: Patterns,
    /// A pattern that this heartbeat brought, and that is resolved from the next on.
    #[serde(skip)]
    deferred: Option<String>,
    /// The version of the image that `topics` stands for. While patterns are being resolved, targets stay as they are.
    #[serde(skip)]
    resolved_in: Option<u64>,
}

impl Consumer {
    pub fn new(epoch: i32) -> Self {
        let (assignor, topics, emptied_ms, members, taken, patterns, deferred, resolved_in) = Default::default();
        Self {
            epoch,
            assignment_epoch: epoch,
            assignor,
            topics,
            emptied_ms,
            members,
            taken,
            patterns,
            deferred,
            resolved_in,
        }
    }

    pub fn state(&self) -> &'static str {
        match () {
            _ if self.members.is_empty() => "Empty",
            _ if self.epoch > self.assignment_epoch => "Assigning",
            _ if self.members.values().all(|member| member.is_reconciled(self.assignment_epoch)) => "Stable",
            _ => "Reconciling",
        }
    }

    pub fn weight(&self) -> usize {
        let members = self.members.iter().map(|(id, member)| MEMBER_BYTES + id.len() + member.profile.weight());
        members.sum::<usize>() + self.topics.values().map(|count| *count as usize * PARTITION_BYTES).sum::<usize>()
    }

    pub fn save(&self, turn: &mut Turn<'_>) {
        turn.changes.push(Change::new(turn.group_id, Key::Consumer, records::encode(self)));
    }

    /// Takes up members that were stored or converted, and gives each a whole session.
    pub fn resume(&mut self, turn: &mut Turn<'_>) {
        for member in self.members.values_mut() {
            self.taken.extend(member.assigned.keys().chain(member.revoking.keys()));
            member.heard(turn);
            if !member.revoking.is_empty() {
                member.rebalance_by = turn.deadline_in_ms(member.profile.rebalance_timeout_ms);
            }
        }
    }

    pub fn holder_of(&self, instance_id: &str) -> Option<&String> {
        let holds = |member: &Member| member.profile.instance_id.as_deref() == Some(instance_id);
        self.members.iter().find(|(_, member)| holds(member)).map(|(id, _)| id)
    }

    pub fn member(&mut self, who: &Identity) -> Result<&mut Member, Refusal> {
        let is_right = |member: &Member| who.instance_id.is_none() || member.profile.instance_id == who.instance_id;
        if self.members.get(&who.member_id).is_some_and(is_right) {
            return Ok(self.members.get_mut(&who.member_id).expect("found above"));
        }
        Err(match who.instance_id.as_ref().and_then(|instance_id| self.holder_of(instance_id)) {
            Some(_) => Refusal::new(ErrorCode::FencedInstanceId, "another member has taken this instance id"),
            None => Refusal::new(ErrorCode::UnknownMemberId, "the group has no such member"),
        })
    }

    pub fn heartbeat(&mut self, turn: &mut Turn<'_>, beat: Heartbeat) -> Result<Standing, Refusal> {
        if beat.epoch < JOINING {
            return self.leave(turn, &beat).map(|()| Standing { epoch: beat.epoch, interval_ms: 0, assignment: None });
        }
        let is_whole = beat.epoch == JOINING
            || (beat.rebalance_timeout_ms.is_some()
                && (beat.topics.is_some() || beat.pattern.is_some())
                && beat.owned.is_some());
        let id = &beat.who.member_id;
        let predecessor = if beat.epoch == JOINING {
            self.check_join(turn, &beat)?
        } else {
            self.check_epoch(&beat).map(|()| None)?
        };
        let before = self.members.get(predecessor.as_ref().unwrap_or(id)).map(|member| &member.profile);
        let changed = updated(before, &beat);
        if let Some(after) = &changed {
            if before.is_none_or(|before| before.pattern != after.pattern) && !after.pattern.is_empty() {
                compile(&after.pattern)?;
            }
            if before.is_none_or(|before| before.weight() < after.weight()) {
                turn.check_room(0, 1)?;
            }
        }
        let subscribes_anew = changed.as_ref().is_some_and(|after| {
            let nothing = Profile::default();
            let before = before.unwrap_or(&nothing);
            (&before.topics, &before.pattern) != (&after.topics, &after.pattern)
        });
        let must_save = changed.is_some() || predecessor.is_some();
        // As in Kafka, a new pattern matches nothing until the next heartbeat. Clients have come to expect that.
        let is_new = |pattern: &String| {
            !pattern.is_empty() && self.members.values().all(|member| member.profile.pattern != *pattern)
        };
        self.deferred = beat.pattern.clone().filter(|pattern| subscribes_anew && is_new(pattern));
        if let Some(old_id) = predecessor {
            if old_id != *id && self.members.contains_key(id) {
                self.remove(turn, std::slice::from_ref(id));
            }
            let mut member = self.members.remove(&old_id).expect("it holds the instance id");
            (member.epoch, member.previous_epoch) = (JOINING, JOINING);
            member.assigned.values_mut().for_each(|since| *since = JOINING);
            turn.changes.push(Change::new(turn.group_id, Key::Member(&old_id), None));
            self.members.insert(id.clone(), member);
        }
        if let Some(profile) = changed {
            self.members.entry(id.clone()).or_default().profile = profile;
        }
        if must_save {
            self.refresh(turn, subscribes_anew);
        }
        self.refresh_if_stale(turn);
        if self.epoch > self.assignment_epoch && self.resolved_in.is_some() {
            self.assign(turn);
        }
        let missed_an_answer = beat.epoch != self.members[id].epoch;
        if self.deferred.take().is_some() {
            self.resolved_in = None;
        }
        let (has_moved, has_new_share) = self.reconcile(turn, id, beat.owned.as_ref());
        let member = self.members.get_mut(id).expect("it has joined");
        member.heard(turn);
        if must_save || has_moved {
            member.save(turn, id);
        }
        let usual_ms = turn.setting(GROUP_HEARTBEAT_INTERVAL).unwrap_or(turn.config.heartbeat.default_ms);
        let is_waiting =
            self.resolved_in.is_none() || (member.revoking.is_empty() && member.assigned.len() < member.target.len());
        Ok(Standing {
            epoch: member.epoch,
            interval_ms: if is_waiting { usual_ms.min(WAITING_INTERVAL_MS) } else { usual_ms },
            assignment: (is_whole || has_new_share || missed_an_answer)
                .then(|| member.assigned.keys().copied().collect()),
        })
    }

    /// Gives the static member whose place the newcomer takes.
    fn check_join(&self, turn: &Turn<'_>, beat: &Heartbeat) -> Result<Option<String>, Refusal> {
        let holder = beat.who.instance_id.as_ref().and_then(|instance_id| self.holder_of(instance_id));
        match holder.map(|id| (id, &self.members[id])) {
            Some((id, member)) if *id == beat.who.member_id && member.epoch != AWAY => Ok(None),
            // Classic members do not say when they stop.
            Some((id, member))
                if member.epoch == AWAY || member.profile.classic.is_some() || beat.classic.is_some() =>
            {
                Ok(Some(id.clone()))
            }
            Some(_) => Err(Refusal::new(ErrorCode::UnreleasedInstanceId, "another member is using this instance id")),
            None if self.members.contains_key(&beat.who.member_id) => Ok(None),
            None => turn.check_room(self.members.len(), turn.config.consumer_max_size).map(|()| None),
        }
    }

    fn check_epoch(&mut self, beat: &Heartbeat) -> Result<(), Refusal> {
        let member = self.member(&beat.who)?;
        let holds_no_more =
            || beat.owned.as_ref().is_some_and(|owned| owned.iter().all(|id| member.assigned.contains_key(id)));
        if beat.epoch == member.epoch
            || (beat.epoch == member.previous_epoch && member.epoch != AWAY && holds_no_more())
        {
            return Ok(());
        }
        let reason = format!(
            "the member's epoch is {}, not {}; it must give up its partitions and join again",
            member.epoch, beat.epoch
        );
        Err(Refusal::new(ErrorCode::FencedMemberEpoch, reason))
    }

    fn leave(&mut self, turn: &mut Turn<'_>, beat: &Heartbeat) -> Result<(), Refusal> {
        let member = self.member(&beat.who)?;
        if beat.epoch == LEAVING {
            self.remove(turn, std::slice::from_ref(&beat.who.member_id));
            return Ok(());
        }
        let released = std::mem::take(&mut member.revoking);
        (member.epoch, member.rebalance_by) = (AWAY, None);
        member.save(turn, &beat.who.member_id);
        released.keys().for_each(|id| _ = self.taken.remove(id));
        Ok(())
    }

    pub fn remove(&mut self, turn: &mut Turn<'_>, ids: &[String]) {
        for (id, member) in ids.iter().filter_map(|id| self.members.remove_entry(id)) {
            member.assigned.keys().chain(member.revoking.keys()).for_each(|id| _ = self.taken.remove(id));
            turn.changes.push(Change::new(turn.group_id, Key::Member(&id), None));
        }
        if !ids.is_empty() {
            self.emptied_ms = self.members.is_empty().then_some(turn.now_ms);
            self.refresh(turn, true);
            if self.members.is_empty() {
                self.assign(turn);
            }
        }
    }

    fn topics_of(&self, image: &Image, profile: &Profile) -> BTreeSet<TopicId> {
        let named = profile.topics.iter().filter_map(|name| image.topic_ids.get(name));
        named.chain(self.patterns.matches(&profile.pattern)).copied().collect()
    }

    pub fn refresh_if_stale(&mut self, turn: &mut Turn<'_>) {
        if self.resolved_in != Some(turn.image.version) {
            self.refresh(turn, false);
        }
    }

    /// Looks at what is subscribed to, and starts a new epoch if that or the members have changed.
    fn refresh(&mut self, turn: &mut Turn<'_>, members_changed: bool) {
        let (image, profiles) = (turn.image, || self.members.values().map(|member| &member.profile));
        let in_use = profiles().map(|profile| profile.pattern.as_str());
        let in_use =
            in_use.filter(|pattern| !pattern.is_empty() && Some(*pattern) != self.deferred.as_deref()).collect();
        self.resolved_in = self.patterns.resolve(&in_use, image, turn.rights.as_ref()).then_some(image.version);
        let subscribed = profiles().flat_map(|profile| self.topics_of(image, profile));
        let topics = match self.resolved_in {
            Some(_) => subscribed.map(|id| (id, image.topics[&id].partitions.len() as i32)).collect(),
            None => self.topics.clone(),
        };
        let votes = |assignor: &&Assignor| profiles().filter(|profile| profile.assignor == Some(**assignor)).count();
        let assignor = *turn.config.assignors.iter().rev().max_by_key(votes).expect("there is one");
        if members_changed || topics != self.topics || assignor != self.assignor {
            (self.epoch, self.topics, self.assignor) = (self.epoch + 1, topics, assignor);
            self.save(turn);
        }
    }

    pub fn subscribed_names(&self, image: &Image) -> BTreeSet<String> {
        let matched = self.topics.keys().filter_map(|id| Some(image.topics.get(id)?.name.clone()));
        self.members.values().flat_map(|member| member.profile.topics.iter().cloned()).chain(matched).collect()
    }

    fn assign(&mut self, turn: &mut Turn<'_>) {
        // A static member keeps its place in the order when it restarts.
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|(id, member)| {
            (member.profile.instance_id.is_none(), member.profile.instance_id.as_ref().unwrap_or(id))
        });
        let subscribers = members.iter().map(|(_, member)| Subscriber {
            topics: self.topics_of(turn.image, &member.profile),
            current: &member.target,
        });
        let targets = self.assignor.assign(&self.topics, &subscribers.collect::<Vec<_>>());
        let changed = members.into_iter().zip(targets).filter(|((_, member), target)| member.target != *target);
        for (id, target) in changed.map(|((id, _), target)| (id.clone(), target)).collect::<Vec<_>>() {
            let member = self.members.get_mut(&id).expect("listed above");
            member.target = target;
            member.save(turn, &id);
        }
        self.assignment_epoch = self.epoch;
        self.save(turn);
    }

    /// Takes the member a step towards its target. Gives whether anything changed, and whether its share did.
    fn reconcile(&mut self, turn: &mut Turn<'_>, id: &str, owned: Option<&Partitions>) -> (bool, bool) {
        let member = self.members.get_mut(id).expect("it has joined");
        let still_holds = |partitions: &BTreeMap<PartitionId, i32>| {
            !partitions.is_empty() && owned.is_none_or(|owned| partitions.keys().any(|id| owned.contains(id)))
        };
        if member.is_reconciled(self.assignment_epoch) || still_holds(&member.revoking) {
            return (false, false);
        }
        let mut released = std::mem::take(&mut member.revoking);
        let mut surplus: BTreeMap<_, _> = member.assigned.extract_if(.., |id, _| !member.target.contains(id)).collect();
        let (epoch_before, count_before, has_surplus) = (member.epoch, member.assigned.len(), !surplus.is_empty());
        if !still_holds(&surplus) {
            released.append(&mut surplus);
        }
        released.keys().for_each(|id| _ = self.taken.remove(id));
        if surplus.is_empty() {
            let granted = member.target.iter().filter(|id| self.taken.insert(**id));
            member.assigned.extend(granted.map(|id| (*id, self.assignment_epoch)));
            (member.epoch, member.rebalance_by) = (self.assignment_epoch, None);
        } else {
            (member.revoking, member.rebalance_by) =
                (surplus, turn.deadline_in_ms(member.profile.rebalance_timeout_ms));
        }
        if member.epoch != epoch_before {
            member.previous_epoch = epoch_before;
        }
        let has_new_share = has_surplus || member.assigned.len() != count_before;
        (has_new_share || member.epoch != epoch_before || !released.is_empty(), has_new_share)
    }

    /// An epoch that has passed is still good for the partitions that the member has held ever since.
    pub fn check_commit(
        &mut self,
        who: &Identity,
        epoch: i32,
        partitions: &[PartitionId],
        knows_epochs: bool,
    ) -> Result<(), ErrorCode> {
        if epoch < 0 && self.members.is_empty() {
            return Ok(());
        }
        let member = self.members.get(&who.member_id).ok_or(ErrorCode::UnknownMemberId)?;
        let held_since =
            |id: &PartitionId| member.assigned.get(id).or(member.revoking.get(id)).is_some_and(|since| *since <= epoch);
        match member.profile.classic {
            None if !knows_epochs => Err(ErrorCode::UnsupportedVersion),
            _ if epoch == member.epoch || (epoch < member.epoch && partitions.iter().all(held_since)) => Ok(()),
            None => Err(ErrorCode::StaleMemberEpoch),
            Some(_) => Err(ErrorCode::IllegalGeneration),
        }
    }

    pub fn tick(&mut self, turn: &mut Turn<'_>) {
        let late = self
            .members
            .iter()
            .filter(|(_, member)| turn.is_past(member.session_ends) || turn.is_past(member.rebalance_by));
        let late: Vec<_> = late.map(|(id, _)| id.clone()).collect();
        for id in &late {
            tracing::info!(
                event = "member_expiry",
                "group {:?}: member {id:?} fell silent or did not let go in time",
                turn.group_id
            );
        }
        self.remove(turn, &late);
    }
}

/// The profile after this heartbeat, unless it stays as it is.
fn updated(before: Option<&Profile>, beat: &Heartbeat) -> Option<Profile> {
    let says_nothing = beat.epoch != JOINING
        && beat.topics.is_none()
        && beat.pattern.is_none()
        && beat.rack.is_none()
        && beat.assignor.is_none()
        && beat.rebalance_timeout_ms.is_none();
    (!says_nothing).then_some(())?;
    let old = before.cloned().unwrap_or_default();
    let after = Profile {
        instance_id: beat.who.instance_id.clone().or(old.instance_id),
        client: beat.client.clone(),
        rack: beat.rack.clone().or(old.rack),
        rebalance_timeout_ms: beat.rebalance_timeout_ms.unwrap_or(old.rebalance_timeout_ms),
        topics: beat.topics.clone().unwrap_or(old.topics),
        pattern: beat.pattern.clone().unwrap_or(old.pattern),
        assignor: beat.assignor.or(old.assignor),
        classic: beat.classic.clone(),
    };
    Some(after).filter(|after| before != Some(after))
}
