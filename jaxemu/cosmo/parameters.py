"""The cosmological parameters: their names, defaults and physical limits."""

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
from jaxemu.core.checks import as_floats
from jaxemu.core.space import Range, Space
from jaxemu.cosmo.names import unknown_cosmological_name

T_CMB = 2.7255
OMEGA_RADIATION = 4.1827e-5  # photons at T_CMB and 3.044 relativistic neutrino species

DEFAULTS = {"w_0": -1.0, "w_a": 0.0, "omega_nu": 0.0}
HINTS = {
    "omega_m": "omega_m is a physical density: multiply Omega_m by h^2.",
    "omega_b": "omega_b is a physical density: multiply Omega_b by h^2.",
    "omega_nu": "omega_nu is a physical density: divide the sum of the masses by 93.14 eV.",
    "h": "h is H0 divided by 100 km/s/Mpc.",
    "A_s": "A_s is the amplitude itself, about 2e-9.",
}
LIMITS = {
    "omega_m": Range(0.02, 0.8, hint=HINTS["omega_m"]),
    "omega_b": Range(0.002, 0.045, hint=HINTS["omega_b"]),
    "omega_nu": Range(0.0, 0.03, hint=HINTS["omega_nu"]),
    "h": Range(0.2, 1.5, hint=HINTS["h"]),
    "n_s": Range(0.5, 1.5),
    "sigma_8": Range(0.1, 2.5),
    "A_s": Range(1e-11, 1e-7, hint=HINTS["A_s"]),
    "w_0": Range(-3.0, -0.1),
    "w_a": Range(-8.0, 0.0, plus={"w_0": 1.0}),
}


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
        """Check named parameters; `spectrum` also asks for omega_b, n_s and an amplitude.

        Concrete values outside `LIMITS` raise ValueError. Traced ones turn their row into NaN.
        """
        if isinstance(params, Cosmology):
            _check_names([n for n in LIMITS if getattr(params, n) is not None], spectrum)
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
        if isinstance(theta, jax.core.Tracer):
            theta = theta * space.guard(theta)[..., None]
        else:
            theta = np.asarray(theta)
        values = {name: theta[..., i] for i, name in enumerate(space.names)}
        share = (values.get("omega_b", 0.0) + values["omega_nu"]) / values["omega_m"]
        factor = _guard("(omega_b + omega_nu) / omega_m", share, 0.0, 0.9)
        return cls(**{name: value * factor for name, value in values.items()})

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
    """Traced input as a JAX array; the rest as NumPy, on which checks compile nothing."""
    return as_floats(value, name) if is_traced(value) else concrete(name, value)


def checked(name: str, value: Any, low: float, high: float) -> Any:
    """`value` as floats; outside [low, high] it raises if concrete and is NaN if traced."""
    value = floats(name, value)
    return value * _guard(name, value, low, high)


@partial(jax.jit, static_argnums=0, static_argnames="options")
@jax.numpy_rank_promotion("allow")
def for_each(
    function: Callable[..., Any], cosmology: Any, *shared: Any, options: tuple[Any, ...] = ()
) -> Any:
    """Jitted `function(one cosmology, *shared, *options)` over the parameters' leading axes."""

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


def _guard(name: str, value: Any, low: float, high: float) -> Any:
    """1 inside the limits; outside, ValueError for a concrete value and NaN for a traced one."""
    slack = 1e-6  # an edge stays inside after rounding to float32
    inside = (value >= low - slack * abs(low)) & (value <= high + slack * abs(high))
    if isinstance(value, jax.core.Tracer):
        return jnp.where(inside, 1.0, jnp.nan)
    if not inside.all():
        bad = np.asarray(value)[~inside].flat[0]
        raise ValueError(f"{name} = {bad:.7g} is outside the range [{low:g}, {high:g}].")
    return 1.0
