//! Access control lists, with Kafka's numbers and Kafka's rules.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub const WILDCARD: &str = "*";
pub const EVERY_USER: &str = "User:*";
/// The name that the one cluster resource has.
pub const CLUSTER: &str = "kafka-cluster";

macro_rules! numbered {
    ($name:ident { $($variant:ident = $number:literal),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::FromRepr, strum::VariantArray)]
        #[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
        #[repr(i8)]
        pub enum $name { $($variant = $number),* }
    };
}

numbered!(Kind { Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6, User = 7 });
numbered!(Pattern { Literal = 3, Prefixed = 4 });
numbered!(Permission { Deny = 2, Allow = 3 });
numbered!(Operation {
    All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8, ClusterAction = 9,
    DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12, CreateTokens = 13, DescribeTokens = 14, TwoPhaseCommit = 15
});

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule {
    pub principal: String,
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub kind: Kind,
    pub pattern: Pattern,
    pub name: String,
    pub rule: Rule,
}

/// `None` is any.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filter {
    pub kind: Option<Kind>,
    pub pattern: Option<Pattern>,
    pub name: Option<String>,
    /// Whether `name` is a resource's, and every ACL that applies to it is meant.
    pub is_of_resource: bool,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

type ByName = BTreeMap<String, BTreeSet<Rule>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Acls(BTreeMap<(Kind, Pattern), ByName>);

impl Rule {
    pub fn is_for(&self, principal: &str, host: &str) -> bool {
        [principal, EVERY_USER].contains(&self.principal.as_str()) && [host, WILDCARD].contains(&self.host.as_str())
    }

    /// Whoever may use or change a thing may describe it. A denial implies nothing.
    pub fn covers(&self, operation: Operation) -> bool {
        use Operation::*;
        let is_implied = matches!(
            (self.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        [All, operation].contains(&self.operation) || (is_implied && self.permission == Permission::Allow)
    }
}

impl Filter {
    pub fn matches(&self, Acl { kind, pattern, name, rule }: &Acl) -> bool {
        fn is<T: PartialEq>(wanted: &Option<T>, found: &T) -> bool {
            wanted.as_ref().is_none_or(|wanted| wanted == found)
        }
        let is_named = match (&self.name, pattern) {
            (Some(resource), Pattern::Literal) if self.is_of_resource => name == resource || name == WILDCARD,
            (Some(resource), Pattern::Prefixed) if self.is_of_resource => resource.starts_with(name),
            _ => is(&self.name, name),
        };
        is_named
            && is(&self.kind, kind)
            && is(&self.pattern, pattern)
            && is(&self.principal, &rule.principal)
            && is(&self.host, &rule.host)
            && is(&self.operation, &rule.operation)
            && is(&self.permission, &rule.permission)
    }
}

impl Acls {
    pub fn set(&mut self, Acl { kind, pattern, name, rule }: Acl, is_present: bool) {
        let by_name = self.0.entry((kind, pattern)).or_default();
        let rules = by_name.entry(name.clone()).or_default();
        if is_present {
            rules.insert(rule);
        } else if rules.remove(&rule) && rules.is_empty() {
            by_name.remove(&name);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Acl> {
        self.0.iter().flat_map(|((kind, pattern), by_name)| {
            by_name.iter().flat_map(|(name, rules)| {
                rules.iter().map(|rule| Acl { kind: *kind, pattern: *pattern, name: name.clone(), rule: rule.clone() })
            })
        })
    }

    /// The names and prefixes of this kind that have rules.
    pub fn named(&self, kind: Kind) -> impl Iterator<Item = (&String, &BTreeSet<Rule>)> {
        self.0.range((kind, Pattern::Literal)..=(kind, Pattern::Prefixed)).flat_map(|(_, by_name)| by_name)
    }

    /// Every rule that applies to a resource, for whomever.
    pub fn rules_for<'a>(&'a self, kind: Kind, name: &'a str) -> impl Iterator<Item = &'a Rule> {
        let literal = self
            .0
            .get(&(kind, Pattern::Literal))
            .into_iter()
            .flat_map(move |by_name| [by_name.get(name), by_name.get(WILDCARD)]);
        let prefixed =
            self.0.get(&(kind, Pattern::Prefixed)).into_iter().flat_map(move |by_name| prefixes_of(by_name, name));
        literal.flatten().chain(prefixed).flatten()
    }
}

/// Steps back through the sorted prefixes, each time to the longest that could still fit.
fn prefixes_of<'a>(by_name: &'a ByName, mut rest: &'a str) -> impl Iterator<Item = &'a BTreeSet<Rule>> {
    use std::ops::Bound::{Included, Unbounded};
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let (prefix, rules) = by_name.range::<str, _>((Unbounded, Included(rest))).next_back()?;
            let shared = prefix.bytes().zip(rest.bytes()).take_while(|(one, other)| one == other).count();
            let fits = shared == prefix.len();
            rest = &rest[..rest.floor_char_boundary(shared.saturating_sub(fits.into()))];
            if fits {
                return Some(rules);
            }
        }
        None
    })
}
