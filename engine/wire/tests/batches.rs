//! Batches as producers send them, and as consumers get them.

use std::io::Write;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, LeaderIdAndEpoch, NodeEndpoint, PartitionData,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ringwake_wire::batch::{Batch, BatchBuilder, Entry, Sequence, set_checksum};
use ringwake_wire::codec::{encode_response, text, topic_name};
use ringwake_wire::compression::{Codec, MAX_DECOMPRESSED_BYTES};
use ringwake_wire::fetch_response::{Fetched, FetchedPartition, FetchedTopic};
use ringwake_wire::frame::Backing;
use ringwake_wire::{Epoch, ErrorCode, NodeId, Offset, ProducerId, TopicId};

const HEADER_BYTES: usize = 61;

fn plain(sizes: &[usize]) -> Bytes {
    let mut builder = BatchBuilder::new(0);
    sizes.iter().for_each(|size| builder.push(*size as i64, &[&vec![7; *size]]));
    builder.finish(None)
}

/// The batch after `change`, with its length and checksum made right again.
fn altered(batch: &Bytes, change: impl FnOnce(&mut BytesMut)) -> Bytes {
    let mut bytes = BytesMut::from(&batch[..]);
    change(&mut bytes);
    let length = bytes.len() as i32 - 12;
    (&mut bytes[8..]).put_i32(length);
    set_checksum(&mut bytes);
    bytes.freeze()
}

fn compressed(batch: &Bytes, codec: Codec, compress: impl FnOnce(&[u8]) -> Vec<u8>) -> Bytes {
    altered(batch, |bytes| {
        let records = compress(&bytes.split_off(HEADER_BYTES));
        bytes[22] = codec as u8;
        bytes.put_slice(&records);
    })
}

fn check(bytes: Bytes) -> Result<Batch, ErrorCode> {
    Batch::from_producer(bytes, Backing::default(), |_, _| {}).map_err(|refusal| refusal.kind())
}

type Compress = fn(&[u8]) -> Vec<u8>;

const CODECS: [(Codec, Compress); 5] = [
    (Codec::Gzip, |bytes| {
        let mut encoder = flate2::write::GzEncoder::new(vec![], flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }),
    (Codec::Snappy, |bytes| snap::raw::Encoder::new().compress_vec(bytes).unwrap()),
    (Codec::Snappy, |bytes| {
        let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
        for block in bytes.chunks(1 << 15).map(|chunk| snap::raw::Encoder::new().compress_vec(chunk).unwrap()) {
            framed.put_u32(block.len() as u32);
            framed.extend(block);
        }
        framed
    }),
    (Codec::Lz4, |bytes| {
        let mut encoder = lz4_flex::frame::FrameEncoder::new(vec![]);
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }),
    (Codec::Zstd, |bytes| zstd::encode_all(bytes, 1).unwrap()),
];

#[test]
fn every_codec_is_checked_to_its_records_and_bounded() {
    let (usual, bomb) = (plain(&[3, 100_000, 5]), plain(&[MAX_DECOMPRESSED_BYTES]));
    for (codec, compress) in CODECS {
        let batch = check(compressed(&usual, codec, compress)).unwrap();
        assert_eq!((batch.codec(), batch.span(), batch.max_timestamp()), (Some(codec), 3, 100_000));
        let cut_short = compressed(&usual, codec, |bytes| compress(&bytes[..bytes.len() - 1]));
        assert_eq!(check(cut_short).err(), Some(ErrorCode::InvalidRecord));
        assert_eq!(check(compressed(&bomb, codec, compress)).err(), Some(ErrorCode::MessageTooLarge));
    }
}

#[test]
fn each_fault_in_a_batch_has_its_error() {
    let good = plain(&[1, 2]);
    let set = |at: usize, byte: u8| altered(&good, |bytes| bytes[at] = byte);
    let cases = [
        (good.slice(..30), ErrorCode::InvalidRecord),
        ([&good[..], &good[..]].concat().into(), ErrorCode::InvalidRecord),
        (set(7, 1), ErrorCode::InvalidRecord),
        (set(16, 1), ErrorCode::InvalidRecord),
        (set(22, 7), ErrorCode::InvalidRecord),
        (set(22, 1 << 4), ErrorCode::InvalidRecord),
        (set(22, 1 << 5), ErrorCode::InvalidRecord),
        (set(26, 5), ErrorCode::InvalidRecord),
        (set(43, 0), ErrorCode::InvalidRecord),
        (set(HEADER_BYTES + 3, 2), ErrorCode::InvalidRecord),
    ];
    for (index, (bytes, expected)) in cases.into_iter().enumerate() {
        assert_eq!(check(bytes).err(), Some(expected), "case {index}");
    }
    assert_eq!(check(set(22, 1 << 3)).unwrap().append_time(), None);
    let maximum_unset = altered(&good, |bytes| bytes[35..43].fill(255));
    assert_eq!(check(maximum_unset).unwrap().max_timestamp(), 2);
}

#[test]
fn rule_28_sequences_wrap_after_the_largest_int() {
    let last = Sequence { producer: ProducerId(1), producer_epoch: 0, first: i32::MAX };
    assert_eq!((last.after(1).first, last.after(5).first), (0, 4));
}

/// A fetch answer with one batch of each size, from our encoder and from the library's.
fn encode_both_ways(version: i16, sizes: &[usize], hinted: bool) -> (Vec<u8>, Vec<u8>) {
    let entry = |(offset, size): (i64, &usize)| Entry {
        offset: Offset(offset),
        epoch: Epoch(3),
        batch: check(plain(&[*size])).unwrap(),
    };
    let (entries, mut records): (Vec<_>, _) = ((0..).zip(sizes).map(entry).collect(), BytesMut::new());
    for entry in &entries {
        entry.put_prefix(&mut records);
        records.put_slice(entry.batch.body());
    }
    let (hinted, id) = (hinted && version >= 16, uuid::Uuid::from_u128(9));
    let endpoints = Vec::from_iter(
        hinted.then(|| NodeEndpoint::default().with_node_id(2.into()).with_host(text("b")).with_port(1)),
    );
    let current_leader = hinted.then_some((NodeId(2), Epoch(4)));
    let partitions = vec![FetchedPartition {
        preferred_replica: None,
        aborted: Some(vec![(ProducerId(3), Offset(2)), (ProducerId(1), Offset(5))]),
        last_stable: Offset(7),
        index: 1,
        error_code: 6,
        high_watermark: Offset(8),
        log_start: Offset(0),
        current_leader,
        entries,
    }];
    let topics = vec![FetchedTopic { name: topic_name("t"), id: TopicId(id), partitions }];
    let ours = Fetched { throttle_time_ms: 0, error_code: 0, session_id: 0, topics, endpoints: endpoints.clone() };

    let leader = hinted.then(|| LeaderIdAndEpoch::default().with_leader_id(2.into()).with_leader_epoch(4));
    let aborted = [(3, 2), (1, 5)]
        .map(|(id, first)| AbortedTransaction::default().with_producer_id(id.into()).with_first_offset(first));
    let partition = PartitionData::default()
        .with_partition_index(1)
        .with_error_code(6)
        .with_high_watermark(8)
        .with_last_stable_offset(7)
        .with_aborted_transactions(Some(aborted.into()))
        .with_log_start_offset(0)
        .with_current_leader(leader.unwrap_or_default())
        .with_records(Some(records.freeze()));
    let topic = FetchableTopicResponse::default()
        .with_topic(topic_name("t"))
        .with_topic_id(id)
        .with_partitions(vec![partition]);
    let theirs = FetchResponse::default().with_responses(vec![topic]).with_node_endpoints(endpoints);
    (ours.encode(5, version).finish().concat(), encode_response(5, version, &theirs).unwrap().concat())
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn an_accepted_batch_has_the_records_that_it_claims(changes in vec((21..90usize, any::<u8>()), 1..4)) {
        let bytes = altered(&plain(&[9, 9]), |bytes| changes.iter().for_each(|(at, byte)| bytes[*at] = *byte));
        if let Ok(batch) = check(bytes) {
            let mut count = 0;
            batch.for_each_record(|_, _| count += 1).unwrap();
            prop_assert_eq!(count, batch.span());
        }
    }

    #[test]
    fn a_fetch_answer_is_the_librarys(version in 4..=18i16, sizes in vec(0..3000usize, 0..4), hinted: bool) {
        let (ours, theirs) = encode_both_ways(version, &sizes, hinted);
        prop_assert_eq!(ours, theirs);
    }
}

#[test]
fn thinning_a_batch_keeps_its_offsets_and_its_other_records_as_they_were() {
    let mut builder = BatchBuilder::new(0);
    (0..6u8).for_each(|number| {
        builder.push_keyed([5, 9, 7][usize::from(number / 2)], Some(&[number]), (number > 0).then_some(&[b"value"]))
    });
    let plain = builder.into_batch();
    let records = |batch: &Batch| {
        let mut records = vec![];
        batch.for_each_record(|record, timestamp| records.push((record.encoded.to_vec(), timestamp))).unwrap();
        records
    };
    for codec in [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let whole = plain.with_codec(codec, None).unwrap();
        let thinned = whole.retain(|record| [0, 4].contains(&record.offset_delta)).unwrap();
        assert_eq!(records(&thinned), [0, 4].map(|place| records(&plain)[place].clone()));
        assert_eq!(
            (thinned.span(), thinned.record_count(), thinned.max_timestamp(), thinned.codec()),
            (6, 2, 7, Some(codec))
        );
        assert!(Batch::verified(thinned.body().clone(), 7, thinned.backing()).is_some());
        let stamped = whole.with_append_time(100).retain(|record| record.offset_delta == 1).unwrap();
        assert_eq!(records(&stamped)[0].1, 100);
    }
}
