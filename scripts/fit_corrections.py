"""Fit the constants of jaxemu/cosmo/corrections.py again: 13 CAMB runs, under a minute."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import least_squares

from jaxemu.cosmo import CambSimulator, corrections
from jaxemu.cosmo.background import growth_of
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.cosmo.power.camb import Transfer

PRIMORDIAL = {"n_s": 0.96, "A_s": 2e-9}
MASSES = {(0.14, 0.68): (0.0006, 0.002, 0.005, 0.01), (0.1, 0.8): (0.004,)}  # by omega_m and h
EQUATIONS_OF_STATE = ((-0.7, 0.0), (-1.3, 0.0), (-0.8, 0.7), (-1.1, 1.05), (-0.8, -0.8))


def ln_amplitudes(params, k, z):
    """Half of ln P_linear, for cold and for total matter."""
    results = CambSimulator(k, z).transfer(params | PRIMORDIAL | {"omega_b": 0.022}).results
    parts = (Transfer(CambSimulator(k, z, matter=name), results) for name in ("cold", "total"))
    return np.log([part.spectra(**PRIMORDIAL)["linear"] for part in parts]) / 2


def neutrino_residuals():
    k, z, cases = np.geomspace(3e-4, 3, 60), np.array([0.0, 1.0, 3.0]), []
    for (omega_m, h), masses in MASSES.items():
        plain = {"omega_m": omega_m, "h": h}
        massless = ln_amplitudes(plain, k, z)
        growth = growth_of(Cosmology(**plain, omega_r=0.0), z)[:, None]
        for params in (plain | {"omega_nu": omega_nu} for omega_nu in masses):
            cases.append((Cosmology(**params), growth, ln_amplitudes(params, k, z) - massless))
    return lambda fit: [
        np.array(corrections.neutrino_suppression(cosmology, k, growth, fit)) - change
        for cosmology, growth, change in cases
    ]


def dark_energy_residuals():
    k, z = np.geomspace(1e-4, 0.3, 40), np.array([0.0, 2.0])

    def beyond_growth(w_0, w_a):
        params = {"omega_m": 0.14, "h": 0.7, "w_0": w_0, "w_a": w_a}
        cosmology = Cosmology(**params)
        return cosmology, ln_amplitudes(params, k, z)[1] - np.log(growth_of(cosmology, z))[:, None]

    _, constant = beyond_growth(-1.0, 0.0)
    cases = [beyond_growth(*pair) for pair in EQUATIONS_OF_STATE]
    return lambda fit: [
        corrections.dark_energy_clustering(cosmology, k[None], z, fit) - (amplitude - constant)
        for cosmology, amplitude in cases
    ]


def refit(shipped, residuals):
    """Print the shipped constants, and the best fit from a start at one significant digit."""
    values, unravel = ravel_pytree(shipped)
    start = [float(f"{value:.1g}") for value in values]
    best = least_squares(lambda x: np.ravel(residuals(unravel(x))), start).x
    for label, x in ("shipped", values), ("fitted", best):
        rounded = jax.tree.map(lambda leaf: float(f"{leaf:.4g}"), unravel(x))
        print(f"{label}, {200 * np.sqrt(np.mean(np.square(residuals(rounded)))):.3f}% rms in P:")
        print(f"  {rounded}")


if __name__ == "__main__":
    with jax.enable_x64():
        refit(corrections.NEUTRINOS, neutrino_residuals())
        refit(corrections.DARK_ENERGY, dark_energy_residuals())
