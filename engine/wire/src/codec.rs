//! Requests and responses to and from frames, with bounds that the message library lacks.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::{Buf, Bytes};
use kafka_protocol::messages::{ApiKey, RequestHeader, ResponseHeader, TopicName};
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use ringwake_runtime::sync::Charge;

use crate::gather::Gather;

/// The most that a request may hold apart from its record batches. A decoded element takes far more memory than its
/// bytes on the wire, so this is what bounds a request's cost.
pub const MAX_STRUCTURE_BYTES: usize = 2 << 20;
/// A field of this size or more costs nothing beyond its own bytes.
const PAYLOAD_FROM: usize = 512;
/// What one field of a request may come to in memory, with its part of the answer.
pub const FIELD_COST_BYTES: usize = 128;
/// A UUID's.
const WIDEST_FIELD_BYTES: usize = 16;

pub fn malformed(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

pub fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

pub fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

/// Kafka writes ids in URL-safe base64.
pub fn id_text(id: uuid::Uuid) -> StrBytes {
    text(BASE64_URL_SAFE_NO_PAD.encode(id.as_bytes()))
}

/// A request whose body has not been decoded yet.
pub struct Envelope {
    pub api: ApiKey,
    pub version: i16,
    pub correlation_id: i32,
    bytes: Bytes,
    max_fields: usize,
    cost: Option<Rc<RefCell<Charge>>>,
}

impl Envelope {
    pub fn open(bytes: Bytes) -> io::Result<Self> {
        let mut start = &bytes[..];
        let (key, version, correlation_id) = (start.try_get_i16()?, start.try_get_i16()?, start.try_get_i32()?);
        let api = ApiKey::try_from(key).map_err(|()| malformed(format!("unknown API key {key}")))?;
        Ok(Self { api, version, correlation_id, bytes, max_fields: usize::MAX, cost: None })
    }

    /// Has decoding stop at `max_fields`, and set `cost` to what those that it read take.
    pub fn metered(self, max_fields: usize, cost: Rc<RefCell<Charge>>) -> Self {
        Self { max_fields, cost: Some(cost), ..self }
    }

    /// The request, and the id that its client gave itself.
    pub fn decode<R: Request>(&self) -> io::Result<(R, StrBytes)> {
        let mut bytes = Bounded { bytes: self.bytes.clone(), allowance: MAX_STRUCTURE_BYTES, fields: self.max_fields };
        RequestHeader::decode(&mut bytes, R::header_version(self.version))
            .and_then(|header| Ok((R::decode(&mut bytes, self.version)?, header.client_id.unwrap_or_default())))
            .inspect(|_| {
                if let Some(cost) = &self.cost {
                    cost.borrow_mut().set((self.max_fields - bytes.fields) * FIELD_COST_BYTES);
                }
            })
            .map_err(|error| {
                let (api, version) = (self.api, self.version);
                malformed(format!(
                    "{api:?} v{version} is malformed or has too many elements: {}",
                    error.to_string().trim()
                ))
            })
    }
}

/// Seems to end once its allowance is spent, which stops decoding and caps the arrays that are reserved.
struct Bounded {
    bytes: Bytes,
    allowance: usize,
    fields: usize,
}

impl Buf for Bounded {
    fn remaining(&self) -> usize {
        self.bytes.len().min(self.allowance).min(self.fields.saturating_mul(WIDEST_FIELD_BYTES))
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.allowance -= count;
        self.fields = self.fields.saturating_sub(1);
    }
}

impl ByteBuf for Bounded {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.split_to(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        if size < PAYLOAD_FROM {
            self.allowance = self.allowance.checked_sub(size).ok_or(NotEnoughBytesError)?;
        }
        ByteBuf::try_get_bytes(&mut self.bytes, size)
    }
}

/// Starts a response frame.
pub fn response_header<R: HeaderVersion>(correlation_id: i32, version: i16) -> Gather {
    let mut frame = Gather::default();
    let header = ResponseHeader::default().with_correlation_id(correlation_id);
    header.encode(frame.fields(), R::header_version(version)).expect("a header has no field that can fail");
    frame
}

pub fn encode_response<R: Encodable + HeaderVersion>(id: i32, version: i16, response: &R) -> io::Result<Vec<Bytes>> {
    let mut frame = response_header::<R>(id, version);
    response.encode(frame.fields(), version).map_err(malformed)?;
    Ok(frame.finish())
}

pub fn encode_request<R: Request>(correlation_id: i32, version: i16, request: &R) -> io::Result<Vec<Bytes>> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(StrBytes::from_static_str("ringwake")));
    let mut frame = Gather::default();
    header.encode(frame.fields(), R::header_version(version)).map_err(malformed)?;
    frame.fields().reserve(request.compute_size(version).map_err(malformed)?);
    request.encode(frame.fields(), version).map_err(malformed)?;
    Ok(frame.finish())
}

pub fn decode_response<R: Request>(mut bytes: Bytes, correlation_id: i32, version: i16) -> io::Result<R::Response> {
    let header = ResponseHeader::decode(&mut bytes, R::Response::header_version(version)).map_err(malformed)?;
    if header.correlation_id != correlation_id {
        return Err(malformed("an answer came out of order"));
    }
    R::Response::decode(&mut bytes, version).map_err(malformed)
}
