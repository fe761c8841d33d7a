//! The records of the internal topic. Committed offsets have Kafka's own form, which monitoring tools read. Groups
//! and members have kinds of key that such tools pass over.

use bytes::{Buf, BufMut, BytesMut};
use ringwake_wire::records::{put_unsigned_varint, take_unsigned_varint};
use ringwake_wire::{Epoch, Offset, TopicId};
use uuid::Uuid;

use super::Committed;
pub use crate::internal::{decode, encode};

const OFFSET_KEY: i16 = 1;
const CLASSIC_KEY: i16 = 1000;
const CONSUMER_KEY: i16 = 1001;
const MEMBER_KEY: i16 = 1002;
const OFFSET_VERSION: i16 = 4;
const TOPIC_ID_TAG: u64 = 0;
const EXPIRY_TAG: u64 = 1000;

/// What a record is about, within its group.
#[derive(Debug, PartialEq, Eq)]
pub enum Key<'a> {
    Offset(&'a str, i32),
    /// With all its members.
    Classic,
    Consumer,
    Member(&'a str),
}

/// A record. No value removes the key.
pub struct Change {
    pub key: BytesMut,
    pub value: Option<BytesMut>,
    pub is_of_members: bool,
}

impl Change {
    pub fn new(group_id: &str, about: Key<'_>, value: Option<BytesMut>) -> Self {
        let (kind, name, index) = match about {
            Key::Offset(topic, index) => (OFFSET_KEY, Some(topic), Some(index)),
            Key::Classic => (CLASSIC_KEY, None, None),
            Key::Consumer => (CONSUMER_KEY, None, None),
            Key::Member(id) => (MEMBER_KEY, Some(id), None),
        };
        let mut key = BytesMut::new();
        key.put_i16(kind);
        for text in [group_id].into_iter().chain(name) {
            key.put_u16(text.len().try_into().expect("ids are bounded"));
            key.put_slice(text.as_bytes());
        }
        index.inspect(|index| key.put_i32(*index));
        Self { key, value, is_of_members: kind != OFFSET_KEY }
    }
}

fn take_text<'a>(bytes: &mut &'a [u8], length: usize) -> Option<&'a str> {
    str::from_utf8(bytes.split_off(..length)?).ok()
}

/// The group's id, and what in it the record is about.
pub fn decode_key(mut bytes: &[u8]) -> Option<(&str, Key<'_>)> {
    let kind = bytes.try_get_i16().ok()?;
    let mut text = || bytes.try_get_u16().ok().and_then(|length| take_text(&mut bytes, length.into()));
    let group_id = text()?;
    let key = match kind {
        OFFSET_KEY => Key::Offset(text()?, bytes.try_get_i32().ok()?),
        CLASSIC_KEY => Key::Classic,
        CONSUMER_KEY => Key::Consumer,
        MEMBER_KEY => Key::Member(text()?),
        _ => return None,
    };
    Some((group_id, key))
}

pub fn encode_offset(committed: &Committed) -> BytesMut {
    let mut out = BytesMut::with_capacity(64 + committed.metadata.len());
    out.put_i16(OFFSET_VERSION);
    out.put_i64(committed.offset.0);
    out.put_i32(committed.epoch.0);
    put_unsigned_varint(&mut out, committed.metadata.len() as u64 + 1);
    out.put_slice(committed.metadata.as_bytes());
    out.put_i64(committed.committed_ms);
    put_unsigned_varint(&mut out, 1 + u64::from(committed.expires_ms.is_some()));
    let mut tagged = |tag, field: &[u8]| {
        put_unsigned_varint(&mut out, tag);
        put_unsigned_varint(&mut out, field.len() as u64);
        out.put_slice(field);
    };
    tagged(TOPIC_ID_TAG, committed.topic.0.as_bytes());
    committed.expires_ms.inspect(|expires_ms| tagged(EXPIRY_TAG, &expires_ms.to_be_bytes()));
    out
}

pub fn decode_offset(bytes: &[u8]) -> Option<Committed> {
    let bytes = &mut bytes.strip_prefix(&OFFSET_VERSION.to_be_bytes())?;
    let (offset, epoch) = (Offset(bytes.try_get_i64().ok()?), Epoch(bytes.try_get_i32().ok()?));
    let length = take_unsigned_varint(bytes)?.checked_sub(1)?;
    let (metadata, committed_ms) = (take_text(bytes, length as usize)?.into(), bytes.try_get_i64().ok()?);
    let mut committed =
        Committed { topic: TopicId::default(), offset, epoch, metadata, committed_ms, expires_ms: None };
    for _ in 0..take_unsigned_varint(bytes)? {
        let (tag, length) = (take_unsigned_varint(bytes)?, take_unsigned_varint(bytes)?);
        let mut field = bytes.split_off(..length as usize)?;
        match tag {
            TOPIC_ID_TAG => committed.topic = TopicId(Uuid::from_slice(field).ok()?),
            EXPIRY_TAG => committed.expires_ms = Some(field.try_get_i64().ok()?),
            _ => {}
        }
    }
    Some(committed)
}
