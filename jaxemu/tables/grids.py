"""The coordinate that the runs' outputs are tabulated on, such as k.

Files seldom say which array that is. It is recognised by its name, by standing first in the file,
or by rising in even steps.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxemu.tables.column_names import is_coordinate, is_error, label_rank, stem

_SAME = 1e-5  # relative, which allows for float32 and for six digits
_EVEN = 1e-2  # the steps of a grid in a file with few digits differ by this much

Arrays = Sequence[np.ndarray]  # one for each run


class Coordinate(NamedTuple):
    """The values along an axis of a run's output. The last axis is -1.

    `axis` is None for bin edges, for a second coordinate of one axis, and if two axes would fit.
    """

    name: str
    axis: int | None
    values: list[Any]  # numbers, or the names of outputs


class DifferentGridsError(ValueError):
    """The array `name` is not the same in all runs. `arrays` has that of each."""

    def __init__(self, message: str, name: str, arrays: Arrays) -> None:
        super().__init__(message)
        self.name = name
        self.arrays = arrays


def common_grid(
    others: Mapping[str, Arrays],
    outputs: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    runs: Sequence[int],
    first: str | None,
    advice: str,
) -> list[Coordinate]:
    """Find the outputs' coordinates among the `others`, the arrays that are not emulated.

    `shapes` are those of each run's output, and `first` is the name of the file's first column.
    An array that looks like a coordinate but differs between runs raises DifferentGridsError, with
    `advice`, unless its axis has another coordinate that the runs do share.
    """
    if len(set(map(len, shapes))) > 1:
        return []
    along = {name: own for name, own in others.items() if _lies_along(own, shapes)}
    shared = {name: own[0] for name, own in along.items() if differing_run(own) is None}
    suspects = [
        name
        for name, own in along.items()
        if name not in shared and _looks_like_a_grid(name, own, outputs, name == first)
    ]
    by_place = None if any(map(is_coordinate, suspects)) else first  # names outweigh position
    sure = [
        name
        for name, values in shared.items()
        if (is_coordinate(name) or name == by_place)
        and (_is_monotonic(np.squeeze(values)) or (is_coordinate(name) and _repeats(values)))
        and not _only_counts(name, values)
    ]
    # A common coordinate accounts for the axes of its length, as edges or as centres.
    sizes = {shared[name].size for name in sure if not _repeats(shared[name])}
    open_axes = [
        axis for axis, size in enumerate(shapes[0]) if size not in sizes and size + 1 not in sizes
    ]
    open_shapes = [tuple(shape[axis] for axis in open_axes) for shape in shapes]
    for name in suspects:
        is_second_axis = len(sure) < len(shapes[0]) and is_coordinate(name)
        if is_second_axis or _lies_along(along[name], open_shapes):
            same_in_each_run(name, along[name], runs, advice)
    return on_axes({name: shared[name] for name in sure}, shapes[0])


def on_axes(arrays: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> list[Coordinate]:
    """Give each axis the array that has its length, unless another axis has that length too."""
    free = {size: axis for axis, size in enumerate(shape, -len(shape)) if shape.count(size) == 1}
    return [
        Coordinate(name, free.pop(values.size, None), values.ravel().tolist())
        for name, values in arrays.items()
    ]


def differing_run(arrays: Arrays, tolerance: float = _SAME) -> int | None:
    """The index of the first array that differs from `arrays[0]`, or None if none does."""
    first = arrays[0]
    rounding = np.finfo(float).eps * np.nanmax(abs(first), initial=0)
    for place, other in enumerate(arrays):
        if other is first:
            continue
        if other.shape != first.shape:
            return place
        if not np.allclose(other, first, tolerance, rounding, equal_nan=True):
            return place
    return None


def same_in_each_run(
    name: str, arrays: Arrays, runs: Sequence[int], advice: str = ""
) -> np.ndarray:
    """The array that all runs have. If they do not agree, raise ValueError."""
    if (place := differing_run(arrays)) is not None:
        message = (
            f"Runs {runs[0]} and {runs[place]} have different {name or 'first columns'}: "
            f"{difference(arrays[0], arrays[place])}. {advice or 'Put all runs on one grid.'}"
        )
        raise DifferentGridsError(message, name, arrays)
    return arrays[0]


def difference(one: np.ndarray, other: np.ndarray) -> str:
    """Where two grids differ most, for a message."""
    if one.size != other.size:
        return f"{one.size} values against {other.size}"
    one = one.ravel()
    other = other.ravel()
    place = np.nanargmax(abs(one - other) / (abs(one) + abs(other) + np.finfo(float).tiny))
    return f"{one[place]:.7g} against {other[place]:.7g}"


def is_grid(name: str, values: np.ndarray) -> bool:
    """Whether an array is called after a coordinate, and is in order like one."""
    return is_coordinate(name) and is_ordered(values)


def is_ordered(values: np.ndarray) -> bool:
    """Whether several values rise or fall throughout."""
    known = without_padding(np.squeeze(values))
    return known.size > 1 and _is_monotonic(known)


def is_padding(grid: np.ndarray) -> np.ndarray:
    """Which points only fill a short grid up: NaN, and 0 or such as -999 after a positive rise."""
    positive = np.count_nonzero(grid > 0)
    head = grid[:positive]
    is_filled_up = positive > 1 and (np.diff(np.r_[0, head]) > 0).all()
    return np.isnan(grid) | ((grid <= 0) & is_filled_up)


def without_padding(values: np.ndarray) -> np.ndarray:
    return values[~is_padding(values)] if values.ndim == 1 else values


def starts_with_a_grid(tables: Arrays) -> bool:
    """Whether each run's bare array may be columns such as k and P, with the coordinate first."""
    if not all(table.ndim == 2 and table.shape[1] == tables[0].shape[1] > 1 for table in tables):
        return False
    firsts = [table[:, 0] for table in tables]
    is_tall = max(map(len, firsts)) > tables[0].shape[1]
    if not (is_tall and all(len(first) == 1 or is_ordered(first) for first in firsts)):
        return False
    return differing_run(firsts) is None or all(first[0] <= first[-1] for first in firsts)


def _lies_along(arrays: Arrays, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether each array has a value, or the edges of a bin, for each step along some axis."""
    return all(
        any(size > 1 and size - extra in shape for size in array.shape for extra in (0, 1))
        for array, shape in zip(arrays, shapes, strict=True)
    )


def counts_rows(values: np.ndarray | Sequence[int]) -> bool:
    """Whether the values are 0, 1, 2, ... or 1, 2, 3, ..., as in the index of pandas or R."""
    return any(np.array_equal(np.ravel(values), np.arange(np.size(values)) + i) for i in (0, 1))


def _only_counts(name: str, values: np.ndarray) -> bool:
    """Whether the column only numbers the rows, so that it says nothing of their grid."""
    return counts_rows(values) and (not is_coordinate(name) or stem(name) == "bin")


def _looks_like_a_grid(name: str, arrays: Arrays, outputs: Sequence[str], is_first: bool) -> bool:
    """Whether an array that differs between runs is a coordinate, and not a further result."""
    arrays = [without_padding(np.squeeze(array)) for array in arrays]
    if is_error(name) or (name and label_rank(name) is not None):
        return False
    if is_coordinate(name):
        is_shuffled = differing_run([np.sort(array, axis=None) for array in arrays]) is None
        return is_shuffled or all(map(_has_an_ordered_axis, arrays)) or all(map(_repeats, arrays))
    is_another_output = stem(name) not in ("", "col") and stem(name) in map(stem, outputs)
    if is_another_output or not all(map(_is_monotonic, arrays)):
        return False
    rises = all(len(array) > 1 and array[0] < array[-1] for array in arrays)
    return rises and (is_first or all(map(is_even, arrays)))


def _is_monotonic(values: np.ndarray) -> bool:
    return values.ndim == 1 and _has_an_ordered_axis(values)


def _has_an_ordered_axis(values: np.ndarray) -> bool:
    steps = (np.diff(values, axis=axis) for axis in range(values.ndim))
    return any((step > 0).all() or (step < 0).all() for step in steps)


def _repeats(values: np.ndarray) -> bool:
    """Whether each value comes equally often, as k does in a long table of z, k and P."""
    counts = np.unique(values, return_counts=True)[1]
    return len(counts) > 1 and counts.min() == counts.max() > 1


def is_even(values: np.ndarray) -> bool:
    """Whether more than two values are evenly spaced, or their logarithms are."""
    forms = [values, np.log(values)] if values.min() > 0 else [values]
    steps = [np.diff(form) for form in forms]
    return len(values) > 2 and any(np.ptp(step) <= _EVEN * step.mean() for step in steps)
