//! The side that logs in.

use base64::prelude::{BASE64_STANDARD, Engine};
use ringwake_runtime::Secret;

use super::{Credential, ITERATIONS, Mechanism, attribute, is_same};

#[derive(Clone, Debug)]
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: Secret,
}

pub struct Client<'a> {
    login: &'a Login,
    nonce: String,
    expected_signature: Option<Vec<u8>>,
}

impl<'a> Client<'a> {
    /// With its first message.
    pub fn new(login: &'a Login, nonce: String) -> (Self, String) {
        let client = Self { login, nonce, expected_signature: None };
        let first = match login.mechanism {
            Mechanism::Plain => format!("\0{}\0{}", login.user, login.password.expose()),
            _ => format!("n,,{}", client.greeting()),
        };
        (client, first)
    }

    fn greeting(&self) -> String {
        format!("n={},r={}", self.login.user.replace('=', "=3D").replace(',', "=2C"), self.nonce)
    }

    /// The next message, or `None` once it is logged in.
    pub fn take(&mut self, answer: &[u8]) -> Result<Option<String>, &'static str> {
        const SENSELESS: &str = "the broker's SCRAM message makes no sense";
        let Some(hash) = self.login.mechanism.hash() else { return Ok(None) };
        let answer = str::from_utf8(answer).map_err(|_| SENSELESS)?;
        let bytes =
            |start| attribute(answer, start).and_then(|text| BASE64_STANDARD.decode(text).ok()).ok_or(SENSELESS);
        if let Some(expected) = &self.expected_signature {
            return is_same(&bytes("v=")?, expected).then_some(None).ok_or("the broker does not know the password");
        }
        let nonce = attribute(answer, "r=").filter(|nonce| nonce.starts_with(&self.nonce)).ok_or(SENSELESS)?;
        let iterations = attribute(answer, "i=")
            .and_then(|text| text.parse().ok())
            .filter(|count| ITERATIONS.contains(count))
            .ok_or(SENSELESS)?;
        let (salt, unproven) = (bytes("s=")?, format!("c=biws,r={nonce}"));
        let salted = hash.salt_password(self.login.password.expose().as_bytes(), &salt, iterations);
        let (credential, transcript) =
            (Credential::new(hash, &salted, &salt, iterations), format!("{},{answer},{unproven}", self.greeting()));
        self.expected_signature = Some(credential.server_signature(&transcript));
        Ok(Some(format!(
            "{unproven},p={}",
            BASE64_STANDARD.encode(credential.mask(&hash.client_key(&salted), &transcript))
        )))
    }
}
