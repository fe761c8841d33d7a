//! Real processes are killed, paused and restarted under the loss checker.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringwake::local_cluster::LocalCluster;
use ringwake_bench::Acks;
use ringwake_bench::checker::{Checker, Workload};
use ringwake_runtime::{sleep, timeout};
use ringwake_wire::client::{Cluster, PartitionInfo, TopicSpec};
use ringwake_wire::{NodeId, Offset};
use rustix::process::Signal;

use crate::{scratch, three_brokers};

const TOPIC: &str = "checked";
const PATIENCE: Duration = Duration::from_secs(60);
const ALL: [usize; 3] = [1, 2, 3];

struct Run {
    brokers: RefCell<LocalCluster>,
    client: Rc<Cluster>,
    checker: Checker,
}

impl Run {
    async fn until(what: &str, condition: impl AsyncFn() -> bool) {
        let poll = async {
            while !condition().await {
                sleep(Duration::from_millis(20)).await;
            }
        };
        assert!(timeout(PATIENCE, poll).await.is_some(), "this never came true: {what}");
    }

    async fn make_progress(&self) {
        let before = self.checker.acknowledged();
        Self::until("records are acknowledged", async || self.checker.acknowledged() > before + 2000).await;
    }

    async fn until_every_partition(&self, what: &str, condition: impl Fn(&PartitionInfo) -> bool) {
        let holds =
            async || self.client.describe(TOPIC).await.is_ok_and(|partitions| partitions.iter().all(&condition));
        Self::until(what, holds).await;
    }

    async fn restart(&self, nodes: &[usize]) {
        self.brokers.borrow_mut().start(nodes).unwrap();
        self.make_progress().await;
        self.until_every_partition("the ISRs are whole", |partition| partition.isr.len() == 3).await;
    }

    async fn until_replaced(&self, node: usize) {
        let is_replaced =
            |partition: &PartitionInfo| partition.leader.is_some() && !partition.isr.contains(&NodeId(node as i32));
        self.until_every_partition("the others have taken over", is_replaced).await;
        self.make_progress().await;
    }
}

/// Afterwards every acknowledged record must read back at its offset, and the three logs must agree.
fn under_load(faults: impl AsyncFnOnce(&Run) + 'static) {
    let directory = scratch();
    let brokers = three_brokers(&directory);
    let story = async move {
        let client = Cluster::new(brokers.addresses());
        client
            .create_topic(&TopicSpec {
                name: TOPIC.into(),
                partitions: 6,
                replication_factor: 3,
                ..TopicSpec::default()
            })
            .await
            .unwrap();
        let workload = Workload {
            topic: TOPIC.into(),
            producers: vec![Acks::All, Acks::All, Acks::Leader],
            interval: Duration::from_millis(4),
            records_per_batch: 4,
            message_bytes: 1024,
            large_batch_every: Some(50),
            commits: true,
            ..Workload::default()
        };
        let checker = Checker::start(client.clone(), workload, PATIENCE).await.unwrap();
        let run = Run { brokers: brokers.into(), client, checker };
        run.make_progress().await;
        faults(&run).await;
        let ends = run.checker.finish(PATIENCE).await.unwrap().ends;
        let mut brokers = run.brokers.into_inner();
        assert!(brokers.end(&ALL, Signal::TERM));
        let mut replicas = vec![];
        for node in ALL {
            replicas.push(committed_batches(&brokers, node, &ends).await);
        }
        assert!(replicas[0] == replicas[1] && replicas[0] == replicas[2], "the logs differ");
        assert_eq!(replicas[0].values().map(|batches| batches.last().unwrap().0).collect::<Vec<_>>(), ends);
    };
    ringwake_runtime::run(story).unwrap();
}

/// Each batch's end, epoch and checksum, by partition.
async fn committed_batches(
    brokers: &LocalCluster,
    node: usize,
    ends: &[Offset],
) -> BTreeMap<usize, Vec<(Offset, i32, Vec<u8>)>> {
    let (mut batches, directory) = (BTreeMap::<_, Vec<_>>::new(), brokers.data_directory(node));
    let inspection = ringwake_log::inspect(&directory, NodeId(node as i32), |name, entry| {
        let Some(rest) = name.strip_prefix(TOPIC) else { return };
        let partition = rest.split(['-', '.']).nth(1).unwrap().parse::<usize>().unwrap();
        if entry.offset < ends[partition] {
            batches.entry(partition).or_default().push((entry.end(), entry.epoch.0, entry.batch.body()[..5].to_vec()));
        }
    });
    inspection.await.unwrap();
    batches
}

#[test]
fn killing_all_three_loses_nothing() {
    under_load(async |run| {
        for _ in 0..2 {
            run.brokers.borrow_mut().end(&ALL, Signal::KILL);
            run.restart(&ALL).await;
        }
    });
}

#[test]
fn each_broker_in_turn_is_killed_and_the_last_loses_its_disk() {
    under_load(async |run| {
        for node in ALL {
            run.brokers.borrow_mut().end(&[node], Signal::KILL);
            run.until_replaced(node).await;
            if node == 3 {
                std::fs::remove_dir_all(run.brokers.borrow().data_directory(node)).unwrap();
            }
            run.restart(&[node]).await;
        }
    });
}

#[test]
fn each_broker_in_turn_is_paused() {
    under_load(async |run| {
        for node in ALL {
            run.brokers.borrow().signal(node, Signal::STOP);
            run.until_replaced(node).await;
            run.brokers.borrow().signal(node, Signal::CONT);
            run.restart(&[]).await;
        }
    });
}

#[test]
fn a_rolling_restart_loses_nothing() {
    under_load(async |run| {
        for node in ALL {
            assert!(run.brokers.borrow_mut().end(&[node], Signal::TERM));
            run.restart(&[node]).await;
        }
    });
}
