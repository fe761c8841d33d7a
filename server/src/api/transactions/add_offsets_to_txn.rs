//! AddOffsetsToTxn, which adds a group's partition of the internal topic.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};
use ringwake_controller::acl::{Kind, Operation};
use ringwake_wire::{ErrorCode, Producer};

use super::{ask, check_id, fencing_code};
use crate::api::groups::create_internal_topic;
use crate::api::{Api, Context};
use crate::internal::Internal;

const FENCED_FROM: i16 = 2;

impl Api for AddOffsetsToTxnRequest {
    const SERVED: RangeInclusive<i16> = 0..=4;

    async fn answer(self, context: &Context, version: i16) -> AddOffsetsToTxnResponse {
        let adding = async {
            check_id(context, Operation::Write, &self.transactional_id)?;
            context.rights().check(Operation::Read, Kind::Group, &self.group_id)?;
            create_internal_topic(context, Internal::Groups.name()).await;
            let (image, producer) = (context.shard.image(), Producer::new(*self.producer_id, self.producer_epoch));
            let partition =
                Internal::Groups.partition_for(&image, &self.group_id).ok_or(ErrorCode::CoordinatorNotAvailable)?;
            ask(context, Operation::Write, &self.transactional_id, move |transaction, turn| {
                transaction.add(turn, producer, &[partition], image.version)
            })
            .await
        };
        AddOffsetsToTxnResponse::default().with_error_code(fencing_code(&adding.await, version >= FENCED_FROM))
    }
}
