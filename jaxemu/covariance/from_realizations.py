"""Fitting to realizations: the choice of model, and its score, by held-out design points."""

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
    folds, fits = held_out_folds(len(theta), seed), np.zeros((len(ORDERS), len(theta), 2))
    with progress("Fitting the covariance", (len(folds) + 1) * len(ORDERS), show_progress) as tick:
        for fold in folds:
            for order, model in enumerate(regress(space, theta[~fold], mocks.select(~fold))):
                fits[order, fold] = mocks.select(fold).fit_to(cholesky_factors(model, theta[fold]))
                tick(1)
        likelihoods = fits[..., 0].sum(1) / mocks.counts.sum()
        best = int(likelihoods.argmax())
        models = regress(space, theta, mocks)
        for _ in range(best + 1):
            model = next(models)
            tick(1)
    scores = summarise(fits[best], mocks, folds)
    scores["log_likelihood_by_order"] = dict(zip(ORDERS, likelihoods, strict=True))
    record = {"method": "regression", "order": ORDERS[best], "diagnostics": None}
    return model, record | {"cross_validation": scores}


def held_out_folds(points: int, seed: int) -> list[np.ndarray]:
    """Masks of the design points that each fold holds out."""
    labels = np.random.default_rng(seed).permutation(points) % FOLDS
    return [labels == fold for fold in range(min(FOLDS, points))]


def summarise(
    fits: Float[np.ndarray, "n 2"], mocks: Mocks, folds: list[np.ndarray]
) -> dict[str, Any]:
    """Held-out scores for one realization, beside that of one pooled sample covariance."""
    bins, total, pooled = mocks.rows.shape[-1], mocks.counts.sum(), None
    if all(mocks.counts[~fold].sum() > bins for fold in folds):
        roots = (np.linalg.cholesky(mocks.select(~fold).pooled()) for fold in folds)
        pairs = zip(folds, roots, strict=True)
        pooled = sum(mocks.select(fold).fit_to(root)[:, 0].sum() for fold, root in pairs) / total
    return {
        "folds": len(folds),
        "log_likelihood": fits[:, 0].sum() / total,
        "pooled_log_likelihood": pooled,
        "chi2_per_bin": fits[:, 1].sum() / total / bins,
        "chi2_by_point": fits[:, 1] / mocks.counts / bins,
        "realizations": mocks.counts.astype(int),
    }
