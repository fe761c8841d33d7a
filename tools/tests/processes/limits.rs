//! Clients that misbehave, beside one that does not, on a broker with the memory of a 256 MiB container.
//!
//! `RINGWAKE_CROWD` is how many connections misbehave. `RINGWAKE_CGROUP` names a cgroup's directory: the broker then
//! runs in it, and finds its budget by itself.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use ringwake::local_cluster::Ports;
use ringwake_wire::batch::{BatchBuilder, Entry, Sequence};
use ringwake_wire::codec::{decode_response, encode_request, text, topic_name};
use ringwake_wire::compression::Codec;
use ringwake_wire::{ErrorCode, Offset, ProducerId, restore};
use tempfile::TempDir;

use crate::running::{assert_refused, wait_until};
use crate::{BINARY, scratch};

const BUDGET_BYTES: u64 = 192 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

fn crowd() -> usize {
    std::env::var("RINGWAKE_CROWD").map_or(300, |count| count.parse().unwrap())
}

struct Broker {
    process: Child,
    ports: Ports,
    directory: TempDir,
}

impl Broker {
    fn start(open_files: Option<usize>) -> Self {
        ringwake::serve::raise_open_file_limit();
        let (directory, ports) = (scratch(), Ports::free().unwrap());
        let limit = open_files.map_or(String::new(), |count| format!("ulimit -n {count} &&"));
        let (join, budget) = match std::env::var("RINGWAKE_CGROUP") {
            Ok(cgroup) => (format!("echo $$ > '{cgroup}/cgroup.procs' &&"), String::new()),
            Err(_) => (String::new(), format!("--override memory.bytes={BUDGET_BYTES} --override num.shards=2")),
        };
        let listener = format!("--override listeners=PLAINTEXT://127.0.0.1:{}", ports.first);
        let script = format!("{limit} {join} exec \"$0\" serve --stop-with-parent {listener} {budget} > log 2>&1");
        let process = Command::new("sh").args(["-c", &script, BINARY]).current_dir(directory.path()).spawn().unwrap();
        let broker = Self { process, ports, directory };
        wait_until("the broker is ready", || broker.log().contains("is ready for clients"));
        assert_eq!([broker.create("good", 1), broker.create("bad", 1)], [0, 0]);
        broker
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.ports.first)).expect("the broker listens");
        stream.set_read_timeout(Some(PATIENCE)).and(stream.set_nodelay(true)).unwrap();
        stream
    }

    fn create(&self, topic: &str, partitions: i32) -> i16 {
        let topic = CreatableTopic::default().with_name(topic_name(topic)).with_num_partitions(partitions);
        let request = CreateTopicsRequest::default().with_topics(vec![topic.with_replication_factor(1)]);
        call(&mut self.connect(), 5, &request.with_timeout_ms(60_000)).unwrap().topics[0].error_code
    }

    /// Sends `bytes` on each of many connections, as far as the broker takes them, and reads nothing.
    fn flood(&self, count: usize, bytes: &[u8]) -> Vec<TcpStream> {
        let open = |_| {
            let stream = self.connect();
            stream.set_nonblocking(true).unwrap();
            (stream, bytes)
        };
        let mut senders: Vec<_> = (0..count).map(open).collect();
        for _ in 0..20 {
            for (stream, rest) in senders.iter_mut().filter(|(_, rest)| !rest.is_empty()) {
                match stream.write(rest) {
                    Ok(sent) => *rest = &rest[sent..],
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(_) => *rest = &[],
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        senders.into_iter().map(|(stream, _)| stream).collect()
    }

    /// Writes 100 kB and reads it back. `None` is a failure after which a client would try again.
    fn round_trip(&self, stream: &mut TcpStream) -> Option<()> {
        let sent = batch(100_000, Codec::None, None);
        let written =
            call(stream, 9, &produce("good", vec![sent.clone()]))?.responses.remove(0).partition_responses.remove(0);
        (written.error_code == 0).then_some(())?;
        let read = call(stream, 12, &fetch("good", written.base_offset, 1))?.responses.remove(0).partitions.remove(0);
        (read.error_code == 0).then_some(())?;
        assert_eq!(Entry::parse_fetched(read.records.unwrap()).unwrap()[0].batch.body()[..], sent[16..]);
        Some(())
    }

    /// Runs `abuse` beside a good client. While what it returns is kept, that client and a new one must be served.
    fn withstands<T>(&self, abuse: impl FnOnce() -> T) {
        let (is_over, rounds, retries) = (AtomicBool::new(false), AtomicUsize::new(0), AtomicUsize::new(0));
        let mut stream = self.connect();
        wait_until("the broker serves", || self.round_trip(&mut self.connect()).is_some());
        std::thread::scope(|scope| {
            let _end = ringwake_runtime::sync::OnDrop(|| is_over.store(true, Relaxed));
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    if self.round_trip(&mut stream).is_some() {
                        rounds.fetch_add(1, Relaxed);
                    } else {
                        retries.fetch_add(1, Relaxed);
                        stream = self.connect();
                    }
                    std::thread::sleep(Duration::from_millis(20));
                }
            });
            let (_kept, before) = (abuse(), rounds.load(Relaxed));
            wait_until("the good client is served", || rounds.load(Relaxed) >= before + 5);
            wait_until("a new client is served", || self.round_trip(&mut self.connect()).is_some());
        });
        let peak =
            procfs::process::Process::new(self.process.id() as i32).unwrap().status().unwrap().vmhwm.unwrap() << 10;
        println!("peak {} MiB; the good client made {rounds:?} round trips and {retries:?} retries", peak >> 20);
        assert!(peak < BUDGET_BYTES, "the broker grew to {} MiB", peak >> 20);
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            println!("{:?}, after {:#?}", self.process.try_wait(), log.lines().rev().take(8).collect::<Vec<_>>());
        }
        let _already_ended = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn encoded<R: Request>(version: i16, request: &R) -> Vec<u8> {
    encode_request(0, version, request).unwrap().concat()
}

fn answer<R: Request>(stream: &mut TcpStream, version: i16) -> Option<R::Response> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).ok()?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).ok()?;
    Some(decode_response::<R>(frame.into(), 0, version).unwrap())
}

fn call<R: Request>(stream: &mut TcpStream, version: i16, request: &R) -> Option<R::Response> {
    stream.write_all(&encoded(version, request)).ok()?;
    answer::<R>(stream, version)
}

fn batch(size: usize, codec: Codec, sequence: Option<Sequence>) -> Bytes {
    let mut batch = BatchBuilder::new(size);
    batch.push(1, &[&vec![7; size]]);
    batch.compress(codec);
    batch.finish(sequence)
}

fn produce(topic: &str, batches: Vec<Bytes>) -> ProduceRequest {
    let partitions = batches.into_iter().map(|batch| PartitionProduceData::default().with_records(Some(batch)));
    let topic = TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(partitions.collect());
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

fn fetch(topic: &str, offset: i64, times: usize) -> FetchRequest {
    let partition = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default().with_topic(topic_name(topic)).with_partitions(vec![partition; times]);
    FetchRequest::default().with_topics(vec![topic])
}

fn claiming(length: usize, sent: usize) -> Vec<u8> {
    [&(length as u32).to_be_bytes()[..], &vec![0; sent]].concat()
}

#[test]
fn many_connections() {
    let broker = Broker::start(None);
    broker.withstands(|| broker.flood(crowd(), &[]));
    broker.withstands(|| broker.flood(crowd().min(3000), &encoded(0, &ApiVersionsRequest::default())));
}

#[test]
fn consumers_that_never_read() {
    let broker = Broker::start(None);
    for _ in 0..40 {
        call(&mut broker.connect(), 9, &produce("bad", vec![batch(1_000_000, Codec::None, None)])).unwrap();
    }
    let fetches: Vec<_> = (0..40).flat_map(|offset| encoded(12, &fetch("bad", offset, 1))).collect();
    broker.withstands(|| broker.flood(crowd() / 10, &fetches));
}

#[test]
fn half_sent_requests() {
    let broker = Broker::start(None);
    for (count, length, sent) in
        [(crowd(), 60_000, 5000), (crowd(), 2 << 20, 100_000), (crowd() / 10, 6 << 20, 5 << 20)]
    {
        broker.withstands(|| broker.flood(count, &claiming(length, sent)));
    }
}

#[test]
fn huge_claimed_lengths_and_counts() {
    let broker = Broker::start(None);
    broker.withstands(|| broker.flood(crowd(), &claiming(5 << 20, 1)));
    let metadata = |count| {
        let topic = |number: usize| MetadataRequestTopic::default().with_name(Some(topic_name(&format!("{number:x}"))));
        encoded(
            4,
            &MetadataRequest::default()
                .with_topics(Some((0..count).map(topic).collect()))
                .with_allow_auto_topic_creation(false),
        )
    };
    let mut lying = metadata(0);
    let count_at = lying.len() - 5;
    lying[count_at..][..4].copy_from_slice(&i32::MAX.to_be_bytes());
    broker.withstands(|| {
        for refused in [claiming(i32::MAX as usize, 1), claiming(100 << 20, 1), lying, metadata(250_000)] {
            let mut stream = broker.connect();
            let _may_be_closed_at_once = stream.write_all(&refused);
            assert!(answer::<MetadataRequest>(&mut stream, 4).is_none());
        }
    });
    let waiting = fetch("bad", 0, 6000).with_min_bytes(1).with_max_wait_ms(i32::MAX);
    let fillers = restore::mark(produce("bad", vec![Bytes::new()]), &(Offset(1)..Offset(1 << 46)));
    let empties = |count| encoded(3, &produce("bad", vec![Bytes::new(); count]));
    for request in [metadata(40_000), encoded(12, &waiting), empties(20_000), encoded(9, &fillers)] {
        broker.withstands(|| broker.flood(crowd().min(1000) / 10, &request));
    }
    broker.withstands(|| broker.flood(crowd().min(3000), &empties(500)));
}

#[test]
fn batches_that_inflate_enormously() {
    let broker = Broker::start(None);
    for (codec, size) in
        [(Codec::Gzip, 60 << 20), (Codec::Snappy, 20 << 20), (Codec::Lz4, 60 << 20), (Codec::Zstd, 60 << 20)]
    {
        let request = produce("bad", vec![batch(size, codec, None)]);
        broker.withstands(|| {
            for request in [restore::mark(request.clone(), &(Offset(0)..Offset(1))), request.clone()] {
                let refused = call(&mut broker.connect(), 9, &request).unwrap();
                assert_eq!(refused.responses[0].partition_responses[0].error_code, ErrorCode::MessageTooLarge.code());
            }
            broker.flood(crowd() / 10, &encoded(9, &request))
        });
    }
}

#[test]
fn endless_partitions_groups_and_producers() {
    let broker = Broker::start(None);
    broker.withstands(|| {
        let mut stream = broker.connect();
        for first in (0..crowd() as i64 / 5).map(|round| round * 500) {
            let sequence = |id| Some(Sequence { producer: ProducerId(id), producer_epoch: 0, first: 0 });
            let batches = (first..first + 500).map(|id| batch(1, Codec::None, sequence(id)));
            call(&mut stream, 9, &produce("bad", batches.collect())).unwrap();
        }
        let topic = describe_producers_request::TopicRequest::default().with_name(topic_name("bad"));
        let request = DescribeProducersRequest::default().with_topics(vec![topic.with_partition_indexes(vec![0])]);
        let known = call(&mut stream, 0, &request).unwrap().topics[0].partitions[0].active_producers.len();
        assert!((10_000..22_000).contains(&known), "{known} producers are known");

        call(&mut stream, 1, &FindCoordinatorRequest::default().with_key(text("g"))).unwrap();
        let offset = OffsetCommitRequestPartition::default().with_committed_metadata(Some(text("m".repeat(4000))));
        let topic = OffsetCommitRequestTopic::default().with_name(topic_name("bad")).with_partitions(vec![offset]);
        let is_full = (0..100_000).any(|group| {
            let request = OffsetCommitRequest::default().with_group_id(GroupId(text(format!("{group:020000}"))));
            let committed = call(&mut stream, 8, &request.with_topics(vec![topic.clone()])).unwrap();
            committed.topics[0].partitions[0].error_code == ErrorCode::InvalidCommitOffsetSize.code()
        });
        assert!(is_full);

        assert_eq!(broker.create("too-wide", 3100), ErrorCode::PolicyViolation.code());
        let partitions = crowd().min(3000) as i32;
        assert_eq!(broker.create("wide", partitions), 0);
        let mut request = produce("wide", vec![batch(1000, Codec::None, None); partitions as usize]);
        (0..).zip(&mut request.topic_data[0].partition_data).for_each(|(index, data)| data.index = index);
        let written = call(&mut stream, 9, &request).unwrap();
        assert!(written.responses[0].partition_responses.iter().all(|partition| partition.error_code == 0));
    });
}

#[test]
fn too_few_file_descriptors() {
    let broker = Broker::start(Some(64));
    broker.withstands(|| broker.flood(60, &[]));
    broker.withstands(|| {
        assert_eq!(broker.create("wide", 100), 0);
        for index in 0..100 {
            let mut request = produce("wide", vec![batch(100_000, Codec::None, None)]);
            request.topic_data[0].partition_data[0].index = index;
            let is_written = |answer: ProduceResponse| answer.responses[0].partition_responses[0].error_code == 0;
            wait_until("it is written", || call(&mut broker.connect(), 9, &request).is_some_and(is_written));
        }
    });
}

#[test]
fn a_budget_that_cannot_fit_is_refused() {
    assert_refused(scratch().path(), "serve --override memory.bytes=1000000000000000", "does not fit in the");
}
