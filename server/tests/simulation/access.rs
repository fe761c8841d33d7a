//! Logging in, and keeping strangers from acting as nodes.

use std::io::{self, ErrorKind};

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, MetadataRequest, SaslHandshakeRequest};
use ringwake_runtime::net::{Address, Socket};
use ringwake_runtime::{now, sim, sleep};
use ringwake_wire::NodeId;
use ringwake_wire::client::{Cluster, Connection, Owner, Security};
use ringwake_wire::codec::{encode_request, text};
use ringwake_wire::frame::FrameReader;
use ringwake_wire::sasl::{Hash, Login, Mechanism};

use crate::cluster::{BOTH, Settings, Sim, address, ms, scenario_on};
use crate::requests::call;

/// The simulation's own client stays an anonymous super user on the usual port. Others log in on the next.
pub const SECURED: Settings<'_> = &[
    ("listeners", "PLAINTEXT://:9092,SASL_PLAINTEXT://:9093,CONTROLLER://:19092"),
    ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512"),
    ("sasl.initial.user", "first"),
    ("sasl.initial.password", "first's password"),
    ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
    ("super.users", "User:ANONYMOUS"),
];
const MECHANISMS: [Mechanism; 3] = [Mechanism::Plain, Mechanism::ScramSha256, Mechanism::ScramSha512];

fn door(id: i32) -> Address {
    Address::new(format!("node{id}"), 9093)
}

pub async fn log_in(id: i32, mechanism: Mechanism, user: &str, password: &str) -> io::Result<Connection> {
    let login = Login { mechanism, user: user.into(), password: password.to_owned().into() };
    Connection::open_with(&door(id), &Security { tls: None, login: Some(login) }).await
}

/// As the first user, who has no rights.
pub async fn stranger() -> Connection {
    log_in(1, Mechanism::ScramSha256, "first", "first's password").await.unwrap()
}

/// What it is sent before the connection is closed.
async fn until_closed(address: &Address, bytes: Vec<Bytes>) -> Vec<u8> {
    let (socket, mut received) = (Socket::connect(address).await.unwrap(), vec![]);
    socket.send(bytes).await.unwrap();
    while let Ok(more) = socket.receive(BytesMut::with_capacity(100), 100).await {
        received.extend(more);
    }
    received
}

#[test]
fn passwords_are_kept_hashed_and_hold_on_every_broker_until_they_change() {
    scenario_on(&[BOTH, BOTH, BOTH], SECURED, async |sim| {
        for (id, mechanism) in (1..).zip(MECHANISMS) {
            log_in(id, mechanism, "first", "first's password")
                .await
                .unwrap()
                .call(&MetadataRequest::default())
                .await
                .unwrap();
            for (user, password) in [("first", "wrong"), ("nobody", "first's password")] {
                let refusal = log_in(id, mechanism, user, password).await.err().unwrap();
                assert!(
                    refusal.kind() == ErrorKind::PermissionDenied
                        && refusal.to_string().contains("invalid credentials"),
                    "{refusal}"
                );
            }
        }
        let new = ScramCredentialUpsertion::default()
            .with_name(text("first"))
            .with_mechanism(2)
            .with_iterations(4096)
            .with_salt("salt".into());
        let new = new.with_salted_password(Hash::Sha512.salt_password(b"changed", b"salt", 4096).into());
        let old = ScramCredentialDeletion::default().with_name(text("first")).with_mechanism(1);
        let request = AlterUserScramCredentialsRequest::default;
        for request in [request().with_upsertions(vec![new]), request().with_deletions(vec![old])] {
            assert_eq!(call(1, &request).await.unwrap().results[0].error_code, 0);
        }
        // The file's password must not come back with a restart.
        sim.ids().into_iter().for_each(|id| sim.machine(id).cut_power());
        sim.start_all().await;
        for (mechanism, has_credential) in MECHANISMS.into_iter().zip([true, false, true]) {
            assert!(log_in(2, mechanism, "first", "first's password").await.is_err());
            assert_eq!(log_in(2, mechanism, "first", "changed").await.is_ok(), has_credential);
        }
        let settings = format!(
            "{:?}{:?}",
            sim.client.refresh(&[]).await,
            sim.client.settings(Owner::Broker(NodeId(1))).await.unwrap()
        );
        assert!(
            settings.contains("super.users")
                && !settings.contains("s password")
                && !settings.contains("simulation's own")
        );
        let holds_it = |bytes: &[u8]| bytes.windows(10).any(|part| part == b"s password");
        assert!(!sim.machine(1).disk(|disk| disk.files().iter().any(|(_, bytes)| holds_it(bytes))));
    });
}

#[test]
fn before_a_login_nothing_is_served_frames_are_small_and_time_is_short() {
    scenario_on(&[BOTH], SECURED, async |_| {
        let metadata = encode_request(0, 1, &MetadataRequest::default()).unwrap();
        for (bytes, allowed) in [
            (metadata, ms(0)..ms(500)),
            (vec![100_000u32.to_be_bytes().to_vec().into()], ms(0)..ms(500)),
            (vec![], ms(9000)..ms(11_000)),
        ] {
            let began = now();
            assert!(until_closed(&door(1), bytes).await.is_empty() && allowed.contains(&(now() - began)));
        }
        // The oldest clients send their password in a bare frame.
        let (socket, mut frames) = (Socket::connect(&door(1)).await.unwrap(), FrameReader::unbudgeted(1 << 20));
        socket
            .send(encode_request(0, 0, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into())).unwrap())
            .await
            .unwrap();
        socket.send(vec![Bytes::from("\0\0\0\x17\0first\0first's password")]).await.unwrap();
        socket.send(encode_request(1, 1, &MetadataRequest::default()).unwrap()).await.unwrap();
        for is_empty in [false, true, false] {
            assert_eq!(frames.next(&socket).await.unwrap().bytes.is_empty(), is_empty);
        }
    });
}

#[test]
fn only_a_node_with_the_secret_gets_in() {
    sim::run(0, async {
        let secrets = ("cluster.secret", "sixteen letters!|sixteen letters?|sixteen letters!");
        let sim = Sim::new(&[BOTH, "broker", "broker"], &[secrets]);
        sim.ids().into_iter().for_each(|id| sim.start(id));
        // Strangers who stand still take every place for unproven connections.
        let (peers, mut strangers) = (Address::new("node1", 19092), vec![]);
        sleep(ms(500)).await;
        for _ in 0..1100 {
            strangers.push(Socket::connect(&peers).await.unwrap());
        }
        sim.machine(3).kill();
        sim.start(3);
        sleep(ms(2000)).await;
        let client = Cluster::new(vec![address(3)]);
        client.refresh(&[]).await.unwrap();
        assert_eq!(client.brokers(), [NodeId(1), NodeId(3)]);
        // Without proof it is told nothing, and with a wrong one only the nonce.
        for (means, expected_bytes) in [(0, 0), (1, 16)] {
            let preamble = [&b"RWp1\xff\xff\xff\xff"[..], &[means], &[0; 48]].concat();
            assert_eq!(until_closed(&peers, vec![preamble.into()]).await.len(), expected_bytes);
        }
    });
}
