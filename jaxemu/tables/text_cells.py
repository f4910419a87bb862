"""One line of a text table: whether it is a comment, its cells, and the numbers in them."""

import csv
import re
from collections.abc import Sequence

DELIMITERS = ";\t|,"
FORMULA_MARKS = ("=", "+", "-", "@")  # a spreadsheet runs such a cell, unless ' stands before it

_RESPELLED = str.maketrans({"D": "e", "d": "e", "\N{MINUS SIGN}": "-", ",": "."})
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.'\s]\d{3})+([.,]\d+)?")
_SPREADSHEET_ERROR = re.compile(r"\s*#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#+[,;\t] *[-.\d])")
_REMARK = re.compile(r'(?<=\d) +#[^"]*$')
_LONG_EXPONENT = re.compile(r"\s*([-+]?\d?\.\d+)([-+]\d{3})\s*")  # Fortran drops its E
_FORTRAN = r"(?:[-+*.\dED]|NaN|Infinity)*"
_DAMAGED = re.compile(
    rf"{_FORTRAN}(\.\d|\d\.|\*\*\*){_FORTRAN}|-?\d+-\d+|n/?a|null|none", re.IGNORECASE
)
_QUOTED = re.compile(r'"[^"]*"')


def is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not _SPREADSHEET_ERROR.match(line)


def delimiter_of(lines: Sequence[str]) -> str:
    """The first of the delimiters that most lines hold, or else a space."""
    bare = [_REMARK.sub("", _QUOTED.sub("", line)).strip() for line in lines]
    held = (d for d in DELIMITERS if 2 * sum(d in line for line in bare) > len(bare))
    delimiter = next(held, " ")
    lined_up = delimiter == "\t" and re.search(r"\d +[-.\d]", bare[-1])
    return " " if lined_up else delimiter


def split(line: str, delimiter: str) -> list[str]:
    """The cells, without any comment that follows the last number."""
    line = _REMARK.sub("", line) if "#" in line else line
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    spaced = line.strip().replace("\t", " ") if delimiter == " " else line
    return next(csv.reader([spaced], delimiter=delimiter, skipinitialspace=True))


def number(cell: str) -> float | None:
    """The cell's value, with a comma taken as the decimal mark; None if it is no number."""
    try:
        return float(cell.translate(_RESPELLED))
    except ValueError:
        parts = _LONG_EXPONENT.fullmatch(cell)
        return float(f"{parts[1]}e{parts[2]}") if parts else None


def is_damaged_number(cell: str) -> bool:
    """Whether the cell holds numbers that touch, or a mark for one that is missing or too wide."""
    return bool(_DAMAGED.fullmatch(cell.strip()) or _SPREADSHEET_ERROR.match(cell))


def may_be_grouped(cell: str) -> bool:
    """Whether the cell could be a number with marks between its thousands."""
    return bool(_GROUPED.fullmatch(cell.strip()))


def is_numeric(cell: str) -> bool:
    """Whether the cell is meant as a number, even if it is unclear which."""
    return number(cell) is not None or may_be_grouped(cell)
