"""The runs' parameters: the table that holds them, and where their ranges come from."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxemu.campaign.folder import Folder
from jaxemu.cli.common import say
from jaxemu.core.space import Space
from jaxemu.tables.column_names import is_seed, label_rank
from jaxemu.tables.grids import counts_rows
from jaxemu.tables.ranges import Ranges, holds_limits, read_limits, read_ranges
from jaxemu.tables.read import Table, listing

RANGES_COPY = "ranges.toml"  # in a campaign's folder, where `jaxemu run` leaves it

Origins = Sequence[tuple[str, Path | None]]  # each DATA, with its --design


def stated_ranges(origins: Origins, path: Path | None, parameters: Sequence[str]) -> Ranges | None:
    """The ranges in the named file, or else any that came with the runs.

    `parameters` are the names that were given with --parameters.
    """
    if path is None:
        return _own_ranges(origins)
    if not holds_limits(path):
        return read_ranges(path)
    limits = read_limits(path)
    if limits.names:
        return limits.ranges(limits.names)
    return limits.ranges(_parameter_names(_parameter_table(*origins[0], parameters), parameters))


def extent_of_design(origins: Origins, parameters: Sequence[str]) -> Ranges:
    """The smallest box around the runs. A column that never changes is a fixed value."""
    tables = [_parameter_table(source, design, parameters) for source, design in origins]
    names = _parameter_names(tables[0], parameters)
    theta = np.concatenate([table.design(names) for table in tables])
    for table in tables:
        if extra := [name for name in _parameter_names(table, parameters) if name not in tables[0]]:
            raise ValueError(f"{table.path} has {listing(extra)}, which {tables[0].path} lacks.")
    ends = dict(zip(names, np.c_[theta.min(axis=0), theta.max(axis=0)].tolist(), strict=True))
    limits = {name: (low, high) for name, (low, high) in ends.items() if low < high}
    fixed: dict[str, float | str] = {name: ends[name][0] for name in ends if name not in limits}
    if not limits:
        raise ValueError(f"None of {listing(names)} differs between the runs.")
    said = [f"{name} = [{low:.6g}, {high:.6g}]" for name, (low, high) in limits.items()]
    said += [f"{name} = {value:.6g} (fixed)" for name, value in fixed.items()]
    say(f"The ranges are those of the design: {listing(said)}.")
    return Ranges(Space(limits), fixed)


def _own_ranges(origins: Origins) -> Ranges | None:
    """The ranges that all the runs came with: a campaign's, or `bounds` beside `names`."""
    stated = []
    for source, design in origins:
        path = design or Path(source)
        if (path / RANGES_COPY).is_file():
            stated.append(read_ranges(path / RANGES_COPY))
        elif path.is_file() and (table := Table(path)).listed and "bounds" in table:
            bounds = table["bounds"]
            if bounds.shape == (len(table.listed), 2):
                limits = dict(zip(table.listed, bounds.tolist(), strict=True))
                stated.append(Ranges(Space(limits), {}))
    if len(stated) < len(origins):
        return None
    if any(own.space.limits != stated[0].space.limits for own in stated):
        raise ValueError("These runs came with different ranges. Give those for all with --ranges.")
    return stated[0]


def _parameter_table(source: str, design: Path | None, parameters: Sequence[str]) -> Table:
    """The table that holds a source's parameters, for a fit that has no ranges to name them."""
    if design is None and Path(source).is_dir():
        Folder(source).design()  # refuses a folder that is no campaign
        return Table(Folder(source).design_file)
    if design is None and not Path(source).exists():
        raise ValueError(f"{source} needs --design, the table of the runs' parameters.")
    table = Table(design or source, parameters)
    if design is None and not (parameters or table.listed):
        raise ValueError(
            f"{source} does not say which columns are the parameters: pass --ranges FILE.toml, "
            "--parameters NAME,NAME or --design."
        )
    if count := table.unnamed_columns:
        count -= count > 1 and _starts_with_run_numbers(table, consecutive=True)
        name_columns(table, parameters or [f"p{number}" for number in range(1, count + 1)], True)
    return table


def _parameter_names(table: Table, parameters: Sequence[str]) -> list[str]:
    """The parameters that were named, or else all the columns that can be parameters."""
    if names := parameters or table.listed or table.given_names:
        return [name for name in names if label_rank(name) is None]
    names = [name for name in table.others(()) if len(table.shape(name)) == 1]
    names = [name for name in names if not (is_seed(name) or _only_numbers_runs(table, name))]
    if not names:
        raise ValueError(f"{table.path} holds no parameters.")
    return names


def _only_numbers_runs(table: Table, name: str) -> bool:
    values = table.preview(name)
    return len(values) > 2 and counts_rows(values)


def name_columns(table: Table, names: Sequence[str], may_have_more: bool = False) -> None:
    """Give these names, in order, to the columns of a table that has no header.

    Run numbers may come first. With `may_have_more`, other columns may follow.
    """
    width = table.unnamed_columns
    is_labelled = any(label_rank(name) is not None for name in names)
    if not is_labelled and width > len(names) and _starts_with_run_numbers(table, may_have_more):
        names = ["run", *names]
    if width < len(names) or (width > len(names) and not may_have_more):
        raise ValueError(
            f"{table.path} has no header, and has {width} columns where {listing(names)} need "
            f"{len(names)}. Add a header, or for a fit name them in order with --parameters."
        )
    table.name_columns([*names, *(f"col{place + 1}" for place in range(len(names), width))])


def _starts_with_run_numbers(table: Table, consecutive: bool) -> bool:
    """Whether the first unnamed column holds words, or a different whole number in each row."""
    values = table.first_unnamed_column()
    if np.isnan(values).all():
        return True
    steps = np.diff(np.sort(values))
    return bool((values % 1 == 0).all() and (steps == 1 if consecutive else steps > 0).all())


def design_table(path: Path, ranges: Ranges, columns: Sequence[str] = ()) -> Table:
    """A table of parameters. Without a header it has these `columns`, or else the ranges' order."""
    names = ranges.space.names
    table = Table(path, names)
    if table.unnamed_columns and not any(name in table for name in names):
        name_columns(table, columns or names, may_have_more=bool(columns))
        if not columns:
            warnings.warn(f"{path} has no header, so is read as {listing(names)}.", stacklevel=1)
    return table


def warn_of_unused(table: Table, ranges: Ranges) -> None:
    """For a table that should hold nothing but parameters."""
    if unused := table.others([*ranges.space.names, *ranges.fixed, "bounds"]):
        message = f"Not in the ranges, so unused: {listing(unused)} of {table.path}."
        warnings.warn(message, stacklevel=1)


def checked_design(table: Table, ranges: Ranges) -> Float[np.ndarray, "n d"]:
    """The table's design, checked against the ranges and the fixed values."""
    theta = table.design(ranges.space.names)
    for name, value in ranges.fixed.items():
        if table.contradicts(name, value):
            raise ValueError(f"{name} is fixed at {value}, but {table.path} has other values.")
    try:
        return ranges.space.stack(theta)
    except ValueError as error:
        raise ValueError(f"{table.path}: {error}") from None
