"""Which runs must be held out together, and their prediction from the others in closed form.

Held-out errors should be like the errors at a new point. A new point has no near copy among the
runs, and shares no parameter's value with them. So a run is held out together with its near copies.
On a grid it is also held out with its whole level: all the runs with its value of one parameter.

Each such division of the runs into sets is a "way". Most designs have one way, and it is ordinary
leave-one-out. A grid has one more way for each parameter.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import solve_triangular
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from jaxemu._jax.tracing import AnyArray
from jaxemu.gp.algebra import Conditioned
from jaxemu.gp.process import Hyperparameters, solve, spans

# Runs are near copies within this fraction of the usual distance from a new point to a run.
NEAR_COPY = 0.35
# The same fraction along one parameter: values as close as this are one level.
SAME_LEVEL = 0.1
NEVER = -1  # the label of a run that is not held out, and the index of a run that is not found
_FOLDED_WAYS = 3  # to hold out levels of more parameters at once would leave too few runs
_MOST_LEVELS = 200  # a parameter with more values is as good as continuous
_CANDIDATES_PER_RUN = 4  # `spread_runs` chooses among this many for each that it returns

# One row for each way, in which runs with the same label are held out together. The first row joins
# near copies. Each further row joins the runs on each level of one parameter.
HoldOuts = Int[np.ndarray, "ways n"]


def hold_outs(unit: Float[np.ndarray, "n d"]) -> HoldOuts:
    """The ways in which to hold out the runs of a design in the unit cube."""
    copies = near_copies(unit)
    if unit.shape[1] == 1:
        return copies[None]
    distinct = np.unique(copies)
    ways: dict[bytes, np.ndarray] = {}
    for column in unit.T:
        levels = levels_of(column)
        shares_a_level = np.bincount(levels[distinct])[levels[distinct]] > 1
        if shares_a_level.mean() <= 0.5 or levels.max() >= _MOST_LEVELS:
            continue
        # The two outer levels stay in, since no new point needs an extrapolation past them.
        inner = np.where((levels == 0) | (levels == levels.max()), NEVER, levels)
        # Several parameters can divide the runs alike, as one hypercube at several redshifts does.
        # They then share one way, and no level is an outer one.
        division = np.unique(levels, return_index=True)[1][levels].tobytes()
        ways[division] = levels if division in ways else inner
    return np.array([copies, *(labels for labels in ways.values() if labels.max() > NEVER)])


def folds_of(ways: HoldOuts, folds: int, seed: int = 0) -> Int[np.ndarray, "ways n"]:
    """Deal the sets of runs into folds: the fold that holds out each run in each way, or NEVER.

    Fold f leaves out the runs `(result == f).any(0)`. A set is never split.
    """
    # Give every set a label of its own, for the parameters with the most levels first.
    sets = np.full(ways.shape, NEVER)
    finest = sorted(range(1, len(ways)), key=lambda way: -len(set(ways[way])))[:_FOLDED_WAYS]
    for way in finest:
        sets[way] = np.where(ways[way] == NEVER, NEVER, sets.max() + 1 + ways[way])
    on_no_level = (sets == NEVER).all(0)
    sets[0] = np.where(on_no_level, sets.max() + 1 + ways[0], NEVER)

    fold_of_set = np.full(sets.max() + 2, NEVER)  # NEVER, as an index, finds the spare last entry
    shuffled = np.random.default_rng(seed).permutation(np.unique(sets[sets != NEVER]))
    for fold, labels in enumerate(np.array_split(shuffled, folds)):
        fold_of_set[labels] = fold
    result = fold_of_set[sets]
    result[0] = result.max(0)
    return result


def usual_distance(unit: Float[np.ndarray, "n d"]) -> float:
    """The median distance to the nearest run, from 256 random points in the box around the runs."""
    points = np.random.default_rng(2009).uniform(unit.min(0), unit.max(0), (256, unit.shape[1]))
    return float(np.median(cdist(points, unit).min(1)))


def near_copies(unit: Float[np.ndarray, "n d"]) -> Int[np.ndarray, " n"]:
    """For each run, the first run of which it is a near copy. That may be the run itself."""
    radius = NEAR_COPY * usual_distance(unit)
    tree = KDTree(unit)
    first = np.arange(len(unit))
    has_copy = np.isfinite(tree.query(unit, [2], distance_upper_bound=radius + 1e-12)[0][:, 0])
    first[has_copy] = NEVER
    for run in np.flatnonzero(has_copy):
        if first[run] == NEVER:
            close = np.array(tree.query_ball_point(unit[run], radius))
            first[close[first[close] == NEVER]] = run
    return first


def spread_runs(
    points: Float[np.ndarray, "n d"], most: int, candidates: int | None = None
) -> Int[np.ndarray, " kept"]:
    """At most so many of the rows, each the farthest from those before it.

    A random choice would leave holes, and would waste runs wherever the design is dense.
    """
    if len(points) <= most:
        return np.arange(len(points))
    # Among too many candidates, the farthest would all lie on the faces of the domain.
    rows = np.random.default_rng(0).permutation(len(points))[
        : candidates or _CANDIDATES_PER_RUN * most
    ]
    kept = farthest_points(points[rows], 1, most)
    return np.sort(rows[kept])


def farthest_points(points: Float[np.ndarray, "n d"], first: int, total: int) -> list[int]:
    """The `first` rows, and then each time the row farthest from those chosen, up to `total`."""
    chosen = list(range(first))
    distance = np.full(len(points), np.inf)
    for index in range(total - 1):
        latest = chosen[index]
        distance = np.minimum(distance, cdist(points[[latest]], points, "sqeuclidean")[0])
        distance[latest] = -1.0
        if index + 1 >= first:
            chosen.append(int(distance.argmax()))
    return chosen


def neighbourhoods(unit: Float[np.ndarray, "n d"], most: int) -> list[Int[np.ndarray, " _rows"]]:
    """The runs in compact sets of at most that size, by halving along the widest parameter."""
    parts = [np.arange(len(unit))]
    while len(parts[0]) > most:
        ordered = (rows[np.argsort(unit[rows, unit[rows].std(0).argmax()])] for rows in parts)
        parts = [half for rows in ordered for half in np.array_split(rows, 2)]
    return parts


def same_runs(points: Float[np.ndarray, "a d"], runs: Float[np.ndarray, "n d"]) -> np.ndarray:
    """For each point, the run at the same place up to rounding in a file, or else NEVER."""
    # About one random point in 10,000 would lie this close to a run by chance.
    fraction = min(1e-4 ** (1 / runs.shape[1]), 0.05)
    radius = max(fraction * usual_distance(runs), 1e-6)
    distance, nearest = KDTree(runs).query(points, distance_upper_bound=radius)
    return np.where(np.isfinite(distance), nearest, NEVER)


def levels_of(values: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """The level of each value of one parameter, counted from 0 for the lowest."""
    order = np.argsort(values)
    gaps = np.diff(values[order])
    # A new value falls in a gap in proportion to its length, on average a quarter of it from a run.
    mean_distance = (gaps**2).sum() / (4 * gaps.sum() + 1e-300)
    return np.r_[0, np.cumsum(gaps > SAME_LEVEL * mean_distance)][np.argsort(order)]


class HeldOut(NamedTuple):
    """Predictions of the weights of held-out runs. Both are NaN where a run is never held out."""

    mean: Float[np.ndarray, "ways n q"]
    variance: Float[np.ndarray, "ways n #q"]  # includes the known noise

    @classmethod
    def of(cls, solved: Conditioned, weights: AnyArray, ways: HoldOuts) -> "HeldOut":
        """Predict each set of runs from all the others, given the posterior of their `weights`.

        The residuals of a set B have the covariance C = ((K^-1)_BB)^-1, and are equal to C alpha_B.
        For a set of one run that is Eq. 5.12 of Rasmussen & Williams (2006).
        """
        alpha, whitener = jax.device_get(solved)
        variance = np.where(ways == NEVER, np.nan, 1 / np.einsum("ij,ij->j", whitener, whitener))
        residual = variance[..., None] * alpha
        for way, labels in enumerate(ways):
            for label in np.flatnonzero(np.bincount(labels[labels != NEVER]) > 1):
                rows = np.flatnonzero(labels == label)
                # (K^-1)_BB is too ill-conditioned to form, so C comes from its triangular factor.
                factor = np.linalg.qr(whitener[:, rows], mode="r")
                root = solve_triangular(factor, np.eye(len(rows)), check_finite=False)
                variance[way, rows] = (root**2).sum(1)
                residual[way, rows] = root @ (root.T @ alpha[rows])
        return cls(weights - residual, variance[..., None])

    def inflated(self, weights: Float[np.ndarray, "n q"], factor: Any) -> "HeldOut":
        """The predictions of these `weights`, with their squared errors `factor` times larger."""
        return self._replace(mean=weights + np.sqrt(factor) * (self.mean - weights))

    def hardest(self) -> tuple[Float[np.ndarray, "n q"], Float[np.ndarray, "n q"]]:
        """The mean and variance of each run, held out in the way that gives the most variance."""
        variance = np.broadcast_to(self.variance, self.mean.shape)
        way = np.nan_to_num(variance, nan=-1.0).argmax(0, keepdims=True)
        return np.take_along_axis(self.mean, way, 0)[0], np.take_along_axis(variance, way, 0)[0]


def held_out(
    kernel: str, hyper: Hyperparameters, x: AnyArray, weights: AnyArray, noise: Any, ways: HoldOuts
) -> HeldOut:
    """`HeldOut.of` under one group's kernel, for runs at `x` with `noise`. Needs float64."""
    return HeldOut.of(solve(kernel, hyper, x, weights, noise)[0], weights, ways)


def held_out_of_groups(
    kernel: str,
    hyper: Hyperparameters,
    sizes: Sequence[int],
    x: AnyArray,
    weights: np.ndarray,
    noise: Float[np.ndarray, "groups n"],
    ways: HoldOuts,
) -> HeldOut:
    """`held_out` for each component, under its own group's kernel."""
    mean, variance = np.empty((2, len(ways), *weights.shape))
    for group, span in enumerate(spans(sizes)):
        own = held_out(kernel, hyper[group], x, weights, noise[group], ways)
        mean[..., span] = own.mean[..., span]
        variance[..., span] = own.variance
    return HeldOut(mean, variance)
