"""Telling the mocks' scatter from the error of a mean that was fitted to the same mocks.

A fit absorbs a share h of each mock's noise. Where the noise has variance C, a residual about the
fit then has variance C (1 - h), and a held-out residual has C / (1 - h), since it also holds the
mean's error. The product of the two residuals has the expectation C. That is exact for least
squares, and for a Gaussian process under its prior. It needs only the engine's predictions.

h differs between modes of the bins, so each mode is treated alone. Shapes have n mocks and p bins.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemu.covariance.matrices import invert_root
from jaxemu.covariance.realizations.pilot import amplitudes, log_trend, whitening_root

# A fit that absorbs nearly all of a mode cannot measure its noise, and often finds none. Taking h
# no higher than this keeps the mean from hiding the scatter there.
MOST_ABSORBED = 0.75


class Absorption(NamedTuple):
    """What a fit has taken from each mode of the noise."""

    vectors: Float[np.ndarray, "p p"]  # the modes, as rows in the units of the bins
    dual: Float[np.ndarray, "p p"]  # takes residuals to the modes' amplitudes
    seen: Float[np.ndarray, " p"]  # h, as the two residuals show it
    share: Float[np.ndarray, " p"]  # h, with what holding a mock out cannot show
    noise: Float[np.ndarray, " p"]  # C, at the points' typical amplitude
    gain: Float[np.ndarray, " p"]  # brings a blend of the two residuals to that variance

    @classmethod
    def of(
        cls,
        unit: Float[np.ndarray, "n d"],
        residuals: Float[np.ndarray, "n p"],
        held_out: Float[np.ndarray, "n p"],
        fitted: Float[np.ndarray, "n p"],
    ) -> "Absorption":
        """From the `residuals` about the `fitted` changes of the mean, and the `held_out` ones."""
        size = amplitudes(unit, held_out)
        root = whitening_root(held_out / size)
        inverse = invert_root(root)
        _, _, axes = np.linalg.svd((held_out - residuals) / size @ inverse.T, full_matrices=False)
        dual = inverse.T @ axes.T
        inner = residuals / size @ dual
        outer = held_out / size @ dual
        seen = 1 - (inner * outer).sum(0) / (outer**2).sum(0)
        trusted = seen.clip(0, MOST_ABSORBED)
        # The modes in which the mean changes were fitted to every mock, which holding one out does
        # not undo. Each costs a degree of freedom in every direction, as does the average. A mode
        # that hardly stands above the noise costs only a part of one.
        signal = np.linalg.svd(fitted / size @ dual, compute_uv=False) ** 2
        share = np.maximum(trusted, (1 + (signal / (signal + len(seen))).sum()) / len(unit))
        noise = (outer**2).mean(0) * (1 - trusted) ** 2 / (1 - share)
        gain = np.sqrt(noise / (_blend(inner, outer, seen, 1) ** 2).mean(0))
        return cls(axes @ root.T, dual, seen, share, noise, gain)

    def scatter(
        self, residuals: np.ndarray, held_out: np.ndarray, sizes: Int[np.ndarray, " n"]
    ) -> Float[np.ndarray, "n p"]:
        """Residuals of averages of `sizes` mocks that have the covariance of the noise alone."""
        blend = _blend(residuals @ self.dual, held_out @ self.dual, self.seen, sizes[:, None])
        return blend * self.gain @ self.vectors

    def error(
        self, unit: np.ndarray, residuals: np.ndarray, held_out: np.ndarray
    ) -> tuple[Float[np.ndarray, "p p"], Float[np.ndarray, " f"]]:
        """The modes of the mean's error at a new point, and the `log_trend` of their variance."""
        variance = self.noise * self.share / (1 - self.share)
        # The mean's error has the variance h times that of a held-out residual.
        outer = held_out @ self.dual
        taken = outer - residuals @ self.dual
        sizes = np.linalg.norm(taken, axis=1) * np.linalg.norm(outer * self.share, axis=1)
        size = amplitudes(unit, held_out)[:, 0]
        trend = log_trend(unit, sizes / np.mean(sizes / size**2))
        return np.sqrt(variance)[:, None] * self.vectors, trend


def _blend(inner: np.ndarray, outer: np.ndarray, seen: np.ndarray, sizes: Any) -> np.ndarray:
    """The residual between the fitted one and the held-out one that has the noise's variance.

    That is exact at a point with the usual h, and holds to second order at the others.
    """
    share = seen.clip(0, MOST_ABSORBED)
    return inner + (outer - inner) / (1 + np.sqrt(1 + sizes * share / (1 - share)))
