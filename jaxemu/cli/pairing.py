"""Which outputs belong to which row of a design. Where that is open to doubt, it is an error."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.campaign import Results
from jaxemu.tables.column_names import NAMED_INDEX, UNNAMED_INDEX, label_rank
from jaxemu.tables.read import Table

_AGREEMENT = 1e-3  # of a column's range, which allows for rounding in one of two copies
_LEAST_MISFIT = 1e-6  # of an output's variance, so that rounding decides nothing
_DECISIVE_ODDS = 1000.0
_FEWEST_TO_NOTICE = 5  # fewer whole numbers can run from 1 to n by chance


class Labels(NamedTuple):
    """A column that tells the runs apart. `numbers` is empty for names that hold no number."""

    column: str
    values: list[int] | list[str]
    numbers: list[int]

    @property
    def is_row_index(self) -> bool:
        """pandas and R write one unasked. It may tell where a row came from, or where it is now."""
        return label_rank(self.column) == UNNAMED_INDEX and self.values == self.numbers

    @property
    def only_counts_rows(self) -> bool:
        count = len(self.values)
        is_index = label_rank(self.column) in (NAMED_INDEX, UNNAMED_INDEX)
        return is_index and self.values in ([*range(count)], [*range(1, count + 1)])

    @property
    def are_in_order(self) -> bool:
        return self.numbers == sorted(self.numbers)


def run_labels(table: Table, parameters: Sequence[str]) -> list[Labels]:
    """The table's columns that tell its runs apart, the surest first."""
    found = []
    for column in table.labels(parameters):
        if labels := _labels(table, column):
            found.append(labels)
        elif label_rank(column) == 0 or (not found and column in table.names):
            raise ValueError(
                f"{table.path}: the column {column!r} must give each run its own number."
            )
    return found


def run_numbers(table: Table, parameters: Sequence[str]) -> Labels | None:
    """The column that numbers the runs. Two that have an equal claim must agree."""
    numbered = [labels for labels in run_labels(table, parameters) if labels.numbers]
    if not numbered:
        return None
    best, *others = numbered
    for other in others:
        if label_rank(other.column) == label_rank(best.column) and other.numbers != best.numbers:
            raise ValueError(
                f"{table.path} numbers its runs in two ways, by {best.column!r} and by "
                f"{other.column!r}. Call the right column run."
            )
    return best


def matching_rows(
    design: Table, count: int, outputs: Table, parameters: Sequence[str]
) -> list[int | None] | None:
    """For each of the design's `count` rows, its row of outputs; None to take them in order."""
    if (rows := _rows_by_common_labels(design, outputs, parameters)) is not None:
        return rows
    first, second = (_telling_numbers(table, parameters) for table in (design, outputs))
    if first and second:
        if first.numbers == second.numbers:
            return None
        indices = [labels for labels in (first, second) if labels.is_row_index]
        if not indices or (len(indices) == 2 and first.are_in_order and second.are_in_order):
            return _rows_by_label(first.numbers, second.numbers, outputs.path)
    if not all(name in outputs for name in parameters):  # or else they confirm the order
        _require_order(design, first, count, outputs.path, parameters)
        _require_order(outputs, second, count, design.path, parameters)
        if first and second and len(second.numbers) == count:
            _require_same_gaps(first, second, outputs.path)
    if second and len(second.numbers) < count:
        in_row_order = first is None or first.numbers == [*range(count)]
        if not (in_row_order and 0 in second.numbers):
            raise ValueError(
                f"{outputs.path} has {len(second.numbers)} rows for {count} runs, and it is "
                f"unclear which are missing. Give it and {design.path} a column called run."
            )
        return _rows_by_label(range(count), second.numbers, outputs.path)
    return None


def require_agreement(name: str, ours: np.ndarray, theirs: np.ndarray, source: str) -> None:
    """A column that stands both in the design and beside the outputs must be the same."""
    allowed = _AGREEMENT * (np.ptp(ours) or abs(ours).max())
    if theirs.shape != ours.shape or abs(theirs - ours).max() > allowed:
        raise ValueError(
            f"{source} and the design disagree about {name}, so their runs may be mismatched. "
            "Number the runs alike, in a column called run; if these are two quantities, "
            "rename one."
        )


def require_same_columns(design: Table, outputs: Table, parameters: Sequence[str]) -> None:
    """For rows paired in order: a column that both tables hold must not be in another order."""
    for name in [*design.others(parameters), *design.word_columns]:
        if outputs.is_unnamed or name not in outputs or len(design.shape(name)) != 1:
            continue
        ours, theirs = (
            table.words(name) if name in table.word_columns else table[name].ravel().tolist()
            for table in (design, outputs)
        )
        if ours != theirs and Counter(ours) == Counter(theirs):
            raise ValueError(
                f"{design.path} and {outputs.path} hold {name!r} in different orders. "
                "Number the runs of both in a column called run."
            )


class FileNumbers:
    """The numbers in the names of one file for each run, checked against the files that exist."""

    def __init__(self, pattern: str, design: Table, count: int, parameters: Sequence[str]) -> None:
        self._pattern = pattern
        self._design = design.path
        rows = [*range(count)]
        labels = run_numbers(design, parameters)
        if labels is None or (labels.is_row_index and labels.numbers == rows):
            _require_order(design, None, count, Path(pattern), parameters)
            labels = None
        self._column = labels.column if labels else None
        self.numbers = labels.numbers if labels else rows
        # `jaxemu run` counts the rows from 0, and many scripts count them from 1.
        self._rival = rows if labels else [row + 1 for row in rows]

        shifted = [[number + step for number in self.numbers] for step in (-1, 1)]
        tried = {*self.numbers, *rows, *shifted[0], *shifted[1]}
        self._present = {number for number in tried if number >= 0 and self._exists(number)}
        strays = self._present - set(self.numbers)
        fits_another = any(self._present <= set(other) for other in (rows, *shifted))
        if strays and (fits_another or not labels):
            stray = pattern.format(run=min(strays))
            raise self._doubt(f"The files include {stray}, which is no run of the design")

    def confirm(self, results: Results, unit_design: Float[np.ndarray, "n d"]) -> None:
        """If the files fit two numberings, their outputs must rule out the wrong one."""
        if self._rival == self.numbers or not self._present <= set(self._rival):
            return
        ours, theirs = (
            unit_design[[numbering.index(run) for run in results.runs]]
            for numbering in (self.numbers, self._rival)
        )
        if (ours != theirs).any() and _log_odds(ours, theirs, results) < np.log(_DECISIVE_ODDS):
            raise self._doubt(f"The files {self._pattern} can be numbered in two ways")

    def _exists(self, number: int) -> bool:
        try:
            return Path(self._pattern.format(run=number)).exists()
        except (KeyError, IndexError, ValueError, AttributeError):  # `gather` explains the pattern
            return False

    def _doubt(self, finding: str) -> ValueError:
        if self._column is None:
            return ValueError(
                f"{finding}. The rows of {self._design} count from 0, and the files may count "
                "from 1. Give the design a column called run, with the files' numbers."
            )
        return ValueError(
            f"{finding}. They may follow {_called(self._column)} of {self._design}, or count its "
            "rows from 0, as `jaxemu run` does. If they count the rows, remove that column. If "
            "not, put their numbers in it, sort by it, and keep only the rows that have a file."
        )


def _called(column: str) -> str:
    return f"the column {column!r}" if column else "the first column"


def _rows_by_common_labels(
    design: Table, outputs: Table, parameters: Sequence[str]
) -> list[int | None] | None:
    """By a column that both tables have. An index counts only if neither has anything better."""
    ours, theirs = (run_labels(table, parameters) for table in (design, outputs))
    pairs = [
        (own, other)
        for own in ours
        for other in theirs
        if own.column.casefold() == other.column.casefold()
        and type(own.values[0]) is type(other.values[0])
        and not own.is_row_index
        and (label_rank(own.column) != NAMED_INDEX or (own, other) == (ours[0], theirs[0]))
    ]
    if not pairs:
        return None
    best, counterpart = pairs[0]
    rows = _rows_by_label(best.values, counterpart.values, outputs.path)
    for own, other in pairs[1:]:
        comparable = set(other.values) <= set(own.values)
        if comparable and _rows_by_label(own.values, other.values, outputs.path) != rows:
            raise ValueError(
                f"The columns {best.column!r} and {own.column!r} pair the rows of "
                f"{design.path} and {outputs.path} differently. Remove the wrong one."
            )
    return rows


def _labels(table: Table, column: str) -> Labels | None:
    if column in table.word_columns:
        words = table.words(column)
        distinct = len(set(words)) == len(words)
        return Labels(column, words, _numbers_in(words)) if distinct else None
    values = table[column]
    if (values % 1 != 0).any() or len(set(values)) < len(values):
        return None
    numbers = values.astype(int).tolist()
    return Labels(column, numbers, numbers)


def _numbers_in(words: list[str]) -> list[int]:
    """The numbers in names such as M001, if nothing else tells the names apart."""
    parts = [re.split(r"(\d+)", word) for word in words]
    if len({len(own) for own in parts}) > 1:
        return []
    varying = [place for place in zip(*parts, strict=True) if len(set(place)) > 1]
    if len(varying) != 1 or not all(map(str.isdecimal, varying[0])):
        return []
    return [int(digits) for digits in varying[0]]


def _telling_numbers(table: Table, parameters: Sequence[str]) -> Labels | None:
    labels = run_numbers(table, parameters)
    return None if labels is None or labels.only_counts_rows else labels


def _rows_by_label(
    ours: Sequence[object], theirs: Sequence[object], source: Path
) -> list[int | None]:
    rows = {label: row for row, label in enumerate(theirs)}
    absent = [label for label in ours if label not in rows]
    known = set(ours)
    extra = [label for label in theirs if label not in known]
    # Numbers that start from 0 in one table and from 1 in the other would shift every row.
    if absent and extra:
        raise ValueError(
            f"{source} has no row for run {absent[0]} of the design, and has one for run "
            f"{extra[0]}, which the design lacks. Number them alike."
        )
    return [rows.get(label) for label in ours]


def _require_order(
    table: Table, labels: Labels | None, count: int, other: Path, parameters: Sequence[str]
) -> None:
    """Rows can be paired by position only if nothing shows that they have been moved."""
    if labels and not labels.are_in_order:
        column = _called(labels.column)
    elif labels or not (column := _unnamed_numbers(table, count, parameters)):
        return
    raise ValueError(
        f"The runs in {table.path} are not in order, to judge by {column}, and {other} has nothing "
        "to match them by. Number the runs of both in a column called run, under a header."
    )


def _require_same_gaps(ours: Labels, theirs: Labels, source: Path) -> None:
    """Run numbers and an index of rows may start anywhere, but must skip the same runs."""
    if np.ptp(np.subtract(ours.numbers, theirs.numbers)):
        raise ValueError(
            f"{source} and the design seem to lack different runs. "
            "Number the runs of both in a column called run."
        )


def _unnamed_numbers(table: Table, count: int, parameters: Sequence[str]) -> str:
    """A column that holds 0 to n - 1, or 1 to n, out of order: run numbers under another name."""
    if table.is_unnamed:
        values = table[""]
        columns = {_called(""): values[:, 0]} if values.ndim == 2 else {}
    else:
        names = [name for name in table.others(parameters) if len(table.shape(name)) == 1]
        whole = [name for name in names if _could_count(table.preview(name), count)]
        columns = {_called(name): table[name] for name in whole}
    for name, column in columns.items():
        counted = column - column.min(initial=1)
        is_numbering = column.min(initial=2) in (0, 1) and set(counted) == set(range(len(column)))
        if is_numbering and len(column) >= _FEWEST_TO_NOTICE and (np.diff(column) < 0).any():
            return name
    return ""


def _could_count(values: np.ndarray, count: int) -> bool:
    """A quick look, which spares reading the columns that cannot be run numbers."""
    return len(set(values)) == len(values) and set(values) <= set(range(count + 1))


def _log_odds(
    ours: Float[np.ndarray, "n d"], theirs: Float[np.ndarray, "n d"], results: Results
) -> float:
    """How much better a linear trend explains a typical output at `ours` than at `theirs`."""
    rows = [
        np.concatenate([*map(np.ravel, out.values())]) if isinstance(out, dict) else out.ravel()
        for out in results.outputs
    ]
    freedom = len(ours) - ours.shape[1] - 1
    if freedom < 1 or len({len(row) for row in rows}) > 1:
        return 0.0
    y = np.array(rows)
    y = y[:, np.ptp(y, axis=0) > 0]
    y = (y - y.mean(axis=0)) / y.std(axis=0)

    def log_misfit(design: np.ndarray) -> np.ndarray:
        terms = np.c_[np.ones(len(design)), design]
        residuals = y - terms @ np.linalg.lstsq(terms, y)[0]
        return np.log((residuals**2).mean(axis=0) + _LEAST_MISFIT)

    return freedom / 2 * float(np.mean(log_misfit(theirs) - log_misfit(ours))) if y.size else 0.0
