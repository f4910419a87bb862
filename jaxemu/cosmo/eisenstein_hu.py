"""The transfer functions of Eisenstein & Hu (1998). Wavenumbers are in 1/Mpc."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxemu.cosmo.parameters import OMEGA_RADIATION, Cosmology
from jaxemu.cosmo.quantities import T_CMB

_THETA_SQUARED = (T_CMB / 2.7) ** 2


def sound_horizon(omega_m: Array, omega_b: Array, radiation: Array | float = 1.0) -> Array:
    """The scale of this fit's wiggles in Mpc (Eq. 6). For BAO distances use `cosmo.r_drag`.

    `radiation` is its density over the standard one.
    """
    z_equality, k_equality = _equality(omega_m, radiation)
    drag = _baryon_loading(omega_b, 1 + _drag_redshift(omega_m, omega_b))
    equality = _baryon_loading(omega_b, z_equality)
    ratio = (jnp.sqrt(1 + drag) + jnp.sqrt(drag + equality)) / (1 + jnp.sqrt(equality))
    return 2 / (3 * k_equality) * jnp.sqrt(6 / equality) * jnp.log(ratio)


def transfer(cosmology: Cosmology, k: Array) -> Array:
    """The transfer function with baryon wiggles (Eq. 16), for massless neutrinos."""
    omega_m, omega_b = cosmology.omega_m, cosmology.omega_b
    radiation = _radiation(cosmology)
    q = k / (13.41 * _equality(omega_m, radiation)[1])
    ks = k * sound_horizon(omega_m, omega_b, radiation)
    fraction = omega_b / omega_m
    baryons = _baryons(omega_m, omega_b, radiation, k, q, ks)
    return fraction * baryons + (1 - fraction) * _dark_matter(omega_m, fraction, q, ks)


def smooth_transfer(cosmology: Cosmology, k: Array) -> Array:
    """The transfer function without wiggles (Eqs. 26 and 28-31), for massless neutrinos."""
    omega_m, omega_b = cosmology.omega_m, cosmology.omega_b
    fraction = omega_b / omega_m
    horizon = 44.5 * jnp.log(9.83 / omega_m) / jnp.sqrt(1 + 10 * omega_b**0.75)
    alpha = (
        1 - 0.328 * jnp.log(431 * omega_m) * fraction + 0.38 * jnp.log(22.3 * omega_m) * fraction**2
    )
    shape = omega_m * (alpha + (1 - alpha) * _cutoff(0.43 * k * horizon, 4))
    q = k * _THETA_SQUARED * jnp.sqrt(_radiation(cosmology)) / shape
    logarithm = jnp.log(2 * jnp.e + 1.8 * q)
    return logarithm / (logarithm + (14.2 + 731 / (1 + 62.5 * q)) * q**2)


def _cutoff(x: Array, power: float) -> Array:
    """1 / (1 + x^power), in a form whose derivatives do not overflow float32."""
    return jax.nn.sigmoid(-power * jnp.log(x))


def _radiation(cosmology: Cosmology) -> Array:
    """The density of radiation over that for the standard N_eff, which the paper assumes."""
    return 1 + (cosmology.radiation - cosmology.omega_r) / OMEGA_RADIATION


def _equality(omega_m: Array, radiation: Array | float) -> tuple[Array, Array]:
    """The redshift and the wavenumber of matter-radiation equality (Eqs. 2-3)."""
    root = _THETA_SQUARED * jnp.sqrt(radiation)
    return 2.5e4 * omega_m / root**2, 7.46e-2 * omega_m / root


def _drag_redshift(omega_m: Array, omega_b: Array) -> Array:
    """Eq. 4."""
    b1 = 0.313 * omega_m**-0.419 * (1 + 0.607 * omega_m**0.674)
    b2 = 0.238 * omega_m**0.223
    return 1291 * omega_m**0.251 / (1 + 0.659 * omega_m**0.828) * (1 + b1 * omega_b**b2)


def _baryon_loading(omega_b: Array, z: Array) -> Array:
    """Eq. 5."""
    return 31.5 * omega_b / _THETA_SQUARED**2 * 1000 / z


def _pressureless(q: Array, alpha: Array | float, beta: Array | float) -> Array:
    """Eqs. 19-20."""
    logarithm = jnp.log(jnp.e + 1.8 * beta * q)
    return logarithm / (logarithm + (14.2 / alpha + 386 / (1 + 69.9 * q**1.08)) * q**2)


def _dark_matter(omega_m: Array, fraction: Array, q: Array, ks: Array) -> Array:
    """Eqs. 11-12 and 17-18."""
    a1 = (46.9 * omega_m) ** 0.670 * (1 + (32.1 * omega_m) ** -0.532)
    a2 = (12.0 * omega_m) ** 0.424 * (1 + (45.0 * omega_m) ** -0.582)
    alpha = a1**-fraction * a2 ** -(fraction**3)
    b1 = 0.944 / (1 + (458 * omega_m) ** -0.708)
    b2 = (0.395 * omega_m) ** -0.0266
    beta = 1 / (1 + b1 * ((1 - fraction) ** b2 - 1))
    large = _cutoff(ks / 5.4, 4)
    return large * _pressureless(q, 1.0, beta) + (1 - large) * _pressureless(q, alpha, beta)


def _baryons(
    omega_m: Array, omega_b: Array, radiation: Array, k: Array, q: Array, ks: Array
) -> Array:
    """Eqs. 7, 14-15 and 21-24."""
    fraction = omega_b / omega_m
    z_equality, k_equality = _equality(omega_m, radiation)
    z_drag = _drag_redshift(omega_m, omega_b)
    y = z_equality / (1 + z_drag)
    root = jnp.sqrt(1 + y)
    growth = y * (-6 * root + (2 + 3 * y) * jnp.log((root + 1) / (root - 1)))
    loading = _baryon_loading(omega_b, 1 + z_drag)
    horizon = sound_horizon(omega_m, omega_b, radiation)
    alpha = 2.07 * k_equality * horizon * (1 + loading) ** -0.75 * growth
    beta = 0.5 + fraction + (3 - 2 * fraction) * jnp.sqrt((17.2 * omega_m) ** 2 + 1)
    k_silk = 1.6 * omega_b**0.52 * omega_m**0.73 * (1 + (10.4 * omega_m) ** -0.95)
    phase = ks * jnp.exp(-jax.nn.softplus(3 * jnp.log(8.41 * omega_m**0.435 / ks)) / 3)
    damped = alpha * _cutoff(beta / ks, 3) * jnp.exp(-((k / k_silk) ** 1.4))
    return (_pressureless(q, 1.0, 1.0) * _cutoff(ks / 5.2, 2) + damped) * jnp.sin(phase) / phase
