"""Runs on local processes.

Each worker is a fresh interpreter with pipes of its own. So a crash in compiled code costs one
run, no `__main__` guard is needed, and JAX's threads are never forked.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import IO, cast

from jaxemu.campaign.command import Command
from jaxemu.campaign.folder import Outcome, Task
from jaxemu.campaign.processes import ProcessGroup, describe_exit, describe_timeout
from jaxemu.campaign.worker import INTERRUPTED, Keep, Simulator, pack
from jaxemu.core.atomic import orderly_termination

_GRACE_SECONDS = 2
_START = "import sys; sys.path[:] = sys.argv[1:]; import jaxemu.campaign.worker as w; w.main()"


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_locally(
    simulator: Simulator, tasks: Sequence[Task], workers: int, timeout: float | None, keep: Keep
) -> None:
    """Do the runs on `workers` processes.

    Each outcome goes to `keep` as its run ends, in a thread that Ctrl-C does not interrupt.
    """
    packed = pack(simulator)
    count = min(workers, len(tasks))
    environment = {"OMP_NUM_THREADS": str(max(1, available_cores() // count)), **os.environ}
    is_command = isinstance(simulator, Command)
    pool = [_Worker(packed, environment, timeout, is_command) for _ in range(count)]
    waiting = deque(tasks)
    idle = list(pool)
    busy: dict[Future[None], _Worker] = {}
    with orderly_termination(), ThreadPoolExecutor(count) as threads:
        try:
            while waiting or busy:
                while waiting and idle:
                    worker = idle.pop()
                    worker.ensure_started()
                    busy[threads.submit(worker.run, waiting.popleft(), keep)] = worker
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    idle.append(busy.pop(future))
                    future.result()
        finally:
            _stop(pool)


def run_apart(task: Task, packed: bytes, timeout: float | None) -> Outcome:
    """One run of a function, in a process of its own that can be stopped at the time limit."""
    outcomes: list[Outcome] = []
    worker = _Worker(packed, dict(os.environ), timeout, is_command=False)
    try:
        worker.ensure_started()
        worker.run(task, lambda _, outcome: outcomes.append(outcome))
    finally:
        _stop([worker])
    return outcomes[0] if outcomes else "The run was interrupted."


def _stop(workers: Sequence["_Worker"]) -> None:
    """Close the workers' pipes, give them a moment to end, and then kill them."""
    for worker in workers:
        worker.hang_up()
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        worker.end_by(deadline)


class _Worker:
    """One process, started again whenever it has died."""

    def __init__(
        self, packed: bytes, environment: dict[str, str], timeout: float | None, is_command: bool
    ) -> None:
        self._packed = packed
        self._environment = environment
        self._timeout = timeout
        self._is_command = is_command  # a command enforces its own time limit
        self._group: ProcessGroup | None = None

    def ensure_started(self) -> None:
        if self._group is None or self._group.program.poll() is not None:
            _stop([self])
            self._group = ProcessGroup(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
            )
            self._unsent = [(self._packed, self._timeout)]

    def run(self, task: Task, keep: Keep) -> None:
        """Do one run and keep its outcome. An interrupted run has not failed, and stays pending."""
        group = cast(ProcessGroup, self._group)
        requests = cast(IO[bytes], group.program.stdin)
        replies = cast(IO[bytes], group.program.stdout)
        messages = [*self._unsent, task]
        self._unsent = []
        expired = threading.Event()
        try:
            requests.write(b"".join(map(pickle.dumps, messages)))
            requests.flush()
            pickle.load(replies)  # wait until the run has started
            with self._time_limit(group, expired):
                outcome = pickle.load(replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            status = group.program.wait()
            if not expired.is_set() and (status == INTERRUPTED or requests.closed):
                return
            outcome = f"The worker process {describe_exit(status)}"
        keep(task, describe_timeout(self._timeout) if expired.is_set() else outcome)

    @contextmanager
    def _time_limit(self, group: ProcessGroup, expired: threading.Event) -> Iterator[None]:
        if self._timeout is None or self._is_command:
            yield
            return

        def expire() -> None:
            expired.set()
            group.terminate()

        timer = threading.Timer(min(self._timeout, threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def hang_up(self) -> None:
        if self._group is not None:
            with suppress(OSError):
                cast(IO[bytes], self._group.program.stdin).close()

    def end_by(self, deadline: float) -> None:
        if self._group is not None:
            with suppress(subprocess.TimeoutExpired):
                self._group.program.wait(max(0, deadline - time.monotonic()))
            self._group.kill()
            cast(IO[bytes], self._group.program.stdout).close()
