"""The one interpolator: a cubic spline whose nodes are fixed and whose values may be traced."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemu._jax.precision import einsum, product
from jaxemu.core.stored import Stored

MAX_NODES = 4096  # since the coefficients come from a dense linear solve
_MAX_CELLS = 4096
_NODES_PER_POINT = 4  # with more points than this gives, it pays to tabulate every piece
# The end pieces reach this fraction of the range past the end nodes, so that a node rounded to
# float32 keeps its second derivative.
_MARGIN = 1e-5


class Spline(Stored, kind="spline"):
    """A not-a-knot cubic spline through `nodes`, continued beyond them as straight lines.

    Values at the nodes are turned into B-spline `coefficients` once, by a linear map. The value at
    any point then needs only four of those. Fewer than four nodes give a parabola, a line or a
    constant. A piece is the interval on which the spline is one polynomial.
    """

    nodes: Float[np.ndarray, " n"]
    starts: Float[np.ndarray, " pieces"]  # the left end of each piece
    first: Int[np.ndarray, " pieces"]  # the first coefficient that each piece uses
    polynomials: Float[np.ndarray, "pieces power order"]  # each piece's B-splines, in x - start
    # To find a point's piece, `span` is divided into equal cells, and each cell is bisected.
    cells: Int[np.ndarray, " cells"]  # the piece at the left edge of each cell
    span: tuple[float, float] = eqx.field(static=True)
    halvings: int = eqx.field(static=True)  # the most bisections that any cell needs

    def __init__(self, nodes: Float[ArrayLike, " n"]) -> None:
        x = np.array(nodes, dtype=float)
        if x.ndim != 1 or not x.size or not np.isfinite(x).all() or (np.diff(x) <= 0).any():
            raise ValueError("A spline's nodes must be a vector of finite, increasing numbers.")
        if len(x) > MAX_NODES:
            raise ValueError(f"A spline takes up to {MAX_NODES:,} nodes; got {len(x):,}.")
        self.nodes = x
        self.starts, self.first, self.polynomials = _pieces(x)
        self.span = float(self.starts[0]), float(2 * self.starts[-1] - self.starts[-2])
        count = min(_MAX_CELLS, int(2 * np.ptp(self.span) / np.diff(self.starts).min()))
        pieces = np.searchsorted(self.starts, np.linspace(*self.span, count + 1), "right") - 1
        self.cells = pieces[:-1].astype(np.int32)
        self.halvings = int(np.diff(pieces).max()).bit_length()

    def coefficients(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        """The B-spline coefficients of `values` at the nodes, in the same shape."""
        inverse = np.linalg.inv(self.matrix(self.nodes))
        return np.moveaxis(np.tensordot(values, inverse, (axis, 1)), -1, axis)

    def resample(self, values: np.ndarray, x: Float[np.ndarray, " m"], axis: int = -1) -> Any:
        """NumPy `values` at the nodes, interpolated along `axis` to the points `x`."""
        return np.moveaxis(np.moveaxis(values, axis, -1) @ self.weights(x).T, -1, axis)

    def weights(self, x: Float[Any, " m"]) -> Float[Any, "m n"]:
        """The linear map from the values at the nodes to those at `x`, which may be traced."""
        return product(self.matrix(x), np.linalg.inv(self.matrix(self.nodes)))

    def matrix(self, x: Float[Any, "*points"]) -> Float[Any, "*points n"]:
        """The linear map from coefficients to the values at `x`; NumPy float64 if all is NumPy."""
        xp = self._namespace(x)
        first, weights = self._local(x)
        place = xp.arange(len(self.nodes)).reshape((1,) * x.ndim + (-1,)) - first[..., None]
        terms = (xp.where(place == i, weight[..., None], 0) for i, weight in enumerate(weights))
        return sum(terms, xp.zeros(place.shape))

    def __call__(
        self, coefficients: Float[Array, "*batch rows n"], x: Float[Array, "#rows points"]
    ) -> Float[Array, "*batch rows points"]:
        """The curve of each row of coefficients at its own row of `x`, or at the only row."""
        if self.is_sparse(x):
            first, weights = self._local(x)
            terms = (_pick(coefficients[..., None], first + i)[..., 0] for i in range(len(weights)))
            products = [_ranked(w, term) * term for w, term in zip(weights, terms, strict=True)]
            return sum(products[1:], products[0])
        # Look-ups dominate the cost, and a table of the pieces needs only one for each point.
        # The table leaves out the two straight pieces, which would take many operations to add.
        inside = jnp.where(x < self.starts[1], self.starts[1], x)
        inside = jnp.where(x > self.starts[-1], self.starts[-1], inside)
        piece = jnp.clip(self._find(x) - 1, 0, len(self.starts) - 3)
        *powers, start = jnp.unstack(_pick(self._table(coefficients), piece), axis=-1)
        offset = _ranked(inside, start) - start
        value, slope = jax.jvp(partial(_horner, powers), (offset,), (jnp.ones_like(offset),))
        return value + slope * _ranked(x - inside, start)

    def is_sparse(self, x: Float[Array, "#rows points"]) -> bool:
        """Whether the points are so few that work on every piece would be wasted."""
        return _NODES_PER_POINT * x.shape[-1] < len(self.nodes)

    def sum_of_squares(
        self,
        factors: Float[Array, " r"],
        coefficients: Float[Array, "r rows n"],
        x: Float[Array, "#rows points"],
    ) -> Float[Array, "rows points"]:
        """The sum over r of factor * curve(x)^2, without interpolating each curve.

        On each piece that sum is itself one polynomial, of twice the degree.
        """
        order = self.polynomials.shape[-1]
        padded = jnp.pad(coefficients, ((0, 0), (0, 0), (0, order)))
        products = [coefficients * padded[..., lag : lag - order] for lag in range(order)]
        bands = einsum("r,rznl->znl", factors, jnp.stack(products, -1))
        left, right = np.triu_indices(order)
        gram = bands[:, self.first[:, None] + left, right - left] * (2.0 - (left == right))
        degree = np.eye(2 * order - 1)[np.add.outer(*[np.arange(order)] * 2)]
        pairs = einsum(
            "psm,ptm,stk->pmk", self.polynomials[..., left], self.polynomials[..., right], degree
        )
        table = _with_starts(jnp.unstack((gram[..., None] * pairs).sum(-2), axis=-1), self.starts)
        *powers, start = jnp.unstack(_pick(table, self._find(x)), axis=-1)
        return _horner(powers, x - start)

    def blend(
        self, coefficients: Float[Array, "*batch n columns"], x: Float[Array, " points"]
    ) -> Float[Array, "*batch points columns"]:
        """Interpolate along the last axis but one, so that every column shares the points `x`."""
        if len(x) != 1:
            return einsum("pn,...nc->...pc", self.matrix(x), coefficients)
        # One point reads only four rows, and XLA fuses the slices into their sum.
        first, weights = self._local(x[0])
        row = partial(
            jax.lax.dynamic_index_in_dim, axis=coefficients.ndim - 2, allow_negative_indices=False
        )
        terms = [weight * row(coefficients, first + i) for i, weight in enumerate(weights)]
        return sum(terms[1:], terms[0])

    def _table(self, coefficients: Float[Array, "*rows n"]) -> Float[Array, "*rows pieces order+1"]:
        """For each inner piece, the coefficients of its polynomial and then its start."""
        order = self.polynomials.shape[-1]
        count = len(self.starts) - 2
        windows = [coefficients[..., i : i + count] for i in range(order)]
        columns = [
            sum(_ranked(self.polynomials[1:-1, power, i], w) * w for i, w in enumerate(windows))
            for power in range(order)
        ]
        return _with_starts(columns, self.starts[1:-1])

    def _local(self, x: Any) -> tuple[Any, list[Any]]:
        """The index of the first coefficient that each point uses, and the weights from there."""
        piece = self._find(x)
        offset = x - _take(self.starts, piece)
        table = _take(self.polynomials, piece)
        powers = [table[..., power, :] for power in range(table.shape[-2])]
        weights = _horner(powers, offset[..., None])
        return _take(self.first, piece), [weights[..., i] for i in range(weights.shape[-1])]

    def _find(self, x: Any) -> Any:
        """The index of each point's piece: a look-up of its cell, and then bisection."""
        xp = self._namespace(x)
        low, high = self.span
        count = len(self.cells)
        cell = xp.fmax(xp.fmin((x - low) * (count / (high - low)), count - 1), 0)
        piece = _take(self.cells, cell.astype(np.int32))
        for halving in reversed(range(self.halvings)):
            further = xp.minimum(piece + 2**halving, len(self.starts) - 1)
            piece = xp.where(x >= _take(self.starts, further), further, piece)
        return piece

    def _namespace(self, x: Any) -> Any:
        return np if isinstance(x, np.ndarray) and isinstance(self.nodes, np.ndarray) else jnp


def _with_starts(powers: Sequence[Any], starts: Any) -> Float[Array, "*rows pieces powers+1"]:
    return jnp.stack([*powers, jnp.broadcast_to(starts, powers[0].shape)], axis=-1)


def _take(table: Any, index: Any) -> Any:
    """Rows of `table`, by indices that are known to be in bounds."""
    if isinstance(table, np.ndarray) and not isinstance(index, jax.Array):
        return table[index]
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _pick(
    table: Float[Array, "*batch rows n width"], index: Int[Array, "#rows points"]
) -> Float[Array, "*batch rows points width"]:
    """The entries of each row of `table` at its own row of `index`, or at the only row."""

    def rows(table: Array) -> Array:
        if len(index) == 1:
            return jax.vmap(_take, (0, None))(table, index[0])
        return jax.vmap(_take)(table, index)

    for _ in table.shape[:-3]:
        rows = jax.vmap(rows)
    return rows(table)


def _horner(powers: Any, x: Any) -> Any:
    """A polynomial at `x`, from its coefficients with the constant first."""
    value = powers[-1]
    for power in powers[-2::-1]:
        value = value * x + power
    return value


def _ranked(x: Any, like: Array) -> Array:
    return jax.lax.broadcast_to_rank(x, like.ndim)


def _pieces(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`starts`, `first` and `polynomials`, with a straight piece added at each end."""
    from scipy.interpolate import BSpline, make_interp_spline

    if len(nodes) == 1:
        return nodes + np.arange(3.0), np.zeros(3, np.int32), np.ones((3, 1, 1))
    knots, _, degree = make_interp_spline(nodes, nodes, k=min(3, len(nodes) - 1)).tck
    breaks = np.unique(knots)
    order = degree + 1
    breaks[[0, -1]] += _MARGIN * np.ptp(nodes) * np.array([-1, 1])
    starts = np.concatenate([[2 * breaks[0] - breaks[1]], breaks])
    first = np.clip(np.arange(len(starts)) - 1, 0, len(nodes) - order).astype(np.int32)
    # B-splines that are `order` apart never overlap. A comb is the sum of such a set, and
    # `order` combs hold every polynomial.
    combs = BSpline(knots, np.eye(order)[np.arange(len(nodes)) % order], degree)
    origins = np.maximum(starts, breaks[0])
    taylor = np.stack([combs(origins, p) / (1, 1, 2, 6)[p] for p in range(order)], axis=1)
    taylor[[0, -1], 2:] = 0
    taylor[0, 0] += taylor[0, 1] * (starts[0] - origins[0])
    comb = (first[:, None, None] + np.arange(order)) % order
    return starts, first, np.take_along_axis(taylor, comb, axis=-1)
