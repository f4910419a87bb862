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
from jaxemu.cosmo.power.tails import (
    K_LIMITS,
    Z_LIMITS,
    Tails,
    extrapolation_error,
    remoteness,
    soft_clip,
)
from jaxemu.cosmo.quantities import Quantities
from jaxemu.emulator.surface import Surface

UNITS = ("1/Mpc", "h/Mpc")
TYPICAL_H = 0.7
# How far past its edge the model's own slope still counts, in ln k and in ln(1 + z).
LN_K_REACH = 0.1
TIME_REACH = 0.05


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
    """ln P, or ln of a factor on P, as a surface in `time` = ln(1 + z) and ln k.

    `role` is "nonlinear" or "linear" for P. For a factor it is "simulations" (over the nonlinear
    term), "baryons", or "cold" (cold matter over all matter). A term that came from another model
    keeps that model's `domain`, in the standard names.
    """

    surface: Surface
    role: str = eqx.field(static=True)
    k_range: tuple[float, float] = eqx.field(static=True)
    z_range: tuple[float, float] = eqx.field(static=True)
    units: str = eqx.field(static=True, default=UNITS[0])
    domain: Space | None = eqx.field(static=True, default=None)

    @property
    def is_factor(self) -> bool:
        """Whether the term is a ratio of spectra, which has no units."""
        return self.role not in ("nonlinear", "linear")

    def log(self, query: Query) -> Float[Array, "nz nk"]:
        """The term inside its range, and NaN outside."""
        value = self.surface(query.values, *self._coordinates(query)) + self._volume(query)
        return value * self._guard(query, self.k_range, self.z_range)

    def extended_log(self, query: Query, tails: Tails) -> Float[Array, "nz nk"]:
        """The term at any k and z. Beyond its range a factor levels off, and P is extrapolated."""
        asked = self._coordinates(query)
        edge = self._coordinates(query, clipped=True)
        value = self.surface(query.values, *edge) + self._volume(query)
        if not self.is_factor:
            ln_h = jnp.log(query.values["h"]) if self.units == "h/Mpc" else 0.0
            start, end = ((time, ln_k + ln_h) for time, ln_k in (edge, asked))
            value += tails.change(query.values, self.role == "nonlinear", start, end)
        return value * self._guard(query, K_LIMITS, Z_LIMITS)

    def error(self, query: Query, extended: bool) -> Prediction:
        """The emulators' error. Beyond the trained range it is that of the nearest edge."""
        moving = query.units != self.units or len(query.k) > 1
        return self.surface.error(query.values, *self._coordinates(query, extended), moving)

    def extrapolation_error(self, query: Query, parameters: PowerParameters) -> Prediction:
        """The error that extrapolation adds, which is zero inside the trained range."""
        kind = self.role
        if kind == "nonlinear":
            inputs = {name for layer in self.surface.layers for name in layer.space.names}
            kind = "hydro" if parameters.has_more_than_cosmology(inputs) else "gravity"
        # The tables are in 1/Mpc. A typical h will do, as it cancels in the distance from an edge.
        shift = np.log(TYPICAL_H) if self.units == "h/Mpc" else 0.0
        time, ln_k = self._coordinates(query)
        time_limits = tuple(np.log1p(self.z_range).tolist())
        k_limits = tuple((np.log(self.k_range) + shift).tolist())
        remote = remoteness(query.values)
        return extrapolation_error(kind, (time_limits, k_limits), time, ln_k + shift, remote)

    def at(self, k: np.ndarray, z: np.ndarray, units: str) -> "Term":
        """A faster term for these points alone. An axis that leaves the range is not fixed."""
        time = np.log1p(z.ravel()) if within(z, self.z_range).all() else None
        ln_k = np.log(k.ravel()) if units == self.units and within(k, self.k_range).all() else None
        return dataclasses.replace(self, surface=self.surface.at(time, ln_k))

    def _coordinates(self, query: Query, clipped: bool = False) -> tuple[Array, Array]:
        """ln(1 + z) and ln k in the term's units. If `clipped`, they level off at its edges."""
        time = jnp.log1p(query.z)
        ln_k = jnp.log(query.k * query.k_unit(self.units))
        if clipped:
            time = soft_clip(time, np.log1p(self.z_range).tolist(), TIME_REACH)
            ln_k = soft_clip(ln_k, np.log(self.k_range).tolist(), LN_K_REACH)
        return time, ln_k

    def _volume(self, query: Query) -> Any:
        """What ln P gains in going from the term's units to those of the query."""
        return 0.0 if self.is_factor else 3 * jnp.log(query.k_unit(self.units))

    def _guard(self, query: Query, k_range: Any, z_range: Any) -> Array:
        inside = within(query.k * query.k_unit(self.units), k_range)
        inside &= within(query.z, z_range)[:, None]
        if self.domain is not None:
            # `stack` tells a prior of these limits too.
            theta = self.domain.stack({name: query.values[name] for name in self.domain.names})
            inside &= self.domain.contains(theta)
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
