"""From another code's parameters to a model's, so that none is dropped."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu._jax.tracing import is_traced, namespace
from jaxemu.cosmo.parameters import DEFAULTS, T_CMB
from jaxemu.cosmo.power.parameters import DERIVED_H_TOLERANCE
from jaxemu.cosmo.power.spectrum import FEEDBACK, PowerSpectrum
from jaxemu.cosmo.quantities import MEANINGS, NEUTRINO_EV_PER_OMEGA, RULES, Quantities, Rule

# What a model takes for granted unless it has a parameter of that name: the value, and a
# tolerance that spans the conventions in use.
ASSUMED = {
    "Omega_k": (0.0, 1e-6),
    "N_eff": (3.044, 0.005),
    "N_eff_standard": (3.044, 0.005),  # the part of N_eff that the three neutrinos carry
    "T_cmb": (T_CMB, 0.001),
    "T_ncdm": (0.71611, 1e-4),
    "Y_He": (0.245, 0.01),
    "m_sterile": (0.0, 0.0),
    "alpha_s": (0.0, 0.0),
    "beta_s": (0.0, 0.0),
    "k_pivot": (0.05, 1e-6),  # in 1/Mpc; parameters at another pivot are converted
    "cs2": (1.0, 0.0),
    "mu_0": (0.0, 0.0),
}
# How many neutrinos share the mass equally, or 0 for a hierarchy that oscillations allow.
EQUAL_MASSES = "equal_masses"
# In eV, the most by which the mass-weighted mean mass may exceed a third of the sum. Up to this,
# CAMB's linear spectrum is within 1% of that for three equal masses, as the tests check.
MASS_EXCESS_LIMIT = 0.045

_NO_FEEDBACK = "It has no baryonic feedback, which a recipe like mead2020_feedback also asks for. "
_ROUNDING = 1e-4
# Codes differ in their eV per omega_nu, in counting neutrinos as matter, and a little in sigma_8.
_CONVENTIONS = {"omega_m": 0.02, "omega_nu": 0.02, "sigma_8": 0.01}
# Some count the neutrinos' kinetic energy, which outweighs a mass below this.
_KINETIC = {"m_nu": 0.002, "omega_nu": 2e-5, "Omega_nu": 5e-5}
_RULES = (
    *RULES,
    Rule("H0", ("h",), lambda h: 100 * h),
    Rule("m_nu", ("omega_nu",), lambda density: density * NEUTRINO_EV_PER_OMEGA),
    Rule("omega_c", ("omega_m", "omega_b", "omega_nu"), lambda m, b, nu: m - b - nu),
    Rule("ln10^10A_s", ("A_s",), lambda A_s: namespace(A_s).log(1e10 * A_s)),
)


class Unsupported(ValueError):
    """The set-up asks for physics that the model lacks, so a sampler must stop and not move on."""


class _Comparison(NamedTuple):
    value: Any
    expected: Any
    tolerance: Any
    complaint: str  # with a field for each of the two values


class Translator:
    """Reads a model's parameters from those of a host code.

    Args:
        names: From the host's names to standard ones, or to None if P(k, z) does not depend on
            them. Of two names for one thing the earlier is used, and the later must agree.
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
        renamed = dict(pk.parameters.names)
        self.pk = pk
        self.ignore = set(ignore.replace(",", " ").split() if isinstance(ignore, str) else ignore)
        self._free = {renamed.get(name, name): name for name in pk.space.names}
        self._held = {renamed.get(name, name): value for name, value in pk.parameters.fixed}
        self._own = {meaning(name): name for name in (*self._free, *self._held)}
        self.names = {**names, **{spelling(n): n for n in self._own if n not in MEANINGS}}

    def check_known(self, names: Collection[str]) -> None:
        """Raise `Unsupported` if the model has no use for one of these names."""
        self._sources(dict.fromkeys(names))

    def for_linear(self) -> "Translator":
        """The same for `pk.gravity_only()`, accepting the feedback that a linear spectrum lacks."""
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
        for name in [name for name in given if self.names.get(name) and name not in self.ignore]:
            for comparison in self._comparisons(name, given, sources, known, theta):
                theta = theta * _agreement(name, comparison)
        return theta

    def derived(self, given: Mapping[str, Any], theta: Any, standard: str) -> float:
        """A quantity that follows from `theta`, as the host defines it: A_s is at its pivot."""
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
        """For each thing that is given, the host's name that it is read from."""
        sources: dict[str, str] = {}
        for name in sorted((n for n in self.names if n in given), key=self.ignore.__contains__):
            if standard := self.names[name]:
                sources.setdefault(meaning(standard), name)
        usable = {*self._own, *ASSUMED, EQUAL_MASSES}
        unknown = [name for name in given if name not in self.names]
        unknown += [name for thing, name in sources.items() if thing not in usable]
        if unknown := [name for name in unknown if name not in self.ignore]:
            feedback = _NO_FEEDBACK if FEEDBACK in map(self.names.get, unknown) else ""
            raise Unsupported(
                f"The model does not know {', '.join(unknown)}. {feedback}Remove what it cannot "
                "use, or list it in `ignore` if the spectrum need not depend on it."
            )
        return sources

    def _known(self, given: Mapping[str, Any], sources: Mapping[str, str]) -> Quantities:
        fallback = DEFAULTS | {name: value for name, value in self._held.items() if value != "cmb"}
        if self._own["omega_nu"] != "omega_nu" and self._own["omega_nu"] in self._held:
            del fallback["omega_nu"]  # held under another name, from which it follows
        values = {name: value for name, value in fallback.items() if meaning(name) not in sources}
        values |= {str(self.names[name]): given[name] for name in sources.values()}
        return Quantities(values, _RULES)

    def _inputs(self, known: Quantities) -> dict[str, Any]:
        inputs = {}
        for standard, own in self._free.items():
            other = {"sigma_8": "A_s", "A_s": "sigma_8"}.get(standard, "")
            if standard in known:
                inputs[own] = known[standard]
            elif other in known and self.pk.parameters.knows(other):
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

    def _comparisons(
        self,
        name: str,
        given: Mapping[str, Any],
        sources: Mapping[str, str],
        known: Quantities,
        theta: Any,
    ) -> Iterator[_Comparison]:
        """What must hold for the parameter `name` to be honoured; nothing if it is an input."""
        value, standard = given[name], str(self.names[name])
        thing = meaning(standard)
        own, source = self._own.get(thing), sources[thing]
        if source != name:
            values = known if standard in known else self.pk.parameters.values(theta)
            expected = values.get(standard, np.nan)
            tolerance = _CONVENTIONS.get(thing, _ROUNDING) * abs(expected) + _KINETIC.get(
                standard, 0
            )
            yield _Comparison(value, expected, tolerance, f"{name} = {{}}, but {source} gives {{}}")
        elif own in self._held and self._held[own] == "cmb":
            complaint = "h = {}, but the model derives it from the CMB's acoustic scale as {}"
            derived = self.pk.parameters.values(theta)["h"]
            yield _Comparison(known["h"], derived, DERIVED_H_TOLERANCE, complaint)
        elif own in self._held:
            held = float(self._held[own])
            complaint = f"{name} gives {own} = {{}}, but the model holds it at {{}}"
            yield _Comparison(known.get(own, np.nan), held, _ROUNDING * abs(held), complaint)
        elif thing == EQUAL_MASSES:
            _check_split(name, value, known["m_nu"])
        elif own is None and thing in ASSUMED and thing != "k_pivot":
            yield _Comparison(value, *ASSUMED[thing], f"{name} = {{}}, but the model assumes {{}}")


def meaning(standard: str) -> str:
    """The thing that a standard name sets: H0 and h both set h."""
    return MEANINGS.get(standard, standard)


def joined(cosmology: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """A host's parameters and those given to its adapter, none of which may be in both."""
    if twice := [name for name in others if name in cosmology]:
        raise Unsupported(f"{', '.join(twice)} comes from the cosmology; do not give it again.")
    return {**cosmology, **others}


def sharing_species(masses: np.ndarray, degeneracies: Any = 1.0) -> float:
    """The number of equal masses that have the same sum, and the same sum of squares."""
    if not masses.any():
        return 3
    return round(np.sum(degeneracies * masses) ** 2 / np.sum(degeneracies * masses**2), 6)


def _check_split(name: str, species: float, total: float) -> None:
    """Models have three equal masses. Refuse a split that moves P by more than 1%."""
    if species == 3 or total == 0:
        return
    cause = "The model knows only the sum of the neutrino masses, and takes three equal ones."
    remedy = f"Use three equal masses, or list {name} in `ignore`."
    if species and total * abs(1 / species - 1 / 3) > MASS_EXCESS_LIMIT:
        raise Unsupported(
            f"{cause} With {total:.3g} eV in {species:.2g} species, P(k) can differ by more "
            f"than 1%. {remedy}"
        )
    warnings.warn(f"{cause} This split changes P(k) by less than 1%. {remedy}", stacklevel=2)


def _agreement(name: str, comparison: _Comparison) -> Any:
    """1 if the two values agree; else NaN, or an error if they are concrete."""
    value, expected, tolerance, complaint = comparison
    close = abs(value - expected) <= tolerance
    if is_traced(close):
        return namespace(close).where(close, 1.0, np.nan)
    if not close:
        raise Unsupported(
            f"{complaint.format(f'{value:.6g}', f'{expected:.6g}')}. Change it, choose another "
            f"model, or list {name} in `ignore` to accept the difference."
        )
    return 1.0
