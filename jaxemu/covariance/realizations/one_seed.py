"""Refusing single mocks whose residuals are not scatter.

If every run has the same seed, its noise is a smooth function of the parameters, and the mean takes
it all. What is left is the error of the interpolation and the rounding of the numbers, and a
covariance of those would be far too small. An independent suite with too few points to follow its
mean looks the same, and is no more use. scripts/check_one_seed.py shows the thresholds' margins.
"""

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from jaxemu.covariance.realizations.absorption import MOST_ABSORBED
from jaxemu.covariance.realizations.mocks import SMALLEST_VARIANCE

_LEADING_MODES = 16  # over which `error_share` is averaged
MOSTLY_ERROR = 0.4  # an `error_share` that is refused
DOUBTFUL = 0.3  # and one that gets a warning
_ROUNDING = 3.0  # a variance under this many times that of rounding is put down to it
_FINE_STEP = 0.01  # of a bin's spread; a coarser step is that of counts, and not rounding
_MOST_DIGITS = 9
CROWDED = 0.78  # a lower `crowding` is refused
_NEIGHBOUR = 3  # so seeds that serve up to three points are left for `find_seeds` to weigh
_PROBES = 256
_MOST_REPEATS = 0.25  # the share of values that repeat others, above which they are small counts

_CAUSE = (
    "That happens when the runs all share one random seed, and such a suite holds no information "
    "on the covariance: give each design point a seed of its own."
)


class NoScatterError(ValueError):
    """The single mocks cannot measure a covariance."""


def error_share(seen: Float[np.ndarray, " p"]) -> float:
    """The share of the held-out variance that is the mean's error, in the modes that have most."""
    return float(np.sort(seen)[-_LEADING_MODES:].mean())


def require_scatter(seen: Float[np.ndarray, " p"]) -> None:
    """Refuse residuals that are largely the mean's error. `seen` is as in `Absorption`."""
    if error_share(seen) > MOSTLY_ERROR:
        raise NoScatterError(
            "The mocks change smoothly from one design point to the next, and their scatter "
            f"cannot be told from the error of the fitted mean. {_CAUSE} If the seeds do "
            "differ, there are too few points to follow the mean: run more, or give `mean`."
        )


def why_doubtful(seen: Float[np.ndarray, " p"]) -> str | None:
    """A warning for residuals that come near to being refused, over all or in some mode."""
    if error_share(seen) < DOUBTFUL and seen.max() < MOST_ABSORBED:
        return None
    return (
        "In some combinations of the bins, the fitted mean's error is as large as the mocks' "
        "scatter, so the covariance there is poorly measured. Check that each design point has a "
        "random seed of its own. If so, run more points, or give `mean`."
    )


def require_full_rank(
    y: Float[np.ndarray, "n p"], residuals: Float[np.ndarray, "n p"], logarithmic: bool
) -> None:
    """Refuse residuals in which a bin adds nothing, or only rounding, to the bins before it."""
    own = np.diag(np.linalg.qr(residuals, mode="r")) ** 2 / len(y)
    step = _rounding_step(y)
    step = np.where(step < _FINE_STEP * y.std(0), step, 0) / (y if logarithmic else 1)
    rounding = _ROUNDING * (step**2).mean(0) / 12
    empty = np.flatnonzero(own <= np.maximum(SMALLEST_VARIANCE * (residuals**2).mean(0), rounding))
    if len(empty) >= len(own) / 2:
        raise NoScatterError(
            f"About a smooth mean, {len(empty)} of the {len(own)} bins have no scatter of their "
            f"own beyond rounding. {_CAUSE}"
        )
    if len(empty):
        raise NoScatterError(
            f"About a smooth mean, bins {empty.tolist()} are linear combinations of earlier bins, "
            "to within rounding. If they were derived from those, drop them. Otherwise they have "
            f"no scatter. {_CAUSE}"
        )


def crowding(scatter: Float[np.ndarray, "n p"]) -> float:
    """The angle from a mock to its near neighbours, over that of Gaussian mocks.

    Each bin is first made Gaussian by its ranks, so that skewed mocks do not look crowded.
    """
    scores = ndtri((scatter.argsort(0).argsort(0) + 0.5) / len(scatter))
    gaussian = np.random.default_rng(0).normal(size=scores.shape) @ np.linalg.qr(scores).R

    def angle(rows: np.ndarray) -> float:
        directions = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)
        distances = cdist(directions[:: 1 + len(rows) // _PROBES], directions)
        return float(np.median(np.partition(distances, _NEIGHBOUR, axis=1)[:, _NEIGHBOUR]))

    return angle(scores) / angle(gaussian)


def require_many_seeds(y: Float[np.ndarray, "n p"], scatter: Float[np.ndarray, "n p"]) -> None:
    """Refuse mocks that take their seeds from a small pool, of which the mean absorbs a part."""
    # Small counts repeat by chance, and in one or two bins any mocks lie close together.
    repeats = (np.diff(np.sort(y, axis=0), axis=0) == 0).mean() > _MOST_REPEATS
    if y.shape[1] > 2 and not repeats and crowding(scatter) < CROWDED:
        raise NoScatterError(
            "About their mean, the mocks fall into groups of near copies, so the runs share a few "
            "random seeds. A fitted mean cannot be told from those: give each design point a seed "
            "of its own, or give `mean`."
        )


def _rounding_step(y: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n p"]:
    """The spacing of the numbers, if a bin was stored in float32 or printed with few digits."""
    with np.errstate(over="ignore"):
        single = y.astype(np.float32)
    step = np.where((single == y).all(0), np.spacing(abs(single)), np.spacing(abs(y)))
    decade = 10 ** np.floor(np.log10(np.where(y == 0, 1, abs(y))))
    for digits in range(_MOST_DIGITS):
        # A format has a fixed number of significant digits, or else of decimal places.
        for unit in (decade * 10.0**-digits, np.full_like(y, 10.0**-digits)):
            multiples = y / unit
            whole = (abs(multiples - multiples.round()) < 1e-5) & (abs(multiples) < 1e10)
            step = np.where(whole.all(0) & (y != 0), np.maximum(step, unit), step)
    return step
