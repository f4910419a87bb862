"""Every kind of model, through everything that takes a model."""

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxemu
from jaxemu import analysis, cosmo, report
from jaxemu.cli import main
from jaxemu.inference import Likelihood, Posterior, fisher

SPACE = jaxemu.Space({"a": (1.0, 2.0), "b": (0.0, 1.0)})
THETA = jaxemu.design.generate(SPACE, 16, kind="sobol")
X = np.linspace(0, 1, 8)
K = np.geomspace(0.05, 1, 8)


def peak(theta):
    a, b = theta.T[..., None]
    return a * (1 + np.exp(-(((X - 0.4 - 0.2 * b) * 3) ** 2)))


def emulator():
    return jaxemu.fit(SPACE, THETA, peak(THETA), "log", method="map")


def two_parts():
    slopes = jaxemu.Space({"c": (0.0, 1.0)})
    rows = slopes.sample(6)
    tilt = jaxemu.fit(slopes, rows, 1 + rows * X, "log", method="map")
    return jaxemu.combine(jaxemu.Space(SPACE.limits | slopes.limits), [emulator(), tilt])


def aligned():
    return jaxemu.fit_aligned(SPACE, THETA, peak(THETA), X, "log", method="map")


def spectrum_on_its_own_range():
    return jaxemu.load("coyote").at(K, 0.5)


def spectrum_with_tails():
    return jaxemu.load("coyote").extended().at(5 * K, 0.5, units="h/Mpc")


def shear():
    z = np.linspace(0, 1.5, 30)
    survey = cosmo.Shear(jaxemu.load("coyote"), z, [np.exp(-(((z - 0.6) / 0.2) ** 2))])
    return survey.data_vector(np.geomspace(10, 100, 5), nuisance=["m"])


def covariance():
    rows = peak(THETA)[:, ::3]
    # A correlation that is hard to emulate keeps the error well above float32's rounding.
    shared = 0.3 + 0.1 * np.sin(3 * THETA.prod(1))[:, None, None]
    matrices = rows[:, :, None] * (np.eye(3) + shared) * rows[:, None]
    return jaxemu.fit_covariance(SPACE, THETA, matrices, method="map")


def function():
    inner = emulator()
    return jaxemu.from_function(lambda params: inner(params) ** 2 + params["a"], SPACE)


STORED = (emulator, two_parts, aligned, covariance)
SLOW = (pytest.param(kind, marks=pytest.mark.slow) for kind in (spectrum_with_tails, shear))
KINDS = (*STORED, spectrum_on_its_own_range, function, *SLOW)


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def model(kind):
    return kind()


@pytest.fixture(scope="module")
def rows(model):
    unit = np.random.default_rng(0).uniform(0.2, 0.8, (4, len(model.space.names)))
    return model.space.from_unit(unit)


@pytest.fixture(scope="module")
def expected(model, rows):
    return jax.device_get(model.predict(rows))


def named(model, theta):
    return dict(zip(model.space.names, theta.T, strict=True))


def outside(model, row):
    return np.r_[2 * model.space.bounds[0, 1], row[1:]]


def assert_close(found, wanted, rtol=2e-4):
    np.testing.assert_allclose(found, wanted, rtol=rtol)


def test_it_is_a_model_called_with_names_or_arrays(model, rows, expected):
    assert isinstance(model, jaxemu.Model)
    assert expected.mean.shape == (4, *model.shape)
    assert_close(model(rows), expected.mean)
    assert_close(model(named(model, rows)), expected.mean)
    assert_close(model(named(model, rows[0])), expected.mean[0])
    np.testing.assert_array_equal(model.stack(named(model, rows)), rows)
    assert all(name in repr(model) for name in model.space.names)


def test_it_refuses_what_it_does_not_cover(model, rows):
    with pytest.raises(ValueError, match="outside the range"):
        model(outside(model, rows[0]))
    with pytest.raises(ValueError, match="outside the range"):
        model.predict(outside(model, rows[0]))
    with pytest.raises(ValueError, match="Unknown parameter 'typo'"):
        model(named(model, rows[0]) | {"typo": 1.0})


def test_it_goes_through_jit_vmap_and_grad(model, rows, expected):
    assert_close(jax.jit(jax.vmap(model))(rows), expected.mean)
    value_and_slope = jax.jit(jax.value_and_grad(lambda row: model(row).sum()))
    step = 0.02 * np.ptp(model.space.bounds[0]) * np.eye(len(rows[0]))[0]
    difference = (model(rows[0] + step) - model(rows[0] - step)).sum() / 2
    assert_close(value_and_slope(rows[0])[1] @ step, difference, 0.01)
    value, slope = value_and_slope(outside(model, rows[0]))
    assert np.isnan(value) and np.isnan(slope).any()


def test_its_prediction_has_one_error_in_every_form(model, rows, expected):
    prediction = model.predict(rows)
    assert isinstance(prediction, jaxemu.Prediction)
    assert (expected.std > 0).all()
    variances = np.diagonal(prediction.covariance(), axis1=1, axis2=2)
    assert_close(variances, expected.std.reshape(4, -1) ** 2, 0.01)
    assert_close(prediction.sample(jax.random.key(0), 1000).std(0), expected.std, 0.2)
    assert_close(model.predict(rows[0]).std, expected.std[0], 0.02)


def test_a_likelihood_holds_its_error_and_its_domain(model, rows, expected):
    error = np.asarray(model.predict(rows[0]).covariance(), float)
    noise, data = np.diag(np.diag(error)), expected.mean[0] + expected.std[0]
    density = multivariate_normal(
        expected.mean[0].ravel() / expected.std[0].ravel(),
        (noise + error) / np.outer(expected.std[0], expected.std[0]),
    )
    wanted = density.logpdf((data / expected.std[0]).ravel()) - np.log(expected.std[0]).sum()
    likelihood = Likelihood(model, data, noise)
    assert likelihood(rows[0]) == pytest.approx(wanted, abs=0.1)
    assert likelihood(named(model, rows[0])) == pytest.approx(wanted, abs=0.1)
    with pytest.raises(ValueError, match="Unknown parameter 'typo'"):
        Posterior(likelihood, {"typo": (0, 1)})

    scaled = Likelihood(model, data, lambda params: params["s"] * noise)
    assert scaled(named(model, rows[0]) | {"s": 1.0}) == pytest.approx(wanted, abs=0.1)


def test_inside_a_function_it_gives_the_same_posterior(model, rows, expected):
    noise = np.diag(expected.std[0].ravel().astype(float) ** 2)
    point, name = named(model, rows[0]), model.space.names[0]
    low, high = model.space.bounds[0]
    widths = []
    for given in (model, jax.jit(lambda params: model(params))):
        likelihood = Likelihood(given, expected.mean[0], noise)
        with pytest.raises(ValueError, match="wider than the model's domain"):
            Posterior(likelihood, point | {name: (low, 2 * high)})
        widths.append(fisher(Posterior(likelihood, point | {name: (low, high)}), point).errors)
    assert widths[1][name] == pytest.approx(widths[0][name], rel=0.05)


def test_batches(model, rows, expected):
    assert_close(jaxemu.batch.predict(model, named(model, rows)), expected.mean)
    with pytest.raises(ValueError, match="outside the range"):
        jaxemu.batch.predict(model, np.r_[rows, [outside(model, rows[0])]])


def test_validation_and_sensitivity(model, rows, expected):
    found = analysis.on_test_set(model, named(model, rows), 1.25 * expected.mean)
    assert found.rms == pytest.approx(0.2, rel=1e-3)
    assert 0 < analysis.over_domain(model).rms < 0.5
    swept = analysis.sweeps(model, at=named(model, rows[0]))
    assert_close(swept.at_centre, expected.mean[0])
    assert analysis.derivatives(model).shape == (len(rows[0]), *model.shape)


def test_the_report(model, rows, expected, tmp_path):
    findings = report.write_report(model, tmp_path / "report.html", test=(rows, expected.mean))
    assert len(findings) == 4
    assert all(name in (tmp_path / "report.html").read_text() for name in model.space.names)


@pytest.mark.thorough
def test_as_a_baseline_it_keeps_its_error(model, rows, expected):
    theta = model.space.sample(16, seed=3)
    y = 1.5 * np.asarray(model(theta), float)
    fitted = jaxemu.fit(model.space, theta, y, "log", baseline=model, method="map", networks=False)
    prediction = fitted.predict(rows)
    assert_close(prediction.mean, 1.5 * expected.mean, 0.02)
    assert np.median(prediction.std / (1.5 * expected.std)) > 0.6


def test_the_commands_take_whatever_can_be_saved(kind, model, rows, expected, tmp_path):
    path, table, out = (str(tmp_path / f"{name}.npz") for name in ("model", "table", "out"))
    if kind not in STORED:
        with pytest.raises(ValueError, match="Cannot save"):
            model.save(path)
        return
    model.save(path)
    np.savez(table, theta=rows, names=model.space.names)
    assert main(["info", path]) == 0
    assert main(["validate", path, "--out", str(tmp_path / "report.html")]) == 0
    assert main(["predict", path, "--table", table, "--errors", "--out", out]) == 0
    assert_close(np.load(out)["std"], expected.std, 0.02)


def test_defaults_serve_wherever_a_spectrum_is_taken():
    model = jaxemu.load("mira-titan").at(K, 0.5)
    point = {"omega_m": 0.14, "omega_b": 0.022, "sigma_8": 0.8, "h": 0.68, "n_s": 0.96}
    assert analysis.on_test_set(model, point, model(point)[None]).rms < 1e-6
    assert_close(analysis.sweeps(model, at=point).at_centre, model(point))
