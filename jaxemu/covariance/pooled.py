"""One covariance matrix from few realizations, by shrinking its factor phi.

Each bin is regressed on those before it. A coefficient's prior is Gaussian, with a variance that
is a scale for its lag times a scale for its row, and the evidence sets all the scales. Data whose
neighbouring bins tell most about each other (or every ninth bin, with nine angles in each
tomographic pair) then need a fraction of the p (p + 1) / 2 parameters, and other data lose nothing.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack, solve_triangular

_SMALLEST_VARIANCE = 1e-12  # that earlier bins may leave of a bin's own
_ROW_PRIOR = 2.0  # pseudo-counts that hold each row's scale near 1
_NEIGHBOURS = (0.1, 1.0, 0.1)  # how lags share their evidence


class Scales(NamedTuple):
    """The hyperparameters, with which one fit can start another."""

    lag: Float[np.ndarray, " p"]
    row: Float[np.ndarray, " p"]
    left: Float[np.ndarray, " p"]  # the fraction of each bin's variance that regression leaves


class Pooled(NamedTuple):
    """The estimate, and its uncertainty."""

    root: Float[np.ndarray, "p p"]  # the Cholesky factor of the best estimate
    predictive_root: Float[np.ndarray, "p p"]  # widened by the posterior variance
    error: Float[np.ndarray, "p p"]  # the truth's root is root @ (I + error * standard normal)
    scales: Scales


def shrink(moments: Float[np.ndarray, "p p"], count: float, start: Scales | None = None) -> Pooled:
    """The covariance behind a sample covariance with `count` degrees of freedom, however few."""
    sigma, bins = np.sqrt(np.diag(moments)), len(moments)
    correlation = moments / np.outer(sigma, sigma)
    scales = start or Scales(1 / (1.0 + np.arange(bins)) ** 2, np.ones(bins), np.ones(bins))
    for _ in range(2 if start else 7):
        phi, used, left, _ = _regress(correlation, count, scales)
        scales = _update(scales._replace(left=left), phi, used)
    phi, used, left, spreads = _regress(correlation, count, scales)
    root = solve_triangular(np.eye(bins) - phi, np.diag(np.sqrt(left)), lower=True)
    free = _free(count, used.sum(1))
    error = np.diag(np.sqrt(0.5 / free))
    for j, spread in enumerate(spreads, 1):
        error[j, :j] = np.linalg.norm(spread @ root[:j, :j], axis=0) / np.sqrt(left[j])
    root *= sigma[:, None]
    # With no shrinkage this is the variance of each row's Student-t predictive.
    return Pooled(root, root * np.sqrt(count / (free - 2)), error, scales)


def _free(count: float, used: np.ndarray) -> np.ndarray:
    return np.maximum(count - used, 3.0)


def _regress(
    correlation: np.ndarray, count: float, scales: Scales
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
    """phi, the degrees of freedom it uses, the variances left, and roots of its posterior."""
    bins = len(correlation)
    phi, used, left, spreads = np.zeros((bins, bins)), np.zeros((bins, bins)), np.ones(bins), []
    for j in range(1, bins):
        earlier, target = correlation[:j, :j], correlation[j, :j]
        prior = np.sqrt(scales.lag[j - 1 :: -1] * scales.row[j])
        signal = np.minimum(prior * np.sqrt(count / scales.left[j]), 1e6)
        system = np.multiply(earlier.T, signal, order="F")  # which LAPACK can overwrite
        system *= signal[:, None]
        system.flat[:: j + 1] += 1
        factor = lapack.dpotrf(system, lower=1, overwrite_a=1)[0]
        inverse = lapack.dtrtri(factor, lower=1, overwrite_c=1)[0]
        row = phi[j, :j] = signal * (inverse @ (signal * target) @ inverse)
        used[j, :j] = np.maximum(1 - np.einsum("ab,ab->b", inverse, inverse), 0)
        left[j] = (1 + row @ (earlier @ row - 2 * target)) * count / _free(count, used[j].sum())
        if count - used[j].sum() < max(3, count / 4):
            # So many coefficients can fit any few realizations: a small residual proves nothing.
            left[j] = max(left[j], scales.left[j])
        if left[j] < _SMALLEST_VARIANCE:
            raise ValueError(
                f"Bin {j} is a linear combination of earlier bins in every realization, so the "
                "covariance is singular: drop it."
            )
        spreads.append(np.multiply(inverse, prior, out=inverse))
    return phi, used, left, spreads


def _update(scales: Scales, phi: np.ndarray, used: np.ndarray) -> Scales:
    """MacKay's fixed point: each group's size, in prior units, equals the freedom it uses."""
    bins = len(phi)
    rows, columns = np.tril_indices(bins, -1)
    lags, used = rows - columns - 1, used[rows, columns]
    size = phi[rows, columns] ** 2 / (scales.lag[lags] * scales.row[rows])

    def by_lag(values: np.ndarray) -> np.ndarray:
        return np.convolve(np.bincount(lags, values, bins), _NEIGHBOURS)[1:-1] + 1e-12

    row_size = np.bincount(rows, size, bins) + _ROW_PRIOR / scales.row
    return scales._replace(
        lag=np.maximum(scales.lag * by_lag(size) / by_lag(used), 1e-30),
        row=scales.row * np.sqrt(row_size / (np.bincount(rows, used, bins) + _ROW_PRIOR)),
    )
