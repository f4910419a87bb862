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


class Posterior(NamedTuple):
    """A process conditioned on its runs (Heitmann et al. 2009, Eqs. 18-19)."""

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
    """What the runs leave unexplained of the variance `prior`."""
    explained = (matmul(cross, whitener.mT) ** 2).sum(-1)
    return jnp.maximum(prior - explained, 0.0)


@jax.jit
def condition(covariance: Float[Array, "n n"], y: Float[Array, "n *series"]) -> Posterior:
    """Factorise the covariance once, for the mean and the variance anywhere."""
    factor = cholesky(covariance)
    runs = len(factor)
    solved = solve_lower(
        factor, jnp.hstack([jnp.eye(runs, dtype=factor.dtype), y.reshape(runs, -1)])
    )
    # A product with the explicit inverse would bias the mean where the runs are dense.
    alpha = solve_lower(factor, solved[:, runs:], transposed=True)
    return Posterior(alpha.reshape(y.shape), solved[:, :runs])


@jax.jit
def leave_one_out(
    covariance: Float[Array, "n n"], y: Float[Array, "n *series"]
) -> tuple[Float[Array, "n *series"], Float[Array, " n"]]:
    """The mean and variance of each run given all the others (Rasmussen & Williams, Eq. 5.12)."""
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


def _value(posterior: Posterior, y: Array, series: Array) -> Array:
    normalisation = jnp.log(jnp.diag(posterior.whitener)).sum() - len(y) / 2 * jnp.log(2 * jnp.pi)
    return series * normalisation - (matmul(posterior.whitener, y) ** 2).sum() / 2


@jax.custom_jvp
def _log_likelihood(covariance: Array, y: Array, series: Array) -> Array:
    return _value(condition(covariance, y), y, series)


@_log_likelihood.defjvp
def _log_likelihood_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    # Rasmussen & Williams, Eq. 5.9: far cheaper than differentiating the factorisation.
    covariance, y, series = primals
    alpha, whitener = posterior = condition(covariance, y)
    slope = (matmul(alpha, alpha.T) - series * matmul(whitener.T, whitener)) / 2
    return _value(posterior, y, series), (slope * tangents[0]).sum() - (alpha * tangents[1]).sum()
