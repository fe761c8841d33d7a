//! librdkafka, through the `rdkafka` crate.

use std::time::Duration;

use futures_util::FutureExt;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use ringwake::local_cluster::LocalCluster;
use ringwake_wire::batch::Entry;
use ringwake_wire::client::Cluster;
use ringwake_wire::codec::topic_name;
use ringwake_wire::compression::Codec;
use rustix::process::Signal;

use crate::{scratch, three_brokers};

const PATIENCE: Duration = Duration::from_secs(30);
const RECORDS: i64 = 200;

fn settings(cluster: &LocalCluster) -> ClientConfig {
    ClientConfig::new().set("bootstrap.servers", cluster.bootstrap_servers()).clone()
}

fn value(number: i64) -> String {
    format!("{number} {}", "compressible ".repeat(20))
}

fn produce(settings: &ClientConfig, topic: &str, partition: i32) {
    let producer: FutureProducer = settings.create().unwrap();
    let send = |number| {
        let headers = OwnedHeaders::new().insert(Header { key: "header", value: Some("h") });
        let (key, value) = (format!("key {number}"), value(number));
        let record = FutureRecord::to(topic)
            .partition(partition)
            .key(&key)
            .payload(&value)
            .timestamp(1000 + number)
            .headers(headers);
        producer.send_result(record).unwrap()
    };
    let deliveries: Vec<_> = (0..RECORDS).map(send).collect();
    producer.flush(PATIENCE).unwrap();
    for (number, delivery) in (0..).zip(deliveries) {
        assert_eq!(wait(delivery).unwrap().unwrap().offset, number);
    }
}

fn wait<T>(mut future: impl Future<Output = T> + Unpin) -> T {
    loop {
        match (&mut future).now_or_never() {
            Some(output) => return output,
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}

/// Reads from the middle of the partition, and looks an offset up by time.
fn consume(cluster: &LocalCluster, topic: &str, partition: i32) {
    // librdkafka assigns partitions only to a consumer with a group, which is never joined here.
    let consumer: BaseConsumer =
        settings(cluster).set("group.id", "unused").set("enable.auto.commit", "false").create().unwrap();
    let at = |offset| {
        TopicPartitionList::from_topic_map(&[((topic.into(), partition), Offset::Offset(offset))].into()).unwrap()
    };
    assert_eq!(consumer.fetch_watermarks(topic, partition, PATIENCE).unwrap(), (0, RECORDS));
    assert_eq!(consumer.offsets_for_times(at(1077), PATIENCE).unwrap().elements()[0].offset(), Offset::Offset(77));
    consumer.assign(&at(50)).unwrap();
    for number in 50..RECORDS {
        let message = consumer.poll(PATIENCE).unwrap().unwrap();
        assert_eq!((message.offset(), message.timestamp().to_millis()), (number, Some(1000 + number)));
        assert_eq!(
            (message.key().unwrap(), message.payload().unwrap()),
            (format!("key {number}").as_bytes(), value(number).as_bytes())
        );
        assert_eq!(message.headers().unwrap().get(0).value, Some(&b"h"[..]));
    }
}

fn stored_codecs(cluster: &LocalCluster, topic: &'static str) -> Vec<Option<Codec>> {
    let client = Cluster::new(cluster.addresses());
    let fetch = async move {
        let leader = client.describe(topic).await.unwrap()[0].leader.unwrap();
        let partitions = vec![FetchPartition::default().with_partition_max_bytes(1 << 20)];
        let request = FetchRequest::default()
            .with_topics(vec![FetchTopic::default().with_topic(topic_name(topic)).with_partitions(partitions)]);
        client
            .connection(leader)
            .await
            .unwrap()
            .call(&request)
            .await
            .unwrap()
            .responses
            .remove(0)
            .partitions
            .remove(0)
            .records
    };
    let entries = Entry::parse_fetched(ringwake_runtime::run(fetch).unwrap().unwrap()).unwrap();
    entries.iter().map(|entry| entry.batch.codec()).collect()
}

#[test]
fn creates_lists_produces_consumes_and_deletes() {
    let directory = scratch();
    let cluster = three_brokers(&directory);
    let (admin, options): (AdminClient<_>, _) = (settings(&cluster).create().unwrap(), AdminOptions::new());
    assert_eq!(
        wait(Box::pin(admin.create_topics(&[NewTopic::new("orders", 6, TopicReplication::Fixed(3))], &options)))
            .unwrap(),
        [Ok("orders".into())]
    );
    for partition in 0..6 {
        produce(&settings(&cluster), "orders", partition);
        consume(&cluster, "orders", partition);
    }
    let metadata = admin.inner().fetch_metadata(None, PATIENCE).unwrap();
    let orders = metadata.topics().iter().find(|topic| topic.name() == "orders").unwrap();
    assert_eq!((metadata.brokers().len(), orders.partitions().len()), (3, 6));
    assert_eq!(wait(Box::pin(admin.delete_topics(&["orders"], &options))).unwrap(), [Ok("orders".into())]);
}

#[test]
fn each_codec_is_stored_as_it_was_sent_in_a_topic_made_on_first_use() {
    let directory = scratch();
    let cluster = three_brokers(&directory);
    for (name, codec) in [("gzip", Codec::Gzip), ("snappy", Codec::Snappy), ("lz4", Codec::Lz4), ("zstd", Codec::Zstd)]
    {
        produce(settings(&cluster).set("compression.type", name).set("enable.idempotence", "true"), name, 0);
        consume(&cluster, name, 0);
        let mut codecs = stored_codecs(&cluster, name);
        codecs.dedup();
        assert_eq!(codecs, [Some(codec)]);
    }
}

#[test]
fn an_idempotent_producer_and_a_consumer_ride_out_kills_pauses_and_restarts() {
    let directory = scratch();
    let mut cluster = three_brokers(&directory);
    let producer: FutureProducer = settings(&cluster).set("enable.idempotence", "true").create().unwrap();
    let consumer: BaseConsumer =
        settings(&cluster).set("group.id", "unused").set("enable.auto.commit", "false").create().unwrap();
    let (mut sent, mut read) = (0, 0);
    // Leaves records in flight, and reads all that came before them.
    let mut keep_going = || {
        let send = |number| {
            producer.send_result(FutureRecord::<(), _>::to("faults").partition(0).payload(&value(number))).unwrap()
        };
        assert_eq!(wait(send(sent)).unwrap().unwrap().offset, sent);
        if sent == 0 {
            let start = [(("faults".into(), 0), Offset::Beginning)].into();
            consumer.assign(&TopicPartitionList::from_topic_map(&start).unwrap()).unwrap();
        }
        while read <= sent {
            // A lost connection is reported as an error, and then mended.
            let Ok(message) = consumer.poll(PATIENCE).unwrap() else { continue };
            assert_eq!((message.offset(), message.payload().unwrap()), (read, value(read).as_bytes()));
            read += 1;
        }
        (sent + 1..sent + RECORDS).for_each(|number| drop(send(number)));
        sent += RECORDS;
    };
    for signal in [Signal::KILL, Signal::TERM, Signal::STOP] {
        for node in cluster.nodes() {
            keep_going();
            if signal == Signal::STOP {
                cluster.signal(node, signal);
                std::thread::sleep(Duration::from_secs(3));
                cluster.signal(node, Signal::CONT);
            } else {
                cluster.end(&[node], signal);
                keep_going();
                cluster.start(&[node]).unwrap();
            }
        }
    }
    keep_going();
}
