"""Delimited text as people and spreadsheets save it.

Commas, semicolons, tabs, bars or spaces part the cells. The header may follow a title or a `#`.
Empty rows and comments are skipped, and any other row that is not data is an error with its line.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxemu.tables import text_cells
from jaxemu.tables.text_header import AmbiguousTableError, Line, find_delimiter, find_header

_PREVIEW_LINES = 1000
_PREVIEW_CHARACTERS = 2**18  # of rows; a wide table shows its form in a few
_BLANK = f'{text_cells.DELIMITERS} "\n\xa0\x1a'
_EMPTY_CELL = '""'  # a missing value in a single column, which is no empty row


class TextColumns:
    """The columns of a text file, read on request so that a large file takes little memory.

    `expected` are names that help to find the header. `remarks` is the text above the rows.
    """

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        self.path = path
        with self._naming_failures():
            preview = list(self._preview())
            if all(text_cells.is_comment(text) for _, text in preview):
                raise ValueError(f"{path} holds no rows.")
            self._delimiter = find_delimiter(preview)
            folded = {name.casefold() for name in expected}
            self.header = find_header(preview, self._delimiter, folded)
            sample = list(self._rows(iter(preview)))
        if not sample:
            raise ValueError(f"{path} has a header but no rows of numbers.")
        self._sample = [cells for _, cells in sample]
        self.remarks = "\n".join(text for number, text in preview if number < sample[0][0])

    def is_numeric(self, column: int) -> bool:
        return any(column < len(row) and text_cells.is_numeric(row[column]) for row in self._sample)

    def glimpse(self, column: int) -> Float[np.ndarray, " some"]:
        cells = ("".join(row[column : column + 1]) for row in self._sample)
        return np.array([text_cells.number(cell) for cell in cells], dtype=float)

    def read(self, columns: Sequence[int]) -> Float[np.ndarray, "rows columns"]:
        lines = self._lines(with_empty_cells=self.header.width == 1)
        rows = (self._numbers(line, cells, columns) for line, cells in self._rows(lines))
        with self._naming_failures():
            return np.fromiter(chain.from_iterable(rows), float).reshape(-1, len(columns))

    def words(self, column: int) -> list[str]:
        """A column as it is written."""
        with self._naming_failures():
            rows = self._rows(self._lines())
            return ["".join(cells[column : column + 1]).strip() for _, cells in rows]

    def _numbers(self, line: int, cells: list[str], columns: Sequence[int]) -> list[float]:
        width = self.header.width
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            raise ValueError(
                f"{self.path}, line {line}: expected {width} cells and found {len(cells)}: "
                f"{self._delimiter.join(cells)[:60]!r}."
            )
        try:
            return [float(cells[i]) for i in columns]
        except ValueError:
            return [self._respelled(line, cells[i].strip(), i) for i in columns]

    def _respelled(self, line: int, cell: str, column: int) -> float:
        value = text_cells.number(cell)
        if value is not None and ("," not in cell or self._has_decimal_commas):
            return value
        flaw = f"{repr(cell[:60]) if cell else 'an empty cell'} is not a number."
        if text_cells.is_numeric(cell):
            flaw = (
                f"a mark in {cell!r} may stand for decimals or thousands. "
                "Save the table with decimal points and no grouping."
            )
        name = self.header.names[column] if self.header.names else column + 1
        raise ValueError(f"{self.path}, line {line}, column {name}: {flaw}")

    @cached_property
    def _has_decimal_commas(self) -> bool:
        numbers = list(filter(text_cells.is_numeric, chain.from_iterable(self._sample)))
        return not any("." in cell for cell in numbers) and any(
            "," in cell and not text_cells.may_be_grouped(cell) for cell in numbers
        )

    def _lines(self, with_empty_cells: bool = False) -> Iterator[Line]:
        with self.path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                if text.strip(_BLANK) or (with_empty_cells and text.strip() == _EMPTY_CELL):
                    yield number, text.rstrip("\n")

    def _preview(self) -> Iterator[Line]:
        rows = characters = 0
        for line in islice(self._lines(), _PREVIEW_LINES):
            yield line
            if not text_cells.is_comment(line[1]):
                rows, characters = rows + 1, characters + len(line[1])
            if rows >= 20 and characters > _PREVIEW_CHARACTERS:
                return

    def _rows(self, lines: Iterator[Line]) -> Iterator[tuple[int, list[str]]]:
        start = self.header.line
        for number, text in lines:
            if number > start and not ("#" in text and text_cells.is_comment(text)):
                yield number, text_cells.split(text, self._delimiter)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise ValueError(
                f"{self.path} is not UTF-8 text, nor FITS, HDF5 or NumPy. Save it as UTF-8."
            ) from None
        except AmbiguousTableError as error:
            raise ValueError(f"{self.path}, {error}") from None
        except csv.Error as error:
            raise ValueError(f"{self.path} cannot be split into cells: {error}.") from None
