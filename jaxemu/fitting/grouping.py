"""Which components are modelled, and which share a kernel.

A prediction costs one exponential for each run and kernel, so kernels are shared wherever
leave-one-out says that little is lost.
"""

import itertools

import numpy as np
from jaxtyping import Float

from jaxemu.fitting.estimate import Training
from jaxemu.gp.hold_outs import NEVER

_STARTS = (0, 1, 2, 3, 4, 6, 9, 14, 24)
# The share of the leave-one-out squared error that one more of each must remove
KERNEL_PRICE = 0.04
COMPONENT_PRICE = 0.001


def first_groups(training: Training) -> tuple[int, ...]:
    """Group sizes to start from. Known noise differs between components, which then stand alone."""
    components = len(training.power)
    if training.noise.any():
        return (1,) * components
    return tuple(np.diff([*(s for s in _STARTS if s < components), components]).tolist())


def errors(training: Training, predictions: Float[np.ndarray, "*kernels n q"]) -> np.ndarray:
    """Each component's share of the squared error of `predictions` of the weights."""
    return training.power * ((predictions - training.weights) ** 2 / (1 + training.noise)).mean(-2)


def unmodelled_errors(training: Training) -> Float[np.ndarray, " q"]:
    """The held-out `errors` of predicting zero, summed over the ways of holding runs out."""
    never = training.hold_outs[..., None] == NEVER
    return errors(training, never * training.weights).sum(0)


def prune(
    training: Training, cost: Float[np.ndarray, "kernels q"], keep_all: bool, most: int | None
) -> tuple[list[int], tuple[int, ...]]:
    """The kernels to use, in order, and how many consecutive components each serves.

    `cost` holds the leave-one-out `errors` of every component under every first group's kernel.
    """
    if training.noise.any():
        cost, most = np.where(np.eye(len(cost), dtype=bool), cost, np.inf), None
    ignored = unmodelled_errors(training)
    best = np.minimum(cost.min(0), ignored).sum() + 1e-300
    unmodelled = np.append(np.cumsum(ignored[::-1])[::-1][1:], 0.0)
    price = 0.0 if training.noise.any() else KERNEL_PRICE * best
    while True:
        totals, owners = _cheapest_assignments(cost + COMPONENT_PRICE * best, price)
        owner = owners[-1 if keep_all else int(np.argmin(totals + unmodelled))]
        groups = [(kernel, len(list(run))) for kernel, run in itertools.groupby(owner)]
        if most is None or len(groups) <= most:
            return [kernel for kernel, _ in groups], tuple(size for _, size in groups)
        price *= 1.5


def _cheapest_assignments(cost: np.ndarray, price: float) -> tuple[np.ndarray, list[list[int]]]:
    """For each number of components, their best kernels if each change of kernel has a price."""
    running, paths = np.zeros(len(cost)), [list[int]() for _ in cost]
    totals, owners = [], []
    for column in cost.T:
        leader = int(running.argmin())
        change = running[leader] + price < running
        paths = [[*paths[leader if new else kernel], kernel] for kernel, new in enumerate(change)]
        running = np.where(change, running[leader] + price, running) + column
        totals.append(running.min())
        owners.append(paths[running.argmin()])
    return np.array(totals), owners
