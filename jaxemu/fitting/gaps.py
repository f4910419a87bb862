"""Missing values, and values so noisy that they are nearly missing.

Principal components need a whole matrix. So each gap is filled, and the error of the filled value
becomes its known noise. Two things predict a gap: the same output in the other runs (`pilot`), and
the run's other outputs (`completion`).

Outputs that many runs lack are kept out of the others' basis, in `tiers`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import binom

from jaxemu.fitting import pilot
from jaxemu.fitting.completion import completed
from jaxemu.fitting.estimate import TINY
from jaxemu.gp.hold_outs import neighbourhoods

# A value is filled as a gap is if its noise is this many times that of its output's better values.
NEARLY_MISSING = 4.0
TIER_RATIO = 0.7  # an output joins a tier if it has this share of the runs of the fullest one there
_BEYOND_CHANCE = 3.0  # gaps are uneven if a sign of that is this many times what chance would give

_BY_CHANCE = 1e-3  # how often gaps at random may set the whole outputs apart
_MOST_BLOCKS = 4

_LEAST_NEW = 0.25  # of the information in a guess, this share at least is taken to be new
_IGNORED = 1e4  # the noise that makes a value count for nothing, over its output's spread
_DOUBT = 5.0  # a guess outweighs a measured value only if its error is this many times smaller
_NEGLIGIBLE = 0.1  # a guess is as good as a value if its error is this share of the emulator's


class Filled(NamedTuple):
    """Flat, transformed outputs with no gaps."""

    values: Float[np.ndarray, "n m"]
    noise: Float[np.ndarray, "n m"] | None  # its standard deviation
    # The same for an output that is fitted alone, when a guess tells nothing that its runs do not
    own_noise: Float[np.ndarray, "n m"] | None


def empty_outputs(present: Bool[np.ndarray, "n m"], parameters: int) -> Bool[np.ndarray, " m"]:
    """The outputs with too few values to fit: those that most runs lack must fix a plane."""
    return present.sum(0) < max(3, min(parameters + 2, len(present) / 2))


def by_fullness(present: Bool[np.ndarray, "n m"]) -> list[Bool[np.ndarray, " m"]]:
    """The outputs that have values, in sets that like numbers of runs hold, the fullest first.

    Gaps that fall at random leave one set.
    """
    if present.all():  # spares sorting the patterns of millions of outputs
        return [present[0].copy()]
    runs = len(present)
    counts = present.sum(0)
    left = counts > 0
    whole = counts == runs
    found = []
    chance = (counts[left].mean() / runs) ** runs  # that an output escapes gaps at random
    if binom.sf(whole.sum() - 1, left.sum(), chance) < _BY_CHANCE:
        found.append(whole)
        left = left & ~whole
    while left.any():
        # A few blocks of outputs, each from runs of its own, may have no runs in common.
        patterns, block, sizes = np.unique(
            present[:, left], axis=1, return_inverse=True, return_counts=True
        )
        if len(sizes) <= _MOST_BLOCKS and sizes.mean() >= 2:
            found.append(left.copy())
            found[-1][left] = block == patterns.sum(0).argmax()
            left = left & ~found[-1]
            continue
        share = counts[left].mean() / runs
        is_uneven = np.ptp(counts[left]) > 3 * _BEYOND_CHANCE * np.sqrt(runs * share * (1 - share))
        is_uneven |= counts[left].var() > _BEYOND_CHANCE * runs * share * (1 - share)
        found.append(left & (counts >= is_uneven * TIER_RATIO * counts[left].max()))
        left = left & ~found[-1]
    return found


def filled(
    unit: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, "n m"],
    noise: Float[np.ndarray, "n m"] | None,
    helpers: Float[np.ndarray, "n h"],
) -> Filled:
    """The outputs `y` without gaps. `helpers` are further outputs, which serve only to predict."""
    missing = np.isnan(y)
    weak = missing.copy()
    if noise is not None:
        usual = np.nanquantile(np.where(missing, np.nan, noise), 0.25, axis=0, method="higher")
        weak |= noise > NEARLY_MISSING * usual
        weak = np.where((~weak).sum(0) < 3, missing, weak)
    if not weak.any():
        return Filled(y, noise, noise)

    # In units of each output's largest value, no square can overflow.
    known = np.where(weak, np.nan, y)
    size = np.nanmax(abs(known), axis=0) + TINY
    std = np.zeros_like(y) if noise is None else np.minimum(noise, _IGNORED**2 * size) / size
    known = known / size
    helpers = helpers / (np.nan_to_num(abs(helpers)).max(0) + TINY)
    guess, variance, left = _predicted(unit, np.c_[known, helpers])[..., : y.shape[1]]

    # A weak value and its guess are averaged by their precisions.
    doubted = _DOUBT**2 * variance
    trust = np.where(missing, 0.0, doubted / (doubted + std**2 + TINY))
    averaged = (1 - trust) * size * guess + trust * np.nan_to_num(y)
    # The other runs' part in a guess is not new information, so it must not lower the noise. But
    # a component mixes outputs, and one gap should not cost it the whole run.
    variance = np.where(left < _NEGLIGIBLE**2, 0.0, variance / np.maximum(1 - left, _LEAST_NEW))
    shared = np.sqrt((trust * std) ** 2 + (1 - trust) ** 2 * variance)
    ignored = _IGNORED * np.nanstd(known, axis=0)
    own = np.where(missing, ignored, np.minimum(std, ignored))
    # A run with no good value is guessed from the other runs alone.
    shared = np.where(weak, np.where(weak.all(1, keepdims=True), own, shared), std)
    return Filled(np.where(weak, averaged, y), size * shared if shared.any() else None, size * own)


def _predicted(unit: np.ndarray, y: Float[np.ndarray, "n m"]) -> Float[np.ndarray, "3 n m"]:
    """Each gap's value and variance, and the share of variance that the other outputs leave."""
    found = np.ones((3, *y.shape))
    found[0] = np.where(np.isnan(y), np.nanmean(y, axis=0), y)
    found[1] = np.nanvar(y, axis=0)
    for rows in neighbourhoods(unit, pilot.MOST_RUNS):
        columns = np.flatnonzero((~np.isnan(y[rows])).sum(0) >= 3)
        if np.isnan(part := y[np.ix_(rows, columns)]).any():
            found[np.ix_(np.arange(3), rows, columns)] = _in_neighbourhood(unit[rows], part)
    return found


def _in_neighbourhood(unit: np.ndarray, y: np.ndarray) -> Float[np.ndarray, "3 n m"]:
    """`_predicted`, for few enough runs that the pilot can take them all."""
    alone = pilot.regress(unit, y)
    # In units of its own error, a noisy output has little say in the others' gaps.
    size = alone.error + 1e-12 * abs(alone.filled).max(0) + TINY
    values, left = completed(alone.filled / size, np.isnan(y), alone.variance / size / size)
    return np.array([size * values, left * alone.variance, left])
