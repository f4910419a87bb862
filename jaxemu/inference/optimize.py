"""The posterior's peak, by optax's L-BFGS on unconstrained space.

The model is compiled once, as a value and a gradient. The line search and the curvature are
host-side loops over that one function, since each traced copy of a model costs seconds to compile.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.dispatch import call
from jaxemu.core.checks import require_integer
from jaxemu.core.function import Named
from jaxemu.inference.posterior import Posterior, require_posterior

_CANDIDATES = 64
_STEPS = 100
_ROUNDS = 50
_TOLERANCE = 1e-3
_NEGLIGIBLE_PEAK = 10.0  # nats below the highest

Vector = Float[np.ndarray, " d"]
Objective = Callable[[Vector], tuple[float, Vector]]


class ConvergenceWarning(UserWarning):
    """A search or a chain should not be trusted as it is."""


class _Peak(NamedTuple):
    value: float
    position: Vector
    scale: Float[np.ndarray, "d d"]
    settled: bool


class Optimum(NamedTuple):
    """The maximum a posteriori point. `params` holds the fixed parameters too."""

    params: dict[str, float]
    log_prob: float
    chi2: float


class Peaks(NamedTuple):
    """Local maxima on unconstrained space, highest first."""

    positions: Float[np.ndarray, "n d"]
    scale: Float[np.ndarray, "d d"]  # a root of the covariance around the highest


def maximize(
    posterior: Posterior, start: Named | None = None, starts: int = 4, seed: int = 0
) -> Optimum:
    """The highest point reached from `start`, or from the best `starts` of 64 random points."""
    rng = np.random.default_rng(require_integer("seed", seed, 0))
    starts = require_integer("starts", starts, 1)
    peaks = find_peaks(require_posterior(posterior), starts, rng, start)
    # The Jacobian holds those peaks off the edges. The posterior's own may be on one.
    objective = partial(evaluate, posterior, jacobian=False)
    ends = [_ascend(objective, position, peaks.scale, 1e-10) for position in peaks.positions]
    value, position = max(ends, key=lambda end: end[0])
    (_, (theta, chi2)), _ = call(_value_and_gradient, posterior, position, 0.0)
    return Optimum(posterior.complete(np.asarray(theta).tolist()), value, float(chi2))


def evaluate(posterior: Posterior, position: Vector, jacobian: bool = True) -> tuple[float, Vector]:
    """The log-density on unconstrained space, and its gradient."""
    (value, _), gradient = call(_value_and_gradient, posterior, position, float(jacobian))
    return float(value), np.asarray(gradient, float)


def find_peaks(
    posterior: Posterior, starts: int, rng: np.random.Generator, start: Named | None = None
) -> Peaks:
    """Climb from several points, and drop the peaks that hold no probability to speak of."""
    objective = partial(evaluate, posterior)
    if start is None:
        candidates = rng.normal(size=(max(_CANDIDATES, starts), len(posterior.names)))
    else:
        candidates = _given_start(posterior, start)
    values = np.array([_finite_value(posterior, position) for position in candidates])
    ends = [
        _climb(objective, candidates[i])
        for i in np.argsort(-values)[: min(starts, np.isfinite(values).sum())]
    ]
    ends.sort(key=lambda end: -end.value)
    if not ends[0].settled:
        message = "The search for the peak was still climbing. Start nearer, or use float64."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    kept = [end.position for end in ends if end.value > ends[0].value - _NEGLIGIBLE_PEAK]
    return Peaks(np.array(kept), ends[0].scale)


def _value_and_gradient(posterior: Posterior, position: Array, weight: Array) -> Any:
    def density(u: Array) -> tuple[Array, tuple[Array, Array]]:
        theta, log_prob, log_jacobian, chi2 = posterior.terms(u)
        return log_prob + weight * log_jacobian, (theta, chi2)

    return jax.value_and_grad(density, has_aux=True)(position)


def _given_start(posterior: Posterior, start: Named) -> Float[np.ndarray, "n d"]:
    theta = posterior.stack(start).reshape(-1, len(posterior.names))
    if not jax.vmap(posterior.prior.region.contains)(theta).all():
        raise ValueError("`start` is outside the priors or the models' domains.")
    return np.asarray(posterior.unconstrain(start), float).reshape(theta.shape).clip(-3, 3)


def _finite_value(posterior: Posterior, position: Vector) -> float:
    value, gradient = evaluate(posterior, position)
    if np.isfinite(value + gradient.sum()) or (
        value == -np.inf and posterior.prior.has_curved_edge
    ):
        return value
    params = {name: float(x) for name, x in posterior.constrain(position).items()}
    place = ", ".join(f"{name} = {x:.5g}" for name, x in params.items())
    try:  # with concrete values, a model inside the user's function can say what is wrong
        posterior.likelihood.prediction(params | posterior.prior.fixed)
        cause = ""
    except ValueError as error:
        cause = f" The model says: {error}"
    raise ValueError(
        f"The likelihood or its gradient is not finite at {place}, which the prior allows.{cause} "
        "Narrow the prior."
    )


def _ascend(
    objective: Objective, position: Vector, scale: Float[np.ndarray, "d d"], tolerance: float
) -> tuple[float, Vector]:
    """L-BFGS in the coordinates x of position + scale @ x."""
    from jaxemu.numerics.optimize import minimise

    def cost(x: Vector) -> tuple[float, Vector]:
        value, gradient = objective(position + scale @ x)
        return -value, -gradient @ scale

    x, value = minimise(cost, np.zeros(len(position)), _STEPS, tolerance)
    return -value, position + scale @ x


def _climb(objective: Objective, position: Vector) -> _Peak:
    """Ascend, measuring the curvature afresh until that stops helping: valleys bend."""
    value, position = _ascend(objective, position, np.eye(len(position)), _TOLERANCE)
    for _ in range(_ROUNDS):
        scale, before = _curvature_scale(objective, position), value
        value, position = _ascend(objective, position, scale, _TOLERANCE)
        if value - before < 0.05:
            return _Peak(value, position, scale, settled=True)
    return _Peak(value, position, scale, settled=False)


def _curvature_scale(objective: Objective, position: Vector) -> Float[np.ndarray, "d d"]:
    """A root of the inverse Hessian, by differences that end up one standard deviation long.

    Such steps are far above float32's noise, and they see the peak's width, not just its tip.
    """
    scale = 0.01 * np.eye(len(position))
    for _ in range(3):
        change = [objective(position - s)[1] - objective(position + s)[1] for s in scale.T]
        hessian = np.nan_to_num(np.array(change) @ scale / 2, posinf=0, neginf=0)
        # Priors give a curvature near 1 on this space. This floor holds where there is none.
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        precision = (vectors * abs(values)) @ vectors.T + 0.1 * scale.T @ scale
        scale = scale @ np.linalg.inv(np.linalg.cholesky(precision)).T
    return scale
