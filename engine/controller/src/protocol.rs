//! What nodes ask each other on control connections.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ringwake_replica::IsrProposal;
use ringwake_runtime::net::Address;
use ringwake_wire::{BrokerEpoch, NodeId, PartitionId, ProducerId, Refusal, TopicId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::acl::{Acl, Filter};
use crate::decide::{AccessChange, Alteration, Election, Growth, NewTopic, Registration};
use crate::raft::{RaftMessage, VoterId, VoterInfo};
use crate::{Image, Record, Topic};

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// Any node answers with its [`Status`].
    Status,
    /// Only the voter with this very id answers.
    Raft(VoterId, Box<RaftMessage>),
    /// The answer is a `Result` of the request's answer or a [`Redirect`].
    Controller(Request),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub incarnation: u64,
    pub voter: Option<VoterStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct VoterStatus {
    pub id: VoterId,
    pub is_broker: bool,
    /// It has never been part of a cluster.
    pub is_empty: bool,
    pub cluster: Option<Uuid>,
    pub term: u64,
    pub voters: Vec<Address>,
}

/// This node cannot decide just now. It may know who can.
#[derive(Debug, Serialize, Deserialize)]
pub struct Redirect(pub Option<Address>);

/// A request to the active controller. Any may be repeated.
pub trait Ask: Clone + Into<Request> {
    type Answer: Serialize + DeserializeOwned;
}

macro_rules! requests {
    ($($name:ident($request:ty) -> $answer:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum Request {
            $($name(Box<$request>),)*
        }

        $(impl Ask for $request {
            type Answer = $answer;
        }

        impl From<$request> for Request {
            fn from(request: $request) -> Self {
                Self::$name(Box::new(request))
            }
        })*
    };
}

requests! {
    Register(Registration) -> Registered,
    Heartbeat(Heartbeat) -> Update,
    ChangeIsrs(ChangeIsrs) -> (),
    CreateTopics(CreateTopics) -> Decided<Arc<Topic>>,
    DeleteTopics(DeleteTopics) -> Decided<(TopicId, String)>,
    GrowTopics(GrowTopics) -> Decided<()>,
    AlterSettings(AlterSettings) -> Decided<()>,
    ElectLeaders(ElectLeaders) -> Decided<()>,
    Reassign(Reassign) -> Decided<()>,
    RemoveBroker(RemoveBroker) -> Decided<()>,
    ChangeVoters(ChangeVoters) -> Decided<()>,
    ChangeAccess(ChangeAccess) -> Decided<()>,
    DeleteAcls(DeleteAcls) -> Decided<Vec<Acl>>,
    DescribeQuorum(DescribeQuorum) -> Quorum,
    AllocateProducerIds(AllocateProducerIds) -> std::ops::Range<ProducerId>,
    JoinQuorum(JoinQuorum) -> Option<()>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Registered {
    Accepted {
        cluster: Uuid,
        epoch: BrokerEpoch,
    },
    /// Ask again, as the successor of this registration.
    MustReplace(Option<BrokerEpoch>),
    /// Another process with this node id is still alive.
    InUse(Address),
    OtherCluster,
    /// The broker has seen metadata that the quorum no longer has.
    ControllerIsBehind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fitness {
    Fit,
    DiskStalled,
    Stopping,
}

/// Keeps a broker's session alive, and waits up to `wait` for metadata past `version`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    pub cluster: Uuid,
    pub node: NodeId,
    pub epoch: BrokerEpoch,
    pub fitness: Fitness,
    pub version: u64,
    pub wait: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Update {
    /// Those that follow the version asked about.
    Decisions(Vec<Arc<Vec<Record>>>),
    Image(Arc<Image>),
    /// Another process has registered under this node id.
    Superseded,
    OtherCluster,
    /// An operator has removed this broker.
    Removed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeIsrs {
    pub leader: (NodeId, BrokerEpoch),
    pub proposals: BTreeMap<PartitionId, IsrProposal>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateTopics {
    pub topics: Vec<NewTopic>,
    pub validate_only: bool,
}

/// Each topic by name, or else by id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteTopics(pub Vec<(Option<String>, TopicId)>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrowTopics {
    pub topics: Vec<Growth>,
    pub validate_only: bool,
}

/// No resource may be named twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlterSettings {
    pub alterations: Vec<Alteration>,
    pub validate_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ElectLeaders(pub Election, pub Vec<PartitionId>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reassign {
    /// `None` cancels. No partition may be named twice.
    pub targets: Vec<(PartitionId, Option<Vec<NodeId>>)>,
    pub may_change_factor: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RemoveBroker(pub NodeId);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeVoters {
    pub node: NodeId,
    /// The directory that the voter must have, unless it is nil.
    pub directory: Uuid,
    /// Where the voter to add is running. Without it, the voter is removed.
    pub address: Option<Address>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeAccess {
    pub changes: Vec<AccessChange>,
    pub validate_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteAcls(pub Vec<Filter>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DescribeQuorum;

#[derive(Debug, Serialize, Deserialize)]
pub struct Quorum {
    pub leader: NodeId,
    pub term: u64,
    pub committed_entries: u64,
    pub voters: Vec<QuorumVoter>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct QuorumVoter {
    pub node: NodeId,
    pub directory: Uuid,
    pub address: Address,
    /// How long its log is known to be.
    pub entries: Option<u64>,
    pub silent_for: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Decided<T> {
    /// The first image that shows the outcomes.
    pub version: u64,
    pub outcomes: Vec<Result<T, Refusal>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AllocateProducerIds;

/// A voter with a new disk asks to take its old self's place. The answer is `None` if it has no old self.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinQuorum(pub(crate) VoterId, pub(crate) VoterInfo);
