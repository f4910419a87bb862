"""Reading a suite of mocks, and reducing it to what the Gaussian likelihood needs.

That is the sample covariance S of each design point (Morrison & Schneider 2013, Eq. 3.9) and its
degrees of freedom. Mocks that share a random seed are weighted so that the seed counts once.
Shapes have n design points, r realizations and p bins.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.core.checks import finite_array
from jaxemu.core.space import Space
from jaxemu.covariance.matrices import require_size
from jaxemu.covariance.realizations.seeds import Seeds, find_seeds

LEAST_POINTS = 3
LEAST_DOF = 12  # degrees of freedom in the whole suite
# A bin is redundant if regression on the earlier bins leaves under this share of its variance.
SMALLEST_VARIANCE = 1e-12
_MEAN_ROUNDING = 1e-13  # residuals under this share of the data are the rounding error of the mean
_LEAST_SHARE = 0.1  # a point whose mean leaves less of its mocks' weight holds copies of one mock
_SAMPLED_POINTS = 2000  # of a larger design, among which shared seeds are sought first
_WHOLE_NUMBER = 1e-3  # how near to an integer a multiple of a lattice's step must be


class Mocks(NamedTuple):
    """The scatter at each design point: rows^T rows is the sum of the residuals' outer products."""

    rows: Float[np.ndarray, "n r p"]  # padded with zeros, and never more rows than bins
    counts: Float[np.ndarray, " n"]  # degrees of freedom

    @classmethod
    def of(cls, groups: list[np.ndarray], counts: Float[np.ndarray, " n"]) -> "Mocks":
        """From each point's residuals, (r, p)."""
        bins = groups[0].shape[1]
        rows = np.zeros((len(groups), min(max(map(len, groups)), bins), bins))
        for padded, group in zip(rows, groups, strict=True):
            padded[: len(group)] = np.linalg.qr(group, mode="r") if len(group) > bins else group
        return cls(rows, counts)

    @property
    def used(self) -> Bool[np.ndarray, " n"]:
        """The points that have any degrees of freedom."""
        return self.counts > 0

    def only(self, points: Bool[np.ndarray, " n"]) -> "Mocks":
        """The same design, with no mocks outside `points`."""
        return Mocks(self.rows * points[:, None, None], self.counts * points)

    def select(self, points: np.ndarray) -> "Mocks":
        """A smaller design, of `points` alone."""
        return Mocks(self.rows[points], self.counts[points])

    def pooled(self) -> Float[np.ndarray, "p p"]:
        """One sample covariance of all the residuals."""
        flat = self.rows.reshape(-1, self.rows.shape[-1])
        return flat.T @ flat / self.counts.sum()

    def redundant(self) -> Bool[np.ndarray, " p"]:
        """Which bins do not vary, or follow from the bins before them in every realization."""
        flat = self.rows.reshape(-1, self.rows.shape[-1])
        size = np.linalg.norm(flat, axis=0)
        redundant = size == 0
        # With more bins than degrees of freedom, the later ones would all look redundant.
        tested = np.flatnonzero(size)[: max(int(self.counts.sum()) - 2, 1)]
        unexplained = np.diag(np.linalg.qr(flat[:, tested] / size[tested], mode="r")) ** 2
        redundant[tested] = unexplained < SMALLEST_VARIANCE
        return redundant

    def fit_to(self, roots: Float[np.ndarray, "*n p p"]) -> Float[np.ndarray, "n 2"]:
        """Each point's log-likelihood and chi^2 under the covariances roots @ roots^T."""
        scale = np.linalg.norm(roots, axis=-1, keepdims=True)
        columns = self.rows.mT / scale
        if roots.ndim == 2:  # one factorisation then serves all the points
            white = np.linalg.solve(roots / scale, np.hstack(list(columns)))
            chi2 = (white**2).sum(0).reshape(len(columns), -1).sum(1)
        else:
            chi2 = (np.linalg.solve(roots / scale, columns) ** 2).sum((1, 2))
        log_det = 2 * (np.linalg.slogdet(roots / scale)[1] + np.log(scale).sum((-2, -1)))
        constant = self.rows.shape[-1] * math.log(2 * math.pi)
        return np.c_[-0.5 * (chi2 + self.counts * (log_det + constant)), chi2]


def read_mocks(realizations: Any, mean: Any, points: int) -> Mocks:
    """Check (n, n_r, p) realizations, or a ragged list, and take away the known or sample mean."""
    groups = as_groups(realizations, points)
    counts = np.array([max(len(group) - (mean is None), 0) for group in groups], float)
    rows = Mocks.of(_residuals(groups, mean), counts).rows
    size = np.array([np.linalg.norm(group, axis=0, keepdims=True) for group in groups])
    rows *= np.linalg.norm(rows, axis=1, keepdims=True) > _MEAN_ROUNDING * size
    if counts.any():
        require_varying(np.count_nonzero(rows, (0, 1)) > 0)
    if len(frozen := np.flatnonzero((counts > 0) & ~rows.any((1, 2)))):
        raise ValueError(f"The realizations at design points {frozen.tolist()} have no scatter.")
    return Mocks(rows, counts)


def require_varying(varies: Bool[np.ndarray, " p"]) -> None:
    """Refuse bins that are the same in every realization."""
    if len(constant := np.flatnonzero(~varies)):
        raise ValueError(f"Bins {constant.tolist()} do not vary between realizations: drop them.")


def _residuals(groups: list[np.ndarray], mean: Any) -> list[np.ndarray]:
    """Each point's realizations less the known mean, or else less their own."""
    if mean is None:
        return [group - group.mean(0) if len(group) else group for group in groups]
    shape = len(groups), groups[0].shape[1]
    means = finite_array(mean, "`mean`")
    if means.shape not in ((), shape[1:], shape):
        raise ValueError(f"`mean` must have shape {shape}; got {means.shape}.")
    return [group - own for group, own in zip(groups, np.broadcast_to(means, shape), strict=True)]


def as_groups(realizations: Any, points: int) -> list[np.ndarray]:
    """One checked array (r, p) for each design point, without the mocks that are wholly missing."""
    expected = "an array (points, realizations, bins) or a list of arrays (realizations, bins)"
    if not np.iterable(realizations) or isinstance(realizations, str):
        raise ValueError(f"`realizations` must be {expected}.")
    groups = [_present(group, f"realizations[{i}]") for i, group in enumerate(realizations)]
    if len(groups) != points:
        raise ValueError(
            f"There are {points} design points but {len(groups)} sets of realizations."
        )
    for index, group in enumerate(groups):
        if group.ndim != 2 or group.shape[1] == 0:
            hint = " For one mock at each point, pass y[:, None]." if group.ndim == 1 else ""
            raise ValueError(
                f"`realizations` must be {expected}; realizations[{index}] has shape "
                f"{group.shape}.{hint}"
            )
        if group.shape[1] != groups[0].shape[1]:
            raise ValueError(
                f"realizations[{index}] has {group.shape[1]} bins, "
                f"but realizations[0] has {groups[0].shape[1]}."
            )
    require_size(points, groups[0].shape[1])
    return groups


def _present(group: Any, label: str) -> np.ndarray:
    """One point's mocks in float64. A mock of nothing but NaN is a failed run, and is dropped."""
    try:
        array = group if type(group) is np.ndarray else np.ma.asarray(group)
        array = np.ma.filled(array.astype(float, casting="same_kind"), np.nan)
    except (TypeError, ValueError):
        return finite_array(group, label)  # which says what is wrong
    missing = np.isnan(array)
    if array.ndim != 2 or not missing.any():
        return finite_array(array, label)
    failed = missing.sum(1) == array.shape[1]
    if len(gaps := np.argwhere(missing & ~failed[:, None])):
        raise ValueError(
            f"{label} has a missing value (NaN or masked) at index {gaps[0].tolist()}. A "
            "covariance needs whole mocks: drop that bin, or make the mock all NaN to leave it out."
        )
    return finite_array(array[~failed], label)


Chosen = Bool[np.ndarray, " mocks"]


class Suite(NamedTuple):
    """The design points that have degrees of freedom, with their mocks and seeds."""

    theta: Float[np.ndarray, "n d"]
    mocks: Mocks
    residuals: list[Float[np.ndarray, "r p"]]
    own_mean: bool  # whether the residuals are about each point's sample mean
    seeds: Seeds | None  # None if every mock has its own

    def part(self, chosen: Chosen, seeds: Seeds, among: Chosen | None = None) -> Mocks:
        """The `chosen` mocks, weighted so that each seed counts once.

        With `among`, the result is what they add to the other mocks of that set. They then share
        the others' sample mean, and spend no degree of freedom on one of their own.
        """
        weights = seeds.weights(chosen)
        others = np.zeros(len(chosen)) if among is None else seeds.weights(among) * ~chosen
        counts = np.bincount(seeds.point, weights)
        if self.own_mean:
            counts -= seeds.spent_on_means(weights + others) - seeds.spent_on_means(others)
        ends = np.cumsum([len(group) for group in self.residuals])[:-1]
        by_point = zip(self.residuals, np.split(weights, ends), np.split(others, ends), strict=True)
        rows = [_weighted_rows(*point, self.own_mean) for point in by_point]
        counts[counts < _LEAST_SHARE * np.bincount(seeds.point, weights)] = 0
        rows = [own * (count > 0) for own, count in zip(rows, counts, strict=True)]
        return Mocks.of(rows, counts)


def read_suite(space: Space, theta: np.ndarray, realizations: Any, mean: Any) -> Suite:
    """Check the mocks and find their seeds; ValueError if they cannot determine a covariance."""
    groups = as_groups(realizations, len(theta))
    mocks = read_mocks(groups, mean, len(theta))
    used = np.flatnonzero(mocks.counts)
    if len(used) < LEAST_POINTS or mocks.counts.sum() < LEAST_DOF:
        raise ValueError(
            f"The fit needs {LEAST_DOF} degrees of freedom over {LEAST_POINTS} design points; "
            f"these have {mocks.counts.sum():.0f} over {len(used)}. Without `mean`, each point "
            "spends one realization on its own mean."
        )
    residuals = _residuals(groups, mean)
    residuals = [residuals[i] for i in used]
    own_mean = mean is None
    dithered = _residuals(_dithered(residuals, np.concatenate(groups)), None if own_mean else 0)
    seeds = _seeds_of(space.to_unit(theta[used]), dithered, own_mean)
    suite = Suite(theta[used], mocks.select(used), residuals, own_mean, seeds)
    if seeds is None:
        return suite
    mocks = suite.part(np.ones(len(seeds.labels), bool), seeds)
    if round(mocks.counts.sum()) < LEAST_DOF:
        raise ValueError(
            f"These {len(seeds.labels)} mocks share {len(np.unique(seeds.labels))} random seeds, "
            f"so they hold only {mocks.counts.sum():.0f} degrees of freedom, and the fit needs "
            f"{LEAST_DOF}. Run more seeds, or give each design point seeds of its own."
        )
    if len(copied := used[mocks.counts == 0]):
        raise ValueError(f"The mocks at design points {copied.tolist()} all repeat one seed.")
    return suite._replace(mocks=mocks)


def _seeds_of(unit: np.ndarray, residuals: list[np.ndarray], own_mean: bool) -> Seeds | None:
    """`find_seeds`, whose cost grows as n^2. A large design is searched only if a sample shares."""
    if len(unit) > _SAMPLED_POINTS:
        # The points with the most mocks come first, and the others in random order.
        ties = np.random.default_rng(0).random(len(unit))
        sample = np.sort(np.argsort(ties - [len(own) for own in residuals])[:_SAMPLED_POINTS])
        if find_seeds(unit[sample], [residuals[i] for i in sample], own_mean) is None:
            return None
    return find_seeds(unit, residuals, own_mean)


def _dithered(residuals: list[np.ndarray], values: np.ndarray) -> list[np.ndarray]:
    """The residuals, with uniform noise of one step added to bins that hold counts.

    Small counts often agree exactly, which would look like a shared seed. Counts that were divided
    by a volume have their own step at each point.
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
    """Each bin's smallest gap between values, and a vote on whether the bin holds counts.

    The vote is 1 if the other gaps are multiples of that one, -1 if not, and 0 if there are none.
    """
    gaps = np.diff(np.sort(values, axis=0), axis=0)
    step = np.where(gaps > 0, gaps, gaps.max(0, initial=0)).min(0, initial=np.inf)
    multiples = gaps / np.where(step > 0, step, 1)
    regular = (abs(multiples - multiples.round()) < _WHOLE_NUMBER).all(0)
    return np.nan_to_num(step, posinf=0), np.where(regular, 1, -1) * ((gaps > 0).sum(0) > 1)


def _weighted_rows(
    residuals: Float[np.ndarray, "r p"], weights: np.ndarray, others: np.ndarray, own_mean: bool
) -> Float[np.ndarray, "rows p"]:
    """Rows whose outer products are what mocks of these `weights` add to those of `others`."""
    if not (own_mean and weights.any()):
        return (residuals * np.sqrt(weights)[:, None])[weights > 0]
    centre = np.average(residuals, 0, weights)
    rows = ((residuals - centre) * np.sqrt(weights)[:, None])[weights > 0]
    if not others.any():
        return rows
    contrast = centre - np.average(residuals, 0, others)
    return np.vstack([rows, contrast / np.sqrt(1 / weights.sum() + 1 / others.sum())])
