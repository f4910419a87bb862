"""What every fitted model shares: its record, its file and its jitted call."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import equinox as eqx
import jax
import numpy as np

from jaxemu.io.archive import write_archive
from jaxemu.io.stored import Info, Stored, encode
from jaxemu.tracing import float_type, is_traced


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
_ON_DEVICE: dict[bool, WeakKeyDictionary[Stored, tuple[Any, list[jax.Array]]]] = {
    False: WeakKeyDictionary(),
    True: WeakKeyDictionary(),
}


def call(function: Callable[..., Any], model: Stored, *arguments: Any) -> Any:
    """`function(model, *arguments)` under jit, without copying the model to the device again."""
    copies = _ON_DEVICE[jax.enable_x64.value]
    if (flat := copies.get(model)) is None:
        leaves, structure = jax.tree.flatten(model)
        with jax.ensure_compile_time_eval():
            flat = structure, [leaf if is_traced(leaf) else _on_device(leaf) for leaf in leaves]
        if not is_traced(leaves):
            copies[model] = flat
    return _run(function, *flat, *arguments)


def _on_device(leaf: Any) -> jax.Array:
    # A fresh array: JAX remembers one conversion for each NumPy array, whatever the precision.
    array = np.asarray(leaf)
    return jax.device_put(np.array(array, float_type() if array.dtype.kind == "f" else None))


@partial(jax.jit, static_argnums=(0, 1))
def _run(function: Callable[..., Any], structure: Any, leaves: list[jax.Array], *rest: Any) -> Any:
    # A caller's stricter rules are for the caller's own code.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return function(jax.tree.unflatten(structure, leaves), *rest)
