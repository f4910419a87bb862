"""The CAMB runs behind the `camb` model: its domain, its design and its simulator.

The Boltzmann equations depend on six of the nine parameters. Each solution therefore serves eight
draws of sigma_8, n_s and log10_T_agn, which cost a quarter as much as it does, all together.
"""

import numpy as np
from scipy.stats import qmc

from jaxemu import Range, Space
from jaxemu.cosmo import CambSimulator

SPACE = Space(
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

Z = np.expm1(np.linspace(0, np.log(5), 12))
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


def design(n):
    """The first n points of a Sobol sequence, so that a longer design reuses every run."""
    unit = qmc.Sobol(len(SPACE.names), seed=0).random_base2(int(np.ceil(np.log2(n))))[:n]
    solved = np.setdiff1d(np.arange(len(SPACE.names)), CHEAP)
    unit[:, solved] = toward_edges(unit[:, solved])
    unit[:, SPACE.names.index("omega_nu")] **= 1.5  # free streaming changes fastest at low mass
    return SPACE.from_unit(unit)


def draws(theta):
    """The (DRAWS, d) points that share theta's transfer function, spread by a Sobol net."""
    unit = np.tile(SPACE.to_unit(theta), (DRAWS, 1))
    net = qmc.Sobol(len(CHEAP), scramble=False).random(DRAWS)
    unit[:, CHEAP] = toward_edges((unit[:, CHEAP] + net) % 1)
    return SPACE.from_unit(unit)


def simulate(params):
    """Spectra with and without feedback at each draw, and the linear one at the first."""
    transfer = CambSimulator(K, Z, "hmcode").transfer(params)
    theta = draws(SPACE.stack(params))
    gravity = [transfer.spectra(n_s, sigma_8) for sigma_8, n_s, _ in theta[:, CHEAP]]
    feedback = [transfer.spectra(n, s, log10_T_agn=T) for s, n, T in theta[:, CHEAP]]
    return {
        "draws": theta,
        "linear": gravity[0]["linear"],
        "A_s": np.array([run["A_s"] for run in gravity]),
        "gravity": np.array([run["power"] for run in gravity], np.float32),
        "feedback": np.array([run["power"] for run in feedback], np.float32),
    }


TEST_K = np.geomspace(1e-4, 30, 240)
TEST_Z = np.array([0, 0.1, 0.25, 0.45, 0.7, 1.0, 1.3, 1.6, 1.9, 2.2, 2.5, 2.75, 3.0, 3.5, 4.0])


def test_design(n):
    """Cosmologies drawn uniformly from the domain, which no fit sees."""
    return SPACE.sample(n, seed=1)


def simulate_test(params):
    """One cosmology's spectra at redshifts and wavenumbers off the training grid."""
    transfer = CambSimulator(TEST_K, TEST_Z, "hmcode").transfer(params)
    n_s, sigma_8 = params["n_s"], params["sigma_8"]
    gravity = transfer.spectra(n_s, sigma_8)["power"]
    run = transfer.spectra(n_s, sigma_8, log10_T_agn=params["log10_T_agn"])
    return {"gravity": gravity} | {name: run[name] for name in ("linear", "power", "A_s")}
