//! AlterUserScramCredentials and DescribeUserScramCredentials.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, DescribeUserScramCredentialsRequest,
    DescribeUserScramCredentialsResponse,
};
use ringwake_controller::acl::Operation;
use ringwake_controller::decide::AccessChange;
use ringwake_controller::protocol::ChangeAccess;
use ringwake_wire::codec::text;
use ringwake_wire::sasl::{Credential, Hash, ITERATIONS};
use ringwake_wire::{ErrorCode, Refusal};

use super::{MAX_NAME_BYTES, check_name};
use crate::api::{Api, Context, admin_timeout, error_fields, merge};

/// Kafka has an error of its own for a user who is named twice.
fn once_each<'a, T>(
    items: impl Iterator<Item = (&'a str, Result<T, Refusal>)>,
) -> BTreeMap<&'a str, Result<T, Refusal>> {
    let mut parsed = BTreeMap::new();
    for (user, item) in items {
        let repeated = Err(Refusal::new(ErrorCode::DuplicateResource, "the request names this user twice"));
        parsed.entry(user).and_modify(|first| *first = repeated).or_insert(item);
    }
    parsed
}

fn parse(user: &str, mechanism: i8, new: Option<&ScramCredentialUpsertion>) -> Result<AccessChange, Refusal> {
    let unacceptable = |reason: String| Refusal::new(ErrorCode::UnacceptableCredential, reason);
    let user = check_name(user, "a user's name").map_err(|refusal| unacceptable(refusal.reason))?;
    let hash = Hash::from_repr(mechanism)
        .ok_or(Refusal::new(ErrorCode::UnsupportedSaslMechanism, "there is no such SCRAM mechanism"))?;
    let credential =
        new.map(|new| match u32::try_from(new.iterations).ok().filter(|count| ITERATIONS.contains(count)) {
            None => {
                Err(unacceptable(format!("the iterations must be from {} to {}", ITERATIONS.start(), ITERATIONS.end())))
            }
            _ if !(1..=MAX_NAME_BYTES).contains(&new.salt.len()) || new.salted_password.len() != hash.length() => {
                Err(unacceptable("the salt or the salted password has an impossible length".into()))
            }
            Some(iterations) => Ok(Credential::new(hash, &new.salted_password, &new.salt, iterations)),
        });
    Ok(AccessChange::Credential(user, hash, credential.transpose()?))
}

impl Api for AlterUserScramCredentialsRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;

    async fn answer(self, context: &Context, _: i16) -> AlterUserScramCredentialsResponse {
        let allowed = context.rights().check_cluster(Operation::Alter);
        let deletions = self.deletions.iter().map(|old| (old.name.as_str(), old.mechanism, None));
        let all = deletions.chain(self.upsertions.iter().map(|new| (new.name.as_str(), new.mechanism, Some(new))));
        let parsed = once_each(
            all.map(|(user, mechanism, new)| (user, allowed.clone().and_then(|()| parse(user, mechanism, new)))),
        );
        let request = ChangeAccess { changes: parsed.values().flatten().cloned().collect(), validate_only: false };
        let outcomes = context.decide(&request, request.changes.len(), admin_timeout(0)).await;
        let results = merge(parsed, outcomes).map(|(user, outcome)| {
            let (code, message) = error_fields(&outcome);
            AlterUserScramCredentialsResult::default()
                .with_user(text(user))
                .with_error_code(code)
                .with_error_message(message)
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }
}

impl Api for DescribeUserScramCredentialsRequest {
    const SERVED: RangeInclusive<i16> = 0..=0;
    const ANSWER_MAY_BE_LARGE: bool = true;

    async fn answer(self, context: &Context, _: i16) -> DescribeUserScramCredentialsResponse {
        let (image, response) =
            (context.shard.image(), DescribeUserScramCredentialsResponse::default().with_error_message(None));
        if let Err(refusal) = context.rights().check_cluster(Operation::Describe) {
            return response.with_error_code(refusal.code).with_error_message(Some(text(refusal.reason)));
        }
        let mut users = once_each(self.users.iter().flatten().map(|user| (user.name.as_str(), Ok(()))));
        if users.is_empty() {
            users.extend(image.credentials.keys().map(|(user, _)| (user.as_str(), Ok(()))));
        }
        let results = users.into_iter().map(|(user, is_named_once)| {
            let held = Hash::ALL.into_iter().filter_map(|hash| image.credentials.get(&(user.into(), hash)));
            let held = held.map(|held| {
                CredentialInfo::default().with_mechanism(held.hash as i8).with_iterations(held.iterations as i32)
            });
            let held = Some(Vec::from_iter(held)).filter(|held| !held.is_empty());
            let outcome =
                is_named_once.and(held.ok_or(Refusal::new(ErrorCode::ResourceNotFound, "there is no such user")));
            let (code, message) = error_fields(&outcome);
            DescribeUserScramCredentialsResult::default()
                .with_user(text(user))
                .with_error_code(code)
                .with_error_message(message)
                .with_credential_infos(outcome.unwrap_or_default())
        });
        response.with_results(results.collect())
    }
}
