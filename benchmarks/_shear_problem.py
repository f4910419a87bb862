"""The cosmic-shear covariances that the covariance and inference benchmarks share."""

import jax
import numpy as np

from jaxemu import Space, cosmo, design

# Morrison & Schneider (2013), Table 1
SPACE = Space(
    {
        "sigma_8": (0.611, 1.011),
        "omega_m": (0.119, 0.31),
        "omega_b": (0.0215, 0.0235),
        "n_s": (0.86, 1.06),
        "w_0": (-1.3, -0.7),
    }
)
REDSHIFTS = np.linspace(0.01, 2.5, 100)
SOURCES = np.exp(-0.5 * ((REDSHIFTS - np.linspace(0.3, 1.1, 5)[:, None]) / 0.15) ** 2)


def training_design():
    return design.generate(SPACE, 32, seed=0, progress=False)


def simulate(theta, tomographic):
    """The mean and the covariance: 270 bins with shape noise, or the paper's 20 without."""
    params = dict(zip(SPACE.names, theta.T, strict=True))
    with jax.enable_x64():
        if tomographic:
            survey = {"z": REDSHIFTS, "nz": SOURCES, "sigma_e": 0.27, "density_arcmin2": 1.5}
            result = cosmo.shear_covariance(params, np.geomspace(0.5, 300, 10), **survey)
        else:
            result = cosmo.shear_covariance(params, np.geomspace(1, 200, 21))
        return np.asarray(result.xi), np.asarray(result.total)
