//! `ringwake bench`, as a user runs it.

use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::Value;

use crate::running::{Running, assert_refused, wait_until};
use crate::{scratch, three_brokers};

const SHORT: &str = "--rate 2k --warm-up 200ms --duration 0.5";

fn succeed(directory: &Path, arguments: &str) -> String {
    let (succeeded, printed) = Running::start(directory, arguments).finish();
    assert!(succeeded, "{arguments}: {printed}");
    printed
}

fn names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn saved(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn a_run_reports_a_pause_and_leaves_only_its_results() {
    let directory = scratch();
    let printed = succeed(
        directory.path(),
        "bench run --brokers 1 --rate 1k --warm-up 0 --duration 3s --pause 1@1s..2s --out results/",
    );
    assert!(printed.contains("broker 1 was paused; the longest gap") && printed.contains(" 0 lost"), "{printed}");
    assert_eq!(names(directory.path()), ["results"]);
    assert_eq!(
        names(&directory.path().join("results")),
        ["ack.hgrm", "ack.hlog", "e2e.hgrm", "e2e.hlog", "html", "json"].map(|end| format!("run.{end}"))
    );
    let report = saved(directory.path().join("results/run.json"));
    let (run, figure) = (&report["runs"][0], |value: &Value| value.as_f64().unwrap());
    // A busy machine can only make these longer.
    let paused_ms = (figure(&run["marks"][1]["second"]) - figure(&run["marks"][0]["second"])) * 1e3;
    assert!(
        figure(&run["acknowledgement"]["p90_ms"]) > paused_ms - 350.0
            && figure(&run["acknowledgement"]["max_ms"]) > paused_ms - 50.0,
        "{printed}"
    );
    assert!(run["sends"]["acknowledged"] == 3000 && figure(&run["brokers"]["resident_bytes"]) > 1e6);
    assert_eq!(report["setting"]["broker_settings"]["node.id"], "1");
}

#[test]
fn runs_on_another_cluster_are_judged_compared_and_cleaned_up() {
    let (directory, results) = (scratch(), scratch());
    let (cluster, here) = (three_brokers(&directory), results.path());
    let run = format!("bench run --bootstrap-server {} --out .", cluster.bootstrap_servers());
    let label = "../<script>alert(1)</script>";
    for label in ["plain", "plain", label] {
        succeed(here, &format!("{run} {SHORT} --label {label}"));
    }
    assert!(names(here).contains(&"plain-2.json".into()) && names(here).contains(&"script-alert-1-script.html".into()));
    let printed = succeed(here, "bench report . other=plain.ack.hlog");
    assert!(printed.contains("plain (2 runs)") && printed.contains('×') && printed.contains("other"), "{printed}");
    for page in
        ["report.html", "script-alert-1-script.html"].map(|name| std::fs::read_to_string(here.join(name)).unwrap())
    {
        assert!(page.contains("&lt;script&gt;alert(1)") && !page.contains("<script") && !page.contains("http://"));
    }

    assert_refused(here, &format!("{run} {SHORT} --max-p99 1us"), "above the bound of 0.001 ms");
    assert_refused(here, &format!("{run} {SHORT} --min-rate 1M"), "below the bound of 1,000,000");
    assert_refused(here, &format!("{run} {SHORT} --topic-config max.message.bytes=100"), "max.message.bytes is 100");
    assert_refused(here, &format!("{run} --topic missing"), "topic missing");
    let (succeeded, printed) =
        Running::start(here, &format!("{run} --rate 100 --warm-up 0 --duration 10m --label cut"))
            .until("/s in")
            .interrupt();
    assert!(!succeeded && printed.contains("it was interrupted") && printed.contains(" 0 lost"), "{printed}");
    assert!(saved(here.join("cut.json"))["runs"][0]["sends"]["acknowledged"].as_u64() > Some(0));
    wait_until("every topic is gone", || names(&cluster.data_directory(3).join("partitions")).is_empty());
}

#[test]
fn bad_options_and_files_are_named() {
    let directory = scratch();
    std::fs::write(directory.path().join("notes.hlog"), "hello\n").unwrap();
    let cases = [
        ("run --rate fast", "expected a whole number"),
        ("run --linger 5", "give a unit, as in 5ms"),
        ("run --message-size 1", "expected from 20"),
        ("run --load poisson", "needs --rate"),
        ("run --acks 1 --idempotence", "idempotence needs --acks all"),
        ("run --kill 4@1s", "there is no broker 4"),
        ("run --out notes.hlog", "cannot write to notes.hlog"),
        ("report notes.hlog", "notes.hlog: it is no HdrHistogram interval log"),
        ("report notes.hlog --out notes.hlog", "looks like an input"),
        ("report missing.json", "cannot read missing.json"),
    ];
    for (arguments, expected) in cases {
        assert_refused(directory.path(), &format!("bench {arguments}"), expected);
    }
}

#[test]
fn acks_reports_every_level_and_leaves_only_its_results() {
    let directory = scratch();
    let printed = succeed(directory.path(), &format!("bench acks {SHORT} --producers 1"));
    assert!(printed.contains("Batch size 16384 bytes, linger 1 ms"), "{printed}");
    let report = saved(directory.path().join("ringwake-results/acks.json"));
    for (index, acks) in ["0", "1", "all"].into_iter().enumerate() {
        let run = &report["runs"][index];
        assert_eq!((run["plan"]["acks"].as_str(), run["acknowledgement"].is_null()), (Some(acks), acks == "0"));
        assert!(run["end_to_end"]["p50_ms"].as_f64() > Some(0.0));
    }
    let interrupted =
        Running::start(directory.path(), "bench acks --rate 100 --duration 600").until("measuring").interrupt();
    assert!(!interrupted.0 && interrupted.1.contains("interrupted"), "{}", interrupted.1);
    assert_eq!(names(directory.path()), ["ringwake-results"]);
}

#[test]
fn acks_on_another_cluster_stops_at_the_disk_limit_and_is_void_when_an_isr_shrinks() {
    let directory = scratch();
    let mut cluster = three_brokers(&directory);
    let bench = format!("bench acks --acks 1 --warm-up 0 --bootstrap-server {}", cluster.bootstrap_servers());
    let printed = succeed(directory.path(), &format!("{bench} --rate 100 --duration 10m --disk-limit 400kB"));
    assert!(printed.contains("it reached the disk limit"), "{printed}");

    let running = Running::start(directory.path(), &format!("{bench} --rate 100 --duration 10m")).until("/s in");
    cluster.end(&[3], Signal::KILL);
    let (succeeded, printed) = running.finish();
    assert!(!succeeded && printed.contains("the run is void"), "{printed}");
}
