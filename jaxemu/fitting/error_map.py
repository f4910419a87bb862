"""The variance of a large design's processes, as a small network over the domain.

The exact variance costs runs^2 at each point, in time and in the file. It also knows only where the
runs are, while hundreds of held-out errors show where the simulator is hard to follow. So a network
learns the exact variance times a local factor from those errors.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from jaxemu.fitting import network
from jaxemu.fitting.conditioning import Conditioning
from jaxemu.fitting.estimate import TINY, Training
from jaxemu.fitting.grouping import errors_of_runs
from jaxemu.gp.network import Network
from jaxemu.gp.process import InputMap, spans
from jaxemu.gp.uncertainty import chosen_runs

POINTS = 1024  # over the whole domain, and as many again among the runs
NEIGHBOURS = 16  # the runs whose errors give the local factor at a point
_MOST_RUNS = 8192  # that serve as neighbours


class ErrorMap(NamedTuple):
    """What the calibration needs."""

    network: Network  # from the kernel's coordinates to the logarithm of each group's variance
    at_runs: Float[np.ndarray, " n"]  # the local factor, without each run's own error


def points(unit: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "points d"]:
    """Where in the unit cube to learn the variance, given the runs."""
    rng = np.random.default_rng(2009)
    # Beta(0.8, 0.8) puts a few more points near the faces, where the variance rises.
    everywhere = rng.beta(0.8, 0.8, (POINTS, unit.shape[1]))
    # A dense part of the design may be too small for those to find.
    runs = unit[rng.choice(len(unit), POINTS)]
    spacing = KDTree(unit).query(runs, [3])[0]
    steps = rng.normal(size=runs.shape)
    among = runs + spacing * steps / np.linalg.norm(steps, axis=1, keepdims=True)
    return np.r_[everywhere, among.clip(0, 1)]


def learned(
    conditioning: Conditioning, training: Training, inputs: InputMap, where: np.ndarray, seed: int
) -> ErrorMap:
    """The map, from a `conditioning` whose variance is at the `points` that are given as `where`."""
    process, held_out, variance = conditioning
    expected = (training.importance * held_out.variance[0]).sum(1)
    excess = np.log(errors_of_runs(training, held_out) / (expected + TINY) + TINY)
    excess = (excess - np.median(excess)).clip(-6, 6)

    # Nearness is as the leading component's kernel sees it.
    metric = np.sqrt(process.hyper.beta[0] + 1e-9)
    at_runs = inputs.on_host(training.unit)
    at_points = inputs.on_host(where)
    rows = chosen_runs(len(excess), _MOST_RUNS)
    tree = KDTree(metric * at_runs[rows])
    # A run that is in the tree is its own nearest neighbour, which must not count.
    around_runs = excess[rows][tree.query(metric * at_runs, NEIGHBOURS + 1)[1][:, 1:]].mean(1)
    around_points = excess[rows][tree.query(metric * at_points, NEIGHBOURS)[1]].mean(1)
    # The factor counts only so far as neighbours' errors predict a run's own.
    centre = around_runs.mean()
    slope = np.clip(np.cov(around_runs, excess)[0, 1] / (around_runs.var() + TINY), 0, 1)

    of_groups = variance[:, [span.start for span in spans(process.sizes)]]
    logs = np.log(of_groups + TINY) + slope * (around_points - centre)[:, None]
    found = network.regression(at_points, logs, seed)
    return ErrorMap(found, np.exp(slope * (around_runs - centre)))
