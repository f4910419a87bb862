"""What a campaign has produced so far."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxemu.campaign.folder import Folder, Outcome, Output
from jaxemu.campaign.jobs import take_in_ended_jobs

_LISTED = 10


class FailedRunsWarning(UserWarning):
    """Some runs failed, and the results go on without them."""


@dataclass(frozen=True, repr=False)
class Results:
    """The finished runs, in the order of the design, and what became of the others.

    `results.y` stacks the outputs, with shape (n, *shape). If the simulator returns a dict,
    `results[name]` stacks one of its arrays. `failed` has the error of each failed run, and
    `pending` the runs that have not ended.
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

    def common_arrays(self) -> dict[str, list[np.ndarray]]:
        """Each array that every finished run has, by name. A bare array has an empty name."""
        named = [out if isinstance(out, dict) else {"": out} for out in self.outputs]
        names = [name for out in named[:1] for name in out if all(name in own for own in named)]
        return {name: [out[name] for out in named] for name in names}

    def __repr__(self) -> str:
        total = len(self.runs) + len(self.failed) + len(self.pending)
        head = f"{len(self.runs)} of {total} runs finished"
        head += f", {len(self.failed)} failed" if self.failed else ""
        head += f", {len(self.pending)} not run yet" if self.pending else ""
        lines = [f"run {run}: " + e.strip().rpartition("\n")[2] for run, e in self.failed.items()]
        more = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
        return "\n  ".join([f"{head}.", *lines[:_LISTED], *more])


def collect(directory: str | os.PathLike[str]) -> Results:
    """Read a campaign, finished or not. Failed runs are left out, with a warning."""
    folder = Folder(directory)
    design = folder.design()
    take_in_ended_jobs(folder)
    outcomes = folder.failures() | {run: folder.output(run) for run in folder.finished()}
    return results_of(design.names, design.received, range(len(design.theta)), outcomes)


def results_of(
    names: tuple[str, ...],
    theta: Float[np.ndarray, "n d"],
    runs: Sequence[int],
    outcomes: Mapping[int, Outcome],
) -> Results:
    """Sort the `runs`, one for each row of `theta`, by outcome. Warn if any has failed."""
    ended = {run: outcomes[run] for run in runs if run in outcomes}
    finished = {run: outcome for run, outcome in ended.items() if not isinstance(outcome, str)}
    results = Results(
        names=names,
        theta=theta[[run in finished for run in runs]],
        runs=np.array(list(finished), dtype=int),
        outputs=tuple(finished.values()),
        failed={run: error for run, error in ended.items() if isinstance(error, str)},
        pending=tuple(run for run in runs if run not in ended),
    )
    if results.failed:
        warnings.warn(str(results), FailedRunsWarning, stacklevel=3)
    return results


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
