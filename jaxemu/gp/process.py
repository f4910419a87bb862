"""Gaussian processes for the weights of a basis. Neighbouring components may share a kernel."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray, namespace
from jaxemu.core.stored import Stored
from jaxemu.gp.algebra import Posterior, condition
from jaxemu.gp.kernels import PROFILES, Profile, squared_distance

# Times the number of runs and the prior variance: enough that no Cholesky factorisation fails.
JITTER = 1e-14


class Hyperparameters(Stored, kind="hyperparameters"):
    """The covariance `variance * kernel(sum of beta dx^2) + trend + nugget`, for each group.

    `trend` holds the prior variances of a constant, a linear and a quadratic term.
    """

    beta: Float[AnyArray, "*groups d"]
    variance: Float[AnyArray, " *groups"]
    trend: Float[AnyArray, "*groups 3"]
    nugget: Float[AnyArray, " *groups"]

    @property
    def rho(self) -> Float[np.ndarray, "*groups d"]:
        """The squared exponential's correlation at half an axis (Heitmann et al. 2009, Eq. B2)."""
        return np.exp(-np.asarray(self.beta) / 4)

    def __getitem__(self, index: Any) -> "Hyperparameters":
        return jax.tree.map(lambda leaf: leaf[index], self)

    def white(self, runs: Any) -> Float[Array, " *groups"]:
        """The variance that no two runs share: the nugget and the jitter."""
        return self.nugget + JITTER * runs * (self.variance + self.trend.sum(-1))

    def covariance(
        self, profile: Profile, x1: Float[AnyArray, "a d"], x2: Float[AnyArray, "b d"]
    ) -> Float[Array, "*groups a b"]:
        """The covariance between two sets of centred points, without the white part."""
        correlation = profile(squared_distance(x1, x2, self.beta))
        return self._total(correlation, matmul(standard(x1), standard(x2).T))

    def prior(self, point: Float[AnyArray, " d"]) -> Float[Array, "*groups 1 1"]:
        """The covariance of a point with itself."""
        return self._total(1.0, (standard(point) ** 2).sum())

    def of_runs(
        self, profile: Profile, x: Float[AnyArray, "n d"], noise: Float[AnyArray, " n"]
    ) -> Float[Array, "n n"]:
        """One group's covariance of the training runs, whose known noise has variance `noise`."""
        return self.covariance(profile, x, x) + jnp.diag(self.white(len(x)) + noise)

    def _total(self, correlation: Any, product: Array) -> Array:
        constant, linear, quadratic = (self.trend[..., i, None, None] for i in range(3))
        stationary = self.variance[..., None, None] * correlation
        return stationary + constant + product * (linear + quadratic * product)


def standard(x: AnyArray) -> Any:
    """Points of the centred cube, scaled to a mean squared length of 1."""
    return x * (12 / x.shape[-1]) ** 0.5


def _monomials(x: Float[AnyArray, "*batch d"]) -> Float[Array, "*batch (d+1)*(d+1)"]:
    affine = jnp.concatenate([jnp.ones_like(x[..., :1]), standard(x)], axis=-1)
    return (affine[..., :, None] * affine[..., None, :]).reshape(*x.shape[:-1], -1)


def _trend_coefficients(trend: Float[AnyArray, " 3"], x: AnyArray, alpha: AnyArray) -> Array:
    """The trend's share of the posterior mean, summed over the runs once and for all."""
    degree = np.minimum(np.arange(x.shape[-1] + 1), 1)
    degree = (degree[:, None] + degree).ravel()
    prior = trend[degree] * np.where(degree == 1, 0.5, 1.0)  # linear terms appear twice
    return prior[:, None] * matmul(_monomials(x).T, alpha)


def spans(sizes: Sequence[int]) -> list[slice]:
    """The components of each group."""
    edges = [0, *itertools.accumulate(sizes)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


class GaussianProcess(Stored, kind="gaussian-process"):
    """The posterior of q component weights, in consecutive groups that share a kernel."""

    x: Float[AnyArray, "n d"]
    hyper: Hyperparameters
    alpha: tuple[Float[AnyArray, "n _size"], ...]
    coefficients: Float[AnyArray, "monomials q"]
    kernel: str = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        kernel: str,
        hyper: Hyperparameters,
        sizes: Sequence[int],
        x: Float[AnyArray, "n d"],
        weights: Float[AnyArray, "n q"],
        noise: Float[AnyArray, "groups n"],
    ) -> "GaussianProcess":
        """Condition on the `weights` of the runs at `x`. Needs float64."""
        alpha, coefficients = [], []
        for group, span in enumerate(spans(sizes)):
            # Every group solves for all the weights, so that all share one compiled program.
            posterior, trend = solve(kernel, hyper[group], x, weights, noise[group])
            xp = namespace(posterior)
            alpha.append(xp.asarray(posterior.alpha)[:, span])
            coefficients.append(xp.asarray(trend)[:, span])
        return cls(x, hyper, tuple(alpha), xp.concatenate(coefficients, axis=1), kernel)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of components in each group."""
        return tuple(alpha.shape[-1] for alpha in self.alpha)

    @property
    def rho(self) -> Float[np.ndarray, "q d"]:
        """Each component's correlation at half an axis."""
        return np.repeat(self.hyper.rho, self.sizes, axis=0)

    def mean(self, x: Float[np.ndarray, "a d"]) -> Float[np.ndarray, "a q"]:
        """The mean at many points, on the host. `Mean` is the form for predictions."""
        cross = np.asarray(_cross(self.kernel, self.hyper, x, self.x))
        return np.hstack([own @ alpha for own, alpha in zip(cross, self.alpha, strict=True)])

    def conditioned(
        self, weights: AnyArray, noise: AnyArray, hyper: Hyperparameters | None = None
    ) -> "GaussianProcess":
        """The same process on other weights and, if given, with other hyperparameters."""
        chosen = self.hyper if hyper is None else hyper
        return GaussianProcess.of(self.kernel, chosen, self.sizes, self.x, weights, noise)


@jax.jit(static_argnums=0)
def _cross(kernel: str, hyper: Hyperparameters, x1: AnyArray, x2: AnyArray) -> Array:
    return hyper.covariance(PROFILES[kernel], x1, x2)


@jax.jit(static_argnums=0)
def solve(
    kernel: str, hyper: Hyperparameters, x: AnyArray, weights: AnyArray, noise: AnyArray
) -> tuple[Posterior, Array]:
    """One group's posterior for all the `weights`, and the coefficients of its trend."""
    posterior = condition(hyper.of_runs(PROFILES[kernel], x, noise), weights)
    return posterior, _trend_coefficients(hyper.trend, x, posterior.alpha)
