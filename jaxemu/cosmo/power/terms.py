"""The terms whose sum is ln P(k, z): emulated ones, and a user's factor."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.core.checks import within
from jaxemu.core.prediction import Prediction
from jaxemu.core.propagation import propagated
from jaxemu.core.space import Space
from jaxemu.core.stored import Node, Stored
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.tail_error import error_of_tails
from jaxemu.cosmo.power.tails import K_LIMITS, LN_K_REACH, TIME_REACH, Z_LIMITS, Tails, come_to_rest
from jaxemu.cosmo.quantities import Quantities
from jaxemu.emulator.surface import Surface

UNITS = ("1/Mpc", "h/Mpc")
TYPICAL_H = 0.7


class Query(NamedTuple):
    """One cosmology, and the points at which its spectrum is wanted."""

    values: Quantities
    k: Float[Array, "#nz nk"]
    z: Float[Array, " nz"]
    units: str

    def k_unit(self, units: str) -> Any:
        """The factor that takes `k` to other `units`."""
        if units == self.units:
            return 1.0
        h = self.values["h"]
        return 1 / h if units == "h/Mpc" else h


class Term(Stored, kind="power-term"):
    """ln P, or ln of a factor on P, as a surface in ln(1 + z) and ln k.

    `role` is "nonlinear", "linear" or "baryons", the last being a factor. A term that came from
    another model keeps that model's `domain`, in the standard names.
    """

    surface: Surface
    role: str = eqx.field(static=True)
    k_range: tuple[float, float] = eqx.field(static=True)
    z_range: tuple[float, float] = eqx.field(static=True)
    units: str = eqx.field(static=True, default=UNITS[0])
    domain: Space | None = eqx.field(static=True, default=None)

    def log(self, query: Query) -> Float[Array, "nz nk"]:
        """The term inside its range, and NaN outside."""
        value = self.surface(query.values, *self._coordinates(query)) + self._volume(query)
        return value * self._guard(query, self.k_range, self.z_range)

    def extended_log(self, query: Query, tails: Tails) -> Float[Array, "nz nk"]:
        """The term everywhere. Beyond its range a factor levels off, and a spectrum has tails."""
        asked = self._coordinates(query)
        rest = self._coordinates(query, at_rest=True)
        value = self.surface(query.values, *rest) + self._volume(query)
        if self.role != "baryons":
            ln_h = jnp.log(query.values["h"]) if self.units == "h/Mpc" else 0.0
            start, end = ((time, ln_k + ln_h) for time, ln_k in (rest, asked))
            value += tails.change(query.values, self.role == "nonlinear", start, end)
        return value * self._guard(query, K_LIMITS, Z_LIMITS)

    def error(self, query: Query, extended: bool) -> Prediction:
        """The emulators' error, which in the tails is that of the nearest edge."""
        moving = query.units != self.units or len(query.k) > 1
        return self.surface.error(query.values, *self._coordinates(query, extended), moving)

    def tail_error(self, query: Query, parameters: PowerParameters) -> Prediction:
        """The error that the tails add, which is zero inside the range."""
        kind = self.role
        if kind == "nonlinear":
            inputs = {name for layer in self.surface.layers for name in layer.space.names}
            kind = "hydro" if parameters.has_more_than_cosmology(inputs) else "gravity"
        # The distance from an edge is exact in the term's own units; its place need not be.
        shift = np.log(TYPICAL_H) if self.units == "h/Mpc" else 0.0
        time, ln_k = self._coordinates(query)
        time_limits = tuple(np.log1p(self.z_range).tolist())
        k_limits = tuple((np.log(self.k_range) + shift).tolist())
        w_early = query.values["w_early"]
        return error_of_tails(kind, (time_limits, k_limits), time, ln_k + shift, w_early)

    def at(self, k: np.ndarray, z: np.ndarray, units: str) -> "Term":
        """The same term, faster, for these points alone. What lies in a tail stays general."""
        time = np.log1p(z.ravel()) if within(z, self.z_range).all() else None
        ln_k = np.log(k.ravel()) if units == self.units and within(k, self.k_range).all() else None
        return dataclasses.replace(self, surface=self.surface.at(time, ln_k))

    def _coordinates(self, query: Query, at_rest: bool = False) -> tuple[Array, Array]:
        time = jnp.log1p(query.z)
        ln_k = jnp.log(query.k * query.k_unit(self.units))
        if at_rest:
            time = come_to_rest(time, np.log1p(self.z_range).tolist(), TIME_REACH)
            ln_k = come_to_rest(ln_k, np.log(self.k_range).tolist(), LN_K_REACH)
        return time, ln_k

    def _volume(self, query: Query) -> Any:
        return 0.0 if self.role == "baryons" else 3 * jnp.log(query.k_unit(self.units))

    def _guard(self, query: Query, k_range: Any, z_range: Any) -> Array:
        inside = within(query.k * query.k_unit(self.units), k_range)
        inside &= within(query.z, z_range)[:, None]
        if self.domain is not None:
            inside &= self.domain.contains({name: query.values[name] for name in self.domain.names})
        return jnp.where(inside, 1.0, jnp.nan)


class Factor(Node):
    """A user's `function(params, k, z)` of one cosmology, with k in 1/Mpc and z a column."""

    function: Callable[..., Any] = eqx.field(static=True)

    def log(self, query: Query) -> Float[Array, "nz nk"]:
        shape = (len(query.z), query.k.shape[1])
        k = query.k * query.k_unit("1/Mpc")
        factor = jnp.asarray(self.function(query.values, k, query.z[:, None]))
        try:
            return jnp.log(jnp.broadcast_to(factor, shape))
        except ValueError:
            raise ValueError(
                f"The factor has shape {factor.shape}, but k and z give {shape}."
            ) from None

    def error(self, query: Query) -> Prediction:
        """The error of `log` from any models that the function calls."""
        return propagated(lambda: self.log(query._replace(values=query.values.copy())))
