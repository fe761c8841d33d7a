//! Fetching a damaged range from whichever other replica has it, leader or not.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use ringwake_controller::peer::{self, Destination};
use ringwake_log::ReadError;
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::{sleep, spawn, timeout};
use ringwake_wire::batch::Entry;
use ringwake_wire::{Epoch, Offset, PartitionId};

use super::protocol::{self, Hello, Purpose, Salvage};
use crate::shard::{Partition, Shard};

const PIECE_BYTES: usize = 4 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Search {
    /// No other replica has these records at all.
    NeverReplicated,
    NoGoodCopy,
    SomeDidNotAnswer,
    Mended,
}

/// Starts to repair the partition's damaged ranges, if it has any, and goes on until it has none.
pub fn repair(shard: &Rc<Shard>, partition: Rc<Partition>) {
    if partition.log.damaged().is_empty() || partition.repairing.replace(true) {
        return;
    }
    let shard = shard.clone();
    let repair = async move {
        while !partition.log.damaged().is_empty() && shard.partition(partition.id).is_some() {
            let mut best = Search::NeverReplicated;
            for range in partition.log.damaged() {
                let epoch = partition.leading().map(|leading| leading.rules.epoch());
                let search = search_peers(&shard, &partition, &range).await;
                if let Some(epoch) = epoch.filter(|_| search == Search::NeverReplicated) {
                    give_up_uncommitted(&shard, &partition, epoch, range.start);
                }
                best = best.max(search);
            }
            if best <= Search::NoGoodCopy && !partition.repair_was_tried.replace(true) {
                for range in partition.log.damaged() {
                    tracing::error!("{partition}: {}, and no other replica has them", ReadError::Damaged(range));
                }
            }
            if best != Search::Mended {
                sleep(RETRY_PAUSE).await;
            }
        }
        partition.repairing.set(false);
        partition.repair_was_tried.set(false);
    };
    spawn(repair).detach();
}

/// No follower can get past damage that only the leader has, so nothing would ever be committed again. The leader
/// cuts its log there, in a new epoch, since the same offsets will hold other records.
fn give_up_uncommitted(shard: &Shard, partition: &Partition, epoch: Epoch, from: Offset) {
    shard.lead(partition, |leading| {
        let rules = &mut leading.rules;
        if rules.epoch() == epoch && rules.assignment().min_isr > 1 && from >= rules.high_watermark() {
            partition.hopeless_from.set(Some((epoch, from)));
            rules.hand_over(shard.config.node);
        }
    });
}

async fn search_peers(shard: &Shard, partition: &Partition, range: &Range<Offset>) -> Search {
    let (image, id, mut search) = (shard.image(), partition.id, Search::NeverReplicated);
    let Some((_, state)) = image.partition(id) else { return Search::SomeDidNotAnswer };
    let own_epoch = partition.log.history().epochs.epoch_at(range.start);
    for node in state.replicas.iter().filter(|node| **node != shard.config.node) {
        let (address, owner) =
            (&image.brokers[node].peer_address, image.shard_of(state, *node).expect("it is a replica"));
        match timeout(FETCH_TIMEOUT, fetch(shard, address, owner, id, range.clone())).await {
            Some(Ok((_, entries))) if partition.log.repair(&entries).await => {
                let (first, last) = (entries[0].offset, entries[entries.len() - 1].end() + -1);
                tracing::warn!(event = "repair", "{partition}: repaired offsets {first} to {last} from broker {node}");
                return Search::Mended;
            }
            Some(Ok((first_epoch, _))) if first_epoch == Some(own_epoch) => search = search.max(Search::NoGoodCopy),
            Some(Ok(_)) => {}
            _ => search = Search::SomeDidNotAnswer,
        }
    }
    search
}

async fn fetch(
    shard: &Shard,
    address: &Address,
    owner: usize,
    id: PartitionId,
    range: Range<Offset>,
) -> io::Result<(Option<Epoch>, Vec<Entry>)> {
    let socket = peer::connect(address, Destination::Shard(owner)).await?;
    socket.send(peer::encode(&Hello { cluster: shard.cluster, purpose: Purpose::Repair(id, range) }).finish()).await?;
    let mut frame = super::frame_reader(shard).next(&socket).await?;
    let Salvage { first_epoch, batches } = peer::decode(&mut frame.bytes)?;
    Ok((first_epoch, batches.iter().map(|batch| batch.take_from(&mut frame)).collect::<io::Result<_>>()?))
}

/// Sends the first consecutive run of the range that this replica can read.
pub async fn serve(shard: &Shard, socket: &Socket, id: PartitionId, mut range: Range<Offset>) -> io::Result<()> {
    let log = shard.partition(id).ok_or(io::ErrorKind::NotFound)?.log.clone();
    let first_epoch = (range.start < log.end()).then(|| log.history().epochs.epoch_at(range.start));
    let (mut entries, mut bytes) = (vec![], 0);
    while bytes < PIECE_BYTES && range.start < range.end.min(log.end()) {
        match log.read(range.clone(), PIECE_BYTES - bytes).await {
            Ok(read) => {
                range.start = read.last().map_or(range.end, Entry::end);
                bytes += read.iter().map(|entry| entry.batch.size()).sum::<usize>();
                entries.extend(read);
            }
            Err(ReadError::Damaged(damaged)) if entries.is_empty() => range.start = damaged.end,
            Err(ReadError::Damaged(_)) => break,
            Err(error) => return Err(io::Error::other(error)),
        }
    }
    let salvage = Salvage { first_epoch, batches: protocol::describe(&entries) };
    socket.send(protocol::encode(&salvage, &entries, &shard.metrics.copied_bytes)).await
}
