"""Runs on a Dask cluster. Results return to the driver, which alone writes them."""

import pickle
import warnings
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import partial
from typing import Any

from jaxemu.campaign.command import Command
from jaxemu.campaign.folder import Outcome, Task
from jaxemu.campaign.local import run_apart
from jaxemu.campaign.worker import Keep, Simulator, attempt, pack


def run_on_dask(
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
        one_run = partial(run_apart if apart else _attempt_packed, packed=packed, timeout=timeout)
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


def _attempt_packed(task: Task, packed: bytes, timeout: float | None) -> Outcome:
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
