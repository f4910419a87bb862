"""Arithmetic that stays right in a float32 program, on CPU and GPU.

The sums in a Gaussian process of a smooth simulator cancel to nine digits or more. `in_float64`
runs just those sums in float64, without changing the caller's JAX settings.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxemu._jax.sealed import sealed
from jaxemu._jax.tracing import float_type, is_traced, namespace
from jaxemu.core.stored import Stored

matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)

_Tree = TypeVar("_Tree")


def product(left: Any, right: Any) -> Any:
    """`matmul`, but in NumPy if both matrices are NumPy's."""
    return left @ right if namespace((left, right)) is np else matmul(left, right)


class Float64(Stored, Generic[_Tree], kind="float64"):
    """A pytree of float64 arrays that survives being passed to `jit` in a float32 program.

    JAX then rounds each array. `excess` holds what the rounding takes away, so their sum still has
    48 bits.
    """

    value: _Tree
    excess: tuple[Any, ...]

    def __init__(self, value: _Tree) -> None:
        self.value = value
        self.excess = tuple(_excess(leaf) for leaf in jax.tree.leaves(value))

    def compact(self) -> "Float64[_Tree]":
        return _without_excess(self.value)

    def restore(self) -> "Float64[_Tree]":
        return Float64(self.value)


def _without_excess(value: _Tree) -> Float64[_Tree]:
    bare = object.__new__(Float64)
    object.__setattr__(bare, "value", value)
    object.__setattr__(bare, "excess", ())
    return bare


def _excess(leaf: Any) -> Any:
    """What rounding to float32 takes from a leaf."""
    if isinstance(leaf, jax.core.Tracer):
        # XLA may cancel a round trip through float32, but it keeps reduce_precision.
        return jax.lax.stop_gradient(leaf - jax.lax.reduce_precision(leaf, 8, 23))
    leaf = np.asarray(leaf)
    return np.asarray(leaf - leaf.astype(np.float32), np.float32)


def _is_float64(node: Any) -> bool:
    return isinstance(node, Float64)


def on_device(tree: _Tree) -> _Tree:
    """`tree` as JAX arrays in the caller's precision, but each `Float64` in it as true float64."""

    def fresh(node: Any) -> Any:
        if is_traced(node):
            return node
        if isinstance(node, Float64):
            with jax.enable_x64():
                return _without_excess(jax.tree.map(fresh, node.value))
        # JAX remembers one conversion for each NumPy array, whatever the precision, so copy.
        array = np.asarray(node)
        return jax.device_put(np.array(array, float_type() if array.dtype.kind == "f" else None))

    with jax.ensure_compile_time_eval():
        return jax.tree.map(fresh, tree, is_leaf=_is_float64)


def _widen(node: Any) -> Any:
    if not isinstance(node, Float64):
        floating = jnp.issubdtype(jnp.result_type(node), jnp.floating)
        return jnp.asarray(node, jnp.float64) if floating else node
    leaves, structure = jax.tree.flatten(node.value)
    return jax.tree.unflatten(
        structure,
        [
            _widen(leaf) + _widen(node.excess[i]) if leaf.dtype == np.float32 else leaf
            for i, leaf in enumerate(leaves)
        ],
    )


def in_float64(function: Callable[..., _Tree]) -> Callable[..., _Tree]:
    """`function`, computed in float64 whatever the caller's precision, which the result has.

    Arguments are pytrees of arrays, and each `Float64` among them arrives as its value. The
    function must take all that is traced as an argument, and return floating-point arrays.
    """

    def island(*arguments: Any) -> _Tree:
        callers = float_type()

        def narrowed(*arguments: Any) -> _Tree:
            with jax.enable_x64():
                result = function(*jax.tree.map(_widen, arguments, is_leaf=_is_float64))
                return jax.tree.map(lambda leaf: leaf.astype(callers), result)

        return sealed(narrowed)(*arguments)

    return island
