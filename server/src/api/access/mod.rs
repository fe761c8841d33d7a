//! Users, their rights and their quotas.

mod acls;
mod credentials;
mod quotas;
mod sasl;

use ringwake_wire::{ErrorCode, Refusal};

/// Of a user, a principal, a host, a client id, or a resource in an ACL.
const MAX_NAME_BYTES: usize = 1024;

fn invalid(reason: impl Into<String>) -> Refusal {
    Refusal::new(ErrorCode::InvalidRequest, reason)
}

fn check_name(name: &str, what: &str) -> Result<String, Refusal> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(name.into()),
        _ => Err(invalid(format!("{what} needs from 1 to {MAX_NAME_BYTES} bytes"))),
    }
}
