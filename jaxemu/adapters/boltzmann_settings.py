"""Which settings of CAMB and CLASS bear on P(k, z), as Cobaya, CosmoSIS and pyccl pass them on.

Only what is known to be harmless is left out. The rest goes to the `Translator`, which honours a
setting or refuses it by name. Names are compared in lower case, since CosmoSIS keeps no other.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxemu.adapters.translation import Unsupported, sharing_species
from jaxemu.cosmo.quantities import ASSUMED

HMCODE_LOG_T_AGN = 7.8  # the default of HMcode-2020

# Four groups: precision, output, CMB spectra, and the nonlinear recipe. The last only affects
# CAMB's own lensing spectra, since the model provides the nonlinear P(k, z).
_CAMB_HARMLESS = """
    AccuracyBoost AccuracyTarget lAccuracyBoost lSampleBoost DoLateRadTruncation k_per_logint
    accurate_massive_neutrino_transfers min_l_logl_sampling Log_lvalues use_cl_spline_template
    theta_H0_range

    redshifts kmax silent z_outputs WantCls WantTransfer WantScalars WantTensors WantVectors
    WantDerivedParameters Want_CMB Want_CMB_lensing Want_cl_2D_array want_zstar want_zdrag

    lmax min_l max_l max_l_tensor max_eta_k max_eta_k_tensor k_eta_fac DoLensing lens_margin
    lens_output_margin lens_potential_accuracy lens_k_eta_reference Alens r nt ntrun pivot_tensor
    parameterization tau zrei deltazrei max_zrei reionization_model Reion.Reionization

    halofit_version NonLinear Min_kh_nonlinear NonLinearModel.Min_kh_nonlinear
""".lower().split()
_CAMB_PREFIXES = ("accuracy.", "transfer.", "sourceterms.")
# These settings are harmless only at these values.
_CAMB_STANDARD: dict[str, tuple[Any, ...]] = {
    "dark_energy_model": ("fluid", "ppf", "darkenergyfluid", "darkenergyppf"),
    "use_tabulated_w": (False,),
    "initial_power_model": ("initialpowerlaw",),
    "scalar_initial_condition": ("initial_adiabatic", 1),
    "non_linear_model": ("halofit",),
    "recombination_model": ("recfast", "cosmorec", "hyrec"),
    "neutrino_hierarchy": ("degenerate", 3),
    "hmcode_a_baryon": (3.13,),
    "hmcode_eta_baryon": (0.603,),
    "hmcode_wiggle_max_fnu": (0.01,),
}
_HIERARCHIES = ("normal", "inverted", 1, 2)
_STOCK_HELIUM_TABLES = ("parthenope", "primat")

NEUTRINO_NAMES = ("m_ncdm", "N_ncdm", "deg_ncdm", "N_ur")
_STANDARD_NEUTRINO_NAMES = ("m_nu", "N_eff", "num_massive_neutrinos")

# Four groups, as for CAMB: output, CMB spectra, precision, and the nonlinear recipe.
_CLASS_HARMLESS = """
    output modes lensing z_pk z_max_pk P_k_max_1/Mpc P_k_max_h/Mpc gauge

    r n_t alpha_t A_L tau_reio z_reio reio_parametrization reionization_width
    helium_fullreio_redshift helium_fullreio_width want_lcmb_full_limber accurate_lensing
    delta_l_max num_mu_minus_lmax l_logstep l_linstep l_switch_limber

    recombination use_ppf nonlinear_min_k_max halofit_k_per_decade hmcode_max_k_extra
    perturbations_sampling_stepsize ncdm_fluid_approximation

    non_linear
""".lower().split()
_CLASS_PREFIXES = ("tol_", "l_max_", "k_per_decade_")
_WITH_FEEDBACK = "2020_baryonic_feedback"
_CLASS_STANDARD = {
    "ic": ("ad",),
    "pk_ini_type": ("analytic_pk",),
    "fluid_equation_of_state": ("clp",),
    "hmcode_version": ("2016", "2020", _WITH_FEEDBACK),
    "yhe": ("bbn",),
    "omega_lambda": ("0", "0.0"),  # zero asks for a dark-energy fluid in its place
}
_INSTANT_DECOUPLING = (4 / 11) ** (1 / 3)  # T_nu / T_cmb, for which N_eff is defined


def camb_physics(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of CAMB's settings that may change P(k, z), under the names that they came with."""
    physics = {name: v for name, v in settings.items() if not _is_harmless_in_camb(name, v)}
    if _plain(physics.get("neutrino_hierarchy")) in _HIERARCHIES:
        del physics["neutrino_hierarchy"]
        physics["num_massive_neutrinos"] = 0
    return physics


def camb_feedback(settings: Mapping[str, Any]) -> dict[str, float]:
    """The feedback that these settings ask for, where no temperature is given."""
    has_feedback = settings.get("halofit_version") == "mead2020_feedback"
    return {"HMCode_logT_AGN": HMCODE_LOG_T_AGN} if has_feedback else {}


def _is_harmless_in_camb(name: str, value: Any) -> bool:
    name = name.lower()
    if value is None or name in _CAMB_HARMLESS or name.startswith(_CAMB_PREFIXES):
        return True
    if name == "bbn_predictor":
        return isinstance(value, str) and value.lower().startswith(_STOCK_HELIUM_TABLES)
    return _plain(value) in _CAMB_STANDARD.get(name, ())


def _plain(value: Any) -> Any:
    """A setting as a number or a lower-case name, or None. CAMB takes a class for its name."""
    value = value.__name__ if isinstance(value, type) else value
    if isinstance(value, str):
        return value.lower()
    return value if isinstance(value, int | float) else None


def class_physics(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of CLASS's settings that may change P(k, z), under the names that they came with."""
    return {
        name: _number_if_possible(value)
        for name, value in settings.items()
        if not _is_harmless_in_class(name.lower(), value)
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
    """Replace CLASS's neutrino settings by the total mass, N_eff and the number of masses."""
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


def _is_harmless_in_class(name: str, value: Any) -> bool:
    if name in _CLASS_HARMLESS or name.startswith(_CLASS_PREFIXES) or name.endswith("_verbose"):
        return True
    return str(value).lower() in _CLASS_STANDARD.get(name, ())


def _number_if_possible(value: Any) -> Any:
    """CLASS reads every setting as text, so users may write a number as text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return value
