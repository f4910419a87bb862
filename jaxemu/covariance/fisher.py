"""How well realizations constrain mode amplitudes (Morrison & Schneider 2013, Sec. 3.4).

The mode amplitudes gamma and delta move d and phi along fixed basis vectors (Eq. 3.7). Here the
vectors include the scales sigma_d and sigma_phi of Eqs. 3.5-3.6. The cross term between gamma and
delta (Eq. 3.21) is the trace of a strictly lower triangular matrix, which is zero. So the two are
forecast separately. Shapes have n design points, q modes and p bins.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.precision import einsum, matmul
from jaxemu.covariance.gcd import Factors, cholesky
from jaxemu.numerics import linalg


@jax.jit
def variance_block(
    modes: Float[Array, "q p"], counts: Float[ArrayLike, " *batch"]
) -> Float[Array, "*batch q q"]:
    """The Fisher matrix of gamma at design points with `counts` realizations (Eq. 3.19)."""
    return 0.5 * jnp.asarray(counts)[..., None, None] * matmul(modes, modes.T)


@jax.jit
def regression_block(
    modes: Float[Array, "q p p"], factors: Factors, counts: Float[ArrayLike, " *batch"]
) -> Float[Array, "*batch q q"]:
    """The Fisher matrix of delta at design points with these `factors` and `counts` (Eq. 3.20).

    Each of the `modes` is a basis vector of phi as a strictly lower triangular matrix.
    """
    moved = einsum("qjl,...la->...qja", modes, cholesky(factors))
    moved = moved * jnp.exp(-factors.d / 2)[..., None, :, None]
    return jnp.asarray(counts)[..., None, None] * einsum("...qja,...sja->...qs", moved, moved)


@jax.jit
def independent_errors(blocks: Float[Array, "*batch q q"]) -> Float[Array, "*batch q"]:
    """Marginal errors on the amplitudes when each design point has only its own realizations."""
    identity = jnp.eye(blocks.shape[-1], dtype=blocks.dtype)
    return jnp.linalg.norm(linalg.solve_lower(linalg.cholesky(blocks), identity), axis=-2)


@jax.jit
def joint_errors(
    blocks: Float[Array, "n q q"], prior: Float[Array, "q m m"]
) -> Float[Array, "m q"]:
    """Marginal errors when Gaussian-process priors link the design points (Eq. 3.13).

    Args:
        blocks: The Fisher matrix at each of the n design points.
        prior: Each mode's prior covariance (Eq. 3.10) between m >= n points. The design comes
            first, and the rest are points without realizations.
    """
    n, q, _ = blocks.shape
    # With F = R R^T the posterior is K - K R (I + R^T K R)^-1 R^T K: the nearly singular K of a
    # smooth mode is never inverted.
    root = linalg.cholesky(blocks)
    inner = einsum("ika,kij,jkb->iajb", root, prior[:, :n, :n], root).reshape(n * q, n * q)
    cross = einsum("ika,kim->iamk", root, prior[:, :n]).reshape(n * q, -1)
    factor = linalg.cholesky(inner + jnp.eye(n * q, dtype=inner.dtype))
    explained = (linalg.solve_lower(factor, cross) ** 2).sum(0).reshape(-1, q)
    return jnp.sqrt(jnp.maximum(jnp.diagonal(prior, axis1=1, axis2=2).T - explained, 0))
