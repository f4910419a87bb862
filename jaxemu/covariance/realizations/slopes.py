"""How the factors of whitened realizations change with features of the parameters.

d and phi are linear in the features, and the likelihood is Eq. 3.8 of Morrison & Schneider (2013).
Every slope has a Gaussian prior whose variance is a scale for its feature times scales for its
place in the matrix, all set by the evidence. Whitening makes the places nearly independent, so
one small eigendecomposition gives every posterior variance and preconditions every step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemu.covariance.gcd import lower_indices
from jaxemu.covariance.polynomial import cosine_modes
from jaxemu.covariance.realizations.mocks import Mocks

_SWEEPS = 12
_SCALE_PRIOR = 0.5  # pseudo-counts that slow the scales which the data say little about
_DISPERSION_PRIOR = 4.0  # pseudo-counts for Gaussian scatter


class Features(NamedTuple):
    """Features at the design points, with zero mean over the realizations."""

    values: Float[np.ndarray, "n f"]
    groups: Int[np.ndarray, " f"]  # features of a group share a prior scale
    scales: Float[np.ndarray, " groups"]  # where those start


class SlopePosterior(NamedTuple):
    """Column k of the slopes has covariance axes @ diag(variance[:, k]) @ axes.T."""

    mean: Float[np.ndarray, "f k"]
    axes: Float[np.ndarray, "f f"]
    variance: Float[np.ndarray, "f k"]


class Slopes(NamedTuple):
    d: SlopePosterior  # of its cosine modes along the bins
    phi: SlopePosterior
    central: Mocks  # the realizations, carried to where all features vanish
    dispersion: float  # the scatter of their products, over that of Gaussian ones


def fit_slopes(mocks: Mocks, features: Features, log_amplitude: Float[np.ndarray, " f"]) -> Slopes:
    """Alternate steps for phi, for d and for the priors, from these slopes of the amplitude."""
    variances = _Variances(mocks, features, log_amplitude)
    regressions = _Regressions(mocks, features)
    for sweep in range(_SWEEPS):
        if sweep:
            variances.learn(regressions.left())
            regressions.learn()
        regressions.step(variances.weights())
        variances.step(regressions.left())
    rescale = np.sqrt(variances.weights() * regressions.optimism() * variances.optimism())
    central = Mocks(regressions.residuals * rescale[:, None], mocks.counts)
    of_d, of_phi = variances.ridge.posterior(), regressions.ridge.posterior()
    return Slopes(of_d, of_phi, central, regressions.dispersion)


def _octave(index: np.ndarray) -> np.ndarray:
    return np.ceil(np.log2(index + 1)).astype(int)


class _Ridge:
    """Slopes (feature, place) under a separable prior, with the same design at every place."""

    def __init__(
        self,
        features: Features,
        counts: np.ndarray,
        groupings: Sequence[np.ndarray],
        scale: np.ndarray,
    ) -> None:
        self.design = features.values.T * counts @ features.values
        self.groups, self.groupings = features.groups, groupings
        self.feature_scale, self.place_scale = features.scales[features.groups], scale
        self.mean = np.zeros((len(self.design), len(scale)))

    def prepare(self, information: np.ndarray) -> None:
        """Factorise, given the information that one realization holds about each place."""
        root = np.sqrt(self.feature_scale)
        strength, self.vectors = np.linalg.eigh(self.design * np.outer(root, root))
        self.axes = root[:, None] * self.vectors
        signal = np.outer(strength.clip(0), self.place_scale * information)
        self.variance = self.place_scale / (1 + signal)
        self.used = 1 - self.variance / self.place_scale
        self.precision = np.outer(1 / self.feature_scale, 1 / self.place_scale)

    def newton(self, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-posterior's gradient, and the step that the Fisher matrix makes of it."""
        gradient = score - self.mean * self.precision
        return gradient, self.axes @ (self.variance * (self.axes.T @ gradient))

    def learn(self) -> None:
        """A damped step towards MacKay's fixed point for each scale."""
        size = self.mean**2 * self.precision
        factor = _rescaling(self.groups, size.sum(1), self.vectors**2 @ self.used.sum(1))
        self.feature_scale = (self.feature_scale * factor).clip(1e-9, 1e3)
        for groups in self.groupings:
            factor = _rescaling(groups, size.sum(0), self.used.sum(0))
            self.place_scale = (self.place_scale * factor).clip(1e-12, 1e4)

    def posterior(self) -> SlopePosterior:
        return SlopePosterior(self.mean, self.axes, self.variance)


def _rescaling(groups: np.ndarray, size: np.ndarray, used: np.ndarray) -> np.ndarray:
    ratio = (np.bincount(groups, size) + _SCALE_PRIOR) / (np.bincount(groups, used) + _SCALE_PRIOR)
    return np.sqrt(ratio)[groups]


class _Variances:
    """Fisher scoring for d."""

    def __init__(self, mocks: Mocks, features: Features, log_amplitude: np.ndarray) -> None:
        bins = mocks.rows.shape[-1]
        self.features, self.counts, self.modes = features.values, mocks.counts, cosine_modes(bins)
        self.octaves, self.dispersion = _octave(np.arange(bins)), np.ones(bins)
        scale = bins * 0.1 ** (1 + np.minimum(self.octaves, 3))
        self.ridge = _Ridge(features, mocks.counts, [self.octaves], scale)
        self.ridge.mean[:, 0] = log_amplitude * np.sqrt(bins)

    def weights(self) -> Float[np.ndarray, "n p"]:
        return np.exp(-self.features @ self.ridge.mean @ self.modes)

    def step(self, left: Float[np.ndarray, "n p"]) -> None:
        self.ridge.prepare(0.5 / self.dispersion)
        for _ in range(3):
            score = 0.5 * self.features.T @ self._excess(left) / self.dispersion
            _, step = self.ridge.newton(score)
            self.ridge.mean += step / max(1, abs(self.features @ step @ self.modes).max())

    def learn(self, left: Float[np.ndarray, "n p"]) -> None:
        # Heavy tails scatter the sample variances more than Eq. 3.8 allows. Left alone, that
        # scatter would be taken for dependence on the parameters.
        scatter = (self._excess(left) ** 2 / (2 * self.counts[:, None])).sum(0)
        free = (len(left) - 1 - self.ridge.used.sum(0)).clip(0)
        seen, expected = (np.bincount(self.octaves, x) + _DISPERSION_PRIOR for x in (scatter, free))
        self.dispersion = np.maximum(seen / expected, 1)[self.octaves]
        self.ridge.learn()

    def optimism(self) -> Float[np.ndarray, " p"]:
        """The factor by which fitting d has shrunk the normalised residuals' variance."""
        leverage = self.counts @ (self.features @ self.ridge.axes) ** 2 / self.counts.sum()
        return np.exp(0.5 * leverage @ self.ridge.variance @ self.modes**2)

    def _excess(self, left: np.ndarray) -> np.ndarray:
        return (left * self.weights() - self.counts[:, None]) @ self.modes.T


class _Regressions:
    """Preconditioned ascent for phi, with an exact line search in each row."""

    def __init__(self, mocks: Mocks, features: Features) -> None:
        self.features, self.data, self.counts = features.values, mocks.rows, mocks.counts
        self.bins, self.total = mocks.rows.shape[-1], mocks.counts.sum()
        self.row, self.column = lower_indices(self.bins)
        self.places = self.row * self.bins + self.column
        self.phi = np.zeros((len(self.data), self.bins**2))  # reused, since it is large
        lag = _octave(self.row - self.column - 1)
        self.ridge = _Ridge(features, mocks.counts, [lag, _octave(self.column)], 1e-2 * 0.25**lag)
        self.residuals, self.used, self.dispersion = mocks.rows.copy(), np.zeros(self.bins), 1.0

    def step(self, weights: Float[np.ndarray, "n p"]) -> None:
        self.weights = weights
        information = (weights.T @ (self.data**2).sum(1) / self.total)[self.row, self.column]
        self.ridge.prepare(information / self.optimism()[self.row] / self.dispersion)
        self.used = self._by_row(self.ridge.used)
        for _ in range(2):
            gradient, step = self.ridge.newton(self.features.T @ self._scores() / self.dispersion)
            change = self._predict(step)
            curvature = ((change**2).sum(1) * weights).sum(0) / self.dispersion
            curvature += self._by_row(step**2 * self.ridge.precision)
            length = self._by_row(gradient * step) / np.maximum(curvature, 1e-300)
            self.ridge.mean += step * length[self.row]
            self.residuals -= change * length

    def learn(self) -> None:
        expected = self.counts[:, None] * self.weights[:, self.row] / self.weights[:, self.column]
        free = expected.size - self.ridge.used.sum()
        scatter = (self._scores() ** 2 / expected).sum()
        self.dispersion = max(1.0, (scatter + _DISPERSION_PRIOR) / (free + _DISPERSION_PRIOR))
        self.ridge.learn()

    def optimism(self) -> Float[np.ndarray, " p"]:
        """The factor by which fitting phi has shrunk each bin's residual variance."""
        return 1 / np.maximum(1 - self.used / self.total, 0.25)

    def left(self) -> Float[np.ndarray, "n p"]:
        """The sums of squares that d has to explain."""
        return (self.residuals**2).sum(1) * self.optimism()

    def _scores(self) -> Float[np.ndarray, "n m"]:
        products = (self.residuals * self.weights[:, None]).mT @ self.data
        return products.reshape(len(products), -1).take(self.places, axis=1)

    def _predict(self, slopes: np.ndarray) -> Float[np.ndarray, "n r p"]:
        self.phi[:, self.places] = self.features @ slopes
        return self.data @ self.phi.reshape(-1, self.bins, self.bins).mT

    def _by_row(self, values: Float[np.ndarray, "f m"]) -> Float[np.ndarray, " p"]:
        return np.bincount(self.row, values.sum(0), self.bins).astype(float)
