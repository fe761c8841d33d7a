//! Broker processes on this machine, for `dev`, benchmarks and tests.

use std::fs;
use std::fs::File;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ringwake_runtime::mesh::Switch;
use ringwake_runtime::net::Address;
use ringwake_server::config::PEER_PORT_OFFSET;
use rustix::process::{Pid, Signal, kill_process};

pub const MAX_VOTERS: usize = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const START_POLLS: usize = 12_000;
const READY_LINE: &str = "is ready for clients";
/// Free ports are sought in blocks from here, so that peer ports stay below the kernel's ephemeral ones.
const PORT_BLOCKS: std::ops::Range<u16> = 12_000..19_000;
const PORTS_PER_BLOCK: usize = 32;

/// Consecutive client ports, and the peer ports above them.
pub struct Ports {
    pub first: u16,
    /// Keeps another cluster from choosing the same block before these brokers listen.
    _claim: Option<UdpSocket>,
}

impl Ports {
    pub fn from(first: u16) -> Self {
        Self { first, _claim: None }
    }

    pub fn free() -> anyhow::Result<Self> {
        let claim = |first: u16| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, first)).ok()?;
            let mut ports = (first..).take(PORTS_PER_BLOCK).flat_map(|port| [port, port + PEER_PORT_OFFSET]);
            ports
                .all(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
                .then_some(Self { first, _claim: Some(claim) })
        };
        PORT_BLOCKS.step_by(PORTS_PER_BLOCK).find_map(claim).context("no free ports on 127.0.0.1")
    }
}

struct Broker {
    home: PathBuf,
    process: Option<Child>,
    /// Where the current run's lines start in its log.
    log_start: usize,
}

impl Broker {
    fn log(&self) -> String {
        let log = fs::read(self.home.join("log")).unwrap_or_default();
        String::from_utf8_lossy(log.get(self.log_start..).unwrap_or_default()).into()
    }
}

/// Nodes are numbered from 1, and node n lives in `directory/n`. Dropping the cluster kills its processes.
pub struct LocalCluster {
    binary: PathBuf,
    ports: Ports,
    brokers: Vec<Broker>,
    killed: Vec<Child>,
}

impl LocalCluster {
    /// Writes each node's `server.properties`, ending with `settings(node)`, and starts nothing.
    pub fn configure(
        binary: &Path,
        directory: &Path,
        count: usize,
        ports: Ports,
        settings: impl Fn(usize) -> Vec<(String, String)>,
    ) -> anyhow::Result<Self> {
        let highest = usize::from(u16::MAX - PEER_PORT_OFFSET) + 1 - count;
        ensure!(
            usize::from(ports.first) <= highest,
            "the port can be at most {highest}, as peers use those {PEER_PORT_OFFSET} above"
        );
        let mut cluster = Self { binary: binary.to_owned(), ports, brokers: vec![], killed: vec![] };
        let peer = |node: usize| Address::new("127.0.0.1", cluster.ports.first + PEER_PORT_OFFSET + node as u16 - 1);
        let voters: Vec<_> = (1..=count.min(MAX_VOTERS)).map(|node| format!("{node}@{}", peer(node))).collect();
        let cores = ringwake_runtime::allowed_cores()?;
        let mut brokers = vec![];
        for node in 1..=count {
            let (home, client) = (directory.join(node.to_string()), cluster.address(node));
            let (roles, listeners) = match node <= MAX_VOTERS {
                true => ("broker,controller", format!("PLAINTEXT://{client},CONTROLLER://{}", peer(node))),
                false => ("broker", format!("PLAINTEXT://{client}")),
            };
            // Brokers get cores of their own where there are enough. Otherwise the kernel shares them out better
            // than pinning would.
            let own_cores =
                cores.chunks_exact((cores.len() / count).max(1)).nth(node - 1).filter(|_| cores.len() >= count);
            let pinned = own_cores
                .map_or("any".into(), |cores| cores.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
            let mut file = format!(
                "node.id={node}\nprocess.roles={roles}\ncontroller.quorum.voters={}\n\
                 controller.listener.names=CONTROLLER\n\
                 listeners={listeners}\nlog.dirs=data\nnum.shards={}\nshard.cores={pinned}\n",
                voters.join(","),
                own_cores.map_or(1, <[usize]>::len),
            );
            file.extend(settings(node).iter().map(|(key, value)| format!("{key}={}\n", value.replace('\\', "\\\\"))));
            let write = fs::create_dir_all(&home).and_then(|()| fs::write(home.join("server.properties"), file));
            write.with_context(|| format!("cannot write to {}", home.display()))?;
            brokers.push(Broker { home, process: None, log_start: 0 });
        }
        cluster.brokers = brokers;
        Ok(cluster)
    }

    pub fn nodes(&self) -> Vec<usize> {
        (1..=self.brokers.len()).collect()
    }

    pub fn address(&self, node: usize) -> Address {
        Address::new("127.0.0.1", self.ports.first + node as u16 - 1)
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.nodes().into_iter().map(|node| self.address(node)).collect()
    }

    pub fn bootstrap_servers(&self) -> String {
        self.addresses().iter().map(Address::to_string).collect::<Vec<_>>().join(",")
    }

    pub fn data_directory(&self, node: usize) -> PathBuf {
        self.brokers[node - 1].home.join("data")
    }

    /// What the node has logged since it last started.
    pub fn log(&self, node: usize) -> String {
        self.brokers[node - 1].log()
    }

    /// Starts the nodes and waits until they serve clients. They end when the calling thread does.
    pub fn start(&mut self, nodes: &[usize]) -> anyhow::Result<()> {
        self.start_unless(&Switch::default(), nodes)
    }

    pub fn start_unless(&mut self, stop: &Switch, nodes: &[usize]) -> anyhow::Result<()> {
        nodes.iter().try_for_each(|node| self.launch(*node))?;
        for _ in 0..START_POLLS {
            self.check_alive()?;
            ensure!(!stop.is_set(), "interrupted while the brokers were starting");
            if nodes.iter().all(|node| self.log(*node).contains(READY_LINE)) {
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        bail!("the brokers did not start:\n{}", nodes.iter().map(|node| self.log(*node)).collect::<String>())
    }

    pub fn launch(&mut self, node: usize) -> anyhow::Result<()> {
        let count = self.brokers.len().to_string();
        let broker = &mut self.brokers[node - 1];
        let log = File::options().create(true).append(true).open(broker.home.join("log"))?;
        broker.log_start = log.metadata()?.len() as usize;
        let mut command = Command::new(&self.binary);
        command
            .args(["serve", "server.properties", "--stop-with-parent", "--one-of", &count])
            .current_dir(&broker.home);
        // In a group of their own, so that Ctrl-C reaches only the parent, which then stops them in order.
        command.process_group(0).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        broker.process = Some(command.spawn().with_context(|| format!("cannot run {}", self.binary.display()))?);
        Ok(())
    }

    /// Fails, with its last words, if a broker has ended by itself. Each is reported once.
    pub fn check_alive(&mut self) -> anyhow::Result<()> {
        for (node, broker) in (1..).zip(&mut self.brokers) {
            if let Some(status) = broker.process.as_mut().map(Child::try_wait).transpose()?.flatten() {
                broker.process = None;
                let log = broker.log();
                let cause = log.rsplit_once("error: ").map_or(status.to_string(), |(_, cause)| cause.trim().into());
                bail!("broker {node} ended: {cause}");
            }
        }
        Ok(())
    }

    pub fn process_ids(&self) -> Vec<i32> {
        self.brokers.iter().filter_map(|broker| Some(broker.process.as_ref()?.id() as i32)).collect()
    }

    pub fn is_running(&self) -> bool {
        self.brokers.iter().any(|broker| broker.process.is_some())
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        if let Some(process) = &self.brokers[node - 1].process {
            let _already_ended = kill_process(Pid::from_child(process), signal);
        }
    }

    /// For a caller that must not stand still while the process ends.
    pub fn kill_without_waiting(&mut self, node: usize) {
        self.signal(node, Signal::KILL);
        self.killed.extend(self.brokers[node - 1].process.take());
    }

    /// Signals the nodes together and waits for them to end. Returns whether all exited with success.
    pub fn end(&mut self, nodes: &[usize], signal: Signal) -> bool {
        nodes.iter().for_each(|node| self.signal(*node, signal));
        let ended: Vec<_> = nodes
            .iter()
            .filter_map(|node| self.brokers[node - 1].process.take())
            .map(|mut child| child.wait())
            .collect();
        ended.into_iter().all(|status| status.is_ok_and(|status| status.success()))
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        self.end(&self.nodes(), Signal::KILL);
        self.killed.iter_mut().for_each(|child| drop(child.wait()));
    }
}
