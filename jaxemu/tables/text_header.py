"""Which line of a text table is its header, among titles, comments and units."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from jaxemu.tables.column_names import are_units, is_coordinate_symbol, name_and_unit
from jaxemu.tables.text_cells import (
    FORMULA_MARKS,
    delimiter_of,
    is_comment,
    is_damaged_number,
    is_numeric,
    split,
)

Line = tuple[int, str]
_Row = tuple[int, list[str]]

_MISSING = ("na", "none", "null")
_WHOLE = re.compile(r"\s*[-+]?\d+\s*")
_DECIMAL_COMMA = re.compile(r"\s*[-+\N{MINUS SIGN}]?\d+(,\d+)?([eE][-+]?\d+)?\s*")
_SETTING = re.compile(r"[:=](\s|$)")
_LEAD_IN = re.compile(r"^\s*columns?\s*[:=]", re.IGNORECASE)
_CLASS_NUMBER = re.compile(r"(?:^|\s)(\d+):")
_BRACKETS = r"(?:\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\))\S*"
_LABEL = re.compile(rf"\S+(?:\s+{_BRACKETS})?")
_UNIT = re.compile(rf"{_BRACKETS}|\S+")


class Header(NamedTuple):
    line: int  # the data follow this line
    names: list[str] | None
    width: int
    units: Sequence[str] = ()
    has_row_names: bool = False  # R's, in a first column that the header passes over


class AmbiguousTableError(ValueError):
    """The text can be read in two ways. The message starts with the line."""


class _Reading(NamedTuple):
    line: int
    names: list[str]
    units: Sequence[str] = ()
    has_own_delimiter: bool = False


def find_delimiter(lines: Sequence[Line]) -> str:
    """The mark between cells. A comma may also be the decimal mark of a single column."""
    body = [(number, text) for number, text in lines if not is_comment(text)]
    delimiter = delimiter_of([text for _, text in body[-50:]])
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
    """`expected` are names, in lower case, that tell the header from a title."""
    rows = [(number, split(text, delimiter)) for number, text in lines if not is_comment(text)]
    start = _first_data_row(rows, expected)
    first = rows[start][0] if start < len(rows) else lines[-1][0] + 1
    data = [cells for _, cells in rows[start:] or rows[-1:]]
    width = _usual([len(_without_empty_tail(cells)) for cells in data])
    widths = range(width, max(width, _usual([len(cells) for cells in data])) + 1)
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
        return Header(first - 1, None, width)
    for number, text in above:
        if number > best.line and (units := _units(text, delimiter, len(best.names))):
            plain_between = any(best.line < other < number for other, _ in rows)
            return Header(best.line if plain_between else number, best.names, len(units), units)
    return Header(best.line, best.names, len(best.names), best.units)


def _first_data_row(rows: Sequence[_Row], expected: Collection[str]) -> int:
    """The first row that is mostly numbers, or damaged ones just above it, which are no title."""
    counts = [sum(map(is_numeric, cells)) for _, cells in rows]
    usual = max(1, _usual(counts[len(counts) // 2 :]))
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
    """Whole numbers alone are a title, such as a year or the count of rows."""
    rest = [cell for cell in cells if cell.strip() and not _WHOLE.fullmatch(cell)]
    return bool(rest) and all(is_numeric(cell) or is_damaged_number(cell) for cell in rest)


def _names_by_numbers(cells: list[str], below: list[str], expected: Collection[str]) -> bool:
    """Whether a row with numbers is a header, such as "run,0.1,0.2", or ",0,1" from pandas."""
    pairs = zip_longest(map(str.strip, cells), below, fillvalue="")
    words = [cell.casefold() for cell, under in pairs if is_numeric(under) and not is_numeric(cell)]
    if words == [""]:
        return not cells[0] and (below[0] == "0" or _counts_from_zero(cells[1:]))
    is_name = [word.isidentifier() and word not in _MISSING for word in words]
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
    """R's write.table gives no name to its first column."""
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


def _usual(counts: Sequence[int]) -> int:
    return Counter(counts).most_common(1)[0][0]


def _without_empty_tail(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]
