//! Accepts connections on the control thread and deals them out.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringwake_controller::Voter;
use ringwake_controller::peer::{self, Destination};
use ringwake_runtime::mesh::Mesh;
use ringwake_runtime::net::{Address, Listener, Socket};
use ringwake_runtime::sync::Budget;
use ringwake_runtime::{Task, now, sleep, spawn, timeout};

use crate::rate::Warnings;
use crate::shard::Shard;
use crate::{Config, NodeError, connection, replication};

/// The kernel takes a moment to close the sockets of a process that was just killed.
const BIND_PATIENCE: Duration = Duration::from_millis(500);
const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(100);
const MAX_UNPROVEN_PEERS: usize = 1024;
const PREAMBLE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn fix_for(cause: &io::Error) -> &'static str {
    match cause.kind() {
        ErrorKind::AddrInUse => "stop whatever uses that port, or choose another in `listeners` or `metrics.listener`",
        ErrorKind::PermissionDenied => "choose a port above 1023 in `listeners`",
        _ => "`listeners` must name an address of this machine",
    }
}

pub async fn bind(address: &Address) -> Result<Listener, NodeError> {
    let deadline = now() + BIND_PATIENCE;
    loop {
        match Listener::bind(address).await {
            Err(cause) if cause.kind() == ErrorKind::AddrInUse && now() < deadline => {
                sleep(Duration::from_millis(5)).await
            }
            bound => return bound.map_err(|cause| NodeError::Listen { address: address.clone(), cause }),
        }
    }
}

pub fn listen(listener: &Listener, address: &Address) -> Result<(), NodeError> {
    listener.listen().map_err(|cause| NodeError::Listen { address: address.clone(), cause })
}

pub async fn accept(listener: &Listener) -> Socket {
    loop {
        match listener.accept().await {
            Ok(socket) => return socket,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        sleep(ACCEPT_ERROR_PAUSE).await;
    }
}

/// Bound from the start, so that a taken port is found at once. Until the broker is ready it refuses connections,
/// which sends clients to the others.
pub struct ClientListener {
    name: Arc<str>,
    address: Address,
    listener: Listener,
}

impl ClientListener {
    pub async fn bind_all(config: &Config) -> Result<Vec<Self>, NodeError> {
        let mut bound = vec![];
        for (name, endpoint) in &config.network.clients {
            bound.push(Self {
                name: name.as_str().into(),
                address: endpoint.bind.clone(),
                listener: bind(&endpoint.bind).await?,
            });
        }
        Ok(bound)
    }
}

/// Past `max.connections`, new ones wait in the kernel's queue.
pub fn accept_clients(
    listeners: Vec<ClientListener>,
    config: &Config,
    shards: &Rc<Mesh<Shard>>,
) -> Result<Vec<Task>, NodeError> {
    let connections = Budget::new(config.max_connections);
    let loads: Rc<[Cell<usize>]> = config.shards.iter().map(|_| Cell::new(0)).collect();
    let start = |ClientListener { name, address, listener }| {
        listen(&listener, &address)?;
        let (connections, loads, shards) = (connections.clone(), loads.clone(), shards.clone());
        Ok(spawn(async move {
            for turn in 0.. {
                connections.wait_for_room().await;
                let (socket, name, loads) = (accept(&listener).await, name.clone(), loads.clone());
                let in_turn = (0..loads.len()).map(|step| (turn + step) % loads.len());
                let index = in_turn.min_by_key(|index| loads[*index].get()).expect("there is a shard");
                let (slot, closed) = (
                    connections.charge(1),
                    shards.call(index, move |shard, closed| connection::start(shard, socket, name, closed)),
                );
                loads[index].update(|load| load + 1);
                let count = async move {
                    closed.await;
                    loads[index].update(|load| load - 1);
                    drop(slot);
                };
                spawn(count).detach();
            }
        }))
    };
    listeners.into_iter().map(start).collect()
}

pub async fn accept_peers(
    listener: Listener,
    config: Arc<Config>,
    incarnation: u64,
    voter: Option<Rc<Voter>>,
    shards: Rc<Mesh<Shard>>,
) {
    let shard_count = if config.network.is_broker { config.shards.len() } else { 0 };
    let (mut unproven, warnings) = (VecDeque::new(), Rc::<Warnings>::default());
    loop {
        let (socket, voter, shards, config, warnings) =
            (accept(&listener).await, voter.clone(), shards.clone(), config.clone(), warnings.clone());
        let route = async move {
            let host = socket.peer_host().unwrap_or_default();
            match timeout(PREAMBLE_TIMEOUT, peer::accept(socket, &config.security.trust)).await {
                Some(Ok((socket, Destination::Control))) => {
                    spawn(ringwake_controller::serve_connection(socket, incarnation, voter)).detach()
                }
                Some(Ok((socket, Destination::Shard(index)))) if index < shard_count => {
                    shards.post(index, |shard| spawn(replication::serve_peer(shard.clone(), socket)).detach());
                }
                Some(Err(error)) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::PermissionDenied) => {
                    warnings.warn(format_args!("the controller listener refused {host}: {error}"));
                }
                _ => {}
            }
        };
        // The oldest gives way, so that strangers who stand still can keep no node out.
        unproven.truncate(MAX_UNPROVEN_PEERS);
        unproven.push_front(spawn(route));
    }
}
