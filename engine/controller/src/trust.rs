//! How nodes prove to each other that they belong: by a secret that they share, by their certificates, or both.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use ringwake_runtime::net::Socket;
use ringwake_runtime::tls::Tls;
use ringwake_runtime::{Secret, random_u128};
use ringwake_wire::sasl::{Hash, is_same};

const PROOF_BYTES: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Trust {
    pub secret: Option<Secret>,
    pub tls: Option<Arc<Tls>>,
    /// Where there is no secret, a node's certificate must have this node's own subject, or be one of these. An
    /// authority that also signs clients' certificates thus lets no client in.
    pub principals: BTreeSet<String>,
}

fn refusal(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, cause.into())
}

impl Trust {
    /// Which means it uses. Both ends must use the same.
    pub(crate) fn means(&self) -> u8 {
        u8::from(self.secret.is_some()) | u8::from(self.tls.is_some()) << 1
    }

    pub(crate) async fn open(&self, mut socket: Socket, host: &str) -> io::Result<Socket> {
        if let Some(tls) = &self.tls {
            socket = self.check_certificate(socket.connect_tls(tls, host).await?, tls)?;
        }
        if let Some(secret) = &self.secret {
            let nonces = [socket.receive_exactly().await?, random_u128().to_be_bytes()];
            let (ours, theirs) = proofs(secret, &socket, nonces)?;
            socket.send(vec![[&nonces[1][..], &ours].concat().into()]).await?;
            check_proof(&socket, &theirs).await?;
        }
        Ok(socket)
    }

    /// The caller proves itself first, so that a stranger learns nothing to guess the secret by.
    pub(crate) async fn admit(&self, mut socket: Socket, means: u8) -> io::Result<Socket> {
        if means != self.means() {
            return Err(refusal("it differs from this node in whether it uses cluster.secret or TLS"));
        } else if let Some(tls) = &self.tls {
            socket = self.check_certificate(socket.accept_tls(tls).await?, tls)?;
        }
        if let Some(secret) = &self.secret {
            let nonce = random_u128().to_be_bytes();
            socket.send(vec![nonce.to_vec().into()]).await?;
            let (theirs, ours) = proofs(secret, &socket, [nonce, socket.receive_exactly().await?])?;
            check_proof(&socket, &theirs).await?;
            socket.send(vec![ours.into()]).await?;
        }
        Ok(socket)
    }

    fn check_certificate(&self, socket: Socket, tls: &Tls) -> io::Result<Socket> {
        let subject = socket.peer_subject();
        let is_node = |subject: &String| {
            Some(subject) == tls.subject().as_ref() || self.principals.contains(&format!("User:{subject}"))
        };
        match self.secret.is_some() || !tls.requires_client_certificates() || subject.as_ref().is_some_and(is_node) {
            true => Ok(socket),
            false => Err(refusal(format!(
                "its certificate's subject, {:?}, is neither this node's nor in super.users",
                subject.unwrap_or_default()
            ))),
        }
    }
}

/// The caller's and the listener's. Under TLS they hold for this session alone.
fn proofs(secret: &Secret, socket: &Socket, nonces: [[u8; 16]; 2]) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let binding = socket.binding()?;
    let proof =
        |role: &[u8]| Hash::Sha256.sign(secret.expose().as_bytes(), &[role, nonces.as_flattened(), &binding].concat());
    Ok((proof(b"caller"), proof(b"listener")))
}

async fn check_proof(socket: &Socket, expected: &[u8]) -> io::Result<()> {
    let given = socket.receive_exactly::<PROOF_BYTES>().await?;
    is_same(&given, expected).then_some(()).ok_or_else(|| refusal("its cluster.secret is another"))
}
