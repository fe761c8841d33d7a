//! Authorisation.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Debug;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use ringwake_controller::acl::{Kind, Operation, Pattern, Permission};
use ringwake_runtime::sleep;
use ringwake_wire::client::{Cluster, Connection, Group, Offsets, Protocol, Transactor};
use ringwake_wire::codec::{text, topic_name};
use ringwake_wire::{ErrorCode, Offset, restore};

use crate::access::{SECURED, stranger};
use crate::cluster::{BOTH, PATIENCE, TOPIC, ms, scenario_on};
use crate::requests::{
    ALL, Answer, batch, call, fetch_request, latest, list_offsets_request, outcome, produce, produce_request,
};

const GROUP: &str = "hidden-group";
const HIDDEN: &str = "hidden-topic";
const TRANSACTION: &str = "hidden-transaction";
const REFUSALS: [&str; 4] = ["29", "30", "31", "53"];
/// These show nothing but the brokers, which every client needs.
const OPEN_TO_ALL: [ApiKey; 4] =
    [ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate, ApiKey::DescribeCluster];

/// A message with these fields set. Lists have one item.
macro_rules! with {
    ($message:ty { $($field:ident: $value:expr),* }) => {{
        let mut message = <$message>::default();
        $(message.$field = $value.into();)*
        message
    }};
}

struct Walk {
    connection: Connection,
    visited: RefCell<BTreeSet<i16>>,
}

impl Walk {
    async fn answer<R: Request<Response: Debug>>(&self, version: i16, request: &R) -> String {
        self.visited.borrow_mut().insert(R::KEY);
        format!("{:?}", self.connection.call_at(version, request).await.unwrap())
    }

    async fn refused_at<R: Request<Response: Debug>>(&self, version: i16, request: R) {
        let answer = self.answer(version, &request).await;
        let codes = answer.split("error_code: ").skip(1).filter_map(|rest| rest.split([',', ' ']).next());
        let codes: Vec<_> = codes.filter(|code| *code != "0").collect();
        assert!(!codes.is_empty() && codes.iter().all(|code| REFUSALS.contains(code)), "{answer}");
    }

    async fn refused<R: Request<Response: Debug>>(&self, request: R) {
        self.refused_at(self.connection.version::<R>(), request).await;
    }

    async fn shown_nothing<R: Request<Response: Debug>>(&self, request: R) {
        let answer = self.answer(self.connection.version::<R>(), &request).await;
        assert!(!answer.contains("hidden"), "{answer}");
        assert!(format!("{:?}", call(1, &request).await).contains("hidden"), "a super user is shown them");
    }

    async fn records(&self, id: uuid::Uuid) {
        let (mut write, mut read) = (produce_request(TOPIC, ALL, batch(&["b"], None)), fetch_request(TOPIC, 0));
        self.refused(write.clone()).await;
        self.refused(restore::mark(write.clone(), &(Offset(1)..Offset(2)))).await;
        self.refused(read.clone()).await;
        (write.topic_data[0].topic_id, read.topics[0].topic_id) = (id, id);
        self.refused_at(13, write).await;
        self.refused_at(18, read).await;
        self.refused(list_offsets_request(-1)).await;
        self.refused(list_offsets_request(-1).with_replica_id(BrokerId(-2))).await;
        self.refused(InitProducerIdRequest::default().with_transactional_id(None)).await;
        let topic = with!(delete_records_request::DeleteRecordsTopic {
            name: topic_name(TOPIC),
            partitions: [Default::default()]
        });
        self.refused(with!(DeleteRecordsRequest { topics: [topic] })).await;
        let topic = with!(offset_for_leader_epoch_request::OffsetForLeaderTopic {
            topic: topic_name(TOPIC),
            partitions: [Default::default()]
        });
        self.refused(with!(OffsetForLeaderEpochRequest { topics: [topic] })).await;
        let topic = with!(describe_producers_request::TopicRequest { name: topic_name(TOPIC), partition_indexes: [0] });
        self.refused(with!(DescribeProducersRequest { topics: [topic] })).await;
    }

    async fn transactions(&self) {
        let id = TransactionalId(text(TRANSACTION));
        self.shown_nothing(ListTransactionsRequest::default()).await;
        self.refused(with!(FindCoordinatorRequest { key_type: 1i8, coordinator_keys: [id.0.clone()] })).await;
        self.refused(with!(InitProducerIdRequest { transactional_id: id.clone() })).await;
        self.refused(with!(DescribeTransactionsRequest { transactional_ids: [id.clone()] })).await;
        self.refused(with!(AddOffsetsToTxnRequest { transactional_id: id.clone() })).await;
        self.refused(with!(EndTxnRequest { transactional_id: id.clone() })).await;
        let topic =
            with!(add_partitions_to_txn_request::AddPartitionsToTxnTopic { name: topic_name(TOPIC), partitions: [0] });
        self.refused(with!(AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: id.clone(),
            v3_and_below_topics: [topic]
        }))
        .await;
        let topic = with!(txn_offset_commit_request::TxnOffsetCommitRequestTopic {
            name: topic_name(TOPIC),
            partitions: [Default::default()]
        });
        self.refused(with!(TxnOffsetCommitRequest { transactional_id: id, topics: [topic] })).await;
    }

    async fn topics(&self, id: uuid::Uuid) {
        for name in [TOPIC, "absent"] {
            let topic = with!(metadata_request::MetadataRequestTopic { name: topic_name(name) });
            self.refused(with!(MetadataRequest { topics: vec![topic] })).await;
            let topic = with!(describe_topic_partitions_request::TopicRequest { name: topic_name(name) });
            self.refused(with!(DescribeTopicPartitionsRequest { topics: [topic] })).await;
            let topic = with!(create_topics_request::CreatableTopic {
                name: topic_name(name),
                num_partitions: 1,
                replication_factor: 1i16
            });
            self.refused(with!(CreateTopicsRequest { topics: [topic] })).await;
            let topic = with!(delete_topics_request::DeleteTopicState { name: topic_name(name) });
            self.refused(with!(DeleteTopicsRequest { topics: [topic] })).await;
        }
        self.refused(with!(MetadataRequest {
            topics: vec![with!(metadata_request::MetadataRequestTopic { topic_id: id })]
        }))
        .await;
        self.refused(with!(DeleteTopicsRequest {
            topics: [delete_topics_request::DeleteTopicState::default().with_name(None).with_topic_id(id)]
        }))
        .await;
        self.shown_nothing(MetadataRequest::default().with_topics(None)).await;
        self.shown_nothing(DescribeTopicPartitionsRequest::default()).await;
        let topic = with!(create_partitions_request::CreatePartitionsTopic { name: topic_name(TOPIC), count: 2 });
        self.refused(with!(CreatePartitionsRequest { topics: [topic] })).await;
        for (kind, name) in [(2i8, TOPIC), (4, "1"), (4, ""), (32, GROUP)] {
            let resource = with!(describe_configs_request::DescribeConfigsResource {
                resource_type: kind,
                resource_name: text(name)
            });
            self.refused(with!(DescribeConfigsRequest { resources: [resource] })).await;
            let resource =
                with!(alter_configs_request::AlterConfigsResource { resource_type: kind, resource_name: text(name) });
            self.refused(with!(AlterConfigsRequest { resources: [resource] })).await;
            let resource = with!(incremental_alter_configs_request::AlterConfigsResource {
                resource_type: kind,
                resource_name: text(name)
            });
            self.refused(with!(IncrementalAlterConfigsRequest { resources: [resource] })).await;
        }
    }

    async fn groups(&self) {
        let id = || GroupId(text(GROUP));
        self.refused(with!(FindCoordinatorRequest { coordinator_keys: [text(GROUP)] })).await;
        self.refused_at(3, with!(FindCoordinatorRequest { key: text(GROUP), key_type: 1 })).await;
        self.refused(with!(JoinGroupRequest { group_id: id(), session_timeout_ms: 10_000 })).await;
        self.refused(with!(SyncGroupRequest { group_id: id() })).await;
        self.refused(with!(HeartbeatRequest { group_id: id() })).await;
        self.refused(with!(LeaveGroupRequest { group_id: id() })).await;
        self.refused(with!(ConsumerGroupHeartbeatRequest { group_id: id(), member_id: text("m"), member_epoch: 1 }))
            .await;
        self.refused(with!(DescribeGroupsRequest { groups: [id()] })).await;
        self.refused(with!(ConsumerGroupDescribeRequest { group_ids: [id()] })).await;
        self.refused(with!(DeleteGroupsRequest { groups_names: [id()] })).await;
        self.refused(with!(OffsetFetchRequest { group_id: id() })).await;
        self.refused(with!(OffsetDeleteRequest { group_id: id() })).await;
        let topic = with!(offset_commit_request::OffsetCommitRequestTopic {
            name: topic_name(TOPIC),
            partitions: [Default::default()]
        });
        self.refused(with!(OffsetCommitRequest { group_id: id(), topics: [topic] })).await;
        self.shown_nothing(ListGroupsRequest::default()).await;
    }

    async fn cluster(&self) {
        self.refused(ElectLeadersRequest::default()).await;
        self.refused(AlterPartitionReassignmentsRequest::default()).await;
        self.refused(ListPartitionReassignmentsRequest::default()).await;
        self.refused(DescribeLogDirsRequest::default()).await;
        self.refused(DescribeQuorumRequest::default()).await;
        self.refused(ListConfigResourcesRequest::default()).await;
        self.refused(UnregisterBrokerRequest::default()).await;
        self.refused(with!(AddRaftVoterRequest { listeners: [Default::default()] })).await;
        self.refused(RemoveRaftVoterRequest::default()).await;
        self.refused(acl(Permission::Allow, Operation::All, Kind::Topic, "*")).await;
        self.refused(DescribeAclsRequest::default()).await;
        self.refused(with!(DeleteAclsRequest { filters: [Default::default()] })).await;
        self.refused(DescribeUserScramCredentialsRequest::default()).await;
        self.refused(with!(AlterUserScramCredentialsRequest { deletions: [Default::default()] })).await;
        self.refused(DescribeClientQuotasRequest::default()).await;
        self.refused(with!(AlterClientQuotasRequest { entries: [Default::default()] })).await;
    }
}

/// For the first user. A name that ends in `+` is a prefix.
fn acl(permission: Permission, operation: Operation, kind: Kind, name: &str) -> CreateAclsRequest {
    let pattern = if name.ends_with('+') { Pattern::Prefixed } else { Pattern::Literal };
    let creation = with!(create_acls_request::AclCreation {
        resource_type: kind as i8,
        resource_name: text(name.trim_end_matches('+')),
        resource_pattern_type: pattern as i8,
        principal: "User:first",
        host: "*",
        operation: operation as i8,
        permission_type: permission as i8
    });
    with!(CreateAclsRequest { creations: [creation] })
}

async fn grant(permission: Permission, operation: Operation, kind: Kind, name: &str) {
    assert_eq!(call(1, &acl(permission, operation, kind, name)).await.unwrap().results[0].error_code, 0);
    sleep(ms(50)).await;
}

#[test]
fn every_advertised_api_refuses_a_user_with_no_rights() {
    scenario_on(&[BOTH], SECURED, async |sim| {
        sim.create(TOPIC, &[1], &[]).await;
        sim.create(HIDDEN, &[1], &[]).await;
        produce(1, ALL, &["a"]).await.unwrap();
        let (group, offsets) =
            (Group::new(&sim.client, GROUP), Offsets::from([(HIDDEN.into(), [(0, Offset(0))].into())]));
        Cluster::retry(PATIENCE, async || group.commit(&offsets).await).await.unwrap();
        let start = async || Transactor::start(&sim.client, TRANSACTION, Protocol::Newer, PATIENCE).await;
        Cluster::retry(PATIENCE, start).await.unwrap();
        let versions = async || {
            call(1, &with!(ApiVersionsRequest { client_software_name: "a", client_software_version: "1" }))
                .await
                .unwrap()
        };
        let (before, topics) =
            (versions().await, call(1, &MetadataRequest::default().with_topics(None)).await.unwrap().topics);
        let id = topics.iter().find(|topic| topic.name == Some(topic_name(TOPIC))).unwrap().topic_id;

        let walk =
            Walk { connection: stranger().await, visited: BTreeSet::from(OPEN_TO_ALL.map(|api| api as i16)).into() };
        walk.records(id).await;
        walk.topics(id).await;
        walk.transactions().await;
        walk.groups().await;
        walk.cluster().await;
        assert_eq!(
            *walk.visited.borrow(),
            before.api_keys.iter().map(|api| api.api_key).collect(),
            "every API needs its place in this walk"
        );
        let after = (versions().await.finalized_features_epoch, latest(1).await, group.offsets().await.unwrap());
        assert_eq!(after, (before.finalized_features_epoch, Ok(1), offsets), "nothing may have changed");

        // A right to the group gives none to its topics.
        grant(Permission::Allow, Operation::All, Kind::Group, GROUP).await;
        let topic = with!(offset_commit_request::OffsetCommitRequestTopic {
            name: topic_name(TOPIC),
            partitions: [Default::default()]
        });
        walk.refused(with!(OffsetCommitRequest { group_id: text(GROUP), topics: [topic] })).await;
        let topic = with!(offset_delete_request::OffsetDeleteRequestTopic {
            name: topic_name(HIDDEN),
            partitions: [Default::default()]
        });
        walk.refused(with!(OffsetDeleteRequest { group_id: text(GROUP), topics: [topic] })).await;
        walk.shown_nothing(OffsetFetchRequest::default().with_group_id(text(GROUP).into()).with_topics(None)).await;
    });
}

async fn write(connection: &Connection, topic: &str) -> Answer<()> {
    let answer = connection.call(&produce_request(topic, ALL, batch(&["a"], None))).await.unwrap();
    outcome(answer.responses[0].partition_responses[0].error_code, ())
}

#[test]
fn rights_follow_names_and_prefixes_and_a_denial_wins() {
    scenario_on(&[BOTH], SECURED, async |sim| {
        let (topics, connection) = (["a", "ab", "abc", "abd", "b"], stranger().await);
        for topic in topics {
            sim.create(topic, &[1], &[]).await;
        }
        let steps = [
            (Permission::Allow, Operation::Read, "*", ""),
            (Permission::Allow, Operation::Write, "ab", "ab"),
            (Permission::Allow, Operation::Write, "abb+", "ab"),
            (Permission::Allow, Operation::Write, "a+", "a ab abc abd"),
            (Permission::Deny, Operation::All, "abc+", "a ab abd"),
            (Permission::Allow, Operation::All, "*", "a ab abd b"),
        ];
        for (permission, operation, name, expected) in steps {
            grant(permission, operation, Kind::Topic, name).await;
            let mut written = vec![];
            for topic in topics {
                written.extend(write(&connection, topic).await.map(|()| topic));
            }
            let producer =
                connection.call(&InitProducerIdRequest::default().with_transactional_id(None)).await.unwrap();
            assert_eq!(
                (written.join(" ").as_str(), producer.error_code == 0),
                (expected, !expected.is_empty()),
                "after {name}"
            );
        }
        Group::new(&sim.client, GROUP).offsets().await.ok();
        assert_eq!(write(&connection, "__consumer_offsets").await, Err(ErrorCode::InvalidTopicException));
    });
}

#[test]
fn a_pattern_matches_only_the_topics_that_its_member_may_see() {
    scenario_on(&[BOTH], SECURED, async |sim| {
        sim.create("one", &[1], &[]).await;
        sim.create("other", &[1], &[]).await;
        let group = Group::new(&sim.client, GROUP);
        Cluster::retry(PATIENCE, async || group.offsets().await).await.unwrap();
        grant(Permission::Allow, Operation::Read, Kind::Group, GROUP).await;
        let mut beat = with!(ConsumerGroupHeartbeatRequest {
            group_id: text(GROUP),
            member_id: text("m"),
            rebalance_timeout_ms: 1000,
            subscribed_topic_regex: text("o.*"),
            topic_partitions: Vec::new()
        });
        let (connection, mut assigned) = (stranger().await, 0);
        for (count, topic) in (1..).zip(["one", "other"]) {
            grant(Permission::Allow, Operation::Read, Kind::Topic, topic).await;
            for _ in 0..4 {
                let answer = connection.call(&beat).await.unwrap();
                (beat.member_epoch, beat.topic_partitions) = (answer.member_epoch, None);
                assigned = answer.assignment.map_or(assigned, |assignment| assignment.topic_partitions.len());
            }
            assert_eq!(assigned, count);
        }
    });
}
