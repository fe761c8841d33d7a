//! A scenario's view of one cluster: it sends requests and writes the answers down.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, MetadataRequest};
use kafka_protocol::protocol::Request;
use ringwake_runtime::net::Address;
use ringwake_runtime::{now, sleep, timeout, wall_clock_ms};
use ringwake_wire::client::Connection;
use serde_json::Value;
use uuid::Uuid;

use crate::normalise::Normaliser;
use crate::tree;

pub const NODES: [i32; 3] = [1, 2, 3];
const ANSWER_TIMEOUT: Duration = Duration::from_secs(25);
const POLL_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(40);
const DAY_MS: i64 = 86_400_000;

pub trait Question: Request<Response: Debug + Default> {}

impl<R: Request<Response: Debug + Default>> Question for R {}

pub struct Cluster {
    pub name: &'static str,
    pub advertised: BTreeMap<i16, RangeInclusive<i16>>,
    brokers: BTreeMap<i32, Address>,
}

impl Cluster {
    pub async fn discover(name: &'static str, bootstrap: &str) -> Result<Self> {
        let first = bootstrap.split(',').next().unwrap_or_default();
        let connection = Connection::open(&first.parse().map_err(anyhow::Error::msg)?).await?;
        let apis = connection.call_at(0, &ApiVersionsRequest::default()).await?.api_keys;
        let advertised = apis.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        let deadline = now() + POLL_TIMEOUT;
        loop {
            let brokers = connection.call_at(1, &MetadataRequest::default()).await?.brokers.into_iter();
            let brokers: BTreeMap<_, _> =
                brokers.map(|node| (node.node_id.0, Address::new(node.host.as_str(), node.port as u16))).collect();
            if brokers.keys().eq(&NODES) {
                return Ok(Self { name, advertised, brokers });
            }
            ensure!(now() < deadline, "its brokers are {:?}, not {NODES:?}", brokers.keys());
            sleep(POLL_INTERVAL).await;
        }
    }
}

pub struct Entry {
    /// Unique in its transcript.
    pub label: String,
    pub api: ApiKey,
    pub version: i16,
    pub answer: Value,
}

#[derive(Default)]
pub struct Transcript {
    pub entries: Vec<Entry>,
    pub faults: Vec<String>,
}

pub struct Probe {
    cluster: Rc<Cluster>,
    versions: BTreeMap<i16, i16>,
    prefix: String,
    origin_ms: i64,
    connections: Rc<RefCell<BTreeMap<i32, Rc<Connection>>>>,
    normaliser: RefCell<Normaliser>,
    pub transcript: RefCell<Transcript>,
}

impl Probe {
    pub fn new(cluster: Rc<Cluster>, versions: BTreeMap<i16, i16>, prefix: String) -> Self {
        // Far from the brokers' clocks, and well within retention.
        let origin_ms = wall_clock_ms() - DAY_MS;
        let ports = cluster.brokers.iter().map(|(node, address)| (i64::from(*node), address.port.into())).collect();
        let normaliser = Normaliser::new(prefix.clone(), origin_ms, ports).into();
        let (connections, transcript) = Default::default();
        Self { cluster, versions, prefix, origin_ms, connections, normaliser, transcript }
    }

    /// For preparing a scenario with requests that its own, older versions cannot express.
    pub fn at_newest(&self) -> Self {
        let newest = |(key, served): (&i16, &RangeInclusive<i16>)| {
            Some((*key, ApiKey::try_from(*key).ok()?.valid_versions().max.min(*served.end())))
        };
        let versions = self.cluster.advertised.iter().filter_map(newest).collect();
        let connections = self.connections.clone();
        Self { connections, ..Self::new(self.cluster.clone(), versions, self.prefix.clone()) }
    }

    /// A name for a topic, group or member that no other run, version or side uses.
    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn owns(&self, name: &str) -> bool {
        name.starts_with(&self.prefix)
    }

    /// A timestamp that reads the same in both transcripts.
    pub fn time(&self, after_origin_ms: i64) -> i64 {
        self.origin_ms + after_origin_ms
    }

    pub fn name_topic(&self, id: Uuid, name: &str) {
        self.normaliser.borrow_mut().name_topic(id, name);
    }

    pub fn version(&self, api: ApiKey) -> i16 {
        self.versions.get(&(api as i16)).copied().unwrap_or(api.valid_versions().max)
    }

    /// Sends a request and records the answer. Where none comes, that is recorded and an empty one returned.
    pub async fn ask<R: Question>(&self, label: &str, node: i32, request: R) -> R::Response {
        self.ask_edited(label, node, request, |_| {}).await
    }

    /// For answers that hold what only the scenario knows to be chance, such as other scenarios' topics.
    pub async fn ask_edited<R: Question>(
        &self,
        label: &str,
        node: i32,
        request: R,
        edit: impl FnOnce(&mut R::Response),
    ) -> R::Response {
        let mut answer = self.call(node, &request).await;
        answer.iter_mut().next().map(edit);
        self.record::<R>(label, answer)
    }

    /// Records only the first answer that is settled, or else the last.
    pub async fn ask_until<R: Question>(
        &self,
        label: &str,
        node: i32,
        request: R,
        is_settled: impl Fn(&R::Response) -> bool,
    ) -> R::Response {
        let answer = self.poll(node, &request, &is_settled).await;
        if answer.as_ref().is_ok_and(|answer| !is_settled(answer)) {
            self.transcript.borrow_mut().faults.push(format!("{label:?} never settled"));
        }
        self.record::<R>(label, answer)
    }

    /// Sends at once, on a connection of its own, a request that the broker may hold back. Awaiting the result
    /// records the answer.
    pub async fn park<R: Question>(
        &self,
        label: &'static str,
        node: i32,
        request: R,
    ) -> Result<impl Future<Output = R::Response>> {
        let connection = Connection::open(&self.cluster.brokers[&node]).await?;
        let answer = connection.call_at(self.version(api_of::<R>()), &request);
        connection.drained().await?;
        Ok(async move { self.record::<R>(label, in_time(&connection, answer).await) })
    }

    /// Records nothing, and ends the scenario if the cluster never gets there.
    pub async fn wait_for<R: Question>(
        &self,
        what: &str,
        node: i32,
        request: &R,
        is_reached: impl Fn(&R::Response) -> bool,
    ) -> Result<R::Response> {
        let answer = self.poll(node, request, &is_reached).await.with_context(|| format!("waiting for {what}"))?;
        ensure!(is_reached(&answer), "waited in vain for {what}: {}", tree::show(&self.normalised::<R>(&answer)));
        Ok(answer)
    }

    pub async fn wait_everywhere<R: Question>(
        &self,
        what: &str,
        request: &R,
        is_reached: impl Fn(&R::Response) -> bool,
    ) -> Result<()> {
        for node in NODES {
            self.wait_for(what, node, request, &is_reached).await?;
        }
        Ok(())
    }

    /// Records nothing.
    pub async fn call<R: Question>(&self, node: i32, request: &R) -> io::Result<R::Response> {
        let connection = self.connection(node).await?;
        in_time(&connection, connection.call_at(self.version(api_of::<R>()), request)).await
    }

    /// The same one for as long as the broker keeps it open.
    pub async fn connection(&self, node: i32) -> io::Result<Rc<Connection>> {
        if let Some(open) = self.connections.borrow().get(&node).filter(|open| !open.is_broken()) {
            return Ok(open.clone());
        }
        let connection = Rc::new(Connection::open(&self.cluster.brokers[&node]).await?);
        self.connections.borrow_mut().insert(node, connection.clone());
        Ok(connection)
    }

    pub fn record<R: Question>(&self, label: &str, answer: io::Result<R::Response>) -> R::Response {
        let value = match &answer {
            Ok(answer) => self.normalised::<R>(answer),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => "<connection closed>".into(),
            Err(error) => {
                self.transcript.borrow_mut().faults.push(format!("{label:?} failed: {error}"));
                "<failed>".into()
            }
        };
        self.note(label, api_of::<R>(), value);
        answer.unwrap_or_default()
    }

    /// Records something that was observed, as it is.
    pub fn note(&self, label: &str, api: ApiKey, answer: Value) {
        let entries = &mut self.transcript.borrow_mut().entries;
        assert!(entries.iter().all(|entry| entry.label != label), "the label {label:?} is used twice");
        entries.push(Entry { label: label.into(), api, version: self.version(api), answer });
    }

    async fn poll<R: Question>(
        &self,
        node: i32,
        request: &R,
        is_done: &impl Fn(&R::Response) -> bool,
    ) -> io::Result<R::Response> {
        let deadline = now() + POLL_TIMEOUT;
        loop {
            let answer = self.call(node, request).await?;
            if is_done(&answer) || now() > deadline {
                return Ok(answer);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn normalised<R: Question>(&self, answer: &R::Response) -> Value {
        let mut value = tree::of(answer);
        self.normaliser.borrow_mut().apply(api_of::<R>(), "", &mut value);
        value
    }
}

fn api_of<R: Request>() -> ApiKey {
    ApiKey::try_from(R::KEY).expect("the library knows its own requests")
}

pub async fn in_time<T>(connection: &Connection, answer: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(ANSWER_TIMEOUT, answer).await.unwrap_or_else(|| {
        connection.abandon("an answer is overdue");
        Err(io::Error::new(io::ErrorKind::TimedOut, "no answer came"))
    })
}
