//! Single requests to one chosen broker, with no retries and no routing.

use bytes::Bytes;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    DeleteRecordsRequest, FetchRequest, IncrementalAlterConfigsRequest, ListOffsetsRequest, ProduceRequest,
};
use kafka_protocol::protocol::Request;
use ringwake_runtime::wall_clock_ms;
use ringwake_wire::ErrorCode;
use ringwake_wire::batch::{BatchBuilder, Entry, Sequence};
use ringwake_wire::client::Connection;
use ringwake_wire::codec::{text, topic_name};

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
            .for_each_record(|record, _| values.push(String::from_utf8_lossy(record.value.unwrap_or(b"-")).into()))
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

pub async fn earliest(broker: i32) -> Answer<i64> {
    offset_at(broker, -2).await
}

/// A batch of `key=value` items, written now. An item without `=` is a tombstone.
pub fn keyed(items: &[&str], sequence: Option<Sequence>) -> Bytes {
    let mut batch = BatchBuilder::new(0);
    for item in items {
        let (key, value) = (item.split('=').next().unwrap().as_bytes(), [item.as_bytes()]);
        batch.push_keyed(wall_clock_ms(), Some(key), item.contains('=').then_some(&value));
    }
    batch.finish(sequence)
}

pub async fn put(broker: i32, items: &[&str]) -> Answer<i64> {
    produce_to(broker, TOPIC, ALL, keyed(items, None)).await
}

pub async fn delete_records(broker: i32, below: i64) -> Answer<i64> {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(below)];
    let topic = DeleteRecordsTopic::default().with_name(topic_name(TOPIC)).with_partitions(partitions);
    let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(1000);
    let partition = &call(broker, &request).await?.topics[0].partitions[0];
    outcome(partition.error_code, partition.low_watermark)
}

/// Kafka's number for a kind of resource, and its name.
pub type Resource<'a> = (i8, &'a str);
pub const THE_TOPIC: Resource<'_> = (2, TOPIC);
pub const EVERY_BROKER: Resource<'_> = (4, "");

/// Sets a setting, or with `None` deletes it.
pub async fn alter(broker: i32, (kind, resource): Resource<'_>, name: &str, value: Option<&str>) -> Answer<()> {
    let edit = AlterableConfig::default().with_name(text(name)).with_value(value.map(text));
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(resource));
    let resources = vec![resource.with_configs(vec![edit.with_config_operation(value.is_none().into())])];
    outcome(
        call(broker, &IncrementalAlterConfigsRequest::default().with_resources(resources)).await?.responses[0]
            .error_code,
        (),
    )
}
