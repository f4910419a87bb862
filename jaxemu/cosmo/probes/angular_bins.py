"""The edges of logarithmic angular bins, from a file that gives one angle for each point.

That angle may be a bin's geometric centre, its arithmetic centre or a mean over its pairs of
galaxies. All are evenly spaced in the logarithm, so the spacing cannot tell them apart, though
they differ by up to 11% in KiDS-1000's bins. Two things can:

- Means that were measured differ a little between pairs of source bins, and centres do not.
- Surveys choose round outer edges, such as 0.5' and 300', and only one reading gives those.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

Reading = Callable[[float], float]

# Each possible meaning of the angle, in units of the bin's lower edge, given the ratio r of its two
# edges. The means weight each separation by its number of pairs, which is proportional to it.
_MEANS: dict[str, Reading] = {
    "mean": lambda r: 2 / 3 * (r**3 - 1) / (r**2 - 1),
    "mean logarithm": lambda r: np.exp(r**2 * np.log(r) / (r**2 - 1) - 0.5),
}
_CENTRES: dict[str, Reading] = {"geometric": np.sqrt, "arithmetic": lambda r: (1 + r) / 2}

_ROUNDING = 1e-6  # relative, of angles that were stored in float32
_MAX_MISFIT = 2e-3  # relative, of the angles about even bins
_MAX_LOWERING = 0.25  # of ln(mean) by a survey's boundary, over the bin's squared width in ln
_ALIKE = 5e-3  # relative; readings this close change xi by about as little
# A reading is accepted if arbitrary edges would look as round with less than this probability.
# Measured angles have only two readings to tell apart, so they need less evidence.
_COINCIDENCE = 1e-4
_MEASURED_COINCIDENCE = 1e-2


def edges_around(angles: Float[np.ndarray, " p"]) -> Float[np.ndarray, " edges"]:
    """The bins' edges, or a ValueError if the angles of the points do not determine them."""
    ordered = np.log(np.sort(angles))
    gaps = np.diff(ordered)
    bins = np.split(ordered, 1 + np.flatnonzero(gaps > gaps.max(initial=0) / 4))
    measured = _are_measured(bins)
    first, ratio, precision = _even_bins(bins, measured)

    readings = _MEANS if measured else _CENTRES | _MEANS
    span = np.array([1, ratio ** len(bins)])
    ends = {name: first / reading(ratio) * span for name, reading in readings.items()}
    rounded = {name: [_rounded(edge, precision) for edge in ends[name]] for name in ends}
    chances = {name: low[1] * high[1] for name, (low, high) in rounded.items()}
    best, second = sorted(chances, key=chances.__getitem__)[:2]
    coincidence = _MEASURED_COINCIDENCE if measured else _COINCIDENCE
    if chances[best] < coincidence * min(1, chances[second] / coincidence**0.5):
        (low, _), (high, _) = rounded[best]
        return np.geomspace(low, high, len(bins) + 1)
    if np.ptp(np.log([low for low, _ in ends.values()])) < _ALIKE:
        low, high = ends["mean"]
        return np.geomspace(low, high, len(bins) + 1)
    options = ", ".join(f"{low:.4g} to {high:.4g} ({name})" for name, (low, high) in ends.items())
    raise _undetermined(f"ANG could be any centre or mean of {len(bins)} bins from {options}")


def _are_measured(bins: list[np.ndarray]) -> bool:
    """Whether the angles are measured means, which differ between pairs of source bins.

    Most bins must hold three distinct values, since two could come from two tables' rounding.
    """
    counts = [1 + np.sum(np.diff(own) > _ROUNDING) for own in bins]
    return bool(np.median(counts) >= 3)


def _even_bins(bins: list[np.ndarray], measured: bool) -> tuple[float, float, float]:
    """The first bin's angle, the ratio between bins, and the relative precision of an edge."""
    if len(bins) < (5 if measured else 3):
        raise _undetermined("ANG has too few distinct values")
    places = np.arange(len(bins))
    centres = np.array([own.mean() for own in bins])
    # A survey's boundary removes the wider pairs of a bin, which lowers its mean by an amount that
    # grows with the angle. So the smallest measured angles count most.
    share = np.exp(centres - centres[-1]) if measured else np.zeros(len(bins))
    step, start = np.polyfit(places, centres, 1, w=1 / share if measured else None)
    misfit = centres - (start + step * places)
    lowest = -_MAX_MISFIT - _MAX_LOWERING * step**2 * share
    scatter = max(own.std() / np.sqrt(len(own)) for own in bins[:3]) * len(bins)
    if (misfit > _MAX_MISFIT).any() or (misfit < lowest).any() or scatter > _ALIKE:
        raise _undetermined("ANG is not evenly spaced in the logarithm")
    trusted = misfit[share < 0.1]
    return np.exp(start), np.exp(step), 3 * (abs(trusted).max(initial=0) + scatter) + _ROUNDING


def _rounded(edge: float, precision: float) -> tuple[float, float]:
    """The roundest number within `precision` of `edge`, and the chance of that by accident."""
    step = 10 ** np.floor(np.log10(edge))
    while (chance := 2 * precision * edge / step) < 1:
        if abs((nearest := step * np.round(edge / step)) / edge - 1) <= precision:
            return nearest, chance
        step /= 10
    return edge, 1.0


def _undetermined(reason: str) -> ValueError:
    return ValueError(
        f"it gives no ANGLEMIN and ANGLEMAX, and {reason}, so the angular bins are unknown. "
        "Pass edges_arcmin, from the survey's paper or configuration."
    )
