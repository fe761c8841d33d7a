//! UnregisterBroker, AddRaftVoter and RemoveRaftVoter.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{
    AddRaftVoterRequest, AddRaftVoterResponse, RemoveRaftVoterRequest, RemoveRaftVoterResponse,
    UnregisterBrokerRequest, UnregisterBrokerResponse,
};
use kafka_protocol::protocol::StrBytes;
use ringwake_controller::acl::Operation;
use ringwake_controller::protocol::{ChangeVoters, RemoveBroker};
use ringwake_runtime::net::Address;
use ringwake_wire::codec::id_text;
use ringwake_wire::{ErrorCode, NodeId, Refusal};

use crate::api::{Api, Context, admin_timeout, error_fields};

/// RemoveRaftVoter has no timeout of its own, and may have to wait for an election.
const REMOVAL_TIMEOUT_MS: i32 = 12_000;

impl Api for UnregisterBrokerRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;

    async fn answer(self, context: &Context, _: i16) -> UnregisterBrokerResponse {
        if let Err(refusal) = context.rights().check_cluster(Operation::Alter) {
            return UnregisterBrokerResponse::default()
                .with_error_code(refusal.code)
                .with_error_message(Some(refusal.reason.into()));
        }
        let outcomes = context.decide(&RemoveBroker(NodeId(self.broker_id.0)), 1, admin_timeout(0)).await;
        let (code, message) = error_fields(&outcomes[0]);
        UnregisterBrokerResponse::default().with_error_code(code).with_error_message(message)
    }
}

async fn change_voters(
    context: &Context,
    cluster: Option<StrBytes>,
    change: ChangeVoters,
    timeout_ms: i32,
) -> Result<(), Refusal> {
    context.rights().check_cluster(Operation::Alter)?;
    if cluster.is_some_and(|cluster| cluster != id_text(context.shard.cluster)) {
        return Err(Refusal::new(ErrorCode::InconsistentClusterId, "this is another cluster"));
    }
    context.decide(&change, 1, admin_timeout(timeout_ms)).await.remove(0)
}

impl Api for AddRaftVoterRequest {
    const SERVED: RangeInclusive<i16> = 0..=1;

    async fn answer(self, context: &Context, _: i16) -> AddRaftVoterResponse {
        let address = self.listeners.first().map(|listener| Address::new(listener.host.to_lowercase(), listener.port));
        let change = ChangeVoters { node: NodeId(self.voter_id), directory: self.voter_directory_id, address };
        let (code, message) = error_fields(&match change.address {
            Some(_) => change_voters(context, self.cluster_id, change, self.timeout_ms).await,
            None => Err(Refusal::new(ErrorCode::InvalidRequest, "a voter needs a listener")),
        });
        AddRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}

impl Api for RemoveRaftVoterRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;

    async fn answer(self, context: &Context, _: i16) -> RemoveRaftVoterResponse {
        let change = ChangeVoters { node: NodeId(self.voter_id), directory: self.voter_directory_id, address: None };
        let (code, message) = error_fields(&change_voters(context, self.cluster_id, change, REMOVAL_TIMEOUT_MS).await);
        RemoveRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}
