"""Lensing kernels and Limber's integral along the line of sight.

What is costly and smooth (the spectrum, the expansion rate, growth) is evaluated at a few dozen
nodes and interpolated. The kernels, which are cheap and may be jagged, are summed over many finer
cells. Each such step is a constant matrix, which takes next to no time to compile.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu.core.stored import Node
from jaxemu.cosmo.background import HUBBLE_DISTANCE, hubble_of, relative_growth_of
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.cosmo.probes.tracers import Distributions, Planes, depth, redshift
from jaxemu.numerics.quadrature import gauss_legendre
from jaxemu.numerics.spline import Spline

IA_NORMALISATION = 0.0138768  # C1 rho_crit (Bridle & King 2007)
IA_PIVOT_REDSHIFT = 0.62


class Geometry(NamedTuple):
    """The comoving distances to the nodes and the cells, and the cells' widths, in Mpc."""

    nodes: Float[Array, " nodes"]
    cells: Float[Array, " cells"]
    widths: Float[Array, " cells"]


class LineOfSight(Node):
    """The redshifts at which a spectrum is needed, and the cells between them."""

    z: Float[Any, " nodes"]
    cell_z: Float[Any, " cells"]
    cell_edges: Float[Any, " edges"]
    shares: Float[Any, "bins cells"]  # the fraction of each bin's sources in each cell
    to_cells: Float[np.ndarray, "cells nodes"]
    to_geometry: tuple[np.ndarray, ...]  # from 1 / H at the nodes to each field of `Geometry`

    def __init__(self, sources: Planes | Distributions, nodes: int, margin: float = 0.0) -> None:
        """`margin` is the room beyond the last source, for shifts in redshift."""
        last = depth(sources.farthest + margin)
        # Odd, so that every node is also the centre of a cell.
        refinement = int(np.clip(6 * last / nodes / sources.resolution, 7, 63)) | 1
        step = last / (nodes * refinement - 0.5)
        edges = step * np.arange(nodes * refinement + 1)
        cells = edges[1:] - step / 2
        coarse = cells[refinement // 2 :: refinement]
        self.z, self.cell_z, self.cell_edges = map(redshift, (coarse, cells, edges))
        self.shares = sources.shares(self.cell_edges)

        interpolation = partial(Spline(coarse).resample, np.eye(nodes), axis=0)
        self.to_cells = interpolation(cells)
        # d chi / d depth is 4 depth (1 + z)^1.5 c / H, and (1 + z)^1.5 / H is nearly constant.
        scale = 4 * HUBBLE_DISTANCE * (1 + self.z) ** 1.5
        rule = zip(*gauss_legendre(12), strict=True)
        distance = cells[:, None] ** 2 * sum(w * x * interpolation(x * cells) for x, w in rule)
        widths = step * cells[:, None] * self.to_cells
        maps = distance[refinement // 2 :: refinement], distance, widths
        self.to_geometry = tuple(scale * matrix for matrix in maps)

    @property
    def bins(self) -> int:
        return len(self.shares)

    def geometry(self, cosmology: Cosmology) -> Geometry:
        inverse = 1 / hubble_of(cosmology, self.z)
        return Geometry(*(matmul(matrix, inverse) for matrix in self.to_geometry))

    def at_nodes(self, values: Float[Array, "*rows cells"]) -> Float[Array, "*rows nodes"]:
        """The cells that are centred on a node."""
        refinement = len(self.cell_z) // len(self.z)
        return values[..., refinement // 2 :: refinement]

    def lensing(
        self, cosmology: Cosmology, geometry: Geometry, shares: Float[Array, "bins cells"]
    ) -> Float[Array, "bins cells"]:
        """W = 3/2 Omega_m (H0/c)^2 chi / a <max(0, 1 - chi / chi_source)>, in 1/Mpc."""
        chi = geometry.cells
        efficiency = self._sum_behind(shares) - chi * self._sum_behind(shares / chi)
        return 1.5 * cosmology.omega_m / HUBBLE_DISTANCE**2 * (1 + self.cell_z) * chi * efficiency

    def intrinsic_alignment(
        self, cosmology: Cosmology, geometry: Geometry, shares: Array, slope: Array
    ) -> Float[Array, "bins cells"]:
        """The kernel of intrinsic alignments for A_IA = 1, in 1/Mpc. `slope` is eta_IA.

        This is the nonlinear alignment model of Bridle & King (2007).
        """
        evolution = ((1 + self.z) / (1 + IA_PIVOT_REDSHIFT)) ** slope
        matter = cosmology.omega_m / cosmology.h**2
        response = matter * evolution / relative_growth_of(cosmology, self.z)
        return -IA_NORMALISATION * matmul(self.to_cells, response) / geometry.widths * shares

    def weights(
        self, geometry: Geometry, kernels: Float[Array, "bins cells"]
    ) -> Float[Array, "pairs nodes"]:
        """C_ell = weights @ P(ell / chi, z), for the pairs of bins i <= j."""
        return matmul(pair_products(kernels) * geometry.widths, self.to_cells) / geometry.nodes**2

    def _sum_behind(self, values: Float[Array, "bins cells"]) -> Float[Array, "bins cells"]:
        """The sum over each cell and all that lie behind it: a reversed cumulative sum.

        It is taken within each node's block of cells, and then over the later blocks.
        """
        blocks = values.reshape(len(values), len(self.z), -1)
        within = matmul(blocks, np.tri(blocks.shape[2], dtype=values.dtype))
        later = matmul(within[..., 0], np.tri(blocks.shape[1], k=-1, dtype=values.dtype))
        return (within + later[..., None]).reshape(values.shape)


def pair_products(rows: Float[Array, "bins n"]) -> Float[Array, "pairs n"]:
    """rows[i] * rows[j] for (0, 0), (0, 1), ... with i <= j."""
    first, second = np.eye(len(rows), dtype=rows.dtype)[np.array(np.triu_indices(len(rows)))]
    return matmul(first, rows) * matmul(second, rows)
