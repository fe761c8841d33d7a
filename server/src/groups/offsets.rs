//! A group's committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use ringwake_controller::Image;
use ringwake_wire::batch::Outcome;
use ringwake_wire::{Epoch, ErrorCode, Offset, ProducerId, TopicId};

use super::Turn;
use super::records::{self, Change, Key};

#[derive(Clone, Debug)]
pub struct Committed {
    /// The offset counts for this topic alone, and not for a later one of its name.
    pub topic: TopicId,
    pub offset: Offset,
    pub epoch: Epoch,
    pub metadata: Box<str>,
    pub committed_ms: i64,
    /// Old clients may choose it.
    pub expires_ms: Option<i64>,
}

impl Committed {
    fn weight(&self, topic: &str) -> usize {
        2 * size_of::<Self>() + self.metadata.len() + topic.len()
    }

    fn is_current(&self, image: &Image, topic: &str) -> bool {
        image.topic_ids.get(topic) == Some(&self.topic)
    }
}

#[derive(Default)]
pub struct Offsets {
    by_topic: BTreeMap<String, BTreeMap<i32, Committed>>,
    /// Those of open transactions, oldest first. As in a compacted log, the last one written that counts wins.
    pending: BTreeMap<(String, i32), Vec<(ProducerId, Committed)>>,
    weight: usize,
    count: usize,
}

impl Offsets {
    pub fn weight(&self) -> usize {
        self.weight
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Whether an open transaction may yet change the offset.
    pub fn is_pending(&self, topic: &str, index: i32) -> bool {
        !self.pending.is_empty() && self.pending.contains_key(&(topic.into(), index))
    }

    pub fn get(&self, image: &Image, topic: &str, index: i32) -> Option<&Committed> {
        self.by_topic.get(topic)?.get(&index).filter(|committed| committed.is_current(image, topic))
    }

    /// Every partition that has an offset, by topic, and `with_pending` those that a transaction may give one.
    pub fn partitions(&self, image: &Image, with_pending: bool) -> BTreeMap<&str, BTreeSet<i32>> {
        let committed = self
            .by_topic
            .iter()
            .flat_map(|(topic, offsets)| offsets.iter().map(move |(index, offset)| (topic, index, offset)));
        let pending =
            self.pending.iter().filter(|_| with_pending).map(|((topic, index), pending)| (topic, index, &pending[0].1));
        let mut found = BTreeMap::<_, BTreeSet<_>>::new();
        for (topic, index, _) in committed.chain(pending).filter(|(topic, _, offset)| offset.is_current(image, topic)) {
            found.entry(topic.as_str()).or_default().insert(*index);
        }
        found
    }

    /// Changes memory alone, as a record in the log does. Returns whether anything was there.
    pub(super) fn apply(
        &mut self,
        topic: &str,
        index: i32,
        committed: Option<Committed>,
        writer: Option<ProducerId>,
    ) -> bool {
        let was_pending = self.is_pending(topic, index);
        if was_pending {
            self.take_pending(topic, index, |producer| writer.is_none_or(|writer| writer == producer));
        }
        match (committed, writer) {
            (Some(committed), Some(writer)) => {
                (self.count, self.weight) = (self.count + 1, self.weight + committed.weight(topic));
                self.pending.entry((topic.into(), index)).or_default().push((writer, committed));
                was_pending
            }
            (committed, _) => self.set(topic, index, committed).is_some() || was_pending,
        }
    }

    pub(super) fn end_transaction(&mut self, producer: ProducerId, outcome: Outcome) {
        let own = self.pending.iter().filter(|(_, pending)| pending.iter().any(|(writer, _)| *writer == producer));
        for (topic, index) in own.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            let (commits, mut is_older) = (outcome == Outcome::Commit, true);
            let last = self.take_pending(&topic, index, |writer| {
                is_older &= writer != producer;
                writer == producer || (commits && is_older)
            });
            if commits {
                self.set(&topic, index, last);
            }
        }
    }

    /// Removes the chosen producers' offsets, and gives the last.
    fn take_pending(
        &mut self,
        topic: &str,
        index: i32,
        mut chosen: impl FnMut(ProducerId) -> bool,
    ) -> Option<Committed> {
        let (key, mut pending) = self.pending.remove_entry(&(topic.into(), index))?;
        let taken = pending.extract_if(.., |(writer, _)| chosen(*writer)).map(|(_, committed)| committed);
        let last =
            taken.inspect(|old| (self.count, self.weight) = (self.count - 1, self.weight - old.weight(topic))).last();
        self.pending.extend((!pending.is_empty()).then_some((key, pending)));
        last
    }

    fn set(&mut self, topic: &str, index: i32, committed: Option<Committed>) -> Option<Committed> {
        if !self.by_topic.contains_key(topic) {
            self.by_topic.insert(topic.into(), BTreeMap::new());
        }
        let offsets = self.by_topic.get_mut(topic).expect("inserted above");
        self.count += usize::from(committed.is_some());
        self.weight += committed.as_ref().map_or(0, |new| new.weight(topic));
        let old = match committed {
            Some(committed) => offsets.insert(index, committed),
            None => offsets.remove(&index),
        };
        self.count -= usize::from(old.is_some());
        self.weight -= old.as_ref().map_or(0, |old| old.weight(topic));
        if offsets.is_empty() {
            self.by_topic.remove(topic);
        }
        old
    }

    /// When memory is spent, offsets that are there can still be moved.
    pub(super) fn commit(
        &mut self,
        turn: &mut Turn<'_>,
        topic: &str,
        index: i32,
        committed: Committed,
    ) -> Result<(), ErrorCode> {
        let fits_in_old =
            || self.get(turn.image, topic, index).is_some_and(|old| old.metadata.len() >= committed.metadata.len());
        if committed.metadata.len() > turn.config.max_metadata_bytes {
            return Err(ErrorCode::OffsetMetadataTooLarge);
        } else if !turn.has_room && !fits_in_old() {
            return Err(ErrorCode::InvalidCommitOffsetSize);
        }
        turn.changes.push(Change::new(
            turn.group_id,
            Key::Offset(topic, index),
            Some(records::encode_offset(&committed)),
        ));
        self.apply(topic, index, Some(committed), turn.transaction.map(|producer| producer.id));
        Ok(())
    }

    pub fn delete(&mut self, turn: &mut Turn<'_>, topic: &str, index: i32) {
        if self.apply(topic, index, None, None) {
            turn.changes.push(Change::new(turn.group_id, Key::Offset(topic, index), None));
        }
    }

    pub(super) fn delete_all(&mut self, turn: &mut Turn<'_>) {
        let pending: Vec<_> = self.pending.keys().cloned().collect();
        pending.iter().for_each(|(topic, index)| self.delete(turn, topic, *index));
        self.delete_where(turn, |_, _| true);
    }

    /// Deletes the chosen offsets, and those of topics that are gone, unless a transaction is moving them.
    pub(super) fn delete_where(&mut self, turn: &mut Turn<'_>, chosen: impl Fn(&str, &Committed) -> bool) {
        let mut doomed = vec![];
        for (topic, offsets) in &self.by_topic {
            let going = offsets
                .iter()
                .filter(|(_, committed)| !committed.is_current(turn.image, topic) || chosen(topic, committed));
            doomed.extend(going.map(|(index, _)| (topic.clone(), *index)));
        }
        doomed.retain(|(topic, index)| !self.is_pending(topic, *index));
        doomed.iter().for_each(|(topic, index)| self.delete(turn, topic, *index));
    }
}
