"""Wider error bars in the part of the domain where an output is missing.

Gaps often have a cause. Massive haloes are missing where sigma_8 is low, and so are their bins. The
output is then extrapolated, and no held-out run can check the result. A process that has put its
errors down to noise would hardly notice. So a layer with no mean adds an error that grows with the
distance into the gaps.
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import beta

from jaxemu._jax.precision import Float64
from jaxemu.basis import Basis
from jaxemu.core.space import Space
from jaxemu.emulator.layer import Layer
from jaxemu.gp.network import Network
from jaxemu.gp.process import GaussianProcess, Hyperparameters, InputMap
from jaxemu.gp.uncertainty import Uncertainty

# These are settings, with no derivation.
AT_EDGE = 0.5  # the added error at the edge of the gaps, over the output's held-out rms error
GROWTH = 2.0  # its e-folds for each standard deviation of the runs across that edge
_MOST_EDGES = 8  # outputs with like numbers of gaps share an edge
_BY_CHANCE = 1e-3  # how often gaps that fall at random may seem to have an edge


def layers(
    space: Space, theta: Float[np.ndarray, "n d"], missed: Float[np.ndarray, "n m"]
) -> tuple[Layer, ...]:
    """One layer, or none if gaps fall at random. `missed` has the held-out errors, or else NaN."""
    missing = np.isnan(missed)
    gappy = np.flatnonzero(missing.any(0) & ~missing.all(0))
    if not len(gappy):
        return ()
    counts = missing[:, gappy].sum(0)
    x = space.to_unit(theta) - 0.5
    planes, vectors = [], []
    for levels in np.array_split(np.unique(counts), min(len(set(counts)), _MOST_EDGES)):
        outputs = gappy[np.isin(counts, levels)]
        if (plane := _edge(x, missing[:, outputs])) is not None:
            planes.append(plane)
            vectors.append(np.zeros(missing.shape[1]))
            vectors[-1][outputs] = np.nanmean(missed[:, outputs] ** 2, axis=0) ** 0.5
    return (_error_alone(space, np.array(planes).T, np.array(vectors)),) if planes else ()


def _edge(x: Float[np.ndarray, "n d"], missing: Bool[np.ndarray, "n m"]) -> np.ndarray | None:
    """The slopes and then the constant of the distance into the gaps, if they lie to one side."""
    runs, parameters = x.shape
    share = missing.mean(1)
    if runs <= parameters + 1 or np.ptp(share) == 0:
        return None
    slopes = np.linalg.lstsq(x - x.mean(0), share - share.mean())[0]
    height = x @ slopes
    by_chance = beta.isf(_BY_CHANCE, parameters / 2, (runs - parameters - 1) / 2)
    if height.var() <= by_chance * share.var():
        return None
    return np.r_[slopes, -np.quantile(height, 1 - share.mean())] / height.std()


def _error_alone(
    space: Space, planes: Float[np.ndarray, "d+1 edges"], vectors: Float[np.ndarray, "edges m"]
) -> Layer:
    count, outputs = vectors.shape
    d = len(space.names)
    x = np.zeros((1, d))
    hyper = Hyperparameters(
        np.zeros((count, d)), np.zeros(count), np.zeros((count, 3)), np.zeros(count)
    )
    alpha = (np.zeros((1, 1)),) * count
    process = GaussianProcess(x, hyper, alpha, np.zeros(((d + 1) ** 2, count)), "matern52")
    constant = 2 * (GROWTH * planes[-1] + np.log(AT_EDGE))
    log_variance = Network((np.zeros((d, count)),), (constant,), 2 * GROWTH * planes[:-1])
    uncertainty = Uncertainty(x[:0], np.zeros((count, 0, 0)), np.ones(count), None, log_variance)
    return Layer(
        space,
        Basis(np.zeros(outputs), np.ones(1), vectors),
        tail=vectors[:0],
        rest=np.zeros(outputs),
        regression=Float64((InputMap.of_warps(np.zeros(d)), process)),
        uncertainty=Float64(uncertainty),
        held_out=np.zeros((2, 1, count)),
    ).restore()
