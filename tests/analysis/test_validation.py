import dataclasses

import numpy as np
import pytest
from scipy.stats import norm

import jaxemu
from jaxemu import analysis, design
from jaxemu.analysis import gaps, validation
from jaxemu.analysis.scores import compare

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
    return fit(simulate(THETA), x=np.linspace(0, 1, 12))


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
    prediction = emulator.predict(TEST)
    std = np.asarray(prediction.std / prediction.mean)
    expected = quiet.misses * std / np.hypot(std, noise[:, None] / simulate(TEST))
    np.testing.assert_allclose(noisy.misses, expected, rtol=1e-5)


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_a_held_out_run_is_held_out_of_the_cheap_runs_too():
    def cheap(theta):
        return simulate(theta) ** (2 + np.sin(9 * theta[:, 1:]))

    def dear(theta):
        return cheap(theta) * theta[:, :1] ** 0.1

    many, new = SPACE.sample(48, seed=2), SPACE.sample(200, seed=3)
    low = jaxemu.fit(SPACE, many, cheap(many), "log", method="map", networks=False)
    emulator = jaxemu.fit(
        SPACE, many[:24], dear(many[:24]), "log", baseline=low, method="map", networks=False
    )
    true = np.median(abs(analysis.on_test_set(emulator, new, dear(new)).error))
    for found in (
        analysis.leave_one_out(emulator),
        analysis.k_fold(emulator, 3),
        analysis.on_test_set(emulator, many[24:], dear(many[24:])),
    ):
        assert true / 2 < np.median(abs(found.error)) < 4 * true


@pytest.mark.reference
@pytest.mark.thorough
def test_two_fidelities_of_goku_are_validated_as_by_fits_without_the_point(reference):
    data = np.load(reference / "goku/goku.npz")
    space = jaxemu.Space(dict(zip(data["names"], data["bounds"], strict=True)))
    rows, truth = data["high_index"][:21], data["spectra"][:21, 0, 32:]
    others = np.setdiff1d(np.flatnonzero(data["is_wide_low"]), rows)[:150]

    def fitted(high):
        low = np.r_[others, rows[high]]
        cheap = jaxemu.fit(
            space,
            data["theta_low"][low],
            data["spectra_l2"][low, 0, 32:],
            "log",
            method="map",
            networks=False,
        )
        return jaxemu.fit(
            space,
            data["theta"][high],
            truth[high],
            "log",
            baseline=cheap,
            method="map",
            networks=False,
        )

    errors = [
        fitted(np.setdiff1d(range(21), fold))(data["theta"][fold]) / truth[fold] - 1
        for fold in np.array_split(range(21), 3)
    ]
    true = np.sqrt(np.mean(np.square(errors)))
    assert analysis.leave_one_out(fitted(np.arange(21))).rms == pytest.approx(true, rel=0.4)


def test_clean_runs_raise_no_suspicion(emulator):
    assert not len(analysis.suspect_runs(emulator))


@pytest.mark.thorough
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


def test_statistics_with_gaps_are_numpys():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((9, 4, 3)) < 0.3, np.nan, rng.normal(size=(9, 4, 3)))
    levels = [0, 0.3, 1]
    np.testing.assert_allclose(gaps.quantiles(values, levels), np.nanquantile(values, levels, 0))
    np.testing.assert_allclose(gaps.spread(values), np.nanstd(values, 0))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_missing_test_values_and_empty_outputs_are_counted_and_not_scored(emulator):
    absent = np.random.default_rng(0).random((24, 12)) < 0.2
    absent[3] = absent[:, 4] = True
    model = dataclasses.replace(emulator, empty=np.arange(12) == 9)
    whole = analysis.on_test_set(emulator, TEST, simulate(TEST))
    unscored = absent | model.empty
    errors, misses = (np.ma.array(own, mask=unscored) for own in (whole.error, whole.misses))
    masked = np.ma.array(np.where(absent, -99, simulate(TEST)), mask=absent)
    for y in (masked, masked.filled(np.nan)):
        found = analysis.on_test_set(model, TEST, y, np.where(absent, np.nan, 0))
        assert (found.count, found.missing) == (errors.count(), absent.sum())
        assert found.unpredicted == (~absent[:, 9]).sum()
        assert found.rms == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
        assert found.coverage(1) == pytest.approx(np.mean(abs(misses) <= 1))
        assert np.isfinite([*found.summary().values(), found.unexplained, found.bars]).all()
    assert f"{errors.count()} of the 288 values" in repr(found)

    scores = found.by_output
    np.testing.assert_array_equal(scores.count, errors.count(0))
    np.testing.assert_allclose(scores.worst, abs(errors).max(0).filled(np.nan), rtol=1e-2)
    np.testing.assert_allclose(scores.within_2_sigma, (abs(misses) <= 2).mean(0).filled(np.nan))
    assert scores.ranking.tolist() == np.ma.argsort(-(errors**2).mean(0))[:10].tolist()
    assert scores["output[11] at x = 1"] == scores[11]
    assert str(scores).splitlines()[1].startswith(scores.names[scores.ranking[0]])
    assert 0 < analysis.over_domain(model).rms < 0.1
    with pytest.raises(ValueError, match="nothing to score"):
        analysis.on_test_set(emulator, TEST, np.full((24, 12), np.nan))


def test_named_test_columns_are_matched_by_name(emulator):
    model = dataclasses.replace(emulator, output_names=tuple("abcdefghijkl"))
    columns = dict(reversed(list(zip(model.output_names, simulate(TEST).T, strict=True))))
    found = analysis.on_test_set(model, TEST, columns)
    expected = analysis.on_test_set(emulator, TEST, simulate(TEST))
    assert found.by_output["b"] == pytest.approx(expected.by_output[1], rel=1e-3)
    del columns["c"]
    with pytest.raises(ValueError, match="no output named 'c'"):
        analysis.on_test_set(model, TEST, columns)


def test_declared_noise_is_not_blamed_on_the_model_and_hides_no_fault_of_it():
    rng = np.random.default_rng(0)
    # Clean; drowned in noise; noisy with bars 100 times too small; with one worthless value
    error = np.array([0.01, 0.001, 0.1, 0.01])
    bars = np.tile([0.01, 0.001, 0.001, 0.01], (200, 1))
    noise = np.tile([0, 0.2, 0.1, 0], (200, 1))
    noise[0, 3] = 1e9
    exact = rng.normal(size=(200, 4))
    exact /= exact.std(0)
    truth = exact + noise * rng.normal(size=exact.shape)
    mean = exact + error * rng.normal(size=exact.shape)
    found = compare("test set", exact, truth, mean, bars, exact, False, noise)
    np.testing.assert_allclose(found.by_output.net_rms, error, rtol=0.25)
    assert found.by_output.ranking[[0, -1]].tolist() == [2, 1]
    assert found.by_output.rms[1] == pytest.approx(0.2, rel=0.15)


def test_an_error_under_the_noise_of_each_output_shows_in_all_of_them():
    exact, error, noise = np.random.default_rng(0).normal(size=(3, 50, 200))
    ones = np.ones_like(exact)
    found = compare("", exact, exact + noise, exact + 0.4 * error, 0.01 * ones, exact, False, ones)
    assert found.net_rms == pytest.approx(0.4, rel=0.15)


def test_many_runs_are_checked_without_a_new_fit(emulator, monkeypatch):
    theta = SPACE.sample(5000, seed=0)
    misses = np.random.default_rng(0).normal(size=(5000, 3)) / 5  # wrong runs widened the bars
    misses[::7, 1] = np.nan
    neighbour = np.argsort(np.linalg.norm(theta - theta[14], axis=1))[1]
    misses[[14, neighbour, 900], 0] = 15, -9, 6
    held_out = analysis.Validation("leave-one-out", theta, misses / 100, misses, True, 0.1)
    monkeypatch.setattr(validation, "leave_one_out", lambda _: held_out)
    assert analysis.suspect_runs(dataclasses.replace(emulator, theta=theta)).tolist() == [14, 900]
