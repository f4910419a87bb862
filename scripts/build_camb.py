"""Rebuild the shipped `camb` model: python scripts/build_camb.py RUNS_FOLDER [--workers N]

The CAMB runs take about 30 CPU-minutes. They are kept in the folder, so a second call only fits.
"""

from importlib.metadata import version

import camb_parts
import camb_runs
import shipping
from shipped_runs import checked_run

import jaxemu
from jaxemu.cosmo import PowerSpectrum
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.quantities import FEEDBACK

TRAINING_RUNS, TEST_RUNS = 336, 32
DESCRIPTION = (
    "Linear P(k, z) from CAMB, and nonlinear from HMcode-2020 with baryonic feedback, for w0-wa "
    "dark energy and three equal neutrino masses. Its errors are against that halo model, which "
    "itself differs from simulations by a few percent."
)
CREDITS = [
    shipping.CAMB_CREDIT,
    "HMcode-2020: Mead, Brieden, Troester & Heymans (2021), MNRAS 502, 1401",
]


def assemble(results):
    names = ("draws", "linear", "A_s", "gravity", "feedback")
    runs = {name: results[name][:TRAINING_RUNS] for name in names}
    parameters = PowerParameters(camb_runs.SPACE, amplitude=camb_parts.amplitude(runs))
    linear, gravity = camb_parts.matter_terms(runs)
    terms = (gravity, camb_parts.feedback_term(runs))
    return PowerSpectrum(parameters, terms, linear, factor_names=(FEEDBACK,))


def scores(pk, tests):
    """Relative errors in float32: for 1e-3 <= k <= 10 and z <= 3, and in the rest of the range."""
    k, z, theta = camb_runs.TEST_K, camb_runs.TEST_Z, tests.theta
    core = (z[:, None] <= 3) & (k >= 1e-3) & (k <= 10)
    predictions = {
        "linear": (pk.predict(theta, k, z, linear=True), tests["linear"]),
        "gravity_only": (pk.gravity_only().predict(theta[:, :-1], k, z), tests["gravity"]),
        "nonlinear": (pk.predict(theta, k, z), tests["power"]),
    }
    result = {
        "test_runs": len(theta),
        "A_s_worst": shipping.worst_amplitude(pk, theta, tests["A_s"]),
    }
    for name, (p, truth) in predictions.items():
        for suffix, where in (("", core), ("_elsewhere", ~core)):
            columns = (array[:, where] for array in (p.mean, p.std, truth))
            result[name + suffix] = shipping.summary(*columns)
    return result


def simulate(function, theta, name, options):
    return checked_run(function, camb_runs.SPACE, theta, options.folder / name, options.workers)


def build(options):
    runs = simulate(camb_runs.simulate, camb_runs.design(TRAINING_RUNS), "training", options)
    tests = simulate(camb_runs.simulate_test, camb_runs.test_design(TEST_RUNS), "test", options)
    pk = assemble(runs)
    return shipping.with_record(
        pk,
        description=DESCRIPTION,
        source=f"CAMB {version('camb')}",
        runs=TRAINING_RUNS,
        credits=CREDITS,
        scores=scores(pk, tests),
    )


def main():
    options = shipping.options(__doc__, keep="only score the shipped model at its edges")
    pk = jaxemu.load("camb") if options.keep else build(options)
    theta = shipping.defaults_and_corners(camb_runs.SPACE)
    edges = simulate(camb_runs.simulate_test, theta, "edges", options)
    shipping.save(pk, options.out / "camb.npz", scores(pk, edges))


if __name__ == "__main__":
    main()
