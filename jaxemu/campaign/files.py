"""Outputs that users' own jobs have written, one file for each run.

Files that count from 1 beside a design that counts from 0 would give every run its neighbour's
output, and a fit would not notice. So wherever the numbering is in doubt, it is refused.
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxemu.campaign.driver import design_rows
from jaxemu.campaign.folder import Outcome, Output, first_flaw
from jaxemu.campaign.results import Results, results_of
from jaxemu.tables.column_names import is_coordinate
from jaxemu.tables.grids import common_grid, starts_with_a_grid
from jaxemu.tables.read import read_output

if TYPE_CHECKING:
    from jaxemu.core.space import Parameters, Space

_AGREEMENT = 1e-3  # of a column's range, which allows for rounding in one of two copies
_LEAST_MISFIT = 1e-6  # of an output's variance, so that rounding decides nothing
_DECISIVE_ODDS = 1000.0


def gather(
    pattern: str, space: "Space", theta: "Parameters", runs: Sequence[int] | None = None
) -> Results:
    """Read one file for each row of `theta`, named by a pattern such as "out/pk_{run:03d}.txt".

    `runs` are the rows' numbers in those names, from 0 unless given. A missing file counts as a
    run that is not done, and one that cannot be read as a run that failed.

    Files that may belong to other rows raise ValueError, as in `jaxemu fit`. Files on different
    grids give a warning: pass `Results.each` of the grid and of the output to `fit`.
    """
    rows = design_rows(space, theta)
    numbers = list(range(len(rows)) if runs is None else map(int, runs))
    if len(set(numbers)) != len(numbers) or len(numbers) != len(rows):
        raise ValueError(f"The {len(rows)} rows of the design need as many different run numbers.")
    if runs is None:
        advice = "The rows count from 0, and the files may count from 1. Pass the files' `runs`."
        results = read_run_files(pattern, space, rows, None, [n + 1 for n in numbers], advice)
    else:
        advice = "Check `runs`, and keep only the rows that have a file."
        results = read_run_files(pattern, space, rows, numbers, numbers, advice)
    _warn_of_different_grids(results)
    return results


def read_run_files(
    pattern: str,
    space: "Space",
    theta: Float[np.ndarray, "n d"],
    numbers: list[int] | None,
    rival: list[int],
    advice: str,
    read: Callable[[Path], Output] = read_output,
) -> Results:
    """Read the files that have these `numbers`, one for each row, unless they may be mismatched.

    With None for `numbers` the rows count from 0, and a file just beyond them is refused. `rival`
    is another numbering that the files might follow. `advice` ends the message of a refusal.
    """
    if _file(pattern, 0) == _file(pattern, 1):
        raise ValueError(f"{pattern} needs {{run}} where the number of the run stands.")
    rows = list(range(len(theta)))
    runs = numbers or rows
    # An error in the numbering shifts it by one, or takes it for the count of the rows.
    mistakes = [set(rows), {run - 1 for run in runs}, {run + 1 for run in runs}]
    tried = set(runs).union(*mistakes)
    present = {run for run in tried if run >= 0 and _file(pattern, run).exists()}
    strays = present - set(runs)
    if strays and (numbers is None or any(present <= mistake for mistake in mistakes)):
        stray = _file(pattern, min(strays))
        raise ValueError(f"The files include {stray}, which is no run of the design. {advice}")
    if present == strays:
        raise ValueError(f"No file matches {pattern}, such as {_file(pattern, runs[0])}.")

    outcomes = {run: _outcome(read, _file(pattern, run)) for run in present - strays}
    results = results_of(space.names, theta, runs, outcomes)
    if results.outputs and not _repeat_the_design(results, pattern) and present <= set(rival):
        ours = space.to_unit(results.theta)
        theirs = space.to_unit(theta[[rival.index(run) for run in results.runs]])
        if (ours != theirs).any() and _log_odds(ours, theirs, results) < np.log(_DECISIVE_ODDS):
            raise ValueError(f"The files {pattern} can be numbered in two ways. {advice}")
    return results


def require_agreement(name: str, ours: np.ndarray, theirs: np.ndarray, source: str) -> None:
    """A parameter that stands both in the design and beside the outputs must be the same."""
    allowed = _AGREEMENT * (np.ptp(ours) or abs(ours).max())
    if theirs.shape != ours.shape or (abs(theirs - ours) > allowed).any():
        raise ValueError(
            f"{source} and the design disagree about {name}, so their runs may be mismatched. "
            "Number the runs alike, in a column called run; if these are two quantities, "
            "rename one."
        )


def _file(pattern: str, run: int) -> Path:
    try:
        return Path(pattern.format(run=run))
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ValueError(f"{pattern} may hold only {{run}}, or such as {{run:03d}}.") from None


def _outcome(read: Callable[[Path], Output], file: Path) -> Outcome:
    try:
        output = read(file)
    except ValueError as error:
        return str(error)
    return first_flaw(output) or output


def _repeat_the_design(results: Results, pattern: str) -> bool:
    """Whether the files hold every parameter. Any that they hold must agree with the design."""
    arrays = results.common_arrays()
    held = [n for n in results.names if n in arrays and all(np.ptp(a) == 0 for a in arrays[n])]
    for name in held:
        values = np.array([array.flat[0] for array in arrays[name]])
        require_agreement(name, results.theta[:, results.names.index(name)], values, pattern)
    return len(held) == len(results.names)


def _log_odds(
    ours: Float[np.ndarray, "n d"], theirs: Float[np.ndarray, "n d"], results: Results
) -> float:
    """The log odds that the outputs belong to the parameters `ours`, and not to `theirs`.

    Each output gets a linear trend in both designs. With Gaussian residuals of unknown variance,
    the odds are the ratio of the two mean squared residuals, to the power (n - d - 1) / 2. The
    result is the mean over the outputs, which are seldom independent.
    """
    rows = [
        np.concatenate([*map(np.ravel, out.values())]) if isinstance(out, dict) else out.ravel()
        for out in results.outputs
    ]
    dof = len(ours) - ours.shape[1] - 1
    if dof < 1 or len({len(row) for row in rows}) > 1:
        return 0.0
    y = np.array(rows)
    y = y[:, np.ptp(y, axis=0) > 0]  # which also leaves out the outputs that have gaps
    y = (y - y.mean(axis=0)) / y.std(axis=0)

    def log_misfit(design: np.ndarray) -> np.ndarray:
        terms = np.c_[np.ones(len(design)), design]
        residuals = y - terms @ np.linalg.lstsq(terms, y)[0]
        return np.log((residuals**2).mean(axis=0) + _LEAST_MISFIT)

    return dof / 2 * float(np.mean(log_misfit(theirs) - log_misfit(ours))) if y.size else 0.0


def _warn_of_different_grids(results: Results) -> None:
    """Which array will be emulated is not known here, so check the grid of one of each shape."""
    arrays = results.common_arrays()
    if [*arrays] == [""] and starts_with_a_grid(arrays[""]):
        arrays = {name: [table[:, i] for table in arrays[""]] for i, name in enumerate(["", "y"])}
    outputs = {own[0].shape: name for name, own in arrays.items() if not is_coordinate(name)}
    try:
        for output in outputs.values():
            others = {name: own for name, own in arrays.items() if name != output}
            shapes = [array.shape for array in arrays[output]]
            advice = "Give `fit` each run's grid as x, from `Results.each`."
            common_grid(others, [output], shapes, results.runs.tolist(), next(iter(arrays)), advice)
    except ValueError as error:
        warnings.warn(str(error), stacklevel=3)
