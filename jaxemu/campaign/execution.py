"""Where the runs take place: in this process, on local workers, or on a Dask cluster.

Outcomes always return to the driver, which alone writes them. Each local worker is a fresh
interpreter with pipes of its own. So a crash in compiled code costs one run, no `__main__` guard
is needed, and JAX's threads are never forked.
"""

import math
import numbers
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, cast

import numpy as np

from jaxemu.campaign.command import Command
from jaxemu.campaign.folder import Outcome, Task
from jaxemu.campaign.processes import ProcessGroup, describe_exit, describe_timeout
from jaxemu.campaign.worker import INTERRUPTED, Keep, Simulator, attempt, pack
from jaxemu.core.atomic import orderly_termination

_GRACE_SECONDS = 2
_START = "import sys; sys.path[:] = sys.argv[1:]; import jaxemu.campaign.worker as w; w.main()"


@dataclass(frozen=True)
class Execution:
    """What runs, where, and for how long. Bad settings are refused before a folder is touched."""

    simulator: Simulator
    workers: int | None
    scheduler: Any
    timeout: float | None

    def __post_init__(self) -> None:
        workers = self.workers
        if not (workers is None or (isinstance(workers, int | np.integer) and workers >= 0)):
            raise ValueError(f"workers must be a whole number of 0 or more, not {workers!r}.")
        if workers is not None and self.scheduler is not None:
            raise ValueError("Give local workers or a scheduler, not both.")
        if isinstance(self.simulator, Command):
            if self.scheduler is None:
                self.simulator.require_program()
        elif not callable(self.simulator):
            raise ValueError(
                f"The simulator must be a function or a command, not {self.simulator!r:.60}."
            )
        if self.timeout is not None:
            if not (isinstance(self.timeout, numbers.Real) and 0 < float(self.timeout) < math.inf):
                raise ValueError(f"timeout must be a positive number of seconds: {self.timeout!r}.")
            if self.calls_function_here:
                raise ValueError(
                    "A function in this process cannot be stopped, so a timeout needs a worker."
                )

    @property
    def calls_function_here(self) -> bool:
        return self.workers == 0 and not isinstance(self.simulator, Command)

    def dispatch(self, tasks: list[Task], keep: Keep) -> None:
        """Do the runs, and pass each outcome to `keep` as its run ends."""
        timeout = None if self.timeout is None else float(self.timeout)
        if self.workers == 0 or not tasks:
            for task in tasks:
                keep(task, attempt(self.simulator, task, timeout))
        elif self.scheduler is not None:
            _run_on_dask(self.simulator, tasks, self.scheduler, timeout, keep)
        else:
            _run_locally(self.simulator, tasks, self.workers or _available_cores(), timeout, keep)


def _run_on_dask(
    simulator: Simulator, tasks: Sequence[Task], scheduler: Any, timeout: float | None, keep: Keep
) -> None:
    """Pass each outcome to `keep` as its run ends. Dask restarts the runs of a lost worker."""
    try:
        import distributed
    except ImportError:
        raise ValueError("A scheduler needs Dask: pip install 'jaxemu[dask]'.") from None

    packed = pack(simulator)  # as bytes, so that the scheduler need not import the user's code
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(client, distributed.Client):
            try:
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, TypeError) as error:
                raise ValueError(f"No Dask scheduler answers at {scheduler}: {error}") from None
        is_function = not isinstance(simulator, Command)
        apart = is_function and timeout is not None  # Dask cannot stop one of its own threads
        if is_function and not apart and max(client.nthreads().values(), default=1) > 1:
            warnings.warn(
                "These Dask workers run several simulations in one process. Unless the simulator "
                "is thread-safe, which CAMB is not, give each worker one thread.",
                stacklevel=3,
            )
        # Given to `map` as a keyword, a large simulator becomes a task that Dask cannot run.
        one_run = partial(_run_apart if apart else _run_packed, packed=packed, timeout=timeout)
        futures = client.map(one_run, tasks, key="jaxemu-run", pure=False)
        waiting = dict(zip(futures, tasks, strict=True))
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                _fetch(future, waiting, keep)
        finally:
            if client.status == "running":
                stack.callback(lambda: client.cancel(list(waiting)))
                for future in [future for future in waiting if future.status == "finished"]:
                    stack.callback(_fetch, future, waiting, keep)


def _run_packed(task: Task, packed: bytes, timeout: float | None) -> Outcome:
    return attempt(pickle.loads(packed), task, timeout)


def _fetch(future: Any, waiting: dict[Any, Task], keep: Keep) -> None:
    try:
        outcome = future.result()
    except CancelledError:
        raise ValueError("The Dask cluster has gone. Run again to resume.") from None
    except Exception as error:  # such as a run that kills every worker that tries it
        outcome = f"{type(error).__name__}: {error}"
    keep(waiting.pop(future), outcome)
    future.release()  # were it kept, Dask would compute it again when its worker dies


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _run_locally(
    simulator: Simulator, tasks: Sequence[Task], workers: int, timeout: float | None, keep: Keep
) -> None:
    """Do the runs on `workers` processes.

    Each outcome goes to `keep` as its run ends, in a thread that Ctrl-C does not interrupt.
    """
    packed = pack(simulator)
    count = min(workers, len(tasks))
    environment = {"OMP_NUM_THREADS": str(max(1, _available_cores() // count)), **os.environ}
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


def _run_apart(task: Task, packed: bytes, timeout: float | None) -> Outcome:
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
