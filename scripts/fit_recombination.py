"""Fit the redshifts of last scattering and of the drag epoch: python scripts/fit_recombination.py

It takes a minute of CAMB's background, writes the coefficients, and tests them on fresh points.
"""

import jax
import numpy as np
from scipy.stats import qmc

from jaxemu import Range, Space, cosmo
from jaxemu.cosmo import sound_horizon
from jaxemu.cosmo.parameters import Cosmology, for_each
from jaxemu.cosmo.power.camb import camb_settings

RUNS = 1024
TESTS = 128
SPACE = Space(
    {
        "omega_m": Range(*sound_horizon.OMEGA_M_LIMITS, "log"),
        "omega_b": Range(*sound_horizon.OMEGA_B_LIMITS, "log"),
        "h": (0.5, 1.0),
        "omega_nu": Range(1e-5, 0.015, 0.3),
        "w_0": (-3.0, 1.0),
        "w_a": Range(-5.0, -0.01, 0.1, plus={"w_0": 1}, alone=(-3.0, 3.0)),
        "N_eff": (1.0, 6.0),
    }
)


def cosmologies(count, seed):
    unit = qmc.Sobol(len(SPACE.names), rng=seed).random(count)
    p = dict(zip(SPACE.names, SPACE.from_unit(SPACE.spread(unit)).T, strict=True))
    has_room = (p["omega_b"] + p["omega_nu"] < 0.8 * p["omega_m"]) & (p["omega_m"] < p["h"] ** 2)
    return {name: values[has_room] for name, values in p.items()}


def from_camb(params):
    import camb

    rows = (dict(zip(params, row, strict=True)) for row in zip(*params.values(), strict=True))
    found = [camb.get_background(camb_settings(row)).get_derived_params() for row in rows]
    return {name: np.array([own[name] for own in found]) for name in found[0]}


def main():
    params = cosmologies(RUNS, seed=0)
    derived = from_camb(params)
    terms = for_each(sound_horizon.fit_terms, Cosmology.of(params), options=(3,))
    redshifts = np.c_[derived["zstar"], derived["zdrag"]] / sound_horizon.PIVOT_REDSHIFT
    coefficients = np.linalg.lstsq(terms, np.log(redshifts))[0]
    header = "For ln(z / 1075) at last scattering and at the drag epoch; see sound_horizon.py."
    np.savetxt(sound_horizon.FILE, coefficients, "%.7e", header=header)

    params = cosmologies(TESTS, seed=1)
    derived = from_camb(params)
    errors = {
        "r_drag": cosmo.r_drag(params) / derived["rdrag"] - 1,
        "theta_star": 100 * cosmo.theta_star(params) / derived["thetastar"] - 1,
    }
    for name, error in errors.items():
        print(f"{name}: rms {np.sqrt(np.mean(error**2)):.5%}, worst {abs(error).max():.5%}")


if __name__ == "__main__":
    with jax.enable_x64():
        main()
