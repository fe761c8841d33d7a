//! Single requests to one chosen broker, with no retries and no routing.

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, ProduceRequest};
use kafka_protocol::protocol::Request;
use ringwake_wire::ErrorCode;
use ringwake_wire::batch::{BatchBuilder, Entry, Sequence};
use ringwake_wire::client::Connection;
use ringwake_wire::codec::topic_name;

use crate::cluster::{TOPIC, address};

pub const ALL: i16 = -1;
pub type Answer<T> = Result<T, ErrorCode>;

pub fn outcome<T>(code: i16, value: T) -> Answer<T> {
    ErrorCode::try_from_code(code).map_or(Ok(value), Err)
}

pub async fn connect(broker: i32) -> Connection {
    Connection::open(&address(broker)).await.unwrap()
}

pub async fn call<R: Request>(broker: i32, request: &R) -> Answer<R::Response> {
    let connection = Connection::open(&address(broker)).await.map_err(|_| ErrorCode::NetworkException)?;
    connection.call(request).await.map_err(|_| ErrorCode::NetworkException)
}

pub fn batch(values: &[&str], sequence: Option<Sequence>) -> Bytes {
    let mut batch = BatchBuilder::new(0);
    values.iter().for_each(|value| batch.push(1, &[value.as_bytes()]));
    batch.finish(sequence)
}

pub fn produce_request(topic: &str, acks: i16, records: Bytes) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(records));
    let topic = TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(acks).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

pub async fn produce_to(broker: i32, topic: &str, acks: i16, records: Bytes) -> Answer<i64> {
    let partition = &call(broker, &produce_request(topic, acks, records)).await?.responses[0].partition_responses[0];
    outcome(partition.error_code, partition.base_offset)
}

pub async fn produce(broker: i32, acks: i16, values: &[&str]) -> Answer<i64> {
    produce_to(broker, TOPIC, acks, batch(values, None)).await
}

pub fn fetch_request(topic: &str, offset: i64) -> FetchRequest {
    let partition = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20);
    FetchRequest::default()
        .with_topics(vec![FetchTopic::default().with_topic(topic_name(topic)).with_partitions(vec![partition])])
}

pub fn values_in(records: Option<Bytes>) -> Vec<String> {
    let mut values = vec![];
    for entry in Entry::parse_fetched(records.expect("a record set is never null")).unwrap() {
        entry
            .batch
            .for_each_record(|record, _| values.push(String::from_utf8_lossy(record.value.unwrap()).into()))
            .unwrap();
    }
    values
}

pub async fn fetch_with(broker: i32, request: &FetchRequest) -> Answer<Vec<String>> {
    let partition = call(broker, request).await?.responses.remove(0).partitions.remove(0);
    outcome(partition.error_code, values_in(partition.records))
}

pub async fn fetch(broker: i32, offset: i64) -> Answer<Vec<String>> {
    fetch_with(broker, &fetch_request(TOPIC, offset)).await
}

pub fn list_offsets_request(timestamp: i64) -> ListOffsetsRequest {
    let partitions = vec![ListOffsetsPartition::default().with_timestamp(timestamp)];
    ListOffsetsRequest::default()
        .with_topics(vec![ListOffsetsTopic::default().with_name(topic_name(TOPIC)).with_partitions(partitions)])
}

pub async fn offset_at(broker: i32, timestamp: i64) -> Answer<i64> {
    let partition = &call(broker, &list_offsets_request(timestamp)).await?.topics[0].partitions[0];
    outcome(partition.error_code, partition.offset)
}

pub async fn latest(broker: i32) -> Answer<i64> {
    offset_at(broker, -1).await
}
