//! Raft's messages on control connections.

use std::sync::Arc;
use std::time::Duration;

use openraft::alias::{LogIdOf, SnapshotOf, VoteOf};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use ringwake_wire::gather::Gather;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::machine::State;
use super::{Raft, Types, VoterId, VoterInfo};
use crate::peer::{Channel, encode};
use crate::protocol::Question;
use crate::{Image, VoterConfig};

/// Allows for a flush on a busy disk.
const TIMEOUT: Duration = Duration::from_secs(2);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub enum RaftMessage {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, State),
    TransferLeader(TransferLeaderRequest<Types>),
}

impl RaftMessage {
    pub fn sending_leader(&self) -> Option<VoterId> {
        let Self::Append(append) = self else { return None };
        Some(append.vote.leader_id.node_id)
    }

    /// The encoded answer, unless Raft has stopped.
    pub async fn deliver(self, raft: &Raft) -> Option<Gather> {
        Some(match self {
            Self::Append(request) => encode(&raft.append_entries(request).await.ok()?.map_err(Rejection::from)),
            Self::Vote(request) => encode(&raft.vote(request).await.ok()?),
            Self::PreVote(request) => encode(&raft.pre_vote(request).await.ok()?),
            Self::Snapshot(vote, state) => encode(&raft.install_full_snapshot(vote, state.into_snapshot()).await.ok()?),
            Self::TransferLeader(request) => encode(&raft.handle_transfer_leader(request).await.ok()?),
        })
    }
}

/// [`AppendError`] in a form that can be sent.
#[derive(Serialize, Deserialize)]
enum Rejection {
    Conflict(LogIdOf<Types>),
    HigherVote(VoteOf<Types>),
}

impl From<AppendError<Types>> for Rejection {
    fn from(error: AppendError<Types>) -> Self {
        match error {
            AppendError::Conflict { log_id, .. } => Self::Conflict(log_id),
            AppendError::HigherVote(vote) => Self::HigherVote(vote),
        }
    }
}

impl From<Rejection> for AppendError<Types> {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Conflict(log_id) => Self::Conflict { log_id, hint: None },
            Rejection::HigherVote(vote) => Self::HigherVote(vote),
        }
    }
}

pub struct Network(pub VoterConfig);

pub struct Link(VoterId, Channel);

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: VoterId, info: &VoterInfo) -> Link {
        Link(target, Channel::new(self.0.address_of(target, info), &self.0.trust))
    }
}

impl Link {
    async fn call<A: DeserializeOwned>(
        &mut self,
        limit: Duration,
        message: RaftMessage,
    ) -> Result<A, Unreachable<Types>> {
        self.1.call(limit, &Question::Raft(self.0, message.into())).await.map_err(|error| Unreachable::new(&error))
    }
}

type Sent<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Arc<Image>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendResult<Types>> {
        let answer: Result<_, Rejection> = self.call(TIMEOUT, RaftMessage::Append(request)).await?;
        Ok(answer.map_err(AppendError::from))
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Sent<VoteResponse<Types>> {
        Ok(self.call(TIMEOUT, RaftMessage::Vote(request)).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Sent<VoteResponse<Types>> {
        Ok(self.call(TIMEOUT, RaftMessage::PreVote(request)).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Sent<TransferLeaderResponse<Types>> {
        Ok(self.call(TIMEOUT, RaftMessage::TransferLeader(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<Image>>,
        _cancel: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let state = State::from_snapshot(snapshot.meta, snapshot.snapshot);
        Ok(self.call(SNAPSHOT_TIMEOUT, RaftMessage::Snapshot(vote, state)).await?)
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY_PAUSE)))
    }
}
