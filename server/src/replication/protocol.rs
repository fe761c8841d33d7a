//! The messages between a follower's shard and a leader's. Each frame holds a list of them; an empty list is a sign
//! of life. Every message names the leader epoch that it belongs to, and is dropped in any other.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use ringwake_controller::peer;
use ringwake_log::Survivors;
use ringwake_replica::{Bounds, EpochStart, History};
use ringwake_runtime::buffer::Counter;
use ringwake_wire::batch::{Batch, Entry};
use ringwake_wire::codec::malformed;
use ringwake_wire::frame::Frame;
use ringwake_wire::{BrokerEpoch, Epoch, LogEnd, NodeId, Offset, PartitionId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub cluster: Uuid,
    pub purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
pub enum Purpose {
    /// A connection with a higher run and serial replaces one with a lower.
    Follow { node: NodeId, run: BrokerEpoch, serial: u64 },
    /// Asks any replica for one [`Salvage`] from this range.
    Repair(PartitionId, Range<Offset>),
    /// Asks for the high watermark of each partition that the shard leads.
    Watermarks,
    /// Carries the questions of transactions.
    Questions,
}

#[derive(Serialize, Deserialize)]
pub struct Salvage {
    /// The epoch that the replica has at the range's start, readable or not, if its log reaches that far.
    pub first_epoch: Option<Epoch>,
    pub batches: Vec<Described>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Follow {
    pub partition: PartitionId,
    pub epoch: Epoch,
    pub end: LogEnd,
    pub flushed: Offset,
    pub bounds: Bounds,
}

#[derive(Serialize, Deserialize)]
pub enum FromFollower {
    Follow(Follow),
    Flushed { partition: PartitionId, epoch: Epoch, flushed: Offset, bounds: Bounds },
    Unfollow(PartitionId),
}

#[derive(Serialize, Deserialize)]
pub struct FromLeader {
    pub partition: PartitionId,
    pub epoch: Epoch,
    pub news: News,
}

impl FromLeader {
    /// Whether a log that ends at `log_end` can be reshaped as this asks.
    pub fn is_possible(&self, log_end: Offset) -> bool {
        // Far enough from the largest number that adding a batch cannot overflow.
        let offsets = Offset(0)..Offset(1 << 62);
        match &self.news {
            News::Diverged(end) => offsets.contains(&end.offset),
            News::Hole { end, .. } => log_end < *end && offsets.contains(end),
            News::Afresh { first, .. } => offsets.contains(first),
            News::Records { .. } | News::Bounds(_) | News::Survivors(_) => true,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum News {
    /// The batches' bodies follow the frame's messages, in order.
    Records { high_watermark: Offset, batches: Vec<Described> },
    /// The leader's largest epoch that is not above the follower's last, and its end.
    Diverged(LogEnd),
    /// No replica can read the records from the follower's end up to here, which are of these epochs.
    Hole { end: Offset, epochs: Vec<EpochStart> },
    /// The leader's own, each time they change.
    Bounds(Bounds),
    /// Comes before bounds in which the leader has compacted further.
    Survivors(Survivors),
    /// The follower must drop its log and go on from `first`, before which lies this history.
    Afresh { first: Offset, history: Box<History>, bounds: Bounds },
}

#[derive(Serialize, Deserialize)]
pub struct Described {
    offset: Offset,
    epoch: Epoch,
    max_timestamp: i64,
    length: u32,
}

pub fn describe(entries: &[Entry]) -> Vec<Described> {
    let describe = |Entry { offset, epoch, batch }: &Entry| Described {
        offset: *offset,
        epoch: *epoch,
        max_timestamp: batch.max_timestamp(),
        length: batch.body().len() as u32,
    };
    entries.iter().map(describe).collect()
}

/// A frame of `message` followed by the bodies of the entries that it describes.
pub fn encode(message: &impl Serialize, entries: &[Entry], copied: &Counter) -> Vec<Bytes> {
    let mut frame = peer::encode(message);
    entries.iter().for_each(|entry| frame.payload(entry.batch.body()));
    copied.add(frame.copied());
    frame.finish()
}

impl Described {
    /// Takes the batch's body off the front of what is left of a frame, and checks it.
    pub fn take_from(&self, frame: &mut Frame) -> io::Result<Entry> {
        let body = frame.bytes.split_to(frame.bytes.len().min(self.length as usize));
        let batch = Batch::verified(body, self.max_timestamp, frame.backing)
            .ok_or_else(|| malformed("a batch arrived damaged"))?;
        Ok(Entry { offset: self.offset, epoch: self.epoch, batch })
    }
}
