"""The 111 smoothed spectra of Mira-Titan IV (Moran et al. 2023), from the tables in pyccl."""

from importlib.resources import files

import numpy as np

from jaxemu import Range, Space

SPACE = Space(
    {
        "omega_m": (0.12, 0.155),
        "omega_b": (0.0215, 0.0235),
        "sigma_8": (0.7, 0.9),
        "h": (0.55, 0.85),
        "n_s": (0.85, 1.05),
        "w_0": (-1.3, -0.7),
        "w_a": Range(-(1.29**4), -(0.3**4), transform=0.25, plus={"w_0": 1.0}),
        "omega_nu": (0.0, 0.01),
    }
)


def read(table="tot"):
    """The design, k in 1/Mpc, ascending z, and P in Mpc^3 of shape (111, nz, nk).

    The "cb" table is (1 - omega_nu / omega_m)^2 times the spectrum of cold matter's own contrast.
    """
    with np.load(files("pyccl") / f"emulators/data/CosmicEmu_MTIV_2022_P{table}.npz") as data:
        k, z, theta = data["mode"], data["z"], data["xmin"] + data["x"] * data["xrange"]
        scaled = data["mean"] + data["sd"] * (data["K"] @ data["w"]).T  # log10(Delta^2 / k^1.5)
    theta[:, 6] = -(theta[:, 6] ** 4) - theta[:, 5]
    power = 10 ** scaled.reshape(len(theta), len(z), len(k)) * 2 * np.pi**2 / k**1.5
    return theta, k, z[::-1], power[:, ::-1]
