//! Messages that say who sent them and when, and whose every byte can be checked.

use bytes::{Buf, BufMut};
use ringwake_wire::batch::BatchBuilder;

pub const STAMP_BYTES: usize = 20;
/// A record's own fields take at most this much beside its value.
const RECORD_OVERHEAD_BYTES: usize = 16;
/// Far larger than a batch, so that no batch repeats itself and compresses.
const POOL_BYTES: usize = 1 << 20;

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
    pub fn new(largest_message: usize) -> Self {
        let mut pool = vec![0; POOL_BYTES + largest_message];
        fastrand::Rng::with_seed(1).fill(&mut pool);
        Self(pool)
    }

    fn filling(&self, stamp: Stamp, size: usize) -> &[u8] {
        let start = (stamp.number as usize + stamp.producer as usize * 131).wrapping_mul(size) % POOL_BYTES;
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

/// Whether one more message keeps the batch within `batch_bytes`. An empty batch takes any.
pub fn has_room(batch: &BatchBuilder, size: usize, batch_bytes: usize) -> bool {
    batch.count() == 0 || batch.size() + size + RECORD_OVERHEAD_BYTES <= batch_bytes
}
