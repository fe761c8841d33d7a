//! What clients ask of the active controller through a broker.

use std::collections::BTreeSet;
use std::sync::Arc;

use ringwake_wire::{Refusal, TopicId};

use super::Active;
use crate::acl::Acl;
use crate::protocol::{
    AlterSettings, ChangeAccess, CreateTopics, Decided, DeleteAcls, DeleteTopics, ElectLeaders, GrowTopics, Reassign,
    RemoveBroker,
};
use crate::raft::metrics;
use crate::{Image, Record, Topic, VoterConfig, decide};

impl Active {
    async fn decide_each<T>(
        &self,
        validate_only: bool,
        decision: impl FnOnce(&Image) -> (Vec<Record>, Vec<Result<T, Refusal>>),
    ) -> Option<Decided<T>> {
        let deciding = self.decide(|image| {
            let (records, outcomes) = decision(image);
            (if validate_only { vec![] } else { records }, outcomes)
        });
        Some(Decided { outcomes: deciding.await?, version: self.applied.image().version })
    }

    pub async fn create_topics(&self, request: &CreateTopics, config: &VoterConfig) -> Option<Decided<Arc<Topic>>> {
        let membership = metrics(&self.raft).membership_config;
        let expected = membership.nodes().filter(|(_, voter)| voter.is_broker).map(|(id, _)| id.node).collect();
        self.decide_each(request.validate_only, |image| {
            decide::create_topics(image, &expected, &request.topics, config.max_broker_replicas)
        })
        .await
    }

    pub async fn delete_topics(&self, request: &DeleteTopics) -> Option<Decided<(TopicId, String)>> {
        let deciding = self.decide_each(false, |image| {
            let outcomes: Vec<_> =
                request.0.iter().map(|(name, id)| decide::delete_topic(image, name.as_deref(), *id)).collect();
            let ids: BTreeSet<_> = outcomes.iter().flatten().map(|(id, _)| *id).collect();
            (ids.into_iter().map(Record::TopicDeleted).collect(), outcomes)
        });
        deciding.await
    }

    pub async fn grow_topics(&self, request: &GrowTopics, config: &VoterConfig) -> Option<Decided<()>> {
        self.decide_each(request.validate_only, |image| {
            decide::grow_topics(image, &request.topics, config.max_broker_replicas)
        })
        .await
    }

    pub async fn alter_settings(&self, request: &AlterSettings) -> Option<Decided<()>> {
        self.decide_each(request.validate_only, |image| decide::alter_settings(image, &request.alterations)).await
    }

    pub async fn elect_leaders(&self, ElectLeaders(election, partitions): &ElectLeaders) -> Option<Decided<()>> {
        let deciding = self.decide_each(false, |image| {
            let mut records = vec![];
            let elect = |id| decide::elect(image, *election, id).map(|record| records.push(record));
            let outcomes = partitions.iter().copied().map(elect).collect();
            (records, outcomes)
        });
        deciding.await
    }

    pub async fn change_access(&self, request: &ChangeAccess) -> Option<Decided<()>> {
        self.decide_each(request.validate_only, |image| decide::change_access(image, &request.changes)).await
    }

    pub async fn delete_acls(&self, DeleteAcls(filters): &DeleteAcls) -> Option<Decided<Vec<Acl>>> {
        self.decide_each(false, |image| decide::delete_acls(image, filters)).await
    }

    pub async fn reassign(&self, request: &Reassign) -> Option<Decided<()>> {
        self.decide_each(false, |image| decide::reassign(image, request)).await
    }

    pub async fn remove_broker(&self, RemoveBroker(node): &RemoveBroker) -> Option<Decided<()>> {
        let deciding = self.decide_each(false, |image| match decide::remove_broker(image, *node) {
            Ok(records) => (records, vec![Ok(())]),
            Err(refusal) => (vec![], vec![Err(refusal)]),
        });
        deciding.await
    }
}
