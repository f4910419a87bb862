"""A prediction with its error, kept in low-rank form."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import matmul
from jaxemu.core.stored import Node

MAX_COVARIANCE_ENTRIES = 2**30

# Where the amplitudes come from, in their order: the name of each source, and how many it has.
Sources = tuple[tuple[Hashable, int], ...]


class Prediction(eqx.Module):
    """What `predict` returns. `mean` and `std` have the shape (..., *shape), in the outputs' units.

    The error is a sum of r `vectors`, each times an independent normal number whose standard
    deviation is in `amplitudes`. To that is added a part that is `independent` between outputs.
    If `relative`, these describe the logarithm. `mean` is then the median, and the covariance is
    linearised about it.
    """

    mean: Float[Array, "*batch_shape"]
    std: Float[Array, "*batch_shape"]
    amplitudes: Float[Array, "*batch r"]
    # Where each row of a batch has vectors of its own, they would take hundreds of times the memory
    # of `std`. This is then a function that computes them.
    vectors: Float[Array, "*#batch r shape"] | Callable[[], Array] | None
    independent: Float[Array, "*batch_shape"]
    relative: bool = eqx.field(static=True)
    sources: Sources = eqx.field(static=True)
    # The vectors' share of `std`. It is kept only until `about` has put the error on a mean.
    correlated_std: Float[Array, "*batch_shape"] | None = eqx.field(default=None, kw_only=True)
    names: tuple[str, ...] | None = eqx.field(static=True, default=None, kw_only=True)

    def __getitem__(self, name: str) -> "Prediction":
        """The prediction of one named output, such as `prediction["mass"].std`."""
        if self.names is None:
            raise KeyError("These outputs have no names. Give `fit` its output_names.")
        if name not in self.names:
            raise KeyError(f"No output is named {name!r}. They are {', '.join(self.names)}.")
        index = (..., *np.unravel_index(self.names.index(name), self.shape))
        return Prediction(
            self.mean[index],
            self.std[index],
            self.amplitudes,
            self.computed_vectors()[index],
            self.independent[index],
            self.relative,
            self.sources,
        )

    @classmethod
    def of_error(
        cls,
        amplitudes: Float[Array, "*batch r"],
        vectors: Float[Array, "r *shape"],
        independent: Float[Array, "*shape"],
        sources: Sources,
        correlated_std: Array | None = None,
    ) -> "Prediction":
        """An error about zero, which `about` puts on a mean.

        `correlated_std` is the vectors' share of `std`, for a caller who has a cheaper way to it.
        """
        if correlated_std is None:
            correlated_std = std_of_modes(amplitudes, vectors)
        std = in_quadrature([correlated_std, independent])
        zero = jnp.zeros_like(std)
        return cls(
            zero,
            std,
            amplitudes,
            vectors,
            independent,
            False,
            sources,
            correlated_std=correlated_std,
        )

    @classmethod
    def sum_of_errors(cls, errors: Sequence["Prediction"]) -> "Prediction":
        """The error of a sum of independent terms, at one point."""
        if len(errors) == 1:
            return errors[0]
        return cls.of_error(
            jnp.concatenate([error.amplitudes for error in errors]),
            jnp.concatenate([error.computed_vectors() for error in errors]),
            in_quadrature([error.independent for error in errors]),
            tuple(source for error in errors for source in error.sources),
            in_quadrature([error._correlated_std() for error in errors]),
        )

    def about(self, mean: Array, relative: bool) -> "Prediction":
        """`mean` with this error, and with the rounding of the caller's precision added to it."""
        size = 2 + jnp.abs(jnp.log(mean)) if relative else 2 * jnp.abs(mean)
        rounding = jnp.finfo(mean.dtype).eps * jax.lax.stop_gradient(size)
        independent = jnp.broadcast_to(self.independent, self.std.shape).reshape(mean.shape)
        independent = independent + rounding
        std = in_quadrature([self._correlated_std().reshape(mean.shape), independent])
        vectors = self.computed_vectors()
        return Prediction(
            mean,
            std * mean if relative else std,
            self.amplitudes,
            vectors.reshape(len(vectors), *mean.shape[self.amplitudes.ndim - 1 :]),
            independent,
            relative,
            self.sources,
        )

    @property
    def modes(self) -> Float[Array, "*batch_r_shape"]:
        """(..., r, *shape): covariance = sum of modes modes^T + diag(independent_std^2)."""
        modes = self.amplitudes[..., None] * self._flat_vectors()
        modes = modes.reshape(self.amplitudes.shape + self.shape)
        mean = jnp.expand_dims(self.mean, self.amplitudes.ndim - 1)
        return _times(modes, mean) if self.relative else modes

    @property
    def independent_std(self) -> Float[Array, "*batch_shape"]:
        """The part of the error that is independent between outputs, in their units."""
        return _times(self.independent, self.mean) if self.relative else self.independent

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the prediction at one point."""
        return self.mean.shape[self.amplitudes.ndim - 1 :]

    @jax.jit
    def covariance(self) -> Float[Array, "*batch m m"]:
        """The dense covariance of the m flattened outputs."""
        batch = self.amplitudes.shape[:-1]
        outputs = math.prod(self.shape)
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
        vector_key, output_key = jax.random.split(key)
        for_vectors = jax.random.normal(vector_key, (n, *self.amplitudes.shape), self.mean.dtype)
        for_outputs = jax.random.normal(output_key, (n, *self.mean.shape), self.mean.dtype)
        return jax.vmap(self.displaced)(for_vectors, for_outputs)

    def displaced(
        self, for_vectors: Float[Array, "*#batch r"], for_outputs: Float[Array, "*#batch_shape"]
    ) -> Float[Array, "*batch_shape"]:
        """The mean plus the error that these standard normal numbers give."""
        weights = self.amplitudes * jnp.broadcast_to(for_vectors, self.amplitudes.shape)
        error = matmul(weights[..., None, :], self._flat_vectors()).reshape(self.mean.shape)
        error += self.independent * jnp.broadcast_to(for_outputs, self.mean.shape)
        return self.mean * jnp.exp(error) if self.relative else self.mean + error

    def computed_vectors(self) -> Any:
        """`vectors` as an array, also where a batch has put off computing them."""
        return self.vectors() if callable(self.vectors) else self.vectors

    def _correlated_std(self) -> Array:
        if self.correlated_std is None:
            return std_of_modes(self.amplitudes, self.computed_vectors())
        return self.correlated_std

    def _flat_vectors(self) -> Float[Array, "*#batch r m"]:
        """The vectors, with one axis for each of the batch's and with flat outputs."""
        vectors = self.computed_vectors()
        *own_axes, count = vectors.shape[: vectors.ndim - len(self.shape)]
        shared_axes = [1] * (self.amplitudes.ndim - 1 - len(own_axes))
        return vectors.reshape(*own_axes, *shared_axes, count, math.prod(self.shape))


def predict_rows(
    at_point: Callable[..., Prediction], model: Node, theta: Any, *shared: Any
) -> Prediction:
    """`at_point(model, row, *shared)` for each row of `theta`, jitted."""
    if theta.ndim == 1:
        return call(at_point, model, theta, *shared)
    batch = call(_rows_without_vectors, model, theta, *shared, at_point=at_point)
    return dataclasses.replace(batch, vectors=_LaterVectors((model, theta, *shared), at_point))


class _LaterVectors(eqx.Module):
    """What it takes to compute the vectors of each row of a batch."""

    arguments: tuple[Any, ...]
    at_point: Callable[..., Prediction] = eqx.field(static=True)

    def __call__(self) -> Array:
        return call(_vectors_of_rows, *self.arguments, at_point=self.at_point)


def _rows_without_vectors(model: Node, theta: Array, *shared: Any, at_point: Any) -> Prediction:
    def without_vectors(row: Array) -> Prediction:
        return dataclasses.replace(at_point(model, row, *shared), vectors=None)

    return over_rows(without_vectors, theta)


def _vectors_of_rows(model: Node, theta: Array, *shared: Any, at_point: Any) -> Array:
    return over_rows(lambda row: at_point(model, row, *shared).vectors, theta)


def std_of_modes(
    amplitudes: Float[Array, "*batch r"], vectors: Float[Array, "r *shape"]
) -> Float[Array, "*batch_shape"]:
    """The standard deviation of a sum of `vectors` with independent normal `amplitudes`."""
    unit = unit_of(jnp.abs(vectors).max(0, initial=0))
    squares = matmul(amplitudes**2, (vectors / unit).reshape(len(vectors), unit.size) ** 2)
    return unit * safe_sqrt(squares.reshape(amplitudes.shape[:-1] + unit.shape))


def in_quadrature(parts: Sequence[Any]) -> Array:
    """The root of the sum of the squares of `parts`, which broadcast."""
    unit = unit_of(reduce(jnp.maximum, map(jnp.abs, parts)))
    return unit * safe_sqrt(reduce(jnp.add, ((part / unit) ** 2 for part in parts)))


def unit_of(size: Array) -> Array:
    """A unit in which to square numbers up to `size`, since 1e-20 squared is lost in float32."""
    return jax.lax.stop_gradient(jnp.where(size == 0, 1.0, size))


def safe_sqrt(square: Array) -> Array:
    """A square root that is zero, with a finite gradient, where its argument is zero or less."""
    return jnp.where(square <= 0, 0.0, jnp.sqrt(jnp.where(square <= 0, 1.0, square)))


def _times(relative: Array, mean: Array) -> Array:
    """Their product. An empty output stays NaN, but does not spoil the others' gradients."""
    is_empty = jnp.isnan(mean)
    return jnp.where(is_empty, jnp.nan, relative * jnp.where(is_empty, 0, mean))
