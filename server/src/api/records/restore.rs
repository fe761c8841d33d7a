//! A Produce request from `ringwake restore`, whose batches keep their offsets.

use std::io;
use std::ops::Range;

use kafka_protocol::messages::ProduceRequest;
use ringwake_controller::acl::{Kind, Operation};
use ringwake_runtime::{now, yield_now};
use ringwake_wire::codec::malformed;
use ringwake_wire::compression::Codec;
use ringwake_wire::restore::{cost_bytes, lay_out};
use ringwake_wire::{Offset, Refusal};

use super::produce::internal_topic;
use crate::api::routing::{route, scatter_each};
use crate::api::{Context, admin_timeout};
use crate::internal::Internal;
use crate::shard::{Receipt, Shard};

/// Plain batches are checked this many at a time before the shard's other work gets a turn.
const BATCHES_PER_TURN: usize = 64;

pub async fn restore(
    context: &Context,
    request: &mut ProduceRequest,
    offsets: Range<Offset>,
) -> io::Result<Result<Receipt, Refusal>> {
    let deadline = now() + admin_timeout(request.timeout_ms);
    let [data] = &mut request.topic_data[..] else { return Err(malformed("a restore is for one topic")) };
    let [partition] = &mut data.partition_data[..] else { return Err(malformed("a restore is for one partition")) };
    let cost = cost_bytes(partition.records.as_ref().map_or(0, |records| records.len()), &offsets);
    let _memory = context.shard.budgets.restores.acquire(cost).await;
    let checked = async {
        if Internal::named(&data.name).is_some() {
            return Err(internal_topic());
        }
        context.rights().check(Operation::Alter, Kind::Topic, &data.name)?;
        let image = context.shard.image();
        let route = route(
            context,
            &image,
            context.rights().topic(Operation::Write, &image, &data.name, None),
            partition.index,
        )?;
        let mut entries = lay_out(partition.records.take().unwrap_or_default(), offsets)?;
        for (place, entry) in entries.iter_mut().enumerate() {
            if place % BATCHES_PER_TURN == 0 || entry.batch.codec() != Some(Codec::None) {
                yield_now().await;
            }
            entry.batch = entry.batch.restored(context.shard.config.memory.max_decompressed_bytes())?;
        }
        Ok((route, (entries, deadline)))
    };
    Ok(scatter_each(context, vec![checked.await], Shard::restore).await.remove(0))
}
