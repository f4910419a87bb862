import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxemu.fitting.evidence import hyperparameters
from jaxemu.gp.hold_outs import NEVER, folds_of, held_out, hold_outs
from jaxemu.gp.kernels import PROFILES

GRID = np.array(list(itertools.product(np.linspace(0, 1, 4), np.linspace(0, 1, 5))))


def test_a_grid_holds_out_each_inner_level_whole():
    alone, first, second = hold_outs(GRID)
    assert len(set(alone)) == 20
    np.testing.assert_array_equal(first, np.repeat([NEVER, 1, 2, NEVER], 5))
    np.testing.assert_array_equal(second, np.tile([NEVER, 1, 2, 3, NEVER], 4))


@given(st.integers(1, 6), st.integers(0, 100))
def test_every_run_is_in_a_fold_and_a_copy_is_in_its_originals(d, seed):
    unit = np.random.default_rng(seed).random((15, d))
    folds = folds_of(hold_outs(np.r_[unit, unit + 1e-6]), 4, seed)
    assert (folds[0] != NEVER).all()
    np.testing.assert_array_equal(folds[:, :15], folds[:, 15:])


def test_the_closed_form_is_a_solve_without_the_held_out_runs(x64):
    weights, noise = np.random.default_rng(0).normal(size=(20, 2)), np.full(20, 0.01)
    hyper = hyperparameters(np.log([2.0, 3.0, 1.0, 0.5, 0.2, 1e-3]), 1.0)
    covariance = np.asarray(hyper.of_runs(PROFILES["matern52"], GRID, noise))
    ways = hold_outs(GRID)
    found = held_out("matern52", hyper, GRID, weights, noise, ways)
    for way, labels in enumerate(ways):
        for label in set(labels) - {NEVER}:
            out = labels == label
            gain = np.linalg.solve(covariance[~out][:, ~out], covariance[~out][:, out]).T
            variance = np.diag(covariance[out][:, out] - gain @ covariance[~out][:, out])
            np.testing.assert_allclose(found.mean[way, out], gain @ weights[~out], atol=1e-9)
            np.testing.assert_allclose(found.variance[way, out, 0], variance, rtol=1e-9)
