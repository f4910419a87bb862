"""Covariance regression: the default estimator from realizations.

Every realization informs one matrix at the centre of the design, and low-order polynomials for
how d and phi depart from it. The fit passes through three models, each starting from the last: a
constant matrix, linear slopes, and curvature along the directions that the slopes single out.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.linalg import solve_triangular

from jaxemu.covariance import gcd
from jaxemu.covariance.emulator import CovarianceEmulator, FrameError, Surface
from jaxemu.covariance.frame import Frame
from jaxemu.covariance.matrices import invert_root, principal_root
from jaxemu.covariance.mocks import Mocks
from jaxemu.covariance.pooled import Pooled, shrink
from jaxemu.covariance.slopes import Features, Slopes, cosine_modes, fit_slopes
from jaxemu.io.stored import Stored
from jaxemu.precision import matmul
from jaxemu.space import Space

ORDERS = ("constant", "linear", "curved")
_QUADRATIC_DIRECTIONS = 6
_CUBIC_DIRECTIONS = 2


class Polynomial(Stored, kind="covariance-polynomial"):
    """Products of up to three rotated coordinates, less their means over the design."""

    axes: Float[np.ndarray, "d d+1"]  # with `origin`, maps the unit cube to (1, u_1, ..., u_d)
    origin: Float[np.ndarray, " d+1"]
    terms: Int[np.ndarray, "f 3"]
    offset: Float[np.ndarray, " f"]

    def __call__(self, unit: Float[Any, "*batch d"]) -> Float[Any, "*batch f"]:
        u = _product(unit, self.axes) + self.origin
        first, second, third = (u[..., index] for index in self.terms.T)
        return first * second * third - self.offset


class RegressionSurface(Surface, kind="covariance-regression"):
    """Posterior means and variances of the slopes. It also takes NumPy arrays with leading axes."""

    space: Space = eqx.field(static=True)
    polynomial: Polynomial
    slopes: Float[np.ndarray, "f m"]
    axes: Float[np.ndarray, "f 2f"]  # those of d, then those of phi
    widening: Float[np.ndarray, "2f p"]
    d_std: Float[np.ndarray, "f p"]  # of the cosine modes
    phi_std: Float[np.ndarray, "f m-p"]

    def __call__(self, theta: Float[Any, " d"]) -> Float[Any, " m"]:
        """The predictive covariance: d is raised by the posterior variance of d and of phi."""
        xp: Any = np if isinstance(theta, np.ndarray) else jnp
        features, bins = self._features(theta), self.d_std.shape[1]
        components = _product(features, self.slopes)
        widening = _product(_product(features, self.axes) ** 2, self.widening)
        return xp.concatenate([components[..., :bins] + widening, components[..., bins:]], axis=-1)

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        features, bins = self._features(theta), self.d_std.shape[1]
        along_d, along_phi = jnp.split(matmul(features, self.axes) ** 2, 2)
        variances = [matmul(along_d, self.d_std**2), matmul(along_phi, self.phi_std**2)]
        std = jnp.sqrt(jnp.concatenate(variances))
        noise = jax.random.normal(key, (n, len(std))) * std[None]
        noise = noise.at[:, :bins].set(matmul(noise[:, :bins], cosine_modes(bins)))
        return matmul(features, self.slopes)[None] + noise

    def _features(self, theta: Any) -> Any:
        features = self.polynomial(self.space.to_unit(theta))
        return features if isinstance(theta, np.ndarray) else features * self.space.guard(theta)


def _product(left: Any, right: Any) -> Any:
    return left @ right if isinstance(left, np.ndarray) else matmul(left, right)


def regress(space: Space, theta: np.ndarray, mocks: Mocks) -> Iterator[CovarianceEmulator]:
    """The model of each of ORDERS in turn."""
    total, dimensions = mocks.counts.sum(), theta.shape[1]
    pooled = shrink(mocks.pooled(), total)
    yield _constant(space, theta, pooled)

    amplitudes = _log_amplitudes(mocks, pooled.root)
    warped = _choose_logarithms(space, theta, amplitudes, mocks.counts)
    unit, rotation = warped.to_unit(theta), np.eye(dimensions)
    for _ in range(2):
        trend = _linear_trend(unit, amplitudes, mocks.counts)
        level = Mocks(mocks.rows * np.exp(-trend / 2)[:, None, None], mocks.counts)
        pooled = shrink(level.pooled(), total, pooled.scales)
        amplitudes = _log_amplitudes(mocks, pooled.root)

    for curved in (False, True):
        polynomial, features = _features(unit, mocks.counts, rotation, curved)
        start = np.zeros(len(features.groups))
        start[:dimensions] = np.linalg.lstsq(features.values[:, :dimensions], trend)[0]
        root = principal_root(pooled.root)
        slopes = fit_slopes(mocks._replace(rows=mocks.rows @ invert_root(root).T), features, start)
        central = root @ slopes.central.pooled() @ root.T
        pooled = shrink(central, max(total / slopes.dispersion, min(total, 8)), pooled.scales)
        yield _assemble(space, theta, root, pooled, _surface(warped, polynomial, slopes))
        rotation = np.linalg.svd(slopes.d.mean[:dimensions])[0]


def cholesky_factors(model: CovarianceEmulator, theta: np.ndarray) -> Float[np.ndarray, "n p p"]:
    """`model.cholesky` in NumPy, for the many models of a cross-validation or a forecast."""
    return roots_of(model.frame, np.asarray(model.surface(theta)))  # type: ignore[arg-type]


def roots_of(frame: Frame, components: Float[np.ndarray, "n m"]) -> Float[np.ndarray, "n p p"]:
    """The Cholesky factors of the matrices that have these components."""
    d, phi = gcd.unpack(components)
    roots = frame.root @ np.linalg.inv(np.eye(d.shape[1]) - phi) * np.exp(d[:, None] / 2)
    return np.linalg.cholesky(roots @ roots.mT)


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
    unit: np.ndarray, counts: np.ndarray, rotation: np.ndarray, curved: bool
) -> tuple[Polynomial, Features]:
    d = unit.shape[1]
    terms, groups, scales = [(i + 1, 0, 0) for i in range(d)], list(range(d)), np.ones(d)
    if curved:
        pairs = list(combinations_with_replacement(range(1, min(d, _QUADRATIC_DIRECTIONS) + 1), 2))
        triples = list(combinations_with_replacement(range(1, min(d, _CUBIC_DIRECTIONS) + 1), 3))
        terms += [(i, j, 0) for i, j in pairs] + triples
        groups += [d + min(j - 1, 2) for _, j in pairs] + [d + 3] * len(triples)
        scales = np.r_[np.maximum(0.25 ** np.arange(d), 0.02), 0.1, 0.05, 0.01, 0.01]
    axes = np.c_[np.zeros(d), 2 * rotation]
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


def _constant(space: Space, theta: np.ndarray, pooled: Pooled) -> CovarianceEmulator:
    bins, d = len(pooled.root), theta.shape[1]
    # One feature with no slope, through which a point outside the domain still gives NaN.
    polynomial = Polynomial(np.eye(d, d + 1, 1), np.zeros(d + 1), np.ones((1, 3), int), np.zeros(1))
    size = bins * (bins + 1) // 2
    shapes = (1, size), (1, 2), (2, bins), (1, bins), (1, size - bins)
    surface = RegressionSurface(space, polynomial, *map(np.zeros, shapes))
    return _assemble(space, theta, pooled.root, pooled, surface)


def _assemble(
    space: Space, theta: np.ndarray, root: np.ndarray, pooled: Pooled, surface: RegressionSurface
) -> CovarianceEmulator:
    """The model whose frame is the root of the pooled matrix nearest to the slopes' own frame."""
    left, _, right = np.linalg.svd(solve_triangular(pooled.predictive_root, root, lower=True))
    rotation = left @ right
    frame = Frame.of(pooled.predictive_root @ rotation)
    return CovarianceEmulator(space, theta, frame, surface, FrameError(rotation, pooled.error))
