//! The values that have a form of Ringwake's own.

use bytes::BytesMut;
use serde::Serialize;
use serde::de::DeserializeOwned;

const VERSION: [u8; 2] = [0, 0];

pub fn encode(value: &impl Serialize) -> Option<BytesMut> {
    Some(postcard::to_extend(value, BytesMut::from(&VERSION[..])).expect("a coordinator's state serialises"))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&VERSION)?).ok()
}
