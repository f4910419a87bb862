"""The battery on which error bars are calibrated: simulators and suites, on many kinds of design.

A seed draws every simulator's coefficients, every design and every split of a suite, so two seeds
give two batteries. The N-body suites Goku and Kun are read from JAXEMU_REFERENCE_DATA.
"""

import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mira_titan_tables as tables
import numpy as np

import jaxemu
from jaxemu.cosmo import coyote

TESTS = 400
X = np.linspace(0, 1, 10)


class Problem(NamedTuple):
    """A fit to make, the points at which to test it, and the true outputs there."""

    fit: Callable[..., jaxemu.Emulator]  # takes `method`
    tests: np.ndarray
    truth: np.ndarray


# The simulators. Each takes points u (n, d) of the unit cube, and two weighted means of their
# coordinates, s and t (n, 1). It returns one number for each point, or a curve over X.


def decay(u, s, t):
    return (1 + u[:, :1]) * np.exp(-X * (1 + 2 * s))


def waves(u, s, t):
    return 5 + np.sin(3 * s + 3 * X) + t * X**2 * u[:, -1:]


def peak(u, s, t):
    return (1 + t) * np.exp(-(((X - 0.25 - 0.5 * s) / (0.2 + 0.2 * u[:, -1:])) ** 2))


def rational(u, s, t):
    return (1 + u[:, -1:] * X) / (0.5 + s + 2 * X * t**2)


def kink(u, s, t):
    return abs(s - 0.3 - 0.4 * X) + t * X


def oscillating(u, s, t):
    return (np.sin(5 * s) * np.cos(3 * t) + u[:, :1] ** 2)[:, 0]


def additive(u, s, t):
    rates = 1 + np.arange(u.shape[1]) % 3
    return (np.sin(rates * u + 0.3) / np.arange(1, u.shape[1] + 1)).sum(1)


def product(u, s, t):
    return np.prod(1 + u[..., None] * (0.5 + X) / np.arange(1, u.shape[1] + 1)[:, None], axis=1)


def power_law(u, s, t):
    return (0.2 + s) ** 2 * (1 + 9 * X) ** (-1 - t)


SIMULATORS = (decay, waves, peak, rational, oscillating, product, kink, additive, power_law)


def _simulator(formula, d, rng):
    """`formula` of the parameters and of two weighted means of them, `s` and `t`."""
    weights = np.array([rng.permutation(1 / np.arange(1, d + 1)) for _ in "st"])
    if formula is decay and d > 1:  # exactly linear in the first parameter
        weights[0, 0] = 0
    weights /= weights.sum(1, keepdims=True)
    return lambda u: formula(u, *(weights @ u.T)[..., None])


def _cube(d):
    return jaxemu.Space({f"p{i}": (0, 1) for i in range(d)})


# The designs. Each returns points of the unit cube in d dimensions.


def hypercube(d, n, rng):
    return jaxemu.design.generate(_cube(d), n, seed=int(rng.integers(1000)), progress=False)


def random(d, n, rng):
    return rng.random((n, d))


def grid(d, levels, rng):
    return np.array(list(itertools.product(np.linspace(0, 1, levels), repeat=d)))


def array(d, n, rng):
    return jaxemu.design.generate(_cube(d), n, kind="array", seed=int(rng.integers(1000)))


def near_copies(d, n, rng, apart):
    """A hypercube and a slightly moved copy of it, reflected back into the cube."""
    first = hypercube(d, n, rng)
    return np.r_[first, abs(1 - abs(1 - first - apart * rng.normal(size=first.shape)))]


def one_at_a_time(d, extra, rng):
    lines = [np.where(np.arange(d) == i, v, 0.5) for i in range(d) for v in (0, 0.2, 0.8, 1)]
    return np.vstack([np.full(d, 0.5), *lines, rng.random((extra, d))])


def correlated(d, n, rng, width=0.4):
    unit = hypercube(d, n, rng)
    unit[:, 1] = (1 - width) * unit[:, 0] + width * unit[:, 1]
    return unit


def central(d, n, rng, width=0.5):
    return 0.5 + width * (hypercube(d, n, rng) - 0.5)


def half(d, n, rng):
    return hypercube(d, n, rng) * np.r_[0.5, np.ones(d - 1)]


def triangle(d, n, rng):
    unit = random(d, n, rng)
    unit[:, :2].sort(axis=1)
    return unit


def wide_and_narrow(d, n, rng):
    return np.r_[hypercube(d, n // 3, rng), central(d, n - n // 3, rng, 0.2)]


def snapshots(d, n, rng):
    """One hypercube at five values of the last parameter."""
    return np.array([[*row, z] for row in hypercube(d - 1, n, rng) for z in np.linspace(0, 1, 5)])


# Each design with its (parameters, size) pairs, and how many simulators each pair meets
DESIGNS = {
    "few runs": (hypercube, [(1, 4), (2, 3), (2, 5), (2, 8), (3, 4), (3, 7), (5, 5), (5, 8)], 3),
    "hypercube": (hypercube, [(1, 8), (2, 16), (2, 24), (3, 16), (3, 32), (5, 24), (5, 40)], 3),
    "large hypercube": (hypercube, [(3, 80), (8, 40), (8, 80)], 2),
    "random": (random, [(1, 16), (2, 24), (3, 32), (5, 40), (8, 80)], 2),
    "many runs": (random, [(5, 250), (8, 600), (3, 600)], 1),
    "many parameters": (hypercube, [(20, 40), (20, 120), (50, 120)], 2),
    "grid": (grid, [(2, 3), (2, 4), (2, 5), (2, 7), (3, 3), (3, 4)], 3),
    "dense grid": (grid, [(2, 15), (2, 21)], 1),
    "orthogonal array": (array, [(3, 25), (5, 25)], 2),
    "copies at 1e-6": (partial(near_copies, apart=1e-6), [(2, 12), (3, 16)], 2),
    "copies at 1e-3": (partial(near_copies, apart=1e-3), [(2, 12), (3, 16)], 2),
    "copies at 0.03": (partial(near_copies, apart=0.03), [(2, 12), (5, 20)], 2),
    "one at a time, and random runs": (one_at_a_time, [(3, 2), (5, 3), (3, 8)], 2),
    "correlated": (correlated, [(2, 24), (3, 32)], 2),
    "nearly collinear": (partial(correlated, width=0.15), [(2, 24), (3, 32)], 2),
    "central": (central, [(2, 24), (5, 40)], 2),
    "narrow": (partial(central, width=0.2), [(2, 24), (5, 40)], 2),
    "half": (half, [(2, 24), (3, 32)], 2),
    "triangle": (triangle, [(2, 24), (3, 32)], 2),
    "wide and narrow": (wide_and_narrow, [(2, 24), (5, 40)], 2),
    "snapshots": (snapshots, [(3, 8), (5, 16)], 2),
}


def _analytic(formula, design, d, size, rng, noise=0.0, declared=False):
    """`noise` is a fraction of the outputs' spread, and the fit is told of it if `declared`."""
    simulate = _simulator(formula, d, rng)
    theta = design(d, size, rng)
    tests = random(d, TESTS, rng)
    y = simulate(theta)
    truth = simulate(tests)
    std = noise * truth.std(0).mean()
    y = y + std * rng.normal(size=y.shape)
    if not declared:  # scatter is then part of the error bar
        truth = truth + std * rng.normal(size=truth.shape)
    options = {"transform": "log" if formula is power_law and not noise else None}
    options["noise"] = std if declared else None
    return Problem(partial(jaxemu.fit, _cube(d), theta, y, **options), tests, truth)


def _two_fidelities(formula, d, cheap_runs, expensive_runs, rng):
    """A few runs of an expensive simulator, with an emulator of a cheap one as the baseline."""
    cheap = _simulator(formula, d, rng)
    theta = random(d, cheap_runs, rng)
    tests = random(d, TESTS, rng)

    def expensive(u):
        return cheap(u) * np.exp(0.1 * X * (1 + u[:, :1]))

    def fit(method):
        low = jaxemu.fit(_cube(d), theta, cheap(theta), "log", method=method)
        few = theta[:expensive_runs]
        return jaxemu.fit(_cube(d), few, expensive(few), "log", baseline=low, method=method)

    return Problem(fit, tests, expensive(tests))


def _suite(read, runs, rng):
    """Fit about 50 outputs of some of a suite's runs, and test on its other runs."""
    theta, y = read()
    y = y.reshape(len(y), -1)
    y = y[:, :: y.shape[1] // 50]
    space = jaxemu.Space({f"p{i}": (own.min(), own.max()) for i, own in enumerate(theta.T)})
    train, test = np.split(rng.permutation(len(theta)), [runs])
    return Problem(partial(jaxemu.fit, space, theta[train], y[train], "log"), theta[test], y[test])


def mira_titan():
    theta, _, _, power = tables.read()
    return tables.SPACE.to_unit(theta), power


def halofit():
    """The shipped model of Halofit stands in for CAMB, at cosmologies of its own."""
    theta = coyote.SPACE.sample(500, seed=12)
    spectra = jaxemu.load("coyote")(theta, np.geomspace(0.002, 1.3, 100), [0.0, 1.0])
    return theta, np.asarray(spectra, float)


def goku():
    data = np.load(Path(os.environ["JAXEMU_REFERENCE_DATA"]) / "goku/goku.npz")
    return data["theta_low"][data["is_wide_low"]], data["spectra_l2"][data["is_wide_low"]]


def kun():
    data = np.load(Path(os.environ["JAXEMU_REFERENCE_DATA"]) / "kun/kun.npz")
    return data["theta"], data["spectra"]


# Each suite's reader, and the numbers of training runs to try
SUITES = {mira_titan: (24, 40, 80), halofit: (16, 32, 80), goku: (40, 80, 250), kun: (24, 40, 80)}


def battery(seed):
    """Each problem's kind and name, and a function that makes it."""
    formulas = itertools.cycle(np.random.default_rng(seed).permutation(SIMULATORS))
    makers = []
    for kind, (design, sizes, count) in DESIGNS.items():
        for d, size in sizes:
            for formula in itertools.islice(formulas, count):
                maker = partial(_analytic, formula, design, d, size)
                makers.append((kind, f"{formula.__name__}, {d}, {size}", maker))
    for declared, noise, (d, size) in itertools.product((0, 1), (0.01, 0.2), ((2, 24), (5, 40))):
        formula = next(formulas)
        maker = partial(_analytic, formula, hypercube, d, size, noise=noise, declared=declared)
        kind = "known noise" if declared else "unknown noise"
        makers.append((kind, f"{formula.__name__}, {d}, {size}, {noise}", maker))
    for formula, expensive_runs in zip((waves, rational, decay), (4, 8, 16), strict=True):
        maker = partial(_two_fidelities, formula, 5, 40, expensive_runs)
        makers.append(("two fidelities", f"{formula.__name__}, {expensive_runs}", maker))
    for read, sizes in SUITES.items():
        makers += [("suite", f"{read.__name__}, {n}", partial(_suite, read, n)) for n in sizes]
    for index, (kind, name, maker) in enumerate(makers):
        yield kind, name, partial(maker, np.random.default_rng([seed, index]))
