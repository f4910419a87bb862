"""The CAMB runs behind `goku`'s linear spectrum, its HMcode baseline and its baryon factor.

They follow the simulations' conventions, on a design of their own.
"""

import dataclasses

import camb_runs
import numpy as np

from jaxemu import Range, Space
from jaxemu.cosmo import CambSimulator
from jaxemu.cosmo.power import camb as simulator
from jaxemu.cosmo.quantities import FEEDBACK

DOMAIN = Space(
    {
        "Omega_m": (0.22, 0.40),
        "Omega_b": (0.040, 0.055),
        "h": (0.60, 0.76),
        "A_s": (1e-9, 3e-9),
        "n_s": (0.80, 1.10),
        "w_0": (-1.30, 0.25),
        "w_a": Range(-4.3, -0.2, 0.25, plus={"w_0": 1}, alone=(-3.0, 0.5)),
        "m_nu": (0.0, 0.6),
        "N_eff": (2.2, 4.5),
        "alpha_s": (-0.05, 0.05),
    }
)
SPACE = Space(DOMAIN.limits | {FEEDBACK: camb_runs.SPACE.limits[FEEDBACK]})
CHEAP = [SPACE.names.index(name) for name in ("A_s", "n_s", "alpha_s", FEEDBACK)]
FEEDBACK_DRAWS = 4

Z = np.expm1(np.linspace(0, np.log(4), 12))
K = np.r_[np.geomspace(5e-5, 7e-5, 3, endpoint=False), camb_runs.K[camb_runs.K < 10]]  # in 1/Mpc
TEST_K = np.geomspace(1e-4, 8, 200)  # in h/Mpc
TEST_Z = np.array([0, 0.1, 0.25, 0.45, 0.7, 1.0, 1.3, 1.6, 2.0, 2.5, 3.0])

simulator.RECIPES["goku"] = dataclasses.replace(
    simulator.RECIPES["hmcode"], k_max=10.0, normal_ordering=True
)


def design(n):
    return camb_runs.sobol_design(SPACE, n, CHEAP)


def _spectra(transfer, point, feedback=False):
    A_s, n_s, alpha_s, heating = point[CHEAP]
    return transfer.spectra(n_s, None, A_s, heating if feedback else None, alpha_s)


def _transfer(params, k, z):
    cosmology = {name: params[name] for name in DOMAIN.names}
    return CambSimulator(k, z, "goku").transfer(cosmology)


def simulate(params):
    """HMcode at each draw, with feedback at the last ones, and the linear spectra at the first."""
    transfer = _transfer(params, K, Z)
    theta = camb_runs.draws(SPACE, SPACE.stack(params), CHEAP)
    gravity = [_spectra(transfer, point) for point in theta]
    feedback = [_spectra(transfer, point, True) for point in theta[-FEEDBACK_DRAWS:]]
    return {
        "draws": theta,
        "linear": gravity[0]["linear"],
        "cold": _spectra(camb_runs.recast(transfer, matter="cold"), theta[0])["linear"],
        "A_s": np.array([run["A_s"] for run in gravity]),
        "sigma_8": np.array([run["sigma_8"] for run in gravity]),
        "gravity": np.array([run["power"] for run in gravity], np.float32),
        "feedback": np.array([run["power"] for run in feedback], np.float32),
    }


def simulate_test(params):
    """One cosmology's spectra off the training grid, in (Mpc/h)^3."""
    h = params["h"]
    point = SPACE.stack(params)
    transfer = _transfer(params, TEST_K * h, TEST_Z)
    run = _spectra(transfer, point)
    spectra = {
        "linear": run["linear"],
        "cold_linear": _spectra(camb_runs.recast(transfer, matter="cold"), point)["linear"],
        "gravity": run["power"],
        "power": _spectra(transfer, point, True)["power"],
    }
    return {name: h**3 * power for name, power in spectra.items()} | {"sigma_8": run["sigma_8"]}
