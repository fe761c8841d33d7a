//! A group: its offsets, and its members under whichever protocol they use.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::{JoinGroupResponse, SyncGroupRequest, SyncGroupResponse};
use ringwake_wire::{ErrorCode, PartitionId, ProducerId, Refusal};

use super::classic::Classic;
use super::consumer::{self, Consumer, JOINING, Standing};
use super::migration::CONSUMER_TYPE;
use super::offsets::Offsets;
use super::records::{self, Change, Key};
use super::{Committed, Heartbeat, Identity, Join, Turn, Waiter};

/// Kafka's, which clients may see.
const FIRST_CONSUMER_EPOCH: i32 = 1;

#[derive(Default)]
pub enum Members {
    /// There is no such group.
    #[default]
    Unknown,
    Classic(Classic),
    Consumer(Consumer),
}

#[derive(Default)]
pub struct Group {
    pub members: Members,
    pub offsets: Offsets,
}

pub fn not_found(reason: &str) -> Refusal {
    Refusal::new(ErrorCode::GroupIdNotFound, reason)
}

impl Group {
    /// Its type, its members' protocol type and its state.
    pub fn summary(&self) -> Option<(&'static str, &str, &'static str)> {
        match &self.members {
            Members::Unknown => None,
            Members::Classic(group) => {
                Some(("classic", group.protocol_type.as_deref().unwrap_or_default(), group.state()))
            }
            Members::Consumer(group) => Some(("consumer", CONSUMER_TYPE, group.state())),
        }
    }

    fn is_empty(&self) -> bool {
        match &self.members {
            Members::Unknown => true,
            Members::Classic(group) => group.is_empty(),
            Members::Consumer(group) => group.members.is_empty(),
        }
    }

    /// How many records in the log stand for it, at most.
    pub(super) fn record_count(&self) -> usize {
        let members = if let Members::Consumer(group) = &self.members { group.members.len() } else { 0 };
        1 + members + self.offsets.count()
    }

    pub(super) fn members_weight(&self) -> usize {
        match &self.members {
            Members::Unknown => 0,
            Members::Classic(group) => group.weight(),
            Members::Consumer(group) => group.weight(),
        }
    }

    /// Puts other members in the place of these, in the log too.
    fn replace_members(&mut self, turn: &mut Turn<'_>, members: Members) {
        let mut forget = |key| turn.changes.push(Change::new(turn.group_id, key, None));
        match &mut std::mem::replace(&mut self.members, members) {
            Members::Unknown => {}
            Members::Classic(group) => {
                group.dissolve();
                forget(Key::Classic);
            }
            Members::Consumer(group) => {
                group.members.keys().map(|id| Key::Member(id)).chain([Key::Consumer]).for_each(forget)
            }
        }
        match &self.members {
            Members::Classic(group) if !group.is_empty() => group.save(turn),
            Members::Consumer(group) => {
                group.save(turn);
                group.members.iter().for_each(|(id, member)| member.save(turn, id));
            }
            _ => {}
        }
        self.resume(turn);
    }

    pub(super) fn resume(&mut self, turn: &mut Turn<'_>) {
        match &mut self.members {
            Members::Unknown => {}
            Members::Classic(group) => group.resume(turn),
            Members::Consumer(group) => group.resume(turn),
        }
    }

    /// Runs a request that would found the group, and leaves no group behind if it is refused.
    fn found<T>(
        &mut self,
        turn: &mut Turn<'_>,
        members: Members,
        request: impl FnOnce(&mut Self, &mut Turn<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let was_unknown = matches!(self.members, Members::Unknown);
        self.replace_members(turn, members);
        request(self, turn).inspect_err(|_| {
            if was_unknown {
                self.members = Members::Unknown;
                turn.changes.clear();
            }
        })
    }

    pub fn join(&mut self, turn: &mut Turn<'_>, join: Join, waiter: Waiter<JoinGroupResponse>) -> Result<(), Refusal> {
        turn.members_changed = true;
        match &mut self.members {
            Members::Classic(group) => group.join(turn, join, waiter),
            Members::Consumer(group) if !group.members.is_empty() => {
                waiter.answer(group.classic_join(turn, join)?);
                self.downgrade_if_all_classic(turn);
                Ok(())
            }
            _ if !join.who.member_id.is_empty() => Err(ErrorCode::UnknownMemberId.into()),
            _ => self.found(turn, Members::Classic(Classic::default()), |group, turn| group.join(turn, join, waiter)),
        }
    }

    pub fn sync(
        &mut self,
        turn: &mut Turn<'_>,
        who: &Identity,
        request: &SyncGroupRequest,
        waiter: Waiter<SyncGroupResponse>,
    ) -> Result<(), Refusal> {
        match &mut self.members {
            Members::Unknown => Err(ErrorCode::UnknownMemberId.into()),
            Members::Classic(group) => Ok(group.sync(turn, who, request, waiter)?),
            Members::Consumer(group) => group.classic_sync(turn, who, request).map(|answer| waiter.answer(answer)),
        }
    }

    pub fn classic_heartbeat(&mut self, turn: &mut Turn<'_>, who: &Identity, generation: i32) -> Result<(), Refusal> {
        match &mut self.members {
            Members::Unknown => Err(ErrorCode::UnknownMemberId.into()),
            Members::Classic(group) => Ok(group.heartbeat(turn, who, generation)?),
            Members::Consumer(group) => group.classic_heartbeat(turn, who, generation),
        }
    }

    pub fn leave(&mut self, turn: &mut Turn<'_>, leaving: &[Identity]) -> Vec<Result<(), ErrorCode>> {
        turn.members_changed = true;
        let outcomes = match &mut self.members {
            Members::Unknown => vec![Err(ErrorCode::UnknownMemberId); leaving.len()],
            Members::Classic(group) => group.leave(turn, leaving),
            Members::Consumer(group) => group.classic_leave(turn, leaving),
        };
        self.downgrade_if_all_classic(turn);
        outcomes
    }

    pub fn heartbeat(&mut self, turn: &mut Turn<'_>, beat: Heartbeat) -> Result<Standing, Refusal> {
        let group = match &mut self.members {
            Members::Consumer(group) => {
                let is_leaving = beat.epoch < JOINING;
                return group.heartbeat(turn, beat).inspect(|_| {
                    if is_leaving {
                        self.downgrade_if_all_classic(turn)
                    }
                });
            }
            _ if beat.epoch != JOINING => return Err(not_found("there is no such group of the consumer protocol")),
            Members::Classic(group) if !group.is_empty() => {
                let upgraded = group.upgraded(turn).filter(|_| turn.config.may_upgrade);
                upgraded.ok_or_else(|| {
                    not_found("the group has classic members, and cannot change protocol while they run")
                })?
            }
            _ => Consumer::new(FIRST_CONSUMER_EPOCH),
        };
        let outcome = self.found(turn, Members::Consumer(group), |group, turn| group.heartbeat(turn, beat));
        outcome.inspect_err(|_| self.downgrade_if_all_classic(turn))
    }

    fn downgrade_if_all_classic(&mut self, turn: &mut Turn<'_>) {
        if let Members::Consumer(group) = &self.members
            && let Some(classic) = turn.config.may_downgrade.then(|| group.downgraded(turn.image)).flatten()
        {
            self.replace_members(turn, Members::Classic(classic));
            if let Members::Classic(group) = &mut self.members {
                group.rebalance(turn);
            }
        }
    }

    /// `epoch` is a classic member's generation, and negative from a client that is no member.
    pub fn check_commit(
        &mut self,
        turn: &mut Turn<'_>,
        who: &Identity,
        epoch: i32,
        partitions: &[PartitionId],
        knows_epochs: bool,
    ) -> Result<(), ErrorCode> {
        match &mut self.members {
            Members::Unknown if epoch < 0 => Ok(()),
            // A producer need not say whose offsets it commits.
            _ if turn.transaction.is_some() && epoch < 0 && who.member_id.is_empty() && who.instance_id.is_none() => {
                Ok(())
            }
            Members::Unknown if knows_epochs => Err(ErrorCode::GroupIdNotFound),
            Members::Unknown => Err(ErrorCode::IllegalGeneration),
            Members::Classic(group) => group.check_commit(turn, who, epoch),
            Members::Consumer(group) => group.check_commit(who, epoch, partitions, knows_epochs),
        }
    }

    pub fn commit(
        &mut self,
        turn: &mut Turn<'_>,
        topic: &str,
        index: i32,
        committed: Committed,
    ) -> Result<(), ErrorCode> {
        self.offsets.commit(turn, topic, index, committed)?;
        if let Members::Unknown = self.members {
            self.members = Members::Classic(Classic::default());
        }
        Ok(())
    }

    /// A member of the consumer protocol that names itself must be up to date.
    pub fn check_fetch(&self, member_id: Option<&str>, epoch: i32) -> Result<(), ErrorCode> {
        match &self.members {
            Members::Consumer(group) if member_id.is_some() || epoch >= 0 => {
                let member = group.members.get(member_id.unwrap_or_default()).ok_or(ErrorCode::UnknownMemberId)?;
                if member.epoch == epoch { Ok(()) } else { Err(ErrorCode::StaleMemberEpoch) }
            }
            _ => Ok(()),
        }
    }

    /// The topics that members read, whose offsets must stay. It is an error if that cannot be told.
    pub fn subscribed_names(&self, turn: &Turn<'_>) -> Result<BTreeSet<String>, ErrorCode> {
        match &self.members {
            Members::Unknown => Err(ErrorCode::GroupIdNotFound),
            _ if self.is_empty() => Ok(BTreeSet::new()),
            Members::Classic(group) => group.subscribed_names().ok_or(ErrorCode::NonEmptyGroup),
            Members::Consumer(group) => Ok(group.subscribed_names(turn.image)),
        }
    }

    pub fn delete(&mut self, turn: &mut Turn<'_>) -> Result<(), Refusal> {
        if let Members::Unknown = self.members {
            return Err(not_found("there is no such group"));
        } else if !self.is_empty() {
            return Err(Refusal::new(ErrorCode::NonEmptyGroup, "the group has members"));
        }
        self.offsets.delete_all(turn);
        self.replace_members(turn, Members::Unknown);
        Ok(())
    }

    pub(super) fn tick(&mut self, turn: &mut Turn<'_>) {
        turn.members_changed = true;
        match &mut self.members {
            Members::Unknown => {}
            Members::Classic(group) => group.tick(turn),
            Members::Consumer(group) => group.tick(turn),
        }
        self.downgrade_if_all_classic(turn);
    }

    /// An offset expires once no member has read its topic, and none has committed it, for the retention time. An
    /// empty group goes with its last offset.
    pub(super) fn expire(&mut self, turn: &mut Turn<'_>) {
        let (emptied_ms, is_changing) = match &self.members {
            Members::Unknown => return,
            Members::Classic(group) => (group.emptied_ms, !group.is_settled() || group.expects_members()),
            Members::Consumer(group) => (group.emptied_ms, false),
        };
        let emptied_ms = emptied_ms.filter(|_| self.is_empty()).unwrap_or(i64::MIN);
        let (subscribed, now_ms, retention_ms) =
            (self.subscribed_names(turn), turn.now_ms, turn.config.offsets_retention_ms);
        self.offsets.delete_where(turn, |topic, committed| {
            let expires_ms = committed.expires_ms.unwrap_or(committed.committed_ms.max(emptied_ms) + retention_ms);
            !is_changing
                && now_ms >= expires_ms
                && subscribed.as_ref().is_ok_and(|subscribed| !subscribed.contains(topic))
        });
        if !is_changing && self.is_empty() && self.offsets.is_empty() {
            self.replace_members(turn, Members::Unknown);
        }
    }
}

/// A group as far as its records have been read. Compaction may have left them in any order.
#[derive(Default)]
pub struct Replay {
    pub offsets: Offsets,
    classic: Option<Classic>,
    consumer: Option<Consumer>,
    members: BTreeMap<String, consumer::Member>,
}

impl Replay {
    /// `None` if the value cannot be understood.
    pub fn apply(&mut self, key: Key<'_>, value: Option<&[u8]>, writer: Option<ProducerId>) -> Option<()> {
        fn read<T>(value: Option<&[u8]>, decode: impl Fn(&[u8]) -> Option<T>) -> Option<Option<T>> {
            value.map_or(Some(None), |bytes| decode(bytes).map(Some))
        }
        match key {
            Key::Offset(topic, index) => {
                _ = self.offsets.apply(topic, index, read(value, records::decode_offset)?, writer)
            }
            Key::Classic => self.classic = read(value, records::decode)?,
            Key::Consumer => self.consumer = read(value, records::decode)?,
            Key::Member(id) => drop(match read(value, records::decode)? {
                Some(member) => self.members.insert(id.into(), member),
                None => self.members.remove(id),
            }),
        }
        Some(())
    }

    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty() && self.classic.is_none() && self.consumer.is_none() && self.members.is_empty()
    }

    pub fn finish(self) -> Group {
        let members = match self.consumer {
            Some(mut group) => {
                group.members = self.members;
                Members::Consumer(group)
            }
            None => Members::Classic(self.classic.unwrap_or_default()),
        };
        Group { members, offsets: self.offsets }
    }
}
