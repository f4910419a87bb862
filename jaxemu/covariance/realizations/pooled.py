"""One covariance matrix from few realizations, by shrinking its factor phi.

Each bin is regressed on those before it, which gives a row of phi. A coefficient has a Gaussian
prior, whose variance is a scale for its lag (row less column) times a scale for its row.
All the scales maximise the Bayesian evidence.

Often the coefficients that matter are at a few lags: between neighbours, or every ninth bin if
each tomographic pair has nine angles. Such data need only a fraction of the p (p + 1) / 2
parameters, and other data lose nothing. Throughout, `dof` means degrees of freedom.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import blas, lapack, solve_triangular

from jaxemu.covariance.realizations.factors import factor_root
from jaxemu.covariance.realizations.mocks import SMALLEST_VARIANCE

_ROW_PRIOR = 2.0  # pseudo-counts that hold each row's scale near 1
_NEIGHBOURS = (0.1, 1.0, 0.1)  # the weights with which adjacent lags share their evidence
_STEPS = 4  # updates of the scales, from the better of the two starts
_FLAT_PRIOR = 1e8  # a prior variance that shrinks next to nothing
_MOST_SIGNAL = 1e6  # caps a prior width over the noise, so that a row's system can be factorised
_LEAST_SPARE = 3.0  # residual degrees of freedom; a Student-t needs over 2 to have a variance
_TRUSTED_SPARE = 0.25  # the share of all degrees of freedom that a trusted residual must keep


class PriorScales(NamedTuple):
    """The hyperparameters: the prior variance of phi[j, l] is lag[j - l - 1] * row[j]."""

    lag: Float[np.ndarray, " p"]
    row: Float[np.ndarray, " p"]
    unexplained: Float[np.ndarray, " p"]  # the share of a bin's variance that regression leaves


class Pooled(NamedTuple):
    """The posterior of phi under one prior, in units of each bin's standard deviation."""

    moments: Float[np.ndarray, "p p"]  # the sample covariance
    dof: float
    scales: PriorScales
    phi: Float[np.ndarray, "p p"]
    used: Float[np.ndarray, "p p"]  # the degrees of freedom that each coefficient takes
    unexplained: Float[np.ndarray, " p"]
    log_evidence: float
    factors: int = 0  # with any, the estimate is averaged with a factor analysis of so many modes

    def root(self) -> Float[np.ndarray, "p p"]:
        """The Cholesky factor of the best estimate."""
        return self._with_factors(self._unit_root(), 1.0)

    def predictive_root(self) -> Float[np.ndarray, "p p"]:
        """The Cholesky factor of the posterior predictive covariance, which is wider than `root`.

        Without shrinkage, each row has the variance of its Student-t distribution.
        """
        widening = self.dof / (_spare_dof(self.dof, self.used.sum(1)) - 2)
        # A bin's loading on each factor is uncertain, and has also made its residual too small.
        of_factors = self.dof / (_spare_dof(self.dof, np.array(2 * self.factors)) - 2)
        return self._with_factors(self._unit_root() * np.sqrt(widening), float(of_factors))

    def error(self) -> Float[np.ndarray, "p p"]:
        """The uncertainty: the true Cholesky factor is root @ (I + error * standard normal)."""
        correlation = _correlation(self.moments)
        root = self._unit_root()
        error = np.diag(np.sqrt(0.5 / _spare_dof(self.dof, self.used.sum(1))))
        for j in range(1, len(root)):
            signal, inverse = _row_posterior(correlation, self.dof, self.scales, j)
            spread = blas.dtrmm(1.0, inverse, signal[:, None] * root[:j, :j], lower=1)
            noise = self.scales.unexplained[j] / self.unexplained[j] / self.dof
            error[j, :j] = np.linalg.norm(spread, axis=0) * np.sqrt(noise)
        return error

    def refit(self, moments: Float[np.ndarray, "p p"], dof: float) -> "Pooled":
        """The estimate from a similar sample covariance, starting at these scales."""
        fit = _improve(_regress(moments, dof, _updated_scales(self)), steps=1)
        return fit._replace(factors=self.factors)

    def _with_factors(self, root: np.ndarray, widening: float) -> Float[np.ndarray, "p p"]:
        """The Cholesky factor in the bins' units, after any averaging with the factor analysis.

        The two estimates err in different ways, so their average is better than either.
        """
        if self.factors:
            own = 1 / (np.linalg.inv(root) ** 2).sum(0)
            other = factor_root(_correlation(self.moments), self.factors, own) * widening**0.5
            upper = np.linalg.qr(np.c_[root, other].T / 2**0.5).R
            root = upper.T * np.sign(np.diag(upper))
        return np.sqrt(np.diag(self.moments))[:, None] * root

    def _unit_root(self) -> Float[np.ndarray, "p p"]:
        lower = np.eye(len(self.phi)) - self.phi
        return solve_triangular(lower, np.diag(np.sqrt(self.unexplained)), lower=True)


def shrink(moments: Float[np.ndarray, "p p"], dof: float) -> Pooled:
    """The estimate from the sample covariance `moments`, which may have fewer `dof` than bins."""
    ones = np.ones(len(moments))
    # One start falls as 1 / lag^2. The other is flat, for nearly collinear bins, whose
    # coefficients are large at every lag.
    starts = (
        PriorScales(ones.cumsum() ** -2, ones, ones),
        PriorScales(_FLAT_PRIOR * ones, ones, ones),
    )
    fits = (_improve(_regress(moments, dof, start), steps=1) for start in starts)
    return _improve(max(fits, key=lambda fit: fit.log_evidence), _STEPS)


def _improve(fit: Pooled, steps: int) -> Pooled:
    for _ in range(steps):
        fit = _regress(fit.moments, fit.dof, _updated_scales(fit))
    return fit


def _correlation(moments: np.ndarray) -> np.ndarray:
    sigma = np.sqrt(np.diag(moments))
    return moments / np.outer(sigma, sigma)


def _spare_dof(dof: float, used: np.ndarray) -> np.ndarray:
    """The degrees of freedom that remain for the residual variance."""
    return np.maximum(dof - used, _LEAST_SPARE)


def _row_posterior(
    correlation: np.ndarray, dof: float, scales: PriorScales, j: int
) -> tuple[Float[np.ndarray, " j"], Float[np.ndarray, "j j"]]:
    """The posterior of row j of phi.

    Returns:
        The prior width of each coefficient, divided by the noise of the regression.
        A matrix W such that W^T W is the posterior covariance, in units of the prior widths.
    """
    variance = scales.lag[j - 1 :: -1] * scales.row[j] * dof / scales.unexplained[j]
    signal = np.minimum(np.sqrt(variance), _MOST_SIGNAL)
    system = np.multiply(correlation[:j, :j].T, signal, order="F")  # which LAPACK can overwrite
    system *= signal[:, None]
    system.flat[:: j + 1] += 1
    factor = lapack.dpotrf(system, lower=1, overwrite_a=1)[0]
    return signal, lapack.dtrtri(factor, lower=1, overwrite_c=1)[0]


def _regress(moments: np.ndarray, dof: float, scales: PriorScales) -> Pooled:
    """The posterior for these scales. Each row has its own factorisation: p^4 / 6 operations."""
    correlation = _correlation(moments)
    phi, used = np.zeros((2, *moments.shape))
    unexplained = np.ones(len(moments))
    log_evidence = 0.0
    for j in range(1, len(moments)):
        target = correlation[j, :j]
        signal, inverse = _row_posterior(correlation, dof, scales, j)
        reduced = inverse @ (signal * target) @ inverse
        row = phi[j, :j] = signal * reduced
        used[j, :j] = np.maximum(1 - np.einsum("ab,ab->b", inverse, inverse), 0)
        residual = 1 + row @ (correlation[:j, :j] @ row - 2 * target)
        taken = used[j].sum()
        unexplained[j] = residual * dof / _spare_dof(dof, taken)
        if dof - taken < max(_LEAST_SPARE, _TRUSTED_SPARE * dof):
            # So many coefficients can fit any few realizations: a small residual proves nothing.
            unexplained[j] = max(unexplained[j], scales.unexplained[j])
        if unexplained[j] < SMALLEST_VARIANCE:
            raise ValueError(
                f"Bin {j} is a linear combination of earlier bins in every realization, so the "
                "covariance is singular: drop it."
            )
        misfit = max(residual, 0) + reduced @ reduced
        log_evidence += np.log(inverse.diagonal()).sum() - 0.5 * dof * np.log(misfit + 1e-300)
    return Pooled(moments, dof, scales, phi, used, unexplained, log_evidence)


def _updated_scales(fit: Pooled) -> PriorScales:
    """A step towards the largest evidence, by MacKay's fixed point.

    There, a group's sum of squares in units of its prior equals the degrees of freedom it uses.
    """
    scales = fit.scales
    bins = len(fit.phi)
    rows, columns = np.tril_indices(bins, -1)
    lags = rows - columns - 1
    used = fit.used[rows, columns]
    size = fit.phi[rows, columns] ** 2 / (scales.lag[lags] * scales.row[rows])

    # The two tiny numbers keep a lag that the data do not use from dividing by zero.
    def by_lag(values: np.ndarray) -> np.ndarray:
        return np.convolve(np.bincount(lags, values, bins), _NEIGHBOURS)[1:-1] + 1e-12

    lag = np.maximum(scales.lag * by_lag(size) / by_lag(used), 1e-30)
    row_size = np.bincount(rows, size, bins) + _ROW_PRIOR / scales.row
    row = scales.row * np.sqrt(row_size / (np.bincount(rows, used, bins) + _ROW_PRIOR))
    return PriorScales(lag, row, fit.unexplained)
