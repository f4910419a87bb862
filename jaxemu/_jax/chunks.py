"""Large batches in pieces that stay in the processor's cache."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import subjaxprs

from jaxemu._jax.tracing import on_cpu

# The most rows in a piece, and the most bytes in any one array that it makes
CPU_PIECE = (128, 2**21)
ACCELERATOR_PIECE = (2**16, 2**31)
FEWEST_ROWS = 8  # each piece reads the whole model
MOST_BLOCKS = 16  # a gradient copies the whole result once for each


def vmap_in_chunks(function: Callable[..., Any], *batched: Any) -> Any:
    """`jax.vmap(function)(*batched)`, with little memory beyond the result."""
    rows = len(jax.tree.leaves(batched)[0])
    if rows <= FEWEST_ROWS:
        return jax.vmap(function)(*batched)

    # Each piece draws on one lane of rows for each device, so a sharded batch stays where it is.
    lanes = math.gcd(rows, jax.device_count())
    length, in_lanes = rows // lanes, _split(batched, 0, lanes)

    @jax.jit  # traced once for each size
    def piece(own: Any) -> Any:
        return _split(jax.vmap(function)(*_merged(own, 0)), 0, lanes)

    def traced(size: int) -> Any:
        return piece.trace(jax.tree.map(lambda leaf: leaf[:, :size], in_lanes))

    most, budget = CPU_PIECE if on_cpu() else ACCELERATOR_PIECE
    pieces, size = _block(length, most / lanes)
    if (widest := _widest(traced(size).jaxpr.jaxpr, lanes * size)) > budget:
        pieces, size = _block(length, max(FEWEST_ROWS / lanes, size * budget / widest))
    if size == length:
        return _merged(piece(in_lanes), 0)
    empty = jax.tree.map(partial(_room, jax.tree.leaves(in_lanes)[0]), traced(size).out_info)
    return _merged(_filled(empty, piece, in_lanes, pieces, size), 0)


def _block(length: int, most: float) -> tuple[int, int]:
    """The number of pieces in a block, and the rows in a piece, which leave little over."""
    most = max(most, 1)
    span = length / min(MOST_BLOCKS, math.ceil(length / most))
    pieces = math.ceil(span / most)
    return pieces, math.ceil(span / pieces)


def _filled(empty: Any, piece: Callable[[Any], Any], in_lanes: Any, pieces: int, size: int) -> Any:
    """Block by block. One that would overrun starts earlier, so that nothing needs padding."""
    take, put = jax.lax.dynamic_slice_in_dim, jax.lax.dynamic_update_slice_in_dim
    span, swapped = pieces * size, partial(jax.tree.map, lambda leaf: leaf.swapaxes(0, 1))

    def fill(index: jax.Array, results: Any) -> Any:
        block = jax.tree.map(lambda leaf: take(leaf, index * span, span, 1), in_lanes)
        new = _merged(swapped(jax.lax.map(piece, swapped(_split(block, 1, pieces)))), 1)
        return jax.tree.map(lambda full, part: put(full, part, index * span, 1), results, new)

    length = jax.tree.leaves(in_lanes)[0].shape[1]
    return jax.lax.fori_loop(0, math.ceil(length / span), fill, empty)


def _split(tree: Any, axis: int, parts: int) -> Any:
    def split(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])

    return jax.tree.map(split, tree)


def _merged(tree: Any, axis: int) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, axis, axis + 2), tree)


def _room(in_lanes: jax.Array, piece: jax.ShapeDtypeStruct) -> jax.Array:
    """An array for the results of every piece. On a mesh it takes its sharding from the rows."""
    shape = in_lanes.shape[:2] + piece.shape[2:]
    if jax.typeof(in_lanes).sharding.mesh.empty:
        return jax.lax.empty(shape, piece.dtype)
    marks = jax.lax.stop_gradient(in_lanes.sum(range(2, in_lanes.ndim))).astype(piece.dtype)
    return jax.lax.broadcast_in_dim(marks, shape, (0, 1))


def _widest(program: Any, rows: int) -> int:
    """The bytes in the largest array of a program that has an axis of `rows`."""
    arrays = [variable.aval for equation in program.eqns for variable in equation.outvars]
    own = [x.size * x.dtype.itemsize for x in arrays if rows in getattr(x, "shape", ())]
    return max([0, *own, *(_widest(inner, rows) for inner in subjaxprs(program))])


def over_rows(function: Callable[[Any], Any], theta: Any) -> Any:
    """Apply `function` to each last-axis row of `theta`, keeping the leading axes."""
    batch = jax.tree.leaves(theta)[0].shape[:-1]
    if not batch:
        return function(theta)
    rows = jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), theta)
    results = vmap_in_chunks(function, rows)
    return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), results)
