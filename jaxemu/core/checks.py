"""Reading the numbers and names that users pass."""

import re
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxemu._jax.tracing import float_type, is_traced


def unknown_name(name: Any, known: Sequence[str], advice: str | None = None) -> str:
    """The message for a parameter that a model does not have. `advice` replaces a suggestion."""
    if advice is None:
        meant = respelt(str(name), known)
        advice = f"Did you mean {meant!r}?" if meant else ""
    sentences = f"Unknown parameter {name!r}.", advice, f"The parameters are {', '.join(known)}."
    return " ".join(filter(None, sentences))


def respelt(name: str, known: Sequence[str]) -> str | None:
    """The one known name that `name` misspells, if no other quantity can be meant.

    One other letter, digit or capital makes another quantity, as x_1 and x_2 or r and R are. So
    only underscores and spaces may differ, or a long word have a letter doubled or two swapped.
    """
    spellings = {_joined(spelling) for spelling in (name, *_without_a_slip(name))}
    matches = [other for other in known if _joined(other) in spellings]
    return matches[0] if len(matches) == 1 else None


def _joined(name: str) -> str:
    """Without separators, except between digits: bin_1_2 is not bin_12."""
    return re.sub(r"(?<!\d)[_\s]+|[_\s]+(?!\d)", "", name)


def _without_a_slip(name: str) -> Iterator[str]:
    # A word's first letter may be a prefix, and its last a subscript unless one follows.
    for word in re.finditer(r"[A-Za-z]{5,}", name):
        for i in range(word.start() + 1, word.end() - 1):
            if name[i] == name[i - 1]:
                yield name[:i] + name[i + 1 :]
            if i + 2 < word.end() or name[word.end() : word.end() + 1] == "_":
                yield name[:i] + name[i + 1] + name[i] + name[i + 2 :]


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
