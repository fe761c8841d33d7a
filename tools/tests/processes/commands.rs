//! The commands, as a user runs them.

use std::net::TcpListener;
use std::time::Duration;

use ringwake::local_cluster::Ports;
use ringwake_runtime::net::Address;
use ringwake_wire::client::{Cluster, TopicSpec};

use crate::running::{Running, assert_refused};
use crate::scratch;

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
