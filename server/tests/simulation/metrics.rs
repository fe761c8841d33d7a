//! The listener for metrics, health and readiness.

use bytes::BytesMut;
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::sleep;
use ringwake_wire::Offset;
use ringwake_wire::client::{Cluster, Group, Offsets};

use crate::cluster::{CONTROLLER, PATIENCE, Settings, TOPIC, eventually, ms, scenario};
use crate::requests::{ALL, produce};

const SERVED: Settings<'_> = &[("metrics.listener", ":9404")];

async fn send(node: i32, request: String) -> String {
    let (socket, mut answer) = (Socket::connect(&Address::new(format!("node{node}"), 9404)).await.unwrap(), vec![]);
    socket.send(vec![request.into()]).await.unwrap();
    while let Ok(received) = socket.receive(BytesMut::with_capacity(4096), 4096).await {
        answer.extend(received);
    }
    String::from_utf8(answer).unwrap()
}

async fn get(node: i32, path: &str) -> String {
    send(node, format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n")).await
}

async fn figure(node: i32, series: &str) -> Option<f64> {
    get(node, "/metrics")
        .await
        .lines()
        .find_map(|line| line.strip_prefix("ringwake_")?.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

async fn await_figures(node: i32, expected: &[(&str, f64)]) {
    for (series, value) in expected {
        eventually(&format!("{series} is {value} on node {node}"), async || figure(node, series).await == Some(*value))
            .await;
    }
}

#[test]
fn the_figures_follow_a_failure_and_its_healing() {
    scenario(SERVED, async |sim| {
        produce(1, ALL, &["a"]).await.unwrap();
        await_figures(
            1,
            &[
                ("leaders", 1.0),
                ("under_replicated_partitions", 0.0),
                ("request_duration_seconds_count{api=\"Produce\"}", 1.0),
            ],
        )
        .await;
        await_figures(CONTROLLER, &[("active_controller", 1.0), ("ready", 1.0)]).await;
        assert!(
            figure(2, "flush_duration_seconds_count").await >= Some(1.0)
                && figure(2, "disk_free_bytes").await.is_some()
        );

        sim.machine(3).stall_disk(ms(3000));
        produce(1, 1, &["b", "c"]).await.unwrap();
        await_figures(
            1,
            &[
                ("replica_fetcher_lag_records{follower=\"3\"}", 2.0),
                ("replica_fetcher_lag_records{follower=\"2\"}", 0.0),
            ],
        )
        .await;
        sleep(ms(3000)).await;
        sim.machine(1).kill();
        await_figures(
            2,
            &[
                ("leader_elections_total", 1.0),
                ("isr_shrinks_total", 1.0),
                ("under_replicated_partitions", 1.0),
                ("under_min_isr_partitions", 0.0),
            ],
        )
        .await;
        sim.machine(3).kill();
        await_figures(2, &[("under_min_isr_partitions", 1.0), ("fenced_brokers", 2.0)]).await;
        sim.start_all().await;
        await_figures(
            2,
            &[("isr_expands_total", 2.0), ("isr_shrinks_total", 2.0), ("under_replicated_partitions", 0.0)],
        )
        .await;
        sim.create("lone", &[3], &[]).await;
        sim.machine(3).kill();
        await_figures(1, &[("offline_partitions", 1.0)]).await;
    });
}

#[test]
fn a_groups_lag_is_given_by_its_coordinator_and_its_name_stays_text() {
    scenario(SERVED, async |sim| {
        produce(1, ALL, &["a", "b", "c", "d"]).await.unwrap();
        let mut found = vec![];
        for id in ["a\"} 1\n\\", "b", "c"] {
            let (group, offsets) =
                (Group::new(&sim.client, id), Offsets::from([(TOPIC.into(), [(0, Offset(1))].into())]));
            Cluster::retry(PATIENCE, async || group.commit(&offsets).await).await.unwrap();
        }
        for node in sim.brokers() {
            found.extend(
                get(node, "/metrics")
                    .await
                    .lines()
                    .filter_map(|line| line.strip_prefix("ringwake_consumer_lag_records"))
                    .map(String::from),
            );
        }
        found.sort();
        assert_eq!(
            found,
            [r#"{group="a\"} 1\n\\",topic="t"} 3"#, r#"{group="b",topic="t"} 3"#, r#"{group="c",topic="t"} 3"#]
        );
    });
}

#[test]
fn a_broker_without_a_controller_is_healthy_and_not_ready() {
    scenario(SERVED, async |sim| {
        let statuses =
            async || [get(1, "/health").await, get(1, "/ready?x").await].map(|answer| answer[9..12].to_owned());
        assert_eq!(statuses().await, ["200", "200"]);
        [1, CONTROLLER].into_iter().for_each(|id| sim.machine(id).kill());
        sim.start(1);
        sleep(ms(2000)).await;
        assert_eq!(statuses().await, ["200", "503"]);
        for (request, status) in
            [("GET / HTTP/1.0\r\n\r\n", "404"), ("PUT /metrics HTTP/1.0\r\n\r\n", "405"), ("\0\0\0\x10", "400")]
        {
            assert_eq!(&send(1, request.into()).await[9..12], status);
        }
        assert_eq!(send(1, "GET /hea".into()).await, "", "a request that stands still is dropped");
    });
}
