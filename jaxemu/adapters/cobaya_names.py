"""Cobaya's parameters, and keeping a model in step with a Boltzmann code that runs beside it."""

from collections.abc import Collection
from typing import Any

from cobaya.theories.camb import CAMB
from cobaya.theories.classy import classy
from cobaya.theories.cosmo import BoltzmannBase

from jaxemu.adapters.camb_settings import camb_feedback, camb_physics
from jaxemu.adapters.class_settings import NEUTRINO_NAMES, class_feedback, class_physics
from jaxemu.adapters.translation import ASSUMED, EQUAL_MASSES, Translator, Unsupported, meaning
from jaxemu.cosmo.power.spectrum import FEEDBACK
from jaxemu.cosmo.quantities import MEANINGS

_ACOUSTIC_SCALE = ("cosmomc_theta", "thetastar", "theta_s_100", "100*theta_s")
_NO_EFFECT = (
    *("tau", "zrei", "deltazrei", "Alens", "r", "nt", "ntrun"),
    *("tau_reio", "z_reio", "reionization_width", "A_L", "n_t", "alpha_t"),
    *_ACOUSTIC_SCALE,
)
_OF_CAMB = {
    **dict.fromkeys(("omch2", "omegach2"), "omega_c"),
    **dict.fromkeys(("ombh2", "omegabh2"), "omega_b"),
    **dict.fromkeys(("omk", "omegak"), "Omega_k"),
    **dict.fromkeys(("omnuh2", "omnuh2_active"), "omega_nu"),
    **dict.fromkeys(("YHe", "yhe", "yheused"), "Y_He"),
    "omegam": "Omega_m",
    "omegab": "Omega_b",
    "mnu": "m_nu",
    "As": "A_s",
    "logA": "ln10^10A_s",
    "sigma8": "sigma_8",
    "S8": "S_8",
    "ns": "n_s",
    "w": "w_0",
    "wa": "w_a",
    "HMCode_logT_AGN": FEEDBACK,
    "nnu": "N_eff",
    "standard_neutrino_neff": "N_eff_standard",
    "TCMB": "T_cmb",
    "meffsterile": "m_sterile",
    "nrun": "alpha_s",
    "nrunrun": "beta_s",
    "pivot_scalar": "k_pivot",
    "num_massive_neutrinos": EQUAL_MASSES,
}
_OF_CLASS = {
    "omega_cdm": "omega_c",
    **dict.fromkeys(("Omega_cdm", "omegac"), "Omega_c"),
    "ln_A_s_1e10": "ln10^10A_s",
    "w0_fld": "w_0",
    "wa_fld": "w_a",
    "cs2_fld": "cs2",
    "log10T_heat_hmcode": FEEDBACK,
}
NAMES: dict[str, str | None] = {
    **_OF_CAMB,
    **_OF_CLASS,
    **{name: name for name in (*MEANINGS, *ASSUMED)},
    **dict.fromkeys(_NO_EFFECT),
}
# Each is a standard quantity, times a unit.
DERIVED = {
    "sigma8": ("sigma_8", 1),
    "As": ("A_s", 1),
    "S8": ("S_8", 1),
    "H0": ("h", 100),
    "omegam": ("Omega_m", 1),
}

_BACKGROUND = {"omega_m", "omega_b", "omega_nu", "h", "w_0", "w_a", "Omega_k", "N_eff"}
_PRIMORDIAL = {"sigma_8", "n_s", "k_pivot"}
_CAMB_DEFAULTS = {"mnu": 0.06, "num_massive_neutrinos": 1}


def settings_beside(
    code: BoltzmannBase, translator: Translator, inputs: Collection[str], derived: Collection[str]
) -> dict[str, Any]:
    """The parameters that a Boltzmann code has and the model's theory is not handed.

    Raises `Unsupported` if the code would miss one of the theory's `inputs`, or the reverse.
    `derived` is what the theory provides.
    """
    theirs = [
        *code.get_attr_list_with_helpers("input_params"),
        *code.get_attr_list_with_helpers("input_params_extra"),
    ]
    settings, defaults = _settings_and_defaults(code)

    def things(names: Collection[str]) -> set[str]:
        return {meaning(translator.names.get(name) or "") for name in names}

    seen = things([*theirs, *settings])
    seen |= {"h"} if set(_ACOUSTIC_SCALE) & {*theirs, *settings} else set()
    needed = _BACKGROUND | (_PRIMORDIAL if _solves_perturbations(code) else set())
    missed = [name for name in inputs if things([name]) <= needed - seen]
    missed += [name for name in inputs if name in NEUTRINO_NAMES and name not in theirs]
    if missed := [name for name in missed if name not in translator.ignore]:
        # Cobaya gives CLASS only the parameters that no other theory takes.
        advice = ", and list it in that code's `requires`" if isinstance(code, classy) else ""
        raise Unsupported(
            f"{code} would run without {', '.join(missed)}. Give it under that code's own "
            f"name{advice}."
        )
    unseen = [name for name in theirs if name not in (*inputs, *derived, *translator.ignore)]
    if missed := [name for name in unseen if translator.names.get(name)]:
        raise Unsupported(f"{code} takes {', '.join(missed)}; add it to this theory's `requires`.")
    given = seen | (things(inputs) & {FEEDBACK})
    defaults = {name: value for name, value in defaults.items() if not things([name]) & given}
    return dict.fromkeys(unseen) | defaults | settings


def spare_transfers(code: BoltzmannBase) -> None:
    """Tell a CAMB that now solves only the background that it has no transfer functions.

    Settings such as kmax turn them on, and CAMB then crashes when it looks for them.
    """
    if not isinstance(code, CAMB):
        return
    if not code.needs_perts:
        code.extra_args.pop("WantTransfer", None)
        code.extra_attrs["WantTransfer"] = False
    elif code.extra_attrs.get("WantTransfer") is False:  # a later requirement needs them
        del code.extra_attrs["WantTransfer"]


def _settings_and_defaults(code: BoltzmannBase) -> tuple[dict[str, Any], dict[str, Any]]:
    """The physics among a code's `extra_args`, and what it takes for parameters left out."""
    if isinstance(code, CAMB):
        # Cobaya moves the primordial and the nonlinear settings out of extra_args.
        arguments = code.extra_args | code.initial_power_args | code.nonlin_args
        return camb_physics(arguments), _CAMB_DEFAULTS | camb_feedback(arguments)
    if isinstance(code, classy):
        return {"N_ncdm": 0} | class_physics(code.extra_args), class_feedback(code.extra_args)
    return dict(code.extra_args), {}


def _solves_perturbations(code: BoltzmannBase) -> bool:
    if isinstance(code, CAMB):
        return code.needs_perts
    return bool(code.extra_args.get("output", True))
