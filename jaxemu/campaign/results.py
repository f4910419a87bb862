"""What a campaign has produced so far."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxemu.campaign.folder import Folder, Output
from jaxemu.campaign.jobs import take_in_ended_jobs

_LISTED = 10


class FailedRunsWarning(UserWarning):
    """Some runs failed, and the results go on without them."""


@dataclass(frozen=True, repr=False)
class Results:
    """The finished runs, in the order of the design, and what became of the others.

    `results.y` stacks the outputs. If the simulator returns a dict, `results[name]` stacks one
    of its arrays.
    """

    names: tuple[str, ...]
    theta: Float[np.ndarray, "n d"]  # as the simulator received them
    runs: Int[np.ndarray, " n"]  # the row of the design that each finished run came from
    outputs: tuple[Output, ...]
    failed: dict[int, str]
    pending: tuple[int, ...]

    @property
    def y(self) -> Float[np.ndarray, "n *shape"]:
        return self[None]

    def __getitem__(self, name: str | None) -> Float[np.ndarray, "n *shape"]:
        arrays = self.each(name)
        usual = Counter(array.shape for array in arrays).most_common(1)[0][0]
        for run, array in zip(self.runs, arrays, strict=True):
            if array.shape != usual:
                raise ValueError(f"Run {run} has shape {array.shape}, but most have {usual}.")
        return np.stack(arrays)

    def each(self, name: str | None = None) -> list[np.ndarray]:
        """One array for each finished run; unlike `results[name]`, their shapes may differ."""
        if not self.outputs:
            raise ValueError(f"No run has finished. {self}")
        return [_pick(out, name, run) for run, out in zip(self.runs, self.outputs, strict=True)]

    def announced(self) -> "Results":
        """These results, after a warning if any run failed."""
        if self.failed:
            warnings.warn(str(self), FailedRunsWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        total = len(self.runs) + len(self.failed) + len(self.pending)
        head = f"{len(self.runs)} of {total} runs finished"
        head += f", {len(self.failed)} failed" if self.failed else ""
        head += f", {len(self.pending)} not run yet" if self.pending else ""
        lines = [f"run {run}: {_last_line(error)}" for run, error in self.failed.items()]
        more = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
        return "\n  ".join([f"{head}.", *lines[:_LISTED], *more])


def collect(directory: str | os.PathLike[str]) -> Results:
    """Read a campaign, finished or not. Failed runs are left out, with a warning."""
    folder = Folder(directory)
    names, _, theta = folder.design()
    take_in_ended_jobs(folder)
    finished, failed = folder.finished(), folder.failures()
    runs = np.array([run for run in range(len(theta)) if run in finished], dtype=int)
    return Results(
        names=names,
        theta=theta[runs],
        runs=runs,
        outputs=tuple(folder.output(run) for run in runs),
        failed=failed,
        pending=tuple(r for r in range(len(theta)) if r not in finished and r not in failed),
    ).announced()


def _last_line(error: str) -> str:
    return error.strip().rpartition("\n")[2]


def _pick(output: Output, name: str | None, run: int) -> np.ndarray:
    if not isinstance(output, dict):
        if name is not None:
            raise ValueError(f"Run {run} returned one unnamed array, and none called {name!r}.")
        return output
    if name is None and len(output) == 1:
        return next(iter(output.values()))
    if name not in output:
        raise ValueError(f"Run {run} returned {', '.join(output)}: choose one of these by name.")
    return output[name]
