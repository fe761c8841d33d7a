"""What the workflows need of a client library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

Settings = Mapping[str, str]


@dataclass(frozen=True)
class Record:
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: tuple[tuple[str, bytes | None], ...] = ()
    partition: int = 0
    log_append_time: bool = False


class Member(Protocol):
    """A consumer in a group. It commits only when told to."""

    revoked: int
    """How many partitions have been taken from it."""

    def poll(self) -> list[tuple[int, int]]:
        """The partition and offset of each record that has arrived."""

    def owned(self) -> set[int]: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...


class Client(Protocol):
    """Settings have Kafka's names. A refusal is an exception."""

    def create_topic(self, topic: str, partitions: int, settings: Settings) -> None: ...
    def delete_topic(self, topic: str) -> None: ...
    def partition_count(self, topic: str) -> int: ...
    def grow_topic(self, topic: str, partitions: int) -> None: ...
    def alter_topic(self, topic: str, key: str, value: str | None) -> None: ...
    def delete_records(self, topic: str, before: int) -> int: ...

    def topic_settings(self, topic: str) -> Settings:
        """Those that were set on the topic itself."""

    def bounds(self, topic: str) -> tuple[int, int]:
        """The start and end offsets of partition 0."""

    def write(self, topic: str, records: Sequence[Record], codec: str = "none") -> None: ...

    def read(self, topic: str, rack: str = "") -> dict[int, Record]:
        """All of partition 0, by offset."""

    def join(self, group: str, subscription: str, assignor: str, instance: str | None = None) -> Member: ...
    def groups(self) -> set[str]: ...
    def committed(self, group: str) -> dict[int, int]: ...
    def delete_group(self, group: str) -> None: ...

    def describe_group(self, group: str) -> tuple[str, str, int]:
        """Its state in lower case, its assignor, and how many members it has."""

    def error_code(self, error: Exception) -> int:
        """The broker's code in one of the library's exceptions."""
