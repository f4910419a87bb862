"""Cosmological quantities under their common names, each worked out from whichever are known."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

NEUTRINO_EV_PER_OMEGA = 93.14
# What each name that a user may choose stands for. A model has each of these once.
MEANINGS = {
    **{name: name for name in ("omega_m", "omega_b", "omega_nu", "h", "n_s", "sigma_8")},
    **{name: name for name in ("w_0", "w_a", "log10_T_agn")},
    **dict.fromkeys(("Omega_m", "Omega_c", "omega_c"), "omega_m"),
    **dict.fromkeys(("A_s", "ln10^10A_s", "S_8"), "sigma_8"),
    **dict.fromkeys(("Omega_nu", "m_nu"), "omega_nu"),
    "Omega_b": "omega_b",
    "H0": "h",
}


class Rule(NamedTuple):
    """`result = formula(*needs)`."""

    result: str
    needs: tuple[str, ...]
    formula: Callable[..., Any]


def _density_rules(kind: str) -> tuple[Rule, Rule]:
    return (
        Rule(f"omega_{kind}", (f"Omega_{kind}", "h"), lambda density, h: density * h**2),
        Rule(f"Omega_{kind}", (f"omega_{kind}", "h"), lambda density, h: density / h**2),
    )


def _early_dark_energy(Omega_m: Any, w_0: Any, w_a: Any) -> Any:
    """Dark energy's share of it and matter at recombination."""
    a = 1e-3
    dark_energy = (1 - Omega_m) * a ** (-3 * (w_0 + w_a)) * np.e ** (-3 * w_a * (1 - a))
    return dark_energy / (dark_energy + Omega_m)


RULES = (
    *(rule for kind in ("m", "b", "c", "nu") for rule in _density_rules(kind)),
    Rule("h", ("H0",), lambda H0: H0 / 100),
    Rule("omega_nu", ("m_nu",), lambda mass: mass / NEUTRINO_EV_PER_OMEGA),
    Rule("omega_m", ("omega_c", "omega_b", "omega_nu"), lambda c, b, nu: c + b + nu),
    Rule("sigma_8", ("S_8", "Omega_m"), lambda S_8, matter: S_8 * (0.3 / matter) ** 0.5),
    Rule("S_8", ("sigma_8", "Omega_m"), lambda sigma_8, matter: sigma_8 * (matter / 0.3) ** 0.5),
    Rule("A_s", ("ln10^10A_s",), lambda logarithm: 1e-10 * np.e**logarithm),
    # Combinations in which spectra vary most simply, as inputs of an emulator.
    Rule("omega_cb", ("omega_m", "omega_nu"), lambda matter, nu: matter - nu),
    Rule("f_b", ("omega_b", "omega_m"), lambda baryons, matter: baryons / matter),
    Rule("f_nu", ("omega_nu", "omega_m"), lambda nu, matter: nu / matter),
    Rule("w_pivot", ("w_0", "w_a"), lambda w_0, w_a: w_0 + 0.3 * w_a),
    Rule("w_early", ("w_0", "w_a"), lambda w_0, w_a: w_0 + w_a),
    Rule("Omega_de_early", ("Omega_m", "w_0", "w_a"), _early_dark_energy),
    # Spectra vary as a root of the neutrinos' mass, until that is too small to matter.
    Rule("softened_omega_nu", ("omega_nu",), lambda nu: nu + 5e-4),
)


class Quantities(Mapping[str, Any]):
    """The `known` values and all that `rules` derive from them, each computed when asked for."""

    def __init__(self, known: Mapping[str, Any], rules: tuple[Rule, ...] = RULES) -> None:
        self._values, self._rules = dict(known), rules
        self._plan: dict[str, Rule | None] = dict.fromkeys(known)
        while ready := self._next_rule():
            self._plan[ready.result] = ready

    def __getitem__(self, name: str) -> Any:
        if name not in self._values and (rule := self._plan[name]):
            self._values[name] = rule.formula(*(self[need] for need in rule.needs))
        return self._values[name]

    def copy(self) -> "Quantities":
        """The same quantities for another trace, whose results must not be remembered here."""
        return Quantities(self._values, self._rules)

    def __contains__(self, name: object) -> bool:
        return name in self._plan

    def __iter__(self) -> Iterator[str]:
        return iter(self._plan)

    def __len__(self) -> int:
        return len(self._plan)

    def _next_rule(self) -> Rule | None:
        new = (rule for rule in self._rules if rule.result not in self._plan)
        return next((rule for rule in new if all(need in self._plan for need in rule.needs)), None)
