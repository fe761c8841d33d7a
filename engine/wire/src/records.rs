//! The records inside a batch, once decompressed.

use bytes::{BufMut, BytesMut};

#[derive(Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset_delta: i64,
    pub timestamp_delta: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    encoded_headers: &'a [u8],
    /// All of the record as it lies in its batch.
    pub encoded: &'a [u8],
}

impl<'a> Record<'a> {
    /// Takes one record off the front, headers included. `None` if it is malformed.
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let start = *bytes;
        let mut fields = take_bytes(bytes)??;
        let _attributes = fields.split_off_first()?;
        let (timestamp_delta, offset_delta) = (take_varint(&mut fields)?, take_varint(&mut fields)?);
        let (key, value) = (take_bytes(&mut fields)?, take_bytes(&mut fields)?);
        let (header_count, encoded_headers) = (u32::try_from(take_varint(&mut fields)?).ok()?, fields);
        for _ in 0..header_count {
            take_header(&mut fields)?;
        }
        let encoded = &start[..start.len() - bytes.len()];
        fields.is_empty().then_some(Self { offset_delta, timestamp_delta, key, value, encoded_headers, encoded })
    }

    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> {
        let mut rest = self.encoded_headers;
        std::iter::from_fn(move || take_header(&mut rest))
    }
}

/// A name and a value.
pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

fn take_header<'a>(bytes: &mut &'a [u8]) -> Option<Header<'a>> {
    Some((take_bytes(bytes)??, take_bytes(bytes)?))
}

/// Writes a record with no headers. Its value is the given pieces joined.
pub fn put_record(
    out: &mut BytesMut,
    offset_delta: i64,
    timestamp_delta: i64,
    key: Option<&[u8]>,
    value: Option<&[&[u8]]>,
) {
    let key_length = key.map_or(-1, |key| key.len() as i64);
    let value_length = value.map_or(-1, |pieces| pieces.iter().map(|piece| piece.len() as i64).sum());
    let numbers = [timestamp_delta, offset_delta, key_length, value_length];
    let number_bytes: u32 = numbers.iter().map(|number| (zigzag(*number) | 1).ilog2() / 7 + 1).sum();
    put_unsigned_varint(out, zigzag(1 + i64::from(number_bytes) + key_length.max(0) + value_length.max(0) + 1));
    out.put_u8(0);
    numbers[..3].iter().for_each(|number| put_unsigned_varint(out, zigzag(*number)));
    out.put_slice(key.unwrap_or_default());
    put_unsigned_varint(out, zigzag(value_length));
    value.into_iter().flatten().for_each(|piece| out.put_slice(piece));
    out.put_u8(0);
}

pub fn put_unsigned_varint(out: &mut BytesMut, mut number: u64) {
    while number >= 0x80 {
        out.put_u8(number as u8 | 0x80);
        number >>= 7;
    }
    out.put_u8(number as u8);
}

fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

pub fn take_unsigned_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0u64;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

fn take_varint(bytes: &mut &[u8]) -> Option<i64> {
    take_unsigned_varint(bytes).map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
}

/// The inner `None` is a null.
fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take_varint(bytes)? {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
