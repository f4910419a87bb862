"""Fitting to realizations: the choice of model, and its score, by held-out design points."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.mocks import Mocks
from jaxemu.covariance.regression import ORDERS, cholesky_factors, regress
from jaxemu.progress import progress
from jaxemu.space import Space

FOLDS = 5
LEAST_POINTS = 3
LEAST_FREEDOM = 12


def usable(theta: np.ndarray, mocks: Mocks) -> tuple[np.ndarray, Mocks]:
    """The design points that say something about the covariance; ValueError if too few do."""
    points = mocks.counts > 0
    if points.sum() < LEAST_POINTS or mocks.counts.sum() < LEAST_FREEDOM:
        raise ValueError(
            f"The fit needs {LEAST_FREEDOM} degrees of freedom over {LEAST_POINTS} design points; "
            f"these have {mocks.counts.sum():.0f} over {points.sum()}. Without `mean`, each point "
            "spends one realization on its own mean."
        )
    return theta[points], mocks.select(points)


def select_regression(
    space: Space, theta: np.ndarray, mocks: Mocks, seed: int, show_progress: bool
) -> tuple[CovarianceEmulator, dict[str, Any]]:
    """The regression of the order that best predicts held-out points, and the record of that."""
    folds = held_out_folds(len(theta), seed)
    with progress("Fitting the covariance", (len(folds) + 1) * len(ORDERS), show_progress) as tick:
        totals = sum(_score_orders(space, theta, mocks, fold, tick) for fold in folds)
        scores = np.asarray(totals) / mocks.counts.sum()
        best = int(scores[:, 0].argmax())
        for model in islice(regress(space, theta, mocks), best + 1):  # noqa: B007
            tick(1)
    record = summarise(scores[best], mocks, folds)
    record["log_likelihood_by_order"] = dict(zip(ORDERS, scores[:, 0], strict=True))
    return model, {"method": "regression", "order": ORDERS[best], "cross_validation": record}


def held_out_folds(points: int, seed: int) -> list[np.ndarray]:
    """Masks of the design points that each fold holds out."""
    labels = np.random.default_rng(seed).permutation(points) % FOLDS
    return [labels == fold for fold in range(min(FOLDS, points))]


def summarise(
    score: Float[np.ndarray, "2"], mocks: Mocks, folds: list[np.ndarray]
) -> dict[str, Any]:
    """Held-out scores for one realization, beside those of one pooled sample covariance."""
    bins, pooled = mocks.rows.shape[-1], None
    if all(mocks.counts[~fold].sum() > bins for fold in folds):
        roots = [np.linalg.cholesky(mocks.select(~fold).pooled()) for fold in folds]
        totals = [mocks.select(fold).fit_to(root) for fold, root in zip(folds, roots, strict=True)]
        pooled = np.sum(totals, axis=0)[0] / mocks.counts.sum()
    return {
        "folds": len(folds),
        "log_likelihood": score[0],
        "pooled_log_likelihood": pooled,
        "chi2_per_bin": score[1] / bins,
    }


def _score_orders(
    space: Space, theta: np.ndarray, mocks: Mocks, fold: np.ndarray, tick: Callable[[int], None]
) -> Float[np.ndarray, "orders 2"]:
    totals = []
    for model in regress(space, theta[~fold], mocks.select(~fold)):
        totals.append(mocks.select(fold).fit_to(cholesky_factors(model, theta[fold])))
        tick(1)
    return np.array(totals)
