//! Produce, InitProducerId and DescribeProducers.

use std::io::ErrorKind;

use anyhow::bail;
use bytes::Bytes;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::records::Compression;

use super::prelude::*;
use crate::batches::{ATTRIBUTES, CHECKSUM, LAST_OFFSET_DELTA, MAGIC, MAX_TIMESTAMP, RECORD_COUNT};
use crate::probe::in_time;

const HOUR_MS: i64 = 3_600_000;
const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(advertised_but_not_served, Produce[..3]),
        scenario!(appending, Produce[3..]),
        scenario!(misdirected_writes, Produce[3..]),
        scenario!(bad_batches, Produce[3..]),
        scenario!(topic_rules, Produce[3..]),
        scenario!(recompression, Produce[3..]),
        scenario!(idempotence, Produce[3..], DescribeProducers[..]),
        scenario!(producer_ids, InitProducerId[..]),
    ]
}

async fn write(probe: &Probe, label: &str, topic: &Topic, records: Bytes) {
    probe.ask(label, LEADER, produce(topic, &[(0, records)])).await;
}

async fn read_back(probe: &Probe, label: &str, topic: &Topic) {
    probe.ask(label, LEADER, fetch(topic, &[(0, 0)])).await;
}

fn pair(probe: &Probe) -> Batch {
    Batch::at(&[probe.time(0), probe.time(1)])
}

async fn advertised_but_not_served(probe: &Probe) -> Result<()> {
    probe.ask("old version", LEADER, AnyVersion(produce(&Topic::unknown(probe), &[]))).await;
    Ok(())
}

async fn appending(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 2, &[]).await?;
    let plain = pair(probe).bytes();
    write(probe, "first", &topic, plain.clone()).await;
    probe.ask("acks=1", LEADER, produce(&topic, &[(0, plain.clone())]).with_acks(1)).await;
    probe.ask("two partitions", LEADER, produce(&topic, &[(0, plain.clone()), (1, plain.clone())])).await;
    for codec in &CODECS[1..] {
        write(probe, &format!("{codec:?}"), &topic, pair(probe).compressed(*codec).bytes()).await;
    }
    let one = Batch::at(&[probe.time(5)]);
    write(probe, "nulls", &topic, one.clone().each(|it| (it.key, it.value) = (None, None)).bytes()).await;
    write(probe, "empty value", &topic, one.clone().sized(0).bytes()).await;
    let headers = [("a".into(), Some("1".into())), ("".into(), Some("".into())), ("null".into(), None)];
    write(probe, "headers", &topic, one.clone().each(|it| it.headers.extend(headers.clone())).bytes()).await;
    write(probe, "no timestamp", &topic, Batch::at(&[-1]).bytes()).await;
    write(probe, "maximum timestamp unset", &topic, one.patched(MAX_TIMESTAMP, &(-1i64).to_be_bytes())).await;
    write(probe, "leader epoch set", &topic, one.each(|it| it.partition_leader_epoch = 7).bytes()).await;
    unacknowledged(probe, "acks=0", &topic).await?;
    write(probe, "last", &topic, plain.clone()).await;
    read_back(probe, "log", &topic).await;
    probe.ask("partition twice", LEADER, produce(&topic, &[(1, plain.clone()), (1, plain)])).await;
    probe.ask("log after partition twice", LEADER, list_offsets(&topic, &[(1, LATEST)])).await;
    Ok(())
}

/// Sends with acks=0, then another request, and records what comes back first.
async fn unacknowledged(probe: &Probe, label: &str, topic: &Topic) -> Result<()> {
    let (connection, request) = (probe.connection(LEADER).await?, produce(topic, &[(0, pair(probe).bytes())]));
    let first_answer = connection.call_at(probe.version(ApiKey::Produce), &request.with_acks(0));
    connection.send(&metadata(&[]))?;
    let outcome = match in_time(&connection, first_answer).await.map_err(|error| error.kind()) {
        Ok(_) => "<answered>",
        Err(ErrorKind::ConnectionAborted) => "<connection closed>",
        // The answer has the wrong correlation id.
        Err(ErrorKind::InvalidData) => "<only the next request is answered>",
        Err(other) => bail!("{label:?} failed: {other}"),
    };
    connection.abandon("its answers are out of step");
    probe.note(label, ApiKey::Produce, outcome.into());
    Ok(())
}

async fn misdirected_writes(probe: &Probe) -> Result<()> {
    let (topic, unknown) = (Topic::create(probe, "t", 1, &[]).await?, Topic::unknown(probe));
    let plain = pair(probe).bytes();
    let request = produce(&topic, &[(0, plain.clone())]);
    probe.ask("follower", FOLLOWER, request.clone()).await;
    probe.ask("bystander", BYSTANDER, request.clone()).await;
    probe.ask("acks=2", LEADER, request.clone().with_acks(2)).await;
    write(probe, "unknown topic", &unknown, plain.clone()).await;
    write(probe, "no name or id", &Topic { name: String::new(), id: Default::default() }, plain.clone()).await;
    let partitions = [-1, 0, 9].map(|index| (index, plain.clone()));
    probe.ask("unknown partitions beside a good one", LEADER, produce(&topic, &partitions)).await;
    unacknowledged(probe, "acks=0 with an error", &unknown).await?;

    Group::find(probe, "g").await?;
    let offsets = probe.call(LEADER, &lookup(OFFSETS_TOPIC)).await?.topics.pop().unwrap_or_default();
    let first = offsets.partitions.iter().find(|partition| partition.partition_index == 0);
    let request = produce(&Topic { name: OFFSETS_TOPIC.into(), id: offsets.topic_id }, &[(0, plain)]);
    probe.ask("offsets topic", first.map_or(LEADER, |partition| partition.leader_id.0), request).await;
    Ok(())
}

/// Null records are left out: Kafka never answers them.
async fn bad_batches(probe: &Probe) -> Result<()> {
    let (topic, good) = (Topic::create(probe, "t", 1, &[]).await?, pair(probe));
    let gzip = good.clone().compressed(Compression::Gzip);
    let spaced =
        |batch: &Batch| batch.clone().each(|it| (it.offset, it.sequence) = (it.offset * 2, it.offset as i32 * 2));
    let cases = [
        ("no bytes", Bytes::new()),
        ("cut in the header", good.bytes().slice(..30)),
        ("cut in the records", good.bytes().slice(..70)),
        ("two batches", [good.bytes(), good.bytes()].concat().into()),
        ("wrong checksum", good.patched(CHECKSUM, &[1, 2, 3, 4])),
        ("magic 1", good.patched(MAGIC, &[1])),
        ("magic 3", good.patched(MAGIC, &[3])),
        ("unknown codec", good.patched(ATTRIBUTES, &[0, 7])),
        ("not really gzip", good.patched(ATTRIBUTES, &[0, 1])),
        ("control batch", good.clone().each(|it| it.control = true).bytes()),
        ("count of none", good.patched(RECORD_COUNT, &0i32.to_be_bytes())),
        ("count too high", good.patched(RECORD_COUNT, &3i32.to_be_bytes())),
        ("last offset too high", good.patched(LAST_OFFSET_DELTA, &5i32.to_be_bytes())),
        ("gaps between offsets", spaced(&good).bytes()),
        ("gaps between compressed offsets", spaced(&gzip).bytes()),
        ("base offset set", good.clone().each(|it| it.offset += 5).bytes()),
        ("producer without a sequence", good.clone().by(1 << 40, 0, -1).bytes()),
        ("two hours ahead", Batch::at(&[probe.time(0), probe.time(26 * HOUR_MS)]).bytes()),
        ("claims log append time", good.patched(ATTRIBUTES, &[0, 8])),
        ("over the default limit", Batch::at(&[probe.time(0)]).sized(1 << 20).bytes()),
    ];
    for (label, records) in cases {
        write(probe, label, &topic, records).await;
    }
    write(probe, "a good one", &topic, good.bytes()).await;
    read_back(probe, "log", &topic).await;
    Ok(())
}

async fn topic_rules(probe: &Probe) -> Result<()> {
    let rules = [
        ("cleanup.policy", "compact"),
        ("max.message.bytes", "1000"),
        ("message.timestamp.before.max.ms", "172800000"),
    ];
    let strict = Topic::create(probe, "strict", 1, &rules).await?;
    let keyless = pair(probe).each(|record| record.key = record.key.take().filter(|_| record.offset == 0));
    write(probe, "keyless", &strict, keyless.bytes()).await;
    write(probe, "keyless and compressed", &strict, keyless.compressed(Compression::Gzip).bytes()).await;
    write(probe, "tombstones", &strict, pair(probe).each(|record| record.value = None).bytes()).await;
    write(probe, "too old", &strict, Batch::at(&[probe.time(-48 * HOUR_MS), probe.time(0)]).bytes()).await;
    let sized = |bytes| Batch::at(&[probe.time(0)]).sized(bytes);
    let overhead = sized(900).bytes().len() - 900;
    write(probe, "at the limit", &strict, sized(1000 - overhead).bytes()).await;
    write(probe, "over the limit", &strict, sized(1001 - overhead).bytes()).await;
    write(probe, "compressed under the limit", &strict, sized(5000).compressed(Compression::Gzip).bytes()).await;
    read_back(probe, "strict log", &strict).await;

    let stamped = Topic::create(probe, "stamped", 1, &[("message.timestamp.type", "LogAppendTime")]).await?;
    write(probe, "log append time", &stamped, pair(probe).bytes()).await;
    write(probe, "log append time, compressed", &stamped, pair(probe).compressed(Compression::Lz4).bytes()).await;
    write(probe, "log append time, far ahead", &stamped, Batch::at(&[i64::MAX / 2]).bytes()).await;
    read_back(probe, "stamped log", &stamped).await;
    probe.ask("by stamped time", LEADER, list_offsets(&stamped, &[(0, probe.time(HOUR_MS))])).await;
    Ok(())
}

async fn recompression(probe: &Probe) -> Result<()> {
    for target in ["gzip", "uncompressed"] {
        let topic = Topic::create(probe, target, 1, &[("compression.type", target)]).await?;
        for codec in &CODECS[..3] {
            write(probe, &format!("{codec:?} to {target}"), &topic, pair(probe).compressed(*codec).bytes()).await;
        }
        read_back(probe, &format!("{target} log"), &topic).await;
    }
    Ok(())
}

async fn idempotence(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 2, &[]).await?;
    let (first, second) = (new_producer(probe).await?, new_producer(probe).await?);
    let steps = [
        ("first", first, 0, 0),
        ("repeated", first, 0, 0),
        ("next", first, 0, 2),
        ("earlier one repeated", first, 0, 0),
        ("gap", first, 0, 9),
        ("overlap", first, 0, 3),
        ("new epoch from the middle", first, 1, 4),
        ("new epoch", first, 1, 0),
        ("old epoch", first, 0, 4),
    ];
    for (label, producer, epoch, sequence) in steps {
        write(probe, label, &topic, pair(probe).by(producer, epoch, sequence).bytes()).await;
    }
    for sequence in [2, 4, 6, 8, 10] {
        topic.append(probe, 0, &pair(probe).by(first, 1, sequence)).await?;
    }
    write(probe, "fifth last repeated", &topic, pair(probe).by(first, 1, 2).bytes()).await;
    write(probe, "sixth last repeated", &topic, pair(probe).by(first, 1, 0).bytes()).await;
    probe
        .ask("from the middle in an empty log", LEADER, produce(&topic, &[(1, pair(probe).by(second, 0, 7).bytes())]))
        .await;
    read_back(probe, "log", &topic).await;

    let describe = |topic: &Topic, partition_indexes: &[i32]| {
        DescribeProducersRequest::default()
            .with_topics(vec![message!(TopicRequest { name: &topic.name, partition_indexes })])
    };
    probe.ask("producers", LEADER, describe(&topic, &[0, 1, 9])).await;
    probe.ask("producers at a follower", FOLLOWER, describe(&topic, &[0])).await;
    probe.ask("producers at a bystander", BYSTANDER, describe(&topic, &[0])).await;
    probe.ask("producers of an unknown topic", LEADER, describe(&Topic::unknown(probe), &[0])).await;
    Ok(())
}

/// A broker that has no block of ids yet asks the client to try again.
async fn new_producer(probe: &Probe) -> Result<i64> {
    Ok(probe.wait_for("a producer id", LEADER, &init_producer_id(), |it| it.error_code == 0).await?.producer_id.0)
}

async fn producer_ids(probe: &Probe) -> Result<()> {
    for node in NODES {
        probe.ask_until(&format!("at node {node}"), node, init_producer_id(), |it| it.error_code == 0).await;
    }
    let first = probe.ask("again", LEADER, init_producer_id()).await;
    probe.ask("no timeout", LEADER, init_producer_id().with_transaction_timeout_ms(-1)).await;
    probe.ask("empty transactional id", LEADER, InitProducerIdRequest::default()).await;
    if probe.version(ApiKey::InitProducerId) >= 3 {
        let known = init_producer_id().with_producer_id(first.producer_id);
        probe.ask("with the last id and epoch", LEADER, known.clone().with_producer_epoch(0)).await;
        probe.ask("id without an epoch", LEADER, known).await;
        probe.ask("epoch without an id", LEADER, init_producer_id().with_producer_epoch(0)).await;
    }
    Ok(())
}
