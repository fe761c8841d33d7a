//! The set of voters: describing it and changing it.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use openraft::{ChangeMembers, Instant};
use ringwake_runtime::net::Address;
use ringwake_runtime::timeout;
use ringwake_wire::{ErrorCode, Refusal};

use super::{Active, COMMIT_TIMEOUT};
use crate::VoterConfig;
use crate::client::{Probe, probe};
use crate::protocol::{ChangeVoters, Decided, JoinQuorum, Quorum, QuorumVoter, Status, VoterStatus};
use crate::raft::{VoterId, VoterInfo, metrics};

impl Active {
    pub async fn describe_quorum(&self, config: &VoterConfig) -> Option<Quorum> {
        self.holds_lease().await.then_some(())?;
        let metrics = metrics(&self.raft);
        let (leader, membership) = (metrics.current_leader?, &metrics.membership_config);
        let (replication, heartbeats) =
            (metrics.replication.unwrap_or_default(), metrics.heartbeat.unwrap_or_default());
        let describe = |id| {
            let silent_for = heartbeats.get(&id).copied().flatten().map(|heard_at| heard_at.elapsed());
            Some(QuorumVoter {
                address: config.address_of(id, membership.get_node(&id)?),
                entries: replication.get(&id).copied().flatten().map(|log| log.index + 1),
                silent_for: if id == leader { Some(Default::default()) } else { silent_for },
                node: id.node,
                directory: id.directory,
            })
        };
        let committed_entries = metrics.last_applied.map_or(0, |log| log.index + 1);
        let voters = membership.voter_ids().filter_map(describe).collect();
        Some(Quorum { leader: leader.node, term: metrics.current_term, committed_entries, voters })
    }

    async fn voter_at(&self, address: &Address) -> Option<VoterStatus> {
        let Probe::Answered(Status { voter, .. }) = probe(address, &self.trust).await else { return None };
        voter
    }

    fn voters(&self) -> BTreeSet<VoterId> {
        metrics(&self.raft).membership_config.get_joint_config().last().cloned().unwrap_or_default()
    }

    pub async fn join_quorum(&self, JoinQuorum(id, info): &JoinQuorum) -> Option<Option<()>> {
        let _turn = self.quorum_turn.acquire(1).await;
        if !self.voters().iter().any(|voter| voter.node == id.node) {
            return Some(None);
        }
        self.voter_at(&info.address).await.filter(|found| found.id == *id)?;
        self.admit(*id, info.clone()).await.map(Some)
    }

    /// The newcomer learns the log first, and votes only once the quorum has put it in any old self's place.
    async fn admit(&self, id: VoterId, info: VoterInfo) -> Option<()> {
        let joining = async {
            self.raft.add_learner(id, info, true).await.ok()?;
            let voters = self.voters().into_iter().filter(|voter| voter.node != id.node).chain([id]).collect();
            self.raft.change_membership(ChangeMembers::ReplaceAllVoters(voters), false).await.ok()
        };
        timeout(COMMIT_TIMEOUT, joining).await??;
        tracing::info!("node {} has joined the quorum as a new voter", id.node);
        Some(())
    }

    pub async fn change_voters(&self, request: &ChangeVoters, config: &VoterConfig) -> Option<Decided<()>> {
        let _turn = self.quorum_turn.acquire(1).await;
        self.holds_lease().await.then_some(())?;
        let is_meant =
            |id: &VoterId| id.node == request.node && [id.directory, Default::default()].contains(&request.directory);
        let (node, refuse) = (request.node, |code, reason: String| Err(Refusal::new(code, reason)));
        let outcome = match (&request.address, self.voters().into_iter().find(|voter| voter.node == node)) {
            (Some(address), present) => match self.voter_at(address).await.filter(|found| is_meant(&found.id)) {
                Some(found) if present == Some(found.id) => Ok(()),
                _ if present.is_some() => refuse(ErrorCode::DuplicateVoter, format!("node {node} is a voter already")),
                Some(found) if found.cluster.is_some() && found.cluster != self.applied.image().cluster => refuse(
                    ErrorCode::InconsistentClusterId,
                    format!("the node at {address} belongs to another cluster"),
                ),
                Some(found) => {
                    Ok(self.admit(found.id, VoterInfo { address: address.clone(), is_broker: found.is_broker }).await?)
                }
                None => refuse(
                    ErrorCode::InvalidRequest,
                    format!("no node {node} with the controller role answers at {address}"),
                ),
            },
            (None, Some(id)) if is_meant(&id) => self.dismiss(id, config).await?,
            (None, _) => refuse(ErrorCode::VoterNotFound, format!("node {node} is no voter")),
        };
        Some(Decided { version: 0, outcomes: vec![outcome] })
    }

    async fn dismiss(&self, id: VoterId, config: &VoterConfig) -> Option<Result<(), Refusal>> {
        let (membership, mut staying) = (metrics(&self.raft).membership_config, self.voters());
        staying.remove(&id);
        let answers = staying.iter().map(async |id| {
            self.voter_at(&config.address_of(*id, membership.get_node(id)?))
                .await
                .map(|found| found.id)
                .filter(|found| found == id)
        });
        let running: Vec<_> = join_all(answers).await.into_iter().flatten().collect();
        if running.len() <= staying.len() / 2 {
            let reason = format!(
                "only {} of the {} other voters are running, which is no majority",
                running.len(),
                staying.len()
            );
            return Some(Err(Refusal::new(ErrorCode::InvalidRequest, reason)));
        } else if id.node == config.node {
            // The successor is asked next, and removes this one.
            self.raft.trigger().transfer_leader(running[0]).await.ok()?;
            return None;
        }
        timeout(COMMIT_TIMEOUT, self.raft.change_membership(ChangeMembers::ReplaceAllVoters(staying), false))
            .await?
            .ok()?;
        tracing::info!("node {} is no longer a voter", id.node);
        Some(Ok(()))
    }
}
