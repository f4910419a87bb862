"""Delimited text as people and spreadsheets save it.

Commas, semicolons, tabs, bars or spaces part the cells. The header may follow a title or a `#`.
Empty rows and comments are skipped, and any other row that is not data is an error with its line.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

_DELIMITERS = ";\t|,"
_PREVIEW_LINES = 1000
_RESPELLED = str.maketrans({"D": "e", "d": "e", "\N{MINUS SIGN}": "-"})
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SPREADSHEET_ERROR = re.compile(r"\s*#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#+[,;\t] *[-.\d])")
_QUOTED = re.compile(r'"[^"]*"')

Line = tuple[int, str]


class TextColumns:
    """The columns of a text file, read on request so that a large file takes little memory.

    `names` is None if the file has no header. `score` says how much a line's cells look like the
    header that the caller expects, which tells it from a title.
    """

    def __init__(self, path: Path, score: Callable[[Sequence[str]], int]) -> None:
        self.path = path
        preview = list(islice(self._lines(), _PREVIEW_LINES))
        body = [text for _, text in preview if not _is_comment(text)]
        if not body:
            raise ValueError(f"{path} holds no rows.")
        self._delimiter = _delimiter(body[-50:])
        self._header_line, self.names = self._find_header(preview, score)
        rows = [cells for _, cells in islice(self._rows(), _PREVIEW_LINES)]
        if not rows:
            raise ValueError(f"{path} has a header but no rows of numbers.")
        self.width = len(self.names or rows[0])
        self.numeric = [
            any(i < len(row) and _is_number(row[i]) for row in rows) for i in range(self.width)
        ]
        numbers = [cell for row in rows for cell in row if _is_number(cell)]
        self._decimal_comma = not any("." in cell for cell in numbers) and any(
            "," in cell and not _GROUPED.fullmatch(cell.strip()) for cell in numbers
        )

    def read(self, columns: Sequence[int]) -> np.ndarray:
        """The chosen columns of every row, as an array of shape (rows, len(columns))."""
        values = (x for line, cells in self._rows() for x in self._numbers(line, cells, columns))
        return np.fromiter(values, float).reshape(-1, len(columns))

    def _numbers(self, line: int, cells: list[str], columns: Sequence[int]) -> list[float]:
        if len(cells) < self.width or (len(cells) > self.width and any(cells[self.width :])):
            raise ValueError(
                f"{self.path}, line {line}: expected {self.width} cells and found {len(cells)}: "
                f"{self._delimiter.join(cells)[:60]!r}."
            )
        try:
            return [float(cells[i]) for i in columns]
        except ValueError:
            return [self._respelled(line, cells[i].strip(), i) for i in columns]

    def _respelled(self, line: int, cell: str, column: int) -> float:
        place = f"{self.path}, line {line}, column {self.names[column] if self.names else column}"
        if not _is_number(cell):
            raise ValueError(f"{place}: {repr(cell) if cell else 'an empty cell'} is not a number.")
        if "," in cell and not self._decimal_comma:
            raise ValueError(
                f"{place}: the comma in {cell!r} may mark decimals or thousands. "
                "Save the table with decimal points and no grouping."
            )
        return _number(cell)

    def _lines(self) -> Iterator[Line]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                for number, text in enumerate(file, 1):
                    if text.strip(f'{_DELIMITERS} "\n\xa0\x1a'):
                        yield number, text.rstrip("\n")
        except UnicodeDecodeError:
            raise ValueError(
                f"{self.path} is not UTF-8 text, nor FITS, HDF5 or NumPy. Save it as UTF-8."
            ) from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        for number, text in self._lines():
            if number > self._header_line and not _is_comment(text):
                yield number, self._split(text, self._delimiter)

    def _split(self, text: str, delimiter: str) -> list[str]:
        if '"' not in text:
            return text.split(None if delimiter == " " else delimiter)
        spaced = text.strip().replace("\t", " ") if delimiter == " " else text
        try:
            return next(csv.reader([spaced], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"{self.path} cannot be split into cells: {error}.") from None

    def _find_header(
        self, preview: list[Line], score: Callable[[Sequence[str]], int]
    ) -> tuple[int, list[str] | None]:
        """The number of the last line before the data, and the names, if there are any."""
        body = [(n, self._split(t, self._delimiter)) for n, t in preview if not _is_comment(t)]
        first, width = _first_data_row(body)
        candidates = [
            (number, names)
            for number, text in preview
            if number < first
            for names in self._readings(text, width)
        ]
        # A header beats a title by its names, then by fitting the rows, then by standing lower.
        number, names = max(
            candidates,
            key=lambda c: (score(c[1]), len(c[1]) == width, sum(map(bool, c[1][1:])), c[0]),
            default=(0, []),
        )
        if score(names) or (len(names) == width and all(names[1:])):
            return number, names
        return first - 1, None

    def _readings(self, text: str, width: int) -> Iterator[list[str]]:
        """The ways to take a line as a header: `numpy.savetxt` lets it have another delimiter."""
        bare = text.strip(" ").lstrip("#")
        if width == 1 and '"' not in bare:
            yield [bare.strip()]
        for delimiter in dict.fromkeys(self._delimiter + (" ," if _is_comment(text) else "")):
            names = [cell.strip() for cell in self._split(bare, delimiter)]
            yield _without_empty_tail(names)


def _first_data_row(body: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """The line of the first row that is mostly numbers, and the usual width of the rows."""
    counts = [sum(map(_is_number, cells)) for _, cells in body]
    usual = max(1, Counter(counts[len(counts) // 2 :]).most_common(1)[0][0])
    data = [i for i, count in enumerate(counts) if 2 * count > usual]
    if not data:
        return body[-1][0] + 1, len(_without_empty_tail(body[-1][1]))
    # A header such as "run,0.1,0.2" names its columns by numbers, such as wavenumbers.
    leading = [_is_number(body[i][1][0]) for i in data[:2]]
    if leading == [False, True] and all(map(_is_number, body[data[0]][1][1:])):
        data = data[1:]
    widths = Counter(len(_without_empty_tail(body[i][1])) for i in data)
    return body[data[0]][0], widths.most_common(1)[0][0]


def _delimiter(lines: list[str]) -> str:
    """The first of the delimiters that most lines hold, or else a space."""
    bare = [_QUOTED.sub("", line).strip() for line in lines]
    held = (d for d in _DELIMITERS if 2 * sum(d in line for line in bare) > len(bare))
    delimiter = next(held, " ")
    lined_up = delimiter == "\t" and re.search(r"\d +[-.\d]", bare[-1])
    return " " if lined_up else delimiter


def _without_empty_tail(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]


def _is_comment(text: str) -> bool:
    return text.lstrip().startswith("#") and not _SPREADSHEET_ERROR.match(text)


def _number(cell: str) -> float:
    return float(cell.translate(_RESPELLED).replace(",", "."))


def _is_number(cell: str) -> bool:
    try:
        _number(cell)
    except ValueError:
        return False
    return True
