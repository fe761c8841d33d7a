"""kafka-python, which has only the classic group protocol: with_kafka_python.py BOOTSTRAP [WORKFLOW...]"""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any

import kafka
from kafka import errors
from kafka.admin import AlterConfigOp, ConfigResource
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.coordinator.assignors.range import RangePartitionAssignor

import groups
import logs
from checks import DEADLINE_S, eventually, expect, run
from client import Record, Settings

ASSIGNORS = {assignor.name: assignor for assignor in (RangePartitionAssignor, CooperativeStickyAssignor)}


class Member(kafka.ConsumerRebalanceListener):  # type: ignore[misc]
    """Polls without pause on a thread of its own: the library joins again if a rebalance ends between two polls."""

    def __init__(self, consumer: Any, topic: str) -> None:
        self.revoked = 0
        self.consumer = consumer
        self.arrived: SimpleQueue[tuple[int, int]] = SimpleQueue()
        self.open = True
        consumer.subscribe([topic], listener=self)
        # If the topic's metadata arrives during the first rebalance, the library can stay without partitions.
        eventually(True, lambda: bool(consumer.partitions_for_topic(topic)))
        self.thread = ThreadPoolExecutor(1)
        self.thread.submit(self.start_polling).result()

    def start_polling(self) -> None:
        self.polling = self.thread.submit(self.keep_polling)

    def keep_polling(self) -> None:
        if self.open:
            for batch in self.consumer.poll(100).values():
                for record in batch:
                    self.arrived.put((record.partition, record.offset))
            self.start_polling()

    def on_partitions_revoked(self, revoked: set[Any]) -> None:
        self.revoked += len(revoked)

    def on_partitions_assigned(self, assigned: set[Any]) -> None:
        pass

    def poll(self) -> list[tuple[int, int]]:
        self.polling.result()
        return [self.arrived.get() for _ in range(self.arrived.qsize())]

    def owned(self) -> set[int]:
        return {place.partition for place in self.thread.submit(self.consumer.assignment).result()}

    def commit(self) -> None:
        self.thread.submit(self.consumer.commit).result()

    def close(self) -> None:
        self.open = False
        self.thread.submit(self.consumer.close).result()


class KafkaPython:
    def __init__(self, bootstrap: str) -> None:
        self.producer = partial(kafka.KafkaProducer, bootstrap_servers=bootstrap, max_request_size=6_000_000)
        self.consumer = partial(
            kafka.KafkaConsumer,
            bootstrap_servers=bootstrap,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=50,
        )
        self.admin = kafka.KafkaAdminClient(bootstrap_servers=bootstrap)

    def create_topic(self, topic: str, partitions: int, settings: Settings) -> None:
        self.admin.create_topics({topic: {"num_partitions": partitions, "replication_factor": 3, "configs": settings}})

    def delete_topic(self, topic: str) -> None:
        self.admin.delete_topics([topic])

    def partition_count(self, topic: str) -> int:
        return len(self.admin.describe_topics([topic])[0]["partitions"])

    def grow_topic(self, topic: str, partitions: int) -> None:
        self.admin.create_partitions({topic: partitions})

    def alter_topic(self, topic: str, key: str, value: str | None) -> None:
        operation = AlterConfigOp.DELETE if value is None else AlterConfigOp.SET
        outcome = self.admin.alter_configs([ConfigResource("topic", topic, {key: (operation, value)})])["topic"][topic]
        # The library gives the outcome only as text.
        if "InvalidConfigurationError" in outcome:
            raise errors.InvalidConfigurationError(outcome)
        expect("OK", outcome)

    def topic_settings(self, topic: str) -> Settings:
        entries = self.admin.describe_configs([ConfigResource("topic", topic)])["topic"][topic]
        return {key: at["value"] for key, at in entries.items() if at["config_source"] == "DYNAMIC_TOPIC_CONFIG"}

    def delete_records(self, topic: str, before: int) -> int:
        place = kafka.TopicPartition(topic, 0)
        return int(self.admin.delete_records({place: before})[place]["low_watermark"])

    def bounds(self, topic: str) -> tuple[int, int]:
        place = kafka.TopicPartition(topic, 0)
        ends = kafka.OffsetSpec.EARLIEST, kafka.OffsetSpec.LATEST
        start, end = (self.admin.list_partition_offsets({place: which})[place].offset for which in ends)
        return start, end

    def write(self, topic: str, records: Sequence[Record], codec: str = "none") -> None:
        with closing(self.producer(compression_type=None if codec == "none" else codec, linger_ms=20)) as producer:
            sends = [producer.send(topic, r.value, r.key, list(r.headers), r.partition, r.timestamp) for r in records]
            for send in sends:
                send.get(DEADLINE_S)

    def read(self, topic: str, rack: str = "") -> dict[int, Record]:
        end = self.bounds(topic)[1]
        place = kafka.TopicPartition(topic, 0)
        found: dict[int, Record] = {}
        deadline = time.monotonic() + DEADLINE_S
        with closing(self.consumer(client_rack=rack)) as consumer:
            consumer.assign([place])
            while end - 1 not in found and time.monotonic() < deadline:
                for r in consumer.poll(100).get(place, []):
                    found[r.offset] = Record(r.key, r.value, r.timestamp, tuple(r.headers), 0, r.timestamp_type == 1)
        return found

    def join(self, group: str, subscription: str, assignor: str, instance: str | None = None) -> Member:
        consumer = self.consumer(
            group_id=group,
            group_instance_id=instance,
            partition_assignment_strategy=[ASSIGNORS[assignor]],
            heartbeat_interval_ms=200,
        )
        return Member(consumer, subscription)

    def groups(self) -> set[str]:
        return {group["group_id"] for group in self.admin.list_groups()}

    def describe_group(self, group: str) -> tuple[str, str, int]:
        found = self.admin.describe_groups([group])[group]
        return found["group_state"].lower(), found["protocol_data"], len(found["members"])

    def committed(self, group: str) -> dict[int, int]:
        return {place.partition: at.offset for place, at in self.admin.list_group_offsets(group)[group].items()}

    def delete_group(self, group: str) -> None:
        outcome = self.admin.delete_groups([group])[group]
        if outcome != "OK":
            raise getattr(errors, outcome)

    def error_code(self, error: Exception) -> int:
        if not isinstance(error, errors.BrokerResponseError):
            raise error
        return int(error.errno)


def offsets(client: KafkaPython, name: str) -> None:
    """Not among the shared workflows, because confluent-kafka cannot delete offsets."""
    reading = groups.Reading(client, name)
    member = client.join(name, name, "range")
    reading.advance(member)
    first, second = (kafka.TopicPartition(name, partition) for partition in (0, 1))
    expect({first: errors.GroupSubscribedToTopicError}, client.admin.delete_group_offsets(name, [first]))
    member.close()
    eventually("empty", lambda: client.describe_group(name)[0])
    expect({first: errors.NoError}, client.admin.delete_group_offsets(name, [first]))
    expect({second: errors.NoError}, client.admin.alter_group_offsets(name, {second: kafka.OffsetAndMetadata(3)}))
    expect({1: 3, 2: reading.end, 3: reading.end}, client.committed(name))


if __name__ == "__main__":
    client = KafkaPython(sys.argv[1])
    workflows = {
        "eager": partial(groups.handover, client, assignor="range", eager=True),
        "cooperative": partial(groups.handover, client, assignor="cooperative-sticky"),
        "static": partial(groups.static_members, client),
        "offsets": partial(offsets, client),
        "records": partial(logs.records, client, null_header=False),
        "append-time": partial(logs.append_time, client),
        "large-record": partial(logs.large_record, client),
        "administration": partial(logs.administration, client),
        "retention": partial(logs.retention, client),
        "compaction-gzip": partial(logs.compaction, client, codec="gzip", keep_tombstones=True),
        "tombstones-expire": partial(logs.compaction, client, codec="none", keep_tombstones=False),
    }
    run("kafka-python", workflows)
