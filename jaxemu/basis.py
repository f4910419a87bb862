"""Standardisation, the principal-component basis, and projection (Heitmann et al. 2009, 2.2.1)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray
from jaxemu.core.stored import Stored


class Basis(Stored, kind="basis"):
    """Describes m flattened outputs by q weights, as `mean + weights @ vectors`.

    All three fields are in the units of the outputs. The rows of `vectors / scale` are orthogonal.
    """

    mean: Float[AnyArray, " m"]
    scale: Float[AnyArray, " #m"]
    vectors: Float[AnyArray, "q m"]

    @property
    def eigenvalues(self) -> Float[AnyArray, " q"]:
        """The variance of the standardised outputs along each vector."""
        return ((self.vectors / self.scale) ** 2).sum(1)


@jax.jit(static_argnames="each_output")
def standardise(
    y: Float[AnyArray, "n m"], each_output: bool = False
) -> tuple[Float[Array, "n m"], Float[Array, " m"], Float[Array, " #m"]]:
    """`(y - mean) / scale` for n runs of m outputs, and then the mean and the scale.

    The scale is the rms about the mean: one number for all the outputs, or one for `each_output`.
    """
    mean = y[0] + (y - y[0]).mean(0)  # exact for a constant output
    axis = 0 if each_output else None
    # Dividing by the largest deviation first keeps the squares from overflowing.
    size = jax.lax.stop_gradient(jnp.abs(y - mean).max(axis))
    # An output that varies only by rounding is constant.
    varies = size > 16 * jnp.finfo(y.dtype).eps * jnp.abs(y).max(axis)
    size = jnp.where(varies, size, 1.0)
    centred = jnp.where(varies, (y - mean) / size, 0.0)
    spread = jnp.sqrt(jnp.where(varies, (centred**2).mean(axis), 1.0))
    return centred / spread, mean, jnp.atleast_1d(size * spread)


@jax.jit(static_argnames=("components", "each_output"))
def principal_components(
    y: Float[AnyArray, "n m"], components: int | None = None, each_output: bool = False
) -> tuple[Basis, Float[Array, "n q"]]:
    """The basis of Eq. 13, and the runs' weights in it, which have unit variance.

    It keeps the leading `components`, or all of them. `each_output` is as for `standardise`.
    """
    standard, mean, scale = standardise(y, each_output)
    left = jnp.linalg.svd(standard, full_matrices=False)[0][:, :components]
    largest = jnp.take_along_axis(left, jnp.abs(left).argmax(0, keepdims=True), axis=0)
    weights = left * jnp.sign(largest) * len(y) ** 0.5  # the sign is the same on every machine
    return Basis(mean, scale, matmul(weights.T, standard) * scale / len(y)), weights


@jax.jit(static_argnames="each_output")
def separate_outputs(
    y: Float[AnyArray, "n m"], each_output: bool = False
) -> tuple[Basis, Float[Array, "n m"]]:
    """As `principal_components`, but each vector holds one output. The largest comes first."""
    standard, mean, scale = standardise(y, each_output)
    spread = standard.std(0)
    order = jnp.argsort(-spread)
    weights = standard / jnp.where(spread > 0, spread, 1.0)
    return Basis(mean, scale, jnp.diag(spread * scale)[order]), weights[:, order]


@jax.jit
def dual_vectors(basis: Basis) -> Float[Array, "m q"]:
    """The matrix that takes centred outputs to their least-squares weights (Eq. B9)."""
    norms = jnp.where(basis.eigenvalues > 0, basis.eigenvalues, 1.0)
    return jnp.transpose(basis.vectors / basis.scale / basis.scale) / norms


@jax.jit
def project(basis: Basis, y: Float[AnyArray, "*batch m"]) -> Float[Array, "*batch q"]:
    """The least-squares weights of the outputs `y`."""
    return matmul(y - basis.mean, dual_vectors(basis))


@jax.jit
def expand(basis: Basis, weights: Float[AnyArray, "*batch q"]) -> Float[Array, "*batch m"]:
    """The outputs that `weights` describe (Eq. 11)."""
    return matmul(weights, basis.vectors) + basis.mean
