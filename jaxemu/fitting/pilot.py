"""A quick regression of each output on its own, before there is a basis.

It tells how well an output can be predicted without help or harm from the others, and gives a
first value for each gap. Each output takes the best of a short list of kernels and nuggets.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.distance import cdist

from jaxemu.fitting.estimate import TINY

MOST_RUNS = 512  # a larger design is split up, or sampled
_BETAS = (0.2, 1.5, 10.0)  # the inverse squared length scale, times the number of parameters
_NUGGETS = (1e-10, 1e-8, 1e-6, 1e-4, 3e-3, 0.1, 3.0)  # for a kernel of unit variance
_MOST_ENTRIES = 2**22  # in any array that is made for several outputs at once


class Pilot(NamedTuple):
    """The regression of m outputs."""

    filled: Float[np.ndarray, "n m"]  # the outputs, with each gap predicted from the other runs
    error: Float[np.ndarray, " m"]  # the rms error at held-out runs
    variance: Float[np.ndarray, "n m"]  # of the prediction in each gap, and 0 elsewhere


def regress(
    unit: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, "n m"],
    others: Sequence[Float[np.ndarray, "n _f"]] = (),
) -> Pilot:
    """Regress outputs that may hold NaN, each with two values or more.

    Kernels are tried on the `unit` cube, and on any `others`: coordinates that vary as much.
    """
    missing = np.isnan(y)
    mean = np.nanmean(y, axis=0)
    size = np.nanmax(abs(y - mean), axis=0) + TINY
    standard = np.where(missing, 0.0, (y - mean) / size)
    filled, variance = np.zeros((2, *y.shape))
    error = np.full(y.shape[1], np.inf)
    precisions = list(_precisions([unit, *others]))
    # Outputs with like numbers of gaps are solved together.
    order = np.argsort(missing.sum(0), kind="stable")
    at_once = max(1, _MOST_ENTRIES // (len(y) * (1 + missing.sum(0).max())))
    for columns in np.array_split(order, -(-len(order) // at_once)):
        for precision in precisions:
            own = _conditional(precision, standard[:, columns], missing[:, columns])
            better = own[1] < error[columns]
            for whole, part in zip((filled, error, variance), own, strict=True):
                whole[..., columns[better]] = part[..., better]
    filled = np.where(missing, mean + size * filled, y)
    return Pilot(filled, size * error, size**2 * variance)


def _precisions(coordinates: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The inverse covariance of the runs, for each kernel and each nugget."""
    centred = coordinates[0] - coordinates[0].mean(0)
    trend = 1 + centred @ centred.T / ((centred**2).sum(1).mean() + TINY)
    for x, beta in itertools.product(coordinates, _BETAS):
        kernel = np.exp(-beta / x.shape[1] * cdist(x, x, "sqeuclidean"))
        eigenvalues, axes = np.linalg.eigh(kernel + trend)
        for nugget in _NUGGETS:
            yield (axes / (eigenvalues.clip(0) + nugget)) @ axes.T


def _conditional(
    precision: np.ndarray, y: Float[np.ndarray, "n m"], missing: Bool[np.ndarray, "n m"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A `Pilot`'s fields under one precision Q. `y` is zero in the gaps.

    The gaps g of an output have the mean -(Q_gg)^-1 (Q y)_g and the covariance (Q_gg)^-1. The other
    runs then have the precision Q - Q_.g (Q_gg)^-1 Q_g., whose diagonal gives leave-one-out.
    """
    # Each output's list of gaps is padded with other runs, whose rows are then blanked.
    gaps = np.argsort(~missing, axis=0, kind="stable")[: missing.sum(0).max()].T
    real = np.take_along_axis(missing.T, gaps, axis=1)
    rows = precision[gaps] * real[..., None]
    block = np.take_along_axis(rows, gaps[:, None], axis=2) * real[:, None]
    covariance = np.linalg.inv(block + np.eye(gaps.shape[1]) * ~real[:, None])
    gain = covariance @ rows
    in_gaps = np.zeros((2, *y.T.shape))
    np.put_along_axis(in_gaps[0], gaps, -(gain @ y.T[..., None])[..., 0], axis=1)
    np.put_along_axis(in_gaps[1], gaps, real * np.einsum("mgg->mg", covariance), axis=1)

    filled = y + in_gaps[0].T
    diagonal = np.diag(precision)[:, None] - np.einsum("mgn,mgn->nm", rows, gain)
    diagonal = np.where(missing, np.nan, abs(diagonal) + TINY)
    squares = (precision @ filled / diagonal) ** 2
    amplitude = np.nanmean(squares * diagonal, axis=0)
    return filled, np.sqrt(np.nanmean(squares, axis=0)), amplitude * abs(in_gaps[1].T)
