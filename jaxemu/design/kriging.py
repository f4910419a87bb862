"""Criteria that judge a design by a Gaussian process on it (Heitmann et al. 2009, Sec. 2.1.1).

The correlation is exp(-|x - x'|^2 / (2 length^2)). A move changes a few rows and columns of the
correlation matrix R, so its inverse and determinant follow from Woodbury's identity in O(n^2).
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.precision import matmul
from jaxemu.design.criteria import Columns, Criterion, Move, unit_design

Matrix = Float[Array, "n n"]
Factors = tuple[Float[Array, "n 2r"], Float[Array, "2r n"]]

# Keeps R well enough conditioned for thousands of Woodbury updates in a row.
_NUGGET = 1e-4


@dataclass(frozen=True)
class _Kriging(Criterion):
    """`length` is in units of the cube's side; by default it is near the spacing of the points."""

    length: float | None = None

    def __post_init__(self) -> None:
        if self.length is not None and not 0 < self.length < np.inf:
            raise ValueError(f"length must be positive, not {self.length}.")

    def __call__(self, design: ArrayLike) -> float:
        with jax.enable_x64():
            return float(_score(self, unit_design(design).T))

    def score(self, x: Columns) -> Float[Array, ""]:
        raise NotImplementedError

    def _length(self, x: Columns) -> float:
        d, n = x.shape
        return self.length or 0.6 * d**0.5 * n ** (-1 / d)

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
    """-ln det R (Shewry & Wynn 1987)."""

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

    def update(
        self, memory: tuple[Matrix, Matrix], x: Columns, move: Move
    ) -> tuple[Matrix, Matrix]:
        inverse, overlaps = memory
        return (
            inverse - matmul(*self._woodbury(inverse, x, move)[1]),
            overlaps + matmul(*_difference(self._overlap, x, move)),
        )

    def _overlap(self, rows: Array, x: Columns) -> Array:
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
