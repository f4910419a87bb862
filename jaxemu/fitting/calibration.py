"""How far to scale a process's variance so that its error bars hold over the whole domain.

The kernel gives the variance its shape, but its size cannot be trusted. Two things measure the
size: the errors on held-out runs, and how far the predictions of a rival, a fit with another kind
of kernel, differ over the domain. The constants of `Widening` then allow for what neither shows.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from jaxemu.fitting.conditioning import Conditioning
from jaxemu.fitting.estimate import TINY, Estimate, Training
from jaxemu.gp.uncertainty import Uncertainty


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
# A larger design may be much denser in a part of the domain, so its runs count by their `coverage`.
EVEN_RUNS = 200
_WITHIN_TWO = 0.9545  # the share of normal errors within two standard deviations


class Evidence(NamedTuple):
    """What the runs say about each component's error, in units of the unscaled variance."""

    held_out: Float[np.ndarray, " q"]  # the mean squared error, in the way that makes it largest
    rival: Float[np.ndarray, " q"]  # the mean squared difference from the rival, over the domain
    at_levels: Float[np.ndarray, " q"]  # the squared error at held-out levels, summed over ways
    at_runs: Float[np.ndarray, " q"]  # the median squared error at held-out runs
    scatter: Float[np.ndarray, " q"]  # the share of the held-out variance that is noise or nugget
    runs: int  # counting near copies once
    sampled: bool  # whether the spread over draws of the hyperparameters adds to the error
    crowding: float  # the design's `crowding`


def calibrate(
    estimate: Estimate,
    conditioning: Conditioning,
    uncertainty: Uncertainty,
    training: Training,
    probes: Float[np.ndarray, "probes d"],
    inflation: float,
    rescale: bool,
) -> tuple[Float[np.ndarray, " q"], Float[np.ndarray, "2 n q"]]:
    """The values of `Uncertainty.scale` and of `Layer.held_out` for the `estimate`'s process.

    Args:
        probes: Points of the unit cube that stand for the domain.
        inflation: A factor on the held-out squared errors.
        rescale: False keeps the size that the kernel gives the variance, as the paper does.
    """
    process, (_, variance), exact = conditioning
    weights = training.weights
    noise = training.group_noise(process.sizes)
    known_noise = process.per_component(noise)
    is_mapped = uncertainty.learned is not None

    held_out = conditioning.held_out.inflated(weights, inflation)

    points = estimate.inputs.on_host(probes)
    anchored = uncertainty.unscaled(process, points)
    if len(uncertainty.anchors) == len(weights) or is_mapped:
        exact = anchored
    # An error map already allows for the design's density.
    is_even = len(weights) <= EVEN_RUNS or is_mapped
    covered = np.ones(len(weights)) if is_even else coverage(training.unit)
    # A run says little about the model's error if its known noise is most of its variance.
    telling = covered[:, None] * np.nan_to_num(1 - known_noise / variance).clip(1e-12)
    telling *= np.isfinite(variance)

    def mean_chi_squared(mean: np.ndarray) -> Float[np.ndarray, " q"]:
        squares = np.nan_to_num((mean - weights) ** 2 / variance)
        if len(weights) <= EVEN_RUNS:
            return ((telling * squares).sum(1) / (telling.sum(1) + TINY)).max(0)
        # Many runs show the tail of the errors, so two error bars can be made to hold their share.
        edge = np.quantile(squares, _WITHIN_TWO, 1, weights=telling + TINY, method="inverted_cdf")
        return edge.max(0) / 4

    chi_squared = disagreement = mean_chi_squared(held_out.mean)
    if (rival := estimate.rival) is not None:
        of_rival = rival.process(training).mean(rival.inputs.on_host(probes))
        # A rival counts for less the worse it predicts the held-out runs.
        skill = chi_squared / (mean_chi_squared(rival.held_out(training).mean) + TINY)
        squares = (of_rival - process.mean(points)) ** 2
        disagreement = np.nan_to_num(skill.clip(max=1) * (squares / exact).mean(0))
        if process.network is not None:  # the rival has none, so it cannot vouch for this part
            disagreement = np.maximum(disagreement, chi_squared)

    # The part of an error that is known noise is not the model's.
    squares = (held_out.mean - weights) ** 2 * (1 - known_noise / held_out.variance)
    white = process.per_component(noise + process.hyper.white(len(weights))[:, None])
    scale = held_out_scale = np.ones(weights.shape[1])
    if rescale:
        evidence = Evidence(
            held_out=chi_squared,
            rival=disagreement,
            at_levels=np.nanmean(squares[1:], axis=1).sum(0) / exact.mean(0),
            at_runs=np.median(squares[0], axis=0) / exact.mean(0),
            scatter=(white / held_out.variance[0]).mean(0),
            runs=len(np.unique(training.hold_outs[0])),
            sampled=estimate.draws is not None,
            crowding=1.0 if is_mapped else crowding(training.unit[covered > 0]),
        )
        scale = variance_scale(evidence)
        # A fit that lacks some of the runs does worse than the whole one, and its bars must say so.
        held_out_scale = np.maximum(scale, chi_squared)

    mean, variance = held_out.hardest()
    std = np.sqrt(held_out_scale * np.maximum(variance - known_noise, 0))
    return scale * (exact / anchored).mean(0), np.array([mean, std])


def coverage(unit: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
    """For each run, how many of 8,192 random points in the domain have no nearer run."""
    points = np.random.default_rng(2009).random((8192, unit.shape[1]))
    return np.bincount(KDTree(unit).query(points)[1], minlength=len(unit)).astype(float)


def crowding(unit: Float[np.ndarray, "n d"]) -> float:
    """How many times fewer random runs would fill the domain as well, from 1 to MOST_CROWDING.

    Runs on lines or in clusters predict each other well, and so make the error bars too small.
    """
    rng = np.random.default_rng(2009)
    probes = rng.random((256, unit.shape[1]))
    # Entry i is the mean distance from a probe to the nearest of i + 1 random runs, over 8 trials.
    by_chance = np.mean(
        [np.minimum.accumulate(cdist(rng.random(unit.shape), probes)).mean(1) for _ in range(8)], 0
    )
    equivalent_runs = 1 + (by_chance > cdist(unit, probes).min(0).mean()).sum()
    return float(np.clip(len(unit) / equivalent_runs, 1, MOST_CROWDING))


def variance_scale(found: Evidence, widening: Widening = WIDENING) -> Float[np.ndarray, " q"]:
    """The factor on each component's variance.

    It is the measured size of the errors, times an overall constant, and times two factors that
    widen the bars for few runs and for a crowded design.
    """
    measured = found.held_out + widening.rival * found.rival
    if found.at_levels.any():
        # On a grid, a held-out level is far harder to predict than a new point. That can overstate
        # the error by orders of magnitude, so it is capped.
        most = widening.grid_rival * found.rival + widening.grid_levels * found.at_levels.clip(0)
        measured = np.minimum(measured, most)
    scale = (
        (widening.sampled if found.sampled else widening.optimised)
        * measured
        * (1 + (widening.few_runs / found.runs) ** 3)
        * found.crowding**widening.uneven
    )
    # Scatter is as large at a new point as at a held-out run, so no constant may shrink it.
    scale = np.maximum(scale, found.scatter * measured.clip(max=found.held_out))
    # A trend that passes through few runs or levels has almost no variance between them either, so
    # the errors at held-out runs set a floor.
    return np.maximum(scale, widening.beside_runs * found.at_runs)
