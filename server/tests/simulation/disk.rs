//! Disks that fail, fill up and flip bits.

use ringwake_runtime::sim::WriteFault;
use ringwake_runtime::sleep;
use ringwake_wire::ErrorCode;

use crate::cluster::{CONTROLLER, Sim, TOPIC, eventually, ms, scenario, scenario_on};
use crate::events;
use crate::requests::{ALL, batch, fetch, produce, produce_to};

async fn fail_a_write(sim: &Sim, fault: WriteFault, bytes: usize) {
    sim.machine(1).fail_next_write(Some(fault));
    assert!(produce(1, 1, &[&"a".repeat(bytes)]).await.is_err());
    sim.await_state(2, &[2, 3]).await;
    assert!(sim.node(1).failure.take().unwrap().contains("the disk failed"));
    assert!(produce(2, ALL, &["b"]).await.is_ok());
}

#[test]
fn rule_21_a_failed_flush_stops_the_broker() {
    // In the journal, and in a segment.
    scenario(&[], async |sim| fail_a_write(sim, WriteFault::Error, 1).await);
    scenario(&[], async |sim| fail_a_write(sim, WriteFault::Error, 100_000).await);
}

#[test]
fn rule_21_a_short_write_stops_the_broker() {
    scenario(&[], async |sim| fail_a_write(sim, WriteFault::Short, 1).await);
    scenario(&[], async |sim| fail_a_write(sim, WriteFault::Short, 100_000).await);
}

#[test]
fn rule_22_a_recreated_topic_does_not_inherit_journalled_records() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["old"; 3]).await, Ok(0));
        sim.client.delete_topic(TOPIC).await.unwrap();
        sim.create(TOPIC, &[1, 2, 3], &[]).await;
        assert_eq!(produce(1, ALL, &["new"]).await, Ok(0));
        sim.nodes.iter().for_each(|node| node.machine.cut_power());
        sim.heal_and_expect(&["new"]).await;
    });
}

#[test]
fn a_topic_deleted_while_a_broker_was_down_leaves_its_disk_too() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.machine(3).kill();
        sim.client.delete_topic(TOPIC).await.unwrap();
        sim.start(3);
        eventually("no file is left", async || {
            sim.brokers().iter().all(|id| sim.files(*id, "/partitions/").is_empty())
        })
        .await;
    });
}

/// Flips a bit in every copy of `value` in the broker's segments.
pub fn damage(sim: &Sim, id: i32, value: &str) {
    sim.machine(id).disk(|disk| {
        let segments =
            disk.files().into_iter().filter(|(path, _)| path.extension().is_some_and(|extension| extension == "log"));
        let find = |(path, bytes): (_, &[u8])| {
            Some((path, bytes.windows(value.len()).position(|window| window == value.as_bytes())?))
        };
        let found: Vec<_> = segments.filter_map(find).collect();
        assert!(!found.is_empty());
        found.iter().for_each(|(path, byte)| disk.flip_bit(path, byte * 8));
    });
}

const VALUES: [&str; 4] = ["first", "second", "third", "fourth"];

/// Returns once the records are on disk alone.
async fn store_values() {
    for value in VALUES {
        produce(1, ALL, &[value]).await.unwrap();
    }
    sleep(ms(15_000)).await;
}

#[test]
fn rule_23_each_replica_repairs_its_own_damage_from_the_others() {
    scenario(&[("log.scrub.interval.ms", "5000")], async |sim| {
        store_values().await;
        for (id, value) in [(1, "first"), (2, "second"), (3, "third"), (2, "first")] {
            damage(sim, id, value);
        }
        sleep(ms(12_000)).await;
        assert!(events::count("repair") >= 3);
        assert_eq!((events::count("truncation"), events::count("isr_shrink")), (0, 0));
        sim.heal_and_expect(&VALUES).await;
    });
}

#[test]
fn rule_23_a_read_that_finds_damage_has_it_repaired() {
    scenario(&[], async |sim| {
        store_values().await;
        damage(sim, 1, "second");
        assert_eq!(fetch(1, 1).await, Err(ErrorCode::KafkaStorageError));
        eventually("it is readable", async || fetch(1, 1).await.is_ok_and(|values| values[0] == "second")).await;
    });
}

#[test]
fn rule_23_with_no_good_copy_only_that_range_is_an_error() {
    scenario_on(&["broker,controller"], &[], async |sim| {
        sim.create(TOPIC, &[1], &[]).await;
        store_values().await;
        sim.machine(1).kill();
        damage(sim, 1, "second");
        sim.start_all().await;
        assert_eq!(fetch(1, 0).await, Ok(vec!["first".into()]));
        eventually("the error is final", async || fetch(1, 1).await == Err(ErrorCode::CorruptMessage)).await;
        assert_eq!(fetch(1, 2).await, Ok(vec!["third".into(), "fourth".into()]));
        assert_eq!(produce(1, ALL, &["fifth"]).await, Ok(4));
    });
}

#[test]
fn rule_23_damage_that_was_never_replicated_does_not_block_the_partition() {
    scenario(&[], async |sim| {
        assert_eq!(produce(1, ALL, &["committed"]).await, Ok(0));
        [2, 3].into_iter().for_each(|id| sim.machine(id).kill());
        sim.await_state(1, &[1]).await;
        for value in VALUES {
            produce(1, 1, &[value]).await.unwrap();
        }
        sleep(ms(15_000)).await;
        damage(sim, 1, "second");
        sim.start_all().await;
        sleep(ms(5000)).await;
        assert_eq!(produce(1, ALL, &["later"]).await, Ok(2));
        sim.heal_and_expect(&["committed", "first", "later"]).await;
    });
}

#[test]
fn rule_23_a_new_replica_gets_past_a_range_that_nobody_can_read() {
    scenario(&[], async |sim| {
        store_values().await;
        [1, 2].into_iter().for_each(|id| damage(sim, id, "second"));
        sim.wipe(3);
        sim.start(3);
        sleep(ms(1000)).await;
        sim.await_state(1, &[1, 2, 3]).await;
        sim.machine(3).cut_power();
        sim.start(3);
        sleep(ms(3000)).await;
        for id in [1, 2] {
            sim.stop(id).await;
        }
        assert_eq!((fetch(3, 0).await, fetch(3, 1).await), (Ok(vec!["first".into()]), Err(ErrorCode::CorruptMessage)));
        assert_eq!(fetch(3, 2).await, Ok(vec!["third".into(), "fourth".into()]));
    });
}

#[test]
fn segments_or_checkpoints_that_vanish_from_each_broker_in_turn_are_replaced() {
    for vanishing in ["0000-0-", "/checkpoint"] {
        scenario(&[], async move |sim| {
            store_values().await;
            for id in [1, 2, 3] {
                sim.stop(id).await;
                sim.files(id, vanishing).iter().for_each(|path| sim.machine(id).disk(|disk| disk.remove(path)));
                sim.start_all().await;
                sleep(ms(1000)).await;
            }
            sim.heal_and_expect(&VALUES).await;
        });
    }
}

#[test]
fn a_broker_does_not_join_a_controller_that_has_gone_back_in_time() {
    scenario(&[], async |sim| {
        let copy = sim.machine(CONTROLLER).disk(|disk| disk.clone());
        sim.create("newer", &[1], &[]).await;
        sim.nodes.iter().for_each(|node| node.machine.cut_power());
        sim.machine(CONTROLLER).disk(|disk| *disk = copy);
        [CONTROLLER, 1].into_iter().for_each(|id| sim.start(id));
        sleep(ms(5000)).await;
        assert!(sim.node(1).failure.take().unwrap().contains("the controller has lost metadata"));
        assert!(!sim.files(1, "/newer-0.").is_empty());
    });
}

pub fn fill_disk(sim: &Sim) {
    sim.machine(1)
        .limit_disk(Some(sim.machine(1).disk(|disk| disk.files().iter().map(|(_, bytes)| bytes.len() as u64).sum())));
}

#[test]
fn rule_24_a_node_restarts_on_a_full_disk() {
    scenario_on(&["broker,controller"], &[], async |sim| {
        sim.create(TOPIC, &[1], &[]).await;
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        sim.machine(1).kill();
        fill_disk(sim);
        sim.start_all().await;
        assert_eq!(fetch(1, 0).await, Ok(vec!["a".into()]));
        sim.client.fork().delete_topic(TOPIC).await.unwrap();
    });
}

#[test]
fn rule_24_a_full_disk_refuses_writes_until_there_is_room() {
    scenario_on(&["broker,controller"], &[], async |sim| {
        let large = "x".repeat(100_000);
        for topic in [TOPIC, "other"] {
            sim.create(topic, &[1], &[]).await;
        }
        for _ in 0..20 {
            produce_to(1, "other", ALL, batch(&[&large], None)).await.unwrap();
        }
        assert_eq!(produce(1, ALL, &["a"]).await, Ok(0));
        fill_disk(sim);
        let _is_told = ringwake_runtime::spawn(async move {
            assert_eq!(produce(1, ALL, &[&large]).await, Err(ErrorCode::KafkaStorageError))
        });
        sleep(ms(20_000)).await;
        assert_eq!(produce(1, ALL, &["refused"]).await, Err(ErrorCode::KafkaStorageError));
        assert_eq!(fetch(1, 0).await, Ok(vec!["a".into()]));
        sim.client.delete_topic("other").await.unwrap();
        eventually("writes resume", async || produce(1, ALL, &["b"]).await == Ok(2)).await;
    });
}

#[test]
fn rule_24_appends_to_a_partition_that_finds_no_room_are_refused() {
    scenario(&[], async |sim| {
        sim.machine(1).stall_disk(ms(1500));
        fill_disk(sim);
        let assignments = vec![vec![ringwake_wire::NodeId(1)]];
        let spec = ringwake_wire::client::TopicSpec { name: "new".into(), assignments, ..Default::default() };
        let client = ringwake_wire::client::Cluster::new(vec![crate::cluster::address(2)]);
        let _creating = ringwake_runtime::spawn(async move { drop(client.create_topic(&spec).await) });
        sleep(ms(300)).await;
        let parked = ringwake_runtime::timeout(ms(10_000), produce_to(1, "new", ALL, batch(&["a"], None)));
        assert_eq!(parked.await, Some(Err(ErrorCode::KafkaStorageError)));
    });
}
