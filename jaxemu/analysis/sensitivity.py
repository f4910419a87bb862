"""How each output depends on each parameter (Heitmann et al. 2009, Sec. 2.3).

Every function here takes a `Model`. It also takes any function from parameters of shape (n, d)
to outputs of shape (n, *shape), if a `space` is given beside it. An output that the model leaves
empty, as NaN everywhere, has NaN for its own results and affects no other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxemu.core.checks import require_integer
from jaxemu.core.function import as_model
from jaxemu.core.space import Parameters, Space
from jaxemu.design.generation import sobol

Function = Callable[[Any], Any]

_BLOCK = 256  # points in one call of the model


class Sweeps(NamedTuple):
    """Each parameter taken across its range while the others stay at `centre`."""

    centre: Float[np.ndarray, " d"]
    at_centre: Float[np.ndarray, "*shape"]
    values: Float[np.ndarray, "d points"]
    outputs: Float[np.ndarray, "d points *shape"]


class SobolIndices(NamedTuple):
    """Each parameter's share of each output's variance: alone, and with all its interactions."""

    first: Float[np.ndarray, "d *shape"]
    total: Float[np.ndarray, "d *shape"]


def sweeps(
    model: Function, space: Space | None = None, *, at: Parameters | None = None, points: int = 7
) -> Sweeps:
    """Take each parameter in turn across its range, as in Figure 10 of Heitmann et al. (2009).

    The others stay at the point `at`, which by default is the middle of the domain.
    """
    space = _space_of(model, space)
    require_integer("points", points, 2, 10_000)
    centre = _point(model, space, at)
    d = len(space.names)
    swept = np.eye(d, dtype=bool)[:, None]
    unit = np.where(swept, np.linspace(0, 1, points)[:, None], space.to_unit(centre))
    theta = space.from_unit(unit)
    outputs = np.asarray(model(np.vstack([centre, *theta])), dtype=float)
    values = np.einsum("ipi->ip", theta)
    return Sweeps(centre, outputs[0], values, outputs[1:].reshape(d, points, *outputs.shape[1:]))


def derivatives(
    model: Function, space: Space | None = None, *, at: Parameters | None = None, log: bool = False
) -> Float[np.ndarray, "d *shape"]:
    """The derivative of each output by each parameter, from automatic differentiation.

    It is taken at the point `at`, by default the middle of the domain. With `log` it is the
    derivative of the output's logarithm.
    """

    def output(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = model(theta[None])[0]
        return jnp.log(y) if log else y, jnp.isnan(y)

    centre = jnp.asarray(_point(model, _space_of(model, space), at))
    slopes, empty = jax.device_get(jax.jit(jax.jacfwd(output, has_aux=True))(centre))
    return np.where(empty, np.nan, np.moveaxis(slopes.astype(float), -1, 0))


def sobol_indices(
    model: Function, space: Space | None = None, *, n: int = 4096, log: bool = False, seed: int = 0
) -> SobolIndices:
    """First-order and total indices of each output, or with `log` of its logarithm.

    The estimators are Saltelli et al.'s (2010) and Jansen's (1999), on n (d + 2) evaluations.
    Parameters are uniform on the scale of their transforms. A range with `plus` limits a sum of
    parameters, and its index is that of the sum. An output that does not vary has indices of zero.
    """
    space = _space_of(model, space)
    require_integer("n", n, 16, 2**22)
    d = len(space.names)

    points = sobol(n, 2 * d, np.random.default_rng(seed))
    empty = None

    def evaluate(unit: np.ndarray) -> np.ndarray:
        nonlocal empty
        y = np.asarray(model(space.from_unit(space.spread(unit))), dtype=float)
        empty = np.isnan(y).all(0) if empty is None else empty
        usable = np.where(empty, np.isnan(y), np.isfinite(y) & ((y > 0) | (not log)))
        if empty.all() or not usable.all():
            raise ValueError(f"The model's outputs must be {'positive' if log else 'finite'}.")
        return np.log(y) if log else y

    dot = partial(np.einsum, "i...,i...->...")
    origin = None
    mean = square = first = total = 0.0
    for block in np.split(points, range(_BLOCK, n, _BLOCK)):
        a, b = np.hsplit(block, 2)
        at_a, at_b = map(evaluate, (a, b))
        # Outputs are measured from near their mean, or a large mean would add to the noise.
        origin = at_a.mean(0) if origin is None else origin
        steps = np.stack([evaluate(np.where(taken, b, a)) - at_a for taken in np.eye(d)], axis=1)
        both = np.concatenate([at_a, at_b]) - origin
        mean += both.sum(0) / 2 / n
        square += dot(both, both) / 2 / n
        first += dot((at_b - origin)[:, None], steps) / n
        total += dot(steps, steps) / 2 / n
    variance = np.where(square > mean**2, square - mean**2, np.inf)
    return SobolIndices(first / variance, total / variance)


def _space_of(model: Function, space: Space | None) -> Space:
    found = space or as_model(model).space
    if not isinstance(found, Space):
        raise ValueError("The model has no .space: pass a jaxemu.Space beside it.")
    return found


def _point(model: Function, space: Space, at: Parameters | None) -> Float[np.ndarray, " d"]:
    """`at` as a checked array, or the middle of the domain."""
    if at is None:
        return space.from_unit(np.full(len(space.names), 0.5))
    own = as_model(model, space)
    theta = np.asarray(space.stack(own.stack(at) if own.space.names == space.names else at), float)
    if theta.ndim != 1:
        raise ValueError(f"`at` must be one point; got shape {theta.shape}.")
    return theta
