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
from jaxemu.cosmo.parameters import Cosmology, Params, checked, for_each, require_choice
from jaxemu.cosmo.variance import RADIUS_LIMITS, variance
from jaxemu.numerics.quadrature import wavenumber_grid

PIVOT = 0.05  # the wavenumber at which A_s is given, in 1/Mpc


class FormulaOptions(NamedTuple):
    """The static options of `approximate_power`."""

    wiggles: bool = True
    nonlinear: bool = True
    cold: bool = False
    dynamic_dark_energy: bool = False
    neutrinos: bool = True  # False saves compiling their terms, where omega_nu is known to be 0


class LinearSpectra(NamedTuple):
    """Delta^2 of cold and of total matter, at the wavenumbers asked for and on the fixed grid."""

    cold: Float[Array, "z k"]
    total: Float[Array, "z k"]
    cold_on_grid: Float[Array, "z grid"]
    total_on_grid: Float[Array, "z grid"]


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
        params: omega_m, omega_b, h, n_s, and sigma_8 or A_s, or survey names for them; optionally
            w_0, w_a, omega_nu, N_eff and alpha_s.
        wiggles: keep the baryon wiggles.
        nonlinear: apply Halofit. It acts on cold matter, and neutrinos stay linear (Castorina et
            al. 2015).
        matter: "total", or "cold" for baryons and dark matter.
        dynamic_dark_energy: add the clustering of dark energy near the horizon, and the effect of
            w_a on halo concentrations. Both matter most where w_0 + w_a is near zero. Without them
            the result is that of the published formulae, as in pyccl.
    """
    require_choice("matter", matter, ("total", "cold"))
    cosmology = Cosmology.of(params, spectrum=True)
    k = checked("k", k, 1e-7, 1e6)
    cold = matter == "cold"
    options = FormulaOptions(bool(wiggles), bool(nonlinear), cold, bool(dynamic_dark_energy))
    return for_each(_power_on_mesh, cosmology, k, redshifts(z), options=(options,))


def sigma(
    params: Params, radius: ArrayLike, z: ArrayLike = 0.0, *, wiggles: bool = True
) -> Float[Array, "*batch_z_radius"]:
    """The linear rms of total matter in spheres of `radius` Mpc. For sigma_8 that is 8 / h.

    The result has shape (*batch, *z.shape, *radius.shape).
    """
    cosmology = Cosmology.of(params, spectrum=True)
    radius = checked("radius", radius, *RADIUS_LIMITS)
    options = FormulaOptions(bool(wiggles))
    return for_each(_sigma, cosmology, radius, redshifts(z), options=(options,))


def _power_on_mesh(cosmology: Cosmology, k: Array, z: Array, options: FormulaOptions) -> Array:
    row = k.reshape(1, -1)
    delta = dimensionless_power(cosmology, row, z.ravel(), options)
    return (delta * 2 * jnp.pi**2 * jnp.exp(-3 * jnp.log(row))).reshape(z.shape + k.shape)


def _sigma(cosmology: Cosmology, radius: Array, z: Array, options: FormulaOptions) -> Array:
    linear = linear_spectra(cosmology, jnp.ones((1, 0)), z.ravel(), options)
    return jnp.sqrt(variance(linear.total_on_grid, radius)).reshape(z.shape + radius.shape)


def dimensionless_power(
    cosmology: Cosmology, k: Float[Array, "#z k"], z: Float[Array, " z"], options: FormulaOptions
) -> Float[Array, "z k"]:
    """Delta^2 = k^3 P / (2 pi^2) of one cosmology. Each redshift may have its own row of k."""
    linear = linear_spectra(cosmology, k, z, options)
    if options.nonlinear:
        return with_halofit(cosmology, k, z, linear, options)
    return linear.cold if options.cold else linear.total


def with_halofit(
    cosmology: Cosmology, k: Array, z: Array, linear: LinearSpectra, options: FormulaOptions
) -> Float[Array, "z k"]:
    """The nonlinear Delta^2 that goes with `linear_spectra` of the same arguments."""
    concentration = concentration_ratio(cosmology, z) if options.dynamic_dark_energy else 1.0
    massless = dataclasses.replace(cosmology, omega_nu=0.0)
    factor = boost(massless, k, z, linear.cold, linear.cold_on_grid, concentration=concentration)
    if options.cold or not options.neutrinos:
        return linear.cold * factor
    # delta_m = f_cb delta_cb + f_nu delta_nu, and only the first term becomes nonlinear.
    ln_ratio = (jnp.log(linear.cold) - jnp.log(linear.total)) / 2
    share = (1 - cosmology.omega_nu / cosmology.omega_m) * jnp.exp(ln_ratio)
    return linear.total * (1 + share * (jnp.sqrt(factor) - 1)) ** 2


def linear_spectra(
    cosmology: Cosmology, k: Float[Array, "#z k"], z: Float[Array, " z"], options: FormulaOptions
) -> LinearSpectra:
    """The linear spectra of one cosmology, from Eisenstein & Hu's transfer function and growth.

    The wanted `k`, the fixed grid and the row at z = 0 that sets sigma_8 pass through each formula
    in one array. Each further use of a formula would add seconds to compiling a gradient.
    """
    grid, _ = wavenumber_grid()
    n = k.shape[1]
    z = jnp.append(z, 0.0)

    def mesh(flat: Array) -> Array:
        """From values at k and then at the grid, to a row of both for each redshift."""
        rows = flat[: k.size].reshape(k.shape)
        rows = rows if len(k) == 1 else jnp.concatenate([rows, rows[:1]])
        return jnp.hstack([rows, jnp.broadcast_to(flat[k.size :], (len(rows), len(grid)))])

    flat = jnp.append(k, grid)
    shape = (transfer if options.wiggles else smooth_transfer)(cosmology, flat)
    growth = growth_of(cosmology, z)[:, None]
    ln_k = jnp.log(flat / PIVOT)
    primordial = (cosmology.n_s + 3 + cosmology.alpha_s * ln_k / 2) / 2 * ln_k
    common = mesh(jnp.log(shape) + primordial) + jnp.log(growth)
    if options.dynamic_dark_energy:
        common += dark_energy_clustering(cosmology, mesh(flat), z)
    changes = neutrino_suppression(cosmology, mesh(flat), growth) if options.neutrinos else (0, 0)
    cold, total = (2 * (common + change) for change in changes)
    if cosmology.A_s is None:
        unscaled = variance(jnp.exp(total[-1, n:]), 8 / cosmology.h)
        ln_scale = 2 * jnp.log(cosmology.sigma_8) - jnp.log(unscaled)
    else:
        poisson = 0.4 * (PIVOT * HUBBLE_DISTANCE) ** 2 / cosmology.omega_m
        ln_scale = jnp.log(cosmology.A_s * poisson**2)
    cold, total = (jnp.exp(ln_delta[:-1] + ln_scale) for ln_delta in (cold, total))
    return LinearSpectra(cold[:, :n], total[:, :n], cold[:, n:], total[:, n:])
