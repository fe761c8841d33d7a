//! SASL PLAIN (RFC 4616) and SCRAM (RFC 5802), as Kafka has them: names and passwords are plain UTF-8, and there is
//! no channel binding. Both sides are state machines, and the caller draws the nonces.

mod client;
mod server;

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

pub use client::{Client, Login};
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
pub use server::{Server, Step};
use subtle::ConstantTimeEq;

/// Kafka's limits. A PLAIN login costs the broker this many rounds.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Mechanism {
    #[strum(serialize = "PLAIN")]
    Plain,
    #[strum(serialize = "SCRAM-SHA-256")]
    ScramSha256,
    #[strum(serialize = "SCRAM-SHA-512")]
    ScramSha512,
}

/// With the numbers that Kafka gives their SCRAM mechanisms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::FromRepr)]
#[repr(i8)]
pub enum Hash {
    Sha256 = 1,
    Sha512 = 2,
}

/// What a broker keeps of a password. It is enough to check a login, and not to make one.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub hash: Hash,
    pub iterations: u32,
    salt: Vec<u8>,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl Mechanism {
    fn hash(self) -> Option<Hash> {
        Hash::ALL.into_iter().find(|hash| hash.mechanism() == self)
    }
}

impl Hash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn mechanism(self) -> Mechanism {
        match self {
            Self::Sha256 => Mechanism::ScramSha256,
            Self::Sha512 => Mechanism::ScramSha512,
        }
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    pub fn length(self) -> usize {
        self.algorithms().0.digest_algorithm().output_len()
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes).as_ref().into()
    }

    pub fn sign(self, key: &[u8], bytes: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), bytes).as_ref().into()
    }

    pub fn salt_password(self, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
        let (mut salted, iterations) = (vec![0; self.length()], NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN));
        pbkdf2::derive(self.algorithms().1, iterations, salt, password, &mut salted);
        salted
    }

    fn client_key(self, salted_password: &[u8]) -> Vec<u8> {
        self.sign(salted_password, b"Client Key")
    }
}

impl Credential {
    pub fn new(hash: Hash, salted_password: &[u8], salt: &[u8], iterations: u32) -> Self {
        let (stored_key, server_key) =
            (hash.digest(&hash.client_key(salted_password)), hash.sign(salted_password, b"Server Key"));
        Self { hash, iterations, salt: salt.into(), stored_key, server_key }
    }

    fn accepts(&self, client_key: &[u8]) -> bool {
        is_same(&self.hash.digest(client_key), &self.stored_key)
    }

    /// Turns a client's key into its proof, and back.
    fn mask(&self, bytes: &[u8], transcript: &str) -> Vec<u8> {
        self.hash
            .sign(&self.stored_key, transcript.as_bytes())
            .iter()
            .zip(bytes)
            .map(|(mask, byte)| mask ^ byte)
            .collect()
    }

    fn server_signature(&self, transcript: &str) -> Vec<u8> {
        self.hash.sign(&self.server_key, transcript.as_bytes())
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a credential for {}", self.hash.mechanism())
    }
}

/// Takes the same time wherever they differ.
pub fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.ct_eq(other).into()
}

/// The value of a SCRAM message's attribute, such as `r=`.
fn attribute<'a>(message: &'a str, start: &str) -> Option<&'a str> {
    message.split(',').find_map(|field| field.strip_prefix(start))
}
