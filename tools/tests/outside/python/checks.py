"""Assertions, and the runner of a program's workflows."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

DEADLINE_S = 60


def expect(expected: object, found: object) -> None:
    if expected != found:
        raise AssertionError(f"expected {expected!r:.2000}, found {found!r:.2000}")


def eventually(expected: object, look: Callable[[], object]) -> None:
    """Looks until the answer is right. Errors are retried too: brokers learn of a change one by one."""
    deadline = time.monotonic() + DEADLINE_S
    while True:
        try:
            expect(expected, look())
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def run(program: str, workflows: Mapping[str, Callable[[str], None]]) -> None:
    """Runs the workflows named after the bootstrap address, or all. Each is given a new name for what it creates."""

    def passes(workflow: str) -> bool:
        try:
            workflows[workflow](f"{program}-{workflow}-{os.getpid()}")
            return True
        except Exception:
            print(f"{program} {workflow} failed: {traceback.format_exc()}", file=sys.stderr)
            return False

    # Workflows mostly wait, so they overlap well.
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(passes, sys.argv[2:] or workflows))
    print(f"{program}: {results.count(True)} passed, {results.count(False)} failed", flush=True)
    sys.stderr.flush()
    # A failed workflow leaves clients open, and their threads would hold up the exit.
    os._exit(0 if all(results) else 1)
