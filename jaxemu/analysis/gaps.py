"""Statistics over runs that pass over missing values. They are NaN where no run has a value.

NumPy's own warn of each empty output, and its quantiles take the outputs one at a time.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int


def count(values: np.ndarray, axis: int | None = 0) -> Int[np.ndarray, "*shape"]:
    return np.sum(~np.isnan(values), axis)


def mean(values: np.ndarray, axis: int | None = 0) -> Float[np.ndarray, "*shape"]:
    with np.errstate(invalid="ignore"):
        return np.sum(values, axis, where=~np.isnan(values)) / count(values, axis)


def rms(values: np.ndarray, axis: int | None = 0) -> Float[np.ndarray, "*shape"]:
    return np.sqrt(mean(np.square(values), axis))


def spread(values: Float[np.ndarray, "n *shape"]) -> Float[np.ndarray, "*shape"]:
    """The standard deviation."""
    return rms(values - mean(values))


def largest(values: np.ndarray, axis: int | None = 0) -> Float[np.ndarray, "*shape"]:
    return np.fmax.reduce(values, axis)


def quantiles(
    values: Float[np.ndarray, "n *shape"], levels: Sequence[float]
) -> Float[np.ndarray, "levels *shape"]:
    ordered = np.sort(values, axis=0)  # with every NaN at the end
    place = np.multiply.outer(levels, np.maximum(count(values) - 1, 0))
    below = np.take_along_axis(ordered, np.floor(place).astype(int), axis=0)
    above = np.take_along_axis(ordered, np.ceil(place).astype(int), axis=0)
    return below + (place % 1) * (above - below)
