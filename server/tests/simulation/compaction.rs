//! Compaction.

use ringwake_runtime::sleep;
use ringwake_wire::ErrorCode;
use ringwake_wire::batch::Entry;

use crate::cluster::{Settings, TOPIC, ms, scenario};
use crate::disk::damage;
use crate::events;
use crate::requests::{
    ALL, THE_TOPIC, call, delete_records, fetch, fetch_request, keyed, latest, produce, produce_to, put, values_in,
};

pub const COMPACTING: Settings<'_> = &[
    ("log.cleanup.policy", "compact"),
    ("log.cleaner.backoff.ms", "300"),
    ("log.cleaner.min.cleanable.ratio", "0"),
    ("log.cleaner.delete.retention.ms", "5000"),
    ("log.roll.ms", "300"),
    ("log.scrub.interval.ms", "5000"),
];

async fn read_all(broker: i32) -> Vec<String> {
    let (mut offset, mut values) = (0, vec![]);
    while offset < latest(broker).await.unwrap() {
        let answer =
            call(broker, &fetch_request(TOPIC, offset)).await.unwrap().responses.remove(0).partitions.remove(0);
        offset = Entry::parse_fetched(answer.records.clone().unwrap()).unwrap().last().unwrap().end().0;
        values.extend(values_in(answer.records));
    }
    values
}

#[test]
fn each_key_keeps_its_last_value_and_a_tombstone_stays_for_its_time() {
    scenario(COMPACTING, async |sim| {
        for items in [&["a=1", "b=1", "c=1"][..], &["a=2"], &["b", "a=3"]] {
            put(1, items).await.unwrap();
        }
        assert_eq!(produce(1, ALL, &["keyless"]).await, Err(ErrorCode::InvalidRecord));
        sleep(ms(3000)).await;
        assert_eq!(read_all(1).await, ["c=1", "-", "a=3"]);
        assert_eq!(fetch(1, 3).await.unwrap(), ["-", "a=3"]);
        sleep(ms(5000)).await;
        assert_eq!((latest(1).await, delete_records(1, 1).await), (Ok(6), Err(ErrorCode::PolicyViolation)));
        sim.heal_and_expect(&["c=1", "a=3"]).await;
    });
}

#[test]
fn nothing_younger_than_the_least_lag_is_removed() {
    scenario(COMPACTING, async |sim| {
        sim.alter(THE_TOPIC, "min.compaction.lag.ms", Some("10000")).await;
        put(1, &["a=1", "a=2"]).await.unwrap();
        sleep(ms(9000)).await;
        assert_eq!(read_all(1).await, ["a=1", "a=2"]);
        sleep(ms(3000)).await;
        assert_eq!(read_all(1).await, ["a=2"]);
    });
}

#[test]
fn more_keys_than_fit_in_memory_take_more_passes() {
    scenario(&[("log.cleaner.dedupe.buffer.size", "4096")], async |sim| {
        let items = |value| Vec::from_iter((0..300).map(|key| format!("{key}={value}")));
        let (old, new) = (items("old"), items("new"));
        let [old, new] = [&old, &new].map(|items| Vec::from_iter(items.iter().map(String::as_str)));
        assert_eq!((put(1, &old).await, put(1, &new).await), (Ok(0), Ok(300)));
        sim.alter(THE_TOPIC, "segment.ms", Some("100")).await;
        sim.alter(THE_TOPIC, "cleanup.policy", Some("compact")).await;
        sleep(ms(30_000)).await;
        sim.heal_and_expect(&new).await;
    });
}

#[test]
fn rule_29_an_uncommitted_record_supersedes_nothing() {
    scenario(COMPACTING, async |sim| {
        assert_eq!(put(1, &["a=committed"]).await, Ok(0));
        sim.isolate(1);
        assert_eq!(produce_to(1, TOPIC, 1, keyed(&["a=uncommitted"], None)).await, Ok(1));
        sim.await_state(2, &[2, 3]).await;
        assert_eq!(put(2, &["b=1"]).await, Ok(1));
        sleep(ms(5000)).await;
        sim.heal_and_expect(&["a=committed", "b=1"]).await;
    });
}

#[test]
fn rule_29_a_tombstone_waits_for_a_replica_that_is_away() {
    scenario(COMPACTING, async |sim| {
        assert_eq!(put(1, &["a=1", "b=1"]).await, Ok(0));
        sleep(ms(2000)).await;
        sim.stop(3).await;
        assert_eq!(put(1, &["a"]).await, Ok(2));
        sleep(ms(20_000)).await;
        assert_eq!(read_all(1).await, ["b=1", "-"]);
        sim.start(3);
        sleep(ms(10_000)).await;
        sim.heal_and_expect(&["b=1"]).await;
    });
}

#[test]
fn rule_29_an_old_copy_of_a_replica_does_not_bring_a_deleted_key_back() {
    scenario(COMPACTING, async |sim| {
        assert_eq!(put(1, &["a=1", "b=1"]).await, Ok(0));
        sleep(ms(2000)).await;
        let copy = sim.machine(3).disk(|disk| disk.clone());
        assert_eq!(put(1, &["a"]).await, Ok(2));
        sleep(ms(10_000)).await;
        sim.machine(3).cut_power();
        sim.machine(3).disk(|disk| *disk = copy);
        sim.start(3);
        sleep(ms(3000)).await;
        sim.heal_and_expect(&["b=1"]).await;
    });
}

#[test]
fn rule_28_a_replica_built_from_a_compacted_log_knows_the_producers() {
    scenario(COMPACTING, async |sim| {
        let producer = sim.client.init_producer().await.unwrap();
        let send =
            async |broker, number| produce_to(broker, TOPIC, ALL, keyed(&["a=1"], Some(producer.after(number)))).await;
        assert_eq!((send(1, 0).await, put(1, &["a=2"]).await), (Ok(0), Ok(1)));
        sleep(ms(3000)).await;
        sim.wipe(2);
        sim.start(2);
        sleep(ms(3000)).await;
        sim.stop(1).await;
        sim.await_state(2, &[2, 3]).await;
        assert_eq!(send(2, 0).await, Ok(0));
        sim.heal_and_expect(&["a=2"]).await;
    });
}

#[test]
fn rule_23_a_compacted_range_is_repaired_from_a_peer() {
    scenario(COMPACTING, async |sim| {
        for item in ["a=1", "b=precious", "a=2", "c=1"] {
            put(1, &[item]).await.unwrap();
        }
        sleep(ms(15_000)).await;
        damage(sim, 1, "precious");
        sleep(ms(12_000)).await;
        assert!(events::count("repair") > 0);
        sim.heal_and_expect(&["b=precious", "a=2", "c=1"]).await;
    });
}
