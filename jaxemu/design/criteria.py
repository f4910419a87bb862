"""Criteria for a design in the unit cube (Heitmann et al. 2009, Sec. 2.1.1 and App. A.1).

Some measure the distances between the points. Others judge a Gaussian process on them.

Each criterion scores a design, lower being better, and tells a search what a change to a few
entries of one column would cost without scoring the design again.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.spatial.distance import pdist
from scipy.special import logsumexp

from jaxemu._jax.precision import matmul

Columns = Float[Array, "d n"]  # a design, transposed so that each parameter is contiguous
Matrix = Float[Array, "n n"]
Factors = tuple[Float[Array, "n 2r"], Float[Array, "2r n"]]

_NUGGET = 1e-4  # keeps a correlation matrix well enough conditioned for thousands of updates
_ROOT_WORK = 30  # the cost of a fractional power, in the units of `Criterion.work`
_DEFAULT_LENGTH = 0.6  # of the correlation, in diagonals of the cell that each point has to itself


class Move(NamedTuple):
    """New values for one column, which differ from the old ones only in `rows`."""

    column: Int[Array, ""]
    values: Float[Array, " n"]
    rows: Int[Array, " r"]
    # The weight of each pair (changed row, any point), such that every pair counts once in all.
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
        """The `memory`: whatever `change` needs besides the design."""
        return None

    def update(self, memory: Any, x: Columns, move: Move) -> Any:
        """The memory after the move."""
        return None


@dataclass(frozen=True)
class AverageDistance(Criterion):
    """The power mean of the inverse distances between all pairs of points (Eq. A2).

    `p` is the order of the distance (2 is Euclidean), and `power` is the paper's lambda.
    """

    p: float = 2
    power: float = 1

    def __post_init__(self) -> None:
        if not (1 <= self.p < np.inf and 1 <= self.power < np.inf):
            raise ValueError(f"p and power must be at least 1, not {self.p} and {self.power}.")

    def subspaces(self, d: int) -> list[tuple[int, ...]]:
        """The sets of axes in which distances are measured."""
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
        root = 0 if self.power % self.p == 0 else _ROOT_WORK
        return n * sum(len(axes) + 8 + root for axes in subspaces)

    def change(self, memory: None, x: Columns, move: Move) -> Float[Array, ""]:
        def gaps(values: Array) -> Array:
            return _power(jnp.abs(values[move.rows, None] - values), self.p)

        companions, sizes = (jnp.asarray(t)[move.column] for t in self._companions(len(x)))
        old = gaps(x[move.column])
        new = gaps(move.values)

        def in_subspace(axes: Array, size: Array) -> Array:
            rest = sum((axis != move.column) * gaps(x[axis]) for axis in axes)
            before = _power((rest + old) * (1 / size), -self.power / self.p)
            after = _power((rest + new) * (1 / size), -self.power / self.p)
            return jnp.where(old > 0, move.shares * (after - before), 0).sum()

        return jax.vmap(in_subspace)(companions, sizes).sum()

    def _companions(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the other axes of each subspace that holds it, and their dimensions.

        The lists of axes are padded to one length with the column itself, which `change` skips.
        """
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

    Most moves do not change that distance, so a search follows Eq. A2 with a high power.
    """

    power: float = 64

    def __call__(self, design: ArrayLike) -> float:
        return -smallest_distance(design, self.p)


def smallest_distance(design: ArrayLike, p: float = 2) -> float:
    """The distance of order p (Eq. A1) between the two closest points of a unit-cube design."""
    return float(pdist(unit_design(design), "minkowski", p=p).min())


def unit_design(design: ArrayLike) -> Float[np.ndarray, "n d"]:
    """The design as an array, or a ValueError if it is not one in the unit cube."""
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


@dataclass(frozen=True)
class _Kriging(Criterion):
    """A criterion from a Gaussian process with the correlation exp(-|x - x'|^2 / (2 length^2)).

    `length` is in units of the cube's side. By default it is near the spacing of the points.

    A move changes a few rows and columns of the correlation matrix R. So the new inverse and
    determinant follow from Woodbury's identity, in O(n^2) operations.
    """

    length: float | None = None

    def __post_init__(self) -> None:
        if self.length is not None and not 0 < self.length < np.inf:
            raise ValueError(f"length must be positive, not {self.length}.")

    def __call__(self, design: ArrayLike) -> float:
        with jax.enable_x64():
            return float(_score(self, unit_design(design).T))

    @abc.abstractmethod
    def score(self, x: Columns) -> Float[Array, ""]:
        """The score, in JAX."""

    def _length(self, x: Columns) -> float:
        d, n = x.shape
        return self.length or _DEFAULT_LENGTH * d**0.5 * n ** (-1 / d)

    def _correlation(self, rows: Array, x: Columns) -> Array:
        squares = ((rows[:, :, None] - x[:, None]) ** 2).sum(axis=0)
        return jnp.exp(-squares / (2 * self._length(x) ** 2))

    def _matrix(self, x: Columns) -> Matrix:
        return self._correlation(x, x) + _NUGGET * jnp.eye(x.shape[1])

    def _woodbury(self, inverse: Matrix, x: Columns, move: Move) -> tuple[Array, Factors]:
        """The ratio of determinants, and factors of what the move takes from the inverse."""
        left, right = _difference(self._correlation, x, move)
        solved = matmul(inverse, left)
        core = jnp.eye(len(right)) + matmul(right, solved)
        return jnp.linalg.det(core), (solved, jnp.linalg.solve(core, matmul(right, inverse)))


@dataclass(frozen=True)
class Entropy(_Kriging):
    """-ln det R, for the correlation matrix R of the points (Shewry & Wynn 1987)."""

    def score(self, x: Columns) -> Float[Array, ""]:
        return -jnp.linalg.slogdet(self._matrix(x))[1]

    def work(self, n: int, d: int) -> float:
        return 4 * n * (n + 5 * d) + 4000

    def remember(self, x: Columns) -> Matrix:
        return jnp.linalg.inv(self._matrix(x))

    def change(self, memory: Matrix, x: Columns, move: Move) -> Float[Array, ""]:
        return -jnp.log(self._woodbury(memory, x, move)[0])

    def update(self, memory: Matrix, x: Columns, move: Move) -> Matrix:
        return memory - matmul(*self._woodbury(memory, x, move)[1])


@dataclass(frozen=True)
class IntegratedError(_Kriging):
    """The process's variance averaged over the cube, 1 - tr(R^-1 W) (Sacks et al. 1989).

    W holds the integrals of the products of two points' correlation functions, in closed form.
    """

    def score(self, x: Columns) -> Float[Array, ""]:
        inverse, overlaps = self.remember(x)
        return 1 - jnp.sum(inverse * overlaps)

    def work(self, n: int, d: int) -> float:
        return 8 * n * (n + 40 * d) + 4000

    def remember(self, x: Columns) -> tuple[Matrix, Matrix]:
        return jnp.linalg.inv(self._matrix(x)), self._overlap(x, x)

    def change(self, memory: tuple[Matrix, Matrix], x: Columns, move: Move) -> Float[Array, ""]:
        inverse, overlaps = memory
        a, b = self._woodbury(inverse, x, move)[1]
        left, right = _difference(self._overlap, x, move)
        solved = matmul(inverse, left) - matmul(a, matmul(b, left))
        return jnp.sum(b.T * matmul(overlaps, a)) - jnp.sum(right.T * solved)

    def update(self, memory: tuple[Matrix, Matrix], x: Columns, move: Move) -> tuple[Matrix, ...]:
        inverse, overlaps = memory
        inverse = inverse - matmul(*self._woodbury(inverse, x, move)[1])
        return inverse, overlaps + matmul(*_difference(self._overlap, x, move))

    def _overlap(self, rows: Array, x: Columns) -> Array:
        """The rows of W for the points `rows`."""
        length = self._length(x)
        middle = (rows[:, :, None] + x[:, None]) / 2
        inside = np.sqrt(np.pi) * length / 2 * (erf((1 - middle) / length) + erf(middle / length))
        return jnp.sqrt(self._correlation(rows, x)) * inside.prod(axis=0)


def _difference(kernel: Callable[[Array, Columns], Array], x: Columns, move: Move) -> Factors:
    """Two thin factors whose product is the change in a symmetric kernel matrix."""
    moved = x.at[move.column].set(move.values)
    changed = move.shares * (kernel(moved[:, move.rows], moved) - kernel(x[:, move.rows], x))
    chosen = jax.nn.one_hot(move.rows, x.shape[1], dtype=x.dtype)
    return jnp.concatenate([chosen, changed]).T, jnp.concatenate([changed, chosen])


_score = jax.jit(lambda criterion, x: criterion.score(x), static_argnums=0)
