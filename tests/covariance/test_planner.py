import numpy as np
import pytest

from jaxemu.cli import main
from jaxemu.covariance import Split, fit_covariance, kl_divergence, plan, score
from jaxemu.design import generate

SIZES = {"points": (16,), "realizations": (2, 8, 32, 128)}


@pytest.fixture(scope="module")
def forecast(from_matrices):
    return plan(from_matrices, **SIZES, known_mean=True, trials=6, progress=False)


def test_linking_the_design_points_shrinks_the_errors_on_the_amplitudes(forecast):
    for modes in (forecast.d_modes, forecast.phi_modes):
        assert (modes.joint < modes.independent).all()
        assert (modes.joint < modes.prior[:, None]).all()
        assert (np.diff(modes.anywhere, axis=1) < 0).all()
        np.testing.assert_allclose(modes.independent[:, 0] / modes.independent[:, 1], 2)


def test_the_whole_matrix_forecast_matches_real_fits(forecast, toy):
    theta, probes = generate(toy.space, 16, effort=0.1, progress=False), toy.space.sample(32, 5)
    errors = []
    for seed in range(8):
        y = toy.mocks(toy.truth(theta), 32, seed)
        model = fit_covariance(toy.space, theta, realizations=y, mean=0, progress=False)
        errors.append(np.median(score(model, probes, toy.truth(probes)).kl))
    assert forecast.kl[0, 2] == pytest.approx(np.mean(errors), rel=0.3)


def test_the_sample_covariances_error_matches_monte_carlo(forecast):
    y = np.random.default_rng(0).normal(size=(2000, 32, 8))
    expected = kl_divergence(np.eye(8), y.mT @ y / 32).mean()
    assert forecast.sample_kl[0, 0] == pytest.approx(expected, rel=0.03)


def test_the_cheapest_split(forecast):
    counts = np.array([4, 16, 64])
    kl = np.array([[30.0], [10.0]]) / counts
    made_up = forecast._replace(points=np.array([10, 20]), realizations=counts, kl=kl)
    assert made_up.cheapest(kl=1.0) == Split(20, 10)
    assert made_up.cheapest(kl=1.0, point_cost=50) == Split(10, 30)
    assert made_up.cheapest(kl=100.0) == Split(10, 4)
    with pytest.raises(ValueError, match=r"at best kl 0\.156"):
        made_up.cheapest(kl=0.1)
    with pytest.raises(ValueError, match="State a positive"):
        made_up.cheapest()
    assert forecast.cheapest(mode_error=forecast.mode_error()[0, 2]) == Split(16, 32)


@pytest.mark.parametrize(
    "options", [{"points": [2]}, {"realizations": [1]}, {"realizations": [2.5]}, {"points": []}]
)
def test_bad_sizes_are_refused(from_matrices, options):
    with pytest.raises(ValueError, match="takes whole numbers"):
        plan(from_matrices, **options)


def test_the_command(from_matrices, tmp_path, capsys):
    from_matrices.save(tmp_path / "pilot.npz")
    command = ["plan", str(tmp_path / "pilot.npz"), "--points", "16", "--realizations", "4:64:3"]
    assert main([*command, "--kl", "0.1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2] for line in lines[:4]] == ["runs", "64", "256", "1024"]
    assert lines[-1].startswith("Cheapest: 16 design points")
    assert main([*command, "--kl", "0"]) == 1
    assert main([*command[:2], "--points", "1.5"]) == 1
    assert "whole numbers" in capsys.readouterr().err
