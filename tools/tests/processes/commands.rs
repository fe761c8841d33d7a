//! The commands, as a user runs them.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ringwake::local_cluster::Ports;
use ringwake_runtime::net::Address;
use ringwake_wire::client::{Cluster, TopicSpec};
use rustix::process::{Pid, Signal, kill_process};

use crate::{BINARY, scratch, three_brokers};

struct Running(Child, BufReader<std::io::PipeReader>);

impl Running {
    fn start(directory: &Path, arguments: &str) -> Self {
        let (output, input) = std::io::pipe().unwrap();
        let mut command = Command::new(BINARY);
        command
            .args(arguments.split(' '))
            .current_dir(directory)
            .stdin(Stdio::null())
            .stdout(input.try_clone().unwrap())
            .stderr(input);
        Self(command.spawn().unwrap(), BufReader::new(output))
    }

    fn until(mut self, expected: &str) -> Self {
        let mut printed = String::new();
        while !printed.contains(expected) {
            assert!(self.1.read_line(&mut printed).unwrap() > 0, "it ended without {expected:?}:\n{printed}");
        }
        self
    }

    fn interrupt(self) -> (bool, String) {
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
        self.finish()
    }

    /// Whether it succeeded, and the rest of what it printed.
    fn finish(mut self) -> (bool, String) {
        let mut printed = String::new();
        self.1.read_to_string(&mut printed).unwrap();
        (self.0.wait().unwrap().success(), printed)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _already_ended = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let came_true = (0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        condition()
    });
    assert!(came_true, "this never came true: {what}");
}

fn assert_refused(directory: &Path, arguments: &str, expected: &str) {
    let (succeeded, printed) = Running::start(directory, arguments).finish();
    assert!(!succeeded && printed.contains(expected), "{arguments}: {printed}");
}

#[test]
fn dev_keeps_its_data_across_restarts_even_on_other_ports() {
    let (directory, ports) = (scratch(), Ports::free().unwrap());
    for (port, is_first) in [(ports.first, true), (ports.first + 5, false)] {
        let brokers = if is_first { " --brokers 4" } else { "" };
        let dev = Running::start(directory.path(), &format!("dev --port {port}{brokers}"))
            .until(&format!(",127.0.0.1:{}", port + 3));
        let client = Cluster::new(vec![Address::new("127.0.0.1", port + 3)]);
        let visit = async move {
            if is_first {
                client
                    .create_topic(&TopicSpec {
                        name: "kept".into(),
                        partitions: 2,
                        replication_factor: 4,
                        ..TopicSpec::default()
                    })
                    .await
                    .unwrap();
            }
            Cluster::retry(Duration::from_secs(30), async || client.describe("kept").await).await.unwrap().len()
        };
        assert_eq!(ringwake_runtime::run(visit).unwrap(), 2);
        assert_refused(directory.path(), "dev", "is in use by another `ringwake dev`");
        assert_refused(
            directory.path(),
            &format!("dev --dir other --port {port}"),
            &format!("port {port} cannot be used"),
        );
        let (succeeded, printed) = dev.interrupt();
        assert!(succeeded && printed.ends_with("Stopped.\n"), "{printed}");
        assert!((1..=4).all(|node| directory.path().join(format!("ringwake-dev/{node}/data/clean-stop")).exists()));
    }
    std::fs::remove_dir_all(directory.path().join("ringwake-dev/2")).unwrap();
    assert!(
        Running::start(directory.path(), &format!("dev --port {}", ports.first)).until("with 4 brokers").interrupt().0
    );
    assert_refused(directory.path(), "dev --brokers 1", "holds a cluster of 4");
}

#[test]
fn serve_names_what_keeps_it_from_starting() {
    let (directory, ports) = (scratch(), Ports::free().unwrap());
    let serve = |step: u16, rest: &str| {
        format!("serve --override listeners=PLAINTEXT://127.0.0.1:{}{rest}", ports.first + step)
    };
    let (here, _taken) = (directory.path(), TcpListener::bind(("127.0.0.1", ports.first + 2)).unwrap());
    let broker = Running::start(here, &serve(0, "")).until("is ready for clients");
    assert_refused(here, &serve(1, ""), "ringwake-data: is locked by another Ringwake process");
    assert_refused(here, &serve(2, " --override log.dirs=other"), "stop whatever uses that port");
    assert_refused(here, &serve(1, " --override log.dirs=."), "is not a Ringwake data directory");
    assert_refused(here, &serve(1, " --override lsteners=x"), "did you mean listeners?");
    assert_refused(here, "serve missing.properties", "cannot read missing.properties");
    assert!(broker.interrupt().0);
    assert_refused(here, &serve(0, " --override node.id=2"), "belongs to node 1, not 2");
}

const SHORT: &str = "--rate 2000 --warm-up 0.2 --duration 0.5 --producers 1";

#[test]
fn bench_acks_reports_every_level_and_leaves_nothing_behind() {
    let directory = scratch();
    let (succeeded, printed) =
        Running::start(directory.path(), &format!("bench acks {SHORT} --json out.json")).finish();
    assert!(succeeded && printed.contains("Batch size 16384 bytes, linger 1 ms"), "{printed}");
    let report: serde_json::Value =
        serde_json::from_slice(&std::fs::read(directory.path().join("out.json")).unwrap()).unwrap();
    for (index, acks) in ["0", "1", "all"].into_iter().enumerate() {
        let level = &report["levels"][index];
        assert_eq!((level["acks"].as_str(), level["at_rate"]["acknowledgement"].is_null()), (Some(acks), acks == "0"));
        assert!(level["at_rate"]["end_to_end"]["p50_ms"].as_f64() > Some(0.0));
    }
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 1);

    let interrupted =
        Running::start(directory.path(), "bench acks --rate 100 --duration 600").until("Measuring").interrupt();
    assert!(!interrupted.0 && interrupted.1.contains("interrupted"), "{}", interrupted.1);
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn bench_acks_on_another_cluster_stops_at_the_disk_limit_and_is_void_when_an_isr_shrinks() {
    let directory = scratch();
    let mut cluster = three_brokers(&directory);
    let bench =
        format!("bench acks --acks 1 --rate 100 --warm-up 0.1 --bootstrap-server {}", cluster.bootstrap_servers());
    let (_, printed) =
        Running::start(directory.path(), &format!("{bench} --duration 600 --disk-limit 400000")).finish();
    assert!(printed.contains("disk limit"), "{printed}");

    let partitions = cluster.data_directory(3).join("partitions");
    let list =
        |directory: &Path| std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    wait_until("the deleted topic's space is free", || list(&partitions).count() == 0);
    let running =
        Running::start(directory.path(), &format!("{} --duration 600", bench.replace("--rate 100", "--rate 10000")));
    wait_until("records are stored", || {
        list(&partitions).flat_map(|log| list(&log)).any(|file| file.extension() == Some("log".as_ref()))
    });
    cluster.end(&[3], Signal::KILL);
    let (succeeded, printed) = running.finish();
    assert!(!succeeded && printed.contains("the run is void"), "{printed}");
}
