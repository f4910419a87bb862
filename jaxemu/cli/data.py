"""Runs as the commands find them: in a campaign, in one file for each run, or in a table.

`read_data` gives all three as `Data`, with each run's outputs paired with its parameters.
"""

import abc
import fnmatch
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemu.campaign import Results, collect
from jaxemu.campaign.files import require_agreement
from jaxemu.campaign.folder import Folder
from jaxemu.cli.pairing import matching_rows, paired_files, require_same_columns, run_labels
from jaxemu.core.space import Space
from jaxemu.tables.column_names import is_coordinate, name_and_unit
from jaxemu.tables.grids import (
    Arrays,
    Coordinate,
    common_grid,
    counts_rows,
    on_axes,
    same_in_each_run,
)
from jaxemu.tables.ranges import Ranges, read_ranges
from jaxemu.tables.read import Table, listing

RANGES_COPY = "ranges.toml"  # in a campaign's folder, where `jaxemu run` leaves it
_USUAL_OUTPUTS = ("power", "covariance", "realizations", "y", "output")
_NO_GRID = "If it is no coordinate, pass --coordinate none."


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


def design_table(path: Path, ranges: Ranges) -> Table:
    """A table that should hold nothing but parameters."""
    names = ranges.space.names
    table = Table(path, names)
    complete = all(name in table for name in names)  # a misspelt name has an error of its own
    if complete and (unused := table.others([*names, *ranges.fixed])):
        warnings.warn(f"Not in the ranges, so unused: {listing(unused)} of {path}.", stacklevel=1)
    return table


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


class Data(abc.ABC):
    """A design `theta` (n, d) and named arrays. A bare array has the name "", an empty string."""

    source: str
    theta: np.ndarray
    runs: list[int]  # the numbers by which messages and reports call the runs
    names: list[str]
    left_out: Sequence[int] = ()
    design: Table | None = None  # a campaign has none
    _first: str | None = None  # the first column of each run's file

    @abc.abstractmethod
    def tables(self) -> Iterator[Table]:
        """The files that the outputs came from, for what their headers say."""

    @abc.abstractmethod
    def each_run(self, names: Sequence[str], ragged: bool = False) -> Any:
        """One array (n, ...), or several side by side (n, len(names), ...)."""

    @abc.abstractmethod
    def shared(self, name: str) -> np.ndarray:
        """An array that is the same for all runs, such as the wavenumbers."""

    @abc.abstractmethod
    def _shapes(self, name: str) -> list[tuple[int, ...]]:
        """The shape of an array in each run."""

    @abc.abstractmethod
    def _others(self, outputs: Sequence[str]) -> dict[str, Arrays]:
        """The arrays that might be the outputs' coordinates."""

    def grid(
        self, outputs: Sequence[str], name: str | None, skipped_axes: int = 0
    ) -> list[Coordinate]:
        """The outputs' coordinate as --coordinate gives it: by name, as "none", or not at all."""
        if name is None:
            return self.coordinates(outputs, skipped_axes)
        if name == "none":
            return []
        (name,) = self.choose([name])[:1]
        values = self.shared(name)
        shape = self._shapes(outputs[0])[0][skipped_axes:]
        if not {values.size, values.size - 1} & set(shape):
            raise ValueError(
                f"--coordinate {name} has {values.size} values, but {outputs[0] or 'the output'} "
                f"has shape {shape}."
            )
        return on_axes({name: values}, shape)

    def coordinates(self, outputs: Sequence[str], skipped_axes: int = 0) -> list[Coordinate]:
        """The outputs' grid, as far as the files give it. Runs on different grids are refused."""
        shapes = [shape[skipped_axes:] for shape in self._shapes(outputs[0])]
        return common_grid(self._others(outputs), outputs, shapes, self.runs, self._first, _NO_GRID)

    def choose(self, patterns: Sequence[str], spare: Sequence[str] = ()) -> list[str]:
        """The outputs that the patterns name.

        Without patterns, the only or the usual output. `spare` names arrays that have another use.
        """
        if patterns:
            return self._matching(patterns)
        spared = {name for pattern in spare for name in self._like(pattern)}
        names = [name for name in self.names if name not in spared]
        if names and self._belong_together(names):
            return names
        if usual := [name for name in _USUAL_OUTPUTS if name in names]:
            return usual[:1]
        held = listing([name or "''" for name in self.names])
        raise ValueError(
            f"{self.source} holds {held or 'nothing but the parameters'}. "
            "Name the output to use with --output."
        )

    def unused(self, ranges: Ranges, outputs: Sequence[str]) -> dict[str, float | None]:
        """The design's other columns, each with its value if that is the same in every run."""
        if (design := self.design) is None:
            return {}
        rows = design.shape(ranges.space.names[0])
        others = design.others([*ranges.space.names, *ranges.fixed, *outputs])
        columns = {name: design.preview(name) for name in others if design.shape(name) == rows}
        return {name: c[0] if (c == c[0]).all() else None for name, c in columns.items()}

    def _matching(self, patterns: Sequence[str]) -> list[str]:
        exact = set(self.names)  # a wide table has thousands
        chosen = []
        for pattern in patterns:
            if not (found := [pattern] if pattern in exact else self._like(pattern)):
                raise ValueError(f"{self.source} has no {pattern!r}. It has {listing(self.names)}.")
            chosen += found
        return chosen

    def _like(self, pattern: str) -> list[str]:
        if pattern in self.names:
            return [pattern]
        found = [name for name in self.names if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
        bare = name_and_unit(pattern)[0].lower()  # k and "k (h/Mpc)" name the same column
        alike = [name for name in self.names if name_and_unit(name)[0].lower() == bare]
        return found or (alike if len(alike) == 1 else [])

    def _belong_together(self, names: Sequence[str]) -> bool:
        """Whether these arrays make one output, so that --output is not needed."""
        return len(names) == 1

    def _apart_from(self, outputs: Sequence[str]) -> list[str]:
        chosen = set(outputs)
        return [name for name in self.names if name not in chosen]


def read_data(source: str, design: Path | None, ranges: Ranges) -> Data:
    """Read the runs that the argument DATA names, with the table that --design names."""
    if Path(source).is_dir():
        if design is not None:
            raise ValueError(
                f"{source} is a folder. A campaign holds its own design; for your own files, "
                f"name them as in '{Path(source) / 'out_{run}.txt'}'."
            )
        results = collect(source)
        # A command's own files stay in the folder, and only they state their units.
        folders = map(Folder(source).work, results.runs)
        files = (file for folder in folders for file in folder.glob("output*") if file.is_file())
        return _RunFiles(source, results, ranges.space, files)
    if "{" in source and not Path(source).exists():
        if design is None:
            raise ValueError("One file for each run needs --design, the table of their parameters.")
        table = design_table(design, ranges)
        results = paired_files(source, table, checked_design(table, ranges), ranges.space)
        files = (Path(source.format(run=run)) for run in results.runs)
        data = _RunFiles(source, results, ranges.space, files)
        data.design = table
        return data
    return _Columns(source, design, ranges)


class _RunFiles(Data):
    """Runs that each have a file of their own, in a campaign's folder or not."""

    def __init__(self, source: str, results: Results, space: Space, files: Iterable[Path]) -> None:
        if not results.outputs:
            raise ValueError(f"{source} has no finished run.")
        if results.pending and not results.failed:  # failures come with their own warning
            warnings.warn(str(results), stacklevel=1)
        self.source = source
        self.runs = results.runs.tolist()
        self.theta = space.stack(dict(zip(results.names, results.theta.T, strict=True)))
        self.left_out = sorted([*results.failed, *results.pending])
        self._results = results
        self._files = files
        self._arrays = results.common_arrays()
        first = results.outputs[0]
        self.names = list(first) if isinstance(first, dict) else [""]
        # Above one column, a title such as "# run 12" reads as a name, and differs between runs.
        counts = {len(out) if isinstance(out, dict) else 1 for out in results.outputs}
        if counts == {1} and not self._arrays:
            self.names = [""]
        index = self._arrays.get("")
        if len(self.names) > 1 and index and all(a.ndim == 1 and counts_rows(a) for a in index):
            self.names.remove("")
        self._first = self.names[0]

    def tables(self) -> Iterator[Table]:
        self._files = list(self._files)
        return map(Table, self._files)

    def each_run(self, names: Sequence[str], ragged: bool = False) -> Any:
        if ragged and len(names) == 1:
            return self._each(names[0])
        if ragged:
            return [np.stack(c, axis=1) for c in zip(*map(self._each, names), strict=True)]
        arrays = [self._results[self._key(name)] for name in names]
        if len({array.shape for array in arrays}) > 1:
            raise ValueError(f"{listing(names)} differ in shape, so they cannot be fitted as one.")
        return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)

    def shared(self, name: str) -> np.ndarray:
        name = self.choose([name])[0]
        return same_in_each_run(name, self._each(name), self.runs)

    def _shapes(self, name: str) -> list[tuple[int, ...]]:
        return [array.shape for array in self._each(name)]

    def _others(self, outputs: Sequence[str]) -> dict[str, Arrays]:
        return {n: self._arrays[n] for n in self._apart_from(outputs) if n in self._arrays}

    def _each(self, name: str) -> list[np.ndarray]:
        return self._results.each(self._key(name))

    def _key(self, name: str) -> str | None:
        return None if self.names == [""] else name


class _Columns(Data):
    """Runs that are the rows of one table. Their parameters may be in a second table."""

    def __init__(self, source: str, design: Path | None, ranges: Ranges) -> None:
        space = ranges.space
        self.source = source
        self._table = Table(source, space.names)
        self.design = self._table if design is None else design_table(design, ranges)
        if design is None and not any(name in self._table for name in space.names):
            raise ValueError(
                f"{source} has no column {space.names[0]!r}, nor any other parameter. "
                "If they are in another table, name it with --design."
            )
        self.theta = checked_design(self.design, ranges)
        numbers = (own.numbers for own in run_labels(self.design, space.names) if own.numbers)
        self.runs = next(numbers, list(range(len(self.theta))))
        known = [*space.names, *ranges.fixed]
        self.names = [""] if self._table.is_unnamed else self._table.others(known)
        self._rows = len(self.theta)  # the rows in the table of outputs
        self._order: list[int] | slice = slice(None)  # puts them in the design's order
        if design is not None:
            self._pair(self.design, space.names)

    def _pair(self, design: Table, names: Sequence[str]) -> None:
        """Match the outputs' rows to the design's, and leave out the runs that have none."""
        rows = matching_rows(design, len(self.theta), self._table, names)
        if rows is not None:
            kept = np.array([row is not None for row in rows])
            self.left_out = np.array(self.runs)[~kept].tolist()
            self.runs = np.array(self.runs)[kept].tolist()
            self.theta = self.theta[kept]
            self._rows = len(run_labels(self._table, names)[0].values)
            self._order = [row for row in rows if row is not None]
        if self.left_out:
            absent = listing([str(number) for number in self.left_out])
            warnings.warn(f"Left out, with no row in {self.source}: {absent}.", stacklevel=1)
        for name, column in zip(names, self.theta.T, strict=True):
            if name in self._table:
                require_agreement(name, column, self.each_run([name]), self.source)
        if rows is None:
            require_same_columns(design, self._table, names)

    def tables(self) -> Iterator[Table]:
        yield self._table

    def each_run(self, names: Sequence[str], ragged: bool = False) -> Any:
        table = self._table
        values = table[names[0]] if len(names) == 1 else np.stack(table.each(names), axis=1)
        if values.shape[:1] != (self._rows,):
            raise ValueError(
                f"There are {self._rows} runs, but {listing(names, 3) or 'the table'} in "
                f"{self.source} has shape {values.shape}, and needs one row for each run."
            )
        return values[self._order]

    def shared(self, name: str) -> np.ndarray:
        name = name if name in self._table else self.choose([name])[0]
        values = self._table[name]
        if values.ndim > 1 and len(values) == self._rows:
            return same_in_each_run(name, list(values[self._order]), self.runs)
        return values

    def _belong_together(self, names: Sequence[str]) -> bool:
        return len(names) == 1 or all(map(self._is_plain, names))

    def _is_plain(self, name: str) -> bool:
        return self._table.shape(name) in ((-1,), (self._rows,))

    def _shapes(self, name: str) -> list[tuple[int, ...]]:
        return [self._table.shape(name)[1:]] * len(self.runs)

    def coordinates(self, outputs: Sequence[str], skipped_axes: int = 0) -> list[Coordinate]:
        if len(outputs) == 1 or skipped_axes or not self._is_plain(outputs[0]):
            return super().coordinates(outputs, skipped_axes)
        # A flat table spreads its grid over columns such as x0, x1, ..., beside y0, y1, ...
        groups = defaultdict(list)
        for name in self._apart_from(outputs):
            groups[re.sub(r"[\d\W_]*\d[\d\W]*$", "", name)].append(name)
        others = {
            name: list(self.each_run(columns))
            for name, columns in groups.items()
            if is_coordinate(name) and len(columns) - len(outputs) in (0, 1)
        }
        shapes = [(len(outputs),)] * len(self.runs)
        return common_grid(others, outputs, shapes, self.runs, None, _NO_GRID)

    def _others(self, outputs: Sequence[str]) -> dict[str, Arrays]:
        others: dict[str, Arrays] = {}
        for name in self._apart_from(outputs):
            shape = self._table.shape(name)
            if len(shape) == 1 and shape != (-1,):
                others[name] = [self._table[name]] * len(self.runs)
            elif shape[:1] == (self._rows,) and (len(shape) == 2 or is_coordinate(name)):
                others[name] = list(self.each_run([name]))
        return others
