"""The physics among the options of the Boltzmann modules in a CosmoSIS pipeline.

They set things that never reach the data block, such as the pivot at which A_s is meant.
"""

from pathlib import PurePath
from typing import Any

from cosmosis.datablock import DataBlock

from jaxemu.adapters.camb_settings import camb_physics
from jaxemu.adapters.class_settings import class_physics
from jaxemu.adapters.translation import ASSUMED, Unsupported

_OF_ANY_MODULE = {"file", "setup", "function", "cleanup"}
# Options of the standard library's camb module, old and new, that choose output and precision.
_OF_CAMB_MODULE = """
    mode feedback max_printed_errors power_spectra do_tensors do_vectors do_lensing do_bao
    want_chistar kmin kmax_extrapolate nk zmin zmid zmax nz nz_mid n_logz zmax_logz
    zmin_background zmax_background nz_background use_ppf_w do_reionization use_optical_depth
    include_helium_fullreion tau_solve_accuracy_boost tau_timestep_boost tau_max_redshift
    do_nonlinear accuracy_boost high_accuracy_default high_acc_default high_ell_template
    background_zmin background_zmax background_nz
"""
_HARMLESS = _OF_ANY_MODULE | set(_OF_CAMB_MODULE.split())
_CAMB_PHYSICS = ("pivot_scalar", "initial", "use_tabulated_w", "neutrino_hierarchy")
_FOR_CLASS = "class_"  # the class module passes on the options that begin so
_FOR_ALL_SECTIONS = "_cosmosis_default_section"


def boltzmann_settings(options: DataBlock) -> dict[str, Any]:
    """What may change P(k, z) in the sections of the pipeline's camb and class modules."""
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
    """None for a module that is not a Boltzmann code."""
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
    skipped = _HARMLESS | inherited
    section = {name: v for name, v in _section(options, module).items() if name not in skipped}
    if section.get("initial") == "adiabatic":
        del section["initial"]
    return {"pivot_scalar": ASSUMED["k_pivot"][0]} | camb_physics(section)


def _section(options: DataBlock, name: str) -> dict[str, Any]:
    keys = options.keys(name) if options.has_section(name) else []
    return {key[1]: options[key] for key in keys}
