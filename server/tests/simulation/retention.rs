//! Retention and the deletion of records.

use std::path::Path;

use kafka_protocol::messages::OffsetForLeaderEpochRequest;
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderTopic;
use ringwake_runtime::sleep;
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::topic_name;

use crate::cluster::{BOTH, CONTROLLER, Settings, Sim, TOPIC, eventually, ms, scenario, scenario_on};
use crate::disk::fill_disk;
use crate::events;
use crate::requests::{
    ALL, THE_TOPIC, batch, call, delete_records, earliest, fetch, offset_at, produce, produce_to, put,
};

/// The records of `produce` date from 1970, and those of `put` from now.
const EAGER: Settings<'_> = &[("log.retention.check.interval.ms", "500"), ("log.roll.ms", "500")];

fn segment_bytes(sim: &Sim, id: i32) -> usize {
    let is_segment = |path: &Path| path.extension().is_some_and(|extension| extension == "log");
    sim.machine(id)
        .disk(|disk| disk.files().iter().filter(|(path, _)| is_segment(path)).map(|(_, bytes)| bytes.len()).sum())
}

#[test]
fn records_expire_by_their_timestamps_on_every_replica() {
    scenario(EAGER, async |sim| {
        sim.alter(THE_TOPIC, "retention.ms", Some("10000")).await;
        assert_eq!(put(1, &["a=1"]).await, Ok(0));
        sleep(ms(6000)).await;
        assert_eq!((put(1, &["b=1"]).await, earliest(1).await), (Ok(1), Ok(0)));
        sleep(ms(6000)).await;
        assert_eq!((earliest(1).await, fetch(1, 0).await), (Ok(1), Err(ErrorCode::OffsetOutOfRange)));
        sim.heal_and_expect(&["b=1"]).await;
    });
}

#[test]
fn retention_by_size_keeps_that_much_and_frees_the_rest() {
    scenario(
        &[("log.retention.check.interval.ms", "500"), ("log.retention.ms", "-1"), ("log.retention.bytes", "1000000")],
        async |sim| {
            let large = "x".repeat(100_000);
            for _ in 0..40 {
                produce(1, ALL, &[&large]).await.unwrap();
            }
            sleep(ms(15_000)).await;
            assert!((27..=30).contains(&earliest(1).await.unwrap()));
            for id in sim.brokers() {
                assert!((1_000_000..1_700_000).contains(&segment_bytes(sim, id)), "{}", segment_bytes(sim, id));
            }
        },
    );
}

#[test]
fn deleted_records_stay_deleted_whoever_leads() {
    scenario(&[], async |sim| {
        assert_eq!((produce(1, ALL, &["a", "b"]).await, produce(1, ALL, &["c", "d"]).await), (Ok(0), Ok(2)));
        assert_eq!((delete_records(1, 5).await, delete_records(1, 3).await), (Err(ErrorCode::OffsetOutOfRange), Ok(3)));
        sim.nodes.iter().for_each(|node| node.machine.cut_power());
        [CONTROLLER, 2, 3].into_iter().for_each(|id| sim.start(id));
        sim.await_state(2, &[2, 3]).await;
        assert_eq!((earliest(2).await, fetch(2, 2).await), (Ok(3), Err(ErrorCode::OffsetOutOfRange)));
        assert_eq!((offset_at(2, 0).await, delete_records(2, 1).await), (Ok(3), Ok(3)));
        assert_eq!((delete_records(2, -1).await, produce(2, ALL, &["e"]).await), (Ok(4), Ok(4)));
        sim.heal_and_expect(&["e"]).await;
    });
}

#[test]
fn a_deletion_is_not_answered_before_every_replica_in_sync_has_stored_it() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a", "b"]).await, Ok(0));
        sim.machine(3).stall_disk(ms(2000));
        assert_eq!(delete_records(1, 1).await, Err(ErrorCode::RequestTimedOut));
    });
}

#[test]
fn rule_29_nothing_uncommitted_expires() {
    scenario(EAGER, async |sim| {
        assert_eq!(produce(1, ALL, &["committed"]).await, Ok(0));
        sleep(ms(2000)).await;
        [2, 3].into_iter().for_each(|id| sim.machine(id).kill());
        sim.await_state(1, &[1]).await;
        assert_eq!(produce(1, 1, &["uncommitted"]).await, Ok(1));
        sleep(ms(5000)).await;
        assert_eq!((earliest(1).await, delete_records(1, 2).await), (Ok(1), Err(ErrorCode::OffsetOutOfRange)));
        sim.alter(THE_TOPIC, "retention.ms", Some("-1")).await;
        sim.heal_and_expect(&["uncommitted"]).await;
    });
}

#[test]
fn rule_29_a_follower_behind_the_start_begins_afresh_with_the_history_that_goes_with_it() {
    scenario(EAGER, async |sim| {
        let producer = sim.client.init_producer().await.unwrap();
        let send =
            async |broker, number| produce_to(broker, TOPIC, ALL, batch(&["old"], Some(producer.after(number)))).await;
        assert_eq!(put(1, &["a=1"]).await, Ok(0));
        sim.stop(3).await;
        assert_eq!(send(1, 0).await, Ok(1));
        sim.stop(1).await;
        sim.start(1);
        sim.await_state(2, &[1, 2]).await;
        assert_eq!((send(2, 1).await, delete_records(2, -1).await), (Ok(2), Ok(3)));
        assert_eq!(put(2, &["b=1"]).await, Ok(3));
        sim.start(3);
        sim.await_state(2, &[1, 2, 3]).await;
        assert_eq!(events::count("fresh_start"), 1);

        sim.machine(3).cut_power();
        sim.start(3);
        sleep(ms(3000)).await;
        for id in [1, 2] {
            sim.stop(id).await;
        }
        sim.start(1);
        sim.await_state(3, &[1, 3]).await;
        assert_eq!((earliest(3).await, send(3, 1).await), (Ok(3), Ok(2)));
        assert_eq!(send(3, 3).await, Err(ErrorCode::OutOfOrderSequenceNumber));
        let asked =
            OffsetForLeaderTopic::default().with_topic(topic_name(TOPIC)).with_partitions(vec![Default::default()]);
        let first_epoch = call(3, &OffsetForLeaderEpochRequest::default().with_topics(vec![asked])).await.unwrap();
        assert_eq!(first_epoch.topics[0].partitions[0].end_offset, 2);
        sim.heal_and_expect(&["b=1"]).await;
    });
}

#[test]
fn rule_28_producer_state_outlives_retention() {
    scenario_on(&[BOTH], EAGER, async |sim| {
        sim.create(TOPIC, &[1], &[]).await;
        let producer = sim.client.init_producer().await.unwrap();
        let send = async |number| produce_to(1, TOPIC, ALL, batch(&["a"], Some(producer.after(number)))).await;
        assert_eq!(send(0).await, Ok(0));
        eventually("every segment is gone", async || earliest(1).await == Ok(1) && segment_bytes(sim, 1) == 0).await;
        sim.machine(1).cut_power();
        sim.start_all().await;
        assert_eq!((send(0).await, send(2).await), (Ok(0), Err(ErrorCode::OutOfOrderSequenceNumber)));
        assert_eq!(send(1).await, Ok(1));
    });
}

#[test]
fn rule_24_retention_frees_a_full_disk_and_writes_resume() {
    for is_cut in [false, true] {
        scenario_on(
            &["broker", "controller"],
            &[("log.retention.check.interval.ms", "500"), ("log.retention.ms", "-1")],
            async move |sim| {
                sim.create(TOPIC, &[1], &[]).await;
                let large = "x".repeat(100_000);
                for _ in 0..20 {
                    produce(1, ALL, &[&large]).await.unwrap();
                }
                fill_disk(sim);
                eventually("writes are refused", async || {
                    produce(1, ALL, &[&large]).await == Err(ErrorCode::KafkaStorageError)
                })
                .await;
                sim.alter(THE_TOPIC, "retention.bytes", Some("500000")).await;
                eventually("space is freed", async || segment_bytes(sim, 1) < 1_500_000).await;
                if is_cut {
                    sim.machine(1).cut_power();
                    sim.start_all().await;
                }
                eventually("writes resume", async || produce(1, ALL, &["b"]).await.is_ok()).await;
                let start = earliest(1).await.unwrap();
                assert!(start > 0 && fetch(1, start).await.is_ok());
            },
        );
    }
}
