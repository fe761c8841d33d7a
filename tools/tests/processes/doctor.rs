//! `ringwake doctor`, on sound machines and settings and on faulty ones.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use ringwake::local_cluster::Ports;
use serde_json::Value;

use crate::running::{Operator, Running};
use crate::{BINARY, scratch};

fn configure(directory: &Path, ports: &Ports, more: &str) {
    let listeners = format!("listeners=PLAINTEXT://127.0.0.1:{}\nlog.dirs=data\nnum.shards=1\n", ports.first);
    std::fs::write(directory.join("server.properties"), listeners + more).unwrap();
}

/// Runs doctor under `wrapper`, and expects this exit code, and this result and text from one of its checks.
#[track_caller]
fn check(directory: &Path, wrapper: &str, (code, name, result, text): (i32, &str, &str, &str)) -> Vec<Value> {
    let mut words = wrapper.split_whitespace().chain([BINARY, "doctor", "server.properties", "--json"]);
    let output = Command::new(words.next().unwrap()).args(words).current_dir(directory).output().unwrap();
    let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let is_expected = |row: &Value| row["check"] == name && row["result"] == result && row.to_string().contains(text);
    assert!(output.status.code() == Some(code) && rows.iter().any(is_expected), "{output:?}");
    assert!(rows.iter().all(|row| (row["result"] == "ok") == row["fix"].is_null()), "{rows:?}");
    rows
}

#[test]
fn doctor_passes_a_sound_machine_before_and_while_its_broker_runs() {
    let (directory, ports) = (scratch(), Ports::free().unwrap());
    let here = directory.path();
    configure(here, &ports, "");
    check(here, "", (0, "listener PLAINTEXT", "ok", "can be reached"));
    assert_eq!(std::fs::read_dir(here).unwrap().count(), 1, "it left something behind");
    let _broker = Running::start(here, "serve server.properties").until("is ready for clients");
    check(here, "", (0, "data directory", "ok", "has a broker running"));
    Operator::offline(here).refused(
        "doctor server.properties --override log.dirs=other",
        3,
        "To fix listener PLAINTEXT: stop",
    );
}

#[test]
fn doctor_names_each_fault_and_its_fix() {
    let (directory, ports) = (scratch(), Ports::free().unwrap());
    let (here, closed, taken) = (directory.path(), ports.first + 1, ports.first + 2);
    let _stranger = TcpListener::bind(("127.0.0.1", taken)).unwrap();
    let advertise = |port| format!("advertised.listeners=PLAINTEXT://127.0.0.1:{port}");
    let voter = format!("voter 127.0.0.1:{closed}");
    for (setting, expected) in [
        (advertise(closed), (3, "listener PLAINTEXT", "failed", "cannot be reached")),
        (advertise(taken), (3, "listener PLAINTEXT", "failed", "something else answers")),
        (format!("metrics.listener=127.0.0.1:{taken}"), (3, "metrics", "failed", "stop whatever uses that port")),
        (
            format!("process.roles=broker\ncontroller.quorum.voters=2@127.0.0.1:{closed}"),
            (0, &voter, "warning", "start"),
        ),
        ("log.dirs=server.properties/data".into(), (3, "data directory", "failed", "cannot write")),
        ("log.dirs=.".into(), (3, "data directory", "failed", "an empty directory")),
        ("memory.bytes=100000000\nnum.shards=1".into(), (0, "memory", "warning", "more memory")),
        ("lsteners=x".into(), (3, "settings", "failed", "did you mean listeners?")),
    ] {
        configure(here, &ports, &setting);
        check(here, "", expected);
    }
    configure(here, &ports, "");
    check(here, "prlimit --nofile=256", (0, "open files", "warning", "LimitNOFILE"));
    let inject = |fault| format!("strace -f -qq -o /dev/null -e inject={fault}");
    check(here, &inject("fdatasync:delay_enter=20000"), (0, "flush time", "warning", "SSD"));
    let rows = check(here, &inject("io_uring_setup:error=EPERM"), (3, "io_uring", "failed", "seccomp"));
    assert!(rows.iter().any(|row| row["check"] == "listener for peers" && row["result"] == "ok"), "{rows:?}");
}
