"""One covariance matrix from few realizations, by shrinking its factor phi.

Each bin is regressed on those before it. A coefficient's prior is Gaussian, with a variance that
is a scale for its lag times a scale for its row, and the evidence sets all the scales. Data whose
neighbouring bins tell most about each other (or every ninth bin, with nine angles in each
tomographic pair) then need a fraction of the p (p + 1) / 2 parameters, and other data lose nothing.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import blas, lapack, solve_triangular

from jaxemu.covariance.realizations.mocks import SMALLEST_VARIANCE

_ROW_PRIOR = 2.0  # pseudo-counts that hold each row's scale near 1
_NEIGHBOURS = (0.1, 1.0, 0.1)  # how lags share their evidence
_STEPS = 4  # from the better of the two starts


class Scales(NamedTuple):
    """The hyperparameters."""

    lag: Float[np.ndarray, " p"]
    row: Float[np.ndarray, " p"]
    left: Float[np.ndarray, " p"]  # the fraction of each bin's variance that regression leaves


class Pooled(NamedTuple):
    """The regressions under one prior, in units of each bin's standard deviation."""

    moments: Float[np.ndarray, "p p"]
    freedom: float
    scales: Scales
    phi: Float[np.ndarray, "p p"]
    used: Float[np.ndarray, "p p"]  # the degrees of freedom that each coefficient takes
    left: Float[np.ndarray, " p"]
    log_evidence: float

    def root(self) -> Float[np.ndarray, "p p"]:
        """The Cholesky factor of the best estimate."""
        return np.sqrt(np.diag(self.moments))[:, None] * self._unit_root()

    def predictive_root(self) -> Float[np.ndarray, "p p"]:
        """`root`, widened: with no shrinkage, to the variance of each row's Student-t."""
        return self.root() * np.sqrt(self.freedom / (_spare(self.freedom, self.used.sum(1)) - 2))

    def error(self) -> Float[np.ndarray, "p p"]:
        """The truth's Cholesky factor is root @ (I + error * standard normal)."""
        correlation, root = _correlation(self.moments), self._unit_root()
        error = np.diag(np.sqrt(0.5 / _spare(self.freedom, self.used.sum(1))))
        for j in range(1, len(root)):
            signal, inverse = _posterior(correlation, self.freedom, self.scales, j)
            spread = blas.dtrmm(1.0, inverse, signal[:, None] * root[:j, :j], lower=1)
            noise = self.scales.left[j] / self.left[j] / self.freedom
            error[j, :j] = np.linalg.norm(spread, axis=0) * np.sqrt(noise)
        return error

    def refit(self, moments: Float[np.ndarray, "p p"], freedom: float) -> "Pooled":
        """The estimate from a similar sample covariance, starting at these scales."""
        return _improve(_regress(moments, freedom, _update(self)), steps=1)

    def _unit_root(self) -> Float[np.ndarray, "p p"]:
        lower = np.eye(len(self.phi)) - self.phi
        return solve_triangular(lower, np.diag(np.sqrt(self.left)), lower=True)


def shrink(moments: Float[np.ndarray, "p p"], freedom: float) -> Pooled:
    """The covariance behind a sample covariance with so many degrees of freedom, however few."""
    ones, lags = np.ones(len(moments)), 1.0 + np.arange(len(moments))
    # Nearly collinear bins have large coefficients at every lag, which a narrow start never finds.
    starts = Scales(lags**-2, ones, ones), Scales(1e8 * ones, ones, ones)
    fits = (_improve(_regress(moments, freedom, start), steps=1) for start in starts)
    return _improve(max(fits, key=lambda fit: fit.log_evidence), _STEPS)


def _improve(fit: Pooled, steps: int) -> Pooled:
    for _ in range(steps):
        fit = _regress(fit.moments, fit.freedom, _update(fit))
    return fit


def _correlation(moments: np.ndarray) -> np.ndarray:
    sigma = np.sqrt(np.diag(moments))
    return moments / np.outer(sigma, sigma)


def _spare(freedom: float, used: np.ndarray) -> np.ndarray:
    return np.maximum(freedom - used, 3.0)


def _posterior(
    correlation: np.ndarray, freedom: float, scales: Scales, j: int
) -> tuple[Float[np.ndarray, " j"], Float[np.ndarray, "j j"]]:
    """Row j's prior widths over its noise, and a root of its covariance in units of the prior."""
    variance = scales.lag[j - 1 :: -1] * scales.row[j] * freedom / scales.left[j]
    signal = np.minimum(np.sqrt(variance), 1e6)
    system = np.multiply(correlation[:j, :j].T, signal, order="F")  # which LAPACK can overwrite
    system *= signal[:, None]
    system.flat[:: j + 1] += 1
    factor = lapack.dpotrf(system, lower=1, overwrite_a=1)[0]
    return signal, lapack.dtrtri(factor, lower=1, overwrite_c=1)[0]


def _regress(moments: np.ndarray, freedom: float, scales: Scales) -> Pooled:
    """Each row has its own prior, and so its own factorisation: p^4 / 6 operations in all."""
    correlation, bins, log_evidence = _correlation(moments), len(moments), 0.0
    phi, used, left = np.zeros((bins, bins)), np.zeros((bins, bins)), np.ones(bins)
    for j in range(1, bins):
        earlier, target = correlation[:j, :j], correlation[j, :j]
        signal, inverse = _posterior(correlation, freedom, scales, j)
        reduced = inverse @ (signal * target) @ inverse
        row = phi[j, :j] = signal * reduced
        used[j, :j] = np.maximum(1 - np.einsum("ab,ab->b", inverse, inverse), 0)
        residual, taken = 1 + row @ (earlier @ row - 2 * target), used[j].sum()
        left[j] = residual * freedom / _spare(freedom, taken)
        if freedom - taken < max(3, freedom / 4):
            # So many coefficients can fit any few realizations: a small residual proves nothing.
            left[j] = max(left[j], scales.left[j])
        if left[j] < SMALLEST_VARIANCE:
            raise ValueError(
                f"Bin {j} is a linear combination of earlier bins in every realization, so the "
                "covariance is singular: drop it."
            )
        misfit = max(residual, 0) + reduced @ reduced
        log_evidence += np.log(inverse.diagonal()).sum() - 0.5 * freedom * np.log(misfit + 1e-300)
    return Pooled(moments, freedom, scales, phi, used, left, log_evidence)


def _update(fit: Pooled) -> Scales:
    """MacKay's fixed point: each group's size, in prior units, equals the freedom it uses."""
    phi, used, scales, bins = fit.phi, fit.used, fit.scales, len(fit.phi)
    rows, columns = np.tril_indices(bins, -1)
    lags, used = rows - columns - 1, used[rows, columns]
    size = phi[rows, columns] ** 2 / (scales.lag[lags] * scales.row[rows])

    def by_lag(values: np.ndarray) -> np.ndarray:
        return np.convolve(np.bincount(lags, values, bins), _NEIGHBOURS)[1:-1] + 1e-12

    row_size = np.bincount(rows, size, bins) + _ROW_PRIOR / scales.row
    return Scales(
        lag=np.maximum(scales.lag * by_lag(size) / by_lag(used), 1e-30),
        row=scales.row * np.sqrt(row_size / (np.bincount(rows, used, bins) + _ROW_PRIOR)),
        left=fit.left,
    )
