"""What massive neutrinos and dynamic dark energy do to the spectrum beyond one growth factor."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemu.cosmo.background import HUBBLE_DISTANCE, dark_energy_density, growth_of, hubble_squared
from jaxemu.cosmo.numerics import gauss_legendre
from jaxemu.cosmo.parameters import Cosmology


def neutrino_suppression(cosmology: Cosmology, k: Array, growth: Array) -> tuple[Array, Array]:
    """ln of the cold and total amplitudes over those with massless neutrinos, at equal A_s.

    Below the free-streaming scale cold matter grows as D^(1 - p) (Bond et al. 1980), later
    equality lowers small scales further, and neutrinos follow cold matter as 1 / (1 + k/k_fs)^2.
    The constants are a least-squares fit to CAMB with three equal masses and omega_nu to 0.01.
    """
    fraction = cosmology.omega_nu / cosmology.omega_m
    mass = jnp.sqrt(cosmology.omega_nu**2 + 5e-4**2)  # the floor keeps omega_nu = 0 smooth
    ln_x = jnp.log(k) - jnp.log(mass * jnp.sqrt(cosmology.omega_m * growth))
    slowing = 6 * fraction / (5 + jnp.sqrt(25 - 24 * fraction))
    duration = 40.06 * (mass / 0.005) ** 0.767 * growth * jax.nn.sigmoid(2.147 * (ln_x - 2.626))
    equality = 2.605 * jax.nn.sigmoid(0.995 * (jnp.log(k / cosmology.omega_m) + 1.437))
    relativistic = 0.586 * jax.nn.sigmoid(1.5 * (ln_x + 0.068))
    cold = fraction * (relativistic - equality) - slowing * jnp.log1p(duration)
    following = jax.nn.sigmoid(3.807 - ln_x) ** 2
    return cold, cold + jnp.log1p(-fraction * (1 - following))


def dark_energy_clustering(
    cosmology: Cosmology, k: Float[Array, "#z k"], z: Float[Array, " z"]
) -> Float[Array, "z k"]:
    """ln of the amplitude gained while a mode is outside the horizon, where dark energy clusters.

    The extra growth rate is proportional to (1 + w) Omega_de; its constants are a fit to CAMB.
    """
    nodes, weights = gauss_legendre(32)
    span = (9 - jnp.log1p(z))[:, None]
    ln_a = span * nodes - 9
    squared = hubble_squared(cosmology, ln_a)
    w = cosmology.w_0 - cosmology.w_a * jnp.expm1(ln_a)
    share = cosmology.omega_de * dark_energy_density(cosmology, ln_a) / squared
    rate = 0.414 * (1 + w) / (1 - 0.444 * w) * share
    ln_horizon = jnp.log(3.55 * jnp.sqrt(squared) / HUBBLE_DISTANCE) + ln_a
    outside = jax.nn.sigmoid(4 * (ln_horizon[:, None] - jnp.log(k)[..., None]))
    return jnp.sum((span * weights * rate)[:, None] * outside, axis=-1)


def concentration_ratio(cosmology: Cosmology, z: Float[Array, " z"]) -> Float[Array, " z"]:
    """Halo concentrations over those for w_a = 0: the ratio of early growth (Dolag et al. 2004)."""

    def since_collapse(w_a: Array) -> Array:
        growth = growth_of(dataclasses.replace(cosmology, w_a=w_a), jnp.append(z, 10.0))
        return growth[-1] / growth[:-1]

    evolving, constant = jax.vmap(since_collapse)(jnp.stack([cosmology.w_a, 0.0]))
    return evolving / constant
