"""Delimited text as people and spreadsheets save it.

Cells are separated by commas, semicolons, tabs, bars or spaces. The header may follow a title or a
`#`. Empty rows and comments are skipped. A cell that is empty, or holds a mark such as NA, is NaN.
Any other row that is not data is an error that names its line, and so is text that can be read in
two ways.

`TextColumns` reads the rows. `find_header` picks the header from the lines above them. The
functions at the end split one line into cells, and read the number in a cell.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.tables.column_names import (
    are_units,
    holds_notes,
    is_coordinate_symbol,
    label_rank,
    name_and_unit,
)

_DELIMITERS = ";\t|,"
# A spreadsheet takes a cell that starts so for a formula, unless an apostrophe comes first.
FORMULA_MARKS = ("=", "+", "-", "@")

_RESPELLED = str.maketrans({"D": "e", "d": "e", "\N{MINUS SIGN}": "-", ",": "."})
_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}([,.'\s]\d{3})+([.,]\d+)?\s*")  # as in 1,234.5
_SPREADSHEET_ERROR = re.compile(r"\s*#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#+[,;\t] *[-.\d])")
_REMARK = re.compile(r'(?<=\d) +#(?!N/A)[^"]*$')
_LONG_EXPONENT = re.compile(r"\s*([-+]?\d?\.\d+)([-+]\d{3})\s*")  # Fortran drops its E
_FORTRAN = r"(?:[-+*.\dED]|NaN|Infinity)*"
# Numbers that touch, or the mark for one that is too wide for its field
_DAMAGED = re.compile(rf"{_FORTRAN}(\.\d|\d\.|\*\*\*){_FORTRAN}|-?\d+-\d+", re.IGNORECASE)
# How R, pandas, astropy, spreadsheets, C and people write a value that is missing
_MISSING = re.compile(
    r"|#?n/?a|n\.a\.|<na>|null|none|missing|[-+]?nan(\(\w*\))?|--?"
    r"|[\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}]",
    re.IGNORECASE,
)
_QUANTITY = re.compile(
    r"[-+\N{MINUS SIGN}]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?(?P<gap>\s*)(?P<unit>[^-+.,:\d\s].*)"
)
_QUOTED = re.compile(r'"[^"]*"')

Line = tuple[int, str]  # a line's number and its text
_Row = tuple[int, list[str]]  # a line's number and its cells

_WHOLE = re.compile(r"\s*[-+]?\d+\s*")
_DECIMAL_COMMA = re.compile(r"\s*[-+\N{MINUS SIGN}]?\d+(,\d+)?([eE][-+]?\d+)?\s*")
_SETTING = re.compile(r"[:=](\s|$)")
_LEAD_IN = re.compile(r"^\s*columns?\s*[:=]", re.IGNORECASE)
_CLASS_NUMBER = re.compile(r"(?:^|\s)(\d+):")
_BRACKETS = r"(?:\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\))\S*"
_LABEL = re.compile(rf"\S+(?:\s+{_BRACKETS})?")
_UNIT = re.compile(rf"{_BRACKETS}|\S+")

_PREVIEW_LINES = 1000
_PREVIEW_CHARACTERS = 2**18  # a wide table shows its layout in a few rows
_BLANK = f'{_DELIMITERS} "\n\xa0\x1a'
_EMPTY_CELL = '""'  # in a single column this is a missing value, and not an empty row


class TextColumns:
    """The columns of a text file, read on request so that a large file takes little memory.

    `expected` are names that help to find the header. `remarks` is the text above the rows.
    """

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        self.path = path
        with self._naming_failures():
            preview = list(self._first_lines())
            if all(is_comment(text) for _, text in preview):
                raise ValueError(f"{path} holds no rows.")
            self._delimiter = find_delimiter(preview)
            self.header = find_header(preview, self._delimiter, set(map(str.casefold, expected)))
            sample = list(self._rows(preview))
        if not sample:
            raise ValueError(f"{path} has a header but no rows of numbers.")
        self._sample = [cells for _, cells in sample]
        self.remarks = "\n".join(text for number, text in preview if number < sample[0][0])

    def is_numeric(self, column: int) -> bool:
        """Whether the column is meant for numbers, even if it lacks them or they carry units."""
        cells = [row[column] for row in self._sample if column < len(row)]
        if any(map(is_numeric, cells)):
            return True
        if self.header.names is None or holds_notes(self.header.names[column]):
            return False
        return all(map(is_missing, cells)) or carry_units(cells)

    def preview(self, column: int) -> Float[np.ndarray, " some"]:
        """The column's first values, with NaN for a cell that is not a number."""
        cells = ("".join(row[column : column + 1]) for row in self._sample)
        return np.array([parse_number(cell) for cell in cells], dtype=float)

    def read(self, columns: Sequence[int]) -> Float[np.ndarray, "rows columns"]:
        lines = self._lines(with_empty_cells=self.header.width == 1)
        rows = (self._numbers(line, cells, columns) for line, cells in self._rows(lines))
        with self._naming_failures():
            return np.fromiter(chain.from_iterable(rows), float).reshape(-1, len(columns))

    def column(self, column: int) -> Float[np.ndarray, " rows"]:
        return self.read([column])[:, 0]

    def matrix(self) -> np.ndarray:
        """All the columns. A single row or a single column is returned as a vector."""
        values = self.read(range(self.header.width))
        return values.ravel() if 1 in values.shape else values

    def line_of(self, row: int) -> int:
        """The line on which a row of `read` stands."""
        lines = self._lines(with_empty_cells=self.header.width == 1)
        return next(islice(self._rows(lines), row, None))[0]

    def empty_rows(self) -> dict[int, int]:
        """The skipped rows that may stand for missing values: by line, how many rows precede each.

        These are rows of nothing but delimiters, and in a single column blank lines between values.
        """
        is_column = self.header.width == 1
        start = self.header.line if self.header.names else 0
        found = {}
        rows = 0
        with self.path.open(encoding="utf-8-sig") as file:
            for number, text in islice(enumerate(file, 1), start, None):
                if text.strip(_BLANK) or (is_column and text.strip() == _EMPTY_CELL):
                    rows += number > self.header.line and not is_comment(text)
                elif is_column or (self._delimiter != " " and self._delimiter in text):
                    found[number] = rows
        return {line: row for line, row in found.items() if not is_column or 0 < row < rows}

    def words(self, column: int) -> list[str]:
        """A column as it is written."""
        with self._naming_failures():
            rows = self._rows(self._lines())
            return ["".join(cells[column : column + 1]).strip() for _, cells in rows]

    def _numbers(self, line: int, cells: list[str], columns: Sequence[int]) -> list[float]:
        width = self.header.width
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            advice = " It is unclear which are missing: write nan in their place."
            raise RaggedRowsError(
                f"{self.path}, line {line}: expected {width} cells and found {len(cells)}: "
                f"{self._delimiter.join(cells)[:60]!r}.{advice if is_data_row(cells) else ''}"
            )
        try:
            return [float(cells[i]) for i in columns]
        except ValueError:
            return [self._respelled(line, cells[i].strip(), i) for i in columns]

    def _respelled(self, line: int, cell: str, column: int) -> float:
        """Read a number that `float` cannot, such as 1.5D+03 or 1,5, or raise an error."""
        if is_missing(cell):
            return np.nan
        value = parse_number(cell)
        if value is not None and ("," not in cell or self._has_decimal_commas):
            return value
        flaw = f"{cell[:60]!r} is not a number."
        if carry_units([cell]):
            flaw += " Write the unit once, in the header."
        if is_numeric(cell):
            flaw = (
                f"a mark in {cell!r} may stand for decimals or thousands. "
                "Save the table with decimal points and no grouping."
            )
        name = self.header.names[column] if self.header.names else column + 1
        raise ValueError(f"{self.path}, line {line}, column {name}: {flaw}")

    @cached_property
    def _has_decimal_commas(self) -> bool:
        numbers = list(filter(is_numeric, chain.from_iterable(self._sample)))
        return not any("." in cell for cell in numbers) and any(
            "," in cell and not _GROUPED.fullmatch(cell) for cell in numbers
        )

    def _lines(self, with_empty_cells: bool = False) -> Iterator[Line]:
        with self.path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                if text.strip(_BLANK) or (with_empty_cells and text.strip() == _EMPTY_CELL):
                    yield number, text.rstrip("\n")

    def _first_lines(self) -> Iterator[Line]:
        rows = characters = 0
        for line in islice(self._lines(), _PREVIEW_LINES):
            yield line
            if not is_comment(line[1]):
                rows += 1
                characters += len(line[1])
            if rows >= 20 and characters > _PREVIEW_CHARACTERS:
                return

    def _rows(self, lines: Iterable[Line]) -> Iterator[_Row]:
        start = self.header.line
        for number, text in lines:
            if number > start and not ("#" in text and is_comment(text)):
                yield number, split(text, self._delimiter)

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


class Header(NamedTuple):
    """The layout of a table. `names` is None if it has no header."""

    line: int  # the data follow this line
    names: list[str] | None
    width: int
    units: Sequence[str] = ()
    has_row_names: bool = False  # R writes them in a first column that has no name


class AmbiguousTableError(ValueError):
    """The text can be read in two ways. The message starts with the line."""


class RaggedRowsError(ValueError):
    """A row has more or fewer cells than the others."""


class _Reading(NamedTuple):
    """One way to read a line as the header."""

    line: int
    names: list[str]
    units: Sequence[str] = ()
    has_own_delimiter: bool = False


def read_ragged_rows(path: Path) -> list[Float[np.ndarray, " _cells"]]:
    """The rows of a file that holds only numbers and comments, each as long as it is written."""
    numbered = enumerate(path.read_text("utf-8-sig").splitlines(), 1)
    lines = [line for line in numbered if line[1].strip(_BLANK) and not is_comment(line[1])]
    delimiter = _delimiter_of([text for _, text in lines[-50:]])
    rows = []
    for number, text in lines:
        cells = _without_empty_tail(split(text, delimiter))
        for cell in cells:
            if "," in cell or (parse_number(cell) is None and not is_missing(cell)):
                raise ValueError(f"{path}, line {number}: {cell[:60]!r} is not a number.")
        rows.append(np.array([*map(parse_number, cells)], dtype=float))
    return rows


def find_delimiter(lines: Sequence[Line]) -> str:
    """The mark between cells. A comma may also be the decimal mark of a single column."""
    body = [(number, text) for number, text in lines if not is_comment(text)]
    delimiter = _delimiter_of([text for _, text in body[-50:]])
    numbers = [(number, text) for number, text in body if re.match(r"\s*[^\w\s]?\d", text)]
    if delimiter != "," or not numbers or not all(_DECIMAL_COMMA.fullmatch(t) for _, t in numbers):
        return delimiter
    first, example = next((line for line in numbers if "," in line[1]), numbers[0])
    above = [text.lstrip("# ") for number, text in lines if number < numbers[0][0]]
    if any("," in text for text in above) or (above and len(_LABEL.findall(above[-1])) == 2):
        return delimiter
    if above and _LABEL.fullmatch(above[-1].strip()):
        return " "
    raise AmbiguousTableError(
        f"line {first}: {example.strip()!r} may be two numbers, or one with a decimal comma. "
        "Add a header that names each column."
    )


def find_header(lines: Sequence[Line], delimiter: str, expected: Collection[str]) -> Header:
    """Choose the header among the lines above the first row of numbers.

    Every reading of every such line is ranked. `expected` are column names, in lower case, that
    help to tell the header from a title.
    """
    rows = [(number, split(text, delimiter)) for number, text in lines if not is_comment(text)]
    start = _first_data_row(rows, expected)
    first = rows[start][0] if start < len(rows) else lines[-1][0] + 1
    data = [cells for _, cells in rows[start:] or rows[-1:]]
    widths = _possible_widths(data)
    width = widths[0]
    texts = dict(lines)
    above = [line for line in lines if line[0] < first]
    if not above and _numbers_its_columns(data, delimiter, first):
        return Header(first, None, len(data[0]))

    def known(names: list[str]) -> int:
        return sum(name.casefold() in expected for name in set(names))

    def rank(reading: _Reading) -> tuple[int, ...]:
        names = reading.names
        return (
            known(names),
            len(names) in widths,
            not are_units(names),
            sum(name[:1].isalpha() for name in names),
            not reading.has_own_delimiter,
            not any(map(is_numeric, " ".join(names).split())),
            any(map(is_coordinate_symbol, names[:1])),
            not is_comment(texts[reading.line]),
            reading.line,
        )

    readings = [reading for line in above for reading in _readings(line, delimiter, width)]
    best = max(readings, key=rank, default=_Reading(0, []))
    fits = len(best.names) in widths and all(best.names[1:])
    if not fits and start and (short := _names_above_row_names(rows[start - 1], data)):
        quoted = texts[first].lstrip().startswith('"')
        if quoted or (known(short) and _could_number_rows(data)):
            return Header(rows[start - 1][0], ["", *short], width, has_row_names=True)
        if _could_number_rows(data) and short != [str(len(data))]:
            raise AmbiguousTableError(
                f"line {rows[start - 1][0]}: this may be a title, or a header that passes over "
                "the row numbers. Name every column, "
                "or write with R's row.names = FALSE or pandas' index=False."
            )
    if not (fits or known(best.names)):
        # Empty cells at the end of every row are a spreadsheet's, unless other values are missing.
        has_gaps = any(not cell.strip() for cells in data for cell in cells[:width])
        is_open_ended = len(data) == 1 and len(widths) > 2
        return Header(first - 1, None, widths[-1] if has_gaps or is_open_ended else width)
    for number, text in above:
        if number > best.line and (units := _units(text, delimiter, len(best.names))):
            plain_between = any(best.line < other < number for other, _ in rows)
            return Header(best.line if plain_between else number, best.names, len(units), units)
    # Dashes right under the names say that there are no units, or only rule the header off.
    is_rule = len(best.names) > 1 and {cell.strip() for cell in data[0]} - {""} in ({"-"}, {"--"})
    return Header(first if is_rule else best.line, best.names, len(best.names), best.units)


def _possible_widths(data: list[list[str]]) -> range:
    """How many columns the rows may have. Empty cells at their ends may count or not."""
    written = _most_common([len(cells) for cells in data])
    filled = max(len(_without_empty_tail(cells)) for cells in data if len(cells) == written)
    return range(filled, written + 1)


def _first_data_row(rows: Sequence[_Row], expected: Collection[str]) -> int:
    """The index of the first row that is mostly numbers.

    Rows of damaged numbers just above it count as data, so that they raise an error later and are
    not skipped as a title.
    """
    counts = [sum(map(is_numeric, cells)) for _, cells in rows]
    usual = max(1, _most_common(counts[len(counts) // 2 :]))
    start = next((i for i, count in enumerate(counts) if 2 * count > usual), len(rows))
    while 0 < start < len(rows):
        cells = rows[start - 1][1]
        partly_numbers = counts[start - 1] and len(cells) == len(rows[start][1])
        if not (partly_numbers or _is_damaged_row(cells)):
            break
        start -= 1
    top = [cells for _, cells in rows[start : start + 2]]
    return start + (len(top) == 2 and _names_by_numbers(top[0], top[1], expected))


def _is_damaged_row(cells: list[str]) -> bool:
    """Whether a row holds broken or missing numbers. Integers alone are a title, such as a year."""
    rest = [cell for cell in cells if cell.strip() and not _WHOLE.fullmatch(cell)]
    return bool(rest) and all(
        is_data_row([cell]) or _DAMAGED.fullmatch(cell.strip()) or _SPREADSHEET_ERROR.match(cell)
        for cell in rest
    )


def _names_by_numbers(cells: list[str], below: list[str], expected: Collection[str]) -> bool:
    """Whether a row with numbers is a header, such as "run,0.1,0.2", or ",0,1" from pandas."""
    if label_rank(cells[0]) is not None and not is_data_row(below[:1]):
        return label_rank(below[0]) is None  # as in "model,0.1" above "M001,5"
    pairs = zip_longest(map(str.strip, cells), below, fillvalue="")
    words = [cell.casefold() for cell, under in pairs if is_numeric(under) and not is_numeric(cell)]
    if words == [""]:
        is_index = below[0] == "0" and all(map(is_numeric, cells[1:]))
        return not cells[0] and (is_index or _counts_from_zero(cells[1:]))
    is_name = [word.isidentifier() and not is_missing(word) for word in words]
    return any(word in expected for word in words) or (bool(words) and all(is_name))


def _numbers_its_columns(data: list[list[str]], delimiter: str, line: int) -> bool:
    """Whether the first row is the 0,1,2,... that pandas writes above unnamed columns."""
    top, *below = data
    if not (below and _counts_from_zero(top)):
        return False
    columns = zip_longest(*below, fillvalue="")
    wholeness = [{bool(_WHOLE.fullmatch(cell)) for cell in column} for column in columns]
    if any(len(kinds) > 1 for kinds in wholeness):  # pandas writes a column in one way
        return False
    has_decimals = {False} in wholeness
    if has_decimals and len(top) > 2:
        return True
    if not has_decimals and delimiter == " ":  # counts may well start from zero
        return False
    raise AmbiguousTableError(
        f"line {line}: {delimiter.join(top)[:60]!r} may be data, or the header that pandas gives "
        "unnamed columns. Add a header that names each column; in pandas, name them."
    )


def _names_above_row_names(row: _Row, data: list[list[str]]) -> list[str]:
    """The names in a header that is one short, as R's write.table leaves it. Otherwise none."""
    names = [cell.strip() for cell in row[1]]
    return names if all(names) and len(names) + 1 == len(data[0]) else []


def _counts_from_zero(cells: list[str]) -> bool:
    return all(cell == str(place) for place, cell in enumerate(cells))


def _could_number_rows(data: list[list[str]]) -> bool:
    """Whether the first column holds 0 to n - 1 or 1 to n, in any order."""
    cells = {row[0].strip() for row in data}
    return any(cells == {str(first + row) for row in range(len(data))} for first in (0, 1))


def _readings(line: Line, delimiter: str, width: int) -> Iterator[_Reading]:
    """The ways to take a line as a header: `numpy.savetxt` lets it have another delimiter."""
    number, text = line
    bare = _LEAD_IN.sub("", text.strip(" ").lstrip("#"))
    before, *numbered = _CLASS_NUMBER.split(bare)
    if numbered and not before.strip() and _counts_from_zero(["0", *numbered[::2]]):
        yield _with_units(number, numbered[1::2])
        return
    if is_comment(text) and _SETTING.search(bare):
        return
    if width == 1 and delimiter == " " and '"' not in bare:
        yield _Reading(number, [bare.strip()])
    for mark in dict.fromkeys(delimiter + (" ," if is_comment(text) else "")):
        names = [cell.strip() for cell in _without_empty_tail(split(bare, mark))]
        if mark == " " and any(name.startswith(("[", "(")) for name in names[1:]):
            yield _with_units(number, _LABEL.findall(bare))
            if any(are_units([name]) for name in names):
                continue
        names = [n[1:] if n.startswith("'") and n[1:2] in FORMULA_MARKS else n for n in names]
        yield _Reading(number, names, has_own_delimiter=mark == " " != delimiter)


def _with_units(line: int, labels: list[str]) -> _Reading:
    """Labels such as "k (h/Mpc)". They stay whole if only their units tell them apart."""
    names, units = zip(*map(name_and_unit, labels), strict=True)
    if len(set(names)) < len(names):
        return _Reading(line, [label.strip() for label in labels])
    return _Reading(line, list(names), units)


def _units(text: str, delimiter: str, width: int) -> list[str]:
    """The cells of a line of units, or none."""
    bare = text.strip(" ").lstrip("#")
    for cells in (split(bare, delimiter), _UNIT.findall(bare), bare.split(",")):
        units = [cell.strip() for cell in cells]
        if len(units) == width and are_units(units):
            return units
    return []


def _most_common(counts: Sequence[int]) -> int:
    return Counter(counts).most_common(1)[0][0]


def _without_empty_tail(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]


def is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not _SPREADSHEET_ERROR.match(line)


def _delimiter_of(lines: Sequence[str]) -> str:
    """The first of the delimiters that most lines hold, or else a space."""
    bare = [_REMARK.sub("", _QUOTED.sub("", line)).strip(" ") for line in lines]
    held = (d for d in _DELIMITERS if 2 * sum(d in line for line in bare) > len(bare))
    delimiter = next(held, " ")
    return " " if delimiter == "\t" and _are_lined_up(bare) else delimiter


def _are_lined_up(lines: Sequence[str]) -> bool:
    """Whether tabs only indent or line up the cells, so that two together mark no empty cell."""
    if re.search(r"\d +[-.\d]", lines[-1]):
        return True
    if all(line.startswith("\t") for line in lines):
        return len({len(line.split()) for line in lines}) == 1
    is_named = not is_data_row(lines[0].split())
    tabs = {line.rstrip().count("\t") for line in lines}
    return is_named and len(tabs) > 1 and len({len(line.split()) for line in lines}) == 1


def split(line: str, delimiter: str) -> list[str]:
    """The cells, without any comment that follows the last number."""
    line = _REMARK.sub("", line) if "#" in line else line
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    spaced = line.strip().replace("\t", " ") if delimiter == " " else line
    return next(csv.reader([spaced], delimiter=delimiter, skipinitialspace=True))


def parse_number(cell: str) -> float | None:
    """The cell's value, with a comma taken as the decimal mark; None if it is no number."""
    try:
        return float(cell.translate(_RESPELLED))
    except ValueError:
        parts = _LONG_EXPONENT.fullmatch(cell)
        return float(f"{parts[1]}e{parts[2]}") if parts else None


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


def is_data_row(cells: Sequence[str]) -> bool:
    return all(is_numeric(cell) or is_missing(cell) for cell in cells)


def carry_units(cells: Sequence[str]) -> bool:
    """Whether the cells are quantities such as "1.5 Mpc" or "5%", and not labels such as "1a"."""
    parts = [_QUANTITY.fullmatch(cell.strip()) for cell in cells if not is_missing(cell)]
    quantities = [part for part in parts if part]
    if not quantities or len(quantities) < len(parts):
        return False
    units = [part["unit"] for part in quantities]
    is_one_unit = len(units) > 1 and len(set(units)) == 1
    return is_one_unit or all(part["gap"] for part in quantities) or are_units(units)


def is_numeric(cell: str) -> bool:
    """Whether the cell is meant as a number, even if it is unclear which."""
    return parse_number(cell) is not None or bool(_GROUPED.fullmatch(cell))
