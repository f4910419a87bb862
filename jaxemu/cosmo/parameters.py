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
from jaxemu.cosmo.quantities import (
    FEEDBACK,
    LIMITS,
    MEANINGS,
    OPTIONAL,
    STANDARD_N_EFF,
    by_meaning,
    unknown_cosmological_name,
    with_defaults,
)

OMEGA_PHOTONS = 2.47298e-5  # at 2.7255 K
OMEGA_PER_NEUTRINO = 7 / 8 * (4 / 11) ** (4 / 3) * OMEGA_PHOTONS  # for each unit of N_eff
OMEGA_RADIATION = OMEGA_PHOTONS + STANDARD_N_EFF * OMEGA_PER_NEUTRINO
NAMES = [name for name in MEANINGS if name != FEEDBACK]  # every way to give a cosmology


class Cosmology(eqx.Module):
    """A flat w0-wa cosmology. `Cosmology.of` checks its input; the constructor does not.

    Densities are physical (Omega h^2). `omega_m` counts baryons, dark matter and massive
    neutrinos. `omega_r` is radiation for the standard N_eff, and any other `N_eff` changes only the
    massless species. `sigma_8` is for total matter, linear, at z = 0. `A_s`, `n_s` and its running
    `alpha_s` are at 0.05/Mpc. What a calculation does not need may be None.
    """

    omega_m: Any
    h: Any
    omega_b: Any = None
    n_s: Any = None
    sigma_8: Any = None
    A_s: Any = None
    w_0: Any = OPTIONAL["w_0"]
    w_a: Any = OPTIONAL["w_a"]
    omega_nu: Any = OPTIONAL["omega_nu"]
    omega_r: Any = OMEGA_RADIATION
    N_eff: Any = OPTIONAL["N_eff"]
    alpha_s: Any = OPTIONAL["alpha_s"]

    @classmethod
    def of(cls, params: "Params", spectrum: bool = False) -> "Cosmology":
        """Check named parameters. With `spectrum`, omega_b, n_s and an amplitude are required too.

        Any complete set of names serves, such as Omega_m and H0 for omega_m and h.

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
        named = standard_parameters(params, spectrum)
        space = _space(tuple(named))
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
    def radiation(self) -> Float[Array, "*batch"]:
        """The physical density that photons and neutrinos would have today if all were massless."""
        return self.omega_r + (self.N_eff - STANDARD_N_EFF) * OMEGA_PER_NEUTRINO

    @property
    def omega_de(self) -> Float[Array, "*batch"]:
        """The physical density of dark energy today, which makes space flat."""
        return self.h**2 - self.omega_m - self.radiation


Params = Mapping[str, ArrayLike] | Cosmology


def standard_parameters(params: Mapping[str, Any], spectrum: bool = False) -> dict[str, Any]:
    """`params` under the names of `Cosmology`'s fields, with defaults. Limits are not checked."""
    _check_names(params, spectrum)
    values = with_defaults({name: floats(f"Parameter {name}", x) for name, x in params.items()})
    if "omega_m" not in values:
        raise ValueError("Dark matter alone does not give omega_m. Give omega_b or Omega_b too.")
    with np.errstate(all="ignore"):  # a NaN is refused by name, with the limits
        return {name: values[name] for name in LIMITS if name in values}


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
        if name not in NAMES:
            raise ValueError(unknown_cosmological_name(name, NAMES))
    stated = by_meaning(names)
    needed = ["omega_m", "h", *(["omega_b", "n_s", "sigma_8"] if spectrum else [])]
    if missing := [name for name in needed if name not in stated]:
        listed = ", ".join(missing).replace("sigma_8", "sigma_8 (or A_s)")
        raise ValueError(f"Missing parameters: {listed}.")
