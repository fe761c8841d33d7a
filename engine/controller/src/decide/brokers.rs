//! Brokers coming and going.

use std::collections::BTreeMap;

use ringwake_wire::{BrokerEpoch, ErrorCode, LogEnd, NodeId, PartitionId, Refusal};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::election::settle_all;
use crate::settings::{Resource, Settings};
use crate::{Broker, Defaults, Image, Record, Standing};

/// What a broker says of itself when it starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Registration {
    pub node: NodeId,
    pub cluster: Option<Uuid>,
    pub broker: Broker,
    /// The registration that this one follows. A request that was held up cannot undo a later one.
    pub replaces: Option<BrokerEpoch>,
    /// The run that last stopped cleanly, and the logs that are not as it left them.
    pub clean_stop: Option<(BrokerEpoch, Vec<PartitionId>)>,
    pub logs: BTreeMap<PartitionId, LogEnd>,
    /// It once had a log for each of its partitions in this version of the image.
    pub holds_all_up_to: u64,
}

/// `first`, and what follows from it for the partitions.
pub(super) fn with_consequences(
    image: &Image,
    first: Vec<Record>,
    adjust: impl FnMut(PartitionId, &mut crate::Partition),
) -> Vec<Record> {
    let mut after = image.clone();
    first.iter().for_each(|record| after.apply_record(record));
    [first, settle_all(&after, adjust)].concat()
}

/// Starts a broker's new run. Its last one must have been fenced, so it leads nothing in an old epoch.
pub fn register(image: &Image, registration: &Registration) -> Vec<Record> {
    let Registration { node, broker, logs, .. } = registration;
    let previous = image.brokers.get(node);
    assert!(previous.is_none_or(|previous| previous.fenced));
    let new_disk = previous.is_some_and(|previous| previous.directory != broker.directory);
    let clean_stop = registration.clean_stop.as_ref().filter(|(epoch, _)| previous.is_some_and(|p| p.epoch == *epoch));
    let broker = Broker { epoch: BrokerEpoch(image.version + 1), fenced: false, ..broker.clone() };
    with_consequences(image, vec![Record::Broker(*node, broker)], |id, partition| {
        let was_there = partition.created_in <= registration.holds_all_up_to;
        let Some(standing) = partition.eligible.get_mut(node) else { return };
        let altered = clean_stop.map(|(_, altered)| altered.contains(&id));
        let is_gone = new_disk || altered == Some(true) || (was_there && !logs.contains_key(&id));
        *standing = match (logs.get(&id).copied().unwrap_or(LogEnd::EMPTY), *standing) {
            (_, Standing::Trusted) if altered == Some(false) && !is_gone => Standing::Trusted,
            (LogEnd::EMPTY, before) if is_gone || before == Standing::Lost => Standing::Lost,
            (end, _) => Standing::Reported(end),
        };
    })
}

/// Brokers that fail together are fenced together, so that all of them stay eligible.
pub fn set_fenced(image: &Image, nodes: &[NodeId], fenced: bool) -> Vec<Record> {
    let changing = image.brokers.iter().filter(|(node, broker)| nodes.contains(node) && broker.fenced != fenced);
    let records: Vec<_> =
        changing.map(|(node, broker)| Record::Broker(*node, Broker { fenced, ..broker.clone() })).collect();
    if records.is_empty() { records } else { with_consequences(image, records, |_, _| {}) }
}

/// Forgets a broker that has stopped and holds nothing. If it starts again, it joins as a new one.
pub fn remove_broker(image: &Image, node: NodeId) -> Result<Vec<Record>, Refusal> {
    let held = image.partitions().filter(|(_, _, partition)| partition.replicas.contains(&node)).count();
    let refuse = |cause: String| Err(Refusal::new(ErrorCode::InvalidRequest, format!("broker {node} {cause}")));
    match image.brokers.get(&node) {
        None => Err(Refusal::new(ErrorCode::BrokerIdNotRegistered, format!("there is no broker {node}"))),
        Some(_) if held > 0 => refuse(format!("still holds {held} replicas; drain it first")),
        Some(broker) if !broker.fenced => refuse("is running; stop it first".into()),
        Some(_) => {
            Ok(vec![Record::BrokerRemoved(node), Record::Settings(Resource::Broker(Some(node)), Settings::new())])
        }
    }
}

pub fn set_defaults(image: &Image, defaults: Defaults) -> Vec<Record> {
    if image.defaults == defaults {
        vec![]
    } else {
        with_consequences(image, vec![Record::Defaults(defaults)], |_, _| {})
    }
}
