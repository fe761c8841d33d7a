//! Buffers that direct I/O accepts, and a count of the bytes copied between buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::{Buf, BytesMut};

/// The unit of file I/O: positions, lengths and memory addresses are multiples of it.
pub const BLOCK: usize = 4096;

/// An empty buffer that starts on a block boundary and has room for `capacity` bytes.
pub fn aligned(capacity: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(capacity + BLOCK);
    let skipped = buffer.as_ptr().addr().wrapping_neg() % BLOCK;
    buffer.resize(skipped, 0);
    buffer.advance(skipped);
    buffer
}

/// Fills the last block with zeros.
pub fn pad_to_block(buffer: &mut BytesMut) {
    buffer.resize(buffer.len().next_multiple_of(BLOCK), 0);
}

/// A figure that one thread adds to and any thread reads.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.store(self.get() + amount as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
