//! CreateAcls, DescribeAcls and DeleteAcls.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};
use ringwake_controller::acl::{Acl, CLUSTER, Filter, Kind, Operation, Pattern, Permission, Rule, WILDCARD};
use ringwake_controller::decide::AccessChange;
use ringwake_controller::protocol::{ChangeAccess, DeleteAcls};
use ringwake_wire::codec::text;
use ringwake_wire::{ErrorCode, Refusal};

use super::{check_name, invalid};
use crate::api::{Api, Context, admin_timeout, error_fields, merge, parse_each};

const ANY: i8 = 1;
const MATCH: i8 = 2;
/// Each is tried on every ACL.
const MAX_FILTERS: usize = 1000;

fn check(context: &Context, operation: Operation) -> Result<(), Refusal> {
    context.rights().check_cluster(operation)?;
    let disabled = || Refusal::new(ErrorCode::SecurityDisabled, "authorisation is off; set authorizer.class.name");
    context.shard.config.security.authorization.as_ref().map(drop).ok_or_else(disabled)
}

fn known<T>(number: i8, from: fn(i8) -> Option<T>, what: &str) -> Result<T, Refusal> {
    from(number).ok_or_else(|| invalid(format!("{number} is no {what}")))
}

/// Java spells IPv6 addresses otherwise, and a rule must not miss for that.
fn spelt_as_usual(host: &str) -> String {
    host.parse().map_or(host.into(), |address: IpAddr| address.to_canonical().to_string())
}

fn parse_acl(given: &AclCreation) -> Result<Acl, Refusal> {
    let rule = Rule {
        principal: check_name(&given.principal, "a principal")?,
        host: spelt_as_usual(&given.host),
        operation: known(given.operation, Operation::from_repr, "operation")?,
        permission: known(given.permission_type, Permission::from_repr, "permission")?,
    };
    let (kind, name) = (
        known(given.resource_type, Kind::from_repr, "kind of resource")?,
        check_name(&given.resource_name, "a resource's name")?,
    );
    if kind == Kind::Cluster && name != CLUSTER {
        Err(invalid(format!("the cluster's name is {CLUSTER}")))
    } else if !rule.principal.contains(':') {
        Err(invalid("a principal is written User:NAME"))
    } else if rule.host != WILDCARD && rule.host.parse::<IpAddr>().is_err() {
        Err(invalid("a host is an IP address, or *"))
    } else {
        Ok(Acl {
            kind,
            pattern: known(given.resource_pattern_type, Pattern::from_repr, "kind of pattern")?,
            name,
            rule,
        })
    }
}

fn parse_filter(given: &DeleteAclsFilter) -> Result<Filter, Refusal> {
    fn chosen<T>(number: i8, from: fn(i8) -> Option<T>, what: &str) -> Result<Option<T>, Refusal> {
        (number != ANY).then(|| known(number, from, what)).transpose()
    }
    let is_of_resource = given.pattern_type_filter == MATCH;
    Ok(Filter {
        kind: chosen(given.resource_type_filter, Kind::from_repr, "kind of resource")?,
        pattern: if is_of_resource {
            None
        } else {
            chosen(given.pattern_type_filter, Pattern::from_repr, "kind of pattern")?
        },
        name: given.resource_name_filter.as_deref().map(String::from),
        is_of_resource,
        principal: given.principal_filter.as_deref().map(String::from),
        host: given.host_filter.as_deref().map(spelt_as_usual),
        operation: chosen(given.operation, Operation::from_repr, "operation")?,
        permission: chosen(given.permission_type, Permission::from_repr, "permission")?,
    })
}

impl Api for CreateAclsRequest {
    const SERVED: RangeInclusive<i16> = 1..=3;

    async fn answer(self, context: &Context, _: i16) -> CreateAclsResponse {
        let allowed = check(context, Operation::Alter);
        let parsed = parse_each(
            self.creations.iter().enumerate(),
            |(place, _)| *place,
            |(_, given)| allowed.clone().and_then(|()| parse_acl(given)),
        );
        let request = ChangeAccess {
            changes: parsed.values().flatten().cloned().map(AccessChange::Acl).collect(),
            validate_only: false,
        };
        let outcomes = context.decide(&request, request.changes.len(), admin_timeout(0)).await;
        let results = merge(parsed, outcomes).map(|(_, outcome)| {
            let (code, message) = error_fields(&outcome);
            AclCreationResult::default().with_error_code(code).with_error_message(message)
        });
        CreateAclsResponse::default().with_results(results.collect())
    }
}

impl Api for DescribeAclsRequest {
    const SERVED: RangeInclusive<i16> = 1..=3;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeAclsResponse {
        let given = DeleteAclsFilter::default()
            .with_resource_type_filter(self.resource_type_filter)
            .with_resource_name_filter(self.resource_name_filter)
            .with_pattern_type_filter(self.pattern_type_filter)
            .with_principal_filter(self.principal_filter)
            .with_host_filter(self.host_filter)
            .with_operation(self.operation)
            .with_permission_type(self.permission_type);
        let filter = check(context, Operation::Describe).and_then(|()| parse_filter(&given));
        let found: Vec<_> = filter
            .iter()
            .flat_map(|filter| Vec::from_iter(context.shard.image().acls.iter().filter(|acl| filter.matches(acl))))
            .collect();
        let resources = found
            .chunk_by(|one, other| (one.kind, one.pattern, &one.name) == (other.kind, other.pattern, &other.name))
            .map(|acls| {
                let rules = acls.iter().map(|Acl { rule, .. }| {
                    AclDescription::default()
                        .with_principal(text(&rule.principal))
                        .with_host(text(&rule.host))
                        .with_operation(rule.operation as i8)
                        .with_permission_type(rule.permission as i8)
                });
                let Acl { kind, pattern, name, .. } = &acls[0];
                DescribeAclsResource::default()
                    .with_resource_type(*kind as i8)
                    .with_resource_name(text(name))
                    .with_pattern_type(*pattern as i8)
                    .with_acls(rules.collect())
            });
        let (code, message) = error_fields(&filter);
        DescribeAclsResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resources(resources.collect())
    }
}

impl Api for DeleteAclsRequest {
    const SERVED: RangeInclusive<i16> = 1..=3;

    async fn answer(self, context: &Context, _: i16) -> DeleteAclsResponse {
        let within_limit = (self.filters.len() <= MAX_FILTERS)
            .then_some(())
            .ok_or(invalid(format!("a request may have {MAX_FILTERS} filters")));
        let allowed = check(context, Operation::Alter).and(within_limit);
        let parsed = parse_each(
            self.filters.iter().enumerate(),
            |(place, _)| *place,
            |(_, given)| allowed.clone().and_then(|()| parse_filter(given)),
        );
        let request = DeleteAcls(parsed.values().flatten().cloned().collect());
        let outcomes = context.decide(&request, request.0.len(), admin_timeout(0)).await;
        let results = merge(parsed, outcomes).map(|(_, outcome)| {
            let (code, message) = error_fields(&outcome);
            let deleted = outcome.into_iter().flatten().map(|Acl { kind, pattern, name, rule }| {
                DeleteAclsMatchingAcl::default()
                    .with_error_message(None)
                    .with_resource_type(kind as i8)
                    .with_resource_name(text(name))
                    .with_pattern_type(pattern as i8)
                    .with_principal(text(rule.principal))
                    .with_host(text(rule.host))
                    .with_operation(rule.operation as i8)
                    .with_permission_type(rule.permission as i8)
            });
            DeleteAclsFilterResult::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_matching_acls(deleted.collect())
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }
}
