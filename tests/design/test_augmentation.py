import jax
import numpy as np
import pytest

import jaxemu
from jaxemu import analysis, design
from jaxemu.cosmo import coyote
from jaxemu.cosmo.approximate import approximate_power
from jaxemu.gp.hold_outs import spread_runs

SPACE, SEEDS = coyote.SPACE, range(3)
TEST = SPACE.sample(188, seed=99)


@jax.jit
def _halofit(theta):
    params = dict(zip(SPACE.names, theta, strict=True), h=0.7)
    return approximate_power(params, np.geomspace(0.01, 3, 24), np.array([0.0, 1.0]))


def halofit(theta):
    return np.array([_halofit(row) for row in theta], dtype=float)


def fit(theta):
    return jaxemu.fit(SPACE, theta, halofit(theta), "log", method="map", networks=False)


@pytest.fixture(scope="module")
def mean_error():
    truth = halofit(TEST)
    return lambda models: np.mean([analysis.on_test_set(m, TEST, truth).rms for m in models])


@pytest.fixture(scope="module")
def emulators():
    return [fit(design.generate(SPACE, 37, seed)) for seed in SEEDS]


@pytest.mark.thorough
def test_the_default_design_beats_a_random_hypercube(emulators, mean_error):
    random = (design.generate(SPACE, 37, seed, criterion=None) for seed in SEEDS)
    assert mean_error(emulators) < mean_error(map(fit, random))


@pytest.mark.thorough
def test_ten_proposed_runs_beat_ten_random_ones(emulators, mean_error):
    proposed = (np.vstack([e.theta, design.augment(e, 10)]) for e in emulators)
    random = (np.vstack([e.theta, SPACE.sample(10, seed)]) for seed, e in enumerate(emulators))
    assert mean_error(map(fit, proposed)) < mean_error(map(fit, random))


def test_proposals_are_new_ordered_and_reproducible(emulators):
    few, many = design.augment(emulators[0], 3), design.augment(emulators[0], 12)
    np.testing.assert_array_equal(few, many[:3])
    assert design.smallest_distance(SPACE.to_unit(np.vstack([emulators[0].theta, many]))) > 0.05
    with pytest.raises(ValueError, match="number of runs"):
        design.augment(emulators[0], 0)


def test_the_runs_that_stand_for_a_large_design_leave_no_new_hole():
    rng = np.random.default_rng(0)
    points = np.r_[0.1 * rng.random((3000, 2)), rng.random((100, 2))]
    kept = points[spread_runs(points, 200, candidates=len(points))]
    assert np.linalg.norm(points[:, None] - kept, axis=-1).min(1).max() < 0.015
