//! Record batches, built and read with the protocol library's codec so that Ringwake's own has no say.

use std::io::{Read, Write};

use anyhow::Result;
use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::records::{
    Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};
use serde_json::{Value, json};

use crate::tree;

// Where the fields of a batch's header start.
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
pub const MAGIC: usize = 16;
pub const CHECKSUM: usize = 17;
pub const ATTRIBUTES: usize = 21;
pub const LAST_OFFSET_DELTA: usize = 23;
pub const MAX_TIMESTAMP: usize = 35;
pub const RECORD_COUNT: usize = 57;

const MAX_SHOWN_BYTES: usize = 32;

#[derive(Clone)]
pub struct Batch {
    records: Vec<Record>,
    compression: Compression,
}

impl Batch {
    /// One record, with a key and a value, for each timestamp.
    pub fn at(timestamps: &[i64]) -> Self {
        let record = |(index, timestamp): (i32, &i64)| Record {
            transactional: false,
            control: false,
            delete_horizon: false,
            partition_leader_epoch: -1,
            producer_id: -1,
            producer_epoch: -1,
            timestamp_type: TimestampType::Creation,
            offset: index.into(),
            // The encoder starts a new batch wherever sequences and offsets do not advance together.
            sequence: index - 1,
            timestamp: *timestamp,
            key: Some(format!("k{index}").into()),
            value: Some(format!("v{index}").into()),
            headers: Default::default(),
        };
        Self { records: (0..).zip(timestamps).map(record).collect(), compression: Compression::None }
    }

    pub fn each(mut self, change: impl FnMut(&mut Record)) -> Self {
        self.records.iter_mut().for_each(change);
        self
    }

    pub fn sized(self, value_bytes: usize) -> Self {
        self.each(|record| record.value = Some(vec![b'x'; value_bytes].into()))
    }

    pub fn by(self, producer_id: i64, epoch: i16, first_sequence: i32) -> Self {
        self.each(|record| {
            (record.producer_id, record.producer_epoch) = (producer_id, epoch);
            record.sequence = first_sequence + record.offset as i32;
        })
    }

    pub fn compressed(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    pub fn bytes(&self) -> Bytes {
        let (mut bytes, options) = (BytesMut::new(), RecordEncodeOptions { version: 2, compression: self.compression });
        RecordBatchEncoder::encode_with_custom_compression(&mut bytes, &self.records, &options, Some(compress))
            .expect("the records encode");
        bytes.freeze()
    }

    /// With a header field overwritten, and the checksum right again unless it is that field.
    pub fn patched(&self, field: usize, value: &[u8]) -> Bytes {
        let mut bytes = self.bytes().to_vec();
        bytes[field..][..value.len()].copy_from_slice(value);
        if field != CHECKSUM {
            let checksum = crc32c::crc32c(&bytes[ATTRIBUTES..]);
            bytes[CHECKSUM..ATTRIBUTES].copy_from_slice(&checksum.to_be_bytes());
        }
        bytes.into()
    }
}

/// What a consumer would find in a fetched record set.
pub fn describe(mut bytes: Bytes) -> Value {
    let mut batches = vec![];
    while let Some(size) = bytes.get(LENGTH..LEADER_EPOCH).map(|mut length| LEADER_EPOCH + length.get_u32() as usize)
        && size <= bytes.len()
    {
        batches.push(describe_batch(bytes.split_to(size)).unwrap_or_else(|error| json!({"broken": error.to_string()})));
    }
    json!({"batches": batches, "ends_mid_batch": !bytes.is_empty()})
}

fn describe_batch(bytes: Bytes) -> Result<Value> {
    let header = RecordBatchDecoder::decode_batch_info(&mut bytes.clone())?.pop();
    let records = RecordBatchDecoder::decode_with_custom_compression(&mut bytes.clone(), Some(decompress))?.records;
    let header = header.expect("a batch that decodes has a header");
    let entries = records.iter().map(|record| {
        let headers: Vec<_> = record.headers.iter().map(|(name, value)| json!([name.as_str(), brief(value)])).collect();
        json!({
            "offset": record.offset, "timestamp": record.timestamp,
            "key": brief(&record.key), "value": brief(&record.value), "headers": headers,
        })
    });
    Ok(json!({
        "base_offset": header.min_offset,
        "last_offset_delta": (&bytes[LAST_OFFSET_DELTA..]).get_i32(),
        "attributes": (&bytes[ATTRIBUTES..]).get_i16(),
        "max_timestamp": (&bytes[MAX_TIMESTAMP..]).get_i64(),
        "leader_epoch": header.partition_leader_epoch,
        "producer_id": header.producer_id,
        "producer_epoch": header.producer_epoch,
        "base_sequence": header.base_sequence,
        "contents": entries.collect::<Value>(),
    }))
}

fn brief(bytes: &Option<Bytes>) -> Value {
    match bytes {
        Some(long) if long.len() > MAX_SHOWN_BYTES => {
            format!("<{} bytes, checksum {:08x}>", long.len(), crc32c::crc32c(long)).into()
        }
        short => tree::of(short),
    }
}

fn compress(records: &mut BytesMut, output: &mut BytesMut, compression: Compression) -> Result<()> {
    output.extend(match compression {
        Compression::None => records.to_vec(),
        Compression::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(vec![], Default::default());
            encoder.write_all(records)?;
            encoder.finish()?
        }
        Compression::Snappy => snap::raw::Encoder::new().compress_vec(records)?,
        Compression::Lz4 => {
            let mut encoder = lz4_flex::frame::FrameEncoder::new(vec![]);
            encoder.write_all(records)?;
            encoder.finish()?
        }
        Compression::Zstd => zstd::encode_all(&records[..], 0)?,
    });
    Ok(())
}

/// Snappy is read only as it is written above, unframed: no scenario has a broker compress with it.
fn decompress(input: &mut Bytes, compression: Compression) -> Result<Bytes> {
    let mut records = vec![];
    match compression {
        Compression::None => return Ok(input.clone()),
        Compression::Snappy => return Ok(snap::raw::Decoder::new().decompress_vec(input)?.into()),
        Compression::Gzip => flate2::read::GzDecoder::new(&input[..]).read_to_end(&mut records)?,
        Compression::Lz4 => lz4_flex::frame::FrameDecoder::new(&input[..]).read_to_end(&mut records)?,
        Compression::Zstd => zstd::Decoder::new(&input[..])?.read_to_end(&mut records)?,
    };
    Ok(records.into())
}
