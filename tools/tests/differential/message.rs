//! Writing requests briefly, and sending them at versions that the protocol library does not know.

use anyhow::Result;
use bytes::Bytes;
use kafka_protocol::messages::{BrokerId, GroupId, ProducerId, TopicName, TransactionalId};
use kafka_protocol::protocol::buf::{ByteBuf, ByteBufMut};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Message, Request, StrBytes, VersionRange};

pub const NULL: Option<&str> = None;

/// A struct literal for the library's messages, which allow none. Fields left out keep their defaults, or what
/// they have in the message that is given first.
macro_rules! message {
    ($kind:ident { $($fields:tt)* }) => { message!($kind::default(), $kind { $($fields)* }) };
    ($base:expr, $kind:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        let mut message: $kind = $base;
        $(message.$field = $crate::message::Field::of(message!(@value $field $($value)?));)*
        message
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}
pub(crate) use message;

/// Turns a plain value into the type that a field has.
pub trait Field<Plain> {
    fn of(plain: Plain) -> Self;
}

impl<T> Field<T> for T {
    fn of(plain: T) -> Self {
        plain
    }
}

macro_rules! fields {
    ($($kind:ty: |$name:ident: $plain:ty| $value:expr;)*) => {$(
        impl Field<$plain> for $kind {
            fn of($name: $plain) -> Self {
                $value
            }
        }
    )*};
}

macro_rules! text_fields {
    ($($kind:ty),*) => {$(fields! {
        $kind: |text: &str| StrBytes::from_string(text.into()).into();
        $kind: |text: &String| Self::of(text.as_str());
        Option<$kind>: |text: &str| Some(Field::of(text));
        Option<$kind>: |text: &String| Some(Field::of(text));
        Option<$kind>: |text: Option<&str>| text.map(Field::of);
        Vec<$kind>: |texts: &[&str]| texts.iter().copied().map(Field::of).collect();
        Option<Vec<$kind>>: |texts: &[&str]| Some(Field::of(texts));
    })*};
}

text_fields!(StrBytes, TopicName, GroupId, TransactionalId);

fields! {
    Bytes: |text: &str| Bytes::copy_from_slice(text.as_bytes());
    BrokerId: |id: i32| BrokerId(id);
    ProducerId: |id: i64| ProducerId(id);
    Vec<BrokerId>: |ids: &[i32]| ids.iter().copied().map(BrokerId).collect();
    Vec<i32>: |numbers: &[i32]| numbers.into();
}

/// Goes out under any version, with the body of the oldest known one.
#[derive(Debug, Default)]
pub struct AnyVersion<M>(pub M);

impl<M: Message> Message for AnyVersion<M> {
    const VERSIONS: VersionRange = M::VERSIONS;
    const DEPRECATED_VERSIONS: Option<VersionRange> = None;
}

impl<M: Message + Encodable> Encodable for AnyVersion<M> {
    fn encode<B: ByteBufMut>(&self, buffer: &mut B, _: i16) -> Result<()> {
        self.0.encode(buffer, M::VERSIONS.min)
    }

    fn compute_size(&self, _: i16) -> Result<usize> {
        self.0.compute_size(M::VERSIONS.min)
    }
}

impl<M: Message + Decodable> Decodable for AnyVersion<M> {
    fn decode<B: ByteBuf>(buffer: &mut B, _: i16) -> Result<Self> {
        M::decode(buffer, M::VERSIONS.min).map(Self)
    }
}

impl<M: HeaderVersion> HeaderVersion for AnyVersion<M> {
    fn header_version(version: i16) -> i16 {
        M::header_version(version)
    }
}

impl<R: Request> Request for AnyVersion<R> {
    const KEY: i16 = R::KEY;
    type Response = AnyVersion<R::Response>;
}
