//! The settings of topics and groups, and the requests that read and change any settings.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;

use super::prelude::*;

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
pub const GROUP: i8 = 32;

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Set(&'a str, &'a str),
    Delete(&'a str),
    Append(&'a str, &'a str),
    Subtract(&'a str, &'a str),
}
use Change::{Append, Delete, Set, Subtract};

#[derive(Clone, Copy)]
pub struct Resource<'a>(pub i8, pub &'a str);

impl Resource<'_> {
    /// Every setting, if no keys are given.
    pub fn describe(self, keys: &[&str]) -> DescribeConfigsRequest {
        let (resource_type, resource_name) = (self.0, self.1);
        let mut resource = message!(DescribeConfigsResource { resource_type, resource_name, configuration_keys: keys });
        resource.configuration_keys.take_if(|keys| keys.is_empty());
        message!(DescribeConfigsRequest { resources: vec![resource], include_synonyms: !keys.is_empty() })
    }

    pub fn replace(self, settings: &[(&str, &str)]) -> AlterConfigsRequest {
        use kafka_protocol::messages::alter_configs_request::{AlterConfigsResource, AlterableConfig};
        let configs: Vec<_> = settings.iter().map(|&(name, value)| message!(AlterableConfig { name, value })).collect();
        let resource = message!(AlterConfigsResource { resource_type: self.0, resource_name: self.1, configs });
        AlterConfigsRequest::default().with_resources(vec![resource])
    }

    pub fn change(self, changes: &[Change]) -> IncrementalAlterConfigsRequest {
        use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
        let config = |change: &Change| match *change {
            Set(name, value) => message!(AlterableConfig { name, value, config_operation: 0 }),
            Delete(name) => message!(AlterableConfig { name, value: NULL, config_operation: 1 }),
            Append(name, value) => message!(AlterableConfig { name, value, config_operation: 2 }),
            Subtract(name, value) => message!(AlterableConfig { name, value, config_operation: 3 }),
        };
        let configs: Vec<_> = changes.iter().map(config).collect();
        let resource = message!(AlterConfigsResource { resource_type: self.0, resource_name: self.1, configs });
        IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
    }

    /// Records these settings once the first of them has this value at the node.
    pub async fn observe(self, probe: &Probe, label: &str, node: i32, keys: &[&str], value: Option<&str>) {
        probe.ask_until(label, node, self.describe(keys), |answer| value_in(answer, keys[0]) == value).await;
    }
}

pub fn value_in<'a>(answer: &'a DescribeConfigsResponse, key: &str) -> Option<&'a str> {
    answer.results.iter().flat_map(|result| &result.configs).find(|config| config.name == *key)?.value.as_deref()
}

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(describing_settings, DescribeConfigs[..]),
        scenario!(replacing_topic_settings, AlterConfigs[..]),
        scenario!(changing_topic_settings, IncrementalAlterConfigs[..]),
        scenario!(setting_values, IncrementalAlterConfigs[..]),
        scenario!(group_settings, IncrementalAlterConfigs[..], AlterConfigs[..]),
        scenario!(listing_resources, ListConfigResources[..]),
    ]
}

async fn describing_settings(probe: &Probe) -> Result<()> {
    let name = Topic::create(probe, "t", 1, &[("retention.ms", "172800000")]).await?.name;
    let topic = Resource(TOPIC, &name);
    probe.ask("everything", BYSTANDER, topic.describe(&[])).await;
    probe.ask("everything, with synonyms", LEADER, topic.describe(&[]).with_include_synonyms(true)).await;
    probe.ask("chosen keys", LEADER, topic.describe(&["retention.ms", "no.such.key", "retention.ms"])).await;
    let mut request = topic.describe(&["segment.ms"]);
    request.resources.push(request.resources[0].clone());
    probe.ask("twice", LEADER, request).await;
    let mut request = topic.describe(&[]);
    request.resources[0].configuration_keys = Some(vec![]);
    let first = |answer: &mut DescribeConfigsResponse| {
        answer.results.iter_mut().for_each(|result| result.configs.retain(|config| config.name == *"retention.ms"));
    };
    probe.ask_edited("empty list of keys", LEADER, request, first).await;
    for (label, resource) in mistaken_resources(&probe.name("unknown")) {
        probe.ask(label, LEADER, resource.describe(&[])).await;
    }
    if probe.version(ApiKey::DescribeConfigs) >= 3 {
        probe.ask("documentation", LEADER, topic.describe(&["segment.ms"]).with_include_documentation(true)).await;
    }
    Ok(())
}

fn mistaken_resources(unknown: &str) -> [(&'static str, Resource<'_>); 5] {
    [
        ("unknown topic", Resource(TOPIC, unknown)),
        ("bad topic name", Resource(TOPIC, "a b")),
        ("empty topic name", Resource(TOPIC, "")),
        ("empty group name", Resource(GROUP, "")),
        ("unknown resource type", Resource(99, unknown)),
    ]
}

/// A resource named twice is left out: Kafka never answers that.
async fn replacing_topic_settings(probe: &Probe) -> Result<()> {
    let name = Topic::create(probe, "t", 1, &[("segment.ms", "3600000")]).await?.name;
    let (topic, keys) = (Resource(TOPIC, &name), ["retention.bytes", "segment.ms", "flush.ms"]);
    let mut null = topic.replace(&[("flush.ms", "")]);
    null.resources[0].configs[0].value = None;
    let cases = [
        ("unknown key", topic.replace(&[("no.such.key", "1")])),
        ("bad value", topic.replace(&[("flush.ms", "soon")])),
        ("key twice", topic.replace(&[("flush.ms", "1"), ("flush.ms", "2")])),
        ("null value", null),
        ("replace", topic.replace(&[("retention.bytes", "5000000")])),
        ("validate only", topic.replace(&[("flush.ms", "1")]).with_validate_only(true)),
    ];
    for (label, request) in cases {
        probe.ask(label, BYSTANDER, request).await;
    }
    topic.observe(probe, "replaced", LEADER, &keys, Some("5000000")).await;
    probe.ask("replace with nothing", LEADER, topic.replace(&[])).await;
    topic.observe(probe, "emptied", LEADER, &keys, Some("-1")).await;
    for (label, resource) in mistaken_resources(&probe.name("unknown")) {
        probe.ask(label, LEADER, resource.replace(&[("flush.ms", "1")])).await;
    }
    Ok(())
}

async fn changing_topic_settings(probe: &Probe) -> Result<()> {
    const POLICY: &str = "cleanup.policy";
    let created = Topic::create(probe, "t", 1, &[("segment.ms", "3600000")]).await?;
    let topic = Resource(TOPIC, &created.name);
    let steps: [(_, &[_], _); 5] = [
        ("append to a default", &[Append(POLICY, "compact")], "delete,compact"),
        ("append what is there", &[Append(POLICY, "delete")], "delete,compact"),
        ("subtract", &[Subtract(POLICY, "delete")], "compact"),
        ("delete", &[Delete(POLICY), Delete("flush.ms")], "delete"),
        ("set", &[Set(POLICY, "compact, delete"), Delete("segment.ms")], "compact,delete"),
    ];
    for (label, changes, policy) in steps {
        probe.ask(label, BYSTANDER, topic.change(changes)).await;
        topic.observe(probe, &format!("{label}, afterwards"), LEADER, &[POLICY, "segment.ms"], Some(policy)).await;
    }
    let one = || topic.change(&[Set("flush.ms", "1")]);
    let (mut null, mut unknown_operation, mut twice) = (one(), one(), one());
    null.resources[0].configs[0].value = None;
    unknown_operation.resources[0].configs[0].config_operation = 9;
    twice.resources.extend(one().resources);
    let cases = [
        ("null value", null),
        ("unknown operation", unknown_operation),
        ("resource twice", twice),
        ("key twice", topic.change(&[Set("flush.ms", "1"), Delete("flush.ms")])),
        ("append to a number", topic.change(&[Append("flush.ms", "1")])),
        ("delete an unknown key", topic.change(&[Delete("no.such.key")])),
        ("one good and one bad", topic.change(&[Set("flush.ms", "1"), Set("segment.ms", "0")])),
        ("no changes", topic.change(&[])),
        ("validate only", one().with_validate_only(true)),
        ("lower the size limit", topic.change(&[Set("max.message.bytes", "200")])),
    ];
    for (label, request) in cases {
        probe.ask(label, LEADER, request).await;
    }
    topic.observe(probe, "only the limit changed", LEADER, &["max.message.bytes", "flush.ms"], Some("200")).await;
    let is_refused = |answer: &ProduceResponse| {
        answer.responses.iter().flat_map(|topic| &topic.partition_responses).all(|it| it.error_code != 0)
    };
    let large = Batch::at(&[probe.time(0)]).sized(300).bytes();
    probe.ask_until("the limit is in force", LEADER, produce(&created, &[(0, large)]), is_refused).await;
    for (label, resource) in mistaken_resources(&probe.name("unknown")) {
        probe.ask(label, LEADER, resource.change(&[Set("flush.ms", "1")])).await;
    }
    Ok(())
}

/// Values on both sides of what each setting allows.
async fn setting_values(probe: &Probe) -> Result<()> {
    let name = Topic::create(probe, "t", 1, &[]).await?.name;
    let values: &[(&str, &[&str])] = &[
        ("cleanup.policy", &["", "compact,compact", "Compact", "shred"]),
        ("compression.type", &["producer", "zstd", "none", "GZIP"]),
        ("compression.gzip.level", &["9", "10"]),
        ("delete.retention.ms", &["0", "-1"]),
        ("max.compaction.lag.ms", &["1", "0"]),
        ("max.message.bytes", &["0", "-1", "2147483648"]),
        ("message.timestamp.after.max.ms", &["0", "-1"]),
        ("message.timestamp.type", &["LogAppendTime", "logappendtime"]),
        ("min.cleanable.dirty.ratio", &["0", "1.0", "1.1"]),
        ("min.compaction.lag.ms", &["0", "-1"]),
        ("min.insync.replicas", &["1", "4", "0"]),
        ("preallocate", &["TRUE", "yes"]),
        ("remote.storage.enable", &["false", "true"]),
        ("retention.bytes", &["-1", "-5"]),
        ("retention.ms", &["-1", "-2", " 5 ", "", "1.5"]),
        ("segment.bytes", &["1048576", "1048575"]),
        ("segment.ms", &["1", "0"]),
        ("unclean.leader.election.enable", &["true"]),
        ("leader.replication.throttled.replicas", &["*", "0:1,0:2", "all"]),
        ("message.format.version", &["3.0"]),
        ("log.retention.ms", &["1000"]),
    ];
    let check = |changes: &[Change]| Resource(TOPIC, &name).change(changes).with_validate_only(true);
    for (key, values) in values {
        for value in *values {
            probe.ask(&format!("{key}={value:?}"), LEADER, check(&[Set(key, value)])).await;
        }
    }
    let crossed = [Set("min.compaction.lag.ms", "10"), Set("max.compaction.lag.ms", "5")];
    probe.ask("compaction lags crossed", LEADER, check(&crossed)).await;
    Ok(())
}

async fn group_settings(probe: &Probe) -> Result<()> {
    const SESSION: &str = "consumer.session.timeout.ms";
    const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";
    let name = probe.name("g");
    let group = Resource(GROUP, &name);
    probe.ask("defaults", LEADER, group.describe(&[SESSION, HEARTBEAT])).await;
    let cases = [
        ("unknown key", Set("no.such.key", "1")),
        ("not a number", Set(SESSION, "soon")),
        ("below the broker's minimum", Set(SESSION, "10000")),
        ("above the broker's maximum", Set(HEARTBEAT, "20000")),
        ("set", Set(SESSION, "50000")),
    ];
    for (label, change) in cases {
        probe.ask(label, LEADER, group.change(&[change])).await;
    }
    group.observe(probe, "set, afterwards", BYSTANDER, &[SESSION, HEARTBEAT], Some("50000")).await;
    probe.ask("replace", LEADER, group.replace(&[(HEARTBEAT, "6000")])).await;
    probe.ask("set the other", LEADER, group.change(&[Set(HEARTBEAT, "7000")])).await;
    group.observe(probe, "replaced, afterwards", BYSTANDER, &[HEARTBEAT, SESSION], Some("7000")).await;
    probe.ask("delete", LEADER, group.change(&[Delete(SESSION), Delete(HEARTBEAT)])).await;
    group.observe(probe, "deleted, afterwards", BYSTANDER, &[HEARTBEAT, SESSION], Some("5000")).await;
    Ok(())
}

async fn listing_resources(probe: &Probe) -> Result<()> {
    Topic::create(probe, "t", 1, &[]).await?;
    let own = |answer: &mut ListConfigResourcesResponse| {
        answer
            .config_resources
            .retain(|it| ![TOPIC, GROUP].contains(&it.resource_type) || probe.owns(&it.resource_name));
    };
    let list = |types: &[i8]| ListConfigResourcesRequest::default().with_resource_types(types.into());
    probe.ask_edited("default types", LEADER, list(&[]), own).await;
    if probe.version(ApiKey::ListConfigResources) >= 1 {
        let (name, key) = (probe.name("g"), "consumer.session.timeout.ms");
        probe.call(LEADER, &Resource(GROUP, &name).change(&[Set(key, "50000")])).await?;
        Resource(GROUP, &name).observe(probe, "a group has a setting", LEADER, &[key], Some("50000")).await;
        let cases: [(_, &[_]); 5] = [
            ("topics", &[TOPIC]),
            ("brokers", &[BROKER]),
            ("groups", &[GROUP]),
            ("twice", &[TOPIC, TOPIC]),
            ("unknown", &[99]),
        ];
        for (label, types) in cases {
            probe.ask_edited(label, LEADER, list(types), own).await;
        }
    }
    Ok(())
}
