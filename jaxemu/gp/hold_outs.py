"""Which runs must be held out together, and their prediction from the others in closed form.

A new point has no near copy among the runs, and shares no parameter's value with them. A held-out
run stands for a new point only if the runs that would give it away are held out with it.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import solve_triangular
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from jaxemu._jax.tracing import AnyArray
from jaxemu.gp.process import GaussianProcess, Hyperparameters, solve, spans

# Runs are near copies within this share of the usual distance from a new point to its nearest run.
NEAR_COPY = 0.35
# The same for one parameter: values as close as this are one level.
SAME_LEVEL = 0.1
NEVER = -1
_FOLDED_WAYS = 3

# Each row divides the runs into sets, by a label. The first row joins near copies. Each further row
# joins the runs on one level of a parameter, and marks its two outer levels NEVER.
HoldOuts = Int[np.ndarray, "ways n"]


def hold_outs(unit: Float[np.ndarray, "n d"]) -> HoldOuts:
    """The ways in which to hold out the runs of a design in the unit cube."""
    copies = near_copies(unit)
    distinct = np.unique(copies)
    partitions: dict[bytes, np.ndarray] = {}
    for column in unit.T if unit.shape[1] > 1 else ():
        levels = levels_of(column)
        sharing = np.bincount(levels[distinct])[levels[distinct]] > 1
        if sharing.mean() <= 0.5:
            continue
        by_first_run = np.unique(levels, return_index=True)[1][levels]
        # Without an outer level the others would extrapolate, which no new point asks of them.
        inner = np.where((levels == 0) | (levels == levels.max()), NEVER, levels)
        # Parameters that change together, as in one hypercube at several redshifts, have no order.
        key = by_first_run.tobytes()
        partitions[key] = levels if key in partitions else inner
    return np.array([copies, *(own for own in partitions.values() if own.max() > NEVER)])


def folds_of(ways: HoldOuts, folds: int, seed: int = 0) -> Int[np.ndarray, "ways n"]:
    """The fold in which each run is held out in each way, or NEVER. A set is never split.

    Fold f leaves out the runs `(result == f).any(0)`.
    """
    sets = np.full(ways.shape, NEVER)
    # Levels of many parameters at once would leave too few runs.
    finest = sorted(range(1, len(ways)), key=lambda way: -len(set(ways[way])))[:_FOLDED_WAYS]
    for way in finest:
        sets[way] = np.where(ways[way] == NEVER, NEVER, sets.max() + 1 + ways[way])
    on_no_level = (sets == NEVER).all(0)
    sets[0] = np.where(on_no_level, sets.max() + 1 + ways[0], NEVER)

    fold_of_set = np.full(sets.max() + 2, NEVER)  # the last entry serves NEVER
    shuffled = np.random.default_rng(seed).permutation(np.unique(sets[sets != NEVER]))
    for fold, own in enumerate(np.array_split(shuffled, folds)):
        fold_of_set[own] = fold
    result = fold_of_set[sets]
    result[0] = result.max(0)
    return result


def usual_distance(unit: Float[np.ndarray, "n d"]) -> float:
    """The median distance from a point in the box around the runs to the nearest of them."""
    points = np.random.default_rng(2009).uniform(unit.min(0), unit.max(0), (256, unit.shape[1]))
    return float(np.median(cdist(points, unit).min(1)))


def near_copies(unit: Float[np.ndarray, "n d"]) -> Int[np.ndarray, " n"]:
    """For each run, the first run of which it is a near copy; that may be itself."""
    radius = NEAR_COPY * usual_distance(unit)
    first = np.full(len(unit), NEVER)
    for run in range(len(unit)):
        if first[run] == NEVER:
            close = cdist(unit[run, None], unit[run:])[0] <= radius
            first[run:][close & (first[run:] == NEVER)] = run
    return first


def same_runs(points: Float[np.ndarray, "a d"], runs: Float[np.ndarray, "n d"]) -> np.ndarray:
    """For each point, the run at the same place up to rounding in a file, or else NEVER."""
    # Closer than all but one in 10,000 of the points in the domain
    share = min(1e-4 ** (1 / runs.shape[1]), 0.05)
    radius = max(share * usual_distance(runs), 1e-6)
    distance, nearest = KDTree(runs).query(points, distance_upper_bound=radius)
    return np.where(np.isfinite(distance), nearest, NEVER)


def levels_of(values: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Number the distinct values from the lowest."""
    order = np.argsort(values)
    gaps = np.diff(values[order])
    to_nearest = (gaps**2).sum() / (4 * gaps.sum() + 1e-300)  # on average, from a new value
    return np.r_[0, np.cumsum(gaps > SAME_LEVEL * to_nearest)][np.argsort(order)]


class HeldOut(NamedTuple):
    """Predictions of the weights of held-out runs. Both are NaN where a run is never held out."""

    mean: Float[np.ndarray, "ways n q"]
    variance: Float[np.ndarray, "ways n #q"]  # with the known noise

    def hardest(self) -> tuple[Float[np.ndarray, "n q"], Float[np.ndarray, "n q"]]:
        """The mean and variance of each run, held out in the way that leaves it least certain."""
        variance = np.broadcast_to(self.variance, self.mean.shape)
        way = np.nan_to_num(variance, nan=-1.0).argmax(0, keepdims=True)
        return np.take_along_axis(self.mean, way, 0)[0], np.take_along_axis(variance, way, 0)[0]


def held_out(
    kernel: str,
    hyper: Hyperparameters,
    x: Float[AnyArray, "n d"],
    weights: Float[np.ndarray, "n q"],
    noise: Float[AnyArray, " n"],
    ways: HoldOuts,
) -> HeldOut:
    """Predict each set of runs from all the others, under one group's kernel. Needs float64.

    The residuals of a set B are alpha_B times their covariance, which is the inverse of the block
    (B, B) of K^-1. For one run that is Eq. 5.12 of Rasmussen & Williams.
    """
    alpha, whitener = jax.device_get(solve(kernel, hyper, x, weights, noise)[0])
    variance = np.where(ways == NEVER, np.nan, 1 / np.einsum("ij,ij->j", whitener, whitener))
    residual = variance[..., None] * alpha
    for way, labels in enumerate(ways):
        for label in np.flatnonzero(np.bincount(labels[labels != NEVER]) > 1):
            rows = np.flatnonzero(labels == label)
            # The block itself is too ill-conditioned to form.
            factor = np.linalg.qr(whitener[:, rows], mode="r")
            root = solve_triangular(factor, np.eye(len(rows)), check_finite=False)
            variance[way, rows] = (root**2).sum(1)
            residual[way, rows] = root @ (root.T @ alpha[rows])
    return HeldOut(weights - residual, variance[..., None])


def held_out_of_groups(
    process: GaussianProcess,
    weights: Float[np.ndarray, "n q"],
    noise: Float[np.ndarray, "groups n"],
    ways: HoldOuts,
) -> HeldOut:
    """`held_out` for each component under its own group's kernel."""
    mean, variance = np.empty((2, len(ways), *weights.shape))
    for group, span in enumerate(spans(process.sizes)):
        own = held_out(process.kernel, process.hyper[group], process.x, weights, noise[group], ways)
        mean[..., span] = own.mean[..., span]
        variance[..., span] = own.variance
    return HeldOut(mean, variance)
