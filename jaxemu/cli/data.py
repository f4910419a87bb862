"""Runs as the commands find them: in a campaign, in one file for each run, or in a table."""

import abc
import fnmatch
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxemu import campaign
from jaxemu.io.ranges import Ranges, read_ranges
from jaxemu.io.tables import Table, listing
from jaxemu.space import Space

RANGES_COPY = "ranges.toml"  # in a campaign's folder, where `jaxemu run` leaves it
_USUAL_OUTPUTS = ("power", "covariance", "realizations", "y", "output")


class Data(abc.ABC):
    """A design and named arrays. A bare array has the name ""."""

    source: str
    theta: np.ndarray
    runs: list[int]
    names: list[str]
    left_out: Sequence[int] = ()

    @abc.abstractmethod
    def each_run(self, names: Sequence[str], ragged: bool = False) -> Any:
        """One array (n, ...), or several side by side (n, len(names), ...)."""

    @abc.abstractmethod
    def shared(self, name: str) -> np.ndarray:
        """An array that is the same for all runs, such as the wavenumbers."""

    def choose(self, patterns: Sequence[str], spare: Sequence[str] = ()) -> list[str]:
        """The outputs that the patterns name, or else the evident ones, apart from the `spare`."""
        if patterns:
            return [name for pattern in patterns for name in self._matching(pattern)]
        names = [name for name in self.names if name not in spare]
        if names and self._belong_together(names):
            return names
        if usual := [name for name in _USUAL_OUTPUTS if name in names]:
            return usual[:1]
        raise ValueError(
            f"{self.source} holds {listing(self.names) or 'nothing but the parameters'}. "
            "Name the output to use with --output."
        )

    def _matching(self, pattern: str) -> list[str]:
        found = [pattern] if pattern in self.names else []
        found = found or [n for n in self.names if fnmatch.fnmatchcase(n.lower(), pattern.lower())]
        if not found:
            raise ValueError(f"{self.source} has no {pattern!r}. It has {listing(self.names)}.")
        return found

    def _belong_together(self, names: Sequence[str]) -> bool:
        return len(names) == 1


def find_ranges(source: str, path: Path | None) -> Ranges:
    """The ranges in the named file, or else those that came with the runs."""
    if path is not None or (Path(source) / RANGES_COPY).is_file():
        return read_ranges(path or Path(source) / RANGES_COPY)
    if not Path(source).exists() and "{" not in source:
        raise ValueError(f"No file or folder {source}.")
    if Path(source).is_file() and (table := Table(source)).listed and "bounds" in table:
        bounds = table["bounds"]
        if bounds.shape == (len(table.listed), 2):
            return Ranges(Space(dict(zip(table.listed, bounds.tolist(), strict=True))), {})
    raise ValueError(f"{source} does not say the parameters' ranges: pass --ranges FILE.toml.")


def read_data(source: str, design: Path | None, ranges: Ranges) -> Data:
    if Path(source).is_dir():
        if design is not None:
            raise ValueError(
                f"{source} is a folder. A campaign holds its own design; for your own files, "
                f"name them as in '{Path(source) / 'out_{run}.txt'}'."
            )
        return _RunFiles(source, campaign.collect(source), ranges.space)
    if "{" in source and not Path(source).exists():
        if design is None:
            raise ValueError("One file for each run needs --design, the table of their parameters.")
        table = Table(design, ranges.space.names)
        theta, numbers = _parameters(table, ranges, alone=True), _numbers(table, ranges.space)
        return _RunFiles(
            source, campaign.gather(source, ranges.space, theta, numbers), ranges.space
        )
    return _Columns(source, design, ranges)


def read_parameters(path: Path, ranges: Ranges) -> np.ndarray:
    """A design table, checked against the ranges."""
    return _parameters(Table(path, ranges.space.names), ranges, alone=True)


def _parameters(table: Table, ranges: Ranges, alone: bool) -> np.ndarray:
    """`alone` says that the table should hold nothing else."""
    theta = table.design(ranges.space.names)
    for name, value in ranges.fixed.items():
        if (
            name in table
            and not isinstance(value, str)
            and not np.allclose(table[name], value, 1e-6, 0)
        ):
            raise ValueError(f"{name} is fixed at {value}, but {table.path} has other values.")
    if alone and (unused := table.others([*ranges.space.names, *ranges.fixed])):
        warnings.warn(
            f"Not in the ranges, so unused: {listing(unused)} of {table.path}.", stacklevel=1
        )
    try:
        return ranges.space.stack(theta)
    except ValueError as error:
        raise ValueError(f"{table.path}: {error}") from None


def _numbers(table: Table, space: Space) -> list[int] | None:
    """The runs' own numbers, if the table has them."""
    if (label := table.label(space.names)) is None:
        return None
    values = table[label]
    if values.ndim != 1 or (values % 1 != 0).any() or len(set(values)) < len(values):
        raise ValueError(f"{table.path}: the column {label!r} must give each run its own number.")
    return values.astype(int).tolist()


class _RunFiles(Data):
    def __init__(self, source: str, results: campaign.Results, space: Space) -> None:
        if not results.outputs:
            raise ValueError(f"{source} has no finished run.")
        if results.pending and not results.failed:  # failures come with their own warning
            warnings.warn(str(results), stacklevel=1)
        self.source, self._results, self.runs = source, results, results.runs.tolist()
        self.theta = space.stack(dict(zip(results.names, results.theta.T, strict=True)))
        first = results.outputs[0]
        self.names = list(first) if isinstance(first, dict) else [""]
        self.left_out = sorted([*results.failed, *results.pending])

    def each_run(self, names: Sequence[str], ragged: bool = False) -> Any:
        if ragged and len(names) == 1:
            return self._results.each(names[0] or None)
        if ragged:
            return [np.stack(c, axis=1) for c in zip(*map(self._results.each, names), strict=True)]
        arrays = [self._results[name or None] for name in names]
        if len({array.shape for array in arrays}) > 1:
            raise ValueError(f"{listing(names)} differ in shape, so they cannot be fitted as one.")
        return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)

    def shared(self, name: str) -> np.ndarray:
        return _same_in_each_run(name, self._results[self._matching(name)[0]], self.runs)


class _Columns(Data):
    def __init__(self, source: str, design: Path | None, ranges: Ranges) -> None:
        space = ranges.space
        self.source, self._table = source, Table(source, space.names)
        rows = self._table if design is None else Table(design, space.names)
        if design is None and not any(name in rows for name in space.names):
            raise ValueError(
                f"{source} has no column {space.names[0]!r}, nor any other parameter. "
                "If they are in another table, name it with --design."
            )
        self.theta = _parameters(rows, ranges, alone=design is not None)
        numbers = _numbers(rows, space)
        self.runs = numbers or list(range(len(self.theta)))
        known = [*space.names, *ranges.fixed]
        self.names = [""] if self._table.is_unnamed else self._table.others(known)
        self._order = None if design is None else self._matching_rows(numbers, space)

    def _matching_rows(self, numbers: list[int] | None, space: Space) -> list[int] | None:
        """For each row of the design, its row of the outputs: by run number, or else in order."""
        order, own = None, _numbers(self._table, space)
        if numbers and own:
            if missing := sorted(set(numbers) - set(own)):
                raise ValueError(f"{self.source} has no row for run {missing[0]} of the design.")
            order = [own.index(number) for number in numbers]
        elif own and own != sorted(own):
            raise ValueError(
                f"The runs in {self.source} are not in order. Give the design the same column of "
                "run numbers, to match them by."
            )
        for name, column in zip(space.names, self.theta.T, strict=True):
            theirs = self._table[name][order or slice(None)] if name in self._table else column
            if theirs.shape != column.shape or abs(theirs - column).max() > 1e-3 * np.ptp(column):
                raise ValueError(f"{self.source} and the design disagree about {name}.")
        return order

    def each_run(self, names: Sequence[str], ragged: bool = False) -> Any:
        values = (
            self._table[names[0]] if len(names) == 1 else np.stack(self._table.each(names), axis=1)
        )
        values = values if self._order is None else values[self._order]
        if values.shape[:1] != (len(self.theta),):
            raise ValueError(
                f"The design has {len(self.theta)} runs, but {listing(names, 3) or 'the table'} in "
                f"{self.source} has shape {values.shape}, and needs one row for each run."
            )
        return values

    def shared(self, name: str) -> np.ndarray:
        values = self._table[name]
        return _same_in_each_run(name, values, self.runs) if values.ndim == 2 else values

    def _belong_together(self, names: Sequence[str]) -> bool:
        plain_columns = {(-1,), (len(self.theta),)}
        return len(names) == 1 or all(self._table.shape(name) in plain_columns for name in names)


def _same_in_each_run(name: str, values: np.ndarray, runs: Sequence[int]) -> np.ndarray:
    same = np.isclose(values, values[0], rtol=1e-5, atol=0).reshape(len(values), -1).all(axis=1)
    if not same.all():
        raise ValueError(
            f"Runs {runs[0]} and {runs[same.argmin()]} have different {name}. "
            "Put all runs on one grid."
        )
    return values[0]
