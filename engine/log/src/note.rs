//! Small values on disk. Each is written twice, in separate blocks with a checksum each, so that one damaged block
//! loses nothing.

use std::io::ErrorKind;
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use ringwake_runtime::buffer::{self, BLOCK};
use ringwake_runtime::fs::{self, File, OpenMode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{AtPath, Result, StorageError};

const MAGIC: u32 = u32::from_le_bytes(*b"RWnt");
const HEADER_BYTES: usize = 12;
const TEMPORARY: &str = "tmp";

/// Both copies, in whole blocks.
pub fn encode(value: &impl Serialize) -> Bytes {
    let payload = postcard::to_stdvec(value).expect("stored types serialise");
    let mut blocks = buffer::aligned(2 * (HEADER_BYTES + payload.len() + BLOCK));
    for _ in 0..2 {
        blocks.put_u32_le(MAGIC);
        blocks.put_u32_le(payload.len() as u32);
        blocks.put_u32_le(crc32c::crc32c_append(MAGIC, &payload));
        blocks.put_slice(&payload);
        buffer::pad_to_block(&mut blocks);
    }
    blocks.freeze()
}

/// The payload of every intact copy, in order.
pub fn intact_copies(mut blocks: &[u8]) -> Vec<&[u8]> {
    let mut found = vec![];
    while !blocks.is_empty() {
        let payload = first_payload(blocks);
        found.extend(payload);
        let skipped = payload.map_or(BLOCK, |payload| (HEADER_BYTES + payload.len()).next_multiple_of(BLOCK));
        blocks = blocks.get(skipped..).unwrap_or_default();
    }
    found
}

fn first_payload(mut bytes: &[u8]) -> Option<&[u8]> {
    let (magic, length, checksum) =
        (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
    bytes.get(..length as usize).filter(|payload| magic == MAGIC && crc32c::crc32c_append(MAGIC, payload) == checksum)
}

pub fn decode<T: DeserializeOwned>(path: &Path, payload: &[u8]) -> Result<T> {
    postcard::from_bytes(payload).map_err(|error| StorageError::new(path, format!("cannot be understood: {error}")))
}

/// The whole file, or `None` if there is none.
pub async fn read_file(path: &Path) -> Result<Option<Bytes>> {
    match File::open(path, OpenMode::ReadOnly).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file.at(path)?.read_all().await.at(path).map(Some),
    }
}

pub async fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = read_file(path).await? else { return Ok(None) };
    let copies = intact_copies(&bytes);
    let payload = copies.first().ok_or_else(|| StorageError::new(path, "both copies of its content are damaged"))?;
    let value = decode(path, payload)?;
    if copies.len() == 1 {
        tracing::warn!("{}: one of its two copies is damaged", path.display());
    }
    Ok(Some(value))
}

/// Replaces the file durably. After a crash it holds the old value or the new one.
pub fn write<'a, T: Serialize>(path: &'a Path, value: &T) -> impl Future<Output = Result<()>> + use<'a, T> {
    replace(path, encode(value))
}

pub async fn replace(path: &Path, blocks: Bytes) -> Result<()> {
    let temporary = path.with_added_extension(TEMPORARY);
    let file = File::open(&temporary, OpenMode::Replace).await.at(&temporary)?;
    file.write_durably(0, vec![blocks]).await.at(&temporary)?;
    fs::rename(&temporary, path).await.at(path)?;
    fs::sync_directory(path.parent().expect("a file has a directory")).await.at(path)
}
