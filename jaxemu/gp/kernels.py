"""Correlation functions between two sets of points, x1 (a, d) and x2 (b, d), as a matrix (a, b).

A profile is a stationary kernel as a function of the scaled squared distance alone.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray

Profile = Callable[[Array], Array]


def squared_distance(
    x1: Float[AnyArray, "a d"], x2: Float[AnyArray, "b d"], beta: Float[AnyArray, "*groups d"]
) -> Float[Array, "*groups a b"]:
    """The sum over inputs of beta (x1 - x2)^2, as a matrix product. Inputs should be centred."""
    # This is beta x1^2 - 2 beta x1 x2 + beta x2^2. The first two terms share one product, so that
    # a gradient in x1 needs no separate sum over x2.
    weighted = jnp.expand_dims(beta, -2) * x1
    weighted = jnp.concatenate([weighted, (weighted * x1).sum(-1, keepdims=True)], axis=-1)
    against = jnp.concatenate([-2 * x2, jnp.ones_like(x2[:, :1])], axis=-1)
    return matmul(weighted, against.T) + matmul(beta, (x2**2).T)[..., None, :]


def _root(square: Array) -> Array:
    """A square root with which the Matern profiles have the right derivatives at zero distance."""
    floor = jnp.finfo(square.dtype).eps
    return jnp.sqrt(square + jax.lax.stop_gradient(jnp.maximum(square, floor) - square))


def _gaussian(square: Array) -> Array:
    return jnp.exp(-square)


def _matern52(square: Array) -> Array:
    r = _root(5 * square)
    return (1 + r + r**2 / 3) * jnp.exp(-r)


def _matern32(square: Array) -> Array:
    r = _root(3 * square)
    return (1 + r) * jnp.exp(-r)


PROFILES: dict[str, Profile] = {
    "squared_exponential": _gaussian,
    "matern52": _matern52,
    "matern32": _matern32,
}


def _stationary(profile: Profile, x1: Array, x2: Array, beta: Array) -> Array:
    centre = x2.mean(0)
    beta = jnp.broadcast_to(beta, centre.shape)
    return profile(squared_distance(x1 - centre, x2 - centre, beta))


@jax.jit
def squared_exponential(
    x1: Float[Array, "a d"], x2: Float[Array, "b d"], rho: Float[ArrayLike, " #d"]
) -> Float[Array, "a b"]:
    """The product over inputs of rho^(4 (x1 - x2)^2) (Heitmann et al. 2009, Eq. B2)."""
    return _stationary(_gaussian, x1, x2, -4 * jnp.log(rho))


@jax.jit
def matern52(
    x1: Float[Array, "a d"], x2: Float[Array, "b d"], length: Float[ArrayLike, " #d"]
) -> Float[Array, "a b"]:
    """(1 + r + r^2 / 3) exp(-r), where r is sqrt(5) times the distance in units of `length`."""
    return _stationary(_matern52, x1, x2, 1 / jnp.square(length))


@jax.jit
def matern32(
    x1: Float[Array, "a d"], x2: Float[Array, "b d"], length: Float[ArrayLike, " #d"]
) -> Float[Array, "a b"]:
    """(1 + r) exp(-r), where r is sqrt(3) times the distance in units of `length`."""
    return _stationary(_matern32, x1, x2, 1 / jnp.square(length))


@jax.jit
def power_exponential(
    x1: Float[Array, "a d"],
    x2: Float[Array, "b d"],
    theta: Float[ArrayLike, " #d"],
    power: Float[ArrayLike, " #d"],
) -> Float[Array, "a b"]:
    """The product over inputs of exp(-theta |x1 - x2|^power) (Heitmann et al. 2009, Eq. 15)."""
    difference = x1[:, None] - x2
    apart = difference != 0
    # At zero distance only power 2 has curvature, and the general form has no finite gradient.
    touching = jnp.where(jnp.equal(power, 2), difference**2, 0.0)
    raised = jnp.where(apart, jnp.abs(jnp.where(apart, difference, 1.0)) ** power, touching)
    return jnp.exp(-(theta * raised).sum(-1))
