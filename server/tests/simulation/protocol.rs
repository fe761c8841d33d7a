//! What clients see of each API, at every version.

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::future::join;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use ringwake_runtime::net::Socket;
use ringwake_runtime::{now, sleep};
use ringwake_wire::batch::BatchBuilder;
use ringwake_wire::client::{ClientError, Connection, TopicSpec};
use ringwake_wire::codec::{decode_response, text, topic_name};
use ringwake_wire::frame::FrameReader;
use ringwake_wire::{ErrorCode, NodeId};

use crate::cluster::{BOTH, Sim, TOPIC, address, ms, owned, scenario, scenario_on};
use crate::requests::*;

async fn versions<R: Request>(connection: &Connection) -> std::ops::RangeInclusive<i16> {
    let apis = connection.call_at(0, &ApiVersionsRequest::default()).await.unwrap().api_keys;
    let api = apis.iter().find(|api| api.api_key == R::KEY).unwrap();
    api.min_version.max(R::VERSIONS.min)..=api.max_version
}

fn metadata_request(topic: &str) -> MetadataRequest {
    MetadataRequest::default()
        .with_topics(Some(vec![MetadataRequestTopic::default().with_name(Some(topic_name(topic)))]))
}

#[test]
fn records_and_offsets_at_every_version() {
    scenario(&[], async |_| {
        let (broker, mut count) = (connect(1).await, 0);
        let id = broker.call(&metadata_request(TOPIC)).await.unwrap().topics[0].topic_id;
        for version in versions::<ProduceRequest>(&broker).await {
            let mut request = produce_request(TOPIC, ALL, batch(&["a"], None));
            request.topic_data[0].topic_id = id;
            assert_eq!(
                broker.call_at(version, &request).await.unwrap().responses[0].partition_responses[0].base_offset,
                count
            );
            count += 1;
        }
        for version in versions::<FetchRequest>(&broker).await {
            let mut request = fetch_request(TOPIC, 2);
            request.topics[0].topic_id = id;
            let partition = broker.call_at(version, &request).await.unwrap().responses.remove(0).partitions.remove(0);
            assert_eq!((partition.high_watermark, values_in(partition.records).len() as i64), (count, count - 2));
        }
        for version in versions::<ListOffsetsRequest>(&broker).await {
            for (timestamp, offset) in [(-1, count), (-2, 0), (1, 0), (2, -1)] {
                assert_eq!(
                    broker.call_at(version, &list_offsets_request(timestamp)).await.unwrap().topics[0].partitions[0]
                        .offset,
                    offset
                );
            }
        }
        for version in versions::<OffsetForLeaderEpochRequest>(&broker).await {
            let partitions = [0, 1].map(|epoch| OffsetForLeaderPartition::default().with_leader_epoch(epoch));
            let topic =
                OffsetForLeaderTopic::default().with_topic(topic_name(TOPIC)).with_partitions(partitions.into());
            let answer = broker
                .call_at(version, &OffsetForLeaderEpochRequest::default().with_topics(vec![topic]))
                .await
                .unwrap();
            assert_eq!(answer.topics[0].partitions.iter().map(|end| end.end_offset).collect::<Vec<_>>(), [count, -1]);
        }
    });
}

#[test]
fn administration_at_every_version() {
    scenario(&[], async |_| {
        let broker = connect(2).await;
        for version in versions::<MetadataRequest>(&broker).await {
            let answer = broker.call_at(version, &metadata_request(&format!("on-first-use-{version}"))).await.unwrap();
            assert_eq!((answer.brokers.len(), answer.topics[0].partitions[0].isr_nodes.len()), (3, 3));
        }
        for version in versions::<CreateTopicsRequest>(&broker).await {
            let topic = CreatableTopic::default().with_name(topic_name(&format!("v{version}"))).with_num_partitions(2);
            let request = CreateTopicsRequest::default().with_topics(vec![topic.with_replication_factor(-1)]);
            for (validate_only, expected) in
                [(true, Ok(())), (false, Ok(())), (false, Err(ErrorCode::TopicAlreadyExists))]
            {
                let answer = broker.call_at(version, &request.clone().with_validate_only(validate_only)).await.unwrap();
                assert_eq!(outcome(answer.topics[0].error_code, ()), expected);
            }
        }
        for version in versions::<DeleteTopicsRequest>(&broker).await {
            let name = topic_name(&format!("v{}", version + 1));
            let request = match version {
                6.. => {
                    DeleteTopicsRequest::default().with_topics(vec![DeleteTopicState::default().with_name(Some(name))])
                }
                _ => DeleteTopicsRequest::default().with_topic_names(vec![name]),
            };
            for expected in [Ok(()), Err(ErrorCode::UnknownTopicOrPartition)] {
                assert_eq!(
                    outcome(broker.call_at(version, &request).await.unwrap().responses[0].error_code, ()),
                    expected
                );
            }
        }
        for version in versions::<InitProducerIdRequest>(&broker).await {
            let answer =
                broker.call_at(version, &InitProducerIdRequest::default().with_transactional_id(None)).await.unwrap();
            assert!(answer.error_code == 0 && *answer.producer_id >= 0);
        }
        for version in versions::<FindCoordinatorRequest>(&broker).await {
            let keys = Vec::from_iter((version >= 4).then(|| text("group")));
            let answer =
                broker.call_at(version, &FindCoordinatorRequest::default().with_coordinator_keys(keys)).await.unwrap();
            let code = answer.coordinators.first().map_or(answer.error_code, |coordinator| coordinator.error_code);
            assert_eq!(outcome(code, ()), Ok(()));
        }
    });
}

#[test]
fn only_the_leader_serves_clients() {
    scenario(&[], async |_| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        let refusals = [produce(2, ALL, &["b"]).await.err(), fetch(2, 0).await.err(), latest(2).await.err()];
        assert_eq!(refusals, [Some(ErrorCode::NotLeaderOrFollower); 3]);
    });
}

#[test]
fn a_fetch_waits_for_min_bytes_and_always_gives_a_first_batch() {
    scenario(&[], async |_| {
        let waiting = |offset, min_bytes| fetch_request(TOPIC, offset).with_max_wait_ms(3000).with_min_bytes(min_bytes);
        let timed = async |request| (now(), fetch_with(1, &request).await.unwrap().len(), now());
        let write_later = async || {
            sleep(ms(500)).await;
            produce(1, ALL, &["a", "b"]).await.unwrap();
        };
        for (request, records, waited) in [(waiting(0, 1), 2, 500..700), (waiting(2, 5000), 2, 3000..3200)] {
            let ((began, count, ended), ()) = join(timed(request), write_later()).await;
            assert!(
                count == records && waited.contains(&(ended - began).as_millis()),
                "{count} after {:?}",
                ended - began
            );
        }
        // From the middle of a batch that is over the limit.
        assert_eq!(fetch_with(1, &fetch_request(TOPIC, 1).with_max_bytes(1)).await.unwrap(), ["a", "b"]);
        assert_eq!((fetch(1, 4).await, fetch(1, 5).await), (Ok(vec![]), Err(ErrorCode::OffsetOutOfRange)));
    });
}

#[test]
fn a_lookup_by_time_finds_the_record_in_memory_and_on_disk() {
    scenario(&[("log.segment.bytes", "1500000")], async |_| {
        // Rising on the whole, out of order within, and sometimes missing.
        let timestamps: Vec<i64> =
            (0..400).map(|index| if index % 11 == 0 { -1 } else { index * 10 + (index * 37) % 150 }).collect();
        for timestamps in timestamps.chunks(4) {
            let mut batch = BatchBuilder::new(0);
            timestamps.iter().for_each(|timestamp| batch.push(*timestamp, &[&[7; 10_000]]));
            produce_to(1, TOPIC, ALL, batch.finish(None)).await.unwrap();
        }
        let greatest = *timestamps.iter().max().unwrap();
        for pause in [0, 15_000] {
            sleep(ms(pause)).await;
            for (asked, time) in (0..4300).step_by(215).map(|time| (time, time)).chain([(-3, greatest)]) {
                let expected =
                    timestamps.iter().position(|timestamp| *timestamp >= time).map_or(-1, |offset| offset as i64);
                assert_eq!(offset_at(1, asked).await, Ok(expected), "at time {asked}");
            }
        }
    });
}

#[test]
fn bad_batches_get_kafkas_errors_and_are_not_stored() {
    scenario(&[], async |sim| {
        let mut flipped = BytesMut::from(batch(&["abc"], None));
        *flipped.last_mut().unwrap() ^= 1;
        let cases = [
            (TOPIC, ALL, flipped.freeze(), ErrorCode::CorruptMessage),
            (TOPIC, ALL, batch(&[&"x".repeat(1_100_000)], None), ErrorCode::MessageTooLarge),
            (TOPIC, ALL, Bytes::new(), ErrorCode::InvalidRecord),
            (TOPIC, 2, batch(&["a"], None), ErrorCode::InvalidRequiredAcks),
            ("missing", ALL, batch(&["a"], None), ErrorCode::UnknownTopicOrPartition),
        ];
        for (topic, acks, records, expected) in cases {
            assert_eq!(produce_to(1, topic, acks, records).await, Err(expected));
        }
        // With acks=0 the only way to tell the client is to close.
        let broker = connect(1).await;
        broker.send(&produce_request(TOPIC, 0, batch(&["a"], None))).unwrap();
        assert!(broker.call(&metadata_request(TOPIC)).await.is_ok());
        broker.send(&produce_request("missing", 0, batch(&["b"], None))).unwrap();
        assert!(broker.call(&metadata_request(TOPIC)).await.is_err());
        sim.heal_and_expect(&["a"]).await;
    });
}

async fn refusal_of(sim: &Sim, spec: TopicSpec) -> ErrorCode {
    match sim.client.create_topic(&spec).await {
        Err(ClientError::Refused(refusal)) => refusal.kind(),
        other => panic!("{spec:?} gave {other:?}"),
    }
}

#[test]
fn bad_topics_get_kafkas_errors() {
    scenario(&[], async |sim| {
        let good = || TopicSpec { name: "a.b".into(), partitions: 1, replication_factor: 1, ..TopicSpec::default() };
        sim.client.create_topic(&good()).await.unwrap();
        let good = || TopicSpec { name: "c".into(), ..good() };
        for name in ["", ".", "..", "../x", "a b", "é", "a_b", &"x".repeat(250)] {
            assert_eq!(
                refusal_of(sim, TopicSpec { name: name.into(), ..good() }).await,
                ErrorCode::InvalidTopicException
            );
            assert_eq!(
                outcome(call(1, &metadata_request(name)).await.unwrap().topics[0].error_code, ()),
                Err(ErrorCode::InvalidTopicException)
            );
        }
        let cases = [
            (TopicSpec { partitions: 0, ..good() }, ErrorCode::InvalidPartitions),
            (TopicSpec { partitions: i32::MAX, ..good() }, ErrorCode::PolicyViolation),
            (TopicSpec { replication_factor: 4, ..good() }, ErrorCode::InvalidReplicationFactor),
            (
                TopicSpec { assignments: vec![vec![NodeId(1), NodeId(1)]], ..good() },
                ErrorCode::InvalidReplicaAssignment,
            ),
            (TopicSpec { assignments: vec![vec![NodeId(4)]], ..good() }, ErrorCode::InvalidReplicaAssignment),
            (TopicSpec { settings: owned(&[("cleanup.policy", "shred")]), ..good() }, ErrorCode::InvalidConfig),
            (TopicSpec { settings: owned(&[("min.insync.replicas", "0")]), ..good() }, ErrorCode::InvalidConfig),
        ];
        for (spec, expected) in cases {
            assert_eq!(refusal_of(sim, spec).await, expected);
        }
        sim.create(&"x".repeat(249), &[1], &[]).await;
    });
}

#[test]
fn the_default_replication_factor_does_not_fall_when_a_broker_is_down() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        sim.stop(3).await;
        let partition = call(1, &metadata_request("new")).await.unwrap().topics.remove(0).partitions.remove(0);
        assert_eq!((partition.replica_nodes.len(), partition.isr_nodes.len()), (3, 2));
    });
}

/// A request with a null client id.
pub fn raw_request(key: i16, version: i16, body: &[u8]) -> Bytes {
    let mut frame = BytesMut::new();
    frame.put_i32(10 + body.len() as i32);
    [key, version, 0, 0, -1].into_iter().for_each(|field| frame.put_i16(field));
    frame.put_slice(body);
    frame.freeze()
}

/// The first answer to some bytes, or `None` if the connection closes.
async fn send_raw(bytes: Bytes) -> Option<Bytes> {
    let socket = Socket::connect(&address(1)).await.unwrap();
    socket.send(vec![bytes]).await.ok()?;
    FrameReader::unbudgeted(1 << 20).next(&socket).await.ok().map(|frame| frame.bytes)
}

#[test]
fn malformed_requests_close_only_their_own_connection() {
    scenario(&[], async |sim| {
        let bystander = connect(1).await;
        let too_many_topics = [&1_500_000i32.to_be_bytes()[..], &[0; 3_000_000]].concat();
        let cases = [
            Bytes::from_static(b"GET / HTTP/1.1\r\n\r\n"),
            Bytes::from_static(&[255; 4]),
            Bytes::from_static(&[0; 4]),
            Bytes::from_static(&[0, 0, 0, 2, 0, 3]),
            raw_request(9999, 0, &[]),
            raw_request(0, 2, &[]),
            raw_request(3, 1, &i32::MAX.to_be_bytes()),
            raw_request(3, 1, &too_many_topics),
        ];
        for bytes in cases {
            assert_eq!(send_raw(bytes).await, None);
        }
        let mut random = fastrand::Rng::with_seed(ringwake_runtime::random());
        let apis = bystander.call_at(0, &ApiVersionsRequest::default()).await.unwrap().api_keys;
        for _ in 0..2000 {
            let body: Vec<_> =
                (0..random.usize(..60)).map(|_| random.choice([0, 0, 0, 1, 1, 2, 255, b'a']).unwrap()).collect();
            let api = random.choice(&apis).unwrap();
            let request = raw_request(api.api_key, random.i16(api.min_version..=api.max_version + 1), &body);
            ringwake_runtime::timeout(ms(50), send_raw(request)).await;
        }
        let too_new =
            decode_response::<ApiVersionsRequest>(send_raw(raw_request(18, 99, &[0])).await.unwrap(), 0, 0).unwrap();
        assert_eq!((too_new.error_code, too_new.api_keys[0].min_version), (ErrorCode::UnsupportedVersion.code(), 0));
        assert!(bystander.call(&produce_request(TOPIC, ALL, batch(&["a"], None))).await.is_ok());
        sim.heal_and_expect(&["a"]).await;
    });
}
