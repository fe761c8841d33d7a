//! What a broker's shards hold at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use ringwake_controller::Image;
use ringwake_runtime::mesh::Mesh;
use ringwake_runtime::{Timings, spawn};
use ringwake_wire::{NodeId, Offset, PartitionId};

use super::Tallies;
use crate::groups::Group;
use crate::internal::Internal;
use crate::replication::all_watermarks;
use crate::shard::{Reply, Shard};

type Watermarks = Arc<BTreeMap<PartitionId, Offset>>;

#[derive(Default)]
pub struct Census {
    pub image: Arc<Image>,
    pub tallies: Tallies,
    pub flush_times: Timings,
    pub appended_bytes: u64,
    pub copied_bytes: u64,
    pub is_short_of_space: bool,
    pub replicas: u64,
    pub leaders: u64,
    pub damaged: u64,
    /// The most that any partition led here holds past its last stable offset.
    pub unstable_records: u64,
    pub bytes_by_topic: BTreeMap<String, u64>,
    /// For each follower, the most that it has yet to flush of any partition led here.
    pub follower_lags: BTreeMap<NodeId, i64>,
    /// By group and topic.
    pub group_lags: Vec<(String, String, i64)>,
}

/// One for each shard.
pub async fn take(shards: &Rc<Mesh<Shard>>, count: usize) -> Vec<Census> {
    let learn = |shard: &Rc<Shard>, reply: Reply<Watermarks>| {
        let (shard, has_groups) = (shard.clone(), shard.image().topic_named(Internal::Groups.name()).is_some());
        spawn(async move { reply.send(if has_groups { all_watermarks(&shard).await.into() } else { Arc::default() }) })
            .detach();
    };
    let watermarks = shards.call(0, learn).await.unwrap_or_default();
    let ask = |index| {
        let watermarks = watermarks.clone();
        shards.call(index, move |shard, reply| {
            let shard = shard.clone();
            spawn(async move { reply.send(of_shard(&shard, &watermarks).await) }).detach();
        })
    };
    join_all((0..count).map(ask)).await.into_iter().flatten().collect()
}

async fn of_shard(shard: &Shard, watermarks: &Watermarks) -> Census {
    let image = shard.image();
    let lags = shard.list_groups(|id, group| Some(lags_of(id, group, &image, watermarks))).await;
    let mut census = Census {
        image,
        tallies: shard.tallies.borrow().clone(),
        flush_times: shard.flush_times(),
        appended_bytes: shard.metrics.appended_bytes.get(),
        copied_bytes: shard.metrics.copied_bytes.get(),
        is_short_of_space: shard.is_short_of_space(),
        group_lags: lags.unwrap_or_default().concat(),
        ..Census::default()
    };
    for partition in shard.all_partitions() {
        let log = &partition.log;
        census.replicas += 1;
        census.damaged += u64::from(!log.damaged().is_empty());
        *census.bytes_by_topic.entry(partition.topic_name.clone()).or_default() += log.size();
        let Some(leading) = partition.leading() else { continue };
        census.leaders += 1;
        census.unstable_records = census.unstable_records.max((log.high_watermark() - log.last_stable()).max(0) as u64);
        for subscription in &leading.subscriptions {
            let most = census.follower_lags.entry(subscription.follower).or_default();
            *most = (log.end() - subscription.flushed.get().max(log.start())).max(*most);
        }
    }
    census
}

/// A topic is left out while any of its partitions' ends is unknown, since the sum would be too low.
fn lags_of(id: &str, group: &Group, image: &Image, watermarks: &Watermarks) -> Vec<(String, String, i64)> {
    let of_topic = |(name, indexes): (&str, BTreeSet<i32>)| {
        let lag = |index| {
            let committed = group.offsets.get(image, name, index)?;
            let end = watermarks.get(&PartitionId { topic: committed.topic, index })?;
            Some(if committed.offset < Offset(0) { 0 } else { (*end - committed.offset).max(0) })
        };
        Some((id.to_owned(), name.to_owned(), indexes.into_iter().map(lag).sum::<Option<i64>>()?))
    };
    group.offsets.partitions(image, false).into_iter().filter_map(of_topic).collect()
}
