"""`Cosmology`, and the checks and batching that all functions of a cosmology share."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.tracing import is_traced
from jaxemu.core.checks import as_floats, range_guard
from jaxemu.core.space import Space
from jaxemu.cosmo.quantities import DEFAULTS, LIMITS, unknown_cosmological_name

OMEGA_RADIATION = 4.1827e-5  # photons at 2.7255 K and 3.044 relativistic neutrino species


class Cosmology(eqx.Module):
    """A flat w0-wa cosmology. `Cosmology.of` checks its input; the constructor does not.

    Densities are physical (Omega h^2). `omega_m` counts baryons, dark matter and massive
    neutrinos, and `omega_r` is radiation. `sigma_8` is for total matter, linear, at z = 0; `A_s`
    is the primordial amplitude at 0.05/Mpc. What a calculation does not need may be None.
    """

    omega_m: Any
    h: Any
    omega_b: Any = None
    n_s: Any = None
    sigma_8: Any = None
    A_s: Any = None
    w_0: Any = DEFAULTS["w_0"]
    w_a: Any = DEFAULTS["w_a"]
    omega_nu: Any = DEFAULTS["omega_nu"]
    omega_r: Any = OMEGA_RADIATION

    @classmethod
    def of(cls, params: "Params", spectrum: bool = False) -> "Cosmology":
        """Check named parameters. With `spectrum`, omega_b, n_s and an amplitude are required too.

        A concrete value outside its limits raises ValueError. A traced one turns its row into NaN.
        """
        if isinstance(params, Cosmology):
            _check_names(params.named(), spectrum)
            return params
        if not isinstance(params, Mapping):
            raise ValueError(
                f"params must map names to values; got a {type(params).__name__}. "
                f"The parameters are {', '.join(LIMITS)}."
            )
        _check_names(params, spectrum)
        named = {**DEFAULTS, **params}
        space = _space(tuple(name for name in LIMITS if name in named))
        theta = space.stack(named)
        theta = theta * space.guard(theta)[..., None] if is_traced(theta) else np.asarray(theta)
        values = {name: theta[..., i] for i, name in enumerate(space.names)}
        share = (values.get("omega_b", 0.0) + values["omega_nu"]) / values["omega_m"]
        factor = range_guard("(omega_b + omega_nu) / omega_m", share, (0.0, 0.9))
        return cls(**{name: value * factor for name, value in values.items()})

    def named(self) -> dict[str, Any]:
        """The parameters that are set, as a mapping that `of` accepts."""
        return {name: value for name in LIMITS if (value := getattr(self, name)) is not None}

    @property
    def omega_de(self) -> Float[Array, "*batch"]:
        """The physical density of dark energy today, which makes space flat."""
        return self.h**2 - self.omega_m - self.omega_r


Params = Mapping[str, ArrayLike] | Cosmology


def concrete(name: str, value: Any) -> np.ndarray:
    """A NumPy float64 copy of input that fixes a grid, and so cannot be traced."""
    if is_traced(value):
        raise ValueError(f"{name} cannot be traced: pass a NumPy array from outside jit.")
    return np.array(as_floats(value, name), float)


def floats(name: str, value: Any) -> Any:
    """Traced input as a JAX array, and other input as NumPy, so that checks compile nothing."""
    return as_floats(value, name) if is_traced(value) else concrete(name, value)


def checked(name: str, value: Any, low: float, high: float) -> Any:
    """`value` as floats. Outside [low, high] it raises if concrete, and is NaN if traced."""
    value = floats(name, value)
    return value * range_guard(name, value, (low, high))


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise ValueError unless the option `name` has one of its allowed values."""
    if value not in list(choices):
        allowed = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {allowed}; got {value!r}.")


@partial(jax.jit, static_argnums=0, static_argnames="options")
@jax.numpy_rank_promotion("allow")
def for_each(
    function: Callable[..., Any], cosmology: Any, *shared: Any, options: tuple[Any, ...] = ()
) -> Any:
    """Call `function(one cosmology, *shared, *options)` under jit, for each cosmology of a batch.

    The parameters' leading axes broadcast, and come first in the result. `options` are static.
    """
    leaves, structure = jax.tree.flatten(cosmology)
    columns = jnp.broadcast_arrays(*(jnp.asarray(leaf, float)[..., None] for leaf in leaves))

    def one(row: list[Array]) -> Any:
        return function(jax.tree.unflatten(structure, [x[0] for x in row]), *shared, *options)

    return over_rows(one, columns)


@cache
def _space(names: tuple[str, ...]) -> Space:
    return Space({name: LIMITS[name] for name in names})


def _check_names(names: Collection[str], spectrum: bool) -> None:
    for name in names:
        if name not in LIMITS:
            raise ValueError(unknown_cosmological_name(name, list(LIMITS)))
    if "sigma_8" in names and "A_s" in names:
        raise ValueError("Give either sigma_8 or A_s, not both.")
    missing = [name for name in ("omega_m", "h") if name not in names]
    if spectrum:
        missing += [name for name in ("omega_b", "n_s") if name not in names]
        missing += [] if "sigma_8" in names or "A_s" in names else ["sigma_8 (or A_s)"]
    if missing:
        raise ValueError(f"Missing parameters: {', '.join(missing)}.")
