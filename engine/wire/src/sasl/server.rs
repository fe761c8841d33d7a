//! The side that checks a login.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Credential, Hash, ITERATIONS, Mechanism, attribute};

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Challenge(String),
    Accepted {
        user: String,
        farewell: String,
    },
    /// With the name that was tried, if any.
    Refused(Option<String>),
}

struct Challenged {
    user: String,
    credential: Credential,
    /// The start of the first message, which the second repeats.
    header: String,
    nonce: String,
    transcript: String,
}

pub struct Server {
    mechanism: Mechanism,
    nonce: String,
    /// Makes up a steady salt for each name that is no user's, so that a stranger cannot tell which are.
    decoy_seed: Vec<u8>,
    challenged: Option<Challenged>,
}

impl Server {
    pub fn new(mechanism: Mechanism, nonce: String, decoy_seed: &[u8]) -> Self {
        Self { mechanism, nonce, decoy_seed: decoy_seed.into(), challenged: None }
    }

    /// `credential` finds a user's.
    pub fn take(&mut self, message: &[u8], credential: impl Fn(&str, Hash) -> Option<Credential>) -> Step {
        let step =
            str::from_utf8(message).ok().and_then(|message| match (self.mechanism.hash(), self.challenged.take()) {
                (None, _) => self.check_plain(message, credential),
                (Some(hash), None) => self.challenge(message, hash, credential),
                (Some(_), Some(challenged)) => Some(challenged.check(message)),
            });
        step.unwrap_or(Step::Refused(None))
    }

    /// No key hashes to its empty one.
    fn decoy(&self, user: &str, hash: Hash) -> Credential {
        let salt = hash.sign(&self.decoy_seed, user.as_bytes())[..16].into();
        Credential { hash, iterations: *ITERATIONS.start(), salt, stored_key: vec![], server_key: vec![] }
    }

    fn check_plain(&self, message: &str, credential: impl Fn(&str, Hash) -> Option<Credential>) -> Option<Step> {
        let [acting_as, user, password] = message.split('\0').collect::<Vec<_>>()[..] else { return None };
        let found = Hash::ALL
            .into_iter()
            .find_map(|hash| credential(user, hash))
            .unwrap_or_else(|| self.decoy(user, Hash::Sha256));
        let salted = found.hash.salt_password(password.as_bytes(), &found.salt, found.iterations);
        Some(match found.accepts(&found.hash.client_key(&salted)) && ["", user].contains(&acting_as) {
            true => Step::Accepted { user: user.into(), farewell: String::new() },
            false => Step::Refused(Some(user.into())),
        })
    }

    fn challenge(
        &mut self,
        message: &str,
        hash: Hash,
        credential: impl Fn(&str, Hash) -> Option<Credential>,
    ) -> Option<Step> {
        let ["n" | "y", acting_as, greeting] = message.splitn(3, ',').collect::<Vec<_>>()[..] else { return None };
        let (name, nonce) = (attribute(greeting, "n=")?, format!("{}{}", attribute(greeting, "r=")?, self.nonce));
        let is_plain_login = greeting.starts_with("n=") && attribute(greeting, "tokenauth=") != Some("true");
        (is_plain_login && (acting_as.is_empty() || acting_as.strip_prefix("a=") == Some(name))).then_some(())?;
        let user = name.replace("=2C", ",").replace("=3D", "=");
        let credential = credential(&user, hash).unwrap_or_else(|| self.decoy(&user, hash));
        let challenge = format!("r={nonce},s={},i={}", BASE64_STANDARD.encode(&credential.salt), credential.iterations);
        let (header, transcript) =
            (BASE64_STANDARD.encode(&message[..message.len() - greeting.len()]), format!("{greeting},{challenge}"));
        self.challenged = Some(Challenged { user, credential, header, nonce, transcript });
        Some(Step::Challenge(challenge))
    }
}

impl Challenged {
    fn check(self, message: &str) -> Step {
        let signature = || {
            let (unproven, proof) = message.rsplit_once(",p=")?;
            let (proof, transcript) = (BASE64_STANDARD.decode(proof).ok()?, format!("{},{unproven}", self.transcript));
            // librdkafka before 2.6.1 puts its own nonce in front once more.
            let is_sound =
                attribute(unproven, "c=")? == self.header && attribute(unproven, "r=")?.ends_with(&self.nonce);
            (is_sound && self.credential.accepts(&self.credential.mask(&proof, &transcript)))
                .then(|| self.credential.server_signature(&transcript))
        };
        match signature() {
            Some(signature) => {
                Step::Accepted { user: self.user, farewell: format!("v={}", BASE64_STANDARD.encode(signature)) }
            }
            None => Step::Refused(Some(self.user)),
        }
    }
}
