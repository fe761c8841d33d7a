"""Brokers on loopback, Kafka's or Ringwake's, from the same properties."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from uuid import uuid4

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

OUTSIDE = Path(os.environ["OUTSIDE"])
JAVA = [os.environ.get("JAVA", "java"), "-cp", f"{OUTSIDE}/jars/*", "-Dlog4j2.level=WARN", "-XX:-UsePerfData"]
JVM_TUNING = ["-Xms1G", "-Xmx1G", "-XX:+UseParallelGC", "-XX:+AlwaysPreTouch"]
KAFKA_TUNING = {
    "num.network.threads": "1",
    "num.io.threads": "2",
    "socket.send.buffer.bytes": "-1",
    "socket.receive.buffer.bytes": "-1",
    "replica.socket.receive.buffer.bytes": "-1",
    "replica.fetch.max.bytes": "4194304",
    "log.segment.delete.delay.ms": "0",
    "log.initial.task.delay.ms": "0",
    "add.partitions.to.txn.retry.backoff.ms": "1",
}
# So that no row times a timer.
PROMPT = {"group.initial.rebalance.delay.ms": "0", "log.cleaner.backoff.ms": "500"}
PEER_PORT_OFFSET = 10_000
# Each broker also takes clients over TLS, this far above its plain port.
TLS_PORT_OFFSET = 3
PATIENCE_SECONDS = 180
QUIET_AND_QUICK: dict[str, str | int | float | bool] = {
    "log_level": 0,
    "reconnect.backoff.ms": 5,
    "reconnect.backoff.max.ms": 10,
    "retry.backoff.ms": 5,
    "retry.backoff.max.ms": 10,
}


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"this never came true: {what}")
        time.sleep(0.01)


def cpu_seconds(process: int) -> float:
    stat = Path(f"/proc/{process}/stat").read_text().split()
    return (int(stat[13]) + int(stat[14])) / os.sysconf("SC_CLK_TCK")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Cluster:
    """`binary` is None for Kafka. Clients and peers are sent to the ports `detour` above the real ones."""

    directory: Path
    port: int
    binary: Path | None
    size: int = 3
    settings: dict[str, str] = field(default_factory=dict)
    detour: int = 0
    processes: dict[int, subprocess.Popen[bytes]] = field(default_factory=dict)

    @property
    def nodes(self) -> range:
        return range(1, self.size + 1)

    @property
    def bootstrap(self) -> str:
        return ",".join(f"127.0.0.1:{self.port + self.detour + node - 1}" for node in self.nodes)

    def over_tls(self) -> str:
        """The options that make `ringwake bench` connect so."""
        client = self.directory / "client.properties"
        client.write_text(f"security.protocol=SSL\nssl.truststore.location={self.directory}/authority.pem\n")
        return f"--bootstrap-server 127.0.0.1:{self.port + TLS_PORT_OFFSET} --command-config {client}"

    def issue_certificate(self) -> None:
        commands = """
            openssl req -x509 -newkey rsa:2048 -noenc -keyout authority.key -out authority.pem -subj /CN=authority
            openssl req -x509 -newkey rsa:2048 -noenc -keyout broker.pem -subj /CN=broker -CA authority.pem \
                -CAkey authority.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false >chain
            cat chain >>broker.pem"""
        subprocess.run(["sh", "-ec", commands], cwd=self.directory, check=True, capture_output=True)

    def properties(self, node: int) -> dict[str, str]:
        def address(node: int, offset: int) -> str:
            return f"127.0.0.1:{self.port + node - 1 + offset}"

        # Ringwake's default is one broker to a machine.
        shards = {"num.shards": str(max(1, len(os.sched_getaffinity(0)) // self.size)), "shard.cores": "any"}
        secure = f"SSL://{address(node, TLS_PORT_OFFSET)}"
        return {
            "node.id": str(node),
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{address(node, 0)},CONTROLLER://{address(node, PEER_PORT_OFFSET)},{secure}",
            "advertised.listeners": f"PLAINTEXT://{address(node, self.detour)},{secure}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": f"{self.directory}/broker.pem",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(
                f"{voter}@{address(voter, PEER_PORT_OFFSET + self.detour)}" for voter in self.nodes
            ),
            "log.dirs": f"{self.directory}/{node}/data",
            "default.replication.factor": str(self.size),
            "offsets.topic.replication.factor": str(self.size),
            "min.insync.replicas": str(self.size // 2 + 1),
            **PROMPT,
            **(shards if self.binary else KAFKA_TUNING),
            **self.settings,
        }

    def file(self, node: int) -> Path:
        return self.directory / str(node) / "server.properties"

    def format(self) -> None:
        self.directory.mkdir(parents=True)
        self.issue_certificate()
        for node in self.nodes:
            if is_listening(self.port + node - 1):
                raise RuntimeError(f"port {self.port + node - 1} is in use; pass another --port")
            self.file(node).parent.mkdir(parents=True)
            self.file(node).write_text("".join(f"{key}={value}\n" for key, value in self.properties(node).items()))
            if not self.binary:
                tool = ["kafka.tools.StorageTool", "format", "--cluster-id", "cmluZ3dha2UtbWF0cml4IQ", "--config"]
                subprocess.run(
                    [*JAVA, "-XX:TieredStopAtLevel=1", *tool, self.file(node)], check=True, capture_output=True
                )

    def launch(self, node: int) -> None:
        command = [str(self.binary), "serve"] if self.binary else [*JAVA, *JVM_TUNING, "kafka.Kafka"]
        with (self.file(node).parent / "log").open("ab") as log:
            self.processes[node] = subprocess.Popen([*command, self.file(node)], stdout=log, stderr=log)

    def start(self) -> "Cluster":
        for node in self.nodes:
            self.launch(node)
        for node in self.nodes:
            self.await_listening(node)
        admin = self.admin()
        wait_until("every broker is listed", lambda: len(admin.list_topics(timeout=30).brokers) == self.size)
        return self

    def await_listening(self, node: int) -> None:
        process = self.processes[node]
        wait_until(f"broker {node} listens", lambda: is_listening(self.port + node - 1) or process.poll() is not None)
        if process.poll() is not None:
            raise RuntimeError(f"broker {node} ended:\n{(self.file(node).parent / 'log').read_text()[-2000:]}")

    def stop(self, node: int) -> None:
        self.processes[node].terminate()
        self.processes.pop(node).wait()

    def __enter__(self) -> "Cluster":
        self.format()
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()
        shutil.rmtree(self.directory)

    def admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self.bootstrap, **QUIET_AND_QUICK})

    def resident_megabytes(self) -> float:
        """Of the largest broker."""
        pages = (int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) for process in self.processes.values())
        return max(pages) * os.sysconf("SC_PAGE_SIZE") / 1e6

    def cpu_seconds(self) -> float:
        """Of the busiest broker."""
        return max(cpu_seconds(process.pid) for process in self.processes.values())

    @contextmanager
    def topic(self, settings: dict[str, str], partitions: int = 6) -> Iterator[str]:
        admin, name = self.admin(), f"matrix-{uuid4().hex}"
        admin.create_topics([NewTopic(name, partitions, self.size, config=settings)])[name].result()
        try:
            wait_until("the topic is ready", lambda: least_isr(admin, name) == self.size)
            yield name
        finally:
            admin.delete_topics([name])[name].result()

    @contextmanager
    def calm_topic(self, settings: dict[str, str]) -> Iterator[str]:
        """Fails if an ISR is seen to shrink, for clients that do not watch for it themselves."""
        with self.topic(settings) as name, ThreadPoolExecutor(1) as watcher:
            admin, done = self.admin(), Event()

            def has_shrunk() -> bool:
                return any(0 < least_isr(admin, name) < self.size for _ in iter(lambda: done.wait(0.25), True))

            verdict = watcher.submit(has_shrunk)
            try:
                yield name
            finally:
                done.set()
            if verdict.result():
                raise RuntimeError("an ISR shrank")


def least_isr(admin: AdminClient, topic: str) -> int:
    try:
        partitions = admin.list_topics(timeout=5).topics[topic].partitions
    except (KafkaException, KeyError):
        return 0
    return min((len(partition.isrs) for partition in partitions.values()), default=0)
