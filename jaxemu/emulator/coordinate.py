"""The coordinate x of an output's last axis, and interpolation along it."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float
from scipy.interpolate import make_interp_spline

from jaxemu._jax.precision import product
from jaxemu._jax.tracing import namespace
from jaxemu.core.checks import as_floats, finite_array, range_guard, within
from jaxemu.numerics.spline import Spline


def checked_coordinate(x: ArrayLike, points: int, label: str = "x") -> Float[np.ndarray, " points"]:
    """`x` as float64, or a ValueError unless it holds one distinct number for each point."""
    values = finite_array(x, label)
    if values.shape != (points,):
        raise ValueError(
            f"{label} must hold one number for each of the {points} points on the outputs' last "
            f"axis; got shape {values.shape}."
        )
    distinct, counts = np.unique(values, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"{label} repeats the value {distinct[counts.argmax()]:g}. Give each curve its own "
            "row of the outputs."
        )
    return values


def is_logarithmic_axis(x: Float[np.ndarray, " points"]) -> bool:
    """Whether the points are more evenly spaced in ln x than in x."""
    if len(x) < 3 or x.min() <= 0:
        return False
    in_x, in_log = (np.diff(np.sort(values)) for values in (x, np.log(x)))
    return bool(np.log(in_log).std() < np.log(in_x).std())


class Interpolation:
    """The linear map from curves at the points `x` to the points `new`, by cubic splines.

    The splines are in x or in ln x, whichever spaces the points more evenly. Each curve's spline
    passes through its `known` points only. A new point outside them, or in a gap, is not `reached`.
    """

    def __init__(
        self, x: Float[np.ndarray, " points"], known: Bool[np.ndarray, "curves points"], new: Any
    ) -> None:
        new = as_floats(new, "x")
        guard = range_guard("x", new, (x.min(), x.max()))
        self._new = (new * guard).ravel()
        self._x = x
        self._is_logarithmic = is_logarithmic_axis(x)
        self._curves = len(known)
        # Curves with the same known points share their splines, one for each unbroken stretch.
        order = np.argsort(x)
        patterns, pattern_of = np.unique(known[:, order], axis=0, return_inverse=True)
        self._stretches = [
            (pattern_of == index, order[start:stop])
            for index, pattern in enumerate(patterns)
            for start, stop in np.flatnonzero(np.diff(np.r_[0, pattern, 0])).reshape(-1, 2)
        ]

    @property
    def reached(self) -> Bool[Any, "curves new"]:
        """Which of the new points each curve has a value at."""
        each = (own[:, None] & self._inside(points) for own, points in self._stretches)
        return sum(each, np.zeros((self._curves, len(self._new)))) > 0

    def __call__(self, values: Float[Any, "rows curves points"]) -> Float[Any, "rows curves new"]:
        total = 0 * values[..., :1] * self._new  # NaN at a traced point outside the range
        for own, points in self._stretches:
            spline = Spline(self._scaled(self._x[points]))
            weights = spline.weights(self._scaled(self._new)) * self._inside(points)[:, None]
            total = total + own[:, None] * product(values[..., points], weights.T)
        return total

    def error(self, values: Float[np.ndarray, "rows curves points"]) -> Float[Any, "curves new"]:
        """The error of the interpolation, in quadrature over the rows.

        Midway between two points it is taken as the difference from a spline of another degree.
        It falls to zero at the points themselves.
        """
        xp = namespace(self._new)
        new = self._scaled(self._new)
        total = np.zeros((self._curves, len(new)))
        for own, points in self._stretches:
            if len(points) < 3:
                continue
            nodes = self._scaled(self._x[points])
            middles = (nodes[1:] + nodes[:-1]) / 2
            cubic, other = (
                make_interp_spline(nodes, values[..., points], degree, axis=-1)(middles)
                for degree in (min(3, len(points) - 1), 5 if len(points) > 5 else 1)
            )
            midway = xp.asarray(np.hypot.reduce(cubic - other))
            interval = xp.clip(xp.searchsorted(nodes, new) - 1, 0, len(middles) - 1)
            offset = 2 * (new - xp.asarray(middles)[interval]) / xp.diff(nodes)[interval]
            shape = xp.maximum(1 - offset**2, 0) * self._inside(points)
            total = total + own[:, None] * midway[:, interval] * shape
        return total

    def _scaled(self, x: Any) -> Any:
        return namespace(x).log(x) if self._is_logarithmic else x

    def _inside(self, points: np.ndarray) -> Any:
        return within(self._new, (self._x[points[0]], self._x[points[-1]]))
