"""The variance of a large design's processes, as a small network over the domain.

The exact variance costs runs^2 at each point, in time and in the file. It also knows only where the
runs are, while hundreds of held-out errors show where the simulator is hard to follow. So a network
learns the exact variance times a local factor from those errors.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from jaxemu.core.space import Space
from jaxemu.fitting import network
from jaxemu.fitting.calibration import MOST_CROWDING, WIDENING
from jaxemu.fitting.conditioning import Conditioning
from jaxemu.fitting.estimate import TINY, Training
from jaxemu.fitting.grouping import errors_of_runs
from jaxemu.gp.hold_outs import HeldOut
from jaxemu.gp.network import Network
from jaxemu.gp.process import InputMap, spans
from jaxemu.gp.uncertainty import chosen_runs

POINTS = 1024  # over the whole domain, and as many again among the runs
NEIGHBOURS = 16  # the runs whose errors give the local factor at a point
STEPS = 3000
_MOST_RUNS = 8192  # that serve as neighbours


class ErrorMap(NamedTuple):
    """What the calibration needs."""

    network: Network  # from the kernel's coordinates to the logarithm of each group's variance
    held_out: HeldOut  # with variances that follow the map


def points(space: Space, unit: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "points d"]:
    """Where in the unit cube to learn the variance, given the runs."""
    rng = np.random.default_rng(2009)
    # Beta(0.8, 0.8) puts a few more points near the faces, where the variance rises.
    everywhere = space.spread(rng.beta(0.8, 0.8, (POINTS, unit.shape[1])))
    # A dense part of the design may be too small for those to find.
    runs = unit[rng.choice(len(unit), POINTS)]
    spacing = KDTree(unit).query(runs, [3])[0]
    steps = rng.normal(size=runs.shape)
    among = runs + spacing * steps / np.linalg.norm(steps, axis=1, keepdims=True)
    return np.r_[everywhere, among.clip(0, 1)]


def learned(
    conditioning: Conditioning, training: Training, inputs: InputMap, where: np.ndarray, seed: int
) -> ErrorMap:
    """The map, from a `conditioning` that has its variance at `where`, the `points`."""
    process, held_out, variance = conditioning
    at_runs = inputs.on_host(training.unit)
    at_points = inputs.on_host(where)
    logs = np.log(variance[:, [span.start for span in spans(process.sizes)]] + TINY)
    known_noise = process.per_component(training.group_noise(process.sizes))
    of_model = held_out.variance - known_noise
    if len(process.x) < len(at_runs):  # a projected process has no variance for each run
        exact = network.regression(at_points, logs, seed, STEPS)
        of_model[0] = process.per_component(np.exp(exact(at_runs)).T)
    expected = (training.importance * (of_model[0] + known_noise)).sum(1)
    excess = np.log(errors_of_runs(training, held_out) / (expected + TINY) + TINY)
    excess = (excess - np.median(excess)).clip(-6, 6)

    # Nearness is as the leading component's kernel sees it.
    metric = np.sqrt(process.hyper.beta[0] + 1e-9)
    rows = chosen_runs(len(excess), _MOST_RUNS)
    tree = KDTree(metric * at_runs[rows])
    # A run that is in the tree is its own nearest neighbour, which must not count.
    around_runs = excess[rows][tree.query(metric * at_runs, NEIGHBOURS + 1)[1][:, 1:]].mean(1)
    around_points = excess[rows][tree.query(metric * at_points, NEIGHBOURS)[1]].mean(1)
    # The factor counts only so far as neighbours' errors predict a run's own.
    centre = around_runs.mean()
    slope = np.clip(np.cov(around_runs, excess)[0, 1] / (around_runs.var() + TINY), 0, 1)

    factor = slope * (around_points - centre) + _unchecked(training.unit, where)
    found = network.regression(at_points, logs + factor[:, None], seed, STEPS)
    local = np.exp(slope * (around_runs - centre))[:, None]
    return ErrorMap(found, held_out._replace(variance=known_noise + local * of_model))


def _unchecked(unit: Float[np.ndarray, "n d"], where: np.ndarray) -> Float[np.ndarray, " points"]:
    """The logarithm of a further factor, for points that are farther from any run than runs are.

    No held-out error checks the variance there. It is widened as a crowded small design's is.
    """
    tree = KDTree(unit)
    spacing = tree.query(unit[chosen_runs(len(unit), _MOST_RUNS)], [2])[0]
    beyond = tree.query(where)[0] / (np.quantile(spacing, 0.95) + TINY)
    return WIDENING.uneven * np.log(beyond.clip(1, MOST_CROWDING))
