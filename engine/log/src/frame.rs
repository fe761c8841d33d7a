//! A batch on disk, the same in segments and journals: a header, optional padding, and the batch's body.
//!
//! The header's checksum covers the offset, epoch and length, which Kafka's leaves out, and Kafka's checksum itself,
//! which covers the rest. It starts from a salt that belongs to the file, so that neither an earlier use of the same
//! blocks nor a record's content can pass for a frame.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use ringwake_runtime::buffer::{self, BLOCK, Counter};
use ringwake_wire::batch::{Batch, Entry, UNCHECKED_BYTES};
use ringwake_wire::frame::Backing;
use ringwake_wire::{Epoch, Offset};

pub const HEADER_BYTES: usize = 36;
/// From this size a batch goes to disk from the buffer that it arrived in.
const IN_PLACE_FROM: usize = 64 << 10;
const MAGIC: &[u8; 4] = b"RWfr";
const CHECKED_FROM: usize = 8;

pub type Salt = u32;

pub fn size(entry: &Entry) -> usize {
    HEADER_BYTES + entry.batch.body().len()
}

/// What the frame with this intact header takes in its file, padding included.
pub fn extent(header: &[u8]) -> usize {
    let mut lengths = &header[CHECKED_FROM..];
    HEADER_BYTES + lengths.get_u32_le() as usize + lengths.get_u32_le() as usize
}

pub fn is_large(entry: &Entry) -> bool {
    entry.batch.body().len() >= IN_PLACE_FROM
}

fn checksum(salt: Salt, header: &[u8], body: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c_append(salt, &header[CHECKED_FROM..HEADER_BYTES]), &body[..UNCHECKED_BYTES])
}

fn put_header(out: &mut BytesMut, salt: Salt, entry: &Entry, padding: usize) {
    let start = out.len();
    out.put_slice(MAGIC);
    out.put_u32_le(0);
    out.put_u32_le(entry.batch.body().len() as u32);
    out.put_u32_le(padding as u32);
    out.put_i64_le(entry.offset.0);
    out.put_i32_le(entry.epoch.0);
    out.put_i64_le(entry.batch.max_timestamp());
    let checksum = checksum(salt, &out[start..], entry.batch.body());
    (&mut out[start + MAGIC.len()..]).put_u32_le(checksum);
    out.put_bytes(0, padding);
}

pub fn put(out: &mut BytesMut, salt: Salt, entry: &Entry) {
    put_header(out, salt, entry, 0);
    out.put_slice(entry.batch.body());
}

/// Frames laid out as whole blocks for one write.
pub struct Blocks {
    pub parts: Vec<Bytes>,
    /// Where each frame starts.
    pub positions: Vec<u64>,
    pub length: u64,
}

/// Small batches are gathered. A large one is padded to lie at the same place within a block as it does in memory,
/// so only its first and last partial blocks are copied.
pub fn lay_out(entries: &[Entry], salt: Salt, copied: &Counter) -> Blocks {
    let gathered_size = |entry: &Entry| if is_large(entry) { HEADER_BYTES + 3 * BLOCK } else { size(entry) };
    let mut gathered = buffer::aligned(entries.iter().map(gathered_size).sum::<usize>() + BLOCK);
    let mut blocks = Blocks { parts: vec![], positions: Vec::with_capacity(entries.len()), length: 0 };
    for entry in entries {
        blocks.positions.push(blocks.length + gathered.len() as u64);
        let body = entry.batch.body();
        if !is_large(entry) {
            put(&mut gathered, salt, entry);
            copied.add(body.len());
            continue;
        }
        let padding = body.as_ptr().addr().wrapping_sub(gathered.len() + HEADER_BYTES) % BLOCK;
        put_header(&mut gathered, salt, entry, padding);
        let head = body.as_ptr().addr().wrapping_neg() % BLOCK;
        let tail = body.len() - (body.len() - head) % BLOCK;
        gathered.put_slice(&body[..head]);
        blocks.length += (gathered.len() + tail - head) as u64;
        blocks.parts.extend([gathered.split().freeze(), body.slice(head..tail)]);
        gathered.put_slice(&body[tail..]);
        copied.add(head + body.len() - tail);
    }
    buffer::pad_to_block(&mut gathered);
    blocks.length += gathered.len() as u64;
    blocks.parts.extend(Some(gathered.freeze()).filter(|rest| !rest.is_empty()));
    blocks
}

/// What was found in a stretch of a file.
#[derive(Default)]
pub struct Scan {
    /// Every intact frame with where it starts. Damage shows as a gap in their offsets.
    pub frames: Vec<(usize, Entry)>,
    /// Where to go on from, and how many bytes from there are known to be needed.
    pub resume: (usize, usize),
}

pub fn scan(bytes: &Bytes, salt: Salt) -> Scan {
    let (mut frames, mut at, backing) = (vec![], 0, Backing::of(bytes));
    let finder = memchr::memmem::Finder::new(MAGIC);
    while let Some(skipped) = finder.find(&bytes[at..]) {
        at += skipped;
        let Some(mut fields) = bytes.get(at + MAGIC.len()..at + HEADER_BYTES) else {
            return Scan { frames, resume: (at, HEADER_BYTES) };
        };
        let (expected, length, padding) =
            (fields.get_u32_le(), fields.get_u32_le() as usize, fields.get_u32_le() as usize);
        let (offset, epoch, max_timestamp) =
            (Offset(fields.get_i64_le()), Epoch(fields.get_i32_le()), fields.get_i64_le());
        let body = at + HEADER_BYTES + padding;
        if padding < BLOCK && bytes.len() < body + UNCHECKED_BYTES {
            return Scan { frames, resume: (at, body + UNCHECKED_BYTES - at) };
        } else if padding >= BLOCK || checksum(salt, &bytes[at..], &bytes[body..]) != expected {
            at += MAGIC.len();
            continue;
        } else if bytes.len() < body + length {
            return Scan { frames, resume: (at, body + length - at) };
        }
        let batch = Batch::verified(bytes.slice(body..body + length), max_timestamp, backing);
        frames.extend(batch.map(|batch| (at, Entry { offset, epoch, batch })));
        at = body + length;
    }
    Scan { frames, resume: (at.max(bytes.len().saturating_sub(MAGIC.len() - 1)), 0) }
}
