//! What the log says of the controller's decisions.

use crate::{Image, Record};

/// Logs a committed decision.
pub fn report(before: &Image, records: &[Record]) {
    const LISTED_PARTITIONS: usize = 20;
    let mut listed = 0;
    for record in records {
        match record {
            Record::Broker(node, broker) if broker.fenced => tracing::info!("broker {node} is fenced"),
            Record::Broker(node, _) => tracing::info!("broker {node} is in service"),
            Record::Settings(resource, settings) => tracing::info!("the settings of {resource:?} are now {settings:?}"),
            Record::Topic(topic) if before.topics.contains_key(&topic.id) => {
                tracing::info!("topic {} now has {} partitions", topic.name, topic.partitions.len())
            }
            Record::Topic(topic) => {
                tracing::info!("created topic {} with {} partitions", topic.name, topic.partitions.len())
            }
            Record::TopicDeleted(id) => tracing::info!("deleted topic {}", before.topics[id].name),
            Record::Partition(id, after) => {
                let (topic, was) = before.partition(*id).expect("decided on this image");
                let (name, index, epoch, isr) = (&topic.name, id.index, after.epoch, &after.isr);
                match after.leader {
                    Some(leader) if after.last_unclean_epoch != was.last_unclean_epoch => tracing::warn!(
                        event = "unclean_election",
                        "{name}-{index}: {leader} leads by unclean election, and committed records may be lost"
                    ),
                    _ if epoch == was.epoch || listed == LISTED_PARTITIONS => continue,
                    Some(leader) => tracing::info!(
                        event = "election",
                        "{name}-{index}: {leader} leads in epoch {epoch}, ISR {isr:?}"
                    ),
                    None => tracing::warn!("{name}-{index}: offline until one of {:?} can lead", after.eligible.keys()),
                }
                listed = LISTED_PARTITIONS.min(listed + 1);
            }
            Record::Founded(_) | Record::Defaults(_) | Record::NextProducerId(_) => {}
        }
    }
}
