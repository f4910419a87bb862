"""The mode of a posterior, by optax's L-BFGS."""

import warnings
from collections.abc import Callable
from functools import lru_cache

import jax
import numpy as np
import optax
from jaxtyping import Float
from scipy.optimize import line_search

Vector = Float[np.ndarray, " p"]
Objective = Callable[[Vector], tuple[float, Vector]]

_LBFGS = optax.scale_by_lbfgs(memory_size=20)
_start, _direction = jax.jit(_LBFGS.init), jax.jit(_LBFGS.update)
_LONGEST_STEP = 3.0


def minimise(
    objective: Objective, start: Vector, steps: int = 100, tolerance: float = 1e-3
) -> tuple[Vector, float]:
    """The minimum of `objective`, which returns a value and its gradient, and the value there.

    It stops when three steps in a row each gain less than `tolerance`. The loop runs in Python
    so that the objective, the costly part to compile, is compiled once for every use.
    """

    @lru_cache(maxsize=32)
    def remembered(key: bytes) -> tuple[float, Vector]:
        value, gradient = objective(np.frombuffer(key))
        finite = np.isfinite(value) and np.isfinite(gradient).all()
        return (float(value), np.asarray(gradient)) if finite else (1e100, np.zeros_like(start))

    def value(point: Vector) -> float:
        return remembered(point.tobytes())[0]

    def gradient(point: Vector) -> Vector:
        return remembered(point.tobytes())[1]

    point, state, stalled = np.array(start, float), _start(start), 0
    for _ in range(steps):
        uphill, state = _direction(gradient(point), state, point)
        direction = -np.asarray(uphill) / max(1.0, np.abs(uphill).max() / _LONGEST_STEP)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            length = line_search(value, gradient, point, direction)[0]
        if length is None:  # stale curvature, or rounding noise: forget the history
            length, state = 0.0, _start(start)
        gain = value(point) - value(point + length * direction)
        point = point + length * direction if gain > 0 else point
        stalled = 0 if gain > tolerance else stalled + 1
        if stalled == 3:
            break
    return point, value(point)


def laplace_factor(objective: Objective, mode: Vector, widest: float = 3.0) -> np.ndarray:
    """A matrix that turns unit normals into the Gaussian approximation about `mode`."""
    steps = 1e-2 * np.eye(len(mode))
    rows = np.array([objective(mode + step)[1] - objective(mode - step)[1] for step in steps])
    curvature, axes = np.linalg.eigh(np.nan_to_num(rows + rows.T) / 4e-2)
    return axes / np.sqrt(np.maximum(curvature, widest**-2))
