"""Components that Gaussian processes predict."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemu._jax.precision import Float64, in_float64, matmul
from jaxemu.core.space import Space
from jaxemu.covariance.emulator import Components
from jaxemu.emulator.emulator import Emulator
from jaxemu.gp import Hyperparameters
from jaxemu.gp.kernels import PROFILES
from jaxemu.numerics import linalg

_PROFILE = PROFILES["squared_exponential"]  # Morrison & Schneider (2013), Eq. 3.10


class EmulatedSurface(Components, kind="covariance-emulated"):
    """Emulators whose outputs, end to end, are the components."""

    emulators: tuple[Emulator, ...]

    def __call__(self, theta: Float[Array, " d"]) -> Float[Array, " m"]:
        return jnp.concatenate([emulator.value(theta) for emulator in self.emulators])

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        pairs = zip(self.emulators, jax.random.split(key, len(self.emulators)), strict=True)
        return jnp.hstack([emulator.error(theta).sample(own, n) for emulator, own in pairs])


class JointSurface(Components, kind="covariance-joint"):
    """The average, over posterior draws, of each mode's Gaussian process."""

    space: Space = eqx.field(static=True)
    mean: Float[np.ndarray, " m"]
    vectors: Float[np.ndarray, "q m"]
    draws: Float64[tuple[Any, Hyperparameters, Any]]  # the design, and each draw's K^-1 amplitudes

    def __call__(self, theta: Float[Array, " d"]) -> Float[Array, " m"]:
        means = in_float64(partial(_means, self.space))(self.draws, theta)
        return self.mean + matmul(means.mean(0), self.vectors)

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        means = in_float64(partial(_means, self.space))(self.draws, theta)
        stds = in_float64(partial(_stds, self.space))(self.draws, theta)
        choice_key, noise_key = jax.random.split(key)
        chosen = jax.random.randint(choice_key, (n,), 0, len(means))
        noise = jax.random.normal(noise_key, (n, len(self.vectors)))
        return self.mean[None] + matmul(means[chosen] + stds[chosen] * noise, self.vectors)


def _cross(space: Space, x: Array, hyper: Hyperparameters, theta: Array) -> Array:
    point = space.to_unit(theta * space.guard(theta)) - 0.5
    return hyper.covariance(_PROFILE, point[None], x)


def _means(space: Space, draws: Any, theta: Array) -> Float[Array, "draws q"]:
    x, hyper, alpha = draws
    return (_cross(space, x, hyper, theta)[..., 0, :] * alpha).sum(-1)


def _stds(space: Space, draws: Any, theta: Array) -> Float[Array, "draws q"]:
    x, hyper, _ = draws
    cross = _cross(space, x, hyper, theta).mT
    explained = (linalg.solve_lower(prior_root(hyper, x), cross) ** 2).sum((-2, -1))
    return jnp.sqrt(jnp.maximum(hyper.variance - explained, 0) + hyper.nugget)


def prior_root(hyper: Hyperparameters, x: Float[Any, "n d"]) -> Array:
    """The Cholesky factor of each mode's prior covariance over the design (Eq. 3.11)."""
    nugget = hyper.nugget[..., None, None] * jnp.eye(len(x))
    return linalg.cholesky(hyper.covariance(_PROFILE, x, x) + nugget)
