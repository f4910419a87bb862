"""Large batches, evaluated in chunks that stay in the processor's cache.

The rows are first split into one shard for each device. A chunk takes some rows from every shard,
so a sharded batch stays where it is. Chunks are grouped into a few blocks, each of which is copied
into the result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import subjaxprs

from jaxemu._jax.tracing import on_cpu

# The most rows in a chunk, and the most bytes in any one array that it makes
CPU_CHUNK = (128, 2**21)
ACCELERATOR_CHUNK = (2**16, 2**31)
FEWEST_ROWS = 8  # each chunk reads the whole model, so a smaller one gains nothing
MOST_BLOCKS = 16  # a gradient copies the whole result once for each block


def vmap_in_chunks(function: Callable[..., Any], *batched: Any) -> Any:
    """`jax.vmap(function)(*batched)`, with little memory beyond the result."""
    rows = len(jax.tree.leaves(batched)[0])
    if rows <= FEWEST_ROWS:
        return jax.vmap(function)(*batched)
    shards = math.gcd(rows, jax.device_count())
    length = rows // shards
    sharded = _split(batched, 0, shards)

    @jax.jit  # so that it is traced once for each size
    def chunk(own: Any) -> Any:
        return _split(jax.vmap(function)(*_merged(own, 0)), 0, shards)

    def traced(size: int) -> Any:
        return chunk.trace(jax.tree.map(lambda leaf: leaf[:, :size], sharded))

    most_rows, most_bytes = CPU_CHUNK if on_cpu() else ACCELERATOR_CHUNK
    chunks, size = _block(length, most_rows / shards)
    if (widest := _widest(traced(size).jaxpr.jaxpr, shards * size)) > most_bytes:
        chunks, size = _block(length, max(FEWEST_ROWS / shards, size * most_bytes / widest))
    if size == length:
        return _merged(chunk(sharded), 0)
    empty = jax.tree.map(partial(_empty, jax.tree.leaves(sharded)[0]), traced(size).out_info)
    return _merged(_filled(empty, chunk, sharded, chunks, size), 0)


def _block(length: int, most_rows: float) -> tuple[int, int]:
    """The number of chunks in a block and of rows in a chunk, chosen to repeat few rows."""
    most_rows = max(most_rows, 1)
    span = length / min(MOST_BLOCKS, math.ceil(length / most_rows))
    chunks = math.ceil(span / most_rows)
    return chunks, math.ceil(span / chunks)


def _filled(empty: Any, chunk: Callable[[Any], Any], sharded: Any, chunks: int, size: int) -> Any:
    """Fill the result block by block. A last block that would overrun starts earlier instead."""
    span = chunks * size
    swapped = partial(jax.tree.map, lambda leaf: leaf.swapaxes(0, 1))

    def fill(index: jax.Array, results: Any) -> Any:
        take = partial(lax.dynamic_slice_in_dim, start_index=index * span, slice_size=span, axis=1)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=index * span, axis=1)
        block = _split(jax.tree.map(take, sharded), 1, chunks)
        return jax.tree.map(put, results, _merged(swapped(lax.map(chunk, swapped(block))), 1))

    length = jax.tree.leaves(sharded)[0].shape[1]
    return lax.fori_loop(0, math.ceil(length / span), fill, empty)


def _split(tree: Any, axis: int, parts: int) -> Any:
    def split(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])

    return jax.tree.map(split, tree)


def _merged(tree: Any, axis: int) -> Any:
    return jax.tree.map(lambda leaf: lax.collapse(leaf, axis, axis + 2), tree)


def _empty(sharded: jax.Array, chunk: jax.ShapeDtypeStruct) -> jax.Array:
    """An array for the results of every chunk. On a mesh it takes its sharding from the rows."""
    shape = sharded.shape[:2] + chunk.shape[2:]
    if jax.typeof(sharded).sharding.mesh.empty:
        return lax.empty(shape, chunk.dtype)
    marks = lax.stop_gradient(sharded.sum(range(2, sharded.ndim))).astype(chunk.dtype)
    return lax.broadcast_in_dim(marks, shape, (0, 1))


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
