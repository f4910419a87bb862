"""Exact inference for a zero-mean Gaussian process, given the covariance of its training runs.

`y` holds one series, or several that share the covariance, with the runs along its first axis.
Smooth kernels need float64 here.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray
from jaxemu.numerics.linalg import cholesky, solve_lower


class Conditioned(NamedTuple):
    """The posterior of a process, given its n runs (Heitmann et al. 2009, Eqs. 18-19)."""

    alpha: Float[Array, "n *series"]  # K^-1 y
    whitener: Float[Array, "n n"]  # L^-1, where K = L L^T

    def mean(self, cross: Float[Array, "a n"]) -> Float[Array, "a *series"]:
        """The mean at new points whose covariance with the runs is `cross`."""
        return matmul(cross, self.alpha)

    def variance(
        self, cross: Float[Array, "a n"], prior: Float[Array, " #a"]
    ) -> Float[Array, " a"]:
        """The variance at new points whose variance before conditioning is `prior`."""
        return remaining_variance(self.whitener, cross, prior)


def remaining_variance(whitener: AnyArray, cross: Array, prior: Array) -> Array:
    """The posterior variance, prior - cross K^-1 cross^T, kept from rounding below zero."""
    explained = (matmul(cross, whitener.mT) ** 2).sum(-1)
    return jnp.maximum(prior - explained, 0.0)


@jax.jit
def condition(covariance: Float[Array, "n n"], y: Float[Array, "n *series"]) -> Conditioned:
    """Condition on `y`. The one factorisation gives the mean and the variance at any point."""
    factor = cholesky(covariance)
    n = len(factor)
    solved = solve_lower(factor, jnp.hstack([jnp.eye(n, dtype=factor.dtype), y.reshape(n, -1)]))
    # A product with the explicit inverse would bias the mean where the runs are dense.
    alpha = solve_lower(factor, solved[:, n:], transposed=True)
    return Conditioned(alpha.reshape(y.shape), solved[:, :n])


@jax.jit
def leave_one_out(
    covariance: Float[Array, "n n"], y: Float[Array, "n *series"]
) -> tuple[Float[Array, "n *series"], Float[Array, " n"]]:
    """The mean and variance of each run given the others (Rasmussen & Williams 2006, Eq. 5.12)."""
    alpha, whitener = condition(covariance, y)
    variance = 1 / (whitener**2).sum(0)
    return y - (alpha.T * variance).T, variance


@jax.jit
def log_marginal_likelihood(
    covariance: Float[Array, "n n"], y: Float[Array, "n *series"], series: Any = None
) -> Float[Array, ""]:
    """ln N(y; 0, covariance), summed over the series (Heitmann et al. 2009, Eq. 16).

    `series` is their number, if `y` is padded with columns of zeros.
    """
    y = y.reshape(len(y), -1)
    return _log_likelihood(covariance, y, jnp.asarray(y.shape[1] if series is None else series))


def _log_density(posterior: Conditioned, y: Array, series: Array) -> Array:
    normalisation = jnp.log(jnp.diag(posterior.whitener)).sum() - len(y) / 2 * jnp.log(2 * jnp.pi)
    return series * normalisation - (matmul(posterior.whitener, y) ** 2).sum() / 2


@jax.custom_jvp
def _log_likelihood(covariance: Array, y: Array, series: Array) -> Array:
    return _log_density(condition(covariance, y), y, series)


@_log_likelihood.defjvp
def _log_likelihood_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    # Rasmussen & Williams (2006), Eq. 5.9, is far cheaper than differentiating the factorisation.
    covariance, y, series = primals
    d_covariance, d_y, _ = tangents
    alpha, whitener = posterior = condition(covariance, y)
    slope = (matmul(alpha, alpha.T) - series * matmul(whitener.T, whitener)) / 2
    return _log_density(posterior, y, series), (slope * d_covariance).sum() - (alpha * d_y).sum()
