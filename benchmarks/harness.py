"""What every benchmark shares: a row of the table, and the clock."""

import subprocess
import sys
import time
from typing import NamedTuple

import jax


class Row(NamedTuple):
    """One figure. With a `peer`, `peer_value` was measured beside it, in the same unit."""

    name: str
    value: float
    unit: str
    peer: str = ""
    peer_value: float | None = None
    target: str = ""


def best_time(function, *arguments, budget=0.5):
    """Seconds for one call once compiled: the best mean over blocks of about 2 ms."""
    jax.block_until_ready(function(*arguments))
    best, calls, deadline = float("inf"), 1, time.perf_counter() + budget
    for block in range(10**6):
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(function(*arguments))
        end = time.perf_counter()
        best = min(best, (end - start) / calls)
        if block >= 2 and end > deadline:
            return best
        calls = max(1, int(2e-3 / best))


def time_once(function, *arguments, **options):
    """The result of one call and its seconds, with any compilation."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return result, time.perf_counter() - start


# A small parent: a child's peak memory starts from that of the process that forked it.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / 1e6 if sys.platform == "darwin" else peak / 1e3)
"""


def peak_memory(command):
    """The seconds that a command takes, and its peak memory in MB."""
    start = time.perf_counter()
    megabytes = float(subprocess.check_output([sys.executable, "-c", _MEASURE, *map(str, command)]))
    return time.perf_counter() - start, megabytes
