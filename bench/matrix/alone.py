"""What is measured of Ringwake alone. Each starts a cluster of its own."""

import mmap
import os
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from clusters import OUTSIDE, PEER_PORT_OFFSET, cpu_seconds
from drivers import MESSAGE_BYTES, OUTSIDE_RATE, Figures, Side, bench, bench_run, java_command, java_figures, output_of
from rows import IDLE_SECONDS, PEAK

ROOT = Path(__file__).resolve().parents[2]
DETOUR = 6
SOAK_SECONDS = 600
CHUNK_BYTES = 256 << 10


@contextmanager
def own_cluster(side: Side, **changes: Any) -> Iterator[Side]:
    directory, port = side.cluster.directory.with_name("new"), side.cluster.port + 20
    with replace(side.cluster, directory=directory, port=port, processes={}, **changes) as cluster:
        yield replace(side, cluster=cluster.start())


def soak(side: Side) -> Figures:
    """At 70% of the peak, with segments of 128 MiB and 512 MiB kept of each partition."""
    with own_cluster(side, settings={"log.retention.check.interval.ms": "1000"}) as own:
        rate = int(bench(own, "--producers 8", " peak")["MB/s"] * 0.7 * 1e6 / 1024)
        own.topic_settings = {"segment.bytes": str(128 << 20), "retention.bytes": str(512 << 20)}
        run = bench_run(own, f"--producers 8 --rate {rate} --duration {SOAK_SECONDS}")
    seconds = run["timeline"][:SOAK_SECONDS]
    figures = {
        "offered MB/s": rate * 1024 / 1e6,
        "MB/s": run["megabytes_per_second"],
        "p99": run["acknowledgement"]["p99_ms"],
        "slowest second, MB/s": min(second["acknowledged"] / second["seconds"] for second in seconds) * 1024 / 1e6,
        "worst second's p99": max(second["p99_ms"] for second in seconds),
        "most resident MB": max(second["brokers"]["resident_bytes"] for second in seconds) / 3e6,
    }
    for name, minute in [("second minute", seconds[60:120]), ("last minute", seconds[-60:])]:
        figures[f"{name}: median of the seconds' p99"] = statistics.median(second["p99_ms"] for second in minute)
        figures[f"{name}: resident MB"] = max(second["brokers"]["resident_bytes"] for second in minute) / 3e6
    return figures


def shards(side: Side) -> Figures:
    figures = {}
    for count in ["1", "2"]:
        with own_cluster(side, size=1, settings={"num.shards": count}) as own:
            figures[f"MB/s with {count}"] = bench(own, PEAK, f" {count}")["MB/s"]
    return figures


def idle_partitions(side: Side) -> Figures:
    """10,000 partitions that have all been written to."""
    with own_cluster(side) as own, own.cluster.topic({}, partitions=10_000) as topic:
        bench(own, f"--topic {topic} --count 10k --batch-size 0 --consumers 0")
        time.sleep(IDLE_SECONDS * 3)
        before = own.cluster.cpu_seconds()
        time.sleep(10)
        return {
            "% of a core": (own.cluster.cpu_seconds() - before) * 10,
            "resident MB": own.cluster.resident_megabytes(),
        }


def slow_and_far(side: Side) -> Figures:
    """Every connection passes through a link. It costs CPU itself, so the peak is also taken with no delay in it."""
    target, port = ROOT / "target/slow-flush", side.cluster.port + 20
    build = ["cargo", "build", "--release", "--manifest-path", str(ROOT / "Cargo.toml"), "--target-dir", str(target)]
    output_of([*build, "-p", "ringwake", "-p", "ringwake-runtime", "--features", "ringwake-runtime/slow-flush"])
    ports = [f"{real + DETOUR}:{real}" for first in [port, port + PEER_PORT_OFFSET] for real in range(first, first + 3)]
    figures = {"direct MB/s": bench(side, "--producers 32 --consumers 0", " direct")["MB/s"]}
    for name, delay, binary in [("linked", "0ms", side.ringwake), ("slow and far", "1ms", target / "release/ringwake")]:
        with subprocess.Popen([f"{OUTSIDE}/bin/link", delay, *ports]) as link:
            try:
                with own_cluster(side, binary=binary, detour=DETOUR) as own:
                    figures[f"{name} MB/s"] = bench(own, "--producers 32 --consumers 0", f" {name}")["MB/s"]
            finally:
                link.kill()
    return figures


def java_cost(side: Side, rate: int, warm_up: int, records: int) -> Figures:
    """ProducerPerformance's figures, with its CPU between two of its progress lines once its JVM is warm."""
    with side.cluster.topic({}) as topic:
        command = [*java_command(side, topic, warm_up, records, rate), "--reporting-interval", "1000"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            output, sent, marks = "", 0, []
            for line in process.stdout or []:
                output += line
                if "max latency." in line:
                    sent += int(line.split()[0])
                    marks += [(sent, cpu_seconds(process.pid))] if warm_up <= sent < warm_up + records else []
    (first, before), (last, after) = marks[0], marks[-1]
    return java_figures(output) | {"generator µs": (after - before) / (last - first) * 1e6}


def generator(side: Side) -> Figures:
    """`ringwake bench run` beside ProducerPerformance, with its linger: on a steady load, and flat out."""
    figures: Figures = {}
    options = "--linger 5ms --consumers 0"
    for load, theirs, ours in [
        (
            "steady",
            java_cost(side, OUTSIDE_RATE, OUTSIDE_RATE * 15, OUTSIDE_RATE * 8),
            bench(side, f"{options} --rate {OUTSIDE_RATE} --duration 8", " steady"),
        ),
        ("flat out", java_cost(side, -1, 800_000, 600_000), bench(side, options, " flat out")),
    ]:
        ours["generator µs"] = ours["generator cores"] / ours["MB/s"] * MESSAGE_BYTES
        sides = [("ours", ours), ("Kafka's", theirs)]
        figures |= {f"{load}: {name}, {tool}": of[name] for name in theirs for tool, of in sides}
    return figures


def loopback_megabytes(seconds: float) -> float:
    """One stream, with a thread at each end."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        receiver, buffer, received = server.accept()[0], bytearray(CHUNK_BYTES), 0

        def send() -> None:
            chunk, deadline = bytes(CHUNK_BYTES), time.monotonic() + seconds
            while time.monotonic() < deadline:
                sender.sendall(chunk)
            sender.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        with receiver:
            while count := receiver.recv_into(buffer):
                received += count
    return received / 1e6 / seconds


def disk_megabytes(directory: Path) -> float:
    """Writers that do nothing but what a broker does at its best: flushed direct writes of 4 MiB from huge pages."""
    block, writers, writes = mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE), 6, 128
    block.madvise(mmap.MADV_HUGEPAGE)
    block.write(os.urandom(len(block)))

    def write(path: Path) -> None:
        file = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_DIRECT | os.O_DSYNC)
        os.posix_fallocate(file, 0, writes * len(block))
        for _ in range(writes):
            os.write(file, block)
        os.close(file)

    with tempfile.TemporaryDirectory(dir=directory) as temporary, ThreadPoolExecutor(writers) as pool:
        began = time.monotonic()
        list(pool.map(write, (Path(temporary, str(number)) for number in range(writers))))
        return writers * writes * len(block) / 1e6 / (time.monotonic() - began)


def limits(side: Side) -> Figures:
    """Each byte acknowledged crosses loopback three times and is written three times."""
    disk = disk_megabytes(side.cluster.directory)
    peak = bench(side, f"{PEAK} --batch-size 256KiB")
    figures = {"loopback MB/s": loopback_megabytes(2), "disk MB/s": disk, "peak MB/s": peak["MB/s"]}
    return figures | {"written per byte": peak["written per byte"]}


# With how often each is worth repeating at most.
ALONE: dict[str, tuple[Callable[[Side], Figures], int]] = {
    "limits": (limits, 3),
    "generator": (generator, 3),
    "shards": (shards, 3),
    "slow-and-far": (slow_and_far, 3),
    "idle-partitions": (idle_partitions, 1),
    "soak": (soak, 1),
}
