"""What massive neutrinos and dynamic dark energy do to the spectrum beyond one growth factor.

The constants are least-squares fits to CAMB, which scripts/fit_corrections.py repeats.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemu._jax.precision import einsum
from jaxemu.cosmo.background import HUBBLE_DISTANCE, dark_energy_density, growth_of, hubble_squared
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.numerics.quadrature import gauss_legendre


class Step(NamedTuple):
    """A logistic step from 0 to `height`, which is half way up at `centre`."""

    height: float
    slope: float
    centre: float

    def __call__(self, x: Array) -> Array:
        return self.height * jax.nn.sigmoid(self.slope * (x - self.centre))


class NeutrinoFit(NamedTuple):
    """The constants of `neutrino_suppression`."""

    duration: Step  # how much growth a mode spends below the free-streaming scale
    mass_exponent: float
    equality: Step
    relativistic_height: float
    relativistic_centre: float
    ln_free_streaming: float


class DarkEnergyFit(NamedTuple):
    """The constants of `dark_energy_clustering`."""

    strength: float
    damping: float
    horizon: float  # the k, in units of a H / c, below which dark energy clusters
    sharpness: float


NEUTRINOS = NeutrinoFit(
    duration=Step(40.06, 2.147, 2.626),
    mass_exponent=0.767,
    equality=Step(2.605, 0.995, -1.437),
    relativistic_height=0.586,
    relativistic_centre=-0.068,
    ln_free_streaming=3.807,
)
# The sharpness is set below its best fit of 8.5, for a smoother step at almost the same error.
DARK_ENERGY = DarkEnergyFit(strength=0.414, damping=0.444, horizon=3.55, sharpness=4.0)


def neutrino_suppression(
    cosmology: Cosmology, k: Array, growth: Array, fit: NeutrinoFit = NEUTRINOS
) -> tuple[Array, Array]:
    """ln(delta / delta with massless neutrinos) at equal A_s, for cold and for total matter.

    Below the free-streaming scale cold matter grows as D^(1 - p) (Bond et al. 1980).
    A later matter-radiation equality lowers small scales further.
    The neutrinos' contrast is that of cold matter times 1 / (1 + k / k_fs)^2.
    The fit is for three equal masses, with omega_nu up to 0.01.
    """
    fraction = cosmology.omega_nu / cosmology.omega_m
    mass = jnp.sqrt(cosmology.omega_nu**2 + 5e-4**2)  # the floor keeps omega_nu = 0 smooth
    ln_x = jnp.log(k) - jnp.log(mass * jnp.sqrt(cosmology.omega_m * growth))
    slowing = 6 * fraction / (5 + jnp.sqrt(25 - 24 * fraction))
    duration = (mass / 0.005) ** fit.mass_exponent * growth * fit.duration(ln_x)
    equality = fit.equality(jnp.log(k / cosmology.omega_m))
    relativistic = Step(fit.relativistic_height, 1.5, fit.relativistic_centre)(ln_x)
    cold = fraction * (relativistic - equality) - slowing * jnp.log1p(duration)
    following = jax.nn.sigmoid(fit.ln_free_streaming - ln_x) ** 2
    return cold, cold + jnp.log1p(-fraction * (1 - following))


def dark_energy_clustering(
    cosmology: Cosmology,
    k: Float[Array, "#z k"],
    z: Float[Array, " z"],
    fit: DarkEnergyFit = DARK_ENERGY,
) -> Float[Array, "z k"]:
    """ln of the amplitude gained while a mode is outside the horizon, where dark energy clusters.

    The extra growth rate is proportional to (1 + w) Omega_de.
    """
    nodes, weights = gauss_legendre(32)
    span = (9 - jnp.log1p(z))[:, None]
    ln_a = span * nodes - 9
    squared = hubble_squared(cosmology, ln_a)
    w = cosmology.w_0 - cosmology.w_a * jnp.expm1(ln_a)
    share = cosmology.omega_de * dark_energy_density(cosmology, ln_a) / squared
    rate = fit.strength * (1 + w) / (1 - fit.damping * w) * share
    ln_horizon = jnp.log(fit.horizon * jnp.sqrt(squared) / HUBBLE_DISTANCE) + ln_a
    outside = jax.nn.sigmoid(fit.sharpness * (ln_horizon[:, None] - jnp.log(k)[..., None]))
    return einsum("zn,zkn->zk", span * weights * rate, outside)


def concentration_ratio(cosmology: Cosmology, z: Float[Array, " z"]) -> Float[Array, " z"]:
    """Halo concentrations over those for w_a = 0 (Dolag et al. 2004).

    They scale with the growth factor at collapse, taken at z = 10, over that at z.
    """

    def since_collapse(w_a: Array) -> Array:
        growth = growth_of(dataclasses.replace(cosmology, w_a=w_a), jnp.append(z, 10.0))
        return growth[-1] / growth[:-1]

    evolving, constant = jax.vmap(since_collapse)(jnp.stack([cosmology.w_a, 0.0]))
    return evolving / constant
