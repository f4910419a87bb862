"""A suite of mocks, reduced to `Mocks` with each random seed counted once."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.core.space import Space
from jaxemu.covariance.realizations.mocks import Mocks, as_groups, read_mocks, residuals_of
from jaxemu.covariance.realizations.seeds import Seeds, find_seeds

LEAST_POINTS = 3
LEAST_FREEDOM = 12

Chosen = Bool[np.ndarray, " mocks"]


class Suite(NamedTuple):
    """The design points that say something about the covariance, and their mocks."""

    theta: Float[np.ndarray, "n d"]
    mocks: Mocks
    residuals: list[Float[np.ndarray, "r p"]]
    own_mean: bool  # whether the residuals are about each point's sample mean
    seeds: Seeds | None  # None if every mock has its own

    def part(self, chosen: Chosen, seeds: Seeds, among: Chosen | None = None) -> Mocks:
        """What the `chosen` mocks say alone; or what they add to the others of `among`.

        In the second case they share the others' mean, and so spend nothing on one of their own.
        """
        weights = seeds.weights(chosen)
        others = np.zeros(len(chosen)) if among is None else seeds.weights(among) * ~chosen
        counts = np.bincount(seeds.point, weights)
        if self.own_mean:
            counts -= seeds.spent_on_means(weights + others) - seeds.spent_on_means(others)
        ends = np.cumsum([len(group) for group in self.residuals])[:-1]
        by_point = zip(self.residuals, np.split(weights, ends), np.split(others, ends), strict=True)
        rows = [_weighted_rows(*point, self.own_mean) for point in by_point]
        counts[counts < 0.1 * np.bincount(seeds.point, weights)] = 0  # one mock, or its copies
        return Mocks.of(
            [own * (count > 0) for own, count in zip(rows, counts, strict=True)], counts
        )


def read_suite(space: Space, theta: np.ndarray, realizations: Any, mean: Any) -> Suite:
    """Check the mocks and find their seeds; ValueError if they cannot determine a covariance."""
    groups = as_groups(realizations, len(theta))
    mocks = read_mocks(groups, mean, len(theta))
    used = np.flatnonzero(mocks.counts)
    if len(used) < LEAST_POINTS or mocks.counts.sum() < LEAST_FREEDOM:
        raise ValueError(
            f"The fit needs {LEAST_FREEDOM} degrees of freedom over {LEAST_POINTS} design points; "
            f"these have {mocks.counts.sum():.0f} over {len(used)}. Without `mean`, each point "
            "spends one realization on its own mean."
        )
    residuals = residuals_of(groups, mean)
    residuals = [residuals[i] for i in used]
    smoothed = residuals_of(
        _dithered(residuals, np.concatenate(groups)), None if mean is None else 0
    )
    seeds = find_seeds(space.to_unit(theta[used]), smoothed, mean is None)
    suite = Suite(theta[used], mocks.select(used), residuals, mean is None, seeds)
    if seeds is None:
        return suite
    mocks = suite.part(np.ones(len(seeds.labels), bool), seeds)
    if round(mocks.counts.sum()) < LEAST_FREEDOM:
        raise ValueError(
            f"These {len(seeds.labels)} mocks share {len(np.unique(seeds.labels))} random seeds, "
            f"so they hold only {mocks.counts.sum():.0f} degrees of freedom, and the fit needs "
            f"{LEAST_FREEDOM}. Run more seeds, or give each design point seeds of its own."
        )
    if len(copied := used[mocks.counts == 0]):
        raise ValueError(f"The mocks at design points {copied.tolist()} all repeat one seed.")
    return suite._replace(mocks=mocks)


def _dithered(residuals: list[np.ndarray], values: np.ndarray) -> list[np.ndarray]:
    """Spread counts over the steps between them, or small ones would often agree exactly.

    Counts that were divided by a volume have a step of their own at each point.
    """
    steps, votes = map(np.array, zip(*map(_lattice, residuals), strict=True))
    steps = np.where(steps > 0, steps, steps.max(0))
    steps = np.where(votes.sum(0) > 0, steps, _lattice(values)[0])
    rng = np.random.default_rng(0)
    return [
        group + step * rng.uniform(-0.5, 0.5, group.shape)
        for group, step in zip(residuals, steps, strict=True)
    ]


def _lattice(values: Float[np.ndarray, "r p"]) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's smallest gap; and 1 if its other gaps are multiples, -1 if not, 0 for none."""
    gaps = np.diff(np.sort(values, axis=0), axis=0)
    step = np.where(gaps > 0, gaps, gaps.max(0, initial=0)).min(0, initial=np.inf)
    multiples = gaps / np.where(step > 0, step, 1)
    regular = (abs(multiples - multiples.round()) < 1e-3).all(0)
    return np.nan_to_num(step, posinf=0), np.where(regular, 1, -1) * ((gaps > 0).sum(0) > 1)


def _weighted_rows(
    residuals: Float[np.ndarray, "r p"], weights: np.ndarray, others: np.ndarray, own_mean: bool
) -> Float[np.ndarray, "rows p"]:
    """Rows whose outer products are what `weights` add to the sum of squares of `others`."""
    if not (own_mean and weights.any()):
        return (residuals * np.sqrt(weights)[:, None])[weights > 0]
    centre = np.average(residuals, 0, weights)
    rows = ((residuals - centre) * np.sqrt(weights)[:, None])[weights > 0]
    if not others.any():
        return rows
    contrast = centre - np.average(residuals, 0, others)
    return np.vstack([rows, contrast / np.sqrt(1 / weights.sum() + 1 / others.sum())])
