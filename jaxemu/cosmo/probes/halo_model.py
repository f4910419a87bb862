"""The halo model in projection: Sheth-Tormen abundances and NFW profiles cut at r_200m.

Halos are labelled by the angle theta_200 that their radius subtends, not by their mass. A profile
on the sky then depends on cosmology only through its concentration, so every Fourier and Hankel
transform is a constant table, a short Chebyshev series in ln c.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

from jaxemu._jax.precision import einsum
from jaxemu.core.stored import Node
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.cosmo.probes.hankel import HankelKernels
from jaxemu.cosmo.variance import RADIUS_LIMITS, variance
from jaxemu.numerics.spline import Spline

CRITICAL_DENSITY = 2.775366e11  # h^2 Msun / Mpc^3
COLLAPSE_THRESHOLD = 1.68647
OVERDENSITY = 200

_LN_SIZES = (np.log(5e-7), np.log(3.0))  # theta_200 in radians
_LN_CONCENTRATIONS = (np.log(0.3), np.log(40.0))
_TERMS = 12


class Halos(NamedTuple):
    """The halos of each angular size at each distance."""

    mass_fraction: Float[Array, "nodes sizes"]
    volume: Float[Array, "nodes sizes"]  # M / rho_m, in Mpc^3
    bias: Float[Array, "nodes sizes"]
    terms: Float[Array, "nodes sizes terms"]  # Chebyshev polynomials of ln c


class HaloTables(Node):
    """Transforms of the NFW profile for every angular size, as series in ln c."""

    sizes: Float[np.ndarray, " sizes"]
    fourier: Float[np.ndarray, "sizes terms ell"]  # u(ell theta_200)
    correlation: Float[np.ndarray, "sizes terms bins"]  # the Hankel transform of u^2
    spline: Spline  # in ln R, for sigma(R)
    to_coefficients: Float[np.ndarray, "radii radii"]
    step: Float[np.ndarray, ""]  # in ln M

    def __init__(self, kernels: HankelKernels, ell: Float[np.ndarray, " ell"]) -> None:
        # The sizes lie on the kernels' grid in ln ell, so one table of u(ell theta_200) serves all.
        fine = np.log(kernels.ell[1] / kernels.ell[0])
        count = len(kernels.ell)
        stride = round(0.1 / fine)
        starts = stride * np.arange(int(np.ptp(_LN_SIZES) / (stride * fine)))
        self.sizes = np.exp(_LN_SIZES[0] + fine * starts)
        self.step = np.array(3 * stride * fine)
        x = kernels.ell[0] * self.sizes[0] * np.exp(fine * np.arange(starts[-1] + count))
        squares = _series(x, power=2)
        transform = (kernels.weight * kernels.kernel).T
        self.correlation = np.stack([squares[:, i : i + count] @ transform for i in starts])
        self.fourier = np.moveaxis(_series(self.sizes[:, None] * ell, power=1), 0, 1)
        self.spline = Spline(np.log(np.geomspace(*RADIUS_LIMITS, 64)))
        self.to_coefficients = self.spline.coefficients(np.eye(len(self.spline.nodes)))

    def halos(
        self,
        cosmology: Cosmology,
        z: Float[Array, " nodes"],
        distance: Float[Array, " nodes"],
        on_grid: Float[Array, "nodes grid"],
    ) -> Halos:
        """The halos at each distance, from cold matter's linear Delta^2 on `wavenumber_grid()`."""
        unlimited = jnp.log(OVERDENSITY ** (1 / 3) * distance[:, None] * self.sizes)
        ln_radius = jnp.clip(unlimited, *(float(np.log(limit)) for limit in RADIUS_LIMITS))
        table = jnp.log(variance(on_grid, jnp.exp(self.spline.nodes))) / 2
        coefficients = einsum("nr,rs->ns", table, self.to_coefficients)
        ln_sigma, slope = jax.jvp(
            lambda x: self.spline(coefficients, x), (ln_radius,), (jnp.ones_like(ln_radius),)
        )
        multiplicity, bias = sheth_tormen(COLLAPSE_THRESHOLD * jnp.exp(-ln_sigma))
        fraction = jnp.where(ln_radius == unlimited, -multiplicity * slope / 3 * self.step, 0)
        volume = 4 * jnp.pi / 3 * jnp.exp(3 * ln_radius)
        mass = CRITICAL_DENSITY * cosmology.omega_m * volume
        ln_c = jnp.log(duffy_concentration(mass * cosmology.h, z[:, None]))
        return Halos(fraction, volume, bias, _chebyshev_terms(ln_c))

    def power(self, halos: Halos, linear: Float[Array, "nodes ell"]) -> Float[Array, "nodes ell"]:
        """P_1h + P_2h at k = ell / chi. Mass in halos too small for the tables counts as points."""
        profile = einsum("nst,stl->nsl", halos.terms, self.fourier)
        one = einsum("ns,nsl->nl", halos.mass_fraction * halos.volume, profile**2)
        two = 1 - einsum("ns,nsl->nl", halos.mass_fraction * halos.bias, 1 - profile)
        return one + linear * two**2

    def four_point(
        self, halos: Halos, amplitude: Float[Array, " nodes"]
    ) -> Float[Array, "nodes bins bins"]:
        """The one-halo trispectrum times amplitude^4, Hankel transformed in both multipoles.

        It is Morrison & Schneider's (2013) Eq. A.4 with each halo transformed first, a Gram matrix.
        `amplitude` enters before the powers, which would overflow float32 on their own.
        """
        each = einsum("nst,stb->nsb", halos.terms, self.correlation)
        each *= ((amplitude[:, None] * halos.volume) ** 2)[..., None]
        return einsum("nsa,nsb->nab", each * (halos.mass_fraction / halos.volume)[..., None], each)


def sheth_tormen(peak_height: Array) -> tuple[Array, Array]:
    """The mass fraction per ln(nu), and the linear bias (Sheth & Tormen 1999, Eqs. 10 and 12)."""
    x = 0.707 * peak_height**2
    multiplicity = 0.21616 * peak_height * (1 + x**-0.3) * jnp.exp(-x / 2)
    return multiplicity, 1 + (x - 1 + 0.6 / (1 + x**0.3)) / COLLAPSE_THRESHOLD


def duffy_concentration(mass: Array, z: Array) -> Array:
    """c_200m for a mass in Msun/h (Duffy et al. 2008, full sample, z = 0 to 2)."""
    return 10.14 * jnp.exp(-0.081 * (jnp.log(mass) - jnp.log(2e12))) * (1 + z) ** -1.01


def nfw_fourier(x: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The Fourier transform at x = k r_200 of an NFW halo of unit mass and concentration c."""
    from scipy.special import sici

    inner = x / c
    (si_in, ci_in) = sici(inner)
    (si_out, ci_out) = sici(inner + x)
    total = np.sin(inner) * (si_out - si_in) + np.cos(inner) * (ci_out - ci_in)
    return (total - np.sin(x) / (inner + x)) / (np.log1p(c) - c / (1 + c))


def _series(x: np.ndarray, power: int) -> Float[np.ndarray, "terms *x"]:
    """Chebyshev coefficients in ln c of u(x, c)^power."""
    t = chebyshev.chebpts1(_TERMS)
    concentration = np.exp(np.interp(t, (-1, 1), _LN_CONCENTRATIONS))
    values = nfw_fourier(x.ravel(), concentration[:, None]) ** power
    return np.linalg.solve(chebyshev.chebvander(t, _TERMS - 1), values).reshape(-1, *x.shape)


def _chebyshev_terms(ln_concentration: Array) -> Array:
    low, high = map(float, _LN_CONCENTRATIONS)
    t = jnp.clip((2 * ln_concentration - low - high) / (high - low), -0.9999, 0.9999)
    return jnp.cos(jnp.arccos(t)[..., None] * jnp.arange(_TERMS, dtype=float))
