"""One term of an emulator: a basis, and the Gaussian processes of its weights."""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.precision import Float64, in_float64
from jaxemu._jax.tracing import AnyArray, namespace
from jaxemu.basis import Basis
from jaxemu.core.space import Space
from jaxemu.core.stored import Stored
from jaxemu.gp import GaussianProcess
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.mean import Mean
from jaxemu.gp.uncertainty import Uncertainty, stacked

_ROUGH_PATTERNS = 16


class Layer(Stored, kind="layer"):
    """`basis.mean + weights(theta) @ basis.vectors`, with its error.

    What the basis leaves out has the covariance `tail^T tail + diag(rest^2)` everywhere.
    `restore` completes a new layer.
    """

    space: Space = eqx.field(static=True)
    basis: Basis
    tail: Float[AnyArray, "t m"]
    rest: Float[AnyArray, " m"]
    regression: Float64[tuple[InputMap, GaussianProcess]]
    uncertainty: Float64[Uncertainty]
    # The weights of each run as the other runs predict them, and their standard deviations
    held_out: Float[AnyArray, "2 n q"] | None = None
    mean: Any = None  # Float64[Mean], which a file leaves out
    draws: Any = None  # the same for the draws of the hyperparameters, stacked

    def compact(self) -> "Layer":
        return dataclasses.replace(self, mean=None, draws=None)

    def restore(self) -> "Layer":
        inputs, process = self.regression.value
        draws = stacked([Mean.of(inputs, draw) for draw in self.uncertainty.value.each_draw])
        return dataclasses.replace(
            self, mean=Float64(Mean.of(inputs, process)), draws=Float64(draws)
        )

    @property
    def process(self) -> GaussianProcess:
        return self.regression.value[1]

    def weights(self, theta: Float[Any, " d"]) -> Float[Array, " q"]:
        """The weights at one point; NaN, with their gradient, outside the domain."""
        return in_float64(partial(_weights, self.space))(self.mean, theta)

    def mapped(self, linear: Callable[[Any], Any]) -> tuple["Layer", tuple[int, ...]]:
        """The layer after a `linear` map of each row of an array (rows, m), and the new shape."""
        # The rest may be smooth or rough. Whichever a map leaves larger is kept.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_ROUGH_PATTERNS, len(self.rest)))
        parts = self.basis.mean[None], self.basis.vectors, self.tail, self.rest[None]
        rows = linear(namespace(self).vstack([*parts, signs * self.rest]))
        xp, ends = namespace(rows), np.cumsum([len(part) for part in parts])
        mean, vectors, tail, smooth, rough = xp.split(rows.reshape(len(rows), -1), ends)
        rest = xp.maximum(abs(smooth[0]), reduce(xp.hypot, rough) / _ROUGH_PATTERNS**0.5)
        basis = Basis(mean[0], np.ones(1), vectors)
        return dataclasses.replace(self, basis=basis, tail=tail, rest=rest), rows.shape[1:]

    def on_host(self, method: Callable[..., Array], theta: Float[np.ndarray, "n d"]) -> np.ndarray:
        """`Layer.weights` or `Layer.amplitudes` for many rows, as a NumPy array."""
        return np.asarray(_over_rows(method, self, theta))

    def amplitudes(self, theta: Float[Any, " d"]) -> Float[Array, " q+t"]:
        """The standard deviations that multiply `basis.vectors`, and then `tail`."""
        parts = self.regression, self.uncertainty, self.mean, self.draws
        std = in_float64(partial(_std, self.space))(*parts, theta)
        return jnp.concatenate([std, jnp.ones(len(self.tail), std.dtype)])


@jax.jit(static_argnums=0)
def _over_rows(method: Callable[..., Array], layer: Layer, theta: Array) -> Array:
    return over_rows(partial(method, layer), theta)


def _weights(space: Space, mean: Mean, theta: Array) -> Array:
    return mean(space.to_unit(space.spoiled(theta)))


def _std(
    space: Space,
    regression: tuple[InputMap, GaussianProcess],
    error: Uncertainty,
    mean: Mean,
    draws: Mean | None,
    theta: Array,
) -> Array:
    (inputs, process), unit = regression, space.to_unit(space.spoiled(theta))
    variance = error.variance(process, inputs(unit))
    if draws is not None:
        variance += ((jax.vmap(Mean.__call__, (0, None))(draws, unit) - mean(unit)) ** 2).mean(0)
    return jnp.sqrt(variance + 1e-60)
