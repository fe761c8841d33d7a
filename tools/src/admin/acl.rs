//! `ringwake acl`.

use anyhow::ensure;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use ringwake_controller::acl::{Acl, CLUSTER, Kind, Operation, Pattern, Permission, Rule};
use ringwake_wire::codec::text;
use serde_json::{Value, json};
use strum::VariantArray;

use super::session::{Session, check};

const ANY: i8 = 1;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a user rights, or with --deny take them whatever else is granted
    Add(Rights),
    /// Remove what `add` with the same arguments added
    Remove(Rights),
    /// List the ACLs
    List {
        /// Only this user's own
        user: Option<String>,
    },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("resource").required(true).multiple(true))]
pub struct Rights {
    /// A user's name, a certificate's subject, or * for all
    user: String,
    /// read, write, create, delete, alter, describe, describe-configs, alter-configs or all
    #[arg(value_name = "OPERATION,...", required = true, num_args = 1, value_delimiter = ',', value_parser = parse_operation)]
    operations: Vec<Operation>,
    /// A name, or * for all
    #[arg(long, group = "resource")]
    topic: Vec<String>,
    /// A name, or * for all
    #[arg(long, group = "resource")]
    group: Vec<String>,
    /// A name, or * for all
    #[arg(long, value_name = "ID", group = "resource")]
    transactional_id: Vec<String>,
    /// The cluster itself
    #[arg(long, group = "resource")]
    cluster: bool,
    /// The names stand for all that begin with them
    #[arg(long, conflicts_with = "cluster")]
    prefixed: bool,
    /// Only for connections from this IP address
    #[arg(long, default_value = "*")]
    host: String,
    /// Deny instead of allowing
    #[arg(long)]
    deny: bool,
}

fn parse_operation(text: &str) -> Result<Operation, String> {
    let letters = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let names = Vec::from_iter(Operation::VARIANTS.iter().map(Operation::to_string));
    let place = names.iter().position(|name| letters(name) == letters(text));
    place.map(|place| Operation::VARIANTS[place]).ok_or(format!("expected one of {}", names.join(", ")))
}

fn principal(user: &str) -> String {
    format!("User:{}", user.strip_prefix("User:").unwrap_or(user))
}

impl Rights {
    fn acls(self) -> anyhow::Result<Vec<Acl>> {
        let pattern = if self.prefixed { Pattern::Prefixed } else { Pattern::Literal };
        let permission = if self.deny { Permission::Deny } else { Permission::Allow };
        let cluster = Vec::from_iter(self.cluster.then(|| CLUSTER.into()));
        let mut acls = vec![];
        for (kind, names) in [
            (Kind::Topic, self.topic),
            (Kind::Group, self.group),
            (Kind::TransactionalId, self.transactional_id),
            (Kind::Cluster, cluster),
        ] {
            for name in names {
                ensure!(
                    !name.ends_with('*') || (name == "*" && !self.prefixed),
                    "* is no wildcard within {name:?}; give what precedes it, and --prefixed"
                );
                acls.extend(self.operations.iter().map(|operation| {
                    let rule = Rule {
                        principal: principal(&self.user),
                        host: self.host.clone(),
                        operation: *operation,
                        permission,
                    };
                    Acl { kind, pattern, name: name.clone(), rule }
                }));
            }
        }
        Ok(acls)
    }
}

fn row(Acl { kind, pattern, name, rule }: &Acl) -> Value {
    json!({
        "principal": rule.principal,
        "permission": rule.permission.to_string(),
        "operation": rule.operation.to_string(),
        "resource": kind.to_string(),
        "name": name,
        "pattern": pattern.to_string(),
        "host": rule.host,
    })
}

pub async fn run(session: &Session, command: Command) -> anyhow::Result<()> {
    let acls = match command {
        Command::Add(rights) => add(session, rights.acls()?).await?,
        Command::Remove(rights) => remove(session, rights.acls()?).await?,
        Command::List { user } => list(session, user).await?,
    };
    session.output.show(&acls.iter().map(row).collect());
    Ok(())
}

async fn add(session: &Session, acls: Vec<Acl>) -> anyhow::Result<Vec<Acl>> {
    let creations = acls.iter().map(|Acl { kind, pattern, name, rule }| {
        AclCreation::default()
            .with_resource_type(*kind as i8)
            .with_resource_name(text(name))
            .with_resource_pattern_type(*pattern as i8)
            .with_principal(text(&rule.principal))
            .with_host(text(&rule.host))
            .with_operation(rule.operation as i8)
            .with_permission_type(rule.permission as i8)
    });
    let answer = session.ask(&CreateAclsRequest::default().with_creations(creations.collect())).await?;
    answer.results.iter().try_for_each(|result| check(result.error_code, &result.error_message))?;
    Ok(acls)
}

/// Gives those that were there.
async fn remove(session: &Session, acls: Vec<Acl>) -> anyhow::Result<Vec<Acl>> {
    let filters = acls.iter().map(|Acl { kind, pattern, name, rule }| {
        DeleteAclsFilter::default()
            .with_resource_type_filter(*kind as i8)
            .with_resource_name_filter(Some(text(name)))
            .with_pattern_type_filter(*pattern as i8)
            .with_principal_filter(Some(text(&rule.principal)))
            .with_host_filter(Some(text(&rule.host)))
            .with_operation(rule.operation as i8)
            .with_permission_type(rule.permission as i8)
    });
    let results = session.ask(&DeleteAclsRequest::default().with_filters(filters.collect())).await?.filter_results;
    results.iter().try_for_each(|result| check(result.error_code, &result.error_message))?;
    let removed: Vec<_> = acls
        .into_iter()
        .zip(results)
        .filter(|(_, result)| !result.matching_acls.is_empty())
        .map(|(acl, _)| acl)
        .collect();
    ensure!(!removed.is_empty(), "there is no such ACL; `ringwake acl list` shows those there are");
    Ok(removed)
}

async fn list(session: &Session, user: Option<String>) -> anyhow::Result<Vec<Acl>> {
    let request = DescribeAclsRequest::default()
        .with_resource_type_filter(ANY)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(ANY)
        .with_principal_filter(user.map(|user| text(principal(&user))))
        .with_host_filter(None)
        .with_operation(ANY)
        .with_permission_type(ANY);
    let answer = session.ask(&request).await?;
    check(answer.error_code, &answer.error_message)?;
    let acls = answer.resources.iter().flat_map(|resource| {
        resource.acls.iter().filter_map(|found| {
            let (operation, permission) =
                (Operation::from_repr(found.operation)?, Permission::from_repr(found.permission_type)?);
            let (kind, pattern) =
                (Kind::from_repr(resource.resource_type)?, Pattern::from_repr(resource.pattern_type)?);
            let rule =
                Rule { principal: found.principal.to_string(), host: found.host.to_string(), operation, permission };
            Some(Acl { kind, pattern, name: resource.resource_name.to_string(), rule })
        })
    });
    Ok(acls.collect())
}
