"""The caller's JAX state: what is traced, and in which precision."""

from typing import Any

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


def float_type() -> type[np.floating]:
    """float32, or float64 where the caller has enabled it."""
    return np.float64 if jax.enable_x64.value else np.float32
