"""Where the lensed galaxies are: on thin planes, or spread over redshift."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu.core.checks import range_guard
from jaxemu.core.stored import Node
from jaxemu.cosmo.parameters import concrete
from jaxemu.numerics.spline import Spline

MAX_SOURCE_REDSHIFT = 20.0
MAX_SOURCE_BINS = 30


def depth(z: Any) -> Any:
    """The coordinate along the line of sight: sqrt(chi / chi_horizon) in a matter-only universe.

    Equal steps in it are shortest nearby, where the Limber integrand changes fastest.
    """
    return np.sqrt(1 - 1 / np.sqrt(1 + z))


def redshift(depth: np.ndarray) -> np.ndarray:
    """The inverse of `depth`."""
    return 1 / (1 - depth**2) ** 2 - 1


class Planes:
    """Sources on thin planes."""

    resolution = np.inf  # planes need no fine cells, since their lensing kernel is smooth

    def __init__(self, z: ArrayLike) -> None:
        self.z = np.atleast_1d(concrete("z_source", z))
        if self.z.ndim != 1 or not 1 <= len(self.z) <= MAX_SOURCE_BINS:
            raise ValueError(f"z_source must hold 1 to {MAX_SOURCE_BINS} redshifts in a vector.")
        range_guard("z_source", self.z, (0.01, MAX_SOURCE_REDSHIFT))
        self.farthest = float(self.z.max())

    def shares(self, edges: Float[np.ndarray, " edges"]) -> Float[np.ndarray, "bins cells"]:
        """Each plane, split between its two nearest cells so that its mean depth is kept."""
        offsets = (depth(edges) - depth(self.z)[:, None]) / np.diff(depth(edges)).mean()
        return np.diff(np.clip(offsets + 0.5, 0, 1))


class Distributions(Node):
    """Sources with an n(z) for each bin: Akima's curve through the samples, zero beyond them."""

    spline: Spline
    cumulative: Float[np.ndarray, "bins n"]  # the spline's coefficients
    nearest: float = eqx.field(static=True)
    farthest: float = eqx.field(static=True)
    resolution: float = eqx.field(static=True)  # the narrowest bin's width, in `depth`

    def __init__(self, z: ArrayLike, nz: ArrayLike) -> None:
        from scipy.interpolate import Akima1DInterpolator

        samples, density = _checked_distributions(z, nz)
        self.nearest, self.farthest = samples[[0, -1]].tolist()
        grid = np.linspace(self.nearest, self.farthest, 1024)
        cumulative = Akima1DInterpolator(samples, density, axis=1).antiderivative()(grid)
        cumulative /= cumulative[:, -1:]
        self.spline = Spline(grid)
        self.cumulative = self.spline.coefficients(cumulative)
        # The standard deviation of the Gaussian that has the same integral of n^2.
        squares = np.sum(np.diff(cumulative) ** 2 / np.diff(depth(grid)), axis=1)
        self.resolution = float(1 / (2 * np.sqrt(np.pi) * squares.max()))

    def shares(self, edges: Float[np.ndarray, " edges"]) -> Float[np.ndarray, "bins cells"]:
        """The share of each bin's sources between each two redshifts."""
        inside = np.clip(edges, self.nearest, self.farthest)
        return np.diff(self.cumulative @ self.spline.matrix(inside).T)

    def shifted_shares(
        self, edges: Float[Any, " edges"], shifts: Float[Array, " bins"]
    ) -> Float[Array, "bins cells"]:
        """The same for n(z - shift), cut at the first edge and normalised again."""
        inside = jnp.clip(edges[None] - shifts[:, None], self.nearest, self.farthest)
        below = self.spline(jnp.asarray(self.cumulative), inside)
        return jnp.diff(below) / (1 - below[:, :1])


def _checked_distributions(z: ArrayLike, nz: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Checked z and n(z), trimmed to three samples on either side of the sources."""
    samples = concrete("z", z)
    density = np.atleast_2d(concrete("nz", nz))
    if samples.ndim != 1 or len(samples) < 3 or density.shape[1:] != samples.shape:
        raise ValueError(
            "z must be a vector of 3 or more redshifts and nz have shape (bins, len(z)); "
            f"got {samples.shape} and {np.shape(nz)}. For a histogram, give its bins' centres."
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
