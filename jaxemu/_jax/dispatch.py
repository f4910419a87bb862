"""The jitted call of a model, which keeps the model's arrays on the device between calls."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxemu._jax.precision import on_device
from jaxemu._jax.tracing import is_traced
from jaxemu.core.stored import Node

# None, except while `core.propagation` follows errors through a function. JAX traces a jitted
# function again for each value, so the models inside a user's own `jit` see it too.
ERROR_DRAW = jax.make_user_context(None)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Label:
    """The name of a source of error, by which two calls of one model are known to share it."""

    name: Hashable


def without_labels(tree: Any) -> Any:
    """The tree with None for each `Label`, so that models of one shape share a compiled program."""

    def is_label(node: Any) -> bool:
        return isinstance(node, Label)

    return jax.tree.map(lambda node: None if is_label(node) else node, tree, is_leaf=is_label)


class _DeviceCopy(NamedTuple):
    leaves: list[jax.Array]
    structure: Any
    labelled_structure: Any


# Models keep float64 on the host, so that one model serves both precisions. Their device copies
# live here, outside the pytree, for as long as the model does. The key is whether float64 is on.
_COPIES: dict[bool, WeakKeyDictionary[Node, _DeviceCopy]] = {
    False: WeakKeyDictionary(),
    True: WeakKeyDictionary(),
}


def call(function: Callable[..., Any], model: Node, *arguments: Any, **static: Hashable) -> Any:
    """`function(model, *arguments, **static)` under jit, compiled once for each `static`."""
    if model.needs_float64 and not (jax.enable_x64.value or is_traced((model, arguments))):
        with jax.ensure_compile_time_eval(), jax.enable_x64():
            result = call(function, model, *arguments, **static)
            return jax.tree.map(lambda leaf: leaf.astype(np.float32), result)
    copies = _COPIES[jax.enable_x64.value]
    if (copy := copies.get(model)) is None:
        placed = on_device(model)
        leaves, labelled = jax.tree.flatten(placed)
        copy = _DeviceCopy(leaves, jax.tree.structure(without_labels(placed)), labelled)
        if not is_traced(leaves):
            copies[model] = copy
    structure = copy.structure if ERROR_DRAW.value is None else copy.labelled_structure
    return _run(function, tuple(static.items()), structure, copy.leaves, *arguments)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    function: Callable[..., Any],
    static: tuple[tuple[str, Hashable], ...],
    structure: Any,
    leaves: list[jax.Array],
    *arguments: Any,
) -> Any:
    model = jax.tree.unflatten(structure, leaves)
    # A caller's stricter rules are for the caller's own code.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return _sharded_by_xla(partial(function, **dict(static)), model, *arguments)


def _sharded_by_xla(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, and let XLA place the work if the rows lie on a mesh with explicit axes.

    The types of such arrays reject the look-ups that a spline makes.
    """
    types = map(jax.typeof, jax.tree.leaves(arguments))
    rows = next((own for own in types if own.ndim and own.sharding.spec[0]), None)
    if rows is None:
        return function(*arguments)

    def placement(result: jax.ShapeDtypeStruct) -> jax.P:
        return jax.P(rows.sharding.spec[0]) if result.shape[:1] == rows.shape[:1] else jax.P()

    with jax.sharding.use_abstract_mesh(rows.sharding.mesh):
        automatic = jax.sharding.auto_axes(function)
        results = jax.eval_shape(partial(automatic, out_sharding=jax.P()), *arguments)
        return automatic(*arguments, out_sharding=jax.tree.map(placement, results))
