"""Searches that improve a Latin hypercube by exchanges within columns.

Heitmann et al. (2009), App. A.2 and A.3. An exchange is named by its two levels. It keeps a
design symmetric if the mirrored levels are exchanged too, and keeps the orthogonal array beneath
it if both levels lie in one block. Random numbers come from NumPy, so that a seed gives the same
design under any JAX setting.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu.design.criteria import Criterion, Move
from jaxemu.design.hypercubes import Levels, on_edges

STAGES = 40  # of annealing, each at one temperature
_CANDIDATES = 8  # exchanges tried side by side in each step of annealing
_ACCEPTANCE = (0.1, 0.005)  # about this fraction of uphill exchanges is accepted, first and last
_MOST_PAIRS = 2048  # that the columnwise search tries in one column at a time


@dataclass(frozen=True)
class Search:
    """The settings of a search. Each of its two methods takes a hypercube and improves it."""

    criterion: Criterion
    trials: int  # about how many exchanges to try
    block: int  # levels are exchanged only within consecutive blocks of this size
    symmetric: bool  # whether the mirrored levels are exchanged too
    rng: np.random.Generator
    advance: Callable[[int], None]  # moves a progress bar, by STAGES in all

    def anneal(self, levels: Levels) -> Levels:
        """Simulated annealing (Morris & Mitchell 1995).

        Each stage takes its temperature from the uphill steps that the last one met, so that one
        schedule suits every criterion and size.
        """
        n, d = levels.shape
        shape = (max(8, self.trials // (STAGES * _CANDIDATES)), _CANDIDATES)
        temperature = 0.0
        visited = [levels]
        for accepted in np.geomspace(*_ACCEPTANCE, STAGES):
            pairs = self._random_pairs(n, shape)
            allowance = temperature * self.rng.exponential(size=shape)  # the Metropolis rule
            columns = self.rng.integers(d, size=shape[0])
            levels, changes = self._exchange(levels, columns, pairs, allowance)
            recent = changes[len(changes) // 2 :]
            uphill = recent[recent > 0]
            temperature = np.quantile(uphill, accepted) if uphill.size else 0.0
            visited.append(levels)
            self.advance(1)
        return best_of([visited[0], *visited[-STAGES // 4 :]], self.criterion)

    def columnwise(self, levels: Levels) -> Levels:
        """Make the best exchange in each column in turn, until none helps (Ye et al. 2000).

        Where a column has thousands of pairs, each pass looks at a fresh sample of them.
        """
        n, d = levels.shape
        count = n * (self.block - 1) // 2
        shape = (d, min(count, _MOST_PAIRS))
        for _ in range(max(1, self.trials // (d * shape[1]))):
            if count <= _MOST_PAIRS:
                in_block = np.transpose(np.triu_indices(self.block, 1))
                every = np.concatenate([start + in_block for start in range(0, n, self.block)])
                pairs = np.broadcast_to(every, (*shape, 2))
            else:
                pairs = self._random_pairs(n, shape)
            before = levels
            levels, _ = self._exchange(levels, np.arange(d), pairs, np.zeros(shape))
            if np.array_equal(before, levels):
                break
        self.advance(STAGES)
        return levels

    def _random_pairs(self, n: int, shape: tuple[int, int]) -> Int[np.ndarray, "*shape 2"]:
        """Pairs of levels in one block. Their gap is log-uniform, as near pairs succeed most."""
        gap = np.exp(self.rng.uniform(0, np.log(self.block), shape)).astype(int)
        start = self.block * self.rng.integers(n // self.block, size=shape)
        low = start + self.rng.integers(self.block - gap)
        return np.stack([low, low + gap], axis=-1)

    def _exchange(self, levels: Levels, *steps: np.ndarray) -> tuple[Levels, np.ndarray]:
        with jax.enable_x64():
            moved, changes = _walk(self.criterion, self.symmetric, levels.T, steps)
            return np.asarray(moved).T, np.asarray(changes)


def best_of(designs: list[Levels], criterion: Criterion) -> Levels:
    """The hypercube with the lowest score."""
    return min(designs, key=lambda levels: criterion(on_edges(levels)))


@partial(jax.jit, static_argnums=(0, 1))
def _walk(
    criterion: Criterion, symmetric: bool, levels: Int[Array, "d n"], steps: tuple[Array, ...]
) -> tuple[Int[Array, "d n"], Float[Array, "steps candidates"]]:
    """Take a sequence of steps. Returns the last design, and what each candidate would have cost.

    `steps` holds each step's column, its candidate pairs of levels, and the rise in the score that
    each is allowed. A step makes the exchange that falls furthest below its allowance, if one does.
    """
    top = levels.shape[1] - 1

    def step(state: Any, proposal: tuple[Array, ...]) -> tuple[Any, Array]:
        x, holders, memory = state  # holders[column, level] is the row with that level
        column, pairs, allowance = proposal

        def move(pair: Array) -> Move:
            old, new, counts = _permutation(pair, top, symmetric)
            return _move(x, column, holders[column, old], new / top, counts)

        changes = jax.vmap(lambda pair: criterion.change(memory, x, move(pair)))(pairs)
        margins = changes - allowance
        best = jnp.argmin(margins)
        pair = jnp.where(margins[best] < 0, pairs[best], 0)  # (0, 0) changes nothing
        old, new, _ = _permutation(pair, top, symmetric)
        made = move(pair)
        holders_after = holders.at[column, new].set(holders[column, old])
        state = x.at[column].set(made.values), holders_after, criterion.update(memory, x, made)
        return state, changes

    x = levels / top
    start = x, jnp.argsort(levels, axis=1), criterion.remember(x)
    (x, _, _), changes = jax.lax.scan(step, start, steps)
    return jnp.round(x * top).astype(int), changes


def _permutation(pair: Array, top: int, symmetric: bool) -> tuple[Array, Array, Array]:
    """The levels that move, where each goes, and 1 / (how often each is listed)."""
    if not symmetric:
        return pair, pair[::-1], jnp.ones(2)
    pair = jnp.where((2 * pair == top).any(), 0, pair)  # the centre point stays
    own_mirror = pair.sum() == top
    old = jnp.concatenate([pair, top - pair])
    new = jnp.concatenate([pair[::-1], top - pair[::-1]])
    return old, new, jnp.full(4, jnp.where(own_mirror, 0.5, 1.0))


def _move(x: Array, column: Array, rows: Array, values: Array, counts: Array) -> Move:
    """The move that gives these `rows` of a column these `values`."""
    points = jnp.arange(x.shape[1])
    moved = x[column]
    is_moved = jnp.zeros(len(points), dtype=bool)
    for row, value in zip(rows, values, strict=True):
        moved = jnp.where(points == row, value, moved)
        is_moved |= points == row
    # A pair of two moved points is met from both ends, so each meeting counts half.
    return Move(column, moved, rows, counts[:, None] * jnp.where(is_moved, 0.5, 1.0))
