"""`Data`: a design with named arrays, whether each run has a file or a row of a table."""

import abc
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxemu.campaign import Results
from jaxemu.campaign.files import require_agreement
from jaxemu.cli.pairing import (
    matching_rows,
    numbers_of_runs,
    require_same_columns,
    run_labels,
)
from jaxemu.cli.parameters import checked_design
from jaxemu.core.space import Space
from jaxemu.tables.column_names import is_coordinate, name_and_unit
from jaxemu.tables.grids import (
    Arrays,
    Coordinate,
    common_grid,
    counts_rows,
    differing_run,
    is_grid,
    on_axes,
    same_in_each_run,
    starts_with_a_grid,
)
from jaxemu.tables.ranges import Ranges
from jaxemu.tables.read import Table, listing, refuse_quantities_in_words

FIRST_COLUMN = "col1"  # of a file without a header, as astropy calls it
_USUAL_OUTPUTS = ("power", "covariance", "realizations", "y", "output")
_NO_GRID = (
    "If it is each run's own grid, name it with --coordinate. If not, pass --coordinate none."
)


class Data(abc.ABC):
    """A design `theta` (n, d) and named arrays. A bare array has the name "", an empty string."""

    source: str
    theta: np.ndarray
    runs: list[int]  # the numbers by which messages and reports call the runs
    names: list[str]
    left_out: Sequence[int] = ()
    design: Table | None = None  # a campaign has none
    companion: Callable[[str], "Data"]  # opens another file of the same runs
    _first: str | None = None  # the first column of each run's file

    @abc.abstractmethod
    def tables(self) -> Iterator[Table]:
        """The files that the outputs came from, for what their headers say."""

    @abc.abstractmethod
    def each_run(self, names: Sequence[str]) -> Arrays:
        """Each run's array, or several stacked along a new first axis. Their shapes may differ."""

    @abc.abstractmethod
    def axis_of_each_run(self, name: str) -> Arrays:
        """An array such as the wavenumbers, which the runs may share or each have."""

    @abc.abstractmethod
    def _shapes(self, name: str) -> list[tuple[int, ...]]:
        """The shape of an array in each run."""

    @abc.abstractmethod
    def _others(self, outputs: Sequence[str]) -> dict[str, Arrays]:
        """The arrays that might be the outputs' coordinates."""

    @property
    def design_rows(self) -> int:
        return len(self.runs) + len(self.left_out)

    def in_own_order(self, companion: "Data", arrays: Arrays) -> Arrays:
        """A `companion`'s array for each of these runs."""
        by_run = dict(zip(companion.runs, arrays, strict=True))
        if absent := [run for run in self.runs if run not in by_run]:
            raise ValueError(f"{companion.source} has nothing for run {absent[0]}.")
        return [by_run[run] for run in self.runs]

    def is_for_each_run(self, name: str) -> bool:
        """Whether each run has its own values of this array."""
        return True

    def is_bare_vector(self, name: str) -> bool:
        """Whether nothing but its length says if an array runs over the runs or the outputs."""
        return False

    def is_unnamed(self, name: str) -> bool:
        """Whether the name only says where the array stands in its file."""
        return not name

    def has_array(self, name: str) -> bool:
        """Like `has`, for an exact name, also of a parameter that is fixed."""
        return name in self.names

    def shared(self, name: str) -> np.ndarray:
        """An array that must be the same for all runs."""
        return same_in_each_run(name, self.axis_of_each_run(name), self.runs)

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
        """The outputs' grid, as far as the files give it, or a DifferentGridsError."""
        shapes = [shape[skipped_axes:] for shape in self._shapes(outputs[0])]
        return common_grid(self._others(outputs), outputs, shapes, self.runs, self._first, _NO_GRID)

    def leading_coordinates(self, outputs: Sequence[str]) -> list[Coordinate]:
        """The coordinates of all but the last axis, for runs that each have their own along it."""
        shapes = self._shapes(outputs[0])
        others = {
            name: arrays
            for name, arrays in self._others(outputs).items()
            if arrays[0].ndim == 1 and is_coordinate(name) and len(arrays[0]) != shapes[0][-1]
        }
        leading = [shape[:-1] for shape in shapes]
        found = common_grid(others, outputs, leading, self.runs, None, "")
        return [own._replace(axis=own.axis - 1) for own in found if own.axis is not None]

    def has(self, pattern: str) -> bool:
        return bool(self._like(pattern))

    def choose(
        self, patterns: Sequence[str], spare: Sequence[str] = (), has_grid: bool = True
    ) -> list[str]:
        """The outputs that the patterns name.

        Without patterns, the only or the usual output. `spare` names arrays that have another use.
        `has_grid` says whether one may be a coordinate.
        """
        if patterns:
            return self._matching(patterns)
        spared = {name for pattern in spare for name in self._like(pattern)}
        names = [name for name in self.names if name not in spared]
        if names and self._belong_together(names):
            return names
        if usual := [name for name in _USUAL_OUTPUTS if name in names]:
            return usual[:1]
        results = [name for name in names if not (has_grid and self._is_axis(name))]
        if len(results) == 1:
            return results
        held = listing([name or "''" for name in self.names])
        raise ValueError(
            f"{self.source} holds {held or 'nothing but the parameters'}. "
            "Name the output to use with --output."
        )

    def _is_axis(self, name: str) -> bool:
        """Whether the array is a coordinate such as k, or the one redshift of all the runs."""
        if not is_coordinate(name):
            return False
        arrays = self.axis_of_each_run(name)
        first = arrays[0]
        is_one_value = np.ptp(first) == 0 and differing_run(arrays) is None
        is_long_column = first.ndim == 1 and 1 < len(set(first)) <= len(first) / 2
        return is_grid(name, first) or is_one_value or is_long_column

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
                held = listing(self.names) or "only a bare array"
                raise ValueError(f"{self.source} has no {pattern!r}. It has {held}.")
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


class RunFiles(Data):
    """Runs that each have a file of their own, in a campaign's folder or not."""

    def __init__(
        self,
        source: str,
        results: Results,
        space: Space,
        files: Iterable[Path],
        design: Table | None = None,
    ) -> None:
        if not results.outputs:
            raise ValueError(f"{source} has no finished run.")
        self.source = source
        self.design = design
        self.runs = results.runs.tolist()
        self.theta = space.stack(dict(zip(results.names, results.theta.T, strict=True)))
        self.left_out = sorted([*results.failed, *results.pending])
        self._results = results
        self._files = list(files)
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
        # A function that wants its coordinate known returns it by name.
        has_columns = self.names == [""] and self._arrays and self._files
        self._columns = self._split_columns() if has_columns else {}
        self._first = FIRST_COLUMN if self._columns else self.names[0]

    def _split_columns(self) -> dict[str, Arrays]:
        """The columns of files that have no header, as col1, col2 and so on."""
        tables = self._each("")
        if len({table.shape[1:] for table in tables}) > 1 or tables[0].ndim != 2:
            return {}
        width = tables[0].shape[1]
        if width >= max(map(len, tables)):
            return {}
        return {f"col{i + 1}": [table[:, i] for table in tables] for i in range(width)}

    def choose(
        self, patterns: Sequence[str], spare: Sequence[str] = (), has_grid: bool = True
    ) -> list[str]:
        if self._columns and has_grid and not patterns:
            is_named = any(name in self._columns for name in spare)
            has_first = starts_with_a_grid(self._each(""))
            if is_named or has_first:
                taken = {*spare, FIRST_COLUMN} if has_first else set(spare)
                return [name for name in self._columns if name not in taken]
        return super().choose(patterns, spare, has_grid)

    def is_unnamed(self, name: str) -> bool:
        return not name or name in self._columns

    def _like(self, pattern: str) -> list[str]:
        return [pattern] if pattern in self._columns else super()._like(pattern)

    def _belong_together(self, names: Sequence[str]) -> bool:
        return len(names) == 1 or all(self._each(name)[0].ndim == 0 for name in names)

    def tables(self) -> Iterator[Table]:
        return map(Table, self._files)

    def each_run(self, names: Sequence[str]) -> Arrays:
        if len(names) == 1:
            return self._each(names[0])
        runs = list(zip(*map(self._each, names), strict=True))
        if any(len({array.shape for array in arrays}) > 1 for arrays in runs):
            raise ValueError(f"{listing(names)} differ in shape, so they cannot be fitted as one.")
        return [np.stack(arrays) for arrays in runs]

    def axis_of_each_run(self, name: str) -> Arrays:
        return self._each(self.choose([name])[0])

    def _shapes(self, name: str) -> list[tuple[int, ...]]:
        return [array.shape for array in self._each(name)]

    def _others(self, outputs: Sequence[str]) -> dict[str, Arrays]:
        if outputs[0] in self._columns:
            return {name: own for name, own in self._columns.items() if name not in outputs}
        return {n: self._arrays[n] for n in self._apart_from(outputs) if n in self._arrays}

    def _each(self, name: str) -> Arrays:
        if name and self.names == [""]:
            return self._columns[name]
        return self._results.each(None if self.names == [""] else name)


class Columns(Data):
    """Runs that are the rows of one table. Their parameters may be in a second table."""

    def __init__(self, table: Table, design: Table | None, ranges: Ranges) -> None:
        space = ranges.space
        self.source = str(table.path)
        self._table = table
        self.design = design or table
        self.theta = checked_design(self.design, ranges)
        self.runs = numbers_of_runs(self.design, space.names, len(self.theta))
        known = [*space.names, *ranges.fixed, *(["bounds"] if table.listed else [])]
        self.names = [""] if self._table.is_unnamed else self._table.others(known)
        self._rows = len(self.theta)  # the rows in the table of outputs
        self._order: list[int] | slice = slice(None)  # puts them in the design's order
        if design is not None:
            self._pair(self.design, space.names)

    def _pair(self, design: Table, names: Sequence[str]) -> None:
        """Match the outputs' rows to the design's, and leave out the runs that have none."""
        rows = matching_rows(design, len(self.theta), self._table, names)
        if rows is None:
            require_same_columns(design, self._table, names)
            rows = self._rows_between_empty_ones()
        if rows is not None:
            kept = np.array([row is not None for row in rows])
            self.left_out = np.array(self.runs)[~kept].tolist()
            self.runs = np.array(self.runs)[kept].tolist()
            self.theta = self.theta[kept]
            labels = run_labels(self._table, names)
            self._rows = len(labels[0].values) if labels else len(self.runs)
            self._order = [row for row in rows if row is not None]
        for name, column in zip(names, self.theta.T, strict=True):
            if name in self._table:
                require_agreement(name, column, np.asarray(self.each_run([name])), self.source)

    def _rows_between_empty_ones(self) -> list[int | None] | None:
        """Empty rows are runs with no value, if that gives the table exactly the design's rows."""
        if not (empty := self._table.empty_rows()) or not self.names:
            return None
        values = self._table[self.names[0]]
        if len(values) + len(empty) != len(self.theta):
            return None
        rows = np.insert(np.arange(len(values)), list(empty.values()), -1)
        return [row if row >= 0 else None for row in rows.tolist()]

    def choose(
        self, patterns: Sequence[str], spare: Sequence[str] = (), has_grid: bool = True
    ) -> list[str]:
        if not patterns:
            refuse_quantities_in_words(self._table, self.names)
        return super().choose(patterns, spare, has_grid)

    def tables(self) -> Iterator[Table]:
        yield self._table

    def each_run(self, names: Sequence[str]) -> Any:
        table = self._table
        values = table[names[0]] if len(names) == 1 else np.stack(table.each(names), axis=1)
        if values.shape[:1] != (self._rows,):
            raise ValueError(
                f"There are {self._rows} runs, but {listing(names, 3) or 'the table'} in "
                f"{self.source} has shape {values.shape}, and needs one row for each run. If it "
                "holds only some, give it its own --design, or both tables a column called run."
            )
        return values[self._order]

    def is_for_each_run(self, name: str) -> bool:
        return self._table.shape(name)[:1] in ((-1,), (self._rows,))

    def is_bare_vector(self, name: str) -> bool:
        return self._table.shape(name) == (self._rows,)

    def has_array(self, name: str) -> bool:
        return name in self._table

    def axis_of_each_run(self, name: str) -> Arrays:
        name = name if name in self._table else self.choose([name])[0]
        values = self._table[name]
        if values.ndim > 1 and len(values) == self._rows:
            return list(values[self._order])
        # A column may repeat one value, such as the redshift, in the row of each run.
        is_repeated = self._is_plain(name) and np.ptp(values) == 0
        return [values[:1] if is_repeated else values] * len(self.runs)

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
