"""One term of an emulator: a basis, and the Gaussian processes of its weights."""

import dataclasses
import hashlib
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import Label, without_labels
from jaxemu._jax.precision import Float64, in_float64
from jaxemu._jax.tracing import AnyArray, is_traced, namespace
from jaxemu.basis import Basis
from jaxemu.core.prediction import Sources
from jaxemu.core.space import Space
from jaxemu.core.stored import Stored
from jaxemu.gp.mean import Mean
from jaxemu.gp.process import GaussianProcess, InputMap
from jaxemu.gp.uncertainty import Uncertainty, stacked

_NOISE_PATTERNS = 16  # the draws of white noise with which `Layer.mapped` carries `rest`


class Layer(Stored, kind="layer"):
    """`basis.mean + weights(theta) @ basis.vectors`, with its error.

    The outputs are flat (m,) and transformed. The principal components that the basis leaves out
    give the truncation error, which has the covariance `tail^T tail + diag(rest^2)` at every point.

    The fields' names are those of model files. Call `restore` on a layer that is newly built.
    """

    space: Space = eqx.field(static=True)
    basis: Basis
    tail: Float[AnyArray, "t m"]  # the leading components among those left out
    rest: Float[AnyArray, " m"]  # the standard deviation from the others, without correlations
    regression: Float64[tuple[InputMap, GaussianProcess]]
    uncertainty: Float64[Uncertainty]
    # The weights of each run as the other runs predict them, and their standard deviations
    held_out: Float[AnyArray, "2 n q"] | None = None
    # The runs in the kernel's coordinates, if the processes keep only some of them
    design: Float[AnyArray, "n f"] | None = None
    # A file leaves out these three, and `restore` computes them.
    mean: Any = None  # a Float64[Mean]
    draws: Any = None  # the same for each draw of the hyperparameters, stacked
    label: Label | None = None  # a hash of the fit: models that hold this layer share its error

    def compact(self) -> "Layer":
        return dataclasses.replace(self, mean=None, draws=None, label=None)

    def restore(self) -> "Layer":
        inputs, process = self.regression.value
        draws = stacked([Mean.of(inputs, draw) for draw in self.uncertainty.value.each_draw])
        label = self.label
        if not is_traced(process):
            content = np.asarray(process.alpha[0]).tobytes() + np.asarray(process.x).tobytes()
            if (learned := self.uncertainty.value.learned) is not None:
                content += np.asarray(learned.linear).tobytes()
            label = Label(hashlib.sha256(content).digest())
        mean = Float64(Mean.of(inputs, process))
        return dataclasses.replace(self, mean=mean, draws=Float64(draws), label=label)

    @property
    def sources(self) -> Sources:
        """The name and the length of each of the two parts of `amplitudes`."""
        return (
            ((self.label, "basis"), len(self.basis.vectors)),
            ((self.label, "truncation"), len(self.tail)),
        )

    @property
    def truncation(self) -> Float[AnyArray, " m"]:
        """The standard deviation of each output's truncation error."""
        return np.hypot.reduce(np.vstack([self.tail, self.rest]))

    @property
    def input_map(self) -> InputMap:
        """From the unit cube to the kernel's coordinates."""
        return self.regression.value[0]

    @property
    def process(self) -> GaussianProcess:
        """The processes of the weights."""
        return self.regression.value[1]

    def weights(self, theta: Float[Any, " d"]) -> Float[Array, " q"]:
        """The weights at one point. Outside the domain they and their gradient are NaN."""
        return in_float64(partial(_weights, self.space))(self.mean, theta)

    def mapped(self, linear: Callable[[Any], Any]) -> tuple["Layer", tuple[int, ...]]:
        """The layer after a `linear` map of each row of an array (rows, m), and the new shape."""
        # `rest` is stored without its correlations. Map it once as fully correlated and several
        # times as white noise, and keep the larger result.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_NOISE_PATTERNS, len(self.rest)))
        parts = self.basis.mean[None], self.basis.vectors, self.tail, self.rest[None]
        rows = linear(namespace(self).vstack([*parts, signs * self.rest]))
        xp = namespace(rows)
        ends = np.cumsum([len(part) for part in parts])
        mean, vectors, tail, correlated, white = xp.split(rows.reshape(len(rows), -1), ends)
        rest = xp.maximum(abs(correlated[0]), reduce(xp.hypot, white) / _NOISE_PATTERNS**0.5)
        basis = Basis(mean[0], np.ones(1), vectors)
        return dataclasses.replace(self, basis=basis, tail=tail, rest=rest), rows.shape[1:]

    def on_host(self, method: Callable[..., Array], theta: Float[np.ndarray, "n d"]) -> np.ndarray:
        """`Layer.weights` or `Layer.amplitudes` for many rows, as a NumPy array."""
        return np.asarray(_over_rows(method, without_labels(self), theta))

    def amplitudes(self, theta: Float[Any, " d"]) -> Float[Array, " q+t"]:
        """The standard deviation along each row of `basis.vectors` and then of `tail`."""
        parts = self.regression, self.uncertainty, self.mean, self.draws
        std = in_float64(partial(_std, self.space))(*parts, theta)
        return jnp.concatenate([std, jnp.ones(len(self.tail), std.dtype)])


@jax.jit(static_argnums=0)
def _over_rows(method: Callable[..., Array], layer: Layer, theta: Array) -> Array:
    return over_rows(partial(method, layer), theta)


def _weights(space: Space, mean: Mean, theta: Array) -> Array:
    return mean(space.to_unit(space.nan_outside(theta)))


def _std(
    space: Space,
    regression: tuple[InputMap, GaussianProcess],
    uncertainty: Uncertainty,
    mean: Mean,
    draws: Mean | None,
    theta: Array,
) -> Array:
    """The weights' error: the processes' variance, plus the scatter of the draws' means."""
    inputs, process = regression
    unit = space.to_unit(space.nan_outside(theta))
    variance = uncertainty.variance(process, inputs(unit))
    if draws is not None:
        variance += ((jax.vmap(Mean.__call__, (0, None))(draws, unit) - mean(unit)) ** 2).mean(0)
    return jnp.sqrt(variance + 1e-60)  # the offset keeps the gradient finite at zero
