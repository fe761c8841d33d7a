//! Creating, growing, describing and deleting topics.

use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use uuid::Uuid;

use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(creating_topics, CreateTopics[..]),
        scenario!(refused_topics, CreateTopics[..]),
        scenario!(deleting_topics, DeleteTopics[..]),
        scenario!(adding_partitions, CreatePartitions[..]),
        scenario!(topic_metadata, Metadata[..]),
        scenario!(topic_pages, DescribeTopicPartitions[..]),
    ]
}

/// For partitions that the cluster placed by itself: keeps how many replicas there are, and whether the first leads.
fn hide_placement(answer: &mut MetadataResponse) {
    for partition in answer.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
        let replicas = partition.replica_nodes.clone();
        let nodes = partition.replica_nodes.iter_mut().chain(&mut partition.isr_nodes);
        for node in nodes.chain([&mut partition.leader_id]) {
            *node =
                replicas.iter().position(|replica| replica == node).map_or(*node, |rank| BrokerId(100 + rank as i32));
        }
    }
}

async fn creating_topics(probe: &Probe) -> Result<()> {
    let [sized, defaults, placed, dry] = ["sized", "defaults", "placed", "dry"].map(|name| probe.name(name));
    let settings = [("cleanup.policy", "compact,delete"), ("retention.ms", "-1")];
    let cases = [
        ("sized", with_settings(new_topic(&sized, 2, 2), &settings), 2),
        ("defaults", new_topic(&defaults, -1, -1), 1),
        ("placed", placed_topic(&placed, &[(1, &[2, 3]), (0, &[3, 1])]), 2),
    ];
    for (label, topic, partitions) in cases {
        let name = topic.name.to_string();
        probe.ask(label, FOLLOWER, create_topics(vec![topic])).await;
        Topic::spread(probe, &name, partitions).await?;
    }
    probe.ask_edited("sized, afterwards", LEADER, lookup(&sized), hide_placement).await;
    probe.ask_edited("defaults, afterwards", LEADER, lookup(&defaults), hide_placement).await;
    probe.ask("placed, afterwards", LEADER, lookup(&placed)).await;
    probe.ask("exists", LEADER, create_topics(vec![new_topic(&sized, 1, 1)])).await;
    let request = create_topics(vec![new_topic(&dry, 1, 1), new_topic(&sized, 1, 1)]).with_validate_only(true);
    probe.ask("validate only", LEADER, request).await;
    probe.ask("validate only, afterwards", LEADER, lookup(&dry)).await;
    probe.ask("no topics", LEADER, create_topics(vec![])).await;
    Topic::create(probe, "a.b", 1, &[]).await?;
    probe.ask("collides in metric names", LEADER, create_topics(vec![new_topic(&probe.name("a_b"), 1, 1)])).await;
    Ok(())
}

async fn refused_topics(probe: &Probe) -> Result<()> {
    let sized = |name, partitions, replicas| new_topic(&probe.name(name), partitions, replicas);
    let placed = |name, layout: &[(i32, &[i32])]| placed_topic(&probe.name(name), layout);
    let set = |name, key, value| with_settings(sized(name, 1, 1), &[(key, value)]);
    let too_long = format!("{:x<250}", probe.name(""));
    let names = ["", ".", "..", &probe.name("a b"), &probe.name("é"), &too_long, "__cluster_metadata"];
    let sizes = vec![sized("none", 0, 1), sized("negative", -2, 1), sized("no-replicas", 1, 0), sized("four", 1, 4)];
    let layouts = vec![
        placed("unknown-broker", &[(0, &[9])]),
        placed("broker-twice", &[(0, &[1, 1])]),
        placed("no-brokers", &[(0, &[])]),
        placed("uneven", &[(0, &[1]), (1, &[1, 2])]),
        placed("partition-twice", &[(0, &[1]), (0, &[2])]),
        placed("not-from-zero", &[(1, &[1])]),
        placed("sized-too", &[(0, &[1])]).with_num_partitions(1),
    ];
    let mut settings = vec![
        set("null-value", "retention.ms", ""),
        set("unknown-key", "no.such.key", "1"),
        set("not-a-number", "retention.ms", "soon"),
        set("too-small", "segment.bytes", "10"),
        set("unknown-policy", "cleanup.policy", "shred"),
    ];
    settings[0].configs[0].value = None;
    let cases = [
        ("names", names.map(|name| new_topic(name, 1, 1)).into()),
        ("sizes", sizes),
        ("layouts", layouts),
        ("settings", settings),
        ("twice", vec![sized("twice", 1, 1), sized("twice", 2, 1)]),
    ];
    for (label, topics) in cases {
        probe.ask(label, LEADER, create_topics(topics)).await;
    }
    Ok(())
}

async fn deleting_topics(probe: &Probe) -> Result<()> {
    let (topic, unknown) = (Topic::create(probe, "t", 1, &[]).await?, Topic::unknown(probe));
    topic.append(probe, 0, &Batch::at(&[probe.time(0)])).await?;
    probe.ask("unknown and bad names", LEADER, delete_topics(probe, &[&unknown.name, "", "a b"])).await;
    probe.ask("twice", LEADER, delete_topics(probe, &[&topic.name, &topic.name])).await;
    probe.ask("no topics", LEADER, delete_topics(probe, &[])).await;
    probe.ask("by name", BYSTANDER, delete_topics(probe, &[&topic.name])).await;
    topic.gone(probe).await?;
    probe.ask("again", LEADER, delete_topics(probe, &[&topic.name])).await;
    let reborn = Topic::create(probe, "t", 1, &[]).await?;
    probe.ask("recreated", LEADER, fetch(&reborn, &[(0, 0)])).await;
    probe.ask("read by the old id", LEADER, fetch(&topic, &[(0, 0)])).await;
    if probe.version(ApiKey::DeleteTopics) >= 6 {
        let state = |name: Option<&str>, topic_id: Uuid| message!(DeleteTopicState { name, topic_id });
        let (name, nil) = (Some(reborn.name.as_str()), Uuid::nil());
        let cases = [
            ("old id", vec![state(None, topic.id)]),
            ("name and id at once", vec![state(name, reborn.id)]),
            ("neither name nor id", vec![state(None, nil)]),
            ("id twice", vec![state(None, reborn.id), state(None, reborn.id)]),
            ("by name and by id", vec![state(name, nil), state(None, reborn.id)]),
            ("by id", vec![state(None, reborn.id)]),
        ];
        for (label, topics) in cases {
            probe.ask(label, LEADER, delete_topics(probe, &[]).with_topics(topics)).await;
        }
    }
    Ok(())
}

async fn adding_partitions(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 1, &[]).await?;
    let grow = |count: i32, layout: Option<&[&[i32]]>| {
        let place = |broker_ids: &&[i32]| message!(CreatePartitionsAssignment { broker_ids: *broker_ids });
        let assignments: Option<Vec<_>> = layout.map(|layout| layout.iter().map(place).collect());
        message!(CreatePartitionsTopic { name: &topic.name, count, assignments })
    };
    let request =
        |topics: Vec<CreatePartitionsTopic>| message!(CreatePartitionsRequest { topics, timeout_ms: TIMEOUT_MS });
    let cases = [
        ("same count", vec![grow(1, None)]),
        ("fewer", vec![grow(0, None)]),
        ("unknown topic", vec![message!(grow(2, None), CreatePartitionsTopic { name: &probe.name("unknown") })]),
        ("twice", vec![grow(2, None), grow(3, None)]),
        ("empty layout", vec![grow(2, Some(&[]))]),
        ("layout too short", vec![grow(3, Some(&[&[1, 2]]))]),
        ("too few replicas", vec![grow(2, Some(&[&[1]]))]),
        ("unknown broker", vec![grow(2, Some(&[&[1, 9]]))]),
        ("broker twice", vec![grow(2, Some(&[&[1, 1]]))]),
    ];
    for (label, topics) in cases {
        probe.ask(label, LEADER, request(topics)).await;
    }
    probe.ask("validate only", LEADER, request(vec![grow(5, None)]).with_validate_only(true)).await;
    probe.ask("placed", BYSTANDER, request(vec![grow(2, Some(&[&[3, 1]]))])).await;
    Topic::spread(probe, &topic.name, 2).await?;
    probe.ask("placed, afterwards", LEADER, lookup(&topic.name)).await;
    probe.ask("unplaced", LEADER, request(vec![grow(4, None)])).await;
    Topic::spread(probe, &topic.name, 4).await?;
    probe.ask_edited("unplaced, afterwards", LEADER, lookup(&topic.name), hide_placement).await;
    Ok(())
}

async fn topic_metadata(probe: &Probe) -> Result<()> {
    let (topic, unknown) = (Topic::create(probe, "t", 2, &[]).await?, Topic::unknown(probe));
    let version = probe.version(ApiKey::Metadata);
    let own =
        |answer: &mut MetadataResponse| answer.topics.retain(|it| it.name.as_ref().is_none_or(|it| probe.owns(it)));
    probe.ask("one topic", BYSTANDER, metadata(&[&topic.name])).await;
    probe.ask("twice", LEADER, metadata(&[&topic.name, &topic.name])).await;
    probe.ask_edited("empty list", LEADER, metadata(&[]), own).await;
    probe.ask("bad names", LEADER, metadata(&["", "a b", ".."])).await;
    if version >= 1 {
        probe.ask_edited("null list", LEADER, metadata(&[]).with_topics(None), own).await;
    }
    if version >= 4 {
        probe.ask("unknown", LEADER, lookup(&unknown.name)).await;
        probe.ask("bad name, not to be created", LEADER, lookup("a b")).await;
    }
    if version >= 8 {
        let request = lookup(&topic.name).with_include_topic_authorized_operations(true);
        probe.ask("operations", LEADER, request.with_include_cluster_authorized_operations(version <= 10)).await;
    }
    if version >= 10 {
        for (label, topic_id) in [("by id", topic.id), ("by unknown id", unknown.id)] {
            let topics = vec![message!(MetadataRequestTopic { name: NULL, topic_id })];
            probe.ask(label, LEADER, metadata(&[]).with_topics(Some(topics))).await;
        }
    }
    let created = probe.name("created");
    probe.ask_edited("created by asking", LEADER, metadata(&[&created]), hide_placement).await;
    Topic::spread(probe, &created, 1).await?;
    probe.ask_edited("created by asking, afterwards", LEADER, metadata(&[&created]), hide_placement).await;

    Group::find(probe, "g").await?;
    // Its leaders depend on the cluster's past.
    let unlisted = |answer: &mut MetadataResponse| answer.topics.iter_mut().for_each(|topic| topic.partitions.clear());
    probe.ask_edited("offsets topic", LEADER, metadata(&[OFFSETS_TOPIC]), unlisted).await;
    Ok(())
}

async fn topic_pages(probe: &Probe) -> Result<()> {
    let (a, b) = (Topic::create(probe, "a", 3, &[]).await?.name, Topic::create(probe, "b", 2, &[]).await?.name);
    let describe = |names: &[&str], limit: i32| {
        let topics: Vec<_> = names.iter().map(|name| message!(TopicRequest { name: *name })).collect();
        message!(DescribeTopicPartitionsRequest { topics, response_partition_limit: limit })
    };
    let from = |topic_name: &str, partition_index: i32| Some(message!(Cursor { topic_name, partition_index }));
    let cases = [
        ("whole", describe(&[&b, &a], 100)),
        ("first page", describe(&[&b, &a], 2)),
        ("page across topics", describe(&[&b, &a], 2).with_cursor(from(&a, 2))),
        ("last page", describe(&[&b, &a], 2).with_cursor(from(&b, 1))),
        ("page that ends with a topic", describe(&[&a, &b], 3)),
        ("page that ends with everything", describe(&[&a, &b], 5)),
        ("limit of zero", describe(&[&a], 0)),
        ("cursor past the partitions", describe(&[&a, &b], 100).with_cursor(from(&a, 9))),
        ("negative cursor", describe(&[&a], 100).with_cursor(from(&a, -1))),
        ("cursor outside the topics", describe(&[&a], 100).with_cursor(from(&b, 0))),
        ("twice", describe(&[&b, &b], 100)),
        ("unknown beside a known one", describe(&[&probe.name("unknown"), &b], 100)),
        ("bad name", describe(&["a b"], 100)),
        ("empty name", describe(&[""], 100)),
        ("all topics, from a cursor", describe(&[], 4).with_cursor(from(&a, 0))),
    ];
    for (label, request) in cases {
        probe.ask(label, BYSTANDER, request).await;
    }
    Ok(())
}
