"""The peaks of a posterior, found by L-BFGS on unconstrained space.

The model is compiled once, as a value and a gradient, since each traced copy of it can take seconds
to compile. The optimiser and the sampler's first steps all call that one function.
"""

import warnings
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.dispatch import call
from jaxemu.core.checks import require_integer
from jaxemu.core.function import Named
from jaxemu.inference.posterior import Posterior, require_posterior
from jaxemu.numerics.optimize import Objective, Vector, is_finite, laplace_factor, minimise

_CANDIDATES = 64  # random points, of which the best start a search
_ROUNDS = 50  # of measuring the curvature and searching again
_SETTLED = 0.05  # a round that gains less than this in ln(posterior) is the last
_NEGLIGIBLE_PEAK = 10.0  # this far below the highest, in ln(posterior)


class ConvergenceWarning(UserWarning):
    """A search or a chain should not be trusted as it is."""


class Peak(NamedTuple):
    """A local maximum of the density on unconstrained space."""

    potential: float  # minus the log-density
    position: Vector
    scale: Float[np.ndarray, "d d"]  # S, where S S^T is the covariance around it
    settled: bool  # whether the search had stopped gaining


class Optimum(NamedTuple):
    """The maximum a posteriori point. `params` holds the fixed parameters too."""

    params: dict[str, float]
    log_prob: float
    chi2: float


def maximize(
    posterior: Posterior, start: Named | None = None, starts: int = 4, seed: int = 0
) -> Optimum:
    """The maximum of the posterior, by L-BFGS.

    The search begins at `start` or, without one, at the best `starts` of 64 random points.
    """
    rng = np.random.default_rng(require_integer("seed", seed, 0))
    starts = require_integer("starts", starts, 1)
    peaks = find_peaks(require_posterior(posterior), starts, rng, start)
    # The Jacobian keeps those peaks away from the priors' edges, but the maximum may lie on one.
    objective = partial(evaluate, posterior, jacobian=False)
    ends = [_descend(objective, peak.position, peak.scale, 1e-10) for peak in peaks]
    position, potential = min(ends, key=lambda end: end[1])
    (_, (theta, chi2)), _ = call(_value_and_gradient, posterior, position, 0.0)
    return Optimum(posterior.complete(np.asarray(theta).tolist()), -potential, float(chi2))


def evaluate(posterior: Posterior, position: Vector, jacobian: bool = True) -> tuple[float, Vector]:
    """Minus the log-density at an unconstrained position, and its gradient."""
    (value, _), gradient = call(_value_and_gradient, posterior, position, float(jacobian))
    return float(value), np.asarray(gradient, float)


def find_peaks(
    posterior: Posterior, starts: int, rng: np.random.Generator, start: Named | None = None
) -> list[Peak]:
    """The peaks reached from several points, highest first, without those that are negligible."""
    objective = partial(evaluate, posterior)
    if start is None:
        candidates = rng.normal(size=(max(_CANDIDATES, starts), len(posterior.names)))
    else:
        candidates = _given_start(posterior, start)
    values = np.array([_checked_potential(posterior, position) for position in candidates])
    best = np.argsort(values)[: min(starts, np.isfinite(values).sum())]
    ends = sorted((_find_peak(objective, x) for x in candidates[best]), key=lambda e: e.potential)
    if not ends[0].settled:
        message = "The search for the peak was still climbing. Start nearer, or use float64."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return [end for end in ends if end.potential < ends[0].potential + _NEGLIGIBLE_PEAK]


def _value_and_gradient(posterior: Posterior, position: Array, weight: Array) -> Any:
    def potential(u: Array) -> tuple[Array, tuple[Array, Array]]:
        theta, log_prob, log_jacobian, chi2 = posterior.terms(u)
        return -(log_prob + weight * log_jacobian), (theta, chi2)

    return jax.value_and_grad(potential, has_aux=True)(position)


def _given_start(posterior: Posterior, start: Named) -> Float[np.ndarray, "n d"]:
    theta = posterior.stack(start).reshape(-1, len(posterior.names))
    if not jax.vmap(posterior.prior.region.contains)(theta).all():
        raise ValueError("`start` is outside the priors or the models' domains.")
    return np.asarray(posterior.unconstrain(start), float).reshape(theta.shape).clip(-3, 3)


def _checked_potential(posterior: Posterior, position: Vector) -> float:
    """Minus the log-density. Only beyond a domain's curved edge may it fail to be finite."""
    value, gradient = evaluate(posterior, position)
    if is_finite(value, gradient) or (value == np.inf and posterior.prior.has_curved_edge):
        return value
    params = {name: float(x) for name, x in posterior.constrain(position).items()}
    place = ", ".join(f"{name} = {x:.5g}" for name, x in params.items())
    try:  # with concrete values, a model inside the user's function can say what is wrong
        arrays = {name: np.asarray(value) for name, value in params.items()}
        posterior.likelihood.prediction(arrays | posterior.prior.fixed)
        cause = ""
    except ValueError as error:
        cause = f" The model says: {error}"
    raise ValueError(
        f"The likelihood or its gradient is not finite at {place}, which the prior allows.{cause} "
        "Narrow the prior."
    )


def _descend(
    objective: Objective, position: Vector, scale: Float[np.ndarray, "d d"], tolerance: float = 1e-3
) -> tuple[Vector, float]:
    """`minimise`, in the coordinates x of position + scale @ x."""

    def whitened(x: Vector) -> tuple[float, Vector]:
        value, gradient = objective(position + scale @ x)
        return value, gradient @ scale

    x, value = minimise(whitened, np.zeros(len(position)), tolerance=tolerance)
    return position + scale @ x, value


def _find_peak(objective: Objective, position: Vector) -> Peak:
    """Search, and measure the curvature afresh until that stops helping: a degeneracy may curve."""
    position, value = _descend(objective, position, np.eye(len(position)))
    for _ in range(_ROUNDS):
        before = value
        scale = laplace_factor(objective, position)
        position, value = _descend(objective, position, scale)
        if before - value < _SETTLED:
            break
    return Peak(value, position, scale, settled=before - value < _SETTLED)
