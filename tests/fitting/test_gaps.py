"""Runs with missing values and uneven noise, against the functions that made them."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import jaxemu
from jaxemu import analysis
from jaxemu.fitting import gaps, pilot

SPACE = jaxemu.Space(dict.fromkeys("abc", (0, 1)))
THETA = np.random.default_rng(0).random((40, 3))
NEW = np.random.default_rng(1).random((200, 3))
X = np.linspace(0, 1, 30)
AT_RANDOM = np.random.default_rng(2).random((40, 30)) < 0.1


def curve(theta):
    a, b, c = theta.T[..., None]
    return 5 + np.sin(2 * a + 3 * X * (1 + b / 3)) + b * X**2 + c * np.cos(5 * X)


def fit(y, **options):
    return jaxemu.fit(SPACE, THETA, y, method="map", networks=False, **options)


def rms(emulator, outputs=slice(None)):
    return np.sqrt(np.mean((emulator(NEW) - curve(NEW))[:, outputs] ** 2))


@pytest.fixture(scope="module")
def complete():
    return fit(curve(THETA))


@pytest.fixture(scope="module")
def cut():
    """The upper outputs are missing where a is large, the last one always, and run 3 is empty."""
    y = np.where((THETA[:, :1] > 0.6) & (X > 0.5), np.nan, curve(THETA))
    y[:, -1] = y[3] = np.nan
    return fit(y, transform="log", x=X)


def test_gaps_at_random_cost_little(complete):
    gappy = fit(np.ma.array(curve(THETA), mask=AT_RANDOM))
    assert gappy.info["missing"] == AT_RANDOM.sum()
    assert len(gappy.layers) == 1
    assert rms(gappy) < 1.5 * rms(complete)


@pytest.mark.thorough
def test_a_placeholder_with_a_large_noise_counts_for_nothing(complete):
    wrong = AT_RANDOM | (np.arange(40) == 7)[:, None]
    emulator = fit(np.where(wrong, 0, curve(THETA)), noise=np.where(wrong, 1e3, 1e-6))
    assert rms(emulator) < 1.5 * rms(complete)


def test_error_bars_widen_where_data_were_absent(cut):
    found = cut.predict(NEW)
    absent = NEW[:, 0] > 0.7
    upper = slice(15, -1)
    assert found.std[absent, upper].mean() > 3 * found.std[NEW[:, 0] < 0.6, upper].mean()
    assert (abs(found.mean - curve(NEW)) < 2 * found.std)[absent, upper].mean() > 0.88


def test_whole_outputs_are_fitted_as_they_would_be_alone(cut):
    kept = np.arange(40) != 3
    alone = jaxemu.fit(
        SPACE, THETA[kept], curve(THETA)[kept, :15], "log", method="map", networks=False
    )
    np.testing.assert_allclose(cut(NEW)[:, :15], alone(NEW), rtol=1e-6)


def test_an_output_that_no_run_holds_is_nan_and_spoils_no_gradient(cut):
    assert (cut.info["empty_outputs"], cut.info["empty_runs"]) == ([29], [3])
    for model in (cut, jaxemu.combine(SPACE, [cut])):
        np.testing.assert_array_equal(np.isnan(model(NEW[0])), X == 1)
        assert np.isfinite(jax.grad(lambda row, own=model: own(row)[:-1].sum())(NEW[0])).all()


def test_gaps_survive_a_file_and_are_not_scored(cut, tmp_path):
    cut.save(tmp_path / "model.npz")
    loaded = jaxemu.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(loaded.y, cut.y)
    np.testing.assert_array_equal(loaded.predict(NEW).std, cut.predict(NEW).std)
    found = analysis.leave_one_out(loaded)
    assert found.missing == np.isnan(cut.y).sum()
    assert 3 not in found.rows
    with pytest.raises(ValueError, match="missing values, so other outputs need a new fit"):
        loaded.condition(np.ones(cut.y.shape))


@pytest.mark.parametrize("declared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_noisy_outputs_do_not_spoil_clean_ones(declared):
    noise = 0.1 * (X > 0.5)
    y = curve(THETA) + noise * np.random.default_rng(3).normal(size=(40, 30))
    emulator = fit(y, noise=noise if declared else None)
    alone = fit(y[:, :15])
    assert rms(emulator, slice(15)) < 1.5 * np.sqrt(np.mean((alone(NEW) - curve(NEW)[:, :15]) ** 2))
    assert rms(emulator, slice(15, None)) < 0.06
    # Every tier follows new outputs, and keeps smoothing their noise.
    again = emulator.condition(y + THETA[:, :1])
    assert np.std(again(NEW) - emulator(NEW) - NEW[:, :1]) < 0.02


def test_known_noise_leaves_components_free_to_share_a_kernel():
    y = curve(THETA) + 1e-3 * np.random.default_rng(4).normal(size=(40, 30))
    emulator = fit(y, noise=1e-3, kernels=1)
    assert len(np.unique(emulator.gp.hyper.beta, axis=0)) == 1 < len(emulator.gp.sizes)
    assert rms(emulator) < 5e-3


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (np.arange(40)[:, None] < 2, "no output has more than 2 of the 40 runs"),
        (THETA[:, :1] < np.sort(THETA[:, 0])[5], "Only 5 of 40 runs have values"),
    ],
)
def test_too_few_values_are_refused(keep, message):
    with pytest.raises(ValueError, match=message):
        fit(np.where(keep, curve(THETA), np.nan))


@given(st.integers(0, 10**6), st.floats(0, 0.9))
def test_every_output_with_a_value_is_in_one_tier_and_the_fullest_come_first(seed, share):
    rng = np.random.default_rng(seed)
    present = rng.random((30, 12)) > share * rng.random(12) ** rng.choice([0, 1])
    tiers = gaps.by_fullness(present)
    np.testing.assert_array_equal(np.sum(tiers, axis=0), present.any(0))
    fullest = [present[:, tier].sum(0).max() for tier in tiers]
    assert fullest == sorted(fullest, reverse=True)


@given(st.integers(0, 10**6))
def test_the_pilot_conditions_as_the_textbook_does(seed):
    rng = np.random.default_rng(seed)
    covariance = np.exp(-cdist(THETA[:12], THETA[:12])) + 0.1 * np.eye(12)
    missing = rng.random((12, 3)) < 0.3
    missing[:3] = False
    y = np.where(missing, 0, rng.normal(size=(12, 3)))
    filled, *_ = pilot._conditional(np.linalg.inv(covariance), y, missing)
    for column, gap in enumerate(missing.T):
        alpha = np.linalg.solve(covariance[~gap][:, ~gap], y[~gap, column])
        np.testing.assert_allclose(filled[gap, column], covariance[gap][:, ~gap] @ alpha, atol=1e-9)


def test_a_likelihood_must_cut_the_empty_outputs(cut):
    data = curve(NEW[:1])[0], 1e-4 * np.eye(30)
    with pytest.raises(ValueError, match="no prediction for 1 of the bins, the first being 29"):
        jaxemu.inference.Likelihood(cut, *data)
    likelihood = jaxemu.inference.Likelihood(cut, *data, keep=slice(29))
    assert np.isfinite(jax.grad(likelihood)(NEW[0])).all()


def test_blocks_of_outputs_from_different_runs_are_tiers():
    present = (np.arange(40)[:, None] % 2 == 0) ^ (X > 0.5)
    assert [tier.sum() for tier in gaps.by_fullness(present)] == [15, 15]
