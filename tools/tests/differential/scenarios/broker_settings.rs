//! The settings of one broker and the defaults of the cluster. These scenarios run one at a time.

use super::prelude::*;
use super::settings::Change::{Delete, Set};
use super::settings::{BROKER, Resource, TOPIC, value_in};

const CLUSTER: Resource = Resource(BROKER, "");
const FIRST_BROKER: Resource = Resource(BROKER, "1");
const SIZE_LIMIT: &str = "message.max.bytes";
const RETENTION: &str = "log.retention.bytes";
const DEFAULT_SIZE_LIMIT: Option<&str> = Some("1048588");

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(describing_brokers, DescribeConfigs[..]),
        scenario!(changing_broker_settings, IncrementalAlterConfigs[..]),
        scenario!(replacing_broker_settings, AlterConfigs[..]),
    ]
}

/// Also done first, in case an earlier run was interrupted.
async fn reset(probe: &Probe) -> Result<()> {
    for resource in [CLUSTER, FIRST_BROKER] {
        probe.call(LEADER, &resource.change(&[Delete(SIZE_LIMIT), Delete(RETENTION)])).await?;
    }
    for node in NODES {
        let request = Resource(BROKER, &node.to_string()).describe(&[SIZE_LIMIT, RETENTION]);
        let is_reset = |it: &_| value_in(it, SIZE_LIMIT) == DEFAULT_SIZE_LIMIT && value_in(it, RETENTION) == Some("-1");
        probe.wait_for("the default settings", node, &request, is_reset).await?;
    }
    Ok(())
}

async fn describing_brokers(probe: &Probe) -> Result<()> {
    reset(probe).await?;
    let keys = [
        "auto.create.topics.enable",
        "broker.rack",
        "compression.type",
        "cordoned.log.dirs",
        "default.replication.factor",
        "delete.topic.enable",
        "follower.replication.throttled.rate",
        "group.initial.rebalance.delay.ms",
        "group.max.session.timeout.ms",
        "group.min.session.timeout.ms",
        "leader.replication.throttled.rate",
        "log.cleanup.policy",
        "log.message.timestamp.type",
        "log.retention.hours",
        "log.retention.ms",
        "log.segment.bytes",
        "min.insync.replicas",
        "no.such.key",
        "node.id",
        "num.partitions",
        "offsets.retention.minutes",
        "ssl.keystore.password",
        SIZE_LIMIT,
    ];
    probe.ask("chosen keys", LEADER, FIRST_BROKER.describe(&keys)).await;
    probe.ask("cluster defaults", LEADER, CLUSTER.describe(&[])).await;
    probe.ask("another broker", FOLLOWER, FIRST_BROKER.describe(&[SIZE_LIMIT])).await;
    probe.ask("not a number", LEADER, Resource(BROKER, "one").describe(&[SIZE_LIMIT])).await;
    Ok(())
}

async fn changing_broker_settings(probe: &Probe) -> Result<()> {
    reset(probe).await?;
    let name = Topic::create(probe, "t", 1, &[]).await?.name;
    let topic = Resource(TOPIC, &name);
    probe.ask("cluster default", BYSTANDER, CLUSTER.change(&[Set(SIZE_LIMIT, "2000000")])).await;
    FIRST_BROKER.observe(probe, "a broker inherits", LEADER, &[SIZE_LIMIT], Some("2000000")).await;
    probe.ask("the cluster has it", LEADER, CLUSTER.describe(&[SIZE_LIMIT, RETENTION])).await;
    probe.ask("one broker", LEADER, FIRST_BROKER.change(&[Set(SIZE_LIMIT, "3000000")])).await;
    FIRST_BROKER.observe(probe, "the broker overrides", LEADER, &[SIZE_LIMIT], Some("3000000")).await;
    topic.observe(probe, "a topic at that broker", LEADER, &["max.message.bytes"], Some("3000000")).await;
    topic.observe(probe, "a topic at another", FOLLOWER, &["max.message.bytes"], Some("2000000")).await;
    let changes = [
        ("read-only key", Set("node.id", "7")),
        ("bad value", Set(SIZE_LIMIT, "large")),
        ("out of range", Set(SIZE_LIMIT, "-1")),
        ("unknown key", Set("no.such.key", "1")),
        ("throttle", Set("leader.replication.throttled.rate", "1000")),
        ("negative throttle", Set("follower.replication.throttled.rate", "-1")),
        ("cordon", Set("cordoned.log.dirs", "*")),
        ("cordon an unknown directory", Set("cordoned.log.dirs", "/no/such/directory")),
        ("minimum in sync", Set("min.insync.replicas", "1")),
        ("no minimum in sync", Delete("min.insync.replicas")),
    ];
    for (label, change) in changes {
        for (scope, resource) in [("cluster", CLUSTER), ("broker", FIRST_BROKER)] {
            probe.ask(&format!("{label}, {scope}"), LEADER, resource.change(&[change]).with_validate_only(true)).await;
        }
    }
    for (label, name) in [("another broker", "2"), ("unknown broker", "9"), ("not a number", "one")] {
        probe.ask(label, LEADER, Resource(BROKER, name).change(&[Set(RETENTION, "1")]).with_validate_only(true)).await;
    }
    probe.ask("delete the override", LEADER, FIRST_BROKER.change(&[Delete(SIZE_LIMIT)])).await;
    FIRST_BROKER.observe(probe, "the broker inherits again", LEADER, &[SIZE_LIMIT], Some("2000000")).await;
    reset(probe).await
}

async fn replacing_broker_settings(probe: &Probe) -> Result<()> {
    reset(probe).await?;
    probe.ask("first", LEADER, FIRST_BROKER.replace(&[(SIZE_LIMIT, "3000000")])).await;
    probe.ask("second", LEADER, FIRST_BROKER.replace(&[(RETENTION, "5000000000")])).await;
    FIRST_BROKER.observe(probe, "only the second is left", LEADER, &[RETENTION, SIZE_LIMIT], Some("5000000000")).await;
    let cases = [
        ("read-only key", FIRST_BROKER.replace(&[("node.id", "7")])),
        ("bad value", FIRST_BROKER.replace(&[(SIZE_LIMIT, "large")])),
        ("another broker", Resource(BROKER, "2").replace(&[(SIZE_LIMIT, "3000000")])),
        ("cluster default", CLUSTER.replace(&[(SIZE_LIMIT, "2000000"), ("min.insync.replicas", "2")])),
        ("cluster default without a minimum in sync", CLUSTER.replace(&[(SIZE_LIMIT, "2000000")])),
    ];
    for (label, request) in cases {
        probe.ask(label, LEADER, request.with_validate_only(true)).await;
    }
    reset(probe).await
}
