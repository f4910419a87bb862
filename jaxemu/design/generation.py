"""From parameter ranges to a design."""

import warnings
from collections.abc import Collection
from numbers import Real

import numpy as np
from jaxtyping import Float

from jaxemu.core.checks import require_integer
from jaxemu.core.progress import progress as progress_bar
from jaxemu.core.space import Space
from jaxemu.design import criteria, hypercubes
from jaxemu.design.arrays import orthogonal_array
from jaxemu.design.criteria import Criterion
from jaxemu.design.search import STAGES, Search, best_of
from jaxemu.fitting.determination import why_undetermined

KINDS = ("hypercube", "symmetric", "orthogonal", "array", "sobol")
CRITERIA: dict[str, Criterion] = {
    "maximin": criteria.Maximin(),
    "distance": criteria.AverageDistance(),
    "projection": criteria.Projection(),
    "entropy": criteria.Entropy(),
    "imse": criteria.IntegratedError(),
}
SEARCHES = {"anneal": Search.anneal, "columnwise": Search.columnwise}

MAX_KRIGING_RUNS = 2_000  # each stage of their search inverts an n x n matrix
MAX_SEARCHED_RUNS = 10_000
MAX_RUNS = 10_000_000
_SPARE_RUNS = 8  # a hypercube with more runs than this plus twice its parameters is not checked
_REDRAWS = 20
_WORK = 6e8  # the operations that one search is given
_TRIALS_PER_ENTRY = (20, 3000)  # the fewest and the most exchanges, for each entry of the design
_MOST_OVERRUN = 30  # to reach the fewest, a large design may take this many times _WORK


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

    The designs and searches are those of Heitmann et al. (2009), Sec. 2.1.1 and Appendix A.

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
    _require_known("kind", kind, KINDS)
    _require_known("search", search, SEARCHES)
    if not (criterion is None or isinstance(criterion, Criterion)):
        _require_known("criterion", criterion, CRITERIA)
        criterion = CRITERIA[criterion]

    d = len(space.names)
    rng = np.random.default_rng(seed)
    if kind == "sobol":
        return space.from_unit(space.spread(sobol(n, d, rng)))
    if n > MAX_SEARCHED_RUNS and (criterion is not None or kind in ("array", "orthogonal")):
        raise ValueError(
            f"Arrays and searches stop at {MAX_SEARCHED_RUNS} runs. For {n}, use the kind "
            '"sobol", or a hypercube with no criterion.'
        )
    is_kriging = isinstance(criterion, criteria.Entropy | criteria.IntegratedError)
    if is_kriging and n > MAX_KRIGING_RUNS and kind != "array":
        raise ValueError(f'entropy and imse stop at {MAX_KRIGING_RUNS} runs. Use "maximin".')

    def draw() -> Float[np.ndarray, "n d"]:
        """One design in the unit cube."""
        if kind == "array":
            array = orthogonal_array(n, d, strength, rng)
            return (array + 0.5) / (array.max() + 1)
        drawn = [_random_start(kind, n, d, strength, rng) for _ in range(restarts)]
        starts, blocks = zip(*drawn, strict=True)
        if criterion is None or d == 1:
            return hypercubes.on_edges(starts[0])
        trials = int(effort * _trials(criterion, n, d))
        with progress_bar("Searching for a design", restarts * STAGES, progress) as advance:
            settings = Search(criterion, trials, blocks[0], kind == "symmetric", rng, advance)
            found = [SEARCHES[search](settings, start) for start in starts]
        return hypercubes.on_edges(best_of(found, criterion))

    theta = space.from_unit(space.spread(draw()))
    if n < 3 or (kind != "array" and n > 2 * d + _SPARE_RUNS):
        return theta
    # A very small hypercube can fall on a line or a plane by chance, and is then drawn again.
    redraws = _REDRAWS if kind == "hypercube" else 0
    while (reason := why_undetermined(space, theta)) is not None and redraws:
        theta = space.from_unit(space.spread(draw()))
        redraws -= 1
    if reason is not None:
        warnings.warn(f"`fit` will refuse this design by itself. {reason}", stacklevel=2)
    return theta


def sobol(n: int, d: int, rng: np.random.Generator) -> Float[np.ndarray, "n d"]:
    """The first n points of a scrambled Sobol sequence in the unit cube."""
    from scipy.stats import qmc  # slow to import

    return qmc.Sobol(d, rng=rng).random_base2((int(n) - 1).bit_length())[:n]


def _require_known(option: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise ValueError(f"Unknown {option} {name!r}. Choose from {', '.join(choices)}.")


def _random_start(
    kind: str, n: int, d: int, strength: int, rng: np.random.Generator
) -> tuple[hypercubes.Levels, int]:
    """A random hypercube of this kind, and the size of the blocks in which its levels may move."""
    if kind == "symmetric":
        return hypercubes.symmetric_hypercube(n, d, rng), n
    if kind == "orthogonal":
        array = orthogonal_array(n, d, strength, rng)
        return hypercubes.hypercube_from_array(array, rng), n // (array.max() + 1)
    return hypercubes.latin_hypercube(n, d, rng), n


def _trials(criterion: Criterion, n: int, d: int) -> float:
    """How many exchanges a search tries: as many as _WORK buys, within limits for each entry."""
    affordable = _WORK / criterion.work(n, d)
    fewest, most = (per_entry * n * d for per_entry in _TRIALS_PER_ENTRY)
    return float(np.clip(affordable, min(fewest, _MOST_OVERRUN * affordable), most))
