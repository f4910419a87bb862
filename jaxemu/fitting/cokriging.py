"""Regression on a baseline's own components (co-kriging).

Where a simulator departs from a baseline, it tends to do so with the nonlinear patterns that the
baseline already shows. A few noisy runs can then learn how much of each pattern to add.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.tracing import AnyArray
from jaxemu.fitting.estimate import Training
from jaxemu.gp.algebra import condition, leave_one_out, log_marginal_likelihood
from jaxemu.numerics.optimize import minimise

COMPONENTS = 24
_GROUPS = (slice(0, 4), slice(4, COMPONENTS))
_PRIOR_CENTRE, _PRIOR_WIDTH = -3.0, 2.0  # of each term's log variance


class Borrowed(NamedTuple):
    """Weights gain `features @ slopes`; that shrinks their leave-one-out variance by `optimism`."""

    slopes: Float[np.ndarray, "features q"]
    optimism: float


def _covariance(logs: AnyArray, terms: Float[AnyArray, "terms n n"]) -> Array:
    return 1 + (jnp.exp(logs)[:, None, None] * terms).sum(0)


@jax.jit
@jax.value_and_grad
def _potential(logs: Array, terms: Array, weights: Array) -> Array:
    surprise = (((logs - _PRIOR_CENTRE) / _PRIOR_WIDTH) ** 2).sum() / 2
    return surprise - log_marginal_likelihood(_covariance(logs, terms), weights)


def borrow(training: Training, features: Float[np.ndarray, "n features"]) -> Borrowed:
    """Ridge regression on `features`, beside a quadratic trend, with variances by the evidence."""
    x, runs = training.unit - 0.5, len(features)
    centred = features - features.mean(0)
    size = (centred**2).sum() / runs + 1e-300
    linear = x @ x.T * 12 / x.shape[1]
    terms = np.array([centred @ centred.T / size, linear, linear**2, np.eye(runs)])
    slopes, errors = [], np.full(2, 1e-300)
    for group in _GROUPS:
        weights, power = training.weights[:, group], training.power[group]
        if not power.size:
            continue
        objective = partial(_potential, terms=terms, weights=weights[:, :8])
        logs, _ = minimise(objective, np.full(len(terms), -2.0))
        joint = np.asarray(_covariance(logs, terms))
        slopes.append(
            np.exp(logs[0]) / size * centred.T @ np.asarray(condition(joint, weights).alpha)
        )
        rest, alone = weights - centred @ slopes[-1], joint - np.exp(logs[0]) * terms[0]
        for place, (covariance, values) in enumerate([(joint, weights), (alone, rest)]):
            missed = np.asarray(leave_one_out(covariance, values)[0]) - values
            errors[place] += (missed**2).mean(0) @ power
    return Borrowed(np.hstack(slopes), max(1.0, errors[0] / errors[1]))
