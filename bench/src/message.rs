//! Messages that say who sent them and when, and whose every byte can be checked.

use bytes::{Buf, BufMut};
use ringwake_wire::batch::BatchBuilder;

pub const STAMP_BYTES: usize = 20;
/// A record's own fields take at most this much beside its value.
const RECORD_OVERHEAD_BYTES: usize = 16;
/// Far larger than a batch, so that no batch repeats itself and compresses.
const POOL_BYTES: usize = 1 << 20;
/// Each begins with its share of zeros.
const STRETCH_BYTES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub producer: u32,
    /// Counts the producer's messages to one partition.
    pub number: u64,
    /// When it was due to be sent, since the run began.
    pub due_us: u64,
}

/// Fills messages with random bytes that follow from their stamps.
pub struct Payloads(Vec<u8>);

impl Payloads {
    /// `compressible` is the share of the bytes that are zeros.
    pub fn new(largest_message: usize, compressible: f64) -> Self {
        let mut pool = vec![0; POOL_BYTES + largest_message];
        fastrand::Rng::with_seed(1).fill(&mut pool);
        pool.chunks_mut(STRETCH_BYTES).for_each(|stretch| {
            stretch.iter_mut().take((compressible * STRETCH_BYTES as f64) as usize).for_each(|byte| *byte = 0)
        });
        Self(pool)
    }

    fn filling(&self, stamp: Stamp, size: usize) -> &[u8] {
        let start = (stamp.number as usize).wrapping_add(stamp.producer as usize * 131).wrapping_mul(size) % POOL_BYTES;
        &self.0[start..start + size - STAMP_BYTES]
    }

    pub fn push(&self, batch: &mut BatchBuilder, timestamp: i64, key: Option<&[u8]>, stamp: Stamp, size: usize) {
        let mut head = [0; STAMP_BYTES];
        let mut fields = &mut head[..];
        fields.put_u32(stamp.producer);
        fields.put_u64(stamp.number);
        fields.put_u64(stamp.due_us);
        batch.push_keyed(timestamp, key, Some(&[&head, self.filling(stamp, size)]));
    }

    /// The stamp of a message that is whole.
    pub fn read(&self, mut value: &[u8]) -> Option<Stamp> {
        let size = Some(value.len()).filter(|size| (STAMP_BYTES..=self.0.len() - POOL_BYTES).contains(size))?;
        let stamp = Stamp { producer: value.get_u32(), number: value.get_u64(), due_us: value.get_u64() };
        (value == self.filling(stamp, size)).then_some(stamp)
    }
}

/// How many messages of this size, key included, fit in a batch. It always takes one.
pub fn per_batch(size: usize, batch_bytes: usize) -> usize {
    (batch_bytes.saturating_sub(BatchBuilder::new(0).size()) / (size + RECORD_OVERHEAD_BYTES)).max(1)
}
