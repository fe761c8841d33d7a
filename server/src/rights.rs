//! What one client may do.

use std::sync::Arc;

use ringwake_controller::acl::{Acls, CLUSTER, Kind, Operation, Permission};
use ringwake_controller::{Image, Topic};
use ringwake_wire::{ErrorCode, Refusal, TopicId};
use uuid::Uuid;

use crate::Config;

/// Who a connection is.
#[derive(Clone, Default)]
pub struct Caller {
    /// `User:` and a name.
    pub principal: Arc<str>,
    pub host: Arc<str>,
}

/// A caller's rights at one moment. `None` is every right.
#[derive(Clone)]
pub struct Rights(Option<Checked>);

#[derive(Clone)]
struct Checked {
    caller: Caller,
    acls: Arc<Acls>,
    allows_where_no_acl: bool,
}

impl Rights {
    pub fn new(config: &Config, image: &Image, caller: &Caller) -> Self {
        let rules = config
            .security
            .authorization
            .as_ref()
            .filter(|_| !config.security.super_users.contains(&*caller.principal));
        Self(rules.map(|rules| Checked {
            caller: caller.clone(),
            acls: image.acls.clone(),
            allows_where_no_acl: rules.allows_where_no_acl,
        }))
    }

    /// Those that hold whoever asks, if authorisation is off.
    pub fn of_anyone(config: &Config) -> Option<Self> {
        config.security.authorization.is_none().then_some(Self(None))
    }

    pub fn may(&self, operation: Operation, kind: Kind, name: &str) -> bool {
        let Some(Checked { caller, acls, allows_where_no_acl }) = &self.0 else { return true };
        let mut rules = acls.rules_for(kind, name).peekable();
        if rules.peek().is_none() {
            return *allows_where_no_acl;
        }
        // A denial sorts first.
        let verdicts = rules.filter(|rule| rule.is_for(&caller.principal, &caller.host) && rule.covers(operation));
        verdicts.map(|rule| rule.permission).min() == Some(Permission::Allow)
    }

    pub fn check(&self, operation: Operation, kind: Kind, name: &str) -> Result<(), Refusal> {
        let Some(Checked { caller, .. }) = self.0.as_ref().filter(|_| !self.may(operation, kind, name)) else {
            return Ok(());
        };
        let code = match kind {
            Kind::Topic => ErrorCode::TopicAuthorizationFailed,
            Kind::Group => ErrorCode::GroupAuthorizationFailed,
            Kind::TransactionalId => ErrorCode::TransactionalIdAuthorizationFailed,
            _ => ErrorCode::ClusterAuthorizationFailed,
        };
        Err(Refusal::new(code, format!("{} lacks the right {operation} on this {kind}", caller.principal)))
    }

    pub fn check_cluster(&self, operation: Operation) -> Result<(), Refusal> {
        self.check(operation, Kind::Cluster, CLUSTER)
    }

    pub fn check_create(&self, topic: &str) -> Result<(), Refusal> {
        self.check_cluster(Operation::Create).or_else(|_| self.check(Operation::Create, Kind::Topic, topic))
    }

    pub fn may_see(&self, topic: &str) -> bool {
        self.may(Operation::Describe, Kind::Topic, topic)
    }

    /// Whether there is any topic, real or not, that it may write to.
    pub fn may_write_anywhere(&self) -> bool {
        let Some(Checked { caller, acls, allows_where_no_acl }) = &self.0 else { return true };
        let mut own = acls
            .named(Kind::Topic)
            .filter(|(_, rules)| rules.iter().any(|rule| rule.is_for(&caller.principal, &caller.host)));
        *allows_where_no_acl || own.any(|(name, _)| self.may(Operation::Write, Kind::Topic, name))
    }

    /// Finds a topic by id in the versions that send one, and otherwise by name. Whoever lacks the right cannot tell
    /// whether a name is in use.
    pub fn topic<'a>(
        &self,
        operation: Operation,
        image: &'a Image,
        name: &str,
        id: Option<Uuid>,
    ) -> Result<&'a Arc<Topic>, ErrorCode> {
        let found = match id {
            Some(id) => Some(image.topics.get(&TopicId(id)).ok_or(ErrorCode::UnknownTopicId)?),
            None => image.topic_named(name),
        };
        match self.may(operation, Kind::Topic, found.map_or(name, |topic| &topic.name)) {
            true => found.ok_or(ErrorCode::UnknownTopicOrPartition),
            false => Err(ErrorCode::TopicAuthorizationFailed),
        }
    }

    /// The operations that it may do, as Kafka's set of bits, if it asked.
    pub fn operations(&self, is_asked: bool, kind: Kind, name: &str) -> i32 {
        use Operation::*;
        let possible: &[Operation] = match kind {
            _ if !is_asked => return i32::MIN,
            Kind::Topic => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Kind::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            _ if !self.may(Describe, kind, name) => &[],
            _ => &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
        };
        possible
            .iter()
            .filter(|operation| self.may(**operation, kind, name))
            .map(|operation| 1 << *operation as i32)
            .sum()
    }
}
