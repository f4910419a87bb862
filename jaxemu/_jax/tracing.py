"""The caller's JAX state: what is traced, in which precision, and whether JAX can run at all."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

# A model holds NumPy arrays on the host, and JAX arrays under jit.
AnyArray = jax.Array | np.ndarray


def is_traced(tree: Any) -> bool:
    """Whether JAX is tracing any leaf of `tree`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(tree: Any) -> Any:
    """`jax.numpy` for traced values, and else NumPy, which keeps float64 and compiles nothing."""
    return jnp if is_traced(tree) else np


def joined(pieces: Sequence[jax.Array]) -> jax.Array:
    """`jnp.concatenate(pieces, -1)`, in a form that XLA fuses and does not take apart."""
    ends = np.cumsum([piece.shape[-1] for piece in pieces])
    padded = [
        jnp.pad(piece, [(0, 0)] * (piece.ndim - 1) + [(end - piece.shape[-1], ends[-1] - end)])
        for piece, end in zip(pieces, ends, strict=True)
    ]
    return sum(padded[1:], padded[0])


def stack_columns(columns: Sequence[Any]) -> jax.Array:
    """`jnp.stack(columns, -1)`, of which XLA's CPU backend fuses only eight at a time."""
    return joined([jnp.stack(columns[i : i + 8], axis=-1) for i in range(0, len(columns), 8)])


def float_type() -> type[np.floating]:
    """float32, or float64 where the caller has enabled it."""
    return np.float64 if jax.enable_x64.value else np.float32


def on_cpu() -> bool:
    """Whether programs run on the processor, and not on an accelerator."""
    return jax.default_backend() == "cpu"


class ForkedError(RuntimeError):
    """This process is a fork of one in which JAX had started, so JAX cannot run in it."""


def _jax_has_started() -> bool:
    # The one public sign: once it has started, JAX refuses another number of devices.
    devices = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", abs(devices) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", devices)
    return False


def _refuse(*event: Any, **details: Any) -> NoReturn:
    raise ForkedError(
        "This process was forked after JAX had started, and JAX would hang in it. Make the pool "
        'with multiprocessing.get_context("spawn").Pool(), or before the first call to a model, '
        "or use MPI. One call with a batch of points is often faster than a pool."
    )


def _guard_fork() -> None:
    """A fork has none of JAX's threads, and waits for them forever. Make it raise instead.

    JAX tells its listeners before it traces or compiles, and with empty caches every computation
    begins so. That covers a model inside the user's own `jit`, and costs other processes nothing.
    """
    if _jax_has_started():
        jax.clear_caches()
        jax.monitoring.register_scalar_listener(_refuse)


def _has_only_python_threads() -> bool:
    threads = Path("/proc/self/task")
    return threads.is_dir() and len(list(threads.iterdir())) == threading.active_count()


if os.name == "posix":
    os.register_at_fork(after_in_child=_guard_fork)
    if _has_only_python_threads():  # the fork may have come before this import
        _guard_fork()
