"""The shipped `goku`, and what it shares with other models: cold matter and simulator errors."""

import camb
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemu
from jaxemu.loading import SHIPPED

SURVEY = {"Omega_m": 0.3, "Omega_b": 0.05, "H0": 68.0, "n_s": 0.96, "S_8": 0.8, "m_nu": 0.06}
UNUSUAL = {"Omega_m": 0.35, "Omega_b": 0.045, "h": 0.65, "A_s": 2.4e-9, "n_s": 0.9, "m_nu": 0.4}
UNUSUAL |= {"w_0": -0.5, "w_a": -1.2, "N_eff": 3.8, "alpha_s": 0.03}
K = np.geomspace(1e-3, 5, 50)  # in h/Mpc
Z = np.array([0.0, 0.7, 2.0])


@pytest.fixture(scope="module")
def pk():
    return jaxemu.load("goku")


@pytest.fixture(scope="module")
def boltzmann():
    """CAMB at `UNUSUAL`, set up as the simulations were."""
    p = UNUSUAL
    settings = camb.set_params(
        H0=100 * p["h"],
        ombh2=p["Omega_b"] * p["h"] ** 2,
        omch2=(p["Omega_m"] - p["Omega_b"]) * p["h"] ** 2 - p["m_nu"] / 93.14,
        mnu=p["m_nu"],
        nnu=p["N_eff"],
        neutrino_hierarchy="normal",
        num_massive_neutrinos=3,
        As=p["A_s"],
        ns=p["n_s"],
        nrun=p["alpha_s"],
        w=p["w_0"],
        wa=p["w_a"],
        dark_energy_model="ppf",
        WantCls=False,
    )
    settings.set_matter_power(redshifts=Z[::-1].tolist(), kmax=5.0, silent=True)
    return camb.get_results(settings)


def test_it_carries_its_record_and_the_wheel_stays_small(pk):
    assert pk.z_range == (0, 3)
    assert pk.k_range[1] > 8
    assert pk.info["scores"]["held_out"]["mean_absolute"] < 0.0025
    assert pk.info["scores"]["held_out_wide"]["mean_absolute"] < 0.0035
    assert "MIT License" in (SHIPPED / "GOKU-LICENSE").read_text()
    assert sum(file.stat().st_size for file in SHIPPED.parent.rglob("*.npz")) < 19.5e6


def test_its_linear_spectra_and_amplitude_are_cambs(pk, boltzmann):
    for model, field in ((pk, "delta_tot"), (pk.cold, "delta_nonu")):
        truth = boltzmann.get_matter_power_interpolator(False, field, field).P(Z, K)
        errors = model.linear(UNUSUAL, K, Z, "h/Mpc") / truth - 1
        assert np.sqrt(np.mean(errors**2)) < 0.0015
    assert pk.sigma_8(UNUSUAL) == pytest.approx(boltzmann.get_sigma8_0(), 1e-3)


def test_it_joins_the_linear_spectrum_smoothly(pk):
    k = np.geomspace(1e-4, 0.03, 200)
    ratio = np.log(pk(SURVEY, k, Z, "h/Mpc") / pk.linear(SURVEY, k, Z, "h/Mpc"))
    assert abs(ratio[:, k < 0.003]).max() < 0.002
    assert abs(np.diff(ratio) / np.diff(np.log(k))).max() < 0.05


def test_it_has_no_step_where_the_runs_change_their_neutrinos(pk):
    params = SURVEY | {"m_nu": np.array([0.0, 0.03, 0.06, 0.1])}
    k = np.array([0.1, 1.0, 3.0])
    ratio = pk(params, k, 1.0, "h/Mpc") / jaxemu.load("camb").gravity_only()(
        params, k, 1.0, "h/Mpc"
    )
    assert np.ptp(ratio, axis=0).max() < 0.007


@pytest.mark.reference
def test_it_follows_the_simulations_and_interpolates_between_their_redshifts(pk, reference):
    runs = np.load(reference / "goku" / "goku.npz")
    truth = runs["spectra"] * runs["paired_correction"]
    errors = pk(runs["theta"], runs["k"], runs["z"], "h/Mpc") / truth - 1
    is_light = runs["theta"][:, 7] < 0.06  # the model takes an excess out of these runs
    assert abs(errors[~is_light]).mean() < 0.0025
    assert -0.03 < errors[is_light].mean() < -0.01

    theirs = np.load(reference / "goku" / "gokunemu_at_high.npz")
    within = (theirs["k"] > 0.025) & (theirs["k"] < 8)
    ours = pk(theirs["theta"], theirs["k"][within], theirs["z"], "h/Mpc")
    errors = abs(ours / theirs["spectra"][..., within] - 1).mean((0, 2))
    on_node = np.isclose(theirs["z"][:, None], runs["z"], atol=1e-3).any(1)
    order = np.argsort(theirs["z"][on_node])
    expected = np.interp(theirs["z"], theirs["z"][on_node][order], errors[on_node][order])
    assert (errors - expected).max() < 0.003


@pytest.mark.slow
@pytest.mark.parametrize("name", ["goku", "camb"])
def test_float32_has_two_finite_derivatives_at_every_corner(name):
    pk = jaxemu.load(name)
    count = len(pk.space.names)
    corners = pk.space.from_unit(np.indices([2] * count).reshape(count, -1).T)
    widths = np.ptp(pk.space.bounds, axis=1)
    grid = pk.at(np.array([0.01, 0.2, 5.0]), np.array([0.0, 3.0]), pk.units)
    assert np.isfinite(grid.predict(corners).std).all()

    def along_one_direction(corner):
        gradient = jax.grad(lambda step: jnp.log(grid(corner + widths * step)).sum())
        return jax.jvp(gradient, (jnp.zeros(count),), (jnp.ones(count),))

    assert np.isfinite(jax.jit(lambda rows: jax.lax.map(along_one_direction, rows))(corners)).all()


def test_either_baryon_factor_multiplies_it(pk):
    heated = SURVEY | {"log10_T_agn": 7.8}
    camb_factor = jaxemu.load("camb").baryon_factor
    own = pk.times(pk.baryon_factor)(heated, K, Z) / pk(SURVEY, K, Z)
    np.testing.assert_allclose(own, camb_factor(heated, K, Z), rtol=0.01)
    assert len(pk.times(camb_factor).space.names) == 11
    assert pk.times(pk.baryon_factor).space.bounds[:10].tolist() == pk.space.bounds.tolist()


@pytest.mark.parametrize("name", ["goku", "camb", "mira-titan"])
def test_cold_matter_runs_from_the_total_to_its_limit_without_neutrinos(name, tmp_path):
    total = jaxemu.load(name).gravity_only()
    total.cold.save(tmp_path / "cold.npz")
    cold = jaxemu.load(tmp_path / "cold.npz")
    assert cold.is_cold and cold.cold is cold and not total.is_cold
    params = SURVEY | {"m_nu": np.array([0.0, 0.4])}
    k = np.array([0.001, 4.0])
    massless, massive = cold(params, k, 0.5) / total(params, k, 0.5)
    np.testing.assert_allclose(massless, 1, atol=5e-4)
    share = 1 - 0.4 / 93.14 / (0.3 * 0.68**2)
    np.testing.assert_allclose(massive, [1, share**-2], atol=0.004)


def test_mira_titans_cold_matter_is_that_of_its_simulations():
    params = {"omega_m": 0.14, "omega_b": 0.0224, "h": 0.68, "n_s": 0.96, "sigma_8": 0.8}
    params["omega_nu"] = 0.005
    ratio = jaxemu.load("mira-titan").cold(params, K, Z) / jaxemu.load("mira-titan-cb")(
        params, K, Z
    )
    assert np.sqrt(np.mean((ratio * (1 - 0.005 / 0.14) ** 2 - 1) ** 2)) < 0.005


def test_the_simulators_error_is_smooth_and_leaves_the_values_alone(pk):
    plain, wider = (own.predict(SURVEY, K, Z, "h/Mpc") for own in (pk, pk.with_simulator_error()))
    np.testing.assert_allclose(wider.mean, plain.mean, rtol=1e-6)
    added = np.sqrt(wider.std**2 - plain.std**2) / plain.mean
    assert (added[:, 0] < 0.002).all() and 0.007 < added[0, K > 1].min() < added[2, -1] < 0.1
    covariance = np.asarray(wider.covariance() - plain.covariance(), float)
    assert covariance[40, 41] > 0.9 * np.sqrt(covariance[40, 40] * covariance[41, 41])
    on_grid = pk.with_simulator_error().at(K, Z, "h/Mpc").predict(SURVEY)
    np.testing.assert_allclose(on_grid.std, wider.std, rtol=1e-3)
    with pytest.raises(ValueError, match="no estimate of its simulator's error"):
        jaxemu.load("coyote").with_simulator_error()


@pytest.mark.reference
@pytest.mark.parametrize("name", ["goku", "mira-titan", "camb"])
def test_the_simulators_error_covers_a_suite_that_played_no_part(name, reference):
    runs = np.load(reference / "mfbox" / "mfbox.npz")
    names = ("Omega_m", "Omega_b", "h", "A_s", "n_s")
    params = dict(zip(names, np.r_[runs["theta"], runs["theta_test"]].T, strict=True))
    # On larger scales this suite's one small box ripples by 5%, which is no error of the models.
    rows, columns = runs["z"] <= 2, (runs["k"] > 1) & (runs["k"] < 5)
    truth = np.r_[runs["y"], runs["y_test"]][:, rows][..., columns]
    model = jaxemu.load(name).gravity_only().with_simulator_error()
    # Under jit, the runs outside the model's domain give NaN.
    p = jax.jit(lambda p: model.predict(p, runs["k"][columns], runs["z"][rows], "h/Mpc").std)(
        params
    )
    mean = jax.jit(lambda p: model(p, runs["k"][columns], runs["z"][rows], "h/Mpc"))(params)
    misses = np.asarray(abs(mean - truth) / p)
    misses = misses[np.isfinite(misses)]
    assert misses.size > 100
    assert (misses < 2).mean() >= 0.9
