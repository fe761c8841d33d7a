//! Large batches go from socket to disk, followers and consumers without being copied. The brokers run on threads of
//! this process, where their counters can be read.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use ringwake::local_cluster::{LocalCluster, Ports};
use ringwake_bench::Acks;
use ringwake_bench::checker::{Checker, Workload};
use ringwake_runtime::mesh::Switch;
use ringwake_runtime::sleep;
use ringwake_server::config::{Host, Properties};
use ringwake_server::{Config, Metrics};
use ringwake_wire::NodeId;
use ringwake_wire::client::{Cluster, TopicSpec};

use crate::{BINARY, scratch};

const PATIENCE: Duration = Duration::from_secs(60);
const BATCHES: usize = 200;

async fn write_and_read(client: Rc<Cluster>) {
    let spec =
        TopicSpec { name: "large".into(), assignments: vec![[1, 2, 3].map(NodeId).into()], ..TopicSpec::default() };
    Cluster::retry(PATIENCE, async || client.create_topic(&spec).await).await.unwrap();
    let (topic, producers, interval) = (spec.name, vec![Acks::All], Duration::from_millis(2));
    let workload =
        Workload { topic, producers, interval, records_per_batch: 256, message_bytes: 1024, ..Workload::default() };
    let checker = Checker::start(client, workload, PATIENCE).await.unwrap();
    while checker.acknowledged() < BATCHES * 256 {
        sleep(interval).await;
    }
    checker.finish(PATIENCE).await.unwrap();
}

#[test]
fn under_five_percent_of_256_kib_batches_is_copied_on_the_leader_and_on_each_follower() {
    let directory = scratch();
    let files =
        LocalCluster::configure(Path::new(BINARY), directory.path(), 3, Ports::free().unwrap(), |_| vec![]).unwrap();
    let start = |node: usize| {
        let mut properties =
            Properties::parse(&std::fs::read(files.data_directory(node).with_file_name("server.properties")).unwrap())
                .unwrap();
        properties.set("log.dirs", files.data_directory(node).display()).set("journal.bytes", 4 << 20);
        properties.set("num.shards", 2).set("shard.cores", "any");
        let config = Config::new(
            properties,
            &Host { name: String::new(), cores: vec![0], usable_cores: 1, max_open_files: 1024, memory_bytes: 8 << 30 },
        )
        .unwrap();
        let (stop, metrics) = (Switch::default(), Metrics::new(2));
        let (switch, counters) = (stop.clone(), metrics.clone());
        (
            stop,
            metrics,
            std::thread::spawn(|| {
                ringwake_runtime::run(ringwake_server::run(config, switch, counters)).unwrap().unwrap()
            }),
        )
    };
    let brokers = [1, 2, 3].map(start);
    ringwake_runtime::run(write_and_read(Cluster::new(files.addresses()))).unwrap();
    brokers.iter().for_each(|(stop, ..)| stop.set());
    for (_, metrics, thread) in brokers {
        thread.join().unwrap();
        let (appended, copied) =
            (metrics.total(|shard| &shard.appended_bytes), metrics.total(|shard| &shard.copied_bytes));
        println!("{copied} of {appended} bytes were copied: {:.1}%", copied as f64 * 100.0 / appended as f64);
        assert!(appended > (BATCHES << 18) as u64 && copied > 0 && copied < appended / 20);
    }
}
