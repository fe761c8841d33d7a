"""Workflows on topics and their records."""

import random
import time
from collections.abc import Callable
from dataclasses import replace

from checks import eventually, expect
from client import Client, Record, Settings

HOUR_MS = 3_600_000
MESSAGE_TOO_LARGE = 10
INVALID_PARTITIONS = 37
INVALID_CONFIG = 40


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def create(client: Client, topic: str, partitions: int, settings: Settings) -> None:
    client.create_topic(topic, partitions, settings)
    eventually((0, 0), lambda: client.bounds(topic))


def refusal(client: Client, action: Callable[[], object]) -> int:
    """The error code that an action meets, or 0."""
    try:
        action()
    except Exception as error:
        return client.error_code(error)
    return 0


def numbered(count: int, timestamp: int) -> list[Record]:
    return [Record(b"key", b"%d" % number, timestamp) for number in range(count)]


def records(client: Client, topic: str, *, null_header: bool) -> None:
    create(client, topic, 1, {})
    now = now_ms()
    sent = [
        Record(b"key", b"value", now, (("twice", b"1"), ("twice", b"\0\xff"), ("empty", b""))),
        Record(None, b"no key", now - 5000),
        Record(b"no value", None, now + 1),
        Record(b"", b"", now),
    ]
    if null_header:
        sent.append(Record(None, None, now, (("null", None),)))
    client.write(topic, sent)
    for rack in ("", "rack-1", "rack-2", "rack-3"):
        expect(dict(enumerate(sent)), client.read(topic, rack))


def append_time(client: Client, topic: str) -> None:
    create(client, topic, 1, {"message.timestamp.type": "LogAppendTime"})
    sent = Record(b"key", b"value " * 100, 1000)
    before = now_ms()
    client.write(topic, [sent], "gzip")
    after = now_ms()
    found = client.read(topic)
    expect({0: replace(sent, timestamp=found[0].timestamp, log_append_time=True)}, found)
    expect(True, before <= found[0].timestamp <= after)


def large_record(client: Client, topic: str) -> None:
    sent = Record(b"large", random.Random(1).randbytes(5_000_000), now_ms())
    create(client, f"{topic}-default", 1, {})
    expect(MESSAGE_TOO_LARGE, refusal(client, lambda: client.write(f"{topic}-default", [sent])))
    create(client, topic, 1, {"max.message.bytes": "6000000"})
    client.write(topic, [sent])
    expect({0: sent}, client.read(topic))


def administration(client: Client, topic: str) -> None:
    create(client, topic, 2, {"retention.ms": "86400000"})
    eventually({"retention.ms": "86400000"}, lambda: client.topic_settings(topic))
    client.alter_topic(topic, "max.message.bytes", "2000000")
    eventually({"retention.ms": "86400000", "max.message.bytes": "2000000"}, lambda: client.topic_settings(topic))
    client.alter_topic(topic, "retention.ms", None)
    eventually({"max.message.bytes": "2000000"}, lambda: client.topic_settings(topic))
    expect(INVALID_CONFIG, refusal(client, lambda: client.alter_topic(topic, "retention.ms", "soon")))

    client.grow_topic(topic, 5)
    eventually(5, lambda: client.partition_count(topic))
    expect(INVALID_PARTITIONS, refusal(client, lambda: client.grow_topic(topic, 3)))

    sent = numbered(10, now_ms())
    client.write(topic, sent)
    expect(7, client.delete_records(topic, 7))
    expect((7, 10), client.bounds(topic))
    expect(dict(enumerate(sent[7:], 7)), client.read(topic))
    client.delete_topic(topic)
    eventually(0, lambda: client.partition_count(topic))


def retention(client: Client, topic: str) -> None:
    create(client, topic, 1, {"retention.ms": str(HOUR_MS)})
    client.write(topic, numbered(10, now_ms() - 2 * HOUR_MS))
    eventually((10, 10), lambda: client.bounds(topic))
    fresh = numbered(5, now_ms())
    client.write(topic, fresh)
    expect(dict(enumerate(fresh, 10)), client.read(topic))


def compaction(client: Client, topic: str, *, codec: str, keep_tombstones: bool) -> None:
    settings = {
        "cleanup.policy": "compact",
        "segment.ms": "100",
        "min.cleanable.dirty.ratio": "0",
        "delete.retention.ms": str(HOUR_MS if keep_tombstones else 0),
    }
    create(client, topic, 1, settings)
    now = now_ms()
    sent = [Record(b"%d" % (n % 10), b"value %d " % n * 20, now, (("n", b"%d" % n),)) for n in range(30)]
    sent += [Record(b"%d" % key, None, now) for key in range(5)]
    client.write(topic, sent, codec)

    def survivors() -> dict[int, Record]:
        # The newest segment is never compacted, and only a write closes it.
        client.write(topic, [Record(b"filler", b"", now_ms())])
        return {offset: record for offset, record in client.read(topic).items() if record.key != b"filler"}

    eventually({offset: sent[offset] for offset in range(25, 35 if keep_tombstones else 30)}, survivors)
