//! What the log says of the controller's decisions.

use crate::{Image, Partition, Record};

/// Logs a committed decision.
pub fn report(before: &Image, records: &[Record]) {
    const LISTED_PARTITIONS: usize = 20;
    let (mut listed, mut unlisted) = (0, 0);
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
            Record::Credential(user, hash, new) => {
                tracing::info!(
                    "{} the {} credential of {user:?}",
                    if new.is_some() { "set" } else { "deleted" },
                    hash.mechanism()
                )
            }
            Record::Acl(acl, is_present) => tracing::info!("{} {acl:?}", if *is_present { "added" } else { "removed" }),
            Record::Quota(entity, direction, rate) => tracing::info!("the {direction} of {entity:?} is now {rate:?}"),
            Record::BrokerRemoved(node) => tracing::info!("broker {node} is removed"),
            Record::Partition(id, after) => {
                let (topic, was) = before.partition(*id).expect("decided on this image");
                let name = format_args!("{}-{}", topic.name, id.index);
                if let Some(leader) = after.leader.filter(|_| after.last_unclean_epoch != was.last_unclean_epoch) {
                    tracing::warn!(
                        event = "unclean_election",
                        "{name}: {leader} leads by unclean election, and committed records may be lost"
                    );
                } else if listed < LISTED_PARTITIONS {
                    listed += usize::from(report_partition(name, was, after, &records[0]));
                } else {
                    unlisted += 1;
                }
            }
            Record::Founded { .. } | Record::Defaults(_) | Record::NextProducerId(_) => {}
        }
    }
    if unlisted > 0 {
        tracing::info!("the same decision changed {unlisted} more partitions");
    }
}

/// Returns whether it logged anything. A decision's `first` record is the cause of the others.
fn report_partition(name: std::fmt::Arguments<'_>, was: &Partition, after: &Partition, first: &Record) -> bool {
    let (epoch, isr, has_moved) = (
        after.epoch,
        &after.isr,
        after.reassignment.is_none() && (was.reassignment.is_some() || was.replicas != after.replicas),
    );
    let cause = match first {
        Record::Broker(node, broker) if broker.fenced => format!("broker {node} was fenced"),
        Record::Broker(node, _) => format!("broker {node} is back"),
        Record::Partition(..) => "the last leader or an operator asked".into(),
        _ => "a setting changed".into(),
    };
    match after.leader {
        _ if has_moved => {
            tracing::info!(event = "reassignment", "{name}: its move has ended on {:?}, ISR {isr:?}", after.replicas)
        }
        _ if after.target() != was.target() => {
            tracing::info!("{name}: moving from {:?} to {:?}", was.replicas, after.target())
        }
        _ if epoch == was.epoch => return false,
        Some(leader) => {
            tracing::info!(event = "election", "{name}: {leader} leads in epoch {epoch}, ISR {isr:?}, since {cause}")
        }
        None => tracing::warn!("{name}: offline since {cause}, until one of {:?} can lead", after.eligible.keys()),
    }
    true
}
