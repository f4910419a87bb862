"""Expansion, distances and linear growth in a flat w0-wa universe.

Public functions take named parameters and a redshift from 0 to 1500. Their results have shape
(*batch, *z.shape), where `batch` is the parameters' leading axes. The functions that end in `_of`
take one `Cosmology`, and check nothing.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from numpy.polynomial import chebyshev

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import namespace
from jaxemu.core.checks import guard
from jaxemu.cosmo.parameters import OMEGA_PER_NEUTRINO, Cosmology, Params, checked, for_each
from jaxemu.cosmo.quantities import LIMITS, STANDARD_N_EFF
from jaxemu.numerics.quadrature import gauss_legendre, newton, solve_without_pivoting

HUBBLE_DISTANCE = 2997.92458  # c / (100 km/s/Mpc), in Mpc
ACOUSTIC_SCALE = 302.4  # pi d_ls / r_s, as Heitmann et al. (2009) hold it
MAX_REDSHIFT = 1500.0

# ln a of the growth solution. It runs past today, so that z = 0 is an interior point.
_GROWTH_RANGE = (-7.4, 0.1)
_GROWTH_TERMS = 32
_MOMENTA = 4  # of the neutrinos; their energy is then right to 0.03% at any mass


def redshifts(z: ArrayLike) -> Float[Array, "*z"]:
    """`z` as floats, refused outside [0, MAX_REDSHIFT]."""
    return checked("z", z, 0.0, MAX_REDSHIFT)


def hubble_rate(params: Params, z: ArrayLike) -> Float[Array, "*batch_z"]:
    """H(z) in km/s/Mpc."""
    return 100 * for_each(hubble_of, Cosmology.of(params), redshifts(z))


def comoving_distance(params: Params, z: ArrayLike) -> Float[Array, "*batch_z"]:
    """The comoving distance to z, in Mpc."""
    return for_each(distance_of, Cosmology.of(params), redshifts(z))


def angular_diameter_distance(params: Params, z: ArrayLike) -> Float[Array, "*batch_z"]:
    """The angular diameter distance to z, in Mpc."""
    return comoving_distance(params, z) / (1 + redshifts(z))


def luminosity_distance(params: Params, z: ArrayLike) -> Float[Array, "*batch_z"]:
    """The luminosity distance to z, in Mpc."""
    return comoving_distance(params, z) * (1 + redshifts(z))


def growth_factor(params: Params, z: ArrayLike) -> Float[Array, "*batch_z"]:
    """The linear growth factor D(z) / D(0), on scales where all matter clusters."""
    return for_each(relative_growth_of, Cosmology.of(params), redshifts(z))


def growth_rate(params: Params, z: ArrayLike) -> Float[Array, "*batch_z"]:
    """The linear growth rate f = d ln D / d ln a."""
    return for_each(_growth_rate_of, Cosmology.of(params), redshifts(z))


def dark_energy_density(cosmology: Cosmology, ln_a: Array) -> Array:
    """The density of dark energy relative to today's, for w = w_0 + w_a (1 - a)."""
    w_0, w_a = cosmology.w_0, cosmology.w_a
    return jnp.exp(-3 * (1 + w_0 + w_a) * ln_a + 3 * w_a * jnp.expm1(ln_a))


def hubble_squared(cosmology: Cosmology, ln_a: Array) -> Array:
    """(H / 100 km/s/Mpc)^2 with massive neutrinos as matter, as fitting formulae take them."""
    inverse_a = jnp.exp(-ln_a)
    dark = cosmology.omega_de * dark_energy_density(cosmology, ln_a)
    return (cosmology.omega_m + cosmology.radiation * inverse_a) * inverse_a**3 + dark


def density_times_a4(cosmology: Cosmology, a: Array, species: int = 3) -> Array:
    """a^4 (H / 100 km/s/Mpc)^2, with so many `species` of neutrino sharing the mass equally."""
    momenta, weights = _neutrino_momenta()
    if_massless = species / 3 * STANDARD_N_EFF * OMEGA_PER_NEUTRINO

    def without_dark_energy(a: Array | float) -> Array:
        rest_mass = cosmology.omega_nu * a
        neutrinos = sum(
            weight * jnp.sqrt((if_massless * momentum) ** 2 + rest_mass**2)
            for momentum, weight in zip(momenta, weights, strict=True)
        )
        cold = (cosmology.omega_m - cosmology.omega_nu) * a
        return cold + neutrinos + (cosmology.radiation - if_massless)

    w_0, w_a = cosmology.w_0, cosmology.w_a
    dark = jnp.exp((1 - 3 * (w_0 + w_a)) * jnp.log(a) + 3 * w_a * (a - 1))
    return without_dark_energy(a) + (cosmology.h**2 - without_dark_energy(1.0)) * dark


@cache
def _neutrino_momenta() -> tuple[list[float], list[float]]:
    """Gauss's rule for the Fermi-Dirac distribution, in units of the mean momentum."""
    fine = np.linspace(0, 60, 6001)
    number = fine**2 / (np.exp(fine) + 1)
    # The nodes are the eigenvalues of the momentum among the lowest polynomials (Golub & Welsch).
    polynomials = np.linalg.qr(np.sqrt(number)[:, None] * np.vander(fine, _MOMENTA, True))[0]
    nodes, vectors = np.linalg.eigh(polynomials.T * fine @ polynomials)
    weights = vectors[0] ** 2
    return (nodes / (weights @ nodes)).tolist(), weights.tolist()


def hubble_of(cosmology: Cosmology, z: Array) -> Array:
    """H(z) / (100 km/s/Mpc)."""
    return jnp.sqrt(density_times_a4(cosmology, 1 / (1 + z))) * (1 + z) ** 2


def distance_of(cosmology: Cosmology, z: Array, order: int = 24, species: int = 3) -> Array:
    """The comoving distance in Mpc, by Gauss-Legendre quadrature in sqrt(a)."""
    nodes, weights = gauss_legendre(order)
    span = -jnp.expm1(-jnp.log1p(z) / 2)
    root_a = 1 - span[..., None] * nodes
    integrand = 2 * root_a * jax.lax.rsqrt(density_times_a4(cosmology, root_a**2, species))
    return HUBBLE_DISTANCE * span * matmul(integrand, weights)


def growth_of(cosmology: Cosmology, z: Array) -> Array:
    """The growth factor D(z), normalised to a in the matter era."""
    low, high = _GROWTH_RANGE
    angle = jnp.arccos((-2 * jnp.log1p(z) - low - high) / (high - low))
    terms = jnp.cos(angle[..., None] * jnp.arange(_GROWTH_TERMS, dtype=float))
    return matmul(terms, _growth_series(cosmology)) / (1 + z)


def relative_growth_of(cosmology: Cosmology, z: Array) -> Array:
    """D(z) / D(0)."""
    growth = growth_of(cosmology, jnp.append(z, 0.0))
    return (growth[:-1] / growth[-1]).reshape(jnp.shape(z))


def _growth_rate_of(cosmology: Cosmology, z: Array) -> Array:
    growth, slope = jax.jvp(lambda z: growth_of(cosmology, z), (z,), (-(1 + z),))
    return slope / growth


@cache
def _collocation() -> tuple[np.ndarray, ...]:
    """The constant tables of the growth solver, which collocates at Chebyshev nodes in ln a.

    The unknowns are g and g' at the start, and g'' at each node. The system is then the identity
    plus a nearly triangular integral operator, which is well conditioned in float32 and needs no
    pivoting. Returns the nodes, and the matrices from the unknowns to the Chebyshev coefficients
    of g and to g, g' and g'' at the nodes.
    """
    low, high = _GROWTH_RANGE
    n = _GROWTH_TERMS - 2
    half = (high - low) / 2
    t = chebyshev.chebpts1(n)
    series = chebyshev.chebint(
        np.linalg.inv(chebyshev.chebvander(t, n - 1)), m=2, lbnd=-1, scl=half
    )
    line = np.zeros((n + 2, 2))  # the series of 1, and of ln a less its starting value
    line[0] = (1, half)
    line[1, 1] = half
    series = np.hstack([line, series])
    values = [chebyshev.chebval(t, chebyshev.chebder(series, m, scl=1 / half)).T for m in range(3)]
    return low + half * (t + 1), series, *values


def _growth_series(cosmology: Cosmology) -> Float[Array, " terms"]:
    """Chebyshev coefficients of g = D / a, from g'' + (4 + H'/H) g' + (3 + H'/H - 3/2 Om) g = 0."""
    ln_a, series, value, slope, curvature = (jnp.asarray(x.copy(), float) for x in _collocation())
    squared, derivative = jax.jvp(
        lambda x: hubble_squared(cosmology, x), (ln_a,), (jnp.ones_like(ln_a),)
    )
    friction = (4 + derivative / (2 * squared))[:, None]
    matter = (cosmology.omega_m * jnp.exp(-3 * ln_a) / squared)[:, None]
    operator = curvature + friction * slope + (friction - 1 - 1.5 * matter) * value
    # The growing mode among matter and radiation is D = a + 2 a_eq / 3 (Meszaros 1974).
    offset = 2 / 3 * cosmology.radiation / cosmology.omega_m * jnp.exp(-_GROWTH_RANGE[0])
    start = jnp.stack([1 + offset, -offset])
    at_nodes = solve_without_pivoting(operator[:, 2:], -matmul(operator[:, :2], start))
    return matmul(series, jnp.concatenate([start, at_nodes]))


def hubble_from_cmb(
    omega_m: ArrayLike, omega_b: ArrayLike, w_0: ArrayLike = -1.0
) -> Float[Array, "*batch"]:
    """The h at which pi d_ls / r_s = 302.4 (Heitmann et al. 2009, Sec. 2.1.2).

    Where no h between 0.2 and 1.5 with positive dark energy fits, concrete input raises
    ValueError and traced input gives NaN.
    """
    named = {"omega_m": omega_m, "omega_b": omega_b, "w_0": w_0, "h": 0.7}
    h = for_each(_acoustic_hubble, Cosmology.of(named))

    def refusal(at: tuple[int, ...]) -> str:
        m, b, w = (x[at] for x in np.broadcast_arrays(omega_m, omega_b, w_0))
        return (
            f"No h below {LIMITS['h'].high} with positive dark energy gives the acoustic scale "
            f"{ACOUSTIC_SCALE} at omega_m = {m:g}, omega_b = {b:g}, w_0 = {w:g}; give h itself"
        )

    guard(~namespace(h).isnan(h), refusal)  # a traced h without a solution is NaN already
    return h


def last_scattering_distance(omega_m: ArrayLike, omega_b: ArrayLike) -> Float[Array, "*batch"]:
    """The comoving distance to last scattering in Mpc, at which pi d_ls / r_s = 302.4."""
    cosmology = Cosmology.of({"omega_m": omega_m, "omega_b": omega_b, "h": 0.7})
    return for_each(_last_scattering, cosmology)[1]


def _last_scattering(cosmology: Cosmology) -> tuple[Array, Array]:
    """z* (Hu & White 1997, Eq. 23) and d_ls, from r_s of Hu & Sugiyama (1995, Eq. B6)."""
    matter = cosmology.omega_m
    baryons = cosmology.omega_b
    g1 = 0.0783 * baryons**-0.238 / (1 + 39.5 * baryons**0.763)
    g2 = 0.560 / (1 + 21.1 * baryons**1.81)
    z_star = 1048 * (1 + 0.00124 * baryons**-0.738) * (1 + g1 * matter**g2)
    photons = 2.4888e-5 * (2.725 / 2.73) ** 4
    loading = 0.75 * baryons / photons / (1 + z_star)
    loading_eq = 0.75 * baryons / photons / (5464 * (matter / 0.135) / 1.6851)
    ratio = (jnp.sqrt(1 + loading) + jnp.sqrt(loading + loading_eq)) / (1 + jnp.sqrt(loading_eq))
    horizon = 3997 * jnp.sqrt(photons / (matter * baryons)) * jnp.log(ratio)
    return z_star, ACOUSTIC_SCALE * horizon / jnp.pi


def _acoustic_hubble(cosmology: Cosmology) -> Array:
    z_star, distance = _last_scattering(cosmology)

    def mismatch(h: Array) -> Array:
        # Heitmann et al. put dark energy at h^2 - omega_m, and add radiation on top.
        radiation = 4.15e-5
        total = jnp.sqrt(h**2 + radiation)
        trial = Cosmology(cosmology.omega_m, total, w_0=cosmology.w_0, omega_r=radiation)
        return jnp.log(distance_of(trial, z_star, order=48) / distance)

    h = newton(mismatch, jnp.full_like(distance, 0.7), steps=8, max_step=0.25)
    found = (abs(mismatch(h)) < 1e-4) & (h**2 > cosmology.omega_m) & (h <= LIMITS["h"].high)
    return h * jnp.where(found, 1.0, jnp.nan)
