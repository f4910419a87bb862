"""The covariance of cosmic shear correlation functions (Morrison & Schneider 2013, App. A)."""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import einsum, matmul
from jaxemu.core.stored import Node
from jaxemu.cosmo.approximate import FormulaOptions, linear_spectra, with_halofit
from jaxemu.cosmo.parameters import Cosmology, Params, checked, concrete, for_each, require_choice
from jaxemu.cosmo.probes import hankel
from jaxemu.cosmo.probes.halo_model import HaloTables
from jaxemu.cosmo.probes.limber import LineOfSight, pair_products
from jaxemu.cosmo.probes.tracers import Distributions, Planes
from jaxemu.cosmo.quantities import by_meaning

FULL_SKY_DEG2 = 41253.0
MAX_ROWS = 10_000
_SQUARE_DEGREE = float(np.radians(1.0) ** 2)
_NODES = 40
# Spectra are multiplied by this before they are squared, which would underflow float32.
_GAIN = 1e9


class ShearCovariance(NamedTuple):
    """The terms of the covariance of xi, and xi itself in the same order."""

    gaussian: Float[Array, "*batch p p"]  # with the shape noise, if any
    one_halo: Float[Array, "*batch p p"]
    total: Float[Array, "*batch p p"]
    xi: Float[Array, "*batch p"]


def shear_covariance(
    params: Params,
    edges_arcmin: ArrayLike,
    z_source: ArrayLike | None = None,
    area_deg2: ArrayLike = 1000.0,
    *,
    z: ArrayLike | None = None,
    nz: ArrayLike | None = None,
    xi_minus: bool | None = None,
    sigma_e: ArrayLike | None = None,
    density_arcmin2: ArrayLike | None = None,
    spectrum: str = "halofit",
) -> ShearCovariance:
    """The Gaussian and one-halo covariance of bin-averaged xi_plus and xi_minus, on a flat sky.

    Rows run over xi_plus and then xi_minus, within each over the pairs (0, 0), (0, 1), ... of
    source bins, and within each pair over angles: the order of `Shear.xi`. The linear spectrum is
    Eisenstein & Hu's. Radiation, super-sample variance and the survey's edges are left out.

    Args:
        params: omega_m, omega_b, n_s, sigma_8 or A_s; optionally h (0.7), w_0, w_a and omega_nu.
        edges_arcmin: the edges of the angular bins.
        z_source: the redshift of a thin source plane (1 by default), or of several.
        area_deg2: the survey's area.
        z, nz: redshifts and distributions (bins, len(z)), in place of planes.
        xi_minus: include xi_minus. By default it comes with `nz` and not with planes.
        sigma_e, density_arcmin2: the rms of one ellipticity component and the number of sources
            per square arcminute, for all bins or for each. Together they add shape noise.
        spectrum: "halofit", or "halo-model" for the halo model's own P(k).
    """
    require_choice("spectrum", spectrum, ("halofit", "halo-model"))
    formulae = FormulaOptions()
    if isinstance(params, Mapping):
        stated = by_meaning(params)
        formulae = FormulaOptions(neutrinos="omega_nu" in stated)
        params = params if "h" in stated else {"h": 0.7, **params}
        params = dataclasses.replace(Cosmology.of(params, spectrum=True), omega_r=0.0)
    cosmology = Cosmology.of(params, spectrum=True)
    area = checked("area_deg2", area_deg2, 1e-3, FULL_SKY_DEG2) * _SQUARE_DEGREE
    if area.ndim:
        raise ValueError(f"area_deg2 must be one number; got shape {area.shape}.")
    minus = nz is not None if xi_minus is None else bool(xi_minus)
    edges = hankel.checked_edges(edges_arcmin)
    survey = _survey(edges, minus, spectrum == "halo-model", *_source_key(z_source, z, nz))
    noise = _noise(sigma_e, density_arcmin2, survey.line.bins)
    return call(_for_each_cosmology, survey, cosmology, area, noise, formulae=formulae)


class _Survey(Node):
    """The tables of one survey geometry, which do not depend on cosmology."""

    line: LineOfSight
    halos: HaloTables
    ell: Float[np.ndarray, " ell"]
    transform: Float[np.ndarray, "ell bins"]
    signal: Float[np.ndarray, "ell bins bins"]  # weights for a product of two spectra
    mixed: Float[np.ndarray, "ell bins bins"]  # for one spectrum times white noise
    white: Float[np.ndarray, "bins bins"]  # for noise alone, E and B modes together
    statistics: int = eqx.field(static=True)  # 1 for xi_plus alone, 2 with xi_minus
    halo_spectrum: bool = eqx.field(static=True)


@lru_cache(maxsize=8)
def _survey(
    edges: tuple[float, ...], minus: bool, halo_spectrum: bool, shape: Any, *sources: bytes
) -> _Survey:
    arrays = [np.frombuffer(source) for source in sources]
    if len(arrays) == 1:
        line = LineOfSight(Planes(arrays[0].reshape(shape[0])), _NODES)
    else:
        line = LineOfSight(Distributions(*map(np.reshape, arrays, shape)), _NODES)
    rows = (1 + minus) * line.bins * (line.bins + 1) // 2 * (len(edges) - 1)
    if rows > MAX_ROWS:
        raise ValueError(
            f"{line.bins} source bins and {len(edges) - 1} angles give a matrix of {rows:,} rows; "
            f"the limit is {MAX_ROWS:,}."
        )
    # A product of two kernels does not average to zero at high ell, least of all in narrow bins.
    reach = np.clip(40 / np.diff(np.log(edges)).min(), 150, 2000)
    kernels = hankel.annulus_kernels(edges, minus, reach)
    ell = hankel.multipoles(kernels.ell[-1], per_decade=12)
    weighted = kernels.weight * kernels.kernel
    once, twice = (hankel.interpolation(ell, kernels.ell, slope) for slope in (1.5, 3.0))
    signal, mixed = (
        np.stack([(weighted * column) @ kernels.kernel.T for column in matrix.T])
        for matrix in (twice, once)
    )
    white = np.diag(np.tile(2 / (np.pi * np.diff(hankel.radians(edges) ** 2)), 1 + minus))
    tables = HaloTables(kernels, ell)
    transform = (weighted @ once).T
    return _Survey(line, tables, ell, transform, signal, mixed, white, 1 + minus, halo_spectrum)


def _source_key(z_source: Any, z: Any, nz: Any) -> tuple[Any, ...]:
    """The sources' shapes and bytes, by which their tables are cached."""
    if (z is None) != (nz is None) or (nz is not None and z_source is not None):
        raise ValueError("Give the sources either as z_source, or as both z and nz.")
    z_source = 1.0 if z_source is None else z_source
    named = {"z_source": z_source} if nz is None else {"z": z, "nz": nz}
    arrays = [concrete(name, value) for name, value in named.items()]
    return tuple(array.shape for array in arrays), *(array.tobytes() for array in arrays)


def _noise(sigma_e: Any, density_arcmin2: Any, bins: int) -> Any:
    """The white noise sigma_e^2 / n of each source bin, in steradians."""
    if sigma_e is None and density_arcmin2 is None:
        return None
    if sigma_e is None or density_arcmin2 is None:
        raise ValueError("Shape noise needs both sigma_e and density_arcmin2.")
    sigma = checked("sigma_e", sigma_e, 0, 1)
    density = checked("density_arcmin2", density_arcmin2, 1e-3, 1e4)
    for name, value in ("sigma_e", sigma), ("density_arcmin2", density):
        if value.shape not in ((), (1,), (bins,)):
            raise ValueError(f"{name} has shape {value.shape}, for {bins} source bins.")
    return sigma**2 / density * np.full(bins, _SQUARE_DEGREE / 3600)


def _for_each_cosmology(
    survey: _Survey, cosmology: Cosmology, area: Array, noise: Any, formulae: FormulaOptions
) -> ShearCovariance:
    return for_each(_covariance, cosmology, survey, area, noise, options=(formulae,))


def _covariance(
    cosmology: Cosmology, survey: _Survey, area: Array, noise: Any, formulae: FormulaOptions
) -> ShearCovariance:
    line = survey.line
    geometry = line.geometry(cosmology)
    kernels = line.lensing(cosmology, geometry, line.shares)
    k = survey.ell / geometry.nodes[:, None]
    linear = linear_spectra(cosmology, k, line.z, formulae)
    halos = survey.halos.halos(cosmology, line.z, geometry.nodes, linear.cold_on_grid)
    volume = 2 * jnp.pi**2 * jnp.exp(-3 * jnp.log(k))
    if survey.halo_spectrum:
        power = survey.halos.power(halos, volume * linear.total)
    else:
        power = volume * with_halofit(cosmology, k, line.z, linear, formulae)
    c_ell = matmul(line.weights(geometry, kernels), power)
    gaussian = _gaussian(survey, c_ell, noise)

    # The one-halo term is summed at the nodes alone. Their weights are all positive, which keeps
    # the matrix positive semidefinite. The factors of 1e4 cancel, and keep it within float32.
    scale = 1e-4 / geometry.nodes
    pairs = pair_products(line.at_nodes(kernels) * 1e4)
    lengths = line.at_nodes(geometry.widths) * (len(line.cell_z) / len(line.z))
    four_point = survey.halos.four_point(halos, scale) / geometry.nodes[:, None, None] ** 2
    one_halo = einsum("pqn,nab->pqab", pairs[:, None] * pairs * lengths, four_point)

    gaussian = _in_order(gaussian, survey.statistics) / area
    one_halo = _in_order(one_halo, survey.statistics) / area
    xi = matmul(c_ell, survey.transform).reshape(len(c_ell), survey.statistics, -1)
    return ShearCovariance(gaussian, one_halo, gaussian + one_halo, xi.swapaxes(0, 1).ravel())


def _gaussian(
    survey: _Survey, c_ell: Float[Array, "pairs ell"], noise: Any
) -> Float[Array, "pairs pairs bins bins"]:
    """Eq. A.2 times the area, plus the signal-times-noise and B-mode terms that it lacks."""
    count = survey.line.bins
    i, j = np.triu_indices(count)
    index = np.empty((count, count), int)
    index[i, j] = index[j, i] = np.arange(len(i))

    def wick(a: Array, b: Array) -> Array:
        """a_ik b_jl + a_il b_jk, for the pairs of source bins (i, j) and (k, l)."""
        return a[index[i][:, i]] * b[index[j][:, j]] + a[index[i][:, j]] * b[index[j][:, i]]

    signal = _GAIN * c_ell
    total = einsum("pql,lab->pqab", wick(signal, signal), survey.signal)
    if noise is not None:
        white = jnp.where(i == j, _GAIN * noise[i], 0)[:, None]
        total += einsum("pql,lab->pqab", wick(signal, white) + wick(white, signal), survey.mixed)
        total += wick(white, white)[..., None] * survey.white
    return total / _GAIN**2


def _in_order(blocks: Float[Array, "pairs pairs bins bins"], statistics: int) -> Array:
    """One exactly symmetric matrix over (statistic, pair, angle)."""
    pairs = len(blocks)
    angles = blocks.shape[-1] // statistics
    split = blocks.reshape(pairs, pairs, statistics, angles, statistics, angles)
    matrix = split.transpose(2, 0, 3, 4, 1, 5).reshape(statistics * pairs * angles, -1)
    return (matrix + matrix.T) / 2
