"""Which components are modelled, and which share a kernel.

A prediction costs one exponential for each run and kernel, so kernels are shared wherever
leave-one-out says that little is lost.
"""

import numpy as np
from jaxtyping import Float

from jaxemu.gp.estimate import Training

_STARTS = (0, 1, 2, 3, 4, 6, 9, 14, 24)
# The share of the leave-one-out squared error that may be given up for speed
TRUNCATION_LOSS = 0.01
SHARING_LOSS = 0.04


def first_groups(training: Training) -> tuple[int, ...]:
    """Group sizes to start from. Known noise differs between components, which then stand alone."""
    components = len(training.power)
    if training.noise.any():
        return (1,) * components
    return tuple(np.diff([*(s for s in _STARTS if s < components), components]).tolist())


def prune(
    training: Training,
    predictions: Float[np.ndarray, "groups n q"],
    keep_all: bool,
    most: int | None,
) -> tuple[list[int], tuple[int, ...]]:
    """The groups whose kernels are kept, and how many components each then serves.

    `predictions` are the leave-one-out means of every component under every group's kernel.
    """
    sizes, trust = first_groups(training), 1 / (1 + training.noise)
    cost = training.power * (trust * (predictions - training.weights) ** 2).mean(1)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    modelled = np.cumsum(cost[owner, np.arange(len(owner))])
    ignored = np.cumsum((training.power * (trust * training.weights**2).mean(0))[::-1])[::-1]
    total = modelled + np.append(ignored[1:], 0.0)
    enough = total <= (1 + TRUNCATION_LOSS) * total.min()
    owner = owner if keep_all else owner[: 1 + enough.argmax()]
    if not training.noise.any():
        owner = _share(owner, cost, SHARING_LOSS * total.min(), most or len(sizes))
    kept, counts = np.unique(owner, return_counts=True)
    return kept.tolist(), tuple(counts.tolist())


def _share(owner: np.ndarray, cost: np.ndarray, allowance: float, most: int) -> np.ndarray:
    """Hand one group after another to a neighbour's kernel, the cheapest first."""

    def total(owner: np.ndarray) -> float:
        return cost[owner, np.arange(len(owner))].sum()

    limit = total(owner) + allowance
    while len(kernels := np.unique(owner)) > 1:
        pairs = np.r_[np.c_[kernels[1:], kernels[:-1]], np.c_[kernels[:-1], kernels[1:]]]
        best = min((np.where(owner == old, new, owner) for old, new in pairs), key=total)
        if total(best) > limit and len(kernels) <= most:
            break
        owner = best
    return owner
