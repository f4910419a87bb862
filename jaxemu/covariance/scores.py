"""How close predicted matrices are to true ones."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxemu.core.space import Parameters
from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.matrices import checked_matrices, kl_divergence


class Scores(NamedTuple):
    """The errors of n predicted matrices of p bins."""

    kl: Float[np.ndarray, " n"]  # KL(true || predicted), in nats
    sigma_error: Float[np.ndarray, "n p"]  # the fractional error on sqrt(diag)

    @classmethod
    def of(
        cls, true: Float[np.ndarray, "n p p"], predicted: Float[np.ndarray, "n p p"]
    ) -> "Scores":
        ratio = np.einsum("nii->ni", predicted) / np.einsum("nii->ni", true)
        return cls(kl_divergence(true, predicted), np.sqrt(ratio) - 1)

    def summary(self) -> dict[str, float]:
        """The median and the worst KL divergence, and the worst error on a standard deviation."""
        return {
            "kl_median": float(np.median(self.kl)),
            "kl_worst": float(self.kl.max()),
            "sigma_error_worst": float(abs(self.sigma_error).max()),
        }


def score(
    model: CovarianceEmulator, theta: Parameters, matrices: Float[ArrayLike, "n p p"]
) -> Scores:
    """Compare the model with true matrices at the n points `theta`.

    The model is evaluated in the caller's precision, so the scores include its rounding.
    """
    points = model.space.stack(theta).reshape(-1, len(model.space.names))
    true = checked_matrices(matrices, len(points))
    if true.shape[1] != model.bins:
        raise ValueError(f"The matrices have {true.shape[1]} bins, but the model has {model.bins}.")
    roots = np.asarray(model.cholesky(points), float)
    return Scores.of(true, roots @ roots.mT)
