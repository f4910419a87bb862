"""What every fitted model shares: its record, its file and its jitted call."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import equinox as eqx
import jax
import numpy as np

from jaxemu._jax.precision import on_device
from jaxemu._jax.tracing import is_traced
from jaxemu.core.archive import write_archive
from jaxemu.core.space import Space
from jaxemu.core.stored import Info, Stored, encode

_ENOUGH_VALUES = 1e5


class Model(Stored):
    """A fitted model. `info` says how it was fitted and how well it scored."""

    info: Info = eqx.field(static=True, default_factory=Info, kw_only=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model for `jaxemu.load`. If that fails, a file already at `path` is whole."""
        arrays: dict[str, np.ndarray] = {}
        description = encode(self, "model", arrays)
        write_archive(path, {"kind": description["kind"], "model": description}, arrays)


# Models keep float64 on the host, so that one model serves both precisions. Their device copies
# live here, outside the pytree, for as long as the model does, and never hold a tracer.
_ON_DEVICE: dict[bool, WeakKeyDictionary[Stored, tuple[list[jax.Array], Any]]] = {
    False: WeakKeyDictionary(),
    True: WeakKeyDictionary(),
}


def needs_float64(model: Any) -> bool:
    """Whether rounding the model's parameters to float32 would change its answers."""
    space = getattr(model, "space", None)
    return isinstance(space, Space) and space.float32_values < _ENOUGH_VALUES


def call(function: Callable[..., Any], model: Stored, *arguments: Any) -> Any:
    """`function(model, *arguments)` under jit, without copying the model to the device again."""
    if needs_float64(model) and not (jax.enable_x64.value or is_traced((model, arguments))):
        with jax.ensure_compile_time_eval(), jax.enable_x64():
            result = call(function, model, *arguments)
            return jax.tree.map(lambda leaf: leaf.astype(np.float32), result)
    copies = _ON_DEVICE[jax.enable_x64.value]
    if (flat := copies.get(model)) is None:
        flat = jax.tree.flatten(on_device(model))
        if not is_traced(flat[0]):
            copies[model] = flat
    return _run(function, flat[1], flat[0], *arguments)


@partial(jax.jit, static_argnums=(0, 1))
def _run(function: Callable[..., Any], structure: Any, leaves: list[jax.Array], *rest: Any) -> Any:
    # A caller's stricter rules are for the caller's own code.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return _sharded_by_xla(function, jax.tree.unflatten(structure, leaves), *rest)


def _sharded_by_xla(function: Callable[..., Any], *arguments: Any) -> Any:
    """Where rows lie on an explicit mesh, whose types reject look-ups, let XLA place the work."""
    types = map(jax.typeof, jax.tree.leaves(arguments))
    if (rows := next((x for x in types if x.ndim and x.sharding.spec[0]), None)) is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(rows.sharding.mesh):
        automatic, split = jax.sharding.auto_axes(function), jax.P(rows.sharding.spec[0])
        shapes = jax.eval_shape(partial(automatic, out_sharding=jax.P()), *arguments)
        specs = jax.tree.map(lambda x: split if x.shape[:1] == rows.shape[:1] else jax.P(), shapes)
        return automatic(*arguments, out_sharding=specs)
