"""One mock at each design point, with no mean given."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats

import jaxemu
from jaxemu.core.stored import Info
from jaxemu.covariance import fit_covariance, kl_divergence
from jaxemu.covariance.realizations import mocks, one_seed, slopes
from jaxemu.covariance.realizations.absorption import Absorption
from jaxemu.covariance.realizations.factors import factor_root
from jaxemu.covariance.realizations.mocks import Mocks
from jaxemu.covariance.realizations.pilot import best_pilot
from jaxemu.inference import Likelihood
from jaxemu.report.of_covariance import describe

SPACE = jaxemu.Space({"a": (0, 1), "b": (0, 1)})
THETA = SPACE.sample(180)
TEST = SPACE.sample(40, seed=1)
X = np.linspace(0, 1, 8)
UNITS = np.geomspace(1e-6, 1e9, 8)


def true_mean(theta):
    """It spans a factor of hundreds in some bins, and the scatter is about 2% of it."""
    a, b = theta.T[..., None]
    return UNITS * np.exp(6 * a * X + np.sin(3 * b + 4 * X) + a * b * np.cos(9 * X))


def true_covariance(theta):
    a = theta[:, :1, None]
    sigma = 0.02 * true_mean(theta)
    return np.exp(a - 0.5) * np.exp(-abs(X - X[:, None]) / 2) * sigma[:, None] * sigma[..., None]


def simulate(theta, noise):
    return true_mean(theta)[:, None] + noise @ np.linalg.cholesky(true_covariance(theta)).mT


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def fit(realizations, theta=THETA):
    return fit_covariance(SPACE, theta, realizations=realizations, progress=False)


def chi2_per_bin(true, model):
    scale = np.sqrt(np.einsum("nii->ni", true))
    scale = scale[:, None] * scale[..., None]
    return np.einsum("nii", np.linalg.solve(model / scale, true / scale)).mean() / true.shape[-1]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    y = simulate(THETA, normal(180, 1, 8))
    y[7] = np.nan  # a run that failed
    model = fit(y)
    path = tmp_path_factory.mktemp("single") / "model.npz"
    model.save(path)
    return SimpleNamespace(model=model, loaded=jaxemu.load(path))


def test_the_covariance_is_that_of_the_noise_alone(fitted):
    model = fitted.loaded
    assert (model.info["points"], model.info["missing_mocks"]) == (179, 1)
    assert 155 < model.info["degrees_of_freedom"] < 176
    assert model.mean_power == 1
    predicted = np.asarray(model(TEST), float)
    # Without any shrinkage, 36 entries from 179 mocks would leave a KL of 0.1.
    assert kl_divergence(true_covariance(TEST), predicted).mean() < 0.2
    assert chi2_per_bin(true_covariance(TEST), predicted) == pytest.approx(1, abs=0.08)


def errors_of_mean(mean):
    """The chi^2 per bin of its true error, and of the error that it claims."""
    prediction = mean.predict(TEST)
    root = np.linalg.cholesky(true_covariance(TEST))
    missed = np.linalg.solve(root, (prediction.mean - true_mean(TEST))[..., None])
    claimed = np.linalg.solve(root, np.asarray(prediction.modes, float).mT)
    return (missed**2).mean(), (claimed**2).sum(-1).mean()


def test_the_mean_is_far_within_the_scatter_and_is_saved(fitted, tmp_path):
    assert errors_of_mean(fitted.loaded.mean)[0] < 0.12
    np.testing.assert_array_equal(fitted.model.mean(TEST), fitted.loaded.mean(TEST))
    fitted.model.mean.save(tmp_path / "mean.npz")
    np.testing.assert_array_equal(jaxemu.load(tmp_path / "mean.npz")(TEST), fitted.model.mean(TEST))


@pytest.mark.thorough
def test_the_mean_knows_its_own_error_on_average_over_suites():
    noises = normal(4, 180, 1, 8)
    missed, claimed = np.mean([errors_of_mean(fit(simulate(THETA, z)).mean) for z in noises], 0)
    assert 0.5 < claimed / missed < 2


def test_the_report_tells_of_the_mean_and_numbers_runs_as_they_were_given(fitted):
    scores = dict(fitted.loaded.info["cross_validation"])
    scores["chi2_by_point"] = [*scores["chi2_by_point"][:-1], 1e3]
    mean = fitted.loaded.mean
    for doubt, status in ((None, "good"), ("Check the seeds.", "warning")):
        model = dataclasses.replace(
            fitted.loaded,
            mean=dataclasses.replace(mean, info=Info(mean.info, doubt=doubt)),
            info=Info(fitted.loaded.info, cross_validation=scores),
        )
        _, (_, bars, _, wrong), _ = describe(model, None, None)
        assert bars.status == status
        assert "The mean was fitted to the same mocks" in bars.detail
        assert "run 179" in wrong.answer  # although run 7 is missing


def test_a_likelihood_counts_the_scatter_once(fitted):
    model = fitted.loaded
    keep = [5, 0, 2]
    data = simulate(TEST[:1], normal(1, 1, 8))[0, 0]
    prediction = model.mean.predict(TEST[0])
    modes = np.asarray(prediction.modes, float)
    total = (np.asarray(model(TEST[0]), float) + modes.T @ modes)[keep][:, keep]
    density = stats.multivariate_normal(
        prediction.mean[np.array(keep)], stats.Covariance.from_cholesky(np.linalg.cholesky(total))
    )
    likelihood = Likelihood(model.mean, data, model, keep=keep)
    assert likelihood(TEST[0]) == pytest.approx(density.logpdf(data[keep]), abs=2e-3)
    np.testing.assert_allclose(model.cut(keep).mean(TEST), model.mean(TEST)[:, keep], rtol=1e-5)
    assert np.isnan(jax.jit(model.mean)(np.array([2.0, 0.5]))).all()


@pytest.mark.parametrize("terms", [10, 50])
def test_what_least_squares_absorbs_is_given_back(terms):
    """Two modes of the bins are fitted with many terms, and the others with their average."""
    rng = np.random.default_rng(0)
    design = np.linalg.qr(np.c_[np.ones(150), rng.normal(size=(150, terms - 1))])[0]
    leverage = np.c_[(design**2).sum(1, keepdims=True).repeat(2, 1), np.full((150, 4), 1 / 150)]
    mixing = rng.normal(size=(6, 6))
    unit = rng.random((150, 2))
    found = []
    errors = []
    for noise in rng.normal(size=(40, 150, 6)):
        inner = (
            noise - np.c_[design @ design.T @ noise[:, :2], 0 * noise[:, 2:] + noise[:, 2:].mean(0)]
        )
        pair = inner @ mixing, inner / (1 - leverage) @ mixing
        absorption = Absorption.of(unit, *pair, (noise - inner) @ mixing)
        found.append(absorption.scatter(*pair, np.ones(150, int)) @ np.linalg.inv(mixing))
        errors.append(((absorption.error(unit, *pair)[0] @ np.linalg.inv(mixing)) ** 2).sum(0))
    np.testing.assert_allclose(np.cov(np.vstack(found).T), np.eye(6), atol=0.07)
    np.testing.assert_allclose(np.mean(errors, 0)[:2], terms / (150 - terms), rtol=0.15)


def test_a_mode_that_is_faint_in_every_bin_is_found_where_the_noise_is_fainter():
    x = np.linspace(0, 1, 12)
    root = np.linalg.cholesky(np.exp(-0.5 * ((x - x[:, None]) / 0.3) ** 2) + 1e-8 * np.eye(12))
    ripple = 1e-3 * (-1) ** np.arange(12)
    y = normal(180, 12) @ root.T + 100 * THETA[:, :1] * x + np.sin(4 * THETA[:, 1:]) * ripple
    dual, vectors = best_pilot(SPACE, THETA, y, positive=False).modes()
    left = ripple - ripple @ dual @ vectors
    assert len(vectors) <= 6
    # The ripple adds 200 to chi^2. Fitting its 12 entries to 180 mocks should leave 12 / 180.
    assert (np.linalg.solve(root, left) ** 2).sum() * np.sin(4 * THETA[:, 1]).var() < 3 * 12 / 180


def test_single_mocks_have_the_sums_of_any_others():
    singles = Mocks(normal(1100, 1, 5), np.full(1100, 0.9))
    rng = np.random.default_rng(1)
    arguments = singles, rng.normal(size=(1100, 3)), np.arange(1100)
    general = slopes._Block(*arguments)
    single = slopes._SingleMocks(*arguments)
    general.weights = single.weights = rng.uniform(1, 2, (1100, 5))
    general.residuals = single.residuals = rng.normal(size=(1100, 1, 5))
    step = rng.normal(size=(3, 10))
    np.testing.assert_allclose(single.score(), general.score())
    np.testing.assert_allclose(single.predict(step), general.predict(step), atol=1e-12)
    assert single.scatter() == pytest.approx(general.scatter())


def test_factor_analysis_recovers_a_matrix_of_its_own_form():
    modes = 0.6 * np.c_[np.ones(20), np.linspace(-1, 1, 20)]
    truth = modes @ modes.T + np.diag(1 - (modes**2).sum(1))
    root = factor_root(truth, 2, np.full(20, 0.5))
    np.testing.assert_allclose(root @ root.T, truth, atol=1e-6)


def with_value(y, index, value):
    y[index] = value
    return y


def one_seed_of_a_quadratic(digits):
    y = 50 + np.c_[THETA, THETA**2] @ normal(4, 8)
    return (y.astype(np.float32) if digits is None else y.round(digits))[:, None]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda y: y[:, 0], r"pass y\[:, None\]"),
        (lambda y: with_value(y, (3, 0, 2), np.nan), r"\[3\] has a missing value .* \[0, 2\]"),
        (lambda y: np.ma.masked_equal(y, y[3, 0, 2]), r"\[3\] has a missing value"),
        (lambda y: with_value(y, (..., 2), 4.0), r"Bins \[2\] do not vary"),
        (lambda y: with_value(y, (..., 5), y[..., 4]), r"bins \[5\] are linear combinations"),
        (lambda y: normal(180, 1, 175), "175 bins and 2 parameters need 181"),
        (lambda y: one_seed_of_a_quadratic(None), "share one random seed"),
        (lambda y: one_seed_of_a_quadratic(3), "share one random seed"),
        (lambda y: simulate(THETA, normal(1, 1, 8)), "share one random seed"),
    ],
)
def test_mocks_that_cannot_give_a_covariance_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        fit(make(simulate(THETA, normal(180, 1, 8))))


def test_single_mocks_of_one_seed_are_left_out_where_other_points_have_several():
    y = [*one_seed_of_a_quadratic(None)[:170], *normal(10, 5, 8)]
    with pytest.warns(UserWarning, match="share one random seed"):
        model = fit(y)
    assert model.mean is None
    assert (model.info["points"], model.info["degrees_of_freedom"]) == (10, 40)


@pytest.mark.slow
def test_points_with_several_mocks_join_those_with_one():
    """The last point is a fiducial one, whose mocks are listed as rows of their own."""
    theta = np.r_[THETA, THETA[-1:].repeat(99, 0)]
    sizes = [1, 1, 3] * 59 + [1] * 102
    y = [own[:size] for own, size in zip(simulate(theta, normal(279, 3, 8)), sizes, strict=True)]
    model = fit(y, theta)
    assert model.info["points"] == 180
    assert 0.93 * sum(sizes) < model.info["degrees_of_freedom"] < sum(sizes)
    predicted = np.asarray(model(TEST), float)
    assert kl_divergence(true_covariance(TEST), predicted).mean() < 0.12
    assert chi2_per_bin(true_covariance(TEST), predicted) == pytest.approx(1, abs=0.06)


def test_a_small_pool_of_seeds_is_refused():
    with pytest.raises(ValueError, match="share a few random seeds"):
        fit(simulate(THETA, normal(20, 1, 8)[np.random.default_rng(1).permutation(180) % 20]))


def test_a_mean_that_hides_one_mode_of_the_scatter_is_doubted():
    assert one_seed.why_doubtful(np.r_[0.2, np.zeros(19)]) is None
    assert "poorly measured" in one_seed.why_doubtful(np.r_[0.9, np.zeros(19)])


def test_a_sample_of_a_large_design_shows_whether_seeds_are_shared(monkeypatch):
    monkeypatch.setattr(mocks, "_SAMPLED_POINTS", 10)
    assert mocks.read_suite(SPACE, THETA[:30], normal(30, 20, 8), 0).seeds is None
    shared = mocks.read_suite(SPACE, THETA[:30], [normal(20, 8)] * 30, 0)
    assert shared.mocks.counts.sum() == pytest.approx(20, abs=1)


@pytest.mark.slow
def test_a_constant_covariance_from_few_points_through_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = np.exp(-abs(X - X[:, None]) / 2)
    y = np.log(true_mean(THETA[:60])) * 10 + normal(60, 8) @ np.linalg.cholesky(truth).T
    np.savetxt("design.csv", THETA[:60], delimiter=",", header="a,b", comments="")
    np.savetxt("mocks.csv", y, delimiter=",")
    line = "-m jaxemu fit mocks.csv --design design.csv --kind realizations"
    subprocess.run([sys.executable, *line.split()], check=True)
    model = jaxemu.load("model.npz")
    # About the true mean, a sample covariance of 60 mocks would leave a KL of 0.39.
    assert kl_divergence(truth, np.asarray(model(THETA[:60]), float)).mean() < 0.38
    assert np.std(model.mean(THETA[:60]) - np.log(true_mean(THETA[:60])) * 10) < 0.6


@pytest.mark.reference
@pytest.mark.parametrize("step", [1, 3])
def test_a_real_suite_of_one_seed_is_refused(reference, step):
    kun = np.load(reference / "kun" / "kun.npz")
    space = jaxemu.Space(dict(zip(kun["names"].tolist(), kun["bounds"].tolist(), strict=True)))
    y = kun["spectra"][:, -1:, ::step]
    with pytest.raises(ValueError, match="share one random seed"):
        fit_covariance(space, kun["theta"], realizations=y, progress=False)
