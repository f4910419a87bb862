"""The generalized Cholesky decomposition (Morrison & Schneider 2013, Sec. 3.1).

The inverse of a covariance is T^T D^-1 T, with D = diag(exp d) and T = I - phi. Row j of the
strictly lower triangular phi regresses bin j on the bins before it, and exp(d_j) is the variance
that is left. Any real d and phi give a positive definite matrix, so both can be interpolated.

The paper's n_b bins are p in the shapes here. d and phi have m = p (p + 1) / 2 components in all.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import namespace
from jaxemu.numerics import linalg


class Factors(NamedTuple):
    """The log variances d (Eq. 3.4) and the strictly lower triangular phi (Eq. 3.3)."""

    d: Float[Array, "*batch p"]
    phi: Float[Array, "*batch p p"]


@jax.jit
def decompose(covariance: Float[ArrayLike, "*batch p p"]) -> Factors:
    """The factors of each matrix (Eq. 3.2), which are NaN if it is not positive definite."""
    root = linalg.cholesky(covariance)
    scale = jnp.diagonal(root, axis1=-2, axis2=-1)
    return Factors(2 * jnp.log(scale), -jnp.tril(_invert_unit(root / scale[..., None, :]), -1))


@jax.jit
def cholesky(factors: Factors) -> Float[Array, "*batch p p"]:
    """The lower Cholesky factor T^-1 D^1/2."""
    return _invert_unit(-factors.phi) * jnp.exp(factors.d / 2)[..., None, :]


def times_cholesky(matrix: Float[Any, "k p"], factors: Factors) -> Float[Array, "k p"]:
    """`matrix @ cholesky(factors)`, by one triangular solve."""
    solved = linalg.solve_lower(-factors.phi, matrix.T, transposed=True, unit_diagonal=True).T
    return solved * jnp.exp(factors.d / 2)[None]


@jax.jit
def compose(factors: Factors) -> Float[Array, "*batch p p"]:
    """The covariance (Eq. 3.1): the inverse of `decompose`."""
    return gram(cholesky(factors))


def gram(root: Float[Array, "*batch k p"]) -> Float[Array, "*batch k k"]:
    """root root^T, symmetric to the last bit."""
    # In small units, terms of the sums would underflow float32 although the sums do not.
    scale = jax.lax.stop_gradient(abs(root).max(-1, keepdims=True))
    product = matmul(root / scale, (root / scale).mT)
    return (product + product.mT) / 2 * (scale * scale.mT)


def whiten(factors: Factors, vectors: Float[Array, "*batch r p"]) -> Float[Array, "*batch r p"]:
    """D^-1/2 T v for each row v, in O(p^2)."""
    return (vectors - matmul(vectors, factors.phi.mT)) * jnp.exp(-factors.d / 2)[..., None, :]


@jax.jit
def log_likelihood(
    factors: Factors, moments: Float[Array, "*batch p p"], counts: Float[ArrayLike, " *batch"]
) -> Float[Array, " *batch"]:
    """Eq. 3.8 at each design point: the Gaussian log-likelihood without its term in 2 pi.

    Args:
        factors: d and phi at each design point.
        moments: The mean outer product of the residuals, S of Eq. 3.9.
        counts: Degrees of freedom: the number of realizations, less one about their own mean.
    """
    d, phi = factors
    t = jnp.eye(d.shape[-1], dtype=phi.dtype) - phi
    residual_variance = (matmul(t, moments) * t).sum(-1)
    return -0.5 * jnp.asarray(counts) * (d + residual_variance * jnp.exp(-d)).sum(-1)


def _invert_unit(lower: Float[Array, "*batch p p"]) -> Float[Array, "*batch p p"]:
    """The inverse of a unit lower triangular matrix. The given diagonal is not read."""
    identity = jnp.eye(lower.shape[-1], dtype=lower.dtype)
    return linalg.solve_lower(lower, identity, unit_diagonal=True)


def unpack(components: Float[Any, "*batch m"]) -> Factors:
    """Factors from the p (p + 1) / 2 components that emulators interpolate: d, then phi."""
    bins = math.isqrt(2 * components.shape[-1])
    return Factors(components[..., :bins], _fill_lower(components[..., bins:], bins))


def pack(d: Float[Any, "*batch p"], phi: Float[Any, "*batch p p"]) -> Float[np.ndarray, "*batch m"]:
    """The inverse of `unpack`."""
    rows, columns = lower_indices(d.shape[-1])
    return np.concatenate([d, np.asarray(phi)[..., rows, columns]], axis=-1)


def roots_in_frame(
    frame: Float[np.ndarray, "k p"], components: Float[np.ndarray, "n m"]
) -> Float[np.ndarray, "n k p"]:
    """`frame @ cholesky(unpack(components))` in NumPy, which compiles nothing."""
    d, phi = unpack(components)
    return np.asarray(frame @ np.linalg.inv(np.eye(d.shape[1]) - phi) * np.exp(d[:, None] / 2))


@cache
def lower_indices(bins: int) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
    """The row and column of each packed element of phi."""
    rows, columns = np.tril_indices(bins, -1)
    order = np.argsort(_fill_lower(np.arange(len(rows)), bins)[rows, columns])
    return rows[order], columns[order]


def _fill_lower(values: Any, bins: int) -> Any:
    """Strictly lower triangular matrices that hold `values`."""
    # Laid out forwards and then backwards, each value falls below the diagonal exactly once.
    # That needs no gather, whose transpose is a slow scatter.
    xp = namespace(values)
    batch = values.shape[:-1]
    both = xp.concatenate([values, values[..., ::-1]], axis=-1).reshape(*batch, bins, bins - 1)
    return xp.tril(xp.pad(both, [(0, 0)] * (len(batch) + 1) + [(0, 1)]), -1)
