"""Run a simulator over a design."""

import os
import warnings
from contextlib import closing
from typing import Any

import numpy as np

from jaxemu.campaign.folder import Folder
from jaxemu.campaign.local import available_cores, run_locally
from jaxemu.campaign.results import Results, collect
from jaxemu.campaign.task import Simulator, Task, attempt
from jaxemu.progress import progress as progress_bar


def run(
    simulator: Simulator,
    space: Any,
    theta: Any,
    directory: str | os.PathLike[str],
    *,
    workers: int | None = None,
    retry: bool = True,
    progress: bool = True,
) -> Results:
    """Run every row of `theta` that `directory` does not hold yet."""
    folder = Folder(directory)
    theta = np.asarray(theta, dtype=float)
    folder.start(space.names, theta)
    done = folder.finished() | (set() if retry else set(folder.failures()))
    tasks = [
        Task(run, dict(zip(space.names, row.tolist(), strict=True)), folder.work(run))
        for run, row in enumerate(theta)
        if run not in done
    ]
    if tasks:
        if workers == 0:
            outcomes = ((task, attempt(simulator, task)) for task in tasks)
        else:
            outcomes = run_locally(simulator, tasks, workers or available_cores())
        with closing(outcomes), progress_bar("Running", len(tasks), progress) as advance:
            for task, outcome in outcomes:
                folder.record(task.run, outcome)
                advance(1)
    results = collect(directory)
    if results.failed:
        warnings.warn(str(results), stacklevel=2)
    return results
