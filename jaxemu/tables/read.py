"""Users' tables: CSV, whitespace text, ECSV, FITS, HDF5, .npz and .npy, with columns found by name.

The format is told from the content, not from the file's name.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemu.tables.binary import Entry, entries, naming_failures
from jaxemu.tables.column_names import holds_notes, label_rank
from jaxemu.tables.grids import is_grid, is_ordered
from jaxemu.tables.text import RaggedRowsError, TextColumns, carry_units

_MATRICES = ("theta", "params", "parameters", "design")
_NAME_LISTS = ("names", "parameter_names", "param_names")


class Table:
    """Named arrays. In a text file they are the columns; elsewhere they may have any shape.

    A matrix `theta` (or `params`) beside a list `names` (or `parameter_names`) also counts as one
    column for each name. `expected` are names that help to find the header of a text file.
    """

    def __init__(self, path: str | os.PathLike[str], expected: Sequence[str] = ()) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise ValueError(f"{path} is a folder." if self.path.exists() else f"No file {path}.")
        self._text: TextColumns | None = None
        self.listed: list[str] = []  # the file's own list of parameter names
        self.given_names: list[str] = []  # from `name_columns`
        found = entries(self.path)
        found = self._text_entries(expected) if found is None else self._with_matrix_columns(found)
        self._index(found)

    def _index(self, found: list[Entry]) -> None:
        self._entries = found
        self._places: defaultdict[str, list[int]] = defaultdict(list)
        for place, entry in enumerate(found):
            self._places[_key(entry.name)].append(place)
        self.names = list(dict.fromkeys(e.name for e in found if e.dtype.kind in "fiub"))

    @property
    def is_unnamed(self) -> bool:
        """Whether the file is a bare array, such as text with no header."""
        return len(self._entries) == 1 and not self._entries[0].name

    @property
    def unnamed_columns(self) -> int:
        """How many columns lack a name: those of a bare array, or of a matrix such as `theta`."""
        if self._text is not None:
            return self._text.header.width if self.is_unnamed else 0
        matrix = self._unnamed_matrix()
        return 0 if matrix is None else (*matrix.shape, 1)[1]

    def whole(self) -> np.ndarray | None:
        """The bare array, or None if its rows differ in length."""
        try:
            return self[""]
        except RaggedRowsError:
            return None

    def first_unnamed_column(self) -> Float[np.ndarray, " some"]:
        """As `preview`, for the first of the `unnamed_columns`."""
        if (matrix := self._unnamed_matrix()) is None:
            return self.preview("")
        return self[matrix.name].reshape(matrix.shape[0], -1)[:, 0]

    def name_columns(self, names: Sequence[str]) -> None:
        """Give a name to each of the `unnamed_columns`."""
        self.given_names = list(names)
        if self._text is not None:
            self._text.header = self._text.header._replace(names=list(names))
            self._index(_text_columns(self._text))
        elif (matrix := self._unnamed_matrix()) is not None:
            others = [entry for entry in self._entries if entry is not matrix]
            self._index(self._matrix_columns(matrix, names) + others)

    def _unnamed_matrix(self) -> Entry | None:
        matrix = self._entries[0] if self.is_unnamed else _parameter_matrix(self._entries)
        return None if matrix is None or self.listed or len(matrix.shape) not in (1, 2) else matrix

    def empty_rows(self) -> dict[int, int]:
        """The skipped lines that may stand for missing values, and how many rows precede each."""
        return {} if self._text is None else self._text.empty_rows()

    @property
    def has_row_names(self) -> bool:
        """Whether the column "" is one that R wrote without a place in the header."""
        return self._text is not None and self._text.header.has_row_names

    @property
    def remarks(self) -> str:
        """What the file says beside its numbers: titles, comments and metadata."""
        if self._text is not None:
            return self._text.remarks
        said = list(dict.fromkeys(entry.remarks for entry in self._entries))
        notes = [name for name in self.word_columns if re.search("unit|meta", name.casefold())]
        return "\n".join(said + [f"{name} = {' '.join(self.words(name))}" for name in notes])

    @property
    def word_columns(self) -> list[str]:
        """The names of the columns that hold text."""
        return [
            entry.name
            for entry in self._entries
            if entry.dtype.kind in "SU" or "vlen" in (entry.dtype.metadata or {})
        ]

    def words(self, name: str) -> list[str]:
        """The cells of one of the `word_columns`."""
        if self._text is not None:
            return self._text.words(self._place(name))
        with naming_failures(self.path):
            cells = np.ravel(self._entries[self._place(name)].load()).tolist()
        return [(os.fsdecode(c) if isinstance(c, bytes) else str(c)).strip() for c in cells]

    def preview(self, name: str) -> Float[np.ndarray, " some"]:
        """A column's values, with NaN for other cells. Of a long text file, only the first ones."""
        if self._text is None:
            return self[name].ravel()
        return self._text.preview(self._place(name))

    def contradicts(self, name: str, value: Any) -> bool:
        """Whether the table has this column, with any other number than `value`."""
        is_comparable = name in self and isinstance(value, int | float)
        return is_comparable and not np.allclose(self[name], value, rtol=1e-6, atol=0)

    def unit(self, name: str) -> str:
        """The unit that the header or the metadata give apart from the name, if any."""
        return self._entries[self._place(name)].unit

    def shape(self, name: str) -> tuple[int, ...]:
        """An array's shape. It is (-1,) for a column of text, whose rows are not counted."""
        return self._entries[self._place(name)].shape

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self._entries[self._place(name)]
        if self._text is not None:
            return entry.load()
        if entry.dtype.kind not in "fiub":
            raise ValueError(f"{self.path}: {entry.name} holds {entry.dtype}, not real numbers.")
        with naming_failures(self.path):
            return np.asarray(entry.load(), dtype=float)

    def each(self, names: Sequence[str]) -> list[np.ndarray]:
        """The named arrays, which must have one shape. A text file is read once for them all."""
        places = [self._place(name) for name in names]
        if len(set(places)) < len(places):
            raise ValueError(f"{self.path} has one column for two of {', '.join(names)}.")
        for name in names:
            if self.shape(name) != self.shape(names[0]):
                raise ValueError(
                    f"{self.path}: {name} has shape {self.shape(name)}, "
                    f"but {names[0]} has shape {self.shape(names[0])}."
                )
        if self._text is not None:
            return list(self._text.read(places).T)
        return [np.atleast_1d(self[name]) for name in names]

    def columns(self, names: Sequence[str]) -> list[Float[np.ndarray, " n"]]:
        """Like `each`, for arrays that must hold one number for each run, with none missing."""
        if len(self.shape(names[0])) > 1:
            raise ValueError(f"{self.path}: {names[0]} must hold one number for each run.")
        columns = self.each(names)
        for name, column in zip(names, columns, strict=True):
            if (missing := np.isnan(column)).any():
                row = int(missing.argmax())
                line = "" if self._text is None else f"line {self._text.line_of(row)}, "
                raise ValueError(
                    f"{self.path}, {line}column {name}: row {row} (from 0) has no value. "
                    "Only outputs may be missing."
                )
        return columns

    def design(self, names: Sequence[str]) -> Float[np.ndarray, "n d"]:
        """The columns of the named parameters, side by side."""
        return np.stack(self.columns(names), axis=1)

    def in_own_order(self, names: Sequence[str]) -> list[str]:
        """The names, in the order of their columns."""
        return sorted(names, key=self._place)

    def labels(self, parameters: Sequence[str]) -> list[str]:
        """The columns whose names say that they number or name the runs, the likeliest first."""
        names = [*self._apart_from(parameters), *self.word_columns]
        ranks = {name: rank for name in names if (rank := label_rank(name)) is not None}
        columns = [name for name in ranks if len(self.shape(name)) == 1]
        return sorted(columns, key=ranks.__getitem__)

    def others(self, parameters: Sequence[str]) -> list[str]:
        """The numeric arrays that are neither these parameters nor labels of the runs."""
        names = self._apart_from([*parameters, *(_MATRICES if self.listed else ())])
        return [name for name in names if label_rank(name) is None]

    def _apart_from(self, names: Sequence[str]) -> list[str]:
        taken = {self._entries[place].name for name in names for place in self._matches(name)}
        return [name for name in self.names if name not in taken]

    def _matches(self, name: str) -> list[int]:
        """The indices of the entries that have this name, in any letter case."""
        places = self._places.get(_key(name), [])
        return [i for i in places if not _are_different_densities(name, self._entries[i].name)]

    def _place(self, name: str) -> int:
        alike = self._matches(name)
        places = [i for i in alike if self._entries[i].name == name] or alike
        if not places:
            raise ValueError(self._missing(name))
        if len(places) > 1 and _key(name) not in map(_key, self.listed):
            raise ValueError(f"{self.path} has {len(places)} columns called {name}.")
        return places[0]

    def _missing(self, name: str) -> str:
        from jaxemu.core.checks import respelt  # it imports JAX, which would slow every worker

        if self.is_unnamed:
            return f"{self.path} has no header that names its columns, and {name} is needed."
        known = [entry.name for entry in self._entries]
        alike = [other for other in known if other.casefold() == name.casefold()]
        nearest = alike[0] if alike else respelt(name, known)
        advice = f" If {nearest!r} is the same quantity, rename it." if nearest else ""
        return f"{self.path} has no column {name!r}.{advice} It has {listing(known)}."

    def _text_entries(self, expected: Sequence[str]) -> list[Entry]:
        self._text = TextColumns(self.path, expected)
        return _text_columns(self._text)

    def _with_matrix_columns(self, found: list[Entry]) -> list[Entry]:
        """Put a column for each listed name before the arrays, if the file has such a matrix."""
        by_name = {entry.name.casefold(): entry for entry in found}
        names = next((by_name[key] for key in _NAME_LISTS if key in by_name), None)
        matrix = _parameter_matrix(found)
        if names is None or matrix is None:
            return found
        if matrix.shape[1:] != names.shape:
            raise ValueError(
                f"{self.path}: {matrix.name} has shape {matrix.shape}, not one column for each "
                f"of the {np.prod(names.shape, dtype=int)} in {names.name}."
            )
        with naming_failures(self.path):
            self.listed = [n.decode() if isinstance(n, bytes) else str(n) for n in names.load()]
        return self._matrix_columns(matrix, self.listed) + found

    def _matrix_columns(self, matrix: Entry, names: Sequence[str]) -> list[Entry]:
        with naming_failures(self.path):
            values = matrix.load().reshape(matrix.shape[0], len(names))
        return [
            Entry(name, matrix.shape[:1], matrix.dtype, column.view)
            for name, column in zip(names, values.T, strict=True)
        ]


def _text_columns(text: TextColumns) -> list[Entry]:
    header = text.header
    if header.names is None:
        return [Entry("", (), np.dtype(float), text.matrix)]
    units = header.units or [""] * header.width
    kinds = [np.dtype(float if text.is_numeric(i) else str) for i in range(header.width)]
    return [
        Entry(name, (-1,), kinds[i], partial(text.column, i), units[i])
        for i, name in enumerate(header.names)
    ]


def _parameter_matrix(found: list[Entry]) -> Entry | None:
    by_name = {entry.name.casefold(): entry for entry in found if len(entry.shape) == 2}
    keys = (key + suffix for suffix in ("", "_train") for key in _MATRICES)
    return next((by_name[key] for key in keys if key in by_name), None)


def read_design(path: str | os.PathLike[str], names: Sequence[str]) -> Float[np.ndarray, "n d"]:
    """The named columns of a table, in the order of `names`. Letter case does not matter."""
    return Table(path, names).design(names)


def read_output(path: str | os.PathLike[str]) -> np.ndarray | dict[str, np.ndarray]:
    """What one run wrote: a bare array, or its numeric arrays or columns by name."""
    table = Table(path)
    if table.is_unnamed:
        values = table[""]
        if not (values.ndim == 2 and len(values) > values.shape[1] and is_ordered(values[:, 0])):
            _refuse_unclear_empty_rows(table, len(np.atleast_1d(values)))
        return values
    names = [name for name in table.names if name or not table.has_row_names]
    if not names:
        raise ValueError(f"{path} holds no numbers.")
    refuse_quantities_in_words(table, names)
    if not all(table.shape(name) == (-1,) for name in names):
        return {name: table[name] for name in names}
    columns = dict(zip(names, table.each(names), strict=True))
    first = columns[names[0]]
    if len(names) == 1 or not (is_ordered(first) or any(is_grid(*c) for c in columns.items())):
        _refuse_unclear_empty_rows(table, len(first))
    return columns


def refuse_quantities_in_words(table: Table, numeric: Sequence[str]) -> None:
    """A column such as "1.5 Mpc", "2 Mpc" beside the `numeric` ones must not be passed over."""
    shapes = {table.shape(name) for name in numeric} - {(), (-1,)}
    for name in table.word_columns:
        if holds_notes(name) or table.shape(name) not in shapes:
            continue
        if carry_units(words := table.words(name)):
            raise ValueError(
                f"{table.path}, column {name}: {words[0][:60]!r} is not a number. "
                "Store the numbers, with the unit as the column's own."
            )


def _refuse_unclear_empty_rows(table: Table, rows: int) -> None:
    """Where no coordinate places the values, skipping a row that is missing would move the rest.

    Empty rows that divide the others into equal blocks are only layout.
    """
    inner = {line: row for line, row in table.empty_rows().items() if 0 < row < rows}
    if len(set(np.diff(sorted({0, *inner.values(), rows})))) > 1:
        raise ValueError(
            f"{table.path}, line {min(inner)}: this empty row may stand for missing values. "
            "Write nan for them, or remove the row."
        )


def listing(names: Sequence[str], most: int = 20) -> str:
    """Names for a message, cut short after the first `most`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _key(name: str) -> str:
    return name.strip().casefold()


def _are_different_densities(one: str, other: str) -> bool:
    """Letter case is ignored, except that Omega_x and omega_x are different quantities."""
    return {one[:5], other[:5]} == {"Omega", "omega"}
