//! Kafka's four codecs. A batch is stored as sent, unless its topic names a codec or compaction thins it.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::io;
use std::io::{Read, Write};

use bytes::Buf;
use zstd::zstd_safe::DCtx;

/// The most that one batch's records may take once decompressed. A broker with little memory admits less.
pub const MAX_DECOMPRESSED_BYTES: usize = 64 << 20;

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;

/// A frame can ask for a far larger window, which is then not kept.
const MAX_KEPT_CONTEXT_BYTES: usize = 4 << 20;

// Setting zstd up costs more than a small batch does.
thread_local! {
    static ZSTD_COMPRESSOR: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
    static ZSTD_CONTEXT: Cell<Option<DCtx<'static>>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    #[default]
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Codec {
    pub fn from_attributes(attributes: i16) -> Option<Self> {
        [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd].get(attributes as usize & 7).copied()
    }

    /// Appends the compressed bytes to `out`. `level` counts for gzip and zstd, and `None` is the codec's default.
    pub fn compress(self, bytes: &[u8], level: Option<i32>, mut out: impl Write) -> io::Result<()> {
        match self {
            Self::None => out.write_all(bytes),
            Self::Gzip => {
                let level = level.and_then(|level| level.try_into().ok()).map(flate2::Compression::new);
                let mut encoder = flate2::write::GzEncoder::new(out, level.unwrap_or_default());
                encoder.write_all(bytes)?;
                encoder.try_finish()
            }
            Self::Snappy => out.write_all(&snap::raw::Encoder::new().compress_vec(bytes)?),
            Self::Lz4 => {
                let mut encoder = lz4_flex::frame::FrameEncoder::new(out);
                encoder.write_all(bytes)?;
                Ok(encoder.try_finish()?)
            }
            Self::Zstd => out.write_all(&match level.filter(|level| *level != zstd::DEFAULT_COMPRESSION_LEVEL) {
                Some(level) => zstd::bulk::compress(bytes, level)?,
                None => ZSTD_COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(bytes))?,
            }),
        }
    }

    /// Fails with [`io::ErrorKind::FileTooLarge`] past `limit` bytes.
    pub fn decompress(self, bytes: &[u8], limit: usize) -> io::Result<Cow<'_, [u8]>> {
        Ok(Cow::Owned(match self {
            Self::None => return Ok(Cow::Borrowed(bytes)),
            Self::Gzip => read_bounded(flate2::bufread::MultiGzDecoder::new(bytes), bytes.len(), limit)?,
            Self::Snappy => unsnap(bytes, limit)?,
            Self::Lz4 => read_bounded(lz4_flex::frame::FrameDecoder::new(bytes), bytes.len(), limit)?,
            Self::Zstd => unzstd(bytes, limit)?,
        }))
    }
}

fn check_size(size: usize, limit: usize) -> io::Result<()> {
    if size > limit {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("the records take more than {limit} bytes")));
    }
    Ok(())
}

fn read_bounded(decoder: impl Read, compressed_size: usize, limit: usize) -> io::Result<Vec<u8>> {
    let mut output = Vec::with_capacity((compressed_size * 2).min(limit));
    check_size(decoder.take(limit as u64 + 1).read_to_end(&mut output)?, limit)?;
    Ok(output)
}

/// A context that has failed is in the middle of a frame, and is not used again.
fn unzstd(bytes: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let mut context = ZSTD_CONTEXT.take().unwrap_or_default();
    let output = read_bounded(zstd::Decoder::with_context(bytes, &mut context), bytes.len(), limit)?;
    ZSTD_CONTEXT.set(Some(context).filter(|context| context.sizeof() <= MAX_KEPT_CONTEXT_BYTES));
    Ok(output)
}

/// Java frames snappy blocks the xerial way; other clients send one raw block.
fn unsnap(bytes: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let mut output = vec![];
    let mut append = |block: &[u8]| {
        let (start, end) = (output.len(), output.len() + snap::raw::decompress_len(block)?);
        check_size(end, limit)?;
        output.resize(end, 0);
        io::Result::Ok(snap::raw::Decoder::new().decompress(block, &mut output[start..])?)
    };
    if bytes.starts_with(XERIAL_MAGIC) {
        let mut rest = bytes.get(XERIAL_HEADER_BYTES..).ok_or(io::ErrorKind::UnexpectedEof)?;
        while !rest.is_empty() {
            let length = rest.try_get_u32()? as usize;
            append(rest.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof)?)?;
        }
    } else {
        append(bytes)?;
    }
    Ok(output)
}
