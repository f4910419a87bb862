import jax
import numpy as np
import pytest
from scipy import stats

import jaxemu
from jaxemu.covariance import fit_covariance, gcd, kl_divergence, score
from jaxemu.covariance.realizations import joint
from jaxemu.covariance.realizations.mocks import read_mocks
from jaxemu.covariance.realizations.pooled import shrink
from jaxemu.covariance.realizations.regression import ORDERS
from jaxemu.covariance.realizations.select import choose_order


def fit(space, theta, realizations, **options):
    return fit_covariance(space, theta, realizations=realizations, progress=False, **options)


def roots_of(model, theta):
    return gcd.roots_in_frame(model.frame.root, model.surface(theta))


def predicted(model, theta):
    roots = roots_of(model, theta)
    return roots @ roots.mT


def chi2_per_bin(true, model):
    return np.einsum("nii", np.linalg.solve(model, true)).mean() / true.shape[-1]


def test_the_host_and_jax_evaluate_alike(from_mocks, toy, x64):
    np.testing.assert_allclose(predicted(from_mocks, toy.test), from_mocks(toy.test), rtol=1e-9)


def test_held_out_likelihood_is_scipys(toy):
    y = toy.mocks(toy.matrices[:2], 20)
    roots = np.linalg.cholesky(toy.matrices[2:4])
    fits = read_mocks([y[0], y[1, :3]], 0, 2).fit_to(roots)
    for fitted, root, rows in zip(fits[:, 0], roots, [y[0], y[1, :3]], strict=True):
        density = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(root))
        assert fitted == pytest.approx(density.logpdf(rows).sum())


def test_fewer_realizations_than_bins_with_ragged_counts_and_an_estimated_mean(toy):
    counts, kls, chi2 = [0, 1, 2, 3, 4, 5, 6, 7] * 2, [], []
    for seed in range(6):
        y = (
            toy.mocks(toy.matrices, 7, seed)
            + 5 * np.sqrt(np.einsum("nii->ni", toy.matrices))[:, None]
        )
        with pytest.warns(UserWarning, match="points with one mock are left out"):
            model = fit(toy.space, toy.theta, [own[:n] for own, n in zip(y, counts, strict=True)])
        assert (model.info["degrees_of_freedom"], model.info["points"]) == (42, 12)
        kls.append(np.median(kl_divergence(toy.truth(toy.test), predicted(model, toy.test))))
        chi2.append(chi2_per_bin(toy.truth(toy.test), predicted(model, toy.test)))
    pooled = np.median(kl_divergence(toy.truth(toy.test), toy.matrices.mean(0)))
    assert np.mean(kls) < 0.7 * pooled
    assert np.mean(chi2) == pytest.approx(1, abs=0.2)


def test_the_error_falls_with_more_realizations(toy, from_mocks):
    many = fit(toy.space, toy.theta, toy.mocks(toy.matrices, 3000), mean=0)
    errors = [np.median(score(m, toy.test, toy.truth(toy.test)).kl) for m in (from_mocks, many)]
    assert errors[1] < 0.1 * errors[0] < 0.01


def test_units_and_a_known_mean_change_nothing(toy, from_mocks):
    units, mean = np.geomspace(1e-8, 1e20, 8), np.random.default_rng(0).normal(size=(16, 8))
    mean *= np.geomspace(1e-8, 1e10, 8)
    y = toy.mocks(toy.matrices, 30) * units + mean[:, None]
    model = fit(toy.space, toy.theta, y, mean=mean)
    rescaled = predicted(model, toy.test) / np.outer(units, units)
    assert kl_divergence(predicted(from_mocks, toy.test), rescaled).max() < 1e-8


def test_one_matrix_from_fewer_realizations_than_bins_in_all():
    truth = 0.8 ** abs(np.arange(60) - np.arange(60)[:, None])
    y = np.random.default_rng(0).multivariate_normal(np.zeros(60), truth, 40)
    root = shrink(y.T @ y / 40, 40).predictive_root()
    assert kl_divergence(truth, root @ root.T) < 0.1 * kl_divergence(truth, np.eye(60))


def correlated(rng, shape, nugget):
    x = np.linspace(0, 1, shape[-1])
    kernel = np.exp(-0.5 * ((x - x[:, None]) / 0.15) ** 2) + nugget * np.eye(len(x))
    return rng.normal(size=shape) @ np.linalg.cholesky(kernel).T


def mixed(rng, shape):
    return rng.normal(size=(*shape[:-1], 60)) @ rng.normal(size=(60, shape[-1])) / 60**0.5


AWKWARD = {
    "heavy tails": lambda rng, shape: mixed(rng, shape) / rng.chisquare(5, (*shape[:2], 1)) ** 0.5,
    "lognormal": lambda rng, shape: np.exp(0.7 * mixed(rng, shape)),
    "nearly collinear": lambda rng, shape: correlated(rng, shape, 1e-8),
    "collinear and skewed": lambda rng, shape: np.exp(0.4 * correlated(rng, shape, 1e-6)),
    "counts": lambda rng, shape: rng.poisson(np.geomspace(3e3, 0.05, shape[-1]), shape),
}


@pytest.mark.parametrize("slope", [0.0, 0.1])
@pytest.mark.parametrize("family", AWKWARD)
def test_no_worse_than_pooling_when_there_is_little_to_learn(family, slope):
    """15 realizations of 41 bins at each of 30 points, about a mean that dwarfs their scatter."""
    rng, space = np.random.default_rng(0), jaxemu.Space({f"p{i}": (1, 2) for i in range(8)})
    theta, y = space.sample(230), AWKWARD[family](rng, (230, 15, 41))
    y = y * np.exp(slope * theta[:, :1, None]) + 1e4 * theta[:, 1:2, None]
    model, held_out = fit(space, theta[:30], y[:30]), read_mocks(y[30:], None, 200)
    pooled = np.linalg.cholesky(read_mocks(y[:30], None, 30).pooled())
    gain = held_out.fit_to(roots_of(model, theta[30:])) - held_out.fit_to(pooled)
    assert gain[:, 0].sum() > 0
    scores = model.info["cross_validation"]
    assert scores["log_likelihood"] > scores["pooled_log_likelihood"]


def test_curvature_follows_a_parameter_that_moves_only_the_correlations():
    rng, space = np.random.default_rng(0), jaxemu.Space({f"p{i}": (-1, 1) for i in range(8)})
    theta = space.sample(30)
    modes = rng.normal(size=(5, 41)) * np.exp(0.025 * theta[:, 6:7, None] * np.linspace(0, 1, 41))
    y = rng.normal(size=(30, 15, 5)) @ modes + 0.02 * rng.normal(size=(30, 15, 41))
    scores = fit(space, theta, y).info["cross_validation"]["log_likelihood_by_order"]
    assert scores["curved"] > scores["linear"] > scores["constant"] + 0.5


@pytest.mark.parametrize(
    ("order", "lead", "chosen"),
    [
        ("curved", [1, 2, 1, 0], "curved"),
        ("curved", [7, -1, -1, -1], "damped"),
        ("constant", [7, -1, -1, -1], "constant"),
    ],
)
def test_slopes_are_not_chosen_for_one_points_sake(order, lead, chosen):
    likelihoods = np.zeros((len(ORDERS), 4))
    likelihoods[ORDERS.index(order)] = lead
    assert ORDERS[choose_order(likelihoods)] == chosen


@pytest.mark.parametrize("cumulative", [False, True])
def test_a_bin_that_varies_at_one_point_alone_is_fitted_but_not_scored(toy, cumulative):
    counts = np.random.default_rng(0).poisson([300, 100, 30, 0, 10], (16, 10, 5))
    counts[4, 2, 3] = 1
    model = fit(toy.space, toy.theta, 0.1 * (counts.cumsum(-1) if cumulative else counts))
    assert model.info["cross_validation"]["untested_bins"] == [3]
    assert model.info["cross_validation"]["chi2_per_bin"] == pytest.approx(1, abs=0.15)
    assert np.linalg.eigvalsh(predicted(model, toy.test)).min() > 0


@pytest.mark.parametrize("counts", [(4, 4, 4), (1, 1, 50)])
def test_the_smallest_campaigns_are_not_fitted_exactly(toy, counts):
    truth, rng = 0.9 ** abs(np.arange(40) - np.arange(40)[:, None]), np.random.default_rng(0)
    y = [rng.multivariate_normal(np.zeros(40), truth, count) for count in counts]
    model = fit(toy.space, toy.theta[[0, 6, 13]], y, mean=0)
    assert 0.4 < chi2_per_bin(truth, predicted(model, toy.test)) < 2


def test_one_bin_and_a_constant_covariance(toy):
    model = fit(toy.space, toy.theta, 3 * np.random.default_rng(0).normal(size=(16, 50, 1)))
    np.testing.assert_allclose(model(toy.test), 9, rtol=0.2)
    assert np.isnan(jax.jit(model)(np.array([9.0, 0.5]))).all()


def spoiled(y, index, value):
    y = y.copy()
    y[index] = value
    return y


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda y: y[1:], {}, "16 design points but 15"),
        (lambda y: y[:, 0], {}, r"realizations\[0\] has shape \(8,\)"),
        (lambda y: [y[0, :, :7], *y[1:]], {}, "has 8 bins, but"),
        (
            lambda y: spoiled(y, (5, 2, 1), np.inf),
            {},
            r"realizations\[5\] is inf at index \[2, 1\]",
        ),
        (lambda y: spoiled(y, (..., 3), 0.1), {}, r"Bins \[3\] do not vary"),
        (lambda y: spoiled(y, 4, y[4, 0]), {}, r"design points \[4\] have no scatter"),
        (
            lambda y: spoiled(y, (..., 5), y[..., 1] - y[..., 2]),
            {},
            "Bin 5 is a linear combination",
        ),
        (lambda y: np.tile(y, 250), {}, "up to 1,999 bins"),
        (lambda y: [*y[:2], *y[2:, :0]], {}, "spends one realization"),
        (lambda y: y[:, :1], {}, "too few design points with one mock each"),
        (lambda y: y, {"mean": np.zeros((8, 16))}, r"shape \(16, 8\)"),
        (lambda y: y, {"preset": "paper"}, "go with `matrices`"),
        (lambda y: y, {"method": "map"}, "method must be"),
    ],
)
def test_bad_realizations_are_refused(toy, spoil, options, message):
    with pytest.raises(ValueError, match=message):
        fit(toy.space, toy.theta, spoil(toy.mocks(toy.matrices, 6)), **options)


def test_the_samplers_likelihood_is_equation_3_8(toy, x64):
    mocks = read_mocks(toy.mocks(toy.matrices, 5), 0, 16)
    problem = joint._problem(toy.space, toy.theta, mocks)
    white = mocks.rows @ np.linalg.inv(problem.regression.root).T
    amplitudes = np.random.default_rng(0).normal(size=problem.data.pull.shape)
    centre = gcd.unpack(problem.mean)
    # The sampler's unit of variance is the one in which the fitted modes leave chi^2 = 1 per bin.
    fitted = problem.regression.components(toy.theta) - problem.mean
    kept = fitted @ np.linalg.pinv(problem.vectors) @ problem.vectors
    factors = gcd.unpack(problem.mean + kept)
    left = (white - white @ factors.phi.mT) ** 2 * np.exp(centre.d - factors.d)[:, None]
    level = left.mean((0, 1))
    d, phi = gcd.unpack(problem.mean + amplitudes.T @ problem.vectors)
    factors = gcd.Factors(d - centre.d + np.log(level), phi)
    expected = gcd.log_likelihood(factors, white.mT @ white / 5, mocks.counts).sum()
    value = joint._log_likelihood(amplitudes, problem.data) - 0.5 * 80 * np.log(level).sum()
    assert value == pytest.approx(float(expected), rel=1e-10)


def test_the_samplers_likelihood_is_scipys_for_the_matrices_that_it_predicts(toy, x64):
    """With many mocks the regression's allowance for its error is small, so no scale is free."""
    y = toy.mocks(toy.matrices, 20_000)
    problem = joint._problem(toy.space, toy.theta, read_mocks(y, 0, 16))
    # Amplitudes far from the truth make chi-squared large, and so any error in its scale.
    amplitudes = np.random.default_rng(0).normal(size=problem.data.pull.shape)

    def scipys(amplitudes):
        components = problem.mean + amplitudes.T @ problem.vectors
        roots = gcd.roots_in_frame(problem.regression.root, components)
        lowers = map(stats.Covariance.from_cholesky, np.linalg.cholesky(roots @ roots.mT))
        pairs = zip(y, lowers, strict=True)
        return sum(stats.multivariate_normal(cov=cov).logpdf(rows).sum() for rows, cov in pairs)

    found, at_zero = (joint._log_likelihood(a, problem.data) for a in (amplitudes, 0 * amplitudes))
    assert found - at_zero == pytest.approx(scipys(amplitudes) - scipys(0 * amplitudes), rel=5e-3)


@pytest.mark.thorough
def test_joint_hmc_converges_and_is_nearly_as_good_as_the_regression(toy, from_mocks, tmp_path):
    fit(toy.space, toy.theta, toy.mocks(toy.matrices, 30), mean=0, method="hmc").save(
        tmp_path / "m.npz"
    )
    model = jaxemu.load(tmp_path / "m.npz")
    assert model.info["diagnostics"]["r_hat"] < 1.05
    assert model.info["diagnostics"]["divergences"] == 0
    truth = toy.truth(toy.test)
    errors = [np.median(score(m, toy.test, truth).kl) for m in (model, from_mocks)]
    assert errors[0] < 1.5 * errors[1]
    assert 0.3 < np.median(model.predict(toy.test).kl) / errors[0] < 3
    scores = model.info["cross_validation"]
    assert scores["log_likelihood"] > scores["pooled_log_likelihood"]


@pytest.mark.reference
@pytest.mark.parametrize(("count", "limit"), [(8, 0.5), (32, 0.15)])
def test_shear_covariances_from_realizations(shear, toy, count, limit):
    kls, chi2 = [], []
    for seed in range(100, 105):
        y = toy.mocks(shear.cov_train, count, seed) + shear.xi_train[:, None]
        model = fit(shear.space, shear.theta_train, y, mean=shear.xi_train)
        matrices = predicted(model, shear.theta_test)
        kls.append(np.median(kl_divergence(shear.cov_test, matrices)))
        chi2.append(chi2_per_bin(shear.cov_test, matrices))
    assert np.mean(kls) < limit
    assert kl_divergence(matrices, model(shear.theta_test)).max() < 2e-3  # in float32
    assert np.mean(chi2) == pytest.approx(1, abs=0.05)
