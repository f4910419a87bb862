import jax
import numpy as np
import pytest

import jaxemu
from jaxemu.covariance import fit_covariance, kl_divergence, score
from jaxemu.covariance.matrices import checked_matrices


def fit_quickly(space, theta, matrices, **options):
    return fit_covariance(space, theta, matrices, method="map", progress=False, **options)


def test_kl_divergence_equals_its_textbook_form(toy):
    true, model = toy.matrices[:2]
    ratio = np.linalg.solve(model, true)
    expected = 0.5 * (np.trace(ratio) - 8 - np.linalg.slogdet(ratio)[1])
    assert kl_divergence(true, model) == pytest.approx(expected, rel=1e-6)


def test_new_points_are_predicted_and_leave_one_out_says_so(from_matrices, toy):
    scores = score(from_matrices, toy.test, toy.truth(toy.test)).summary()
    assert scores["kl_worst"] < 1e-3
    held_out = from_matrices.info["cross_validation"]
    assert scores["kl_median"] < held_out["kl_median"] < 0.01 * held_out["mean_matrix_kl_median"]


@pytest.mark.thorough
def test_a_tiny_multiple_of_the_identity_keeps_its_determinant_in_float32(toy):
    matrices = 1e-20 * toy.theta[:, 0, None, None] * np.eye(100)
    model = fit_quickly(toy.space, toy.theta, matrices)
    assert model.log_det([1.0, 0.5]) == pytest.approx(100 * np.log(1e-20), abs=0.02)


def with_negative_eigenvalue(matrices, size):
    sigma = np.sqrt(np.diag(matrices[3]))
    values, vectors = np.linalg.eigh(matrices[3] / np.outer(sigma, sigma))
    changed = matrices.copy()
    changed[3] -= (values[0] + size) * np.outer(sigma * vectors[:, 0], sigma * vectors[:, 0])
    return changed


def test_a_tiny_negative_eigenvalue_is_named_and_repaired_only_on_request(toy):
    matrices = with_negative_eigenvalue(toy.matrices, 1e-9)
    with pytest.raises(ValueError, match=r"Matrix 3 is not positive definite.*e-09.*repair=True"):
        fit_quickly(toy.space, toy.theta, matrices)
    repaired = checked_matrices(matrices, 16, repair=True)
    np.testing.assert_allclose(repaired, matrices, rtol=1e-7)
    model = fit_quickly(toy.space, toy.theta, matrices, repair=True)
    assert np.isfinite(model.log_det(toy.theta)).all()
    with pytest.raises(ValueError, match="too far below zero"):
        fit_quickly(toy.space, toy.theta, with_negative_eigenvalue(toy.matrices, 0.1), repair=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c[1:], r"shape \(16, p, p\)"),
        (lambda c: c[:, :5], "go in `realizations`"),
        (
            lambda c: c + np.where(np.arange(16) == 2, np.nan, 0)[:, None, None],
            r"index \[2, 0, 0\]",
        ),
        (lambda c: np.tril(c), "Matrix 0 is not symmetric"),
        (lambda c: -c, "variance -"),
        (lambda c: np.ones_like(c), "singular.*as `realizations`"),
        (lambda c: c * 1j, "real numbers"),
        (lambda c: None, "either"),
    ],
)
def test_bad_matrices_are_refused(toy, spoil, message):
    with pytest.raises(ValueError, match=message):
        fit_quickly(toy.space, toy.theta, spoil(toy.matrices))


@pytest.fixture(scope="module")
def shear_model(shear):
    return fit_covariance(shear.space, shear.theta_train, shear.cov_train, progress=False)


@pytest.mark.reference
@pytest.mark.parametrize("wide", [False, True])
def test_shear_covariances_from_32_matrices(shear, shear_model, wide):
    with jax.enable_x64(wide):
        predicted = np.asarray(shear_model(shear.theta_test), float)
    assert kl_divergence(shear.cov_test, predicted).max() < 2e-3
    ratio = np.einsum("nii->ni", predicted) / np.einsum("nii->ni", shear.cov_test)
    assert abs(np.sqrt(ratio) - 1).max() < 0.015


@pytest.mark.reference
@pytest.mark.thorough
def test_the_units_of_each_bin_do_not_matter(shear, shear_model):
    units = 10 ** np.random.default_rng(0).uniform(-6, 6, 20)
    scale = np.outer(units, units)
    rescaled = fit_quickly(shear.space, shear.theta_train, shear.cov_train * scale)
    predicted = np.asarray(rescaled(shear.theta_test), float) / scale
    assert kl_divergence(shear.cov_test, predicted).max() < 2e-3
    assert kl_divergence(shear_model(shear.theta_test), predicted).max() < 1e-4


@pytest.mark.reference
def test_the_papers_method_is_as_rough_as_an_independent_trial_of_it(shear):
    model = fit_quickly(shear.space, shear.theta_train, shear.cov_train, preset="paper")
    scores = score(model, shear.theta_test, shear.cov_test).summary()
    assert 1e-3 < scores["kl_median"] < 1e-2
    assert scores["kl_worst"] < 0.08


@pytest.mark.reference
@pytest.mark.thorough
def test_des_covariances_stay_positive_definite_and_beat_the_mean_matrix(reference):
    data = np.load(reference / "des_covariances" / "des_covariances.npz")
    space = jaxemu.Space(dict.fromkeys(data["names"].tolist(), (0, 1)))
    model = fit_quickly(space, data["theta"], data["cov_xipm"])
    corners = np.random.default_rng(0).integers(0, 2, (20, 10))
    np.linalg.cholesky(np.asarray(model(np.r_[corners, space.sample(20)]), float))
    scores = model.info["cross_validation"]
    assert scores["kl_median"] < 0.2 * scores["mean_matrix_kl_median"]
    assert scores["kl_worst"] < 0.2 * scores["mean_matrix_kl_worst"]
