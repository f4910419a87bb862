"""Factor analysis: a covariance as independent noise in each bin, plus a few modes that all share.

A power spectrum's covariance is nearly of that form, since its non-Gaussian terms have low rank.
"""

import numpy as np
from jaxtyping import Float

_STEPS = 30
_LEAST_OWN = 1e-4  # the share of each bin's variance that stays its own


def factor_root(
    correlation: Float[np.ndarray, "p p"], factors: int, own: Float[np.ndarray, " p"]
) -> Float[np.ndarray, "p p+factors"]:
    """A square root of the most likely such matrix, from a first guess at the `own` variances."""
    for _ in range(_STEPS):
        sigma = np.sqrt(own.clip(_LEAST_OWN))
        values, vectors = np.linalg.eigh(correlation / np.outer(sigma, sigma))
        modes = sigma[:, None] * vectors[:, -factors:] * np.sqrt((values[-factors:] - 1).clip(0))
        own = 1 - (modes**2).sum(1)
    return np.c_[np.diag(np.sqrt(own.clip(_LEAST_OWN))), modes]
