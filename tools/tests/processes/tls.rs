//! TLS for clients and between nodes, and the commands over it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};
use ringwake::local_cluster::{LocalCluster, Ports};
use serde_json::json;

use crate::running::{Operator, wait_until};
use crate::{BINARY, scratch};

const PASSWORD: &str = "the admin's password";

struct Authority(CertifiedIssuer<'static, KeyPair>);

fn subject(name: &str, host: &str) -> CertificateParams {
    let mut parameters = CertificateParams::new([host.into()]).unwrap();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

impl Authority {
    fn new(directory: &Path, name: &str) -> Self {
        let mut parameters = subject(name, name);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        fs::write(directory.join(format!("{name}.pem")), issuer.pem()).unwrap();
        Self(issuer)
    }

    fn issue(&self, path: &Path, parameters: &CertificateParams) {
        let key = KeyPair::generate().unwrap();
        // As an editor on Windows might save it.
        let text = format!("\u{feff}{}{}", key.serialize_pem(), parameters.signed_by(&key, &self.0).unwrap().pem());
        fs::write(path, text.replace('\n', " \r\n")).unwrap();
    }
}

/// Clients come by `protocol`, and nodes prove themselves by their certificates. The fourth has a client's.
fn cluster(directory: &Path, authority: &Authority, protocol: &str) -> LocalCluster {
    authority.issue(&directory.join("node.pem"), &subject("node", "127.0.0.1"));
    authority.issue(&directory.join("alice.pem"), &subject("alice", "127.0.0.1"));
    let settings = |node| {
        let settings = [
            ("journal.bytes", "4194304"),
            ("listener.security.protocol.map", &format!("PLAINTEXT:{protocol},CONTROLLER:SSL")),
            ("ssl.keystore.location", if node < 4 { "../node.pem" } else { "../alice.pem" }),
            ("ssl.truststore.location", "../ours.pem"),
            ("ssl.client.auth", "required"),
            ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-512"),
            ("sasl.initial.user", "admin"),
            ("sasl.initial.password", PASSWORD),
            ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
            ("super.users", "User:admin;User:CN=root"),
        ];
        settings.map(|(key, value)| (key.into(), value.into())).into()
    };
    let mut cluster =
        LocalCluster::configure(Path::new(BINARY), directory, 4, Ports::free().unwrap(), settings).unwrap();
    cluster.start(&[1, 2, 3]).unwrap();
    cluster
}

#[test]
fn certificates_name_their_users_and_are_replaced_without_a_restart() {
    let scratch = scratch();
    let (directory, ours, foreign) =
        (scratch.path(), Authority::new(scratch.path(), "ours"), Authority::new(scratch.path(), "foreign"));
    let mut cluster = cluster(directory, &ours, "SSL");
    let operator = Operator::new(directory, &cluster);
    let mut expired = subject("root", "root");
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    for (file, authority, parameters) in [
        ("root", &ours, subject("root", "root")),
        ("expired", &ours, expired),
        ("forged", &foreign, subject("root", "root")),
    ] {
        authority.issue(&directory.join(format!("{file}.pem")), &parameters);
    }
    let client = |keystore: &str, truststore: &str| {
        let settings = format!(
            "security.protocol=SSL\nssl.keystore.location={keystore}\nssl.truststore.location={truststore}.pem\n"
        );
        fs::write(directory.join("client"), settings).unwrap();
    };
    for (keystore, truststore, cause) in [
        ("expired.pem", "ours", "CertificateExpired"),
        ("forged.pem", "ours", "UnknownCA"),
        ("", "ours", "CertificateRequired"),
        ("root.pem", "foreign", "UnknownIssuer"),
    ] {
        client(keystore, truststore);
        operator.refused("topic list --command-config client", 1, cause);
    }
    operator.refused("topic list --timeout 500ms", 4, "--command-config");
    client("alice.pem", "ours");
    operator.refused("topic create t --command-config client", 1, "User:CN=alice lacks the right create");
    client("root.pem", "ours");
    let (succeeded, report) =
        operator.start("bench run --command-config client --count 200 --message-size 300KiB --out results").finish();
    assert!(succeeded && report.contains("0 lost"), "{report}");

    cluster.launch(4).unwrap();
    wait_until("the node with a client's certificate is refused", || {
        (1..=3).any(|node| cluster.log(node).contains("\"CN=alice\", is neither"))
    });
    assert_eq!(
        operator.json("cluster status --command-config client --wait-healthy")["brokers"].as_array().unwrap().len(),
        3
    );

    let await_everywhere = |line: &str| wait_until(line, || (1..=3).all(|node| cluster.log(node).contains(line)));
    fs::write(directory.join("node.pem"), "half written").unwrap();
    await_everywhere("listener PLAINTEXT keeps its old certificates");
    fs::copy(directory.join("expired.pem"), directory.join("node.pem")).unwrap();
    await_everywhere("certificate has expired");
    let settings = "--override listeners=SSL://127.0.0.1:1 --override ssl.keystore.location=node.pem";
    Operator::offline(directory).refused(&format!("doctor {settings}"), 3, "valid until 2020");
    operator.run("topic list --command-config client");
    foreign.issue(&directory.join("node.pem"), &subject("node", "elsewhere"));
    await_everywhere("listener PLAINTEXT has taken up its new certificates");
    client("root.pem", "foreign");
    operator.refused("topic list --command-config client", 1, "not valid for name");
    let file = fs::read_to_string(directory.join("client")).unwrap();
    fs::write(directory.join("client"), file + "ssl.endpoint.identification.algorithm=\n").unwrap();
    operator.run("topic list --command-config client");
}

#[test]
fn the_first_administrator_makes_a_user_and_gives_it_rights() {
    let scratch = scratch();
    let directory = scratch.path();
    let cluster = cluster(directory, &Authority::new(directory, "ours"), "SASL_SSL");
    let operator = Operator::new(directory, &cluster);
    let common = "security.protocol=SASL_SSL\nssl.truststore.type=PEM\nssl.truststore.location=ours.pem\nlinger.ms=5\n";
    let jaas = format!(
        "sasl.mechanism=SCRAM-SHA-512\nsasl.jaas.config=any.LoginModule required username=\"admin\" password=\"{PASSWORD}\";"
    );
    fs::write(directory.join("admin"), format!("{common}{jaas}")).unwrap();
    fs::write(
        directory.join("bob"),
        format!("{common}sasl.mechanism=PLAIN\nsasl.username=bob\nsasl.password=bob's own"),
    )
    .unwrap();

    operator.refused("topic list --command-config bob", 1, "bob cannot log in");
    assert_eq!(operator.feed("user set bob --command-config admin", b"bob's own\r\n").0, 0);
    for topic in ["bobs-1", "others"] {
        operator.run(&format!("topic create {topic} --command-config admin"));
    }
    operator.refused("user list --command-config bob", 1, "lacks the right describe on this cluster");
    operator.run("acl add bob read,Write --topic bobs- --prefixed --command-config admin");
    assert_eq!(operator.json("acl list bob --command-config admin")[1]["operation"], "write");
    operator.produce("bobs-1 --command-config bob", "hello");
    assert_eq!(operator.run("consume bobs-1 --command-config bob"), "hello\n");
    assert_eq!(operator.json("topic list --command-config bob").as_array().unwrap().len(), 1);
    operator.refused("consume others --command-config bob", 1, "Topic");
    operator.run("consume bobs-1 --group g --command-config admin");
    for right in ["describe,describe-configs --cluster", "describe-configs --topic bobs-1", "describe --group g"] {
        operator.run(&format!("acl add bob {right} --command-config admin"));
    }
    for command in ["cluster status", "cluster balance"] {
        operator.refused(&format!("{command} --command-config bob"), 1, "is hidden from this user");
    }
    assert_eq!(operator.json("backup copy --command-config bob")["groups"], 1);
    operator.run("acl remove bob describe --group g --command-config admin");
    operator.refused("backup copy --command-config bob", 1, "cannot read group");
    operator.run("acl remove bob describe-configs --topic bobs-1 --command-config admin");
    operator.run("acl remove bob read --topic bobs- --prefixed --command-config admin");
    operator.refused("consume bobs-1 --command-config bob", 1, "TopicAuthorizationFailed");
    operator.run("user delete bob --yes --command-config admin");
    assert_eq!(
        operator.json("user list --command-config admin"),
        json!([{"user": "admin", "mechanisms": ["SCRAM-SHA-256", "SCRAM-SHA-512"]}])
    );
    operator.refused("topic list --command-config bob", 1, "bob cannot log in");

    assert!((1..=3).all(|node| !cluster.log(node).contains(PASSWORD) && !cluster.log(node).contains("bob's own")));
    assert_eq!(fs::metadata(cluster.data_directory(1)).unwrap().permissions().mode() & 0o077, 0);
}
