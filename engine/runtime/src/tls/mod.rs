//! TLS through rustls, from PEM. The certificates in use can be replaced while any thread makes connections.

mod session;
mod verifier;

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection};
pub(crate) use session::Session;
use x509_cert::der::Decode;

use crate::{Secret, sleep, uring, wall_clock_ms};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub enum Pem {
    File(PathBuf),
    Text(Secret),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientCertificates {
    #[default]
    None,
    Requested,
    Required,
}

#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// Together these hold a private key and its chain. Without them it can only connect.
    pub identity: Vec<Pem>,
    /// The authorities. Without them a server's certificate is checked against the system's.
    pub trusted: Option<Pem>,
    pub client_certificates: ClientCertificates,
    pub ignores_host_name: bool,
    /// By their names in Java. Empty means all.
    pub versions: Vec<String>,
    pub cipher_suites: Vec<String>,
}

#[derive(PartialEq, Eq)]
struct Material {
    identity: Vec<u8>,
    trusted: Option<Vec<u8>>,
}

struct Loaded {
    material: Material,
    subject: Option<String>,
    expires_ms: Option<i64>,
    server: Option<Arc<ServerConfig>>,
    client: Option<Arc<ClientConfig>>,
}

pub struct Tls {
    spec: Spec,
    loaded: ArcSwap<Loaded>,
}

fn subject_of(certificate: &CertificateDer<'_>) -> Option<String> {
    Some(x509_cert::Certificate::from_der(certificate).ok()?.tbs_certificate.subject.to_string())
}

fn expiry_ms_of(certificate: &CertificateDer<'_>) -> Option<i64> {
    let validity = x509_cert::Certificate::from_der(certificate).ok()?.tbs_certificate.validity;
    Some(validity.not_after.to_unix_duration().as_millis() as i64)
}

impl Pem {
    fn read(&self) -> io::Result<Vec<u8>> {
        let text = match self {
            Self::File(path) => std::fs::read_to_string(path)
                .map_err(|error| io::Error::other(format!("cannot read {} as PEM: {error}", path.display())))?,
            Self::Text(text) => text.expose().into(),
        };
        // A properties file joins lines, and an editor may indent them.
        let lines = text.split("-----").enumerate().map(|(place, piece)| match place % 2 {
            1 => format!("\n-----{piece}-----\n"),
            _ => piece.split_whitespace().collect(),
        });
        Ok(String::from_iter(lines).into())
    }
}

impl Spec {
    fn read(&self) -> io::Result<Material> {
        let identity = self.identity.iter().map(Pem::read).collect::<io::Result<Vec<_>>>()?.concat();
        Ok(Material { identity, trusted: self.trusted.as_ref().map(Pem::read).transpose()? })
    }

    fn provider(&self) -> Arc<CryptoProvider> {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, and is far smaller than what has")]
        let mut provider = rustls::crypto::ring::default_provider();
        let java_name = |suite: &rustls::SupportedCipherSuite| format!("{:?}", suite.suite()).replace("TLS13_", "TLS_");
        provider.cipher_suites.retain(|suite| {
            self.cipher_suites.is_empty()
                || self.cipher_suites.iter().any(|name| name.eq_ignore_ascii_case(&java_name(suite)))
        });
        Arc::new(provider)
    }

    fn load(&self, material: Material) -> Result<Loaded, Box<dyn std::error::Error + Send + Sync>> {
        // The parser's errors quote the text, which may be a key.
        let certificates = |pem: &[u8], what: &str| {
            let found = CertificateDer::pem_slice_iter(pem)
                .collect::<Result<Vec<_>, _>>()
                .ok()
                .filter(|found| !found.is_empty());
            found.ok_or(format!("the {what} holds no PEM certificate"))
        };
        let identity = match self.identity.is_empty() {
            true => None,
            false => {
                let key = PrivateKeyDer::from_pem_slice(&material.identity)
                    .map_err(|_| "the keystore holds no unencrypted PEM private key")?;
                Some((certificates(&material.identity, "keystore")?, key))
            }
        };
        let mut roots = RootCertStore::empty();
        match &material.trusted {
            Some(pem) => certificates(pem, "truststore")?.into_iter().try_for_each(|authority| roots.add(authority))?,
            None if self.client_certificates != ClientCertificates::None => {
                return Err("checking clients' certificates needs a truststore".into());
            }
            None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
        }
        let known = [("TLSv1.2", &rustls::version::TLS12), ("TLSv1.3", &rustls::version::TLS13)];
        let is_enabled = |name: &str| {
            self.versions.is_empty() || self.versions.iter().any(|enabled| enabled.eq_ignore_ascii_case(name))
        };
        let versions: Vec<_> =
            known.into_iter().filter(|(name, _)| is_enabled(name)).map(|(_, version)| version).collect();
        let (provider, roots) = (self.provider(), Arc::new(roots));

        let server = identity.as_ref().map(|(chain, key)| {
            let checks = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
            let checks = match self.client_certificates {
                ClientCertificates::None => WebPkiClientVerifier::no_client_auth(),
                ClientCertificates::Requested => checks.allow_unauthenticated().build()?,
                ClientCertificates::Required => checks.build()?,
            };
            let builder = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions)?;
            let mut config =
                builder.with_client_cert_verifier(checks).with_single_cert(chain.clone(), key.clone_key())?;
            // Resumption would need a lock, and would let in a certificate that has since expired.
            (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Arc::new(config))
        });
        let (server, subject) = (server.transpose()?, identity.as_ref().and_then(|(chain, _)| subject_of(&chain[0])));
        let expires_ms = identity.as_ref().and_then(|(chain, _)| expiry_ms_of(&chain[0]));
        let Ok(checks) = WebPkiServerVerifier::builder_with_provider(roots, provider.clone()).build() else {
            return Ok(Loaded { material, subject, expires_ms, server, client: None });
        };
        let checks = Arc::new(verifier::Verifier { checks, ignores_host_name: self.ignores_host_name });
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .dangerous()
            .with_custom_certificate_verifier(checks);
        let mut client = match identity {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        };
        client.resumption = Resumption::disabled();
        Ok(Loaded { material, subject, expires_ms, server, client: Some(client.into()) })
    }
}

impl Tls {
    /// It reads files, and blocks meanwhile.
    pub fn new(spec: Spec) -> io::Result<Arc<Self>> {
        let loaded = spec.load(spec.read()?).map_err(io::Error::other)?;
        Ok(Arc::new(Self { spec, loaded: ArcSwap::from_pointee(loaded) }))
    }

    /// That of its own certificate.
    pub fn subject(&self) -> Option<String> {
        self.loaded.load().subject.clone()
    }

    /// When its own certificate expires.
    pub fn expires_ms(&self) -> Option<i64> {
        self.loaded.load().expires_ms
    }

    pub fn requires_client_certificates(&self) -> bool {
        self.spec.client_certificates == ClientCertificates::Required
    }

    pub(crate) fn accept(&self) -> io::Result<Connection> {
        let config = self.loaded.load().server.clone().ok_or_else(|| io::Error::other("TLS needs a keystore"))?;
        Ok(ServerConnection::new(config).map_err(io::Error::other)?.into())
    }

    pub(crate) fn connect(&self, host: &str) -> io::Result<Connection> {
        let refuse = |cause: String| io::Error::new(io::ErrorKind::PermissionDenied, cause);
        let config = self
            .loaded
            .load()
            .client
            .clone()
            .ok_or_else(|| refuse("TLS needs a truststore, since this system trusts no authority".into()))?;
        let name =
            ServerName::try_from(host.to_owned()).map_err(|_| refuse(format!("no certificate can name {host:?}")))?;
        Ok(ClientConnection::new(config, name).map_err(io::Error::other)?.into())
    }

    /// Returns whether the files had changed.
    fn reload(&self, now_ms: i64) -> io::Result<bool> {
        let material = self.spec.read()?;
        let has_changed = material != self.loaded.load().material;
        if has_changed {
            let loaded = self.spec.load(material).map_err(io::Error::other)?;
            if loaded.expires_ms.is_some_and(|expires_ms| expires_ms < now_ms) {
                return Err(io::Error::other("the keystore's certificate has expired"));
            }
            self.loaded.store(loaded.into());
        }
        Ok(has_changed)
    }

    /// Takes up the files whenever they change. While they cannot be used, the earlier ones stay.
    pub async fn keep_fresh(self: Arc<Self>, listener: String) {
        let mut last_failure = None;
        while self.spec.identity.iter().chain(&self.spec.trusted).any(|pem| matches!(pem, Pem::File(_))) {
            sleep(RELOAD_INTERVAL).await;
            let (tls, now_ms) = (self.clone(), wall_clock_ms());
            let outcome = uring::unblock(move || tls.reload(now_ms)).await.map_err(|error| error.to_string());
            match &outcome {
                Ok(true) => tracing::info!("listener {listener} has taken up its new certificates"),
                Err(cause) if last_failure.as_ref() != Some(cause) => {
                    tracing::warn!("listener {listener} keeps its old certificates: {cause}")
                }
                _ => {}
            }
            last_failure = outcome.err();
        }
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.fmt(f)
    }
}
