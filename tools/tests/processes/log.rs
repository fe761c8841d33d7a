//! `ringwake log`, on the directories that real brokers leave.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ringwake::local_cluster::{LocalCluster, Ports};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::running::{Operator, wait_until};
use crate::{BINARY, scratch};

const DATA: &str = "1/data";

/// One broker, with the records "first", "second" and "third" of topic t in a batch each.
fn broker_with_records(directory: &TempDir) -> LocalCluster {
    let settings = |_| vec![("num.shards".into(), "1".into()), ("journal.bytes".into(), "1048576".into())];
    let mut cluster =
        LocalCluster::configure(Path::new(BINARY), directory.path(), 1, Ports::free().unwrap(), settings).unwrap();
    cluster.start(&[1]).unwrap();
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 1");
    ["first", "second", "third"].iter().for_each(|value| operator.produce("t", value));
    cluster
}

fn files(directory: &Path) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
    let read = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => [(path.clone(), (path.metadata().unwrap().modified().unwrap(), std::fs::read(path).unwrap()))].into(),
    };
    std::fs::read_dir(directory).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

/// Changes the one file whose name ends so.
fn edit(directory: &TempDir, ending: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut found = files(&directory.path().join(DATA));
    found.retain(|path, _| path.to_str().unwrap().ends_with(ending));
    let (path, (_, mut bytes)) = found.pop_first().filter(|_| found.is_empty()).unwrap();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
}

fn place_of(bytes: &[u8], value: &str) -> usize {
    bytes.windows(value.len()).position(|window| window == value.as_bytes()).unwrap()
}

fn spoil(value: &str) -> impl FnOnce(&mut Vec<u8>) {
    move |bytes| {
        let place = place_of(bytes, value);
        bytes[place] ^= 1;
    }
}

/// Expects both commands to end with `code` and to change nothing, and gives verify's answer.
#[track_caller]
fn check(directory: &TempDir, code: i32, state: &str, values: &[&str]) -> Value {
    let (operator, before) = (Operator::offline(directory.path()), files(&directory.path().join(DATA)));
    let (dumped, verified) = ["dump", "verify"].map(|it| operator.feed(&format!("log {it} {DATA} --json"), &[])).into();
    assert_eq!((dumped.0, verified.0), (code, code), "{dumped:?} {verified:?}");
    let found: Value =
        dumped.1.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["value"].take()).collect();
    let answer: Value = serde_json::from_str(&verified.1).unwrap();
    assert_eq!((&found, &answer["partitions"][0]["state"]), (&json!(values), &json!(state)), "{answer}");
    assert!(before == files(&directory.path().join(DATA)), "the directory changed");
    answer
}

#[test]
fn records_that_are_only_in_a_journal_are_read_and_a_torn_round_is_no_damage() {
    let directory = scratch();
    let mut cluster = broker_with_records(&directory);
    let operator = Operator::offline(directory.path());
    cluster.signal(1, Signal::STOP);
    operator.refused("log dump 1/data", 1, "a broker is running on this directory");
    cluster.end(&[1], Signal::KILL);
    wait_until("the lock is free", || operator.feed("log verify 1/data", &[]).0 != 1);
    assert_eq!(check(&directory, 0, "intact", &["first", "second", "third"])["partitions"][0]["only_in_journal"], 3);
    assert_eq!(operator.json("log dump 1/data -t t -p 0 --from 1 -n 1")["value"], "second");
    assert_eq!(operator.json("log dump 1/data --batches --from 2")["only_in_journal"], true);
    operator.refused("log verify 1/data -t u", 1, "holds no partition of \"u\"");
    operator.refused("log verify 1", 1, "is not a Ringwake data directory");

    edit(&directory, ".journal", |bytes| {
        let place = place_of(bytes, "third");
        bytes[place..].fill(0);
    });
    check(&directory, 0, "torn tail", &["first", "second"]);
    edit(&directory, ".journal", spoil("first"));
    check(&directory, 3, "damaged", &["second"]);
}

#[test]
fn a_torn_segment_is_told_from_a_damaged_one() {
    let directory = scratch();
    assert!(broker_with_records(&directory).end(&[1], Signal::TERM));
    assert_eq!(check(&directory, 0, "intact", &["first", "second", "third"])["partitions"][0]["only_in_journal"], 0);
    edit(&directory, ".log", |bytes| bytes.extend([0; 4096]));
    check(&directory, 0, "intact", &["first", "second", "third"]);
    edit(&directory, ".log", |bytes| bytes.extend([7; 4096]));
    check(&directory, 0, "torn tail", &["first", "second", "third"]);
    edit(&directory, ".log", spoil("second"));
    let finding = check(&directory, 3, "damaged", &["first", "third"])["findings"][0].take();
    assert_eq!(
        [&finding["found"], &finding["first_offset"], &finding["last_offset"]],
        [&json!("damage"), &json!(1), &json!(1)]
    );
    edit(&directory, "checkpoint", |bytes| bytes.fill(0));
    assert_eq!(check(&directory, 3, "damaged", &[])["findings"][0]["found"], "lost checkpoint");
}
