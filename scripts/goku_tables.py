"""Goku's N-body spectra (Yang, Bird & Ho 2025), from a clone of github.com/astro-YYH/GokuEmu."""

from typing import NamedTuple

import numpy as np

Z = np.array([0, 0.2, 0.5, 1, 2, 3])
WIDE_RUNS = 21  # of the high-fidelity ones, which come first
HANDOVER_K = 0.6  # in h/Mpc; the large cheap box is good below it, and the small one above
HANDOVER_POWER = 6


class Tables(NamedTuple):
    """ln P in (Mpc/h)^3, of shape (runs, z, k), with the pairing correction applied."""

    k: np.ndarray  # in h/Mpc
    theta: np.ndarray  # of the cheap runs, in the order of `goku_runs.DOMAIN`
    cheap: np.ndarray  # the two cheap boxes, blended
    high_rows: np.ndarray  # the cheap runs that were repeated at high fidelity
    high: np.ndarray


def read(clone):
    def folder(box, z):
        name = f"matter_power_1128_Box{box}_Part750_36_Box1000_Part3000_z{z:g}"
        return clone / "data" / "combined" / name

    def spectra(box, fidelity):
        files = (folder(box, z) / f"train_output_fidelity_{fidelity}.txt" for z in Z)
        return np.log(10) * np.stack([np.loadtxt(file) for file in files], axis=1)

    def pairing(z):
        """The mean of a pair of runs with opposite phases, over the one that the suite has."""
        name = f"correction_pplusf-{1 / (1 + z):.4f}.txt"
        modes, factor = np.loadtxt(clone / "emulator" / "pre-trained" / "goku-n" / name).T
        return np.interp(np.log(k), np.log(modes), np.log(factor))

    k = 10 ** np.loadtxt(folder(1000, 0) / "kf.txt")
    theta, high = (np.loadtxt(folder(1000, 0) / f"train_input_fidelity_{i}.txt") for i in (0, 1))
    rows = abs(high[:, None] / theta - 1).max(-1).argmin(1)
    correction = np.array([pairing(z) for z in Z])
    small_box = 1 / (1 + (HANDOVER_K / k) ** HANDOVER_POWER)
    cheap = (1 - small_box) * (spectra(1000, 0) + correction) + small_box * spectra(250, 0)
    return Tables(k, theta, cheap, rows, spectra(1000, 1) + correction)
