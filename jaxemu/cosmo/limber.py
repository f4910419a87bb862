"""Lensing kernels and Limber's integral along the line of sight.

The spectrum, which is costly and smooth, is evaluated at a few dozen redshifts and interpolated.
The kernels, which are cheap and may be jagged, are summed over many finer cells.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu.cosmo.background import HUBBLE_DISTANCE, distance_of, hubble_of, relative_growth_of
from jaxemu.cosmo.parameters import Cosmology, concrete
from jaxemu.io.stored import Stored
from jaxemu.precision import einsum, matmul
from jaxemu.spline import Spline

MAX_SOURCE_REDSHIFT = 20.0
MAX_SOURCE_BINS = 30
ALIGNMENT_NORMALISATION = 0.0138768  # C1 rho_crit (Bridle & King 2007)
ALIGNMENT_PIVOT = 0.62


class Planes(Stored):
    """Sources on thin planes."""

    z: Float[Any, " bins"]

    def __init__(self, z: ArrayLike) -> None:
        self.z = np.atleast_1d(concrete("z_source", z))
        if self.z.ndim != 1 or not 1 <= len(self.z) <= MAX_SOURCE_BINS:
            raise ValueError(f"z_source must hold 1 to {MAX_SOURCE_BINS} redshifts in a vector.")
        if not ((self.z >= 0.01) & (self.z <= MAX_SOURCE_REDSHIFT)).all():
            raise ValueError(f"z_source = {z} is outside [0.01, {MAX_SOURCE_REDSHIFT:g}].")

    @property
    def bins(self) -> int:
        return len(self.z)


class Distributions(Stored):
    """Sources with an n(z) for each bin: Akima's curve through the samples, zero beyond them."""

    spline: Spline
    cumulative: Float[np.ndarray, "bins n"]  # the spline's coefficients
    support: tuple[float, float] = eqx.field(static=True)
    resolution: float = eqx.field(static=True)  # the narrowest bin's width, in `_stretch`

    def __init__(self, z: ArrayLike, nz: ArrayLike) -> None:
        from scipy.interpolate import Akima1DInterpolator

        samples, density = _checked_distributions(z, nz)
        self.support = float(samples[0]), float(samples[-1])
        grid = np.linspace(*self.support, 1024)
        cumulative = Akima1DInterpolator(samples, density, axis=1).antiderivative()(grid)
        cumulative /= cumulative[:, -1:]
        self.spline = Spline(grid)
        self.cumulative = self.spline.coefficients(cumulative)
        # The standard deviation of the Gaussian that has the same integral of n^2.
        squares = np.sum(np.diff(cumulative) ** 2 / np.diff(_stretch(grid)), axis=1)
        self.resolution = float(1 / (2 * np.sqrt(np.pi) * squares.max()))

    @property
    def bins(self) -> int:
        return len(self.cumulative)


class Geometry(NamedTuple):
    """Distances in Mpc for one cosmology."""

    nodes: Float[Array, " nodes"]
    cells: Float[Array, " cells"]
    widths: Float[Array, " cells"]


class LineOfSight(Stored):
    """The redshifts at which a spectrum is needed, and the cells between them."""

    sources: Planes | Distributions
    z: Float[Any, " nodes"]
    cell_z: Float[Any, " cells"]
    cell_dz: Float[np.ndarray, " cells"]
    cell_edges: Float[np.ndarray, " edges"]
    to_cells: Float[np.ndarray, "cells nodes"]
    distance_to_cells: Float[np.ndarray, "cells nodes"]

    def __init__(self, sources: Planes | Distributions, nodes: int, margin: float = 0.0) -> None:
        """`margin` is the room beyond the last source, for shifts in redshift."""
        self.sources = sources
        if isinstance(sources, Planes):
            end, refinement = _stretch(sources.z.max()), 9
        else:
            end = _stretch(sources.support[1] + margin)
            # Odd, so that every node is also the centre of a cell.
            refinement = int(np.clip(6 * end / nodes / sources.resolution, 7, 63)) | 1
        edges, step = np.linspace(0, end, nodes * refinement + 1, retstep=True)
        cells = edges[1:] - step / 2
        coarse = cells[refinement // 2 :: refinement]
        self.z, self.cell_z, self.cell_edges = (
            1 / (1 - u**2) ** 2 - 1 for u in (coarse, cells, edges)
        )
        self.cell_dz = 4 * cells / (1 - cells**2) ** 3 * step
        spline = Spline(coarse)
        self.to_cells = spline.matrix(cells) @ spline.coefficients(np.eye(nodes), axis=0)
        self.distance_to_cells = self.to_cells * (cells[:, None] / coarse) ** 2

    def geometry(self, cosmology: Cosmology) -> Geometry:
        distance = distance_of(cosmology, self.z, order=12)
        widths = HUBBLE_DISTANCE * self.cell_dz / hubble_of(cosmology, self.cell_z)
        return Geometry(distance, matmul(self.distance_to_cells, distance), widths)

    def at_nodes(self, values: Float[Array, "*rows cells"]) -> Float[Array, "*rows nodes"]:
        """The cells that are centred on a node."""
        refinement = len(self.cell_z) // len(self.z)
        return values[..., refinement // 2 :: refinement]

    def shares(self, shifts: Float[Array, " bins"]) -> Float[Array, "bins cells"]:
        """The share of each bin's sources in each cell, for n(z - shift) cut at z = 0."""
        sources: Any = self.sources
        z = jnp.clip(self.cell_edges[None] - shifts[:, None], *sources.support)
        below = sources.spline(sources.cumulative, z)
        return jnp.diff(below) / (1 - below[:, :1])

    def lensing(
        self, cosmology: Cosmology, geometry: Geometry, shares: Array | None = None
    ) -> Float[Array, "bins cells"]:
        """W = 3/2 Omega_m (H0/c)^2 chi / a <max(0, 1 - chi / chi_source)>, in 1/Mpc."""
        chi = geometry.cells
        if isinstance(self.sources, Planes):
            source = distance_of(cosmology, self.sources.z, order=12)
            efficiency = jnp.maximum(1 - chi / source[:, None], 0)
        else:
            if shares is None:
                shares = self.shares(jnp.zeros(self.sources.bins))
            behind = jax.lax.cumsum(jnp.stack([shares, shares / chi]), axis=2, reverse=True)
            efficiency = behind[0] - chi * behind[1]
        return 1.5 * cosmology.omega_m / HUBBLE_DISTANCE**2 * (1 + self.cell_z) * chi * efficiency

    def alignment(
        self, cosmology: Cosmology, geometry: Geometry, shares: Array, slope: Array
    ) -> Float[Array, "bins cells"]:
        """The nonlinear-alignment kernel for A_IA = 1 (Bridle & King 2007), in 1/Mpc."""
        evolution = ((1 + self.z) / (1 + ALIGNMENT_PIVOT)) ** slope
        response = matmul(self.to_cells, evolution / relative_growth_of(cosmology, self.z))
        matter = cosmology.omega_m / cosmology.h**2
        return -ALIGNMENT_NORMALISATION * matter * response * shares / geometry.widths

    def weights(
        self, geometry: Geometry, kernels: Float[Array, "bins cells"]
    ) -> Float[Array, "pairs nodes"]:
        """C_ell = weights @ P(ell / chi, z), for the pairs of bins i <= j."""
        products = pair_products(kernels) * geometry.widths
        return einsum("pc,cn->pn", products, self.to_cells) / geometry.nodes**2


def pair_products(rows: Float[Array, "bins *rest"]) -> Float[Array, "pairs *rest"]:
    """rows[i] * rows[j] for (0, 0), (0, 1), ... with i <= j."""
    return jnp.concatenate([rows[i : i + 1] * rows[i:] for i in range(len(rows))])


def _stretch(z: Any) -> Any:
    """The root of the distance in a matter-only universe: equal steps favour nearby lenses."""
    return np.sqrt(1 - 1 / np.sqrt(1 + z))


def _checked_distributions(z: ArrayLike, nz: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The samples, without the empty ones far from every source."""
    samples, density = concrete("z", z), np.atleast_2d(concrete("nz", nz))
    if samples.ndim != 1 or len(samples) < 3 or density.shape[1:] != samples.shape:
        raise ValueError(
            "z must be a vector of 3 or more redshifts and nz have shape (bins, len(z)); "
            f"got {samples.shape} and {np.shape(nz)}."
        )
    if not 1 <= len(density) <= MAX_SOURCE_BINS:
        raise ValueError(f"nz must have 1 to {MAX_SOURCE_BINS} bins; got {len(density)}.")
    if not (samples[0] >= 0 and (np.diff(samples) > 0).all() and np.isfinite(samples[-1])):
        raise ValueError("z must be finite, start at 0 or above, and increase.")
    for i, row in enumerate(density):
        if not np.isfinite(row).all():
            raise ValueError(f"nz[{i}] is not finite at z = {samples[~np.isfinite(row)][0]:g}.")
        # Calibration by clustering leaves small negative values, which are kept.
        if row.max() <= 0 or row.sum() < 0.5 * abs(row).sum():
            raise ValueError(f"nz[{i}] is empty or largely negative.")
    density = density / density.max(axis=1, keepdims=True)
    occupied = np.flatnonzero((abs(density) > 1e-10).any(axis=0))
    keep = slice(max(occupied[0] - 3, 0), occupied[-1] + 4)
    if samples[occupied[-1]] > MAX_SOURCE_REDSHIFT:
        raise ValueError(
            f"nz reaches z = {samples[occupied[-1]]:g}; the limit is {MAX_SOURCE_REDSHIFT:g}."
        )
    return samples[keep], density[:, keep]
