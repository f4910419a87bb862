"""Which outputs belong to which row of a design.

Rows are matched by a column that numbers or names the runs, or else in order. A wrong match would
give a wrong emulator without any sign of it, so every doubtful case is an error.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.campaign import Results
from jaxemu.campaign.files import read_run_files
from jaxemu.campaign.folder import Output
from jaxemu.core.space import Space
from jaxemu.tables.column_names import NAMED_INDEX, UNNAMED_INDEX, is_coordinate, label_rank
from jaxemu.tables.grids import counts_rows
from jaxemu.tables.read import Table

_FEWEST_TO_NOTICE = 5  # fewer whole numbers can run from 1 to n by chance


class Labels(NamedTuple):
    """A column that tells the runs apart. `numbers` is empty for names that hold no number."""

    column: str
    values: list[int] | list[str]
    numbers: list[int]

    @property
    def is_row_index(self) -> bool:
        """Whether this is the index of pandas or R, which may give a row's old or new position."""
        return label_rank(self.column) == UNNAMED_INDEX and self.values == self.numbers

    @property
    def only_counts_rows(self) -> bool:
        is_index = label_rank(self.column) in (NAMED_INDEX, UNNAMED_INDEX)
        return is_index and self.values == self.numbers and counts_rows(self.numbers)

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


def numbers_of_runs(design: Table, parameters: Sequence[str], count: int) -> list[int]:
    """The numbers by which messages call the design's `count` runs."""
    numbers = (own.numbers for own in run_labels(design, parameters) if own.numbers)
    return next(numbers, list(range(count)))


def _run_numbers(table: Table, parameters: Sequence[str]) -> Labels | None:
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
    """The row of `outputs` for each of the design's `count` rows, or None for a missing run.

    The result is None if the rows are to be paired in order.
    """
    if (rows := _rows_by_common_labels(design, outputs, parameters)) is not None:
        return rows
    first, second = (_informative_numbers(table, parameters) for table in (design, outputs))
    if first and second:
        if first.numbers == second.numbers:
            return None
        indices = [labels for labels in (first, second) if labels.is_row_index]
        if not indices or (len(indices) == 2 and first.are_in_order and second.are_in_order):
            return _rows_by_label(first.numbers, second.numbers, outputs.path)
    # Parameters beside the outputs would confirm the order. Without them it must be beyond doubt.
    if not all(name in outputs for name in parameters):
        _require_order(design, first, count, outputs.path, parameters)
        _require_order(outputs, second, count, design.path, parameters)
        ours, theirs = (labels.numbers if labels else [] for labels in (first, second))
        # Run numbers and an index of rows may start anywhere, but must skip the same runs.
        both_number_all = len(ours) == len(theirs) == count
        if both_number_all and np.ptp(np.subtract(ours, theirs)):
            raise ValueError(
                f"{outputs.path} and the design seem to lack different runs. "
                "Number the runs of both in a column called run."
            )
    if second and len(second.numbers) < count:
        in_row_order = first is None or first.numbers == [*range(count)]
        if not (in_row_order and 0 in second.numbers):
            raise ValueError(
                f"{outputs.path} has {len(second.numbers)} rows for {count} runs, and it is "
                f"unclear which are missing. Give it and {design.path} a column called run."
            )
        return _rows_by_label(range(count), second.numbers, outputs.path)
    return None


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


def paired_files(
    pattern: str,
    design: Table,
    theta: Float[np.ndarray, "n d"],
    space: Space,
    read: Callable[[Path], Output],
) -> Results:
    """Read one file for each run, numbered by the design's column or else by its rows."""
    rows = list(range(len(theta)))
    labels = _run_numbers(design, space.names)
    if labels is None or (labels.is_row_index and labels.numbers == rows):
        _require_order(design, None, len(theta), Path(pattern), space.names)
        advice = (
            f"The rows of {design.path} count from 0, and the files may count from 1. "
            "Give the design a column called run, with the files' numbers."
        )
        return read_run_files(pattern, space, theta, None, [row + 1 for row in rows], advice, read)
    advice = (
        f"They may follow {_called(labels.column)} of {design.path}, or count its rows from 0, as "
        "`jaxemu run` does. If they count the rows, remove that column. If not, put their numbers "
        "in it, sort by it, and keep only the rows that have a file."
    )
    return read_run_files(pattern, space, theta, labels.numbers, rows, advice, read)


def require_in_order(design: Table, count: int, other: Path, parameters: Sequence[str]) -> None:
    """For outputs that have no labels: nothing must show that the design's rows were moved."""
    _require_order(design, _informative_numbers(design, parameters), count, other, parameters)


def rows_of_each_run(table: Table, parameters: Sequence[str]) -> dict[int | str, np.ndarray]:
    """For a long table, with a row for each run and point of a coordinate: each label's rows.

    The result is empty for any other table.
    """
    columns = [name for name in table.labels(parameters) if label_rank(name) in (0, 1)]
    coordinates = [name for name in table.others(parameters) if is_coordinate(name)]
    if not columns or not any(table.shape(name) == table.shape(columns[0]) for name in coordinates):
        return {}
    if columns[0] in table.word_columns:
        labels = np.array(table.words(columns[0]))
    else:
        labels = table.columns(columns[:1])[0]
        labels = labels.astype(int) if (labels % 1 == 0).all() else np.arange(len(labels))
    distinct, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if np.median(counts) < 2:
        return {}
    rows = np.split(np.argsort(places, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(distinct.tolist(), rows, strict=True))


def places_in_design(
    design: Table, count: int, labels: Sequence[int | str], source: Path, parameters: Sequence[str]
) -> list[int | None]:
    """The place of each of the design's `count` rows among a long table's sorted `labels`."""
    for own in run_labels(design, parameters):
        for values in (own.values, own.numbers):
            if values and type(values[0]) is type(labels[0]) and not own.only_counts_rows:
                if not set(labels) <= set(values):
                    stray = next(label for label in labels if label not in values)
                    raise ValueError(f"{source} has run {stray}, which {design.path} lacks.")
                return _rows_by_label(values, labels, source)
    if list(labels) not in ([*range(count)], [*range(1, count + 1)]):
        raise ValueError(
            f"It is unclear which rows of {design.path} the runs in {source} have. "
            "Give it their labels, in a column called run."
        )
    require_in_order(design, count, source, parameters)
    return list(range(count))


def _called(column: str) -> str:
    return f"the column {column!r}" if column else "the first column"


def _rows_by_common_labels(
    design: Table, outputs: Table, parameters: Sequence[str]
) -> list[int | None] | None:
    """Match by a column that both tables have. An index is used only if neither has more."""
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


def _informative_numbers(table: Table, parameters: Sequence[str]) -> Labels | None:
    """The run numbers, unless they are an index that only counts the rows."""
    labels = _run_numbers(table, parameters)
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


def _unnamed_numbers(table: Table, count: int, parameters: Sequence[str]) -> str:
    """Describe a column that holds 0 to n - 1, or 1 to n, out of order, if there is one.

    Such a column is likely to be run numbers under a name that is not known.
    """
    if table.is_unnamed:
        values = table[""]
        columns = {_called(""): values[:, 0]} if values.ndim == 2 else {}
    else:
        names = [name for name in table.others(parameters) if len(table.shape(name)) == 1]
        whole = [name for name in names if _could_count(table.preview(name), count)]
        columns = {_called(name): table[name] for name in whole}
    for name, column in columns.items():
        is_shuffled = counts_rows(np.sort(column)) and not counts_rows(column)
        if is_shuffled and len(column) >= _FEWEST_TO_NOTICE:
            return name
    return ""


def _could_count(values: np.ndarray, count: int) -> bool:
    """A quick look, which spares reading the columns that cannot be run numbers."""
    return len(set(values)) == len(values) and set(values) <= set(range(count + 1))
