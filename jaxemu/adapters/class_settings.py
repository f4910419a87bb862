"""Which of CLASS's settings bear on P(k, z), and its neutrinos in the terms that models use."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxemu.adapters.camb_settings import HMCODE_LOG_T_AGN
from jaxemu.adapters.translation import ASSUMED, Unsupported, sharing_species

NEUTRINO_NAMES = ("m_ncdm", "N_ncdm", "deg_ncdm", "N_ur")
_STANDARD_NEUTRINO_NAMES = ("m_nu", "N_eff", "num_massive_neutrinos")

_OUTPUT = "output modes lensing z_pk z_max_pk P_k_max_1/Mpc P_k_max_h/Mpc gauge"
_CMB_SPECTRA = """
    r n_t alpha_t A_L tau_reio z_reio reio_parametrization reionization_width
    helium_fullreio_redshift helium_fullreio_width want_lcmb_full_limber accurate_lensing
    delta_l_max num_mu_minus_lmax l_logstep l_linstep l_switch_limber
"""
_PRECISION = """
    recombination use_ppf nonlinear_min_k_max halofit_k_per_decade hmcode_max_k_extra
    perturbations_sampling_stepsize ncdm_fluid_approximation
"""
# The model is the nonlinear recipe, and this chooses the one for CLASS's own lensing spectra.
_NONLINEAR_RECIPE = "non_linear"
# In lower case, since CosmoSIS keeps no other.
_HARMLESS = set(f"{_OUTPUT} {_CMB_SPECTRA} {_PRECISION} {_NONLINEAR_RECIPE}".lower().split())
_HARMLESS_GROUPS = ("tol_", "l_max_", "k_per_decade_")
_WITH_FEEDBACK = "2020_baryonic_feedback"
_STANDARD_PHYSICS = {
    "ic": ("ad",),
    "pk_ini_type": ("analytic_pk",),
    "fluid_equation_of_state": ("clp",),
    "hmcode_version": ("2016", "2020", _WITH_FEEDBACK),
    "yhe": ("bbn",),
    "omega_lambda": ("0", "0.0"),  # which asks for a fluid in its place
}
_INSTANT_DECOUPLING = (4 / 11) ** (1 / 3)  # the temperature for which N_eff counts, over the CMB's


def class_physics(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of CLASS's settings that may change P(k, z), under the names that they came with."""
    return {
        name: _number_if_possible(value)
        for name, value in settings.items()
        if not _is_harmless(name.lower(), value)
    }


def class_feedback(settings: Mapping[str, Any]) -> dict[str, float]:
    """The feedback that these settings ask for, where no temperature is given."""
    has_feedback = settings.get("hmcode_version") == _WITH_FEEDBACK
    return {"log10T_heat_hmcode": HMCODE_LOG_T_AGN} if has_feedback else {}


def standard_names(names: Collection[str]) -> list[str]:
    """The names that `with_standard_neutrinos` makes of these."""
    others = [name for name in names if name not in NEUTRINO_NAMES]
    if len(others) == len(names):
        return others
    if twice := [name for name in _STANDARD_NEUTRINO_NAMES if name in names]:
        raise Unsupported(f"CLASS's names set the neutrinos, so leave out {', '.join(twice)}.")
    return [*others, *_STANDARD_NEUTRINO_NAMES]


def with_standard_neutrinos(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """`given` with the total mass, N_eff and the split in place of any `NEUTRINO_NAMES`."""
    if given.keys().isdisjoint(NEUTRINO_NAMES):
        return given
    count = int(given.get("N_ncdm", 0))
    masses = _for_each_species(given, "m_ncdm", 0.0, count)
    degeneracies = _for_each_species(given, "deg_ncdm", 1.0, count)
    temperatures = _for_each_species(given, "T_ncdm", ASSUMED["T_ncdm"][0], count)
    massive = degeneracies @ (temperatures / _INSTANT_DECOUPLING) ** 4

    standard = {name: value for name, value in given.items() if name not in NEUTRINO_NAMES}
    standard["N_eff"] = given.get("N_ur", ASSUMED["N_eff"][0]) + massive
    standard["m_nu"] = degeneracies @ masses
    standard["num_massive_neutrinos"] = sharing_species(masses, degeneracies)
    if "T_ncdm" in given and count:
        standard["T_ncdm"] = max(temperatures, key=lambda T: abs(T - ASSUMED["T_ncdm"][0]))
    return standard


def _for_each_species(
    given: Mapping[str, Any], name: str, default: float, count: int
) -> np.ndarray:
    """CLASS takes one number for each species, as text with commas between them."""
    value = given.get(name, [default] * count)
    values = np.array(value.split(",") if isinstance(value, str) else value, float, ndmin=1)
    if len(values) != count:
        raise Unsupported(f"{name} must have one value for each of N_ncdm = {count} species.")
    return values


def _is_harmless(name: str, value: Any) -> bool:
    if name in _HARMLESS or name.startswith(_HARMLESS_GROUPS) or name.endswith("_verbose"):
        return True
    return str(value).lower() in _STANDARD_PHYSICS.get(name, ())


def _number_if_possible(value: Any) -> Any:
    """CLASS reads every setting as text, so users may write a number as text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return value
