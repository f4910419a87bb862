"""Runs on local processes.

Each worker is a fresh interpreter with pipes of its own. So a crash in compiled code costs one
run, no `__main__` guard is needed, and JAX's threads are never forked.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import IO, Any, cast

from jaxemu.campaign.command import describe_exit
from jaxemu.campaign.folder import Output, Task
from jaxemu.campaign.task import Simulator

_GRACE_SECONDS = 2
_START = "import sys; sys.path[:] = sys.argv[1:]; import jaxemu.campaign.worker as w; w.main()"


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_locally(
    simulator: Simulator, tasks: Sequence[Task], workers: int
) -> Generator[tuple[Task, Output | str], None, None]:
    """Yield each task with its outcome as it ends."""
    packed = _pack(simulator)
    count = min(workers, len(tasks))
    pool = [_Worker(packed, threads=max(1, available_cores() // count)) for _ in range(count)]
    waiting, idle = deque(tasks), list(pool)
    busy: dict[Future[Output | str], tuple[_Worker, Task]] = {}
    with ThreadPoolExecutor(count) as threads:
        try:
            while waiting or busy:
                while waiting and idle:
                    worker, task = idle.pop(), waiting.popleft()
                    worker.ensure_started()
                    busy[threads.submit(worker.attempt, task)] = worker, task
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    worker, task = busy.pop(future)
                    idle.append(worker)
                    yield task, future.result()
        finally:
            for worker in pool:
                worker.stop()


def _pack(simulator: Simulator) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(simulator)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise ValueError(
            f"The simulator cannot be sent to another process ({error}). "
            "Pass workers=0 to run it in this one."
        ) from error


class _Worker:
    """One process, started again whenever it has died."""

    def __init__(self, packed: bytes, threads: int) -> None:
        self._packed = packed
        self._environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        self._process: subprocess.Popen[bytes] | None = None

    def ensure_started(self) -> None:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
            )
            self._unsent: list[Any] = [self._packed]

    def attempt(self, task: Task) -> Output | str:
        process = cast("subprocess.Popen[bytes]", self._process)
        requests, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        messages, self._unsent = [*self._unsent, task], []
        try:
            requests.write(b"".join(map(pickle.dumps, messages)))
            requests.flush()
            return pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            return f"The worker process {describe_exit(process.wait())}"

    def stop(self) -> None:
        if self._process is None:
            return
        with suppress(OSError):
            cast(IO[bytes], self._process.stdin).close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self._process.kill()
        self._process.wait()
        cast(IO[bytes], self._process.stdout).close()
