"""How d and phi of whitened realizations change with features of the parameters.

Both are linear in the features, and the likelihood is Eq. 3.8 of Morrison & Schneider (2013).
Every slope has a Gaussian prior. Its variance is a scale for the feature times scales for the
element of d or phi, and all the scales maximise the Bayesian evidence. Whitening makes the
elements nearly independent. One small eigendecomposition then gives every posterior variance,
and preconditions every step.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemu.covariance.components import cosine_modes
from jaxemu.covariance.gcd import lower_indices
from jaxemu.covariance.realizations.mocks import Mocks

_SWEEPS = 12  # rounds of steps in phi, d and the priors
_D_STEPS = 3  # in each sweep
_PHI_STEPS = 2
_CHUNK = 1024  # single mocks at a time
_SCALE_PRIOR = 0.5  # pseudo-counts that slow the scales which the data say little about
_DISPERSION_PRIOR = 4.0  # pseudo-counts that hold the overdispersion near its Gaussian value of 1
_LEAST_SPARE = 0.25  # of the degrees of freedom, which caps the variance inflation at 4

# Where the prior variances start; the evidence moves them from there. These favour smooth change.
_D_START = 0.1 ** np.arange(1, 5)  # by octave of d's cosine modes; the last serves all higher ones
_PHI_START = 1e-2  # at the first lag
_PHI_DECAY = 0.25  # with each octave of the lag
# The limits within which they stay, so that no scale reaches zero or overflows.
_FEATURE_SCALES = (1e-9, 1e3)
_ELEMENT_SCALES = (1e-12, 1e4)


class Features(NamedTuple):
    """Features at the design points, with zero mean over the realizations."""

    values: Float[np.ndarray, "n f"]
    groups: Int[np.ndarray, " f"]  # features of a group share a prior scale
    scales: Float[np.ndarray, " groups"]  # the starting value of each


class Slopes(NamedTuple):
    """The result of `fit_slopes`."""

    d: "Ridge"  # of its cosine modes along the bins
    phi: "Ridge"
    central: Mocks  # the realizations, transformed to the point where every feature is zero
    dispersion: float  # the variance of their products, over that of Gaussian realizations


def fit_slopes(mocks: Mocks, features: Features, log_amplitude: Float[np.ndarray, " f"]) -> Slopes:
    """Maximise the posterior by alternating steps in phi, in d and in the priors.

    `log_amplitude` holds the starting slopes of the logarithm of the overall variance.
    """
    d = _FitOfD(mocks, features, log_amplitude)
    phi = _FitOfPhi(mocks, features)
    for sweep in range(_SWEEPS):
        if sweep:
            d.update_prior(phi.squares())
            phi.update_prior()
        phi.step(d.weights())
        d.step(phi.squares())
    rescale = np.sqrt(d.weights() * phi.variance_inflation() * d.variance_inflation())
    central = Mocks(phi.residuals() * rescale[:, None], mocks.counts)
    return Slopes(d.ridge, phi.ridge, central, phi.dispersion)


def _octave(index: np.ndarray) -> np.ndarray:
    """0 for index 0, 1 for index 1, 2 for indices 2 to 3, 3 for 4 to 7, and so on."""
    return np.ceil(np.log2(index + 1)).astype(int)


class Ridge:
    """Ridge regression for slopes (feature, element), with the same design for every element.

    The prior variance is a feature's scale times an element's, which starts at `scale`. Each of the
    `groupings` labels the elements whose scales are updated together.

    Column k of the slopes has the posterior mean `mean[:, k]`, and the posterior covariance
    axes @ diag(variance[:, k]) @ axes.T.
    """

    def __init__(
        self,
        features: Features,
        counts: np.ndarray,
        groupings: Sequence[np.ndarray],
        scale: np.ndarray,
    ) -> None:
        self.design = features.values.T * counts @ features.values
        self.groups = features.groups
        self.groupings = groupings
        self.feature_scale = features.scales[features.groups]
        self.element_scale = scale
        self.mean = np.zeros((len(self.design), len(scale)))

    def prepare(self, information: np.ndarray) -> None:
        """Factorise, given the information that one realization holds about each element."""
        root = np.sqrt(self.feature_scale)
        eigenvalues, self.vectors = np.linalg.eigh(self.design * np.outer(root, root))
        self.axes = root[:, None] * self.vectors
        signal = np.outer(eigenvalues.clip(0), self.element_scale * information)
        self.variance = self.element_scale / (1 + signal)
        self.used = 1 - self.variance / self.element_scale  # degrees of freedom
        self.precision = np.outer(1 / self.feature_scale, 1 / self.element_scale)

    def newton(self, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-posterior's gradient, and the step that the Fisher matrix makes of it."""
        gradient = score - self.mean * self.precision
        return gradient, self.axes @ (self.variance * (self.axes.T @ gradient))

    def update_prior(self) -> None:
        """A damped step towards the largest evidence, by MacKay's fixed point for each scale."""
        size = self.mean**2 * self.precision
        factor = _rescaling(self.groups, size.sum(1), self.vectors**2 @ self.used.sum(1))
        self.feature_scale = (self.feature_scale * factor).clip(*_FEATURE_SCALES)
        for groups in self.groupings:
            factor = _rescaling(groups, size.sum(0), self.used.sum(0))
            self.element_scale = (self.element_scale * factor).clip(*_ELEMENT_SCALES)


def _rescaling(groups: np.ndarray, size: np.ndarray, used: np.ndarray) -> np.ndarray:
    ratio = (np.bincount(groups, size) + _SCALE_PRIOR) / (np.bincount(groups, used) + _SCALE_PRIOR)
    return np.sqrt(ratio)[groups]


class _FitOfD:
    """Fisher scoring for the slopes of d, in cosine modes along the bins."""

    def __init__(self, mocks: Mocks, features: Features, log_amplitude: np.ndarray) -> None:
        bins = mocks.rows.shape[-1]
        self.features = features.values
        self.counts = mocks.counts
        self.modes = cosine_modes(bins)
        self.octaves = _octave(np.arange(bins))
        self.dispersion = np.ones(bins)
        scale = bins * _D_START.take(self.octaves, mode="clip")
        self.ridge = Ridge(features, mocks.counts, [self.octaves], scale)
        self.ridge.mean[:, 0] = log_amplitude * np.sqrt(bins)

    def weights(self) -> Float[np.ndarray, "n p"]:
        """exp(-d) at each design point."""
        return np.exp(-self.features @ self.ridge.mean @ self.modes)

    def step(self, squares: Float[np.ndarray, "n p"]) -> None:
        """Fit d to the residual sums of `squares`. No step changes any d by more than 1."""
        self.ridge.prepare(0.5 / self.dispersion)
        for _ in range(_D_STEPS):
            score = 0.5 * self.features.T @ self._excess(squares) / self.dispersion
            _, step = self.ridge.newton(score)
            self.ridge.mean += step / max(1, abs(self.features @ step @ self.modes).max())

    def update_prior(self, squares: Float[np.ndarray, "n p"]) -> None:
        # Heavy tails scatter the sample variances more than Eq. 3.8 allows. Uncorrected, that
        # scatter would be taken for dependence on the parameters.
        scatter = (self._excess(squares) ** 2 / (2 * self.counts[:, None])).sum(0)
        free = (len(squares) - 1 - self.ridge.used.sum(0)).clip(0)
        seen, expected = (np.bincount(self.octaves, x) + _DISPERSION_PRIOR for x in (scatter, free))
        self.dispersion = np.maximum(seen / expected, 1)[self.octaves]
        self.ridge.update_prior()

    def variance_inflation(self) -> Float[np.ndarray, " p"]:
        """The factor by which fitting d has shrunk the normalised residuals' variance."""
        leverage = self.counts @ (self.features @ self.ridge.axes) ** 2 / self.counts.sum()
        return np.exp(0.5 * leverage @ self.ridge.variance @ self.modes**2)

    def _excess(self, squares: np.ndarray) -> np.ndarray:
        """Twice the derivative of the log-likelihood by each cosine mode of d, at each point."""
        return (squares * self.weights() - self.counts[:, None]) @ self.modes.T


class _FitOfPhi:
    """Preconditioned gradient ascent for the slopes of phi, with a line search in each row."""

    def __init__(self, mocks: Mocks, features: Features) -> None:
        self.counts = mocks.counts
        self.shape = mocks.rows.shape
        self.bins = mocks.rows.shape[-1]
        self.row, self.column = lower_indices(self.bins)
        single = ~mocks.rows[:, 1:].any((1, 2))
        self.blocks = [
            kind(mocks, features.values, np.flatnonzero(points))
            for kind, points in ((_SingleMocks, single), (_Block, ~single))
            if points.any()
        ]
        self.data_squares = (mocks.rows**2).sum(1)
        lag = _octave(self.row - self.column - 1)
        scale = _PHI_START * _PHI_DECAY**lag
        self.ridge = Ridge(features, self.counts, [lag, _octave(self.column)], scale)
        self.used = np.zeros(self.bins)  # degrees of freedom, in each row
        self.dispersion = 1.0

    def step(self, weights: Float[np.ndarray, "n p"]) -> None:
        """Fit phi, given the `weights` exp(-d)."""
        for block in self.blocks:
            block.weights = weights[block.points]
        information = weights.T @ self.data_squares / self.counts.sum()
        information /= self.variance_inflation()[:, None]
        self.ridge.prepare(information[self.row, self.column] / self.dispersion)
        self.used = self._by_row(self.ridge.used)
        for _ in range(_PHI_STEPS):
            score = np.sum([block.score() for block in self.blocks], axis=0)
            gradient, step = self.ridge.newton(score / self.dispersion)
            changes = [(block, block.predict(step)) for block in self.blocks]
            curvature = self._by_row(step**2 * self.ridge.precision)
            for block, change in changes:
                curvature += ((change**2).sum(1) * block.weights).sum(0) / self.dispersion
            length = self._by_row(gradient * step) / np.maximum(curvature, 1e-300)
            self.ridge.mean += step * length[self.row]
            for block, change in changes:
                block.residuals -= change * length

    def update_prior(self) -> None:
        free = len(self.counts) * len(self.row) - self.ridge.used.sum()
        scatter = sum(block.scatter() for block in self.blocks)
        self.dispersion = max(1.0, (scatter + _DISPERSION_PRIOR) / (free + _DISPERSION_PRIOR))
        self.ridge.update_prior()

    def variance_inflation(self) -> Float[np.ndarray, " p"]:
        """The factor by which fitting phi has shrunk each bin's residual variance."""
        return 1 / np.maximum(1 - self.used / self.counts.sum(), _LEAST_SPARE)

    def residuals(self) -> Float[np.ndarray, "n r p"]:
        """What phi leaves of each realization."""
        rows = np.zeros(self.shape)
        for block in self.blocks:
            rows[block.points, : block.data.shape[1]] = block.residuals
        return rows

    def squares(self) -> Float[np.ndarray, "n p"]:
        """The sums of squares that d has to explain."""
        squares = np.empty_like(self.data_squares)
        for block in self.blocks:
            squares[block.points] = (block.residuals**2).sum(1)
        return squares * self.variance_inflation()

    def _by_row(self, values: Float[np.ndarray, "f m"]) -> Float[np.ndarray, " p"]:
        return np.bincount(self.row, values.sum(0), self.bins).astype(float)


class _Block:
    """The sums over realizations that `_FitOfPhi` needs, for some of the design points."""

    weights: Float[np.ndarray, "n p"]

    def __init__(self, mocks: Mocks, features: np.ndarray, points: Int[np.ndarray, " n"]) -> None:
        self.points = points
        self.features = features[points]
        self.counts = mocks.counts[points]
        depth = 1 + np.flatnonzero(mocks.rows[points].any((0, 2))).max(initial=0)
        self.data = mocks.rows[points, :depth]
        self.residuals = self.data.copy()
        self.bins = self.data.shape[-1]
        self.row, self.column = lower_indices(self.bins)
        self.flat_index = self.row * self.bins + self.column

    def score(self) -> Float[np.ndarray, "f m"]:
        """The derivative of the log-likelihood by the slopes."""
        return self.features.T @ self._by_point()

    def scatter(self) -> float:
        """The sum of the squared derivatives by each point's phi, over their Gaussian variances."""
        expected = self.counts[:, None] * self.weights[:, self.row] / self.weights[:, self.column]
        return float((self._by_point() ** 2 / expected).sum())

    def predict(self, slopes: Float[np.ndarray, "f m"]) -> Float[np.ndarray, "n r p"]:
        """What these slopes of phi predict for each bin, from the bins before it."""
        self._phi[:, self.flat_index] = self.features @ slopes
        return self.data @ self._phi.reshape(-1, self.bins, self.bins).mT

    @cached_property
    def _phi(self) -> Float[np.ndarray, "n p*p"]:
        """Room for phi at each point, which is reused because it is large."""
        return np.zeros((len(self.data), self.bins**2))

    def _by_point(self) -> Float[np.ndarray, "n m"]:
        """The derivative of the log-likelihood by each element of phi, at each point."""
        products = (self.residuals * self.weights[:, None]).mT @ self.data
        return products.reshape(len(products), -1).take(self.flat_index, axis=1)


class _SingleMocks(_Block):
    """The same sums for points with one mock each, without a p x p matrix for each point."""

    def score(self) -> Float[np.ndarray, "f m"]:
        weighted = self.residuals[:, 0] * self.weights
        total = np.zeros((self.bins, self.bins, self.features.shape[1]))
        for part, features, data in self._chunks:
            own = weighted[part].T.copy()
            for j in range(1, self.bins):
                total[j, :j] += data[:j] @ (features * own[j]).T
        return total[self.row, self.column].T

    def scatter(self) -> float:
        earlier = (self.data[:, 0] ** 2 * self.weights).cumsum(1)[:, :-1]
        own = self.residuals[:, 0, 1:] ** 2 * self.weights[:, 1:]
        return float((own * earlier / self.counts[:, None]).sum())

    def predict(self, slopes: Float[np.ndarray, "f m"]) -> Float[np.ndarray, "n 1 p"]:
        by_row = np.zeros((self.bins, len(slopes), self.bins))
        by_row[self.row, :, self.column] = slopes.T
        predicted = np.zeros((self.bins, len(self.data)))
        for part, features, data in self._chunks:
            for j in range(1, self.bins):
                predicted[j, part] = np.einsum("fn,fn->n", by_row[j, :, :j] @ data[:j], features)
        return predicted.T[:, None]

    @cached_property
    def _chunks(self) -> list[tuple[slice, Float[np.ndarray, "f c"], Float[np.ndarray, "p c"]]]:
        """The points in runs that fit in the cache, each with its features and its data."""
        parts = [slice(start, start + _CHUNK) for start in range(0, len(self.data), _CHUNK)]
        return [(own, self.features[own].T.copy(), self.data[own, 0].T.copy()) for own in parts]
