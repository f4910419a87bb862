"""The matter power spectrum from fitting formulae alone: Eisenstein-Hu, growth and Halofit."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxemu.cosmo.background import HUBBLE_DISTANCE, growth_of, redshifts
from jaxemu.cosmo.eisenstein_hu import smooth_transfer, transfer
from jaxemu.cosmo.halofit import boost
from jaxemu.cosmo.numerics import wavenumber_grid
from jaxemu.cosmo.parameters import Cosmology, Params, checked, for_each
from jaxemu.cosmo.variance import RADIUS_LIMITS, variance

PIVOT = 0.05  # 1/Mpc


def approximate_power(
    params: Params,
    k: ArrayLike,
    z: ArrayLike = 0.0,
    *,
    wiggles: bool = True,
    nonlinear: bool = True,
    matter: str = "total",
) -> Float[Array, "*batch_z_k"]:
    """P(k, z) in Mpc^3 for k in 1/Mpc, of shape (*batch, *z.shape, *k.shape).

    Args:
        params: omega_m, omega_b, h, n_s, and sigma_8 or A_s; optionally w_0, w_a and omega_nu.
        wiggles: keep the baryon wiggles.
        nonlinear: apply Halofit. It acts on cold matter, and neutrinos stay linear (Castorina et
            al. 2015).
        matter: "total", or "cold" for baryons and dark matter.
    """
    if matter not in ("total", "cold"):
        raise ValueError(f'matter must be "total" or "cold"; got {matter!r}.')
    cosmology, k = Cosmology.of(params, spectrum=True), checked("k", k, 1e-7, 1e6)
    options = (bool(wiggles), bool(nonlinear), matter == "cold")
    return for_each(_power_on_mesh, cosmology, k, redshifts(z), options=options)


def sigma(
    params: Params, radius: ArrayLike, z: ArrayLike = 0.0, *, wiggles: bool = True
) -> Float[Array, "*batch_z_radius"]:
    """The linear rms of total matter in spheres of `radius` Mpc; sigma_8 has 8 / h."""
    cosmology = Cosmology.of(params, spectrum=True)
    radius = checked("radius", radius, *RADIUS_LIMITS)
    return for_each(_sigma, cosmology, radius, redshifts(z), options=(bool(wiggles),))


def _power_on_mesh(cosmology: Cosmology, k: Array, z: Array, *options: bool) -> Array:
    row = k.reshape(1, -1)
    delta = dimensionless_power(cosmology, row, z.ravel(), *options)
    return (delta * 2 * jnp.pi**2 * jnp.exp(-3 * jnp.log(row))).reshape(z.shape + k.shape)


def _sigma(cosmology: Cosmology, radius: Array, z: Array, wiggles: bool) -> Array:
    _, total = linear_spectra(cosmology, wavenumber_grid()[0][None], z.ravel(), wiggles)
    return jnp.sqrt(variance(total, radius)).reshape(z.shape + radius.shape)


def dimensionless_power(
    cosmology: Cosmology,
    k: Float[Array, "#z k"],
    z: Float[Array, " z"],
    wiggles: bool = True,
    nonlinear: bool = True,
    cold: bool = False,
) -> Float[Array, "z k"]:
    """Delta^2 = k^3 P / (2 pi^2) of one cosmology; each redshift may have its own row of k."""
    grid, n = wavenumber_grid()[0], k.shape[1]
    if nonlinear:
        k = jnp.concatenate([k, jnp.broadcast_to(grid, (len(k), len(grid)))], axis=1)
    clustered, total = linear_spectra(cosmology, k, z, wiggles)
    if not nonlinear:
        return clustered if cold else total
    omega_nu = cosmology.omega_nu
    massless = dataclasses.replace(cosmology, omega_nu=0.0)
    factor = boost(massless, k[:, :n], z, clustered[:, :n], clustered[:, n:])
    if cold:
        return clustered[:, :n] * factor
    share = (1 - omega_nu / cosmology.omega_m) * jnp.exp(jnp.log(clustered / total)[:, :n] / 2)
    return total[:, :n] * (1 + share * (jnp.sqrt(factor) - 1)) ** 2


def linear_spectra(
    cosmology: Cosmology, k: Float[Array, "#z k"], z: Float[Array, " z"], wiggles: bool = True
) -> tuple[Float[Array, "z k"], Float[Array, "z k"]]:
    """The linear Delta^2 of cold matter and of total matter, for one cosmology."""
    growth = growth_of(cosmology, jnp.append(z, 0.0))[:, None]
    cold, total = _ln_amplitudes(cosmology, k, growth[:-1], wiggles)
    if cosmology.A_s is None:
        _, today = _ln_amplitudes(cosmology, wavenumber_grid()[0][None], growth[-1:], wiggles)
        ln_scale = jnp.log(cosmology.sigma_8**2 / variance(jnp.exp(2 * today)[0], 8 / cosmology.h))
    else:
        poisson = 0.4 * (PIVOT * HUBBLE_DISTANCE) ** 2 / cosmology.omega_m
        ln_scale = jnp.log(cosmology.A_s * poisson**2)
    return jnp.exp(2 * cold + ln_scale), jnp.exp(2 * total + ln_scale)


def _ln_amplitudes(
    cosmology: Cosmology, k: Array, growth: Array, wiggles: bool
) -> tuple[Array, Array]:
    """ln Delta of cold and of total matter, up to a constant."""
    shape = (transfer if wiggles else smooth_transfer)(cosmology, k)
    tilt = (cosmology.n_s + 3) / 2 * jnp.log(k / PIVOT)
    cold, total = _neutrino_suppression(cosmology, k, growth)
    massless = jnp.log(shape) + tilt + jnp.log(growth)
    return massless + cold, massless + total


def _neutrino_suppression(cosmology: Cosmology, k: Array, growth: Array) -> tuple[Array, Array]:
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
