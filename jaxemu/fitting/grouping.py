"""Which components are modelled, and which of them share a kernel.

A prediction costs one exponential for each run and kernel. So the search first fits several
kernels, and then drops those whose components another kernel predicts nearly as well.
"""

import itertools

import numpy as np
from jaxtyping import Float

from jaxemu.fitting.estimate import TINY, Training
from jaxemu.gp.hold_outs import NEVER, HeldOut

# The fraction of the held-out squared error that one more kernel, or component, must remove
KERNEL_PRICE = 0.04
COMPONENT_PRICE = 0.001
_LEAST_SIGNAL = 0.1  # the share of the held-out squared error that is never put down to noise


def squared_errors(training: Training, predicted: np.ndarray | float) -> Float[np.ndarray, " q"]:
    """Each component's part of the mean squared error in the standardised outputs.

    `predicted` holds the weights of held-out runs, (ways, n, q), and the errors of the ways are
    added. A run counts for less the larger its known noise is.
    """
    residuals = np.where(training.hold_outs[..., None] == NEVER, 0, predicted - training.weights)
    return (training.importance * residuals**2).mean(-2).sum(0)


def prune(
    training: Training, errors: Float[np.ndarray, "kernels q"], keep_all: bool, most: int | None
) -> tuple[list[int], tuple[int, ...]]:
    """The kernels to use, in order, and how many consecutive components each serves.

    Args:
        errors: The `squared_errors` of every component, under the kernel of every initial group.
        keep_all: Model every component, even one that is not worth its price.
        most: The largest number of kernels allowed.
    """
    if_dropped = squared_errors(training, 0.0)
    least_error = np.minimum(errors.min(0), if_dropped).sum()
    # No kernel can remove the known noise, so that does not raise the prices.
    known_noise = (training.importance * training.noise).mean(0).sum()
    least_error = max(least_error - known_noise, _LEAST_SIGNAL * least_error) + TINY
    # Entry i is the error from dropping all the components after the i-th.
    truncation = np.append(np.cumsum(if_dropped[::-1])[::-1][1:], 0.0)
    price = KERNEL_PRICE * least_error
    while True:
        totals, paths = _cheapest_paths(errors + COMPONENT_PRICE * least_error, price)
        path = paths[-1 if keep_all else int(np.argmin(totals + truncation))]
        groups = [(kernel, len(list(members))) for kernel, members in itertools.groupby(path)]
        if most is None or len(groups) <= most:
            return [kernel for kernel, _ in groups], tuple(size for _, size in groups)
        price *= 1.5  # until few enough kernels are worth it


def errors_of_runs(training: Training, held_out: HeldOut) -> Float[np.ndarray, " n"]:
    """Each run's squared error in the standardised outputs, when it is held out."""
    return (training.importance * (held_out.mean[0] - training.weights) ** 2).sum(1)


def worth_keeping(training: Training, held_out: HeldOut) -> int:
    """How many leading components are worth their price, given their held-out predictions.

    The price follows the median run's error. Among many runs a few can have errors that dwarf it.
    """
    gain = squared_errors(training, 0.0) - squared_errors(training, held_out.mean)
    usual = np.median(errors_of_runs(training, held_out))
    return 1 + int(np.cumsum(gain - COMPONENT_PRICE * usual).argmax())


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
