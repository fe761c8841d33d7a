//! Pacing the copying of old records to replicas that are being added, or that their topic lists as throttled.
//!
//! The leader keeps to both its own rate and the follower's, so a link never stalls for the partitions that are in
//! sync. Brokers that feed the same new replica share its rate equally.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringwake_controller::Image;
use ringwake_controller::settings::{FOLLOWER_THROTTLE, LEADER_THROTTLE, Resource};
use ringwake_runtime::sleep;
use ringwake_wire::NodeId;

use crate::rate::Bucket;
use crate::shard::{Partition, Shard};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// One read takes what the rate allows in this time, and no more than that is saved up.
const BURST_SECONDS: f64 = 0.1;

/// The rates that apply to one follower of one partition.
#[derive(Clone, Copy)]
pub struct Throttle {
    follower: NodeId,
    by_leader: bool,
    by_follower: bool,
}

#[derive(Default)]
pub struct Pacer {
    /// This broker's own is under `None`.
    buckets: BTreeMap<Option<NodeId>, Bucket>,
    /// The image's version, and the brokers that feed each broker's new replicas in it.
    feeders: (u64, BTreeMap<NodeId, BTreeSet<NodeId>>),
}

impl Throttle {
    pub fn of(shard: &Shard, partition: &Partition, follower: NodeId) -> Option<Self> {
        (!partition.leading()?.rules.awaits(follower)).then_some(())?;
        let (policy, index) = (shard.policy(partition.id.topic)?, partition.id.index);
        let is_newcomer = shard.image().partition(partition.id)?.1.is_newcomer(follower);
        let by_leader = is_newcomer || policy.throttled_leaders.has(index, shard.config.node);
        let by_follower = is_newcomer || policy.throttled_followers.has(index, follower);
        (by_leader || by_follower).then_some(Self { follower, by_leader, by_follower })
    }

    fn buckets(self) -> impl Iterator<Item = Option<NodeId>> {
        self.by_leader.then_some(None).into_iter().chain(self.by_follower.then_some(Some(self.follower)))
    }

    /// Waits until the rates allow more, and gives how much to read.
    pub async fn wait(self, shard: &Shard) -> usize {
        loop {
            match shard.mesh.call(0, move |shard, reply| reply.send(shard.pacer.borrow_mut().allow(shard, self))).await
            {
                Some(Some(bytes)) => return bytes,
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }

    pub fn charge(self, shard: &Shard, bytes: usize) {
        shard.mesh.post(0, move |shard| {
            let buckets = &mut shard.pacer.borrow_mut().buckets;
            self.buckets().for_each(|key| buckets.entry(key).or_default().owed += bytes as f64);
        });
    }
}

impl Pacer {
    fn allow(&mut self, shard: &Shard, throttle: Throttle) -> Option<usize> {
        let (image, mut least_rate, mut is_owing) = (shard.image(), f64::MAX, false);
        for key in throttle.buckets() {
            let rate = match key {
                None => shard.setting(LEADER_THROTTLE) as f64,
                Some(follower) => {
                    follower_rate(shard, &image, follower) as f64 / self.feeder_count(&image, follower) as f64
                }
            };
            let bucket = self.buckets.entry(key).or_default();
            bucket.settle(rate, BURST_SECONDS);
            (least_rate, is_owing) = (least_rate.min(rate), is_owing || bucket.owed > 0.0);
        }
        (!is_owing).then_some((least_rate * BURST_SECONDS) as usize)
    }

    fn feeder_count(&mut self, image: &Image, follower: NodeId) -> usize {
        let (version, feeders) = &mut self.feeders;
        if std::mem::replace(version, image.version) != image.version {
            feeders.clear();
            for (_, _, state) in image.partitions() {
                for node in state.replicas.iter().filter(|node| state.is_newcomer(**node) && !state.isr.contains(node))
                {
                    feeders.entry(*node).or_default().extend(state.leader);
                }
            }
        }
        feeders.get(&follower).map_or(1, |leaders| leaders.len().max(1))
    }
}

fn follower_rate(shard: &Shard, image: &Image, follower: NodeId) -> u64 {
    let set_for = |node| image.settings.get(&Resource::Broker(node))?.get(FOLLOWER_THROTTLE);
    let given = set_for(Some(follower)).or(set_for(None)).or(shard.config.changeable.get(FOLLOWER_THROTTLE));
    let default = Resource::Broker(None).setting(FOLLOWER_THROTTLE).expect("it is in the table").default;
    given.map_or(default, String::as_str).parse().expect("settings are checked when they are set")
}
