//! Fetch sessions, and reading from followers.

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use ringwake_runtime::{sleep, timeout};
use ringwake_wire::ErrorCode;
use ringwake_wire::client::Connection;
use ringwake_wire::codec::{text, topic_name};

use crate::cluster::{TOPIC, ms, scenario};
use crate::requests::{
    ALL, Answer, batch, call, connect, delete_records, fetch_request, fetch_with, outcome, produce, produce_to,
    values_in,
};

pub const RACK_AWARE: (&str, &str) =
    ("replica.selector.class", "org.apache.kafka.common.replica.RackAwareReplicaSelector");
pub const RACKS: (&str, &str) = ("broker.rack", "a|b|c");

/// The values, and the replica that the client is sent to.
async fn fetch_in(rack: &str, broker: i32, offset: i64) -> Answer<(Vec<String>, i32)> {
    let request = fetch_request(TOPIC, offset).with_rack_id(text(rack));
    let partition = call(broker, &request).await?.responses.remove(0).partitions.remove(0);
    outcome(partition.error_code, (values_in(partition.records), *partition.preferred_read_replica))
}

fn served(values: &[&str]) -> Answer<(Vec<String>, i32)> {
    Ok((values.iter().map(ToString::to_string).collect(), -1))
}

#[test]
fn a_consumer_is_sent_to_the_follower_in_its_rack_while_that_is_in_sync() {
    scenario(&[RACK_AWARE, RACKS], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sleep(ms(20)).await;
        assert_eq!((fetch_in("c", 1, 0).await, fetch_in("c", 3, 0).await), (Ok((vec![], 3)), served(&["a"])));
        for rack in ["a", "elsewhere", ""] {
            assert_eq!(fetch_in(rack, 1, 0).await, served(&["a"]));
        }
        sim.isolate(3);
        sim.await_state(1, &[1, 2]).await;
        sleep(ms(1000)).await;
        assert_eq!(
            (fetch_in("c", 1, 0).await, fetch_in("c", 3, 0).await),
            (served(&["a"]), Err(ErrorCode::NotLeaderOrFollower))
        );
    });
    scenario(&[RACKS], async |_| {
        assert_eq!(
            (fetch_in("c", 1, 0).await, fetch_in("c", 3, 0).await),
            (served(&[]), Err(ErrorCode::NotLeaderOrFollower))
        );
    });
}

#[test]
fn rule_30_a_follower_serves_only_what_it_knows_to_be_committed() {
    scenario(&[RACK_AWARE, RACKS], async |sim| {
        sim.machine(2).stall_disk(ms(1000));
        assert_eq!(produce(1, 1, &["a"]).await, Ok(0));
        let waiting = fetch_request(TOPIC, 0).with_rack_id(text("c")).with_max_wait_ms(5000).with_min_bytes(1);
        sleep(ms(200)).await;
        assert_eq!(fetch_in("c", 3, 0).await, served(&[]));
        assert_eq!(timeout(ms(1000), fetch_with(3, &waiting)).await, Some(Ok(vec!["a".into()])));
    });
}

#[test]
fn rule_30_an_offset_that_a_follower_has_not_reached_is_never_out_of_range() {
    scenario(&[RACK_AWARE, RACKS], async |sim| {
        assert_eq!(produce(1, ALL, &["a", "b"]).await, Ok(0));
        assert_eq!(
            (fetch_in("c", 3, 5).await, fetch_in("a", 1, 5).await),
            (Err(ErrorCode::OffsetNotAvailable), Err(ErrorCode::OffsetOutOfRange))
        );
        assert_eq!(delete_records(1, 1).await, Ok(1));
        assert_eq!(fetch_in("c", 3, 0).await, Err(ErrorCode::NotLeaderOrFollower));
        sim.heal_and_expect(&["a", "b"]).await;
    });
}

/// The topics that an answer mentions, each with its number of records.
async fn in_session(
    broker: &Connection,
    request: FetchRequest,
    (id, epoch): (i32, i32),
) -> Answer<(i32, Vec<(String, usize)>)> {
    let answer = broker.call(&request.with_session_id(id).with_session_epoch(epoch)).await.unwrap();
    let topics = answer.responses.into_iter();
    let counts = topics.map(|mut topic| (topic.topic.to_string(), values_in(topic.partitions.remove(0).records).len()));
    outcome(answer.error_code, (answer.session_id, counts.collect()))
}

#[test]
fn a_session_tells_only_what_has_changed_and_lets_partitions_take_turns() {
    scenario(&[], async |sim| {
        sim.create("u", &[1], &[]).await;
        let (broker, mut both) = (connect(1).await, fetch_request(TOPIC, 0));
        both.topics.extend(fetch_request("u", 0).topics);
        let (id, opened) = in_session(&broker, both, (0, 0)).await.unwrap();
        assert_eq!(opened, [("t".into(), 0), ("u".into(), 0)]);
        let next = async |request, epoch| in_session(&broker, request, (id, epoch)).await.map(|(_, topics)| topics);
        assert_eq!(next(FetchRequest::default(), 1).await, Ok(vec![]));

        for topic in [TOPIC, TOPIC, "u"] {
            produce_to(1, topic, ALL, batch(&["a"], None)).await.unwrap();
        }
        assert_eq!(
            next(FetchRequest::default().with_max_bytes(1), 2).await,
            Ok(vec![("t".into(), 1), ("u".into(), 0)])
        );
        assert_eq!(next(fetch_request(TOPIC, 1).with_max_bytes(1), 3).await, Ok(vec![("u".into(), 1)]));
        let forgotten = ForgottenTopic::default().with_topic(topic_name("u")).with_partitions(vec![0]);
        assert_eq!(
            next(FetchRequest::default().with_forgotten_topics_data(vec![forgotten]), 4).await,
            Ok(vec![("t".into(), 1)])
        );

        assert_eq!(next(FetchRequest::default(), 9).await, Err(ErrorCode::InvalidFetchSessionEpoch));
        assert_eq!(
            in_session(&broker, FetchRequest::default(), (id ^ 1, 5)).await,
            Err(ErrorCode::FetchSessionIdNotFound)
        );
    });
}
