"""The clients that drive a cluster. Each gives its figures by name."""

import json
import os
import re
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from confluent_kafka import Message, Producer

from clusters import JAVA, OUTSIDE, Cluster

Figures = dict[str, float]
MESSAGE_BYTES = 1024
OUTSIDE_RATE = 20_000


@dataclass
class Side:
    """A column of the table, and where one row's files go."""

    label: str
    cluster: Cluster
    topic_settings: dict[str, str]
    ringwake: Path
    out: Path
    seconds: float


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {done.stderr[-600:]}")
    return done.stdout


def bench_run(side: Side, options: str, label: str = "") -> dict[str, Any]:
    """The run as it was saved. It fails if an ISR shrank."""
    command = [str(side.ringwake), "bench", "run", "--calm", "--out", str(side.out), "--label", side.label + label]
    command += shlex.split(options)
    if "--bootstrap-server" not in command:
        command += ["--bootstrap-server", side.cluster.bootstrap]
    command += [f"--broker-pid={process.pid}" for process in side.cluster.processes.values()]
    if "--topic" not in command:
        command += [f"--topic-config={key}={value}" for key, value in side.topic_settings.items()]
    if not {"--duration", "--count", "--backlog"} & set(command):
        command += ["--warm-up", f"{side.seconds / 3}", "--duration", f"{side.seconds}"]
    page = re.findall(r"Saved (.*)\.html and", output_of(command))[0]
    run: dict[str, Any] = json.loads(Path(f"{page}.json").read_text())["runs"][0]
    return run


def bench(side: Side, options: str, label: str = "") -> Figures:
    run = bench_run(side, options, label)
    figures = {
        "MB/s": run["megabytes_per_second"],
        "cores": run["brokers"]["cpu_seconds"] / run["seconds"],
        "resident MB": run["brokers"]["resident_bytes"] / 1e6 / side.cluster.size,
        "generator cores": run["generator"]["cores"],
    }
    if stored := run["megabytes_per_second"] * 1e6 * run["seconds"] * side.cluster.size:
        figures["written per byte"] = run["brokers"]["disk_written_bytes"] / stored
    for name, latency in [("", run["acknowledgement"]), (" end to end", run["end_to_end"])]:
        if latency:
            figures |= {f"{figure}{name}": latency[f"{figure}_ms"] for figure in ["mean", "p50", "p99"]}
    if run["transactions_per_second"]:
        figures["commits/s"] = run["transactions_per_second"]
    if run["backlog"]:
        figures["backlog MB/s"] = run["backlog"]["megabytes_per_second"]
    return figures


def lines_of_payload(side: Side, count: int) -> Path:
    """Making each value at random would cost the clients more than sending it."""
    path = side.cluster.directory.parent / f"payload-{count}"
    if not path.exists():
        with path.open("w") as lines:
            lines.writelines(os.urandom(MESSAGE_BYTES // 2).hex() + "\n" for _ in range(count))
    return path


def java_command(side: Side, topic: str, warm_up: int, records: int, rate: int) -> list[str]:
    """Kafka's ProducerPerformance with default settings."""
    command = [*JAVA, "-XX:+UseParallelGC", "org.apache.kafka.tools.ProducerPerformance", "--topic", topic]
    command += ["--bootstrap-server", side.cluster.bootstrap, "--payload-file", str(lines_of_payload(side, 1000))]
    command += ["--num-records", str(warm_up + records), "--warmup-records", str(warm_up)]
    return [*command, "--throughput", str(rate)]


def java_figures(output: str) -> Figures:
    pattern = r"steady state.* ([\d.]+) records/sec.* ([\d.]+) ms avg.* (\d+) ms 50th.* (\d+) ms 99th"
    rate, mean, p50, p99 = map(float, re.findall(pattern, output)[0])
    return {"MB/s": rate * MESSAGE_BYTES / 1e6, "mean": mean, "p50": p50, "p99": p99}


def java(side: Side, records: int, rate: int = -1) -> Figures:
    """A third as many records warm its JVM first."""
    with side.cluster.calm_topic(side.topic_settings) as topic:
        return java_figures(output_of(java_command(side, topic, records // 3, records, rate)))


def kcat(side: Side, records: int) -> Figures:
    """librdkafka with default settings, from its start until it has every acknowledgement."""
    payload = lines_of_payload(side, 100_000)
    with side.cluster.calm_topic(side.topic_settings) as topic:
        began = time.monotonic()
        files = " ".join([shlex.quote(str(payload))] * (records // 100_000))
        output_of(["sh", "-c", f"cat {files} | kcat -P -b {side.cluster.bootstrap} -t {topic}"])
        return {"MB/s": records * MESSAGE_BYTES / 1e6 / (time.monotonic() - began)}


def librdkafka_at_rate(side: Side) -> Figures:
    """Its own timing, from `produce` to the acknowledgement."""
    latencies: list[float] = []

    def note(error: object, message: Message) -> None:
        if error:
            raise RuntimeError(f"a send failed: {error}")
        latencies.append(message.latency() or 0.0)

    with side.cluster.calm_topic(side.topic_settings) as topic:
        producer, value = Producer({"bootstrap.servers": side.cluster.bootstrap}), os.urandom(MESSAGE_BYTES)
        producer.list_topics(topic, timeout=30)
        began, total = time.monotonic(), int(OUTSIDE_RATE * side.seconds * 4 / 3)
        for number in range(total):
            if (early := began + number / OUTSIDE_RATE - time.monotonic()) > 0.0005:
                time.sleep(early)
                producer.poll(0)
            producer.produce(topic, value, on_delivery=note)
        producer.flush()
    measured = sorted(latencies[total // 4 :])
    return {"p50": measured[len(measured) // 2] * 1e3, "p99": measured[len(measured) * 99 // 100] * 1e3}


def franz_go(side: Side, row: str) -> Figures:
    _, figure, unit = output_of([f"{OUTSIDE}/bin/timings", "-commit-time=3s", side.cluster.bootstrap, row]).split()
    return {unit: float(figure)}
