"""Runs on a Dask cluster. Results return to the driver, which alone writes them."""

from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from typing import Any

from jaxemu.campaign.folder import Output, Task
from jaxemu.campaign.task import Simulator, attempt


def run_on_dask(
    simulator: Simulator, tasks: Sequence[Task], scheduler: Any
) -> Generator[tuple[Task, Output | str], None, None]:
    """Yield each task with its outcome as it ends. Dask restarts the runs of a lost worker."""
    try:
        import distributed
    except ImportError:
        raise ValueError("A scheduler needs Dask: pip install 'jaxemu[dask]'.") from None

    with ExitStack() as stack:
        client = scheduler
        if not isinstance(client, distributed.Client):
            try:
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, TypeError) as error:
                raise ValueError(f"No Dask scheduler answers at {scheduler}: {error}") from None
        waiting = {client.submit(attempt, simulator, task, pure=False): task for task in tasks}
        stack.callback(lambda: client.cancel(list(waiting)) if client.status == "running" else None)
        for future in distributed.as_completed(list(waiting), loop=client.loop):
            task = waiting.pop(future)
            try:
                outcome = future.result()
            except CancelledError:
                raise ValueError("The Dask cluster has gone. Run again to resume.") from None
            except Exception as error:  # such as a run that kills every worker that tries it
                outcome = f"{type(error).__name__}: {error}"
            yield task, outcome
            # Were it kept, Dask would compute it again when its worker dies.
            future.release()
