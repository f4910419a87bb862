import numpy as np
import pytest
from scipy.stats import norm

import jaxemu
from jaxemu import analysis, design

SPACE = jaxemu.Space({"a": (1, 2), "b": (0, 1)})
THETA = design.generate(SPACE, 24, kind="sobol")
TEST = SPACE.sample(24, seed=1)


def simulate(theta):
    a, b = theta.T[..., None]
    x = np.linspace(0, 1, 12)
    return a * np.exp(np.sin(3 * a * x + 2 * b))


def fit(y, transform="log", **options):
    return jaxemu.fit(SPACE, THETA, y, transform, method="map", **options)


@pytest.fixture(scope="module")
def emulator():
    return fit(simulate(THETA))


def test_a_test_set_is_scored_by_its_relative_errors(emulator):
    found = analysis.on_test_set(emulator, TEST, simulate(TEST))
    errors = np.asarray(emulator(TEST)) / simulate(TEST) - 1
    assert found.relative
    np.testing.assert_allclose(found.error, errors, atol=1e-6)
    assert found.rms == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert found.quantiles([1.0]) == found.worst


def test_coverage_of_errors_drawn_from_the_error_bars(emulator):
    points = SPACE.sample(24, seed=2)
    prediction = emulator.predict(points)
    mean, std = np.asarray(prediction.mean, float), np.asarray(prediction.std, float)
    draws = norm.ppf((np.arange(mean.size) + 0.5) / mean.size).reshape(mean.shape)
    honest, wide = (
        analysis.on_test_set(emulator, points, mean * np.exp(factor * draws * std / mean))
        for factor in (1, 3)
    )
    assert honest.coverage(1) == pytest.approx(0.683, abs=0.01)
    assert honest.coverage(2) == pytest.approx(0.954, abs=0.01)
    assert wide.bar_factor == pytest.approx(3, rel=0.03)


def test_known_noise_of_each_test_run_widens_that_runs_error_bars(emulator):
    noise = np.arange(24.0)
    quiet, noisy = (analysis.on_test_set(emulator, TEST, simulate(TEST), n) for n in (0, noise))
    std = np.asarray(emulator.predict(TEST).std)
    expected = quiet.misses * std / np.hypot(std, noise[:, None])
    np.testing.assert_allclose(noisy.misses, expected, rtol=1e-5)


def test_folds_never_see_the_runs_that_they_predict(emulator):
    folded, left_out = analysis.k_fold(emulator, 4), analysis.leave_one_out(emulator)
    fresh = analysis.on_test_set(emulator, TEST, simulate(TEST))
    assert fresh.rms < folded.rms < 0.1
    assert fresh.rms / 4 < left_out.rms < folded.rms


def test_training_runs_are_no_test(emulator):
    with pytest.raises(ValueError, match=r"24 of the 24 test runs.*training runs"):
        analysis.on_test_set(emulator, THETA.round(5), simulate(THETA))
    mixed = np.r_[THETA[:3], TEST]
    found = analysis.on_test_set(emulator, mixed, simulate(mixed))
    assert found.dropped == 3
    assert found.rms == pytest.approx(analysis.on_test_set(emulator, TEST, simulate(TEST)).rms)


def test_a_held_out_run_is_held_out_of_the_cheap_runs_too():
    def cheap(theta):
        return simulate(theta) ** (2 + np.sin(9 * theta[:, 1:]))

    def dear(theta):
        return cheap(theta) * theta[:, :1] ** 0.1

    many, new = SPACE.sample(48, seed=2), SPACE.sample(200, seed=3)
    low = jaxemu.fit(SPACE, many, cheap(many), "log", method="map")
    emulator = jaxemu.fit(SPACE, many[:24], dear(many[:24]), "log", baseline=low, method="map")
    true = np.median(abs(analysis.on_test_set(emulator, new, dear(new)).error))
    for found in (
        analysis.leave_one_out(emulator),
        analysis.k_fold(emulator, 3),
        analysis.on_test_set(emulator, many[24:], dear(many[24:])),
    ):
        assert true / 2 < np.median(abs(found.error)) < 4 * true


@pytest.mark.reference
def test_two_fidelities_of_goku_are_validated_as_by_fits_without_the_point(reference):
    data = np.load(reference / "goku/goku.npz")
    space = jaxemu.Space(dict(zip(data["names"], data["bounds"], strict=True)))
    rows, truth = data["high_index"][:21], data["spectra"][:21, 0, 32:]
    others = np.setdiff1d(np.flatnonzero(data["is_wide_low"]), rows)[:150]

    def fitted(high):
        low = np.r_[others, rows[high]]
        cheap = jaxemu.fit(
            space, data["theta_low"][low], data["spectra_l2"][low, 0, 32:], "log", method="map"
        )
        return jaxemu.fit(
            space, data["theta"][high], truth[high], "log", baseline=cheap, method="map"
        )

    errors = [
        fitted(np.setdiff1d(range(21), fold))(data["theta"][fold]) / truth[fold] - 1
        for fold in np.array_split(range(21), 3)
    ]
    true = np.sqrt(np.mean(np.square(errors)))
    assert analysis.leave_one_out(fitted(np.arange(21))).rms == pytest.approx(true, rel=0.4)


def test_clean_runs_raise_no_suspicion(emulator):
    assert not len(analysis.suspect_runs(emulator))


def test_a_sound_corner_of_the_coyote_design_raises_no_suspicion():
    assert not len(analysis.suspect_runs(jaxemu.load("coyote").emulator))


@pytest.mark.parametrize("fault", ["scaled", "spike", "swapped"])
def test_a_wrong_run_is_the_only_suspect(fault):
    y = simulate(THETA)
    if fault == "swapped":
        y[7] = simulate(THETA[[12]])[0]
    else:
        y[7, slice(None) if fault == "scaled" else 5] *= 1.2
    assert analysis.suspect_runs(fit(y)).tolist() == [7]


def test_outputs_that_cross_zero_or_never_vary():
    def signed(theta):
        return np.log(simulate(theta)) * (np.arange(12) > 0)

    emulator = fit(signed(THETA), None)
    found = analysis.on_test_set(emulator, TEST, signed(TEST))
    assert not found.relative
    expected = (emulator(TEST) - signed(TEST))[:, 1:] / signed(THETA).std(0)[1:]
    np.testing.assert_allclose(found.error[:, 1:], expected, atol=1e-5)
    assert np.isfinite(list(found.summary().values())).all()


def test_bad_input_is_named(emulator):
    with pytest.raises(ValueError, match=r"shape \(24, 12\)"):
        analysis.on_test_set(emulator, TEST, simulate(TEST)[:, 1:])
    with pytest.raises(ValueError, match="folds"):
        analysis.k_fold(emulator, 25)
    with pytest.raises(ValueError, match="training outputs"):
        analysis.leave_one_out(emulator.without_runs())
