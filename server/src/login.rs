//! What comes before a client's first request: TLS, and SASL. Until both are done it gets small frames and little time.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use ringwake_runtime::net::Socket;
use ringwake_runtime::{now, random_u128, sleep, timeout};
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::{Envelope, encode_response, malformed, text};
use ringwake_wire::frame::FrameReader;
use ringwake_wire::gather::Gather;
use ringwake_wire::sasl::{Hash, Mechanism, Server, Step};

use crate::api::{self, Context};
use crate::config::Entrance;

const TIME_ALLOWED: Duration = Duration::from_secs(10);
const MAX_FRAME_BYTES: usize = 16 << 10;
/// Slows guessing down.
const FAILURE_DELAY: Duration = Duration::from_millis(100);
/// A client may ask again at an older version.
const MAX_VERSION_REQUESTS: usize = 3;

struct Exchange<'a> {
    context: &'a Context,
    socket: &'a Socket,
    frames: &'a mut FrameReader,
}

/// Gives the socket to go on with, and the user's name, if it has one.
pub async fn admit(
    context: &Context,
    mut socket: Socket,
    frames: &mut FrameReader,
) -> io::Result<(Socket, Option<String>)> {
    let Entrance { tls, mechanisms } = &context.shard.config.security.entrances[&*context.listener];
    let admitting = async {
        if let Some(tls) = tls {
            socket = socket.accept_tls(tls).await?;
        }
        let mut user = socket.peer_subject();
        if !mechanisms.is_empty() {
            frames.set_max_frame(MAX_FRAME_BYTES);
            user = Some(Exchange { context, socket: &socket, frames }.run(mechanisms).await?);
            frames.set_max_frame(context.shard.config.max_request_bytes);
        }
        Ok((socket, user))
    };
    timeout(TIME_ALLOWED, admitting).await.unwrap_or(Err(malformed("it took too long to authenticate")))
}

impl Exchange<'_> {
    async fn next(&mut self) -> io::Result<Bytes> {
        Ok(self.frames.next(self.socket).await?.bytes)
    }

    async fn run(&mut self, enabled: &[Mechanism]) -> io::Result<String> {
        let (mechanism, is_wrapped) = self.agree(enabled).await?;
        let shard = self.context.shard.clone();
        let mut server =
            Server::new(mechanism, format!("{:032x}", random_u128()), &shard.image().decoy_seed.to_be_bytes());
        loop {
            let (mut message, mut envelope) = (self.next().await?, None);
            if is_wrapped {
                let opened = envelope.insert(expect(Envelope::open(message)?, ApiKey::SaslAuthenticate)?);
                message = opened.decode::<SaslAuthenticateRequest>()?.0.auth_bytes;
            }
            let step = {
                // Hashing a password takes milliseconds, and gets no more than half of the shard's time.
                let (_turn, began, image) = (shard.budgets.hashing.acquire(1).await, now(), shard.image());
                let step = server.take(&message, |user, hash| image.credentials.get(&(user.into(), hash)).cloned());
                sleep(if mechanism == Mechanism::Plain { now() - began } else { Duration::ZERO }).await;
                step
            };
            match step {
                Step::Challenge(challenge) => self.answer(envelope, Ok(challenge)).await?,
                Step::Accepted { user, farewell } => return self.answer(envelope, Ok(farewell)).await.map(|()| user),
                Step::Refused(user) => {
                    sleep(FAILURE_DELAY).await;
                    self.answer(
                        envelope,
                        Err(format!("Authentication failed: invalid credentials with SASL mechanism {mechanism}")),
                    )
                    .await?;
                    // A name that is no user's may be a password in the wrong field.
                    let user = user.filter(|user| {
                        Hash::ALL.iter().any(|hash| shard.image().credentials.contains_key(&(user.clone(), *hash)))
                    });
                    return Err(malformed(format!(
                        "{} failed to log in by {mechanism}",
                        user.map_or("an unknown user".into(), |user| format!("{user:?}"))
                    )));
                }
            }
        }
    }

    /// Gives the mechanism, and whether its messages come as requests. The oldest clients send them bare.
    async fn agree(&mut self, enabled: &[Mechanism]) -> io::Result<(Mechanism, bool)> {
        let mut envelope = Envelope::open(self.next().await?)?;
        for _ in 0..MAX_VERSION_REQUESTS {
            if envelope.api == ApiKey::ApiVersions {
                let answer = api::dispatch(self.context, envelope, Default::default()).await?.await?;
                self.socket.send(answer.parts).await?;
                envelope = Envelope::open(self.next().await?)?;
            }
        }
        let envelope = expect(envelope, ApiKey::SaslHandshake)?;
        let wanted = envelope.decode::<SaslHandshakeRequest>()?.0.mechanism;
        let chosen = enabled.iter().find(|mechanism| mechanism.to_string() == *wanted);
        let offer = SaslHandshakeResponse::default()
            .with_error_code(chosen.map_or(ErrorCode::UnsupportedSaslMechanism.code(), |_| 0))
            .with_mechanisms(enabled.iter().map(|mechanism| text(mechanism.to_string())).collect());
        self.socket.send(encode_response(envelope.correlation_id, envelope.version, &offer)?).await?;
        Ok((
            *chosen.ok_or_else(|| malformed("it asked for a SASL mechanism that is not enabled"))?,
            envelope.version > 0,
        ))
    }

    async fn answer(&self, envelope: Option<Envelope>, outcome: Result<String, String>) -> io::Result<()> {
        let response = SaslAuthenticateResponse::default().with_error_message(None);
        let parts = match (envelope, outcome) {
            (Some(envelope), outcome) => {
                let response = match outcome {
                    Ok(message) => response.with_auth_bytes(message.into()),
                    Err(cause) => response
                        .with_error_code(ErrorCode::SaslAuthenticationFailed.code())
                        .with_error_message(Some(text(cause))),
                };
                encode_response(envelope.correlation_id, envelope.version, &response)?
            }
            (None, Ok(message)) => {
                let mut frame = Gather::default();
                frame.payload(&message.into());
                frame.finish()
            }
            (None, Err(_)) => vec![],
        };
        self.socket.send(parts).await
    }
}

fn expect(envelope: Envelope, api: ApiKey) -> io::Result<Envelope> {
    match envelope.api == api {
        true => Ok(envelope),
        false => Err(malformed(format!("it sent {:?} before logging in; this listener needs SASL", envelope.api))),
    }
}
