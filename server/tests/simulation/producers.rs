//! Idempotent producers.

use std::collections::BTreeSet;

use ringwake_runtime::{sleep, timeout};
use ringwake_wire::ErrorCode;
use ringwake_wire::batch::Sequence;
use ringwake_wire::client::Cluster;

use crate::cluster::{PATIENCE, TOPIC, address, ms, scenario};
use crate::requests::{ALL, Answer, batch, produce, produce_to};

async fn send(broker: i32, acks: i16, producer: Sequence, number: i32) -> Answer<i64> {
    produce_to(broker, TOPIC, acks, batch(&[&number.to_string()], Some(producer.after(number)))).await
}

#[test]
fn rule_26_every_replica_knows_the_last_five_batches() {
    scenario(&[], async |sim| {
        let producer = sim.client.init_producer().await.unwrap();
        for number in 0..6 {
            assert_eq!(send(1, ALL, producer, number).await, Ok(number.into()));
        }
        sim.machine(1).kill();
        sim.await_state(2, &[2, 3]).await;
        for number in 1..6 {
            assert_eq!(send(2, ALL, producer, number).await, Ok(number.into()));
        }
        for out_of_order in [0, 7] {
            assert_eq!(send(2, ALL, producer, out_of_order).await, Err(ErrorCode::OutOfOrderSequenceNumber));
        }
        let bumped = Sequence { producer_epoch: 1, ..producer };
        assert_eq!(
            (send(2, ALL, bumped, 0).await, send(2, ALL, producer, 6).await),
            (Ok(6), Err(ErrorCode::InvalidProducerEpoch))
        );
        sim.heal_and_expect(&["0", "1", "2", "3", "4", "5", "0"]).await;
    });
}

#[test]
fn rule_26_a_retry_is_answered_only_once_its_offset_is_committed() {
    scenario(&[], async |sim| {
        let producer = sim.client.init_producer().await.unwrap();
        sim.cut(1, &[3]);
        for acks in [ALL, ALL, 1] {
            assert_eq!(timeout(ms(500), send(1, acks, producer, 0)).await, None);
        }
        sim.mend();
        assert_eq!(send(1, ALL, producer, 0).await, Ok(0));
        sim.heal_and_expect(&["0"]).await;
    });
}

#[test]
fn rule_27_truncation_removes_the_producer_state_that_it_covers() {
    scenario(&[], async |sim| {
        let producer = sim.client.init_producer().await.unwrap();
        sim.isolate(1);
        assert_eq!(timeout(ms(500), send(1, ALL, producer, 0)).await, None);
        sim.await_state(2, &[2, 3]).await;
        assert_eq!(produce(2, ALL, &["other"]).await, Ok(0));
        sim.mend();
        sim.await_state(2, &[1, 2, 3]).await;
        sim.stop(2).await;
        sim.await_state(1, &[1, 3]).await;
        assert_eq!(send(1, ALL, producer, 1).await, Err(ErrorCode::OutOfOrderSequenceNumber));
        assert_eq!(send(1, ALL, producer, 0).await, Ok(1));
        sim.heal_and_expect(&["other", "0"]).await;
    });
}

#[test]
fn rule_28_producer_state_outlives_restarts_and_expires_by_the_clock() {
    scenario(&[("producer.id.expiration.ms", "40000")], async |sim| {
        let mut ids = BTreeSet::new();
        let mut new_producer = async |broker| {
            let client = Cluster::new(vec![address(broker)]);
            let producer = Cluster::retry(PATIENCE, async || client.init_producer().await).await.unwrap();
            assert!(ids.insert(producer.producer), "{producer:?} was given out twice");
            producer
        };
        let producer = new_producer(1).await;
        assert_eq!(send(1, ALL, producer, 0).await, Ok(0));
        // By now it is in a checkpoint, and recovery does not read the batch.
        sleep(ms(15_000)).await;
        sim.nodes.iter().for_each(|node| node.machine.cut_power());
        sim.start_all().await;
        sim.await_whole_isrs(TOPIC).await;
        for broker in [1, 1, 1, 2, 3] {
            new_producer(broker).await;
        }
        let leader = sim.state(1).await.unwrap().0.unwrap();
        assert_eq!((send(leader, ALL, producer, 0).await, send(leader, ALL, producer, 9).await.ok()), (Ok(0), None));
        sleep(ms(90_000)).await;
        assert_eq!(send(leader, ALL, producer, 9).await, Ok(1));
    });
}

#[test]
fn a_producer_goes_on_after_its_topic_is_recreated() {
    scenario(&[], async |sim| {
        let producer = sim.client.init_producer().await.unwrap();
        assert_eq!(send(1, ALL, producer, 0).await, Ok(0));
        sim.client.delete_topic(TOPIC).await.unwrap();
        sim.create(TOPIC, &[1, 2, 3], &[]).await;
        assert_eq!(send(1, ALL, producer, 1).await, Ok(0));
    });
}
