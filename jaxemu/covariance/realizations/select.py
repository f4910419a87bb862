"""Fitting to realizations: the regression whose order best predicts held-out design points."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemu.core.progress import progress
from jaxemu.core.space import Space
from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.realizations.folds import Folds
from jaxemu.covariance.realizations.regression import ORDERS, regress
from jaxemu.covariance.realizations.suite import Suite


def select_regression(
    space: Space, suite: Suite, seed: int, show_progress: bool
) -> tuple[CovarianceEmulator, dict[str, Any]]:
    """The model and its record."""
    theta, folds = suite.theta, Folds.of(suite, seed)
    fits = np.zeros((len(ORDERS), len(theta), 2))
    steps = (len(folds.folds) + 1) * len(ORDERS)
    with progress("Fitting the covariance", steps, show_progress) as tick:
        candidates = []
        for fit in regress(space, theta, suite.mocks):  # first: it refuses what cannot be fitted
            candidates.append(fit)
            tick(1)
        for training, test in folds.folds:
            orders = regress(space, theta[training.used], training.select(training.used))
            for order, fit in enumerate(orders):
                fits[order, test.used] += test.select(test.used).fit_to(fit.roots(theta[test.used]))
                tick(1)
    likelihoods = fits[..., 0].sum(1) / folds.counts.sum()
    best = choose_order(fits[..., 0])
    scores = folds.summary(fits[best])
    scores["log_likelihood_by_order"] = dict(zip(ORDERS, likelihoods, strict=True))
    record = {"method": "regression", "order": ORDERS[best], "diagnostics": None}
    return candidates[best].model(space, theta), record | {"cross_validation": scores}


def choose_order(likelihoods: Float[np.ndarray, "orders n"]) -> int:
    """The order that scores best, but undamped slopes must win by a standard error.

    With heavy tails, a lead that is any smaller comes from a few realizations.
    """
    best, damped = int(likelihoods.sum(1).argmax()), ORDERS.index("damped")
    lead = likelihoods[best] - likelihoods[damped]
    doubtful = ORDERS[best] != "constant" and lead.sum() < lead.std() * len(lead) ** 0.5
    return damped if doubtful else best
