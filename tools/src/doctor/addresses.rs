//! Whether the node can listen where it is told to, and whether what it advertises leads there.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use ringwake_runtime::net::Address;
use ringwake_server::config::{Endpoint, Network};
use ringwake_server::fix_for_listening;

use super::Check;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const ACCEPT_TRIES: usize = 50;

pub fn check(network: &Network, is_running: bool) -> Vec<Check> {
    let is_remote = |voter: &Address| resolve(voter).is_ok_and(|all| all.iter().all(|it| !it.ip().is_loopback()));
    let spans_hosts = network.voters.iter().any(is_remote);
    let clients = network.clients.iter().map(|(name, endpoint)| (format!("listener {name}"), endpoint));
    let endpoints = clients.chain([("listener for peers".into(), &network.peers)]);
    let mut checks: Vec<_> = endpoints.map(|(name, it)| endpoint(&name, it, is_running, spans_hosts)).collect();
    checks.extend(network.metrics.iter().map(|address| match listen("metrics", address, is_running) {
        Ok(_) => Check::ok("metrics", format!("on {address}")),
        Err(failed) => failed,
    }));
    checks.extend(network.voters.iter().filter(|address| **address != network.peers.advertised).map(voter));
    checks
}

fn resolve(address: &Address) -> io::Result<Vec<SocketAddr>> {
    Ok((address.host.as_str(), address.port).to_socket_addrs()?.collect())
}

fn connect(candidates: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for candidate in candidates {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(candidate, CONNECT_TIMEOUT));
    }
    outcome
}

/// `None` if the running broker has the port.
fn listen(name: &str, address: &Address, is_running: bool) -> Result<Option<TcpListener>, Check> {
    // A broker takes the first of a name's addresses.
    match resolve(address).and_then(|all| TcpListener::bind(&all[..all.len().min(1)])) {
        Ok(listener) => Ok(Some(listener)),
        Err(error) if error.kind() == ErrorKind::AddrInUse && is_running => Ok(None),
        Err(error) => {
            Err(Check::failed(name, format!("cannot listen on {address}: {error}"), fix_for_listening(&error)))
        }
    }
}

fn has_caller(listener: &TcpListener) -> bool {
    let accepts = |_| listener.accept().inspect_err(|_| std::thread::sleep(ACCEPT_PAUSE)).is_ok();
    listener.set_nonblocking(true).is_ok() && (0..ACCEPT_TRIES).any(accepts)
}

fn endpoint(name: &str, Endpoint { bind, advertised }: &Endpoint, is_running: bool, spans_hosts: bool) -> Check {
    let listener = match listen(name, bind, is_running) {
        Ok(listener) => listener,
        Err(failed) => return failed,
    };
    let fix = format!(
        "advertise a name or address that leads to {bind}, in advertised.listeners or for a voter in \
         controller.quorum.voters, and open the port in the firewall"
    );
    match resolve(advertised).and_then(|all| Ok((connect(&all)?, all))) {
        Err(error) => Check::failed(name, format!("{advertised} cannot be reached: {error}"), fix),
        Ok(_) if listener.is_some_and(|listener| !has_caller(&listener)) => {
            Check::failed(name, format!("something else answers at {advertised}"), fix)
        }
        Ok((_, all)) => Check::ok(name, format!("{advertised} can be reached from here")).warn_if(
            spans_hosts && all.iter().all(|address| address.ip().is_loopback()),
            "other hosts cannot reach loopback; listen on and advertise an address that they can",
        ),
    }
}

fn voter(address: &Address) -> Check {
    let name = format!("voter {address}");
    match resolve(address).map(|all| connect(&all)) {
        Err(error) => Check::failed(&name, error, "correct the list of voters, or make the name resolve on this host"),
        Ok(Ok(_)) => Check::ok(&name, "answers"),
        // It may just not have started yet.
        Ok(Err(error)) => Check::ok(&name, error).warn_if(true, "start that node, and open its port to this host"),
    }
}
