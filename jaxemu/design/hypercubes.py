"""Random Latin hypercubes, and checks of a design's structure (Heitmann et al. 2009, Sec. 2.1.1).

A design is held as integer levels counted from 0. The checks take any increasing coding of them.
"""

from itertools import combinations

import numpy as np
from jaxtyping import ArrayLike, Float, Int

Levels = Int[np.ndarray, "n d"]


def latin_hypercube(n: int, d: int, rng: np.random.Generator) -> Levels:
    """Each column is a random permutation of the n levels."""
    return rng.random((n, d)).argsort(axis=0)


def symmetric_hypercube(n: int, d: int, rng: np.random.Generator) -> Levels:
    """A Latin hypercube that holds each row's reflection through the centre (Eq. 4)."""
    low = latin_hypercube(n // 2, d, rng)
    half = np.where(rng.random(low.shape) < 0.5, low, n - 1 - low)
    return np.concatenate([half, np.full((n % 2, d), n // 2), n - 1 - half])


def hypercube_from_array(array: Levels, rng: np.random.Generator) -> Levels:
    """Spread each level of an orthogonal array over its own block of finer levels (Eq. 2)."""
    return (array + rng.random(array.shape)).argsort(axis=0).argsort(axis=0)


def on_edges(levels: Levels) -> Float[np.ndarray, "n d"]:
    """Place a hypercube in the unit cube with its outer levels on the faces (Eq. 3)."""
    return levels / (len(levels) - 1)


def is_latin_hypercube(design: ArrayLike) -> bool:
    """Whether each column takes n equally spaced values, once each."""
    steps = np.diff(np.sort(design, axis=0), axis=0)
    return bool((steps > 0).all() and np.allclose(steps / steps[0], 1, atol=1e-3))


def is_symmetric(design: ArrayLike) -> bool:
    """Whether the reflection of each row through the centre is also a row."""
    levels = _ranks(design)
    return sorted(levels.tolist()) == sorted((levels.max(axis=0) - levels).tolist())


def is_orthogonal_array(design: ArrayLike, strength: int, levels: int | None = None) -> bool:
    """Whether any `strength` columns hold every combination of levels equally often.

    Give `levels` to check the array beneath a hypercube: each column is first cut into that
    many blocks.
    """
    array = _ranks(design)
    if levels is not None:
        array = array * levels // (array.max(axis=0) + 1)
    cells = (array.max() + 1,) * strength
    counts = (
        np.bincount(np.ravel_multi_index(columns, cells), minlength=np.prod(cells))
        for columns in combinations(array.T, strength)
    )
    return strength <= array.shape[1] and all(np.ptp(count) == 0 for count in counts)


def _ranks(design: ArrayLike) -> Levels:
    """Each entry's level: its rank among the distinct values of its column."""
    return np.stack([np.unique(c, return_inverse=True)[1] for c in np.asarray(design).T], axis=1)
