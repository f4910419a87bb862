"""Predictions whose error modes change shape with the parameters, as after an alignment."""

from collections.abc import Callable
from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.precision import einsum
from jaxemu.core.model import call
from jaxemu.core.prediction import Prediction
from jaxemu.core.stored import Stored

# (model, theta of shape (d,), *shared) -> the prediction at that one point
OnePrediction = Callable[..., Prediction]


class MovingPrediction(Prediction):
    """A batch in which each row has its own error vectors, so the shared `vectors` are empty.

    They would take hundreds of times the memory of `std`, and are computed only for `modes`.
    """

    arguments: tuple[Any, ...]
    one: OnePrediction = eqx.field(static=True)

    @property
    def modes(self) -> Float[Array, "*batch_r_shape"]:
        """(..., r, *shape): covariance = sum of modes modes^T + diag(independent_std^2)."""
        return call(_for_rows(self.one, _modes), *self.arguments)

    def sample(self, key: PRNGKeyArray, n: int = 1) -> Float[Array, "n *batch_shape"]:  # type: ignore[override]
        """`n` draws from the prediction's distribution, along a new first axis."""
        shared_key, own_key = jax.random.split(key)
        weights = jax.random.normal(shared_key, (n, *self.amplitudes.shape))
        modes = self.modes.reshape(*self.amplitudes.shape, -1)
        error = einsum("n...r,...rm->n...m", weights, modes).reshape(n, *self.mean.shape)
        error += self.independent_std[None] * jax.random.normal(own_key, error.shape)
        mean = self.mean[None]
        return mean * jnp.exp(error / mean) if self.relative else mean + error


def predict_rows(one: OnePrediction, model: Stored, theta: Any, *shared: Any) -> Prediction:
    """`one(model, row, *shared)` for each row of `theta`, jitted."""
    if theta.ndim == 1:
        return call(one, model, theta, *shared)
    p = call(_for_rows(one, _without_vectors), model, theta, *shared)
    empty = jnp.zeros((0, *p.mean.shape[theta.ndim - 1 :]))
    arguments = (model, theta, *shared)
    return MovingPrediction(
        p.mean, p.std, p.amplitudes, empty, p.independent, p.relative, arguments, one
    )


@cache
def _for_rows(one: OnePrediction, pick: Callable[[Prediction], Any]) -> Callable[..., Any]:
    def for_rows(model: Stored, theta: Array, *shared: Any) -> Any:
        return over_rows(lambda row: pick(one(model, row, *shared)), theta)

    return for_rows


def _modes(p: Prediction) -> Array:
    return p.modes


def _without_vectors(p: Prediction) -> Prediction:
    return Prediction(p.mean, p.std, p.amplitudes, p.vectors[:0], p.independent, p.relative)
