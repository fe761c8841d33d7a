//! `ringwake user`.

use std::collections::BTreeMap;
use std::io::IsTerminal;

use anyhow::{Context, ensure};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest};
use ringwake_runtime::random_u128;
use ringwake_wire::codec::text;
use ringwake_wire::sasl::{Hash, ITERATIONS};
use serde_json::json;

use super::session::{Session, check};
use crate::output::printable;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a user or change its password, for every mechanism. The password is asked for, or piped in
    Set { user: String },
    /// List the users
    List,
    /// Delete a user. Its open connections and its ACLs stay
    Delete { user: String },
}

pub async fn run(session: &Session, command: Command) -> anyhow::Result<()> {
    let request = AlterUserScramCredentialsRequest::default;
    match command {
        Command::List => {
            let row = |(user, hashes): (String, Vec<Hash>)| json!({"user": user, "mechanisms": Vec::from_iter(hashes.iter().map(|hash| hash.mechanism().to_string()))});
            session.output.show(&users(session).await?.into_iter().map(row).collect());
        }
        Command::Set { user } => {
            let (password, iterations) = (read_password()?, *ITERATIONS.start());
            for hash in Hash::ALL {
                let salt = random_u128().to_be_bytes();
                let new = ScramCredentialUpsertion::default()
                    .with_name(text(&user))
                    .with_mechanism(hash as i8)
                    .with_iterations(iterations as i32)
                    .with_salted_password(hash.salt_password(password.as_bytes(), &salt, iterations).into())
                    .with_salt(salt.to_vec().into());
                alter(session, request().with_upsertions(vec![new])).await?;
            }
            session.output.tell(&json!({"set": user}), format_args!("Set the password of {}.", printable(&user)));
        }
        Command::Delete { user } => {
            let hashes = users(session).await?.remove(&user).with_context(|| format!("there is no user {user:?}"))?;
            session.confirm(format!("{user:?} will no longer be able to log in"))?;
            for hash in hashes {
                let old = ScramCredentialDeletion::default().with_name(text(&user)).with_mechanism(hash as i8);
                alter(session, request().with_deletions(vec![old])).await?;
            }
            session.output.tell(&json!({"deleted": user}), format_args!("Deleted {}.", printable(&user)));
        }
    }
    Ok(())
}

/// A request may name a user only once.
async fn alter(session: &Session, request: AlterUserScramCredentialsRequest) -> anyhow::Result<()> {
    Ok(session
        .ask(&request)
        .await?
        .results
        .iter()
        .try_for_each(|result| check(result.error_code, &result.error_message))?)
}

async fn users(session: &Session) -> anyhow::Result<BTreeMap<String, Vec<Hash>>> {
    let answer = session.ask(&DescribeUserScramCredentialsRequest::default().with_users(None)).await?;
    check(answer.error_code, &answer.error_message)?;
    let users = answer.results.iter().map(|found| {
        (
            found.user.to_string(),
            found.credential_infos.iter().filter_map(|held| Hash::from_repr(held.mechanism)).collect(),
        )
    });
    Ok(users.collect())
}

/// Never from the command line, which other users of the machine can read.
fn read_password() -> anyhow::Result<String> {
    let password = if std::io::stdin().is_terminal() {
        let password = rpassword::prompt_password("Password: ")?;
        ensure!(password == rpassword::prompt_password("Again: ")?, "the passwords differ");
        password
    } else {
        std::io::stdin().lines().next().transpose()?.unwrap_or_default().trim_start_matches('\u{feff}').into()
    };
    ensure!(!password.is_empty(), "the password is empty");
    Ok(password)
}
