"""How far to scale a process's variance so that its error bars hold over the whole domain.

The kernel gives the variance its shape, but not a size that can be trusted. Two things measure the
size: the errors on held-out runs, and how far a rival kernel's predictions differ over the domain.
The constants then widen the result for what those cannot see.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist

from jaxemu.gp.hold_outs import HeldOut, HoldOuts


class Widening(NamedTuple):
    """The constants of `variance_scale`, which scripts/calibrate_error_bars.py derives."""

    optimised: float = 0.49  # the overall factor
    sampled: float = 0.43  # the same where the spread over posterior draws comes on top
    rival: float = 1.1  # the weight of the rival's disagreement beside the held-out errors
    few_runs: float = 11.0  # so few distinct runs double the variance
    uneven: float = 2.8  # the power of `Evidence.crowding`
    grid_rival: float = 1.3  # on a grid, the most variance for each unit of the rival's
    grid_levels: float = 0.32  # and for each unit of squared error at a held-out level
    beside_runs: float = 0.041  # the least variance, over the median squared held-out error


WIDENING = Widening()
MOST_CROWDING = 2.0


class Evidence(NamedTuple):
    """What the runs say about each component's error, in units of the unscaled variance."""

    held_out: Float[np.ndarray, " q"]  # the mean squared error, in the way that makes it largest
    rival: Float[np.ndarray, " q"]  # the mean squared difference from the rival, over the domain
    at_levels: Float[np.ndarray, " q"]  # the squared error at held-out levels, summed over ways
    at_runs: Float[np.ndarray, " q"]  # the median squared error at held-out runs
    runs: int
    sampled: bool
    crowding: float


class Rival(NamedTuple):
    """What another kernel makes of the same runs."""

    held_out: Float[np.ndarray, "ways n q"]
    difference: Float[np.ndarray, "probes q"]  # from the process's own mean, over the domain


def crowding(unit: Float[np.ndarray, "n d"]) -> float:
    """How many times fewer random runs would fill the domain as well, from 1 to MOST_CROWDING.

    Runs on lines or in clusters fit each other closely, and so make the kernel too sure of itself.
    """
    rng = np.random.default_rng(2009)
    probes = rng.random((256, unit.shape[1]))
    # Entry i is the mean distance from a probe to the nearest of i + 1 random runs.
    by_chance = np.mean(
        [np.minimum.accumulate(cdist(rng.random(unit.shape), probes)).mean(1) for _ in range(8)], 0
    )
    as_good = 1 + (by_chance > cdist(unit, probes).min(0).mean()).sum()
    return float(np.clip(len(unit) / as_good, 1, MOST_CROWDING))


def evidence(
    unit: Float[np.ndarray, "n d"],
    weights: Float[np.ndarray, "n q"],
    noise: Float[np.ndarray, "n q"],
    ways: HoldOuts,
    found: HeldOut,
    in_domain: Float[np.ndarray, "probes q"],
    rival: Rival | None,
    sampled: bool,
) -> Evidence:
    """Sum up the held-out predictions `found`, given the process's variance `in_domain`."""

    def standardised(mean: np.ndarray) -> np.ndarray:
        return np.nanmean((mean - weights) ** 2 / found.variance, axis=1).max(0)

    held_out = disagreement = standardised(found.mean)
    if rival is not None:
        # A rival counts for less the worse it predicts the held-out runs.
        skill = np.minimum(1, held_out / (standardised(rival.held_out) + 1e-300))
        disagreement = np.nan_to_num(skill * (rival.difference**2 / in_domain).mean(0))
    # Known noise is no error of the model's.
    squares = (found.mean - weights) ** 2 * (1 - noise / found.variance)
    return Evidence(
        held_out,
        disagreement,
        np.nanmean(squares[1:], axis=1).sum(0) / in_domain.mean(0),
        np.median(squares[0], axis=0) / in_domain.mean(0),
        len(np.unique(ways[0])),
        sampled,
        crowding(unit),
    )


def variance_scale(found: Evidence, widening: Widening = WIDENING) -> Float[np.ndarray, " q"]:
    """The factor on each component's variance."""
    measured = found.held_out + widening.rival * found.rival
    if found.at_levels.any():
        # A whole level is far harder to predict than any new point, which can mislead by decades.
        most = widening.grid_rival * found.rival + widening.grid_levels * found.at_levels.clip(0)
        measured = np.minimum(measured, most)
    scale = (
        (widening.sampled if found.sampled else widening.optimised)
        * measured
        * (1 + (widening.few_runs / found.runs) ** 3)
        * found.crowding**widening.uneven
    )
    # A trend that passes through few runs or levels claims to know the outputs between them too.
    return np.maximum(scale, widening.beside_runs * found.at_runs)
