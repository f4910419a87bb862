"""Outputs that users' own jobs have written, one file for each run."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxemu.campaign.driver import design_rows
from jaxemu.campaign.folder import Output, first_flaw
from jaxemu.campaign.results import Results
from jaxemu.tables.read import read_output

if TYPE_CHECKING:
    from jaxemu.core.space import Parameters, Space


def gather(
    pattern: str, space: "Space", theta: "Parameters", runs: Sequence[int] | None = None
) -> Results:
    """Read one file for each row of `theta`, named by a pattern such as "out/pk_{run:03d}.txt".

    `runs` are the rows' numbers in those names, from 0 unless given. A missing file counts as a
    run that is not done, and one that cannot be read as a run that failed.
    """
    rows = design_rows(space, theta)
    numbers = list(range(len(rows)) if runs is None else map(int, runs))
    if len(set(numbers)) != len(numbers) or len(numbers) != len(rows):
        raise ValueError(f"The {len(rows)} rows of the design need as many different run numbers.")
    if _file(pattern, 0) == _file(pattern, 1):
        raise ValueError(f"{pattern} needs {{run}} where the number of the run stands.")
    if runs is None and _file(pattern, len(rows)).exists() and not _file(pattern, 0).exists():
        raise ValueError(
            f"The files {pattern} seem to count from 1, but the rows of the design count from 0. "
            "Give the design a column `run` with their numbers."
        )
    outcomes = {run: _read(file) for run in numbers if (file := _file(pattern, run)).exists()}
    if not outcomes:
        raise ValueError(f"No file matches {pattern}, such as {_file(pattern, numbers[0])}.")
    good = {run: found for run, found in outcomes.items() if not isinstance(found, str)}
    return Results(
        names=space.names,
        theta=rows[[run in good for run in numbers]],
        runs=np.array(list(good), dtype=int),
        outputs=tuple(good.values()),
        failed={run: found for run, found in outcomes.items() if isinstance(found, str)},
        pending=tuple(run for run in numbers if run not in outcomes),
    ).announced()


def _file(pattern: str, run: int) -> Path:
    try:
        return Path(pattern.format(run=run))
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ValueError(f"{pattern} may hold only {{run}}, or such as {{run:03d}}.") from None


def _read(file: Path) -> Output | str:
    try:
        output = read_output(file)
    except ValueError as error:
        return str(error)
    return first_flaw(output) or output
