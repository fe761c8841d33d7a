//! Record batches, as producers and restores send them.

use bytes::Bytes;
use fastrand::Rng;
use ringwake_wire::batch::{Batch, BatchBuilder, Sequence, set_checksum};
use ringwake_wire::compression::Codec;
use ringwake_wire::frame::Backing;
use ringwake_wire::restore::lay_out;
use ringwake_wire::{Offset, ProducerId};

use super::{each_seed, edge, mutate};

const CODECS: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];
const HEADER_BYTES: usize = 61;
const LIMIT_BYTES: usize = 1 << 20;
/// Where each field of the header starts, and its width.
const FIELDS: [(usize, usize); 9] = [(0, 8), (21, 2), (23, 4), (27, 8), (35, 8), (43, 8), (51, 2), (53, 4), (57, 4)];

/// A batch that may be wrong in its header, in its records, or in what they compress to.
pub fn batch(random: &mut Rng) -> Bytes {
    let mut builder = BatchBuilder::new(0);
    for number in 0..random.u8(1..5) {
        let value = [&vec![number; random.usize(..40)][..]];
        builder.push_keyed(
            random.i64(..1000).max(0),
            random.bool().then_some(&[number % 2]),
            random.bool().then_some(&value),
        );
    }
    let sequence =
        Sequence { producer: ProducerId(random.i64(0..3)), producer_epoch: random.i16(0..2), first: random.i32(0..3) };
    let mut bytes = builder.finish(random.bool().then_some(sequence)).to_vec();
    let (mut records, codec, flaw) = (bytes.split_off(HEADER_BYTES), random.choice(CODECS).unwrap(), random.u8(..6));
    if flaw == 0 {
        mutate(random, &mut records);
    }
    let mut compressed = vec![];
    codec.compress(&records, None, &mut compressed).unwrap();
    if flaw == 1 {
        mutate(random, &mut compressed);
    }
    bytes.extend(compressed);
    bytes[22] = codec as u8;
    if flaw == 2 || flaw == 3 {
        let (at, width) = random.choice(FIELDS).unwrap();
        bytes[at..at + width].copy_from_slice(&edge(random).to_be_bytes()[8 - width..]);
    }
    let length = bytes.len() as i32 - 12;
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    set_checksum(&mut bytes);
    if random.u8(..20) == 0 {
        mutate(random, &mut bytes);
    }
    bytes.into()
}

fn records(batch: &Batch) -> Vec<Vec<u8>> {
    let mut records = vec![];
    batch.for_each_record(|record, _| records.push(record.encoded.to_vec())).unwrap();
    records
}

/// Whatever is let in must bear all that the broker later does to it.
fn check_stored(random: &mut Rng, batch: &Batch) {
    let held = records(batch);
    assert!(held.len() == batch.record_count() as usize && batch.record_count() <= batch.span());
    assert!(Batch::verified(batch.body().clone(), -1, Backing::default()).is_some());
    assert_eq!(records(&batch.with_codec(random.choice(CODECS).unwrap(), None).unwrap()), held);
    assert_eq!(records(&batch.with_append_time(1)), held);
    let thinned = batch.retain(|_| random.bool()).unwrap();
    assert_eq!((records(&thinned).len() as i32, thinned.span()), (thinned.record_count(), batch.span()));
}

#[test]
fn a_batch_is_refused_or_is_sound() {
    each_seed(0..10, |_, mut random| {
        let mut admitted = 0;
        for _ in 0..500 {
            let bytes = batch(&mut random);
            if let Ok(batch) = Batch::from_producer_within(bytes.clone(), Backing::default(), LIMIT_BYTES, |_, _| {}) {
                check_stored(&mut random, &batch);
                admitted += 1;
            }
            let end = Offset(if random.u8(..50) == 0 { edge(&mut random) } else { 4 });
            let Ok(entries) = lay_out(bytes, Offset(0)..end) else { continue };
            assert_eq!(
                entries.iter().try_fold(Offset(0), |next, entry| (entry.offset == next).then(|| entry.end())),
                Some(end)
            );
            entries[0].batch.restored(LIMIT_BYTES).iter().for_each(|batch| check_stored(&mut random, batch));
        }
        assert!((100..400).contains(&admitted), "{admitted} were admitted");
    });
}
