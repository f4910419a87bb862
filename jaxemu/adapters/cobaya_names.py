"""Cobaya's parameters, and keeping a model in step with a Boltzmann code that runs beside it."""

from collections.abc import Collection
from typing import Any

from cobaya.theories.camb import CAMB
from cobaya.theories.cosmo import BoltzmannBase

from jaxemu.adapters.translation import ASSUMED, EQUAL_MASSES, Translator, Unsupported, meaning
from jaxemu.cosmo.power import FEEDBACK
from jaxemu.cosmo.power_parameters import MEANINGS

_NO_EFFECT = ("tau", "zrei", "deltazrei", "Alens", "r", "nt", "ntrun", "cosmomc_theta", "thetastar")
NAMES: dict[str, str | None] = {
    **dict.fromkeys(("omch2", "omegach2"), "omega_c"),
    **dict.fromkeys(("ombh2", "omegabh2"), "omega_b"),
    **dict.fromkeys(("omk", "omegak"), "Omega_k"),
    **dict.fromkeys(("omnuh2", "omnuh2_active"), "omega_nu"),
    **dict.fromkeys(("YHe", "yhe"), "Y_He"),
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
    "TCMB": "T_cmb",
    "meffsterile": "m_sterile",
    "nrun": "alpha_s",
    "nrunrun": "beta_s",
    "pivot_scalar": "k_pivot",
    "num_massive_neutrinos": EQUAL_MASSES,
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
_PRIMORDIAL = {"sigma_8", "n_s"}
_CAMB_DEFAULTS = {"mnu": 0.06, "num_massive_neutrinos": 1}
_CAMB_MODELS = {
    "dark_energy_model": ("fluid", "ppf", "DarkEnergyFluid", "DarkEnergyPPF"),
    "initial_power_model": ("InitialPowerLaw",),
}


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
    is_camb = isinstance(code, CAMB)
    settings = _camb_settings(code) if is_camb else dict(code.extra_args)

    def things(names: Collection[str]) -> set[str]:
        return {meaning(translator.names.get(name) or "") for name in names}

    shared = _BACKGROUND | (_PRIMORDIAL if getattr(code, "needs_perts", True) else set())
    seen = things([*theirs, *settings])
    seen |= {"h"} if {"cosmomc_theta", "thetastar"} & set(theirs) else set()
    if missed := [n for n in inputs if things([n]) <= shared - seen and n not in translator.ignore]:
        raise Unsupported(
            f"{code} would run without {', '.join(missed)}. Give it under that code's own name."
        )
    unseen = [name for name in theirs if name not in (*inputs, *derived, *translator.ignore)]
    if missed := [name for name in unseen if translator.names.get(name)]:
        raise Unsupported(f"{code} takes {', '.join(missed)}; add it to this theory's `requires`.")
    defaults = {n: v for n, v in _CAMB_DEFAULTS.items() if is_camb and not things([n]) & seen}
    return dict.fromkeys(unseen) | defaults | settings


def _camb_settings(camb: CAMB) -> dict[str, Any]:
    """The physics among CAMB's `extra_args`, most of which set its precision."""
    arguments = {name: value for name, value in camb.extra_args.items() if value is not None}
    settings = {name: value for name, value in arguments.items() if name in NAMES}
    for name, usual in _CAMB_MODELS.items():
        if arguments.get(name, usual[0]) not in usual:
            settings[name] = arguments[name]
    if arguments.get("neutrino_hierarchy", "degenerate") != "degenerate":
        settings["num_massive_neutrinos"] = 0
    return settings
