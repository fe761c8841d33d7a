//! SaslHandshake and SaslAuthenticate, on a connection that needs no login or has had it. `login` serves the others.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use ringwake_wire::ErrorCode;

use crate::api::{Api, Context};

impl Api for SaslHandshakeRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;

    async fn answer(self, _: &Context, _: i16) -> SaslHandshakeResponse {
        SaslHandshakeResponse::default().with_error_code(ErrorCode::IllegalSaslState.code())
    }
}

impl Api for SaslAuthenticateRequest {
    const SERVED: RangeInclusive<i16> = 0..=2;

    async fn answer(self, _: &Context, _: i16) -> SaslAuthenticateResponse {
        let reason = "this connection has logged in already, or its listener has no SASL";
        SaslAuthenticateResponse::default()
            .with_error_code(ErrorCode::IllegalSaslState.code())
            .with_error_message(Some(reason.into()))
    }
}
