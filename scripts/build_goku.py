"""Rebuild the shipped `goku` model: python scripts/build_goku.py RUNS_FOLDER --clone GOKUEMU

GOKUEMU is a clone of github.com/astro-YYH/GokuEmu. The CAMB runs take about 20 minutes of one core,
and are kept in the folder. Then run scripts/build_simulator_errors.py.

The spectrum is HMcode, emulated from CAMB, times the simulations' ratio to it (`goku_ratio`). That
ratio goes smoothly to 1 below the simulations' first k, so that the spectrum joins CAMB's.
"""

import dataclasses
from importlib.metadata import version

import goku_runs
import goku_tables
import numpy as np
import shipping
from goku_ratio import ratio_emulator
from goku_runs import DOMAIN
from shipped_runs import checked_run
from spectrum_parts import Family

from jaxemu.cosmo import PowerSpectrum
from jaxemu.cosmo.power.camb import LEAST_NORMAL_MASS
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.spectrum import BaryonFactor
from jaxemu.emulator.alignment import Axis
from jaxemu.numerics.spline import Spline

TRAINING_RUNS = 352
TEST_RUNS = 32
LOWEST_K = 1e-4  # in h/Mpc
JOIN_K = 0.004  # below this the spectrum is CAMB's
LINEAR_K = 0.05  # below this the runs are compared with linear theory
FOLDS = 4
SHAPE = {"components": 32, "kernels": 2}
BOOST = {"components": 32, "kernels": 1, "networks": False}
FEEDBACK_FIT = {"components": 16, "kernels": 1, "networks": False}
DESCRIPTION = (
    "The total matter spectrum of the Goku N-body simulations, gravity only, in ten parameters. "
    "The neutrinos' masses have the normal ordering, and N_eff changes only the massless species."
)
CREDITS = [
    "Simulations: Yang, Bird & Ho (2025), arXiv:2501.06296, from github.com/astro-YYH/GokuEmu, "
    "under the MIT licence: see GOKU-LICENSE beside this file",
    shipping.CAMB_CREDIT,
    shipping.HMCODE_CREDIT,
]


def family_of(results, tables):
    names = ("draws", "linear", "cold", "A_s", "sigma_8", "gravity", "feedback")
    runs = {name: results[name] for name in names}
    k_range = LOWEST_K, float(tables.k[-1])
    grid = goku_runs.K, goku_runs.Z
    return Family(goku_runs.SPACE, runs, *grid, k_range, "h/Mpc", ("N_eff",), ("n_s", "alpha_s"))


def hmcode(family):
    """The model before it has seen any simulation."""
    shape = family.shape(**SHAPE)
    amplitude = family.amplitude
    feedback = family.feedback_term(**FEEDBACK_FIT)
    return PowerSpectrum(
        PowerParameters(DOMAIN, amplitude=amplitude),
        (family.term("nonlinear", [shape, family.boost(**BOOST)], family.wiggle_axis),),
        family.term("linear", [shape, family.tilt()], family.wiggle_axis),
        cold_part=family.cold_term(),
        feedback_part=BaryonFactor(PowerParameters(family.space, amplitude=amplitude), (feedback,)),
    )


def joining(k):
    """Nodes in ln k that reach down to LOWEST_K, and the matrix from the runs' k to them.

    Below the runs' first k, the value there falls to zero in a smooth step.
    """
    first = np.log(k[0])
    below = np.linspace(np.log(LOWEST_K), np.log(JOIN_K), 6)[:-1]
    between = first - (first - np.log(JOIN_K)) * np.array(
        [1, 0.85, 0.7, 0.55, 0.4, 0.25, 0.13, 0.06]
    )
    x = (between - np.log(JOIN_K)) / (first - np.log(JOIN_K))
    step = np.r_[np.zeros(len(below)), x**3 * (10 - 15 * x + 6 * x**2)]
    return np.r_[below, between, np.log(k)], np.hstack([np.eye(len(k), 1) * step, np.eye(len(k))])


def without_step(baseline, tables):
    """The tables without the excess of the runs that have one massive neutrino, and that excess.

    On linear scales those runs stand above CAMB by a factor that the others lack. It is the same at
    every k, and sets in at once below 0.06 eV, so it is no physics. It is measured at each
    redshift, and taken out as a change of the linear amplitude would be.
    """
    theta = tables.theta
    is_light = theta[:, DOMAIN.names.index("m_nu")] < LEAST_NORMAL_MASS
    # Change A_s towards the middle of its range, so that it stays inside.
    column = np.array(DOMAIN.names) == "A_s"
    change = np.where(theta[:, column] > 2e-9, -0.02, 0.02)
    ln_hmcode, moved = (
        np.log(np.asarray(baseline(points, tables.k, goku_tables.Z, "h/Mpc"), float))
        for points in (theta, theta * np.exp(change * column))
    )
    offsets = (tables.cheap - ln_hmcode)[..., tables.k < LINEAR_K].mean(-1)
    # The offset also changes slowly with the parameters, which a plane allows for.
    terms = np.c_[is_light, np.ones(len(theta)), DOMAIN.to_unit(theta)]
    excess = np.linalg.lstsq(terms, offsets)[0][0]
    step = is_light[:, None, None] * excess[:, None] * (moved - ln_hmcode) / change[..., None]
    corrected = tables._replace(
        cheap=tables.cheap - step, high=tables.high - step[tables.high_rows]
    )
    return corrected, excess


def with_simulations(baseline, family, tables, left_out=()):
    """The model that has seen every run, at any fidelity, but the high-fidelity `left_out` ones."""
    high = np.delete(np.arange(len(tables.high)), left_out)
    cheap = np.delete(np.arange(len(tables.cheap)), tables.high_rows[list(left_out)])
    rows = np.searchsorted(cheap, tables.high_rows[high])
    runs = tables.k, tables.theta[cheap], tables.cheap[cheap], rows, tables.high[high]
    nodes, matrix = joining(tables.k)
    joined = [ratio_emulator(baseline, family, *runs).mapped(lambda ratios: ratios @ matrix)]
    term = family.term(
        "simulations", joined, Axis(Spline(nodes)), Axis(Spline(np.log1p(goku_tables.Z)))
    )
    return dataclasses.replace(baseline, terms=(*baseline.terms, term))


def held_out(baseline, family, tables, fold):
    """The fold's runs, and their mean and error from a model that saw them at no fidelity."""
    runs = np.arange(fold, len(tables.high), FOLDS)
    pk = with_simulations(baseline, family, tables, runs)
    prediction = pk.predict(tables.theta[tables.high_rows[runs]], tables.k, goku_tables.Z, "h/Mpc")
    return runs, np.asarray(prediction.mean), np.asarray(prediction.std)


def fold_scores(folds, tables):
    runs, mean, std = map(np.concatenate, zip(*folds, strict=True))
    truth = np.exp(tables.high[runs])
    subsets = {"held_out": runs >= 0, "held_out_wide": runs < goku_tables.WIDE_RUNS}
    return {
        name: shipping.summary(mean[own], std[own], truth[own]) for name, own in subsets.items()
    }


def camb_scores(baseline, tests):
    """The errors of the parts that come from CAMB."""
    grid = goku_runs.TEST_K, goku_runs.TEST_Z, "h/Mpc"
    theta = tests.theta[:, :-1]
    factor = baseline.baryon_factor.predict(tests.theta, *grid)
    return {
        "linear": shipping.tested(baseline.predict(theta, *grid, True), tests["linear"]),
        "cold_linear": shipping.tested(
            baseline.cold.predict(theta, *grid, True), tests["cold_linear"]
        ),
        "hmcode_baseline": shipping.tested(baseline.predict(theta, *grid), tests["gravity"]),
        "baryon_factor": shipping.tested(factor, tests["power"] / tests["gravity"]),
        "sigma_8_worst": abs(baseline.sigma_8(theta) / tests["sigma_8"] - 1).max(),
        "test_runs": len(theta),
    }


def recorded(pk, scores):
    source = f"GokuEmu's tables; linear spectra and HMcode from CAMB {version('camb')}"
    record = {"description": DESCRIPTION, "source": source, "credits": CREDITS}
    return shipping.with_record(pk, neutrinos="normal", scores=scores, **record)


def main():
    options = shipping.options(__doc__, clone="a clone of GokuEmu")
    tables = goku_tables.read(options.clone)
    runs, tests = (
        checked_run(function, goku_runs.SPACE, theta, options.folder / name, options.workers)
        for name, function, theta in (
            ("goku", goku_runs.simulate, goku_runs.design(TRAINING_RUNS)),
            ("goku-tests", goku_runs.simulate_test, goku_runs.SPACE.sample(TEST_RUNS, seed=1)),
        )
    )
    family = family_of(runs, tables)
    baseline = hmcode(family)
    corrected, excess = without_step(baseline, tables)
    folds = [held_out(baseline, family, corrected, fold) for fold in range(FOLDS)]
    scores = fold_scores(folds, corrected) | camb_scores(baseline, tests)
    as_published = {"as_published": fold_scores(folds, tables), "light_neutrino_excess": excess}
    pk = recorded(with_simulations(baseline, family, corrected), scores | as_published)
    shipping.write(pk, options.out / "goku.npz")


if __name__ == "__main__":
    main()
