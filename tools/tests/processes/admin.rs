//! The commands for topics, records, groups, settings and the cluster's health.

use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::running::{Operator, wait_until};
use crate::{scratch, three_brokers};

#[test]
fn topics_and_settings_are_managed_and_nothing_is_destroyed_unasked() {
    let directory = scratch();
    let cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 6 --placement range --config retention.ms=600000");
    assert_eq!(operator.column("t", "leader"), json!([1, 1, 2, 2, 3, 3]));
    operator.refused("topic create t", 1, "already exists");
    assert_eq!(operator.json("topic create t --if-not-exists")["created"], false);
    operator.refused("topic create u -r 4", 1, "replication factor 4");
    operator.refused("topic describe u", 1, "there is no topic \"u\"");

    operator.run("topic alter t -p 7 --config retention.ms=700000");
    operator.refused("config set --topic t retention.ms=1", 1, "pass --yes");
    operator.refused("config set --topic t retention.mz=1", 1, "no such setting");
    let retention = |source, value| json!([{"key": "retention.ms", "value": value, "source": source}]);
    assert_eq!(operator.json("config get --topic t"), retention("set here", "700000"));
    operator.run("config set log.retention.ms=-1");
    operator.run("config unset --topic t retention.ms --yes");
    assert_eq!(operator.json("config get --topic t retention.ms"), retention("inherited", "-1"));
    assert_eq!(operator.json("config get --broker 2 num.shards")[0]["value"], "2");

    operator.refused("topic delete t", 1, "pass --yes");
    assert_eq!(operator.json("topic list")[0]["partitions"], 7);
    operator.run("topic delete t --yes");
    assert_eq!(operator.json("topic list"), json!([]));
    assert!(operator.run("completions bash").contains("--wait-healthy"));
}

#[test]
fn lines_go_through_a_topic_and_a_group_keeps_its_place() {
    let directory = scratch();
    let cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 1 --config max.message.bytes=1000");
    operator.produce("t", "\u{feff}one\r\n\nthree");
    assert_eq!(operator.run("consume t"), "one\n\nthree\n");
    let (code, _, remarks) = operator.feed("produce t", format!("four\n{}\nsix\n", "5".repeat(5000)).as_bytes());
    assert!(code == 1 && remarks.contains("with 1 records acknowledged: line 2 is too long"), "{remarks}");
    assert_eq!(operator.feed("produce t -k = --tombstones", b"k=\xff\nk=\n").0, 0);
    let records: Vec<Value> =
        operator.run("consume t --from 4 --json").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| json!([record["offset"], record["key"], record["value"]]))),
        [json!([4, "k", {"base64": "/w=="}]), json!([5, "k", null])]
    );

    assert_eq!([operator.run("consume t -g g -n 1"), operator.run("consume t -g g -n 2")], ["one\n", "\nthree\n"]);
    assert_eq!(
        (&operator.json("group describe g")["lag"], &operator.json("group list")[0]["group"]),
        (&json!(3), &json!("g"))
    );
    operator.refused("group reset g --to earliest", 1, "pass --yes");
    assert_eq!(
        operator.json("group reset g --to latest --dry-run"),
        json!([{"topic": "t", "partition": 0, "from": 3, "to": 6}])
    );
    operator.run("group reset g --to 1h --yes");
    assert_eq!(operator.json("group describe g")["lag"], 6);
    operator.run("group delete g --yes");
    operator.refused("group describe g", 1, "there is no group");

    // These are the partitions that the Java client gives these keys.
    operator.run("topic create keyed -p 10");
    operator.produce("keyed -k :", "21:a\nfoobar:b\nabc:c\n");
    assert_eq!(operator.column("keyed", "end"), json!([1, 0, 0, 0, 0, 0, 1, 1, 0, 0]));
}

#[test]
fn output_with_a_gap_never_passes_for_whole() {
    let directory = scratch();
    let cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t");
    operator.produce("t", &format!("first\n{}last", format!("{:01000}\n", 0).repeat(20_000)));
    let (succeeded, printed) = operator.start("consume t").until("first").interrupt();
    assert_eq!((succeeded, !succeeded), (printed.ends_with("last\n"), printed.contains("interrupted")));

    let following = operator.start("consume t --follow").until("last");
    operator.run("topic alter t --partitions 2 --yes");
    operator.produce("t -p 1", "new");
    let following = following.until("new");
    operator.run("topic delete t --yes");
    operator.run("topic create t");
    let (succeeded, printed) = following.finish();
    assert!(!succeeded && printed.contains("t was deleted"), "{printed}");

    let full = std::fs::File::create("/dev/full").unwrap();
    let output = std::process::Command::new(crate::BINARY).args(["completions", "bash"]).stdout(full).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("No space"), "{output:?}");
}

#[test]
fn a_groups_members_are_shown_and_protect_it() {
    let directory = scratch();
    let cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 2");
    for protocol in ["classic", "consumer"] {
        let mut settings = ClientConfig::new();
        settings
            .set("bootstrap.servers", cluster.bootstrap_servers())
            .set("group.id", protocol)
            .set("group.protocol", protocol);
        let consumer: BaseConsumer = settings.create().unwrap();
        consumer.subscribe(&["t"]).unwrap();
        wait_until("it has its partitions", || {
            consumer.poll(std::time::Duration::ZERO).is_none() && consumer.assignment().unwrap().count() == 2
        });
        let described = operator.json(&format!("group describe {protocol}"));
        assert_eq!(
            (&described["members"][0]["partitions"], &described["offsets"][1]["member"]),
            (&json!(2), &described["members"][0]["member"])
        );
        operator.refused(&format!("group reset {protocol} --topic t --to 0 --yes"), 1, "stop its consumers");
    }
}

#[test]
fn status_says_what_is_wrong_and_why() {
    let directory = scratch();
    let mut cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 3");
    operator.run("topic create lone -p 3 -r 1");
    operator.run("cluster status --wait-healthy");
    let watch = operator.start("cluster status --watch").until("healthy: yes");
    cluster.end(&[3], Signal::TERM);
    drop(watch.until("broker 3 is down"));
    let (code, printed, _) = operator.feed("cluster status --json", &[]);
    let status: Value = serde_json::from_str(&printed).unwrap();
    let ailing = status["ailing_partitions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| format!("{} {} {}", row["topic"], row["state"], row["why"]));
    let under_replicated = r#""t" "under-replicated" "3 is down""#;
    assert_eq!(
        (code, Vec::from_iter(ailing)),
        (
            3,
            [r#""lone" "offline" "3 is down""#, under_replicated, under_replicated, under_replicated]
                .map(String::from)
                .into()
        )
    );
    operator.refused("cluster status --wait-healthy --timeout 500ms", 3, "not healthy");
    cluster.launch(3).unwrap();
    assert_eq!(operator.json("cluster status --wait-healthy")["voters"], json!([1, 2, 3]));
    cluster.end(&[1, 2, 3], Signal::KILL);
    operator.refused("topic list --timeout 100ms", 4, "no broker answers");
}
