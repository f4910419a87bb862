"""Fisher forecasts by automatic differentiation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import einsum, matmul
from jaxemu.core.function import Named
from jaxemu.inference.noise import FixedNoise
from jaxemu.inference.posterior import Posterior, require_posterior
from jaxemu.numerics import linalg


class Forecast(NamedTuple):
    """The Fisher matrix of the free parameters at `centre`, as a sum of three terms.

    mu is the model's mean and C the covariance. A subscript is a derivative by that parameter.
    """

    names: tuple[str, ...]
    centre: Float[np.ndarray, " d"]
    from_mean: Float[np.ndarray, "d d"]  # mu_a^T C^-1 mu_b
    from_covariance: Float[np.ndarray, "d d"]  # tr(C^-1 C_a C^-1 C_b) / 2
    from_prior: Float[np.ndarray, "d d"]  # the log-prior's curvature: none for a uniform one

    @property
    def matrix(self) -> Float[np.ndarray, "d d"]:
        """The whole Fisher matrix, in the order of `names`."""
        return self.from_mean + self.from_covariance + self.from_prior

    @property
    def covariance(self) -> Float[np.ndarray, "d d"]:
        """The inverse of `matrix`; ValueError if some direction is not constrained."""
        scale = np.sqrt(np.diag(self.matrix).clip(np.finfo(float).tiny))
        values, vectors = np.linalg.eigh(self.matrix / scale / scale[:, None])
        if values[0] < 1e-11:
            loose = np.array(self.names)[abs(vectors[:, 0]) > 0.2]
            raise ValueError(
                f"A combination of {', '.join(loose)} is not constrained. Hold one of them fixed, "
                "or give it a Gaussian prior."
            )
        return (vectors / values) @ vectors.T / scale / scale[:, None]

    @property
    def errors(self) -> dict[str, float]:
        """Each parameter's marginal standard deviation."""
        return dict(zip(self.names, np.sqrt(np.diag(self.covariance)).tolist(), strict=True))

    def sample(self, n: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Draws from the forecast Gaussian, for `corner`."""
        noise = np.random.default_rng(seed).normal(size=(len(self.names), n))
        draws = self.centre[:, None] + np.linalg.cholesky(self.covariance) @ noise
        return dict(zip(self.names, draws, strict=True))


def fisher(posterior: Posterior, params: Named) -> Forecast:
    """The Fisher matrix at `params`. It does not depend on the data.

    The model's error is added to the covariance, but is held at its value at `params`. How that
    error varies tells nothing about the parameters. A discrepancy is part of the covariance too,
    and the other parameters' errors depend on the amplitude and length that `params` gives it.
    """
    theta = require_posterior(posterior).stack(params)
    if theta.ndim != 1:
        raise ValueError("Give one value for each parameter.")
    likelihood = posterior.likelihood
    likelihood.named(posterior.complete(theta))  # raises if the point is outside a domain
    slopes, changes, prior = (np.asarray(x, float) for x in call(_derivatives, posterior, theta))
    if not np.isfinite(slopes.sum() + changes.sum() + prior.sum()):
        raise ValueError("The derivatives are not finite there. Is the point inside the domain?")
    from_mean = slopes @ slopes.T
    from_covariance = 0.5 * np.einsum("aij,bji->ab", changes, changes, optimize=True)
    if likelihood.student_dof is not None:  # the multivariate t has less information
        total = likelihood.student_dof + len(likelihood.data)
        from_mean *= total / (total + 2)
        traces = np.einsum("aii->a", changes)
        from_covariance = (total * from_covariance - 0.5 * np.outer(traces, traces)) / (total + 2)
    return Forecast(posterior.names, theta, from_mean, from_covariance, prior)


def _derivatives(posterior: Posterior, theta: Array) -> tuple[Array, Array, Array]:
    """The ingredients of the three terms of a `Forecast`.

    They are the whitened derivatives of the mean; C times the derivatives of C^-1, in a basis where
    C is well conditioned; and minus the Hessian of the log-prior.
    """
    likelihood = posterior.likelihood
    params = posterior.complete(theta)
    modes = likelihood.error_modes(params)

    def mean(point: Array) -> Array:
        return likelihood.mean(posterior.complete(point))

    slopes, _ = likelihood.whiten(jax.jacfwd(mean)(theta).T, params, mean(theta), modes)
    prior = -jax.hessian(posterior.prior.log_prob)(theta)
    if isinstance(likelihood.noise, FixedNoise) and likelihood.discrepancy is None:
        return slopes, jnp.zeros((len(theta), 0, 0)), prior
    basis = linalg.qr_triangle(likelihood.root(params).T)

    def precision(point: Array) -> Array:
        white, _ = likelihood.whiten(basis, posterior.complete(point), mean(point), modes)
        return matmul(white, white.T)

    changes = einsum("ij,jka->aik", jnp.linalg.inv(precision(theta)), jax.jacfwd(precision)(theta))
    return slopes, changes, prior
