//! Settings as people write them.

use ringwake_controller::settings::{BROKER_SETTINGS, GROUP_SETTINGS, TOPIC_SETTINGS};
use ringwake_server::Config;
use ringwake_server::config::{Host, Properties};

fn read(file: &str) -> Result<Config, String> {
    read_within(64 << 30, file)
}

fn read_within(memory_bytes: usize, file: &str) -> Result<Config, String> {
    let host =
        Host { name: "box".into(), cores: vec![0, 1, 2, 3], usable_cores: 4, max_open_files: 1024, memory_bytes };
    Properties::parse(file.as_bytes())
        .and_then(|properties| Config::new(properties, &host))
        .map_err(|error| error.to_string())
}

/// Where it listens and what it advertises: for clients, then for peers.
fn addresses(file: &str) -> String {
    let network = read(file).unwrap().network;
    let endpoints = network.clients.values().chain([&network.peers]);
    endpoints.map(|endpoint| format!("{} as {}", endpoint.bind, endpoint.advertised)).collect::<Vec<_>>().join(", ")
}

const KRAFT_NODE: &str = "process.roles=broker,controller\nnode.id=1\ncontroller.quorum.bootstrap.servers=localhost:9093\n\
    listeners=PLAINTEXT://:9092,CONTROLLER://:9093\ninter.broker.listener.name=PLAINTEXT\n\
    advertised.listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093\ncontroller.listener.names=CONTROLLER\n\
    listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL\nnum.io.threads=8\nlog.dirs=/srv/données\n";

#[test]
fn every_setting_is_documented() {
    let page = include_str!("../../docs/configuration.md");
    let changeable = TOPIC_SETTINGS.iter().chain(BROKER_SETTINGS).chain(GROUP_SETTINGS).map(|setting| setting.name);
    let names = read("").unwrap().known.into_keys().chain(changeable);
    assert_eq!(Vec::from_iter(names.filter(|name| !page.contains(&format!("`{name}`")))), [""; 0]);
}

#[test]
fn listeners() {
    assert_eq!(addresses(""), "127.0.0.1:9092 as 127.0.0.1:9092, 127.0.0.1:19092 as 127.0.0.1:19092");
    assert_eq!(addresses(KRAFT_NODE), "0.0.0.0:9092 as localhost:9092, 127.0.0.1:9093 as localhost:9093");
    let broker = "cluster.secret=sixteen letters!\nprocess.roles=broker\nlisteners=PLAINTEXT://:9000\ncontroller.quorum.voters=7@";
    assert_eq!(
        addresses(&format!("{broker}localhost:1")),
        "0.0.0.0:9000 as box:9000, 127.0.0.1:19000 as 127.0.0.1:19000"
    );
    assert_eq!(addresses(&format!("{broker}far:1")), "0.0.0.0:9000 as box:9000, 0.0.0.0:19000 as box:19000");
    assert_eq!(addresses("process.roles=controller\nlisteners=CONTROLLER://[::1]:5"), "[::1]:5 as [::1]:5");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    // `known` has each value as it was written.
    let meaning = |file: &str| format!("{:?}", Config { known: Default::default(), ..read(file).unwrap() });
    let clean = meaning(KRAFT_NODE);
    assert!(clean.contains("données") && clean.contains(r#"ignored: ["num.io.threads"]"#));
    let variants = [
        KRAFT_NODE.replace('\n', "\r\n"),
        format!("\u{feff}{KRAFT_NODE}"),
        KRAFT_NODE.replace('=', " = ").replace(',', " , ").replace('\n', " \t\n  "),
        KRAFT_NODE.replace("PLAINTEXT", "Plaintext").replace("node.id", "Node.ID").replace("=broker", "=BROKER"),
    ];
    for variant in variants {
        assert_eq!(meaning(&variant), clean);
    }
}

#[test]
fn brokers_that_share_a_machine_start_on_different_cores() {
    let cores = |file| read(file).unwrap().shards;
    assert_eq!(
        (cores("node.id=1\nnum.shards=2"), cores("node.id=2\nnum.shards=2")),
        (vec![Some(2), Some(3)], vec![Some(0), Some(1)])
    );
    assert_eq!(
        (cores("").len(), cores("shard.cores=3"), cores("shard.cores=any\nnum.shards=1")),
        (4, vec![Some(3)], vec![None])
    );
}

#[test]
fn defaults_follow_from_the_memory_that_there_is() {
    // Shards; then in MiB buffers, a journal, groups, a request and a decompressed batch.
    let sizes = |host_mib: usize, file| {
        let config = read_within(host_mib << 20, file).unwrap();
        let (buffers, journal, groups) = (config.memory.buffer_bytes, config.journal_bytes, config.groups.memory_bytes);
        let bytes =
            [buffers, journal as usize, groups, config.max_request_bytes, config.memory.max_decompressed_bytes()];
        (config.shards.len(), bytes.map(|bytes| bytes >> 20))
    };
    assert_eq!(sizes(16 << 10, ""), (4, [768, 64, 256, 100, 64]));
    assert_eq!(sizes(256, ""), (3, [48, 16, 12, 4, 2]));
    assert_eq!(sizes(256, "socket.request.max.bytes=104857600"), sizes(256, ""));
    assert_eq!(sizes(16 << 10, "memory.bytes=201326592"), sizes(256, ""));
    assert_eq!(sizes(16 << 10, "memory.bytes=8589934592").1[0], 2048);
}

#[test]
fn what_does_not_fit_in_memory_is_refused() {
    for (host_mib, file, expected) in [
        (256, "memory.bytes=268435456", "memory.bytes: 256 MiB does not fit in the 256 MiB"),
        (256, "num.shards=8", "192 MiB is too small for num.shards=8"),
        (32, "", "give the process more memory"),
        (256, "group.memory.bytes=100000000", "group.memory.bytes: a memory budget of 192 MiB allows at most 12582912"),
        (256, "journal.bytes=67108864", "journal.bytes: a memory budget of 192 MiB"),
    ] {
        let error = read_within(host_mib << 20, file).unwrap_err();
        assert!(error.contains(expected), "{file}: {error}");
    }
}

#[test]
fn a_bad_setting_is_named_with_its_cause() {
    let cases = [
        ("num.partitons=3", "unknown setting \"num.partitons\"; did you mean num.partitions?"),
        ("num.shard=3", "did you mean num.shards?"),
        ("num.partitions=many", "num.partitions: \"many\" is not a whole number"),
        ("log.dirs=/a,/b", "log.dirs: a node uses one directory"),
        ("authorizer.class.name=x", "authorizer.class.name: \"x\" is not one of"),
        ("log.cleanup.policy=shred", "log.cleanup.policy: \"shred\" is not one of compact, delete"),
        ("replica.selector.class=my.Selector", "replica.selector.class: \"my.Selector\" is not one of"),
        ("group.consumer.session.timeout.ms=1", "is not from group.consumer.min.session.timeout.ms"),
        ("listeners=SSL://:9092", "listener SSL uses TLS, and needs a PEM file"),
        ("listeners=A://:1\nlistener.security.protocol.map=A:SASL_SSL", "listener A uses TLS"),
        ("listeners=SSL://:1\nssl.keystore.type=JKS", "only PEM is supported"),
        ("listeners=SSL://:1\nssl.keystore.location=/nowhere", "cannot read /nowhere"),
        (
            "listeners=SSL://:1\nssl.keystore.key=-----BEGIN PRIVATE KEY----- hush",
            "holds no unencrypted PEM private key",
        ),
        ("listeners=SASL_PLAINTEXT://:1,OTHER://:2", "it leaves out OTHER"),
        ("listeners=SASL_PLAINTEXT://:1\nsasl.enabled.mechanisms=GSSAPI", "\"GSSAPI\" is not one of"),
        ("listener.name.plaintext.ssl.client.auht=required", "did you mean ssl.client.auth?"),
        ("listener.name.plain.ssl.client.auth=required", "this node has no such listener"),
        ("listener.name.plaintext.plain.connections.max.reauth.ms=5", "Ringwake does not support this"),
        ("listeners=PLAINTEXT://:1,CONTROLLER://0.0.0.0:2", "anyone who reaches 0.0.0.0:2 could act as a node"),
        ("cluster.secret=hush", "it needs 16 characters"),
        ("security.inter.broker.protocol=SSL", "their traffic would not be encrypted"),
        ("super.users=admin", "is not User:NAME"),
        ("super.users=User:admin, User:bob", "semicolons"),
        ("cluster.secret=\nSlippedOntoTheNextLine", "unknown setting \"sl…\""),
        ("listeners=localhost:9092", "is not NAME://HOST:PORT"),
        ("listeners=A://:60000", "leaves no port"),
        ("listeners=A://a:1,CONTROLLER://a:1", "two of them have the same address"),
        ("listeners=A://:1,B://:2\ncontroller.listener.names=C", "names none of the listeners"),
        ("process.roles=broker", "controller.quorum.voters: a node that is only a broker needs this list"),
        ("controller.quorum.voters=2@a:1", "node 1 is a controller and must be listed"),
        ("shard.cores=9", "shard.cores: \"9\" is not"),
    ];
    for (file, expected) in cases {
        let error = read(file).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hush"), "{file}: {error}");
    }
}
