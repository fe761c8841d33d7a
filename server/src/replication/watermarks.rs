//! Learning the high watermarks of the whole cluster, from which a coordinator works out its groups' lag.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use ringwake_controller::peer::{self, Destination};
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::timeout;
use ringwake_wire::{Offset, PartitionId};

use super::protocol::{Hello, Purpose};
use crate::shard::Shard;

const PATIENCE: Duration = Duration::from_secs(1);

/// Those of leaders that do not answer are left out.
pub async fn all_watermarks(shard: &Shard) -> BTreeMap<PartitionId, Offset> {
    let image = shard.image();
    let live = image.brokers.values().filter(|broker| !broker.fenced);
    let asking = live.flat_map(|broker| {
        (0..broker.shards as usize).map(|index| timeout(PATIENCE, ask(shard, &broker.peer_address, index)))
    });
    join_all(asking).await.into_iter().flatten().flatten().flatten().collect()
}

async fn ask(shard: &Shard, address: &Address, index: usize) -> io::Result<Vec<(PartitionId, Offset)>> {
    let socket = peer::connect(address, Destination::Shard(index), &shard.config.security.trust).await?;
    socket.send(peer::encode(&Hello { cluster: shard.cluster, purpose: Purpose::Watermarks }).finish()).await?;
    peer::decode(&mut super::frame_reader(shard).next(&socket).await?.bytes)
}

pub async fn serve(shard: &Shard, socket: &Socket) -> io::Result<()> {
    let led = shard.all_partitions().into_iter().filter(|partition| partition.leading().is_some());
    let watermarks: Vec<_> = led.map(|partition| (partition.id, partition.log.high_watermark())).collect();
    socket.send(peer::encode(&watermarks).finish()).await
}
