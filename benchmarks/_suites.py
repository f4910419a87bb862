"""Problems of 30 to 20,000 runs. Each is a space, training runs and test runs."""

from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.stats import qmc

import jaxemu
from benchmarks._problems import SPACE, curves

TESTS = 1000


class Suite(NamedTuple):
    space: jaxemu.Space
    theta: np.ndarray
    y: np.ndarray
    tests: np.ndarray
    truth: np.ndarray


def _suite(limits, simulator, runs, noise=0.0):
    space = limits if isinstance(limits, jaxemu.Space) else jaxemu.Space(limits)
    theta = space.from_unit(qmc.LatinHypercube(len(space.names), rng=runs).random(runs))
    y = simulator(theta)
    y = y + noise * y.std(0) * np.random.default_rng(runs).normal(size=y.shape)
    tests = space.sample(TESTS, seed=1)
    return Suite(space, theta, y, tests, simulator(tests))


def _cube(parameters):
    return {f"p{i}": (0.0, 1.0) for i in range(parameters)}


def distances(runs=30):
    """ln of the comoving distance at 40 redshifts, with curvature and evolving dark energy."""
    z = np.linspace(0, 3, 401)

    def simulator(theta):
        matter, curvature, w_0, w_a = theta.T[..., None]
        energy = (1 + z) ** (3 * (1 + w_0 + w_a)) * np.exp(-3 * w_a * z / (1 + z))
        rate = matter * (1 + z) ** 3 + curvature * (1 + z) ** 2 + (1 - matter - curvature) * energy
        return np.log(cumulative_trapezoid(rate**-0.5, z)[:, 9::10])

    limits = {"Omega_m": (0.2, 0.5), "Omega_k": (-0.1, 0.1), "w_0": (-1.5, -0.5), "w_a": (-1, 0.5)}
    return _suite(limits, simulator, runs)


def borehole(runs=80):
    """The flow through a borehole (Morris, Mitchell & Ylvisaker 1993): one output."""

    def simulator(theta):
        radius, reach, upper, head, lower, foot, length, conductivity = theta.T
        ratio = np.log(reach / radius)
        drag = 1 + 2 * length * upper / (ratio * radius**2 * conductivity) + upper / lower
        return (2 * np.pi * upper * (head - foot) / (ratio * drag))[:, None]

    limits = {
        "r_w": (0.05, 0.15),
        "r": (100, 50_000),
        "T_u": (63_070, 115_600),
        "H_u": (990, 1110),
        "T_l": (63.1, 116),
        "H_l": (700, 820),
        "L": (1120, 1680),
        "K_w": (9855, 12_045),
    }
    return _suite(limits, simulator, runs)


def damped_waves(runs=200):
    return _suite(SPACE, lambda theta: np.log(curves(theta, 100)), runs)


def noisy_waves(runs=500):
    """The same with undeclared noise, 5% of each output's spread."""
    return _suite(SPACE, lambda theta: np.log(curves(theta, 100)), runs, noise=0.05)


def halo_occupation(runs=1000):
    """ln of the galaxies in a halo of each mass (Zheng et al. 2007), which has a sharp edge."""
    mass = np.logspace(11, 15, 50)

    def simulator(theta):
        least, width, cut, typical, slope = theta.T[..., None]
        central = (1 + np.tanh((np.log10(mass) - least) / width)) / 2
        satellites = (np.maximum(mass - 10**cut, 0) / 10**typical) ** slope
        return np.log(1e-3 + central * (1 + satellites))

    limits = {
        "M_min": (12.0, 13.3),
        "sigma": (0.15, 0.6),
        "M_0": (11.5, 13.0),
        "M_1": (13.0, 14.2),
        "alpha": (0.7, 1.4),
    }
    return _suite(limits, simulator, runs)


def acoustic_peaks(runs=4000):
    """Damped peaks whose spacing and heights are mixtures of eight parameters."""
    scale = np.linspace(0.05, 1, 120)

    def simulator(theta):
        a, b, c, d, e, f, g, h = theta.T[..., None]
        spacing = 18 * (1 + 0.15 * a) ** 0.8 / (1 + 0.2 * b) ** 0.5 * (1 + 0.05 * c * d)
        load = 0.1 + 0.3 * e * (1 + b) / 2
        waves = ((1 + load) * np.cos(spacing * scale + 0.3 * f) - load) ** 2
        damping = np.exp(-((scale * (1 + 0.5 * g + 0.3 * e)) ** 1.5))
        return np.log(0.4 + waves * damping) + 0.3 * h * np.log(scale)

    return _suite(_cube(8), simulator, runs)


def ten_parameters(runs=20_000):
    """A smooth transition and a tilt, in which all ten parameters interact."""
    x = np.linspace(-1, 1, 100)
    mixing = np.random.default_rng(10).normal(size=(10, 6)) / 2

    def simulator(theta):
        a, b, c, d, e, f = (((theta - 0.5) @ mixing).T)[..., None]
        step = np.tanh((x - 0.5 * np.sin(2 * a)) * 3 * np.exp(0.7 * b))
        return step * (1 + 0.5 * c * d) + 0.5 * np.sin(3 * x + 2 * e) * np.exp(f * x) + a * e * x

    return _suite(_cube(10), simulator, runs)


def goku(folder):
    """Goku's cheap runs (Yang, Bird & Ho 2025), tested at its 21 wide high-fidelity cosmologies."""
    data = np.load(folder / "goku/goku.npz")
    space = jaxemu.Space(dict(zip(map(str, data["names"]), data["bounds"], strict=True)))
    small_box = 1 / (1 + (0.6 / data["k"]) ** 6)
    y = (1 - small_box) * np.log(data["spectra_l1"]) + small_box * np.log(data["spectra_l2"])
    y = y.reshape(len(y), -1)
    theta = data["theta_low"]
    rest = np.setdiff1d(np.arange(len(y)), data["high_index"])
    tests = data["high_index"][:21]
    return Suite(space, theta[rest], y[rest], theta[tests], y[tests])


PROBLEMS = (
    distances,
    borehole,
    damped_waves,
    noisy_waves,
    halo_occupation,
    acoustic_peaks,
)
