//! Changing credentials, ACLs and quotas.

use std::collections::BTreeSet;

use ringwake_wire::sasl::{Credential, Hash};
use ringwake_wire::{ErrorCode, Refusal};
use serde::{Deserialize, Serialize};

use crate::acl::{Acl, Filter};
use crate::quota::{Direction, Entity};
use crate::{Image, Record};

/// Of credentials, of ACLs, and of quotas. Every broker holds them all.
const MAX_OF_EACH: usize = 100_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AccessChange {
    /// `None` deletes.
    Credential(String, Hash, Option<Credential>),
    /// Does nothing once the cluster has a user.
    FirstUser(String, Vec<Credential>),
    Acl(Acl),
    Quotas(Entity, Vec<(Direction, Option<u64>)>),
}

pub fn change_access(image: &Image, changes: &[AccessChange]) -> (Vec<Record>, Vec<Result<(), Refusal>>) {
    let (mut records, acls) = (vec![], image.acls.iter().count());
    let mut change = |change: &AccessChange| {
        let (held, new) = match change.clone() {
            AccessChange::Credential(user, hash, None) if !image.credentials.contains_key(&(user.clone(), hash)) => {
                return Err(Refusal::new(
                    ErrorCode::ResourceNotFound,
                    format!("the user has no credential for {}", hash.mechanism()),
                ));
            }
            AccessChange::Credential(user, hash, new) => {
                (new.as_ref().map(|_| image.credentials.len()), vec![Record::Credential(user, hash, new)])
            }
            AccessChange::FirstUser(..) if !image.credentials.is_empty() => return Ok(()),
            AccessChange::FirstUser(user, all) => {
                (None, all.into_iter().map(|new| Record::Credential(user.clone(), new.hash, Some(new))).collect())
            }
            AccessChange::Acl(acl) => (Some(acls), vec![Record::Acl(acl, true)]),
            AccessChange::Quotas(entity, rates) => (
                rates.iter().find_map(|(_, rate)| rate.map(|_| image.quotas.len())),
                rates.into_iter().map(|(direction, rate)| Record::Quota(entity.clone(), direction, rate)).collect(),
            ),
        };
        if held.is_some_and(|held| held + records.len() >= MAX_OF_EACH) {
            return Err(Refusal::new(
                ErrorCode::PolicyViolation,
                format!("a cluster holds at most {MAX_OF_EACH} of these"),
            ));
        }
        records.extend(new);
        Ok(())
    };
    let outcomes = changes.iter().map(&mut change).collect();
    (records, outcomes)
}

/// Gives what each filter matched.
pub fn delete_acls(image: &Image, filters: &[Filter]) -> (Vec<Record>, Vec<Result<Vec<Acl>, Refusal>>) {
    let all: Vec<_> = image.acls.iter().collect();
    let mut room = MAX_OF_EACH;
    let matches = |filter: &Filter| {
        let matched: Vec<_> = all.iter().filter(|acl| filter.matches(acl)).collect();
        room = room
            .checked_sub(matched.len())
            .ok_or(Refusal::new(ErrorCode::PolicyViolation, "the filters match too much"))?;
        Ok(matched.into_iter().cloned().collect())
    };
    let outcomes: Vec<Result<Vec<_>, _>> = filters.iter().map(matches).collect();
    let doomed: BTreeSet<_> = outcomes.iter().flatten().flatten().cloned().collect();
    (doomed.into_iter().map(|acl| Record::Acl(acl, false)).collect(), outcomes)
}
