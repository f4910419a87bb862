"""`PowerSpectrum`: an emulator of P(k, z), with units, interpolation and named parameters."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.tracing import is_traced
from jaxemu.core.checks import as_floats
from jaxemu.core.space import Parameters, Range, Space
from jaxemu.core.stored import Info
from jaxemu.cosmo.parameters import Cosmology, require_choice
from jaxemu.cosmo.power.function import PowerFunction, Request
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.simulator_error import SimulatorError
from jaxemu.cosmo.power.terms import UNITS, Factor, Term
from jaxemu.cosmo.quantities import FEEDBACK
from jaxemu.emulator.alignment import Axis
from jaxemu.emulator.emulator import Emulator
from jaxemu.emulator.surface import Surface
from jaxemu.numerics.spline import Spline

# Each spectrum's `cold` is kept, so that calling it in a loop does not copy its arrays again.
_COLD: "WeakKeyDictionary[PowerSpectrum, PowerSpectrum]" = WeakKeyDictionary()


class BaryonFactor(PowerFunction, kind="baryon-factor"):
    """P with baryonic feedback over P with gravity alone, called like a spectrum."""


class PowerSpectrum(PowerFunction, kind="power-spectrum"):
    """An emulated P(k, z), from `jaxemu.load` or `fit_power`: `pk(params, k, z)`.

    See `PowerFunction` for the parameters, the units and what happens outside the domain.
    """

    linear_part: Term | None = None
    # The parameters that only feedback or a user's factor depends on
    factor_names: tuple[str, ...] = eqx.field(static=True, default=())
    # Only `cold`, `baryon_factor` and `with_simulator_error` use these three.
    cold_part: Term | None = None
    feedback_part: BaryonFactor | None = None
    simulator_error: SimulatorError | None = None

    @classmethod
    def from_emulators(
        cls,
        nonlinear: Emulator,
        k: Float[ArrayLike, " nk"],
        z: Float[ArrayLike, " nz"],
        *,
        linear: Emulator | tuple[Emulator, ArrayLike, ArrayLike] | None = None,
        amplitude: Emulator | None = None,
        fixed: Mapping[str, float | str] | None = None,
        names: Mapping[str, str] | None = None,
        units: str = "1/Mpc",
        info: Mapping[str, Any] | None = None,
    ) -> "PowerSpectrum":
        """A spectrum from emulators with `transform="log"` and outputs of shape (nz, nk).

        Args:
            k, z: Their grid, increasing. k and P are in `units`.
            linear: The linear spectrum, on this grid or as (emulator, k, z) on its own.
            amplitude, fixed, names: As for `PowerParameters`.
            info: The model's record; by default that of `nonlinear`.
        """
        parameters = PowerParameters(nonlinear.space, fixed, names, amplitude)
        linear_term = None
        if linear is not None:
            emulator, *grid = linear if isinstance(linear, tuple | list) else (linear, k, z)
            parameters.require(emulator.space.names, "The linear spectrum's emulator")
            linear_term = _term("linear", emulator, grid[0], grid[1], units)
        term = _term("nonlinear", nonlinear, k, z, units)
        record = Info(nonlinear.info if info is None else info)
        return cls(parameters, (term,), linear_term, info=record)

    @property
    def has_linear(self) -> bool:
        """Whether the model holds a linear spectrum."""
        return self.linear_part is not None

    @property
    def is_cold(self) -> bool:
        """Whether this is the spectrum of dark matter and baryons, without the neutrinos."""
        return self.info.get("matter") == "cold"

    @property
    def has_cold(self) -> bool:
        """Whether the model can give `cold`."""
        return self.is_cold or self.cold_part is not None or self._is_massless

    @property
    def cold(self) -> "PowerSpectrum":
        """The spectrum of baryons and dark matter, of their own contrast as in CAMB.

        It has the same parameters and calls. sigma_8 stays that of all matter.
        """
        if self.is_cold and self.info.get("mean_density") == "total":
            raise ValueError(
                "This spectrum is relative to the density of all matter. For that of the cold "
                'matter\'s own contrast, use jaxemu.load("mira-titan").cold.'
            )
        if self.is_cold or self._is_massless:
            return self
        if self.cold_part is None:
            raise ValueError(
                'This model has only the spectrum of all matter. Fit one with matter="cold".'
            )
        if self not in _COLD:
            terms = (*self.terms, self.cold_part)
            _COLD[self] = dataclasses.replace(
                self, terms=terms, info=Info(self.info, matter="cold")
            )
        return _COLD[self]

    @property
    def _is_massless(self) -> bool:
        held = self.parameters.held
        return any(held.get(name) == 0 for name in ("omega_nu", "Omega_nu", "m_nu"))

    def with_simulator_error(self) -> "PowerSpectrum":
        """The same values, with an error that also holds that of the simulations or of HMcode.

        It says how far another N-body suite would lie. It does not cover the model of feedback.
        """
        if self.simulator_error is None:
            raise ValueError(
                'This model has no estimate of its simulator\'s error; "goku", "mira-titan" and '
                '"camb" have. An `inference.Discrepancy` can allow for one in a likelihood.'
            )
        return dataclasses.replace(self, source_error=self.simulator_error)

    @property
    def emulator(self) -> Emulator:
        """The `Emulator` on the training grid, with its runs, for validation."""
        if self.engine is None:
            raise ValueError(
                "This model is a sum of parts, with no one set of training runs. Validate "
                "`pk.at(k, z)` against test runs."
            )
        return self.engine

    @property
    def baryon_factor(self) -> BaryonFactor:
        """The feedback alone: call `pk.baryon_factor(params, k, z)`, or pass it to `times`."""
        if terms := tuple(term for term in self.terms if term.role == "baryons"):
            return BaryonFactor(self.parameters, terms, tails=self.tails, info=self.info)
        if self.feedback_part is None:
            raise ValueError('This model has no baryonic feedback; "camb" and "goku" have.')
        return dataclasses.replace(self.feedback_part, tails=self.tails)

    def linear(
        self, params: Parameters, k: ArrayLike, z: ArrayLike, units: str = "1/Mpc"
    ) -> Float[Array, "*batch_z_k"]:
        """The linear spectrum, of shape (..., nz, nk). Feedback parameters may be left out."""
        return self._values(params, k, z, Request.of(units, linear=True))

    def gravity_only(self) -> "PowerSpectrum":
        """The same model without feedback or other factors, and without their parameters."""
        space = Space({n: r for n, r in self.space.limits.items() if n not in self.factor_names})
        parameters = self.parameters.with_space(space)
        terms = tuple(term for term in self.terms if term.role != "baryons")
        return dataclasses.replace(
            self, parameters=parameters, terms=terms, factors=(), factor_names=()
        )

    def times(
        self,
        factor: BaryonFactor | Callable[[Mapping[str, Array], Array, Array], ArrayLike],
        parameters: Mapping[str, Range | Sequence[float]] | None = None,
    ) -> "PowerSpectrum":
        """This spectrum multiplied by a factor; `linear` stays as it is.

        Args:
            factor: The `baryon_factor` of "camb" or "goku", which adds log10_T_agn and narrows the
                domain to its own. Or a positive JAX function `factor(params, k, z)` of one
                cosmology's named parameters, k in 1/Mpc of shape (1 or nz, nk), and z of shape
                (nz, 1); the product can then not be saved.
            parameters: The names and ranges of the function's own parameters.
        """
        if isinstance(factor, BaryonFactor) and parameters is None:
            return self._with_baryons(factor)
        if isinstance(factor, PowerFunction) or not callable(factor):
            raise ValueError(
                "The factor must be a model's `baryon_factor`, or a function of (params, k, z) "
                "with its `parameters`."
            )
        extra = dict(parameters or {})
        if taken := [name for name in extra if self.parameters.knows(name)]:
            raise ValueError(f"The model has {', '.join(taken)} already; the factor can use it.")
        merged = self.parameters.with_space(Space(self.space.limits | extra))
        return dataclasses.replace(
            self,
            parameters=merged,
            factors=(*self.factors, Factor(factor)),
            factor_names=(*self.factor_names, *extra),
        )

    def cosmology(self, params: Parameters) -> Cosmology:
        """The standard parameters, with derived and held ones filled in."""
        return self.parameters.cosmology(self._guarded(params))

    def A_s(self, params: Parameters) -> Float[Array, " *batch"]:
        """The primordial amplitude at 0.05/Mpc that goes with `params`. It is differentiable."""
        return self._amplitude("A_s", params)

    def sigma_8(self, params: Parameters) -> Float[Array, " *batch"]:
        """The sigma_8 that goes with `params`, which may give A_s. It is differentiable."""
        return self._amplitude("sigma_8", params)

    def terms_for(self, linear: bool) -> tuple[Term, ...]:
        if linear and self.linear_part is not None:
            return (self.linear_part, *(term for term in self.terms if term.role == "cold"))
        return super().terms_for(linear)

    def spare_names(self, linear: bool) -> tuple[str, ...]:
        return self.factor_names if linear else ()

    def _guarded(self, params: Parameters) -> Any:
        theta = self.parameters.stack(params, self.factor_names)
        return theta * self.space.guard(theta)[..., None] if is_traced(theta) else theta

    def _amplitude(self, name: str, params: Parameters) -> Array:
        theta = self._guarded(params)
        values = self.parameters.values(theta)
        if name not in values:
            raise ValueError(f"This model cannot convert its amplitude to {name}.")
        return jnp.broadcast_to(values[name], theta.shape[:-1])

    def _with_baryons(self, factor: BaryonFactor) -> "PowerSpectrum":
        if self.parameters.knows(FEEDBACK):
            raise ValueError("This spectrum has feedback already; start from its `gravity_only()`.")
        theirs = factor.space.limits
        ranges = {n: _narrowed(n, r, theirs.get(n)) for n, r in self.space.limits.items()}
        amplitude = None if self.parameters.knows("sigma_8") else factor.parameters.amplitude
        merged = self.parameters.with_space(Space(ranges | {FEEDBACK: theirs[FEEDBACK]}), amplitude)
        merged.require(factor.space.names, "The baryon factor")
        terms = (dataclasses.replace(term, domain=factor.space) for term in factor.terms)
        return dataclasses.replace(
            self,
            parameters=merged,
            terms=(*self.terms, *terms),
            factor_names=(*self.factor_names, FEEDBACK),
        )


def require_spectrum(pk: Any) -> PowerSpectrum:
    """`pk` itself, or a ValueError if it is no power spectrum."""
    if not isinstance(pk, PowerSpectrum):
        raise ValueError(
            f'Give a PowerSpectrum, as from jaxemu.load("camb"); got a {type(pk).__name__}.'
        )
    return pk


def checked_grid(k: ArrayLike, z: ArrayLike, units: str) -> tuple[np.ndarray, np.ndarray]:
    """A training grid as float64 vectors, or a ValueError that says what is wrong with it."""
    require_choice("units", units, UNITS)
    k, z = (np.array(as_floats(axis, name), float, ndmin=1) for axis, name in ((k, "k"), (z, "z")))
    for name, axis, allowed, rule in (("k", k, k > 0, "above 0"), ("z", z, z >= 0, "0 or more")):
        if axis.ndim > 1 or not axis.size or not (allowed & np.isfinite(axis)).all():
            raise ValueError(f"{name} must be a vector of finite numbers, each {rule}.")
        if (np.diff(axis) <= 0).any():
            raise ValueError(f"{name} must increase, without repeats.")
    return k, z


def _term(role: str, emulator: Emulator, k: ArrayLike, z: ArrayLike, units: str) -> Term:
    k, z = checked_grid(k, z, units)
    if emulator.transform != "log" or emulator.shape != (len(z), len(k)):
        raise ValueError(
            f'The {role} emulator must have transform="log" and shape {(len(z), len(k))}, which is '
            f"(nz, nk); it has {emulator.transform!r} and {emulator.shape}."
        )
    surface = Surface.of([emulator], Axis(Spline(np.log1p(z))), Axis(Spline(np.log(k))))
    return Term(surface, role, (float(k[0]), float(k[-1])), (float(z[0]), float(z[-1])), units)


def _narrowed(name: str, ours: Range, theirs: Range | None) -> Range:
    """The part of our range of a parameter that the baryon factor also covers."""
    if theirs is None or theirs.plus != ours.plus:
        return ours
    low = max(ours.low, theirs.low)
    high = min(ours.high, theirs.high)
    if low >= high:
        raise ValueError(f"The spectrum and the factor have no value of {name} in common.")
    return dataclasses.replace(ours, low=low, high=high)
