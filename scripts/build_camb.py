"""Rebuild the shipped `camb` model: python scripts/build_camb.py RUNS_FOLDER [--workers N]

The CAMB runs take about an hour of one core. They are kept in the folder, so a second call only
fits. Then run scripts/build_simulator_errors.py.
"""

from importlib.metadata import version

import camb_runs
import shipping
from shipped_runs import checked_run
from spectrum_parts import Family

import jaxemu
from jaxemu.cosmo import PowerSpectrum
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.quantities import FEEDBACK

TRAINING_RUNS = 640
TEST_RUNS = 40
CORE_TESTS = 32
K_RANGE = (1e-4, 30.0)
SHAPE = {"components": 40, "kernels": 2}
BOOST = {"components": 40, "kernels": 1, "networks": False}
FEEDBACK_FIT = {"components": 24, "kernels": 1, "networks": False}
DESCRIPTION = (
    "Linear P(k, z) from CAMB, and nonlinear from HMcode-2020 with baryonic feedback, for w0-wa "
    "dark energy and three equal neutrino masses. Its errors are against that halo model, which "
    "itself differs from simulations by a few percent."
)
CREDITS = [shipping.CAMB_CREDIT, shipping.HMCODE_CREDIT]


def family_of(results):
    names = ("draws", "linear", "cold", "A_s", "gravity", "feedback")
    runs = {name: results[name] for name in names}
    return Family(camb_runs.SPACE, runs, camb_runs.K, camb_runs.Z, K_RANGE)


def assemble(family):
    shape = family.shape(**SHAPE)
    gravity = family.term("nonlinear", [shape, family.boost(**BOOST)], family.wiggle_axis)
    return PowerSpectrum(
        PowerParameters(family.space, amplitude=family.amplitude),
        (gravity, family.feedback_term(**FEEDBACK_FIT)),
        family.term("linear", [shape, family.tilt()], family.wiggle_axis),
        factor_names=(FEEDBACK,),
        cold_part=family.cold_term(),
    )


def scores(pk, tests):
    """Relative errors in float32: for 1e-3 <= k <= 10 and z <= 3, and in the rest of the range."""
    k, z, theta = camb_runs.TEST_K, camb_runs.TEST_Z, tests.theta
    core = (z[:, None] <= 3) & (k >= 1e-3) & (k <= 10)
    predictions = {
        "linear": (pk.predict(theta, k, z, linear=True), tests["linear"]),
        "gravity_only": (pk.gravity_only().predict(theta[:, :-1], k, z), tests["gravity"]),
        "nonlinear": (pk.predict(theta, k, z), tests["power"]),
        "cold_linear": (pk.cold.predict(theta, k, z, linear=True), tests["cold_linear"]),
        "cold": (pk.cold.predict(theta, k, z), tests["cold"]),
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
    tests, core = (
        simulate(camb_runs.simulate_test, space.sample(count, seed=1), name, options)
        for name, space, count in (
            ("test", camb_runs.SPACE, TEST_RUNS),
            ("core", camb_runs.CORE, CORE_TESTS),
        )
    )
    return recorded(assemble(family_of(runs)), tests, core)


def recorded(pk, tests, core):
    return shipping.with_record(
        pk,
        description=DESCRIPTION,
        source=f"CAMB {version('camb')}",
        runs=TRAINING_RUNS,
        credits=CREDITS,
        scores=scores(pk, tests),
        core_scores=scores(pk, core),
    )


def main():
    options = shipping.options(__doc__, keep="only score the shipped model at its edges")
    pk = jaxemu.load("camb") if options.keep else build(options)
    theta = shipping.defaults_and_corners(camb_runs.SPACE)
    edges = simulate(camb_runs.simulate_test, theta, "edges", options)
    shipping.save(pk, options.out / "camb.npz", scores(pk, edges))


if __name__ == "__main__":
    main()
