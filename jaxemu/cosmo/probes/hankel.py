"""From angular power spectra to correlation functions averaged over annuli, on a flat sky.

None of this depends on cosmology, so SciPy turns each transform into a constant matrix.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxemu.core.checks import range_guard
from jaxemu.cosmo.parameters import concrete
from jaxemu.numerics.spline import Spline

ANGLE_LIMITS = (0.01, 1800.0)  # arcmin
MAX_ANGULAR_BINS = 200


class HankelKernels(NamedTuple):
    """xi(bin) = sum(weight * kernel * C(ell)), on a grid that resolves every oscillation."""

    ell: Float[np.ndarray, " fine"]
    weight: Float[np.ndarray, " fine"]  # ell d ell / (2 pi)
    kernel: Float[np.ndarray, "bins fine"]  # J0 in each bin, then J4 in each if asked for


def checked_edges(edges_arcmin: ArrayLike) -> tuple[float, ...]:
    """Bin edges as a hashable tuple, refused unless they are concrete and increase."""
    edges = concrete("edges_arcmin", edges_arcmin)
    if edges.ndim != 1 or not 2 <= len(edges) <= MAX_ANGULAR_BINS + 1:
        raise ValueError(
            f"edges_arcmin must be a vector of 2 to {MAX_ANGULAR_BINS + 1} bin edges; "
            f"got shape {edges.shape}."
        )
    range_guard("edges_arcmin", edges, ANGLE_LIMITS, " arcmin")
    if not (edges[1:] > 1.001 * edges[:-1]).all():
        raise ValueError("edges_arcmin must increase, by 0.1% or more from each edge to the next.")
    return tuple(edges.tolist())


def radians(edges: tuple[float, ...]) -> Float[np.ndarray, " edges"]:
    """Arcminutes to radians."""
    return np.radians(np.array(edges) / 60)


def annulus_kernels(edges: tuple[float, ...], minus: bool, reach: float = 50.0) -> HankelKernels:
    """J0 and J4 averaged over each annulus with weight theta, from ell = 1 up.

    Each edge's oscillations fade out beyond ell theta = `reach`, where they cancel against a
    smooth spectrum. A hard cut would ring instead.
    """
    from scipy.special import j1, jv

    theta = radians(edges)[:, None]
    top = np.log(1.6 * reach / theta[0, 0])
    count = int(top * max(reach, 150.0))
    ell = np.exp((np.arange(count) + 0.5) * top / count)
    x = ell * theta
    fade = np.exp(-((x / reach) ** 6))
    integrals = [fade * x * j1(x)]
    if minus:
        # The integral of x J4 tends to -4 at x = 0; without that constant it would cancel badly.
        series = x**6 / 2304 * (1 - 3 * x**2 / 80 + x**4 / 1600)
        exact = 4 + fade * ((x - 8 / x) * j1(x) - 8 * jv(2, x))
        integrals.append(np.where(x < 0.2, series, exact))
    area = np.diff(theta**2, axis=0) / 2
    kernel = np.concatenate([np.diff(f, axis=0) / (area * ell**2) for f in integrals])
    return HankelKernels(ell, ell**2 * top / count / (2 * np.pi), kernel)


def multipoles(largest: float, per_decade: float) -> Float[np.ndarray, " nodes"]:
    """The multipoles from 1 to `largest` at which to evaluate C(ell), densest at the wiggles."""
    centre = np.log(300.0)
    width = 3.0
    ends = np.arcsinh((np.log([1.0, largest]) - centre) / width)
    t = np.linspace(ends[0], ends[1], int(per_decade * np.log10(largest)))
    return np.exp(centre + width * np.sinh(t))


def interpolation(
    nodes: Float[np.ndarray, " nodes"], ell: Float[np.ndarray, " fine"], slope: float
) -> Float[np.ndarray, "fine nodes"]:
    """The linear map from a spectrum at `nodes` to `ell`, for one that falls like ell^-slope."""
    cardinal = Spline(np.log(nodes)).resample(np.eye(len(nodes)), np.log(ell), axis=0)
    return cardinal * ((30 + nodes) / (30 + ell[:, None])) ** slope
