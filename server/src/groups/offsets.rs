//! A group's committed offsets.

use std::collections::BTreeMap;

use ringwake_controller::Image;
use ringwake_wire::{Epoch, ErrorCode, Offset, TopicId};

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
        self.by_topic.is_empty()
    }

    pub fn get(&self, image: &Image, topic: &str, index: i32) -> Option<&Committed> {
        self.by_topic.get(topic)?.get(&index).filter(|committed| committed.is_current(image, topic))
    }

    /// Every partition that has an offset, by topic.
    pub fn partitions(&self, image: &Image) -> Vec<(&str, Vec<i32>)> {
        let topics = self.by_topic.iter().map(|(topic, offsets)| {
            let current = offsets.iter().filter(|(_, committed)| committed.is_current(image, topic));
            (topic.as_str(), current.map(|(index, _)| *index).collect::<Vec<_>>())
        });
        topics.filter(|(_, indexes)| !indexes.is_empty()).collect()
    }

    /// Changes memory alone, and gives what was there.
    pub(super) fn set(&mut self, topic: &str, index: i32, committed: Option<Committed>) -> Option<Committed> {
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
        self.set(topic, index, Some(committed));
        Ok(())
    }

    pub fn delete(&mut self, turn: &mut Turn<'_>, topic: &str, index: i32) {
        if self.set(topic, index, None).is_some() {
            turn.changes.push(Change::new(turn.group_id, Key::Offset(topic, index), None));
        }
    }

    /// Deletes the chosen offsets, and those of topics that are gone.
    pub(super) fn delete_where(&mut self, turn: &mut Turn<'_>, chosen: impl Fn(&str, &Committed) -> bool) {
        let mut doomed = vec![];
        for (topic, offsets) in &self.by_topic {
            let going = offsets
                .iter()
                .filter(|(_, committed)| !committed.is_current(turn.image, topic) || chosen(topic, committed));
            doomed.extend(going.map(|(index, _)| (topic.clone(), *index)));
        }
        doomed.iter().for_each(|(topic, index)| self.delete(turn, topic, *index));
    }
}
