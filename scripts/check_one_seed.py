"""Show the margins of the thresholds that refuse single mocks of one seed, or of a few.

They are in covariance/realizations/one_seed.py. Run this after changing them, or the engine. Real
suites are included if JAXEMU_REFERENCE_DATA names their folder. It takes a few minutes.
"""

import os
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from benchmarks.covariance import UNIT_BOX, closed_form
from jaxemu import Space
from jaxemu.covariance.realizations import one_seed, singles


def synthetic():
    rng = np.random.default_rng(0)
    theta = UNIT_BOX.sample(200)
    mean, matrices = closed_form(theta)
    noises = {
        "own seeds": rng.normal(size=(200, 20)),
        "own seeds, heavy tails": rng.normal(size=(200, 20)) / rng.chisquare(3, (200, 1)) ** 0.5,
        "own seeds, skewed": rng.lognormal(size=(200, 20)),
    }
    for seeds in (1, 3, 25):
        noises[f"a pool of {seeds}"] = rng.normal(size=(seeds, 20))[rng.permutation(200) % seeds]
    for name, noise in noises.items():
        yield name, theta, mean + np.matvec(np.linalg.cholesky(matrices), noise)


def real(folder):
    quijote = np.load(folder / "quijote" / "quijote.npz")
    for points in (100, 300):
        yield "Quijote, own seeds", quijote["theta"][:points], quijote["y"][:points]
    kun = np.load(folder / "kun" / "kun.npz")
    for points, step in ((129, 3), (129, 8), (60, 4)):
        yield "Kun, one seed", kun["theta"][:points], kun["spectra"][:points, -1, ::step]
    goku = np.load(folder / "goku" / "goku.npz")
    wide = goku["is_wide_low"]
    yield "Goku, one seed", goku["theta_low"][wide], goku["spectra_l2"][wide, 0]
    yield "Goku, one seed", goku["theta_low"][wide][:100], goku["spectra_l1"][wide][:100, 0, ::3]
    mfbox = np.load(folder / "mfbox" / "mfbox.npz")
    yield "MF-Box, one seed", mfbox["theta_lowres300"], mfbox["y_lowres300"][:, -1]


def report(name, theta, y):
    theta = theta.astype(float)
    space = Space({f"p{i}": (own.min(), own.max()) for i, own in enumerate(theta.T)})
    figures = {}

    def noting(name):
        measure = getattr(one_seed, name)

        def noted(values):
            figures[name] = measure(values)
            return figures[name]

        return mock.patch.object(one_seed, name, noted)

    with noting("error_share"), noting("crowding"):
        try:
            singles.read_without_mean(space, theta, list(y[:, None].astype(float)), 0, False)
            outcome = "fitted"
        except ValueError as error:
            outcome = f"refused ({str(error)[:40]}...)"
    shown = ", ".join(f"{key} {value:.2f}" for key, value in figures.items())
    print(f"{name}, {y.shape}: {outcome}; {shown}", flush=True)


def main():
    print(
        f"Refused if error_share > {one_seed.MOSTLY_ERROR} or crowding < {one_seed.CROWDED}. "
        f"Doubtful if error_share > {one_seed.DOUBTFUL}."
    )
    suites = list(synthetic())
    if folder := os.environ.get("JAXEMU_REFERENCE_DATA"):
        suites += real(Path(folder))
    with jax.enable_x64(), warnings.catch_warnings(action="ignore"):
        for suite in suites:
            report(*suite)


if __name__ == "__main__":
    main()
