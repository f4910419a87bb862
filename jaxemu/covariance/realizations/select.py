"""Cross-validating a fit to realizations, and choosing the order of the regression by it.

A fold is scored on design points, and on seeds, that its fit has not seen.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemu.core.progress import progress
from jaxemu.core.space import Space
from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.realizations.mocks import Mocks, Suite
from jaxemu.covariance.realizations.pilot import amplitudes
from jaxemu.covariance.realizations.pooled import shrink
from jaxemu.covariance.realizations.regression import ORDERS, regress
from jaxemu.covariance.realizations.seeds import Seeds

FOLDS = 5
_FACTORS = (0, 1, 2, 4, 8)


class Fold(NamedTuple):
    """Training and test mocks. Each has every design point, with a count of zero if unused."""

    training: Mocks
    test: Mocks


class Folds(NamedTuple):
    """Between them, the folds test every design point and every seed."""

    folds: list[Fold]
    untested: list[int]  # bins that the folds leave out

    @classmethod
    def of(cls, suite: Suite, seed: int) -> "Folds":
        """Deal the design points, and any shared seeds, into folds at random."""
        of_point = np.random.default_rng(seed).permutation(len(suite.theta)) % FOLDS
        masks = [of_point == fold for fold in np.unique(of_point)]
        if (seeds := suite.seeds) is None:
            folds = [Fold(suite.mocks.only(~mask), suite.mocks.only(mask)) for mask in masks]
        else:
            folds = _folds_by_seed(suite, seeds, of_point[seeds.point])
        # A rare count may vary only at the points that one fold holds out, and cannot be scored.
        untested = np.any([fold.training.redundant() for fold in folds], axis=0)
        if untested.all():
            raise ValueError("No bin varies at enough design points to check a fit.")
        tested = [
            Fold._make(part._replace(rows=part.rows[..., ~untested]) for part in fold)
            for fold in folds
        ]
        return cls(tested, np.flatnonzero(untested).tolist())

    def summary(self, fits: Float[np.ndarray, "n 2"]) -> dict[str, Any]:
        """The record `info["cross_validation"]`, from each point's held-out `Mocks.fit_to`.

        The log-likelihoods are those of one realization.
        """
        counts = self.counts
        bins = self.folds[0].test.rows.shape[-1]
        return {
            "folds": len(self.folds),
            "log_likelihood": fits[:, 0].sum() / counts.sum(),
            "pooled_log_likelihood": self._pooled_log_likelihood(),
            "chi2_per_bin": fits[:, 1].sum() / counts.sum() / bins,
            "chi2_by_point": [
                chi2 / count / bins if count else None
                for chi2, count in zip(fits[:, 1], counts, strict=True)
            ],
            "realizations": np.ceil(counts.round(1)).astype(int),
            "untested_bins": self.untested,
        }

    @property
    def counts(self) -> Float[np.ndarray, " n"]:
        """The degrees of freedom on which each point is tested."""
        return np.sum([fold.test.counts for fold in self.folds], axis=0)

    def _pooled_log_likelihood(self) -> float | None:
        """The log-likelihood under one sample covariance, or None if that is singular."""
        total = 0.0
        for training, test in self.folds:
            dof = training.counts.sum()
            if dof <= training.rows.shape[-1]:
                return None
            upper = np.linalg.qr(np.concatenate(training.rows), mode="r") / np.sqrt(dof)
            total += test.select(test.used).fit_to(upper.T)[:, 0].sum()
        return total / self.counts.sum()


def _folds_by_seed(suite: Suite, seeds: Seeds, by_point: Int[np.ndarray, " mocks"]) -> list[Fold]:
    """Folds that test their own seeds at their own points, and train on neither.

    `by_point` is the fold of each mock's design point.
    """
    present = np.zeros((seeds.labels.max() + 1, FOLDS), bool)
    present[seeds.labels, by_point] = True
    # Each seed goes to the least loaded of the folds in whose points it occurs.
    of_seed = np.zeros(len(present), int)
    load = np.zeros(FOLDS)
    for label in np.flatnonzero(present.any(1)):
        of_seed[label] = np.where(present[label], load, np.inf).argmin()
        load[of_seed[label]] += present[label].sum() > 1
    # A fiducial point may hold most of the mocks. A fit without it would not resemble the full
    # one, so that point is split between the folds by seed.
    fiducial = (suite.mocks.counts > suite.mocks.counts.sum() / 2)[seeds.point]
    own = np.unique(seeds.labels[fiducial])
    own = own[present[own].sum(1) == 1]
    of_seed[own] = np.arange(len(own)) % FOLDS
    by_seed = of_seed[seeds.labels]
    by_point = np.where(fiducial, by_seed, by_point)
    everything = np.ones(len(by_point), bool)
    return [
        Fold(
            suite.part((by_point != fold) & (by_seed != fold), seeds),
            suite.part((by_point == fold) & (by_seed == fold), seeds, among=everything),
        )
        for fold in np.unique(by_seed)
    ]


def select_regression(
    space: Space, suite: Suite, seed: int, show_progress: bool
) -> tuple[CovarianceEmulator, dict[str, Any]]:
    """The regression that best predicts held-out mocks, and its record for `info`."""
    theta = suite.theta
    folds = Folds.of(suite, seed)
    factors = choose_factors(space, suite, folds)
    fits = np.zeros((len(ORDERS), len(theta), 2))
    steps = (len(folds.folds) + 1) * len(ORDERS)
    with progress("Fitting the covariance", steps, show_progress) as tick:
        candidates = []
        # The full fit comes first, because it refuses mocks that cannot be fitted.
        for fit in regress(space, theta, suite.mocks, factors):
            candidates.append(fit)
            tick(1)
        for training, test in folds.folds:
            orders = regress(space, theta[training.used], training.select(training.used), factors)
            for order, fit in enumerate(orders):
                fits[order, test.used] += fit.fit_to(theta[test.used], test.select(test.used))
                tick(1)
    likelihoods = fits[..., 0].sum(1) / folds.counts.sum()
    best = choose_order(fits[..., 0])
    scores = folds.summary(fits[best])
    scores["log_likelihood_by_order"] = dict(zip(ORDERS, likelihoods, strict=True))
    record = {
        "method": "regression",
        "order": ORDERS[best],
        "factors": factors,
        "diagnostics": None,
    }
    return candidates[best].model(space, theta), record | {"cross_validation": scores}


def choose_factors(space: Space, suite: Suite, folds: Folds) -> int:
    """How many factors best help one matrix to predict held-out mocks, at a common amplitude.

    They must beat none by a standard error. They are tried only where most points have one mock,
    since elsewhere the trial would be a large part of the fit's time.
    """
    if np.median(suite.mocks.counts) > 1:
        return 0
    sigmas = np.linalg.norm(suite.mocks.rows, axis=1) / np.sqrt(suite.mocks.counts)[:, None]
    size = amplitudes(space.to_unit(suite.theta), sigmas)[..., None]
    choices = [count for count in _FACTORS if 2 * count < folds.folds[0].test.rows.shape[-1]]
    likelihoods = np.zeros((len(choices), len(size)))
    for fold in folds.folds:
        training, test = (part._replace(rows=part.rows / size) for part in fold)
        pooled = shrink(training.pooled(), training.counts.sum())
        for own, count in zip(likelihoods, choices, strict=True):
            root = pooled._replace(factors=count).predictive_root()
            own[test.used] += test.select(test.used).fit_to(root)[:, 0]
    best = int(likelihoods.sum(1).argmax())
    return choices[best] if _is_sure(likelihoods[best] - likelihoods[0]) else 0


def _is_sure(lead: Float[np.ndarray, " n"]) -> bool:
    """Whether the sum of the points' leads reaches its standard error."""
    return bool(lead.sum() >= lead.std() * len(lead) ** 0.5)


def choose_order(likelihoods: Float[np.ndarray, "orders n"]) -> int:
    """The index in ORDERS of the best fit.

    Linear and curved must beat damped by a standard error. With heavy tails, a smaller lead comes
    from a few realizations.
    """
    best = int(likelihoods.sum(1).argmax())
    damped = ORDERS.index("damped")
    doubtful = ORDERS[best] != "constant" and not _is_sure(likelihoods[best] - likelihoods[damped])
    return damped if doubtful else best
