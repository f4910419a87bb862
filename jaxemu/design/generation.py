"""From parameter ranges to a design."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import TypeVar

import numpy as np
from jaxtyping import Float

from jaxemu.core.checks import require_integer
from jaxemu.core.progress import progress as progress_bar
from jaxemu.core.space import Space
from jaxemu.design.arrays import orthogonal_array
from jaxemu.design.criteria import AverageDistance, Criterion, Maximin, Projection
from jaxemu.design.hypercubes import (
    Levels,
    hypercube_from_array,
    latin_hypercube,
    on_edges,
    symmetric_hypercube,
)
from jaxemu.design.kriging import Entropy, IntegratedError
from jaxemu.design.search import STAGES, Structure, anneal, best_of, columnwise_pairwise
from jaxemu.fitting.determination import why_undetermined

KINDS = ("hypercube", "symmetric", "orthogonal", "array", "sobol")
CRITERIA: dict[str, Criterion] = {
    "maximin": Maximin(),
    "distance": AverageDistance(),
    "projection": Projection(),
    "entropy": Entropy(),
    "imse": IntegratedError(),
}
SEARCHES = {"anneal": anneal, "columnwise": columnwise_pairwise}

MAX_KRIGING_RUNS = 2_000  # each stage of their search inverts an n x n matrix
MAX_SEARCHED_RUNS = 10_000
MAX_RUNS = 10_000_000
_SPARE_RUNS = 8  # a hypercube with this many more than twice its parameters determines a model
_REDRAWS = 20

_Choice = TypeVar("_Choice")


def generate(
    space: Space,
    n: int,
    seed: int = 0,
    *,
    kind: str = "hypercube",
    criterion: str | Criterion | None = "maximin",
    search: str = "anneal",
    strength: int = 2,
    restarts: int = 1,
    effort: float = 1.0,
    progress: bool = True,
) -> Float[np.ndarray, "n d"]:
    """`n` parameter sets that fill the space, as physical values in the order of `space.names`.

    Args:
        kind: "hypercube" (Latin), "symmetric" (a hypercube that is its own reflection),
            "orthogonal" (a hypercube on an orthogonal array), "array" (the array itself) or
            "sobol" (scrambled; a longer design of the same seed starts with the shorter one).
        criterion: What the search improves in a hypercube: "maximin", "distance", "projection",
            "entropy", "imse", a `Criterion`, or None to leave it random.
        search: "anneal" or "columnwise".
        strength: Of the orthogonal array, 2 or 3.
        restarts: The number of independent searches, of which the best is kept.
        effort: Multiplies the number of exchanges that each search tries.
    """
    if not isinstance(space, Space):
        raise ValueError(f"space must be a jaxemu.Space, not a {type(space).__name__}.")
    require_integer("The number of runs", n, 2, MAX_RUNS)
    require_integer("restarts", restarts, 1, 10_000)
    require_integer("seed", seed, 0, 2**63)
    if not (isinstance(effort, Real) and 0 < float(effort) <= 100):
        raise ValueError(f"effort must be above 0 and at most 100, not {effort!r}.")
    _choose("kind", kind, dict.fromkeys(KINDS))
    improve = _choose("search", search, SEARCHES)
    if not (criterion is None or isinstance(criterion, Criterion)):
        criterion = _choose("criterion", criterion, CRITERIA)

    d, rng = len(space.names), np.random.default_rng(seed)
    if kind == "sobol":
        return space.from_unit(sobol(n, d, rng))
    if n > MAX_SEARCHED_RUNS and (criterion is not None or kind in ("array", "orthogonal")):
        raise ValueError(
            f"Arrays and searches stop at {MAX_SEARCHED_RUNS} runs. For {n}, use the kind "
            '"sobol", or a hypercube with no criterion.'
        )
    if (
        n > MAX_KRIGING_RUNS
        and kind != "array"
        and isinstance(criterion, Entropy | IntegratedError)
    ):
        raise ValueError(f'entropy and imse stop at {MAX_KRIGING_RUNS} runs. Use "maximin".')

    def draw() -> np.ndarray:
        if kind == "array":
            array = orthogonal_array(n, d, strength, rng)
            return (array + 0.5) / (array.max() + 1)
        starts = [_random_start(kind, n, d, strength, rng) for _ in range(restarts)]
        if criterion is None or d == 1:
            return on_edges(starts[0][0])
        trials = int(effort * _trials(criterion, n, d))
        with progress_bar("Searching for a design", restarts * STAGES, progress) as advance:
            found = [
                improve(start, criterion, kept, trials, rng, advance) for start, kept in starts
            ]
        return on_edges(best_of(found, criterion))

    theta = space.from_unit(draw())
    if n < 3 or (kind != "array" and n > 2 * d + _SPARE_RUNS):
        return theta
    # A very small hypercube can fall on a line or a plane by chance.
    for _ in range(_REDRAWS if kind == "hypercube" else 0):
        if why_undetermined(space, theta) is None:
            return theta
        theta = space.from_unit(draw())
    if (reason := why_undetermined(space, theta)) is not None:
        warnings.warn(f"`fit` will refuse this design by itself. {reason}", stacklevel=2)
    return theta


def sobol(n: int, d: int, rng: np.random.Generator) -> Float[np.ndarray, "n d"]:
    """The first n points of a scrambled Sobol sequence in the unit cube."""
    from scipy.stats import qmc  # slow to import

    return qmc.Sobol(d, rng=rng).random_base2((int(n) - 1).bit_length())[:n]


def _choose(option: str, name: str, choices: Mapping[str, _Choice]) -> _Choice:
    if name not in choices:
        raise ValueError(f"Unknown {option} {name!r}. Choose from {', '.join(choices)}.")
    return choices[name]


def _random_start(
    kind: str, n: int, d: int, strength: int, rng: np.random.Generator
) -> tuple[Levels, Structure]:
    if kind == "symmetric":
        return symmetric_hypercube(n, d, rng), Structure(n, symmetric=True)
    if kind == "orthogonal":
        array = orthogonal_array(n, d, strength, rng)
        return hypercube_from_array(array, rng), Structure(n // (array.max() + 1))
    return latin_hypercube(n, d, rng), Structure(n)


def _trials(criterion: Criterion, n: int, d: int) -> float:
    """A fixed amount of work; small designs settle sooner, and large ones get up to 30 times it."""
    affordable = 6e8 / criterion.work(n, d)
    return float(np.clip(affordable, min(20 * n * d, 30 * affordable), 3000 * n * d))
