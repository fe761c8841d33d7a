//! Keeps a client's idea of one topic's leaders fresh, and a task running for each broker.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringwake_runtime::sync::Event;
use ringwake_runtime::{Task, sleep, timeout};
use ringwake_wire::NodeId;
use ringwake_wire::client::Cluster;

/// The pause before a failed request is sent again, and between two looks at the metadata.
pub const BACKOFF: Duration = Duration::from_millis(10);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub struct Router {
    pub cluster: Rc<Cluster>,
    pub topic: String,
    /// Notified when leaders may have changed, and by the owner when it has work for its tasks.
    pub changed: Event,
    is_stale: Cell<bool>,
    stale: Event,
}

impl Router {
    /// `cluster` must have described the topic. The router makes connections of its own.
    pub fn new(cluster: &Cluster, topic: &str) -> Self {
        let (changed, is_stale, stale) = Default::default();
        Self { cluster: cluster.fork(), topic: topic.into(), changed, is_stale, stale }
    }

    pub fn leader(&self, partition: usize) -> Option<NodeId> {
        self.cluster.leader(&self.topic, partition as i32).map(|(leader, _)| leader)
    }

    pub fn mark_stale(&self) {
        self.is_stale.set(true);
        self.stale.notify();
    }

    /// Also refreshes while `is_stuck`, since a leader that has fallen silent gives no error.
    pub async fn run(&self, is_stuck: impl Fn() -> bool, start_for: impl Fn(NodeId) -> Task) {
        let mut tasks = BTreeMap::new();
        loop {
            for broker in self.cluster.brokers() {
                tasks.entry(broker).or_insert_with(|| start_for(broker));
            }
            timeout(CHECK_INTERVAL, self.stale.wait_until(|| self.is_stale.get())).await;
            if self.is_stale.take() || is_stuck() {
                let before = self.cluster.known_partitions(&self.topic);
                self.is_stale.set(self.cluster.refresh(&[&self.topic]).await.is_err());
                if self.cluster.known_partitions(&self.topic) == before {
                    self.cluster.ask_another();
                    sleep(BACKOFF).await;
                }
                self.changed.notify();
            }
        }
    }
}
