"""Fits of runs with gaps or uneven noise, beside fits of the good values alone.

The studies of spectra and of Mira-Titan's mass function read the folder in JAXEMU_REFERENCE_DATA.
"""

import os
from pathlib import Path

import numpy as np

import jaxemu
from benchmarks import _suites
from benchmarks.harness import Table
from jaxemu.cosmo import coyote


def row(name, emulator, reference, tests, truth, outputs, target):
    """`reference` predicts just the `outputs`. Errors are of ln y, or else over the spread."""
    prediction = emulator.predict(tests)
    truth = truth[:, outputs]
    unit = 1.0 if emulator.is_logarithmic else truth.std(0)
    scaled = np.log if emulator.is_logarithmic else np.asarray
    mean = np.asarray(prediction.mean)[:, outputs]
    errors = mean - truth
    each = ((scaled(own) - scaled(truth)) / unit for own in (mean, reference(tests)))
    ours, alone = (np.sqrt(np.mean(own**2)) for own in each)
    within = (abs(errors) < 2 * np.asarray(prediction.std)[:, outputs]).mean()
    return name, f"{ours:.3%}", f"{alone:.3%}", f"{ours / alone:.2f}", target, f"{within:.0%}"


def at_random(name, suite, transform=None):
    space, theta, y, tests, truth = suite
    gappy = np.where(np.random.default_rng(0).random(y.shape) < 0.1, np.nan, y)
    fits = [jaxemu.fit(space, theta, own, transform) for own in (gappy, y)]
    return row(f"10% missing: {name}", *fits, tests, truth, slice(None), "1.5")


def filled_bins(name, suite, noise=None):
    space, theta, y, tests, truth = suite
    filled = ~np.isnan(y).any(0)
    whole = jaxemu.fit(space, theta, y, "log", noise=noise)
    alone = jaxemu.fit(
        space, theta, y[:, filled], "log", noise=noise if noise is None else noise[:, filled]
    )
    return row(f"Filled bins: {name}", whole, alone, tests, truth, filled, "1.15")


def halo_counts(runs=60):
    """Poisson counts in bins of mass, with NaN for an empty bin. The truth is their mean."""
    space = jaxemu.Space({"Omega_m": (0.2, 0.4), "sigma_8": (0.6, 1.0), "n_s": (0.9, 1.05)})
    mass = np.logspace(13, 15.8, 24)

    def mean(theta):
        matter, sigma_8, n_s = theta.T[..., None]
        height = 1.686 / sigma_8 * (mass / (6e14 * matter)) ** (0.14 + 0.1 * n_s)
        return 2e19 * matter / mass * height * np.exp(-0.4 * height**2)

    theta = jaxemu.design.generate(space, runs, criterion=None, progress=False)
    counts = np.random.default_rng(0).poisson(mean(theta))
    tests = space.sample(_suites.TESTS, seed=1)
    return _suites.Suite(space, theta, np.where(counts > 0, counts, np.nan), tests, mean(tests))


def beside_noisy(declared):
    space, theta, y, tests, truth = _suites.distances(60)
    noise = 0.1 * y.std(0) * (np.arange(y.shape[1]) >= 20)
    noisy = y + noise * np.random.default_rng(0).normal(size=y.shape)
    whole = jaxemu.fit(space, theta, noisy, noise=noise if declared else None)
    name = f"Clean beside {'declared' if declared else 'undeclared'} noise"
    return row(name, whole, jaxemu.fit(space, theta, y[:, :20]), tests, truth, slice(20), "1.5")


def _flat(array):
    return array.reshape(len(array), -1)


def _public(folder):
    data = np.load(folder / "coyote_halofit/coyote_halofit.npz")
    runs = data["theta"], _flat(data["pk"]), data["theta_test"], _flat(data["pk_test"])
    yield at_random("Coyote, Halofit", _suites.Suite(coyote.SPACE, *runs), "log")

    data = np.load(folder / "mfbox/mfbox.npz")
    y, truth = (_flat(data[name][..., data["k"] <= 6.3]) for name in ("y", "y_test"))
    suite = _suites.Suite(_space(data), data["theta"], y, data["theta_test"], truth)
    yield at_random("MF-Box", suite, "log")

    data = np.load(folder / "mira_titan_hmf/mira_titan_hmf.npz")
    theta, y = data["theta"], _flat(data["spectra"])
    tests, rest = np.split(np.random.default_rng(0).permutation(len(y)), [21])
    suite = _suites.Suite(_space(data), theta[rest], y[rest], theta[tests], y[tests])
    yield filled_bins("Mira-Titan's mass function", suite)


def _space(data):
    return jaxemu.Space(dict(zip(map(str, data["names"]), data["bounds"], strict=True)))


def run():
    yield Table("", "Error", "Complete, or alone", "Ratio", "Target", "Within two bars")
    for problem in (_suites.distances(), _suites.damped_waves(70)):
        yield at_random(f"{len(problem.y)} runs of curves", problem)
    counts = halo_counts()
    yield filled_bins("Poisson counts", counts)
    yield filled_bins("Poisson counts, with their noise", counts, np.sqrt(counts.y))
    yield beside_noisy(declared=False)
    yield beside_noisy(declared=True)
    if folder := os.environ.get("JAXEMU_REFERENCE_DATA"):
        yield from _public(Path(folder))
