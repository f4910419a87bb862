"""False alarms and misses of the search for shared seeds, by which its thresholds were set.

They are in realizations/likeness.py and seeds.py. Run this after changing any of them.
"""

from itertools import product

import numpy as np

import jaxemu
from jaxemu.covariance.realizations.mocks import read_suite

SPACE = jaxemu.Space({"amplitude": (0.5, 2.0), "length": (0.2, 0.8)})
SIZES = [(3, 8), (16, 2), (16, 3), (16, 6), (16, 20), (30, 15), (6, 100)]  # points, mocks at each
BINS = [1, 2, 3, 5, 10, 40, 150]

INDEPENDENT = {
    "Gaussian": lambda rng, shape: rng.normal(size=shape),
    "dominant mode": lambda rng, shape: rng.normal(
        100 * rng.normal(size=(*shape[:2], 1)), 1, shape
    ),
    "outliers": lambda rng, shape: (
        rng.normal(size=shape) / rng.gamma(1.25, 2, (*shape[:2], 1)) ** 0.5
    ),
    "heavy modes": lambda rng, shape: rng.standard_t(2.2, shape) @ rng.normal(size=shape[2:] * 2),
    "lognormal": lambda rng, shape: rng.lognormal(0, 1.5, shape) - np.exp(1.125),
    "counts": lambda rng, shape: (rng.poisson(1, shape) - 1) * rng.uniform(1, 2, (shape[0], 1, 1)),
}


def freedom(theta, mocks, mean):
    """The degrees of freedom that the fit would count; 0 if it refuses."""
    try:
        return read_suite(SPACE, theta, mocks, mean).mocks.counts.sum()
    except ValueError as error:
        return 0 if "seed" in str(error) else np.nan


def false_alarms(rng):
    for name, draw in INDEPENDENT.items():
        shares = []
        for (points, count), bins, mean, seed in product(SIZES, BINS, [None, 0], range(3)):
            counted = freedom(SPACE.sample(points, seed), draw(rng, (points, count, bins)), mean)
            shares.append(counted / points / (count - (mean is None)))
        alarms = (np.array(shares) < 1).sum()
        print(f"{name}: {alarms} alarms in {len(shares)}; {np.nanmin(shares):.0%} kept at worst")


def misses(rng, points=16, count=20):
    theta = SPACE.sample(points)
    amplitude, length = theta.T[..., None, None]
    for bins, rho in product([2, 10, 100], [1, 0.9, 0.7, 0.5, 0.3]):
        x = np.linspace(0, 1, bins)
        roots = np.linalg.cholesky(amplitude**2 * np.exp(-abs(x - x[:, None]) / length))
        shared = rho**0.5 * rng.normal(size=(count, bins))
        mocks = rng.normal(shared, (1 - rho) ** 0.5, (points, count, bins)) @ roots.mT
        shuffled = [rng.permutation(group) for group in mocks]
        print(
            f"{bins} bins, rho = {rho}: {points * count / (1 + (points - 1) * rho**2):.0f} true, "
            f"{freedom(theta, mocks, 0):.0f} in order, {freedom(theta, shuffled, 0):.0f} shuffled"
        )


if __name__ == "__main__":
    false_alarms(np.random.default_rng(0))
    misses(np.random.default_rng(0))
