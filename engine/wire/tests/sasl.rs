//! Both sides of SASL. Other implementations check them in the tests with outside clients.

use ringwake_wire::sasl::{Client, Credential, Hash, Login, Mechanism, Server, Step};

const USER: &str = "a,b=2C";
const MECHANISMS: [Mechanism; 3] = [Mechanism::Plain, Mechanism::ScramSha256, Mechanism::ScramSha512];

fn credential(user: &str, hash: Hash) -> Option<Credential> {
    (user == USER)
        .then(|| Credential::new(hash, &hash.salt_password("pässword".as_bytes(), b"salt", 4096), b"salt", 4096))
}

/// Who got in, when each of the client's messages passes through `tamper`.
fn log_in(mechanism: Mechanism, user: &str, password: &str, tamper: impl Fn(String) -> String) -> Option<String> {
    let login = Login { mechanism, user: user.into(), password: password.to_owned().into() };
    let ((mut client, mut message), mut server) =
        (Client::new(&login, "ours".into()), Server::new(mechanism, "theirs".into(), b"seed"));
    loop {
        match server.take(tamper(message).as_bytes(), credential) {
            Step::Challenge(challenge) => message = client.take(challenge.as_bytes()).ok()??,
            Step::Accepted { user, farewell } => {
                assert!(
                    mechanism == Mechanism::Plain || client.take(b"v=AAAA").is_err(),
                    "the broker must prove itself too"
                );
                return client.take(farewell.as_bytes()).is_ok_and(|next| next.is_none()).then_some(user);
            }
            Step::Refused(_) => return None,
        }
    }
}

#[test]
fn only_the_right_name_and_password_get_in() {
    for mechanism in MECHANISMS {
        assert_eq!(log_in(mechanism, USER, "pässword", |same| same).as_deref(), Some(USER));
        for (user, password) in [(USER, "password"), (USER, ""), ("stranger", "pässword"), ("stranger", ""), ("", "")]
        {
            assert_eq!(log_in(mechanism, user, password, |same| same), None, "{mechanism} {user} {password}");
        }
    }
}

#[test]
fn a_changed_or_shortened_message_is_refused() {
    for mechanism in MECHANISMS {
        let acting_as_another =
            |message: String| message.replacen("n,,", "n,a=root,", 1).replacen("\0a,", "root\0a,", 1);
        assert_eq!(log_in(mechanism, USER, "pässword", acting_as_another), None);
        for dropped in 1..24 {
            let shorten =
                |message: String| message.chars().take(message.chars().count().saturating_sub(dropped)).collect();
            assert_eq!(log_in(mechanism, USER, "pässword", shorten), None);
        }
    }
    let without_proof =
        |message: String| message.split_once(",p=").map_or(message.clone(), |(start, _)| format!("{start},p="));
    for user in [USER, "stranger"] {
        assert_eq!(log_in(Mechanism::ScramSha256, user, "pässword", without_proof), None);
    }
}
