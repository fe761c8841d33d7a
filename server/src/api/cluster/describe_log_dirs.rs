//! DescribeLogDirs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::rc::Rc;

use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};
use ringwake_controller::acl::Operation;
use ringwake_runtime::fs;
use ringwake_wire::codec::{text, topic_name};

use crate::api::routing::on_every_shard;
use crate::api::{Api, Context};
use crate::shard::Shard;

impl Api for DescribeLogDirsRequest {
    const SERVED: RangeInclusive<i16> = 1..=5;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeLogDirsResponse {
        if let Err(refusal) = context.rights().check_cluster(Operation::Describe) {
            return DescribeLogDirsResponse::default().with_error_code(refusal.code);
        }
        let named = self
            .topics
            .iter()
            .flatten()
            .flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic.as_str(), *index)));
        let (named, mut by_topic): (BTreeSet<_>, _) = (named.collect(), BTreeMap::<_, Vec<_>>::new());
        let sizes = |shard: Rc<Shard>| async move {
            Vec::from_iter(
                shard
                    .all_partitions()
                    .iter()
                    .map(|partition| (partition.topic_name.clone(), partition.id.index, partition.log.size())),
            )
        };
        let mut sizes = on_every_shard(context, sizes).await.concat();
        sizes.retain(|(name, index, _)| self.topics.is_none() || named.contains(&(name, *index)));
        sizes.sort();
        for (name, index, size) in sizes {
            by_topic
                .entry(name)
                .or_default()
                .push(DescribeLogDirsPartition::default().with_partition_index(index).with_partition_size(size as i64));
        }
        let topics = by_topic.into_iter().map(|(name, partitions)| {
            DescribeLogDirsTopic::default().with_name(topic_name(&name)).with_partitions(partitions)
        });
        let directory = &context.shard.config.data_directory;
        let (space, signed) = (fs::space(directory).await, |bytes: u64| bytes.try_into().unwrap_or(i64::MAX));
        let (total, usable) = space.map_or((-1, -1), |space| (signed(space.total_bytes), signed(space.usable_bytes)));
        let path = std::path::absolute(directory).unwrap_or(directory.clone());
        let result = DescribeLogDirsResult::default()
            .with_log_dir(text(path.display().to_string()))
            .with_topics(topics.collect());
        DescribeLogDirsResponse::default().with_results(vec![result.with_total_bytes(total).with_usable_bytes(usable)])
    }
}
