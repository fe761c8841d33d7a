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
use ringwake_wire::{Offset, PartitionId};

use super::protocol::{self, Described, Hello, Purpose};
use crate::shard::{Partition, Shard};

const PIECE_BYTES: usize = 4 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Starts to repair the partition's damaged ranges, if it has any, and goes on until it has none.
pub fn repair(shard: &Rc<Shard>, partition: Rc<Partition>) {
    if partition.log.damaged().is_empty() || partition.repairing.replace(true) {
        return;
    }
    let shard = shard.clone();
    let repair = async move {
        while !partition.log.damaged().is_empty() && shard.partition(partition.id).is_some() {
            let (mended_any, all_answered) = ask_every_peer(&shard, &partition).await;
            if !mended_any {
                if all_answered && !partition.repair_was_tried.replace(true) {
                    for range in partition.log.damaged() {
                        tracing::error!("{partition}: {}, and no other replica has them", ReadError::Damaged(range));
                    }
                }
                sleep(RETRY_PAUSE).await;
            }
        }
        partition.repairing.set(false);
        partition.repair_was_tried.set(false);
    };
    spawn(repair).detach();
}

/// Returns whether anything was mended, and whether every peer answered.
async fn ask_every_peer(shard: &Shard, partition: &Partition) -> (bool, bool) {
    let (image, id, mut all_answered) = (shard.image(), partition.id, true);
    let Some((_, state)) = image.partition(id) else { return (false, false) };
    for node in state.replicas.iter().filter(|node| **node != shard.config.node) {
        let (address, owner) =
            (&image.brokers[node].peer_address, image.shard_of(state, *node).expect("it is a replica"));
        for range in partition.log.damaged() {
            let Some(Ok(entries)) = timeout(FETCH_TIMEOUT, fetch(shard, address, owner, id, range)).await else {
                all_answered = false;
                break;
            };
            if partition.log.repair(&entries).await {
                let (first, last) = (entries[0].offset, entries[entries.len() - 1].end() + -1);
                tracing::warn!(event = "repair", "{partition}: repaired offsets {first} to {last} from broker {node}");
                return (true, all_answered);
            }
        }
    }
    (false, all_answered)
}

async fn fetch(
    shard: &Shard,
    address: &Address,
    owner: usize,
    id: PartitionId,
    range: Range<Offset>,
) -> io::Result<Vec<Entry>> {
    let socket = peer::connect(address, Destination::Shard(owner)).await?;
    socket.send(peer::encode(&Hello { cluster: shard.cluster, purpose: Purpose::Repair(id, range) }).finish()).await?;
    let mut frame = super::frame_reader(shard).next(&socket).await?;
    peer::decode::<Vec<Described>>(&mut frame.bytes)?.iter().map(|batch| batch.take_from(&mut frame)).collect()
}

/// Sends the first consecutive run of the range that this replica can read.
pub async fn serve(shard: &Shard, socket: &Socket, id: PartitionId, mut range: Range<Offset>) -> io::Result<()> {
    let log = shard.partition(id).ok_or(io::ErrorKind::NotFound)?.log.clone();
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
    socket.send(protocol::encode(&protocol::describe(&entries), &entries, &shard.metrics.copied_bytes)).await
}
