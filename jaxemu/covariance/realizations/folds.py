"""Scoring a fit to realizations on design points, and seeds, that it has not seen."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemu.covariance.realizations.mocks import Mocks
from jaxemu.covariance.realizations.seeds import Seeds
from jaxemu.covariance.realizations.suite import Suite

FOLDS = 5


class Fold(NamedTuple):
    """Both parts keep every design point's place, with a count of zero where they have no mock."""

    training: Mocks
    test: Mocks


class Folds(NamedTuple):
    """Between them, the folds test every design point and every seed."""

    folds: list[Fold]
    untested: list[int]  # bins that the folds leave out

    @classmethod
    def of(cls, suite: Suite, seed: int) -> "Folds":
        of_point = np.random.default_rng(seed).permutation(len(suite.theta)) % FOLDS
        masks = [of_point == fold for fold in np.unique(of_point)]
        if (seeds := suite.seeds) is None:
            folds = [Fold(suite.mocks.only(~mask), suite.mocks.only(mask)) for mask in masks]
        else:
            folds = _without_seeds(suite, seeds, of_point[seeds.point])
        # A count that is rarely above zero may vary only at the points that one fold holds out.
        untested = np.any([fold.training.redundant() for fold in folds], axis=0)
        if untested.all():
            raise ValueError("No bin varies at enough design points to check a fit.")
        tested = [
            Fold._make(part._replace(rows=part.rows[..., ~untested]) for part in fold)
            for fold in folds
        ]
        return cls(tested, np.flatnonzero(untested).tolist())

    def summary(self, fits: Float[np.ndarray, "n 2"]) -> dict[str, Any]:
        """Scores for one realization, from each point's held-out `Mocks.fit_to`."""
        counts, bins = self.counts, self.folds[0].test.rows.shape[-1]
        return {
            "folds": len(self.folds),
            "log_likelihood": fits[:, 0].sum() / counts.sum(),
            "pooled_log_likelihood": self._score_of_pooling(),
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

    def _score_of_pooling(self) -> float | None:
        """The log-likelihood under one sample covariance, or None if that is singular."""
        total = 0.0
        for training, test in self.folds:
            freedom = training.counts.sum()
            if freedom <= training.rows.shape[-1]:
                return None
            upper = np.linalg.qr(np.concatenate(training.rows), mode="r") / np.sqrt(freedom)
            total += test.select(test.used).fit_to(upper.T)[:, 0].sum()
        return total / self.counts.sum()


def _without_seeds(suite: Suite, seeds: Seeds, by_point: Int[np.ndarray, " mocks"]) -> list[Fold]:
    """A fold tests its own seeds at its own points, and trains on neither."""
    present = np.zeros((seeds.labels.max() + 1, FOLDS), bool)
    present[seeds.labels, by_point] = True
    of_seed, load = np.zeros(len(present), int), np.zeros(FOLDS)
    for label in np.flatnonzero(present.any(1)):
        of_seed[label] = np.where(present[label], load, np.inf).argmin()
        load[of_seed[label]] += present[label].sum() > 1
    # A fit without a fiducial point that has most of the seeds would say little about this one.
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
