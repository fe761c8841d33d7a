//! Settings that change at run time, and administration.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{CreatePartitionsRequest, ElectLeadersRequest};
use ringwake_runtime::{sleep, wall_clock_ms};
use ringwake_wire::ErrorCode;
use ringwake_wire::batch::Entry;
use ringwake_wire::codec::topic_name;
use ringwake_wire::compression::Codec;

use crate::cluster::{TOPIC, ms, scenario};
use crate::events;
use crate::requests::{
    ALL, Answer, EVERY_BROKER, THE_TOPIC, alter, call, fetch_request, latest, offset_at, outcome, produce,
};

#[test]
fn the_strongest_setting_is_in_force_and_outlives_a_restart() {
    scenario(&[("message.max.bytes", "1000")], async |sim| {
        let fits = async |bytes| {
            let leader = sim.state(1).await.unwrap().0.unwrap();
            produce(leader, ALL, &[&"x".repeat(bytes)]).await != Err(ErrorCode::MessageTooLarge)
        };
        let layers = [
            (EVERY_BROKER, "message.max.bytes", 3000),
            ((4, "1"), "message.max.bytes", 2000),
            (THE_TOPIC, "max.message.bytes", 5_000_000),
        ];
        assert!(!fits(1000).await);
        for (resource, name, limit) in layers {
            sim.alter(resource, name, Some(&limit.to_string())).await;
            assert!(fits(limit - 100).await && !fits(limit).await, "{resource:?}");
        }
        sim.nodes.iter().for_each(|node| node.machine.cut_power());
        sim.start_all().await;
        sim.await_whole_isrs(TOPIC).await;
        assert!(fits(4_000_000).await);
        sim.alter(THE_TOPIC, "max.message.bytes", None).await;
        assert!(fits(1500).await && !fits(3000).await);
    });
}

#[test]
fn a_bad_setting_changes_nothing() {
    scenario(&[], async |_| {
        let cases = [
            (THE_TOPIC, "retention.ms", "soon", ErrorCode::InvalidConfig),
            (THE_TOPIC, "retention.mss", "1", ErrorCode::InvalidConfig),
            ((2, "missing"), "retention.ms", "1", ErrorCode::UnknownTopicOrPartition),
            ((4, "1"), "min.insync.replicas", "1", ErrorCode::InvalidConfig),
            (EVERY_BROKER, "num.partitions", "2", ErrorCode::InvalidRequest),
        ];
        for (resource, name, value, error) in cases {
            assert_eq!(alter(2, resource, name, Some(value)).await, Err(error), "{name}");
        }
    });
}

#[test]
fn a_topic_can_stamp_and_recompress_what_it_is_sent() {
    scenario(&[], async |sim| {
        sim.alter(THE_TOPIC, "message.timestamp.type", Some("LogAppendTime")).await;
        sim.alter(THE_TOPIC, "compression.type", Some("zstd")).await;
        let before = wall_clock_ms();
        assert_eq!(produce(1, ALL, &["a", "b"]).await, Ok(0));
        let records = call(1, &fetch_request(TOPIC, 0)).await.unwrap().responses.remove(0).partitions.remove(0).records;
        let batch = Entry::parse_fetched(records.unwrap()).unwrap().remove(0).batch;
        assert!(
            batch.codec() == Some(Codec::Zstd) && (before..=wall_clock_ms()).contains(&batch.append_time().unwrap())
        );
        assert_eq!(offset_at(1, before).await, Ok(0));
        sim.heal_and_expect(&["a", "b"]).await;
    });
}

#[test]
fn rule_12_lowering_min_isr_commits_again_and_ends_eligibility() {
    for resource in [THE_TOPIC, EVERY_BROKER] {
        scenario(&[], async move |sim| {
            for (id, isr) in [(3, &[1, 2][..]), (2, &[1])] {
                sim.stop(id).await;
                sim.await_state(1, isr).await;
            }
            assert_eq!((produce(1, 1, &["a"]).await, latest(1).await), (Ok(0), Ok(0)));
            assert_eq!(produce(1, ALL, &["refused"]).await, Err(ErrorCode::NotEnoughReplicas));
            sim.alter(resource, "min.insync.replicas", Some("1")).await;
            assert_eq!((latest(1).await, produce(1, ALL, &["b"]).await), (Ok(1), Ok(1)));
            sim.machine(1).kill();
            sim.start(2);
            sleep(ms(5000)).await;
            assert_eq!(sim.state(2).await.unwrap().0, None);
            sim.heal_and_expect(&["a", "b"]).await;
        });
    }
}

#[test]
fn rule_12_raising_min_isr_stops_the_high_watermark() {
    scenario(&[], async |sim| {
        sim.stop(3).await;
        sim.alter(THE_TOPIC, "min.insync.replicas", Some("3")).await;
        assert_eq!(produce(1, ALL, &["refused"]).await, Err(ErrorCode::NotEnoughReplicas));
        assert_eq!(produce(1, 1, &["a"]).await, Ok(0));
        sleep(ms(500)).await;
        assert_eq!(latest(1).await, Ok(0));
        sim.heal_and_expect(&["a"]).await;
    });
}

async fn elect(broker: i32, election_type: i8) -> Answer<()> {
    let partitions = TopicPartitions::default().with_topic(topic_name(TOPIC)).with_partitions(vec![0]);
    let request =
        ElectLeadersRequest::default().with_election_type(election_type).with_topic_partitions(Some(vec![partitions]));
    outcome(call(broker, &request).await?.replica_election_results[0].partition_result[0].error_code, ())
}

#[test]
fn an_operator_can_elect_the_preferred_replica_or_a_stale_one() {
    let (preferred, unclean) = (0, 1);
    scenario(&[], async move |sim| {
        assert_eq!(
            (elect(2, preferred).await, elect(2, unclean).await),
            (Err(ErrorCode::ElectionNotNeeded), Err(ErrorCode::ElectionNotNeeded))
        );
        sim.stop(1).await;
        assert_eq!(elect(2, preferred).await, Err(ErrorCode::PreferredLeaderNotAvailable));
        sim.start(1);
        sim.await_state(2, &[1, 2, 3]).await;
        assert_eq!(elect(2, preferred).await, Ok(()));
        sim.await_state(1, &[1, 2, 3]).await;

        sim.stop(3).await;
        assert_eq!(produce(1, ALL, &["lost"]).await, Ok(0));
        [1, 2].into_iter().for_each(|id| sim.machine(id).kill());
        sim.start(3);
        sleep(ms(5000)).await;
        assert_eq!((sim.state(3).await.unwrap().0, elect(3, unclean).await), (None, Ok(())));
        assert_eq!((produce(3, 1, &["a"]).await, events::count("unclean_election")), (Ok(0), 1));
        sim.heal_and_expect(&["a"]).await;
    });
}

#[test]
fn partitions_added_while_a_broker_is_down_reach_it_later() {
    scenario(&[], async |sim| {
        sim.stop(3).await;
        let topic = CreatePartitionsTopic::default().with_name(topic_name(TOPIC)).with_count(4).with_assignments(None);
        let request = CreatePartitionsRequest::default().with_topics(vec![topic]);
        for expected in [Ok(()), Err(ErrorCode::InvalidPartitions)] {
            assert_eq!(outcome(call(2, &request).await.unwrap().results[0].error_code, ()), expected);
        }
        sim.start_all().await;
        sim.await_whole_isrs(TOPIC).await;
        assert_eq!(sim.files(3, "/checkpoint").len(), 4);
    });
}
