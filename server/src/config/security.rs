//! Who may come in by each listener, and whether their rights are checked. `docs/security.md` explains the settings.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::sync::Arc;

use ringwake_controller::Trust;
use ringwake_controller::settings::{Kind, list_items};
use ringwake_runtime::Secret;
use ringwake_runtime::tls::Tls;
use ringwake_wire::sasl::Mechanism;

use super::network::{Network, is_loopback};
use super::properties::{ConfigError, Properties, invalid};
use super::tls_spec;

const AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const PROTOCOLS: &str = "listener.security.protocol.map";
const SECRET: &str = "cluster.secret";
const LEAST_SECRET_LENGTH: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Protocol {
    pub has_tls: bool,
    pub has_sasl: bool,
}

impl FromStr for Protocol {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.trim().to_uppercase().as_str() {
            name @ ("PLAINTEXT" | "SSL" | "SASL_PLAINTEXT" | "SASL_SSL") => {
                Ok(Self { has_tls: name.ends_with("SSL"), has_sasl: name.starts_with("SASL") })
            }
            _ => Err(format!("{name:?} is not one of PLAINTEXT, SSL, SASL_PLAINTEXT, SASL_SSL")),
        }
    }
}

/// What a listener for clients demands.
#[derive(Clone, Debug)]
pub struct Entrance {
    pub tls: Option<Arc<Tls>>,
    /// Empty without SASL.
    pub mechanisms: Vec<Mechanism>,
}

#[derive(Clone, Debug)]
pub struct Authorization {
    pub allows_where_no_acl: bool,
}

#[derive(Clone, Debug)]
pub struct Security {
    /// By listener name.
    pub entrances: BTreeMap<String, Entrance>,
    pub trust: Arc<Trust>,
    pub authorization: Option<Authorization>,
    pub super_users: BTreeSet<String>,
    pub first_user: Option<(String, Secret)>,
}

impl Security {
    pub(super) fn take(given: &mut Properties, network: &Network) -> Result<Self, ConfigError> {
        let mut mapped = BTreeMap::new();
        for item in given.list(PROTOCOLS) {
            let (name, protocol) =
                item.split_once(':').ok_or_else(|| invalid(PROTOCOLS, format!("{item:?} is not NAME:PROTOCOL")))?;
            mapped.insert(
                name.trim().to_uppercase(),
                protocol.parse::<Protocol>().map_err(|cause| invalid(PROTOCOLS, cause))?,
            );
        }
        // Once any listener is secured, one that the map leaves out is more likely forgotten than meant to be open.
        let is_secured = |name: &String| {
            mapped
                .get(name)
                .copied()
                .or(name.parse().ok())
                .is_some_and(|protocol| protocol.has_tls || protocol.has_sasl)
        };
        let protocol_of = |name: &String| match mapped.get(name).copied().or(name.parse().ok()) {
            None if *name != network.peer_name && network.clients.keys().any(is_secured) => {
                Err(invalid(PROTOCOLS, format!("it leaves out {name}")))
            }
            found => Ok(found.unwrap_or_default()),
        };
        let super_users: BTreeSet<_> = given
            .text("super.users")
            .unwrap_or_default()
            .split(';')
            .map(str::trim)
            .filter(|user| !user.is_empty())
            .map(String::from)
            .collect();
        if let Some(bare) = super_users.iter().find(|user| !user.starts_with("User:")) {
            return Err(invalid("super.users", format!("{bare:?} is not User:NAME")));
        } else if super_users.iter().any(|user| user.replace(' ', "").contains(",User:")) {
            return Err(invalid("super.users", "separate the users by semicolons"));
        }
        let mut entrances = BTreeMap::new();
        for name in network.clients.keys() {
            let protocol = protocol_of(name)?;
            let mechanisms = if protocol.has_sasl { mechanisms(given, name)? } else { vec![] };
            entrances.insert(name.clone(), Entrance { tls: tls(given, name, protocol)?, mechanisms });
        }
        let wanted = match (given.text("security.inter.broker.protocol"), &network.inter_broker_name) {
            (Some(name), _) => name.parse().map_err(|cause| invalid("security.inter.broker.protocol", cause))?,
            (None, name) => name.as_ref().map(protocol_of).transpose()?.unwrap_or_default(),
        };
        let trust = trust(given, network, protocol_of(&network.peer_name)?, wanted, super_users.clone())?.into();
        let allows_where_no_acl = given.flag("allow.everyone.if.no.acl.found", false)?;
        let authorization = given
            .checked("authorizer.class.name", Kind::Word(&[AUTHORIZER]))?
            .map(|_| Authorization { allows_where_no_acl });
        let first_user = match (given.text("sasl.initial.user"), given.text("sasl.initial.password")) {
            (Some(user), Some(password)) => Some((user, password.into())),
            (None, None) => None,
            _ => return Err(invalid("sasl.initial.user", "it and sasl.initial.password go together")),
        };
        Ok(Self { entrances, trust, authorization, super_users, first_user })
    }

    /// By listener.
    pub fn all_tls(&self) -> impl Iterator<Item = (&str, &Arc<Tls>)> {
        let for_clients = self.entrances.iter().map(|(name, entrance)| (name.as_str(), &entrance.tls));
        for_clients.chain([("for peers", &self.trust.tls)]).filter_map(|(name, tls)| Some((name, tls.as_ref()?)))
    }
}

fn mechanisms(given: &mut Properties, listener: &str) -> Result<Vec<Mechanism>, ConfigError> {
    const KEY: &str = "sasl.enabled.mechanisms";
    let listed = given.peek_for(listener, KEY).filter(|listed| list_items(listed).next().is_some());
    let parse = |name: &str| {
        name.parse().map_err(|_| invalid(KEY, format!("{name:?} is not one of PLAIN, SCRAM-SHA-256, SCRAM-SHA-512")))
    };
    list_items(listed.as_deref().unwrap_or("SCRAM-SHA-512,SCRAM-SHA-256")).map(parse).collect()
}

fn tls(given: &mut Properties, listener: &str, protocol: Protocol) -> Result<Option<Arc<Tls>>, ConfigError> {
    if !protocol.has_tls {
        return Ok(None);
    }
    let own_client_auth = given.peek(&format!("listener.name.{}.ssl.client.auth", listener.to_lowercase()));
    // As in Kafka, the general setting leaves listeners with SASL alone.
    let spec = tls_spec(|key| {
        given
            .peek_for(listener, key)
            .filter(|_| key != "ssl.client.auth" || !protocol.has_sasl || own_client_auth.is_some())
    })?;
    if spec.identity.is_empty() {
        return Err(invalid(
            "ssl.keystore.location",
            format!("listener {listener} uses TLS, and needs a PEM file with its key and certificate"),
        ));
    }
    Tls::new(spec).map(Some).map_err(|cause| invalid(&format!("TLS on listener {listener}"), cause))
}

/// `wanted` is what Kafka would have replicated over.
fn trust(
    given: &mut Properties,
    network: &Network,
    protocol: Protocol,
    wanted: Protocol,
    principals: BTreeSet<String>,
) -> Result<Trust, ConfigError> {
    let (name, secret) = (&network.peer_name, given.text(SECRET));
    let tls = tls(given, name, protocol)?;
    let is_proven = secret.is_some() || tls.as_ref().is_some_and(|tls| tls.requires_client_certificates());
    if secret.as_ref().is_some_and(|secret| secret.len() < LEAST_SECRET_LENGTH) {
        Err(invalid(
            SECRET,
            format!("it needs {LEAST_SECRET_LENGTH} characters at least; `openssl rand -base64 32` makes one"),
        ))
    } else if wanted.has_tls && tls.is_none() {
        Err(invalid(
            PROTOCOLS,
            format!("brokers replicate over {name}, so make it SSL too, or their traffic would not be encrypted"),
        ))
    } else if !is_proven && (protocol.has_sasl || wanted.has_sasl || !is_loopback(&network.peers.bind.host)) {
        let bind = &network.peers.bind;
        Err(invalid(
            SECRET,
            format!(
                "anyone who reaches {bind} could act as a node; give every node the same secret, or make {name} SSL with ssl.client.auth=required"
            ),
        ))
    } else {
        Ok(Trust { secret: secret.map(Secret::from), tls, principals })
    }
}
