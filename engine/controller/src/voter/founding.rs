//! Becoming a voter: founding a cluster when every voter is empty, taking one's old self's place in it, or being added.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::RaftMetrics;
use ringwake_runtime::net::Address;
use ringwake_runtime::{now, timeout};

use super::{RETRY_PAUSE, Voter};
use crate::ControllerClient;
use crate::client::{Probe, probe};
use crate::protocol::{JoinQuorum, Status, VoterStatus};
use crate::raft::{Types, VoterInfo, metrics};

const WAITING_NOTICE_AFTER: Duration = Duration::from_secs(3);
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

impl Voter {
    pub(super) fn status(&self) -> VoterStatus {
        let RaftMetrics { last_log_index, current_term: term, .. } = metrics(&self.raft);
        let is_empty = !self.has_history && last_log_index.is_none();
        VoterStatus {
            id: self.id,
            is_broker: self.config.is_broker,
            is_empty,
            cluster: self.applied.image().cluster,
            term,
            voters: self.config.voters.clone(),
        }
    }

    pub(super) async fn become_voter(&self) -> Result<(), String> {
        let (voters, began, mut told) = (&self.config.voters, now(), false);
        let is_voter = |metrics: &RaftMetrics<Types>| metrics.membership_config.voter_ids().any(|id| id == self.id);
        let controller = ControllerClient::new(voters.clone(), &self.config.trust);
        while !is_voter(&metrics(&self.raft)) {
            let answered = self.ask_voters().await;
            let own = answered.iter().find(|(_, status)| status.id == self.id).map(|(info, _)| info.clone());
            if !answered.iter().all(|(_, status)| status.is_empty) {
                if let Some(own) = own
                    && controller.try_ask(&JoinQuorum(self.id, own.clone()), JOIN_TIMEOUT).await == Some(None)
                    && !std::mem::replace(&mut told, true)
                {
                    let (node, address) = (self.id.node, own.address);
                    tracing::warn!(
                        "node {node} is no voter of this cluster until `ringwake voter add {node} {address}`"
                    );
                }
            } else if answered.len() == voters.len() {
                self.found(answered).await?;
            }
            if now() > began + WAITING_NOTICE_AFTER && !std::mem::replace(&mut told, true) {
                let list = voters.iter().map(Address::to_string).collect::<Vec<_>>().join(", ");
                tracing::warn!(
                    "waiting for the voters at {list}: a new cluster is founded when all are up, empty and secured alike"
                );
            }
            timeout(RETRY_PAUSE * if told { 10 } else { 1 }, self.wait_for(is_voter)).await;
        }
        Ok(())
    }

    /// Every voter has said that it is empty. The first of them founds the cluster.
    async fn found(&self, voters: Vec<(VoterInfo, VoterStatus)>) -> Result<(), String> {
        let nodes: BTreeMap<_, _> = voters.iter().map(|(_, status)| (status.id.node, status.id)).collect();
        if let Some((other, _)) = voters.iter().find(|(_, status)| status.voters != self.config.voters) {
            return Err(format!(
                "the voter at {} lists other voters than this node; all must list the same",
                other.address
            ));
        } else if nodes.len() < voters.len() || nodes.get(&self.id.node) != Some(&self.id) {
            return Err(
                "the voters must be different nodes, this one among them; check node.id and the list of voters".into(),
            );
        } else if voters[0].1.id == self.id {
            let members: BTreeMap<_, _> = voters.into_iter().map(|(info, status)| (status.id, info)).collect();
            if let Err(error) = self.raft.initialize(members).await {
                tracing::warn!("cannot found the cluster: {error}");
            }
        }
        Ok(())
    }

    /// The voters that answer, this one included.
    pub(super) async fn ask_voters(&self) -> Vec<(VoterInfo, VoterStatus)> {
        let voters = &self.config.voters;
        let answered = voters
            .iter()
            .zip(join_all(voters.iter().map(|address| probe(address, &self.config.trust))).await)
            .filter_map(|(address, probe)| {
                let Probe::Answered(Status { voter: Some(status), .. }) = probe else { return None };
                Some((VoterInfo { address: address.clone(), is_broker: status.is_broker }, status))
            });
        answered.collect()
    }
}
