"""Run benchmarks and print Markdown tables: python -m benchmarks [TOPIC ...] [--long]"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
from importlib.metadata import version

import jax

from benchmarks.harness import Row, Table, number

TOPICS = (
    "accuracy",
    "suites",
    "gaps",
    "engine",
    "power",
    "cosmology",
    "covariance",
    "design",
    "shear",
    "inference",
    "calls",
    "tasks",
    "device",
)
COLUMNS = ("", "jaxemu", "Peer", "Speed-up", "Target")


def cells(row):
    peer = ratio = ""
    if row.peer_value is not None:
        peer = f"{row.peer}: {number(row.peer_value)} {row.unit}".strip()
        is_time = row.unit.split("/")[0].split(" ")[0] in ("s", "ms", "µs")
        ratio = f"{number(row.peer_value / row.value)}x" if is_time else ""
    return row.name, f"{number(row.value)} {row.unit}".strip(), peer, ratio, row.target


def show(texts):
    print(f"| {' | '.join(texts)} |", flush=True)


def run_topic(topic, long):
    module = importlib.import_module(f"benchmarks.{topic}")
    if (run := getattr(module, "run_long" if long else "run", None)) is None:
        return
    print(f"\n### {topic}{', long' if long else ''}\n")
    for index, row in enumerate(run()):
        if index == 0:
            columns = row.columns if isinstance(row, Table) else COLUMNS
            show(columns)
            print("|---" * len(columns) + "|")
        if not isinstance(row, Table):
            show(cells(row) if isinstance(row, Row) else row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"by default all: {', '.join(TOPICS)}")
    parser.add_argument("--long", action="store_true", help="run the long studies instead")
    parser.add_argument("--cores", type=int, default=1, help="how many to use (default: 1)")
    options = parser.parse_args()
    if unknown := set(options.topics) - set(TOPICS):
        parser.error(f"unknown topic {unknown.pop()}")
    if len(options.topics) != 1:
        # A process for each, so that none finds another's compiled programs.
        flags = ["--cores", str(options.cores), *["--long"] * options.long]
        for topic in options.topics or TOPICS:
            subprocess.run([sys.executable, "-m", "benchmarks", topic, *flags], check=True)
        return
    if hasattr(os, "sched_setaffinity"):  # before JAX starts its threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # for the processes that a topic starts
    print(f"Python {platform.python_version()}, jax {version('jax')}", file=sys.stderr)
    run_topic(options.topics[0], options.long)


if __name__ == "__main__":
    main()
