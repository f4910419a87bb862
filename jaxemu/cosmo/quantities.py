"""The one table of cosmological quantities, and all that is derived from it.

Defaults, limits, conversions, error messages and the adapters' names are all read from `TABLE`.
To teach jaxemu another quantity, or another code's name for one, add to the table.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxemu._jax.tracing import namespace
from jaxemu.core.checks import respelt, unknown_name
from jaxemu.core.space import Range

T_CMB = 2.7255  # K
NEUTRINO_EV_PER_OMEGA = 93.14
STANDARD_N_EFF = 3.044
FEEDBACK = "log10_T_agn"
# The number of neutrinos that share the mass equally, or 0 for a normal or inverted hierarchy.
EQUAL_MASSES = "equal_masses"


class Quantity(NamedTuple):
    """One row of `TABLE`. Several names in one string are separated by spaces.

    Attributes:
        sets: The standard parameter that a user may give this quantity for, as H0 sets h.
        limits: The physical limits of a field of `Cosmology`. Such a quantity sets itself,
            unless `sets` names another.
        default: Its value where it is left out.
        assumed: The value that every model without this parameter takes for granted, and a
            tolerance that spans the conventions in use. The adapters check both.
        formulae: Each way to compute it, from the names of its arguments to a function.
        hint: Advice for a value outside the limits.
        equation: The conversion to show to a user whose model takes another form of it. The
            standard parameter stands on the left.
        absent: What to tell a user whose model does not take it in any form.
        camb, classy, cosmosis, ccl, jax_cosmo: Its names in each host code.
        spellings: Further names, as in CosmoMC and astropy, that an error message recognises.
    """

    sets: str = ""
    limits: Range | None = None
    default: float | None = None
    assumed: tuple[float, float] | None = None
    formulae: Mapping[str, Callable[..., Any]] = {}
    hint: str = ""
    equation: str = ""
    absent: str = ""
    camb: str = ""
    classy: str = ""
    cosmosis: str = ""
    ccl: str = ""
    jax_cosmo: str = ""
    spellings: str = ""


def _times_h2(density: Any, h: Any) -> Any:
    return density * h**2


def _over_h2(density: Any, h: Any) -> Any:
    return density / h**2


def dark_energy_share(a: Any, Omega_m: Any, w_0: Any, w_a: Any) -> Any:
    """rho_de / (rho_de + rho_m) at the scale factor a."""
    dark_energy = (1 - Omega_m) * a ** (-3 * (w_0 + w_a)) * np.e ** (-3 * w_a * (1 - a))
    return dark_energy / (dark_energy + Omega_m)


# fmt: off
TABLE = {
    # The standard parameters
    "omega_m": Quantity(
        limits=Range(0.02, 0.8), hint="omega_m is a physical density: multiply Omega_m by h^2.",
        formulae={"Omega_m h": _times_h2, "omega_c omega_b omega_nu": lambda c, b, nu: c + b + nu},
        cosmosis="ommh2", spellings="omega_M ommh2 omh2 omegamh2 Omega_mh2"),
    "omega_b": Quantity(
        limits=Range(0.002, 0.045), hint="omega_b is a physical density: multiply Omega_b by h^2.",
        formulae={"Omega_b h": _times_h2},
        camb="ombh2 omegabh2", cosmosis="ombh2", spellings="omega_B Omega_bh2"),
    "omega_nu": Quantity(
        limits=Range(0.0, 0.03), default=0.0,
        hint="omega_nu is a physical density: divide the sum of the masses by 93.14 eV.",
        formulae={"Omega_nu h": _times_h2, "m_nu": lambda mass: mass / NEUTRINO_EV_PER_OMEGA},
        camb="omnuh2 omnuh2_active", cosmosis="omnuh2",
        spellings="omega_ncdm omeganuh2 Omega_nuh2"),
    "h": Quantity(
        limits=Range(0.2, 1.5), hint="h is H0 divided by 100 km/s/Mpc.",
        formulae={"H0": lambda H0: H0 / 100},
        cosmosis="h0", ccl="h", jax_cosmo="h", spellings="little_h"),
    "n_s": Quantity(
        limits=Range(0.5, 1.5),
        camb="ns", cosmosis="n_s", ccl="n_s", jax_cosmo="n_s", spellings="N_s"),
    "sigma_8": Quantity(
        limits=Range(0.01, 2.5),
        formulae={"S_8 Omega_m": lambda S_8, Omega_m: S_8 * (0.3 / Omega_m) ** 0.5},
        camb="sigma8", cosmosis="sigma8_input sigma_8_input sigma_8", ccl="sigma8",
        jax_cosmo="sigma8", spellings="Sigma_8 sig_8"),
    "A_s": Quantity(
        sets="sigma_8", limits=Range(1e-11, 1e-7),
        hint="A_s is the amplitude itself, about 2e-9.",
        formulae={"ln10^10A_s": lambda logarithm: 1e-10 * np.e**logarithm},
        camb="As", cosmosis="a_s", ccl="A_s", spellings="a_s"),
    "w_0": Quantity(
        limits=Range(-3.0, 1.0), default=-1.0,
        camb="w", classy="w0_fld", cosmosis="w", ccl="w0", jax_cosmo="w0"),
    "w_a": Quantity(
        limits=Range(-8.0, 0.0, plus={"w_0": 1.0}), default=0.0,  # the limits are on w_0 + w_a
        camb="wa", classy="wa_fld", cosmosis="wa", ccl="wa", jax_cosmo="wa"),
    "N_eff": Quantity(
        limits=Range(1.0, 6.0), assumed=(STANDARD_N_EFF, 0.005),
        absent='The model does not vary N_eff, which it takes to be 3.044; "goku" does.',
        camb="nnu", cosmosis="nnu n_eff", ccl="Neff", spellings="n_eff"),
    "alpha_s": Quantity(
        limits=Range(-0.2, 0.2), assumed=(0.0, 0.0),
        absent='The model has no running of the tilt; "goku" has.',
        camb="nrun", cosmosis="nrun n_run", spellings="n_run"),
    FEEDBACK: Quantity(
        sets=FEEDBACK, absent="The model has no HMcode feedback.",
        camb="HMCode_logT_AGN", classy="log10T_heat_hmcode", cosmosis="logt_agn log10_t_agn",
        spellings="log10_T_AGN log_T_AGN log_T_agn log10T_heat"),

    # Other forms of them, in which a model may be fitted
    "Omega_m": Quantity(
        sets="omega_m", equation="omega_m = Omega_m h^2, so multiply Omega_m by h^2",
        formulae={"omega_m h": _over_h2},
        camb="omegam", cosmosis="omega_m", jax_cosmo="Omega_m",
        spellings="Omega_M Omega_m0 Omega_matter Omega_0 Om Om0"),
    "Omega_c": Quantity(
        sets="omega_m", equation="omega_m = Omega_c h^2 + omega_b + omega_nu",
        formulae={"omega_c h": _over_h2},
        classy="Omega_cdm omegac", cosmosis="omega_c", ccl="Omega_c",
        spellings="Omega_C Omega_dm Oc Oc0 Odm0"),
    "omega_c": Quantity(
        sets="omega_m", equation="omega_m = omega_c + omega_b + omega_nu",
        formulae={"Omega_c h": _times_h2, "omega_m omega_b omega_nu": lambda m, b, nu: m - b - nu},
        camb="omch2 omegach2", classy="omega_cdm", cosmosis="omch2",
        spellings="omega_dm Omega_ch2"),
    "Omega_b": Quantity(
        sets="omega_b", equation="omega_b = Omega_b h^2, so multiply Omega_b by h^2",
        formulae={"omega_b h": _over_h2},
        camb="omegab", cosmosis="omega_b", ccl="Omega_b", jax_cosmo="Omega_b",
        spellings="Omega_B Omega_b0 Omega_baryon Ob Ob0"),
    "Omega_nu": Quantity(
        sets="omega_nu", equation="omega_nu = Omega_nu h^2, so multiply Omega_nu by h^2",
        formulae={"omega_nu h": _over_h2},
        cosmosis="omega_nu", ccl="Omega_nu_mass", spellings="Omega_ncdm Onu0 omeganu"),
    "m_nu": Quantity(
        sets="omega_nu", equation="omega_nu = m_nu / 93.14 eV, for the sum of the masses",
        formulae={"omega_nu": lambda density: density * NEUTRINO_EV_PER_OMEGA},
        camb="mnu", cosmosis="mnu", spellings="M_nu sum_m_nu Sigma_m_nu"),
    "H0": Quantity(
        sets="h", equation="h = H0 divided by 100 km/s/Mpc",
        formulae={"h": lambda h: 100 * h},
        cosmosis="hubble"),
    "ln10^10A_s": Quantity(
        sets="sigma_8", equation="A_s = 1e-10 exp(ln10^10A_s)",
        formulae={"A_s": lambda A_s: namespace(A_s).log(1e10 * A_s)},
        camb="logA", classy="ln_A_s_1e10", spellings="ln10^{10}A_s ln1e10A_s log1e10A_s"),
    "S_8": Quantity(
        sets="sigma_8",
        equation="sigma_8 = S_8 / sqrt(Omega_m / 0.3), where Omega_m = omega_m / h^2",
        formulae={"sigma_8 Omega_m": lambda sigma_8, Omega_m: sigma_8 * (Omega_m / 0.3) ** 0.5},
        camb="S8", cosmosis="s_8_input s_8"),

    # Combinations in which spectra vary most simply, as inputs of an emulator
    "omega_cb": Quantity(
        equation="omega_m = omega_cb + omega_nu",
        formulae={"omega_m omega_nu": lambda m, nu: m - nu}),
    "f_b": Quantity(
        equation="omega_b = f_b omega_m", formulae={"omega_b omega_m": lambda b, m: b / m},
        spellings="f_baryon"),
    "f_nu": Quantity(
        equation="omega_nu = f_nu omega_m", formulae={"omega_nu omega_m": lambda nu, m: nu / m}),
    "w_pivot": Quantity(formulae={"w_0 w_a": lambda w_0, w_a: w_0 + 0.3 * w_a}),
    "w_early": Quantity(formulae={"w_0 w_a": lambda w_0, w_a: w_0 + w_a}),
    "Omega_de_early": Quantity(formulae={"Omega_m w_0 w_a": partial(dark_energy_share, 1e-3)}),
    "Omega_de_at_z_1": Quantity(formulae={"Omega_m w_0 w_a": partial(dark_energy_share, 1 / 2)}),
    "Omega_de_at_z_4": Quantity(formulae={"Omega_m w_0 w_a": partial(dark_energy_share, 1 / 5)}),
    # Spectra vary as a root of the neutrinos' mass, until that is too small to matter.
    "softened_omega_nu": Quantity(formulae={"omega_nu": lambda nu: nu + 5e-4}),

    # Physics that a model takes for granted, unless it has a parameter of that name
    "Omega_k": Quantity(
        assumed=(0.0, 1e-6), absent="The model is flat only: leave it out if it is 0.",
        camb="omk omegak", cosmosis="omega_k", ccl="Omega_k", jax_cosmo="Omega_k",
        spellings="Omega_K omega_k Ok0"),
    "N_eff_standard": Quantity(  # the part of N_eff that the three neutrinos carry
        assumed=(3.044, 0.005), camb="standard_neutrino_neff", cosmosis="standard_neutrino_neff"),
    "T_cmb": Quantity(
        assumed=(T_CMB, 0.001), absent="The model does not vary the CMB's temperature.",
        camb="TCMB", cosmosis="tcmb", ccl="T_CMB", spellings="T_CMB Tcmb0"),
    "T_ncdm": Quantity(assumed=(0.71611, 1e-4), ccl="T_ncdm"),
    "Y_He": Quantity(assumed=(0.245, 0.01), camb="YHe yhe yheused", cosmosis="yhe"),
    "m_sterile": Quantity(assumed=(0.0, 0.0), camb="meffsterile"),
    "beta_s": Quantity(assumed=(0.0, 0.0), camb="nrunrun", cosmosis="nrunrun"),
    "k_pivot": Quantity(  # in 1/Mpc; the adapters convert parameters at another pivot
        assumed=(0.05, 1e-6), camb="pivot_scalar", cosmosis="pivot_scalar k_pivot k_s"),
    "cs2": Quantity(assumed=(1.0, 0.0), classy="cs2_fld", cosmosis="cs2_de"),
    "mu_0": Quantity(assumed=(0.0, 0.0), cosmosis="mu0", ccl="mu_0"),
    EQUAL_MASSES: Quantity(camb="num_massive_neutrinos", cosmosis="num_massive_neutrinos"),

    # Names that only an error message knows
    "Omega_cb": Quantity(equation="omega_m = Omega_cb h^2 + omega_nu"),
    "10^9A_s": Quantity(equation="A_s = 1e-9 times 10^9A_s", spellings="A_s_1e9 1e9A_s"),
    "T_agn": Quantity(equation="log10_T_agn = log10(T_agn / K)", spellings="T_AGN"),
    "Omega_de": Quantity(
        absent="The model is flat only, so dark energy's density follows from the matter's.",
        spellings="Omega_DE Omega_Lambda Omega_lambda Omega_L omega_de omega_lambda omegal Ode0"),
    "N_ur": Quantity(
        absent="The model does not vary the relativistic species; jaxemu takes N_eff to be 3.044."),
    "tau": Quantity(
        absent="The matter spectrum does not depend on the optical depth: leave it out.",
        spellings="tau_reio"),
    "theta_star": Quantity(
        absent="The acoustic scale is no parameter: give h, and `cosmo.theta_star` computes it.",
        spellings="theta_s theta_MC theta_MC_100 cosmomc_theta 100*theta_s 100theta_s"),
    "sigma_12": Quantity(
        absent="sigma_8 is the rms in spheres of 8 Mpc/h, and no other radius can stand for it."),
    "sigma_8_cb": Quantity(
        absent="sigma_8 is that of all matter, massive neutrinos included.",
        spellings="sigma_8_cold"),
}
# fmt: on


class Rule(NamedTuple):
    """One way to compute a quantity: `result = formula(*needs)`."""

    result: str
    needs: Sequence[str]
    formula: Callable[..., Any]


# The standard parameter that each name sets. A model has one name for each of these.
MEANINGS = {name: row.sets or name for name, row in TABLE.items() if row.sets or row.limits}
LIMITS = {name: replace(row.limits, hint=row.hint) for name, row in TABLE.items() if row.limits}
DEFAULTS = {name: row.default for name, row in TABLE.items() if row.default is not None}
ASSUMED = {name: row.assumed for name, row in TABLE.items() if row.assumed}
# What a call may leave out. Unless it varies them, a model holds `DEFAULTS` and assumes the rest.
OPTIONAL = DEFAULTS | {name: ASSUMED[name][0] for name in LIMITS if name in ASSUMED}
RULES = tuple(
    Rule(name, needs.split(), formula)
    for name, row in TABLE.items()
    for needs, formula in row.formulae.items()
)
_SPELLINGS = {
    spelling: name
    for name, row in TABLE.items()
    if name in MEANINGS or row.equation or row.absent
    for spelling in f"{name} {row.camb} {row.classy} {row.spellings}".split()
}


def meaning(name: str) -> str:
    """The standard parameter that `name` sets: H0 and h both set h. Any other name sets itself."""
    return MEANINGS.get(name, name)


def hint(name: str) -> str:
    """Advice for a value of `name` that is outside its limits, if the table has any."""
    return TABLE.get(name, Quantity()).hint


def host_names(host: str, preferred: Sequence[str] = ()) -> dict[str, str]:
    """From the names in one host's column of `TABLE` to jaxemu's.

    Of two names that set one parameter, an adapter reads the earlier. The `preferred` quantities
    come first, and then the others in the table's order.
    """
    names = (*preferred, *TABLE)
    return {theirs: name for name in names for theirs in getattr(TABLE[name], host).split()}


class Quantities(Mapping[str, Any]):
    """The `known` values and all that follow from them by `rules`, each computed on first use."""

    def __init__(self, known: Mapping[str, Any], rules: tuple[Rule, ...] = RULES) -> None:
        self._values = dict(known)
        self._rules = rules
        self._plan: dict[str, Rule | None] = dict.fromkeys(known)
        planned = 0
        while planned < len(self._plan):  # a new quantity may make an earlier rule usable
            planned = len(self._plan)
            for rule in rules:
                if rule.result not in self._plan and all(map(self._plan.__contains__, rule.needs)):
                    self._plan[rule.result] = rule

    def __getitem__(self, name: str) -> Any:
        if name not in self._values and (rule := self._plan[name]):
            self._values[name] = rule.formula(*(self[need] for need in rule.needs))
        return self._values[name]

    def copy(self) -> "Quantities":
        """A copy to use inside another JAX trace, so that its tracers are not cached here."""
        return Quantities(self._values, self._rules)

    def __contains__(self, name: object) -> bool:
        return name in self._plan

    def __iter__(self) -> Iterator[str]:
        return iter(self._plan)

    def __len__(self) -> int:
        return len(self._plan)


def by_meaning(names: Iterable[str], standard: Mapping[str, str] | None = None) -> dict[str, str]:
    """The name that sets each standard parameter, or a ValueError if two set the same one.

    `standard` gives the table's name for each of the `names` that differs from it.
    """
    found: dict[str, str] = {}
    for name in names:
        if (target := meaning((standard or {}).get(name, name))) in found:
            raise ValueError(
                f"Give either {found[target]} or {name}, not both: each of them sets {target}."
            )
        found[target] = name
    return found


def with_defaults(
    given: Mapping[str, Any], *defaults: Mapping[str, Any], rules: tuple[Rule, ...] = RULES
) -> Quantities:
    """All that follows from the `given` values, and from any `defaults` that are not yet set."""
    values = dict(given)
    for fallback in (*defaults, OPTIONAL):
        stated = by_meaning(values)
        values |= {name: value for name, value in fallback.items() if meaning(name) not in stated}
    return Quantities(values, rules)


def unknown_cosmological_name(
    name: Any,
    known: Sequence[str],
    standard: Mapping[str, str] | None = None,
    also: Sequence[str] = (),
) -> str:
    """The message for a `name` that is neither among a model's `known` ones nor `also` taken.

    Names that look alike are often different quantities with overlapping ranges, such as omega_c
    and omega_m. So only another spelling of the same quantity is suggested, and any other quantity
    gets its conversion. `standard` gives the table's name for each of the model's that differs.
    """
    quantity = _identify(str(name))
    if quantity is None:
        return unknown_name(name, known)
    own = {(standard or {}).get(other, other): other for other in known}
    if absent := TABLE[quantity].absent:
        # A user's model may vary what jaxemu does not interpret, under any spelling.
        own |= {_identify(other) or other: other for other in known}
    if quantity in own or (quantity in also and not absent):
        advice = f"Did you mean {own.get(quantity, quantity)!r}?"
    elif absent:
        advice = absent
    elif quantity in MEANINGS.values() and (alike := respelt(str(name), known)):
        advice = f"If {alike!r} is {quantity}, give it under that name."
    else:
        advice = _conversion(str(name), quantity, own)
    return unknown_name(name, known, advice)


def _identify(name: str) -> str | None:
    """The one quantity that `name` spells or misspells."""
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    meant = {quantity for spelling, quantity in _SPELLINGS.items() if respelt(name, [spelling])}
    return meant.pop() if len(meant) == 1 else None


def _conversion(name: str, quantity: str, own: Mapping[str, str]) -> str:
    """The equations that lead from `quantity` to the form of it that the model takes."""
    target = (TABLE[quantity].equation or quantity).split()[0]
    forms = [other for other in own if MEANINGS.get(other) == meaning(target)]
    spelt = {quantity: name} | {other: own[other] for other in forms}
    sentences = [f"{given} is {other}." for other, given in spelt.items() if given != other]
    if equations := [TABLE[other].equation for other in spelt if TABLE[other].equation]:
        sentences.append(f"It must be converted: {'; '.join(equations)}.")
    return " ".join(sentences)
