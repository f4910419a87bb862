"""Predictions for any number of rows, in bounded memory and on every device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from jaxemu._jax.tracing import float_type, on_cpu
from jaxemu.core.function import as_model
from jaxemu.core.progress import progress as progress_bar
from jaxemu.core.space import Parameters

# The size of one block of results, for each device
CPU_BYTES = 2**23
ACCELERATOR_BYTES = 2**29
CHECKED_ROWS = 2**16  # checks copy their input, so they take this many rows at a time
_ROWS = PartitionSpec("rows")


def predict(model: Any, theta: Parameters, *, out: Any = None, progress: bool = True) -> Any:
    """`model(theta)` for n rows, as a NumPy array or written into `out`.

    `out` is anything of shape (n, *shape) that takes slices, such as a memory map or an HDF5
    dataset. See `stream` for the rest.
    """
    rows = _checked_rows(model, theta)
    shape = (len(rows), *_result_shape(model, rows))
    out = np.empty(shape, float_type()) if out is None else out
    if tuple(out.shape) != shape:
        raise ValueError(f"`out` must have shape {shape}; it has {tuple(out.shape)}.")
    start = 0
    for block in _blocks(model, rows, progress):
        out[start : start + len(block)] = block
        start += len(block)
    return out


def stream(model: Any, theta: Parameters, *, progress: bool = True) -> Iterator[np.ndarray]:
    """The results for consecutive blocks of rows, each block shared among all devices.

    `model` is a `Model`, or any JAX function from (rows, d) to one array with
    those rows. If it has a `space`, every row is checked before any is computed. Under
    `jax.distributed`, each process passes the same rows and receives all the results.
    """
    return _blocks(model, _checked_rows(model, theta), progress)


def _checked_rows(model: Any, theta: Any) -> Float[np.ndarray, "n d"]:
    stack = as_model(model).stack
    if not (isinstance(theta, np.ndarray) and theta.dtype.kind == "f"):  # spare a large copy
        theta = np.asarray(stack(theta))
    if theta.ndim != 2:
        raise ValueError(f"Parameters must have shape (rows, d); got {theta.shape}.")
    for start in range(0, len(theta), CHECKED_ROWS):
        with counting_from(start):
            stack(theta[start : start + CHECKED_ROWS])
    return theta


@contextmanager
def counting_from(start: int) -> Iterator[None]:
    """Say in an error that its row number counts from `start`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Counting from row {start}: {error}" if start else error) from None


def _result_shape(model: Any, rows: np.ndarray) -> tuple[int, ...]:
    if (shape := as_model(model).shape) is not None:
        return shape
    return jax.eval_shape(model, jax.ShapeDtypeStruct((1, rows.shape[1]), float_type())).shape[1:]


def _blocks(model: Any, rows: np.ndarray, show: bool) -> Iterator[np.ndarray]:
    sharding, compute = _sharded(model)
    callers = float_type()
    space = as_model(model).space
    wide = jax.enable_x64.value or (space is not None and space.needs_float64)
    size = _block_rows(len(rows), math.prod(_result_shape(model, rows)), sharding.num_devices)

    def launch(start: int) -> Array:
        with jax.enable_x64(wide):
            # The last block repeats its last row, so that one compiled program serves them all.
            block = rows[start : start + size].astype(float_type())
            block = np.pad(block, ((0, size - len(block)), (0, 0)), mode="edge")
            shared = jax.make_array_from_callback(block.shape, sharding, block.__getitem__)
            return compute(shared).astype(callers)

    with progress_bar("Predicting", len(rows), show) as advance:
        running = launch(0) if len(rows) else None
        for start in range(0, len(rows), size):
            # The devices work on the next block while the caller has this one.
            done = running
            running = launch(start + size) if start + size < len(rows) else None
            block = multihost_utils.process_allgather(done, tiled=True)[: len(rows) - start]
            yield block
            advance(len(block))


def _block_rows(rows: int, outputs: int, devices: int) -> int:
    """A power of two for each device, so that batches of similar size compile once."""
    budget = CPU_BYTES if on_cpu() else ACCELERATOR_BYTES
    most = max(1, budget // (max(outputs, 64) * np.dtype(float_type()).itemsize))
    needed = math.ceil(math.log2(max(1, rows / devices)))
    return devices * 2 ** min(needed, int(math.log2(most)))


@lru_cache(maxsize=4)
def _sharded(model: Callable[[Array], Array]) -> tuple[NamedSharding, Callable[[Array], Array]]:
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    each = jax.shard_map(
        lambda rows: model(rows), mesh=mesh, in_specs=_ROWS, out_specs=_ROWS, check_vma=False
    )
    return NamedSharding(mesh, _ROWS), jax.jit(each)
