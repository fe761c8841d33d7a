"""librdkafka, through confluent-kafka: with_librdkafka.py BOOTSTRAP [WORKFLOW...]"""

import logging
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import confluent_kafka as rd
from confluent_kafka import admin

import groups
import logs
from checks import DEADLINE_S, eventually, expect, run
from client import Record, Settings
from with_kafka_tools import columns, tool


def only(futures: Any) -> Any:
    """The result of an admin call that named one thing."""
    (future,) = futures.values()
    return future.result()


def checked(message: rd.Message) -> Any:
    if message.error():
        raise rd.KafkaException(message.error())
    return message


class Member:
    def __init__(self, settings: dict[str, Any], subscription: str) -> None:
        self.revoked = 0
        self.consumer = rd.Consumer(settings)
        self.consumer.subscribe([subscription], on_revoke=self.on_revoke)

    def on_revoke(self, _: rd.Consumer, partitions: list[rd.TopicPartition]) -> None:
        self.revoked += len(partitions)

    def poll(self) -> list[tuple[int, int]]:
        messages = map(checked, self.consumer.consume(1000, 0.02))
        return [(message.partition(), message.offset()) for message in messages]

    def owned(self) -> set[int]:
        return {place.partition for place in self.consumer.assignment()}

    def commit(self) -> None:
        self.consumer.commit(asynchronous=False)

    def close(self) -> None:
        self.consumer.close()


class Librdkafka:
    def __init__(self, bootstrap: str) -> None:
        self.common: dict[str, Any] = {"bootstrap.servers": bootstrap, "log_level": 3}
        self.consuming = self.common | {"enable.auto.commit": False, "fetch.wait.max.ms": 50}
        self.admin = admin.AdminClient(self.common)

    def create_topic(self, topic: str, partitions: int, settings: Settings) -> None:
        only(self.admin.create_topics([admin.NewTopic(topic, partitions, 3, config=dict(settings))]))

    def delete_topic(self, topic: str) -> None:
        only(self.admin.delete_topics([topic]))

    def partition_count(self, topic: str) -> int:
        found = self.admin.list_topics(timeout=DEADLINE_S).topics.get(topic)
        return len(found.partitions) if found else 0

    def grow_topic(self, topic: str, partitions: int) -> None:
        only(self.admin.create_partitions([admin.NewPartitions(topic, partitions)]))

    def alter_topic(self, topic: str, key: str, value: str | None) -> None:
        operation = admin.AlterConfigOpType.DELETE if value is None else admin.AlterConfigOpType.SET
        change = admin.ConfigEntry(key, value, incremental_operation=operation)
        only(self.admin.incremental_alter_configs([admin.ConfigResource("topic", topic, incremental_configs=[change])]))

    def topic_settings(self, topic: str) -> Settings:
        entries = only(self.admin.describe_configs([admin.ConfigResource("topic", topic)]))
        own = admin.ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {key: entry.value for key, entry in entries.items() if entry.source == own}

    def delete_records(self, topic: str, before: int) -> int:
        return int(only(self.admin.delete_records([rd.TopicPartition(topic, 0, before)])).low_watermark)

    def bounds(self, topic: str) -> tuple[int, int]:
        # A client that has once been told that a topic is unknown does not ask again.
        fresh = admin.AdminClient(self.common)
        ends = admin.OffsetSpec.earliest(), admin.OffsetSpec.latest()
        start, end = (only(fresh.list_offsets({rd.TopicPartition(topic, 0): which})).offset for which in ends)
        return start, end

    def write(self, topic: str, records: Sequence[Record], codec: str = "none") -> None:
        settings = {"compression.type": codec, "enable.idempotence": True, "message.max.bytes": 6_000_000}
        producer = rd.Producer(self.common | settings)
        reports: list[rd.Message] = []
        for record in records:
            producer.produce(
                topic,
                key=record.key,
                value=record.value,
                partition=record.partition,
                timestamp=record.timestamp,
                headers=list(record.headers),
                on_delivery=lambda _, message: reports.append(message),
            )
        producer.flush(DEADLINE_S)
        expect(len(records), len([checked(report) for report in reports]))

    def read(self, topic: str, rack: str = "") -> dict[int, Record]:
        return self.read_through(topic, self.bounds(topic)[1] - 1, {"client.rack": rack})

    def read_through(self, topic: str, last: int, settings: Settings) -> dict[int, Record]:
        consumer = rd.Consumer(self.consuming | {"group.id": "unused", "check.crcs": True, **settings})
        consumer.assign([rd.TopicPartition(topic, 0, rd.OFFSET_BEGINNING)])
        found: dict[int, Record] = {}
        deadline = time.monotonic() + DEADLINE_S
        while last not in found and time.monotonic() < deadline:
            for message in map(checked, consumer.consume(1000, 0.02)):
                kind, timestamp = message.timestamp()
                headers = tuple(message.headers() or ())
                appended = kind == rd.TIMESTAMP_LOG_APPEND_TIME
                found[message.offset()] = Record(message.key(), message.value(), timestamp, headers, 0, appended)
        consumer.close()
        return found

    def join(self, group: str, subscription: str, assignor: str, instance: str | None = None) -> Member:
        settings = self.consuming | {"group.id": group, "auto.offset.reset": "earliest"}
        # The first broker that it asks may not know the topic yet.
        settings["topic.metadata.refresh.interval.ms"] = 2000
        if assignor.startswith("server-"):
            settings |= {"group.protocol": "consumer", "group.remote.assignor": assignor.removeprefix("server-")}
        else:
            settings |= {"partition.assignment.strategy": assignor, "heartbeat.interval.ms": 200}
        if instance:
            settings["group.instance.id"] = instance
        return Member(settings, subscription)

    def groups(self) -> set[str]:
        listed = self.admin.list_consumer_groups().result()
        expect([], listed.errors)
        return {group.group_id for group in listed.valid}

    def describe_group(self, group: str) -> tuple[str, str, int]:
        found = only(self.admin.describe_consumer_groups([group]))
        return found.state.name.lower(), found.partition_assignor, len(found.members)

    def committed(self, group: str) -> dict[int, int]:
        found = only(self.admin.list_consumer_group_offsets([rd.ConsumerGroupTopicPartitions(group)]))
        return {place.partition: place.offset for place in found.topic_partitions}

    def delete_group(self, group: str) -> None:
        only(self.admin.delete_consumer_groups([group]))

    def error_code(self, error: Exception) -> int:
        if not isinstance(error, rd.KafkaException):
            raise error
        return int(error.args[0].code())


def transactions(client: Librdkafka, name: str) -> None:
    client.create_topic(name, 1, {})
    eventually((0, 0), lambda: client.bounds(name))
    consumer = rd.Consumer(client.consuming | {"group.id": name})
    written: list[Any] = []

    def start() -> rd.Producer:
        # Being fenced is logged as a fatal error.
        producer = rd.Producer(client.common | {"transactional.id": name}, logger=logging.Logger("unheard", 100))
        producer.init_transactions(DEADLINE_S)
        return producer

    def begin(producer: rd.Producer, value: bytes, offset: int) -> None:
        producer.begin_transaction()
        producer.produce(name, value, on_delivery=lambda _, message: written.append(message.offset()))
        expect(0, producer.flush(DEADLINE_S))
        place = rd.TopicPartition(name, 0, offset)
        producer.send_offsets_to_transaction([place], consumer.consumer_group_metadata(), DEADLINE_S)

    def stable_offset() -> int:
        return consumer.committed([rd.TopicPartition(name, 0)], DEADLINE_S)[0].offset

    def values(isolation: str) -> list[bytes | None]:
        records = client.read_through(name, written[-1], {"isolation.level": isolation})
        return [record.value for record in records.values()]

    first = start()
    begin(first, b"committed", 1)
    first.commit_transaction(DEADLINE_S)
    begin(first, b"aborted", 2)
    first.abort_transaction(DEADLINE_S)
    expect(1, stable_offset())
    # librdkafka has only the first version of the protocol, under which transactions share an epoch.
    described = tool(f"transactions describe --transactional-id {name}")
    expect([("0", "CompleteAbort")], columns(described, "ProducerEpoch", "TransactionState"))

    begin(first, b"fenced", 3)
    second = start()
    try:
        first.commit_transaction(DEADLINE_S)
        raise AssertionError("a fenced producer committed")
    except rd.KafkaException as refusal:
        expect(rd.KafkaError._FENCED, client.error_code(refusal))
    expect(1, stable_offset())
    begin(second, b"last", 4)
    second.commit_transaction(DEADLINE_S)
    expect(4, stable_offset())
    consumer.close()
    expect([b"committed", b"last"], values("read_committed"))
    expect([b"committed", b"aborted", b"fenced", b"last"], values("read_uncommitted"))


if __name__ == "__main__":
    client = Librdkafka(sys.argv[1])
    handover = partial(groups.handover, client)
    compaction = partial(logs.compaction, client)
    workflows = {
        "eager": partial(handover, assignor="range", eager=True),
        "cooperative": partial(handover, assignor="cooperative-sticky"),
        "uniform": partial(handover, assignor="server-uniform"),
        "range": partial(handover, assignor="server-range"),
        "regex": partial(handover, assignor="server-uniform", pattern=True),
        "static": partial(groups.static_members, client),
        "records": partial(logs.records, client, null_header=True),
        "append-time": partial(logs.append_time, client),
        "large-record": partial(logs.large_record, client),
        "administration": partial(logs.administration, client),
        "retention": partial(logs.retention, client),
        "transactions": partial(transactions, client),
        "tombstones-expire": partial(compaction, codec="none", keep_tombstones=False),
    }
    for codec in ("none", "gzip", "snappy", "lz4", "zstd"):
        workflows[f"compaction-{codec}"] = partial(compaction, codec=codec, keep_tombstones=True)
    run("librdkafka", workflows)
