"""Realizations at each design point, reduced to what the Gaussian likelihood sees of them."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.core.checks import finite_array
from jaxemu.covariance.matrices import require_size

SMALLEST_VARIANCE = 1e-12  # that earlier bins may leave of a bin's own


class Mocks(NamedTuple):
    """At each design point, rows^T rows is the sum of the residuals' outer products."""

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
        """The same design, with nothing at the other points."""
        return Mocks(self.rows * points[:, None, None], self.counts * points)

    def select(self, points: np.ndarray) -> "Mocks":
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
        # Past the degrees of freedom any bin follows from those before it.
        tested = np.flatnonzero(size)[: max(int(self.counts.sum()) - 2, 1)]
        left = np.diag(np.linalg.qr(flat[:, tested] / size[tested], mode="r")) ** 2
        redundant[tested] = left < SMALLEST_VARIANCE
        return redundant

    def fit_to(self, roots: Float[np.ndarray, "*n p p"]) -> Float[np.ndarray, "n 2"]:
        """Each point's log-likelihood and chi^2 under the covariances roots @ roots^T."""
        scale = np.linalg.norm(roots, axis=-1, keepdims=True)
        chi2 = (np.linalg.solve(roots / scale, self.rows.mT / scale) ** 2).sum((1, 2))
        log_det = 2 * (np.linalg.slogdet(roots / scale)[1] + np.log(scale).sum((-2, -1)))
        constant = self.rows.shape[-1] * math.log(2 * math.pi)
        return np.c_[-0.5 * (chi2 + self.counts * (log_det + constant)), chi2]


def read_mocks(realizations: Any, mean: Any, points: int) -> Mocks:
    """Check (n, n_r, p) realizations, or a ragged list, and take away the known or sample mean."""
    groups = as_groups(realizations, points)
    require_size(points, groups[0].shape[1])
    counts = np.array([max(len(group) - (mean is None), 0) for group in groups], float)
    rows = Mocks.of(residuals_of(groups, mean), counts).rows
    size = np.array([np.linalg.norm(group, axis=0, keepdims=True) for group in groups])
    rows *= np.linalg.norm(rows, axis=1, keepdims=True) > 1e-13 * size  # the mean's rounding
    constant = np.flatnonzero(~rows.any((0, 1)))
    if counts.any() and len(constant):
        raise ValueError(f"Bins {constant.tolist()} do not vary between realizations: drop them.")
    if len(frozen := np.flatnonzero((counts > 0) & ~rows.any((1, 2)))):
        raise ValueError(f"The realizations at design points {frozen.tolist()} have no scatter.")
    return Mocks(rows, counts)


def residuals_of(groups: list[np.ndarray], mean: Any) -> list[np.ndarray]:
    """Each point's realizations less the known mean, or else less their own."""
    if mean is None:
        return [group - group.mean(0) if len(group) else group for group in groups]
    means = _as_means(mean, len(groups), groups[0].shape[1])
    return [group - centre for group, centre in zip(groups, means, strict=True)]


def as_groups(realizations: Any, points: int) -> list[np.ndarray]:
    """One checked array (r, p) for each design point."""
    expected = "an array (points, realizations, bins) or a list of arrays (realizations, bins)"
    if not np.iterable(realizations) or isinstance(realizations, str):
        raise ValueError(f"`realizations` must be {expected}.")
    groups = [finite_array(group, f"realizations[{i}]") for i, group in enumerate(realizations)]
    if len(groups) != points:
        raise ValueError(
            f"There are {points} design points but {len(groups)} sets of realizations."
        )
    for index, group in enumerate(groups):
        if group.ndim != 2 or group.shape[1] == 0:
            raise ValueError(
                f"`realizations` must be {expected}; realizations[{index}] has shape {group.shape}."
            )
        if group.shape[1] != groups[0].shape[1]:
            raise ValueError(
                f"realizations[{index}] has {group.shape[1]} bins, "
                f"but realizations[0] has {groups[0].shape[1]}."
            )
    return groups


def _as_means(mean: Any, points: int, bins: int) -> Float[np.ndarray, "n p"]:
    means = finite_array(mean, "`mean`")
    if means.shape not in ((), (bins,), (points, bins)):
        raise ValueError(f"`mean` must have shape ({points}, {bins}); got {means.shape}.")
    return np.broadcast_to(means, (points, bins))
