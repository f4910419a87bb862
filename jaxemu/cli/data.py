"""Runs as the commands find them: in a campaign, in one file for each run, or in a table.

`read_data` gives all three as `Data`, with each run's outputs paired with its parameters.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxemu.campaign import collect
from jaxemu.campaign.folder import Folder, Output
from jaxemu.campaign.results import results_of
from jaxemu.cli.layouts import Columns, Data, RunFiles
from jaxemu.cli.pairing import (
    numbers_of_runs,
    paired_files,
    places_in_design,
    require_in_order,
    rows_of_each_run,
)
from jaxemu.cli.parameters import RANGES_COPY, checked_design, design_table
from jaxemu.cli.selection import Selection
from jaxemu.tables.ranges import Ranges, read_ranges
from jaxemu.tables.read import Table, read_output
from jaxemu.tables.text import read_ragged_rows


class Form(NamedTuple):
    """What must be known of the files before they are opened."""

    columns: Sequence[str] = ()  # of a design that has no header
    has_own_grids: bool = False  # in another file, so that rows may differ in length
    allows_minus_infinity: bool = False

    @classmethod
    def of(cls, columns: Sequence[str], selection: Selection) -> "Form":
        grids = selection.k or selection.coordinate
        is_file = grids is not None and ("{" in grids or Path(grids).is_file())
        return cls(columns, is_file, selection.allows_minus_infinity)


_PLAIN = Form()


def read_data(source: str, design: Path | None, ranges: Ranges, form: Form = _PLAIN) -> Data:
    """Read the runs that the argument DATA names, with the table that --design names."""
    data = _read(source, design, ranges, form)
    # Files of noise or of grids are paired with the same design, and their rows may be ragged.
    parameters = design or (Folder(source).design_file if Path(source).is_dir() else Path(source))
    beside = form._replace(has_own_grids=True, allows_minus_infinity=False)
    data.companion = partial(_read, design=parameters, ranges=ranges, form=beside)
    return data


def _read(source: str, design: Path | None, ranges: Ranges, form: Form) -> Data:
    if Path(source).is_dir():
        return _campaign(source, design, ranges)
    is_pattern = "{" in source and not Path(source).exists()
    if design is None and is_pattern:
        raise ValueError("One file for each run needs --design, the table of their parameters.")
    if design is None:
        table = design_table(Path(source), ranges, form.columns) if form.columns else None
        return _of_table(table or Table(source, ranges.space.names), None, ranges)
    parameters = design_table(design, ranges, form.columns)
    if is_pattern:
        theta = checked_design(parameters, ranges)
        read = _with_empty_bins if form.allows_minus_infinity else read_output
        results = paired_files(source, parameters, theta, ranges.space, read)
        files = (Path(source.format(run=run)) for run in results.runs)
        return RunFiles(source, results, ranges.space, files, parameters)
    table = Table(source, ranges.space.names)
    if form.has_own_grids and table.is_unnamed and table.whole() is None:
        return _ragged_rows(table.path, parameters, ranges)
    return _of_table(table, parameters, ranges)


def _campaign(source: str, design: Path | None, ranges: Ranges) -> Data:
    if design is not None:
        raise ValueError(
            f"{source} is a folder. A campaign holds its own design; for your own files, "
            f"name them as in '{Path(source) / 'out_{run}.txt'}'."
        )
    if (copy := Path(source) / RANGES_COPY).is_file():
        for name, value in read_ranges(copy).fixed.items():
            if ranges.fixed.get(name, value) != value:
                raise ValueError(
                    f"{name} is fixed at {ranges.fixed[name]}, but {copy} has {value}."
                )
    results = collect(source)
    # A command's own files stay in the folder, and only they state their units.
    folders = map(Folder(source).work, results.runs)
    files = (file for folder in folders for file in folder.glob("output*") if file.is_file())
    return RunFiles(source, results, ranges.space, files)


def _with_empty_bins(file: Path) -> Output:
    """A run's logarithms, with NaN for -inf."""

    def with_gaps(values: np.ndarray) -> np.ndarray:
        return np.where(np.isneginf(values), np.nan, values)

    output = read_output(file)
    if isinstance(output, dict):
        return {name: with_gaps(values) for name, values in output.items()}
    return with_gaps(output)


def _of_table(table: Table, design: Table | None, ranges: Ranges) -> Data:
    """The runs of a table: one in each row, or in a long table one for each label."""
    names = ranges.space.names
    if design is None and not any(name in table for name in names):
        raise ValueError(
            f"{table.path} has no column {names[0]!r}, nor any other parameter. If they are in "
            "another table, name it with --design. If it has no header, pass --parameters."
        )
    rows = rows_of_each_run(table, names)
    if not rows:
        return Columns(table, design, ranges)
    theta = checked_design(design or table, ranges)
    places: Sequence[int | None] = range(len(rows))
    if design is not None:
        places = places_in_design(design, len(theta), list(rows), table.path, names)
        runs = numbers_of_runs(design, names, len(theta))
    else:
        for label, own in rows.items():
            if np.ptp(theta[own], axis=0).any():
                raise ValueError(f"{table.path}: the rows of run {label} differ in the parameters.")
        theta = theta[[own[0] for own in rows.values()]]
        runs = [label if isinstance(label, int) else place for place, label in enumerate(rows)]
    others = table.others([*names, *ranges.fixed])
    arrays = dict(zip(others, table.each(others), strict=True))
    outputs = [{name: values[own] for name, values in arrays.items()} for own in rows.values()]
    pairs = zip(runs, places, strict=True)
    outcomes = {run: outputs[place] for run, place in pairs if place is not None}
    results = results_of(names, theta, runs, outcomes)
    return RunFiles(str(table.path), results, ranges.space, [table.path], design)


def _ragged_rows(path: Path, design: Table, ranges: Ranges) -> Data:
    """Runs that are the rows of a table, each as long as its own grid."""
    names = ranges.space.names
    theta = checked_design(design, ranges)
    rows = read_ragged_rows(path)
    if len(rows) != len(theta):
        raise ValueError(f"There are {len(theta)} runs, but {path} has {len(rows)} rows.")
    require_in_order(design, len(theta), path, names)
    runs = numbers_of_runs(design, names, len(theta))
    results = results_of(names, theta, runs, dict(zip(runs, rows, strict=True)))
    return RunFiles(str(path), results, ranges.space, [path], design)
