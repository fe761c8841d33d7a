//! The classic protocol: all members join, one of them shares the work out, and each fetches its share. What they
//! say to each other is opaque here.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupRequest, SyncGroupResponse};
use ringwake_runtime::random_u128;
use ringwake_wire::codec::text;
use ringwake_wire::{ErrorCode, Refusal};
use serde::{Deserialize, Serialize};

use super::records::{self, Change, Key};
use super::{Client, Turn, Waiter};

const MEMBER_BYTES: usize = 512;

/// Who a request says it is from.
#[derive(Clone, Debug)]
pub struct Identity {
    pub member_id: String,
    pub instance_id: Option<String>,
}

/// What a member says of itself when it joins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    /// With its metadata for each, the preferred first.
    pub protocols: Vec<(String, Bytes)>,
}

pub struct Join {
    pub who: Identity,
    pub client: Client,
    pub protocol_type: String,
    pub terms: Terms,
    /// The client can be told its id first, so that a lost answer leaves no stray member.
    pub can_learn_id: bool,
    /// As a returning static leader, it can be told not to share the work out again.
    pub can_skip_assignment: bool,
}

impl Terms {
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| metadata)
    }

    pub fn weight(&self) -> usize {
        self.protocols.iter().map(|(name, metadata)| 64 + name.len() + metadata.len()).sum()
    }

    /// Whether it has a protocol that all the others have too.
    pub fn suits<'a>(&self, others: impl Iterator<Item = &'a Self> + Clone) -> bool {
        self.protocols.iter().any(|(name, _)| others.clone().all(|other| other.metadata(name).is_some()))
    }
}

impl Join {
    pub fn new_member_id(&self) -> String {
        format!("{}-{}", self.who.instance_id.as_ref().unwrap_or(&self.client.id), uuid::Uuid::from_u128(random_u128()))
    }
}

pub fn member_id_required(member_id: &str) -> JoinGroupResponse {
    JoinGroupResponse::default().with_error_code(ErrorCode::MemberIdRequired.code()).with_member_id(text(member_id))
}

#[derive(Default, Serialize, Deserialize)]
pub struct Member {
    pub instance_id: Option<String>,
    pub client: Client,
    pub terms: Terms,
    pub assignment: Bytes,
    #[serde(skip)]
    session_ends: Option<Instant>,
    /// By when it must ask for its share.
    #[serde(skip)]
    sync_by: Option<Instant>,
    #[serde(skip)]
    joining: Option<Waiter<JoinGroupResponse>>,
    #[serde(skip)]
    syncing: Option<Waiter<SyncGroupResponse>>,
}

impl Member {
    pub fn new(instance_id: Option<String>, client: Client, terms: Terms) -> Self {
        Self { instance_id, client, terms, ..Self::default() }
    }

    fn heard(&mut self, turn: &mut Turn<'_>) {
        self.session_ends = turn.deadline_in_ms(self.terms.session_timeout_ms);
    }

    fn refuse_waiters(&mut self, code: ErrorCode) {
        self.joining.take().into_iter().for_each(|waiter| waiter.refuse(code));
        self.syncing.take().into_iter().for_each(|waiter| waiter.refuse(code));
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// Stable, or empty. Only this phase is stored.
    #[default]
    Settled,
    /// An empty group's first members wait for more. Each period that brings one is followed by another.
    Gathering {
        until: Instant,
        at_most_until: Instant,
        has_grown: bool,
    },
    Joining {
        until: Instant,
    },
    Syncing,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Classic {
    /// `None` for a group that only holds offsets.
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    pub generation: i32,
    pub leader: String,
    pub members: BTreeMap<String, Member>,
    pub emptied_ms: Option<i64>,
    #[serde(skip)]
    phase: Phase,
    /// Those that have been given an id and have yet to join with it.
    #[serde(skip)]
    expected: BTreeMap<String, Option<Instant>>,
}

impl Classic {
    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Settled if self.members.is_empty() => "Empty",
            Phase::Settled => "Stable",
            Phase::Gathering { .. } | Phase::Joining { .. } => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
        }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.is_settled()
    }

    pub fn is_settled(&self) -> bool {
        self.phase == Phase::Settled
    }

    pub fn expects_members(&self) -> bool {
        !self.expected.is_empty()
    }

    fn is_rejoining(&self) -> bool {
        matches!(self.phase, Phase::Gathering { .. } | Phase::Joining { .. })
    }

    pub fn weight(&self) -> usize {
        let weight = |(id, member): (&String, &Member)| {
            MEMBER_BYTES + 2 * id.len() + member.client.id.len() + member.terms.weight() + member.assignment.len()
        };
        self.members.iter().map(weight).chain(self.expected.keys().map(|id| MEMBER_BYTES + id.len())).sum()
    }

    pub fn save(&self, turn: &mut Turn<'_>) {
        turn.changes.push(Change::new(turn.group_id, Key::Classic, records::encode(self)));
    }

    /// Gives every member a whole session in which to find this coordinator.
    pub fn resume(&mut self, turn: &mut Turn<'_>) {
        self.members.values_mut().for_each(|member| member.heard(turn));
    }

    fn holder_of(&self, instance_id: &str) -> Option<&String> {
        self.members.iter().find(|(_, member)| member.instance_id.as_deref() == Some(instance_id)).map(|(id, _)| id)
    }

    fn member(&mut self, who: &Identity) -> Result<&mut Member, ErrorCode> {
        let is_right = |member: &Member| who.instance_id.is_none() || member.instance_id == who.instance_id;
        if self.members.get(&who.member_id).is_some_and(is_right) {
            return self.members.get_mut(&who.member_id).ok_or(ErrorCode::UnknownMemberId);
        }
        let is_taken = who.instance_id.as_ref().is_some_and(|instance_id| self.holder_of(instance_id).is_some());
        Err(if is_taken { ErrorCode::FencedInstanceId } else { ErrorCode::UnknownMemberId })
    }

    fn member_in(&mut self, who: &Identity, generation: i32) -> Result<&mut Member, ErrorCode> {
        let is_current = generation == self.generation;
        self.member(who).and_then(|member| is_current.then_some(member).ok_or(ErrorCode::IllegalGeneration))
    }

    pub fn join(&mut self, turn: &mut Turn<'_>, join: Join, waiter: Waiter<JoinGroupResponse>) -> Result<(), Refusal> {
        let same_type = self.members.is_empty() || self.protocol_type.as_ref() == Some(&join.protocol_type);
        if join.protocol_type.is_empty()
            || !same_type
            || !join.terms.suits(self.members.values().map(|member| &member.terms))
        {
            return Err(ErrorCode::InconsistentGroupProtocol.into());
        }
        let is_new = join.who.member_id.is_empty();
        if let Some(old_id) =
            join.who.instance_id.as_ref().filter(|_| is_new).and_then(|instance_id| self.holder_of(instance_id))
        {
            return self.replace(turn, old_id.clone(), join, waiter);
        } else if is_new || self.expected.contains_key(&join.who.member_id) {
            // During a rebalance those that have not come back may be gone.
            let present = self.members.values().filter(|member| member.joining.is_some() || !self.is_rejoining());
            turn.check_room(present.count(), turn.config.classic_max_size)?;
            self.admit(turn, join, waiter);
            return Ok(());
        }
        let (id, must_lead) = (&join.who.member_id, self.is_settled() && join.who.member_id == self.leader);
        let is_rejoining = self.is_rejoining();
        let member = self.member(&join.who)?;
        if member.terms.protocols == join.terms.protocols && !is_rejoining && !must_lead {
            waiter.answer(self.joined(id));
            return Ok(());
        } else if join.terms.weight() > member.terms.weight() {
            turn.check_room(0, 1)?;
        }
        member.refuse_waiters(ErrorCode::RebalanceInProgress);
        (member.terms, member.joining) = (join.terms, Some(waiter));
        self.rebalance(turn);
        Ok(())
    }

    fn admit(&mut self, turn: &mut Turn<'_>, join: Join, waiter: Waiter<JoinGroupResponse>) {
        let is_new = join.who.member_id.is_empty();
        let id = if is_new { join.new_member_id() } else { join.who.member_id };
        if is_new && join.can_learn_id && join.who.instance_id.is_none() {
            waiter.answer(member_id_required(&id));
            self.expected.insert(id, turn.deadline_in_ms(join.terms.session_timeout_ms));
            return;
        }
        self.expected.remove(&id);
        let (delay, patience) =
            (turn.config.initial_rebalance_delay, Duration::from_millis(join.terms.rebalance_timeout_ms.max(0) as u64));
        if let Phase::Gathering { has_grown, .. } = &mut self.phase {
            *has_grown = true;
        } else if self.is_empty() && !delay.is_zero() {
            self.phase = Phase::Gathering {
                until: turn.deadline_in(delay),
                at_most_until: turn.now + patience,
                has_grown: false,
            };
        }
        if self.members.is_empty() {
            (self.protocol_type, self.leader) = (Some(join.protocol_type), id.clone());
        }
        self.members
            .insert(id, Member { joining: Some(waiter), ..Member::new(join.who.instance_id, join.client, join.terms) });
        self.rebalance(turn);
    }

    /// A static member has restarted. It gets its share back with no rebalance, if the protocol stays the same.
    fn replace(
        &mut self,
        turn: &mut Turn<'_>,
        old_id: String,
        join: Join,
        waiter: Waiter<JoinGroupResponse>,
    ) -> Result<(), Refusal> {
        if join.terms.weight() > self.members[&old_id].terms.weight() {
            turn.check_room(0, 1)?;
        }
        let (id, mut member) = (join.new_member_id(), self.members.remove(&old_id).expect("it holds the instance id"));
        member.refuse_waiters(ErrorCode::FencedInstanceId);
        (member.client, member.terms, member.sync_by) = (join.client, join.terms, None);
        member.heard(turn);
        self.members.insert(id.clone(), member);
        let old_leader = self.leader.clone();
        if old_leader == old_id {
            self.leader = id.clone();
        }
        if !self.is_settled() || self.chosen_protocol() != self.protocol {
            self.members.get_mut(&id).expect("inserted above").joining = Some(waiter);
            self.rebalance(turn);
            return Ok(());
        }
        self.save(turn);
        waiter.answer(match join.can_skip_assignment {
            true => self.joined(&id).with_skip_assignment(self.leader == id),
            // It must not take itself for the leader, since nobody would fetch the shares that it makes.
            false => self.joined(&id).with_leader(text(old_leader)).with_members(vec![]),
        });
        Ok(())
    }

    /// Of the protocols that all members have, the one that most prefer.
    pub fn chosen_protocol(&self) -> Option<String> {
        let names = self.members.values().next()?.terms.protocols.iter().map(|(name, _)| name);
        let common = names.filter(|name| self.members.values().all(|member| member.terms.metadata(name).is_some()));
        let mut votes: BTreeMap<_, usize> = common.map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let (preferred, _) = member.terms.protocols.iter().find(|(name, _)| votes.contains_key(name))?;
            *votes.get_mut(preferred)? += 1;
        }
        votes.into_iter().max_by_key(|(_, count)| *count).map(|(name, _)| name.clone())
    }

    fn joined(&self, id: &str) -> JoinGroupResponse {
        let protocol = self.protocol.as_deref().unwrap_or_default();
        let members = self.members.iter().map(|(id, member)| {
            JoinGroupResponseMember::default()
                .with_member_id(text(id))
                .with_group_instance_id(member.instance_id.as_ref().map(text))
                .with_metadata(member.terms.metadata(protocol).cloned().unwrap_or_default())
        });
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(self.protocol_type.as_ref().map(text))
            .with_protocol_name(Some(text(protocol)))
            .with_leader(text(&self.leader))
            .with_member_id(text(id))
            .with_members(if id == self.leader { members.collect() } else { vec![] })
    }

    /// Starts a rebalance unless one has begun, and ends its first phase if everyone is there.
    pub fn rebalance(&mut self, turn: &mut Turn<'_>) {
        if !self.is_rejoining() {
            self.phase = Phase::Joining { until: self.rebalance_deadline(turn) };
            for member in self.members.values_mut() {
                if let Some(waiter) = member.syncing.take() {
                    waiter.refuse(ErrorCode::RebalanceInProgress);
                    member.heard(turn);
                }
                member.sync_by = None;
            }
        }
        let all_there = self.expected.is_empty() && self.members.values().all(|member| member.joining.is_some());
        if all_there && matches!(self.phase, Phase::Joining { .. }) {
            self.end_joining(turn);
        }
    }

    fn rebalance_deadline(&self, turn: &mut Turn<'_>) -> Instant {
        let longest = self.members.values().map(|member| member.terms.rebalance_timeout_ms).max();
        turn.deadline_in(Duration::from_millis(longest.unwrap_or(0).max(0) as u64))
    }

    /// A static member that is late keeps its place for as long as its session lasts.
    fn end_joining(&mut self, turn: &mut Turn<'_>) {
        self.members.retain(|_, member| member.joining.is_some() || member.instance_id.is_some());
        let mut present = self.members.iter().filter(|(_, member)| member.joining.is_some()).map(|(id, _)| id);
        match present.clone().find(|id| **id == self.leader).or(present.next()) {
            Some(leader) => self.leader = leader.clone(),
            None if self.members.is_empty() => {
                (self.generation, self.protocol, self.phase) = (self.generation + 1, None, Phase::Settled);
                self.emptied_ms = Some(turn.now_ms);
                return self.save(turn);
            }
            None => {
                let until = self.rebalance_deadline(turn).max(turn.deadline_in(Duration::from_secs(1)));
                self.phase = Phase::Joining { until };
                return;
            }
        }
        (self.generation, self.protocol, self.phase) = (self.generation + 1, self.chosen_protocol(), Phase::Syncing);
        let (ids, sync_by): (Vec<_>, _) = (self.members.keys().cloned().collect(), self.rebalance_deadline(turn));
        for id in ids {
            let (answer, member) = (self.joined(&id), self.members.get_mut(&id).expect("listed above"));
            member.sync_by = Some(sync_by);
            if let Some(waiter) = member.joining.take() {
                waiter.answer(answer);
                member.heard(turn);
            }
        }
    }

    pub fn sync(
        &mut self,
        turn: &mut Turn<'_>,
        who: &Identity,
        request: &SyncGroupRequest,
        waiter: Waiter<SyncGroupResponse>,
    ) -> Result<(), ErrorCode> {
        self.member_in(who, request.generation_id)?;
        let differs = |given: Option<&str>, own: &Option<String>| given.is_some() && given != own.as_deref();
        if differs(request.protocol_type.as_deref(), &self.protocol_type)
            || differs(request.protocol_name.as_deref(), &self.protocol)
        {
            return Err(ErrorCode::InconsistentGroupProtocol);
        } else if self.is_rejoining() {
            return Err(ErrorCode::RebalanceInProgress);
        }
        let member = self.member(who)?;
        member.refuse_waiters(ErrorCode::RebalanceInProgress);
        (member.syncing, member.sync_by) = (Some(waiter), None);
        let only = match self.phase {
            Phase::Syncing if who.member_id != self.leader => return Ok(()),
            Phase::Syncing => {
                let shares: BTreeMap<_, _> =
                    request.assignments.iter().map(|share| (share.member_id.as_str(), &share.assignment[..])).collect();
                for (id, member) in &mut self.members {
                    member.assignment = Bytes::copy_from_slice(shares.get(id.as_str()).copied().unwrap_or_default());
                }
                self.phase = Phase::Settled;
                self.save(turn);
                None
            }
            _ => Some(&who.member_id),
        };
        let shared = SyncGroupResponse::default()
            .with_protocol_type(self.protocol_type.as_ref().map(text))
            .with_protocol_name(self.protocol.as_ref().map(text));
        let mut give = |member: &mut Member| {
            if let Some(waiter) = member.syncing.take() {
                waiter.answer(shared.clone().with_assignment(member.assignment.clone()));
                member.heard(turn);
            }
        };
        match only {
            Some(id) => self.members.get_mut(id).into_iter().for_each(&mut give),
            None => self.members.values_mut().for_each(&mut give),
        }
        Ok(())
    }

    pub fn heartbeat(&mut self, turn: &mut Turn<'_>, who: &Identity, generation: i32) -> Result<(), ErrorCode> {
        self.member_in(who, generation)?.heard(turn);
        if self.is_rejoining() { Err(ErrorCode::RebalanceInProgress) } else { Ok(()) }
    }

    /// An operator may name a static member by its instance id alone.
    pub fn leave(&mut self, turn: &mut Turn<'_>, leaving: &[Identity]) -> Vec<Result<(), ErrorCode>> {
        let before = self.members.len();
        let mut leave = |who: &Identity| {
            let id = match &who.instance_id {
                _ if self.expected.remove(&who.member_id).is_some() => return Ok(()),
                Some(instance_id) if who.member_id.is_empty() => {
                    self.holder_of(instance_id).ok_or(ErrorCode::UnknownMemberId)?.clone()
                }
                _ => self.member(who).map(|_| who.member_id.clone())?,
            };
            self.members.remove(&id).expect("found above").refuse_waiters(ErrorCode::UnknownMemberId);
            Ok(())
        };
        let outcomes = leaving.iter().map(&mut leave).collect();
        if self.members.len() < before || self.is_rejoining() {
            self.rebalance(turn);
        }
        outcomes
    }

    pub fn check_commit(&mut self, turn: &mut Turn<'_>, who: &Identity, generation: i32) -> Result<(), ErrorCode> {
        if generation < 0 && self.is_empty() {
            return Ok(());
        }
        self.member_in(who, generation)?.heard(turn);
        if self.phase == Phase::Syncing && turn.transaction.is_none() {
            Err(ErrorCode::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    pub fn tick(&mut self, turn: &mut Turn<'_>) {
        let before = self.members.len();
        self.expected.retain(|_, deadline| !turn.is_past(*deadline));
        self.members.retain(|id, member| {
            let is_waiting = member.joining.is_some() || member.syncing.is_some();
            let is_gone = !is_waiting && (turn.is_past(member.session_ends) || turn.is_past(member.sync_by));
            if is_gone {
                tracing::info!(event = "member_expiry", "group {:?}: member {id:?} fell silent", turn.group_id);
            }
            !is_gone
        });
        match self.phase {
            Phase::Gathering { until, at_most_until, has_grown: true }
                if until <= turn.now && turn.now < at_most_until =>
            {
                let until = turn.deadline_in(turn.config.initial_rebalance_delay.min(at_most_until - turn.now));
                self.phase = Phase::Gathering { until, at_most_until, has_grown: false };
            }
            Phase::Gathering { until, .. } | Phase::Joining { until } if turn.is_past(Some(until)) => {
                self.end_joining(turn)
            }
            _ if self.members.len() < before || self.is_rejoining() => self.rebalance(turn),
            _ => {}
        }
    }

    /// Sends away whoever waits, since the group is changing to the other protocol.
    pub fn dissolve(&mut self) {
        self.members.values_mut().for_each(|member| member.refuse_waiters(ErrorCode::RebalanceInProgress));
    }
}
