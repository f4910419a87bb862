"""The one optimiser, SciPy's L-BFGS, and the curvature at a minimum by finite differences.

Both run on the host and only call the objective. A JAX objective is then compiled once, however
it is used.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.optimize import OptimizeResult, minimize

Vector = Float[np.ndarray, " p"]
Objective = Callable[[Vector], tuple[float, Vector]]  # a value and its gradient

_PATIENCE = 3  # steps in a row that may gain nothing
_LEAST_CURVATURE = 0.1  # priors give about 1; this gives a flat direction a width of about 3


def is_finite(value: float, gradient: Vector) -> bool:
    """Whether an objective's result can be used."""
    return bool(np.isfinite(value) and np.isfinite(gradient).all())


def minimise(
    objective: Objective, start: Vector, steps: int = 100, tolerance: float = 1e-3
) -> tuple[Vector, float]:
    """The lowest point that L-BFGS finds from `start`, and the value there.

    It stops after `steps`, or when three steps in a row each gain less than `tolerance`. It backs
    off from a trial point where the objective or its gradient is not finite. If that is so at
    `start`, it returns `start` and infinity.
    """
    best = OptimizeResult(x=np.array(start, float), fun=np.inf, jac=np.zeros(len(start)))
    history: list[float] = []  # the lowest value after each step

    def guarded(point: Vector) -> tuple[float, Vector]:
        value, gradient = objective(point)
        if not is_finite(value, gradient):
            # SciPy would give up here. Show it a parabola, lowest a quarter of the way out.
            return best.fun + abs(best.jac @ (point - best.x)), -3 * best.jac
        if value < best.fun:
            best.update(x=point.copy(), fun=float(value), jac=np.array(gradient, float))
        return float(value), np.array(gradient, float)

    def stop_if_stalled(_: Vector) -> None:
        history.append(best.fun)
        if len(history) > _PATIENCE and np.diff(history[-_PATIENCE - 1 :]).min() > -tolerance:
            raise StopIteration

    # SciPy's own tests of convergence are relative to the value, whose zero point is arbitrary.
    options = {"maxiter": steps, "maxcor": 20, "ftol": 0, "gtol": 0}
    minimize(
        guarded, best.x, jac=True, method="L-BFGS-B", callback=stop_if_stalled, options=options
    )
    return best.x, best.fun


def laplace_factor(objective: Objective, mode: Vector) -> Float[np.ndarray, "p p"]:
    """A matrix S such that S S^T is the covariance of a Gaussian fitted to exp(-objective).

    The Hessian comes from central differences of the gradient. After a first small step, they are
    taken one standard deviation either side of `mode`. Such steps are far above float32's noise,
    and they measure the width of the peak, not only of its tip.
    """
    scale = 0.01 * np.eye(len(mode))
    for _ in range(3):
        hessian = np.array([_gradient_change(objective, mode, step) for step in scale.T]) @ scale
        eigenvalues, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        precision = (axes * abs(eigenvalues)) @ axes.T + _LEAST_CURVATURE * scale.T @ scale
        scale = scale @ np.linalg.inv(np.linalg.cholesky(precision)).T
    return scale


def _gradient_change(objective: Objective, point: Vector, step: Vector) -> Vector:
    """The Hessian times `step`, from shorter steps if a whole one leaves the domain."""
    for fraction in 0.25 ** np.arange(4):
        ahead = objective(point + fraction * step)
        behind = objective(point - fraction * step)
        if is_finite(*ahead) and is_finite(*behind):
            return (np.asarray(ahead[1]) - np.asarray(behind[1])) / (2 * fraction)
    return np.zeros(len(point))
