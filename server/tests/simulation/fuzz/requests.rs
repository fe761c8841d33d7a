//! Every advertised API at every version, on a running cluster.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use fastrand::Rng;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use ringwake_runtime::net::Socket;
use ringwake_runtime::{sim, sleep, timeout};
use ringwake_wire::Offset;
use ringwake_wire::codec::{decode_response, encode_request, text};
use ringwake_wire::frame::FrameReader;
use uuid::Uuid;

use super::{batches, each_seed, edge, mutate};
use crate::cluster::{BOTH, Sim, TOPIC, address, ms};
use crate::requests::{ALL, call, produce, produce_request};

const WORDS: &[&str] = &[
    TOPIC,
    TOPIC,
    TOPIC,
    TOPIC,
    TOPIC,
    TOPIC,
    "g",
    "g",
    "",
    "1",
    "0",
    "-1",
    "*",
    "t.*",
    "(",
    "é\0/..",
    "consumer",
    "range",
    "uniform",
    "compact",
    "zstd",
    "9223372036854775807",
    "2147483647",
    "__consumer_offsets",
    "__transaction_state",
    "__cluster_metadata",
    "CONTROLLER",
    "node1",
];

/// Makes up each field as the protocol library's decoder asks for it, which gives well-formed requests of any type.
struct Inventor<'a> {
    random: &'a mut Rng,
    topic: Uuid,
    /// Then all is zero, which ends every array.
    fields_left: usize,
}

impl Inventor<'_> {
    fn number(&mut self, width: usize) -> i64 {
        self.fields_left = self.fields_left.saturating_sub(1);
        match self.random.u8(..12) {
            _ if self.fields_left == 0 => 0,
            0 | 1 if width > 1 => edge(self.random),
            2 if width > 1 => -1,
            0..6 => self.random.i64(0..5),
            6..9 => 0,
            _ => 1 + i64::from(width == 1),
        }
    }
}

impl Buf for Inventor<'_> {
    fn remaining(&self) -> usize {
        16
    }

    /// With no bytes at hand, every number is asked for by its width.
    fn chunk(&self) -> &[u8] {
        &[]
    }

    fn advance(&mut self, _: usize) {}

    fn copy_to_slice(&mut self, field: &mut [u8]) {
        match field.len() {
            width @ ..=8 => field.copy_from_slice(&self.number(width).to_be_bytes()[8 - width..]),
            16 if self.random.bool() => field.copy_from_slice(self.topic.as_bytes()),
            _ => field.fill(self.random.u8(..2)),
        }
    }

    fn try_copy_to_slice(&mut self, field: &mut [u8]) -> Result<(), TryGetError> {
        self.copy_to_slice(field);
        Ok(())
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        Ok(self.number(1) as u8)
    }

    fn try_get_i8(&mut self) -> Result<i8, TryGetError> {
        Ok(self.number(2) as i8)
    }
}

impl ByteBuf for Inventor<'_> {
    fn peek_bytes(&mut self, _: Range<usize>) -> Bytes {
        Bytes::new()
    }

    fn get_bytes(&mut self, _: usize) -> Bytes {
        match self.random.u8(..60) {
            0 => "x".repeat(self.random.choice([250, 32_767, 40_000]).unwrap()).into(),
            _ => self.random.choice(WORDS).unwrap().as_bytes().into(),
        }
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        Ok(self.get_bytes(size))
    }
}

struct Fuzzer {
    random: Rng,
    topic: Uuid,
    answered: BTreeSet<i16>,
}

impl Fuzzer {
    async fn send<R: Request>(&mut self, version: i16, adjust: impl Fn(&mut Rng, &mut R)) {
        let mut frame = loop {
            let mut inventor = Inventor { random: &mut self.random, topic: self.topic, fields_left: 200 };
            let Ok(mut request) = R::decode(&mut inventor, version) else { continue };
            adjust(&mut self.random, &mut request);
            if let Ok(parts) = encode_request(0, version, &request) {
                break parts.concat().split_off(4);
            }
        };
        let is_mutated = self.random.u8(..5) == 0;
        if is_mutated {
            mutate(&mut self.random, &mut frame);
        }
        let socket = Socket::connect(&address(self.random.choice([1, 1, 1, 2]).unwrap())).await.unwrap();
        let exchange = async {
            socket.send(vec![[&(frame.len() as u32).to_be_bytes()[..], &frame].concat().into()]).await?;
            FrameReader::unbudgeted(64 << 20).next(&socket).await
        };
        if let Some(Ok(answer)) = timeout(ms(100), exchange).await.filter(|_| !is_mutated) {
            decode_response::<R>(answer.bytes, 0, version).unwrap();
            self.answered.insert(R::KEY);
        }
    }

    async fn request(&mut self, key: i16, version: i16) {
        macro_rules! any_of {
            ($($request:ty)*) => {
                $(if key == <$request>::KEY {
                    return self.send::<$request>(version, |_, _| {}).await;
                })*
            };
        }
        match ApiKey::try_from(key).unwrap() {
            ApiKey::Produce => return self.send(version.max(3), with_batches).await,
            ApiKey::IncrementalAlterConfigs => return self.send(version, with_real_settings).await,
            _ => {}
        }
        any_of! {
            FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
            FindCoordinatorRequest JoinGroupRequest HeartbeatRequest LeaveGroupRequest SyncGroupRequest
            DescribeGroupsRequest ListGroupsRequest ApiVersionsRequest CreateTopicsRequest DeleteTopicsRequest
            DeleteRecordsRequest InitProducerIdRequest OffsetForLeaderEpochRequest DescribeAclsRequest
            DescribeConfigsRequest AlterConfigsRequest DescribeLogDirsRequest CreatePartitionsRequest
            DeleteGroupsRequest ElectLeadersRequest AlterPartitionReassignmentsRequest
            ListPartitionReassignmentsRequest OffsetDeleteRequest DescribeQuorumRequest DescribeClusterRequest
            DescribeProducersRequest UnregisterBrokerRequest ConsumerGroupHeartbeatRequest
            ConsumerGroupDescribeRequest ListConfigResourcesRequest DescribeTopicPartitionsRequest
            AddRaftVoterRequest RemoveRaftVoterRequest SaslHandshakeRequest SaslAuthenticateRequest CreateAclsRequest
            DeleteAclsRequest DescribeClientQuotasRequest AlterClientQuotasRequest
            DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest
            AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest TxnOffsetCommitRequest
            DescribeTransactionsRequest ListTransactionsRequest
        }
        panic!("API {key} is advertised, so add its request to the list above");
    }
}

fn with_batches(random: &mut Rng, request: &mut ProduceRequest) {
    if random.bool() {
        let start = if random.bool() { 0 } else { random.i64(0..40) };
        let end = if random.u8(..4) == 0 { edge(random).min(1 << 36) } else { start + random.i64(0..9) };
        let plain = produce_request(random.choice([TOPIC, "g"]).unwrap(), ALL, Bytes::new());
        *request =
            if random.bool() { plain } else { ringwake_wire::restore::mark(plain, &(Offset(start)..Offset(end))) };
    }
    for partition in request.topic_data.iter_mut().flat_map(|topic| &mut topic.partition_data) {
        partition.records = Some(batches::batch(random));
    }
}

fn with_real_settings(random: &mut Rng, request: &mut IncrementalAlterConfigsRequest) {
    use ringwake_controller::settings::{BROKER_SETTINGS, TOPIC_SETTINGS};
    for resource in &mut request.resources {
        let is_topic = random.bool();
        (resource.resource_type, resource.resource_name) = if is_topic { (2, text(TOPIC)) } else { (4, text("")) };
        resource.configs.truncate(1);
        for edit in &mut resource.configs {
            let setting = random.choice(TOPIC_SETTINGS.iter().chain(BROKER_SETTINGS).collect::<Vec<_>>()).unwrap();
            edit.name = text(setting.broker_name.filter(|_| !is_topic).unwrap_or(setting.name));
            edit.value = if random.bool() { Some(text(edge(random).to_string())) } else { edit.value.take() };
            edit.config_operation = random.choice([0, 0, 0, edit.config_operation]).unwrap();
        }
    }
}

#[test]
fn no_request_brings_a_broker_down() {
    each_seed(0..3, |seed, random| {
        sim::run(seed, async move {
            let settings = [
                ("offsets.topic.num.partitions", "2"),
                ("transaction.state.log.num.partitions", "2"),
                ("group.initial.rebalance.delay.ms", "0"),
                ("log.retention.check.interval.ms", "500"),
                ("max.broker.partitions", "100"),
            ];
            let sim = Sim::new(&[BOTH, "broker"], &settings);
            sim.start_all().await;
            sim.create(TOPIC, &[1, 2], &[]).await;
            sim.create("g", &[1, 2], &[("cleanup.policy", "compact"), ("segment.ms", "100")]).await;
            produce(1, ALL, &["a", "b"]).await.unwrap();
            for kind in [0, 1] {
                let search = FindCoordinatorRequest::default().with_coordinator_keys(vec![text("g")]);
                call(1, &search.with_key_type(kind)).await.unwrap();
            }
            let topics = call(1, &MetadataRequest::default().with_topics(None)).await.unwrap().topics;
            let topic = topics
                .iter()
                .find(|topic| topic.name.as_ref().is_some_and(|name| name.as_str() == TOPIC))
                .unwrap()
                .topic_id;
            let apis =
                crate::requests::connect(1).await.call_at(0, &ApiVersionsRequest::default()).await.unwrap().api_keys;
            let mut fuzzer = Fuzzer { random, topic, answered: BTreeSet::new() };
            for round in 0..40 {
                // Topics are deleted last, so that the other requests find them.
                for api in apis.iter().filter(|api| round >= 25 || api.api_key != DeleteTopicsRequest::KEY) {
                    for _ in 0..if api.api_key == ProduceRequest::KEY { 8 } else { 1 } {
                        let version = fuzzer.random.i16(api.min_version..=api.max_version);
                        fuzzer.request(api.api_key, version).await;
                    }
                }
            }
            sleep(ms(20_000)).await;
            assert_eq!(fuzzer.answered, apis.iter().map(|api| api.api_key).collect());
            // What the requests left on disk must be readable too.
            sim.ids().into_iter().for_each(|id| sim.machine(id).kill());
            assert!(sim.nodes.iter().all(|node| node.failure.borrow().is_none()));
            sim.start_all().await;
        });
    });
}
