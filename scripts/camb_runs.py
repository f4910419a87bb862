"""The CAMB runs behind the `camb` model: its domain, its design and its simulator.

The Boltzmann equations depend on six of the nine parameters. Each solution therefore serves eight
draws of sigma_8, n_s and log10_T_agn, which cost a quarter as much as it does, all together.
"""

import dataclasses

import numpy as np
from scipy.stats import qmc

from jaxemu import Range, Space
from jaxemu.cosmo import CambSimulator

SPACE = Space(
    {
        "omega_m": Range(0.07, 0.30, "log"),
        "omega_b": (0.015, 0.03),
        "sigma_8": Range(0.4, 1.4, "log"),
        "h": Range(0.55, 0.91, "log"),
        "n_s": (0.80, 1.15),
        "w_0": (-2.0, 0.0),
        "w_a": Range(-4.0, -0.3, 0.25, plus={"w_0": 1}),
        "omega_nu": (0.0, 0.0097),
        "log10_T_agn": (7.3, 8.3),
    }
)
# Where most posteriors lie. Every fourth run is here.
CORE = Space(
    {
        "omega_m": Range(0.09, 0.24, "log"),
        "omega_b": (0.019, 0.026),
        "sigma_8": Range(0.55, 1.10, "log"),
        "h": Range(0.60, 0.85, "log"),
        "n_s": (0.84, 1.10),
        "w_0": Range(-1.4, -0.4, 0.5),
        "w_a": Range(-2.5, -0.4, 0.25, plus={"w_0": 1}),
        "omega_nu": (0.0, 0.006),
        "log10_T_agn": (7.3, 8.3),
    }
)
CHEAP = [SPACE.names.index(name) for name in ("sigma_8", "n_s", "log10_T_agn")]
DRAWS = 8

Z = np.expm1(np.linspace(0, np.log(5), 14))
# Wider than the model's range, which leaves room to line the baryon wiggles up.
K = np.concatenate(
    [
        np.geomspace(7e-5, 0.01, 50, endpoint=False),
        np.geomspace(0.01, 0.6, 300, endpoint=False),
        np.geomspace(0.6, 36.7, 50),
    ]
)


def toward_edges(unit):
    """Double the density at the faces of the cube, where an emulator has fewest neighbours."""
    return unit - np.sin(2 * np.pi * unit) / (4 * np.pi)


def sobol_design(space, n, cheap, seed=0):
    """The first n points of a Sobol sequence, so that a longer design reuses every run."""
    unit = qmc.Sobol(len(space.names), seed=seed).random_base2(int(np.ceil(np.log2(n))))[:n]
    solved = np.setdiff1d(np.arange(len(space.names)), cheap)
    unit[:, solved] = toward_edges(unit[:, solved])
    mass = next(i for i, name in enumerate(space.names) if name.endswith("_nu"))
    unit[:, mass] **= 1.5  # free streaming changes fastest at low mass
    return space.from_unit(space.spread(unit))


def design(n):
    """Three runs over the whole domain, then one in the core, and so on."""
    in_core = np.arange(n) % 4 == 3
    theta = np.empty((n, len(SPACE.names)))
    theta[in_core] = sobol_design(CORE, in_core.sum(), CHEAP, seed=1)
    theta[~in_core] = sobol_design(SPACE, n - in_core.sum(), CHEAP)
    return theta


def draws(space, theta, cheap):
    """The (DRAWS, d) points that share theta's transfer function, spread by a Sobol net."""
    unit = np.tile(space.to_unit(theta), (DRAWS, 1))
    net = qmc.Sobol(len(cheap), scramble=False).random(DRAWS)
    unit[:, cheap] = toward_edges((unit[:, cheap] + net) % 1)
    return space.from_unit(unit)


def recast(transfer, **settings):
    """The same solution of the Boltzmann equations, read out with other settings."""
    changed = dataclasses.replace(transfer.simulator, **settings)
    return dataclasses.replace(transfer, simulator=changed)


def simulate(params):
    """Spectra with and without feedback at each draw, and the linear ones at the first."""
    transfer = CambSimulator(K, Z, "hmcode").transfer(params)
    point = SPACE.stack(params)
    theta = draws(CORE if CORE.contains(point) else SPACE, point, CHEAP)
    gravity = [transfer.spectra(n_s, sigma_8) for sigma_8, n_s, _ in theta[:, CHEAP]]
    feedback = [transfer.spectra(n, s, log10_T_agn=T) for s, n, T in theta[:, CHEAP]]
    sigma_8, n_s, _ = theta[0, CHEAP]
    return {
        "draws": theta,
        "linear": gravity[0]["linear"],
        "cold": recast(transfer, matter="cold").spectra(n_s, sigma_8)["linear"],
        "A_s": np.array([run["A_s"] for run in gravity]),
        "gravity": np.array([run["power"] for run in gravity], np.float32),
        "feedback": np.array([run["power"] for run in feedback], np.float32),
    }


TEST_K = np.geomspace(1e-4, 30, 240)
TEST_Z = np.array([0, 0.1, 0.25, 0.45, 0.7, 1.0, 1.3, 1.6, 1.9, 2.2, 2.5, 2.75, 3.0, 3.5, 4.0])


def simulate_test(params):
    """One cosmology's spectra at redshifts and wavenumbers off the training grid."""
    transfer = CambSimulator(TEST_K, TEST_Z, "hmcode").transfer(params)
    n_s, sigma_8 = params["n_s"], params["sigma_8"]
    gravity = transfer.spectra(n_s, sigma_8)["power"]
    run = transfer.spectra(n_s, sigma_8, log10_T_agn=params["log10_T_agn"])
    cold = recast(transfer, matter="cold").spectra(n_s, sigma_8, log10_T_agn=params["log10_T_agn"])
    others = {"gravity": gravity, "cold": cold["power"], "cold_linear": cold["linear"]}
    return others | {name: run[name] for name in ("linear", "power", "A_s")}
