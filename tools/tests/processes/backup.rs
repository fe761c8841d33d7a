//! Backing a cluster up, and restoring it into another.

use std::fs;
use std::path::PathBuf;

use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use ringwake::local_cluster::LocalCluster;
use ringwake_wire::client::Cluster;
use ringwake_wire::codec::topic_name;
use rustix::process::Signal;
use serde_json::json;

use crate::running::{Operator, wait_until};
use crate::{scratch, three_brokers};

fn delete_records(cluster: &LocalCluster, topic: &'static str, below: i64) {
    let client = Cluster::new(cluster.addresses());
    let deleting = async move {
        let leader = client.describe(topic).await.unwrap()[0].leader.unwrap();
        let topic = DeleteRecordsTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![DeleteRecordsPartition::default().with_offset(below)]);
        let answer = client
            .connection(leader)
            .await
            .unwrap()
            .call(&DeleteRecordsRequest::default().with_topics(vec![topic]))
            .await;
        answer.unwrap().topics[0].partitions[0].low_watermark
    };
    assert_eq!(ringwake_runtime::run(deleting).unwrap(), below);
}

fn lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| format!("{}:{number:0100}\n", number % 7)).collect()
}

fn record_files(operator: &Operator<'_>) -> Vec<PathBuf> {
    fs::read_dir(operator.directory.join("copy/records"))
        .map_or(vec![], |files| files.map(|file| file.unwrap().path()).collect())
}

/// Every record with its offset and time, each topic's bounds and settings, and the group's offsets.
fn contents(operator: &Operator<'_>) -> Vec<String> {
    let mut found = vec![operator.json("group describe g")["offsets"].to_string()];
    for topic in ["plain", "trimmed", "emptied", "compacted", "unused"] {
        found.extend(operator.run(&format!("consume {topic} --json")).lines().map(|line| format!("{topic} {line}")));
        found.extend(["start", "end"].map(|bound| format!("{topic} {}", operator.column(topic, bound))));
        found.push(operator.json(&format!("config get --topic {topic}")).to_string());
    }
    found.sort();
    found
}

#[test]
fn a_restore_has_the_same_records_offsets_times_settings_and_groups() {
    let (directory, other) = (scratch(), scratch());
    let cluster = three_brokers(&directory);
    let old = Operator::new(directory.path(), &cluster);
    old.run("topic create plain -p 3 --config message.timestamp.type=LogAppendTime");
    old.run("topic create compacted --config cleanup.policy=compact --config segment.ms=1");
    for topic in ["trimmed", "emptied", "unused"] {
        old.run(&format!("topic create {topic}"));
    }
    for topic in ["plain --compression zstd", "trimmed", "emptied", "compacted"] {
        old.produce(&format!("{topic} -k :"), &lines(0..5000));
    }
    wait_until("it is compacted", || old.run("consume compacted").lines().count() == 7);
    let first = old.json("backup copy");

    old.produce("plain -k :", &lines(5000..5010));
    old.run("consume plain -g g -n 1234");
    delete_records(&cluster, "trimmed", 2345);
    delete_records(&cluster, "emptied", 5000);
    let second = old.json("backup copy");
    assert!(
        second["copied_bytes"].as_u64() < Some(2000) && second["bytes"].as_u64() < first["bytes"].as_u64(),
        "{first} {second}"
    );
    assert_eq!(old.json("backup copy --verify")["groups"], 1);
    old.refused("restore copy", 1, "has a topic compacted already");

    let new_cluster = three_brokers(&other);
    let new = Operator::new(directory.path(), &new_cluster);
    new.run("restore copy");
    assert!(contents(&new) == contents(&old));
    new.produce("emptied", "next");
    assert_eq!(new.json("consume emptied")["offset"], 5000);
    new.refused("backup copy", 1, "a backup of another cluster");
    old.run("topic delete plain --yes");
    old.refused("backup copy", 1, "drops the backup's copy of plain");
}

#[test]
fn an_interrupted_or_damaged_backup_never_passes_for_a_whole_one() {
    let directory = scratch();
    let mut cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 3 -r 1");
    operator.produce("t -k :", &lines(0..1000));
    operator.refused("backup 1", 1, "is no backup");
    // The manifest cannot be written, after all the records have been.
    let (obstacle, manifest) =
        (directory.path().join("copy/manifest.new"), directory.path().join("copy/manifest.json"));
    fs::create_dir_all(&obstacle).unwrap();
    operator.refused("backup copy", 1, "directory");
    assert!(!record_files(&operator).is_empty());
    for command in ["backup copy --verify", "restore copy"] {
        operator.refused(command, 3, "no backup to it has ever finished");
    }
    fs::remove_dir(&obstacle).unwrap();
    operator.run("backup copy");

    operator.produce("t -k :", &lines(0..1000));
    cluster.end(&[3], Signal::TERM);
    operator.refused("backup copy --timeout 300ms", 1, "cannot read t");
    assert_eq!(operator.json("backup copy --verify")["records"], json!(1000));
    cluster.start(&[3]).unwrap();

    let file = record_files(&operator).remove(0);
    let (whole, listed) = (fs::read(&file).unwrap(), fs::read_to_string(&manifest).unwrap());
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    for damaged in [flipped(7), flipped(whole.len() / 2), whole[..whole.len() - 1].into(), vec![]] {
        fs::write(&file, damaged).unwrap();
        operator.refused("backup copy --verify", 3, "damaged or missing");
    }
    fs::write(&manifest, listed.replacen("\"start\": 0", "\"start\": 1", 1)).unwrap();
    operator.refused("backup copy --verify", 3, "checksum is wrong");
    fs::write(&manifest, listed).unwrap();
    operator.run("backup copy --full");
    assert_eq!(operator.json("backup copy --verify")["records"], json!(2000));
}

#[test]
fn records_that_the_cluster_has_lost_are_not_dropped_unasked() {
    let directory = scratch();
    let mut cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 3 -r 1 --placement round-robin --config unclean.leader.election.enable=true");
    operator.produce("t -p 0", "safe");
    operator.produce("t -p 2", "a\nb");
    operator.run("backup copy");
    cluster.end(&[3], Signal::TERM);
    assert_eq!(operator.run("consume t -p 0"), "safe\n");
    fs::remove_dir_all(cluster.data_directory(3)).unwrap();
    cluster.start(&[3]).unwrap();
    // First the log is shorter than the copy, and then it is longer but differs.
    for records in ["c", "d\ne"] {
        operator.produce("t -p 2", records);
        for command in ["backup copy", "backup copy --full"] {
            operator.refused(command, 1, "has lost records of t-2,");
        }
        assert_eq!(operator.json("backup copy --verify")["records"], 3);
    }
    assert_eq!(operator.json("backup copy --yes")["records"], 4);
}
