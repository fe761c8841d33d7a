"""Measures Ringwake beside Apache Kafka on this machine, alternating, and writes a table and a page for each row.

Set JAVA to run Kafka on another JVM than the one on the path.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from confluent_kafka import KafkaException

import table
from alone import ALONE, ROOT
from clusters import Cluster, wait_until
from drivers import Figures, Side, bench, output_of
from rows import PEAK, ROWS

# A run is void if an ISR shrank. That many are tried for each that is wanted.
TRIES = 2
QUIET_SECONDS = 1
SLOW_FLUSH_SECONDS = 0.015
DOOMED = ["*/*/data/partitions/*.deleted", "*/*/data/*-delete"]
# Small batches first, which take the most paths through the JVM.
WARMING = [
    "--producers 8 --batch-size 2KiB",
    "--rate 20k --groups 2",
    "--transaction-size 1 --producers 16 --linger 0",
    PEAK,
    f"{PEAK} --compression lz4 --batch-size 4KiB",
]


def parse_options() -> argparse.Namespace:
    names = [row.name for row in ROWS] + list(ALONE)
    parser = argparse.ArgumentParser("bench/matrix/run", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"all, unless some of: {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("ringwake-results/matrix"), help="rows measured earlier stay")
    parser.add_argument("--dir", type=Path, default=ROOT / "target", help="where the brokers keep their data")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="how long a run is measured, after a third as long")
    parser.add_argument("--warm-minutes", type=float, default=3, help="how long Kafka is warmed")
    parser.add_argument("--port", type=int, default=19_100, help="the first of 40; peers use those 10000 above")
    parser.add_argument("--ringwake", type=Path, help="a binary, in place of a release build of this checkout")
    parser.add_argument("--without-kafka", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"there is no row {', '.join(sorted(unknown))}; there are: {', '.join(names)}")
    options.rows = options.rows or names
    return options


def await_quiet_disk(directory: Path) -> None:
    """Kafka leaves its writes to the kernel, and deleted files are discarded late. Neither may fall in the next run."""
    wait_until("deleted topics are gone", lambda: not any(any(directory.parent.glob(path)) for path in DOOMED))
    os.sync()
    began = quiet_since = time.monotonic()
    with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
        while (now := time.monotonic()) < min(quiet_since + QUIET_SECONDS, began + 30 * QUIET_SECONDS):
            probe.write(b"x")
            os.fsync(probe.fileno())
            if time.monotonic() > now + SLOW_FLUSH_SECONDS:
                quiet_since = time.monotonic()
            time.sleep(0.02)


def measure(name: str, how: Callable[[Side], Figures], sides: list[Side], repeats: int, out: Path) -> bool:
    """Returns whether every run gave figures."""
    results: table.Results = {side.label: [] for side in sides}
    shutil.rmtree(out / name, ignore_errors=True)
    for side in sides * repeats:
        for _ in range(TRIES):
            await_quiet_disk(side.cluster.directory)
            try:
                results[side.label].append(how(replace(side, out=out / name)))
            except (RuntimeError, KafkaException) as error:
                print(f"{name}, {side.label}: void: {error}", file=sys.stderr)
                continue
            shown = (f"{figure} {table.rounded(value)}" for figure, value in results[side.label][-1].items())
            print(f"{name}, {side.label}: {', '.join(shown)}", file=sys.stderr)
            break
    table.save(out, name, results)
    (out / "table.md").write_text(table.markdown(out))
    if any((out / name).glob("*.json")):
        output_of([str(sides[0].ringwake), "bench", "report", str(out / name), "--out", str(out / f"{name}.html")])
    return all(len(runs) == repeats for runs in results.values())


def warm(side: Side, minutes: float) -> None:
    print(f"Warming Kafka for {minutes} minutes", file=sys.stderr)
    deadline = time.monotonic() + minutes * 60
    while time.monotonic() < deadline:
        for options in [*WARMING, f"{PEAK} {side.cluster.over_tls()}"]:
            # A cold JVM may fall behind or lose a leader.
            with suppress(RuntimeError):
                bench(side, f"{options} --warm-up 0 --duration 10s")


def main() -> int:
    options, outcomes = parse_options(), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.ringwake:
        output_of(["cargo", "build", "--release", "-p", "ringwake", "--manifest-path", str(ROOT / "Cargo.toml")])
    with tempfile.TemporaryDirectory(prefix="matrix-", dir=options.dir.resolve()) as temporary:
        # A copy, so that a build meanwhile changes nothing.
        work = Path(temporary)
        binary = Path(shutil.copy(options.ringwake or ROOT / "target/release/ringwake", work / "binary"))
        with Cluster(work / "ringwake", options.port, binary) as ours, ExitStack() as kafka:
            sides = [Side(table.RINGWAKE, ours.start(), {}, binary, work / "warming", options.seconds)]
            rows = [row for row in ROWS if row.name in options.rows]
            if rows and not options.without_kafka:
                theirs = kafka.enter_context(Cluster(work / "kafka", options.port + 10, None)).start()
                sides.insert(0, replace(sides[0], label=table.KAFKA, cluster=theirs))
                sides.append(replace(sides[0], label=table.FLUSHING, topic_settings={"flush.messages": "1"}))
                warm(sides[0], options.warm_minutes)
            for row in rows:
                chosen = [side for side in sides if row.also_flushing or side.label != table.FLUSHING]
                outcomes.append(measure(row.name, row.measure, chosen, options.repeats, options.out))
            kafka.close()
            alone = [side for side in sides if side.label == table.RINGWAKE]
            for name, (how, repeats) in ALONE.items():
                if name in options.rows:
                    outcomes.append(measure(name, how, alone, min(repeats, options.repeats), options.out))
    print(table.markdown(options.out))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
