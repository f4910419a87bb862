"""The sound horizon at the drag epoch and at last scattering, to CAMB's precision.

Both are integrals over the exact expansion. Only the two redshifts come from a fit, which
scripts/fit_recombination.py makes. Recombination depends on the baryons, on the helium that they
and N_eff imply, and on the expansion at that time, so those are the fit's variables.
"""

import itertools
from functools import cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu.core.checks import range_guard, require_integer
from jaxemu.cosmo.background import HUBBLE_DISTANCE, density_times_a4, distance_of
from jaxemu.cosmo.parameters import OMEGA_PHOTONS, Cosmology, Params, for_each
from jaxemu.numerics.quadrature import gauss_legendre

FILE = Path(__file__).with_name("recombination.txt")
OMEGA_B_LIMITS = (0.005, 0.04)  # those of CAMB's table of helium
OMEGA_M_LIMITS = (0.03, 0.6)
PIVOT_REDSHIFT = 1075.0
DEGREE = 4


def r_drag(params: Params, massive_neutrinos: int = 3) -> Float[Array, " *batch"]:
    """The comoving sound horizon when baryons leave the photons, in Mpc: BAO's ruler.

    Args:
        params: A cosmology with its baryon density. Its tilt and amplitude play no part.
        massive_neutrinos: How many share the mass equally. Planck's and DESI's baselines have 1.
    """
    return for_each(_r_drag, _checked(params), options=_species(massive_neutrinos))


def theta_star(params: Params, massive_neutrinos: int = 3) -> Float[Array, " *batch"]:
    """The angle of the sound horizon at last scattering, in radians: about 0.0104.

    The arguments are those of `r_drag`.
    """
    return for_each(_theta_star, _checked(params), options=_species(massive_neutrinos))


def _species(count: int) -> tuple[int]:
    return (require_integer("massive_neutrinos", count, 1, 3),)


def _checked(params: Params) -> tuple[Cosmology, Array]:
    """The cosmology, and a factor that is NaN where a traced one is beyond the fit."""
    cosmology = Cosmology.of(params)
    if cosmology.omega_b is None:
        raise ValueError("Missing parameters: omega_b.")
    advice = "The fit to recombination covers no more."
    baryons = range_guard("omega_b", cosmology.omega_b, OMEGA_B_LIMITS, advice=advice)
    matter = range_guard("omega_m", cosmology.omega_m, OMEGA_M_LIMITS, advice=advice)
    return cosmology, baryons * matter


def _r_drag(guarded: tuple[Cosmology, Array], species: int) -> Array:
    cosmology, guard = guarded
    _, z_drag = _redshifts(cosmology, species)
    return guard * _horizon(cosmology, z_drag, species)


def _theta_star(guarded: tuple[Cosmology, Array], species: int) -> Array:
    cosmology, guard = guarded
    z_star, _ = _redshifts(cosmology, species)
    distance = distance_of(cosmology, z_star, order=48, species=species)
    return guard * _horizon(cosmology, z_star, species) / distance


def _horizon(cosmology: Cosmology, z: Array, species: int) -> Array:
    """The integral of c_s da / (a^2 H) up to z, by Gauss-Legendre quadrature in sqrt(a)."""
    nodes, weights = gauss_legendre(16)
    a = nodes**2 / (1 + z)
    loading = 0.75 * cosmology.omega_b / OMEGA_PHOTONS * a
    integrand = 2 * nodes / jnp.sqrt(3 * (1 + loading) * density_times_a4(cosmology, a, species))
    return HUBBLE_DISTANCE / (1 + z) * matmul(integrand, weights)


def _redshifts(cosmology: Cosmology, species: int) -> Float[Array, " 2"]:
    """Those of last scattering and of the drag epoch."""
    coefficients = jnp.array(_coefficients())
    return PIVOT_REDSHIFT * jnp.exp(matmul(fit_terms(cosmology, species), coefficients))


def fit_terms(cosmology: Cosmology, species: int) -> Float[Array, " terms"]:
    """The terms of a polynomial in four variables, each of which is near 0 for Planck's values."""
    earlier, later = density_times_a4(cosmology, jnp.array([1 / 1300, 1 / 900]), species)
    variables: list[Array | float] = [
        1.0,
        jnp.log(cosmology.omega_b / 0.0224),
        jnp.log(earlier * later / 1.74e-4**2) / 2,
        10 * jnp.log(later / earlier / 1.32),
        (cosmology.N_eff - 3) / 3,
    ]
    return jnp.stack(variables)[_exponents()].prod(0)


@cache
def _exponents() -> np.ndarray:
    """For each term, the variables that it is the product of."""
    return np.array(list(itertools.combinations_with_replacement(range(5), DEGREE)), np.int32).T


@cache
def _coefficients() -> list[list[float]]:
    return np.loadtxt(FILE).tolist()
