"""The workloads, and the target for each figure as a ratio of Ringwake's to Kafka's."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from confluent_kafka import Producer

from clusters import QUIET_AND_QUICK, least_isr, wait_until
from drivers import OUTSIDE_RATE, Figures, Side, bench, franz_go, java, kcat, librdkafka_at_rate

PEAK = "--producers 8 --consumers 0"
BULK_MEGABYTES = 1000
# Only the files under the brokers' directory are dropped, so this needs no privilege.
EMPTY_CACHE = "sync; find {} -type f -size +1M -exec dd if={{}} iflag=nocache count=0 status=none ';'"
# Longer than Ringwake keeps an idle log's tail.
IDLE_SECONDS = 13


@dataclass
class Line:
    title: str
    figure: str
    target: float | None
    more_is_better: bool = False
    # A target for Ringwake's own figure, in place of a ratio.
    most: float | None = None


@dataclass
class Row:
    name: str
    measure: Callable[[Side], Figures]
    lines: list[Line]
    # Whether it is worth measuring a Kafka that flushes.
    also_flushing: bool = True


def throughput(name: str, title: str, options: str, target: float) -> Row:
    return Row(name, partial(bench, options=options), [Line(f"{title}, MB/s", "MB/s", target, True)])


def at_rate(name: str, client: str, measure: Callable[[Side], Figures]) -> Row:
    return Row(name, measure, [Line(f"{client} at {OUTSIDE_RATE:,}/s: p99, ms", "p99", 1 / 2)])


def timing(name: str, title: str, unit: str = "ms") -> Row:
    return Row(
        name, partial(franz_go, row=name), [Line(f"{title}, {unit}", unit, 1, unit != "ms")], also_flushing=False
    )


def transactions(name: str, title: str, producers: int) -> Row:
    options = f"--transaction-size 1 --producers {producers} --consumers 0 --linger 0 --warm-up 8s --duration 3s"
    return Row(name, partial(bench, options=options), [Line(f"{title}, commits/s", "commits/s", 2, True)], False)


def records(side: Side, usual: int) -> int:
    """Fewer for a Kafka that flushes, which would take minutes over as many."""
    return usual // 6 if side.topic_settings else usual


def backlog(side: Side) -> Figures:
    """The live producer is a process of its own, so that reading the backlog does not hold it up in the client."""
    begun, reading = side.cluster.directory / "backlog-begun", f"--backlog {BULK_MEGABYTES * 2}MB"
    begun.unlink(missing_ok=True)
    hook = f"{EMPTY_CACHE.format(side.cluster.directory)}; touch {begun}"
    with side.cluster.topic({}) as topic, ThreadPoolExecutor(1) as reader:
        live = f"--topic {topic} --rate 10k --warm-up 0.3s --duration 1s"
        bench(side, f"--topic {topic} --rate 10k --duration 1s", " warming")
        alone = bench(side, live, " alone")
        read = reader.submit(bench, side, f'{reading} --batch-size 256KiB --after-backlog "{hook}"')
        wait_until("the backlog is being read", lambda: begun.exists() or read.done())
        beside = bench(side, live, " beside")
        return read.result() | {"p99": beside["p99"], "p99 growth": beside["p99"] / alone["p99"]}


def rebuild(side: Side) -> Figures:
    """From when the emptied broker has made a directory for the topic until it is back in every ISR."""
    cluster, admin = side.cluster, side.cluster.admin()
    with cluster.topic({}) as topic:
        bench(side, f"--topic {topic} --count {BULK_MEGABYTES * 2}k --batch-size 256KiB {PEAK}")

        def is_copied() -> bool:
            """A broker that has only just started may still show the ISRs from before."""
            files = (cluster.directory / "3").rglob(f"{topic}-*/*.log")
            return sum(file.stat().st_size for file in files) >= BULK_MEGABYTES * 2 * 1.024e6

        cluster.stop(3)
        for directory in list((cluster.directory / "3").rglob(f"{topic}-*")):
            shutil.rmtree(directory)
        wait_until("the broker has left the ISRs", lambda: least_isr(admin, topic) == 2)
        cluster.launch(3)
        wait_until("it has begun to copy", lambda: any((cluster.directory / "3").rglob(f"{topic}-*")))
        began = time.monotonic()
        wait_until("the ISRs are whole", lambda: least_isr(admin, topic) == 3 and is_copied())
        return {"MB/s": BULK_MEGABYTES * 2 * 1.024 / (time.monotonic() - began)}


def start(side: Side) -> Figures:
    """A new cluster, from its launch until a new topic has acknowledged a write. Kafka is formatted beforehand."""
    directory, errors = side.cluster.directory.with_name("new"), []
    with replace(side.cluster, directory=directory, port=side.cluster.port + 20, processes={}) as cluster:
        began = time.monotonic()
        for node in cluster.nodes:
            cluster.launch(node)
        cluster.await_listening(1)
        producer = Producer({"bootstrap.servers": cluster.bootstrap, "linger.ms": 0, **QUIET_AND_QUICK})
        producer.produce("first", b"hello", on_delivery=lambda error, _: errors.append(error))
        producer.flush(120)
        taken = time.monotonic() - began
        if errors != [None]:
            raise RuntimeError(f"the first write failed: {errors}")
        del producer
        time.sleep(IDLE_SECONDS)
        return {"ms": taken * 1e3, "idle MB": cluster.resident_megabytes()}


ROWS = [
    *(
        throughput(
            f"peak-{acks}-{size}k",
            f"Peak, acks={acks}, {size} KiB batches",
            f"{PEAK} --acks {acks} --batch-size {size}KiB",
            target,
        )
        for size, target in [(16, 5), (256, 3)]
        for acks in ["0", "1", "all"]
    ),
    Row(
        "rate",
        # Kafka falls behind on a new topic, so it gets time to catch up. It cannot hold this rate if it flushes.
        partial(bench, options="--rate 50k --warm-up 6s --duration 5s"),
        [
            Line("50,000/s: acknowledged, MB/s of 51.2", "MB/s", None),
            Line("50,000/s: p99 until acknowledged, ms", "p99", 1 / 10),
            Line("50,000/s: p99 end to end, ms", "p99 end to end", 1 / 10),
            Line("50,000/s: all brokers' CPU, cores", "cores", 1 / 3),
            Line("50,000/s: a broker's resident memory, MB", "resident MB", 1 / 5),
        ],
        also_flushing=False,
    ),
    Row(
        "light",
        partial(bench, options="--rate 20k --warm-up 4s --duration 5s"),
        [
            Line("20,000/s: median until acknowledged, ms", "p50", None),
            Line("20,000/s: p99 until acknowledged, ms", "p99", None),
            Line("20,000/s: all brokers' CPU, cores", "cores", None),
        ],
        also_flushing=False,
    ),
    Row("java", lambda side: java(side, records(side, 900_000)), [Line("Java client, MB/s", "MB/s", 3, True)]),
    at_rate("java-rate", "Java client", lambda side: java(side, OUTSIDE_RATE * 6, OUTSIDE_RATE)),
    Row("librdkafka", lambda side: kcat(side, records(side, 1_200_000)), [Line("librdkafka, MB/s", "MB/s", 2, True)]),
    at_rate("librdkafka-rate", "librdkafka", librdkafka_at_rate),
    Row(
        "one",
        partial(bench, options="--outstanding 1 --linger 0 --consumers 0"),
        [Line("One message in flight: median, ms", "p50", 1 / 2)],
    ),
    Row(
        "tls",
        lambda side: bench(side, f"{PEAK} {side.cluster.over_tls()}"),
        [Line("Peak with clients over TLS, MB/s", "MB/s", 2, True)],
    ),
    throughput("small", "100-byte messages", f"{PEAK} --message-size 100", 2),
    throughput("unbatched", "Unbatched messages", f"{PEAK} --batch-size 0", 2),
    throughput("large", "1 MB messages", f"{PEAK} --message-size 1MB", 2),
    throughput("lz4", "lz4 batches, half compressible", f"{PEAK} --compression lz4 --compressible 0.5", 2),
    throughput("zstd", "zstd batches, half compressible", f"{PEAK} --compression zstd --compressible 0.5", 2),
    throughput("partition", "1 partition", f"{PEAK} --partitions 1", 2),
    throughput("connections", "1,000 producers", "--producers 1000 --consumers 0", 2),
    throughput("groups", "Three live consumer groups", "--producers 8 --groups 3", 2),
    # Kafka takes long to get over creating them.
    throughput("partitions", "1,000 partitions", f"{PEAK} --partitions 1000 --warm-up 12s --duration 3s", 4),
    Row(
        "backlog",
        backlog,
        [
            Line("A cold backlog of 2 GB, MB/s", "backlog MB/s", 1.5, True),
            Line("Meanwhile 10,000/s: p99, ms", "p99", None),
            Line("That p99 over its usual", "p99 growth", None, most=2),
        ],
        also_flushing=False,
    ),
    transactions("transaction", "Transactions of one message, by one producer", 1),
    transactions("transactions", "The same by 16 producers", 16),
    timing("first-record-classic", "A new group's first record, classic"),
    timing("first-record-consumer", "A new group's first record, consumer protocol"),
    timing("rebalance-classic", "A 100-member rebalance, classic"),
    timing("rebalance-consumer", "A 100-member rebalance, consumer protocol"),
    timing("commits-1", "Offset commits by one client", "commits/s"),
    timing("commits-64", "Offset commits by 64 clients", "commits/s"),
    timing("create-partitions", "Creating 1,000 partitions, until each takes a write"),
    timing("compact", "Compacting 1 GiB"),
    Row(
        "start",
        start,
        [
            Line("Start to first acknowledged write, ms", "ms", 1 / 10),
            Line("A broker's resident memory when idle, MB", "idle MB", 1 / 5, most=40),
        ],
        also_flushing=False,
    ),
    # Last, since it leaves one of Kafka's JVMs cold.
    Row("rebuild", rebuild, [Line("Rebuilding an empty replica of 2 GB, MB/s", "MB/s", 2, True)], also_flushing=False),
]
