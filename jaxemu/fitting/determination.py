"""Whether a design can determine a model over its domain.

If a polynomial of low degree vanishes at every run, any multiple of it can be added to the outputs
without changing one run. Neither a fit nor its validation could ever see that.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.polynomial import legendre

from jaxemu.core.space import Space
from jaxemu.gp.hold_outs import near_copies

# A polynomial counts as unseen if its rms over the runs is under this fraction of its rms over the
# domain. scripts/calibrate_error_bars.py shows that error bars hold on designs that pass.
LEAST_SEEN = 0.01
_BY_CHANCE = 1e-5  # how often a random design may look degenerate to one check
_MOST_TERMS = 250  # the quadratic in all the parameters is checked only up to this size


def why_undetermined(space: Space, theta: Float[np.ndarray, "n d"]) -> str | None:
    """What the runs leave unknown and what to do about it, or None for a sound design.

    The polynomials are tried from the simplest, so that the message names the simplest fault. Each
    is tried only if there are more runs than it has terms.
    """
    unit = space.to_unit(theta)
    unit = unit[np.unique(near_copies(unit))]
    runs, dimensions = unit.shape
    if runs < 3:
        return (
            f"The runs lie at only {runs} distinct points, and a fit needs 3 or more. Spread them "
            "over the domain, as `jaxemu.design.generate` does."
        )
    # Legendre polynomials have unit rms over the domain and are uncorrelated there.
    _, line, curve = np.moveaxis(legendre.legvander(2 * unit - 1, 2) * np.sqrt([1, 3, 5]), -1, 0)
    # A parabola in one parameter
    for i, name in enumerate(space.names):
        if runs >= 5 and _unseen([line[:, i], curve[:, i]]) is not None:
            return _too_few_values(name, unit[:, i])
    # A plane through all the parameters
    if (plane := _unseen(list(line.T))) is not None:
        return _related(_named(space, abs(plane)))
    if runs < 5:
        return None
    # A hyperbola in two parameters, and then any conic
    for i, j in itertools.combinations(range(dimensions), 2):
        terms = [line[:, i], line[:, j], line[:, i] * line[:, j]]
        pair = [space.names[i], space.names[j]]
        if _unseen(terms) is not None and _on_a_cross(unit[:, [i, j]]):
            return (
                f"The design never varies {' and '.join(pair)} together, so it cannot determine "
                "how they act together. Add runs in which all the parameters change at once, as "
                "those of `jaxemu.design.generate` do."
            )
        if runs >= 9 and _unseen([*terms, curve[:, i], curve[:, j]]) is not None:
            return _related(pair)
    # A quadratic in all the parameters
    first, second = np.triu_indices(dimensions, 1)
    if 2 * dimensions + len(first) <= min(runs / 2, _MOST_TERMS):
        quadric = _unseen([*line.T, *curve.T, *(line[:, first] * line[:, second]).T])
        if quadric is not None:
            each = np.eye(dimensions)
            in_term = np.r_[each, each, each[first] + each[second]]  # the parameters of each term
            return _related(_named(space, abs(quadric) @ in_term))
    return None


def _unseen(terms: Sequence[np.ndarray]) -> np.ndarray | None:
    """The coefficients of a sum of the terms that is nearly constant over the runs, or None."""
    values = np.column_stack([np.ones_like(terms[0]), *terms])
    runs, count = values.shape
    _, rms, combinations = np.linalg.svd(values / np.sqrt(runs), full_matrices=False)
    # With few runs to spare, some sum is small by chance.
    spare = max(runs - count, 0) + 1
    limit = min(LEAST_SEEN, _BY_CHANCE ** (1 / spare) / count)
    return combinations[-1, 1:] if rms[-1] < limit else None


def _on_a_cross(unit: Float[np.ndarray, "n 2"]) -> bool:
    """Whether every run has one of the two parameters within 5% of its range of its median."""
    return bool((abs(unit - np.median(unit, axis=0)).min(1) < 0.05).all())


def _named(space: Space, shares: Float[np.ndarray, " d"]) -> list[str]:
    """The parameters with more than a tenth of the largest share in a polynomial."""
    return [space.names[i] for i in np.flatnonzero(shares > 0.1 * shares.max())]


def _too_few_values(name: str, unit: Float[np.ndarray, " n"]) -> str:
    if np.ptp(unit) < 0.5:
        return (
            f"The runs cover only {np.ptp(unit):.0%} of the range of {name}, so they cannot "
            "determine the model over the rest. Narrow the range to the runs, or add runs."
        )
    return (
        f"The design holds little more than two values of {name}, so it cannot determine how the "
        "outputs curve between them. Add runs at other values, or fit one model for each value."
    )


def _related(names: Sequence[str]) -> str:
    return (
        f"In this design {', '.join(names)} do not vary independently over their ranges, so it "
        "cannot determine the model away from the runs. Leave out a parameter that follows from "
        "the others, narrow the ranges to the runs, or add runs from `jaxemu.design.generate`."
    )
