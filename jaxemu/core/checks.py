"""Reading and checking the numbers and names that users pass."""

import re
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxemu._jax.tracing import float_type, is_traced, namespace

# Relative. It keeps an edge inside after rounding to float32, and after a change of units.
ROUNDING = 1e-6


def guard(inside: Any, refusal: Callable[[tuple[int, ...]], str]) -> Any:
    """The one rule for input that a model does not cover, as a factor on the result.

    Traced input gets 1 where it is `inside` and NaN elsewhere. As a factor, NaN also reaches the
    gradient. Concrete input raises ValueError, with the `refusal` for the first bad value's index.
    """
    if isinstance(inside, jax.core.Tracer):
        return jnp.where(inside, 1.0, jnp.nan)
    inside = np.asarray(inside)
    if not inside.all():
        raise ValueError(refusal(tuple(np.argwhere(~inside)[0].tolist())))
    return np.ones(inside.shape)


def within(value: Any, limits: tuple[float, float]) -> Any:
    """Whether `value` is inside the limits, up to rounding. NaN never is."""
    # A concrete value that passed must still pass once it is rounded and traced.
    slack = ROUNDING * (2 if isinstance(value, jax.core.Tracer) else 1)
    low, high = limits
    return (value >= low - slack * abs(low)) & (value <= high + slack * abs(high))


def range_guard(
    name: str, value: Any, limits: tuple[float, float], unit: str = "", advice: str = ""
) -> Any:
    """The `guard` for a quantity that must lie within limits."""
    value = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    return guard(
        within(value, limits), lambda at: out_of_range(name, value[at], limits, unit, advice)
    )


def out_of_range(
    name: str, value: float, limits: tuple[float, float], unit: str, advice: str, place: str = ""
) -> str:
    """The message for a value outside its limits."""
    low, high = limits
    span = f"[{low:.7g}, {high:.7g}]{unit}"
    return f"{name} = {value:.7g}{unit}{place} is outside the range {span}. {advice}".strip()


def held_guard(
    name: str, value: Any, held: Any, refusal: str, tolerance: float | None = None
) -> Any:
    """The `guard` for a parameter that is given although it is held.

    `refusal` follows the name and the value in the message, and has a field for the held value.
    `tolerance` is absolute; by default only rounding is allowed.
    """
    xp = namespace((value, held))
    value, held = xp.broadcast_arrays(xp.asarray(value), xp.asarray(held))
    agrees = abs(value - held) <= (ROUNDING * abs(held) if tolerance is None else tolerance)
    return guard(agrees, lambda at: f"{name} = {value[at]:.7g}, but {refusal.format(held[at])}")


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


def finite_array(values: Any, label: str) -> np.ndarray:
    """`values` in float64; ValueError naming the first place that holds no finite number."""
    try:
        array = values if type(values) is np.ndarray else np.ma.asarray(values)
        array = np.ma.filled(array.astype(float, casting="same_kind"), np.nan)
    except (TypeError, ValueError):
        raise ValueError(f"{label} must be a rectangular array of real numbers.") from None
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{label} is {array[tuple(place)]} at index {place}.")
    return np.asarray(array)


def kept_bins(keep: Any, bins: int) -> np.ndarray:
    """The indices that a scale cut keeps, from a Boolean mask, a slice or indices."""
    chosen = np.arange(bins)[keep] if isinstance(keep, slice) else np.asarray(keep)
    if chosen.dtype == bool:
        if chosen.size != bins:
            raise ValueError(f"The mask `keep` has {chosen.size} entries for {bins} bins.")
        chosen = np.flatnonzero(chosen)
    if chosen.size == 0:
        raise ValueError("`keep` leaves no bins.")
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu":
        raise ValueError("`keep` must be a Boolean mask, a slice or a list of integer indices.")
    if chosen.min() < -bins or chosen.max() >= bins:
        raise ValueError(f"`keep` has an index outside the {bins} bins.")
    if len(np.unique(chosen % bins)) < len(chosen):
        raise ValueError("`keep` repeats an index. A mask of 0 and 1 must have dtype bool.")
    return chosen % bins


def require_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int, or a ValueError if it is not a whole number within the limits."""
    if not (isinstance(value, Integral) and low <= int(value) and (high is None or value <= high)):
        limits = f"from {low} to {high}" if high is not None else f"of {low} or more"
        raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)
