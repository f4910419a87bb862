"""Which components are modelled, and which of them share a kernel.

A prediction costs one exponential for each run and kernel. So the search first fits several
kernels, and then drops those whose components another kernel predicts nearly as well.
"""

import itertools

import numpy as np
from jaxtyping import Float

from jaxemu.fitting.estimate import TINY, Training
from jaxemu.gp.hold_outs import NEVER

_GROUP_STARTS = (0, 1, 2, 3, 4, 6, 9, 14, 24)  # the leading components have a kernel each
# The fraction of the held-out squared error that one more kernel, or component, must remove
KERNEL_PRICE = 0.04
COMPONENT_PRICE = 0.001


def initial_groups(training: Training) -> list[slice]:
    """The groups to start from. Known noise differs between components, so then each is alone."""
    count = len(training.eigenvalues)
    starts = range(count) if training.noise.any() else [s for s in _GROUP_STARTS if s < count]
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, count])]


def squared_errors(training: Training, predicted: np.ndarray | float) -> Float[np.ndarray, " q"]:
    """Each component's part of the mean squared error in the standardised outputs.

    `predicted` holds the weights of held-out runs, (ways, n, q), and the errors of the ways are
    added. A run counts for less the larger its known noise is.
    """
    residuals = np.where(training.hold_outs[..., None] == NEVER, 0, predicted - training.weights)
    return (training.eigenvalues * (residuals**2 / (1 + training.noise)).mean(-2)).sum(0)


def prune(
    training: Training, errors: Float[np.ndarray, "kernels q"], keep_all: bool, most: int | None
) -> tuple[list[int], tuple[int, ...]]:
    """The kernels to use, in order, and how many consecutive components each serves.

    Args:
        errors: The `squared_errors` of every component, under the kernel of every initial group.
        keep_all: Model every component, even one that is not worth its price.
        most: The largest number of kernels allowed.
    """
    if noisy := training.noise.any():  # a component can then use no kernel but its own
        errors = np.where(np.eye(len(errors), dtype=bool), errors, np.inf)
    if_dropped = squared_errors(training, 0.0)
    least_error = np.minimum(errors.min(0), if_dropped).sum() + TINY
    # Entry i is the error from dropping all the components after the i-th.
    truncation = np.append(np.cumsum(if_dropped[::-1])[::-1][1:], 0.0)
    price = 0.0 if noisy else KERNEL_PRICE * least_error
    while True:
        totals, paths = _cheapest_paths(errors + COMPONENT_PRICE * least_error, price)
        path = paths[-1 if keep_all else int(np.argmin(totals + truncation))]
        groups = [(kernel, len(list(members))) for kernel, members in itertools.groupby(path)]
        if most is None or noisy or len(groups) <= most:
            return [kernel for kernel, _ in groups], tuple(size for _, size in groups)
        price *= 1.5  # until few enough kernels are worth it


def _cheapest_paths(cost: np.ndarray, price: float) -> tuple[np.ndarray, list[list[int]]]:
    """For each number of leading components, the least total cost and the kernel of each.

    `cost` is (kernels, q), and each change of kernel adds `price`. This is the Viterbi algorithm.
    """
    # For each kernel, the cheapest path so far that ends in it, and that path's cost
    paths = [list[int]() for _ in cost]
    running = np.zeros(len(cost))
    totals, cheapest = [], []
    for column in cost.T:
        leader = int(running.argmin())
        change = running[leader] + price < running
        paths = [[*paths[leader if new else kernel], kernel] for kernel, new in enumerate(change)]
        running = np.where(change, running[leader] + price, running) + column
        totals.append(running.min())
        cheapest.append(paths[running.argmin()])
    return np.array(totals), cheapest
