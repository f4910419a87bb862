"""Covariance regression: the default estimator from realizations.

Every realization informs one matrix at the centre of the design, and low-order polynomials for
how d and phi depart from it. The fit passes through a constant matrix, linear slopes, and
curvature along the directions that the slopes single out, each starting from the last.
"""

import dataclasses
from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import solve_triangular

from jaxemu.core.space import Space
from jaxemu.covariance import gcd
from jaxemu.covariance.emulator import CovarianceEmulator, FrameError
from jaxemu.covariance.frame import Frame
from jaxemu.covariance.matrices import invert_root, principal_root
from jaxemu.covariance.polynomial import Polynomial, RegressionSurface, cosine_modes
from jaxemu.covariance.realizations.mocks import Mocks
from jaxemu.covariance.realizations.pooled import Pooled, shrink
from jaxemu.covariance.realizations.slopes import Features, Slopes, fit_slopes

ORDERS = ("constant", "linear", "damped", "curved")
_QUADRATIC_DIRECTIONS = 6
_CUBIC_DIRECTIONS = 2


class Regression(NamedTuple):
    """One fit, in NumPy: a cross-validation or a forecast makes too many to compile."""

    pooled: Pooled
    lower: Float[np.ndarray, "p p"]  # the Cholesky factor of the matrix at the centre
    rotation: Float[np.ndarray, "p p"]  # from that to the frame of the surface
    surface: RegressionSurface

    @property
    def root(self) -> Float[np.ndarray, "p p"]:
        return self.lower @ self.rotation

    def roots(self, theta: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n p p"]:
        """Square roots of the predicted matrices."""
        return gcd.roots_in_frame(self.root, self.surface(theta))

    def model(self, space: Space, theta: Float[np.ndarray, "n d"]) -> CovarianceEmulator:
        error = FrameError(self.rotation, self.pooled.error())
        return CovarianceEmulator(space, theta, Frame.of(self.root), self.surface, error)


def regress(space: Space, theta: np.ndarray, mocks: Mocks) -> Iterator[Regression]:
    """The fit of each of ORDERS in turn."""
    total, dimensions = mocks.counts.sum(), theta.shape[1]
    pooled = shrink(mocks.pooled(), total)
    constant = _constant(space, pooled)
    yield constant

    # The amplitude can span decades, so it is divided out before the bins are whitened.
    amplitudes = _log_amplitudes(mocks, pooled.root())
    warped = _choose_logarithms(space, theta, amplitudes, mocks.counts)
    unit, directions = warped.to_unit(theta), np.eye(dimensions)
    trend = _linear_trend(unit, amplitudes, mocks.counts)
    level = Mocks(mocks.rows * np.exp(-trend / 2)[:, None, None], mocks.counts)
    pooled = pooled.refit(level.pooled(), total)

    for curved in (False, True):
        polynomial, features = _features(unit, mocks.counts, directions, curved)
        start = np.zeros(len(features.groups))
        start[:dimensions] = np.linalg.lstsq(features.values[:, :dimensions], trend)[0]
        root = principal_root(pooled.root())
        slopes = fit_slopes(mocks._replace(rows=mocks.rows @ invert_root(root).T), features, start)
        central = root @ slopes.central.pooled() @ root.T
        pooled = pooled.refit(central, max(total / slopes.dispersion, min(total, 8)))
        fit = _aligned(pooled, pooled.predictive_root(), root, _surface(warped, polynomial, slopes))
        if curved:
            yield _halfway(constant, fit)
        yield fit
        directions = _directions(slopes, dimensions)


def _directions(slopes: Slopes, dimensions: int) -> Float[np.ndarray, "d d"]:
    """Axes of the parameters, first those along which the matrix changes most, by its KL."""
    linear = np.c_[slopes.d.mean / 2**0.5, slopes.phi.mean][:dimensions]
    return np.linalg.eigh(linear @ linear.T)[1][:, ::-1]


def _log_amplitudes(mocks: Mocks, root: np.ndarray) -> Float[np.ndarray, " n"]:
    white = mocks.rows @ invert_root(root).T
    return np.log((white**2).sum((1, 2)) / (mocks.counts * len(root)))


def _linear_trend(unit: np.ndarray, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The weighted least-squares plane through `values`, with zero weighted mean."""
    centred, weights = unit - np.average(unit, 0, counts), np.sqrt(counts)
    return centred @ np.linalg.lstsq(centred * weights[:, None], values * weights)[0]


def _choose_logarithms(
    space: Space, theta: np.ndarray, amplitudes: np.ndarray, counts: np.ndarray
) -> Space:
    """Take the logarithm of each parameter for which that straightens the amplitude."""

    def misfit(candidate: Space) -> float:
        trend = _linear_trend(candidate.to_unit(theta), amplitudes, counts)
        return float(np.cov(amplitudes - trend, aweights=counts, ddof=0))

    for name, limits in space.limits.items():
        if limits.transform is None and limits.excludes_zero:
            space = min(space, space.with_transforms({name: "log"}), key=misfit)
    return space


def _features(
    unit: np.ndarray, counts: np.ndarray, directions: np.ndarray, curved: bool
) -> tuple[Polynomial, Features]:
    d = unit.shape[1]
    terms, groups, scales = [(i + 1, 0, 0) for i in range(d)], list(range(d)), np.ones(d)
    if curved:
        pairs = list(combinations_with_replacement(range(1, min(d, _QUADRATIC_DIRECTIONS) + 1), 2))
        triples = list(combinations_with_replacement(range(1, min(d, _CUBIC_DIRECTIONS) + 1), 3))
        terms += [(i, j, 0) for i, j in pairs] + triples
        groups += [d + min(j - 1, 2) for _, j in pairs] + [d + 3] * len(triples)
        scales = np.r_[np.maximum(0.25 ** np.arange(d), 0.02), 0.1, 0.05, 0.01, 0.01]
    axes = np.c_[np.zeros(d), 2 * directions]
    origin = np.eye(d + 1)[0] - np.average(unit, 0, counts) @ axes
    raw = Polynomial(axes, origin, np.array(terms), np.zeros(len(terms)))(unit)
    offset = np.average(raw, 0, counts)
    polynomial = Polynomial(axes, origin, np.array(terms), offset)
    return polynomial, Features(raw - offset, np.array(groups), scales)


def _surface(space: Space, polynomial: Polynomial, slopes: Slopes) -> RegressionSurface:
    d, phi = slopes.d, slopes.phi
    bins = d.mean.shape[1]
    modes, (rows, _) = cosine_modes(bins), gcd.lower_indices(bins)
    by_row = [np.bincount(rows, variance, bins) for variance in phi.variance]
    return RegressionSurface(
        space,
        polynomial,
        slopes=np.c_[d.mean @ modes, phi.mean],
        axes=np.c_[d.axes, phi.axes],
        widening=np.r_[0.5 * d.variance @ modes**2, by_row],
        d_std=np.sqrt(d.variance),
        phi_std=np.sqrt(phi.variance),
    )


def _constant(space: Space, pooled: Pooled) -> Regression:
    bins, d = len(pooled.phi), len(space.names)
    # One feature with no slope, through which a point outside the domain still gives NaN.
    polynomial = Polynomial(np.eye(d, d + 1, 1), np.zeros(d + 1), np.ones((1, 3), int), np.zeros(1))
    size = bins * (bins + 1) // 2
    shapes = (1, size), (1, 2), (2, bins), (1, bins), (1, size - bins)
    surface = RegressionSurface(space, polynomial, *map(np.zeros, shapes))
    return Regression(pooled, pooled.predictive_root(), np.eye(bins), surface)


def _halfway(constant: Regression, fit: Regression) -> Regression:
    """A hedge for weak dependence, where skewed or heavy tails can pass for slopes."""
    lower = np.linalg.cholesky((constant.lower @ constant.lower.T + fit.lower @ fit.lower.T) / 2)
    halved = {"slopes": fit.surface.slopes / 2, "widening": fit.surface.widening / 2}
    return _aligned(fit.pooled, lower, fit.root, dataclasses.replace(fit.surface, **halved))


def _aligned(
    pooled: Pooled, lower: np.ndarray, root: np.ndarray, surface: RegressionSurface
) -> Regression:
    """The fit whose frame is `lower`, turned as near as it goes to the surface's own `root`."""
    left, _, right = np.linalg.svd(solve_triangular(lower, root, lower=True))
    return Regression(pooled, lower, left @ right, surface)
