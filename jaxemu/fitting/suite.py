"""A suite of runs as a user keeps it, checked and brought to one rectangular array.

Outputs may come as named columns, with gaps, or with each run on a grid of its own. They leave here
as float64 with NaN for every missing value.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.interpolate import make_interp_spline

from jaxemu.core.checks import ROUNDING, column_names, within
from jaxemu.emulator.coordinate import checked_coordinate, is_logarithmic_axis
from jaxemu.emulator.runs import checked_noise, checked_outputs, floats_with_gaps, require_usable

MAX_OUTPUTS = 2_000_000
MAX_VALUES = 200_000_000


class Suite(NamedTuple):
    """Checked runs."""

    theta: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n *shape"]  # NaN where a value is missing
    noise: Float[np.ndarray, "n *shape"] | None  # of the transformed outputs; 0 where y is missing
    x: tuple[float, ...] | None = None
    names: tuple[str, ...] | None = None

    def rows(self, chosen: np.ndarray) -> "Suite":
        """The suite of some of the runs."""
        noise = None if self.noise is None else self.noise[chosen]
        return self._replace(theta=self.theta[chosen], y=self.y[chosen], noise=noise)


def checked_suite(
    theta: np.ndarray, y: Any, noise: Any, x: Any, names: Any, transform: str | None
) -> Suite:
    """The arguments of `fit` as a `Suite`, or a ValueError that says what is wrong with them."""
    if _has_columns(y):
        y, own_names = _from_columns(y)
        names = own_names if names is None else names
    if np.iterable(x) and np.iterable(next(iter(x), None)):
        x, y, noise = on_one_grid(len(theta), x, y, noise, transform)
    y = _checked_runs(theta, y, transform)
    noise = checked_noise(noise, y, transform)
    if noise is not None:
        y[np.isinf(noise)] = np.nan
        noise[np.isnan(y)] = 0.0
    if x is not None:
        if y.ndim < 2:
            raise ValueError("x is the coordinate of the outputs' last axis, but y has only runs.")
        x = tuple(checked_coordinate(x, y.shape[-1]).tolist())
    return Suite(theta, y, noise, x, _checked_names(names, y[0].size))


def _has_columns(y: Any) -> bool:
    """Whether `y` is a mapping, a data frame, a table or a structured array."""
    is_structured = isinstance(y, np.ndarray) and y.dtype.names is not None
    return is_structured or isinstance(y, Mapping) or hasattr(y, "columns")


def _from_columns(y: Any) -> tuple[Float[np.ndarray, "n m"], Sequence[Any] | None]:
    """The columns side by side, and their names unless those are mere numbers."""
    names = column_names(y) or []
    columns = [floats_with_gaps(y[name], f"Output {name!r}") for name in names]
    if len({column.shape for column in columns}) != 1 or columns[0].ndim != 1:
        shapes = ", ".join(f"{n!r} {c.shape}" for n, c in zip(names, columns, strict=True))
        raise ValueError(f"Each named output must hold one number for each run; got {shapes}.")
    return np.column_stack(columns), names if all(isinstance(n, str) for n in names) else None


def _checked_names(names: Any, outputs: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    flat = np.asarray(names, object).ravel().tolist()
    if len(flat) != outputs or not all(isinstance(name, str) and name.strip() for name in flat):
        raise ValueError(f"output_names must hold one name for each of the {outputs} outputs.")
    distinct, counts = np.unique(flat, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"Two outputs have the name {str(distinct[counts.argmax()])!r}.")
    return tuple(map(str, flat))


def _checked_runs(theta: np.ndarray, y: Any, transform: str | None) -> np.ndarray:
    # An array's size is checked before it is converted, since that makes a copy.
    y = y if hasattr(y, "shape") else floats_with_gaps(y, "The outputs")
    if not y.shape or y.shape[0] != len(theta):
        raise ValueError(
            f"The design has {len(theta)} runs, but the outputs have shape {y.shape}: their first "
            "axis must be the runs."
        )
    outputs = math.prod(y.shape[1:])
    if not 1 <= outputs <= MAX_OUTPUTS or outputs * len(theta) > MAX_VALUES:
        raise ValueError(
            f"A fit takes 1 to {MAX_OUTPUTS:,} outputs for each run, and {MAX_VALUES:,} values in "
            f"all; got {len(theta):,} runs of {outputs:,}."
        )
    y = checked_outputs(y, transform, missing=True)
    _, first, copies = np.unique(theta, axis=0, return_index=True, return_inverse=True)
    for row, original in enumerate(first[copies]):
        is_copy = row != original and np.array_equal(y[row], y[original], equal_nan=True)
        if is_copy and not np.isnan(y[row]).all():
            raise ValueError(
                f"Rows {original} and {row} are one run repeated, with the same parameters and "
                "outputs, which would make the error bars too small. Remove one."
            )
    return y


def on_one_grid(
    runs: int, grids: Any, y: Any, noise: Any, transform: str | None, onto: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, Any]:
    """The common x, and the outputs and their noise there, from runs on `grids` of their own.

    The common grid is the longest one, extended with the points of those that reach beyond it. A
    run's values are missing outside its own range. `onto` is a rising grid to use in its place.
    """
    if not len(grids) == len(y) == runs:
        raise ValueError(
            f"The design has {runs} runs, but there are {len(grids)} grids in x and {len(y)} "
            "outputs. Give one x for all the runs, or one for each."
        )
    curves = [np.atleast_1d(floats_with_gaps(own, f"Run {i}")) for i, own in enumerate(y)]
    for run, own in enumerate(curves):
        require_usable(own[None], transform, first_run=run)
    grids = [
        checked_coordinate(grid, own.shape[-1], f"The x of run {i}")
        for i, (grid, own) in enumerate(zip(grids, curves, strict=True))
    ]
    if odd := [i for i, own in enumerate(curves) if own.shape[:-1] != curves[0].shape[:-1]]:
        raise ValueError(
            f"Runs may differ only along their last axis, but run 0 has shape {curves[0].shape} "
            f"and run {odd[0]} has {curves[odd[0]].shape}."
        )
    x = np.sort(max(grids, key=len))
    lowest = min(grids, key=np.min)
    highest = max(grids, key=np.max)
    # A point much nearer than the next one on the grid would make the splines ring.
    first_step, last_step = np.diff(x)[[0, -1]] if len(x) > 1 else (0.0, 0.0)
    below = lowest[lowest < x[0] - first_step / 2]
    x = np.sort(np.r_[below, x, highest[highest > x[-1] + last_step / 2]]) if onto is None else onto

    def resampled(run: int) -> np.ndarray:
        if transform != "log":
            return _resampled(grids[run], curves[run], x, degree=3)
        return np.exp(_resampled(grids[run], np.log(curves[run]), x, degree=3))

    # Noise that has one value for each point of each run moves with the points.
    if np.iterable(noise) and len(list(noise)) == runs:
        pairs = list(zip(grids, noise, curves, strict=True))
        if all(np.shape(std) == own.shape for _, std, own in pairs):
            noise = np.array([_resampled(grid, np.asarray(std), x, 1) for grid, std, _ in pairs])
    return x, np.array([resampled(run) for run in range(runs)]), noise


def _resampled(
    grid: np.ndarray, values: Float[np.ndarray, "*rows points"], x: np.ndarray, degree: int
) -> Float[np.ndarray, "*rows x"]:
    """One run's values at the points `x`. They are NaN outside its grid and across its gaps."""
    order = np.argsort(grid)
    grid = grid[order]
    values = values[..., order]
    result = np.full((*values.shape[:-1], len(x)), np.nan)
    nearest = np.searchsorted((x[1:] + x[:-1]) / 2, grid)
    # A run that only lacks some of the points is not interpolated: the other runs know them better.
    if np.allclose(x[nearest], grid, rtol=10 * ROUNDING, atol=0):
        result[..., nearest] = values
        return result
    scaled = np.log if is_logarithmic_axis(x) and grid[0] > 0 else np.asarray
    for curve in np.ndindex(values.shape[:-1]):
        known = np.isfinite(values[curve])
        for start, stop in np.flatnonzero(np.diff(np.r_[0, known, 0])).reshape(-1, 2):
            if stop - start > 1:
                own = scaled(grid[start:stop]), values[curve][start:stop]
                spline = make_interp_spline(*own, min(degree, stop - start - 1))
                inside = within(x, (grid[start], grid[stop - 1]))
                result[curve][inside] = spline(scaled(x[inside]))
    return result
