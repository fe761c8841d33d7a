"""Apache Kafka's command-line tools: with_kafka_tools.py BOOTSTRAP [WORKFLOW...]

CLASSPATH must hold their jars, as paths.sh arranges.
"""

import json
import os
import re
import subprocess
import sys

import confluent_kafka as rd

from checks import DEADLINE_S, eventually, expect, run

# What each of Kafka's bin/kafka-NAME.sh runs.
CLASSES = {
    "configs": "ConfigCommand",
    "console-consumer": "consumer.ConsoleConsumer",
    "console-producer": "ConsoleProducer",
    "consumer-groups": "consumer.group.ConsumerGroupCommand",
    "delete-records": "DeleteRecordsCommand",
    "get-offsets": "GetOffsetShell",
    "leader-election": "LeaderElectionCommand",
    "log-dirs": "LogDirsCommand",
    "metadata-quorum": "MetadataQuorumCommand",
    "reassign-partitions": "reassign.ReassignPartitionsCommand",
    "topics": "TopicCommand",
    "transactions": "TransactionsCommand",
}


def tool(command_line: str, stdin: str = "") -> list[str]:
    """The lines that a tool prints, with white space made single."""
    name, *arguments = command_line.split()
    java = ["java", *os.environ.get("JAVA_FLAGS", "").split(), f"org.apache.kafka.tools.{CLASSES[name]}"]
    command = [*java, "--bootstrap-server", sys.argv[1], *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=DEADLINE_S)
    if done.returncode:
        raise AssertionError(f"kafka-{command_line} failed:\n{done.stdout}{done.stderr}")
    return [" ".join(line.split()) for line in done.stdout.splitlines() if line.strip()]


def columns(lines: list[str], *names: str) -> list[tuple[str, ...]]:
    """Some columns of the table in a tool's output, with the rows sorted."""
    rows = [line.split() for line in lines]
    top = next(number for number, row in enumerate(rows) if names[0] in row)
    return sorted(tuple(row[rows[top].index(name)] for name in names) for row in rows[top + 1 :])


def settings(entity: str) -> list[str]:
    return [line.split()[0] for line in tool(f"configs --describe {entity}")[1:]]


def topics(name: str) -> None:
    create = f"topics --create --topic {name} --replica-assignment 1:2:3,2:3:1 --config retention.ms=86400000"
    expect([f"Created topic {name}."], tool(create))
    expect([], tool(f"topics --alter --topic {name} --partitions 3 --replica-assignment 1:2:3,2:3:1,3:1:2"))

    def described() -> list[tuple[str, ...]]:
        summary, *partitions = tool(f"topics --describe --topic {name}")
        pattern = r"Partition: (\d) Leader: (\d) Replicas: (\S+) Isr: (\S+)"
        rows = re.findall(pattern, "\n".join(partitions))
        return [
            *re.findall(r"PartitionCount: (\d) ReplicationFactor: (\d) Configs: .*retention\.ms=(\d+)", summary),
            *((*row, ",".join(sorted(isr.split(",")))) for *row, isr in rows),
        ]

    partitions = [("0", "1", "1,2,3", "1,2,3"), ("1", "2", "2,3,1", "1,2,3"), ("2", "3", "3,1,2", "1,2,3")]
    eventually([("3", "3", "86400000"), *partitions], described)
    election = tool(f"leader-election --election-type preferred --topic {name} --partition 1")
    expect([f"Valid replica already elected for partitions {name}-1"], election)
    expect(True, name in tool("topics --list"))
    expect([], tool(f"topics --delete --topic {name}"))
    eventually(False, lambda: name in tool("topics --list"))


def configs(name: str) -> None:
    tool(f"topics --create --topic {name} --config retention.ms=86400000")
    topic = f"--entity-type topics --entity-name {name}"
    change = "--add-config cleanup.policy=[compact,delete] --delete-config retention.ms"
    eventually([f"Completed updating config for topic {name}."], lambda: tool(f"configs --alter {topic} {change}"))
    eventually(["cleanup.policy=compact,delete"], lambda: [s for s in settings(topic) if "min.insync" not in s])

    broker = "--entity-type brokers --entity-name 2"
    everyone = "--entity-type brokers --entity-default"
    done = tool(f"configs --alter {broker} --add-config log.cleaner.backoff.ms=150")
    expect(["Completed updating config for broker 2."], done)
    eventually(True, lambda: "log.cleaner.backoff.ms=150" in settings(broker))
    done = tool(f"configs --alter {everyone} --add-config message.max.bytes=2000000")
    expect(["Completed updating default config for brokers in the cluster."], done)
    eventually(True, lambda: "max.message.bytes=2000000" in settings(f"{topic} --all"))
    tool(f"configs --alter {broker} --delete-config log.cleaner.backoff.ms")
    tool(f"configs --alter {everyone} --delete-config message.max.bytes")
    restored = {"log.cleaner.backoff.ms=200", "message.max.bytes=1048588", "broker.rack=rack-2"}
    eventually(restored, lambda: restored.intersection(settings(f"{broker} --all")))


def records(name: str) -> None:
    lines = [f"key{number}\tvalue{number}" for number in range(10)]
    tool(f"console-producer --topic {name} --reader-property parse.key=true", "\n".join(lines))
    request = json.dumps({"version": 1, "partitions": [{"topic": name, "partition": 0, "offset": 4}]})
    expect(f"partition: {name}-0 low_watermark: 4", tool("delete-records --offset-json-file /dev/stdin", request)[-1])
    expect([f"{name}:0:4"], tool(f"get-offsets --topic {name} --time earliest"))
    expect([f"{name}:0:10"], tool(f"get-offsets --topic {name}"))
    consume = f"console-consumer --topic {name} --from-beginning --max-messages 6 --formatter-property print.key=true"
    expect(
        [line.replace("\t", " ") for line in lines[4:]], tool(f"{consume} --command-property group.protocol=consumer")
    )

    def replicas() -> list[tuple[int, str, bool, int]]:
        brokers = json.loads(tool(f"log-dirs --describe --topic-list {name}")[-1])["brokers"]
        held = ((b["broker"], p) for b in brokers for directory in b["logDirs"] for p in directory["partitions"])
        return sorted((broker, p["partition"], p["size"] > 0, p["offsetLag"]) for broker, p in held)

    eventually([(broker, f"{name}-0", True, 0) for broker in (1, 2, 3)], replicas)


def groups(name: str) -> None:
    tool(f"console-producer --topic {name}", "\n".join(map(str, range(10))))
    consume = f"console-consumer --topic {name} --group {name} --from-beginning --max-messages"
    group = f"consumer-groups --group {name}"
    expect(["0", "1", "2", "3"], tool(f"{consume} 4"))
    expect(
        True,
        (name, "Classic", "Empty") in columns(tool("consumer-groups --list --state --type"), "GROUP", "TYPE", "STATE"),
    )
    lag = columns(tool(f"{group} --describe"), "TOPIC", "PARTITION", "CURRENT-OFFSET", "LOG-END-OFFSET", "LAG")
    expect([(name, "0", "4", "10", "6")], lag)
    reset = tool(f"{group} --reset-offsets --topic {name} --shift-by 3 --execute")
    expect([(name, "0", "7")], columns(reset, "TOPIC", "PARTITION", "NEW-OFFSET"))
    expect(["7", "8"], tool(f"{consume} 2"))
    deleted = tool(f"{group} --delete-offsets --topic {name}")
    expect([(name, "0", "Successful")], columns(deleted, "TOPIC", "PARTITION", "STATUS"))
    expect(["0"], tool(f"{consume} 1"))
    expect([f"Deletion of requested consumer groups ('{name}') was successful."], tool(f"{group} --delete"))
    expect(False, name in tool("consumer-groups --list"))


def reassignment(name: str) -> None:
    tool(f"topics --create --topic {name} --replica-assignment 1:2")
    # Far more than either broker sends before its throttle takes hold.
    tool(f"console-producer --topic {name}", "\n".join(["x" * 100_000] * 300))
    plan = json.dumps({"version": 1, "partitions": [{"topic": name, "partition": 0, "replicas": [1, 3]}]})

    def reassign(action: str) -> list[str]:
        return tool(f"reassign-partitions --reassignment-json-file /dev/stdin {action}", plan)

    def moves() -> list[str]:
        return [line for line in tool("reassign-partitions --list") if line.startswith(name)]

    def throttles() -> list[str]:
        return sorted(s for s in settings("--entity-type brokers --entity-name 3") if "throttled.rate" in s)

    started = f"Successfully started partition reassignment for {name}-0"
    expect(started, reassign("--execute --throttle 1000")[-1])
    eventually([f"{name}-0: replicas: 1,3,2. adding: 3. removing: 2."], moves)
    eventually([f"{side}.replication.throttled.rate=1000" for side in ("follower", "leader")], throttles)
    expect(True, f"Reassignment of partition {name}-0 is still in progress." in reassign("--verify"))
    expect(True, f"Successfully cancelled partition reassignment for: {name}-0" in reassign("--cancel"))
    eventually([], moves)
    eventually([], throttles)
    expect(True, "replica set is 1,2 rather than 1,3" in " ".join(reassign("--verify")))

    expect(started, reassign("--execute --throttle 100000000")[-1])
    eventually(True, lambda: f"Reassignment of partition {name}-0 is completed." in reassign("--verify"))
    eventually([], throttles)


def transactions(name: str) -> None:
    tool(f"topics --create --topic {name}")
    # No tool leaves a transaction open.
    settings = {"transactional.id": name, "transaction.timeout.ms": 600_000, "log_level": 3}
    producer = rd.Producer({"bootstrap.servers": sys.argv[1], **settings})
    producer.init_transactions(DEADLINE_S)
    producer.begin_transaction()
    producer.produce(name, b"open")
    expect(0, producer.flush(DEADLINE_S))

    def described(*names: str) -> list[tuple[str, ...]]:
        return columns(tool(f"transactions describe --transactional-id {name}"), *names)

    def producers() -> list[tuple[str, ...]]:
        lines = tool(f"transactions describe-producers --topic {name} --partition 0")
        return columns(lines, "ProducerId", "LastSequence", "CurrentTransactionStartOffset")

    listed = columns(tool("transactions list"), "TransactionalId", "ProducerId", "TransactionState")
    ((producer_id, state),) = (row[1:] for row in listed if row[0] == name)
    expect("Ongoing", state)
    expect([(producer_id, "600000", f"{name}-0")], described("ProducerId", "TransactionTimeoutMs", "TopicPartitions"))
    expect([(producer_id, "0", "0")], producers())
    # With no time allowed it is a suspect, which only its coordinator's answer clears.
    expect([], columns(tool(f"transactions find-hanging --topic {name} --max-transaction-timeout 0"), "Topic"))
    producer.commit_transaction(DEADLINE_S)
    eventually([("CompleteCommit",)], lambda: described("TransactionState"))
    expect([(producer_id, "0", "None")], producers())


def quorum(_: str) -> None:
    status = dict(line.split(": ", 1) for line in tool("metadata-quorum describe --status"))
    expect([1, 2, 3], sorted(voter["id"] for voter in json.loads(status["CurrentVoters"])))
    expect(True, int(status["HighWatermark"]) > 0)
    roles = [(node, "Leader" if node == status["LeaderId"] else "Follower") for node in "123"]
    expect(roles, columns(tool("metadata-quorum describe --replication"), "NodeId", "Status"))


if __name__ == "__main__":
    workflows = (reassignment, groups, configs, topics, records, transactions, quorum)
    run("kafka-tools", {workflow.__name__: workflow for workflow in workflows})
