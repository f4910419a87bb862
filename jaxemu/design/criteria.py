"""Distance criteria for a design in the unit cube (Heitmann et al. 2009, App. A.1).

Each criterion scores a design, lower being better, and tells a search what a change to a few
entries of one column would cost without scoring the design again.
"""

import abc
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.spatial.distance import pdist
from scipy.special import logsumexp

Columns = Float[Array, "d n"]  # a design, transposed so that each parameter is contiguous


class Move(NamedTuple):
    """New values for one column, which differ from the old ones only in `rows`."""

    column: Int[Array, ""]
    values: Float[Array, " n"]
    rows: Int[Array, " r"]
    # How much the pair (row, any point) counts, so that each changed pair counts once in all.
    shares: Float[Array, "r n"]


class Criterion(abc.ABC):
    """A score of a design of shape (n, d) in the unit cube. Lower is better."""

    @abc.abstractmethod
    def __call__(self, design: ArrayLike) -> float: ...

    @abc.abstractmethod
    def work(self, n: int, d: int) -> float:
        """Roughly how many operations `change` takes; it sets the length of a search."""

    @abc.abstractmethod
    def change(self, memory: Any, x: Columns, move: Move) -> Float[Array, ""]:
        """How much the move adds to the score, or to a smooth stand-in that rises with it."""

    def remember(self, x: Columns) -> Any:
        """Whatever `change` needs besides the design."""
        return None

    def update(self, memory: Any, x: Columns, move: Move) -> Any:
        """The memory after the move."""
        return None


@dataclass(frozen=True)
class AverageDistance(Criterion):
    """The power mean of inverse distances (Eq. A2); `p` is their order and `power` is lambda."""

    p: float = 2
    power: float = 1

    def __post_init__(self) -> None:
        if not (1 <= self.p < np.inf and 1 <= self.power < np.inf):
            raise ValueError(f"p and power must be at least 1, not {self.p} and {self.power}.")

    def subspaces(self, d: int) -> list[tuple[int, ...]]:
        return [tuple(range(d))]

    def __call__(self, design: ArrayLike) -> float:
        x = unit_design(design)
        log_means = []
        for axes in self.subspaces(x.shape[1]):
            distances = pdist(x[:, axes], "minkowski", p=self.p) / len(axes) ** (1 / self.p)
            if not distances.all():
                return np.inf
            log_means.append(logsumexp(-self.power * np.log(distances)) - np.log(len(distances)))
        return float(np.exp((logsumexp(log_means) - np.log(len(log_means))) / self.power))

    def work(self, n: int, d: int) -> float:
        subspaces = [axes for axes in self.subspaces(d) if 0 in axes]
        root = 0 if self.power % self.p == 0 else 30
        return n * sum(len(axes) + 8 + root for axes in subspaces)

    def change(self, memory: None, x: Columns, move: Move) -> Float[Array, ""]:
        def gaps(values: Array) -> Array:
            return _power(jnp.abs(values[move.rows, None] - values), self.p)

        companions, sizes = (jnp.asarray(t)[move.column] for t in self._companions(len(x)))
        old, new = gaps(x[move.column]), gaps(move.values)

        def in_subspace(axes: Array, size: Array) -> Array:
            rest = sum((axis != move.column) * gaps(x[axis]) for axis in axes)
            before, after = (
                _power((rest + gap) * (1 / size), -self.power / self.p) for gap in (old, new)
            )
            return jnp.where(old > 0, move.shares * (after - before), 0).sum()

        return jax.vmap(in_subspace)(companions, sizes).sum()

    def _companions(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the other axes of the subspaces that hold it, and their dimensions."""
        subspaces = self.subspaces(d)
        width = max(1, *(len(axes) - 1 for axes in subspaces))
        holding = [[axes for axes in subspaces if c in axes] for c in range(d)]
        padded = [
            [([a for a in axes if a != c] + [c] * width)[:width] for axes in holding[c]]
            for c in range(d)
        ]
        return np.array(padded), np.array([[len(axes) for axes in row] for row in holding], float)


@dataclass(frozen=True)
class Projection(AverageDistance):
    """Eq. A2 averaged over all projections onto each of `dimensions` (Eq. A6).

    The outer power 1 / lambda, which the printed equation lacks, is applied.
    """

    dimensions: tuple[int, ...] = (2,)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "dimensions", tuple(self.dimensions))
        if min(self.dimensions, default=0) < 1:
            raise ValueError(f"dimensions must be positive integers, not {self.dimensions}.")

    def subspaces(self, d: int) -> list[tuple[int, ...]]:
        sizes = sorted({min(size, d) for size in self.dimensions})
        return [axes for size in sizes for axes in combinations(range(d), size)]


@dataclass(frozen=True)
class Maximin(AverageDistance):
    """Minus the smallest distance between two points.

    That alone is blind to most moves, so a search follows Eq. A2 with a high power.
    """

    power: float = 64

    def __call__(self, design: ArrayLike) -> float:
        return -smallest_distance(design, self.p)


def smallest_distance(design: ArrayLike, p: float = 2) -> float:
    """The distance of order p (Eq. A1) between the two closest points of a unit-cube design."""
    return float(pdist(unit_design(design), "minkowski", p=p).min())


def unit_design(design: ArrayLike) -> Float[np.ndarray, "n d"]:
    x = np.asarray(design, dtype=float)
    if x.ndim != 2 or len(x) < 2:
        raise ValueError(f"A design has shape (n, d) with n of at least 2, not {x.shape}.")
    if not (np.abs(x - 0.5) <= 0.5 + 1e-6).all():
        raise ValueError("Criteria score designs in the unit cube: pass space.to_unit(theta).")
    return x


def _power(base: Array, exponent: float) -> Array:
    """Whole and half exponents are many times faster as products than as a general power."""
    if exponent == int(exponent):
        return base ** int(exponent)
    if 2 * exponent == int(2 * exponent):
        return jnp.sqrt(base) ** int(2 * exponent)
    return base**exponent
