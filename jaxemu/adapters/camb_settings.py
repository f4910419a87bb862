"""Which of CAMB's settings bear on P(k, z), as Cobaya, CosmoSIS and pyccl pass them on.

Only what is known to be harmless is left out. The rest goes to the `Translator`, which honours a
setting or refuses it by name.
"""

from collections.abc import Mapping
from typing import Any

HMCODE_LOG_T_AGN = 7.8  # the default of HMcode-2020

_PRECISION = """
    AccuracyBoost AccuracyTarget lAccuracyBoost lSampleBoost DoLateRadTruncation k_per_logint
    accurate_massive_neutrino_transfers min_l_logl_sampling Log_lvalues use_cl_spline_template
    theta_H0_range
"""
_OUTPUT = """
    redshifts kmax silent z_outputs WantCls WantTransfer WantScalars WantTensors WantVectors
    WantDerivedParameters Want_CMB Want_CMB_lensing Want_cl_2D_array want_zstar want_zdrag
"""
_CMB_SPECTRA = """
    lmax min_l max_l max_l_tensor max_eta_k max_eta_k_tensor k_eta_fac DoLensing lens_margin
    lens_output_margin lens_potential_accuracy lens_k_eta_reference Alens r nt ntrun pivot_tensor
    parameterization tau zrei deltazrei max_zrei reionization_model Reion.Reionization
"""
# The model is the nonlinear recipe, and these choose the one for CAMB's own lensing spectra.
_NONLINEAR_RECIPE = "halofit_version NonLinear Min_kh_nonlinear NonLinearModel.Min_kh_nonlinear"
# In lower case, since CosmoSIS keeps no other.
_HARMLESS = set(f"{_PRECISION} {_OUTPUT} {_CMB_SPECTRA} {_NONLINEAR_RECIPE}".lower().split())
_HARMLESS_GROUPS = ("accuracy.", "transfer.", "sourceterms.")

_STANDARD_PHYSICS: dict[str, tuple[Any, ...]] = {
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


def camb_physics(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of CAMB's settings that may change P(k, z), under the names that they came with."""
    physics = {name: value for name, value in settings.items() if not _is_harmless(name, value)}
    if _plain(physics.get("neutrino_hierarchy")) in _HIERARCHIES:
        del physics["neutrino_hierarchy"]
        physics["num_massive_neutrinos"] = 0
    return physics


def camb_feedback(settings: Mapping[str, Any]) -> dict[str, float]:
    """The feedback that these settings ask for, where no temperature is given."""
    has_feedback = settings.get("halofit_version") == "mead2020_feedback"
    return {"HMCode_logT_AGN": HMCODE_LOG_T_AGN} if has_feedback else {}


def _is_harmless(name: str, value: Any) -> bool:
    name = name.lower()
    if value is None or name in _HARMLESS or name.startswith(_HARMLESS_GROUPS):
        return True
    if name == "bbn_predictor":
        return isinstance(value, str) and value.lower().startswith(_STOCK_HELIUM_TABLES)
    return _plain(value) in _STANDARD_PHYSICS.get(name, ())


def _plain(value: Any) -> Any:
    """A setting as a number or a lower-case name, or None. CAMB takes a class for its name."""
    value = value.__name__ if isinstance(value, type) else value
    if isinstance(value, str):
        return value.lower()
    return value if isinstance(value, int | float) else None
