"""Reading the numbers and names that users pass."""

import difflib
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxemu.tracing import float_type, is_traced


def unknown_name(name: Any, known: Sequence[str]) -> str:
    """The message for a parameter that a model does not have, with the nearest one that it has."""
    folded = {other.casefold(): other for other in known}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5)
    advice = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return f"Unknown parameter {name!r}.{advice} The parameters are {', '.join(known)}."


def column_names(params: Any) -> Sequence[Any] | None:
    """The names in a mapping, a data frame or a structured array; None for a plain array."""
    if isinstance(params, np.ndarray | np.void):
        return params.dtype.names
    return list(params.keys()) if hasattr(params, "keys") else None


def as_floats(values: Any, what: str) -> Any:
    """JAX input stays JAX, in the caller's precision; the rest becomes NumPy float64."""
    array = values if type(values) is np.ndarray or isinstance(values, jax.Array) else None
    if array is None:
        if np.ma.is_masked(values):
            raise ValueError(f"{what} must have no masked values.")
        try:
            traced = isinstance(values, list | tuple) and is_traced(values)
            array = jnp.asarray(values) if traced else np.asarray(values)
        except (TypeError, ValueError):
            raise ValueError(f"{what} must be numbers in rows of equal length.") from None
    wanted = np.float64 if isinstance(array, np.ndarray) else float_type()
    if array.dtype == wanted:
        return array
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} must be real numbers; got values of type {array.dtype}.")
    return array.astype(wanted)


def require_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int, or a ValueError if it is not a whole number within the limits."""
    if not (isinstance(value, Integral) and low <= int(value) and (high is None or value <= high)):
        limits = f"from {low} to {high}" if high is not None else f"of {low} or more"
        raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)
