"""A prediction with its error, kept in low-rank form."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemu._jax.precision import matmul

MAX_COVARIANCE_ENTRIES = 2**30


class Prediction(eqx.Module):
    """`mean` and `std` have the shape (..., *shape), in the outputs' own units.

    The error is a sum of r fixed `vectors` with independent normal `amplitudes`, plus a part that
    is `independent` between outputs. If `relative`, these describe the logarithm: `mean` is then
    the median, and the covariance is linearised about it.
    """

    mean: Float[Array, "*batch_shape"]
    std: Float[Array, "*batch_shape"]
    amplitudes: Float[Array, "*batch r"]
    vectors: Float[Array, "r *shape"]
    independent: Float[Array, "*batch_shape"]
    relative: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        mean: Array,
        amplitudes: Array,
        vectors: Array,
        independent: Array,
        relative: bool,
        shared: Array | None = None,
    ) -> "Prediction":
        """Work out `std`, of which the vectors' part is `shared` if that is known already.

        The error grows by the rounding of the caller's precision.
        """
        rounding = jnp.finfo(mean.dtype).eps * jax.lax.stop_gradient(
            2 + jnp.abs(jnp.log(mean)) if relative else 2 * jnp.abs(mean)
        )
        independent = independent + rounding
        shared = spread_of(amplitudes, vectors) if shared is None else shared
        std = in_quadrature([shared, independent])
        return cls(
            mean, std * mean if relative else std, amplitudes, vectors, independent, relative
        )

    @property
    def modes(self) -> Float[Array, "*batch_r_shape"]:
        """(..., r, *shape): covariance = sum of modes modes^T + diag(independent_std^2)."""
        modes = self.amplitudes[..., None] * self._flat_vectors()
        modes = modes.reshape(self.amplitudes.shape + self._shape)
        mean = jnp.expand_dims(self.mean, self.amplitudes.ndim - 1)
        return modes * mean if self.relative else modes

    @property
    def independent_std(self) -> Float[Array, "*batch_shape"]:
        """The part of the error that is independent between outputs, in their units."""
        return self.independent * self.mean if self.relative else self.independent

    @jax.jit
    def covariance(self) -> Float[Array, "*batch m m"]:
        """The dense covariance of the m flattened outputs."""
        batch, outputs = self.amplitudes.shape[:-1], math.prod(self._shape)
        if self.mean.size * outputs > MAX_COVARIANCE_ENTRIES:
            raise ValueError(
                f"A dense covariance of shape {(*batch, outputs, outputs)} is past the limit of "
                f"{MAX_COVARIANCE_ENTRIES:,} entries. Use `modes` and `independent_std`."
            )
        modes = self.modes.reshape(*self.amplitudes.shape, outputs)
        diagonal = self.independent_std.reshape(*batch, outputs, 1) ** 2
        return matmul(modes.mT, modes) + diagonal * jnp.eye(outputs, dtype=diagonal.dtype)

    @jax.jit(static_argnames="n")
    def sample(self, key: PRNGKeyArray, n: int = 1) -> Float[Array, "n *batch_shape"]:
        """`n` draws from the prediction's distribution, along a new first axis."""
        shared_key, own_key = jax.random.split(key)
        shape, dtype = (n, *self.mean.shape), self.mean.dtype
        weights = self.amplitudes * jax.random.normal(
            shared_key, (n, *self.amplitudes.shape), dtype
        )
        error = matmul(weights[..., None, :], self._flat_vectors()[None]).reshape(shape)
        error += self.independent * jax.random.normal(own_key, shape, dtype)
        return self.mean * jnp.exp(error) if self.relative else self.mean + error

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.mean.shape[self.amplitudes.ndim - 1 :]

    def _flat_vectors(self) -> Float[Array, "*#batch r m"]:
        """`vectors`, which have leading axes of their own if they came out of `vmap` or `scan`."""
        *own, count = self.vectors.shape[: self.vectors.ndim - len(self._shape)]
        shared = [1] * (self.amplitudes.ndim - 1 - len(own))
        return self.vectors.reshape(*own, *shared, count, math.prod(self._shape))


def spread_of(
    amplitudes: Float[Array, "*batch r"], vectors: Float[Array, "r *shape"]
) -> Float[Array, "*batch_shape"]:
    """The standard deviation of a sum of `vectors` with independent normal `amplitudes`."""
    unit = unit_of(jnp.abs(vectors).max(0))
    squares = matmul(amplitudes**2, (vectors / unit).reshape(len(vectors), unit.size) ** 2)
    return unit * root(squares.reshape(amplitudes.shape[:-1] + unit.shape))


def in_quadrature(parts: Sequence[Any]) -> Array:
    """The root of the sum of the squares of `parts`, which broadcast."""
    unit = unit_of(reduce(jnp.maximum, map(jnp.abs, parts)))
    return unit * root(reduce(jnp.add, ((part / unit) ** 2 for part in parts)))


def unit_of(size: Array) -> Array:
    """A unit in which to square numbers up to `size`: 1e-20 squared is lost in float32."""
    return jax.lax.stop_gradient(jnp.where(size == 0, 1.0, size))


def root(square: Array) -> Array:
    """A square root with a finite gradient at zero, and for what rounding has made negative."""
    return jnp.where(square <= 0, 0.0, jnp.sqrt(jnp.where(square <= 0, 1.0, square)))
