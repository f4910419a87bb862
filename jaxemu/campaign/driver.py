"""Run a simulator over a design, or export the design as a job array."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.campaign.command import Command, forget_attempts
from jaxemu.campaign.execution import Execution
from jaxemu.campaign.fingerprint import VALUE, function_fingerprint
from jaxemu.campaign.folder import Folder, Outcome, Task, sole_driver
from jaxemu.campaign.jobs import outdate, take_in_ended_jobs, write_scripts
from jaxemu.campaign.results import Results, collect
from jaxemu.campaign.worker import Simulator
from jaxemu.core.progress import progress as progress_bar

if TYPE_CHECKING:  # workers import this package, and should not wait for JAX
    from jaxemu.core.space import Parameters, Space


def run(
    simulator: Simulator | str,
    space: "Space",
    theta: "Parameters",
    directory: str | os.PathLike[str],
    *,
    workers: int | None = None,
    scheduler: Any = None,
    timeout: float | None = None,
    retry: bool = True,
    accept_change: bool = False,
    progress: bool = True,
) -> Results:
    """Run each row of `theta` that `directory` does not hold yet, and return all that it holds.

    Call it again to resume, or with more rows appended to extend the campaign. A run that fails
    is recorded with its error, and the others go on. NaN and masked values are missing, and are
    kept as NaN. A run with no value at all, or with an infinite one, has failed.

    Args:
        simulator: A function from a dict of parameters to an array or a dict of arrays, or a
            command such as `"./sim --mass {mass} --out {output}"`. Besides the parameters, a
            command may use `{run}` (the row, from 0), `{params}` (a JSON file), `{work}` (the
            run's folder) and `{output}` (the table to write; without it, what is printed is read).
        workers: Local processes; by default one for each core. With 0, runs use this process.
        scheduler: A Dask client, cluster or scheduler address, to run there instead.
        timeout: The seconds that one run may take. After that it is stopped, and has failed.
        retry: Whether to try again the runs that failed before.
        accept_change: Keep the finished runs although the simulator has changed, as after a fix
            that does not alter their results. Otherwise a changed simulator is refused.
    """
    runner = Command(simulator, space.names) if isinstance(simulator, str) else simulator
    execution = Execution(runner, workers, scheduler, timeout)
    with open_campaign(runner, space, theta, directory, retry, accept_change) as campaign:
        campaign.run(execution, progress)
    return collect(directory)


class JobArray(NamedTuple):
    """The script that does one run, and the runs that remain."""

    script: Path
    runs: tuple[int, ...]

    @property
    def indices(self) -> str:
        """The runs as SLURM's `--array` takes them, such as "0-4,7"."""
        spans = np.split(self.runs, np.flatnonzero(np.diff(self.runs) > 1) + 1)
        return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else f"{s[0]}" for s in spans if len(s))


def export(
    command: Command | str,
    space: "Space",
    theta: "Parameters",
    directory: str | os.PathLike[str],
    *,
    accept_change: bool = False,
) -> JobArray:
    """Write a job array for the runs that `directory` does not hold yet; `collect` reads it.

    `command` and `accept_change` are as for `run`. The program need not exist on this machine.
    """
    runner = Command(command, space.names) if isinstance(command, str) else command
    with open_campaign(runner, space, theta, directory, True, accept_change) as campaign:
        return campaign.export(runner)


class OpenCampaign(NamedTuple):
    """A folder that this process alone drives, and what remains to be run in it."""

    folder: Folder
    tasks: list[Task]

    def export(self, command: Command) -> JobArray:
        script = write_scripts(command, self.tasks, self.folder)
        return JobArray(script, tuple(task.run for task in self.tasks))

    def run(self, execution: Execution, progress: bool) -> None:
        unwritten: list[OSError] = []
        with progress_bar("Running", len(self.tasks), progress) as advance:

            def keep(task: Task, outcome: Outcome) -> None:
                try:
                    self.folder.record(task.run, outcome)
                except OSError as error:
                    unwritten.append(error)
                    raise
                forget_attempts(task.work)
                advance(1)

            try:
                execution.dispatch(self.tasks, keep)
            finally:
                if len(unwritten) > 1:  # each names the place of a rescued result
                    raise OSError(" ".join(map(str, unwritten)))
                if self.tasks and execution.calls_function_here:
                    self._ignore_state(execution.simulator)

    def _ignore_state(self, function: Simulator) -> None:
        """Stop comparing values that the function itself alters: they are caches or counters."""
        now = function_fingerprint(function)
        self.folder.record_simulator(
            {
                part: None if part.startswith(VALUE) and now.get(part) != before else before
                for part, before in self.folder.simulator().items()
            }
        )


@contextmanager
def open_campaign(
    simulator: Simulator,
    space: "Space",
    theta: "Parameters",
    directory: str | os.PathLike[str],
    retry: bool,
    accept_change: bool,
) -> Iterator[OpenCampaign]:
    """Start or resume a campaign. A refusal leaves its design and its simulator as they were."""
    rows = design_rows(space, theta)
    received = simulator.received(space, rows) if isinstance(simulator, Command) else rows
    folder = Folder(directory)
    with sole_driver(folder.path):
        folder.require_same_design(space.names, rows)
        take_in_ended_jobs(folder)
        is_first = not folder.simulator()
        _record_simulator(simulator, folder, accept_change)
        # A finished run keeps the values that it was given, if the folder has recorded them.
        settled = set() if is_first else folder.finished()
        for run in folder.record_design(space.names, rows, received, settled):
            if not is_first:
                outdate(folder, run)
        failed = set(folder.failures())
        done = folder.finished() | (set() if retry else failed)
        tasks = [
            Task(run, dict(zip(space.names, row.tolist(), strict=True)), folder.work(run))
            for run, row in enumerate(rows)
            if run not in done
        ]
        for run in failed.intersection(range(len(rows))) - done:
            forget_attempts(folder.work(run))
        yield OpenCampaign(folder, tasks)


def design_rows(space: "Space", theta: "Parameters") -> Float[np.ndarray, "n d"]:
    """The design as a float64 array, checked against the ranges."""
    rows = np.asarray(space.stack(theta), dtype=float)
    if rows.ndim != 2 or not len(rows):
        raise ValueError(f"A design has one row for each run; got shape {rows.shape}.")
    return rows


def _record_simulator(simulator: Simulator, folder: Folder, accept_change: bool) -> None:
    """Record the simulator, unless another one made the folder's finished runs."""
    if isinstance(simulator, Command):
        now = {"the kind of simulator": "command", **simulator.fingerprint()}
    else:
        now = {"the kind of simulator": "function", **function_fingerprint(simulator)}
    before = folder.simulator()
    changed = [part for part in now if before.get(part) not in (None, now[part])]
    if changed and not accept_change:
        if finished := folder.finished():
            raise ValueError(
                f"The simulator has changed since the campaign in {folder.path} finished "
                f"{len(finished)} of its runs. What differs: {', '.join(changed)}. Choose another "
                "folder. Or, if the change leaves those results as they are, keep them with "
                "accept_change=True (--accept-change)."
            )
        for run in folder.numbered("work"):
            outdate(folder, run)
    if changed or not before:
        folder.record_simulator(now)
