"""A module for CosmoSIS (Zuntz et al. 2015), in its units: h/Mpc and (Mpc/h)^3.

CosmoSIS imports a module by the bare name of its file, so this one cannot be called cosmosis.py.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from cosmosis.datablock import DataBlock, SectionOptions, names
from cosmosis.runtime import logs
from jaxtyping import Float

from jaxemu.adapters.cosmosis_settings import boltzmann_settings
from jaxemu.adapters.spectra import spectrum, to_own_contrast, warn_of_tails
from jaxemu.adapters.translation import EQUAL_MASSES, Translator, Unsupported, joined
from jaxemu.cosmo.power.spectrum import FEEDBACK

_COSMOLOGY = names.cosmological_parameters
_SECTIONS = (
    _COSMOLOGY,
    names.halo_model_parameters,
    names.de_equation_of_state,
    names.post_friedmann_parameters,
    "modified_gravity",
)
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
    "omch2": "omega_c",
    "omega_c": "Omega_c",
    "ommh2": "omega_m",
    "omega_m": "Omega_m",
    "ombh2": "omega_b",
    "omega_b": "Omega_b",
    "omnuh2": "omega_nu",
    "omega_nu": "Omega_nu",
    "mnu": "m_nu",
    "h0": "h",
    "hubble": "H0",
    **dict.fromkeys(("sigma8_input", "sigma_8_input", "sigma_8"), "sigma_8"),
    **dict.fromkeys(("s_8_input", "s_8"), "S_8"),
    "a_s": "A_s",
    "n_s": "n_s",
    "w": "w_0",
    "wa": "w_a",
    **dict.fromkeys(("logt_agn", FEEDBACK.lower()), FEEDBACK),
    "omega_k": "Omega_k",
    **dict.fromkeys(("nnu", "n_eff"), "N_eff"),
    "standard_neutrino_neff": "N_eff_standard",
    "tcmb": "T_cmb",
    "yhe": "Y_He",
    **dict.fromkeys(("nrun", "n_run"), "alpha_s"),
    "nrunrun": "beta_s",
    **dict.fromkeys(("pivot_scalar", "k_pivot", "k_s"), "k_pivot"),
    "cs2_de": "cs2",
    "mu0": "mu_0",
    "num_massive_neutrinos": EQUAL_MASSES,
    **dict.fromkeys((*_NO_EFFECT, *_REDUNDANT)),
}
_DERIVED = {"h0": "h", "sigma_8": "sigma_8", "a_s": "A_s", "s_8": "S_8"}


class Config(NamedTuple):
    """What `setup` hands to `execute`. `sections` says of each whether it is linear."""

    translator: Translator
    k_h: Float[np.ndarray, " nk"]
    z: Float[np.ndarray, " nz"]
    sections: dict[str, bool]
    settings: dict[str, Any]  # the physics among the Boltzmann module's options


def setup(block: DataBlock) -> Config:
    """Read the options model, gravity_only, linear, ignore, kmin, kmax, nk, zmin, zmax and nz."""
    options = SectionOptions(block)
    pk = spectrum(options.get_string("model"), options.get_bool("gravity_only", False))
    ignore = options.get_string("ignore", "").lower()
    k_h = _axis(options, "k", (1e-5, 10.0, 500), np.geomspace)
    z = _axis(options, "z", (0.0, 3.0, 100), np.linspace)
    linear = options.get_bool("linear", pk.has_linear)
    pk.at(k_h[[0, -1]], z[[0, -1]], linear=linear)  # refuses now what would reject every point
    warn_of_tails(pk, k_h[-1], z[-1], "h/Mpc")
    prefix = "cdm_baryon_power" if pk.is_cold else "matter_power"
    sections = {f"{prefix}_nl": False} | ({f"{prefix}_lin": True} if linear else {})
    translator = Translator(pk, _NAMES, ignore, str.lower)
    settings = boltzmann_settings(block)
    translator.check_known(settings)
    return Config(translator, k_h, z, sections, settings)


def execute(block: DataBlock, config: Config) -> int:
    """Write `z`, `k_h` and `p_k`; outside the model's domain return 1, which rejects the point."""
    # Minimisers and Fisher matrices take steps that float32 cannot resolve.
    with jax.enable_x64():
        return _execute(block, config)


def _execute(block: DataBlock, config: Config) -> int:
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
        spectra = {
            section: scale * np.asarray((pk.linear if linear else pk)(theta, k_h * h, z))
            for section, linear in sections.items()
        }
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
    """Every parameter that could bear on P(k, z). CosmoSIS logs reads, so none is needless."""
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
