"""Gaussian processes for the weights of a principal-component basis.

A point of the unit cube goes through an `InputMap` to the coordinates x in which the kernel
measures distance. Consecutive components may form a group that shares one set of `Hyperparameters`.

Shapes use n for the runs, d for the parameters, f for the coordinates and q for the components.
"""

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
from jaxemu.gp.algebra import Conditioned, condition
from jaxemu.gp.kernels import PROFILES, Profile, squared_distance
from jaxemu.gp.network import Network

# The diagonal of a covariance gains this, times the number of runs and the prior variance, so that
# rounding cannot make its Cholesky factorisation fail.
JITTER = 1e-14


class InputMap(Stored, kind="input-map"):
    """From the unit cube to the kernel's coordinates.

    Each axis u is warped and centred: x = ln(1 + u (e^b - 1)) / b - 1/2. A warp b = 0 leaves the
    axis linear, and b = ln(high / low) makes it logarithmic in the parameter.

    The projections of x on `directions` are then appended. A simulator often varies fastest along
    a mixture of its parameters, and that mixture so gets a length scale of its own.

    Last come the `features`, if there are any. They are nonlinear functions of u - 1/2.
    """

    bend: Float[AnyArray, " d"]  # the warp b of each axis; model files use this name
    directions: Float[AnyArray, "d directions"]
    features: Network | None = None

    @classmethod
    def of_warps(cls, warps: Float[np.ndarray, " d"]) -> "InputMap":
        """The map with these warps and no directions."""
        return cls(warps, np.zeros((len(warps), 0)))

    @property
    def nonzero_warps(self) -> Float[AnyArray, " d"]:
        """The warps, moved just far enough from zero that one can divide by them."""
        xp = namespace(self)
        return xp.where(xp.abs(self.bend) < 1e-9, 1e-9, self.bend)

    @property
    def matrix(self) -> Float[AnyArray, "d d+directions"]:
        """The linear map that appends the projections."""
        return namespace(self).hstack([np.eye(len(self.bend)), self.directions])

    @property
    def feature_count(self) -> int:
        """How many of the coordinates are `features`."""
        return 0 if self.features is None else self.features.linear.shape[-1]

    @property
    def coordinates(self) -> int:
        """The number f of the kernel's coordinates."""
        return sum(self.directions.shape) + self.feature_count

    def __call__(self, unit: Float[AnyArray, "*batch d"]) -> Float[Array, "*batch f"]:
        warps = self.nonzero_warps
        x = matmul(jnp.log1p(unit * jnp.expm1(warps)) / warps - 0.5, self.matrix)
        return x if self.features is None else jnp.concatenate([x, self.features(unit - 0.5)], -1)

    def on_host(self, unit: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n f"]:
        """The coordinates of many points, as a NumPy array."""
        return np.asarray(_apply_input_map(self, unit))


_apply_input_map = jax.jit(InputMap.__call__)


class Hyperparameters(Stored, kind="hyperparameters"):
    """The prior covariance of each group of components:

        k(x, x') = variance * profile(sum of beta (x - x')^2) + t_0 + t_1 p + t_2 p^2,

    and `nugget` more between a run and itself. The t_i are `trend`, and p is the dot product of the
    two `normalised` points. Those terms are a quadratic mean function whose coefficients have
    Gaussian priors and are marginalised. Indexing selects along the leading axis of every field.
    """

    beta: Float[AnyArray, "*groups f"]  # inverse squared length scales
    variance: Float[AnyArray, " *groups"]
    trend: Float[AnyArray, "*groups 3"]
    nugget: Float[AnyArray, " *groups"]

    @property
    def rho(self) -> Float[np.ndarray, "*groups f"]:
        """The squared exponential's correlation at half an axis (Heitmann et al. 2009, Eq. B2)."""
        return np.exp(-np.asarray(self.beta) / 4)

    def __getitem__(self, index: Any) -> "Hyperparameters":
        return jax.tree.map(lambda leaf: leaf[index], self)

    def white(self, runs: Any) -> Float[Array, " *groups"]:
        """The variance of the white noise in a design of so many runs: nugget plus jitter."""
        return self.nugget + JITTER * runs * (self.variance + self.trend.sum(-1))

    def covariance(
        self, profile: Profile, x1: Float[AnyArray, "a f"], x2: Float[AnyArray, "b f"]
    ) -> Float[Array, "*groups a b"]:
        """k(x1, x2), without the white noise."""
        correlation = profile(squared_distance(x1, x2, self.beta))
        return self._with_trend(correlation, matmul(normalised(x1), normalised(x2).T))

    def prior_variance(self, point: Float[AnyArray, " f"]) -> Float[Array, "*groups 1 1"]:
        """k(point, point), without the white noise."""
        return self._with_trend(1.0, (normalised(point) ** 2).sum())

    def of_runs(
        self, profile: Profile, x: Float[AnyArray, "n f"], noise: Float[AnyArray, " n"]
    ) -> Float[Array, "n n"]:
        """One group's covariance of the runs at `x`, whose known noise has the variance `noise`."""
        return self.covariance(profile, x, x) + jnp.diag(self.white(len(x)) + noise)

    def _with_trend(self, correlation: Any, product: Array) -> Array:
        constant, linear, quadratic = (self.trend[..., i, None, None] for i in range(3))
        stationary = self.variance[..., None, None] * correlation
        return stationary + constant + product * (linear + quadratic * product)


def normalised(x: AnyArray) -> Any:
    """Points of the centred cube, scaled to a mean squared length of 1."""
    return x * (12 / x.shape[-1]) ** 0.5  # a uniform coordinate has the variance 1/12


def spans(sizes: Sequence[int]) -> list[slice]:
    """The slice of the components that each group holds, given the groups' sizes."""
    edges = [0, *itertools.accumulate(sizes)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


class GaussianProcess(Stored, kind="gaussian-process"):
    """The processes of q component weights, conditioned on the training runs.

    With a `network`, the processes describe what the mean of its members leaves of the weights.
    """

    x: Float[AnyArray, "n f"]  # the runs, or for a large design the centres among them (`solver`)
    hyper: Hyperparameters
    alpha: tuple[Float[AnyArray, "n _size"], ...]  # K^-1 weights, for each group
    coefficients: Float[AnyArray, "(f+1)*(f+1) q"]  # of the trend, for each product of two of 1, x
    kernel: str = eqx.field(static=True)
    network: Network | None = None  # an ensemble, from x to the weights

    @classmethod
    def of(
        cls,
        kernel: str,
        hyper: Hyperparameters,
        sizes: Sequence[int],
        x: Float[AnyArray, "n f"],
        weights: Float[AnyArray, "n q"],
        noise: Float[AnyArray, "groups n"],
        network: Network | None = None,
    ) -> "GaussianProcess":
        """Condition on the runs' `weights`, whose noise has the variance `noise`. Needs float64."""
        if network is not None:
            weights = weights - network.of_members(x).mean(0)
        alpha, coefficients = [], []
        for group, span in enumerate(spans(sizes)):
            # Every group solves for all the weights, so that all share one compiled program.
            solved, trend = solve(kernel, hyper[group], x, weights, noise[group])
            xp = namespace(solved)
            alpha.append(xp.asarray(solved.alpha)[:, span])
            coefficients.append(xp.asarray(trend)[:, span])
        return cls(x, hyper, tuple(alpha), xp.concatenate(coefficients, axis=1), kernel, network)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of components in each group."""
        return tuple(alpha.shape[-1] for alpha in self.alpha)

    @property
    def rho(self) -> Float[np.ndarray, "q f"]:
        """Each component's correlation at half an axis."""
        return self.per_component(self.hyper.rho).T

    def per_component(self, values: Float[AnyArray, "groups a"]) -> Float[np.ndarray, "a q"]:
        """Each group's row of `values`, as one column for each of its components."""
        return np.repeat(np.asarray(values).T, self.sizes, axis=-1)

    def mean(self, x: Float[np.ndarray, "a f"]) -> Float[np.ndarray, "a q"]:
        """The posterior mean at many points, in NumPy. Predictions use the faster `Mean`."""
        cross = np.asarray(_covariance(self.hyper, PROFILES[self.kernel], x, self.x))
        mean = np.hstack([block @ alpha for block, alpha in zip(cross, self.alpha, strict=True)])
        return mean if self.network is None else mean + np.mean(self.network.of_members(x), 0)

    def conditioned(
        self, weights: AnyArray, noise: AnyArray, hyper: Hyperparameters | None = None
    ) -> "GaussianProcess":
        """The same process on other weights and, if given, with other hyperparameters."""
        hyper = self.hyper if hyper is None else hyper
        return self.of(self.kernel, hyper, self.sizes, self.x, weights, noise, self.network)


_covariance = jax.jit(Hyperparameters.covariance, static_argnums=1)


@jax.jit(static_argnums=0)
def solve(
    kernel: str, hyper: Hyperparameters, x: AnyArray, weights: AnyArray, noise: AnyArray
) -> tuple[Conditioned, Float[Array, "(f+1)*(f+1) q"]]:
    """Condition one group's kernel on all the `weights`. Also returns the trend's coefficients."""
    solved = condition(hyper.of_runs(PROFILES[kernel], x, noise), weights)
    return solved, trend_coefficients(hyper, x, solved.alpha)


def trend_coefficients(
    hyper: Hyperparameters, x: AnyArray, alpha: AnyArray
) -> Float[Array, "(f+1)*(f+1) q"]:
    """The trend's part of the posterior mean is a polynomial, so its sum over runs is done here."""
    affine = jnp.concatenate([jnp.ones_like(x[:, :1]), normalised(x)], axis=-1)
    monomials = (affine[:, :, None] * affine[:, None, :]).reshape(len(x), -1)
    degree = np.minimum(np.arange(affine.shape[1]), 1)
    degree = (degree[:, None] + degree).ravel()
    prior = hyper.trend[degree] * np.where(degree == 1, 0.5, 1.0)  # linear terms appear twice
    return prior[:, None] * matmul(monomials.T, alpha)
