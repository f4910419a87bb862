"""What to tell a user who gives a cosmological name that a model does not take.

Names that look alike are often different quantities with overlapping ranges, such as omega_c and
omega_m. Only another spelling of the same quantity is suggested. The rest get their conversion.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxemu.core.checks import respelt, unknown_name
from jaxemu.cosmo.quantities import MEANINGS, NEUTRINO_EV_PER_OMEGA

# Each quantity's spellings in CAMB, CLASS, Cobaya, pyccl and astropy. CosmoMC's omegam is Omega_m.
_SPELLINGS = {
    "omega_m": "omega_M ommh2 omh2 omegamh2 Omega_mh2",
    "omega_b": "omega_B ombh2 omegabh2 Omega_bh2",
    "omega_c": "omega_cdm omega_dm omch2 omegach2 Omega_ch2",
    "omega_nu": "omega_ncdm omnuh2 omeganuh2 Omega_nuh2",
    "omega_cb": "",
    "Omega_m": "Omega_M Omega_m0 Omega_matter Omega_0 Om Om0 omegam",
    "Omega_b": "Omega_B Omega_b0 Omega_baryon Ob Ob0 omegab",
    "Omega_c": "Omega_C Omega_cdm Omega_dm Oc Oc0 Odm0 omegac",
    "Omega_nu": "Omega_ncdm Onu0 omeganu",
    "Omega_cb": "",
    "f_b": "f_baryon",
    "f_nu": "",
    "m_nu": "M_nu sum_m_nu Sigma_m_nu",
    "h": "little_h",
    "H0": "",
    "n_s": "N_s",
    "sigma_8": "Sigma_8 sig_8",
    "S_8": "",
    "A_s": "a_s",
    "10^9A_s": "A_s_1e9 1e9A_s",
    "ln10^10A_s": "ln10^{10}A_s ln_A_s_1e10 ln1e10A_s log1e10A_s logA",
    "w_0": "w w0_fld",
    "w_a": "wa_fld",
    "log10_T_agn": "log10_T_AGN log_T_AGN log_T_agn HMCode_logT_AGN log10T_heat",
    "T_agn": "T_AGN",
    "Omega_k": "Omega_K omega_k omk Ok0",
    "Omega_de": "Omega_DE Omega_Lambda Omega_lambda Omega_L omega_de omega_lambda omegal Ode0",
    "N_eff": "n_eff nnu",
    "N_ur": "",
    "alpha_s": "n_run",
    "T_cmb": "T_CMB Tcmb0",
    "tau": "tau_reio",
    "theta_star": "theta_s theta_MC theta_MC_100 cosmomc_theta 100*theta_s 100theta_s",
    "sigma_12": "",
    "sigma_8_cb": "sigma_8_cold",
}
_QUANTITIES = {
    spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others.split())
}

# Each starts with the standard parameter that the quantity sets.
_CONVERSIONS = {
    **{
        f"Omega_{kind}": f"omega_{kind} = Omega_{kind} h^2, so multiply Omega_{kind} by h^2"
        for kind in ("m", "b", "nu")
    },
    "omega_c": "omega_m = omega_c + omega_b + omega_nu",
    "Omega_c": "omega_m = Omega_c h^2 + omega_b + omega_nu",
    "omega_cb": "omega_m = omega_cb + omega_nu",
    "Omega_cb": "omega_m = Omega_cb h^2 + omega_nu",
    "f_b": "omega_b = f_b omega_m",
    "f_nu": "omega_nu = f_nu omega_m",
    "m_nu": f"omega_nu = m_nu / {NEUTRINO_EV_PER_OMEGA} eV, for the sum of the masses",
    "H0": "h = H0 divided by 100 km/s/Mpc",
    "S_8": "sigma_8 = S_8 / sqrt(Omega_m / 0.3), where Omega_m = omega_m / h^2",
    "10^9A_s": "A_s = 1e-9 times 10^9A_s",
    "ln10^10A_s": "A_s = 1e-10 exp(ln10^10A_s)",
    "T_agn": "log10_T_agn = log10(T_agn / K)",
}
_NO_PARAMETER = {
    "Omega_k": "The model is flat only: leave it out if it is 0.",
    "Omega_de": "The model is flat only, so dark energy's density follows from the matter's.",
    "N_eff": "The model does not vary N_eff, which jaxemu takes to be 3.044.",
    "N_ur": "The model does not vary the relativistic species; jaxemu takes N_eff to be 3.044.",
    "alpha_s": "The model has no running of the tilt: leave it out if it is 0.",
    "T_cmb": "The model does not vary the CMB's temperature.",
    "tau": "The matter spectrum does not depend on the optical depth: leave it out.",
    "theta_star": "The acoustic scale is no parameter: give the Hubble constant that it implies.",
    "sigma_12": "sigma_8 is the rms in spheres of 8 Mpc/h, and no other radius can stand for it.",
    "sigma_8_cb": "sigma_8 is that of all matter, massive neutrinos included.",
    "log10_T_agn": "The model has no HMcode feedback.",
}


def unknown_cosmological_name(
    name: Any, known: Sequence[str], standard: Mapping[str, str] | None = None
) -> str:
    """The message for a `name` that is not among a model's `known` ones.

    `standard` gives the standard name for each of the model's own, where they differ.
    """
    quantity = _quantity(str(name))
    if quantity is None:
        return unknown_name(name, known)
    own = {(standard or {}).get(other, other): other for other in known}
    # A user's model may vary what jaxemu does not interpret, under any spelling.
    varied = {_quantity(other): other for other in known}
    own |= {other: varied[other] for other in _NO_PARAMETER if other in varied}
    if quantity in own:
        return unknown_name(name, known, f"Did you mean {own[quantity]!r}?")
    if quantity in _NO_PARAMETER:
        return unknown_name(name, known, _NO_PARAMETER[quantity])
    if quantity in MEANINGS.values() and (alike := respelt(str(name), known)):
        return unknown_name(name, known, f"If {alike!r} is {quantity}, give it under that name.")
    return unknown_name(name, known, _conversion(str(name), quantity, own))


def _quantity(name: str) -> str | None:
    if name in _QUANTITIES:
        return _QUANTITIES[name]
    return _QUANTITIES.get(respelt(name, list(_QUANTITIES)) or "")


def _conversion(name: str, quantity: str, own: Mapping[str, str]) -> str:
    """The equations that lead from `quantity` to whichever of its kin the model takes."""
    target = _CONVERSIONS.get(quantity, quantity).split()[0]
    kin = [other for other in own if MEANINGS.get(other) == MEANINGS.get(target, target)]
    equations = [_CONVERSIONS[other] for other in (quantity, *kin) if other in _CONVERSIONS]
    spelt = {quantity: name} | {other: own[other] for other in kin}
    sentences = [f"{given} is {other}." for other, given in spelt.items() if given != other]
    if equations:
        sentences.append(f"It must be converted: {'; '.join(equations)}.")
    return " ".join(sentences)
