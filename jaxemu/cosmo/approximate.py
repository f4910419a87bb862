"""The matter power spectrum from fitting formulae alone: Eisenstein-Hu, growth and Halofit."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxemu.cosmo.background import HUBBLE_DISTANCE, growth_of, redshifts
from jaxemu.cosmo.corrections import (
    concentration_ratio,
    dark_energy_clustering,
    neutrino_suppression,
)
from jaxemu.cosmo.eisenstein_hu import smooth_transfer, transfer
from jaxemu.cosmo.halofit import boost
from jaxemu.cosmo.numerics import wavenumber_grid
from jaxemu.cosmo.parameters import Cosmology, Params, checked, for_each
from jaxemu.cosmo.variance import RADIUS_LIMITS, variance

PIVOT = 0.05  # 1/Mpc


class Recipe(NamedTuple):
    """The static options of `approximate_power`."""

    wiggles: bool = True
    nonlinear: bool = True
    cold: bool = False
    dynamic_dark_energy: bool = False


def approximate_power(
    params: Params,
    k: ArrayLike,
    z: ArrayLike = 0.0,
    *,
    wiggles: bool = True,
    nonlinear: bool = True,
    matter: str = "total",
    dynamic_dark_energy: bool = False,
) -> Float[Array, "*batch_z_k"]:
    """P(k, z) in Mpc^3 for k in 1/Mpc, of shape (*batch, *z.shape, *k.shape).

    Args:
        params: omega_m, omega_b, h, n_s, and sigma_8 or A_s; optionally w_0, w_a and omega_nu.
        wiggles: keep the baryon wiggles.
        nonlinear: apply Halofit. It acts on cold matter, and neutrinos stay linear (Castorina et
            al. 2015).
        matter: "total", or "cold" for baryons and dark matter.
        dynamic_dark_energy: add the clustering of dark energy near the horizon, and the effect of
            w_a on halo concentrations. Both matter most where w_0 + w_a is near zero. Without them
            the result is that of the published formulae, as in pyccl.
    """
    if matter not in ("total", "cold"):
        raise ValueError(f'matter must be "total" or "cold"; got {matter!r}.')
    cosmology, k = Cosmology.of(params, spectrum=True), checked("k", k, 1e-7, 1e6)
    recipe = Recipe(bool(wiggles), bool(nonlinear), matter == "cold", bool(dynamic_dark_energy))
    return for_each(_power_on_mesh, cosmology, k, redshifts(z), options=(recipe,))


def sigma(
    params: Params, radius: ArrayLike, z: ArrayLike = 0.0, *, wiggles: bool = True
) -> Float[Array, "*batch_z_radius"]:
    """The linear rms of total matter in spheres of `radius` Mpc; sigma_8 has 8 / h."""
    cosmology = Cosmology.of(params, spectrum=True)
    radius = checked("radius", radius, *RADIUS_LIMITS)
    return for_each(_sigma, cosmology, radius, redshifts(z), options=(Recipe(bool(wiggles)),))


def _power_on_mesh(cosmology: Cosmology, k: Array, z: Array, recipe: Recipe) -> Array:
    row = k.reshape(1, -1)
    delta = dimensionless_power(cosmology, row, z.ravel(), recipe)
    return (delta * 2 * jnp.pi**2 * jnp.exp(-3 * jnp.log(row))).reshape(z.shape + k.shape)


def _sigma(cosmology: Cosmology, radius: Array, z: Array, recipe: Recipe) -> Array:
    _, total = linear_spectra(cosmology, wavenumber_grid()[0][None], z.ravel(), recipe)
    return jnp.sqrt(variance(total, radius)).reshape(z.shape + radius.shape)


def dimensionless_power(
    cosmology: Cosmology, k: Float[Array, "#z k"], z: Float[Array, " z"], recipe: Recipe
) -> Float[Array, "z k"]:
    """Delta^2 = k^3 P / (2 pi^2) of one cosmology; each redshift may have its own row of k."""
    if not recipe.nonlinear:
        return linear_spectra(cosmology, k, z, recipe)[0 if recipe.cold else 1]
    grid, n = wavenumber_grid()[0], k.shape[1]
    both = jnp.concatenate([k, jnp.broadcast_to(grid, (len(k), len(grid)))], axis=1)
    cold, total = linear_spectra(cosmology, both, z, recipe)
    cold, on_grid, total = cold[:, :n], cold[:, n:], total[:, :n]
    concentration = concentration_ratio(cosmology, z) if recipe.dynamic_dark_energy else 1.0
    massless = dataclasses.replace(cosmology, omega_nu=0.0)
    factor = boost(massless, k, z, cold, on_grid, concentration=concentration)
    if recipe.cold:
        return cold * factor
    ln_ratio = (jnp.log(cold) - jnp.log(total)) / 2
    share = (1 - cosmology.omega_nu / cosmology.omega_m) * jnp.exp(ln_ratio)
    return total * (1 + share * (jnp.sqrt(factor) - 1)) ** 2


def linear_spectra(
    cosmology: Cosmology, k: Float[Array, "#z k"], z: Float[Array, " z"], recipe: Recipe
) -> tuple[Float[Array, "z k"], Float[Array, "z k"]]:
    """The linear Delta^2 of cold matter and of total matter, for one cosmology."""
    today = jnp.zeros(1)
    growth = growth_of(cosmology, jnp.concatenate([z, today]))[:, None]
    cold, total = _ln_amplitudes(cosmology, k, z, growth[:-1], recipe)
    if cosmology.A_s is None:
        _, on_grid = _ln_amplitudes(
            cosmology, wavenumber_grid()[0][None], today, growth[-1:], recipe
        )
        unscaled = variance(jnp.exp(2 * on_grid[0]), 8 / cosmology.h)
        ln_scale = 2 * jnp.log(cosmology.sigma_8) - jnp.log(unscaled)
    else:
        poisson = 0.4 * (PIVOT * HUBBLE_DISTANCE) ** 2 / cosmology.omega_m
        ln_scale = jnp.log(cosmology.A_s * poisson**2)
    return jnp.exp(2 * cold + ln_scale), jnp.exp(2 * total + ln_scale)


def _ln_amplitudes(
    cosmology: Cosmology, k: Array, z: Array, growth: Array, recipe: Recipe
) -> tuple[Array, Array]:
    """ln Delta of cold and of total matter, up to a constant."""
    shape = (transfer if recipe.wiggles else smooth_transfer)(cosmology, k)
    common = jnp.log(shape) + (cosmology.n_s + 3) / 2 * jnp.log(k / PIVOT) + jnp.log(growth)
    if recipe.dynamic_dark_energy:
        common += dark_energy_clustering(cosmology, k, z)
    cold, total = neutrino_suppression(cosmology, k, growth)
    return common + cold, common + total
