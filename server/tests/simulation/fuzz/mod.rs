//! Seeded fuzzing of everything that parses. Checksums are mostly made right again, so that a change gets past them.
//!
//! `RINGWAKE_FUZZ=A..B` chooses the seeds. The usual ones include those that once found a fault.

mod batches;
mod files;
mod peers;
mod requests;

use std::ops::Range;

use fastrand::Rng;
use serde::ser::{Serialize, SerializeTuple, Serializer};

const EDGES: [i64; 12] =
    [-1, -2, 127, 255, 32_767, 65_536, i32::MAX as i64, i32::MIN as i64, 1 << 32, 1 << 46, i64::MAX, i64::MIN];

fn each_seed(usual: Range<u64>, run: impl Fn(u64, Rng)) {
    let seeds = std::env::var("RINGWAKE_FUZZ").map_or(usual, |seeds| {
        let (first, end) = seeds.split_once("..").expect("RINGWAKE_FUZZ is A..B");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let fails = |seed: &u64| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(*seed, Rng::with_seed(*seed)))).is_err()
    };
    assert_eq!(seeds.filter(fails).take(8).collect::<Vec<_>>(), [0; 0], "these seeds fail");
}

fn edge(random: &mut Rng) -> i64 {
    random.choice(EDGES).unwrap()
}

/// Makes a few changes of the kinds that upset lengths, counts and offsets.
fn mutate(random: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..=bytes.len());
        let (end, mut varint) = ((at + random.usize(1..9)).min(bytes.len()), bytes::BytesMut::new());
        match random.u8(..8) {
            0 if at < end => bytes[at] ^= 1 << random.u8(..8),
            1 if at < end => bytes[at] = random.u8(..6),
            2 => bytes[at..end].copy_from_slice(&edge(random).to_be_bytes()[8 - (end - at)..]),
            3 | 4 => {
                ringwake_wire::records::put_unsigned_varint(
                    &mut varint,
                    (edge(random) as u64).wrapping_sub(random.u64(..2)),
                );
                drop(bytes.splice(at..end.min(at + 1), varint));
            }
            5 => drop(bytes.drain(at..end)),
            6 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            _ if random.bool() => bytes.truncate(at),
            _ => random.fill(&mut bytes[at..end]),
        }
    }
}

/// Serialises as just these bytes, which is how they get a checksum.
struct Raw(Vec<u8>);

impl Serialize for Raw {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut tuple = serializer.serialize_tuple(self.0.len())?;
        self.0.iter().try_for_each(|byte| tuple.serialize_element(byte))?;
        tuple.end()
    }
}
