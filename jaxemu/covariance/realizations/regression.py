"""Covariance regression: the default estimator from realizations.

All the realizations together estimate one matrix at the centre of the design, and low-order
polynomials for how d and phi depart from it. Each fit starts from the one before: first a constant
matrix, then linear slopes, then curvature along the directions with the largest slopes.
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
from jaxemu.covariance.components import Polynomial, RegressionComponents, cosine_modes
from jaxemu.covariance.emulator import CovarianceEmulator, Frame, FrameError
from jaxemu.covariance.matrices import invert_root, principal_root
from jaxemu.covariance.realizations.mocks import Mocks
from jaxemu.covariance.realizations.pooled import Pooled, shrink
from jaxemu.covariance.realizations.slopes import Features, Slopes, fit_slopes

ORDERS = ("constant", "linear", "damped", "curved")
_QUADRATIC_DIRECTIONS = 6  # how many of the leading directions get quadratic terms
_CUBIC_DIRECTIONS = 2  # and cubic ones
_POINTS_AT_ONCE = 256
_LEAST_DOF = 8  # heavy tails lower the effective degrees of freedom, but not below this

# Where the prior variances of the curved fit's slopes start. The evidence moves them from there.
_LINEAR_DECAY = 0.25  # from each direction to the next, starting at 1
_LEAST_LINEAR = 0.02  # where that decay stops
_QUADRATIC_STARTS = (0.1, 0.05, 0.01)  # terms that reach the first, second, or a later direction
_CUBIC_START = 0.01


class Regression(NamedTuple):
    """One fit. It is NumPy, since cross-validation and forecasts make too many to compile."""

    pooled: Pooled
    lower: Float[np.ndarray, "p p"]  # the Cholesky factor of the matrix at the centre
    rotation: Float[np.ndarray, "p p"]  # from that factor to the frame of the components
    components: RegressionComponents

    @property
    def root(self) -> Float[np.ndarray, "p p"]:
        """The square root of the central matrix that whitens the bins."""
        return self.lower @ self.rotation

    def roots(self, theta: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n p p"]:
        """Square roots of the predicted matrices."""
        return gcd.roots_in_frame(self.root, self.components(theta))

    def fit_to(self, theta: Float[np.ndarray, "n d"], mocks: Mocks) -> Float[np.ndarray, "n 2"]:
        """`Mocks.fit_to` for the predicted matrices, a few points at a time to save memory."""
        parts = np.array_split(np.arange(len(theta)), 1 + len(theta) // _POINTS_AT_ONCE)
        return np.vstack([mocks.select(part).fit_to(self.roots(theta[part])) for part in parts])

    def model(self, space: Space, theta: Float[np.ndarray, "n d"]) -> CovarianceEmulator:
        error = FrameError(self.rotation, self.pooled.error())
        return CovarianceEmulator(space, theta, Frame.of(self.root), self.components, error)


def regress(
    space: Space, theta: np.ndarray, mocks: Mocks, factors: int = 0
) -> Iterator[Regression]:
    """The fit of each of ORDERS in turn. `factors` is as in `Pooled`."""
    total = mocks.counts.sum()
    dimensions = theta.shape[1]
    pooled = shrink(mocks.pooled(), total)._replace(factors=factors)
    constant = _constant(space, pooled)
    yield constant

    # The amplitude can span decades, so it is divided out before the bins are whitened.
    amplitudes = _log_amplitudes(mocks, pooled.root())
    warped = _choose_logarithms(space, theta, amplitudes, mocks.counts)
    unit = warped.to_unit(theta)
    directions = np.eye(dimensions)
    trend = _linear_trend(unit, amplitudes, mocks.counts)
    detrended = Mocks(mocks.rows * np.exp(-trend / 2)[:, None, None], mocks.counts)
    pooled = pooled.refit(detrended.pooled(), total)

    for curved in (False, True):
        polynomial, features = _features(unit, mocks.counts, directions, curved)
        start = np.zeros(len(features.groups))
        start[:dimensions] = np.linalg.lstsq(features.values[:, :dimensions], trend)[0]
        root = principal_root(pooled.root())
        slopes = fit_slopes(mocks._replace(rows=mocks.rows @ invert_root(root).T), features, start)
        central = root @ slopes.central.pooled() @ root.T
        pooled = pooled.refit(central, max(total / slopes.dispersion, min(total, _LEAST_DOF)))
        fit = _aligned(
            pooled, pooled.predictive_root(), root, _components(warped, polynomial, slopes)
        )
        if curved:
            yield _damped(constant, fit)
        yield fit
        directions = _directions(slopes, dimensions)


def _directions(slopes: Slopes, dimensions: int) -> Float[np.ndarray, "d d"]:
    """Orthogonal directions in the unit cube, sorted by how fast the KL divergence grows."""
    # To second order, KL = (change in d)^2 / 4 + (change in phi)^2 / 2.
    linear = np.c_[slopes.d.mean / 2**0.5, slopes.phi.mean][:dimensions]
    return np.linalg.eigh(linear @ linear.T)[1][:, ::-1]


def _log_amplitudes(mocks: Mocks, root: np.ndarray) -> Float[np.ndarray, " n"]:
    """The logarithm of the mean whitened variance at each design point."""
    white = mocks.rows @ invert_root(root).T
    return np.log((white**2).sum((1, 2)) / (mocks.counts * len(root)))


def _linear_trend(unit: np.ndarray, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The weighted least-squares plane through `values`, with zero weighted mean."""
    centred = unit - np.average(unit, 0, counts)
    weights = np.sqrt(counts)
    return centred @ np.linalg.lstsq(centred * weights[:, None], values * weights)[0]


def _choose_logarithms(
    space: Space, theta: np.ndarray, amplitudes: np.ndarray, counts: np.ndarray
) -> Space:
    """Give a parameter a log transform if that makes the log amplitude more linear in it."""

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
    """The polynomial in these `directions`, and its terms at the design points `unit`."""
    d = unit.shape[1]
    terms = [(i + 1, 0, 0) for i in range(d)]
    groups = list(range(d))
    scales = np.ones(d)
    if curved:
        pairs = list(combinations_with_replacement(range(1, min(d, _QUADRATIC_DIRECTIONS) + 1), 2))
        triples = list(combinations_with_replacement(range(1, min(d, _CUBIC_DIRECTIONS) + 1), 3))
        terms += [(i, j, 0) for i, j in pairs] + triples
        linear = np.maximum(_LINEAR_DECAY ** np.arange(d), _LEAST_LINEAR)
        scales = np.r_[linear, _QUADRATIC_STARTS, _CUBIC_START]
        cubic = len(scales) - 1
        groups += [min(d + j - 1, cubic - 1) for _, j in pairs] + [cubic] * len(triples)
    axes = np.c_[np.zeros(d), 2 * directions]  # a range then spans about -1 to 1
    origin = np.eye(d + 1)[0] - np.average(unit, 0, counts) @ axes
    raw = Polynomial(axes, origin, np.array(terms), np.zeros(len(terms)))(unit)
    polynomial = Polynomial(axes, origin, np.array(terms), np.average(raw, 0, counts))
    return polynomial, Features(polynomial(unit), np.array(groups), scales)


def _components(space: Space, polynomial: Polynomial, slopes: Slopes) -> RegressionComponents:
    """The posterior of the slopes, in the form that is stored."""
    d, phi, *_ = slopes
    bins = d.mean.shape[1]
    modes = cosine_modes(bins)
    rows, _ = gcd.lower_indices(bins)
    by_row = [np.bincount(rows, variance, bins) for variance in phi.variance]
    return RegressionComponents(
        space,
        polynomial,
        slopes=np.c_[d.mean @ modes, phi.mean],
        axes=np.c_[d.axes, phi.axes],
        # The mean of exp(d) is exp(mean + variance / 2), and errors in a row of phi add to it.
        widening=np.r_[0.5 * d.variance @ modes**2, by_row],
        d_std=np.sqrt(d.variance),
        phi_std=np.sqrt(phi.variance),
    )


def _constant(space: Space, pooled: Pooled) -> Regression:
    """The fit that does not depend on the parameters."""
    bins = len(pooled.phi)
    d = len(space.names)
    # It keeps one feature with a slope of zero, so that a point outside the domain gives NaN.
    polynomial = Polynomial(np.eye(d, d + 1, 1), np.zeros(d + 1), np.ones((1, 3), int), np.zeros(1))
    size = bins * (bins + 1) // 2
    shapes = (1, size), (1, 2), (2, bins), (1, bins), (1, size - bins)
    components = RegressionComponents(space, polynomial, *map(np.zeros, shapes))
    return Regression(pooled, pooled.predictive_root(), np.eye(bins), components)


def _damped(constant: Regression, fit: Regression) -> Regression:
    """Halfway from the constant fit to `fit`.

    Where the dependence is weak, skewed or heavy tails can pass for slopes, and this does better.
    """
    lower = np.linalg.cholesky((constant.lower @ constant.lower.T + fit.lower @ fit.lower.T) / 2)
    halved = {"slopes": fit.components.slopes / 2, "widening": fit.components.widening / 2}
    return _aligned(fit.pooled, lower, fit.root, dataclasses.replace(fit.components, **halved))


def _aligned(
    pooled: Pooled, lower: np.ndarray, root: np.ndarray, components: RegressionComponents
) -> Regression:
    """The fit whose frame is `lower`, rotated to be nearest to the components' own `root`."""
    # This is the orthogonal Procrustes problem.
    left, _, right = np.linalg.svd(solve_triangular(lower, root, lower=True))
    return Regression(pooled, lower, left @ right, components)
