"""What all four adapters share: reading a host code's parameters, and serving it a spectrum.

Each of the host's parameters is an input of the model, is checked against the model, or is known
not to affect P(k, z). Any other raises `Unsupported`, so that none is dropped in silence.
"""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemu.core.checks import held_guard
from jaxemu.cosmo.power.camb import LEAST_NORMAL_MASS
from jaxemu.cosmo.power.parameters import DERIVED_H_TOLERANCE
from jaxemu.cosmo.power.spectrum import PowerSpectrum, require_spectrum
from jaxemu.cosmo.power.terms import TYPICAL_H
from jaxemu.cosmo.quantities import (
    ASSUMED,
    EQUAL_MASSES,
    FEEDBACK,
    MEANINGS,
    Quantities,
    meaning,
    with_defaults,
)
from jaxemu.loading import SHIPPED, load

Source = PowerSpectrum | str | os.PathLike[str]

# The mass-weighted mean neutrino mass may exceed a third of the sum by this many eV. Up to there,
# CAMB's linear spectrum is within 1% of that for three equal masses, as the tests check.
MASS_EXCESS_LIMIT = 0.045
_SLIGHT_EXCESS = 0.016  # one mass of 0.06 eV in place of a normal ordering draws no warning
_SQUARED_MASS_SPLITTINGS = (0.0, 7.5e-5, 2.5e-3)  # from the lightest neutrino, in eV^2

# For hosts that have no feedback parameter, so that the adapter takes it as a keyword.
FEEDBACK_NAMES = {FEEDBACK: FEEDBACK, "HMCode_logT_AGN": FEEDBACK}

_REMEDY = "Change it, choose another model, or list {} in `ignore` to accept the difference."
_NO_FEEDBACK = "It has no baryonic feedback, which a recipe like mead2020_feedback also asks for. "
_ROUNDING = 1e-4  # the relative tolerance between two values of one quantity
# Wider relative tolerances. Codes differ in the eV per unit of omega_nu, in whether neutrinos count
# as matter, and a little in sigma_8.
_CONVENTIONS = {"omega_m": 0.02, "omega_nu": 0.02, "sigma_8": 0.01}
# Absolute tolerances. Some codes count the neutrinos' kinetic energy, which outweighs such a mass.
_KINETIC = {"m_nu": 0.002, "omega_nu": 2e-5, "Omega_nu": 5e-5}


class Unsupported(ValueError):
    """The set-up asks for physics that the model lacks. A sampler must stop, not skip a point."""


class Translator:
    """Reads a model's parameters from those of a host code.

    Args:
        names: From the host's names to standard ones, or to None if P(k, z) does not depend on
            them. Of two names for one parameter the earlier is used, and the later must agree.
        ignore: Host names that the user allows to differ from the model.
        spelling: How the host writes the name of a parameter that only this model has.
    """

    def __init__(
        self,
        pk: PowerSpectrum,
        names: Mapping[str, str | None],
        ignore: Collection[str] = (),
        spelling: Callable[[str], str] = str,
    ) -> None:
        self.pk = pk
        self.ignore = set(ignore.replace(",", " ").split() if isinstance(ignore, str) else ignore)
        self._free = pk.parameters.free
        self._held = pk.parameters.held
        self._own = {meaning(name): name for name in (*self._free, *self._held)}
        self.names = {**names, **{spelling(n): n for n in self._own if n not in MEANINGS}}

    def check_known(self, names: Collection[str]) -> None:
        """Raise `Unsupported` if the model has no use for one of these names."""
        self._sources(dict.fromkeys(names))

    def for_linear(self) -> "Translator":
        """A translator for `pk.gravity_only()` that ignores the parameters of feedback."""
        if not self.pk.has_linear:
            raise ValueError("This model has no linear spectrum.")
        factors = {FEEDBACK, *self.pk.factor_names}
        spare = {name for name, standard in self.names.items() if standard in factors}
        return Translator(self.pk.gravity_only(), self.names, self.ignore | spare)

    def check(self, names: Collection[str]) -> None:
        """Raise `Unsupported` if one of these names is unknown, or if one more is needed."""
        given = dict.fromkeys(names, 1.0)
        self._inputs(self._known(given, self._sources(given)))

    def parameters(self, given: Mapping[str, Any]) -> Float[Any, " d"]:
        """The model's free parameters, from the host's.

        Outside the domain this raises ValueError, and for a value that the model cannot honour,
        `Unsupported`. Traced values give NaN in both cases.
        """
        sources = self._sources(given)
        given = self._at_own_pivot(given, sources)
        known = self._known(given, sources)
        theta = self.pk.stack(self._inputs(known))
        for name in given:
            if self.names.get(name) and name not in self.ignore:
                try:
                    theta = theta * self._agreement(name, given[name], sources, known, theta)
                except ValueError as error:
                    raise Unsupported(f"{error} {_REMEDY.format(name)}") from None
                if self.names[name] == EQUAL_MASSES:
                    _check_split(self.pk, name, given[name], known["m_nu"])
        return theta

    def derived(self, given: Mapping[str, Any], theta: Any, standard: str) -> float:
        """A quantity that follows from `theta`. A_s is given at the host's pivot."""
        value = float(self.pk.parameters.values(theta)[standard])
        if standard != "A_s":
            return value
        return value / np.exp(self._pivot_shifts(given, self._sources(given)).get("ln10^10A_s", 0))

    def _pivot_shifts(self, given: Mapping[str, Any], sources: Mapping[str, str]) -> dict[str, Any]:
        """What the primordial parameters gain when the host's pivot moves to the model's.

        ln P = ln A_s + (n_s - 1) x + alpha_s x^2 / 2 + beta_s x^3 / 6, with x = ln(k / k_pivot).
        """
        if "k_pivot" not in sources or "k_pivot" in self._own:
            return {}
        name = sources["k_pivot"]
        if not given[name] > 0:
            raise Unsupported(f"{name} = {given[name]}, but a pivot must be above 0.")
        known = self._known(given, sources)
        if "n_s" not in known:
            raise Unsupported(self._missing("n_s"))
        x = np.log(ASSUMED["k_pivot"][0] / given[name])
        alpha = known.get("alpha_s", 0.0)
        beta = known.get("beta_s", 0.0)
        return {
            "ln10^10A_s": (known["n_s"] - 1) * x + alpha * x**2 / 2 + beta * x**3 / 6,
            "n_s": alpha * x + beta * x**2 / 2,
            "alpha_s": beta * x,
        }

    def _at_own_pivot(
        self, given: Mapping[str, Any], sources: Mapping[str, str]
    ) -> Mapping[str, Any]:
        """The same primordial spectrum, described at the model's pivot."""
        if not (shifts := self._pivot_shifts(given, sources)):
            return given
        moved = dict(given)
        for name, value in given.items():
            standard = self.names.get(name)
            if standard == "A_s":
                moved[name] = value * np.exp(shifts["ln10^10A_s"])
            elif standard in shifts:
                moved[name] = value + shifts[standard]
        return moved

    def _sources(self, given: Mapping[str, Any]) -> dict[str, str]:
        """For each standard parameter that is given, the host's name that it is read from."""
        sources: dict[str, str] = {}
        for name in sorted((n for n in self.names if n in given), key=self.ignore.__contains__):
            if standard := self.names[name]:
                sources.setdefault(meaning(standard), name)
        usable = {*self._own, *ASSUMED, EQUAL_MASSES}
        unknown = [name for name in given if name not in self.names]
        unknown += [name for target, name in sources.items() if target not in usable]
        if unknown := [name for name in unknown if name not in self.ignore]:
            feedback = _NO_FEEDBACK if FEEDBACK in map(self.names.get, unknown) else ""
            raise Unsupported(
                f"The model does not know {', '.join(unknown)}. {feedback}Remove what it cannot "
                "use, or list it in `ignore` if the spectrum need not depend on it."
            )
        return sources

    def _known(self, given: Mapping[str, Any], sources: Mapping[str, str]) -> Quantities:
        """The given values under standard names, with held values and defaults for the rest."""
        held = {name: value for name, value in self._held.items() if value != "cmb"}
        return with_defaults(
            {str(self.names[name]): given[name] for name in sources.values()}, held
        )

    def _inputs(self, known: Quantities) -> dict[str, Any]:
        """The model's free parameters by name. It converts between sigma_8 and A_s itself."""
        inputs = {}
        for standard, own in self._free.items():
            other = "A_s" if "A_s" in known else "sigma_8"
            is_amplitude = meaning(standard) == "sigma_8"
            if standard in known:
                inputs[own] = known[standard]
            elif is_amplitude and other in known and self.pk.parameters.knows(other):
                inputs[other] = known[other]
            else:
                raise Unsupported(self._missing(standard))
        return inputs

    def _missing(self, standard: str) -> str:
        names = [n for n, s in self.names.items() if s and meaning(s) == meaning(standard)]
        advice = " Or set the option `gravity_only`." if standard == FEEDBACK else ""
        return (
            f"The model needs {standard}, which does not follow from the given parameters. "
            f"The names that bear on it are {', '.join(names)}.{advice}"
        )

    def _agreement(
        self, name: str, value: Any, sources: Mapping[str, str], known: Quantities, theta: Any
    ) -> Any:
        """The guard that the model honours the host's parameter `name`. An input needs none."""
        standard = str(self.names[name])
        target = meaning(standard)
        own = self._own.get(target)
        if sources[target] != name:  # a second name for one parameter
            values = known if standard in known else self.pk.parameters.values(theta)
            expected = values.get(standard, np.nan)
            tolerance = _CONVENTIONS.get(target, _ROUNDING) * abs(expected)
            tolerance += _KINETIC.get(standard, 0)
            return held_guard(name, value, expected, sources[target] + " gives {:.6g}.", tolerance)
        if own in self._held and self._held[own] == "cmb":
            derived = self.pk.parameters.values(theta)["h"]
            refusal = "the model derives it from the CMB's acoustic scale as {:.6g}."
            return held_guard("h", known["h"], derived, refusal, DERIVED_H_TOLERANCE)
        if own in self._held:
            held = float(self._held[own])
            value = known.get(own, np.nan)
            refusal = "the model holds it at {:.6g}."
            return held_guard(f"{name} gives {own}", value, held, refusal, _ROUNDING * abs(held))
        if own is None and target in ASSUMED and target != "k_pivot":
            assumed, tolerance = ASSUMED[target]
            return held_guard(name, value, assumed, "the model assumes {:.6g}.", tolerance)
        return 1.0


def joined(cosmology: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a host's parameters with those given to its adapter, refusing any given twice."""
    if twice := [name for name in others if name in cosmology]:
        raise Unsupported(f"{', '.join(twice)} comes from the cosmology; do not give it again.")
    return {**cosmology, **others}


def sharing_species(masses: np.ndarray, degeneracies: Any = 1.0) -> float:
    """The effective number of massive neutrinos: (sum of m)^2 / (sum of m^2)."""
    if not masses.any():
        return 3
    return round(np.sum(degeneracies * masses) ** 2 / np.sum(degeneracies * masses**2), 6)


def _species_in_normal_ordering(total: float) -> float:
    """`sharing_species` for the masses of a normal ordering that have this sum."""
    if total < LEAST_NORMAL_MASS:
        return 1.0
    from scipy.optimize import brentq

    def masses(lightest: float) -> np.ndarray:
        return np.sqrt(lightest**2 + np.array(_SQUARED_MASS_SPLITTINGS))

    return sharing_species(masses(brentq(lambda m: masses(m).sum() - total, 0, total)))


def _check_split(pk: PowerSpectrum, name: str, species: float, total: float) -> None:
    """Refuse a split of the mass that moves P by more than 1%. A hierarchy has 0 `species`."""
    is_ordered = pk.info.get("neutrinos") == "normal"
    if total == 0 or species == (0 if is_ordered else 3):
        return
    own = _species_in_normal_ordering(float(total)) if is_ordered else 3
    excess = total * abs(1 / species - 1 / own) if species else None
    if is_ordered and excess is not None and excess < _SLIGHT_EXCESS:
        return
    split = "a normal ordering" if is_ordered else "three equal masses"
    cause = f"The model knows only the sum of the neutrino masses, and takes {split}."
    remedy = f"Use {split}, or list {name} in `ignore`."
    if excess and excess > MASS_EXCESS_LIMIT:
        raise Unsupported(
            f"{cause} With {total:.3g} eV in {species:.2g} species, P(k) can differ by more "
            f"than 1%. {remedy}"
        )
    warnings.warn(f"{cause} This split changes P(k) by less than 1%. {remedy}", stacklevel=2)


def spectrum(source: Source, gravity_only: bool = False) -> PowerSpectrum:
    """The spectrum for a model, a shipped model's name or a file.

    It is `extended()`, since every host integrates beyond the trained range.
    """
    if isinstance(source, str) and source in (path.stem for path in SHIPPED.glob("*.npz")):
        return _shipped(source, gravity_only)
    pk = require_spectrum(load(source) if isinstance(source, str | os.PathLike) else source)
    return (pk.gravity_only() if gravity_only else pk).extended()


def require_total(pk: PowerSpectrum, host: str, advice: str = "") -> None:
    """Raise ValueError for a spectrum of cold matter, which `host` would take for all matter."""
    if pk.is_cold:
        raise ValueError(
            f"This is the spectrum of cold matter, without the neutrinos, but {host} would take it "
            f'for that of all matter. Use a total spectrum, such as "mira-titan". {advice}'.strip()
        )


def fields_of(pk: PowerSpectrum) -> dict[str, PowerSpectrum]:
    """The spectra that a model serves, under "total" and "cold"."""
    if pk.is_cold:
        return {"cold": pk}
    return {"total": pk} | ({"cold": pk.cold} if pk.has_cold else {})


def to_own_contrast(pk: PowerSpectrum, theta: Any) -> float:
    """The factor that normalises a cold spectrum by the mean density of cold matter.

    Boltzmann codes use that convention, but `mira-titan-cb` uses the mean density of all matter.
    """
    if not (pk.is_cold and pk.info.get("mean_density") == "total"):
        return 1.0
    return float(1 - pk.parameters.values(theta)["f_nu"]) ** -2


def warn_of_extrapolation(pk: PowerSpectrum, k_max: float, z_max: float, units: str) -> None:
    """Warn if a requested grid passes the trained range, taking a typical h for the units."""
    to_mpc = {"1/Mpc": 1.0, "h/Mpc": TYPICAL_H}
    if k_max * to_mpc[units] > pk.k_range[1] * to_mpc[pk.units] or z_max > pk.z_range[1]:
        warnings.warn(
            f"k up to {k_max:g} {units} and z up to {z_max:g} are asked of a model trained to "
            f"{pk.k_range[1]:.3g} {pk.units} and z = {pk.z_range[1]:.3g}. Beyond those it follows "
            "the shape of Halofit.",
            stacklevel=2,
        )


# A chain that builds an adapter at each step must not read the file at each step.
@cache
def _shipped(name: str, gravity_only: bool) -> PowerSpectrum:
    return spectrum(load(name), gravity_only)
