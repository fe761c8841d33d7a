//! The keys on a compacted topic. They follow from a message's number, so the checker knows what may be gone. In each
//! five messages, one key is never written again, one is deleted later, one message is such a deletion, and two write
//! keys that are written again and again.

use bytes::{Buf, BufMut};

use crate::message::Stamp;

/// A tombstone deletes the message this many before it.
const DELETION_LAG: u64 = 26;
const REWRITE_PERIOD: u64 = 20;

pub type Key = [u8; 12];

pub fn is_tombstone(number: u64) -> bool {
    number % 5 == 2 && number > DELETION_LAG
}

pub fn key_of(Stamp { producer, number, .. }: Stamp) -> Key {
    let mut key = Key::default();
    let mut fields = &mut key[..];
    fields.put_u32(producer);
    fields.put_u64(match number % 5 {
        _ if is_tombstone(number) => number - DELETION_LAG,
        3 | 4 => number % REWRITE_PERIOD,
        _ => number,
    });
    key
}

pub fn stamp_of_tombstone(mut key: &[u8]) -> Option<Stamp> {
    let (producer, deleted) = (key.try_get_u32().ok()?, key.try_get_u64().ok()?);
    Some(Stamp { producer, number: deleted.checked_add(DELETION_LAG)?, due_us: 0 })
}
