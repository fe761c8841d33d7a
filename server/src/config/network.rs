//! Roles, listeners and voters, from Kafka's settings for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ringwake_runtime::net::Address;
use ringwake_wire::NodeId;

use super::properties::{ConfigError, Properties, invalid};

const LOOPBACK: &str = "127.0.0.1";
const EVERY_INTERFACE: &str = "0.0.0.0";
const METRICS: &str = "metrics.listener";
const DEFAULT_PORT: u16 = 9092;
/// A node with no controller listener takes its peers' connections this far above its clients' port.
pub const PEER_PORT_OFFSET: u16 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub bind: Address,
    pub advertised: Address,
}

#[derive(Clone, Debug)]
pub struct Network {
    pub is_broker: bool,
    pub is_voter: bool,
    /// By listener name.
    pub clients: BTreeMap<String, Endpoint>,
    pub peers: Endpoint,
    /// The name of the listener for peers, which a node that is only a broker has too.
    pub peer_name: String,
    /// The listener that Kafka would replicate over, if one is named.
    pub inter_broker_name: Option<String>,
    pub metrics: Option<Address>,
    pub voters: Vec<Address>,
    /// Those of the voters that are listed with their ids.
    pub voter_addresses: BTreeMap<NodeId, Address>,
}

fn is_wildcard(host: &str) -> bool {
    host.is_empty() || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
}

pub(super) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn named_addresses(properties: &mut Properties, key: &'static str) -> Result<Vec<(String, Address)>, ConfigError> {
    let mut parsed = Vec::<(String, Address)>::new();
    for item in properties.list(key) {
        let (name, address) =
            item.split_once("://").ok_or_else(|| invalid(key, format!("{item:?} is not NAME://HOST:PORT")))?;
        let name = name.to_uppercase();
        if parsed.iter().any(|(other, _)| *other == name) {
            return Err(invalid(key, format!("{name} is listed twice")));
        }
        parsed.push((name, address.parse().map_err(|cause| invalid(key, cause))?));
    }
    Ok(parsed)
}

/// Whether the node is a broker, and whether it is a voter.
fn roles(properties: &mut Properties) -> Result<(bool, bool), ConfigError> {
    let roles: Vec<_> = properties.list("process.roles").iter().map(|role| role.to_lowercase()).collect();
    if let Some(unknown) = roles.iter().find(|role| !["broker", "controller"].contains(&role.as_str())) {
        return Err(invalid("process.roles", format!("{unknown:?} is neither broker nor controller")));
    }
    let has = |role: &str| roles.is_empty() || roles.iter().any(|listed| listed == role);
    Ok((has("broker"), has("controller")))
}

fn voters(properties: &mut Properties) -> Result<Vec<(Option<NodeId>, Address)>, ConfigError> {
    const WITH_IDS: &str = "controller.quorum.voters";
    const WITHOUT_IDS: &str = "controller.quorum.bootstrap.servers";
    let (with_ids, without_ids, mut voters) = (properties.list(WITH_IDS), properties.list(WITHOUT_IDS), vec![]);
    let (key, items) = if with_ids.is_empty() { (WITHOUT_IDS, without_ids) } else { (WITH_IDS, with_ids) };
    for item in items {
        let (id, address) = match item.split_once('@').map(|(id, address)| (id.trim().parse(), address)) {
            Some((Ok(id), address)) if key == WITH_IDS => (Some(NodeId(id)), address),
            _ if key == WITH_IDS => return Err(invalid(key, format!("{item:?} is not ID@HOST:PORT"))),
            _ => (None, item.as_str()),
        };
        let address: Address = address.to_lowercase().parse().map_err(|cause| invalid(key, cause))?;
        if address.host.is_empty() {
            return Err(invalid(key, format!("{item:?} has no host")));
        } else if voters.iter().any(|(other_id, other)| *other == address || (id.is_some() && *other_id == id)) {
            return Err(invalid(key, format!("{item:?} repeats an id or an address")));
        }
        voters.push((id, address));
    }
    Ok(voters)
}

type Listener = (String, Address);

/// The listeners as they were written, checked against each other.
struct Listeners {
    for_clients: Vec<Listener>,
    for_peers: Option<Listener>,
    advertised: BTreeMap<String, Address>,
    /// The one for clients from which a missing listener for peers is derived.
    inter_broker: Option<Listener>,
    inter_broker_name: Option<String>,
    peer_name: String,
}

impl Listeners {
    fn take(properties: &mut Properties, is_broker: bool, is_voter: bool) -> Result<Self, ConfigError> {
        let mut all = named_addresses(properties, "listeners")?;
        let advertised = named_addresses(properties, "advertised.listeners")?;
        let mut peer_names = properties.list("controller.listener.names");
        peer_names.iter_mut().for_each(|name| *name = name.to_uppercase());
        if peer_names.is_empty() {
            peer_names.push("CONTROLLER".into());
        } else if is_voter && !all.is_empty() && !all.iter().any(|(name, _)| peer_names.contains(name)) {
            return Err(invalid("controller.listener.names", format!("{peer_names:?} names none of the listeners")));
        }
        if all.is_empty() && is_broker {
            all.push(("PLAINTEXT".into(), Address::new(LOOPBACK, DEFAULT_PORT)));
        }
        if let Some((name, _)) = advertised.iter().find(|(name, _)| all.iter().all(|(other, _)| other != name)) {
            return Err(invalid("advertised.listeners", format!("{name} is not one of the listeners")));
        } else if advertised.iter().any(|(_, address)| !address.host.is_empty() && is_wildcard(&address.host)) {
            return Err(invalid("advertised.listeners", "nobody can connect to an address that means every interface"));
        }
        let (for_peers, for_clients): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(name, _)| peer_names.contains(name));
        if is_broker && for_clients.is_empty() {
            return Err(invalid("listeners", "a broker needs one for clients"));
        } else if !is_broker && !for_clients.is_empty() {
            return Err(invalid("listeners", "a node that is only a controller serves no clients"));
        }
        let named = properties.text("inter.broker.listener.name").map(|name| name.to_uppercase());
        let inter_broker =
            for_clients.iter().find(|(name, _)| named.as_ref().is_none_or(|named| named == name)).cloned();
        if is_broker && inter_broker.is_none() {
            return Err(invalid("inter.broker.listener.name", "is not one of the listeners for clients"));
        }
        let (for_peers, advertised) = (for_peers.into_iter().next(), advertised.into_iter().collect());
        let peer_name = for_peers.as_ref().map_or(&peer_names[0], |(name, _): &Listener| name).clone();
        Ok(Self { for_clients, for_peers, advertised, inter_broker, inter_broker_name: named, peer_name })
    }

    /// Where to listen for peers, and what is advertised for that.
    fn peer_addresses(&self) -> Result<(Address, Option<&Address>), ConfigError> {
        match (&self.for_peers, &self.inter_broker) {
            (Some((name, bind)), _) => Ok((bind.clone(), self.advertised.get(name))),
            (None, Some((_, Address { host, port }))) => match port.checked_add(PEER_PORT_OFFSET) {
                Some(port) => Ok((Address::new(host, port), None)),
                None => Err(invalid("listeners", format!("{port} leaves no port {PEER_PORT_OFFSET} above for peers"))),
            },
            (None, None) => Err(invalid("listeners", "a controller needs one that controller.listener.names names")),
        }
    }
}

impl Endpoint {
    /// The two hosts stand in for ones that are empty, or that nobody could connect to.
    fn new(bind: &Address, advertised: Option<&Address>, bind_host: &str, advertised_host: &str) -> Self {
        let (mut advertised, mut bind) = (advertised.unwrap_or(bind).clone(), bind.clone());
        if bind.host.is_empty() {
            bind.host = bind_host.into();
        }
        if is_wildcard(&advertised.host) {
            advertised.host = advertised_host.into();
        }
        Self { bind, advertised }
    }
}

impl Network {
    /// `host_name` is advertised for a listener on every interface that has no advertised address.
    pub(super) fn take(properties: &mut Properties, node: NodeId, host_name: &str) -> Result<Self, ConfigError> {
        let ((is_broker, is_voter), voters) = (roles(properties)?, voters(properties)?);
        let listeners = Listeners::take(properties, is_broker, is_voter)?;
        let voter_addresses: BTreeMap<_, _> =
            voters.iter().filter_map(|(id, address)| Some(((*id)?, address.clone()))).collect();
        let mut voters: Vec<_> = voters.into_iter().map(|(_, address)| address).collect();
        if !voter_addresses.is_empty() && voter_addresses.contains_key(&node) != is_voter {
            let cause = if is_voter { "is a controller and must be listed" } else { "is listed but is no controller" };
            return Err(invalid("controller.quorum.voters", format!("node {node} {cause}; see process.roles")));
        } else if voters.is_empty() && !is_voter {
            return Err(invalid("controller.quorum.voters", "a node that is only a broker needs this list"));
        }

        let client = |(name, bind): &Listener| {
            (name.clone(), Endpoint::new(bind, listeners.advertised.get(name), EVERY_INTERFACE, host_name))
        };
        let clients: BTreeMap<_, _> = listeners.for_clients.iter().map(client).collect();
        let (bind, advertised) = listeners.peer_addresses()?;
        let advertised = voter_addresses.get(&node).or(advertised);
        let peers = if voters.iter().all(|address| is_loopback(&address.host)) {
            Endpoint::new(&bind, advertised, LOOPBACK, LOOPBACK)
        } else {
            let host = listeners.inter_broker.as_ref().map_or(host_name, |(name, _)| &clients[name].advertised.host);
            Endpoint::new(&bind, advertised, EVERY_INTERFACE, host)
        };
        let binds: BTreeSet<_> = clients.values().chain([&peers]).map(|endpoint| &endpoint.bind).collect();
        if binds.len() <= clients.len() {
            return Err(invalid("listeners", "two of them have the same address"));
        }
        voters.extend(voters.is_empty().then(|| peers.advertised.clone()));
        let metrics =
            properties.text(METRICS).map(|text| text.parse().map_err(|cause| invalid(METRICS, cause))).transpose()?;
        let metrics = metrics.map(|bind| Endpoint::new(&bind, None, EVERY_INTERFACE, host_name).bind);
        let Listeners { peer_name, inter_broker_name, .. } = listeners;
        Ok(Self { is_broker, is_voter, clients, peers, peer_name, inter_broker_name, metrics, voters, voter_addresses })
    }
}
