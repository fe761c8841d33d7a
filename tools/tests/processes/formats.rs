//! Data directories that released versions wrote. Every later version must open them whole, so none is ever replaced.

use std::path::Path;
use std::process::Command;

use ringwake::local_cluster::{LocalCluster, Ports};
use ringwake_wire::batch::Outcome::{Abort, Commit};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::running::{Operator, wait_until};
use crate::transactions::transact;
use crate::{BINARY, scratch};

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/1.tar.gz");
const SETTINGS: [(&str, &str); 7] = [
    ("num.shards", "2"),
    ("journal.bytes", "262144"),
    ("log.retention.ms", "-1"),
    ("log.cleaner.backoff.ms", "100"),
    ("offsets.topic.num.partitions", "1"),
    ("transaction.state.log.num.partitions", "1"),
    ("metadata.log.max.records.between.snapshots", "8"),
];

fn one_broker(directory: &TempDir) -> LocalCluster {
    let settings = |_| SETTINGS.map(|(key, value)| (key.into(), value.into())).into();
    LocalCluster::configure(Path::new(BINARY), directory.path(), 1, Ports::free().unwrap(), settings).unwrap()
}

fn tar(action: &str, archive: &str, directory: &Path, rest: &[&str]) {
    std::fs::create_dir_all(directory).unwrap();
    assert!(Command::new("tar").args([action, archive, "-C"]).arg(directory).args(rest).status().unwrap().success());
}

fn lines(count: u32) -> String {
    (0..count).map(|number| format!("{}:{number:0100}\n", number % 3)).collect()
}

/// It is killed at the end, so the last records are only in a journal.
#[test]
#[ignore = "writes the fixture of a new format version"]
fn write_fixture() {
    assert!(!Path::new(FORMAT_1).exists(), "a released format's fixture must stay");
    let directory = scratch();
    let mut cluster = one_broker(&directory);
    cluster.start(&[1]).unwrap();
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create compacted --config cleanup.policy=compact --config segment.ms=1");
    for topic in ["plain", "zstd", "transactions"] {
        operator.run(&format!("topic create {topic} --config segment.bytes=1100000"));
    }
    operator.produce("plain -k :", &lines(12_000));
    operator.produce("zstd -k : --compression zstd", &lines(100));
    operator.produce("compacted -k :", &lines(100));
    wait_until("it is compacted", || operator.run("consume compacted").lines().count() == 3);
    operator.run("consume plain --group readers --count 5");
    assert_eq!(operator.feed("user set alice", b"a password\n").0, 0);
    transact(
        &cluster,
        "transactions",
        "ended",
        [("undone", Some(Abort)); 10].into_iter().chain([("kept", Some(Commit))]).collect(),
    );
    assert!(cluster.end(&[1], Signal::TERM));
    cluster.start(&[1]).unwrap();
    transact(&cluster, "transactions", "open", vec![("undecided", None)]);
    operator.produce("transactions", "last\n");
    cluster.end(&[1], Signal::KILL);
    tar("-czf", FORMAT_1, &cluster.data_directory(1), &["--owner=0", "--group=0", "--numeric-owner", "."]);
}

#[test]
fn format_1_opens_whole() {
    let directory = scratch();
    let mut cluster = one_broker(&directory);
    tar("-xzf", FORMAT_1, &cluster.data_directory(1), &[]);
    Operator::offline(directory.path()).run(&format!("log verify {}", cluster.data_directory(1).display()));
    cluster.start(&[1]).unwrap();
    let operator = Operator::new(directory.path(), &cluster);
    assert!(operator.run("consume plain -k :") == lines(12_000));
    assert_eq!(operator.run("consume zstd -k :"), lines(100));
    assert_eq!(operator.run("consume compacted -k :"), lines(100)[lines(97).len()..]);
    assert!(
        operator.run("config get --topic plain").contains("1100000") && operator.run("user list").contains("alice")
    );
    for (group, offset) in [("readers", 5), ("ended", 20)] {
        assert_eq!(operator.json(&format!("group describe {group}"))["offsets"][0]["committed"], offset);
    }
    assert_eq!(operator.json("transaction describe ended")["state"], json!("CompleteCommit"));
    // A new producer ends the open transaction, unless its timeout has.
    transact(&cluster, "transactions", "open", vec![("new", Some(Commit))]);
    wait_until("the marker is written", || operator.run("consume transactions").ends_with("new\n"));
    assert_eq!(operator.run("consume transactions"), "kept\nlast\nnew\n");
}
