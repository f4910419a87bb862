"""A module for CosmoSIS (Zuntz et al. 2015), in its units: h/Mpc and (Mpc/h)^3.

CosmoSIS imports a module by the bare name of its file, so this one cannot be called cosmosis.py.
"""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
import numpy as np
from cosmosis.datablock import DataBlock, SectionOptions, names
from cosmosis.runtime import logs
from jaxtyping import Float

from jaxemu.adapters.boltzmann_settings import camb_physics, class_physics
from jaxemu.adapters.translation import (
    Translator,
    Unsupported,
    fields_of,
    joined,
    spectrum,
    to_own_contrast,
    warn_of_extrapolation,
)
from jaxemu.cosmo.quantities import ASSUMED, host_names

_COSMOLOGY = names.cosmological_parameters
_SECTIONS = (
    _COSMOLOGY,
    names.halo_model_parameters,
    names.de_equation_of_state,
    names.post_friedmann_parameters,
    "modified_gravity",
)
_PREFIXES = {"total": "matter_power", "cold": "cdm_baryon_power"}
_NO_EFFECT = ("tau", "a_lens", "r", "r_t", "nt", "n_t", "ntrun", "sigma0")
# The standard library's consistency and camb modules derive these from the others.
_REDUNDANT = (
    *("omega_lambda", "omlamh2", "k", "baryon_fraction", "cosmomc_theta", "sigma_12"),
    *("log1e10as", "a_s_1e9", "massive_nu", "massless_nu", "num_nu_massive", "num_nu_massless"),
    *("baryon", "consistency_module_was_used"),
)
# Given sigma_8, the camb module writes this A_s, and in its background mode never corrects it.
_PLACEHOLDER_A_S = 2.1e-9
# Dark matter comes before omega_m, from which older pipelines leave the neutrinos out.
_NAMES: dict[str, str | None] = {
    **host_names("cosmosis", preferred=("omega_c", "Omega_c", "sigma_8", "S_8")),
    **dict.fromkeys((*_NO_EFFECT, *_REDUNDANT)),
}
_DERIVED = {name: str(_NAMES[name]) for name in ("h0", "sigma_8", "a_s", "s_8")}

# The options of any module, and those of the standard library's camb modules, old and new, that
# only choose output and precision.
_HARMLESS = """
    file setup function cleanup
    mode feedback max_printed_errors power_spectra do_tensors do_vectors do_lensing do_bao
    want_chistar kmin kmax_extrapolate nk zmin zmid zmax nz nz_mid n_logz zmax_logz
    zmin_background zmax_background nz_background use_ppf_w do_reionization use_optical_depth
    include_helium_fullreion tau_solve_accuracy_boost tau_timestep_boost tau_max_redshift
    do_nonlinear accuracy_boost high_accuracy_default high_acc_default high_ell_template
    background_zmin background_zmax background_nz
"""
_CAMB_PHYSICS = ("pivot_scalar", "initial", "use_tabulated_w", "neutrino_hierarchy")
_FOR_CLASS = "class_"  # the class module passes on the options that begin so
_FOR_ALL_SECTIONS = "_cosmosis_default_section"


class Config(NamedTuple):
    """What `setup` hands to `execute`."""

    translator: Translator
    k_h: Float[np.ndarray, " nk"]
    z: Float[np.ndarray, " nz"]
    sections: dict[str, Callable[..., Any]]  # those to write, and the spectrum for each
    settings: dict[str, Any]  # the physics among the Boltzmann module's options


def setup(block: DataBlock) -> Config:
    """Read the options model, gravity_only, linear, cold, ignore, and those of the two grids."""
    options = SectionOptions(block)
    pk = spectrum(options.get_string("model"), options.get_bool("gravity_only", False))
    ignore = options.get_string("ignore", "").lower()
    k_h = _axis(options, "k", (1e-5, 10.0, 500), np.geomspace)
    z = _axis(options, "z", (0.0, 3.0, 100), np.linspace)
    linear = options.get_bool("linear", pk.has_linear)
    pk.at(k_h[[0, -1]], z[[0, -1]], linear=linear)  # refuses now what would reject every point
    warn_of_extrapolation(pk, k_h[-1], z[-1], "h/Mpc")
    sections: dict[str, Callable[..., Any]] = {}
    for matter, own in fields_of(pk).items():
        if matter == "total" or options.get_bool("cold", True) or pk.is_cold:
            sections[f"{_PREFIXES[matter]}_nl"] = own
            sections |= {f"{_PREFIXES[matter]}_lin": own.linear} if linear else {}
    translator = Translator(pk, _NAMES, ignore, str.lower)
    settings = boltzmann_settings(block)
    translator.check_known(settings)
    return Config(translator, k_h, z, sections, settings)


# Minimisers and Fisher matrices take steps that float32 cannot resolve.
@jax.enable_x64()
def execute(block: DataBlock, config: Config) -> int:
    """Write `z`, `k_h` and `p_k`. Outside the model's domain, return 1 to reject the point."""
    translator, k_h, z, sections, settings = config
    pk = translator.pk
    given = _read(block, translator)
    if "num_massive_neutrinos" in settings:  # a hierarchy overrides the count, in CAMB too
        given.pop("num_massive_neutrinos", None)
    given = joined(given, settings)
    try:
        theta = translator.parameters(given)
        values = pk.parameters.values(theta)
        h = given["hubble"] / 100 if "hubble" in given else given.get("h0") or float(values["h"])
        scale = h**3 * to_own_contrast(pk, theta)
        spectra = {name: scale * np.asarray(of(theta, k_h * h, z)) for name, of in sections.items()}
    except Unsupported:
        raise
    except ValueError as error:
        logs.noisy(f"Outside the domain of the jaxemu model: {error}")
        return 1
    for section, power in spectra.items():
        write = block.replace_grid if block.has_section(section) else block.put_grid
        write(section, "z", z, "k_h", k_h, "p_k", power)
    for name, standard in _DERIVED.items():
        if name not in given and standard in values:
            value = h if name == "h0" else translator.derived(given, theta, standard)
            block[_COSMOLOGY, name] = value
    return int(not all(np.isfinite(power).all() for power in spectra.values()))


def _axis(options: SectionOptions, name: str, default: tuple[float, ...], spacing: Any) -> Any:
    # Not get_double, which refuses "kmax = 100".
    low, high, count = (
        options[key] if options.has_value(key) else value
        for key, value in zip((f"{name}min", f"{name}max", f"n{name}"), default, strict=True)
    )
    if not (0 <= low < high and count >= 2):
        raise ValueError(f"Need 0 <= {name}min < {name}max and n{name} >= 2.")
    return spacing(low, high, count)


def _read(block: DataBlock, translator: Translator) -> dict[str, Any]:
    """Every parameter that could bear on P(k, z). CosmoSIS logs reads, so no other is read."""
    keys = [key for section in _SECTIONS if section in block for key in block.keys(section)]
    given = {key[1]: block[key] if translator.names.get(key[1]) else None for key in keys}
    if "sigma_8" in given and given.get("a_s") == _PLACEHOLDER_A_S:
        del given["a_s"]
    massive = block[_COSMOLOGY, "massive_nu"] if "massive_nu" in given else 0
    if massive:
        given.setdefault("num_massive_neutrinos", massive)
    if "massless_nu" in given and not {"nnu", "n_eff"} & set(given):
        given["nnu"] = block[_COSMOLOGY, "massless_nu"] + massive
    return given


def boltzmann_settings(options: DataBlock) -> dict[str, Any]:
    """What may change P(k, z) among the options of the pipeline's camb and class modules.

    These options never reach the data block. One is the pivot at which A_s is meant.
    """
    modules = options.get_string("pipeline", "modules", "").lower().split()
    found = {
        module: physics
        for module in modules
        if options.has_section(module) and (physics := _physics(options, module)) is not None
    }
    if not found and options.has_section("camb"):
        # This module has taken camb's place, and the values are still those meant for it.
        return _of_camb(options, "camb")
    settings: dict[str, Any] = {}
    for physics in found.values():
        for name, value in physics.items():
            if str(settings.setdefault(name, value)) != str(value):
                raise Unsupported(f"The modules {', '.join(found)} differ in {name}; give one.")
    return settings


def _physics(options: DataBlock, module: str) -> dict[str, Any] | None:
    """One module's physical settings, or None if it is not a Boltzmann code."""
    file = PurePath(options.get_string(module, "file", "")).name
    if module == "camb" or file.startswith(("camb_interface", "camb.", "isitgr", "mgcamb")):
        return _of_camb(options, module)
    if file.startswith("class_interface"):
        section = _section(options, module)
        passed = [name for name in section if name.startswith(_FOR_CLASS)]
        return class_physics({name.removeprefix(_FOR_CLASS): section[name] for name in passed})
    return None


def _of_camb(options: DataBlock, module: str) -> dict[str, Any]:
    # CosmoSIS copies [DEFAULT], with its paths and run names, into every section.
    inherited = set(_section(options, _FOR_ALL_SECTIONS)) - set(_CAMB_PHYSICS)
    skipped = {*_HARMLESS.split(), *inherited}
    section = {name: v for name, v in _section(options, module).items() if name not in skipped}
    if section.get("initial") == "adiabatic":
        del section["initial"]
    return {"pivot_scalar": ASSUMED["k_pivot"][0]} | camb_physics(section)


def _section(options: DataBlock, name: str) -> dict[str, Any]:
    keys = options.keys(name) if options.has_section(name) else []
    return {key[1]: options[key] for key in keys}
