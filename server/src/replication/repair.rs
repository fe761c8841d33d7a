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

/// Starts to repair the partition's damaged ranges and to read what they hid, and goes on until it is whole.
pub fn repair(shard: &Rc<Shard>, partition: Rc<Partition>) {
    if partition.is_whole() || partition.repairing.replace(true) {
        return;
    }
    let shard = shard.clone();
    let repair = async move {
        while !partition.is_whole() && shard.partition(partition.id).is_some_and(|held| Rc::ptr_eq(&held, &partition)) {
            let (mut mended_any, mut beyond_repair) = (false, vec![]);
            // Damage below the start is let go of instead.
            partition.log.raise_start(partition.log.start());
            for range in partition.log.damaged().into_iter().filter(|range| range.end > partition.log.start()) {
                let epoch = partition.leading().map(|leading| leading.rules.epoch());
                match search_peers(&shard, &partition, &range).await {
                    Search::Mended => mended_any = true,
                    Search::SomeDidNotAnswer => {
                        beyond_repair.extend(partition.is_beyond_repair(&range).then_some(range))
                    }
                    Search::NeverReplicated if give_up_uncommitted(&shard, &partition, epoch, range.start) => {}
                    Search::NeverReplicated | Search::NoGoodCopy => beyond_repair.push(range),
                }
            }
            for range in beyond_repair.iter().filter(|range| !partition.is_beyond_repair(range)) {
                tracing::error!("{partition}: {}, and no other replica has them", ReadError::Damaged(range.clone()));
            }
            partition.beyond_repair.replace(beyond_repair);
            if !partition.log.knows_transactions() {
                partition.log.replay_transactions(|range| partition.is_beyond_repair(range)).await;
                partition.wake_waiters();
            }
            if !mended_any && !partition.is_whole() {
                sleep(RETRY_PAUSE).await;
            }
        }
        partition.repairing.set(false);
    };
    spawn(repair).detach();
}

/// Damage that only the leader has and that was never committed need not become a hole that consumers meet. The
/// leader cuts its log there, in a new epoch, since the same offsets will hold other records. `epoch` is the one
/// that it led in when the peers were asked. Returns whether the range is of that kind.
fn give_up_uncommitted(shard: &Shard, partition: &Partition, epoch: Option<Epoch>, from: Offset) -> bool {
    let image = shard.image();
    let needs_copies = image.partition(partition.id).is_some_and(|(topic, state)| image.min_isr(topic, state) > 1);
    let is_uncommitted = needs_copies && from >= partition.log.high_watermark();
    shard.lead(partition, |leading| {
        if is_uncommitted && epoch == Some(leading.rules.epoch()) {
            partition.planned_cut.set(Some((leading.rules.epoch(), from)));
            leading.rules.hand_over(shard.config.node);
        }
    });
    is_uncommitted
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
    let socket = peer::connect(address, Destination::Shard(owner), &shard.config.security.trust).await?;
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
            Err(ReadError::Expired) if entries.is_empty() => range.start = log.first_stored(),
            Err(ReadError::Damaged(_) | ReadError::Expired) => break,
            Err(error) => return Err(io::Error::other(error)),
        }
    }
    let salvage = Salvage { first_epoch, batches: protocol::describe(&entries) };
    socket.send(protocol::encode(&salvage, &entries, &shard.metrics.copied_bytes)).await
}
