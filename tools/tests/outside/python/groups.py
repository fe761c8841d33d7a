"""Workflows of consumer groups."""

from checks import eventually, expect
from client import Client, Member, Record
from logs import create, now_ms, refusal

PARTITIONS = range(4)
ROUND_RECORDS = 25
NON_EMPTY_GROUP = 68


class Reading:
    """A topic, and everything that the members of its group have read from it."""

    def __init__(self, client: Client, topic: str) -> None:
        create(client, topic, len(PARTITIONS), {})
        self.client = client
        self.topic = topic
        self.end = 0
        self.seen: list[tuple[int, int]] = []

    def settle(self, *members: Member) -> None:
        """Waits until the members have equal shares of all the partitions."""

        def shares() -> tuple[list[int], set[int]]:
            self.poll(members)
            owned = [member.owned() for member in members]
            return [len(share) for share in owned], set().union(*owned)

        eventually(([len(PARTITIONS) // len(members)] * len(members), set(PARTITIONS)), shares)

    def advance(self, *members: Member) -> None:
        """Writes to every partition. The members must then have read each record once, and commit."""
        self.client.write(self.topic, [Record(None, b"value", now_ms(), (), p) for p in PARTITIONS] * ROUND_RECORDS)
        self.end += ROUND_RECORDS
        eventually([(p, offset) for p in PARTITIONS for offset in range(self.end)], lambda: self.poll(members))

        def commit() -> dict[int, int]:
            self.poll(members)
            for member in members:
                member.commit()
            return self.client.committed(self.topic)

        eventually(dict.fromkeys(PARTITIONS, self.end), commit)

    def poll(self, members: tuple[Member, ...]) -> list[tuple[int, int]]:
        for member in members:
            self.seen += member.poll()
        return sorted(self.seen)


def handover(client: Client, name: str, *, assignor: str, eager: bool = False, pattern: bool = False) -> None:
    """A second member takes half and leaves, and a third resumes where the first stopped."""
    reading = Reading(client, name)
    subscription = f"^{name[:-1]}[{name[-1]}]$" if pattern else name
    first = client.join(name, subscription, assignor)
    reading.settle(first)
    reading.advance(first)

    second = client.join(name, subscription, assignor)
    reading.settle(first, second)
    expect(4 if eager else 2, first.revoked)
    reading.advance(first, second)
    eventually(("stable", assignor.removeprefix("server-"), 2), lambda: client.describe_group(name))
    expect(True, name in client.groups())
    expect(NON_EMPTY_GROUP, refusal(client, lambda: client.delete_group(name)))

    second.close()
    reading.settle(first)
    reading.advance(first)
    first.close()
    third = client.join(name, subscription, assignor)
    reading.advance(third)
    third.close()

    eventually("empty", lambda: client.describe_group(name)[0])
    client.delete_group(name)
    expect(False, name in client.groups())
    expect({}, client.committed(name))


def static_members(client: Client, name: str) -> None:
    """Each member restarts in turn. The assignor is eager, so a rebalance would take partitions from the other."""
    reading = Reading(client, name)
    members = [client.join(name, name, "range", f"instance-{number}") for number in (0, 1)]
    reading.settle(*members)
    reading.advance(*members)
    for number in (0, 1):
        other = members[1 - number]
        before = members[number].owned(), other.revoked
        members[number].close()
        members[number] = client.join(name, name, "range", f"instance-{number}")
        reading.advance(*members)
        expect(before, (members[number].owned(), other.revoked))
    for member in members:
        member.close()
